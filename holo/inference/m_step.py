"""The M steps of EM on a weighted sample of cells: update the intension or the realizer, given the other."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from holo.inference.batch import CellIndices
from holo.inference.hyperparameters import EMHyperparameters
from holo.inference.posterior import Posterior
from holo.inference.reweighting import find_nearby_numbers
from holo.intension.model import IntensionModel, TrainerSettings, TrainingBatch
from holo.intension.trainer import train_network
from holo.realizer.builtin_errors import DigitTypo, MissingValue, Typo
from holo.realizer.error_inputs import RateEstimates
from holo.realizer.rates import (
    ColumnRoles,
    PredictionResiduals,
    estimate_rates_from_posterior,
    estimate_rates_from_residuals,
)
from holo.tensor_ops import (
    arange_like,
    find_nonzero,
    gather_rows_column_major,
    safe_log,
    sample_permutation,
    sample_uniform_like,
    segment_argmax,
    segment_max,
    segment_sum,
)


@dataclass(frozen=True)
class CellSample:
    cells: CellIndices
    sample_weights: Tensor  # [cells]: the inverse of the sampling probability


def sample_training_cells(
    is_suspect: Tensor, is_priority: Tensor, cell_budget: int, seed: int, params: EMHyperparameters
) -> CellSample:
    """Sample about `cell_budget` cells, stratified by column.

    The cells in the [rows, columns] masks `is_suspect` and `is_priority` are oversampled.
    """
    quota = min(max(cell_budget // is_suspect.shape[1] // 2, params.min_cell_quota), params.max_cell_quota)
    sampling_probs = torch.where(
        is_suspect,
        params.suspect_quota_factor * quota / is_suspect.sum(0),
        params.unsuspected_quota_factor * quota / (~is_suspect).sum(0),
    )
    sampling_probs = torch.maximum(
        sampling_probs, is_priority * (params.priority_quota_factor * quota / is_priority.sum(0).clamp(min=1))
    ).clamp(max=1)
    cells = CellIndices.from_mask(sample_uniform_like(is_suspect, seed) < sampling_probs)
    return CellSample(cells, 1 / cells.gather_values(sampling_probs))


def train_intension(
    network: IntensionModel,
    posterior: Posterior,
    sample_weights: Tensor,
    settings: TrainerSettings,
    seed: int,
) -> float:
    """Train `network` on the cells that are not missing, and return the final loss.

    maximize sum over cells of sample_weight * log(sum over v of prior(v) * training_likelihood(v))
    """
    candidates, present_cells = posterior.candidates, find_nonzero(~posterior.candidates.is_missing)
    if not len(present_cells) or not settings.steps:
        return 0
    log_likelihoods = safe_log(posterior.training_likelihood)
    log_likelihoods = (
        log_likelihoods
        - segment_max(log_likelihoods, candidates.cell_indices, len(sample_weights))[candidates.cell_indices]
    ).float()
    batches = []
    for batch_cells in present_cells[sample_permutation(present_cells, seed)].tensor_split(
        -(-len(present_cells) // settings.batch_cells)
    ):
        local_cell_indices = torch.full_like(candidates.observed_codes, -1).scatter(
            0, batch_cells, arange_like(batch_cells)
        )[candidates.cell_indices]
        indices = find_nonzero((local_cell_indices >= 0) & (posterior.prior > 0))
        candidate_tensors = (
            gather_rows_column_major(candidates.features, indices),
            candidates.log_priors[indices],
            local_cell_indices[indices],
            log_likelihoods[indices],
        )
        batches.append(
            TrainingBatch.from_candidates(
                *candidate_tensors, candidates.cells.columns[batch_cells], sample_weights[batch_cells]
            )
        )
    return train_network(
        network, batches, settings, posterior.candidates.settings.intension.hyperparameters.optimizer
    )


def update_spelling_errors(posterior: Posterior, sample_weights: Tensor) -> Posterior:
    """Refit the typo model and the rates of the error types that EM fits.

        responsibility(v, t) = P(v | observed) * P(observed, t | v) / P(observed | v)

    for each similar candidate v and error type t. `sample_weights` is [cells].
    """
    realizer_params = posterior.candidates.settings.realizer.hyperparameters
    params = posterior.candidates.settings.inference.hyperparameters.em
    candidates = posterior.candidates
    model = posterior.model
    similar = posterior.candidates.similar_candidates
    indices, cell_indices = similar.candidate_indices, candidates.cell_indices[similar.candidate_indices]
    error_types, likelihood = model.realizer.error_types, posterior.likelihood.clamp(min=1e-300)
    responsibilities = (
        posterior.error_type_likelihoods[indices] * (posterior.unadjusted_probs / likelihood)[indices, None]
    ).float()
    rates = model.realizer.error_rates.clone()
    if em_indices := error_types.em_indices:
        weighted_errors = responsibilities[:, em_indices] * sample_weights[cell_indices, None]
        em_rates = estimate_rates_from_posterior(
            weighted_errors,
            candidates.observed_codes[cell_indices],
            model.value_model.attributes.columns,
            model.cooccurrence.column_totals,
            realizer_params.rates,
        )
        for index, type_rates in zip(em_indices, em_rates.T, strict=True):
            rates[:, index] = error_types[index].estimate_rate(
                RateEstimates.from_em(type_rates, realizer_params.errors)
            )
    # Count only typos of frequent values, or a rewrite's own proposals would reinforce it.
    typo_weights = responsibilities[:, error_types.get_indices(Typo.name, DigitTypo.name)].sum(1)
    typo_weights *= candidates.support.column_counts[indices] >= params.min_typo_source_count
    typo_weights *= candidates.unseen_context_counts[cell_indices] == 0
    # Where valid values differ by one letter, as grades do, a rare one is no evidence of a typo.
    typo_weights *= model.realizer.similar_value_rates[candidates.columns[indices]] < 1
    pair_weights = segment_sum(typo_weights, similar.pair_indices, len(similar.columns)).clamp(max=1)
    typo_model = model.realizer.typo_model.fit_weighted_pairs(
        similar.differences, similar.columns, pair_weights, realizer_params.typos
    )
    return posterior.with_realizer(replace(model.realizer, error_rates=rates, typo_model=typo_model))


def update_residual_error_rates(
    posterior: Posterior, initial_weights: Tensor, sample_weights: Tensor, roles: ColumnRoles
) -> Posterior:
    """Estimate the other error rates from the prediction residuals under `initial_weights`.

    Trained weights would already have absorbed these errors as valid variation.
    """
    model = posterior.model
    residuals = _compute_residuals(
        Posterior.from_candidates(posterior.candidates, replace(model, intension_weights=initial_weights)),
        sample_weights,
    )
    realizer = estimate_rates_from_residuals(
        model.realizer,
        residuals,
        model.cooccurrence.column_totals,
        roles,
        len(model.vocabulary),
        posterior.candidates.settings.realizer.hyperparameters,
    )
    for index in realizer.error_types.get_indices(MissingValue.name):
        # A source that omits a value gives no evidence that the entity lacks it.
        realizer.error_rates[roles.is_claim_attribute, index] = 1
    # The source vote already accounts for sources that copy each other.
    realizer.repeated_error_rates[roles.is_claim_attribute] = 0
    return posterior.with_realizer(realizer)


def _compute_residuals(posterior: Posterior, sample_weights: Tensor) -> PredictionResiduals:
    """Compare each observed value with the guess: the non-sentinel candidate with the highest prior."""
    params = posterior.candidates.settings.inference.hyperparameters.em
    candidates, model, columns = posterior.candidates, posterior.model, posterior.candidates.cells.columns
    known_prior = posterior.prior * (candidates.codes >= 0)
    guess_indices = segment_argmax(known_prior, candidates.cell_indices, len(sample_weights))
    agreeing_counts = candidates.support.group_counts[guess_indices]
    # The distribution of the error type that turns the guess into the observed text, at equal rates.
    error_types, evidence = model.realizer.error_types, posterior.build_cell_evidence()
    type_likelihoods = posterior.expand_trace_values(posterior.emission_probs)[guess_indices]
    for index, error_type in enumerate(error_types):
        if not error_type.leaves_trace:
            type_likelihoods[:, index] = error_type.compute_guess_likelihood(evidence, guess_indices)
    type_probs = (
        type_likelihoods
        / type_likelihoods.sum(1, keepdim=True).clamp(min=1e-300)
        * (guess_indices != candidates.observed_indices)[:, None]
    )
    # These deviations are not counted as errors: a value that another context supports, a nearby number, and
    # zero (such as the price of a free sample).
    has_high_lift = (
        candidates.support.group_counts[candidates.observed_indices]
        > params.min_supporting_lift * posterior.observed_value_fractions[:, None] * candidates.group_sizes
    )
    is_zero = model.value_model.attributes.is_zero[candidates.observed_codes]
    is_supported = (has_high_lift & (agreeing_counts == 0)).any(1)
    is_nearby = find_nearby_numbers(guess_indices, candidates, model)[candidates.observed_indices] & (
        guess_indices != candidates.observed_indices
    )
    measured_indices = error_types.find_indices(
        lambda error_type: not error_type.is_fitted_by_em and error_type.name != MissingValue.name
    )
    type_probs[:, measured_indices] *= ~(is_supported | is_nearby | is_zero)[:, None]
    return PredictionResiduals(
        is_near_prediction=is_nearby,
        columns=columns,
        observed_codes=candidates.observed_codes,
        sample_weights=sample_weights,
        predicted_codes=candidates.codes[guess_indices],
        confidence=known_prior[guess_indices].float(),
        best_context_odds=torch.where(
            model.contexts.is_used.any(1)[columns],
            (agreeing_counts / (candidates.group_sizes - agreeing_counts + 1)).amax(1),
            candidates.support.column_counts[guess_indices],
        ),
        predicted_value_fractions=candidates.support.column_counts[guess_indices]
        / model.cooccurrence.column_totals[columns].clamp(min=1),
        observed_value_fractions=posterior.observed_value_fractions,
        error_type_probs=type_probs.float(),
        is_expected_present=candidates.missing_probs
        <= 1.001 * model.missingness_model.missing_rates[columns],
    )
