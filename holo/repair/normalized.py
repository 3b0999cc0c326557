"""Join the findings of normalization with the model's decisions about the normalized table.

P(true value | observed) = sum over n of P(n | observed) * P(true value | normalized value n, its row)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from holo.normalization.columns import VARIANT_KINDS
from holo.normalization.mappings import MAPPING_KIND
from holo.normalization.normalizer import CodeMapping, Normalizer, StoredFindings
from holo.normalization.values import FINDING_DTYPES
from holo.repair.cell_arrays import CellArrays, build_frame
from holo.repair.decision import DecisionSettings

_CELL_KEY = ["row", "column"]


@dataclass(frozen=True)
class NormalizedCells:
    """The `[rows, columns]` table `observed_codes`, with what normalization finds in it."""

    normalizer: Normalizer
    mapping: CodeMapping
    observed_codes: np.ndarray
    swap_probability: float

    @cached_property
    def changes(self) -> pd.DataFrame:
        """One row per cell that the model reads as another value, or that a mapping protects."""
        changes, codes = self._list_cells(self.mapping.changes), self._unswapped_codes
        if codes is self.observed_codes:
            return changes
        vocabulary = self.mapping.vocabulary
        rows, columns = np.nonzero(codes != self.observed_codes)
        names = np.array(vocabulary.column_names, object)
        partners = {
            column: other
            for swap in self.mapping.swaps
            for column, other in (swap.columns, swap.columns[::-1])
        }
        swaps = pd.DataFrame(
            {
                "row": rows,
                "column": names[columns],
                "observed": vocabulary.texts[self.observed_codes[rows, columns]],
                "suggestion": vocabulary.texts[
                    self.mapping.normalize_codes(self.observed_codes)[rows, columns]
                ],
                "p_error": self.swap_probability,
                "p_suggestion": self.swap_probability,
                "kind": "exchange",
                "reason": "it is swapped with "
                + names[pd.Series(columns).map(partners)]
                + ", as in a block of rows",
            }
        ).astype(changes.dtypes)
        return pd.concat([swaps, changes]).drop_duplicates(_CELL_KEY, ignore_index=True)

    @cached_property
    def suspicions(self) -> pd.DataFrame:
        """One row per cell whose normalized value is suspect. `observed` is that value."""
        suspicions = self._list_cells(self.mapping.suspicions)
        if suspicions.empty or self.changes.empty:
            return suspicions
        normalized = suspicions[_CELL_KEY].merge(self.changes, "left", _CELL_KEY)["suggestion"]
        return suspicions.assign(observed=normalized.fillna(suspicions["observed"]))

    def list_uncertain_cells(self, repairs: pd.DataFrame) -> pd.DataFrame:
        """Return the doubtful cells as `select_rows_to_label` takes them.

        One answer settles a value with its variants, so they form one `cluster`. A suspicion about one of
        the cells in `repairs` is left out.
        """
        changes = self.changes[self.changes["kind"].isin(VARIANT_KINDS) & (self.changes["kind"] != "case")]
        is_open = self.suspicions.merge(repairs[_CELL_KEY], "left", indicator=True)["_merge"] == "left_only"
        uncertain_cells = pd.concat(
            [self.suspicions[is_open.to_numpy()], changes.assign(observed=changes["suggestion"])]
        ).drop_duplicates(_CELL_KEY)
        uncertainty = 1 - np.maximum(uncertain_cells["p_suggestion"], 1 - uncertain_cells["p_error"])
        return pd.DataFrame(
            {
                "row": uncertain_cells["row"],
                "column": pd.Index(self.mapping.vocabulary.column_names).get_indexer(
                    uncertain_cells["column"]
                ),
                "cluster": pd.factorize(uncertain_cells["observed"])[0],
                "uncertainty": uncertainty.clip(upper=0.5),
            }
        )[uncertainty > 0]

    def get_mapped_mask(self) -> np.ndarray:
        """Return the `[rows, columns]` mask of the cells that the user's mappings decide."""
        changes = self.mapping.changes
        return np.isin(self._unswapped_codes, changes.codes[changes.kind == MAPPING_KIND])

    def join_decisions(
        self,
        cells: pd.DataFrame,
        is_labelled: np.ndarray,
        skipped_names: Sequence[str],
        settings: DecisionSettings,
        suspicion_action: str,
    ) -> "JoinedDecisions":
        """Join the rows of cells.csv that the model decided.

        Args:
            cells: The model's decisions, whose `observed` is the normalized value.
            is_labelled: `[rows, columns]`, the cells that a label decides.
            skipped_names: The columns in which only mappings apply.
            settings: The thresholds of a repair.
            suspicion_action: `repair`, `flag` or `ignore`: the most that a suspicion may cause.
        """
        cells = self._withhold_declined_repairs(cells)
        if self.changes.empty and self.suspicions.empty:
            return JoinedDecisions(cells, self.changes, self.suspicions)
        names, is_labelled = self.mapping.vocabulary.column_names, is_labelled.ravel()
        changes, suspicions, decisions = (
            CellArrays.from_frame(frame, names) for frame in (self.changes, self.suspicions, cells)
        )
        changes = changes.select_cells(
            ~np.isin(changes["column"], skipped_names) | (changes["kind"] == MAPPING_KIND)
        )
        is_listed = (suspicions["p_error"] >= 0.5) | (suspicions["p_suggestion"] >= settings.min_confidence)
        is_listed &= ~is_labelled[suspicions.keys] & ~np.isin(suspicions["column"], skipped_names)
        suspicions = suspicions.select_cells(is_listed & (suspicion_action != "ignore"))

        def add_actions(findings: CellArrays, may_repair: bool) -> CellArrays:
            p_error, p_suggestion = findings["p_error"].round(4), findings["p_suggestion"].round(4)
            is_repaired = (p_suggestion >= settings.min_confidence) & (may_repair and not settings.flag_only)
            actions = np.array(["flagged", "repaired"], object)[is_repaired.astype(int)]
            return findings.with_fields(p_error=p_error, p_suggestion=p_suggestion, action=actions)

        # The model reads the row, so its decision stands unless it has the weaker suggestion.
        model_cells = decisions.align_cells(suspicions)
        is_overruled = (
            (model_cells["action"] == "repaired")
            | (model_cells["kind"] == "label")
            | (model_cells["p_suggestion"] > suspicions["p_suggestion"])
            | ((model_cells["p_suggestion"] >= 0.5) & (model_cells["suggestion"] != suspicions["suggestion"]))
        )
        suspicions = add_actions(suspicions.select_cells(~is_overruled), suspicion_action == "repair")
        decisions = decisions.overwrite_cells(suspicions)

        confirmed = {"p_error": 1.0, "p_suggestion": 1.0, "kind": "label", "reason": "a label says so"}
        changes = add_actions(changes.fill_fields(is_labelled[changes.keys], **confirmed), True)
        joined, is_superseded = _join_changes(changes, decisions.align_cells(changes))
        decisions = decisions.overwrite_cells(joined)
        decisions = decisions.select_cells(
            (decisions["observed"] != decisions["suggestion"]) | (decisions["p_suggestion"] == 0)
        )
        return JoinedDecisions(
            decisions.to_frame(cells.dtypes.to_dict()),
            changes.with_fields(is_final=~is_superseded).to_frame(),
            suspicions.to_frame(),
        )

    def _withhold_declined_repairs(self, cells: pd.DataFrame) -> pd.DataFrame:
        for name, column in zip(self.mapping.vocabulary.column_names, self.normalizer.columns, strict=False):
            if column.overrides.declined:
                is_declined = column.overrides.find_declined(cells["observed"], cells["suggestion"])
                is_declined &= (
                    (cells["column"] == name) & (cells["action"] == "repaired") & (cells["kind"] != "label")
                )
                cells = cells.assign(
                    action=cells["action"].mask(is_declined, "flagged"),
                    reason=cells["reason"].mask(
                        is_declined, cells["reason"] + "; not repaired, as you declined this change"
                    ),
                )
        return cells

    @cached_property
    def _unswapped_codes(self) -> np.ndarray:
        return self.mapping.unswap_columns(self.observed_codes)

    def _list_cells(self, findings: StoredFindings) -> pd.DataFrame:
        if not len(findings.codes):
            return _NO_CELLS
        vocabulary = self.mapping.vocabulary
        rows, columns, indices = findings.locate_cells(self._unswapped_codes, vocabulary)
        arrays = {
            "row": rows,
            "column": np.array(vocabulary.column_names, object)[columns],
            "observed": vocabulary.texts[findings.codes[indices]],
            **{name: getattr(findings, name)[indices] for name in FINDING_DTYPES},
        }
        return build_frame(arrays, _CELL_DTYPES)


def _join_changes(changes: CellArrays, later: CellArrays) -> tuple[CellArrays, np.ndarray]:
    """Combine each change with the `later` decision on its result. Also return which of those replace it."""
    is_label = later["kind"] == "label"
    is_mapped = (changes["kind"] == MAPPING_KIND) & ~is_label
    is_superseded = ((later["action"] == "repaired") | is_label) & ~is_mapped
    is_doubted = (later["action"] == "flagged") & ~is_superseded & ~is_mapped
    reasons = changes["reason"].copy()
    reasons[is_superseded] += "; " + later["reason"][is_superseded]
    flagged_cells = later.select_cells(is_doubted)
    alternatives = ", and be " + np.array(list(map(repr, flagged_cells["suggestion"])), object)
    alternatives[~(flagged_cells["p_suggestion"] > 0)] = ""
    reasons[is_doubted] += "; it may still be wrong" + alternatives + ": " + flagged_cells["reason"]
    joined = changes.with_fields(reason=reasons).fill_fields(
        is_superseded,
        p_error=np.maximum(later["p_error"], changes["p_error"]),
        **{name: later[name] for name in ("suggestion", "p_suggestion", "action", "kind")},
    )
    return joined, is_superseded


_CELL_DTYPES = {"row": int, "column": object, "observed": object, **FINDING_DTYPES}
_NO_CELLS = pd.DataFrame(columns=list(_CELL_DTYPES)).astype(_CELL_DTYPES)


@dataclass(frozen=True)
class JoinedDecisions:
    """The rows of cells.csv, and the findings that took part in them."""

    cells: pd.DataFrame
    changes: pd.DataFrame  # `is_final` is false where the model repairs the normalized value further
    suspicions: pd.DataFrame

    def revise_posterior(self, posterior: pd.DataFrame) -> pd.DataFrame:
        """Return the model's `posterior` of the normalized table as that of the observed table."""
        if self.changes.empty and self.suspicions.empty:
            return posterior
        changes, suspicions = self.changes, self.suspicions

        def list_values(findings: pd.DataFrame, values: object, probabilities: pd.Series) -> pd.DataFrame:
            return (
                findings[_CELL_KEY].assign(value=values, probability=probabilities).astype(posterior.dtypes)
            )

        def drop_cells(frame: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
            return frame[
                ~pd.MultiIndex.from_frame(frame[_CELL_KEY]).isin(pd.MultiIndex.from_frame(cells[_CELL_KEY]))
            ]

        is_mapped = (changes["kind"] == MAPPING_KIND) & changes["is_final"]
        entries = pd.concat(
            [
                drop_cells(posterior, suspicions),
                list_values(suspicions, suspicions["suggestion"], suspicions["p_suggestion"]),
                list_values(suspicions, None, suspicions["p_error"] - suspicions["p_suggestion"]),
                list_values(suspicions, suspicions["observed"], 1 - suspicions["p_error"]),
            ]
        )
        entries = drop_cells(entries, changes[is_mapped])
        certain = drop_cells(changes[changes["observed"] != changes["suggestion"]], entries)
        entries = pd.concat(
            [entries, list_values(certain, certain["suggestion"], certain["p_error"] * 0 + 1)]
        )
        # A later repair holds for either reading of the observed value.
        changes = changes[changes["is_final"]]
        weights = entries[_CELL_KEY].merge(changes, "left", _CELL_KEY)["p_suggestion"].fillna(1).to_numpy()
        entries = pd.concat(
            [
                entries.assign(probability=entries["probability"] * weights),
                list_values(changes, changes["observed"], 1 - changes["p_suggestion"]),
            ]
        )
        probabilities = entries.groupby([*_CELL_KEY, "value"], dropna=False)["probability"].sum().round(6)
        frame = probabilities[probabilities > 0].reset_index().astype(posterior.dtypes)
        return frame.sort_values(
            [*_CELL_KEY, "probability"], ascending=[True, True, False], ignore_index=True
        )
