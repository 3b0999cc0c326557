"""Turn scored pairs into matches and clusters, with labels and rules as hard constraints."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from holo.errors import InputError
from holo.matching.agglomeration import ClusterEdges, merge_clusters, sample_member_pairs
from holo.matching.blocking import Blocker
from holo.matching.comparisons import ComparisonVectors
from holo.matching.constraints import MatchConstraints
from holo.matching.fellegi_sunter import FellegiSunterScorer, MatchModel
from holo.matching.records import MatchLabels, RecordPairs, Records, find_connected_components
from holo.matching.settings import MatchSettings
from holo.similarity.sorting import mark_run_starts, sort_with_order
from holo.tensor_ops import (
    arange_like,
    count_indices,
    find_nonzero,
    find_sorted,
    gather_or_default,
    gather_rows,
    pack_keys,
    sample_uniform_like,
    segment_max,
    segment_rank,
)

LABEL_LOGIT = 1000.0  # absolute log odds of a pair that a label or a rule decides
_REQUIRED_PAIR_WEIGHT = (
    1e9  # replaces the probability of a pair that a rule requires, so that it merges first
)
_TIE_BREAK_NOISE = 0.02  # range of the uniform noise on logits that breaks ties between competing links
_MIN_ATTACHMENT = 0.7  # mean probability within its cluster, below which a labelled record moves alone
_MIN_NEIGHBOR_SCORE = 0.1  # of the first records of two large clusters, for more members to be compared
_MAX_LEVELS = 8  # of merging clusters; each can reduce their number by `blocking.neighbours`


@dataclass(frozen=True)
class ScoredPairs:
    scorer: FellegiSunterScorer
    comparison_vectors: ComparisonVectors
    logits: Tensor  # [pairs], without the cardinality constraint, the rules and the pair's own label

    @property
    def records(self) -> Records:
        return self.scorer.records

    @property
    def model(self) -> MatchModel:
        return self.scorer.model

    @property
    def pairs(self) -> RecordPairs:
        return self.comparison_vectors.pairs

    @property
    def constrained_logits(self) -> Tensor:
        return self.logits + self.model.cardinality.compute_assignment_offsets(self.pairs, self.logits)

    def compute_linkage_scores(self, is_examined: Tensor | bool = True) -> Tensor:
        """Return `[pairs]` match probabilities, lowered by up to 1 by a difference that separates twins.

        A record that lacks the separating value matches both twins, and must not merge their clusters. Only
        the pairs for which `is_examined` holds are lowered.
        """
        scores = self.logits.sigmoid()
        indices = find_nonzero((self.logits < 0) & is_examined)
        retentions = self.scorer.compute_log_retentions(self.comparison_vectors[indices]).sum(1).exp()
        return scores.index_add_(0, indices, (2 * retentions - 1).clamp(max=0))

    def score_new_pairs(self, pairs: RecordPairs) -> "ScoredPairs":
        """Compare and score those of `pairs` that `self` lacks."""
        vectors = ComparisonVectors.from_pairs(
            self.records, pairs[find_sorted(self.pairs.keys, pairs.keys) < 0]
        )
        return ScoredPairs(self.scorer, vectors, self.scorer.predict_log_odds(vectors))

    def add_pairs(self, pairs: RecordPairs) -> Self:
        """Return a copy that also has `pairs`."""
        return self.add_scored_pairs([self.score_new_pairs(pairs)])

    def add_scored_pairs(self, parts: list["ScoredPairs"]) -> Self:
        """Return a copy that also has the pairs of `parts`, which may repeat each other but not `self`."""
        if not (parts := [part for part in parts if len(part.pairs)]):
            return self
        parts = [self, *parts]
        keys = torch.cat([part.pairs.left * len(self.records) + part.pairs.right for part in parts])
        keys, order = sort_with_order(keys, len(self.records) ** 2)
        order = gather_rows(order, find_nonzero(mark_run_starts(keys)))
        columns = zip(
            *(
                (part.pairs.left, part.pairs.right, part.comparison_vectors.similarities, part.logits)
                for part in parts
            ),
            strict=True,
        )
        left, right, similarities, logits = (torch.cat(column).index_select(0, order) for column in columns)
        return replace(
            self, comparison_vectors=ComparisonVectors(RecordPairs(left, right), similarities), logits=logits
        )


@dataclass(frozen=True)
class MatchDecision:
    logits: Tensor  # [pairs], with the cardinality constraint, the rules and the labels applied
    is_match: Tensor  # [pairs]
    clusters: Tensor  # [records], the lowest record index of the cluster

    @property
    def probabilities(self) -> Tensor:
        return self.logits.sigmoid()


def decide_matches[Fit: ScoredPairs](
    fit: Fit, labels: MatchLabels, constraints: MatchConstraints, settings: MatchSettings
) -> tuple[Fit, MatchDecision]:
    """Cluster one table, or select the links between two. Also return `fit` with the pairs compared."""
    if fit.records.right_offset is not None:
        return fit, _select_links(fit, labels, constraints, settings.deciding.min_probability)
    _check_label_consistency(labels, len(fit.records))
    added_pairs, clusters = cluster_scored_pairs(fit, constraints, settings, labels)
    fit = fit.add_scored_pairs(added_pairs)
    is_match = fit.pairs.is_within(clusters)
    return fit, MatchDecision(
        _apply_hard_constraints(fit, fit.logits, labels, constraints), is_match, clusters
    )


def cluster_scored_pairs(
    fit: ScoredPairs,
    constraints: MatchConstraints,
    settings: MatchSettings,
    labels: MatchLabels | None = None,
) -> tuple[list[ScoredPairs], Tensor]:
    """Return the additional pairs that were compared, and the cluster of each record, `[records]`."""
    record_count, no_pairs = len(fit.records), fit.pairs[:0]
    must_link = no_pairs if labels is None else labels.pairs[labels.is_match]
    cannot_link = no_pairs if labels is None else labels.pairs[~labels.is_match]
    label_components = find_connected_components(record_count, must_link)

    def drop_overruled(pairs: RecordPairs) -> RecordPairs:
        return pairs[label_components[pairs.left] != label_components[pairs.right]]

    cannot_link |= drop_overruled(fit.pairs[constraints.is_forbidden(fit.pairs)])
    while True:
        clusterer = _Clusterer(fit, constraints, settings, cannot_link, [])
        clusters = clusterer.cluster_records(no_pairs)
        if len(must_link):
            # A label joins the clusters of its records. If a constraint prevents that, they are formed again.
            member_links = _link_members(fit, clusters, must_link)
            clusters = find_connected_components(record_count, must_link | member_links)
            violations = cannot_link[clusters[cannot_link.left] == clusters[cannot_link.right]]
            if len(violations):
                is_invalid = torch.isin(clusters, clusters[violations.left])
                keys = pack_keys(clusters, clusterer.cluster_records(must_link) * is_invalid)
                groups = keys.unique(return_inverse=True)[1]
                clusters = -segment_max(-arange_like(groups), groups, record_count)[groups]
        # Rules also apply to the pairs that were not compared.
        if not len(violations := drop_overruled(constraints.find_violations(clusters))):
            return clusterer.added_pairs, clusters
        cannot_link |= violations


def _link_members(fit: ScoredPairs, clusters: Tensor, must_link: RecordPairs) -> RecordPairs:
    """Return pairs that connect each cluster, without the labelled records that may be in the wrong one."""
    record_count, is_internal = len(clusters), fit.pairs.is_within(clusters)
    internal_pairs, crossing = (
        fit.pairs[is_internal],
        must_link[clusters[must_link.left] != clusters[must_link.right]],
    )
    attachments = internal_pairs.sum_by_record(fit.logits[is_internal].sigmoid(), record_count)
    is_weak = attachments < _MIN_ATTACHMENT * internal_pairs.sum_by_record(
        is_internal[is_internal], record_count
    )
    is_detached = is_weak & (crossing.sum_by_record(torch.ones_like(crossing.left), record_count) > 0)
    members = find_nonzero(~is_detached)
    return RecordPairs.from_indices(
        segment_max(members, clusters[members], record_count)[clusters[members]], members
    )


@dataclass(frozen=True)
class _Clusterer:
    """Multilevel average linkage: first of records on the candidates, then of clusters on sampled members."""

    fit: ScoredPairs
    constraints: MatchConstraints
    settings: MatchSettings
    cannot_link: RecordPairs
    added_pairs: list[ScoredPairs]  # collects the pairs that were compared

    def cluster_records(self, must_link: RecordPairs) -> Tensor:
        records, pairs, threshold = self.fit.records, self.fit.pairs, self.settings.deciding.min_probability
        probabilities = self._candidate_scores.masked_fill(
            self.constraints.is_required(pairs), _REQUIRED_PAIR_WEIGHT
        )
        is_strong = probabilities >= threshold
        # Exact duplicates are merged first, unless that would violate a constraint.
        exact_duplicates = pairs[
            is_strong & (gather_rows(records.representative_indices, pairs.right) == pairs.left)
        ]
        clusters = find_connected_components(len(records), must_link | exact_duplicates)
        violations = self.cannot_link[clusters[self.cannot_link.left] == clusters[self.cannot_link.right]]
        if len(violations):
            is_valid = ~torch.isin(clusters[exact_duplicates.left], clusters[violations.left])
            clusters = find_connected_components(len(records), must_link | exact_duplicates[is_valid])
        edges = ClusterEdges.from_probabilities(pairs, probabilities)
        clusters = merge_clusters(clusters, edges, threshold, self.cannot_link)
        strong_edges = edges[find_nonzero(is_strong)]
        is_changed = torch.ones_like(clusters, dtype=torch.bool)
        for _ in range(_MAX_LEVELS):
            merged = self._merge_sampled_clusters(
                clusters, strong_edges.contract_nodes(clusters).pairs, is_changed
            )
            if torch.equal(merged, clusters):
                break
            is_changed = torch.zeros_like(is_changed).index_fill(0, merged[merged != clusters], True)
            clusters = merged
        return clusters

    def _merge_sampled_clusters(
        self, clusters: Tensor, cluster_pairs: RecordPairs, is_changed: Tensor
    ) -> Tensor:
        """Merge clusters by the mean probability of random members, which blocking has not biased.

        Only the pairs with a cluster for which `is_changed`, `[records]`, holds are examined.
        """
        records, blocking = self.fit.records, self.settings.blocking
        members = find_nonzero(
            records.is_representative | (clusters != gather_rows(clusters, records.representative_indices))
        )
        # The neighbours of a large cluster's records all lie within it, so the search is repeated.
        large = find_nonzero(
            count_indices(gather_rows(clusters, members), len(records)) > blocking.neighbours // 2
        )
        if len(large) > 1:
            blocker = Blocker(records, blocking, self.settings.seed)
            neighbors = RecordPairs.from_indices(
                *blocker.find_ngram_neighbors(large[is_changed[large]], large, blocking.neighbours // 2 + 1)
            )
            cluster_pairs |= neighbors[self._score_pairs(neighbors) > _MIN_NEIGHBOR_SCORE]
        cluster_pairs = cluster_pairs[is_changed[cluster_pairs.left] | is_changed[cluster_pairs.right]]
        pairs = sample_member_pairs(clusters, cluster_pairs, members)
        edges = ClusterEdges.from_probabilities(pairs, self._score_pairs(pairs)).contract_nodes(clusters)
        edges = replace(edges, sums=edges.sums / edges.counts, counts=torch.ones_like(edges.counts))
        return merge_clusters(clusters, edges, self.settings.deciding.min_probability, self.cannot_link)

    @cached_property
    def _candidate_scores(self) -> Tensor:
        """The linkage scores of the candidates. Records that no path of matches connects cannot merge."""
        pairs, is_strong = self.fit.pairs, self.fit.logits.sigmoid() >= self.settings.deciding.min_probability
        components = find_connected_components(len(self.fit.records), pairs[is_strong])
        return self.fit.compute_linkage_scores(pairs.is_within(components))

    def _score_pairs(self, pairs: RecordPairs) -> Tensor:
        """Return the linkage scores of `pairs`."""
        self.added_pairs.append(added := self.fit.score_new_pairs(pairs))
        indices = find_sorted(self.fit.pairs.keys, pairs.keys)
        scores = gather_or_default(self._candidate_scores, indices)
        return scores.masked_scatter_(indices < 0, added.compute_linkage_scores())


def _select_links(
    fit: ScoredPairs, labels: MatchLabels, constraints: MatchConstraints, threshold: float
) -> MatchDecision:
    logits = _apply_hard_constraints(fit, fit.logits, labels, constraints)
    logits += _TIE_BREAK_NOISE * sample_uniform_like(logits, 0)
    logits += fit.model.cardinality.compute_assignment_offsets(fit.pairs, logits)
    logits = _apply_hard_constraints(fit, logits, labels, constraints)
    is_match = logits.sigmoid() >= threshold
    for rows, extra_match_factor in zip(
        (fit.pairs.left, fit.pairs.right), fit.model.cardinality.extra_match_factors, strict=True
    ):
        if not extra_match_factor:
            match_indices = find_nonzero(is_match)
            is_best = segment_rank(rows[match_indices], logits[match_indices]) == 0
            is_match[match_indices] = is_best | (logits[match_indices] == LABEL_LOGIT)
    return MatchDecision(logits, is_match, find_connected_components(len(fit.records), fit.pairs[is_match]))


def _apply_hard_constraints(
    fit: ScoredPairs, logits: Tensor, labels: MatchLabels, constraints: MatchConstraints
) -> Tensor:
    """Return a copy of `logits` in which rules, and then labels, decide their pairs."""
    logits = logits.masked_fill(constraints.is_required(fit.pairs), LABEL_LOGIT)
    logits.masked_fill_(constraints.is_forbidden(fit.pairs), -LABEL_LOGIT)
    labelled_indices = find_sorted(fit.pairs.keys, labels.pairs.keys)
    return logits.index_put_((labelled_indices,), torch.where(labels.is_match, LABEL_LOGIT, -LABEL_LOGIT))


def _check_label_consistency(labels: MatchLabels, record_count: int) -> None:
    if len(contradictions := labels.find_contradictions(record_count)):
        left_row = int(contradictions.left[0])
        right_row = int(contradictions.right[0])
        components = labels.find_match_components(record_count)
        rows = ", ".join(map(str, find_nonzero(components == components[left_row])[:12].tolist()))
        raise InputError(
            f"The labels say that rows {left_row} and {right_row} do not match, but also join them "
            f"by answers of yes among rows {rows}. "
            "Correct one of those answers, or add --budget to let the rest outvote it."
        )
