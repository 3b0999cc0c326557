"""A pair score without fitted parameters, and the decisions that test it against a null distribution.

Whether a table has duplicates, and whether a linked row can have several matches, are decided here. The
fitted model cannot decide them, because it adapts to whichever pairs it is told are matches.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from holo.matching.cardinality import Cardinality
from holo.matching.comparisons import ComparisonVectors
from holo.matching.fellegi_sunter import compute_log_frequencies
from holo.matching.hyperparameters import MatchHyperparameters
from holo.matching.records import MISSING_CODE, Records
from holo.matching.roles import CONFLICT, VARIANT, classify_differences
from holo.tensor_ops import find_nonzero, get_batch_size, map_parallel, segment_max, segment_rank

_BIN_COUNT = 10  # of the histogram of agreement
_FIRST_TAIL_BIN = 3  # lower bins are the bulk of the non-matches
_MATCH_DENSITY_SHAPE = (0, 0, 1 / 6, 1 / 2, 5 / 6, 1, 1, 1, 1, 1)  # by bin, relative to its maximum
_MIN_DENSITY_RATIO, _MAX_DENSITY_RATIO = 0.5, 4.0  # of loose matches to close ones
_PRIOR_SLOPE = 20.0  # log odds per unit of agreement, of the one pseudo-pair in each bin
_TIE_BREAK_SLOPE = 2.0  # log odds per unit of agreement, which orders the pairs of saturated bins
_MIN_LINK_AGREEMENT = 0.5  # of a best candidate that counts as a match in the cardinality test
_TIE_MARGIN = 0.1  # agreement by which an equally good second candidate may trail the first
_SECOND_MATCHES_PER_TIE = 4  # both of a row's two matches exceed the median match with probability 1/4
_MIN_UNMATCHED_ODDS = 0.1
_PAIR_BATCH_SIZE = 1 << 14


@dataclass(frozen=True)
class AgreementScore:
    """The fraction of their information on which two records agree, from 0 to 1."""

    records: Records
    entity_fractions: Tensor  # [records]

    def compute_scores(self, vectors: ComparisonVectors, field_weights: Tensor | float = 1.0) -> Tensor:
        """Return `[pairs]` scores: the mean similarity, weighted by the self-information of the values."""
        batch_size = get_batch_size(_PAIR_BATCH_SIZE, self.records.device)
        starts = range(0, max(len(vectors), 1), batch_size)
        score_batch = partial(
            self._score_batch, self.log_frequencies, field_weights * ~self.is_row_identifier
        )
        batches = [vectors[start : start + batch_size] for start in starts]
        return torch.cat(list(map_parallel(score_batch, batches, self.records.device)))

    @cached_property
    def log_frequencies(self) -> Tensor:
        return compute_log_frequencies(self.records, self.entity_fractions)

    @cached_property
    def entropies(self) -> Tensor:
        """The mean self-information of each field's values, `[fields]`."""
        is_present = torch.stack([column.codes != MISSING_CODE for column in self.records.encoded_fields], 1)
        weights = is_present * self.entity_fractions[:, None]
        return -(self.log_frequencies * weights).sum(0) / weights.sum(0).clamp(min=1e-6)

    @cached_property
    def is_row_identifier(self) -> Tensor:
        """Whether each field is a code or a date that no two rows share, `[fields]`. It is never all true."""
        flags = [
            column.field.column_type in ("code", "date")
            and len(column.values) - 1 == int((column.codes != MISSING_CODE).sum())
            for column in self.records.encoded_fields
        ]
        return torch.tensor(flags, device=self.records.device) & (not all(flags))

    def _score_batch(
        self, log_frequencies: Tensor, field_weights: Tensor, vectors: ComparisonVectors
    ) -> Tensor:
        similarities = vectors.similarities.float()
        information = 0.01 - torch.maximum(*vectors.pairs.gather_values(log_frequencies))
        information *= ~similarities.isnan() * field_weights
        similarities = similarities.nan_to_num()
        is_multivalued = self.records.build_field_mask(lambda comparison: comparison.is_multivalued)
        if is_multivalued.any() and not is_multivalued.all():  # lists count only as far as they overlap
            information = torch.where(is_multivalued, information * similarities**2, information)
        return (similarities * information).sum(1) / information.sum(1).clamp(min=1e-6)


def compute_initial_log_odds(
    scores: Tensor, weights: Tensor, entity_count: float, params: MatchHyperparameters, has_bulk: bool = True
) -> Tensor:
    """Return `[pairs]` match log odds from the excess of each agreement score over the null distribution.

    `weights` is the number of pairs that each pair represents. The posterior of a histogram bin is its
    expected number of matches over its number of pairs, which is a local false discovery rate (Efron, 2004).
    `has_bulk` is whether the pairs include the bulk of non-matches, from which the null is extrapolated.
    """
    bins = (scores * _BIN_COUNT).long().clamp(0, _BIN_COUNT)  # the extra bin is for exact agreement
    counts = weights.new_zeros(_BIN_COUNT + 1).index_add_(0, bins, weights)[:_BIN_COUNT]
    close_bin = min(round(params.close_agreement * _BIN_COUNT), _BIN_COUNT - 1)
    # A table with many close pairs per entity also has loose matches. One with few has hardly any.
    density_ratio = (float(counts[close_bin:].sum()) / max(entity_count, 1) / params.close_pair_rate) ** 2
    density_ratio = min(max(density_ratio, _MIN_DENSITY_RATIO), _MAX_DENSITY_RATIO)
    match_counts = density_ratio * counts[close_bin:].mean() * counts.new_tensor(_MATCH_DENSITY_SHAPE)
    match_counts = match_counts.minimum(counts)
    if has_bulk:
        match_counts[:close_bin] = match_counts[:close_bin].minimum(
            counts[:close_bin].flip(0).cummin(0).values.flip(0)
        )
        # If most pairs are close, one entity dominates the table, and the bulk is not the null distribution.
        null_fraction = 1 - counts[close_bin:].sum() / counts.sum().clamp(min=1e-6)
        match_counts = match_counts.minimum(counts - null_fraction * _extrapolate_null_counts(counts))
        match_counts = match_counts.maximum(_count_second_mode(counts, entity_count))
    centres = (torch.arange(_BIN_COUNT, device=scores.device) + 0.5) / _BIN_COUNT
    pseudo_counts = ((centres - params.close_agreement) * _PRIOR_SLOPE).sigmoid()
    log_odds = ((match_counts + pseudo_counts) / (counts + 1)).cummax(0).values.clamp(1e-6, 0.99).logit()
    positions = (scores * _BIN_COUNT - 0.5).clamp(0, _BIN_COUNT - 1.001)
    lower_bins = positions.long()
    interpolated = torch.lerp(log_odds[lower_bins], log_odds[lower_bins + 1], positions - lower_bins)
    return interpolated + (scores - 0.5) * _TIE_BREAK_SLOPE


def estimate_cardinality(
    agreement: AgreementScore, vectors: ComparisonVectors, params: MatchHyperparameters
) -> Cardinality:
    """Test for each table whether its rows have second candidates that are as good as a typical match.

    Under the null hypothesis of one match per row, at most `params.max_tie_rate` of the rows have one.
    """
    records, scores = agreement.records, agreement.compute_scores(vectors)
    indices = find_nonzero(scores > _MIN_LINK_AGREEMENT)
    vectors, scores = vectors[indices], scores[indices]
    endpoints = (vectors.pairs.left, vectors.pairs.right)
    ranks = [segment_rank(rows, scores) for rows in endpoints]
    is_mutual_best = (ranks[0] == 0) & (ranks[1] == 0)
    if not (match_count := int(is_mutual_best.sum())):
        return Cardinality((0.0, 0.0))
    is_typical, factors = scores >= scores[is_mutual_best].median(), []
    for side, rows in enumerate(endpoints):
        is_tie = is_typical & (ranks[side] == 1) & (ranks[1 - side] == 0)
        is_tie &= scores > segment_max(scores, rows, len(records))[rows] - _TIE_MARGIN
        differences = classify_differences(records, vectors[find_nonzero(is_tie)])
        tie_count = int((~differences[:, [CONFLICT, VARIANT]].flatten(1).any(1)).sum())
        tie_rate = (tie_count - 2 * math.sqrt(tie_count)) / (match_count / 2 + 1)  # a lower confidence bound
        second_match_rate = min(_SECOND_MATCHES_PER_TIE * tie_rate, 0.99)
        unmatched_odds = len(records.side_indices[side]) / (int((ranks[side] == 0).sum()) + 1) - 1
        # The odds of a second match relative to a Poisson process with the same rate of first matches
        factor = 2 * second_match_rate / (1 - second_match_rate) * max(unmatched_odds, _MIN_UNMATCHED_ODDS)
        factors.append(min(factor, 1.0) if tie_rate > params.max_tie_rate else 0.0)
    return Cardinality(tuple(factors))


def _extrapolate_null_counts(counts: Tensor) -> Tensor:
    """Return the non-matches per bin if their density is log-concave, so that its decline never slows."""
    null_counts, ratio = counts.tolist(), 1.0
    for index, (previous, count) in enumerate(counts.unfold(0, 2, 1).tolist(), 1):
        if index >= _FIRST_TAIL_BIN:
            ratio = min(ratio, (count + 1) / (previous + 1))
            null_counts[index] = min(count, null_counts[index - 1] * ratio)
    return counts.new_tensor(null_counts)


def _count_second_mode(counts: Tensor, entity_count: float) -> Tensor:
    """Return the significant rise of each bin over the lower ones, which a declining null cannot explain.

    It finds duplicates that never agree closely. A mode with many pairs per entity is a category instead.
    """
    tail = counts[_FIRST_TAIL_BIN:]
    rises = (tail - tail.cummin(0).values - 2 * tail.sqrt()).clamp(min=0)
    rises *= (entity_count / rises.sum().clamp(min=1)).clamp(max=1) ** 2
    return torch.nn.functional.pad(rises, (_FIRST_TAIL_BIN, 0))
