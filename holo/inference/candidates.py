"""Candidate generation: the possible true values of each cell, with the inputs of the posterior.

Every cell has two sentinel candidates: `UNSEEN_CODE` for a value new to the column, and `NULL_CODE` for a
pruned one. Rules are relaxed to the violations that a candidate would cause with all other cells fixed.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.model import ModelSettings
from holo.intension.candidate_features import CandidateRows
from holo.intension.cooccurrence import ContextGroups
from holo.intension.features import SupportCounts, compute_candidate_features
from holo.similarity.edit_operations import EditOperations, compute_edit_operations
from holo.table.vocabulary import NULL_CODE, UNSEEN_CODE
from holo.tensor_ops import (
    arange_like,
    expand_segments,
    factorize_keys,
    find_nonzero,
    find_nonzero_cells,
    gather_cells,
    gather_or_default,
    gather_rows,
    gather_rows_column_major,
    pack_keys,
    segment_sum,
    unpack_keys,
)


@dataclass(frozen=True)
class ViolationFeatures:
    """The rule violations that each candidate would cause. Tensors are [candidates] unless stated."""

    log_violation_counts: Tensor  # [candidates, 2]: for the user's rules and for learned rules
    # rows with the same determinant that hold the candidate, in user dependencies
    agreeing_row_counts: Tensor
    compared_row_counts: Tensor  # all rows with the same determinant, in user dependencies
    active_dependency_counts: Tensor  # user dependencies with at least one such row
    # the cell is the dependent of a claim rule, where only the majority is evidence
    is_claim_dependent: Tensor
    # in a determinant: rows that contradict the dependent / (rows that agree + 1)
    determinant_conflict_odds: Tensor
    constraint_violations: Tensor  # violations of the user's other rules, relative to the median row
    violated_rule_indices: Tensor  # index of a user rule that the candidate violates, or -1


def compute_violation_features(
    batch: ScoringBatch, rows: Tensor, columns: Tensor, codes: Tensor
) -> ViolationFeatures:
    """Count the violations if each of `codes` were written at its `rows` and `columns` (all [candidates]).

    log_violation_count = sum over rules of log(1 + count / (1 + _MEDIAN_VIOLATION_WEIGHT * median count))
    """
    params = batch.scorer.settings.inference.hyperparameters.candidates
    scorer = batch.scorer
    (
        user_log_counts,
        learned_log_counts,
        agreeing_counts,
        compared_counts,
        active_counts,
        claim_rule_counts,
        conflict_odds,
        constraint_violations,
    ) = torch.zeros((8, len(codes)), device=codes.device)
    violated_indices = torch.full_like(codes, -1)
    for rule_index, (fitted_rule, counter) in enumerate(
        zip(scorer.model.fitted_rules, scorer.violation_counters, strict=True)
    ):
        rule, rule_columns = fitted_rule.rule, codes.new_tensor(counter.column_indices)
        indices = find_nonzero(torch.isin(columns, rule_columns))
        if not len(indices):
            continue
        candidate_rows = torch.where(
            columns[indices, None] == rule_columns,
            codes[indices, None],
            batch.context_codes[:, rule_columns][rows[indices]],
        )
        counted_rows = batch.counted_codes[:, rule_columns][rows[indices]]
        violations = counter.count_violations(candidate_rows, fitted_rule.training_rows, counted_rows).float()
        relative_violations = violations / (
            1 + params.median_violation_weight * fitted_rule.median_violation_count
        )
        if rule.is_learned:
            learned_log_counts[indices] += relative_violations.log1p()
            continue
        if rule.dependency is None:
            constraint_violations[indices] += (
                relative_violations if rule.is_pairwise else violations * params.single_row_violation_weight
            )
        else:
            dependent_index = rule.columns.index(rule.dependency.dependent)
            is_dependent = columns[indices] == rule_columns[dependent_index]
            candidate_rows[:, dependent_index] = UNSEEN_CODE
            partner_counts = counter.count_violations(candidate_rows, fitted_rule.training_rows, counted_rows)
            is_present = (codes[indices] >= 0) & ~scorer.value_attributes.is_missing[codes[indices]]
            agreeing_counts[indices] += (partner_counts - violations) * is_present * is_dependent
            compared_counts[indices] += partner_counts * is_dependent
            active_counts[indices] += (partner_counts > 0) & is_dependent
            if fitted_rule.is_claim_rule:
                violations = violations * is_dependent
                claim_rule_counts[indices] += is_dependent
            conflict_odds[indices] += violations / (partner_counts - violations + 1) * ~is_dependent
        user_log_counts[indices] += relative_violations.log1p() * (not fitted_rule.is_claim_rule)
        violated_indices[indices[violations > 0]] = rule_index
    return ViolationFeatures(
        torch.stack([user_log_counts, learned_log_counts], 1),
        agreeing_counts,
        compared_counts,
        active_counts,
        claim_rule_counts > 0,
        conflict_odds,
        constraint_violations,
        violated_indices,
    )


def find_violating_cells(batch: ScoringBatch) -> Tensor:
    """Return a [rows, columns] mask of the cells that take part in a rule violation."""
    is_violating = torch.zeros_like(batch.context_codes, dtype=torch.bool)
    for fitted_rule, counter in zip(
        batch.scorer.model.fitted_rules, batch.scorer.violation_counters, strict=True
    ):
        rule_columns = counter.column_indices
        violations = counter.count_violations(
            batch.context_codes[:, rule_columns],
            fitted_rule.training_rows,
            batch.counted_codes[:, rule_columns],
        )
        is_violating[:, rule_columns] |= (violations > 0)[:, None]
    return is_violating


def generate_candidate_codes(
    batch: ScoringBatch, cells: CellIndices, groups: ContextGroups
) -> tuple[Tensor, Tensor]:
    """Return the sorted, distinct (cell index, code) pairs of all candidates, as two [candidates] tensors.

    They are the two sentinels, the observed value, the value that undoes a column swap, the most frequent
    values of the cell's context groups and column, the spelling proposals, and the values that sources claim.
    """
    params = batch.scorer.settings.inference.hyperparameters
    scorer = batch.scorer
    observed_codes = cells.gather_values(batch.observed_codes)
    all_cells = arange_like(cells.rows)
    smoothing = scorer.model.contexts.smoothing
    pairs = [(all_cells, torch.full_like(all_cells, sentinel)) for sentinel in (UNSEEN_CODE, NULL_CODE)]
    pairs += [(all_cells, observed_codes), (all_cells, cells.gather_values(batch.unswapped_codes))]

    source_cells, slots = find_nonzero_cells(groups.sizes > 0)
    group_indices, top_codes, top_counts = groups.counts.get_top_values(
        gather_cells(groups.group_ids, source_cells, slots), scorer.settings.intension.per_context
    )
    is_frequent = top_counts >= params.candidates.min_candidate_fraction * gather_rows(
        gather_cells(groups.sizes + gather_rows(smoothing, cells.columns), source_cells, slots), group_indices
    )
    pairs.append((source_cells[group_indices[is_frequent]], top_codes[is_frequent]))

    frequent_codes = gather_rows(
        scorer.frequent_codes[:, : scorer.settings.intension.per_column], cells.columns
    )
    flat_indices = find_nonzero(frequent_codes.flatten() != NULL_CODE)
    pairs.append(
        (flat_indices // frequent_codes.shape[1], gather_rows(frequent_codes.flatten(), flat_indices))
    )

    starts, lengths = scorer.proposals.get_segments(observed_codes)
    source_cells, offsets = expand_segments(lengths)
    pairs.append((source_cells, scorer.proposals.proposed_codes[gather_rows(starts, source_cells) + offsets]))

    if source_model := scorer.model.source_model:
        pairs.append(
            source_model.get_top_values(
                batch.context_codes[cells.rows],
                cells.columns,
                scorer.value_attributes.columns,
                params.sources,
            )
        )

    cell_indices, shifted_codes = unpack_keys(
        torch.cat([pack_keys(cell_part, code_part - UNSEEN_CODE) for cell_part, code_part in pairs]).unique()
    )
    return cell_indices, shifted_codes + UNSEEN_CODE


@dataclass(frozen=True)
class SimilarCandidates:
    """The candidates whose text resembles the observed text.

    Strings are compared once per distinct (true, observed) pair, so the fields from `columns` on are [pairs].
    """

    candidate_indices: Tensor  # [similar candidates]
    pair_indices: Tensor  # [similar candidates]
    columns: Tensor
    is_unit_rewrite: Tensor  # a unit rewrite maps the observed value to the candidate
    shape_likelihood_ratios: Tensor  # min(1, P(observed shape) / P(candidate shape))
    differences: EditOperations
    true_codes: Tensor
    observed_codes: Tensor


@dataclass(frozen=True)
class Candidates:
    """The candidates of some cells.

    Tensors before `cell_indices` are [cells]. The others are [candidates], sorted by cell and then by code.
    """

    cells: CellIndices
    observed_codes: Tensor
    is_missing: Tensor
    missing_probs: Tensor  # probability of a missing value, given the rest of the row
    group_sizes: Tensor  # [cells, slots]: other rows that share each context
    unseen_context_counts: Tensor  # strong contexts that no other row shares
    has_only_unseen_contexts: Tensor  # a strong context is unseen, and none is shared
    is_new_row: Tensor  # the row is not in the model's counts
    unseen_indices: Tensor  # index of the cell's `UNSEEN_CODE` candidate
    observed_indices: Tensor  # index of the cell's observed candidate

    cell_indices: Tensor
    codes: Tensor
    support: SupportCounts
    features: Tensor  # [candidates, features]
    log_priors: Tensor  # log of the candidate's fraction of its column, plus substring log lifts
    novel_value_probs: Tensor  # P(candidate | the true value is new to the column)
    column_swap_rates: Tensor  # rate of the column swap that would produce the observed value
    violations: ViolationFeatures
    source_vote_probs: Tensor | None  # probability by the source vote; NaN for a cell without a vote
    similar_candidates: SimilarCandidates
    settings: ModelSettings

    @cached_property
    def columns(self) -> Tensor:
        return gather_rows(self.cells.columns, self.cell_indices)

    @cached_property
    def marginal_probs(self) -> Tensor:
        return self.log_priors.exp()

    @cached_property
    def max_group_counts(self) -> Tensor:
        """[cells, slots]: the highest support of any candidate."""
        counts = self.support.group_counts.T
        maxima = counts.new_zeros((len(counts), len(self.cells)))
        return maxima.scatter_reduce_(1, self.cell_indices.expand(len(counts), -1), counts, "amax").T

    @cached_property
    def best_context_slots(self) -> Tensor:
        """[candidates]: the slot of the context with the highest smoothed support."""
        params = self.settings.inference.hyperparameters.candidates
        smoothed_sizes = gather_rows_column_major(
            self.group_sizes + params.best_context_pseudocount, self.cell_indices
        )
        return (self.support.group_counts / smoothed_sizes).max(1).indices

    @cached_property
    def repeated_error_probs(self) -> Tensor:
        """[candidates]: the probability that an error in the best context's group repeats the observed value.

            count(observed) / (group size - count(candidate) + _NEW_ERROR_PSEUDOCOUNT)

        It is 0 unless the candidate is more than twice as frequent in the group as the observed value.
        """
        params = self.settings.inference.hyperparameters.candidates
        support, slots = self.support.group_counts, self.best_context_slots
        agreeing_counts = gather_cells(support, arange_like(slots), slots)
        observed_counts = gather_cells(support, gather_rows(self.observed_indices, self.cell_indices), slots)
        error_counts = gather_cells(self.group_sizes, self.cell_indices, slots) - agreeing_counts
        is_dominant = agreeing_counts > 2 * observed_counts
        return is_dominant * observed_counts / (error_counts + params.new_error_pseudocount)

    def sum_by_cell(self, values: Tensor) -> Tensor:
        return segment_sum(values, self.cell_indices, len(self.cells))

    def normalize_by_cell(self, weights: Tensor) -> Tensor:
        return weights / gather_rows(self.sum_by_cell(weights).clamp(min=1e-300), self.cell_indices)


def build_candidates(batch: ScoringBatch, cells: CellIndices) -> Candidates:
    """Generate the candidates of `cells`, with leave-one-out counts and features."""
    params = batch.scorer.settings.inference.hyperparameters.candidates
    requested_cells = cells
    batch, cells = batch.restrict_to_cells(cells)
    model, attributes = batch.scorer.model, batch.scorer.value_attributes
    observed_codes = cells.gather_values(batch.observed_codes)
    counted_codes = cells.gather_values(batch.counted_tokens)
    groups = batch.find_context_groups(cells)
    cell_indices, codes = generate_candidate_codes(batch, cells, groups)
    support = SupportCounts(
        model.cooccurrence.count_leave_one_out(codes, gather_rows(counted_codes, cell_indices)),
        groups.count_support(cell_indices, codes, counted_codes),
    )
    rows, columns = gather_rows(cells.rows, cell_indices), gather_rows(cells.columns, cell_indices)
    additive_log_lifts = _compute_additive_log_lifts(batch, rows, columns, codes)
    substring_log_lifts = _compute_substring_log_lifts(batch, rows, columns, codes)
    violations = compute_violation_features(batch, rows, columns, codes)
    candidate_rows = CandidateRows(
        model.vocabulary,
        batch.context_codes,
        rows,
        columns,
        codes,
        additive_log_lifts,
        *violations.log_violation_counts.T,
    )
    features, log_marginals = compute_candidate_features(
        model.cooccurrence,
        model.contexts,
        groups,
        cells.columns,
        cell_indices,
        candidate_rows,
        support,
        model.feature_names,
        batch.scorer.settings.intension.hyperparameters.contexts,
    )

    is_present = (codes >= 0) & ~gather_or_default(attributes.is_missing, codes)
    is_missing = attributes.is_missing[observed_codes]
    alternative_indices = find_nonzero(
        is_present
        & (codes != gather_rows(observed_codes, cell_indices))
        & ~gather_rows(is_missing, cell_indices)
        & batch.scorer.settings.realizer.enabled
    )
    information_gains = gather_rows(model.contexts.information_gain, cells.columns)
    is_strong_context = params.strong_gain_divisor * information_gains >= information_gains.amax(
        1, keepdim=True
    )
    unseen_context_counts = (is_strong_context & groups.has_context & (groups.sizes <= 0)).sum(1)
    is_claimed = is_present & (codes == gather_rows(observed_codes, cell_indices))
    is_counted = batch.is_training_row[cells.rows]
    vote_probs = None
    if model.source_model:
        vote_probs = model.source_model.compute_vote_probs(
            batch.context_codes[cells.rows], cells.columns, cell_indices, codes, is_claimed, is_counted
        )
    return Candidates(
        cells=requested_cells,
        observed_codes=observed_codes,
        is_missing=is_missing,
        missing_probs=batch.predict_missing_probs(cells),
        group_sizes=groups.sizes,
        unseen_context_counts=unseen_context_counts,
        has_only_unseen_contexts=(unseen_context_counts > 0)
        & ~(is_strong_context & (groups.sizes > 0)).any(1),
        is_new_row=~is_counted,
        unseen_indices=find_nonzero(codes == UNSEEN_CODE),
        observed_indices=find_nonzero(codes == gather_rows(observed_codes, cell_indices)),
        cell_indices=cell_indices,
        codes=codes,
        support=support,
        features=features,
        log_priors=log_marginals + substring_log_lifts,
        novel_value_probs=(
            gather_or_default(attributes.novel_log_probs, codes) + additive_log_lifts + substring_log_lifts
        )
        .double()
        .clamp(-600, 0)
        .exp()
        * is_present,
        column_swap_rates=(
            is_present & (codes == gather_rows(cells.gather_values(batch.unswapped_codes), cell_indices))
        )
        * model.column_swaps.rates[columns],
        violations=violations,
        source_vote_probs=vote_probs,
        settings=batch.scorer.settings,
        similar_candidates=_find_similar_candidates(
            batch,
            alternative_indices,
            gather_rows(codes, alternative_indices),
            observed_codes[gather_rows(cell_indices, alternative_indices)],
        ),
    )


def _compute_additive_log_lifts(batch: ScoringBatch, rows: Tensor, columns: Tensor, codes: Tensor) -> Tensor:
    """Return [candidates]: the log lift summed over the additive models that include the cell's column."""
    attributes, column_count = batch.scorer.value_attributes, batch.context_codes.shape[1]
    log_lifts = torch.zeros(len(codes), device=codes.device)
    for additive_model in batch.scorer.model.additive_models:
        token_indices = codes.new_tensor([additive_model.column, *additive_model.token_indices])
        indices = find_nonzero(
            gather_rows(torch.isin(arange_like(batch.context_codes.T), token_indices % column_count), columns)
        )
        if not len(indices):
            continue
        candidate_codes = gather_rows(codes, indices)[:, None].clamp(min=NULL_CODE)
        candidate_rows = gather_rows(rows, indices)[:, None]
        candidate_tokens = torch.where(
            token_indices < column_count,
            candidate_codes,
            gather_or_default(attributes.bins, candidate_codes, NULL_CODE),
        )
        tokens = torch.where(
            columns[indices, None] == token_indices % column_count,
            candidate_tokens,
            gather_cells(batch.context_tokens, candidate_rows, token_indices),
        )
        distinct_rows, row_ids = factorize_keys(candidate_rows[:, 0])
        counted_tokens = gather_cells(batch.counted_tokens, distinct_rows[:, None], token_indices)
        scores, counted_scores = (
            gather_or_default(attributes.normal_scores, model_tokens[:, 0], torch.nan)
            for model_tokens in (tokens, counted_tokens)
        )
        log_lifts.index_add_(
            0,
            indices,
            additive_model.compute_log_lifts(
                scores,
                tokens[:, 1:],
                counted_scores,
                counted_tokens[:, 1:],
                row_ids,
                batch.scorer.settings.intension.hyperparameters.numeric,
            ),
        )
    return log_lifts


def _compute_substring_log_lifts(batch: ScoringBatch, rows: Tensor, columns: Tensor, codes: Tensor) -> Tensor:
    """Return [candidates]: the log lift from containing the row's value of a substring column."""
    log_lifts, model = torch.zeros(len(codes), device=codes.device), batch.scorer.model
    for dependency in model.substring_dependencies:
        if not len(indices := find_nonzero(columns == dependency.containing_column)):
            continue
        log_lifts[indices] += dependency.compute_log_lifts(
            model.vocabulary.texts,
            codes[indices],
            batch.context_tokens[rows[indices], dependency.substring_column],
            batch.scorer.settings.intension.hyperparameters.substrings,
        )
    return log_lifts


def _find_similar_candidates(
    batch: ScoringBatch, candidate_indices: Tensor, true_codes: Tensor, observed_codes: Tensor
) -> SimilarCandidates:
    """Compare `true_codes` with `observed_codes`, and keep the candidates whose texts are similar."""
    params = batch.scorer.settings.inference.hyperparameters.candidates
    attributes, texts = batch.scorer.value_attributes, batch.scorer.model.vocabulary.texts
    pair_keys, pair_indices = pack_keys(true_codes, observed_codes).unique(return_inverse=True)
    true_codes, observed_codes = unpack_keys(pair_keys)
    is_unit_rewrite = batch.scorer.proposals.unit_rewrite_codes[observed_codes] == true_codes
    is_forced = is_unit_rewrite | torch.isin(pair_keys, batch.scorer.proposals.forced_pairs)
    similar_indices, differences = compute_edit_operations(texts, true_codes, observed_codes, is_forced)
    pair_indices = torch.full_like(pair_keys, -1).scatter(0, similar_indices, arange_like(similar_indices))[
        pair_indices
    ]
    true_codes, observed_codes = true_codes[similar_indices], observed_codes[similar_indices]
    return SimilarCandidates(
        candidate_indices=candidate_indices[pair_indices >= 0],
        pair_indices=pair_indices[pair_indices >= 0],
        columns=attributes.columns[true_codes],
        is_unit_rewrite=is_unit_rewrite[similar_indices],
        shape_likelihood_ratios=(
            attributes.shape_log_probs[observed_codes] - attributes.shape_log_probs[true_codes]
        )
        .clamp(params.min_shape_log_ratio, 0)
        .exp(),
        differences=differences,
        true_codes=true_codes,
        observed_codes=observed_codes,
    )
