"""The Fellegi-Sunter model: match log odds as a prior plus a log Bayes factor per field.

It has four extensions. Agreement on a rare value weighs more. Agreement that a stronger field implies, as a
postcode implies the town, is discounted. A linear correction adds field and whole-record features. A
difference that separates near twins bounds the probability, whatever else agrees (see `roles`).
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from holo.matching.cardinality import Cardinality
from holo.matching.comparisons import ComparisonVectors
from holo.matching.records import EncodedField, RecordPairs, Records
from holo.matching.roles import apply_retentions, classify_differences
from holo.matching.settings import DEFAULT_SCORER
from holo.tensor_ops import find_nonzero, gather_rows, get_batch_size, map_parallel, segment_sum

_LEVEL_THRESHOLDS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 1.0)
LEVEL_COUNT = len(_LEVEL_THRESHOLDS) + 1
EXACT_MATCH_LEVEL = LEVEL_COUNT - 1
BINS_PER_FIELD = LEVEL_COUNT + 1  # the last is for a missing value
_UNSEEN_ENTITY_COUNT = 5  # pseudo-count, so that agreement is informative even in a table of two rows
_LOG_VARIANT_COUNT = 1.0  # log of the number of likely variants of a value at one level
_MAX_AGREEING_FIELDS = 12  # only the fields with the largest positive weights count

MIN_RESCORING_LOGIT = -14.0  # pairs below it get no correction
_MIN_TWIN_LOGIT = -5.0  # pairs below it are not examined for differences that separate twins
_MAX_APPLIED_RETENTION = 0.98  # a higher retention counts as 1
FEATURES_PER_FIELD = 4  # positive weight, negative weight, similarity, containment
MATCH_WEIGHT_SCALE = 5.0  # brings weights to the scale of the other features
_PAIR_BATCH_SIZE = 1 << 15


def bin_similarities(similarities: Tensor) -> Tensor:
    """Return `[pairs, fields]` bin indices: `field_index * BINS_PER_FIELD + agreement_level`."""
    percentages = (similarities.float().nan_to_num(1.01) * 100).round_().long()
    thresholds = percentages.new_tensor([round(100 * threshold) for threshold in (*_LEVEL_THRESHOLDS, 1.01)])
    levels = torch.bucketize(torch.arange(102, device=percentages.device), thresholds, right=True)
    return levels.take(percentages).add_(
        torch.arange(percentages.shape[1], device=percentages.device) * BINS_PER_FIELD
    )


def compute_log_frequencies(records: Records, entity_fractions: Tensor) -> Tensor:
    """Return `[records, fields]`: the log probability that an unrelated entity has the same value.

    Each fitted record counts as its `entity_fractions`, so that duplicates do not inflate frequencies.
    """
    # The result for the latest `entity_fractions` is cached, since derived models share that tensor.
    latest: list[tuple[Tensor, Tensor]] = records.get_cached("log_frequencies", list)
    if not latest or latest[0][0] is not entity_fractions:
        latest[:] = [(entity_fractions, _estimate_log_frequencies(records, entity_fractions))]
    return latest[0][1]


def _estimate_log_frequencies(records: Records, entity_fractions: Tensor) -> Tensor:
    log_frequencies = []
    for column in records.encoded_fields:
        counts = segment_sum(entity_fractions, column.codes[: len(entity_fractions)], len(column.values))
        singleton_count = (counts[1:] * (counts[1:] <= 1.5)).sum()
        doubleton_count = ((counts[1:] - 2).abs() <= 0.5).sum()
        # Good-Turing estimate for a value that only the pair has
        unseen_count = ((2 * doubleton_count + 1) / (singleton_count + 1)).clamp(max=1)
        other_counts = (counts - 2).clamp(min=0) + unseen_count
        frequencies = other_counts / (counts[1:].sum() + _UNSEEN_ENTITY_COUNT)
        log_frequencies.append(gather_rows(frequencies.log().clamp(max=0), column.codes))
    return torch.stack(log_frequencies, 1)


def get_pair_log_frequencies(log_frequencies: Tensor, pairs: RecordPairs) -> Tensor:
    """Return `[2, pairs, fields]`: the entries of the left and the right records."""
    return torch.stack([log_frequencies.index_select(0, rows) for rows in (pairs.left, pairs.right)])


@dataclass(frozen=True)
class FieldWeights:
    log_bayes_factors: Tensor  # [fields, BINS_PER_FIELD], log(m / u)
    exact_match_log_m: Tensor  # [fields], log m of equal values
    # [bins, bins], the fraction of the second bin's weight that the first implies
    dependence_discounts: Tensor
    prior_log_odds: float
    level_log_m: Tensor | None = None  # [fields, BINS_PER_FIELD], log m of each level

    def compute_match_weights(self, bins: Tensor, log_frequencies: Tensor) -> Tensor:
        """Return additive log likelihood ratios. `bins` and the result are `[pairs, fields]`.

        `log_frequencies` is the result of `get_pair_log_frequencies`.
        """
        max_weights = self.log_bayes_factors.clone()
        max_weights[:, EXACT_MATCH_LEVEL].masked_fill_(
            self.log_bayes_factors[:, EXACT_MATCH_LEVEL] > 0, torch.inf
        )
        weights = torch.minimum(
            max_weights.take(bins), (self.exact_match_log_m - torch.maximum(*log_frequencies)).clamp_(min=0)
        )
        top_weights, top_fields = weights.topk(min(bins.shape[1], _MAX_AGREEING_FIELDS))
        top_bins = bins.gather(1, top_fields).T.contiguous()
        discounts = torch.zeros_like(top_bins, dtype=torch.float)
        for rank in range(1, len(top_bins)):
            rank_discounts = self.dependence_discounts.take(
                top_bins[rank - 1] * len(self.dependence_discounts) + top_bins[rank:]
            )
            discounts[rank:] = torch.maximum(discounts[rank:], rank_discounts)
        weights.clamp_(max=0).scatter_add_(1, top_fields, top_weights.clamp_(min=0) * (1 - discounts.T))
        if self.level_log_m is None:
            return weights
        # Two similar values that are both frequent are two valid values, and not a value and its typo.
        log_m = self.level_log_m - _LOG_VARIANT_COUNT
        log_m[:, EXACT_MATCH_LEVEL - 1 :] = torch.inf  # the highest unequal level is mostly notation
        return weights.minimum((log_m.take(bins) - torch.minimum(*log_frequencies)).clamp_(min=0))


@dataclass(frozen=True)
class MatchModel:
    field_weights: FieldWeights
    entity_fractions: Tensor  # [fitted records], about 1 / cluster size
    cardinality: Cardinality
    correction_weights: Tensor | None = None  # [features], coefficients of the linear correction
    scorer_name: str = DEFAULT_SCORER  # in PAIR_SCORERS
    parameters: dict[str, Tensor] = field(default_factory=dict)  # the fitted state of a user's scorer
    retentions: Tensor | None = None  # [KIND_COUNT, fields], the result of `RoleEstimator`


@dataclass(frozen=True)
class FellegiSunterScorer:
    """A `MatchModel` applied to `records`."""

    model: MatchModel
    records: Records
    prior_offset: float = 0.0  # added to the prior log odds

    def predict_log_odds(self, vectors: ComparisonVectors) -> Tensor:
        batch_size = get_batch_size(_PAIR_BATCH_SIZE, device := self.records.device)
        batches = [
            vectors[start : start + batch_size] for start in range(0, max(len(vectors), 1), batch_size)
        ]
        return torch.cat(
            list(map_parallel(lambda batch: self.compute_contributions(batch).sum(1), batches, device))
        )

    def compute_contributions(self, vectors: ComparisonVectors) -> Tensor:
        """Return the log odds terms, `[pairs, fields + 2]`: each field, the whole record, and the prior."""
        contributions = torch.nn.functional.pad(self._compute_match_weights(vectors), (0, 2))
        contributions[:, -1] = self.model.field_weights.prior_log_odds
        if self.model.correction_weights is not None:
            rescored_indices = find_nonzero(contributions.sum(1) > MIN_RESCORING_LOGIT)
            field_count = len(self.records.encoded_fields)
            terms = self.compute_features(vectors[rescored_indices]) * self.model.correction_weights
            field_terms = (
                terms[:, : field_count * FEATURES_PER_FIELD]
                .unflatten(1, (field_count, FEATURES_PER_FIELD))
                .sum(2)
            )
            record_terms = terms[:, field_count * FEATURES_PER_FIELD : -1].sum(1, keepdim=True)
            contributions[rescored_indices] += torch.cat([field_terms, record_terms, terms[:, -1:]], 1)
        contributions[:, -1] += self.prior_offset
        logits = contributions.sum(1)
        indices = find_nonzero(logits > _MIN_TWIN_LOGIT)
        log_retentions = self.compute_log_retentions(vectors[indices])
        totals = log_retentions.sum(1)
        penalties = apply_retentions(logits[indices], totals) - logits[indices]
        contributions[indices, :-2] += log_retentions * (penalties / totals.clamp(max=-1e-6))[:, None]
        return contributions

    def compute_log_retentions(self, vectors: ComparisonVectors) -> Tensor:
        """Return `[pairs, fields]`: the log probability that each field's difference leaves one entity."""
        if (retentions := self.model.retentions) is None:
            return torch.zeros_like(vectors.similarities, dtype=torch.float)
        is_applied = retentions < _MAX_APPLIED_RETENTION
        is_conflict = vectors.detect_conflicts(self.records, find_nonzero(is_applied.any(0)).tolist())
        return (
            classify_differences(self.records, vectors, is_conflict) * (retentions.log() * is_applied)
        ).sum(1)

    def without_twins(self) -> "FellegiSunterScorer":
        """Return the scorer of whether two records are a match or near twins."""
        return replace(self, model=replace(self.model, retentions=None))

    def compute_features(self, vectors: ComparisonVectors) -> Tensor:
        """Return `[pairs, features]`: `FEATURES_PER_FIELD` per field, record features, and a constant."""
        pairs, weights = vectors.pairs, self._compute_match_weights(vectors) / MATCH_WEIGHT_SCALE
        similarities = vectors.similarities.float()
        containments = torch.stack(
            [_compute_containment(column, vectors) for column in self.records.encoded_fields], 1
        )
        centred = [
            (2 * scores - 1).nan_to_num() * ~similarities.isnan() for scores in (similarities, containments)
        ]
        field_features = torch.stack([weights.clamp(min=0), weights.clamp(max=0), *centred], 2).flatten(1)
        record_features = []
        vector_spaces, pairs = self.records.get_text_vector_spaces(pairs)
        for vector_space in vector_spaces:
            is_present = (vector_space.feature_counts[pairs.left] > 0) & (
                vector_space.feature_counts[pairs.right] > 0
            )
            record_features += [
                (3 * scores - 1.5) * is_present
                for scores in vector_space.compute_cosine_and_containment(pairs.left, pairs.right)
            ]
        return torch.cat(
            [field_features, torch.stack(record_features, 1), weights.new_ones((len(pairs), 1))], 1
        )

    @cached_property
    def log_frequencies(self) -> Tensor:
        return compute_log_frequencies(self.records, self.model.entity_fractions)

    def _compute_match_weights(self, vectors: ComparisonVectors) -> Tensor:
        bins = bin_similarities(vectors.similarities)
        return self.model.field_weights.compute_match_weights(
            bins, get_pair_log_frequencies(self.log_frequencies, vectors.pairs)
        )


def _compute_containment(column: EncodedField, vectors: ComparisonVectors) -> Tensor:
    """Return the n-gram containment of the shorter text in the longer, or NaN outside free text."""
    left_codes, right_codes = column.codes[vectors.pairs.left], column.codes[vectors.pairs.right]
    if not column.field.is_free_text:
        return torch.full_like(left_codes, torch.nan, dtype=torch.float)
    containments = torch.ones_like(left_codes, dtype=torch.float)
    unequal_indices = find_nonzero((left_codes != right_codes) & (left_codes * right_codes > 0))
    containments[unequal_indices] = column.distinct_values.compute_ngram_similarities(
        left_codes[unequal_indices], right_codes[unequal_indices]
    )[1]
    return containments
