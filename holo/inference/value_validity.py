"""Estimate which distinct values are valid, and which are corruptions in all their occurrences.

Leave-one-out counts cannot expose a repeated typo, because its other occurrences support it.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from holo.inference.hyperparameters import ValidityHyperparameters
from holo.inference.posterior import Posterior
from holo.inference.shards import Shard, ShardedTable
from holo.intension.cooccurrence import PaddedContexts
from holo.intension.counting import count_cooccurrences
from holo.intension.features import compute_log_lifts
from holo.intension.hyperparameters import ContextHyperparameters
from holo.intension.tokens import Tokenizer
from holo.realizer.builtin_errors import Typo
from holo.similarity.edit_operations import compute_edit_operations
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    SparseSums,
    arange_like,
    concatenate_fields,
    find_nonzero,
    find_nonzero_cells,
    gather_cells,
    gather_or_default,
    gather_rows,
    get_batch_size,
    hash_to_uniform,
    index_fields,
    map_parallel,
    safe_log,
    segment_argmax,
    segment_sum,
)

_BATCH_CELLS = 400_000  # cells per batch when measuring it
_VALID_FRACTIONS = (1.0, 0.4, 0.15)  # hypotheses for the fraction of a value's cells that are correct


@dataclass(frozen=True)
class ContextFit:
    """How well its contexts predict each repeated value, before any cleaning. Tensors are [codes]."""

    mean_log_lifts: Tensor  # mean over the value's cells of the best context's log lift
    is_group_majority: Tensor  # the value is often the majority of a context group

    @classmethod
    def from_shards(
        cls,
        shards: ShardedTable,
        tokenizer: Tokenizer,
        contexts: PaddedContexts,
        seed: int,
        params: ValidityHyperparameters,
        intension_params: ContextHyperparameters,
    ) -> Self:
        """Measure the fit on a sample of each value's cells."""
        columns = tokenizer.columns
        code_count, column_count = len(columns), len(contexts.is_used)
        counts = shards.map_sum_counts(
            lambda shard: count_cooccurrences(shard.codes, tokenizer, contexts), columns
        )
        # An unused slot has the log lift 0.
        min_log_lifts = torch.where(contexts.is_used.all(1), -torch.inf, 0)

        def measure_rows(codes: Tensor, row_indices: Tensor) -> SparseSums:
            value_counts = gather_or_default(counts.value_counts, codes)
            uniforms = hash_to_uniform(
                row_indices[:, None] * column_count + arange_like(contexts.is_used), seed
            )
            is_sampled = (
                (value_counts > 1)
                & (uniforms * value_counts < params.sampled_cells_per_value)
                & contexts.is_used.any(1)
            )
            rows, columns = find_nonzero_cells(is_sampled)
            tokens, codes = tokenizer.tokenize_rows(codes), gather_cells(codes, rows, columns)
            marginal_probs = (gather_cells(value_counts, rows, columns) - 0.5) / gather_rows(
                counts.column_totals, columns
            )
            cells, slots = find_nonzero_cells(gather_rows(contexts.is_used, columns))
            entry_columns, entry_codes = gather_rows(columns, cells), gather_rows(codes, cells)
            keys = contexts.compute_entry_keys(tokens, gather_rows(rows, cells), entry_columns, slots)[0]
            groups = counts.count_agreeing_rows(keys, entry_codes, keys != NULL_CODE, entry_codes)
            log_lifts = compute_log_lifts(
                groups.support,
                groups.sizes,
                gather_rows(marginal_probs, cells),
                gather_cells(contexts.smoothing, entry_columns, slots),
                intension_params,
            )
            best_log_lifts = gather_rows(min_log_lifts, columns).scatter_reduce_(0, cells, log_lifts, "amax")
            is_majority = segment_sum(2 * groups.support > groups.sizes, cells, len(codes)) > 0
            return SparseSums(
                codes, torch.stack([torch.ones_like(best_log_lifts), best_log_lifts, is_majority], 1)
            )

        def measure_shard(shard: Shard) -> Tensor:
            batch_rows = get_batch_size(_BATCH_CELLS, columns.device) // column_count + 1
            blocks = list(
                zip(shard.codes.split(batch_rows), shard.row_indices.split(batch_rows), strict=True)
            )
            counts.group_counts.index.build_table()
            counts.group_value_counts.index.build_table()
            cell_statistics = concatenate_fields(
                list(map_parallel(lambda block: measure_rows(*block), blocks, columns.device))
            )
            return segment_sum(cell_statistics.sums.double(), cell_statistics.keys, code_count)

        cell_counts, log_lift_sums, majority_counts = shards.map_sum(measure_shard).float().T
        return cls(
            log_lift_sums / cell_counts.clamp(min=1),
            majority_counts > params.min_majority_fraction * cell_counts,
        )

    def find_context_independent_values(
        self,
        counts: Tensor,
        columns: Tensor,
        column_count: int,
        row_count: int,
        params: ValidityHyperparameters,
    ) -> Tensor:
        """Return a [codes] mask of frequent values with a low lift in columns with a high mean lift."""
        repeated_counts = counts * (counts > 1)
        log_lift_sums, cell_counts = (
            segment_sum(values, columns, column_count)[columns]
            for values in (self.mean_log_lifts * repeated_counts, repeated_counts)
        )
        column_log_lifts = log_lift_sums / cell_counts.clamp(min=1)
        return (
            (counts >= params.sampled_cells_per_value)
            & (column_log_lifts > params.min_column_log_lift)
            & (self.mean_log_lifts < column_log_lifts / params.independent_lift_divisor)
            & (counts < params.max_independent_fraction * row_count)
        )


def merge_rare_spellings(
    vocabulary: Vocabulary,
    pairs: Tensor,
    counts: Tensor,
    is_group_majority: Tensor,
    proposed_pairs: Tensor,
    params: ValidityHyperparameters,
) -> tuple[Tensor, Tensor]:
    """Merge each rare spelling into a much more frequent similar value, unless it is a group majority.

    Return [codes]: the merge target or `NULL_CODE`, and [columns]: the rate at which valid values are near
    spellings. `pairs` is [2, pairs]: rare and frequent codes. `proposed_pairs` has the same layout, and may
    merge at any edit distance.
    """
    similar_indices, differences = compute_edit_operations(vocabulary.texts, pairs[1], pairs[0])
    pairs, edit_counts = pairs[:, similar_indices], differences.edit_counts.sum(1)
    has_few_edits = differences.is_near & (
        edit_counts <= 1 + differences.source_lengths // params.characters_per_edit
    )
    is_variant = (
        differences.is_case_change | differences.is_repeated_substitution | has_few_edits
    ) & ~differences.is_digit_change
    rare_codes, frequent_codes = torch.cat([pairs[:, is_variant], proposed_pairs], 1)
    mergeable_indices = find_nonzero(
        (counts[frequent_codes] >= params.min_merge_count_ratio * counts[rare_codes])
        & ~is_group_majority[rare_codes]
    )
    best_indices = segment_argmax(
        counts[frequent_codes[mergeable_indices]], rare_codes[mergeable_indices], len(counts)
    )
    merged_codes = gather_or_default(frequent_codes[mergeable_indices], best_indices, NULL_CODE)

    columns = torch.as_tensor(vocabulary.column_indices, device=pairs.device)

    def sum_by_column(values: Tensor) -> Tensor:
        return segment_sum(values, columns, len(vocabulary.column_names))

    is_established = (counts >= params.min_established_count) & (merged_codes == NULL_CODE)
    is_valid_pair = (
        (edit_counts == 1)
        & ~differences.is_case_change
        & ~differences.is_digit_change
        & is_established[pairs].all(0)
    )
    has_similar_value = torch.zeros_like(is_established).index_fill(
        0, pairs[:, is_valid_pair].flatten(), True
    )
    singleton_fractions = sum_by_column((counts == 1) & (merged_codes == NULL_CODE)) / sum_by_column(
        counts
    ).clamp(min=1)
    # The search finds only pairs of unequal frequency, and a column of names has many more.
    similar_fractions = (
        params.similar_value_factor * sum_by_column(has_similar_value) / (sum_by_column(is_established) + 2)
    )
    return merged_codes, (params.base_similar_value_rate + similar_fractions + singleton_fractions / 2).clamp(
        max=1
    )


def compute_validity_log_odds(
    posterior: Posterior, counts: Tensor, context_fit: ContextFit, singleton_counts: Tensor
) -> Tensor:
    """Return [codes]: the log odds that a value is valid, against all its cells being corruptions.

        log_ratio = log(count / column total) + mean_log_lift * (count - 1) / count - log P(value by an error)
        log odds = _compute_validity_evidence(log_ratio, count) + log(prior of a new value with this spelling)

    The result is NaN for values that no cell of `posterior` holds. `counts` is [codes], and
    `singleton_counts` is [columns].
    """
    params = posterior.candidates.settings.inference.hyperparameters.validity
    candidates, column_count = posterior.candidates, len(singleton_counts)
    columns = posterior.model.value_model.attributes.columns[: len(counts)]
    is_established = counts >= params.min_established_count
    minority_fractions = (
        segment_sum(is_established & ~context_fit.is_group_majority, columns, column_count) + 0.5
    ) / (segment_sum(is_established, columns, column_count) + 1)

    # From here on, tensors cover the distinct values of the cells.
    codes, value_indices, cell_counts = candidates.observed_codes.unique(
        return_inverse=True, return_counts=True
    )
    log_odds = torch.full_like(counts, torch.nan, dtype=torch.float64)
    counts, columns, context_fit = counts[codes], columns[codes], index_fields(context_fit, codes)

    def average_by_value(cell_values: Tensor) -> Tensor:
        return segment_sum(cell_values, value_indices, len(codes)) / cell_counts

    # A column with few values has too few distinct typos to estimate a rate, so use at least the median.
    realizer = posterior.model.realizer
    error_likelihoods = posterior.error_type_likelihoods[:, realizer.error_types.trace_indices].sum(1)
    for index in realizer.error_types.get_indices(Typo.name):
        rates = realizer.error_rates[:, index]
        rate_corrections = ((rates.median() / rates).clamp(min=1) - 1)[candidates.columns]
        error_likelihoods = error_likelihoods + posterior.error_type_likelihoods[:, index] * rate_corrections
    corruption_log_probs = average_by_value(
        safe_log(candidates.sum_by_cell(posterior.smoothed_prior * error_likelihoods))
    )
    expected_counts = average_by_value(
        candidates.sum_by_cell(error_likelihoods * candidates.support.column_counts)
    )

    column_totals = posterior.model.cooccurrence.column_totals[columns].clamp(min=1)
    counts = counts.clamp(min=1)
    log_ratios = (
        (counts / column_totals).log()
        + context_fit.mean_log_lifts * (counts - 1) / counts
        - corruption_log_probs
    )
    # Some typos are far more frequent than the realizer predicts. Penalize that per value, not per cell.
    log_excess = (counts / expected_counts.clamp(min=1e-30)).clamp(min=1).log()
    frequent_typo_evidence = (
        _compute_validity_evidence(log_ratios - log_excess, counts.clamp(max=params.max_evidence_count))
        + log_excess**2
        + counts.log() / 2
        + 1
    )
    # A typo cannot be more frequent than all its possible true values together.
    is_outnumbered = counts <= average_by_value(
        candidates.sum_by_cell((error_likelihoods > 0) * candidates.support.column_counts)
    )
    evidence = torch.minimum(
        _compute_validity_evidence(log_ratios, counts),
        frequent_typo_evidence.where(is_outnumbered | (counts <= params.max_evidence_count), torch.inf),
    )

    prior = (
        (singleton_counts[columns] + 1)
        * average_by_value(posterior.novel_value_probs[candidates.observed_indices])
        / counts.sqrt()
    )
    prior *= torch.where(context_fit.is_group_majority, 1, minority_fractions[columns])
    return log_odds.index_copy_(0, codes, evidence + safe_log(prior))


def _compute_validity_evidence(log_ratios: Tensor, counts: Tensor) -> Tensor:
    """Return [codes]: the log likelihood ratio that at least one of a value's n = `counts` cells is correct.

    log(sum over f in _VALID_FRACTIONS of ((1 + f * exp(log_ratio))^n - 1) * exp(-f * n))
    """
    log_likelihoods = []
    for fraction in _VALID_FRACTIONS:
        total_log_ratios = counts * softplus(log_ratios + math.log(fraction))
        log_likelihoods.append(total_log_ratios + safe_log(-(-total_log_ratios).expm1()) - fraction * counts)
    return torch.stack(log_likelihoods).logsumexp(0)
