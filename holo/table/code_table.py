"""A matrix of codes whose rows are in chunks, with the passes that count and collect them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from holo.table.chunked_table import select_index_range


@dataclass(frozen=True)
class CodeTable:
    """`map_sum(function)` is the sum of `function(first_row, codes)` over the chunks, in any order."""

    map_sum: Callable[[Callable[[int, np.ndarray], Any]], Any]
    column_count: int

    @classmethod
    def from_codes(cls, codes: "np.ndarray | CodeTable") -> "CodeTable":
        """Return the `[rows, columns]` matrix `codes` as one chunk."""
        return (
            codes
            if isinstance(codes, CodeTable)
            else cls(lambda function: function(0, codes), codes.shape[1])
        )

    def __len__(self) -> int:
        return self._row_count

    def map_in_order[Output](self, function: Callable[[int, np.ndarray], Output]) -> list[Output]:
        """Return `function(first_row, codes)` for each chunk that has rows, in table order."""
        outputs = self.map_sum(
            lambda first_row, codes: [(first_row, function(first_row, codes))] if len(codes) else []
        )
        return [output for _, output in sorted(outputs, key=itemgetter(0))]

    def count_codes(self, code_count: int) -> np.ndarray:
        """Return the `[codes]` number of cells with each code."""
        return self.map_sum(lambda _, codes: np.bincount(codes.ravel(), minlength=code_count))

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the `[rows, columns]` codes of `rows`, which may repeat and be in any order."""
        distinct_rows, positions = np.unique(rows, return_inverse=True)
        parts = self.map_in_order(
            lambda first_row, codes: codes[select_index_range(distinct_rows, first_row, len(codes))].astype(
                np.int32
            )
        )
        return np.concatenate([np.empty((0, self.column_count), np.int32), *parts])[positions]

    def read_columns(self, columns: Sequence[int]) -> np.ndarray:
        """Return the `[all rows, columns]` codes of `columns`."""
        parts = self.map_in_order(lambda _, codes: codes[:, list(columns)].astype(np.int32))
        return np.concatenate([np.empty((0, len(columns)), np.int32), *parts])

    @cached_property
    def _row_count(self) -> int:
        return self.map_sum(lambda _, codes: len(codes))
