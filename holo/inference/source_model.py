"""Truth discovery for tables whose rows are claims by several sources about the same entities.

An item is an (entity, attribute) pair. Each source that claims a value for it adds a vote weight:

    vote_weight = independence * log(accuracy * wrong_value_count / (1 - accuracy))
    P(v) = exp(votes(v)) / (1 + sum over the item's claimed values u of exp(votes(u)))
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from holo.inference.hyperparameters import SourceHyperparameters
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    SparseSums,
    arange_like,
    expand_segments,
    find_nonzero,
    find_sorted,
    gather_or_default,
    pack_keys,
    segment_logsumexp,
    segment_rank,
    segment_sum,
    unpack_keys,
)


@dataclass(frozen=True)
class SourceModel:
    """The accuracy of each source, and the votes for each claimed value."""

    entity_column: int
    source_column: int
    is_attribute: Tensor  # [columns]: the columns that sources claim
    source_codes: Tensor  # [sources], sorted
    accuracy: Tensor  # [sources + 1, columns]; the last row is for an unknown source
    vote_weights: Tensor  # [sources + 1, columns]: what a claim adds to a value's log odds
    vote_sums: SparseSums  # (log odds, claim count) by packed (entity, value) code

    @classmethod
    def fit(
        cls,
        present_codes: Tensor,
        is_known_correct: Tensor,
        entity: int,
        source: int,
        attributes: list[int],
        params: SourceHyperparameters,
    ) -> Self:
        """Fit to the [rows, columns] `present_codes`, which are `NULL_CODE` where a cell is missing.

        `is_known_correct` marks the labelled cells. `entity`, `source` and `attributes` are column indices.
        """
        source_codes = present_codes[:, source].unique()
        source_codes, column_count = source_codes[source_codes != NULL_CODE], present_codes.shape[1]
        is_attribute = torch.isin(arange_like(present_codes.T), present_codes.new_tensor(attributes))
        accuracy = torch.full(
            (len(source_codes) + 1, column_count), params.prior_accuracy, device=present_codes.device
        )
        rows, columns = (
            (present_codes != NULL_CODE) & is_attribute & (present_codes[:, [entity]] != NULL_CODE)
        ).nonzero(as_tuple=True)
        source_ids = find_sorted(source_codes, present_codes[rows, source]) % len(accuracy)
        is_labelled = is_known_correct[rows, columns]
        keys, value_ids = pack_keys(present_codes[rows, entity], present_codes[rows, columns]).unique(
            return_inverse=True
        )
        item_ids = pack_keys(present_codes[rows, entity], columns).unique(return_inverse=True)[1]
        value_items = torch.zeros_like(keys).scatter(0, value_ids, item_ids)

        indices_by_column = {column: find_nonzero(columns == column) for column in attributes}
        independence, wrong_value_counts = torch.ones_like(accuracy), torch.ones_like(accuracy[0])
        for column, indices in indices_by_column.items():
            wrong_value_counts[column] = min(
                max(len(present_codes[rows[indices], column].unique()) - 1, 1), params.max_wrong_value_count
            )
        p_correct = torch.zeros_like(is_labelled).float()
        is_item_labelled = segment_sum(is_labelled, item_ids, len(keys))[item_ids] > 0
        sample_weights = torch.where(is_item_labelled, 1, params.unlabelled_claim_weight) * ~is_labelled
        accuracy_indices = source_ids * column_count + columns
        for iteration in range(params.iteration_count + 1):
            for column, indices in (
                indices_by_column.items() if iteration % params.copy_detection_interval == 0 else ()
            ):
                copy_evidence = 1 - params.true_agreement_discount * p_correct[indices]
                independence[:, column] = _estimate_independence(
                    item_ids[indices],
                    source_ids[indices],
                    value_ids[indices],
                    copy_evidence,
                    len(accuracy),
                    params,
                )
            vote_weights = (accuracy * wrong_value_counts / (1 - accuracy)).log() * independence
            claim_weights = torch.where(
                is_labelled, params.label_vote_weight, vote_weights[source_ids, columns]
            )
            log_odds = segment_sum(claim_weights, value_ids, len(keys))
            if iteration < params.iteration_count:
                p_correct = (
                    log_odds - _compute_log_normalizers(log_odds, value_items, len(keys))[value_items]
                ).exp()[value_ids]
                accuracy_sums = segment_sum(
                    torch.stack([p_correct * sample_weights, sample_weights], 1),
                    accuracy_indices,
                    accuracy.numel(),
                )
                correct_counts, claim_counts = accuracy_sums.view(-1, column_count, 2).unbind(-1)
                accuracy = _estimate_accuracy(correct_counts, claim_counts, params)
        vote_sums = SparseSums(
            keys,
            torch.stack([log_odds, segment_sum(torch.ones_like(claim_weights), value_ids, len(keys))], 1),
        )
        return cls(entity, source, is_attribute, source_codes, accuracy, vote_weights, vote_sums)

    def compute_vote_sums(
        self, present_codes: Tensor, is_known_correct: Tensor, params: SourceHyperparameters
    ) -> SparseSums:
        """Return what the claims in the [rows, columns] `present_codes` add to `vote_sums`."""
        is_claim = (
            (present_codes != NULL_CODE)
            & self.is_attribute
            & (present_codes[:, [self.entity_column]] != NULL_CODE)
        )
        rows, columns = is_claim.nonzero(as_tuple=True)
        claim_weights = self.vote_weights[
            find_sorted(self.source_codes, present_codes[rows, self.source_column]), columns
        ].double()
        claim_weights = claim_weights.masked_fill(is_known_correct[rows, columns], params.label_vote_weight)
        keys = pack_keys(present_codes[rows, self.entity_column], present_codes[rows, columns])
        return SparseSums.from_weights(keys, torch.stack([claim_weights, torch.ones_like(claim_weights)], 1))

    def get_top_values(
        self, row_codes: Tensor, columns: Tensor, value_columns: Tensor, params: SourceHyperparameters
    ) -> tuple[Tensor, Tensor]:
        """Return the values with the most votes for each cell, as (cell indices, codes).

        `row_codes` is [cells, columns], `columns` is [cells], and `value_columns` is [codes].
        """
        entities, codes = unpack_keys(self.vote_sums.keys)
        item_keys = pack_keys(entities, value_columns[codes])
        top_indices = find_nonzero(
            segment_rank(item_keys, self.vote_sums.sums[:, 0]) < params.max_candidates_per_item
        )
        item_keys, order = item_keys[top_indices].sort(stable=True)
        query_keys = pack_keys(row_codes[:, self.entity_column], columns)
        starts, ends = (torch.searchsorted(item_keys, query_keys, right=right) for right in (False, True))
        cell_indices, offsets = expand_segments(ends - starts)
        return cell_indices, codes[top_indices][order][starts[cell_indices] + offsets]

    def compute_vote_probs(
        self,
        row_codes: Tensor,
        columns: Tensor,
        cell_indices: Tensor,
        codes: Tensor,
        is_claimed: Tensor,
        is_counted: Tensor,
    ) -> Tensor:
        """Return [candidates]: P(v), or NaN for a cell with fewer than two claims among its candidates.

        The remaining mass is for an unclaimed value. `is_claimed` [candidates] marks the value that the
        cell's own row claims, and `is_counted` [cells] the cells whose claim is already in `vote_sums`.
        """
        entities = row_codes[cell_indices, self.entity_column]
        indices = find_sorted(self.vote_sums.keys, pack_keys(entities, codes)).masked_fill(
            (entities < 0) | (codes < 0), -1
        )
        log_odds, claim_counts = gather_or_default(self.vote_sums.sums, indices).unbind(1)
        is_new_claim = is_claimed & ~(is_counted[cell_indices] & (claim_counts > 0))
        own_weights = self.vote_weights[
            find_sorted(self.source_codes, row_codes[:, self.source_column]), columns
        ][cell_indices]
        claim_counts = (claim_counts + is_new_claim) * self.is_attribute[columns][cell_indices]
        log_odds = (log_odds + own_weights * is_new_claim).double().masked_fill(claim_counts == 0, -torch.inf)
        probs = (
            log_odds - _compute_log_normalizers(log_odds, cell_indices, len(columns))[cell_indices]
        ).exp()
        return probs.masked_fill(
            segment_sum(claim_counts, cell_indices, len(columns))[cell_indices] < 2, torch.nan
        )


def _compute_log_normalizers(log_odds: Tensor, item_ids: Tensor, item_count: int) -> Tensor:
    """Return [items]: log(1 + sum of exp(`log_odds`)), where 1 is the odds that no source is correct."""
    return torch.nn.functional.softplus(segment_logsumexp(log_odds, item_ids, item_count))


def _estimate_accuracy(correct_counts: Tensor, claim_counts: Tensor, params: SourceHyperparameters) -> Tensor:
    """Return [sources + 1, columns]: (`correct_counts` + prior) / (`claim_counts` + 1).

    The prior is the column's accuracy, raised for a source that is above average over all columns.
    """
    column_accuracy = (correct_counts.sum(0) + params.prior_accuracy) / (claim_counts.sum(0) + 1)
    expected_counts = (claim_counts * column_accuracy).sum(1, keepdim=True)
    source_skill = (correct_counts.sum(1, keepdim=True) - expected_counts) / (
        claim_counts.sum(1, keepdim=True) - expected_counts + 1
    )
    prior = column_accuracy + source_skill.clamp(min=0) * (1 - column_accuracy)
    return ((correct_counts + prior) / (claim_counts + 1)).clamp(params.min_accuracy, params.max_accuracy)


def _estimate_independence(
    item_ids: Tensor,
    source_ids: Tensor,
    value_ids: Tensor,
    copy_evidence: Tensor,
    source_count: int,
    params: SourceHyperparameters,
) -> Tensor:
    """Return [source_count]: the factor of each source's vote, about 1 / the number of sources that copy it.

    The tensor arguments are [claims]. Agreement on a value indicates copying in proportion to
    `copy_evidence`.
    """
    max_items, max_sources = params.max_compared_items, params.max_compared_sources
    item_ids = item_ids.unique(return_inverse=True)[1]
    top_sources = torch.bincount(source_ids, minlength=source_count).argsort(descending=True, stable=True)[
        :max_sources
    ]
    source_ranks = source_ids.new_full((source_count,), -1).scatter(0, top_sources, arange_like(top_sources))[
        source_ids
    ]
    is_compared = (item_ids < max_items) & (source_ranks >= 0)
    claim_matrix = value_ids.new_full((max_items, len(top_sources)), NULL_CODE)
    claim_matrix[item_ids[is_compared], source_ranks[is_compared]] = value_ids[is_compared]
    has_claim, evidence_matrix = (claim_matrix != NULL_CODE).float(), torch.zeros_like(claim_matrix).float()
    evidence_matrix[item_ids[is_compared], source_ranks[is_compared]] = copy_evidence[is_compared]
    is_equal = (claim_matrix[:, :, None] == claim_matrix[:, None, :]).float()
    agreement_counts, agreement_evidence = (
        torch.einsum("est,es->st", is_equal, weights) for weights in (has_claim, evidence_matrix)
    )
    copy_probs = (
        agreement_evidence / (agreement_evidence + has_claim.T @ has_claim - agreement_counts + 1)
    ).fill_diagonal_(1)
    copy_group_sizes = (copy_probs * agreement_counts).sum(1) / has_claim.sum(0).clamp(min=1)
    sources_per_item = has_claim.T @ has_claim.sum(1) / has_claim.sum(0).clamp(min=1)
    boost = 1 + params.consensus_boost * (
        copy_group_sizes / sources_per_item.clamp(min=1) - params.consensus_fraction
    ).clamp(min=0)
    return torch.ones(source_count, device=value_ids.device).scatter(
        0, top_sources, (boost / copy_group_sizes).clamp(max=1)
    )
