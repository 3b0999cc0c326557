"""The feature matrix and log priors of candidates. No feature reads the observed value.

Each cell has two extra candidates: `NULL_CODE` for all known values that were pruned, and `UNSEEN_CODE` for
any value that is new to the column.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from holo.intension.candidate_features import (
    CandidateFeature,
    CandidateRows,
    FeatureInputs,
    compute_feature_matrix,
    create_features,
)
from holo.intension.cooccurrence import ContextGroups, CooccurrenceCounts, PaddedContexts
from holo.intension.hyperparameters import ContextHyperparameters
from holo.table.vocabulary import NULL_CODE, UNSEEN_CODE
from holo.tensor_ops import find_nonzero, gather_rows, gather_rows_column_major, segment_sum

MIN_LOG_PRIOR = -1e4  # replaces log(0)


@dataclass(frozen=True)
class SupportCounts:
    """The number of other rows that have each candidate."""

    column_counts: Tensor  # [candidates]: in the whole column
    group_counts: Tensor  # [candidates, slots]: among the rows with the same context


def build_initial_weights(contexts: PaddedContexts, feature_names: tuple[str, ...]) -> Tensor:
    """Return [columns, weights]: each feature's `initial_weight`."""
    weights = [feature.initial_weight for feature in _expand_features(contexts, feature_names)]
    return contexts.information_gain.new_tensor(weights).repeat(len(contexts.is_used), 1)


def build_max_weights(contexts: PaddedContexts, feature_names: tuple[str, ...]) -> Tensor:
    """Return [weights]: each feature's `max_weight`."""
    return contexts.information_gain.new_tensor(
        [feature.max_weight for feature in _expand_features(contexts, feature_names)]
    )


def _expand_features(contexts: PaddedContexts, feature_names: tuple[str, ...]) -> list[CandidateFeature]:
    """Return the feature of each weight. A per-context feature repeats for every context."""
    return [
        feature
        for feature in create_features(feature_names)
        for _ in range(contexts.is_used.shape[1] if feature.is_per_context else 1)
    ]


def compute_log_lifts(
    support: Tensor, group_sizes: Tensor, priors: Tensor, smoothing: Tensor, params: ContextHyperparameters
) -> Tensor:
    """Return the clipped log of P(value | context) / prior.

    P(value | context) = (support + smoothing * prior) / (group_size + smoothing).
    """
    lifts = (support / priors).add_(smoothing).div_(group_sizes + smoothing)
    return lifts.log_().clamp_(-params.max_abs_log_lift, params.max_abs_log_lift)


def compute_candidate_features(
    counts: CooccurrenceCounts,
    contexts: PaddedContexts,
    groups: ContextGroups,
    columns: Tensor,
    cell_indices: Tensor,
    candidates: CandidateRows,
    support: SupportCounts,
    feature_names: tuple[str, ...],
    params: ContextHyperparameters,
) -> tuple[Tensor, Tensor]:
    """Return the features [candidates, weights] and the log priors [candidates].

    With s the column's singleton rate, the prior is s for the unseen value (Good-Turing), and
    (1 - s) * count / column total for any other. `columns` is [cells] and `cell_indices` is [candidates].
    """
    cell_count = len(columns)
    is_pruned, is_unseen = candidates.codes == NULL_CODE, candidates.codes == UNSEEN_CODE
    totals = gather_rows(counts.column_totals, columns)
    singleton_rates = gather_rows(counts.singleton_rates, columns)
    pruned_counts = (totals - 1 - segment_sum(support.column_counts, cell_indices, cell_count)).clamp(min=0)
    column_counts = torch.where(is_pruned, gather_rows(pruned_counts, cell_indices), support.column_counts)
    priors = torch.where(
        is_unseen,
        gather_rows(singleton_rates, cell_indices),
        column_counts * gather_rows((1 - singleton_rates) / totals.clamp(min=1), cell_indices),
    )

    group_sizes = gather_rows_column_major(groups.sizes, cell_indices)
    pruned_support = (groups.sizes - segment_sum(support.group_counts, cell_indices, cell_count)).clamp(min=0)
    group_counts = support.group_counts.clone()
    group_counts.T.index_copy_(1, find_nonzero(is_pruned), pruned_support.T)
    group_counts.T.index_copy_(1, find_nonzero(is_unseen), groups.singleton_counts.clamp(min=0).T)
    smoothing = gather_rows(contexts.smoothing, columns)
    lifts = compute_log_lifts(
        group_counts,
        group_sizes,
        priors.clamp(min=1e-9)[:, None],
        gather_rows_column_major(smoothing, cell_indices),
        params,
    )

    gains = gather_rows(contexts.information_gain, columns)
    context_weights = gains**params.information_gain_exponent * groups.sizes / (groups.sizes + smoothing)
    context_weights = context_weights / context_weights.sum(1, keepdim=True).clamp(min=1e-12)
    inputs = FeatureInputs(
        candidates=candidates,
        column_counts=support.column_counts,
        lifts=lifts,
        fractions=support.group_counts / (group_sizes + 1),
        context_weights=gather_rows_column_major(context_weights, cell_indices),
        is_unseen_context=gather_rows_column_major(groups.has_context & (groups.sizes <= 0), cell_indices),
    )
    return compute_feature_matrix(feature_names, inputs), priors.log().clamp(min=MIN_LOG_PRIOR)
