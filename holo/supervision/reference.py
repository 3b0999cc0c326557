"""Reference tables: align their columns with the table's by value, and check value combinations.

A reference table is assumed to be correct, but may be incomplete.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pandas.util import hash_array
from rapidfuzz.distance import OSA
from rapidfuzz.process import cpdist

from holo.similarity.characters import fold_case_and_spacing
from holo.similarity.spellings import SingleEditIndex
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.table.chunked_table import ChunkedTable
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table

UNLISTED_INDEX = -1  # value index of a text that the reference lacks
_BLANK_INDEX = -2  # value index of an empty text


@dataclass(frozen=True)
class _ColumnMatch:
    """A table column and a reference column with overlapping values."""

    table_column: str
    reference_column: str
    table_indices: np.ndarray  # [sampled rows]: index among the reference column's distinct values, or -1
    reference_indices: np.ndarray  # [reference rows]: index among the same values
    is_filled: np.ndarray  # [sampled rows]
    overlap: float  # the number of shared distinct values, plus 0.5 if the names are equal
    is_distinctive: bool  # can start a group; small numbers cannot, as any numbering contains them


def align_reference_columns(
    sample: Table, reference: Table, params: SupervisionHyperparameters
) -> list[dict[str, str]]:
    """Return groups of columns, each as a mapping from a column of the row `sample` to a reference column.

    A table with two addresses per row gives two groups.
    """
    folded_columns = {
        name: fold_case_and_spacing(sample.get_column(name).to_numpy(False)) for name in sample.column_names
    }
    matches = []
    for reference_name in reference.column_names:
        value_indices, values = pd.factorize(
            fold_case_and_spacing(reference.get_column(reference_name).to_numpy(False))
        )
        index = pd.Index(values, object)
        for name, cells in folded_columns.items():
            table_indices, is_filled = np.where(cells == "", -1, index.get_indexer(cells)), cells != ""
            shared_values = pd.Series(values[np.unique(table_indices[table_indices >= 0])], dtype=object)
            if (
                len(shared_values)
                and (table_indices >= 0).sum() >= params.min_matched_fraction * is_filled.sum()
            ):
                has_same_name = name.casefold() == reference_name.casefold()
                is_small_number = shared_values.str.fullmatch(r"[-\d.,]{1,3}|[-\d]*[.,]\d+").mean() > 0.5
                is_distinctive = has_same_name or (not is_small_number and len(shared_values) > 2)
                matches.append(
                    _ColumnMatch(
                        name,
                        reference_name,
                        table_indices,
                        value_indices,
                        is_filled,
                        len(shared_values) + has_same_name / 2,
                        is_distinctive,
                    )
                )
    matches.sort(key=lambda match: -match.overlap)
    groups = []
    while anchor := next((match for match in matches if match.is_distinctive), None):
        group = _grow_group(anchor, matches, params)
        groups.append({match.table_column: match.reference_column for match in group})
        matches = [match for match in matches if match.table_column not in groups[-1]]
    return groups


def _grow_group(
    anchor: _ColumnMatch, matches: list[_ColumnMatch], params: SupervisionHyperparameters
) -> list[_ColumnMatch]:
    """Add columns to `anchor` greedily, while enough rows still match a reference combination."""
    group, is_matched = [anchor], anchor.table_indices >= 0
    while True:
        table_columns = {match.table_column for match in group}
        reference_columns = {match.reference_column for match in group}
        candidates = [
            match
            for match in matches
            if match.table_column not in table_columns and match.reference_column not in reference_columns
        ]
        joint_masks = [_match_group_rows([*group, match]) for match in candidates]
        fractions = [
            mask.sum() / max((is_matched & match.is_filled).sum(), 1)
            for match, mask in zip(candidates, joint_masks, strict=True)
        ]
        if not candidates or max(fractions) < params.min_joint_fraction:
            return group
        best_index = int(np.argmax(fractions))
        group, is_matched = [*group, candidates[best_index]], joint_masks[best_index]


def _match_group_rows(group: list[_ColumnMatch]) -> np.ndarray:
    """Return the mask of sampled rows whose combination of values in `group` is in the reference."""
    combinations = pd.MultiIndex.from_arrays([match.reference_indices for match in group])
    return pd.MultiIndex.from_arrays([match.table_indices for match in group]).isin(combinations)


@dataclass(frozen=True)
class ReferenceTable:
    """A reference table aligned with one group of the table's `columns`, ignoring case and spacing."""

    name: str
    columns: tuple[str, ...]
    column_values: list[np.ndarray]  # per column, the distinct values in the table's spelling
    combinations: np.ndarray  # [combinations, columns]: distinct rows, as indices into `column_values`
    context_values: dict[str, np.ndarray]  # other reference columns, one text per combination
    observed_hashes: np.ndarray  # the distinct combinations of the training table, listed or not
    observed_counts: np.ndarray  # the row count of each of `observed_hashes`
    coverage: float  # the listed fraction of the training rows that have no empty cell in `columns`

    @classmethod
    def from_alignment(
        cls,
        name: str,
        table: ChunkedTable,
        reference: Table,
        column_mapping: Mapping[str, str],
        params: SupervisionHyperparameters,
    ) -> Self:
        values, index_columns = [], []
        distinct_rows, row_counts = table.count_combinations(list(column_mapping))
        for cells, reference_column in zip(distinct_rows.columns, column_mapping.values(), strict=True):
            texts = reference.get_column(reference_column).to_numpy(False)
            value_indices, keys = pd.factorize(fold_case_and_spacing(texts))
            first_indices = np.unique(value_indices, return_index=True)[1]
            values.append(_adopt_table_spelling(cells, row_counts, keys, texts[first_indices]))
            index_columns.append(np.where(keys[value_indices] == "", _BLANK_INDEX, value_indices))
        combinations, first_indices = np.unique(np.stack(index_columns, 1), axis=0, return_index=True)
        partial = cls(
            name, tuple(column_mapping), values, combinations, {}, np.empty(0, np.int64), np.empty(0), 0
        )
        value_indices, hashes = partial._encode_rows(distinct_rows)
        row_combinations = partial._find_combinations(value_indices)
        observed_hashes, hash_indices = np.unique(hashes, return_inverse=True)
        observed_counts = np.bincount(hash_indices, row_counts).astype(np.int64)
        listed_combinations = row_combinations[row_combinations >= 0]
        context = {}
        for column in (column for column in reference.column_names if column not in column_mapping.values()):
            texts = reference.get_column(column).to_numpy(False)
            extended_hashes = _hash_rows(np.stack([*index_columns, pd.factorize(texts)[0]], 1))
            is_determined = len(np.unique(extended_hashes)) == len(combinations)
            # A context column is useful only if it groups rows that the aligned columns separate.
            group_count = len(set(texts[first_indices][listed_combinations]))
            if is_determined and 1 < group_count <= len(set(listed_combinations)) / 2:
                context[column] = texts[first_indices]
        filled_counts = row_counts * (value_indices != _BLANK_INDEX).all(1)
        coverage = float(filled_counts[row_combinations >= 0].sum() / max(filled_counts.sum(), 1))
        context_values = dict(list(context.items())[: params.max_context_columns])
        return cls(
            name,
            tuple(column_mapping),
            values,
            combinations,
            context_values,
            observed_hashes,
            observed_counts,
            coverage,
        )

    def lookup_context_columns(self, table: Table) -> dict[str, pa.Array]:
        """Return the context columns for `table`. An unlisted row is blank, so an error adds no evidence."""
        indices = self._find_combinations(self._encode_rows(table)[0]) if self.context_values else None
        return {
            name: pa.array(np.append(texts, "")[indices], TEXT_TYPE)
            for name, texts in self.context_values.items()
        }

    def predict_errors(self, table: Table, params: SupervisionHyperparameters) -> pd.DataFrame:
        """Return `row`, `column`, `text` (or None), `p_error` and `p_text` for the unlisted rows.

        The competing hypotheses are that one of the columns is wrong, or that the reference is incomplete.
        """
        value_indices, hashes = self._encode_rows(table)
        rows = np.flatnonzero(
            (self._find_combinations(value_indices) < 0) & (value_indices != _BLANK_INDEX).any(1)
        )
        value_indices = value_indices[rows]
        row_counts = np.maximum(self._count_training_rows(hashes[rows]), 1)
        hypotheses = []
        for column_index, name in enumerate(self.columns):
            weight, suggestions, confidence = self._score_column_error(
                column_index, value_indices, table.get_column(name).take(rows), params
            )
            # A frequent combination whose correction is rare may be the table's own convention.
            corrected = np.where(
                np.arange(len(self.columns)) == column_index, suggestions[:, None], value_indices
            )
            frequency_ratios = np.maximum(self._count_training_rows(_hash_rows(corrected)), 1) / row_counts**2
            weight *= np.clip(frequency_ratios, params.min_frequency_factor, params.max_frequency_factor)
            text = np.where(suggestions >= 0, self.column_values[column_index][suggestions], np.array(None))
            hypothesis = {"row": rows, "column": name, "text": text, "p_error": weight, "p_text": confidence}
            hypotheses.append(pd.DataFrame(hypothesis))
        predictions = pd.concat(hypotheses, ignore_index=True)
        # An unlisted entity may share a value with a listed one, as often as listed entities do.
        shared_fractions = np.where(value_indices >= 0, self._shared_fractions, 1).min(1)
        shared_fractions = shared_fractions.clip(max=params.max_shared_fraction) * (value_indices >= 0).any(1)
        uncovered_weights = (1 - self.coverage) * (
            params.uncovered_weight + params.shared_value_weight * shared_fractions
        )
        incomplete_weights = np.tile(params.base_incomplete_weight + uncovered_weights, len(hypotheses))
        predictions["p_error"] /= predictions.groupby("row")["p_error"].transform("sum") + incomplete_weights
        predictions["p_text"] *= predictions["p_error"]
        return predictions[predictions["p_error"] > 0]

    def _score_column_error(
        self,
        column_index: int,
        value_indices: np.ndarray,
        cells: pa.Array,
        params: SupervisionHyperparameters,
    ) -> tuple[np.ndarray, ...]:
        """Return the `[rows]` weight, suggested value index and confidence of an error in `column_index`."""
        own_indices = value_indices[:, column_index]
        is_other_column = np.arange(len(self.columns)) != column_index
        combinations = self.combinations[self.combinations[:, column_index] >= 0]
        keys, first_indices, sizes = np.unique(
            _hash_rows(combinations[:, is_other_column]), return_index=True, return_counts=True
        )
        group_ids = pd.Index(keys).get_indexer(_hash_rows(value_indices[:, is_other_column]))
        fit_counts = np.append(sizes, 0)[group_ids]
        suggestions = np.where(
            (fit_counts == 1) & is_other_column.any(),
            combinations[first_indices[group_ids], column_index],
            UNLISTED_INDEX,
        )

        texts = fold_case_and_spacing(cells.to_numpy(False))
        folded_values = self._folded_values[column_index].to_numpy()
        query_rows, neighbors = (
            indices.numpy() for indices in self._edit_indexes[column_index].find_neighbors(texts)
        )
        query_rows, neighbors = np.unique(np.stack([query_rows, neighbors]), axis=1)
        trial_rows = np.where(is_other_column, value_indices[query_rows], neighbors[:, None])
        is_listed = self._find_combinations(trial_rows) >= 0
        query_rows, neighbors = query_rows[is_listed], neighbors[is_listed]
        neighbor_counts = np.bincount(query_rows, minlength=len(own_indices))
        suggestions[query_rows] = neighbors
        letter_counts = pd.Series(texts, dtype=object).str.count(r"[^\W\d]").to_numpy()
        # Require letters, because a code or number is one edit away from many others.
        has_letters = letter_counts >= params.min_misspelling_letters
        distance = cpdist(texts, folded_values[suggestions], scorer=OSA.normalized_distance)
        is_misspelled = (
            (suggestions >= 0)
            & (own_indices == UNLISTED_INDEX)
            & has_letters
            & (distance <= params.max_misspelling_distance)
        )

        weight = np.select(
            [fit_counts == 1, fit_counts > 1],
            [
                params.unique_fit_weight
                * is_other_column.any()
                * (sizes == 1).mean() ** params.uniqueness_exponent,
                params.ambiguous_fit_weight * (own_indices >= 0),
            ],
        )
        weight = (
            weight
            + params.unlisted_value_weight * (own_indices == UNLISTED_INDEX)
            + params.misspelling_weight * is_misspelled
        )
        confidence = (
            np.where(is_misspelled | (fit_counts == 1), 1, params.ambiguous_confidence)
            / np.maximum(neighbor_counts, 1)
            * (suggestions >= 0)
        )
        blank_factors = np.where(
            own_indices == _BLANK_INDEX, params.blank_weight_factor * (fit_counts == 1), 1
        )
        return weight * blank_factors, suggestions, confidence

    @cached_property
    def _folded_values(self) -> list[pd.Index]:
        return [pd.Index(fold_case_and_spacing(values), object) for values in self.column_values]

    @cached_property
    def _edit_indexes(self) -> list[SingleEditIndex]:
        return [SingleEditIndex(keys.to_numpy(), torch.device("cpu")) for keys in self._folded_values]

    @cached_property
    def _shared_fractions(self) -> np.ndarray:
        """`[columns]`: the fraction of combinations whose value also occurs in another combination."""
        return np.array([pd.Series(column).duplicated(keep=False).mean() for column in self.combinations.T])

    @cached_property
    def _combination_hashes(self) -> pd.Index:
        return pd.Index(_hash_rows(self.combinations))

    def _encode_rows(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return `[rows, columns]` value indices, and row hashes that distinguish unlisted values."""
        value_indices, hash_columns = [], []
        for name, keys in zip(self.columns, self._folded_values, strict=True):
            cells = table.get_column(name).dictionary_encode()
            texts = fold_case_and_spacing(cells.dictionary.to_numpy(False))
            cell_indices = cells.indices.to_numpy()
            indices = np.where(texts == "", _BLANK_INDEX, keys.get_indexer(texts))
            value_indices.append(indices[cell_indices])
            hash_columns.append(
                np.where(indices == UNLISTED_INDEX, hash_array(texts).view(np.int64), indices)[cell_indices]
            )
        return np.stack(value_indices, 1), _hash_rows(np.stack(hash_columns, 1))

    def _find_combinations(self, value_indices: np.ndarray) -> np.ndarray:
        """Return the index of each row in `combinations`, or -1."""
        return self._combination_hashes.get_indexer(_hash_rows(value_indices))

    def _count_training_rows(self, hashes: np.ndarray) -> np.ndarray:
        return np.append(self.observed_counts, 0)[pd.Index(self.observed_hashes).get_indexer(hashes)]


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(rows), np.int64)
    for column in rows.T:
        hashes = hash_array(hashes * 31 + hash_array(column).view(np.int64)).view(np.int64)
    return hashes


def _adopt_table_spelling(
    cells: pa.Array, cell_counts: np.ndarray, keys: np.ndarray, reference_texts: np.ndarray
) -> np.ndarray:
    """Return the most frequent spelling of each key in `cells`, or else its text in their letter case."""
    encoded = cells.dictionary_encode()
    order = np.argsort(-np.bincount(encoded.indices.to_numpy(), cell_counts), kind="stable")
    table_texts = encoded.dictionary.take(order).to_numpy(False)
    spellings = pd.Series(table_texts, pd.Index(fold_case_and_spacing(table_texts), object), object)
    spellings = spellings[~spellings.index.duplicated()].reindex(keys).reset_index(drop=True)
    is_in_table, unchanged = spellings.notna(), pd.Series(reference_texts, dtype=object)
    case_variants = [unchanged, unchanged.str.upper(), unchanged.str.lower(), unchanged.str.title()]
    best_variant = max(case_variants, key=lambda texts: (texts == spellings)[is_in_table].sum())
    best_variant = best_variant.where(fold_case_and_spacing(best_variant.to_numpy(object)) == keys, unchanged)
    return spellings.where(is_in_table, best_variant).to_numpy(object)
