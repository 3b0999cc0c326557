"""Read JSON Lines and JSON documents, and write copies in which only the edited values change."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from holo.errors import InputError
from holo.io.base import FileSource
from holo.io.headers import build_table
from holo.io.input_file import InputFile
from holo.io.text_file import TextFile
from holo.table.dtypes import UNREPRESENTABLE, UntypedColumn, values_to_texts
from holo.table.source_table import SourceColumn
from holo.table.table import CellEdits, check_column_count, iterate_edits

JSON_PUNCTUATION_REGEX = re.compile(r"\s*[:,]?\s*")
type JsonKey = str | int  # the name of an object's member, or the index of an array's element
type JsonPath = tuple[JsonKey, ...]
# By key: the JSON text of a new value, None to delete the member, or the changes inside it.
type JsonChanges = dict[JsonKey, Any]


@dataclass(frozen=True)
class JsonLayout:
    """The position of a table's cells in a JSON value. The lines of JSON Lines count as one array."""

    header: Sequence[Any]
    row_keys: Sequence[JsonKey]
    column_keys: Sequence[JsonKey]
    root: JsonPath = ()
    is_column_major: bool = False
    index_path: JsonPath | None = None  # of an array of row labels

    def read_columns(self, document: Any) -> list[list[Any]]:
        for key in self.root:
            document = document[key]
        if self.is_column_major:
            return [[_get_member(document[key], row) for row in self.row_keys] for key in self.column_keys]
        rows = [document[row] for row in self.row_keys]
        if rows and isinstance(rows[0], dict):
            return [[row.get(key) for row in rows] for key in self.column_keys]
        return [[_get_member(row, key) for row in rows] for key in self.column_keys]

    def get_cell_path(self, row: int, column: int) -> JsonPath:
        keys = self.row_keys[row], self.column_keys[column]
        return (*self.root, *(reversed(keys) if self.is_column_major else keys))

    def get_row_paths(self, row: int) -> list[JsonPath]:
        """Return the paths of all values that belong to `row`."""
        if self.is_column_major:
            return [self.get_cell_path(row, column) for column in range(len(self.column_keys))]
        return [(*path, self.row_keys[row]) for path in (self.root, self.index_path) if path is not None]


class JsonSource(FileSource):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        self.text_file = TextFile(file)
        self.encoding = self.text_file.encoding
        self.line_numbers = [index for index, line in enumerate(self.text_file.lines) if line.strip()]
        document, layout = self._parse_document()
        self.is_one_document = layout is not None
        if layout is None:
            document = list(map(self._parse_record, self.line_numbers))
        self.layout = layout or _find_row_layout(document, range(len(document)))
        check_column_count(len(self.layout.header))
        values = self.layout.read_columns(document)
        header = values_to_texts(self.layout.header).to_pylist()
        self.table = build_table(header, map(SourceColumn.from_values, values))
        self._get_untyped_column = cache(lambda column: UntypedColumn(values[column], allow_floats=True))

    def can_store(self, row: int, column: int, text: str) -> bool:
        return self._get_untyped_column(column).parse_value(row, text) is not UNREPRESENTABLE and (
            self.text_file.can_replace(self.table.columns[column][row].as_py(), text)
        )

    def get_typed_column(self, column: int) -> Any:
        return self._get_untyped_column(column).values

    def write_copy(self, path: Path, edits: CellEdits) -> None:
        lines = self.text_file.lines
        changes: JsonChanges = {}
        uses_escapes = any("\\u" in line for line in lines)
        for row, column, text in iterate_edits(edits.sort_by_cell()):
            value = self._get_untyped_column(column).parse_value(row, text)
            ensure_ascii = uses_escapes or not self.text_file.can_encode(text)
            _set_change(
                changes, self.layout.get_cell_path(row, column), json.dumps(value, ensure_ascii=ensure_ascii)
            )
        for row_path in chain.from_iterable(map(self.layout.get_row_paths, edits.dropped_rows.tolist())):
            _set_change(changes, row_path, None)
        if self.is_one_document:
            lines = [_apply_changes("".join(lines), changes)]
        else:
            lines = lines.copy()
            for row_key, row_changes in changes.items():
                line = self.line_numbers[int(row_key)]
                lines[line] = "" if row_changes is None else _apply_changes(lines[line], row_changes)
        with self.text_file.open_copy(path) as write_texts:
            write_texts(lines)

    def _parse_document(self) -> tuple[Any, JsonLayout | None]:
        """Return the file's one JSON value and its layout, which is None for JSON Lines."""
        first_line = self.text_file.lines[self.line_numbers[0]]
        is_named_lines = self.suffix.removesuffix(".gz") != ".json"
        try:
            document = json.loads("".join(self.text_file.lines))
        except (ValueError, RecursionError) as error:
            if is_named_lines or (first_line.strip()[0], first_line.strip()[-1]) == ("{", "}"):
                return None, None
            raise self._build_line_error(
                getattr(error, "lineno", 1) - 1, _describe_json_error(error)
            ) from None
        is_one_record = isinstance(document, dict) and len(self.line_numbers) == 1
        if is_named_lines and is_one_record and not _are_all(document.values(), dict):
            return None, None
        if (layout := _find_layout(document)) is None and not is_one_record:
            raise InputError(
                f"{self.display_name} holds no table: its JSON is not an object for each row, or an array or "
                "object for each column. Export it as an array of objects."
            )
        return document, layout

    def _parse_record(self, line_index: int) -> dict[str, Any]:
        try:
            record = json.loads(self.text_file.lines[line_index])
        except (ValueError, RecursionError) as error:
            cause = _describe_json_error(error)
        else:
            if isinstance(record, dict):
                return record
            cause = "it is not an object"
        raise self._build_line_error(line_index, cause)

    def _build_line_error(self, line_index: int, cause: str) -> InputError:
        return InputError(
            f"{self.display_name}, line {line_index + 1}: {cause}. "
            "Give one JSON array of objects, or one whole object on each line."
        )


def _describe_json_error(error: Exception) -> str:
    return f"it is not valid JSON ({getattr(error, 'msg', 'too large or too deep')})"


def _find_layout(document: Any) -> JsonLayout | None:
    """Recognize each `orient` of pandas, an array for each column, and records inside an envelope."""
    if isinstance(document, list):
        if _are_all(document, list):
            width = max(map(len, document))
            return JsonLayout([""] * width, range(len(document)), range(width))
        return _find_row_layout(document, range(len(document))) if _are_all(document, dict) else None
    if not isinstance(document, dict):
        return None
    keys, members = list(document), list(document.values())
    header, rows = document.get("columns"), document.get("data")
    if isinstance(header, list) and isinstance(rows, list) and (not rows or _are_all(rows, list)):
        index_path = ("index",) if isinstance(document.get("index"), list) else None
        return JsonLayout(header, range(len(rows)), range(len(header)), ("data",), index_path=index_path)
    record_keys = [
        key for key, member in document.items() if isinstance(member, list) and _are_all(member, dict)
    ]
    if _are_all(members, list) and len(set(map(len, members))) == 1 and len(record_keys) < len(keys):
        return JsonLayout(keys, range(len(members[0])), keys, is_column_major=True)
    if len(record_keys) == 1:
        [key] = record_keys
        return _find_row_layout(document[key], range(len(document[key])), (key,))
    if not _are_all(members, dict):
        return None
    inner_keys = list(dict.fromkeys(chain.from_iterable(members)))
    layouts = JsonLayout(keys, inner_keys, keys, is_column_major=True), _find_row_layout(document, keys)
    return min(layouts, key=lambda layout: _score_orientation(layout, document))


def _find_row_layout(rows: Any, row_keys: Sequence[JsonKey], root: JsonPath = ()) -> JsonLayout:
    keys = list(dict.fromkeys(chain.from_iterable(rows[key] for key in row_keys)))
    return JsonLayout(keys, row_keys, keys, root)


def _score_orientation(layout: JsonLayout, document: Any) -> tuple[bool, float, int]:
    """Return a sort key. Row labels are integers, a column has one type, and rows outnumber columns."""
    columns = layout.read_columns(document)
    type_counts = [
        len({float if type(value) is int else type(value) for value in column} - {type(None)})
        for column in columns
    ]
    has_integer_labels = all(str(key).isdigit() for key in layout.row_keys)
    return (
        not has_integer_labels,
        sum(count > 1 for count in type_counts) / max(len(columns), 1),
        len(columns),
    )


def _are_all(values: Any, container_type: type) -> bool:
    return bool(values) and all(isinstance(value, container_type) for value in values)


def _get_member(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    return container[key] if key < len(container) else None


def _set_change(changes: JsonChanges, path: JsonPath, value: str | None) -> None:
    for key in path[:-1]:
        changes = changes.setdefault(key, {})
    changes[path[-1]] = value


def _apply_changes(text: str, changes: JsonChanges) -> str:
    """Return the JSON object or array `text` with `changes`. An absent member is appended."""
    members, pieces = list(_iterate_members(text)), list[str]()
    opening = previous_stop = members[0][1] if members else len(text.rstrip()) - 1
    for key, start, value_start, stop in members:
        change = changes.get(key, text[value_start:stop])
        if change is not None:
            value = _apply_changes(text[value_start:stop], change) if isinstance(change, dict) else change
            pieces.append(text[previous_stop if pieces else start : value_start] + value)
        previous_stop = stop
    present_keys = {key for key, *_ in members}
    for key, change in changes.items():
        if key not in present_keys and change is not None:
            prefix = f"{json.dumps(key)}: " if isinstance(key, str) else ""
            while isinstance(key, int) and len(pieces) < key:  # a short array is padded
                pieces.append(", " * bool(pieces) + "null")
            pieces.append(", " * bool(pieces) + prefix + change)
    return text[:opening] + "".join(pieces) + text[previous_stop:]


def _iterate_members(text: str) -> Iterator[tuple[JsonKey, int, int, int]]:
    """Yield the key, start, value start and stop of each member of the JSON object or array `text`."""
    decoder, stop, index = json.JSONDecoder(), _find_next_token(text, 0) + 1, 0
    is_object = text[stop - 1] == "{"
    while text[start := _find_next_token(text, stop)] not in "}]":
        key, stop = decoder.raw_decode(text, start) if is_object else (index, start)
        _, stop = decoder.raw_decode(text, value_start := _find_next_token(text, stop))
        yield key, start, value_start, stop
        index += 1


def _find_next_token(text: str, position: int) -> int:
    match = JSON_PUNCTUATION_REGEX.match(text, position)
    return match.end() if match else position
