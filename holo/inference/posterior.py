"""The posterior of each cell over its candidates v.

P(v | observed, context) ∝ intension(v | context) * realizer(observed | v)
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from torch import Tensor

from holo.inference.adjustments import AdjustmentStage, apply_adjustments
from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.candidates import Candidates, build_candidates
from holo.inference.model import CleaningModel
from holo.inference.reweighting import (
    SmoothingInputs,
    apply_user_rules,
    discount_alternatives,
    smooth_prior,
    smooth_unseen_values,
)
from holo.intension.model import compute_candidate_logits
from holo.realizer.builtin_errors import MissingValue, Typo
from holo.realizer.channel import Realizer
from holo.realizer.error_inputs import CellEvidence, ValuePairs
from holo.tensor_ops import gather_or_default, gather_rows, segment_logsumexp


@dataclass(frozen=True)
class Posterior:
    """The terms of the posterior, computed lazily.

    Tensors are [candidates] unless stated, and in double precision because long texts underflow float32.
    """

    candidates: Candidates
    model: CleaningModel
    prior: Tensor  # the network's output; `UNSEEN_CODE` holds the mass of values that no other row has

    @classmethod
    def from_candidates(cls, candidates: Candidates, model: CleaningModel) -> Self:
        """Compute `prior = softmax(log_priors + weights · features)` within each cell."""
        logits = compute_candidate_logits(
            model.intension_weights, candidates.features, candidates.log_priors, candidates.columns
        ).double()
        log_normalizers = segment_logsumexp(logits, candidates.cell_indices, len(candidates.cells))
        return cls(candidates, model, (logits - gather_rows(log_normalizers, candidates.cell_indices)).exp())

    @classmethod
    def from_cells(cls, batch: ScoringBatch, cells: CellIndices) -> Self:
        return cls.from_candidates(build_candidates(batch, cells), batch.scorer.model)

    def with_realizer(self, realizer: Realizer) -> "Posterior":
        return replace(self, model=replace(self.model, realizer=realizer))

    @cached_property
    def emission_probs(self) -> Tensor:
        """[similar candidates, trace error types]: P(observed | candidate, error type)."""
        similar, realizer = self.candidates.similar_candidates, self.model.realizer
        if not len(similar.pair_indices):
            return self.prior.new_zeros((0, len(realizer.error_types.trace_indices)))
        pairs = ValuePairs(
            self.model.vocabulary.texts,
            similar.true_codes,
            similar.observed_codes,
            similar.columns,
            similar.is_unit_rewrite,
            similar.differences,
            realizer.typo_model,
            self.candidates.settings.realizer.hyperparameters,
        )
        return gather_rows(realizer.compute_emission_probs(pairs), similar.pair_indices)

    @cached_property
    def observed_value_fractions(self) -> Tensor:
        """[cells]: the leave-one-out fraction of the column that holds the observed value."""
        candidates, totals = self.candidates, self.model.cooccurrence.column_totals
        return candidates.support.column_counts[candidates.observed_indices] / totals[
            candidates.cells.columns
        ].clamp(min=1)

    @cached_property
    def random_text_probs(self) -> Tensor:
        """[cells]: the probability of the observed value as random text."""
        return (
            self.model.value_model.attributes.random_text_log_probs[self.candidates.observed_codes]
            .double()
            .clamp(min=-600)
            .exp()
        )

    def build_cell_evidence(self) -> CellEvidence:
        """Return the argument of the error types that leave no trace of the true value."""
        candidates, realizer = self.candidates, self.model.realizer
        rates = realizer.error_rates[candidates.cells.columns].double()
        return CellEvidence(
            cell_indices=candidates.cell_indices,
            rates=dict(zip(realizer.error_type_names, rates.T, strict=True)),
            is_missing=candidates.is_missing,
            observed_fraction=self.observed_value_fractions,
            random_text_probability=self.random_text_probs,
            overwrite_rates=gather_or_default(realizer.overwrite_rates, candidates.observed_codes),
            repeat_probability=gather_rows(realizer.repeated_error_rates, candidates.columns)
            * candidates.repeated_error_probs,
            exchange_rates=candidates.column_swap_rates,
            params=self.candidates.settings.realizer.hyperparameters.errors,
        )

    def expand_trace_values(self, values: Tensor) -> Tensor:
        """Scatter `values`, shaped like `emission_probs`, into zeros of shape [candidates, error types]."""
        error_types = self.model.realizer.error_types
        candidate_indices = self.candidates.similar_candidates.candidate_indices
        expanded = self.prior.new_zeros((len(error_types), len(self.prior)))  # transposed to column-major
        for type_index, type_values in zip(error_types.trace_indices, values.T, strict=True):
            expanded[type_index].scatter_(0, candidate_indices, type_values)
        return expanded.T

    @cached_property
    def error_type_likelihoods(self) -> Tensor:
        """[candidates, error types]: rate(type) * P(observed | candidate, type); 0 for the observed value."""
        candidates, realizer, evidence = self.candidates, self.model.realizer, self.build_cell_evidence()
        trace_rates = realizer.get_trace_rates(
            candidates.columns[candidates.similar_candidates.candidate_indices]
        )
        likelihoods = self.expand_trace_values(self.emission_probs * trace_rates)
        for index in realizer.error_types.get_indices(Typo.name):
            unlisted_likelihood = self._compute_unlisted_typo_likelihood()
            # `NULL_CODE` follows `UNSEEN_CODE` among the candidates of a cell.
            for sentinel_indices in (candidates.unseen_indices, candidates.unseen_indices + 1):
                likelihoods[:, index].scatter_(0, sentinel_indices, unlisted_likelihood)
        for index, error_type in enumerate(realizer.error_types):
            if not error_type.leaves_trace:
                likelihoods[:, index] = error_type.compute_likelihood(evidence)
        return likelihoods.T.index_fill_(1, candidates.observed_indices, 0).T

    @cached_property
    def likelihood(self) -> Tensor:
        """The realizer term P(observed | candidate).

        It is the sum of `error_type_likelihoods`, or for the observed value 1 - the column's total error
        rate, excluding missing values.
        """
        params = self.candidates.settings.inference.hyperparameters.scoring
        realizer = self.model.realizer
        type_indices = realizer.error_types.find_indices(
            lambda error_type: error_type.name != MissingValue.name
        )
        uncorrupted_probs = (
            1 - realizer.error_rates[:, type_indices].sum(1).clamp(max=params.max_total_error_rate).double()
        )
        return self.error_type_likelihoods.sum(1).index_copy(
            0, self.candidates.observed_indices, uncorrupted_probs[self.candidates.cells.columns]
        )

    @cached_property
    def novel_value_probs(self) -> Tensor:
        """P(candidate | the true value is new to the column).

        The observed value may also be a valid variant of a similar candidate v, which adds prior(v) *
        P(variant | v) * shape likelihood ratio.
        """
        candidates, similar = self.candidates, self.candidates.similar_candidates
        if not len(similar.pair_indices):
            return candidates.novel_value_probs
        pair_probs = self.model.realizer.compute_valid_variant_probs(
            similar.differences,
            similar.columns,
            self.model.value_model.character_model,
            self.candidates.settings.intension.hyperparameters.characters,
            self.candidates.settings.realizer.hyperparameters,
        )
        variant_probs = self.prior[similar.candidate_indices] * gather_rows(
            pair_probs * similar.shape_likelihood_ratios, similar.pair_indices
        )
        return candidates.novel_value_probs.index_add(
            0, candidates.observed_indices[candidates.cell_indices[similar.candidate_indices]], variant_probs
        )

    @cached_property
    def smoothed_prior(self) -> Tensor:
        """The intension term: prior + prior(`UNSEEN_CODE`) * `novel_value_probs`, with adjustments."""
        candidates, disabled_names = self.candidates, self.model.disabled_adjustments
        inputs = SmoothingInputs(self.prior, candidates, self.model)
        prior = apply_adjustments(
            AdjustmentStage.PRIOR,
            disabled_names,
            self.prior,
            {
                "alternative_discount": partial(discount_alternatives, inputs),
                "prior_smoothing": partial(smooth_prior, inputs),
            },
        )
        return apply_adjustments(
            AdjustmentStage.INTENSION,
            disabled_names,
            prior
            + gather_rows(prior[candidates.unseen_indices], candidates.cell_indices) * self.novel_value_probs,
            {"unseen_value_smoothing": partial(smooth_unseen_values, inputs)},
        )

    @cached_property
    def substitution_odds(self) -> Tensor:
        """[cells]: the odds of an error if every cell were replaced by a random value of its column.

        observed_value_fraction * sum of smoothed_prior over the alternatives / smoothed_prior(observed)
        """
        observed_indices = self.candidates.observed_indices
        alternative_mass = self.candidates.sum_by_cell(self.smoothed_prior.index_fill(0, observed_indices, 0))
        return (
            self.observed_value_fractions
            * alternative_mass
            / self.smoothed_prior[observed_indices].clamp(min=1e-300)
        )

    @cached_property
    def training_likelihood(self) -> Tensor:
        """`likelihood` with the unseen candidates summed into `UNSEEN_CODE`, which the network predicts."""
        unseen_likelihood = self.candidates.sum_by_cell(self.novel_value_probs * self.likelihood)
        return self.likelihood.index_add(0, self.candidates.unseen_indices, unseen_likelihood)

    @cached_property
    def unadjusted_probs(self) -> Tensor:
        """`smoothed_prior * likelihood`, normalized within each cell.

        A missing cell is an error with probability (rate of missing-value errors) / `missing_probs`.
        """
        candidates, joint_probs = self.candidates, self.smoothed_prior * self.likelihood
        missing_error_rates = self.model.realizer.get_rates(MissingValue.name)[candidates.cells.columns]
        missing_error_probs = (
            (missing_error_rates / candidates.missing_probs.clamp(min=1e-9)).double().clamp(1e-9, 1 - 1e-6)
        )
        valid_missing_mass = (
            candidates.sum_by_cell(joint_probs) * (1 - missing_error_probs) / missing_error_probs
        )
        return candidates.normalize_by_cell(
            joint_probs.index_add(0, candidates.observed_indices, valid_missing_mass * candidates.is_missing)
        )

    @cached_property
    def probs(self) -> Tensor:
        """The final posterior: `unadjusted_probs` after rule reweighting and the source vote."""
        return apply_adjustments(
            AdjustmentStage.POSTERIOR,
            self.model.disabled_adjustments,
            self.unadjusted_probs,
            {"rule_reweighting": self._reweight_by_rules, "source_vote": self._apply_source_vote},
        )

    def _reweight_by_rules(self, probs: Tensor) -> Tensor:
        if not self.model.fitted_rules:
            return probs
        return apply_user_rules(self.candidates, probs, self.smoothed_prior, self.substitution_odds)

    def _apply_source_vote(self, probs: Tensor) -> Tensor:
        candidates = self.candidates
        if candidates.source_vote_probs is None:
            return probs
        unclaimed_probs = (1 - candidates.sum_by_cell(candidates.source_vote_probs)).clamp(min=0)
        return probs.where(
            candidates.source_vote_probs.isnan(),
            candidates.source_vote_probs.index_add(0, candidates.unseen_indices, unclaimed_probs),
        )

    def _compute_unlisted_typo_likelihood(self) -> Tensor:
        """Return [cells]: the likelihood that the observed value is a typo of a non-candidate value."""
        candidates, model, columns = self.candidates, self.model, self.candidates.cells.columns
        attributes, observed_codes = model.value_model.attributes, candidates.observed_codes
        character_probs = model.realizer.typo_model.compute_character_probs(
            attributes.least_likely_code_points[observed_codes],
            columns,
            self.candidates.settings.realizer.hyperparameters.typos,
        )
        likelihood = (
            attributes.typo_template_log_probs[observed_codes].double().clamp(min=-600).exp()
            * character_probs
        )
        # If rewrites proposed unseen values, those are candidates and must not be counted twice.
        has_unseen_candidates = (
            candidates.sum_by_cell(
                (candidates.novel_value_probs > 0) & (candidates.support.column_counts == 0)
            )
            > 1
        )
        is_applicable = (
            (self.observed_value_fractions == 0)
            & ~candidates.is_missing
            & ~has_unseen_candidates
            & ~attributes.is_numeric[observed_codes]
        )
        return likelihood * model.realizer.get_rates(Typo.name)[columns] * is_applicable
