"""A table of texts, its size limits, and the cell edits that are written back to its source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError, suggest_name

MAX_COLUMNS = 4_000
MAX_CELL_LENGTH = 4_000_000  # characters


@dataclass(frozen=True)
class Table:
    """Distinctly named `large_string` columns with no nulls: a missing cell is the empty text."""

    column_names: tuple[str, ...]
    columns: tuple[pa.Array, ...]

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def get_column_index(self, name: str) -> int:
        if name not in self.column_names:
            raise InputError(f"The table has no column {name!r}. {suggest_name(name, self.column_names)}")
        return self.column_names.index(name)

    def get_column(self, name: str) -> pa.Array:
        return self.columns[self.get_column_index(name)]

    def select_columns(self, names: Sequence[str]) -> "Table":
        return Table(tuple(names), tuple(map(self.get_column, names)))


@dataclass(frozen=True)
class CellEdits:
    """New texts for some cells, at most one per cell. `rows`, `columns` and `texts` have shape `[edits]`."""

    rows: np.ndarray
    columns: np.ndarray  # indices into Table.column_names
    texts: np.ndarray  # of str objects
    dropped_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # rows to delete, ascending

    def __len__(self) -> int:
        return len(self.rows)

    def get_remaining_rows(self, row_count: int) -> np.ndarray:
        return np.delete(np.arange(row_count), self.dropped_rows)

    def select_edits(self, selection: np.ndarray) -> "CellEdits":
        return CellEdits(
            self.rows[selection], self.columns[selection], self.texts[selection], self.dropped_rows
        )

    def sort_by_cell(self) -> "CellEdits":
        """Sort by row and then by column, and discard the edits of dropped rows."""
        order = np.lexsort((self.columns, self.rows))
        return self.select_edits(order[~np.isin(self.rows[order], self.dropped_rows)])

    def slice_rows(self, start: int, stop: int) -> "CellEdits":
        """Return the edits of rows `start` to `stop`, renumbered from 0. The edits must be sorted."""
        edit_range, dropped_range = (
            slice(*rows.searchsorted([start, stop])) for rows in (self.rows, self.dropped_rows)
        )
        rows = self.rows[edit_range] - start
        return CellEdits(
            rows, self.columns[edit_range], self.texts[edit_range], self.dropped_rows[dropped_range] - start
        )


def iterate_edits(edits: CellEdits) -> Iterator[tuple[int, int, str]]:
    return zip(edits.rows.tolist(), edits.columns.tolist(), edits.texts.tolist(), strict=True)


def group_edits_by_row(edits: CellEdits) -> dict[int, dict[int, str]]:
    """Return `{row: {column: text}}`, with both keys ascending."""
    order = np.lexsort((edits.columns, edits.rows))
    rows, row_starts = np.unique(edits.rows[order], return_index=True)
    columns = edits.columns[order].tolist()
    texts = edits.texts[order].tolist()
    bounds = [*row_starts, len(order)]
    return {
        row: dict(zip(columns[start:stop], texts[start:stop], strict=True))
        for row, (start, stop) in zip(rows.tolist(), pairwise(bounds), strict=True)
    }


def group_edits_by_column(edits: CellEdits) -> dict[int, dict[int, str]]:
    """Return `{column: {row: text}}`, with both keys ascending."""
    return group_edits_by_row(CellEdits(edits.columns, edits.rows, edits.texts))


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"The table has {column_count:,} columns and the limit is {MAX_COLUMNS:,}. "
            "Split it, or keep only the columns that matter."
        )


def check_cell_lengths(table: Table, first_row: int) -> None:
    """Raise if a cell exceeds `MAX_CELL_LENGTH`. `first_row` is the offset of `table` in its source."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.nbytes <= MAX_CELL_LENGTH or pc.max(pc.binary_length(column)).as_py() <= MAX_CELL_LENGTH:
            continue
        row = pc.index(pc.greater(pc.utf8_length(column), MAX_CELL_LENGTH), True).as_py()
        if row >= 0:
            raise InputError(
                f"The cell in row {first_row + row} of column {name!r} is longer than the limit of "
                f"{MAX_CELL_LENGTH:,} characters. Shorten it or drop the column."
            )
