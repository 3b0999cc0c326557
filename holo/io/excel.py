"""Read a sheet of a workbook, and write edited copies of it."""

import io
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache, cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.datetime import to_excel

from holo.errors import InputError, suggest_name
from holo.io.base import FileSource
from holo.io.code_formats import FormattedCode, apply_code_format, is_code_format, parse_code
from holo.io.headers import (
    HEADER_SEARCH_ROWS,
    build_table,
    find_column_range,
    find_header_row,
    resolve_has_header,
)
from holo.io.input_file import InputFile
from holo.io.labeling_workbook import MAX_EXCEL_TEXT_LENGTH, UNWRITABLE_TEXT_REGEX
from holo.io.read_options import warn_about_input
from holo.io.workbook_conversion import (
    CONVERTED_SUFFIXES,
    convert_strict_namespaces,
    convert_to_xlsx,
    rewrite_members,
)
from holo.io.worksheet_xml import FORMULA_TAG_REGEX, WorksheetXml
from holo.table.dtypes import UntypedColumn, infer_arrow_type, value_to_text, values_to_texts
from holo.table.source_table import CellOrigin, SourceColumn
from holo.table.table import CellEdits, check_column_count, group_edits_by_row

UNCACHED_FORMULA_REASON = (
    "formulas have no stored results. Open the workbook in Excel or LibreOffice and save it"
)
MAX_EXCEL_DIGITS = 15  # significant digits of a number
CORRUPT_WORKBOOK_ERRORS = (
    BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
)


class ExcelSource(FileSource):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        rows = self._read_rows(file.sheet)
        header_index = find_header_row([list(map(value_to_text, row)) for row in rows[:HEADER_SEARCH_ROWS]])
        if header_index is None:
            raise InputError(
                f"The sheet {self.sheet!r} of {self.display_name} is empty. Choose another with --sheet."
            )
        while not any(map(value_to_text, rows[-1])):
            rows.pop()
        grid = list(zip_longest(*rows[header_index:]))
        self.has_header = resolve_has_header(
            file, [list(map(value_to_text, cells[:HEADER_SEARCH_ROWS])) for cells in grid]
        )
        header, values = (
            [value_to_text(cells[0]) for cells in grid],
            [cells[self.has_header :] for cells in grid],
        )
        texts = list(map(values_to_texts, values))
        column_range = find_column_range(header, [texts])
        # The sheet coordinates of the table's cell (0, 0).
        self.first_row, self.first_column = header_index + 1 + self.has_header, column_range.start + 1
        names = [name.strip() if self.has_header else "" for name in header[column_range]]
        check_column_count(len(names))
        values = values[column_range]
        columns = [
            self._build_column(column, cells, column_texts)
            for column, (cells, column_texts) in enumerate(zip(values, texts[column_range], strict=True))
        ]
        self.table = table = replace(build_table(names, columns), read_cell_origins=self._read_cell_origins)
        self._get_untyped_column = cache(lambda column: UntypedColumn(values[column], allow_floats=True))
        if table.unreadable_reasons:
            listed_names = ", ".join(map(repr, table.unreadable_reasons))
            warn_about_input(
                f"In {self.display_name}, cells of {listed_names} are read as blank: "
                f"{UNCACHED_FORMULA_REASON}."
            )

    def can_store(self, row: int, column: int, text: str) -> bool:
        value = self._get_untyped_column(column).parse_value(row, text)
        return can_cell_store(value) and self._worksheet_xml.is_writable(
            self.first_row + row, self.first_column + column
        )

    def _read_cell_origins(self, column: int) -> np.ndarray:
        is_typed = [
            isinstance(value, FormattedCode) or not isinstance(value, str)
            for value in self.get_typed_column(column)
        ]
        has_text_format = [self._get_number_format(row, column) == "@" for row in range(len(self.table))]
        conditions = list(np.array([is_typed, has_text_format], bool))
        return np.select(conditions, [CellOrigin.TYPED, CellOrigin.VERBATIM], CellOrigin.UNKNOWN)

    def get_typed_column(self, column: int) -> Any:
        return self._get_untyped_column(column).values

    def write_copy(self, path: Path, edits: CellEdits) -> None:
        texts_by_row = group_edits_by_row(edits)
        # A dropped row is emptied. Deleting it would shift the cells that formulas refer to.
        for row in edits.dropped_rows.tolist():
            texts_by_row[row] = {
                column: ""
                for column in range(len(self.table.column_names))
                if self.can_store(row, column, "")
            }
        changes = {
            self.first_row + row: {
                self.first_column + column: self._encode_cell(row, column, text)
                for column, text in texts.items()
            }
            for row, texts in texts_by_row.items()
            if texts
        }
        if not changes:
            path.write_bytes(self.content)
            return

        def patch_member(name: str, content: bytes) -> bytes:
            if name == self.sheet_xml_path:
                return self._worksheet_xml.replace_cells(changes).encode()
            if name.endswith("/workbook.xml"):
                # Force a recalculation, since cached values may depend on the edited cells.
                content = re.sub(rb"""\sfullCalcOnLoad=["']\w+["']""", b"", content)
                return re.sub(rb"<(\w+:)?calcPr", rb'\g<0> fullCalcOnLoad="1"', content)
            return content

        path.write_bytes(rewrite_members(self.content, patch_member))

    def _read_rows(self, name: str | None) -> list[list[Any]]:
        """Load the workbook, and return the values of the sheet `name` as its cells show them."""
        self.content = self.file.path.read_bytes()
        try:
            with warnings.catch_warnings(action="ignore"):  # about parts that openpyxl would not save
                if self.file.suffix in CONVERTED_SUFFIXES:
                    self.content, self.suffix = convert_to_xlsx(self.content, self.file.suffix), ".xlsx"
                content = io.BytesIO(convert_strict_namespaces(self.content))
                workbook = load_workbook(content, read_only=True, data_only=True)
                self._sheet = sheet = _select_sheet(workbook.worksheets, name)
                self.sheet, self.sheet_xml_path, self.epoch = (
                    sheet.title,
                    sheet._worksheet_path,
                    workbook.epoch,
                )
                self._has_codes = any(map(is_code_format, workbook._number_formats))
                rows = list(
                    map(_normalize_row, _read_shown_values(sheet) if self._has_codes else sheet.values)
                )
                self._uncached_rows = self._blank_uncached_formulas(rows)
                return rows
        except InputError:
            raise
        except CORRUPT_WORKBOOK_ERRORS:
            raise InputError(
                f"{self.display_name} is damaged, protected by a password or not an Excel workbook. "
                "Open it in Excel and save it as .xlsx without a password."
            ) from None

    def _blank_uncached_formulas(self, rows: list[list[Any]]) -> dict[int, list[int]]:
        """Remove placeholder results from `rows`, and return the sheet rows of such formulas by column."""
        with ZipFile(io.BytesIO(self.content)) as archive:
            self._sheet_text = archive.read(self.sheet_xml_path).decode()
            workbook_xml = b"".join(
                archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml")
            )
        rows_by_column: dict[int, list[int]] = {}
        if FORMULA_TAG_REGEX.search(self._sheet_text):
            is_recalculated = bool(re.search(rb"""fullCalcOnLoad=["'](1|true)""", workbook_xml))
            for row, column in self._worksheet_xml.find_uncached_formulas(is_recalculated):
                rows_by_column.setdefault(column, []).append(row)
                if row <= len(rows) and column <= len(rows[row - 1]):
                    rows[row - 1][column - 1] = None
        return rows_by_column

    def _build_column(self, column: int, values: Sequence[Any], texts: Any) -> SourceColumn:
        result = SourceColumn(texts)
        if self._has_codes and FormattedCode in map(type, values):
            result = SourceColumn(
                texts, None, values_to_texts([getattr(value, "number", value) for value in values])
            )
        table_rows = range(self.first_row, self.first_row + len(values))
        if any(row in table_rows for row in self._uncached_rows.get(self.first_column + column, ())):
            return replace(result, unreadable_reason=UNCACHED_FORMULA_REASON)
        return result

    @cached_property
    def _worksheet_xml(self) -> WorksheetXml:
        return WorksheetXml(self._sheet_text)

    def _get_number_format(self, row: int, column: int) -> str:
        style = self._worksheet_xml.get_style(self.first_row + row, self.first_column + column)
        return ReadOnlyCell(self._sheet, 0, 0, None, style_id=int(style or 0)).number_format

    def _encode_cell(self, row: int, column: int, text: str) -> tuple[Any, str]:
        """Return the value and style to store for `text`.

        Only its style makes a number a date, so a value of a new type copies the style of such a cell.
        """
        cells = self._get_untyped_column(column)
        value = cells.parse_value(row, text)
        if self._has_codes and (number := parse_code(text, self._get_number_format(row, column))) is not None:
            return number, self._worksheet_xml.get_style(self.first_row + row, self.first_column + column)
        if not isinstance(value, str | None) and _get_cell_type(cells.values[row]) != _get_cell_type(value):
            row = next(
                other_row
                for other_row, cell in enumerate(cells.values)
                if _get_cell_type(cell) == _get_cell_type(value)
            )
        stored_value = to_excel(value, self.epoch) if isinstance(value, date | time | timedelta) else value
        return stored_value, self._worksheet_xml.get_style(self.first_row + row, self.first_column + column)


def _read_shown_values(sheet: Any) -> Iterator[list[Any]]:
    for cells in sheet.rows:
        yield [
            apply_code_format(cell.value, cell.number_format)
            if type(cell.value) in (int, float)
            else cell.value
            for cell in cells
        ]


def _normalize_row(row: Sequence[Any]) -> list[Any]:
    """Unescape carriage returns, which openpyxl leaves escaped, and drop trailing empty cells.

    Cells with only a format can reach the last of 16,384 columns, and would widen every row.
    """
    cells = [value.replace("_x000D_", "\r") if type(value) is str else value for value in row]
    while cells and cells[-1] is None:
        cells.pop()
    return cells


def _select_sheet(sheets: list[Any], name: str | None) -> Any:
    """Return the sheet `name`, or by default the first visible sheet that holds a table."""
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs store wrong dimensions
    if name is None:
        return max(sheets, key=lambda sheet: (sheet.sheet_state == "visible", *_score_sheet(sheet)))
    sheets_by_title = {sheet.title: sheet for sheet in sheets}
    if name not in sheets_by_title:
        raise InputError(f"The workbook has no sheet {name!r}. {suggest_name(name, sheets_by_title)}")
    return sheets_by_title[name]


def _score_sheet(sheet: Any) -> tuple[bool, int]:
    """Return a sort key: tabular sheets tie for the highest, and others rank by their number of cells."""
    cell_counts = [sum(cell is not None for cell in row) for row in islice(sheet.values, HEADER_SEARCH_ROWS)]
    is_tabular = sum(count > 1 for count in cell_counts) > 1
    return is_tabular, 0 if is_tabular else sum(cell_counts)


def _get_cell_type(value: Any) -> Any:
    return float if type(value) in (int, float) else infer_arrow_type(value)


def can_cell_store(value: Any) -> bool:
    """Return whether a cell has a type that stores `value` exactly."""
    if isinstance(value, str):
        return len(value) <= MAX_EXCEL_TEXT_LENGTH and not UNWRITABLE_TEXT_REGEX.search(value)
    if isinstance(value, int):
        return abs(value) < 10**MAX_EXCEL_DIGITS
    if isinstance(value, Decimal):
        return (
            abs(value) < 10**MAX_EXCEL_DIGITS
            and len(value_to_text(value).replace(".", "").strip("-0")) <= MAX_EXCEL_DIGITS
        )
    if isinstance(value, date | time | timedelta):
        has_finer_unit = getattr(value, "microsecond", getattr(value, "microseconds", 0)) % 1000 or getattr(
            value, "nanosecond", 0
        )
        return not (has_finer_unit or getattr(value, "tzinfo", None) or getattr(value, "year", 1900) < 1900)
    return value is None or isinstance(value, float)
