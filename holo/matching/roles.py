"""Column roles: whether a difference in a field is an error in one entity, or separates two near twins.

Twins agree as closely as duplicates, apart from a different valid value in one field: a first name, a birth
date, a size. The data cannot separate the two classes, so the model bounds the rate at which duplicates
differ in a field by the rates of the other fields, and assigns the excess to twins. The result is a
*retention* for each kind of difference and field: the probability that a pair which otherwise matches is one
entity.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from holo.matching.comparisons import ComparisonVectors
from holo.matching.hyperparameters import MatchHyperparameters
from holo.matching.records import Records
from holo.tensor_ops import count_indices, segment_sum

# Kinds of difference: another valid value; a text that is similar but names another variant; and a code,
# date or number that is within a typo of the other.
CONFLICT, VARIANT, NEAR_VALUE = range(3)
KIND_COUNT = 3
_MIN_VARIANT_SIMILARITY, _MIN_TEXT_VARIANT_SIMILARITY = 0.5, 0.3
_MAX_REWORDED_SIMILARITY = 0.7
_MAX_CONFLICT_RATE = 0.5  # of a field among duplicates, however noisy the other fields are
_MIN_ATTRIBUTE_KAPPA = 0.05  # chance-corrected agreement, below which a field describes only the row
_MAX_TYPO_ROWS = 2  # distinct rows with a value, up to which it may be a typo
_MAX_TYPO_FRACTION = 0.05  # the same bound, relative to the most frequent value of the field
_MAX_SHORT_LENGTH = 3  # characters of a value in which any typo gives another valid value
_MIN_PRESENT_FRACTION = 0.3  # of the pairs, for a field to count towards the typical typo rate
_PSEUDO_CONFLICT_COUNT = 0.05  # of duplicates, so that no retention is 0
_MIN_NEAR_VALUE_RETENTION = 0.05


def classify_differences(
    records: Records, vectors: ComparisonVectors, is_conflict: Tensor | None = None
) -> Tensor:
    """Return `[pairs, KIND_COUNT, fields]` flags. `is_conflict` is the result of `detect_conflicts`."""
    is_conflict = vectors.detect_conflicts(records) if is_conflict is None else is_conflict
    is_free_text = records.build_field_mask(lambda comparison: comparison.is_free_text)
    is_prose = records.build_field_mask(lambda comparison: comparison.is_prose)
    is_similar = vectors.similarities > torch.where(
        is_prose, _MIN_TEXT_VARIANT_SIMILARITY, _MIN_VARIANT_SIMILARITY
    )
    is_variant = is_conflict & is_free_text & is_similar
    is_near_value = (vectors.similarities < 1) & ~is_conflict & ~is_free_text
    # Dissimilar prose is not a conflict, as two descriptions of one entity can share no word.
    return torch.stack([is_conflict & ~is_variant & ~is_prose, is_variant, is_near_value], 1)


def apply_retentions(logits: Tensor, log_retentions: Tensor) -> Tensor:
    """Return the log odds of `sigmoid(logits) * exp(log_retentions)`. All tensors are `[pairs]`."""
    twin_log_odds = (-log_retentions.expm1()).clamp(min=1e-30).log() - log_retentions
    return torch.where(log_retentions < 0, -torch.logaddexp(-logits - log_retentions, twin_log_odds), logits)


@dataclass(frozen=True)
class FieldRoles:
    retentions: Tensor  # [KIND_COUNT, fields]
    address_fractions: Tensor  # [fields], near 1 for a field that changes when the address does


@dataclass(frozen=True)
class RoleEstimator:
    """Estimates the retentions from a weighted sample of pairs."""

    records: Records
    vectors: ComparisonVectors
    sampling_weights: Tensor  # [pairs]
    entropies: Tensor  # [fields]
    entity_count: float
    params: MatchHyperparameters

    @cached_property
    def differences(self) -> Tensor:
        """`[pairs, KIND_COUNT, fields]` indicators."""
        return classify_differences(self.records, self.vectors, self._is_conflict).float()

    def estimate_roles(self, related_weights: Tensor, twin_fractions: Tensor | float = 1.0) -> FieldRoles:
        """Run the M-step of the roles.

        `related_weights` is `[pairs, fields]`: the weight of each pair as a match if that field is not held
        against it. `twin_fractions` is an upper bound on the fraction of each difference that twins explain.
        """
        params = self.params
        difference_weights = related_weights[:, None] * self.differences
        difference_counts = difference_weights.sum(0)
        agreement_weights = related_weights * self._is_compatible
        agreement_counts = agreement_weights.sum(0)
        conflict_counts = (related_weights * self._is_conflict).sum(0)

        # In a dense field, such as a serial number, a value is near those of other entities, and so no typo.
        equal_counts = (related_weights * (self.vectors.similarities == 1)).sum(0)
        is_dense = (self._chance_counts[NEAR_VALUE] > self.entity_count) & (
            difference_counts[NEAR_VALUE] > equal_counts / 2
        )
        is_typo = self._is_rare_variant & ~is_dense

        # Separate entries of an entity have typos. Rows that are otherwise exact copies differ on purpose.
        has_typo = is_typo.any(1).float()
        noise_fractions = (has_typo @ difference_weights.flatten(1)).view(KIND_COUNT, -1) / (
            difference_counts + 1
        )
        is_reworded = self.vectors.similarities < _MAX_REWORDED_SIMILARITY
        rewording_rates = (
            (agreement_weights * is_reworded).sum(0) / (agreement_counts + 5) * self._is_free_text
        )
        is_noisy = _compute_soft_step(noise_fractions.maximum(rewording_rates), params.min_noise_fraction)

        # A field can differ within an entity if it describes the row, or changes as the address does.
        kappas = (agreement_counts / (agreement_counts + conflict_counts + 1e-6) - self._chance_agreement) / (
            1 - self._chance_agreement + 1e-6
        )
        address_fractions = self.estimate_address_fractions(related_weights)
        is_mutable = address_fractions.maximum(self._is_mutable.float())
        is_changeable = is_mutable.maximum(1 - _compute_soft_step(kappas.clamp(min=0), _MIN_ATTRIBUTE_KAPPA))
        table_noise = _compute_soft_step(
            has_typo @ agreement_weights / (agreement_counts + 1), params.min_noise_fraction
        )
        is_noisy[CONFLICT] = is_noisy[CONFLICT].maximum(table_noise * is_mutable)

        max_rates = (
            params.conflict_tolerance * self._pool_conflict_rates(agreement_weights, is_changeable) * is_noisy
        )
        # A typo in a short or dense value gives another valid value.
        typo_rate = self._estimate_typo_rate(agreement_weights.mean(1), is_typo, is_dense)
        max_rates[CONFLICT] += self._short_value_fractions * typo_rate
        max_rates[NEAR_VALUE] += typo_rate
        max_rates[VARIANT] += params.rewording_conflict_rate * rewording_rates + is_noisy[VARIANT] * typo_rate
        max_rates = max_rates.clamp(max=_MAX_CONFLICT_RATE)
        duplicate_counts = max_rates / (1 - max_rates) * agreement_counts + _PSEUDO_CONFLICT_COUNT
        retentions = (duplicate_counts / (difference_counts + _PSEUDO_CONFLICT_COUNT)).clamp(max=1)

        exemptions = torch.ones_like(retentions) - twin_fractions
        is_category = 1 - _compute_soft_step(self.entropies, params.min_identifying_entropy, sharpness=12)
        exemptions[CONFLICT] = exemptions[CONFLICT].maximum(is_changeable.maximum(is_category))
        exemptions[NEAR_VALUE] = 1
        retentions += (1 - retentions) * is_noisy * exemptions

        # Twins also have near values, as often as unrelated pairs do.
        chance_ratios = self._chance_counts[NEAR_VALUE] / (self._chance_counts[CONFLICT] + 1)
        near_twin_counts = (1 - retentions[CONFLICT]) * difference_counts[CONFLICT] * chance_ratios
        retentions[NEAR_VALUE] = (1 - near_twin_counts / (difference_counts[NEAR_VALUE] + 1)).clamp(
            min=_MIN_NEAR_VALUE_RETENTION
        ) * torch.where(is_dense, retentions[NEAR_VALUE], 1.0)
        return FieldRoles(retentions, address_fractions)

    def estimate_address_fractions(self, related_weights: Tensor) -> Tensor:
        """Return `[fields]`: near 1 for a location, and for a field that mostly conflicts when one does."""
        conflict_weights = related_weights * self._is_conflict
        has_moved = (self._is_conflict & self._is_location).any(1).float()
        return _compute_soft_step(has_moved @ conflict_weights / (conflict_weights.sum(0) + 1), 0.5)

    def _pool_conflict_rates(self, agreement_weights: Tensor, is_changeable: Tensor) -> Tensor:
        """Return a lower bound on the conflict rate of the other stable fields where each field agrees."""
        field_weights = (1 - is_changeable).repeat(len(is_changeable), 1).fill_diagonal_(0)
        conflict_counts, pair_counts = (
            (agreement_weights.T @ flags.float() * field_weights).sum(1)
            for flags in (self._is_conflict, self._is_present)
        )
        return (conflict_counts - conflict_counts.sqrt()).clamp(min=0) / (pair_counts + 1)

    def _estimate_typo_rate(self, match_weights: Tensor, is_typo: Tensor, is_dense: Tensor) -> Tensor | float:
        """Return the median typo rate of the fields in which a typo can be recognized."""
        is_present = self._is_present.float()
        rates = match_weights @ is_typo.float() / (match_weights @ is_present + 1)
        rates = rates[
            ~is_dense & (self._short_value_fractions < 0.5) & (is_present.mean(0) > _MIN_PRESENT_FRACTION)
        ]
        return rates.median() if len(rates) else 0.0

    @cached_property
    def _is_conflict(self) -> Tensor:
        return self.vectors.detect_conflicts(self.records)

    @cached_property
    def _is_present(self) -> Tensor:
        return ~self.vectors.similarities.isnan()

    @cached_property
    def _is_compatible(self) -> Tensor:
        return self._is_present & ~self._is_conflict

    @cached_property
    def _is_rare_variant(self) -> Tensor:
        """Whether the values are compatible but unequal, and one is rare enough to be a typo."""
        pairs, is_rare = self.vectors.pairs, []
        for column in self.records.encoded_fields:
            counts = segment_sum(self.records.is_representative, column.codes, len(column.values) + 1)
            is_rare_value = counts <= (_MAX_TYPO_FRACTION * counts[1:].max()).clamp(min=_MAX_TYPO_ROWS)
            is_rare.append(is_rare_value[column.codes[pairs.left]] | is_rare_value[column.codes[pairs.right]])
        return (self.vectors.similarities < 1) & ~self._is_conflict & torch.stack(is_rare, 1)

    @cached_property
    def _is_free_text(self) -> Tensor:
        return self.records.build_field_mask(lambda comparison: comparison.is_free_text)

    @cached_property
    def _is_mutable(self) -> Tensor:
        return self.records.build_field_mask(
            lambda comparison: comparison.is_mutable or comparison.is_multivalued
        )

    @cached_property
    def _is_location(self) -> Tensor:
        return self.records.build_field_mask(lambda comparison: comparison.is_location)

    @cached_property
    def _chance_agreement(self) -> Tensor:
        present_counts = self.sampling_weights @ self._is_present.float()
        return self.sampling_weights @ self._is_compatible.float() / present_counts.clamp(min=1e-6)

    @cached_property
    def _chance_counts(self) -> Tensor:
        return (self.sampling_weights @ self.differences.flatten(1)).view(KIND_COUNT, -1)

    @cached_property
    def _short_value_fractions(self) -> Tensor:
        fractions = []
        for column in self.records.encoded_fields:
            counts = count_indices(column.codes, len(column.values))[1:]
            is_short = column.distinct_values.value_lengths[1:] <= _MAX_SHORT_LENGTH
            fractions.append(((counts * is_short).sum() / counts.sum()).nan_to_num())
        return torch.stack(fractions)


def _compute_soft_step(values: Tensor, threshold: float, sharpness: float = 6) -> Tensor:
    """Rise smoothly from 0 to 1 as `values` pass `threshold`."""
    return ((values / max(threshold, 1e-6) - 1) * sharpness).sigmoid()
