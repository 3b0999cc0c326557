"""The fitted normalization of a table, which maps the codes of observed values to those of canonical ones."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.io.precomputation import receive_result
from holo.normalization.characters import WHITESPACE_KIND
from holo.normalization.columns import VARIANT_KINDS, ColumnNormalizer
from holo.normalization.fitting import (
    FITTED_COLUMNS_RESULT,
    FitInputs,
    get_column_values,
)
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.mappings import MAPPING_COLUMNS, MAPPING_KIND, ValueOverrides
from holo.normalization.swaps import SwappedColumns
from holo.normalization.values import FINDING_DTYPES, combine_findings
from holo.table.cell_texts import encode_cell_texts
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import Vocabulary


@dataclass(frozen=True)
class StoredFindings:
    """Findings about values, in ascending order of `codes`. All arrays are `[findings]`."""

    codes: np.ndarray
    suggestion: np.ndarray
    p_error: np.ndarray
    p_suggestion: np.ndarray
    kind: np.ndarray
    reason: np.ndarray

    @classmethod
    def from_frames(cls, frames: Iterable[pd.DataFrame]) -> Self:
        """Join frames of findings that are indexed by code."""
        frame = combine_findings(*frames).sort_index()
        columns = (frame[name].to_numpy(dtype, copy=True) for name, dtype in FINDING_DTYPES.items())
        return cls(frame.index.to_numpy(np.int64, copy=True), *columns)

    @cached_property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                name: pd.Series(getattr(self, name), self.codes, dtype)
                for name, dtype in FINDING_DTYPES.items()
            }
        )

    def select_findings(self, selection: np.ndarray) -> "StoredFindings":
        return StoredFindings(
            self.codes[selection], *(getattr(self, name)[selection] for name in FINDING_DTYPES)
        )

    def locate_cells(
        self, codes: np.ndarray, vocabulary: Vocabulary
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, the column and the finding of each cell of `codes` that has one."""
        columns = np.unique(vocabulary.column_indices[self.codes])
        rows, positions = np.nonzero(np.isin(codes[:, columns], self.codes))
        return rows, columns[positions], self.codes.searchsorted(codes[rows, columns[positions]])


@dataclass(frozen=True)
class CodeMapping:
    """The findings about some codes of `vocabulary`, which has a code for each normalized value."""

    vocabulary: Vocabulary
    swaps: tuple[SwappedColumns, ...]
    changes: StoredFindings
    normalized_codes: np.ndarray  # [changes]
    suspicions: StoredFindings

    def unswap_columns(self, codes: np.ndarray) -> np.ndarray:
        """Return the `[rows, columns]` table `codes` with the swapped cells in their own columns."""
        for swap in self.swaps:
            if len(rows := swap.find_rows(self.vocabulary, codes)):
                texts = {
                    column: pa.array(self.vocabulary.texts[codes[rows, other]], TEXT_TYPE)
                    for column, other in (swap.columns, swap.columns[::-1])
                }
                codes = codes.copy()
                for column, column_codes in self.vocabulary.encode_columns(texts)[1].items():
                    codes[rows, column] = column_codes
        return codes

    def normalize_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return the `[rows, columns]` table `codes` as the model reads it."""
        codes = self.unswap_columns(codes)
        rows, columns, indices = self.changes.locate_cells(codes, self.vocabulary)
        if len(rows):
            codes = codes.copy()
            codes[rows, columns] = self.normalized_codes[indices]
        return codes


@dataclass(frozen=True)
class Normalizer:
    """The conventions of each column, and their findings about the training table's values."""

    columns: tuple[ColumnNormalizer, ...]
    swaps: tuple[SwappedColumns, ...]
    value_counts: np.ndarray  # by code of the training table: cells before normalization
    changes: StoredFindings
    suspicions: StoredFindings

    @classmethod
    def fit(
        cls,
        vocabulary: Vocabulary,
        value_counts: np.ndarray,
        sample_codes: np.ndarray,
        columns: Collection[int],
        params: NormalizationHyperparameters,
        mappings: pd.DataFrame | None = None,
        labels: pd.DataFrame | None = None,
    ) -> Self:
        """Fit the conventions, once per distinct value.

        Args:
            vocabulary: The values of the table.
            value_counts: `[codes]`, the cells of each value.
            sample_codes: `[rows, columns]`, rows at a regular interval, in table order.
            columns: The columns to normalize. In the others, only `mappings` apply.
            params: The hyperparameters.
            mappings: The result of `read_mappings`.
            labels: `column` as an index, `observed`, `value` and `holds`, for each cell label.
        """
        inputs = FitInputs(vocabulary, value_counts, sample_codes, columns, params)
        swaps, fitted_columns = (
            receive_result(FITTED_COLUMNS_RESULT, inputs.compute_fingerprint) or inputs.fit_columns()
        )
        normalizers, findings = [], []
        for column, (name, fitted) in enumerate(zip(vocabulary.column_names, fitted_columns, strict=True)):
            normalizer = ColumnNormalizer(fitted.conventions, _build_overrides(mappings, name))
            if labels is not None and column in columns and (labels["column"] == column).any():
                normalizer = normalizer.learn_labels(
                    labels[labels["column"] == column], vocabulary.formats[column], params
                )
            normalizers.append(normalizer)
            column_findings = fitted.changes, fitted.suspicions
            if normalizer.has_overrides:
                texts = vocabulary.texts[fitted.codes]
                column_findings = normalizer.overrides.revise_findings(texts, *column_findings, params)
            findings.append(_index_by_code(column_findings, fitted.codes))
        changes, suspicions = map(StoredFindings.from_frames, zip(*findings, strict=True))
        return cls(tuple(normalizers), tuple(swaps), value_counts, changes, suspicions)

    def map_codes(
        self, vocabulary: Vocabulary, codes: np.ndarray, params: NormalizationHyperparameters
    ) -> CodeMapping:
        """Return the mapping of the distinct `codes`, by the conventions if training did not see them."""
        for swap in self.swaps:
            texts = {
                other: pa.array(
                    vocabulary.texts[
                        swap.find_foreign_codes(
                            vocabulary, side, codes[vocabulary.column_indices[codes] == column]
                        )
                    ],
                    TEXT_TYPE,
                )
                for side, (column, other) in enumerate((swap.columns, swap.columns[::-1]))
            }
            vocabulary, moved_codes = vocabulary.encode_columns(texts)
            codes = np.unique(np.concatenate([codes, *moved_codes.values()]))
        changes, suspicions = (
            findings.select_findings(np.isin(findings.codes, codes))
            for findings in (self.changes, self.suspicions)
        )
        unseen_codes = codes[
            (codes >= len(self.value_counts)) | (self.value_counts.take(codes, mode="clip") == 0)
        ]
        unseen_columns, unseen_findings = vocabulary.column_indices[unseen_codes], []
        for column in np.unique(unseen_columns[unseen_columns < len(self.columns)]).tolist():
            column_codes = unseen_codes[unseen_columns == column]
            values = get_column_values(vocabulary, column, column_codes, np.ones(len(column_codes), int))
            findings = self.columns[column].find_errors(values, params)
            unseen_findings += [_index_by_code(findings, column_codes)] * any(map(len, findings))
        if unseen_findings:
            changes, suspicions = map(
                StoredFindings.from_frames,
                zip((changes.frame, suspicions.frame), *unseen_findings, strict=True),
            )
        vocabulary, normalized_codes = encode_cell_texts(
            vocabulary, vocabulary.column_indices[changes.codes], changes.suggestion
        )
        return CodeMapping(vocabulary, self.swaps, changes, normalized_codes, suspicions)

    def protect_codes(self, codes: np.ndarray) -> "Normalizer":
        """Return a copy without findings about `codes`, except the user's mappings."""
        changes, suspicions = (
            findings.select_findings(~np.isin(findings.codes, codes) | (findings.kind == MAPPING_KIND))
            for findings in (self.changes, self.suspicions)
        )
        return replace(self, changes=changes, suspicions=suspicions)

    def list_mappings(self, vocabulary: Vocabulary, min_confidence: float) -> pd.DataFrame:
        """Return the lines of mappings.csv: the variants of each value cluster, and the user's own lines."""
        findings = combine_findings(
            self.suspicions.frame.query("p_suggestion >= @min_confidence"),
            self.changes.frame,
            self.suspicions.frame.query("p_suggestion > 0"),
        )
        names = np.array(vocabulary.column_names, object)
        lines = pd.DataFrame(
            {
                "column": names[vocabulary.column_indices[findings.index]],
                "observed": vocabulary.texts[findings.index],
                "expected": findings["suggestion"].to_numpy(),
                "probability": findings["p_suggestion"].to_numpy().round(4),
                "apply": findings["p_suggestion"].to_numpy() >= min_confidence,
            }
        )
        is_variant = findings["kind"].isin(VARIANT_KINDS).to_numpy()
        # Stray whitespace alone makes no cluster, but belongs to one that exists.
        targets = pd.MultiIndex.from_frame(lines[["column", "expected"]])
        lines = lines[
            is_variant
            | ((findings["kind"] == WHITESPACE_KIND).to_numpy() & targets.isin(targets[is_variant]))
        ]
        own_lines = [
            (name, observed, expected, float(is_applied), is_applied)
            for name, normalizer in zip(names, self.columns, strict=False)
            for is_applied, pairs in (
                (True, normalizer.overrides.mappings.items()),
                (
                    False,
                    (
                        (text, other)
                        for text, others in normalizer.overrides.declined.items()
                        for other in others
                        if other != text
                    ),
                ),
            )
            for observed, expected in pairs
        ]
        lines = pd.concat([pd.DataFrame(own_lines, columns=lines.columns), lines]).astype(
            {"probability": float, "apply": bool}
        )
        codes = encode_cell_texts(
            vocabulary, pd.Index(names).get_indexer(lines["column"]), lines["observed"].to_numpy(object)
        )[1]
        lines["cell_count"] = np.append(self.value_counts, 0).take(codes, mode="clip")
        lines["apply"] = np.where(lines["apply"], "yes", "no")
        return lines.sort_values("cell_count", ascending=False, kind="stable", ignore_index=True)[
            MAPPING_COLUMNS
        ]


def _index_by_code(frames: Iterable[pd.DataFrame], codes: np.ndarray) -> list[pd.DataFrame]:
    return [frame.set_axis(codes[frame.index]) if len(frame) else frame for frame in frames]


def _build_overrides(mappings: pd.DataFrame | None, name: str) -> ValueOverrides:
    if mappings is None or (lines := mappings[mappings["column"] == name]).empty:
        return ValueOverrides()
    return ValueOverrides(
        dict(lines[lines["apply"]][["observed", "expected"]].to_numpy().tolist()),
        {
            observed: group.tolist()
            for observed, group in lines[~lines["apply"]].groupby("observed")["expected"]
        },
    )
