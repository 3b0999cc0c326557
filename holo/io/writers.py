"""Write a new table in batches as CSV, Parquet, JSON Lines or an Excel workbook."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from math import isinf
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from holo.errors import InputError, suggest_name
from holo.io.base import TableSource
from holo.io.csv import CsvSource
from holo.io.json_file import JsonSource
from holo.io.parquet import ParquetSource
from holo.io.sources import EXCEL_SUFFIXES, SOURCE_CLASSES_BY_SUFFIX
from holo.table.dtypes import (
    TEXT_TYPE,
    column_to_texts,
    has_dictionary_overflow,
    is_missing,
    serialize_value,
    to_arrow_array,
    to_non_view_type,
    values_to_texts,
)

OUTPUT_FORMATS = ("csv", "parquet", "xlsx", "jsonl")
MAX_SHEET_ROWS = 1_048_575  # excluding the header
MAX_STRING_ARRAY_BYTES = 2**31 - 1  # capacity of an Arrow `string` or `binary` array
_USE_CSV_REMEDY = "Save the table as CSV or, for a join, add --format csv."
type EncodedColumn = pa.Array | np.ndarray
ColumnBatch = list[EncodedColumn]


class TableWriter(ABC):
    def __init__(self, suffix: str) -> None:
        self.suffix = suffix

    @abstractmethod
    def encode_column(self, values: Any) -> EncodedColumn:
        """Convert an Arrow array or Python values for `write_batches`, once for all batches of a column."""

    @abstractmethod
    def write_batches(self, path: Path, names: Sequence[str], batches: Iterator[ColumnBatch]) -> None:
        """Write `batches` under the header `names`. There must be at least one, which may be empty."""


def create_writer(source: TableSource | None, output_format: str | None) -> TableWriter:
    """Return a writer for `output_format`, or else for the format of `source`; Parquet for a database."""
    if output_format not in (None, *OUTPUT_FORMATS):
        suggestion = suggest_name(output_format or "", OUTPUT_FORMATS)
        raise InputError(f"holo does not write the format {output_format!r}. {suggestion}")
    suffix = f".{output_format}" if output_format else source.suffix if source else ".parquet"
    source_class = SOURCE_CLASSES_BY_SUFFIX.get(suffix.removesuffix(".gz"))
    if suffix in EXCEL_SUFFIXES:
        return _ExcelWriter(".xlsx")
    if source_class is ParquetSource:
        return _ParquetWriter(suffix)
    if source_class is JsonSource:
        return _JsonLinesWriter(suffix)
    return _CsvWriter(suffix, source if isinstance(source, CsvSource) and not output_format else None)


def to_contiguous_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Prepare `values` for `take`, which has no kernel for views and concatenates chunks on every call."""
    arrow_type = to_non_view_type(values.type)
    if arrow_type in (pa.string(), pa.binary()) and values.nbytes >= MAX_STRING_ARRAY_BYTES:
        arrow_type = TEXT_TYPE if arrow_type == pa.string() else pa.large_binary()
    if pa.types.is_dictionary(arrow_type) and has_dictionary_overflow(pa.chunked_array(values)):
        arrow_type = pa.dictionary(pa.int32(), arrow_type.value_type, arrow_type.ordered)
    values = values.cast(arrow_type)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


class _CsvWriter(TableWriter):
    def __init__(self, suffix: str, template: CsvSource | None) -> None:
        super().__init__(suffix)
        self.separator = (
            template.dialect.separator if template and template.dialect.separator.isascii() else ","
        )
        # Always UTF-8, as a joined table may have any character. Excel detects it by the byte order mark.
        self.has_byte_order_mark = bool(
            template and (template.text_file.byte_order_mark or template.encoding != "utf-8")
        )

    def encode_column(self, values: Any) -> EncodedColumn:
        if _is_arrow(values) and values.type in (pa.int64(), pa.float64()):
            return values  # numbers are written without quotes
        if _is_arrow(values) and _has_canonical_text(values.type):
            texts = column_to_texts(values)
        else:
            texts = values_to_texts(list(map(serialize_value, _to_python_values(values))))
        return pc.if_else(pc.equal(texts, ""), None, texts)

    def write_batches(self, path: Path, names: Sequence[str], batches: Iterator[ColumnBatch]) -> None:
        with pa.output_stream(path) as file:
            file.write("\ufeff".encode() * self.has_byte_order_mark)
            for batch_index, batch in enumerate(batches):
                options = pyarrow.csv.WriteOptions(include_header=not batch_index, delimiter=self.separator)
                pyarrow.csv.write_csv(pa.table(batch, names), file, options)


class _ParquetWriter(TableWriter):
    def encode_column(self, values: Any) -> EncodedColumn:
        return to_contiguous_array(values) if _is_arrow(values) else to_arrow_array(list(values))

    def write_batches(self, path: Path, names: Sequence[str], batches: Iterator[ColumnBatch]) -> None:
        first_table = pa.table(next(batches), names)
        with pq.ParquetWriter(path, first_table.schema) as file:
            file.write_table(first_table)
            for batch in batches:
                file.write_table(pa.table(batch, names))


class _JsonLinesWriter(TableWriter):
    def encode_column(self, values: Any) -> EncodedColumn:
        if _is_arrow(values) and pa.types.is_integer(values.type):
            return values.cast(TEXT_TYPE).fill_null("null")
        cells = map(_replace_non_finite, _to_python_values(values))
        return values_to_texts(
            [json.dumps(cell, ensure_ascii=False, default=serialize_value) for cell in cells]
        )

    def write_batches(self, path: Path, names: Sequence[str], batches: Iterator[ColumnBatch]) -> None:
        keys = [f"{', ' if index else '{'}{json.dumps(name)}: " for index, name in enumerate(names)]
        with pa.output_stream(path) as file:
            for batch in batches:
                parts = [
                    part
                    for key, cells in zip(keys, batch, strict=True)
                    for part in (_to_text_scalar(key), cells)
                ]
                lines = pc.binary_join_element_wise(*parts, _to_text_scalar("}\n"), _to_text_scalar(""))
                file.write("".join(lines.to_pylist()).encode())


class _ExcelWriter(TableWriter):
    def encode_column(self, values: Any) -> EncodedColumn:
        from holo.io.excel import can_cell_store
        from holo.io.labeling_workbook import MAX_EXCEL_TEXT_LENGTH, UNWRITABLE_TEXT_REGEX

        def encode_cell(value: Any) -> Any:
            value = _replace_non_finite(value)
            if value is not None and not can_cell_store(value):
                value = serialize_value(value)
            if isinstance(value, str) and (
                len(value) > MAX_EXCEL_TEXT_LENGTH or UNWRITABLE_TEXT_REGEX.search(value)
            ):
                raise InputError(f"A workbook cannot hold the text {value[:40]!r}. {_USE_CSV_REMEDY}")
            return None if value == "" else value

        return np.fromiter(map(encode_cell, _to_python_values(values)), object)

    def write_batches(self, path: Path, names: Sequence[str], batches: Iterator[ColumnBatch]) -> None:
        from openpyxl import Workbook
        from openpyxl.cell import WriteOnlyCell

        def escape_formula(value: Any) -> Any:
            if not isinstance(value, str) or not value.startswith(("=", "#")):
                return value
            cell = WriteOnlyCell(sheet, value)
            cell.data_type = "s"
            return cell

        buffered_batches, row_count = [], 0  # count first, since writing a million rows is slow
        for batch in batches:
            buffered_batches.append(batch)
            if (row_count := row_count + len(batch[0])) > MAX_SHEET_ROWS:
                raise InputError(
                    f"The result has more than a sheet's {MAX_SHEET_ROWS:,} rows. {_USE_CSV_REMEDY}"
                )
        workbook = Workbook(write_only=True)
        sheet = workbook.create_sheet(path.stem)
        sheet.append(list(map(escape_formula, self.encode_column(names))))
        for batch in buffered_batches:
            for row in zip(*batch, strict=True):
                sheet.append(list(map(escape_formula, row)))
        workbook.save(path)


def _is_arrow(values: Any) -> bool:
    return isinstance(values, pa.Array | pa.ChunkedArray)


def _to_python_values(values: Any) -> Iterable[Any]:
    if not _is_arrow(values):
        return values
    is_pandas_extension = getattr(values.type, "extension_name", "").startswith("pandas.")
    return (
        [text or None for text in column_to_texts(values).to_pylist()]
        if is_pandas_extension
        else values.to_pylist()
    )


def _has_canonical_text(arrow_type: pa.DataType) -> bool:
    return not pa.types.is_nested(arrow_type) and "binary" not in str(arrow_type)


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN with None and an infinity with text, since neither JSON nor Excel can store them."""
    if is_missing(value):
        return None
    return str(value) if isinstance(value, float) and isinf(value) else value


def _to_text_scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, TEXT_TYPE)
