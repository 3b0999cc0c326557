"""Select the cells whose posterior is worth computing, at a small fraction of its cost.

The first screen tests every cell for direct evidence of an error and for a conflict with one of its
contexts. The second drops the conflicts that cannot amount to an error at the column's error rates.
"""

from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Self

import torch
from torch import Tensor

from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.candidates import find_violating_cells
from holo.intension.cooccurrence import GroupSupport
from holo.intension.features import compute_log_lifts
from holo.realizer.builtin_errors import MissingValue, RandomText, Substitution
from holo.realizer.channel import Realizer
from holo.tensor_ops import (
    LINEAR_HASH_FACTORS,
    KeyCache,
    factorize_keys,
    find_nonzero,
    find_nonzero_cells,
    gather_cells,
    gather_or_default,
    gather_rows,
    index_fields,
    segment_max,
    segment_sum,
)

_MIN_CACHED_SUPPORT = 2  # a rarer pair of context and value would only evict a more useful cache entry


@dataclass(frozen=True)
class ContextLifts:
    """The lift of some cells' observed values, each in one of its contexts. Tensors are [entries]."""

    rows: Tensor
    columns: Tensor
    slots: Tensor
    log_lifts: Tensor
    groups: GroupSupport

    @classmethod
    def from_entries(cls, batch: ScoringBatch, rows: Tensor, columns: Tensor, slots: Tensor) -> Self:
        contexts, counts = batch.scorer.model.contexts, batch.scorer.model.cooccurrence
        keys, token_indices = contexts.compute_entry_keys(batch.context_tokens, rows, columns, slots)
        is_counted_key = reduce(and_, gather_rows(batch.is_counted_token.flatten(), token_indices))
        codes = gather_cells(batch.observed_codes, rows, columns)
        groups = counts.count_agreeing_rows(
            keys, codes, is_counted_key, gather_cells(batch.counted_tokens, rows, columns)
        )
        log_lifts = compute_log_lifts(
            groups.support,
            groups.sizes,
            (gather_cells(batch.observed_value_counts, rows, columns) + 0.5)
            / gather_rows(counts.column_totals + 1, columns),
            gather_cells(contexts.smoothing, columns, slots),
            batch.scorer.settings.intension.hyperparameters.contexts,
        )
        return cls(rows, columns, slots, log_lifts, groups)


@dataclass(frozen=True)
class ContextConflicts:
    """The contexts that contradict the observed value of a cell. Tensors are [conflicts]."""

    rows: Tensor
    columns: Tensor
    slots: Tensor
    log_lifts: Tensor
    has_candidate: Tensor  # the group has a value that is frequent enough to be a candidate

    @property
    def cells(self) -> CellIndices:
        return CellIndices(self.rows, self.columns)


@dataclass(frozen=True)
class Screening:
    """The cells that could be errors at the realizer's rates, as two disjoint [rows, columns] masks."""

    has_direct_evidence: Tensor  # unexpectedly missing, a suspicious spelling, or a rule violation
    is_contradicted: Tensor  # none of those, but in conflict with a context
    conflicts: ContextConflicts  # of `is_contradicted`, and all those in the context of a dependency

    @property
    def is_selected(self) -> Tensor:
        return self.has_direct_evidence | self.is_contradicted


def select_cells(
    batch: ScoringBatch,
    is_suspect: Tensor | bool = False,
    is_tested_column: Tensor | bool = True,
    is_dependency_context: Tensor | None = None,
    cache: KeyCache | None = None,
) -> tuple[Tensor, Tensor]:
    """Run both screens. Return [rows, columns] masks of the cells to classify and of the cells to score.

    The former also has the cells that a dependency contradicts. The arguments are those of `screen_cells`.
    """
    screening = screen_cells(batch, is_suspect, is_tested_column, is_dependency_context, cache)
    is_uncertain, conflicts = find_uncertain_cells(batch, screening), screening.conflicts
    if is_dependency_context is None or not len(conflicts.rows):
        return is_uncertain, is_uncertain
    is_violation = gather_cells(is_dependency_context, conflicts.columns, conflicts.slots)
    return is_uncertain | index_fields(conflicts.cells, is_violation).to_mask(is_uncertain), is_uncertain


def screen_cells(
    batch: ScoringBatch,
    is_suspect: Tensor | bool = False,
    is_tested_column: Tensor | bool = True,
    is_dependency_context: Tensor | None = None,
    cache: KeyCache | None = None,
) -> Screening:
    """Select the cells to score. Those in `is_suspect` are selected if any context could contradict them.

    Args:
        batch: The rows to screen.
        is_suspect: A [rows, columns] mask.
        is_tested_column: The [columns] whose contexts are looked up.
        is_dependency_context: [columns, slots] contexts to test even where no error type explains a conflict.
        cache: The pairs of context and value without a conflict, shared by the chunks of one table and model.
    """
    params = batch.scorer.settings.inference.hyperparameters.scoring
    model, attributes, codes = batch.scorer.model, batch.scorer.value_attributes, batch.observed_codes
    is_missing, value_counts = gather_rows(attributes.is_missing, codes), batch.observed_value_counts
    random_text_odds = model.realizer.get_rates(RandomText.name) / model.cooccurrence.singleton_rates
    needs_scoring = (value_counts <= 0) & (
        gather_rows(attributes.random_text_log_probs, codes)
        .sub_(gather_rows(attributes.novel_log_probs, codes))
        .add_(random_text_odds.log())
        > -params.random_text_log_odds_margin
    )
    needs_scoring |= (
        gather_rows(batch.scorer.expected_corruption_counts, codes)
        > params.min_corruption_odds * value_counts
    )
    needs_scoring |= (
        gather_or_default(model.realizer.overwrite_rates, codes) * model.cooccurrence.column_totals
        > params.min_replacement_odds * value_counts
    )
    if len(missing_cells := CellIndices.from_mask(is_missing)):
        is_unexpected = find_unexpected_missing_cells(batch, missing_cells)
        needs_scoring[missing_cells.rows, missing_cells.columns] = is_unexpected
    needs_scoring |= find_violating_cells(batch) | batch.is_swapped

    # Only an error type that leaves no trace can turn a number into another valid number, or account for
    # a value that is far more frequent than all errors of its column.
    has_replacement_errors = find_columns_with_replacement_errors(batch)
    is_undecided = ~needs_scoring & ~is_missing
    is_undecided &= ~gather_rows(attributes.is_numeric, codes) | has_replacement_errors
    needs_scoring |= is_undecided & is_suspect
    error_counts = _sum_error_rates(model.realizer) * model.cooccurrence.column_totals
    is_undecided &= (params.min_error_count_ratio * value_counts < error_counts) | has_replacement_errors
    is_undecided &= ~needs_scoring & is_tested_column
    # [2, columns, rows]: the cells to test in any context, and in the context of a dependency
    is_tested = torch.stack([is_undecided.T, (~is_missing & ~needs_scoring).T])
    conflicts = _find_conflicts(batch, is_tested, is_dependency_context, cache)
    return Screening(needs_scoring, is_undecided & conflicts.cells.to_mask(is_undecided), conflicts)


def _find_conflicts(
    batch: ScoringBatch, is_tested: Tensor, is_dependency_context: Tensor | None, cache: KeyCache | None
) -> ContextConflicts:
    """Return the contexts of the tested cells that are below `contradiction_log_lift`."""
    params, contexts = batch.scorer.settings.inference.hyperparameters, batch.scorer.model.contexts
    mask_indices = (
        torch.zeros_like(contexts.is_used) if is_dependency_context is None else is_dependency_context
    )
    columns, slots = find_nonzero_cells(contexts.is_used & (is_tested[0].any(1, keepdim=True) | mask_indices))
    is_pending = gather_cells(is_tested, gather_cells(mask_indices, columns, slots).long(), columns)
    if cache:
        fingerprints = _compute_fingerprints(batch, columns, slots)
        is_pending &= ~cache.contains_keys(fingerprints)
    context_indices, rows = find_nonzero_cells(is_pending)
    lifts = ContextLifts.from_entries(
        batch, rows, gather_rows(columns, context_indices), gather_rows(slots, context_indices)
    )
    is_conflict, groups = lifts.log_lifts < params.scoring.contradiction_log_lift, lifts.groups
    if cache:
        is_repeated = (groups.support >= _MIN_CACHED_SUPPORT) | ~groups.has_context
        cached = find_nonzero(is_repeated & ~is_conflict)
        cache.add_keys(
            gather_cells(fingerprints, gather_rows(context_indices, cached), gather_rows(rows, cached))
        )
    indices = find_nonzero(is_conflict)
    rows, columns, slots, log_lifts, group_ids, sizes = (
        gather_rows(values, indices)
        for values in (
            lifts.rows,
            lifts.columns,
            lifts.slots,
            lifts.log_lifts,
            groups.group_ids,
            groups.sizes,
        )
    )
    has_candidate = gather_or_default(groups.counts.top_value_counts, group_ids) >= (
        params.candidates.min_candidate_fraction * (sizes + gather_cells(contexts.smoothing, columns, slots))
    )
    return ContextConflicts(rows, columns, slots, log_lifts, has_candidate)


def _compute_fingerprints(batch: ScoringBatch, columns: Tensor, slots: Tensor) -> Tensor:
    """Return [contexts, rows]: a hash of everything that the lift in each context depends on."""
    contexts, column_count = batch.scorer.model.contexts, batch.observed_codes.shape[1]
    term_factor, own_factor, code_factor, own_code_factor, base = LINEAR_HASH_FACTORS
    tokens = (batch.context_tokens * term_factor).add_(batch.counted_tokens, alpha=own_factor).T.contiguous()
    values = (batch.observed_codes * code_factor).add_(
        batch.counted_tokens[:, :column_count], alpha=own_code_factor
    )
    fingerprints = gather_rows(values.T.contiguous(), columns).add_(slots[:, None], alpha=base)
    for token_indices in contexts.token_indices[columns, slots].T:
        torch.add(gather_rows(tokens, token_indices), fingerprints, alpha=base, out=fingerprints)
    return fingerprints


def find_uncertain_cells(batch: ScoringBatch, screening: Screening) -> Tensor:
    """Return the [rows, columns] mask of `screening` without the cells whose conflicts are probably harmless.

    The odds of an error are about rate / (lowest lift * highest lift), so the posterior is needed only where
    they reach `min_corruption_odds`. A conflicting group that offers a candidate lowers that threshold.
    """
    params, model = batch.scorer.settings.inference.hyperparameters.scoring, batch.scorer.model
    conflicts = screening.conflicts
    conflicts = index_fields(conflicts, conflicts.cells.gather_values(screening.is_contradicted))
    if not len(conflicts.rows):
        return screening.has_direct_evidence
    cells = CellIndices.from_mask(screening.is_contradicted)
    cell_indices = factorize_keys(conflicts.columns.add(conflicts.rows, alpha=len(model.contexts.is_used)))[1]
    has_candidate = segment_sum(conflicts.has_candidate, cell_indices, len(cells)) > 0
    realizer = model.realizer
    # A substitution copies the value of another row.
    is_unique = (cells.gather_values(batch.observed_value_counts) <= 0) & ~has_candidate
    cell_rates = gather_rows(_sum_error_rates(realizer), cells.columns) - is_unique * gather_rows(
        realizer.get_rates(Substitution.name), cells.columns
    )
    log_margins = (
        cell_rates * (1 + has_candidate * (params.candidate_odds_factor - 1)) / params.min_corruption_odds
    ).log() + segment_max(-conflicts.log_lifts, cell_indices, len(cells))

    indices = find_nonzero(log_margins > 0)
    cells, log_margins = index_fields(cells, indices), gather_rows(log_margins, indices)
    cell_indices, slots = find_nonzero_cells(gather_rows(model.contexts.is_used, cells.columns))
    lifts = ContextLifts.from_entries(
        batch, gather_rows(cells.rows, cell_indices), gather_rows(cells.columns, cell_indices), slots
    )
    is_uncertain = log_margins > segment_max(lifts.log_lifts, cell_indices, len(cells))
    return cells.scatter_values(screening.has_direct_evidence, is_uncertain)


def _sum_error_rates(realizer: Realizer) -> Tensor:
    """Return [columns]: the rate of the errors that leave a value in the cell."""
    return realizer.error_rates.sum(1) - realizer.get_rates(MissingValue.name) + realizer.repeated_error_rates


def find_columns_with_replacement_errors(batch: ScoringBatch) -> Tensor:
    """Return a [columns] mask of the columns whose errors may leave no trace of the true value."""
    realizer = batch.scorer.model.realizer
    return (
        realizer.error_rates[:, realizer.error_types.mimic_indices].sum(1) + realizer.repeated_error_rates > 0
    )


def find_unexpected_missing_cells(batch: ScoringBatch, missing_cells: CellIndices) -> Tensor:
    """Return a [cells] mask of the `missing_cells` that the rest of their row does not explain."""
    params = batch.scorer.settings.inference.hyperparameters.scoring
    model = batch.scorer.model
    rule_columns = {name for fitted_rule in model.fitted_rules for name in fitted_rule.rule.columns}
    has_rule = missing_cells.rows.new_tensor([name in rule_columns for name in model.vocabulary.column_names])
    rates = model.realizer.get_rates(MissingValue.name).masked_fill(has_rule.bool(), 1)
    return rates[missing_cells.columns] > params.min_replacement_odds * batch.predict_missing_probs(
        missing_cells
    )
