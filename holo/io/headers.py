"""Find the header row and the column range of a table, and make its column names unique."""

import re
import string
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from holo.io.input_file import InputFile
from holo.io.read_options import warn_about_input
from holo.table.source_table import SourceColumn, SourceTable
from holo.table.strings import MISSING_VALUE_PATTERN
from holo.table.table import check_cell_lengths

HEADER_SEARCH_ROWS = 100  # leading rows that are searched for the header
NUMERIC_CELL_REGEX = re.compile(r"[-+$€£]?\d[\d.,:/ -]*%?")
MIN_DATA_LIKE_CELLS = 2  # in a first row, for it to be data; one column name may resemble its values
_SHAPE_TABLE = str.maketrans(string.digits + string.ascii_letters, "9" * 10 + "a" * 26 + "A" * 26)
TextRow = Sequence[str]


def build_table(
    header: Sequence[str], columns: Iterable[pa.Array | SourceColumn], first_row: int = 0
) -> SourceTable:
    table = SourceTable.from_columns(
        deduplicate_column_names(header),
        [column if isinstance(column, SourceColumn) else SourceColumn(column) for column in columns],
    )
    check_cell_lengths(table, first_row)
    return table


def deduplicate_column_names(header: Sequence[str]) -> tuple[str, ...]:
    """Name an empty header cell by its position (`column_3`), and number a repeated name (`amount_2`)."""
    header_names, names = set(header), dict[str, None]()
    for position, original in enumerate(header, 1):
        name = stem = original if original.strip() else f"column_{position}"
        occurrence = 1
        while name in names or (name != original and name in header_names):
            occurrence += 1
            name = f"{stem}_{occurrence}"
        names[name] = None
    return tuple(names)


def find_column_range(header: TextRow, column_batches: Iterable[Sequence[pa.Array]]) -> slice:
    """Return the column range without empty outer columns. Batches are read only until it is certain."""
    used_columns = {column for column, name in enumerate(header) if name.strip()}
    unread_batches = iter(column_batches)
    while not {0, len(header) - 1} <= used_columns and (columns := next(unread_batches, None)):
        used_columns |= {
            column for column, cells in enumerate(columns) if pc.any(pc.not_equal(cells, "")).as_py()
        }
    return slice(min(used_columns), max(used_columns) + 1)


def find_header_row(rows: Sequence[TextRow]) -> int | None:
    """Return the index of the first row that is neither blank nor a title, or None if all are blank."""
    filled_columns = [[column for column, cell in enumerate(row) if cell.strip()] for row in rows]
    nonblank_rows = [row_index for row_index, columns in enumerate(filled_columns) if columns]
    if not nonblank_rows:
        return None
    body_columns = [filled_columns[row_index] for row_index in nonblank_rows[len(nonblank_rows) // 2 :]]
    column_stop = sorted(columns[-1] for columns in body_columns)[len(body_columns) * 3 // 4] + 1
    column_count = column_stop - min(columns[0] for columns in body_columns)
    for row_index in nonblank_rows[:-1]:
        filled_count = len(filled_columns[row_index])
        is_short = filled_columns[row_index][-1] + 1 < column_stop
        is_set_apart = not filled_columns[row_index + 1] or rows[row_index][0].startswith("# ")
        is_single_cell = filled_count == 1 and column_count > 2
        is_title = is_single_cell or (is_short and (2 * filled_count <= column_count or is_set_apart))
        if not is_title:
            follows_title = _follows_title(rows, row_index, nonblank_rows, column_count)
            return row_index if follows_title else nonblank_rows[0]
    return nonblank_rows[0]


def resolve_has_header(file: InputFile, columns: Sequence[Sequence[str]]) -> bool:
    """Return the `header` option of `file`, or else infer it from the first cells of `columns`."""
    if file.header is not None:
        return file.header
    if not _is_first_row_data(columns):
        return True
    warn_about_input(
        f"The first row of {file.display_name} looks like data, so the columns are named column_1, column_2 "
        "and so on. Pass --header if it has their names, or --no-header to confirm."
    )
    return False


def _is_first_row_data(columns: Sequence[Sequence[str]]) -> bool:
    """Return whether several first cells resemble their columns, and none is a name above numbers."""
    first_row, *rows = (tuple(map(str.strip, row)) for row in zip(*columns, strict=True))
    # Concatenated files repeat their header, perhaps beside an unnamed index.
    rows = [
        row
        for row in rows
        if any(first and first != cell for first, cell in zip(first_row, row, strict=True))
    ]
    recurring_count, numbered_cells = 0, []
    for column, first_cell in enumerate(first_row):
        if not first_cell or not (cells := [row[column] for row in rows if row[column]]):
            continue
        has_digit = any(map(str.isdigit, first_cell))
        is_numeric = 2 * sum(bool(NUMERIC_CELL_REGEX.fullmatch(cell)) for cell in cells) > len(cells)
        is_missing = re.fullmatch(MISSING_VALUE_PATTERN, first_cell, re.IGNORECASE)
        if is_numeric and not NUMERIC_CELL_REGEX.fullmatch(first_cell) and not is_missing:
            return False
        if not has_digit:
            is_checkbox = set(cells) == {first_cell} and len(cells) < len(
                rows
            )  # surveys repeat the name if ticked
            recurring_count += first_cell in cells and not is_checkbox
        elif _get_shape(first_cell) in map(_get_shape, cells):
            numbered_cells.append(first_cell)
    # A header may have years, dates or names such as Q1, but they have one shape, and are usually sorted.
    evidence_count = recurring_count + len(set(map(_get_shape, numbered_cells)))
    if evidence_count == 1 and len(numbered_cells) == len(first_row):
        numbers = [(len(digits), digits) for digits in (re.sub(r"\D", "", cell) for cell in numbered_cells)]
        return sorted(numbers) not in (numbers, numbers[::-1])
    return evidence_count >= MIN_DATA_LIKE_CELLS


def _get_shape(text: str) -> str:
    """Return the character classes of `text`, with a number of any length as one digit."""
    return re.sub("9+", "9", text.translate(_SHAPE_TABLE))


def _follows_title(
    rows: Sequence[TextRow], row_index: int, nonblank_rows: list[int], column_count: int
) -> bool:
    """Return whether the rows above `row_index` are a title, and not a header with missing names."""
    if row_index - 1 not in nonblank_rows or (
        column_count > 2 and sum(bool(cell.strip()) for cell in rows[row_index - 1]) == 1
    ):
        return True
    has_numbers = [any(NUMERIC_CELL_REGEX.fullmatch(cell) for cell in row) for row in rows[row_index:]]
    return not has_numbers[0] and (column_count > 2 or any(has_numbers))
