"""Active learning: select the record pairs to label next.

Without a budget, selection is query by committee, as in ALIAS (Sarawagi and Bhamidipaty, KDD 2002). With a
budget, it ranks cluster edges by expected error and skips pairs that another selected label would imply.
"""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph", "scipy.special"]  # only a budget needs them

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.special import expit
from torch import Tensor

from holo.matching.clustering import MatchDecision, decide_matches
from holo.matching.constraints import MatchConstraints
from holo.matching.diagnostics import NearTwins
from holo.matching.fitting import MatcherFit
from holo.matching.label_inference import (
    CandidateGraph,
    LabelInference,
    propagate_labels,
    quantize_similarities,
)
from holo.matching.records import MatchLabels, RecordPairs, pack_unordered_pairs
from holo.matching.settings import ActiveLearningSettings, MatchSettings
from holo.tensor_ops import (
    HashIndex,
    arange_like,
    find_nonzero,
    find_sorted,
    gather_rows,
    sample_uniform_like,
    segment_argmax,
    segment_sum,
)

_COMMITTEE_POOL_SIZE = 1500  # pairs near the decision boundary that the committee scores
_POOL_LOGIT_NOISE = 4.0  # range of uniform noise, so that the pool extends beyond the decision boundary
_KERNEL_BANDWIDTH = 0.25  # of the pair similarity kernel, as a fraction of the median squared distance
_DENSITY_EXPONENT = 0.5  # weight of the disagreement on similar pairs
_IMPACT_EXPONENT = 0.5  # weight of the number of record pairs that a label affects
_SIMILARITY_PENALTY = 0.8  # fraction of its utility that a pair loses when an identical one is selected
_MIN_CONTEXT_LOGIT = -6.0  # of a pair whose clusters are examined
_LABELS_PER_ROLE = 2  # labelled near twins after which a field's role is not asked about first
_MAX_ROLE_QUESTIONS = 3  # per round
_REPEATED_EDGE_PENALTY = 3.0  # log utility lost by a pair between the same two clusters as a selected one
_SHARED_CLUSTER_PENALTY = 1.0  # log utility lost for each cluster shared with a selected pair

_MAX_SELECTION_VOTE_WEIGHT = 3.0  # log odds; the cap causes repeated questions, which reveal wrong labels
_SHORTLIST_FACTOR = 2  # pairs tested for dominance, per requested pair

_MAX_TRUSTED_ERROR_RATE = 0.03  # below this label error rate, consistent labels are never overruled


def select_pairs_by_committee(
    fit: MatcherFit,
    decision: MatchDecision,
    twins: NearTwins,
    labels: MatchLabels,
    settings: ActiveLearningSettings,
    seed: int,
) -> RecordPairs:
    """Return unlabelled pairs in descending order of utility, so not sorted by key.

    Utility is the disagreement of models sampled from the posterior, weighted by the disagreement on similar
    pairs and by the number of record pairs that the label affects.
    """
    assert fit.correction_posterior
    is_implied = _detect_implied_pairs(fit, decision, labels)
    is_unlabelled = torch.ones_like(is_implied).index_fill_(
        0, find_sorted(fit.pairs.keys, labels.pairs.keys), False
    )
    unlabelled_indices = find_nonzero(is_unlabelled)
    # A label on two clusters affects all pairs between them. Within a cluster, it detaches about one record.
    cluster_sizes = gather_rows(torch.bincount(decision.clusters), decision.clusters)
    left_sizes, right_sizes = fit.pairs.gather_values(cluster_sizes)
    log_impacts = (
        torch.where(decision.is_match, left_sizes, left_sizes * right_sizes).log() * _IMPACT_EXPONENT
    )
    log_impacts *= fit.records.right_offset is None
    logits = _compute_context_logits(fit, decision)
    certainty = gather_rows(logits.abs() - log_impacts + 100 * is_implied, unlabelled_indices)
    certainty += _POOL_LOGIT_NOISE * sample_uniform_like(unlabelled_indices, seed)
    pool_size = min(max(_COMMITTEE_POOL_SIZE, settings.questions), len(unlabelled_indices))
    pool_indices = unlabelled_indices[certainty.topk(pool_size, largest=False).indices]
    if not len(pool_indices):
        return fit.pairs[pool_indices]
    pairs = fit.pairs[pool_indices]
    features = fit.scorer.compute_features(fit.comparison_vectors[pool_indices])

    logit_deviations = features @ fit.correction_posterior.sample_weight_deviations(settings.committee, seed)
    mean_probabilities = (logits[pool_indices, None] + logit_deviations).sigmoid().mean(1)
    disagreement = mean_probabilities * (1 - mean_probabilities) * ~is_implied[pool_indices] + 1e-9
    distances = torch.cdist(logit_deviations, logit_deviations) ** 2
    kernel = (-distances / (_KERNEL_BANDWIDTH * distances.median()).clamp(min=1e-6)).exp()
    utilities = disagreement * (kernel @ disagreement) ** _DENSITY_EXPONENT * log_impacts[pool_indices].exp()
    selected_indices = pool_indices[
        _select_diverse_pairs(utilities, kernel, pairs, decision.clusters, settings.questions)
    ]
    role_indices = _select_role_questions(fit, twins, labels, is_implied)
    selected_indices = torch.cat(
        [role_indices, selected_indices[~torch.isin(selected_indices, role_indices)]]
    )
    return fit.pairs[selected_indices[: settings.questions]]


def _detect_implied_pairs(fit: MatcherFit, decision: MatchDecision, labels: MatchLabels) -> Tensor:
    """Return whether `labels` answer for each pair, `[pairs]`."""

    def joins_same_groups(groups: Tensor, labelled_pairs: RecordPairs) -> Tensor:
        keys, labelled_keys = (
            pack_unordered_pairs(*pairs.gather_values(groups)) for pairs in (fit.pairs, labelled_pairs)
        )
        return find_sorted(labelled_keys.unique(), keys) >= 0

    if not len(labels.pairs):
        return torch.zeros_like(decision.is_match)
    is_implied = joins_same_groups(labels.find_match_components(len(fit.records)), labels.pairs)
    if fit.records.right_offset is None:  # a label that separates two clusters answers for all their members
        is_implied |= joins_same_groups(decision.clusters, labels.pairs[~labels.is_match])
    return is_implied


def _compute_context_logits(fit: MatcherFit, decision: MatchDecision) -> Tensor:
    """Return `[pairs]` logits in which a pair between two clusters is as likely as their compared pairs are.

    A likely pair between clearly different clusters is no open question, and its label would bias the model.
    Pairs that are far from their clusters' mean get a logit far from 0, so that a typical pair is asked.
    """
    if fit.records.right_offset is not None:
        return decision.logits
    indices = find_nonzero(~decision.is_match & (decision.logits > _MIN_CONTEXT_LOGIT))
    keys = pack_unordered_pairs(*fit.pairs.gather_values(decision.clusters))
    edge_keys, edge_indices = keys[indices].unique(return_inverse=True)
    all_edge_indices = HashIndex(edge_keys).find_keys(keys)
    members = find_nonzero(all_edge_indices >= 0)
    sums = segment_sum(decision.probabilities[members], all_edge_indices[members], len(edge_keys))
    mean_logits = (sums / torch.bincount(all_edge_indices[members], minlength=len(edge_keys))).logit(1e-6)[
        edge_indices
    ]
    logits = mean_logits.clamp(max=0) - (decision.logits[indices] - mean_logits).abs()
    return decision.logits.index_put((indices,), logits)


def _select_role_questions(
    fit: MatcherFit, twins: NearTwins, labels: MatchLabels, is_implied: Tensor
) -> Tensor:
    """Return the index of one pair of near twins for each field that separates many and has few labels."""
    label_counts = (
        fit.scorer.compute_log_retentions(
            fit.comparison_vectors[find_sorted(fit.pairs.keys, labels.pairs.keys)]
        )
        < 0
    ).sum(0)
    is_open = ~is_implied[twins.pair_indices] & (label_counts[twins.field_indices] < _LABELS_PER_ROLE)
    field_indices, field_count = twins.field_indices[is_open], len(label_counts)
    twin_counts, fields = torch.bincount(field_indices, minlength=field_count).topk(
        min(_MAX_ROLE_QUESTIONS, field_count)
    )
    best_indices = segment_argmax(twins.logits[is_open], field_indices, field_count)
    return twins.pair_indices[is_open][best_indices[fields[twin_counts > 0]]]


def _select_diverse_pairs(
    utilities: Tensor, kernel: Tensor, pairs: RecordPairs, clusters: Tensor, count: int
) -> Tensor:
    """Greedily select `count` indices, penalizing similarity and shared clusters with earlier selections."""
    utilities = utilities.double().log()
    pair_clusters = clusters[torch.stack([pairs.left, pairs.right])]
    cluster_keys = pack_unordered_pairs(*pair_clusters)
    selected_indices = []
    for _ in range(min(count, len(utilities))):
        selected_indices.append(best_index := utilities.argmax())
        shared_cluster_counts = torch.isin(pair_clusters, pair_clusters[:, best_index]).sum(0)
        similarity_penalties = (1 - _SIMILARITY_PENALTY * kernel[best_index]).log()
        utilities += similarity_penalties - _SHARED_CLUSTER_PENALTY * shared_cluster_counts
        utilities -= _REPEATED_EDGE_PENALTY * (cluster_keys == cluster_keys[best_index])
        utilities[best_index] = -torch.inf
    return torch.stack(selected_indices) if selected_indices else pairs.left[:0]


def compute_expected_errors(inference: LabelInference) -> np.ndarray:
    """Return the expected number of misclassified record pairs for each cluster edge, `[edges]`."""
    agglomeration, edges = inference.agglomeration, inference.agglomeration.edges
    noise_model = replace(
        inference.noise_model, vote_weight=min(inference.noise_model.vote_weight, _MAX_SELECTION_VOTE_WEIGHT)
    )
    log_odds = noise_model.compute_log_odds(edges.probabilities, edges.yes_counts - edges.no_counts)
    return agglomeration.affected_pair_counts * expit(np.where(agglomeration.is_merged, -log_odds, log_odds))


def select_pairs_by_expected_error(inference: LabelInference, count: int) -> np.ndarray:
    """Return the indices of up to `count` unlabelled pairs, in descending order of utility."""
    pair_indices = _select_edge_representatives(inference)
    expected_errors = compute_expected_errors(inference)[inference.agglomeration.edge_indices[pair_indices]]
    pair_indices = pair_indices[np.argsort(-expected_errors, kind="stable")]
    pair_indices = _remove_cycles(inference, pair_indices)[: _SHORTLIST_FACTOR * count]
    return pair_indices[np.argsort(_is_comparable_to_earlier(inference, pair_indices), kind="stable")][:count]


def _select_edge_representatives(inference: LabelInference) -> np.ndarray:
    """Return the index of one unlabelled pair per edge, the closest to the edge's mean probability.

    An extreme pair may contain a record that is in the wrong cluster.
    """
    graph, agglomeration = inference.graph, inference.agglomeration
    is_eligible = graph.votes == 0
    if graph.is_one_to_one:
        is_confirmed = (graph.votes > 0) & inference.is_match
        is_eligible &= ~np.isin(graph.left, graph.left[is_confirmed])
        is_eligible &= ~np.isin(graph.right, graph.right[is_confirmed])
    pair_indices = np.flatnonzero(is_eligible)
    edge_indices = agglomeration.edge_indices[pair_indices]
    edge_means = agglomeration.edges.probabilities[edge_indices]
    deviations = np.abs(graph.probabilities[pair_indices] - edge_means).round(1)
    # Prefer records with few labels, because errors on the same record are correlated.
    is_labelled = graph.votes != 0
    label_counts = np.bincount(
        np.r_[graph.left[is_labelled], graph.right[is_labelled]], minlength=graph.record_count
    )
    pair_label_counts = label_counts[graph.left[pair_indices]] + label_counts[graph.right[pair_indices]]
    order = np.lexsort([pair_label_counts, deviations, edge_indices])
    return pair_indices[order[np.diff(edge_indices[order], prepend=-1) != 0]]


def _remove_cycles(inference: LabelInference, pair_indices: np.ndarray) -> np.ndarray:
    """Reduce the inter-cluster pairs to a spanning forest, preferring earlier pairs.

    Labels along a path can imply the label of its endpoints. The edges within a cluster already form a tree.
    """
    graph = inference.graph
    inter_cluster_indices = np.flatnonzero(~inference.is_match[pair_indices])
    crossing_pairs = pair_indices[inter_cluster_indices]
    endpoints = (
        inference.clusters[graph.left[crossing_pairs]],
        inference.clusters[graph.right[crossing_pairs]],
    )
    adjacency = coo_array(
        (inter_cluster_indices + 1.0, np.array(endpoints, np.int32)), (graph.record_count, graph.record_count)
    )
    is_selected = inference.is_match[pair_indices]
    is_selected[minimum_spanning_tree(adjacency).data.astype(int) - 1] = True
    return pair_indices[is_selected]


def _is_comparable_to_earlier(inference: LabelInference, pair_indices: np.ndarray) -> np.ndarray:
    """Return whether each pair dominates, or is dominated by, an earlier one in `pair_indices`."""
    levels = quantize_similarities(inference.graph.similarities[pair_indices])
    dominates = (levels[:, None] >= levels).all(2)
    return np.tril(dominates | dominates.T, -1).sum(1) > 0


@dataclass(frozen=True)
class BudgetedLabeling:
    """The match decision inferred from noisy labels of the candidate `pairs`."""

    pairs: RecordPairs
    label_inference: LabelInference
    decision: MatchDecision
    overruled_labels: MatchLabels

    @classmethod
    def from_labels(
        cls, fit: MatcherFit, labels: MatchLabels, constraints: MatchConstraints, settings: MatchSettings
    ) -> tuple[MatcherFit, Self]:
        """Propagate `labels`, whose pairs must be in `fit.pairs`. Also return the extended `fit`."""
        labelled_indices = find_sorted(fit.pairs.keys, labels.pairs.keys)
        votes = torch.zeros_like(fit.pairs.left).index_put((labelled_indices,), labels.is_match * 2 - 1)
        inference = propagate_labels(_build_candidate_graph(fit, votes))
        is_overruled = labels.is_match.new_tensor(inference.is_overruled)[labelled_indices]
        if inference.noise_model.error_rate < _MAX_TRUSTED_ERROR_RATE and _are_labels_consistent(fit, labels):
            is_overruled = torch.zeros_like(is_overruled)
        if fit.records.right_offset is None:
            logits = fit.logits.new_tensor(inference.log_odds)
        else:  # `decide_matches` applies the cardinality constraint, which needs the unconstrained logits
            logits = fit.logits + fit.logits.new_tensor(inference.dominance_log_odds)
        accepted, overruled = (
            MatchLabels(labels.pairs[mask], labels.is_match[mask]) for mask in (~is_overruled, is_overruled)
        )
        extended_fit, decision = decide_matches(replace(fit, logits=logits), accepted, constraints, settings)
        model_logits = extended_fit.logits.index_put(
            (find_sorted(extended_fit.pairs.keys, fit.pairs.keys),), fit.logits
        )
        return replace(extended_fit, logits=model_logits), cls(fit.pairs, inference, decision, overruled)

    @property
    def label_count(self) -> int:
        return int(np.count_nonzero(self.label_inference.graph.votes))

    def build_notes(self, budget: int) -> list[str]:
        notes = [f"Questions answered: {self.label_count:,} of the budget of {budget:,}"]
        if count := len(self.overruled_labels.pairs):
            notes.append(f"Answers that other evidence outweighs: {count:,}. See overruled in summary.json.")
        return notes

    def select_questions(self, count: int, budget: int) -> RecordPairs:
        """Return up to `count` pairs within the remaining `budget`, in descending order of utility."""
        remaining_budget = max(budget - self.label_count, 0)
        indices = select_pairs_by_expected_error(self.label_inference, min(count, remaining_budget))
        return self.pairs[self.pairs.left.new_tensor(indices)]


def _build_candidate_graph(fit: MatcherFit, votes: Tensor) -> CandidateGraph:
    record_count = len(fit.records)
    endpoints = (fit.pairs.left, fit.pairs.right)
    is_linkage = fit.records.right_offset is not None
    is_one_to_one = is_linkage and not any(fit.model.cardinality.extra_match_factors)
    if is_linkage and not is_one_to_one:  # such links are not transitive, so give each pair its own nodes
        record_count, endpoints = 2 * len(votes), (arange_like(votes), arange_like(votes) + len(votes))
    probabilities = fit.constrained_logits.double().sigmoid()
    tensors = (*endpoints, probabilities, fit.comparison_vectors.similarities.float(), votes)
    left, right, probability_array, similarities, vote_array = (tensor.cpu().numpy() for tensor in tensors)
    return CandidateGraph(
        record_count, left, right, probability_array, similarities, vote_array, is_one_to_one
    )


def _are_labels_consistent(fit: MatcherFit, labels: MatchLabels) -> bool:
    """Return whether all `labels` can hold at once. Linkage is not transitive, so there they always can."""
    return fit.records.right_offset is not None or not len(labels.find_contradictions(len(fit.records)))
