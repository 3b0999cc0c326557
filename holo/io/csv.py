"""Read delimited text in blocks, and write copies in which only the bytes of edited fields change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.io.base import BYTES_PER_CELL, ChunkedSource, ChunkWriter, EditableTable
from holo.io.csv_scanner import CsvDialect, CsvRecords, detect_dialect
from holo.io.headers import HEADER_SEARCH_ROWS, build_table, find_column_range, resolve_has_header
from holo.io.input_file import InputFile
from holo.io.text_file import TextFile
from holo.table.dtypes import TEXT_TYPE
from holo.table.strings import (
    StringArrayBuilder,
    get_string_bytes,
    is_nonblank,
    quote_csv_fields,
    split_buffer,
)
from holo.table.table import MAX_CELL_LENGTH, CellEdits, Table, check_column_count

BLOCK_SIZE = 1 << 20  # characters scanned at a time; small enough for the CPU cache
MIN_QUOTED_SEPARATORS = 8  # in a multiline field, to suspect stray quotes; an address may have fewer
MAX_HEADER_LINES = 10_000  # lines that the header record may span


@dataclass(frozen=True)
class CsvBlock:
    """The bytes of consecutive complete records."""

    content: bytes  # UTF-8
    row_records: np.ndarray  # indices of the records that are table rows


@dataclass
class CsvChunk(EditableTable):
    """Consecutive rows, with the blocks that they were parsed from."""

    table: Table
    blocks: list[CsvBlock]
    file: TextFile
    dialect: CsvDialect
    column_offset: int  # number of empty columns to the left of the table

    def can_store(self, row: int, column: int, text: str) -> bool:
        return self.file.can_encode(text) and self.file.can_replace(
            self.table.columns[column][row].as_py(), text
        )

    def get_storable_mask(self, edits: CellEdits) -> np.ndarray:
        if self.file.is_encoding_certain and self.file.can_encode("".join(edits.texts)):
            return np.ones(len(edits), bool)
        return super().get_storable_mask(edits)

    def iterate_edited_blocks(self, edits: CellEdits) -> Iterator[bytes]:
        edits, first_row = edits.sort_by_cell(), 0
        for block in self.blocks:
            block_edits = edits.slice_rows(first_row, first_row + len(block.row_records))
            first_row += len(block.row_records)
            is_edited = len(block_edits) or len(block_edits.dropped_rows)
            yield self._edit_block(block, block_edits) if is_edited else block.content

    def _edit_block(self, block: CsvBlock, edits: CellEdits) -> bytes:
        records = CsvRecords.from_bytes(
            block.content, self.dialect.separator, self.dialect.has_space_after_separator
        )
        starts, stops, texts = self._compute_replacements(records, block.row_records[edits.rows], edits)
        dropped_records = block.row_records[edits.dropped_rows]
        return _splice_bytes(
            block.content,
            np.append(starts, records.byte_offsets[dropped_records]),
            np.append(stops, records.byte_offsets[dropped_records + 1]),
            pa.concat_arrays([texts, pa.repeat(pa.scalar("", TEXT_TYPE), len(dropped_records))]),
        )

    def _compute_replacements(
        self, records: CsvRecords, record_indices: np.ndarray, edits: CellEdits
    ) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """Return the start byte, stop byte and new text of each edit. A short record is extended."""
        columns, last_columns = edits.columns + self.column_offset, records.field_counts[record_indices] - 1
        fields = records.field_offsets[record_indices] + np.minimum(columns, last_columns)
        field_exists = columns <= last_columns
        texts = pa.array(edits.texts, TEXT_TYPE)
        needs_quotes = pc.match_substring_regex(texts, f'[{re.escape(self.dialect.separator)}"\r\n]|^ ')
        is_only_field = (last_columns == 0) & (np.bincount(record_indices)[record_indices] == 1)
        becomes_blank_line = is_only_field & ~is_nonblank(texts)
        was_quoted = records.quote_counts[fields] > 0
        texts = quote_csv_fields(
            texts, np.asarray(needs_quotes) | (field_exists & (becomes_blank_line | was_quoted))
        )
        previous_columns = np.maximum(
            last_columns, np.roll(columns, 1) * (np.diff(record_indices, prepend=-1) == 0)
        )
        separators = pc.binary_repeat(
            pa.scalar(self.dialect.separator, TEXT_TYPE), (columns - previous_columns).clip(0)
        )
        stops = records.field_stops[fields]
        texts = pc.binary_join_element_wise(separators, texts, pa.scalar("", TEXT_TYPE))
        return np.where(field_exists, records.field_starts[fields], stops), stops, texts


class CsvSource(ChunkedSource[CsvChunk]):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        self.text_file = TextFile(file)
        self.encoding, lines = self.text_file.encoding, self.text_file.head_lines
        if (dialect := detect_dialect(lines)) is None:
            raise InputError(f"{self.display_name} has only empty cells. Give a file that holds a table.")
        self.dialect, header_line = dialect, dialect.header_line
        head_records = self._scan_records(
            "".join(lines[header_line : header_line + MAX_HEADER_LINES]).encode()
        )
        if 0 in head_records.malformed_records:
            raise self._build_stray_quote_error(header_line)
        check_column_count(head_records.field_counts[0])
        self.header = head_records.read_fields(np.arange(head_records.field_counts[0])).to_pylist()
        self.header_lines = lines[: header_line + head_records.line_offsets[1]]  # the title and the header
        head_columns = head_records.read_columns(
            head_records.nonblank_records[:HEADER_SEARCH_ROWS], len(self.header)
        )
        self.has_header = resolve_has_header(file, [column.to_pylist() for column in head_columns])
        if not self.has_header:
            self.header_lines = lines[:header_line]
        self.column_range = find_column_range(
            self.header, (columns for _, columns in self._iterate_parsed_blocks(BLOCK_SIZE))
        )

    def iterate_chunks(self, chunk_cells: int) -> Iterator[CsvChunk]:
        blocks: list[CsvBlock] = []
        builders = [StringArrayBuilder() for _ in self.header]
        first_row = row_count = byte_count = 0
        for block, block_columns in self._iterate_parsed_blocks(min(BLOCK_SIZE, chunk_cells)):
            if len(block.row_records) and (
                row_count * len(builders) >= chunk_cells or byte_count >= BYTES_PER_CELL * chunk_cells
            ):
                yield self._build_chunk(blocks, builders, first_row)
                blocks, builders = [], [StringArrayBuilder() for _ in self.header]
                first_row, row_count, byte_count = first_row + row_count, 0, 0
            for builder, cells in zip(builders, block_columns, strict=True):
                builder.append_array(cells)
            blocks.append(block)
            row_count, byte_count = row_count + len(block.row_records), byte_count + len(block.content)
        yield self._build_chunk(blocks, builders, first_row)

    @contextmanager
    def open_copy(self, path: Path) -> Iterator[ChunkWriter]:
        with self.text_file.open_copy(path) as write_texts:
            write_texts(self.header_lines)
            yield lambda chunk, edits: write_texts(map(bytes.decode, chunk.iterate_edited_blocks(edits)))

    def _build_chunk(
        self, blocks: list[CsvBlock], builders: list[StringArrayBuilder], first_row: int
    ) -> CsvChunk:
        names = [name.strip() if self.has_header else "" for name in self.header[self.column_range]]
        table = build_table(names, map(StringArrayBuilder.to_array, builders[self.column_range]), first_row)
        table = replace(table, is_unconverted=not self.text_file.head_lines[0].endswith(("\r\n", "\r")))
        return CsvChunk(table, blocks, self.text_file, self.dialect, self.column_range.start)

    def _iterate_parsed_blocks(self, block_size: int) -> Iterator[tuple[CsvBlock, list[pa.Array]]]:
        """Yield each block below the header, with its columns.

        A block ends with a non-empty record. The bytes after it carry over to the next block.
        """
        pending, carried_bytes, line = bytearray(), 0, len(self.header_lines)
        for next_bytes in chain(self.text_file.iterate_blocks(block_size, line), [b""]):
            pending += next_bytes
            if next_bytes and len(pending) < 2 * carried_bytes:  # rescanning each time would be quadratic
                continue
            records = self._scan_records(bytes(pending))
            quote_may_close = (
                bool(next_bytes) and len(pending) - records.field_starts[-1] < 4 * MAX_CELL_LENGTH
            )
            complete_count = len(records) - (records.has_unclosed_quote and quote_may_close)
            self._check_records(records, complete_count, line)
            rows, record_count = _find_data_rows(records, complete_count, len(self.header))
            end = records.byte_offsets[record_count if next_bytes else -1]
            yield CsvBlock(records.content[:end], rows), records.read_columns(rows, len(self.header))
            del pending[:end]
            carried_bytes, line = len(pending), line + records.line_offsets[record_count]

    def _scan_records(self, content: bytes) -> CsvRecords:
        return CsvRecords.from_bytes(content, self.dialect.separator, self.dialect.has_space_after_separator)

    def _check_records(self, records: CsvRecords, complete_count: int, line: int) -> None:
        """Raise for the first invalid complete record, so that the block size has no effect."""
        column_count = len(self.header)
        first_stray_quote = min(
            [complete_count, *records.malformed_records[:1], *_find_merged_records(records, column_count)[:1]]
        )
        first_overlong = min([complete_count, *_find_overlong_records(records, column_count)[:1]])
        if first_overlong < first_stray_quote:
            raise InputError(
                f"{self.display_name}, line {line + records.line_offsets[first_overlong] + 1}: the row has "
                f"{records.field_counts[first_overlong]} fields but the header has {column_count}. "
                f"Put quotes around cells that contain {self.dialect.separator!r}, "
                "or name every column in the header."
            )
        if first_stray_quote < complete_count:
            raise self._build_stray_quote_error(line + records.line_offsets[first_stray_quote])

    def _build_stray_quote_error(self, line: int) -> InputError:
        return InputError(
            f"{self.display_name}, line {line + 1}: a quote is stray or never closed, "
            "or the file is truncated. Remove the quote, "
            "or put the whole cell in quotes and double those inside it."
        )


def _splice_bytes(content: bytes, starts: np.ndarray, stops: np.ndarray, texts: pa.Array) -> bytes:
    """Replace the disjoint byte ranges from `starts` to `stops` with `texts`."""
    order = starts.argsort(kind="stable")
    pieces = split_buffer(content, starts[order], stops[order])
    indices = np.arange(len(pieces))
    indices[1::2] = len(pieces) + order
    return bytes(get_string_bytes(pa.concat_arrays([pieces, texts]).take(indices)))


def _find_overlong_records(records: CsvRecords, column_count: int) -> np.ndarray:
    """Return the records that have text beyond the header's columns."""
    long_records = np.flatnonzero(records.field_counts > column_count)
    if not len(long_records):
        return long_records
    extra_starts = records.field_offsets[long_records] + column_count
    ends = records.field_offsets[long_records + 1]
    return long_records[
        records.nonempty_fields.searchsorted(extra_starts) < records.nonempty_fields.searchsorted(ends)
    ]


def _find_merged_records(records: CsvRecords, column_count: int) -> np.ndarray:
    """Return the records that two stray quotes formed from lines that each look like a complete row."""
    spans_many_fields = (np.diff(records.line_offsets) - 1) * (column_count - 1) >= MIN_QUOTED_SEPARATORS
    has_only_full_lines = np.logical_and.reduceat(
        records.line_field_counts == column_count, records.line_offsets[:-1]
    )
    return np.flatnonzero(spans_many_fields & has_only_full_lines)


def _find_data_rows(records: CsvRecords, complete_count: int, column_count: int) -> tuple[np.ndarray, int]:
    """Return the complete records that are rows, and the record count up to the last non-empty one.

    Blank lines are not rows, nor are the lines of bare separators that spreadsheets leave at the end.
    """
    if column_count == 1:
        rows = records.nonblank_records[records.nonblank_records < complete_count]
        return rows, rows.max(initial=-1) + 1
    nonempty_fields = records.nonempty_fields[
        : records.nonempty_fields.searchsorted(records.field_offsets[complete_count])
    ]
    record_count = records.get_record_indices(nonempty_fields[-1:]).max(initial=-1) + 1
    is_row = records.field_counts[:record_count] > 1
    if len(single_field_records := np.flatnonzero(~is_row)):
        is_row[single_field_records] = pc.not_equal(
            pc.utf8_trim(records.read_fields(records.field_offsets[single_field_records]), " \t\x1a"), ""
        )
    return np.flatnonzero(is_row), record_count
