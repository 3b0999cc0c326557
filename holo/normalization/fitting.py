"""Fit the conventions of all columns of a table. The result depends on no mapping or label."""

from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.array_ops import compute_binomial_tail
from holo.normalization.columns import ColumnPass, StoredConvention
from holo.normalization.context import RowContext
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.swaps import SwappedColumns, find_swapped_columns
from holo.normalization.validity import RangeConvention
from holo.normalization.values import ColumnValues
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import Vocabulary

FITTED_COLUMNS_RESULT = "fitted_columns"  # the name of `fit_columns` in `holo.io.precomputation`


@dataclass(frozen=True)
class FittedColumn:
    """The findings are indexed by the position of the value in `codes`."""

    codes: np.ndarray  # of the column's values that occur in the table
    conventions: tuple[StoredConvention, ...]
    changes: pd.DataFrame
    suspicions: pd.DataFrame


@dataclass(frozen=True)
class FitInputs:
    """The fields are the arguments of `Normalizer.fit`."""

    vocabulary: Vocabulary
    value_counts: np.ndarray
    sample_codes: np.ndarray
    columns: Collection[int]
    params: NormalizationHyperparameters

    def compute_fingerprint(self) -> str:
        vocabulary, texts = self.vocabulary, pa.array(self.vocabulary.texts, TEXT_TYPE)
        description = vocabulary.formats, self.sample_codes.shape, sorted(self.columns), self.params
        digest = sha256(ascii(description).encode())
        for buffer in texts.buffers()[1:]:
            digest.update(buffer)
        for array in (vocabulary.column_indices, self.value_counts, self.sample_codes):
            digest.update(np.ascontiguousarray(array, np.int64))
        return digest.hexdigest()

    def fit_columns(self) -> tuple[list[SwappedColumns], list[FittedColumn]]:
        vocabulary, sample_codes, params = self.vocabulary, self.sample_codes, self.params
        swaps = find_swapped_columns(vocabulary, sample_codes, sorted(self.columns), params)
        unswapped_counts = self.value_counts.copy()
        for swap in swaps:  # a foreign value is no evidence for its column's conventions
            for side, column in enumerate(swap.columns):
                unswapped_counts[
                    swap.find_foreign_codes(vocabulary, side, vocabulary.codes_by_column[column])
                ] = 0
        passes = []
        codes_by_column = [codes[self.value_counts[codes] > 0] for codes in vocabulary.codes_by_column]
        for column, codes in enumerate(codes_by_column):
            passes.append(
                ColumnPass(get_column_values(vocabulary, column, codes, unswapped_counts[codes]), params)
            )
            if column in self.columns and len(codes):
                context = RowContext(vocabulary, sample_codes, column, params)
                passes[column].fit_conventions(codes.searchsorted(sample_codes[:, column]), context)
        ranges = {column: RangeConvention.fit(passes[column].values, params) for column in self.columns}
        for column, convention in _revise_zero_sentinels(ranges, vocabulary, sample_codes, params).items():
            passes[column].apply_convention(convention)
        return swaps, [
            FittedColumn(codes, tuple(column_pass.conventions), *column_pass.collect_findings())
            for codes, column_pass in zip(codes_by_column, passes, strict=True)
        ]


def get_sampling_interval(row_count: int, params: NormalizationHyperparameters) -> int:
    """Return the step between the rows that `Normalizer.fit` takes as its sample."""
    return max(-(-row_count // params.context_rows), 1)


def get_column_values(
    vocabulary: Vocabulary, column: int, codes: np.ndarray, counts: np.ndarray
) -> ColumnValues:
    texts = pa.array(vocabulary.texts[codes], TEXT_TYPE)
    return ColumnValues(texts, counts, vocabulary.formats[column], vocabulary.numbers[codes])


def _revise_zero_sentinels(
    ranges: dict[int, RangeConvention | None],
    vocabulary: Vocabulary,
    codes: np.ndarray,
    params: NormalizationHyperparameters,
) -> dict[int, RangeConvention]:
    """Use the sampled rows `codes` to decide where 0 is a placeholder.

    A 0 that a category explains is true. A 0 that accompanies the placeholders of another column is one too,
    since a record that lacks one measurement often lacks the next.
    """
    conventions = {column: convention for column, convention in ranges.items() if convention}
    is_zero = {
        column: vocabulary.numbers[codes[:, column]] == 0
        for column, convention in conventions.items()
        if convention.is_zero_isolated or 0 in convention.sentinels
    }
    is_unexplained = {
        column: not RowContext(vocabulary, codes, column, params).is_explained(mask)
        for column, mask in is_zero.items()
    }
    placeholders = [
        mask
        for column, mask in is_zero.items()
        if 0 in conventions[column].sentinels and is_unexplained[column]
    ]
    for column, mask in is_zero.items():
        is_accompanied = any(
            mask[other].sum() >= params.min_valid_fraction * other.sum()
            and compute_binomial_tail(mask[other].sum(), other.sum(), mask.mean())
            < params.max_chance_probability
            for other in placeholders
        )
        is_sentinel = is_unexplained[column] and (0 in conventions[column].sentinels or is_accompanied)
        conventions[column] = conventions[column].with_zero_as_sentinel(is_sentinel)
    return conventions
