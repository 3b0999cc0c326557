"""Shared types of rule mining: its settings, a mined rule, and the encoded table that it searches."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from holo.discovery.hyperparameters import MiningHyperparameters, RankingHyperparameters
from holo.rules.compiler import LookupTableBuilder, build_slot_table
from holo.rules.constraints import Constraint
from holo.rules.counting import renumber_keys
from holo.rules.predicates import (
    CellReference,
    LiteralValue,
    NumberLiteral,
    TextLiteral,
    build_pair_comparison,
)
from holo.rules.rule import Rule
from holo.rules.vertex_cover import find_exception_rows
from holo.rules.violations import ViolationCounter
from holo.settings import fraction_field
from holo.similarity.sorting import sort_with_order
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    count_keys,
    find_nonzero,
    gather_rows,
    sample_permutation,
    segment_max,
    segment_sum,
)

_MAX_SPARSE_KEY = 1 << 32  # leaves bits for a row index or a value ID in an int64
ColumnSet = tuple[int, ...]


@dataclass
class MiningSettings:
    most: int = 40
    """Maximum number of rules to output. The run reports how many were omitted."""
    width: int = 3
    """Maximum number of columns in a determinant or key."""
    min_strength: float = fraction_field(0.7)
    """Minimum agreement beyond chance for a dependency, at any noise level. Tables with little noise require
    more."""
    max_exceptions: float = fraction_field(0.02)
    """Maximum fraction of exception rows for a key, order or implication. Except for keys, it rises with the
    table's noise, up to `max_noise_rate`; rules on more than two columns and formats are allowed more."""
    sample_rows: int = 20_000
    """Number of rows sampled for the search. Discovered rules are verified on all rows."""
    sparsity: float = fraction_field(0.05)
    """L1 penalty of AutoFD. Higher values give fewer edges between columns."""
    hyperparameters: MiningHyperparameters = field(default_factory=MiningHyperparameters)


@dataclass(frozen=True)
class MinedRule:
    rule: Rule | Constraint
    kind: str  # a field name of `RankingHyperparameters`
    support: int  # rows that test the rule
    exception_count: int  # rows that must be removed for it to hold

    def to_line(self) -> str:
        """Format a line of rules.txt, with the support and exception count as a comment."""
        count = self.exception_count
        exception_text = f"{count:,} exception{'s' * (count > 1)} ({count / self.support:.1%})"
        evidence = f"support {self.support:,} rows, {exception_text if count else 'no exceptions'}"
        return f"{self.rule.text}  # {evidence}"

    def compute_score(self, row_count: int, params: RankingHyperparameters) -> float:
        return (
            getattr(params, self.kind)
            * (self.support / row_count) ** 0.5
            * (1 - self.exception_count / self.support)
        )


@dataclass(frozen=True)
class TableProfile:
    """A table with dense value IDs per column. Values that a rule treats as equal share an ID."""

    vocabulary: Vocabulary
    codes: Tensor  # [rows, columns], shuffled so that any prefix is a sample
    value_ids: Tensor  # [columns, rows], from 0 in each column; NULL_CODE for a blank
    value_counts: list[Tensor]  # per column: [values]
    representative_codes: list[np.ndarray]  # per column: [values], the lowest code of each value
    sample_size: int  # rows used to screen candidates
    hyperparameters: MiningHyperparameters

    @classmethod
    def from_codes(cls, vocabulary: Vocabulary, codes: Tensor, settings: MiningSettings, seed: int) -> Self:
        codes = codes.index_select(0, sample_permutation(codes, seed))
        table_builder = LookupTableBuilder(vocabulary)
        slots = torch.as_tensor(build_slot_table(vocabulary, range(codes.shape[1])), device=codes.device)
        value_ids, value_counts, representative_codes = [], [], []
        for name, column_codes in zip(vocabulary.column_names, codes.T, strict=True):
            keys = torch.as_tensor(
                table_builder.build_key_tables(build_pair_comparison(name, "="), [CellReference(name)])[0],
                device=codes.device,
            )
            distinct_codes, code_counts = count_keys(column_codes := column_codes.contiguous())
            ids = renumber_keys(keys[slots[distinct_codes]])
            value_ids.append(
                column_codes.new_empty(len(slots))
                .scatter_(0, distinct_codes, ids)
                .index_select(0, column_codes)
            )
            is_filled = ids != NULL_CODE
            value_count = int(ids.max()) + 1
            value_counts.append(segment_sum(code_counts[is_filled], ids[is_filled], value_count))
            representative_codes.append(
                (-segment_max(-distinct_codes[is_filled], ids[is_filled], value_count)).cpu().numpy()
            )
        return cls(
            vocabulary,
            codes,
            torch.stack(value_ids),
            value_counts,
            representative_codes,
            settings.sample_rows,
            settings.hyperparameters,
        )

    @property
    def row_count(self) -> int:
        return len(self.codes)

    @property
    def min_support(self) -> float:
        params = self.hyperparameters
        return max(params.min_support_fraction * self.row_count, params.min_support_rows)

    @cached_property
    def value_ids_by_row(self) -> Tensor:
        """`value_ids` as contiguous `[rows, columns]`, for gathering whole rows."""
        return self.value_ids.T.to(torch.int32, memory_format=torch.contiguous_format)

    @cached_property
    def chance_agreement(self) -> list[float]:
        """Per column, the probability that two random non-blank cells are equal."""
        return [
            float((counts.double() ** 2).sum() / counts.sum() ** 2) if len(counts) else 1.0
            for counts in self.value_counts
        ]

    @cached_property
    def groupable_columns(self) -> list[int]:
        """The columns whose values both vary and repeat."""
        return [
            column
            for column, counts in enumerate(self.value_counts)
            if len(counts) > 1 and counts[counts > 1].sum() >= self.min_support
        ]

    @cached_property
    def continuous_columns(self) -> set[int]:
        """The columns of mostly distinct non-integers, in which equal values may be coincidences."""
        mostly_distinct = (
            column
            for column, counts in enumerate(self.value_counts)
            if self.get_column_kind(column) == "number" and 2 * len(counts) > counts.sum()
        )
        return {
            column
            for column in mostly_distinct
            if (self.get_distinct_numbers(column) % 1 > 0).mean()
            > self.hyperparameters.min_non_integer_fraction
        }

    def get_column_names(self, columns: Sequence[int]) -> list[str]:
        return [self.vocabulary.column_names[column] for column in columns]

    def get_column_kind(self, column: int) -> str:
        return self.vocabulary.formats[column].kind

    def get_distinct_texts(self, column: int) -> np.ndarray:
        return self.vocabulary.texts[self.representative_codes[column]]

    def get_distinct_numbers(self, column: int) -> np.ndarray:
        return self.vocabulary.numbers[self.representative_codes[column]]

    def get_number_matrix(self, columns: Sequence[int], max_rows: int | None = None) -> Tensor:
        """Return `[rows, columns]` numbers for the first `max_rows` rows; NaN if not a number or date."""
        numbers = torch.as_tensor(self.vocabulary.numbers, device=self.codes.device)
        return numbers[self.codes[:max_rows, list(columns)]]

    def build_literal(self, column: int, value_id: int) -> LiteralValue:
        text = self.vocabulary.texts[self.representative_codes[column][value_id]]
        is_integer = self.get_column_kind(column) == "number" and re.fullmatch(r"-?[0-9]{1,15}", text)
        return NumberLiteral(text) if is_integer else TextLiteral(text)

    def compute_group_keys(self, columns: Sequence[int], max_rows: int | None = None) -> Tensor:
        """Key the first `max_rows` rows by their values in `columns`; `NULL_CODE` if any is blank."""
        keys = (
            self.value_ids[columns[0], :max_rows]
            if columns
            else self.value_ids.new_zeros(len(self.codes[:max_rows]))
        )
        key_count = len(self.value_counts[columns[0]]) if columns else 1
        for column in columns[1:]:
            values = self.value_ids[column, :max_rows]
            if key_count * len(self.value_counts[column]) > _MAX_SPARSE_KEY:
                keys, key_count = renumber_keys(keys), len(keys)
            key_count *= len(self.value_counts[column])
            keys = (keys * len(self.value_counts[column]) + values).masked_fill_(
                (keys | values) < 0, NULL_CODE
            )
        return keys

    def count_exceptions(self, rule: Rule) -> int:
        return int(
            find_exception_rows(ViolationCounter(rule, self.vocabulary, self.codes.device), self.codes).sum()
        )

    def sample_group_pairs(self, groups: Tensor) -> tuple[Tensor, Tensor, int]:
        """Sample pairs of rows with equal keys in `groups`.

        Return the left and right row indices, and the number of rows that repeat an earlier row's key.
        """
        sorted_groups, order = sort_with_order(groups)
        positions = find_nonzero((sorted_groups[1:] == sorted_groups[:-1]) & (sorted_groups[1:] != NULL_CODE))
        sampled = positions[:: len(positions) // self.hyperparameters.max_sampled_pairs + 1]
        return gather_rows(order, sampled), gather_rows(order, sampled + 1), len(positions)
