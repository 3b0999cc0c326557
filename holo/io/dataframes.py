"""Adapters for in-memory tables: pandas, Polars, Arrow and NumPy."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.errors import InputError
from holo.io.arrow import ArrowFrame
from holo.io.base import FrameSource
from holo.io.headers import build_table
from holo.table.dtypes import (
    UNREPRESENTABLE,
    UntypedColumn,
    get_value_type,
    has_scalar_type,
    parse_typed_value,
)
from holo.table.source_table import CellOrigin, SourceColumn
from holo.table.table import CellEdits, check_column_count, group_edits_by_column


def read_frame(frame: Any) -> FrameSource:
    """Wrap `frame` in the adapter for its type."""
    source: FrameSource
    if isinstance(frame, pd.DataFrame):
        source = PandasFrame(frame)
    elif isinstance(frame, pa.Table):
        source = ArrowFrame(frame)
    elif isinstance(frame, np.ndarray) and frame.ndim == 2 and not frame.dtype.names:
        source = NumpyFrame(frame)
    elif type(frame).__module__.startswith("polars") and type(frame).__name__ == "DataFrame":
        source = PolarsFrame(frame)
    elif isinstance(frame, str | PathLike):
        raise InputError("A path is not a table. Read the file into a frame first, or use the holo command.")
    else:
        raise InputError(
            f"A {type(frame).__name__} is not a table. Pass a pandas or Polars DataFrame "
            "(collect a lazy one first), an Arrow Table or a NumPy array with two dimensions."
        )
    if not source.table.column_names:
        raise InputError("The table has no columns. Pass one with at least one column.")
    return source


class PolarsFrame(ArrowFrame):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame.to_arrow())
        self.frame = frame

    def apply_edits(self, edits: CellEdits) -> Any:
        arrow_table = self.replace_cells(edits)
        edited_series = [self.frame.to_series(column) for column in group_edits_by_column(edits)]
        frame = self.frame.with_columns(
            type(series)(series.name, arrow_table[series.name]).cast(series.dtype) for series in edited_series
        )
        return frame[edits.get_remaining_rows(len(frame))] if len(edits.dropped_rows) else frame


class PandasFrame(FrameSource):
    def __init__(self, frame: pd.DataFrame) -> None:
        check_column_count(frame.shape[1])
        self.frame = frame
        self.columns = [PandasColumn(series) for _, series in frame.items()]
        names = list(map(label_to_column_name, frame.columns))
        table = build_table(names, map(PandasColumn.read_cells, self.columns))
        self.table = replace(table, read_cell_origins=self._read_cell_origins, is_unconverted=True)

    def _read_cell_origins(self, column: int) -> np.ndarray:
        is_text = [isinstance(value, str) for value in self.columns[column].series]
        return np.where(is_text, CellOrigin.UNKNOWN, CellOrigin.TYPED)

    def can_store(self, row: int, column: int, text: str) -> bool:
        return self.columns[column].parse_value(row, text) is not UNREPRESENTABLE

    def get_storable_mask(self, edits: CellEdits) -> np.ndarray:
        has_objects = any(column.dtype == object for column in self.columns)  # their cell types vary by row
        return super().get_storable_mask(edits) if has_objects else self.get_storable_mask_by_column(edits)

    def apply_edits(self, edits: CellEdits) -> Any:
        frame = self.frame.copy()
        for column, texts in group_edits_by_column(edits).items():
            cells = self.columns[column].replace_cells(texts)
            frame.isetitem(column, pd.Series(cells, frame.index, cells.dtype))
        return frame.take(edits.get_remaining_rows(len(frame))) if len(edits.dropped_rows) else frame


class NumpyFrame(PandasFrame):
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        super().__init__(pd.DataFrame(array, dtype=object if array.dtype.kind in "OU" else None))

    def can_store(self, row: int, column: int, text: str) -> bool:
        too_long = self.array.dtype.kind == "U" and 4 * len(text) > self.array.itemsize
        return not too_long and super().can_store(row, column, text)

    def apply_edits(self, edits: CellEdits) -> np.ndarray:
        array = self.array.copy()
        for column, texts in group_edits_by_column(edits).items():
            rows, is_text = list(texts), array.dtype.kind == "U"
            array[rows, column] = (
                list(texts.values()) if is_text else self.columns[column].replace_cells(texts)[rows]
            )
        return array[edits.get_remaining_rows(len(array))] if len(edits.dropped_rows) else array


class PandasColumn:
    """Converts a Series to texts, and new texts to its dtype."""

    def __init__(self, series: pd.Series) -> None:
        self.series, self.dtype = series, series.dtype
        self.categories, self.arrow_array = None, None
        if isinstance(self.dtype, pd.CategoricalDtype):
            self.categories = PandasColumn(pd.Series(self.dtype.categories))
        elif self.dtype != object:
            # Sparse and complex have no Arrow type.
            with suppress(pa.ArrowException, TypeError, UnicodeError):
                is_arrow = isinstance(series.array, pd.arrays.ArrowExtensionArray)
                self.arrow_array = series.array.__arrow_array__() if is_arrow else pa.array(series)

    def read_cells(self) -> SourceColumn:
        if self.categories:
            codes = self.series.cat.codes.to_numpy()
            return self.categories.read_cells().take_rows(pa.array(codes, mask=codes < 0))
        if self.arrow_array is None:
            return SourceColumn.from_values(self.series.to_numpy())
        return SourceColumn.from_arrow(self.arrow_array)

    def to_texts(self) -> pa.Array:
        return self.read_cells().texts

    def parse_value(self, row: int, text: str) -> Any:
        """Return the value to store in `row` for `text`, or `UNREPRESENTABLE`."""
        if self.categories:
            if not text or text in self._categories_by_text:
                return self._categories_by_text.get(text)
            return (
                UNREPRESENTABLE
                if self.dtype.ordered or not self._categories_by_text
                else self.categories.parse_value(0, text)
            )
        if self.arrow_array is None:
            return self._untyped_column.parse_value(row, text) if self.dtype == object else UNREPRESENTABLE
        if not text and isinstance(self.dtype, np.dtype) and self.dtype.kind in "iub":
            return UNREPRESENTABLE
        if not has_scalar_type(get_value_type(self.arrow_array.type)):
            return UNREPRESENTABLE
        return parse_typed_value(text, self.arrow_array.type)

    def replace_cells(self, texts: dict[int, str]) -> Any:
        """Return a copy of the values with `texts`, which maps rows to new texts."""
        rows, values = list(texts), [self.parse_value(row, text) for row, text in texts.items()]
        cells = self.series.array.copy()
        if self.categories:
            new_categories = dict.fromkeys(
                value for value in values if value is not None and value not in cells.categories
            )
            cells = (
                cells.add_categories(pd.Index(list(new_categories), cells.categories.dtype))
                if new_categories
                else cells
            )
        cells[rows] = pd.array(values, cells.dtype)
        return cells.to_numpy() if isinstance(self.dtype, np.dtype) else cells

    @cached_property
    def _untyped_column(self) -> UntypedColumn:
        return UntypedColumn(self.series.to_numpy())

    @cached_property
    def _categories_by_text(self) -> dict[str, Any]:
        assert self.categories
        return dict(zip(self.categories.to_texts().to_pylist(), self.dtype.categories, strict=True))


def label_to_column_name(label: Any) -> str:
    """Convert a pandas column label to a name. The levels of a MultiIndex are joined by dots."""
    return ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
