"""Adjustments that smooth the intension's prior, and that reweight the posterior by the user's rules.

The network is overconfident about improbable values. Each smoothing term adds probability for one way in
which an unexpected value can be valid.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from holo.inference.candidates import Candidates
from holo.inference.model import CleaningModel
from holo.realizer.builtin_errors import Substitution
from holo.table.vocabulary import UNSEEN_CODE
from holo.tensor_ops import arange_like, gather_cells, gather_or_default, gather_rows, segment_argmax


@dataclass(frozen=True)
class SmoothingInputs:
    """What the adjustments of the prior share. `prior` is [candidates]: the network's unadjusted output."""

    prior: Tensor
    candidates: Candidates
    model: CleaningModel

    @cached_property
    def guess_indices(self) -> Tensor:
        """[cells]: the index of the candidate with the highest prior."""
        return segment_argmax(self.prior, self.candidates.cell_indices, len(self.candidates.cells))

    @cached_property
    def jitter_rates(self) -> Tensor:
        """[candidates]: the rate of valid deviations from the best guess to this nearby number."""
        params = self.candidates.settings.inference.hyperparameters.smoothing
        rates = gather_rows(self.model.realizer.numeric_jitter_rates, self.candidates.columns)
        return (
            rates
            * find_nearby_numbers(self.guess_indices, self.candidates, self.model)
            / params.nearby_fraction
        )


def discount_alternatives(inputs: SmoothingInputs, prior: Tensor) -> Tensor:
    """Return the [candidates] `prior`, lowered for the alternatives to a guess that all contexts support."""
    return prior * _compute_alternative_discounts(inputs.guess_indices, inputs.candidates, inputs.model)


def smooth_prior(inputs: SmoothingInputs, prior: Tensor) -> Tensor:
    """Return the [candidates] `prior` with added mass for any known value and for an unseen one.

        prior(v) + known_mass(v) * marginal(v) + unseen_mass * [v is UNSEEN_CODE]

    Missing cells are unchanged.
    """
    params = inputs.candidates.settings.inference.hyperparameters.smoothing
    candidates, model, guess_indices = inputs.candidates, inputs.model, inputs.guess_indices
    realizer, columns, cell_indices = model.realizer, candidates.cells.columns, candidates.cell_indices
    group_support = gather_rows(candidates.support.group_counts, guess_indices).amax(1)
    column_support = gather_rows(candidates.support.column_counts, guess_indices)
    has_group = candidates.group_sizes.amax(1) > 0
    support_counts = torch.where(has_group, group_support, column_support).clamp(min=1)
    weak_support_mass = (
        realizer.get_rates(Substitution.name)[columns].clamp(min=params.min_support_error_rate)
        / support_counts**params.support_decay_exponent
    )

    uncertainty_mass = params.guess_uncertainty_weight * (1 - gather_rows(inputs.prior, guess_indices)) ** 2
    known_mass = gather_rows(uncertainty_mass + weak_support_mass, cell_indices) + inputs.jitter_rates
    known_mass += gather_rows(realizer.known_value_exception_rates, candidates.columns) * (
        candidates.codes != UNSEEN_CODE
    )
    is_zero_amount = gather_or_default(model.value_model.attributes.log_amounts, candidates.codes).isneginf()
    known_mass += params.zero_amount_rate * is_zero_amount
    # The weights were trained on rows with their best context, and are overconfident without it.
    may_be_new_entity = candidates.is_new_row & (candidates.unseen_context_counts > 0)
    known_mass += gather_rows(params.new_row_exception_rate * may_be_new_entity, cell_indices)
    # Several unseen contexts indicate a new entity rather than several errors.
    new_entity_mass = (
        params.new_entity_rate * candidates.unseen_context_counts**params.unseen_context_exponent
    )
    new_entity_mass = new_entity_mass.clamp(max=params.max_new_entity_probability)
    unseen_mass = new_entity_mass + weak_support_mass + realizer.novel_value_exception_rates[columns]
    is_present = ~gather_rows(candidates.is_missing, cell_indices)
    intension = prior + known_mass * candidates.marginal_probs * is_present
    intension[candidates.unseen_indices] += unseen_mass * ~candidates.is_missing
    return intension


def smooth_unseen_values(inputs: SmoothingInputs, intension: Tensor) -> Tensor:
    """Return the [candidates] `intension` with added mass for each observed value as a valid unseen one.

    The mass is proportional to its probability under the character model, so typos remain detectable.
    """
    params = inputs.candidates.settings.inference.hyperparameters.smoothing
    candidates, observed_indices = inputs.candidates, inputs.candidates.observed_indices
    rates = (
        params.unseen_value_rate * _find_undetermined_cells(inputs.guess_indices, candidates, inputs.model)
        + inputs.jitter_rates[observed_indices]
    )
    return intension.index_add(0, observed_indices, rates * candidates.novel_value_probs[observed_indices])


def find_nearby_numbers(guess_indices: Tensor, candidates: Candidates, model: CleaningModel) -> Tensor:
    """Return a [candidates] mask of the numbers near their cell's guess. `guess_indices` is [cells]."""

    params = candidates.settings.inference.hyperparameters.smoothing

    def compute_distances(values_by_code: Tensor) -> Tensor:
        values = gather_or_default(values_by_code, candidates.codes, torch.nan)
        return (values - gather_rows(gather_rows(values, guess_indices), candidates.cell_indices)).abs()

    attributes = model.value_model.attributes
    return (compute_distances(attributes.normal_scores) < params.max_nearby_score_distance) | (
        compute_distances(attributes.log_amounts) < params.max_nearby_log_ratio
    )


def _find_undetermined_cells(guess_indices: Tensor, candidates: Candidates, model: CleaningModel) -> Tensor:
    """Return a [cells] mask of the cells in new rows or unseen contexts that no context determines.

    These hold new values more often than the training rows suggest.
    """
    params = candidates.settings.inference.hyperparameters.smoothing
    agreeing_counts = gather_rows(candidates.support.group_counts, guess_indices)
    group_odds = agreeing_counts / (candidates.group_sizes - agreeing_counts + 1)
    best_context_odds = gather_cells(
        group_odds,
        arange_like(guess_indices),
        gather_rows(model.contexts.information_gain.argmax(1), candidates.cells.columns),
    )
    is_supported = torch.where(
        candidates.unseen_context_counts == 0,
        group_odds.amax(1) >= params.min_determining_odds,
        best_context_odds >= 2 * params.confident_group_odds,
    )
    is_determined = is_supported & (
        gather_rows(candidates.marginal_probs, guess_indices) < params.max_determined_marginal
    )
    return candidates.has_only_unseen_contexts | (candidates.is_new_row & ~is_determined)


def _compute_alternative_discounts(
    guess_indices: Tensor, candidates: Candidates, model: CleaningModel
) -> Tensor:
    """Return [candidates]: the factor for the prior of alternatives to a guess that all contexts support.

    There the substitution rate already explains the remaining disagreement. The prior that the network
    learned for alternatives over all cells would count it twice.
    """
    params = candidates.settings.inference.hyperparameters.smoothing
    cell_indices = candidates.cell_indices
    support = candidates.support.group_counts
    group_sizes = candidates.group_sizes
    agreeing_counts = gather_rows(support, guess_indices)
    # A cell is contested if another candidate is the majority of a group and exceeds the guess there.
    is_contested = (candidates.max_group_counts > torch.maximum(agreeing_counts, group_sizes / 2)).any(1)
    is_decisive = agreeing_counts >= params.confident_group_odds * (group_sizes - agreeing_counts + 1)
    is_confident = gather_rows(is_decisive.any(1) & ~is_contested, cell_indices)
    slots = gather_rows(gather_rows(candidates.best_context_slots, guess_indices), cell_indices)
    substitution_rates = gather_rows(model.realizer.get_rates(Substitution.name), candidates.columns)
    best_sizes = gather_cells(group_sizes, cell_indices, slots)
    max_random_counts = (
        params.sporadic_count
        + params.sporadic_factor * substitution_rates * candidates.marginal_probs * best_sizes
    )
    is_sporadic = gather_cells(support, arange_like(slots), slots) <= max_random_counts
    discount_weights = (substitution_rates / params.full_discount_rate).clamp(max=1) * (
        gather_rows(model.realizer.repeated_error_rates, candidates.columns) > 0
    )
    is_alternative = (candidates.codes >= 0).index_fill(0, guess_indices, False)
    return 1 / (
        1 + params.alternative_discount * discount_weights * (is_confident & is_sporadic & is_alternative)
    )


def apply_user_rules(
    candidates: Candidates, probs: Tensor, intension: Tensor, substitution_odds: Tensor
) -> Tensor:
    """Move probability from observed values that violate a user rule to the candidates that satisfy it.

    A violation is evidence of an error however frequent it is. `probs` and `intension` are [candidates], and
    `substitution_odds` is [cells]. With k = `violation_exponent`, before the final normalization:

        P(observed) = probs(observed) / (1 + constraint_violations^k + determinant_odds)

    and each candidate for a dependent gains P(observed) * vote_ratio^k * plausibility.
    """
    params = candidates.settings.inference.hyperparameters.rules
    violations = candidates.violations
    cell_indices = candidates.cell_indices
    observed_indices = candidates.observed_indices
    penalties = (
        violations.constraint_violations + params.max_conflict_odds * violations.determinant_conflict_odds
    )
    compliance = 1 / (1 + penalties.double() ** params.violation_exponent)
    compliance *= torch.where(
        candidates.is_missing[cell_indices] & (violations.active_dependency_counts > 0),
        violations.agreeing_row_counts + params.missing_vote_pseudocount,
        1,
    )
    compliance[observed_indices] = 0
    p_correct = probs[observed_indices]
    p_error = candidates.sum_by_cell(probs.index_fill(0, observed_indices, 0))
    alternative_probs = candidates.normalize_by_cell(probs * compliance) * p_error[cell_indices]

    # The determinant may cause a dependency violation, as far as it is improbable in its own row.
    # The conflicting row is equally suspect, but its contexts support it if it is correct.
    context_odds = torch.where(
        candidates.group_sizes.amax(1) > 0,
        params.determinant_odds_factor * substitution_odds,
        substitution_odds,
    )
    conflict_odds = violations.determinant_conflict_odds[observed_indices].clamp(max=params.max_conflict_odds)
    determinant_odds = conflict_odds**params.violation_exponent * context_odds.clamp(
        max=params.determinant_odds_factor
    )
    observed_violations = violations.constraint_violations[observed_indices]
    violation_odds = observed_violations**params.violation_exponent + determinant_odds
    # A violation is no evidence of a typo, so the moved mass follows the intension, not the likelihood.
    moved_mass = p_correct * violation_odds / (1 + violation_odds)
    p_correct = p_correct / (1 + violation_odds)
    is_forbidden = observed_violations > determinant_odds
    unlisted_mass = moved_mass * params.unlisted_truth_probability * is_forbidden * ~candidates.is_missing
    alternative_probs += (
        candidates.normalize_by_cell(intension * compliance) * (moved_mass - unlisted_mass)[cell_indices]
    )
    alternative_probs[candidates.unseen_indices] += unlisted_mass

    # Vote on the dependent. Discount a candidate that has few of the votes or a low intension.
    votes = violations.agreeing_row_counts
    observed_votes = votes[observed_indices] + violations.active_dependency_counts[observed_indices]
    vote_ratios = votes / observed_votes.clamp(min=1)[cell_indices]
    vote_ratios *= (params.vote_fraction_factor * votes / violations.compared_row_counts.clamp(min=1)).clamp(
        max=1
    )
    observed_intension = intension[observed_indices].clamp(min=params.min_observed_intension)
    plausibility = params.plausibility_factor * intension / observed_intension[cell_indices]
    plausibility = plausibility.masked_fill(violations.is_claim_dependent, 1)
    alternative_probs += (
        (p_correct * ~candidates.is_missing)[cell_indices]
        * vote_ratios.double() ** params.violation_exponent
        * plausibility.clamp(max=params.max_plausibility)
    )
    return candidates.normalize_by_cell(alternative_probs.index_copy(0, observed_indices, p_correct))
