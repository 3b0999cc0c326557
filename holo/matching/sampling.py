"""A weighted sample of all record pairs, on which the model is fitted."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from holo.matching.comparisons import ComparisonVectors
from holo.matching.records import MISSING_CODE, RecordPairs, Records, select_rows
from holo.similarity.sorting import sort_with_order
from holo.tensor_ops import (
    count_indices,
    find_sorted,
    gather_rows,
    hash_combine,
    map_parallel,
    sample_uniform_like,
)

_RANDOM_PAIR_COUNT = 8_000
_SHARED_VALUE_PAIR_COUNT = 24_000  # divided among the fields


@dataclass(frozen=True)
class PairSample:
    """An importance sample of all pairs: candidates, pairs that share a value, and uniform random pairs."""

    comparison_vectors: ComparisonVectors
    sampling_weights: Tensor  # [pairs], inverse inclusion probabilities
    is_candidate: Tensor  # [pairs], whether blocking generated the pair
    record_fraction: float  # fraction of the records whose candidates are all included

    @classmethod
    def from_candidates(
        cls, records: Records, candidates: ComparisonVectors, sample_size: int, seed: int
    ) -> Self:
        """Sample about `sample_size` candidates, and add random pairs."""
        record_fraction = min(sample_size / max(len(candidates), 1), 1)
        is_sampled = sample_uniform_like(records.content_hashes, seed) < record_fraction
        # Sample by record, so that competing candidates are included together.
        samples = [candidates.pairs[gather_rows(is_sampled, candidates.pairs.left)]]
        single_group = torch.zeros_like(records.encoded_fields[0].codes) + 1
        groupings = [single_group, *(column.codes for column in records.encoded_fields)]
        shared_count = min(_SHARED_VALUE_PAIR_COUNT // len(records.encoded_fields), len(records))

        def sample_grouping(index: int) -> tuple[RecordPairs, float]:
            count = shared_count if index else _RANDOM_PAIR_COUNT
            return _sample_within_groups(records, groupings[index], count, seed + 7 * index)

        group_pairs, rates = zip(
            *map_parallel(sample_grouping, range(len(groupings)), records.device), strict=True
        )
        samples += group_pairs
        pairs = RecordPairs.from_indices(
            torch.cat([sample.left for sample in samples]), torch.cat([sample.right for sample in samples])
        )
        is_candidate = find_sorted(candidates.pairs.keys, pairs.keys) >= 0
        exclusion_probabilities = 1 - record_fraction * is_candidate.double()
        for groups, rate in zip(groupings, rates, strict=True):
            is_same_group = (groups[pairs.left] == groups[pairs.right]) & (groups[pairs.left] != MISSING_CODE)
            exclusion_probabilities *= (-rate * is_same_group.double()).exp()
        return cls(
            candidates.reindex_pairs(records, pairs),
            (1 / (1 - exclusion_probabilities)).float(),
            is_candidate,
            record_fraction,
        )


def _sample_within_groups(
    records: Records, groups: Tensor, count: int, seed: int
) -> tuple[RecordPairs, float]:
    """Sample `count` pairs uniformly from those within `groups`, and return the expected draws per pair."""
    left, right = (
        select_rows(gather_rows(groups, side) != MISSING_CODE, side)[0] for side in records.side_indices
    )
    right_groups, right_order = sort_with_order(gather_rows(groups, right), len(groups) + 1)
    group_sizes = count_indices(right_groups, len(groups) + 2)
    cumulative_counts = gather_rows(group_sizes, gather_rows(groups, left)).cumsum(0)
    if not (pair_count := int(cumulative_counts[-1]) if len(cumulative_counts) else 0):
        return RecordPairs(left[:0], left[:0]), 0
    pair_indices = (hash_combine(torch.arange(count, device=groups.device), seed, 2) >> 1).abs() % pair_count
    left_positions = torch.searchsorted(cumulative_counts, pair_indices, right=True)
    group_ends = group_sizes.cumsum(0)[groups[left[left_positions]]]
    right_positions = group_ends - (cumulative_counts[left_positions] - pair_indices)
    expected_draws = count / pair_count * (2 if records.right_offset is None else 1)
    return RecordPairs.from_indices(left[left_positions], right[right_order[right_positions]]), expected_draws
