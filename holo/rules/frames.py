"""Convert only the columns and rows of a frame that a check reads, since conversion to text dominates it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.io.columns import find_non_empty_rows
from holo.io.dataframes import read_frame
from holo.table.source_table import check_readable_columns
from holo.table.strings import is_nonblank
from holo.table.table import Table


class TableReader:
    """Reads a `Table`, or any frame that `read_frame` accepts, as text."""

    def __init__(self, frame: Any) -> None:
        if type(frame).__module__.startswith("polars") and type(frame).__name__ == "DataFrame":
            frame = frame.to_arrow()
        if not isinstance(frame, pd.DataFrame | pa.Table | Table):
            frame = read_frame(frame).table
        self._frame = frame
        self._tables: dict[str, Table] = {}  # by the name of each converted column, a table that has it
        if isinstance(frame, Table):
            self.header = frame
            self._tables = dict.fromkeys(frame.column_names, frame)
        else:
            self.header = read_frame(frame.iloc[:0] if isinstance(frame, pd.DataFrame) else frame[:0]).table
        self.column_names = self.header.column_names

    def __len__(self) -> int:
        return len(self._frame)

    def read_columns(self, names: Sequence[str], rows: np.ndarray | None = None) -> Table:
        """Return the columns `names`, restricted to `rows` if those are given."""
        return Table(tuple(names), tuple(self._read_column(name, rows) for name in names))

    def check_readable_columns(self, names: Sequence[str]) -> None:
        """Raise if one of the columns `names` has values that read as blank, such as lists."""
        for name in names:
            if name in self._tables or self.read_integers(name) is None:
                self._read_column(name, None)
                check_readable_columns(self._tables[name], [name])

    def read_integers(self, name: str) -> pa.Array | pa.ChunkedArray | None:
        """Return the column as `int64` if the frame stores whole numbers in it, and otherwise None."""
        index, frame = self.header.get_column_index(name), self._frame
        with suppress(pa.ArrowException):  # a fraction, or a number out of range
            if isinstance(frame, pd.DataFrame) and frame.dtypes.iloc[index].kind in "iuf":
                return pa.array(frame.iloc[:, index]).cast(pa.int64())
            if isinstance(frame, pa.Table) and pa.types.is_integer(frame.field(index).type):
                return frame.column(index).cast(pa.int64())
        return None

    def find_non_empty_rows(self) -> np.ndarray:
        """Return the same rows as the function `find_non_empty_rows`."""
        if isinstance(self._frame, Table):
            return find_non_empty_rows(self._frame)
        all_rows = np.arange(len(self))
        if len(self.column_names) == 1 or any(
            (integers := self.read_integers(name)) is not None and not integers.null_count
            for name in self.column_names
        ):
            return all_rows
        empty_rows = np.flatnonzero(~is_nonblank(self._read_column(self.column_names[0], None)))
        for name in self.column_names[1:]:
            if len(empty_rows):
                empty_rows = empty_rows[~is_nonblank(self._read_column(name, empty_rows))]
        return np.delete(all_rows, empty_rows)

    def _read_column(self, name: str, rows: np.ndarray | None) -> pa.Array:
        if name in self._tables:
            texts = self._tables[name].get_column(name)
            return texts if rows is None else texts.take(rows)
        index, frame = self.header.get_column_index(name), self._frame
        if isinstance(frame, pd.DataFrame):
            column = frame.iloc[:, [index]] if rows is None else frame.iloc[:, [index]].take(rows)
        elif rows is None or pa.types.is_primitive(frame.field(index).type):
            column = frame.select([index]) if rows is None else frame.select([index]).take(rows)
        else:  # Arrow cannot take from every type
            return self._read_column(name, None).take(rows)
        is_pandas = isinstance(column, pd.DataFrame)
        table = read_frame(
            column.set_axis([name], axis=1) if is_pandas else column.rename_columns([name])
        ).table
        if rows is None:
            self._tables[name] = table
        return table.columns[0]
