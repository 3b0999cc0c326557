"""Per-field similarities of record pairs: from 0 to 1 (equal values), or NaN if a value is missing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import torch
from rapidfuzz.distance import OSA
from rapidfuzz.process import cpdist
from torch import Tensor

from holo.errors import InputError
from holo.matching.column_types import MAX_CONFLICT_SIMILARITY
from holo.matching.records import MISSING_CODE, EncodedField, RecordPairs, Records, select_rows
from holo.similarity.sorting import factorize_unordered_pairs
from holo.tensor_ops import (
    find_nonzero,
    find_sorted,
    gather_or_default,
    gather_rows,
    get_batch_size,
    map_parallel,
    segment_max,
)

_MAX_UNEQUAL_SIMILARITY = 0.99  # keeps unequal values out of the exact match level
_MIN_EQUIVALENT_SIMILARITY = 0.985  # of values that differ only in notation, so never conflict
_PAIR_BATCH_SIZE = 1 << 18


@dataclass(frozen=True)
class ComparisonVectors:
    pairs: RecordPairs
    similarities: Tensor  # [pairs, fields], float16

    @classmethod
    def from_pairs(cls, records: Records, pairs: RecordPairs) -> Self:
        similarities = torch.empty(
            (len(pairs), len(records.encoded_fields)), dtype=torch.half, device=records.device
        )

        def compare_batch(task: tuple[int, int]) -> None:
            batch, column = slice(task[1], task[1] + batch_size), records.encoded_fields[task[0]]
            similarities[batch, task[0]] = compute_field_similarity(
                column, *pairs[batch].gather_values(column.codes)
            )

        # The first batch of a field also prepares its values, so the largest field is first and last.
        batch_size = get_batch_size(_PAIR_BATCH_SIZE, records.device)
        sizes = [column.distinct_values.texts.nbytes for column in records.encoded_fields]
        field_indices, starts = (
            sorted(range(len(sizes)), key=sizes.__getitem__),
            range(0, len(pairs), batch_size),
        )
        tasks = [*product(field_indices[::-1], starts[:1]), *product(field_indices, starts[1:])]
        list(map_parallel(compare_batch, tasks, records.device))
        _compare_swapped_fields(records, pairs, similarities)
        return cls(pairs, similarities)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: Tensor | slice) -> Self:
        left, right, similarities = select_rows(index, self.pairs.left, self.pairs.right, self.similarities)
        return type(self)(RecordPairs(left, right), similarities)

    def detect_conflicts(self, records: Records, field_indices: Sequence[int] | None = None) -> Tensor:
        """Return `[pairs, fields]`: whether the values are different valid values, not forms of one.

        Only the fields in `field_indices` are examined, or all if it is None.
        """
        is_conflict = torch.zeros_like(self.similarities, dtype=torch.bool)

        def examine_field(index: int) -> None:
            column, field_similarities = records.encoded_fields[index], self.similarities[:, index].float()
            pair_indices = find_nonzero(field_similarities < _MIN_EQUIVALENT_SIMILARITY)
            comparison = column.field.comparison
            if len(pair_indices) and not comparison.is_multivalued:
                left_codes, right_codes, inverse = factorize_unordered_pairs(
                    *self.pairs[pair_indices].gather_values(column.codes), len(column.values)
                )
                similarities = segment_max(
                    gather_rows(field_similarities, pair_indices), inverse, len(left_codes)
                )
                is_conflict[pair_indices, index] = comparison.detect_conflicts(
                    column.distinct_values, left_codes, right_codes, similarities
                )[inverse]

        indices = range(len(records.encoded_fields)) if field_indices is None else field_indices
        list(map_parallel(examine_field, indices, records.device))
        return is_conflict

    def reindex_pairs(self, records: Records, pairs: RecordPairs) -> Self:
        """Return the vectors of `pairs`, computing only those that `self` does not contain."""
        cached_indices = find_sorted(self.pairs.keys, pairs.keys)
        similarities = gather_or_default(self.similarities, cached_indices)
        new_indices = find_nonzero(cached_indices < 0)
        similarities[new_indices] = self.from_pairs(records, pairs[new_indices]).similarities
        return type(self)(pairs, similarities)


def compute_field_similarity(column: EncodedField, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Return the similarities, `[pairs]`, comparing each distinct pair of codes once."""
    is_present = (left_codes != MISSING_CODE) & (right_codes != MISSING_CODE)
    similarities = torch.where(is_present, 1.0, torch.nan)
    unequal_indices = find_nonzero(is_present & (left_codes != right_codes))
    if len(unequal_indices):
        left_codes, right_codes, inverse = factorize_unordered_pairs(
            gather_rows(left_codes, unequal_indices),
            gather_rows(right_codes, unequal_indices),
            len(column.values),
        )
        distinct = _compute_similarities(column, left_codes, right_codes).clamp(0, _MAX_UNEQUAL_SIMILARITY)
        similarities.scatter_(0, unequal_indices, gather_rows(distinct, inverse))
    return similarities


def _compare_swapped_fields(records: Records, pairs: RecordPairs, similarities: Tensor) -> None:
    """Compare crosswise, in place, the pairs in which one record has the values of two fields exchanged."""
    for first_index, second_index, translation in records.swappable_fields:
        first, second = records.encoded_fields[first_index], records.encoded_fields[second_index]
        translated_codes = gather_rows(translation, first.codes)
        directions = ((pairs.left, pairs.right), (pairs.right, pairs.left))
        for source, target in directions:
            pair_indices = find_nonzero(
                gather_rows(translated_codes, source) == gather_rows(second.codes, target)
            )
            other_values = (
                column.values[column.codes[rows[pair_indices]].cpu().numpy()]
                for column, rows in ((first, target), (second, source))
            )
            crossed = similarities.new_tensor(cpdist(*other_values, scorer=OSA.normalized_similarity))
            direct = similarities[pair_indices][:, [first_index, second_index]].nan_to_num(1).amin(1)
            is_swap = (crossed >= MAX_CONFLICT_SIMILARITY) & (crossed > direct)
            pair_indices, crossed = pair_indices[is_swap], crossed[is_swap]
            similarities[pair_indices, first_index] = _MAX_UNEQUAL_SIMILARITY
            similarities[pair_indices, second_index] = crossed.clamp(max=_MAX_UNEQUAL_SIMILARITY)


def _compute_similarities(column: EncodedField, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Call the column's comparison, and validate its `[pairs]` result."""
    similarities = column.field.comparison.compute_similarity(column.distinct_values, left_codes, right_codes)
    if not isinstance(similarities, Tensor) or similarities.shape != left_codes.shape:
        raise InputError(
            f"compute_similarity of the comparison {column.field.column_type!r} must return a tensor "
            f"of shape {tuple(left_codes.shape)}."
        )
    return similarities.to(left_codes.device, torch.float)
