"""Blocks of rows in which two columns have changed places."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.normalization.context import RowContext
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import Vocabulary

_TYPE_PATTERNS = {
    "number": r"^[-+]?[\d.,]+$",
    "date": r"^\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}",
    "email address": "@",
    "digits": r"^[^A-Za-z]+$",
    "words": r"^\D+$",
    "code": ".",
}


def _build_signatures(texts: np.ndarray, is_by_type: bool) -> np.ndarray:
    """Return the texts, or their coarse types. A blank has the empty signature."""
    if not is_by_type:
        return texts
    array = pa.array(texts, TEXT_TYPE)
    masks = [pc.match_substring_regex(array, pattern).to_numpy(False) for pattern in _TYPE_PATTERNS.values()]
    return np.select(masks, list(_TYPE_PATTERNS), "").astype(object)


@dataclass(frozen=True)
class SwappedColumns:
    """Two columns, each with the signatures that belong to the other."""

    columns: tuple[int, ...]
    foreign_signatures: tuple[np.ndarray, ...]  # by column
    is_by_type: bool

    def find_foreign_codes(self, vocabulary: Vocabulary, side: int, codes: np.ndarray) -> np.ndarray:
        """Return the distinct `codes`, of the column at `side`, whose values belong to the other column."""
        codes = pd.unique(codes)
        signatures = _build_signatures(vocabulary.texts[codes], self.is_by_type)
        return codes[pd.Index(signatures, object).isin(self.foreign_signatures[side])]

    def find_rows(self, vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
        """Return the indices of the swapped rows of the `[rows, columns]` table `codes`."""
        left, right = (
            np.isin(codes[:, column], self.find_foreign_codes(vocabulary, side, codes[:, column]))
            for side, column in enumerate(self.columns)
        )
        return np.flatnonzero(left & right)


def find_swapped_columns(
    vocabulary: Vocabulary, codes: np.ndarray, columns: list[int], params: NormalizationHyperparameters
) -> list[SwappedColumns]:
    """Return disjoint pairs of `columns` that are swapped in a run of the sampled rows `codes`."""
    swaps: list[SwappedColumns] = []
    for is_by_type in (False, True):
        signatures = {
            column: _encode_signatures(vocabulary, codes[:, column], is_by_type) for column in columns
        }
        pairs = (
            (column, other)
            for index, column in enumerate(columns)
            for other in columns[index + 1 : index + 1 + params.max_swap_distance]
            if not signatures[column].counts.keys().isdisjoint(signatures[other].counts)
        )
        for pair in pairs:
            left, right = signatures[pair[0]], signatures[pair[1]]
            if (
                any(set(pair) & set(swap.columns) for swap in swaps)
                or not (left_mask := left.find_foreign_rows(right)).any()
            ):
                continue
            right_mask = right.find_foreign_rows(left)
            is_swapped, context = left_mask & right_mask, RowContext(vocabulary, codes, pair[0], params)
            if _is_block(is_swapped, left_mask | right_mask, params) and not context.is_explained(
                is_swapped, pair
            ):
                foreign_signatures = (
                    left.list_foreign_signatures(right),
                    right.list_foreign_signatures(left),
                )
                swaps.append(SwappedColumns(pair, foreign_signatures, is_by_type))
    return swaps


@dataclass(frozen=True)
class _ColumnSignatures:
    ids: np.ndarray  # [rows]
    signatures: np.ndarray  # by id
    counts: dict[str, int]  # of rows, by signature other than the empty one

    def find_foreign_rows(self, other: "_ColumnSignatures") -> np.ndarray:
        """Return the mask of the rows whose signature is more frequent in `other`."""
        is_foreign = [
            other.counts.get(signature, 0) > self.counts.get(signature, 0) for signature in self.signatures
        ]
        return np.array(is_foreign, bool)[self.ids]

    def list_foreign_signatures(self, other: "_ColumnSignatures") -> np.ndarray:
        return np.array(
            [signature for signature, count in other.counts.items() if count > self.counts.get(signature, 0)],
            object,
        )


def _encode_signatures(vocabulary: Vocabulary, codes: np.ndarray, is_by_type: bool) -> _ColumnSignatures:
    code_ids, distinct_codes = pd.factorize(codes)
    ids, signatures = pd.factorize(_build_signatures(vocabulary.texts[distinct_codes], is_by_type))
    counts = dict(zip(signatures, np.bincount(ids[code_ids]).tolist(), strict=True))
    counts.pop("", None)
    return _ColumnSignatures(ids[code_ids], signatures, counts)


def _is_block(is_swapped: np.ndarray, is_foreign: np.ndarray, params: NormalizationHyperparameters) -> bool:
    """Return whether foreign values come in pairs, in a minority of rows that mostly follow each other."""
    count = is_swapped.sum()
    return bool(
        params.min_swapped_rows <= count <= params.max_swapped_fraction * len(is_swapped)
        and count >= params.min_convention_fraction * is_foreign.sum()
        and (is_swapped[1:] & is_swapped[:-1]).sum() >= params.min_convention_fraction * (count - 1)
    )
