"""Per-cell summaries of the posterior, with the evidence that explanations quote."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.candidates import Candidates
from holo.inference.hyperparameters import ScoringHyperparameters
from holo.inference.posterior import Posterior
from holo.realizer.builtin_errors import Substitution
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import arange_like, find_nonzero, index_fields, safe_log, segment_argmax


@dataclass(frozen=True)
class CellPredictions:
    """The prediction for each of some cells. All tensors are [cells]."""

    rows: Tensor
    columns: Tensor
    observed_codes: Tensor
    suggested_codes: Tensor  # the most probable alternative, or `NULL_CODE`
    p_error: Tensor  # 1 - P(observed value)
    p_suggestion: Tensor  # P(suggested value)
    error_log_odds: Tensor  # stays accurate where `p_error` rounds to 1
    substitution_log_odds: Tensor  # log of `Posterior.substitution_odds`
    p_error_unadjusted: Tensor  # before rule reweighting and the source vote
    error_types: Tensor  # the index of the most probable error type
    identifies_true_value: Tensor  # that error type has this trait
    violated_rule_indices: Tensor  # a user rule that the observed value violates, or -1
    violates_as_determinant: Tensor  # violates a dependency in its determinant, and none as the dependent
    is_violation_cause: Tensor  # the most probable error among the cells of that violation
    best_context_slots: Tensor  # the context that most supports the suggestion
    agreeing_row_counts: Tensor  # other rows of that context's group that hold the suggestion
    group_sizes: Tensor  # all other rows of that group
    observed_value_counts: Tensor
    suggested_value_counts: Tensor
    explanation_indices: Tensor  # the row of `ScoringResult.explanations`, or -1

    @classmethod
    def from_posterior(cls, posterior: Posterior, probs: Tensor | None = None) -> Self:
        """Summarize the [candidates] `probs`, which default to `posterior.probs`."""
        params = posterior.candidates.settings.inference.hyperparameters.scoring
        candidates = posterior.candidates
        probs = posterior.probs if probs is None else probs
        cell_count, observed_indices = len(candidates.cells), candidates.observed_indices
        alternative_probs = probs.index_fill(0, observed_indices, 0)
        p_error = candidates.sum_by_cell(alternative_probs)
        best_indices = segment_argmax(
            alternative_probs * (candidates.codes >= 0), candidates.cell_indices, cell_count
        )
        suggested_codes = candidates.codes[best_indices].clamp(min=NULL_CODE)
        type_weights = candidates.sum_by_cell(
            posterior.smoothed_prior[:, None] * posterior.error_type_likelihoods
        )
        slots = candidates.best_context_slots[best_indices]
        p_error_unadjusted = candidates.sum_by_cell(
            posterior.unadjusted_probs.index_fill(0, observed_indices, 0)
        )
        # A rule violation alone does not identify an error type, so it is reported as a substitution.
        is_type_inferred = p_error_unadjusted >= params.min_unadjusted_ratio * p_error
        error_types, type_indices = posterior.model.realizer.error_types, type_weights.argmax(1)
        for index in error_types.get_indices(Substitution.name):
            type_indices = torch.where(is_type_inferred | candidates.is_missing, type_indices, index)
        return cls(
            rows=candidates.cells.rows,
            columns=candidates.cells.columns,
            observed_codes=candidates.observed_codes,
            suggested_codes=suggested_codes,
            p_error=p_error,
            p_suggestion=alternative_probs[best_indices] * (suggested_codes != NULL_CODE),
            error_log_odds=safe_log(p_error) - safe_log(probs[observed_indices]),
            substitution_log_odds=safe_log(posterior.substitution_odds),
            p_error_unadjusted=p_error_unadjusted,
            error_types=type_indices,
            identifies_true_value=error_types.evaluate_trait(
                lambda error_type: error_type.identifies_true_value, type_indices
            ),
            violated_rule_indices=candidates.violations.violated_rule_indices[observed_indices],
            violates_as_determinant=(candidates.violations.determinant_conflict_odds[observed_indices] > 0)
            & (
                candidates.violations.agreeing_row_counts[observed_indices]
                == candidates.violations.compared_row_counts[observed_indices]
            ),
            is_violation_cause=torch.zeros_like(candidates.is_missing),
            best_context_slots=slots,
            agreeing_row_counts=candidates.support.group_counts[best_indices, slots],
            group_sizes=candidates.group_sizes[arange_like(slots), slots],
            observed_value_counts=candidates.support.column_counts[observed_indices],
            suggested_value_counts=candidates.support.column_counts[best_indices],
            explanation_indices=torch.full_like(best_indices, -1),
        )

    @classmethod
    def from_correct_cells(cls, cells: CellIndices) -> Self:
        """Return placeholder predictions with `p_error` 0."""
        zeros = torch.zeros_like(cells.rows)
        defaults = {
            ("rows",): cells.rows,
            ("columns",): cells.columns,
            ("observed_codes", "suggested_codes", "violated_rule_indices", "explanation_indices"): zeros
            + NULL_CODE,
            (
                "p_error",
                "p_suggestion",
                "error_log_odds",
                "substitution_log_odds",
                "p_error_unadjusted",
            ): zeros.double(),
            ("error_types", "best_context_slots"): zeros,
            ("violates_as_determinant", "is_violation_cause"): zeros.bool(),
            ("identifies_true_value",): ~zeros.bool(),
            (
                "agreeing_row_counts",
                "group_sizes",
                "observed_value_counts",
                "suggested_value_counts",
            ): zeros.float(),
        }
        return cls(**{name: value for names, value in defaults.items() for name in names})

    @property
    def cells(self) -> CellIndices:
        return CellIndices(self.rows, self.columns)

    def get_imputed_codes(self, params: ScoringHyperparameters) -> Tensor:
        """The code that replaces each erroneous cell in contexts and counts.

        It is the suggestion if the error type identifies the true value and `p_suggestion >=
        _MIN_IMPUTATION_RATIO * p_error`. Otherwise it is `NULL_CODE`.
        """
        is_imputable = self.identifies_true_value & (
            self.p_suggestion >= params.min_imputation_ratio * self.p_error
        )
        return self.suggested_codes.masked_fill(~is_imputable, NULL_CODE)


@dataclass(frozen=True)
class CandidateProbabilities:
    """The probable alternatives to the observed values. All tensors are [candidates]."""

    rows: Tensor
    columns: Tensor
    codes: Tensor
    probs: Tensor

    @classmethod
    def create_empty(cls, like: Tensor) -> Self:
        empty = like.new_zeros(0, dtype=torch.long)
        return cls(empty, empty, empty, empty.double())

    @classmethod
    def from_candidates(cls, candidates: Candidates, probs: Tensor, scale: Tensor | None = None) -> Self:
        """Select the alternatives whose [candidates] `probs` are reportable, times the [cells] `scale`."""
        params = candidates.settings.inference.hyperparameters.scoring
        alternative_probs = probs.index_fill(0, candidates.observed_indices, 0)
        scaled_probs = (
            alternative_probs if scale is None else alternative_probs * scale[candidates.cell_indices]
        )
        indices = find_nonzero((scaled_probs >= params.min_candidate_probability) & (candidates.codes >= 0))
        cell_indices = candidates.cell_indices[indices]
        return cls(
            candidates.cells.rows[cell_indices],
            candidates.cells.columns[cell_indices],
            candidates.codes[indices],
            alternative_probs[indices],
        )

    @property
    def cells(self) -> CellIndices:
        return CellIndices(self.rows, self.columns)

    def scale_cells(self, scale: Tensor, params: ScoringHyperparameters) -> Self:
        """Multiply by the [rows, columns] `scale`, and drop the alternatives that become improbable."""
        scaled = replace(self, probs=self.probs * self.cells.gather_values(scale))
        return index_fields(scaled, scaled.probs >= params.min_candidate_probability)


def predict_cells(batch: ScoringBatch, cells: CellIndices) -> CellPredictions:
    return (
        CellPredictions.from_posterior(Posterior.from_cells(batch, cells))
        if len(cells)
        else CellPredictions.from_correct_cells(cells)
    )
