"""Unsupervised estimation of the match model by EM, on a weighted sample of all pairs.

Pairs are weighted per entity, so that a cluster of hundreds does not outweigh the rest of the table. With few
fields the classes are not identifiable, so each E-step mixes in the posterior of the null distribution test.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from holo.matching.agreement import AgreementScore, compute_initial_log_odds
from holo.matching.cardinality import Cardinality
from holo.matching.constraints import MatchConstraints
from holo.matching.fellegi_sunter import (
    BINS_PER_FIELD,
    EXACT_MATCH_LEVEL,
    LEVEL_COUNT,
    FieldWeights,
    MatchModel,
    bin_similarities,
    get_pair_log_frequencies,
)
from holo.matching.hyperparameters import MatchHyperparameters
from holo.matching.records import RecordPairs, Records
from holo.matching.roles import KIND_COUNT, FieldRoles, RoleEstimator, apply_retentions
from holo.matching.sampling import PairSample
from holo.tensor_ops import fit_isotonic, hash_combine, segment_max

_PRIOR_M_PROBABILITIES = (0.02, 0.01, 0.02, 0.03, 0.03, 0.05, 0.07, 0.07, 0.7)  # by agreement level
_U_PSEUDO_COUNT = 0.1  # per level, in addition to one pair that is distributed as a match
_MAX_PAIR_FRACTION = 0.005  # weight of one sampled match, relative to all matches
_COMPETITION_SLOPE = 20.0  # initial log odds lost per unit of agreement below the best candidate of a row
_MAX_ROWS_PER_ENTITY = 4  # mean rows that differ only in a unique code, up to which they are duplicates
_MAX_NULL_WEIGHT = 0.5  # of the initial posterior in the E-step
_EXCLUDED_LOGIT = -20.0  # of a pair that cannot match
_RELATED_MARGIN = 2.0  # log odds; pairs that agree only by chance must not count as twins
_LOW_AGREEMENT = 0.6  # dependence is estimated from the pairs below it
_MOVE_MARGIN = 0.3  # agreement that a pair loses if it agrees only apart from the address
_DISSIMILAR_MATCH_FRACTION = 0.02  # fraction of matches below `_LOW_AGREEMENT`
_MAX_INFORMATIVE_TAIL = 0.3  # a level that more non-matches reach discounts no other field
_MAX_MATCHED_FRACTION = 0.9  # of a table's rows, in the prior


@dataclass(frozen=True)
class ModelEstimator:
    sample: PairSample
    agreement: AgreementScore
    cardinality: Cardinality
    constraints: MatchConstraints
    params: MatchHyperparameters

    def run_em(self, max_iterations: int) -> MatchModel:
        """Run EM from the initial posterior until it converges, or for `max_iterations`."""
        logits, is_candidate = self._initial_logits, self.sample.is_candidate
        field_terms = torch.zeros_like(self._bins, dtype=torch.float)
        retentions = logits.new_ones((KIND_COUNT, self._bins.shape[1]))
        previous_posteriors = None
        for _ in range(max_iterations):
            roles = self._estimate_roles(logits, field_terms, retentions)
            retentions = roles.retentions.masked_fill(self._is_surrogate_key, 1)
            posteriors = torch.lerp(
                self._run_e_step(logits, retentions),
                self._run_e_step(self._initial_logits, retentions),
                self._null_weight,
            )
            weights = self._run_m_step(posteriors, roles.address_fractions)
            field_terms = weights.compute_match_weights(self._bins, self._pair_log_frequencies)
            logits = (field_terms.sum(1) + weights.prior_log_odds).masked_fill(
                self._is_excluded, _EXCLUDED_LOGIT
            )
            posteriors = posteriors * is_candidate
            if previous_posteriors is not None and (
                (posteriors - previous_posteriors).abs().sum()
                < self.params.tolerance * (posteriors.sum() + 1)
            ):
                break
            previous_posteriors = posteriors
        return MatchModel(weights, self.agreement.entity_fractions, self.cardinality, retentions=retentions)

    def _run_e_step(self, logits: Tensor, retentions: Tensor) -> Tensor:
        return self._apply_cardinality(
            apply_retentions(logits, self._compute_log_retentions(retentions))
        ).sigmoid()

    def _compute_log_retentions(self, retentions: Tensor) -> Tensor:
        return self._roles.differences.flatten(1) @ retentions.flatten().log()

    def _run_m_step(self, posteriors: Tensor, address_fractions: Tensor) -> FieldWeights:
        match_weights, non_match_weights = posteriors * self._weights, (1 - posteriors) * self._weights
        # Truncated importance sampling: one random pair that happens to match must not dominate the matches.
        match_weights = match_weights.minimum(_MAX_PAIR_FRACTION * match_weights.sum() + 1)
        prior = posteriors.new_tensor(_PRIOR_M_PROBABILITIES)
        prior_count = self.params.m_prior_count + self.params.m_prior_count_per_entity * self._entity_count
        m_probabilities = self._estimate_level_probabilities(match_weights, prior_count * prior)
        u_probabilities = self._estimate_level_probabilities(non_match_weights, prior + _U_PSEUDO_COUNT)
        # Missed matches, such as entities that have moved, must not count as dependence.
        stable_scores = self.agreement.compute_scores(self.sample.comparison_vectors, 1 - address_fractions)
        is_dissimilar = ((_LOW_AGREEMENT - self._scores.maximum(stable_scores - _MOVE_MARGIN)) * 20).sigmoid()
        discounts = _estimate_dependence_discounts(
            self._bins,
            non_match_weights * is_dissimilar - _DISSIMILAR_MATCH_FRACTION * match_weights,
            u_probabilities,
        )
        # Isotonic regression makes the weights non-decreasing in the agreement level.
        log_bayes_factors = fit_isotonic(m_probabilities, u_probabilities).log().float()
        # Pseudo-counts dilute the m probabilities of a few matches. Few fields cannot make up for that.
        match_count = float(match_weights.sum()) + 0.5
        if self._records.right_offset is None:
            match_count += prior_count * (self._null_weight / _MAX_NULL_WEIGHT) ** 2
        return FieldWeights(
            pad(log_bayes_factors, (0, 1)).clamp(min=-self.params.max_disagreement_weight),
            m_probabilities[:, EXACT_MATCH_LEVEL].log(),
            discounts,
            self._estimate_prior_log_odds(match_count, float(non_match_weights.sum())),
            pad(m_probabilities.log(), (0, 1)),
        )

    def _estimate_roles(self, logits: Tensor, field_terms: Tensor, retentions: Tensor) -> FieldRoles:
        related_weights = (logits[:, None] - field_terms.clamp(max=0) - _RELATED_MARGIN).sigmoid()
        related_weights *= (self.sample.is_candidate * self._weights)[:, None]
        if self._records.right_offset is None:
            roles = self._roles.estimate_roles(related_weights)
            # An entity that has moved differs in several fields, so none of them is held against it.
            weights = (logits - field_terms.clamp(max=0).sum(1) - _RELATED_MARGIN).sigmoid()
            fractions = self._roles.estimate_address_fractions(
                (weights * self.sample.is_candidate * self._weights)[:, None]
            )
            return replace(roles, address_fractions=roles.address_fractions.maximum(fractions))
        # In a link, the pairs that lose to a better match are known twins. They show how many twins to expect
        # among the rows that have no better match.
        posteriors, factors = self._run_e_step(logits, retentions), self.cardinality.extra_match_factors
        match_counts = self._pairs.sum_by_record(posteriors, len(self._records))
        is_outranked = torch.stack(
            [
                (match_counts[rows] - posteriors).clamp(0, 1) * (1 - factor)
                for rows, factor in zip((self._pairs.left, self._pairs.right), factors, strict=True)
            ]
        ).amax(0)
        match_count = float(self._apply_cardinality(logits).sigmoid() @ self._weights)
        available_fraction = self._compute_available_fraction(match_count, 1.0)
        outranked_counts, other_counts = (
            ((related_weights * weights[:, None])[:, None] * self._roles.differences).sum(0) + 1
            for weights in (is_outranked, 1 - is_outranked)
        )
        twin_counts = outranked_counts * available_fraction / (1.001 - available_fraction)
        return self._roles.estimate_roles(
            related_weights * (1 - is_outranked[:, None]), (twin_counts / other_counts).clamp(max=1)
        )

    def _apply_cardinality(self, logits: Tensor) -> Tensor:
        return logits + self.cardinality.compute_assignment_offsets(self._pairs, logits)

    def _estimate_level_probabilities(self, weights: Tensor, pseudo_counts: Tensor) -> Tensor:
        field_count = self._bins.shape[1]
        counts = weights.new_zeros(field_count * BINS_PER_FIELD).index_add_(
            0, self._bins.flatten(), weights.repeat_interleave(field_count)
        )
        counts = counts.view(field_count, BINS_PER_FIELD)[:, :LEVEL_COUNT] + pseudo_counts
        return counts / counts.sum(1, keepdim=True)

    def _estimate_prior_log_odds(self, match_count: float, non_match_count: float) -> float:
        if self._records.right_offset is None:
            return math.log(match_count / (non_match_count + 1))
        pair_count = math.prod(map(len, self._records.side_indices))
        available_fraction = self._compute_available_fraction(match_count, _MAX_MATCHED_FRACTION)
        return math.log(match_count / max(pair_count * available_fraction, 1))

    def _compute_available_fraction(self, match_count: float, max_matched_fraction: float) -> float:
        """Return the fraction of a link's pairs in which both rows can take another match."""
        return math.prod(
            1 - min(match_count / max(len(rows), 1), max_matched_fraction) * (1 - factor)
            for rows, factor in zip(
                self._records.side_indices, self.cardinality.extra_match_factors, strict=True
            )
        )

    @property
    def _records(self) -> Records:
        return self.agreement.records

    @property
    def _pairs(self) -> RecordPairs:
        return self.sample.comparison_vectors.pairs

    @cached_property
    def _entity_count(self) -> float:
        return float(self.agreement.entity_fractions.sum())

    @cached_property
    def _bins(self) -> Tensor:
        return bin_similarities(self.sample.comparison_vectors.similarities)

    @cached_property
    def _pair_log_frequencies(self) -> Tensor:
        return get_pair_log_frequencies(self.agreement.log_frequencies, self._pairs)

    @cached_property
    def _weights(self) -> Tensor:
        weights = _truncate_outlier_weights(self.sample.sampling_weights, self._scores, len(self._records))
        if self._records.right_offset is not None:
            return weights
        fractions = self.agreement.entity_fractions[self._records.representative_indices]
        return weights * (fractions[self._pairs.left] * fractions[self._pairs.right]).sqrt()

    @cached_property
    def _is_excluded(self) -> Tensor:
        """The cardinality constraint applies to candidates, so a link has no other matches."""
        is_linkage = self._records.right_offset is not None
        return self.constraints.is_forbidden(self._pairs) | (~self.sample.is_candidate & is_linkage)

    @cached_property
    def _scores(self) -> Tensor:
        """Linkage also uses the cosine of whole records, as sources may divide text differently."""
        scores = self.agreement.compute_scores(self.sample.comparison_vectors)
        if self._records.right_offset is None:
            return scores
        (vectors,), pairs = self._records.get_text_vector_spaces(self._pairs, 1)
        return scores.maximum(vectors.compute_dot_products(pairs.left, pairs.right))

    @cached_property
    def _initial_logits(self) -> Tensor:
        records, scores, weights = self._records, self._scores, self._weights * ~self._is_excluded
        if records.right_offset is None:
            logits = compute_initial_log_odds(scores, weights, self._entity_count, self.params)
            return logits.masked_fill(self._is_excluded, _EXCLUDED_LOGIT)
        # In a link, the pairs that are best for both rows are a separate population, with far more matches.
        left_gaps, right_gaps = (
            segment_max(scores, rows, len(records))[rows] - scores
            for rows in (self._pairs.left, self._pairs.right)
        )
        is_left_best, is_right_best = left_gaps <= 0, right_gaps <= 0
        row_count = min(map(len, records.side_indices))
        logits = compute_initial_log_odds(
            scores, weights * is_left_best * is_right_best, row_count, self.params, False
        )
        if self.cardinality.is_many_to_many:
            other_logits = compute_initial_log_odds(scores, weights, row_count, self.params)
            logits = torch.where(is_left_best & is_right_best, logits, other_logits.minimum(logits))
        # Competing candidates must start far apart, or the m and u probabilities become equal and stay so.
        left_factor, right_factor = self.cardinality.extra_match_factors
        logits -= _COMPETITION_SLOPE * torch.maximum(
            left_gaps * (1 - left_factor), right_gaps * (1 - right_factor)
        )
        return logits.masked_fill(self._is_excluded, _EXCLUDED_LOGIT)

    @cached_property
    def _null_weight(self) -> float:
        """A limit of one match per row identifies the classes in part, so it halves the weight."""
        is_present = ~self.sample.comparison_vectors.similarities.isnan()
        information = self.agreement.entropies * is_present.sum(0) * ~self.agreement.is_row_identifier + 1e-6
        field_count = float(torch.special.entr(information / information.sum()).sum().exp())
        weight = min(self.params.null_weight / field_count**2, _MAX_NULL_WEIGHT)
        return weight if self.cardinality.is_many_to_many else weight / 2

    @cached_property
    def _is_surrogate_key(self) -> Tensor:
        """Whether each field is a unique code beside fields that identify the entity without it, `[fields]`.

        If the other fields form a few large groups, the code is a serial number and separates twins.
        """
        is_code = self._records.build_field_mask(lambda comparison: comparison.name == "code")
        is_key = self.agreement.is_row_identifier & is_code
        if not is_key.any():
            return is_key
        other_codes = (
            column.codes
            for column, flag in zip(self._records.encoded_fields, is_key.tolist(), strict=True)
            if not flag
        )
        return is_key & (
            len(hash_combine(*other_codes, 0).unique()) * _MAX_ROWS_PER_ENTITY >= len(self._records)
        )

    @cached_property
    def _roles(self) -> RoleEstimator:
        return RoleEstimator(
            self._records,
            self.sample.comparison_vectors,
            self._weights,
            self.agreement.entropies,
            self._entity_count,
            self.params,
        )


def _truncate_outlier_weights(weights: Tensor, scores: Tensor, record_count: int) -> Tensor:
    """Limit each of `weights` to `record_count` plus the total of the pairs with higher `scores`.

    In a large table a random pair represents millions, so one that agrees by chance would hide the matches.
    """
    order = scores.argsort(descending=True, stable=True)
    higher_totals = weights[order].double().cumsum(0) - weights[order]
    return weights.minimum(torch.empty_like(weights).scatter_(0, order, higher_totals.float() + record_count))


def _estimate_dependence_discounts(bins: Tensor, weights: Tensor, u_probabilities: Tensor) -> Tensor:
    """Return `[bins, bins]`: the fraction of a column bin's information that the row bin implies."""
    field_count = len(u_probabilities)
    bin_count = len(u_probabilities) * BINS_PER_FIELD
    marginal_tails = u_probabilities.flip(1).cumsum(1).flip(1)
    # The weights of the pairs in each two bins. The matrix is symmetric, so one triangle is counted.
    joint_counts = weights.new_zeros(bin_count * bin_count)
    field_bins = bins.T.contiguous()
    for index, row_bins in enumerate(field_bins):
        cells = field_bins[index:] + row_bins * bin_count
        joint_counts.scatter_add_(0, cells.flatten(), weights.repeat(len(cells)))
    joint_counts = joint_counts.view(bin_count, bin_count)
    joint_counts = joint_counts + joint_counts.triu(1).T
    is_informative = pad(marginal_tails < _MAX_INFORMATIVE_TAIL, (0, 1)).view(bin_count, 1)
    joint_counts = joint_counts.clamp(min=0) * is_informative
    joint_tails = (
        joint_counts.view(bin_count, field_count, BINS_PER_FIELD)[..., :LEVEL_COUNT].flip(2).cumsum(2).flip(2)
    )
    conditional_tails = (joint_tails + 2 * marginal_tails) / (joint_tails[..., :1] + 2)
    discounts = (1 - conditional_tails.log() / marginal_tails.log().clamp(max=-1e-6)).clamp(0, 1)
    return pad(discounts, (0, 1)).view(bin_count, bin_count)
