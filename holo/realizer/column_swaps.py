"""Detect pairs of columns whose values are swapped in some rows, such as first and last names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from holo.realizer.hyperparameters import ColumnSwapHyperparameters
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import gather_or_default, segment_argmax, segment_sum


@dataclass(frozen=True)
class ColumnSwapModel:
    original_codes: (
        Tensor  # [codes]: the code of the same text in the column that it belongs to, or NULL_CODE
    )
    partner_columns: Tensor  # [columns]: the column that each one swaps values with, or itself
    rates: Tensor  # [columns]

    @classmethod
    def fit(
        cls,
        vocabulary: Vocabulary,
        text_ids: Tensor,
        codes: Tensor,
        counts: Tensor,
        row_count: int,
        params: ColumnSwapHyperparameters,
    ) -> Self:
        """Fit to `codes`, a sample of a table with `row_count` rows.

        `counts` is [codes], covers the whole table, and is zero for missing values. `text_ids` is the
        result of `identify_texts`.
        """
        device, column_count = codes.device, codes.shape[1]
        value_columns = torch.as_tensor(vocabulary.column_indices, device=device)
        original_codes = segment_argmax(counts, text_ids, len(text_ids))[text_ids]
        is_in_own_column = (counts[original_codes] < params.min_count_ratio * counts) | (counts == 0)
        original_codes = original_codes.masked_fill(is_in_own_column, NULL_CODE)

        columns = torch.arange(column_count, device=device)
        origins = gather_or_default(value_columns, original_codes[codes], NULL_CODE)
        is_mutual = (origins != NULL_CODE) & (origins.gather(1, origins.clamp(min=0)) == columns)
        pair_counts = torch.bincount((columns * column_count + origins)[is_mutual], minlength=column_count**2)
        swap_counts, partners = pair_counts.view(column_count, column_count).max(1)
        misplaced_counts = segment_sum(counts * (original_codes != NULL_CODE), value_columns, column_count)
        misplaced_fractions = misplaced_counts / max(row_count, 1)
        is_eligible = (
            (swap_counts >= params.min_swapped_rows)
            & (misplaced_fractions <= params.max_misplaced_fraction)
            & (torch.bincount(value_columns, minlength=column_count) >= params.min_distinct_values)
            & (swap_counts >= params.min_mutual_fraction * misplaced_fractions * len(codes))
        )
        is_paired = is_eligible & is_eligible[partners] & (partners[partners] == columns)
        rates = swap_counts * is_paired / max(len(codes), 1)
        return cls(original_codes, torch.where(is_paired, partners, columns), rates)

    @cached_property
    def has_swaps(self) -> bool:
        return bool(self.rates.any())

    def propose_corrections(self, codes: Tensor, value_columns: Tensor) -> Tensor:
        """Return [rows, columns]: the true code of each swapped cell, else `NULL_CODE`.

        `value_columns` is [codes].
        """
        if not self.has_swaps:
            return torch.full_like(codes, NULL_CODE)
        original_codes = gather_or_default(self.original_codes, codes, NULL_CODE)
        is_from_partner = gather_or_default(value_columns, original_codes, NULL_CODE) == self.partner_columns
        is_swapped = is_from_partner & is_from_partner[:, self.partner_columns]
        return original_codes[:, self.partner_columns].masked_fill(~is_swapped, NULL_CODE)


def identify_texts(vocabulary: Vocabulary, device: torch.device) -> Tensor:
    """Return [codes]: an index that is equal for the same text in different columns."""
    encoded_texts = pa.array(vocabulary.texts, pa.large_string()).dictionary_encode()
    return torch.tensor(encoded_texts.indices.to_numpy(), device=device).long()
