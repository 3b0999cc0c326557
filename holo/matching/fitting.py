"""Fit the Fellegi-Sunter scorer: EM passes until the clusters are stable, self-training, and labels."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from holo.matching.agreement import AgreementScore, estimate_cardinality
from holo.matching.blocking import find_transitive_pairs
from holo.matching.cardinality import Cardinality
from holo.matching.clustering import ScoredPairs, cluster_scored_pairs
from holo.matching.comparisons import ComparisonVectors
from holo.matching.constraints import MatchConstraints
from holo.matching.correction import BayesianLogisticRegression, fit_labels, fit_pseudo_labels, select_anchors
from holo.matching.estimation import ModelEstimator
from holo.matching.fellegi_sunter import FellegiSunterScorer
from holo.matching.records import MatchLabels, Records, find_connected_components
from holo.matching.sampling import PairSample
from holo.matching.settings import MatchSettings
from holo.tensor_ops import find_representatives, find_sorted, gather_rows, hash_combine, segment_sum

_MIN_INITIAL_AGREEMENT = 0.8  # of the pairs that count as one entity in the first value frequencies
_MIN_SIMILAR_LOGIT = -6.0  # of a non-match that counts towards the size of a family
_LARGE_CLUSTER_FACTOR = 1.5  # records of a large cluster, per neighbour that blocking keeps
_MIN_LARGE_CLUSTER_FRACTION = 0.05
_ENTITY_COUNT_TOLERANCE = 0.25  # relative change of the entity count below which no further pass runs


@dataclass(frozen=True)
class MatcherFit(ScoredPairs):
    """The scored candidates, which include every labelled pair."""

    correction_posterior: BayesianLogisticRegression | None = None  # of the correction weights


def fit_fellegi_sunter(
    records: Records,
    vectors: ComparisonVectors,
    labels: MatchLabels,
    constraints: MatchConstraints,
    settings: MatchSettings,
) -> MatcherFit:
    """Estimate the model by EM on the candidate pairs in `vectors`, and correct it by `labels`."""
    options = settings.weighing
    fractions = _estimate_entity_fractions(records, vectors)
    cardinality = resolve_cardinality(AgreementScore(records, fractions), vectors, settings)
    sample = PairSample.from_candidates(records, vectors, options.sample, settings.seed)
    for pass_index in range(options.passes):
        estimator = ModelEstimator(
            sample, AgreementScore(records, fractions), cardinality, constraints, options.hyperparameters
        )
        fit = _score_pairs(FellegiSunterScorer(estimator.run_em(options.rounds), records), vectors)
        if records.right_offset is not None:
            fit = _correct_for_families(_refine_links(fit, settings))
            break
        # Candidates show the size of a small cluster, so only large clusters need another pass.
        max_fraction = 1 / (_LARGE_CLUSTER_FACTOR * settings.blocking.neighbours)
        is_large = fractions[records.is_representative] < max_fraction
        if pass_index + 1 == options.passes or is_large.float().mean() < _MIN_LARGE_CLUSTER_FRACTION:
            break
        # A fragmented entity makes its values seem frequent, so fractions only decrease.
        cluster_fractions = _compute_entity_fractions(
            records, cluster_scored_pairs(fit, constraints, settings)[1]
        )
        previous_count, fractions = fractions.sum(), fractions.minimum(cluster_fractions)
        if fractions.sum() >= (1 - _ENTITY_COUNT_TOLERANCE) * previous_count:
            break
    return refit_with_labels(fit, labels, settings)


def resolve_cardinality(
    agreement: AgreementScore, vectors: ComparisonVectors, settings: MatchSettings
) -> Cardinality:
    """Return the cardinality that `deciding.shape` names, or else the estimated one."""
    if agreement.records.right_offset is None:
        return Cardinality.from_name("many-to-many")
    if settings.deciding.shape != "auto":
        return Cardinality.from_name(settings.deciding.shape)
    return estimate_cardinality(agreement, vectors, settings.weighing.hyperparameters)


def refit_with_labels(fit: MatcherFit, labels: MatchLabels, settings: MatchSettings) -> MatcherFit:
    """Return `fit` corrected by `labels`, with the labelled pairs added to its candidates."""
    fit = fit.add_pairs(labels.pairs)
    labelled_indices, logits = find_sorted(fit.pairs.keys, labels.pairs.keys), fit.constrained_logits
    anchor_indices = select_anchors(logits)
    anchor_indices = anchor_indices[~torch.isin(anchor_indices, labelled_indices)]
    labelled, anchors = (fit.comparison_vectors[indices] for indices in (labelled_indices, anchor_indices))
    labelled_logits, anchor_logits = (
        fit.scorer.without_twins().predict_log_odds(fit.comparison_vectors[indices])
        + (logits - fit.logits)[indices]
        for indices in (labelled_indices, anchor_indices)
    )
    error_rate = settings.weighing.hyperparameters.label_error_rate
    model, posterior = fit_labels(
        fit.scorer, labelled, labels.is_match, labelled_logits, anchors, anchor_logits, error_rate
    )
    if len(labels.pairs):
        fit = _score_pairs(replace(fit.scorer, model=model), fit.comparison_vectors)
    return replace(fit, correction_posterior=posterior)


def _refine_links(fit: MatcherFit, settings: MatchSettings) -> MatcherFit:
    """Complete the groups of a many-to-many link, and self-train."""
    if fit.model.cardinality.is_many_to_many:
        fit = fit.add_pairs(find_transitive_pairs(fit.pairs[fit.constrained_logits > 0]))
    if not settings.weighing.self_teaching:
        return fit
    scorer, vectors = fit.scorer.without_twins(), fit.comparison_vectors
    model = fit_pseudo_labels(
        scorer, vectors, scorer.predict_log_odds(vectors), settings.weighing.sample, settings.seed
    )
    return _score_pairs(replace(scorer, model=replace(model, retentions=fit.model.retentions)), vectors)


def _correct_for_families(fit: MatcherFit) -> MatcherFit:
    """Raise the prior of a link by the mean size of a family of similar non-matches.

    The model takes similar non-matches to be spread evenly over the rows. They come in families, so fewer
    rows have one than it expects, and a similar best candidate is more often a match.
    """
    if fit.model.cardinality.is_many_to_many:  # every candidate of a row could match
        return fit
    left_rows, right_rows = fit.records.side_indices
    rows = fit.pairs.left if len(left_rows) < len(right_rows) else fit.pairs.right
    rows = rows[(fit.logits > _MIN_SIMILAR_LOGIT) & (fit.constrained_logits < 0)]
    weights = fit.model.field_weights
    offset = math.log((len(rows) + 1) / (len(rows.unique()) + 1))
    model = replace(fit.model, field_weights=replace(weights, prior_log_odds=weights.prior_log_odds + offset))
    return _score_pairs(replace(fit.scorer, model=model), fit.comparison_vectors)


def _estimate_entity_fractions(records: Records, vectors: ComparisonVectors) -> Tensor:
    """Return about 1 / cluster size for each record before any model is fitted, `[records]`.

    A record's cluster is its close candidates or, if they are more, the records that a path of close pairs
    connects to it and that equal it in every field that cannot change.
    """
    fractions = _compute_entity_fractions(records, torch.arange(len(records), device=records.device))
    close_pairs = vectors.pairs[
        AgreementScore(records, fractions).compute_scores(vectors) > _MIN_INITIAL_AGREEMENT
    ]
    stable_codes = [
        column.codes
        for column in records.encoded_fields
        if not (column.field.comparison.is_mutable or column.field.comparison.is_multivalued)
    ]
    groups = hash_combine(find_connected_components(len(records), close_pairs), *stable_codes, 0)
    neighbor_counts = close_pairs.sum_by_record(fractions[close_pairs.right], len(records))
    return _compute_entity_fractions(records, find_representatives(groups)).minimum(1 / (1 + neighbor_counts))


def _compute_entity_fractions(records: Records, clusters: Tensor) -> Tensor:
    """Divide a weight of 1 among the distinct records of each of `clusters`, `[records]`."""
    is_counted = records.is_representative | (records.right_offset is not None)
    return is_counted / gather_rows(segment_sum(is_counted, clusters, len(records)), clusters).clamp(min=1)


def _score_pairs(scorer: FellegiSunterScorer, vectors: ComparisonVectors) -> MatcherFit:
    return MatcherFit(scorer, vectors, scorer.predict_log_odds(vectors))
