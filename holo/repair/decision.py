"""Decide which cells to repair or flag, and build and edit the rows of cells.csv."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from holo.inference.batch import CellIndices, CellScorer
from holo.inference.model import CleaningModel
from holo.inference.predictions import CellPredictions
from holo.inference.scoring import ScoringResult
from holo.repair.corroboration import SuspectRows
from holo.repair.explanations import explain_suspects
from holo.repair.hyperparameters import DecisionHyperparameters
from holo.repair.risk import Proposals, RiskModel
from holo.settings import fraction_field
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    arange_like,
    find_nonzero,
    find_sorted,
    index_fields,
    pack_keys,
    segment_argsort,
    segment_sum,
)

_PROBABILITY_DECIMALS = 4  # further digits are rounding noise, which differs between machines
_CELL_KEY = ["row", "column"]


@dataclass
class DecisionSettings:
    min_confidence: float = fraction_field(0.8)
    """The minimum `p_suggestion` at which a cell is repaired. Other suspect cells are flagged."""
    flag_only: bool = False
    """Flag the suspect cells and repair none."""
    assess_risk: bool = True
    """Flag, and do not repair, a value that may be true. If false, `min_confidence` alone decides."""
    hyperparameters: DecisionHyperparameters = field(default_factory=DecisionHyperparameters)
    """The hyperparameters of the suggestions and reasons that are shown."""


def select_suspects(predictions: CellPredictions, settings: DecisionSettings) -> CellPredictions:
    """Return the cells that are probably wrong, cause a rule violation, or have a confident suggestion."""
    is_suspect = (
        (predictions.p_error >= 0.5)
        | predictions.is_violation_cause
        | (predictions.p_suggestion >= settings.min_confidence)
    )
    return index_fields(predictions, find_nonzero(is_suspect))


def collect_proposals(
    scorer: CellScorer, codes: Tensor, scores: ScoringResult, settings: DecisionSettings
) -> Proposals:
    """Return the suspect cells of the `[rows, columns]` table `codes`, without improbable suggestions."""
    suspects, params = select_suspects(scores.predictions, settings), settings.hyperparameters
    is_improbable = suspects.p_suggestion < min(params.min_suggestion_probability, settings.min_confidence)
    suspects = replace(
        suspects,
        suggested_codes=suspects.suggested_codes.masked_fill(is_improbable, NULL_CODE),
        p_suggestion=suspects.p_suggestion * ~is_improbable,
    )
    type_names = scorer.model.realizer.error_type_names
    kind_names = np.array([*type_names, *scores.explanations["kind"]], object)
    kind_indices = suspects.error_types.where(
        suspects.explanation_indices < 0, len(type_names) + suspects.explanation_indices
    )
    return Proposals(
        SuspectRows(scorer, codes, suspects, params.risk), kind_names[kind_indices.cpu().numpy()]
    )


@dataclass(frozen=True)
class Decisions:
    """The rows of cells.csv, and how the risk assessment changed the posterior."""

    cells: pd.DataFrame
    # `row`, `column`, the posterior's suggestion `value`, its `replacement` or null, and a `factor` on the
    # probabilities of all alternatives, for each cell that changed.
    revisions: dict[str, np.ndarray]

    def revise_posterior(self, posterior: pd.DataFrame) -> pd.DataFrame:
        """Return the frame of `build_posterior_table` with the same changes as `cells`."""
        if not len(self.revisions["row"]):
            return posterior
        entries = posterior.merge(
            pd.DataFrame(self.revisions), "left", _CELL_KEY, suffixes=("", "_suggested")
        )
        is_revised = entries["factor"].notna()
        revised = entries[is_revised]
        observed = revised.drop_duplicates(_CELL_KEY)
        observed = observed.assign(value=observed["observed"], probability=1 - observed["factor"])
        is_suggested = (revised["value"] == revised["value_suggested"]).fillna(False)
        revised = revised.assign(
            value=revised["value"].mask(is_suggested, revised["replacement"]),
            probability=revised["probability"] * revised["factor"],
        )
        revised = (
            pd.concat([revised, observed]).groupby([*_CELL_KEY, "value"], dropna=False)["probability"].sum()
        )
        frame = pd.concat([posterior[~is_revised], revised[revised > 0].reset_index()]).astype(
            posterior.dtypes
        )
        return frame.sort_values(
            [*_CELL_KEY, "probability"], ascending=[True, True, False], ignore_index=True
        )


def decide_repairs(
    scorer: CellScorer,
    codes: Tensor,
    scores: ScoringResult,
    settings: DecisionSettings,
    risk_model: RiskModel | None,
) -> Decisions:
    """Decide each suspect cell. Without a `risk_model`, only `settings.min_confidence` decides."""
    model, params = scorer.model, settings.hyperparameters
    proposals = collect_proposals(scorer, codes, scores, settings)
    suspects = proposals.rows.suspects
    p_error, p_suggestion = suspects.p_error.cpu().numpy(), suspects.p_suggestion.cpu().numpy()
    proposed = _decode_codes(model, suspects.suggested_codes, "")
    suggestions, objections, is_cleared = proposed, np.full(len(proposed), ""), np.zeros(len(proposed), bool)
    if risk_model and settings.assess_risk and len(proposed):
        assessment = risk_model.assess_proposals(proposals, settings.min_confidence)
        suggestions, objections = (assessment[name].astype(object) for name in ("suggestion", "objection"))
        is_cleared = assessment["is_cleared"]

    is_void = (suggestions == "") & (proposed != "")
    is_withheld = (objections != "") & (p_suggestion > params.risk.withheld_probability)
    factors = np.where(
        is_withheld, params.risk.withheld_probability / p_suggestion.clip(min=1e-9), ~is_cleared
    )
    explained = replace(
        suspects,
        suggested_codes=suspects.suggested_codes.masked_fill(
            suspects.rows.new_tensor(is_void).bool(), NULL_CODE
        ),
    )
    scoring_params = scorer.settings.inference.hyperparameters.scoring
    reasons = explain_suspects(
        model, codes, explained, scores.explanations, params.min_cited_fraction, scoring_params
    )
    reasons[is_withheld] += "; confidence is lowered because " + objections[is_withheld].astype(object)
    p_suggestion = _round_probabilities(p_suggestion * factors * ~is_void)
    is_repaired = (p_suggestion >= settings.min_confidence) & (p_suggestion > 0) & (not settings.flag_only)
    cells = {
        **_build_cell_columns(model, suspects.rows, suspects.columns),
        "observed": _decode_codes(model, suspects.observed_codes, ""),
        "suggestion": suggestions,
        "p_error": _round_probabilities(p_error * factors),
        "p_suggestion": p_suggestion,
        "action": np.array(["flagged", "repaired"], object)[is_repaired.astype(int)],
        "reason": reasons,
        "kind": proposals.kinds,
    }
    revisions = {name: cells[name] for name in (*_CELL_KEY, "observed")}
    revisions |= {"value": proposed, "replacement": np.where(is_void, None, suggestions), "factor": factors}
    is_revised = (factors < 1) | (suggestions != proposed)
    return Decisions(
        pd.DataFrame({name: values[~is_cleared] for name, values in cells.items()}),
        {name: values[is_revised] for name, values in revisions.items()},
    )


def build_posterior_table(model: CleaningModel, scores: ScoringResult) -> pd.DataFrame:
    """Return the probable values of every uncertain cell. A null value represents all unlisted values."""
    predictions, candidates = scores.predictions, scores.candidate_probs
    cell_keys, order = pack_keys(predictions.rows, predictions.columns).sort()
    key_indices = find_sorted(cell_keys, pack_keys(candidates.rows, candidates.columns))
    alternatives = index_fields(candidates, find_nonzero(key_indices >= 0))
    all_indices = arange_like(cell_keys)
    cell_indices = torch.cat([all_indices, order[key_indices[key_indices >= 0]]])
    listed_probs = torch.cat([1 - predictions.p_error, alternatives.probs])
    unlisted_probs = 1 - segment_sum(listed_probs, cell_indices, len(all_indices))
    probability = torch.cat([listed_probs, unlisted_probs]).round(decimals=_PROBABILITY_DECIMALS + 2)
    codes = torch.cat(
        [predictions.observed_codes, alternatives.codes, torch.full_like(all_indices, NULL_CODE)]
    )
    cell_indices = torch.cat([cell_indices, all_indices])

    column_ranks = cell_keys.new_tensor(np.argsort(np.argsort(model.vocabulary.column_names)))
    sort_keys = pack_keys(predictions.rows, column_ranks[predictions.columns])
    entries = segment_argsort(sort_keys[cell_indices], probability)
    entries = entries[probability[entries] > 0]
    entry_cells = cell_indices[entries]
    return pd.DataFrame(
        {
            **_build_cell_columns(model, predictions.rows[entry_cells], predictions.columns[entry_cells]),
            "value": pd.array(_decode_codes(model, codes[entries], None), "string"),
            "probability": probability[entries].cpu().numpy(),
        }
    )


@dataclass(frozen=True)
class CellResults:
    """The rows of cells.csv in `frame`, whose `row` column indexes the `[rows, columns]` table `codes`."""

    frame: pd.DataFrame
    vocabulary: Vocabulary
    codes: Tensor

    def locate_cells(self, frame: pd.DataFrame) -> CellIndices:
        columns = pd.Index(self.vocabulary.column_names).get_indexer(frame["column"])
        return CellIndices(
            *(self.codes.new_tensor(np.array(indices, int)) for indices in (frame["row"], columns))
        )

    def decode_values(self, codes: Tensor) -> np.ndarray:
        host_codes = codes.cpu().numpy()
        return np.where(host_codes == NULL_CODE, "", self.vocabulary.texts[host_codes])

    def withhold_repairs(self, mask: Tensor, reason: str) -> pd.DataFrame:
        """Return `frame` with the repairs in `mask` changed to flags, except those applied in `codes`."""
        frame, cells = self.frame.copy(), self.locate_cells(self.frame)
        is_pending = (frame["action"] == "repaired") & (
            frame["suggestion"] != self.decode_values(cells.gather_values(self.codes))
        )
        is_pending &= cells.gather_values(mask).cpu().numpy()
        frame.loc[is_pending, "action"] = "flagged"
        frame.loc[is_pending, "reason"] += f"; not repaired, as {reason}"
        return frame

    def apply_repairs(self) -> tuple[Vocabulary, Tensor]:
        """Return the extended vocabulary, and a copy of `codes` with the repairs applied."""
        is_repaired = (self.frame["action"] == "repaired").to_numpy()
        texts = np.where(is_repaired, self.frame["suggestion"], self.frame["observed"]).astype(object)
        cells, table = self.locate_cells(self.frame), self.codes.clone()
        columns = cells.columns.cpu().numpy()
        texts_by_column = {index: pa.array(texts[columns == index], TEXT_TYPE) for index in set(columns)}
        vocabulary, codes = self.vocabulary.encode_columns(texts_by_column)
        for column, column_codes in codes.items():
            table[cells.rows[cells.columns == column], column] = torch.as_tensor(
                column_codes, device=table.device
            )
        return vocabulary, table

    def update_cells(
        self,
        cells: CellIndices,
        suggestions: Tensor,
        p_error: Tensor,
        p_suggestion: Tensor,
        is_repaired: Tensor,
        reasons: np.ndarray,
    ) -> pd.DataFrame:
        """Return `frame` with new rows for `cells`. An unchanged suggestion keeps its reason and kind."""
        updates = pd.DataFrame(
            {
                "row": cells.rows.cpu().numpy(),
                "column": np.array(self.vocabulary.column_names, object)[cells.columns.cpu().numpy()],
                "observed": self.decode_values(cells.gather_values(self.codes)),
                "suggestion": self.decode_values(suggestions),
                "p_error": _round_probabilities(p_error.double().cpu().numpy()),
                "p_suggestion": _round_probabilities(p_suggestion.double().cpu().numpy()),
                "action": np.where(is_repaired.cpu().numpy(), "repaired", "flagged"),
                "reason": reasons,
                "kind": "rule",
            }
        ).set_index(_CELL_KEY)
        existing = self.frame.set_index(_CELL_KEY)
        previous = existing.reindex(updates.index)
        is_same = (previous["suggestion"] == updates["suggestion"]).to_numpy()
        is_same = is_same & (suggestions != NULL_CODE).cpu().numpy()
        is_same &= (updates["suggestion"] != "").to_numpy()
        updates.loc[is_same, ["reason", "kind"]] = previous.loc[is_same, ["reason", "kind"]]
        updates["observed"] = previous["observed"].fillna(updates["observed"])
        updates.loc[(updates["observed"].str.strip() == "") & ~is_same, "kind"] = "missing"
        updates = updates.join(previous.drop(columns=updates.columns).fillna(""))
        is_reverted = (updates["action"] == "repaired") & (updates["observed"] == updates["suggestion"])
        frame = pd.concat(
            [existing[~existing.index.isin(updates.index)], updates[~is_reverted]]
        ).reset_index()
        return sort_in_table_order(frame[self.frame.columns], self.vocabulary.column_names)


def sort_in_table_order(frame: pd.DataFrame, column_names: Sequence[str]) -> pd.DataFrame:
    order = np.lexsort((pd.Index(column_names).get_indexer(frame["column"]), frame["row"]))
    return frame.iloc[order].reset_index(drop=True)


def restrict_to_detected_cells(
    decisions: pd.DataFrame, detections: pd.DataFrame, column_names: Sequence[str]
) -> pd.DataFrame:
    """Return the cells of `detections` and the labelled cells of `decisions`, as rows of cells.csv.

    `detections` has the columns `row`, `column`, `observed`, `p_error` and `detectors`. A detected cell is
    repaired only if `decisions` repairs it.
    """
    decided_keys, detected_keys = (
        pd.MultiIndex.from_frame(cells[_CELL_KEY]) for cells in (decisions, detections)
    )
    added = detections[~detected_keys.isin(decided_keys)]
    added = added.assign(
        suggestion="",
        p_suggestion=0.0,
        action="flagged",
        reason="flagged by " + added["detectors"],
        kind="detector",
    )
    selected = pd.concat(
        [
            decisions[decided_keys.isin(detected_keys) | (decisions["kind"] == "label")],
            added[decisions.columns],
        ]
    )
    return sort_in_table_order(selected, column_names)


def _build_cell_columns(model: CleaningModel, rows: Tensor, columns: Tensor) -> dict[str, np.ndarray]:
    return {
        "row": rows.cpu().numpy(),
        "column": np.array(model.vocabulary.column_names, object)[columns.cpu().numpy()],
    }


def _decode_codes(model: CleaningModel, codes: Tensor, null_text: str | None) -> np.ndarray:
    host_codes = codes.cpu().numpy()
    return np.where(host_codes == NULL_CODE, np.array(null_text, object), model.vocabulary.texts[host_codes])


def _round_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return probabilities.clip(0, 1).round(_PROBABILITY_DECIMALS)
