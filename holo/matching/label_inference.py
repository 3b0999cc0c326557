"""Infer the labels of all candidate pairs from a few noisy ones, after CDB (Li et al., SIGMOD 2017).

Dominance: a pair dominates another if it is at least as similar in every field. Dominating a labelled match
is evidence for a match, and being dominated by a labelled non-match is evidence against one.

Transitivity: records are agglomerated, the most similar first. A label is one vote on the edge between the
two clusters of its records, weighted by the estimated label error rate, so a wrong label can be outvoted.
"""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]  # only a budget needs them

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from holo.array_ops import pack_row_pairs, unpack_row_pairs

_MIN_PROBABILITY = 1e-4  # the matcher's probabilities are clipped to this distance from 0 and 1
_PRIOR_STDS = np.array([0.3, 1.0])  # of `logit_scale` and `vote_weight`, around their defaults
_LOGIT_SCALE_BOUNDS = (0.3, 2)  # range of the fitted `logit_scale`
_VOTE_WEIGHT_BOUNDS = (1, 8)  # range of the fitted `vote_weight`

_SIMILARITY_STEPS = 10  # quantization steps; dominance treats similarities within one step as equal
_BITSET_BATCH_SIZE = 1 << 27

_MERGE_ORDER_VOTE_WEIGHT = 2.0  # log odds; more would merge labelled records before their clusters form

_DOMINANCE_WEIGHT = 0.3  # of the dominance log ratio; low, as the matcher uses the same fields and labels
_DOMINANCE_PSEUDO_COUNT = 0.5  # smooths that ratio


@dataclass(frozen=True)
class LabelNoiseModel:
    logit_scale: float = 0.5  # multiplies the matcher's logits, which correlated errors make overconfident
    vote_weight: float = 5.0  # log odds that one label is correct

    @classmethod
    def fit(cls, probabilities: np.ndarray, yes_counts: np.ndarray, no_counts: np.ndarray) -> Self:
        """Return the MAP estimate from the vote counts of edges whose true labels are latent."""
        logits, prior_means = to_clipped_log_odds(probabilities), np.array([cls.logit_scale, cls.vote_weight])

        def fit_subset(mask: np.ndarray, weight_bounds: tuple[float, float]) -> np.ndarray:
            observations = logits[mask], yes_counts[mask], no_counts[mask]
            return minimize(
                _compute_negative_log_posterior,
                prior_means,
                (prior_means, *observations),
                bounds=[_LOGIT_SCALE_BOUNDS, weight_bounds],
            ).x

        # Only edges with several votes distinguish label errors from confident matcher errors.
        vote_weight = fit_subset(yes_counts + no_counts > 1, _VOTE_WEIGHT_BOUNDS)[1]
        return cls(*map(float, fit_subset(yes_counts + no_counts > 0, (vote_weight, vote_weight))))

    @property
    def error_rate(self) -> float:
        return float(expit(-self.vote_weight))

    def compute_log_odds(self, probabilities: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """Return the match log odds. `votes` is the number of positive minus negative labels."""
        return self.logit_scale * to_clipped_log_odds(probabilities) + self.vote_weight * votes


@dataclass(frozen=True)
class CandidateGraph:
    """Candidate pairs of records. With two tables, the right one's records follow the left one's."""

    record_count: int
    left: np.ndarray
    right: np.ndarray
    probabilities: np.ndarray  # [pairs], from the matcher, without enforcing the labels
    similarities: np.ndarray  # [pairs, fields], from 0 to 1, or NaN for a missing value
    votes: np.ndarray  # [pairs], 1 for a positive label, -1 for a negative one, otherwise 0
    is_one_to_one: bool = False


@dataclass(frozen=True)
class ClusterEdges:
    """Edges between two merged subclusters or two final clusters. Every array is `[edges]`."""

    left: np.ndarray  # one record of the cluster at each endpoint
    right: np.ndarray
    smaller_sizes: np.ndarray  # record counts of the two clusters
    larger_sizes: np.ndarray
    probabilities: np.ndarray  # mean over the pairs between the two clusters
    yes_counts: np.ndarray
    no_counts: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "ClusterEdges":
        return ClusterEdges(*(array[index] for array in vars(self).values()))


@dataclass(frozen=True)
class Agglomeration:
    clusters: np.ndarray  # [records], the lowest record index of the cluster
    edges: ClusterEdges
    edge_indices: np.ndarray  # [pairs], indices into `edges`

    @property
    def is_merged(self) -> np.ndarray:
        return self.clusters[self.edges.left] == self.clusters[self.edges.right]

    @property
    def affected_pair_counts(self) -> np.ndarray:
        """The approximate number of misclassified record pairs if an edge is decided wrongly, `[edges]`."""
        cluster_sizes = np.bincount(self.clusters)[self.clusters[self.edges.left]]
        smaller_sizes = self.edges.smaller_sizes
        return np.where(
            self.is_merged,
            smaller_sizes * (cluster_sizes - smaller_sizes),
            smaller_sizes * self.edges.larger_sizes,
        )


@dataclass(frozen=True)
class LabelInference:
    graph: CandidateGraph  # its probabilities include `dominance_log_odds`
    dominance_log_odds: np.ndarray  # [pairs]
    agglomeration: Agglomeration
    noise_model: LabelNoiseModel

    @property
    def clusters(self) -> np.ndarray:
        return self.agglomeration.clusters

    @property
    def is_match(self) -> np.ndarray:
        """Whether each pair is within one cluster, `[pairs]`."""
        return self.clusters[self.graph.left] == self.clusters[self.graph.right]

    @property
    def log_odds(self) -> np.ndarray:
        """The match log odds of each pair's edge, `[pairs]`."""
        edges = self.agglomeration.edges
        votes = edges.yes_counts - edges.no_counts
        return self.noise_model.compute_log_odds(edges.probabilities, votes)[self.agglomeration.edge_indices]

    @property
    def is_overruled(self) -> np.ndarray:
        """Whether each pair has a label that the clustering contradicts, `[pairs]`."""
        return self.graph.votes == np.where(self.is_match, -1, 1)


def propagate_labels(graph: CandidateGraph) -> LabelInference:
    """Apply dominance, fit the noise model on an initial clustering, and cluster again with it."""
    levels = quantize_similarities(graph.similarities)
    # Exclude a pair's own label, which counts as a vote during agglomeration.
    positive_counts = (count_dominated(levels, levels[graph.votes > 0]) - (graph.votes > 0)).clip(0)
    negative_counts = (count_dominating(levels, levels[graph.votes < 0]) - (graph.votes < 0)).clip(0)
    dominance_log_odds = _DOMINANCE_WEIGHT * np.log(
        (positive_counts + _DOMINANCE_PSEUDO_COUNT) / (negative_counts + _DOMINANCE_PSEUDO_COUNT)
    )
    graph = replace(graph, probabilities=expit(to_clipped_log_odds(graph.probabilities) + dominance_log_odds))
    edges = agglomerate_records(graph, LabelNoiseModel()).edges
    noise_model = LabelNoiseModel.fit(edges.probabilities, edges.yes_counts, edges.no_counts)
    return LabelInference(graph, dominance_log_odds, agglomerate_records(graph, noise_model), noise_model)


def agglomerate_records(graph: CandidateGraph, noise_model: LabelNoiseModel) -> Agglomeration:
    """Merge mutually best clusters until no edge has positive log odds."""
    clusters, edge_indices = np.arange(graph.record_count), np.zeros(len(graph.left), int)
    pending_pairs, closed_edges, closed_count = np.arange(len(graph.left)), [], 0
    while True:
        edges, pending_edge_indices = _build_edges(graph, clusters, pending_pairs)
        is_merging = _find_mutual_best_edges(graph, edges, noise_model)
        is_closed = is_merging if is_merging.any() else ~is_merging
        edge_indices[pending_pairs] = (closed_count + is_closed.cumsum() - 1)[pending_edge_indices]
        closed_edges.append(edges[is_closed])
        if not is_merging.any():
            columns = map(
                np.concatenate, zip(*(vars(edge_batch).values() for edge_batch in closed_edges), strict=True)
            )
            return Agglomeration(clusters, ClusterEdges(*columns), edge_indices)
        cluster_mapping = np.arange(graph.record_count)
        cluster_mapping[edges.right[is_merging]] = edges.left[is_merging]
        clusters = cluster_mapping[clusters]
        pending_pairs = pending_pairs[~is_closed[pending_edge_indices]]
        closed_count = closed_count + is_closed.sum()


def _build_edges(
    graph: CandidateGraph, clusters: np.ndarray, pair_indices: np.ndarray
) -> tuple[ClusterEdges, np.ndarray]:
    """Aggregate `pair_indices` into edges between `clusters`. Also return their edge indices."""
    endpoints = clusters[graph.left[pair_indices]], clusters[graph.right[pair_indices]]
    keys, edge_indices = np.unique(
        pack_row_pairs(np.minimum(*endpoints), np.maximum(*endpoints)), return_inverse=True
    )
    left_clusters, right_clusters = unpack_row_pairs(keys)
    cluster_sizes = np.bincount(clusters, minlength=graph.record_count)
    sums = np.bincount(edge_indices, graph.probabilities[pair_indices], len(keys))
    means = sums / np.bincount(edge_indices, minlength=len(keys))
    yes_counts, no_counts = (
        np.bincount(edge_indices[graph.votes[pair_indices] == vote], minlength=len(keys)) for vote in (1, -1)
    )
    smaller_sizes, larger_sizes = np.sort([cluster_sizes[left_clusters], cluster_sizes[right_clusters]], 0)
    edges = ClusterEdges(
        left_clusters, right_clusters, smaller_sizes, larger_sizes, means, yes_counts, no_counts
    )
    return edges, edge_indices


def _find_mutual_best_edges(
    graph: CandidateGraph, edges: ClusterEdges, noise_model: LabelNoiseModel
) -> np.ndarray:
    """Return whether each edge has positive log odds and ranks highest for both of its clusters."""
    votes = edges.yes_counts - edges.no_counts
    log_odds = noise_model.compute_log_odds(edges.probabilities, votes)
    eligible_edges = np.flatnonzero((log_odds > 0) & ((edges.larger_sizes == 1) | (not graph.is_one_to_one)))
    scores = (
        log_odds
        if graph.is_one_to_one
        else to_clipped_log_odds(edges.probabilities) + _MERGE_ORDER_VOTE_WEIGHT * votes
    )[eligible_edges]
    # Break ties randomly, or a cluster of identical records would grow by one record per iteration.
    order = eligible_edges[np.lexsort([np.random.default_rng(0).random(len(eligible_edges)), scores])]
    left_clusters, right_clusters, ranks = edges.left[order], edges.right[order], np.arange(len(order))
    best_ranks, is_selected = np.full(graph.record_count, -1), np.zeros(len(votes), bool)
    np.maximum.at(best_ranks, np.concatenate([left_clusters, right_clusters]), np.tile(ranks, 2))
    is_selected[order] = (best_ranks[left_clusters] == ranks) & (best_ranks[right_clusters] == ranks)
    return is_selected


def _compute_negative_log_posterior(
    parameters: np.ndarray,
    prior_means: np.ndarray,
    logits: np.ndarray,
    yes_counts: np.ndarray,
    no_counts: np.ndarray,
) -> float:
    logit_scale, vote_weight = parameters
    log_p_correct = log_expit(vote_weight)
    log_p_error = log_expit(-vote_weight)
    prior_logits = logit_scale * logits
    log_p_match = log_expit(prior_logits) + yes_counts * log_p_correct + no_counts * log_p_error
    log_p_non_match = log_expit(-prior_logits) + no_counts * log_p_correct + yes_counts * log_p_error
    return (
        np.square((parameters - prior_means) / _PRIOR_STDS).sum() / 2
        - np.logaddexp(log_p_match, log_p_non_match).sum()
    )


def to_clipped_log_odds(probabilities: np.ndarray) -> np.ndarray:
    return logit(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


def quantize_similarities(similarities: np.ndarray) -> np.ndarray:
    """Round to integer levels from 0 to `_SIMILARITY_STEPS`. A missing value gets the middle level."""
    return (np.nan_to_num(similarities, nan=0.5).clip(0, 1) * _SIMILARITY_STEPS).round().astype(np.uint8)


def count_dominated(levels: np.ndarray, reference_levels: np.ndarray) -> np.ndarray:
    """Count the `reference_levels` rows that each `levels` row dominates (both `[pairs, fields]`)."""
    if not reference_levels.size:
        return np.zeros(len(levels), int)
    # For each field and level, one bit per reference pair that does not exceed the level.
    bitsets = np.packbits(reference_levels.T[:, None, :] <= np.arange(_SIMILARITY_STEPS + 1)[:, None], axis=2)
    counts = []
    for batch in np.array_split(levels, len(levels) * reference_levels.size // _BITSET_BATCH_SIZE + 1):
        dominated_bits = np.bitwise_and.reduce(bitsets[np.arange(len(bitsets))[:, None], batch.T], 0)
        counts.append(np.bitwise_count(dominated_bits).sum(1, int))
    return np.concatenate(counts)


def count_dominating(levels: np.ndarray, reference_levels: np.ndarray) -> np.ndarray:
    return count_dominated(_SIMILARITY_STEPS - levels, _SIMILARITY_STEPS - reference_levels)
