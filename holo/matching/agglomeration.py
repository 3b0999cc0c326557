"""Average-linkage clustering of a sparse graph of match probabilities."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from holo.matching.records import RecordPairs, find_connected_components, select_rows
from holo.similarity.sorting import factorize_unordered_pairs, sort_with_order
from holo.tensor_ops import (
    arange_like,
    count_indices,
    expand_segments,
    find_nonzero,
    gather_rows,
    hash_combine,
    segment_argmax,
    segment_max,
    segment_sum,
)

# Cap on a cluster's size in average linkage, because blocking omits pairs between large clusters.
MAX_LINKAGE_MEMBERS = 12
# Minimum mean probability between merged clusters, relative to the threshold.
_MIN_MEAN_PROBABILITY_RATIO = 0.6
_MEMBER_PAIR_COUNT = 16  # sampled to estimate the mean probability between two clusters


@dataclass(frozen=True)
class ClusterEdges:
    """The compared record pairs between pairs of clusters. Every tensor is `[edges]`."""

    pairs: RecordPairs  # of clusters, each named by its lowest record index
    sums: Tensor  # of the probabilities; -inf if the clusters must stay apart
    counts: Tensor
    maxima: Tensor

    @classmethod
    def from_probabilities(cls, pairs: RecordPairs, probabilities: Tensor) -> Self:
        return cls(pairs, probabilities, torch.ones_like(probabilities), probabilities)

    def __getitem__(self, indices: Tensor) -> Self:
        return type(self)(self.pairs[indices], *select_rows(indices, self.sums, self.counts, self.maxima))

    def contract_nodes(self, node_mapping: Tensor) -> Self:
        """Replace each node by its entry in `node_mapping`, add up parallel edges, and drop loops."""
        left, right = self.pairs.gather_values(node_mapping)
        left, right, sums, counts, maxima = select_rows(
            left != right, left, right, self.sums, self.counts, self.maxima
        )
        left, right, edge_indices = factorize_unordered_pairs(left, right, len(node_mapping))
        return type(self)(
            RecordPairs(left, right),
            segment_sum(sums, edge_indices, len(left)),
            segment_sum(counts, edge_indices, len(left)),
            segment_max(maxima, edge_indices, len(left)),
        )

    def add_barriers(self, cannot_link: RecordPairs) -> Self:
        infinities = self.sums.new_full((len(cannot_link),), -torch.inf)
        pairs = RecordPairs(
            torch.cat([self.pairs.left, cannot_link.left]), torch.cat([self.pairs.right, cannot_link.right])
        )
        columns = (self.sums, self.counts, self.maxima)
        return type(self)(pairs, *(torch.cat([column, infinities]) for column in columns))


def is_mergeable(max_probabilities: Tensor, mean_probabilities: Tensor, threshold: float) -> Tensor:
    """Return whether two clusters merge, given the maximum and mean probability of the pairs between them."""
    return (max_probabilities >= threshold) & (mean_probabilities >= _MIN_MEAN_PROBABILITY_RATIO * threshold)


def merge_clusters(
    clusters: Tensor,
    edges: ClusterEdges,
    threshold: float,
    cannot_link: RecordPairs,
) -> Tensor:
    """Merge `clusters` by average linkage, and return the lowest record index of each record's cluster.

    Each of the initial `clusters`, `[records]`, has weight 1, and a pair without an edge has probability 0.
    No merge joins a pair in `cannot_link`.
    """
    record_count = len(clusters)
    strong_pairs = edges.pairs[edges.maxima >= threshold]
    components = find_connected_components(record_count, RecordPairs(*strong_pairs.gather_values(clusters)))
    edges = edges[find_nonzero(edges.pairs.is_within(gather_rows(components, clusters)))]
    edges = edges.add_barriers(cannot_link).contract_nodes(clusters)
    member_counts = torch.ones_like(clusters)
    while True:
        weights = torch.mul(*edges.pairs.gather_values(member_counts.clamp(max=MAX_LINKAGE_MEMBERS)))
        means = edges.sums / torch.maximum(edges.counts, weights)
        is_eligible = is_mergeable(edges.maxima, means, threshold)
        is_constrained = edges.pairs.sum_by_record(edges.sums.isinf(), record_count) > 0
        if not is_eligible.any():
            return clusters
        merged_pairs = _select_merges(
            edges.pairs[is_eligible], means[is_eligible], member_counts, is_constrained
        )
        node_mapping = find_connected_components(record_count, merged_pairs)
        clusters, edges = gather_rows(node_mapping, clusters), edges.contract_nodes(node_mapping)
        member_counts = segment_sum(member_counts, node_mapping, record_count)


def sample_member_pairs(clusters: Tensor, cluster_pairs: RecordPairs, members: Tensor) -> RecordPairs:
    """Return record pairs between each of `cluster_pairs`: all, or `_MEMBER_PAIR_COUNT` random ones.

    Only the records in `members` are paired.
    """
    member_clusters, order = sort_with_order(gather_rows(clusters, members), len(clusters))
    members, sizes = gather_rows(members, order), count_indices(member_clusters, len(clusters))
    starts = sizes.cumsum(0) - sizes
    pair_counts = sizes[cluster_pairs.left] * sizes[cluster_pairs.right]
    edge_indices, positions = expand_segments(pair_counts.clamp(max=_MEMBER_PAIR_COUNT))
    pairs, pair_counts = cluster_pairs[edge_indices], pair_counts[edge_indices]
    random_positions = (hash_combine(pairs.keys, positions, 0) >> 1).abs() % pair_counts
    positions = torch.where(pair_counts > _MEMBER_PAIR_COUNT, random_positions, positions)
    return RecordPairs.from_indices(
        members[starts[pairs.left] + positions // sizes[pairs.right]],
        members[starts[pairs.right] + positions % sizes[pairs.right]],
    )


def _select_merges(
    pairs: RecordPairs, scores: Tensor, member_counts: Tensor, is_constrained: Tensor
) -> RecordPairs:
    """Return the `pairs` of clusters that can merge in one step.

    They are the best for both clusters, or the best for a small unconstrained cluster if the other is so
    large that absorbing it does not change its weight. Otherwise a hub would take one step per neighbour.
    """
    endpoints = torch.stack([pairs.left, pairs.right], 1)
    # Random tie-breaking lets many members of a clique merge in one iteration.
    tie_breakers = hash_combine(pairs.left, pairs.right, len(pairs)) & (2**32 - 1)
    priorities = (scores.clamp(max=2) * 1000).round().long() * 2**32 + tie_breakers
    best_edges = segment_argmax(priorities.repeat_interleave(2), endpoints.flatten(), len(member_counts)) // 2
    is_best = gather_rows(best_edges, endpoints) == arange_like(scores)[:, None]
    is_large = gather_rows(member_counts, endpoints) >= MAX_LINKAGE_MEMBERS
    is_absorbed = is_best & ~gather_rows(is_constrained, endpoints) & ~is_large & is_large.flip(1)
    return pairs[is_best.all(1) | is_absorbed.any(1)]
