"""Corrections of the EM model: self-training on the cardinality constraint, and learning from labels.

Both use Bayesian logistic regression. With a few dozen weights, Newton's method takes milliseconds.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from holo.matching.comparisons import ComparisonVectors
from holo.matching.fellegi_sunter import (
    FEATURES_PER_FIELD,
    MATCH_WEIGHT_SCALE,
    MIN_RESCORING_LOGIT,
    FellegiSunterScorer,
    MatchModel,
)
from holo.matching.roles import classify_differences
from holo.tensor_ops import find_nonzero, sample_uniform_like

_MAX_NEWTON_STEPS = 12
_LINE_SEARCH_STEP_SIZES = (1, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 0)

_SELF_TRAINING_PRIOR_STD = 2.0  # of the correction weights
_ENSEMBLE_WEIGHT = 0.8  # of the EM model and of the self-trained model in their sum, as they are correlated
_MIN_SELF_TRAINING_MATCHES = 50  # predicted matches required for self-training

# Standard deviations of the change that labels make to a pair's log odds, and the prior probability of each
_LABEL_SCALE_PRIORS = {0.5: 0.7, 1.0: 0.2, 2.0: 0.07, 4.0: 0.025, 8.0: 0.005}
_INTERCEPT_VARIANCE_FRACTION = 0.25
_ANCHORS_PER_CLASS = 24
_MIN_ANCHOR_LOGIT = 4.0  # absolute log odds
_MAX_OFFSET_LOGIT = 10.0  # bounds the influence of one label
_LOGIT_TEMPERATURE = 2.0  # the model is overconfident by this factor when it judges a label
_MAX_RELATED_PROBABILITY = 0.9  # of a labelled pair, when roles are tested
_MIN_RELATED_PROBABILITY = 0.85  # of a rejected pair, for it to suggest that a difference separates twins
_TWIN_RETENTION = 0.05  # of a difference that labels show to separate twins
# Prior probabilities that, against the estimate, a difference separates twins, and that it does not
_ROLE_CHANGE_PRIORS = (0.005, 0.1)
# A larger table has more extreme pairs to ask about, so above this size the first prior falls quadratically.
_MAX_UNSCALED_RECORDS = 12_000


@dataclass(frozen=True)
class BayesianLogisticRegression:
    mean: Tensor
    precision: Tensor
    log_evidence: float  # log marginal likelihood, by the Laplace approximation

    @classmethod
    def fit(
        cls,
        features: Tensor,
        targets: Tensor,
        offsets: Tensor,
        prior_stds: Tensor,
        weights: Tensor | None = None,
    ) -> Self:
        """Fit with zero-mean normal priors. `features` is `[pairs, features]`, and `targets` may be soft."""
        features, targets, prior_precision = features.double(), targets.double(), prior_stds.double() ** -2
        weights = torch.ones_like(targets) if weights is None else weights.double()
        mean = torch.zeros_like(prior_precision)
        step_sizes = prior_precision.new_tensor(_LINE_SEARCH_STEP_SIZES)[:, None]
        for _ in range(_MAX_NEWTON_STEPS):
            probabilities = (features @ mean + offsets).sigmoid()
            precision = (
                features.T * (weights * probabilities * (1 - probabilities))
            ) @ features + prior_precision.diag()
            step = torch.linalg.solve(
                precision, features.T @ (weights * (targets - probabilities)) - prior_precision * mean
            )
            trial_means = mean + step_sizes * step
            logits = trial_means @ features.T + offsets
            losses = binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")
            loss, best_index = (losses @ weights + trial_means**2 @ prior_precision / 2).min(0)
            mean = trial_means[best_index]
            if step.abs().max() < 0.02:
                break
        return cls(
            mean.float(), precision, float((prior_precision.log().sum() - precision.logdet()) / 2 - loss)
        )

    def sample_weight_deviations(self, sample_count: int, seed: int) -> Tensor:
        """Sample deviations from the posterior mean, `[features, sample_count]`."""
        uniform = sample_uniform_like(self.precision.new_empty((len(self.mean), sample_count)), seed).double()
        normal = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
        cholesky_factor = torch.linalg.cholesky(self.precision).T
        return torch.linalg.solve_triangular(cholesky_factor, normal, upper=True).float()


def fit_pseudo_labels(
    scorer: FellegiSunterScorer, vectors: ComparisonVectors, logits: Tensor, sample_size: int, seed: int
) -> MatchModel:
    """Self-train correction weights on the probabilities that result from the cardinality constraint.

    The constraint often resolves pairs that the field weights leave ambiguous.
    """
    model = scorer.model
    pair_indices = find_nonzero(logits > MIN_RESCORING_LOGIT)
    assignment_offsets = model.cardinality.compute_assignment_offsets(vectors.pairs, logits)
    if ((logits + assignment_offsets) > 0).sum() < _MIN_SELF_TRAINING_MATCHES:
        return model
    pair_indices = pair_indices[sample_uniform_like(pair_indices, seed) < sample_size / len(pair_indices)]
    features = scorer.compute_features(vectors[pair_indices])
    weights = torch.zeros_like(features[0])
    field_feature_count = len(scorer.records.encoded_fields) * FEATURES_PER_FIELD
    weights[:field_feature_count].view(-1, FEATURES_PER_FIELD)[:, :2] = MATCH_WEIGHT_SCALE
    # Pin the match weight features near 0: they would only reproduce the pseudo-labels.
    prior_stds = torch.where(weights > 0, 1e-3, _SELF_TRAINING_PRIOR_STD)
    prior_stds[-1] = 20
    pseudo_labels = (logits + assignment_offsets)[pair_indices].sigmoid()
    fitted_weights = BayesianLogisticRegression.fit(
        features, pseudo_labels, assignment_offsets[pair_indices], prior_stds
    ).mean
    weights[-1] = model.field_weights.prior_log_odds
    return replace(model, correction_weights=_ENSEMBLE_WEIGHT * (fitted_weights + weights) - weights)


def fit_labels(
    scorer: FellegiSunterScorer,
    labelled: ComparisonVectors,
    is_match: Tensor,
    labelled_logits: Tensor,
    anchors: ComparisonVectors,
    anchor_logits: Tensor,
    error_rate: float,
) -> tuple[MatchModel, BayesianLogisticRegression]:
    """Return the model corrected by the labels `is_match`, and the posterior of the correction weights.

    The logits include the assignment offsets but no retentions. `anchors` are pairs from `select_anchors`.
    The correction is averaged over prior scales by their evidence, so one label changes little, and many
    labels that contradict the model change much.
    """
    model, probabilities = scorer.model, (labelled_logits / _LOGIT_TEMPERATURE).sigmoid()
    if model.retentions is not None and len(labelled):
        differences = classify_differences(scorer.records, labelled).flatten(1).float()
        retentions = _update_retentions(
            model.retentions.flatten(), differences, probabilities, is_match, error_rate, len(scorer.records)
        )
        model = replace(model, retentions=retentions.view_as(model.retentions))
    pair_retentions = replace(scorer, model=model).compute_log_retentions(labelled).sum(1).exp()
    # A label is trained on to the extent that neither a labelling error nor a twin explains it.
    explained = torch.where(is_match, probabilities, 1 - probabilities)
    otherwise = error_rate + probabilities * (1 - pair_retentions) * ~is_match
    weights = torch.cat([explained / (explained + otherwise), torch.ones_like(anchor_logits)])

    features = torch.cat([scorer.compute_features(vectors) for vectors in (labelled, anchors)])
    targets = torch.cat([is_match, anchor_logits > 0])
    offsets = torch.cat([labelled_logits, anchor_logits]).clamp(-_MAX_OFFSET_LOGIT, _MAX_OFFSET_LOGIT)
    total_variance = features[:, :-1].square().sum(1).mean().nan_to_num().clamp(min=1)
    unit_stds = ((1 - _INTERCEPT_VARIANCE_FRACTION) / total_variance).sqrt().repeat(features.shape[1])
    unit_stds[-1] = _INTERCEPT_VARIANCE_FRACTION**0.5
    fits = [
        BayesianLogisticRegression.fit(features, targets, offsets, unit_stds * scale, weights)
        for scale in _LABEL_SCALE_PRIORS
    ]
    log_priors = features.new_tensor(list(_LABEL_SCALE_PRIORS.values())).log()
    scale_weights = (features.new_tensor([fit.log_evidence for fit in fits]) + log_priors).softmax(0)
    mean = scale_weights @ torch.stack([fit.mean for fit in fits])
    if len(labelled):
        model = replace(
            model,
            correction_weights=mean if model.correction_weights is None else model.correction_weights + mean,
        )
    # The committee explores with a wide prior, whichever scale the labels support so far.
    return model, replace(fits[-2], mean=mean)


def _update_retentions(
    retentions: Tensor,
    differences: Tensor,
    probabilities: Tensor,
    is_match: Tensor,
    error_rate: float,
    record_count: int,
) -> Tensor:
    """Average each of `retentions` with that of the opposite role, by their posterior given the labels.

    `differences` is `[labels, retentions]`, and `probabilities` is `[labels]`, without retentions.
    """
    retentions, probabilities = retentions.clone(), probabilities.clamp(max=_MAX_RELATED_PROBABILITY)
    for index in find_nonzero(differences.any(0)).tolist():
        is_twin_role = bool(retentions[index] < 0.5)
        hypotheses = retentions.repeat(2, 1)
        hypotheses[1, index] = 1.0 if is_twin_role else _TWIN_RETENTION
        match_probabilities = probabilities * (hypotheses.log() @ differences.T).exp()
        likelihoods = torch.where(is_match, match_probabilities, 1 - match_probabilities) + error_rate
        # A rejected pair that the model doubts anyway says nothing about roles.
        likelihoods = likelihoods[:, is_match | (probabilities > _MIN_RELATED_PROBABILITY) | is_twin_role]
        prior = _ROLE_CHANGE_PRIORS[is_twin_role]
        if not is_twin_role:
            prior *= min(_MAX_UNSCALED_RECORDS / record_count, 1) ** 2
        posterior = (likelihoods.log().sum(1) + likelihoods.new_tensor([1 - prior, prior]).log()).softmax(0)
        retentions[index] = posterior @ hypotheses[:, index]
    return retentions


def select_anchors(logits: Tensor) -> Tensor:
    """Return the indices of confident matches and non-matches that serve as pseudo-labels.

    Labels concentrate on the model's errors and are sometimes wrong. Anchors keep them from changing the
    predictions for all other pairs.
    """
    anchor_indices = []
    for signed_logits in (logits, -logits.masked_fill(logits < MIN_RESCORING_LOGIT, 0)):
        confident_indices = find_nonzero(signed_logits > _MIN_ANCHOR_LOGIT)
        order = signed_logits[confident_indices].argsort(descending=True, stable=True)
        confident_indices = confident_indices[order][: len(order) * 2 // 3]
        anchor_indices.append(confident_indices[:: len(confident_indices) // _ANCHORS_PER_CLASS + 1])
    return torch.cat(anchor_indices)
