"""Error attribution: decide which of a row's conflicting cells are wrong.

One wrong cell makes the cells that use it as context look wrong too, so a row with several suspects usually
has a single error.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.predictions import CellPredictions, predict_cells
from holo.realizer.builtin_errors import RandomText, Substitution
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    arange_like,
    find_nonzero,
    index_fields,
    segment_argmax,
    segment_max,
    segment_rank,
    segment_sum,
)


@dataclass(frozen=True)
class ErrorAttribution:
    """The errors accepted in each row. All tensors are [rows, columns]."""

    context_codes: Tensor  # accepted errors are imputed or `NULL_CODE`
    is_accepted_error: Tensor
    attribution_probs: Tensor  # probability of an accepted error among the hypotheses for its row
    is_unrelated: Tensor  # an accepted error that neither its spelling nor a rule explains

    @classmethod
    def from_context(cls, context_codes: Tensor) -> Self:
        """Return the attribution that accepts no error in the [rows, columns] `context_codes`."""
        no_cells = torch.zeros_like(context_codes, dtype=torch.bool)
        return cls(context_codes, no_cells, torch.ones_like(no_cells, dtype=torch.float64), no_cells)


def attribute_errors(
    batch: ScoringBatch, suspects: CellPredictions, is_known_correct: Tensor, initial: ErrorAttribution
) -> ErrorAttribution:
    """Accept each row's most probable errors, rescore its other `suspects` without them, and repeat.

    The cells in the [rows, columns] mask `is_known_correct` are never accepted.
    """
    params = batch.scorer.settings.inference.hyperparameters
    context_codes = initial.context_codes
    is_accepted = initial.is_accepted_error
    attribution_probs = initial.attribution_probs
    is_unrelated = initial.is_unrelated
    error_types = batch.scorer.model.realizer.error_types
    for _ in range(params.attribution.max_attribution_iterations):
        if not len(suspects.rows):
            break
        # Errors that are evident from the spelling do not depend on the context, so accept them first.
        is_self_evident = error_types.evaluate_trait(
            lambda error_type: error_type.is_self_evident, suspects.error_types
        )
        is_self_evident &= suspects.p_error_unadjusted >= params.scoring.suspect_threshold
        needs_hypotheses = segment_sum(is_self_evident, suspects.rows, len(context_codes))[suspects.rows] == 0
        is_selected = suspects.cells.scatter_values(torch.zeros_like(is_accepted), is_self_evident)
        if needs_hypotheses.any():
            best_cells, best_probs = _select_likeliest_errors(
                replace(batch, context_codes=context_codes),
                index_fields(suspects, find_nonzero(needs_hypotheses)),
                is_accepted | is_known_correct,
            )
            is_selected[best_cells.rows, best_cells.columns] = True
            attribution_probs = best_cells.scatter_values(attribution_probs, best_probs)
        selected = index_fields(suspects, find_nonzero(suspects.cells.gather_values(is_selected)))
        context_codes = selected.cells.scatter_values(
            context_codes.masked_fill(is_selected, NULL_CODE), selected.get_imputed_codes(params.scoring)
        )
        is_accepted = is_accepted | is_selected
        is_unrelated = selected.cells.scatter_values(
            is_unrelated, ~selected.identifies_true_value & (selected.violated_rule_indices < 0)
        )
        pending_cells = index_fields(suspects.cells, find_nonzero(~suspects.cells.gather_values(is_selected)))
        if not len(pending_cells):
            break
        rescored = predict_cells(replace(batch, context_codes=context_codes), pending_cells)
        suspects = index_fields(rescored, find_nonzero(rescored.p_error >= params.scoring.suspect_threshold))
    return ErrorAttribution(context_codes, is_accepted, attribution_probs, is_unrelated)


def discount_new_entities(batch: ScoringBatch, attribution: ErrorAttribution) -> ErrorAttribution:
    """Scale each row's unrelated errors by the probability that the row is not a valid new entity."""
    probability = _compute_coincidence_probs(batch, attribution.is_unrelated.sum(1))[:, None]
    return replace(
        attribution,
        attribution_probs=attribution.attribution_probs
        * torch.where(attribution.is_unrelated, probability, 1),
    )


def _compute_coincidence_probs(batch: ScoringBatch, error_counts: Tensor) -> Tensor:
    """Return [rows]: the probability that `error_counts` errors coincide, rather than the row being new.

    p = Poisson(error_count; sum of the substitution and random text rates)
    result = p / (p + probs_by_count[error_count])
    """
    params = batch.scorer.settings.inference.hyperparameters.attribution
    realizer = batch.scorer.model.realizer
    type_indices = realizer.error_types.get_indices(Substitution.name, RandomText.name)
    expected_count = realizer.error_rates[:, type_indices].sum().double().clamp(min=1e-9)
    poisson_probs = (
        error_counts * expected_count.log() - expected_count - (error_counts + 1.0).lgamma()
    ).exp()
    probs_by_count = (0, 0, params.two_cell_new_entity_prob, params.multi_cell_new_entity_prob)
    new_entity_probs = poisson_probs.new_tensor(probs_by_count)[
        error_counts.clamp(max=len(probs_by_count) - 1)
    ]
    return poisson_probs / (poisson_probs + new_entity_probs)


def _select_likeliest_errors(
    batch: ScoringBatch, suspects: CellPredictions, is_decided: Tensor
) -> tuple[CellIndices, Tensor]:
    """Return the cells to accept next, among the suspects and their conflicting cells, with probabilities.

    A suspect that is probably wrong even without the involved cells as context has probability 1. In rows
    without one, the best hypothesis is accepted, with the total weight of those that hold its cell wrong:

        weight(h) ∝ exp(log_odds(h) + sum of min(log_odds(s), 0) over the suspects s that remain without h)

    `is_decided` is [rows, columns]: the cells that cannot be added as conflicting cells.
    """
    params = batch.scorer.settings.inference.hyperparameters
    row_count, is_suspect = len(batch.context_codes), suspects.cells.to_mask(is_decided)
    # The trained weights rely on a column's best context, and are unreliable where it is masked.
    batch = replace(batch, scorer=batch.scorer.untrained_scorer)
    is_involved = is_suspect | (_find_conflicting_cells(batch, suspects) & ~is_decided)
    involved_cells = CellIndices.from_mask(is_involved)
    # Score the involved cells with all of them removed from the context.
    isolated = predict_cells(
        replace(batch, context_codes=batch.context_codes.masked_fill(is_involved, NULL_CODE)), involved_cells
    )
    substitution_rates = batch.scorer.model.realizer.get_rates(Substitution.name)
    suspect_rates = substitution_rates[suspects.columns]
    row_log_rates = segment_max(suspect_rates, suspects.rows, row_count).log()
    min_log_rates = row_log_rates[involved_cells.rows] + math.log(
        params.attribution.min_conflicting_rate_ratio
    )
    # One disagreement raises the substitution rate of both its columns. A user's dependency gives the
    # direction, so its determinant is discounted.
    has_measured_rate = substitution_rates[involved_cells.columns] > 0
    is_determinant = suspects.cells.scatter_values(is_suspect, suspects.violates_as_determinant)
    is_discounted = involved_cells.gather_values(is_determinant) & has_measured_rate
    log_odds = torch.maximum(
        isolated.error_log_odds + is_discounted * math.log(params.attribution.min_conflicting_rate_ratio),
        min_log_rates + isolated.substitution_log_odds,
    )
    is_evident = (isolated.error_log_odds > 0) & involved_cells.gather_values(is_suspect)
    is_row_ambiguous = segment_sum(is_evident, involved_cells.rows, row_count)[involved_cells.rows] == 0

    # A hypothesis holds one cell wrong, and every suspect that remains suspect without that cell.
    hypothesis_indices = find_nonzero(
        is_row_ambiguous
        & (segment_rank(involved_cells.rows, log_odds) < params.attribution.max_hypotheses_per_row)
    )
    hypotheses = index_fields(involved_cells, hypothesis_indices)
    is_other_suspect = is_suspect[hypotheses.rows].index_put(
        (arange_like(hypothesis_indices), hypotheses.columns), is_suspect.new_tensor(False)
    )
    masked_codes = batch.context_codes[hypotheses.rows].index_put(
        (arange_like(hypothesis_indices), hypotheses.columns), hypothesis_indices.new_tensor(NULL_CODE)
    )
    hypothesis_batch = ScoringBatch(
        batch.scorer,
        batch.observed_codes[hypotheses.rows],
        masked_codes,
        batch.counted_codes[hypotheses.rows],
    )
    rescored = predict_cells(hypothesis_batch, CellIndices.from_mask(is_other_suspect))
    is_error = rescored.cells.scatter_values(
        is_other_suspect, rescored.p_error >= params.scoring.suspect_threshold
    )
    log_penalties = involved_cells.scatter_values(
        torch.zeros_like(batch.context_codes, dtype=log_odds.dtype), log_odds.clamp(max=0)
    )
    log_weights = log_odds[hypothesis_indices] + (log_penalties[hypotheses.rows] * is_error).sum(1)
    weights = (log_weights - segment_max(log_weights, hypotheses.rows, row_count)[hypotheses.rows]).exp()
    is_error[arange_like(hypothesis_indices), hypotheses.columns] = True
    error_probs = segment_sum(is_error * weights[:, None], hypotheses.rows, row_count)
    error_probs /= segment_sum(weights, hypotheses.rows, row_count).clamp(min=1)[:, None]

    best_indices = segment_argmax(log_weights, hypotheses.rows, row_count)
    is_best = is_evident.index_fill(0, hypothesis_indices[best_indices[best_indices >= 0]], True)
    best_cells = index_fields(involved_cells, find_nonzero(is_best))
    has_hypothesis = best_indices[best_cells.rows] >= 0
    return best_cells, torch.where(has_hypothesis, best_cells.gather_values(error_probs), 1)


def _find_conflicting_cells(batch: ScoringBatch, suspects: CellPredictions) -> Tensor:
    """Return a [rows, columns] mask of the cells in the context that most supports each suspect's suggestion.

    Suspects that violate a rule are skipped, because the rule makes its other cells suspects too.
    """
    column_count = batch.context_codes.shape[1]
    token_indices = batch.scorer.model.contexts.token_indices[suspects.columns, suspects.best_context_slots]
    suspect_indices, term_indices = (
        (token_indices < 2 * column_count)
        & ((suspects.agreeing_row_counts > 0) & (suspects.violated_rule_indices < 0))[:, None]
    ).nonzero(as_tuple=True)
    return CellIndices(
        suspects.rows[suspect_indices], token_indices[suspect_indices, term_indices] % column_count
    ).to_mask(batch.context_codes)
