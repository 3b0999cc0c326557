"""Restore the logical types that PyArrow drops when it rewrites a Parquet file, such as INTERVAL and VARIANT.

The stored values are unchanged, so it suffices to copy the source's schema elements into the footer of the
copy. No library writes a footer, which is a `FileMetaData` structure in Thrift's compact protocol.
"""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_SCHEMA_FIELD = 2  # of FileMetaData
_TYPE_FIELD, _LENGTH_FIELD, _REPETITION_FIELD, _NAME_FIELD, _CHILD_COUNT_FIELD = range(
    1, 6
)  # of SchemaElement
_FIXED_LENGTH_TYPE = 7
_TRAILER_BYTES = 8  # the footer's length, and the signature


@dataclass(frozen=True)
class _SchemaElement:
    path: tuple[bytes, ...]
    layout: tuple[Any, ...]  # everything that determines how values are stored
    span: slice  # in the footer


def restore_logical_types(source_path: Path, copy_path: Path) -> None:
    """Give each column of `copy_path` the annotations that it has in `source_path`, if it is stored alike."""
    source_footer, footer = _read_footer(source_path), bytearray(_read_footer(copy_path))
    source_elements = {(element.path, element.layout): element for element in _parse_schema(source_footer)}
    old_length = len(footer)
    for element in reversed(list(_parse_schema(bytes(footer)))):
        if element.path and (source_element := source_elements.get((element.path, element.layout))):
            footer[element.span] = source_footer[source_element.span]
    with copy_path.open("rb+") as file:
        file.seek(-_TRAILER_BYTES - old_length, os.SEEK_END)
        file.write(footer + len(footer).to_bytes(4, "little") + b"PAR1")
        file.truncate()


def _read_footer(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(-_TRAILER_BYTES, os.SEEK_END)
        length = int.from_bytes(file.read(4), "little")
        file.seek(-_TRAILER_BYTES - length, os.SEEK_END)
        return file.read(length)


def _parse_schema(footer: bytes) -> Iterator[_SchemaElement]:
    """Yield the schema's elements, which are stored depth first. The root has the empty path."""
    stream = io.BytesIO(footer)
    for field_id, field_type in _iterate_fields(stream):
        if field_id == _SCHEMA_FIELD:
            break
        _read_value(stream, field_type)
    parent_paths: list[tuple[bytes, ...]] = []  # one entry for each child that is yet to come
    for _ in range(_read_list_header(stream)[0]):
        start, fields = stream.tell(), _read_value(stream, _STRUCT)
        path = (*parent_paths.pop(), fields[_NAME_FIELD]) if parent_paths else ()
        child_count, physical_type = fields.get(_CHILD_COUNT_FIELD, 0), fields.get(_TYPE_FIELD)
        parent_paths += [path] * child_count
        length = fields.get(_LENGTH_FIELD) if physical_type == _FIXED_LENGTH_TYPE else None
        layout = physical_type, length, fields.get(_REPETITION_FIELD), child_count
        yield _SchemaElement(path, layout, slice(start, stream.tell()))


def _iterate_fields(stream: io.BytesIO) -> Iterator[tuple[int, int]]:
    """Yield the id and type of each field of a structure. The caller must read each value."""
    field_id = 0
    while header := stream.read(1)[0]:
        field_id = field_id + (header >> 4) if header >> 4 else _read_value(stream, _I16)
        yield field_id, header & 15


def _read_value(stream: io.BytesIO, value_type: int) -> Any:
    if value_type in (_TRUE, _FALSE):
        return value_type == _TRUE
    if value_type in (_I16, _I32, _I64):
        zigzag = _read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if value_type == _STRUCT:
        return {field_id: _read_value(stream, field_type) for field_id, field_type in _iterate_fields(stream)}
    if value_type in (_LIST, _SET):
        length, element_type = _read_list_header(stream)
        return [_read_value(stream, max(element_type, _BYTE)) for _ in range(length)]
    return stream.read(_read_varint(stream) if value_type == _BINARY else {_BYTE: 1, _DOUBLE: 8}[value_type])


def _read_list_header(stream: io.BytesIO) -> tuple[int, int]:
    length, element_type = divmod(stream.read(1)[0], 16)
    return _read_varint(stream) if length == 15 else length, element_type


def _read_varint(stream: io.BytesIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + 128 * _read_varint(stream)
