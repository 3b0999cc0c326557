"""Draw the rows on which the search for histories screens its candidates, without holding the table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pandas.util import hash_array

from holo.table.code_table import CodeTable
from holo.table.partitions import SumTuple


@dataclass(frozen=True)
class TimeOrder:
    """The rows that have a time, sorted by it. Rows with equal times keep their order."""

    table: CodeTable
    column: int
    ranks: np.ndarray  # [codes]: the index among the column's distinct times, or -1
    row_counts: np.ndarray  # [distinct times]

    @classmethod
    def from_times(
        cls, table: CodeTable, column: int, codes: np.ndarray, times: np.ndarray, code_counts: np.ndarray
    ) -> Self:
        """`codes` are those of `column`. `times` and `code_counts` are `[all codes]`."""
        codes, ranks = codes[np.isfinite(times[codes])], np.full(len(times), -1)
        ranks[codes] = np.unique(times[codes], return_inverse=True)[1]
        return cls(table, column, ranks, np.bincount(ranks[codes], code_counts[codes]).astype(np.int64))

    def __len__(self) -> int:
        return int(self.row_counts.sum())

    def find_rows(self, positions: np.ndarray) -> np.ndarray:
        """Return the table row at each of `positions` in this order."""
        column, all_ranks, ends = self.column, self.ranks, self.row_counts.cumsum()
        ranks = ends.searchsorted(positions, "right")
        occurrences = positions - (ends - self.row_counts)[ranks]  # among the rows with the same time

        def count_rows(first_row: int, codes: np.ndarray) -> tuple[int, np.ndarray]:
            counts = np.bincount(all_ranks[codes[:, column]] + 1, minlength=len(ends) + 1)
            return first_row, counts[ranks + 1].astype(np.int32)

        chunk_rows, offsets = np.full(len(positions), -1), occurrences
        for first_row, counts in self.table.map_in_order(count_rows):
            chunk_rows[(chunk_rows < 0) & (offsets < counts)] = first_row
            offsets = offsets - counts * (chunk_rows < 0)

        def locate_rows(first_row: int, codes: np.ndarray) -> np.ndarray:
            rows, is_local = np.zeros(len(positions), np.int64), (chunk_rows == first_row) & (len(codes) > 0)
            order = np.argsort(local_ranks := all_ranks[codes[:, column]], kind="stable")
            rows[is_local] = (
                first_row + order[local_ranks[order].searchsorted(ranks[is_local]) + offsets[is_local]]
            )
            return rows

        return self.table.map_sum(locate_rows)

    def sample_entities(
        self, determinants: Sequence[tuple[int, ...]], value_ids: np.ndarray, sample_size: int
    ) -> list["EntitySample"]:
        """Return about `sample_size` rows, in whole histories, per determinant. `value_ids` is `[codes]`."""
        column, ranks, stride = self.column, self.ranks, len(self) // sample_size + 1

        def sample_chunk(first_row: int, codes: np.ndarray) -> SumTuple:
            rows = np.argsort(local_ranks := ranks[codes[:, column]], kind="stable")[
                (local_ranks < 0).sum() :
            ]
            ids = {index: value_ids[codes[:, index]][rows] for index in set().union(*determinants)}
            samples = []
            for determinant in determinants:
                entities = _hash_value_ids([ids[index] for index in determinant])
                positions = np.flatnonzero((entities >= 0) & (entities % stride == 0))
                positions = positions[np.argsort(entities[positions], kind="stable")[: 2 * sample_size]]
                keys = entities[positions], local_ranks[rows[positions]], rows[positions] + first_row
                samples.append(EntitySample(np.stack(keys), 2 * sample_size))
            return SumTuple(samples)

        return list(self.table.map_sum(sample_chunk))


@dataclass(frozen=True)
class EntitySample:
    """The first `max_size` rows of some entities, sorted by entity and then by time."""

    keys: np.ndarray  # [3, rows]: the entity, the rank of the time, and the table row
    max_size: int

    def __add__(self, other: Self) -> "EntitySample":
        keys = np.concatenate([self.keys, other.keys], 1)
        return EntitySample(keys[:, np.lexsort(keys[::-1])[: self.max_size]], self.max_size)

    @property
    def entities(self) -> np.ndarray:
        """Dense IDs, ascending."""
        return np.unique(self.keys[0], return_inverse=True)[1]

    @property
    def rows(self) -> np.ndarray:
        return self.keys[2]


def _hash_value_ids(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return an ID per combination of `columns` that is the same in all chunks, or -1 if any is missing."""
    ids = columns[0]
    for column in columns[1:]:
        ids = np.where((ids | column) < 0, -1, (hash_array((ids << 32) + column) >> 1).view(np.int64))
    return ids
