"""Detect the dialect of delimited text, and find its records and fields with vectorized operations.

The syntax is that of Python's strict `csv.reader`. The scanner also gives the byte range of each field,
so that one field can be replaced while all other bytes stay.
"""

import csv
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.io.headers import HEADER_SEARCH_ROWS, find_header_row
from holo.table.strings import split_buffer

SEPARATORS = ",;\t|"
QUOTE, SPACE, LINE_FEED, CARRIAGE_RETURN = b'" \n\r'
HEADER_ROW_PENALTY = 0.01  # subtracted from a dialect's score for each row above its header
SHORT_ROW_AGREEMENT = 0.5  # score of a row with fewer fields than the header; a full row scores 1
csv.field_size_limit(2**31 - 1)  # MAX_CELL_LENGTH is checked later, with a better message


@dataclass(frozen=True)
class CsvDialect:
    separator: str
    has_space_after_separator: bool
    header_line: int  # zero-based
    # higher is more likely; the first item is whether there are several columns
    score: tuple[bool, float, int, bool]


def detect_dialect(lines: list[str]) -> CsvDialect | None:
    """Detect the dialect from a file's first `lines`. Return None if they have only empty cells."""
    if separator_declaration := re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0], re.IGNORECASE):
        dialects = [_score_dialect(lines, separator_declaration[1], 1)]
    else:
        dialects = [_score_dialect(lines, separator, 0) for separator in SEPARATORS]
    best = max(filter(None, dialects), key=lambda dialect: dialect.score, default=None)
    return None if best is None or (None in dialects and not best.score[0]) else best


def _score_dialect(lines: list[str], separator: str, first_line: int) -> CsvDialect | None:
    """Parse the first rows with `separator` and score the result. Return None if all are blank."""
    reader = csv.reader(islice(lines, first_line, None), delimiter=separator, skipinitialspace=True)
    head = [(row, first_line + reader.line_num) for row in islice(reader, HEADER_SEARCH_ROWS)]
    header_index = find_header_row([row for row, _ in head])
    if header_index is None:
        return None
    header_line = head[header_index - 1][1] if header_index else first_line
    header, *rows = (row for row, _ in head[header_index:] if row)
    column_count, header_text = len(header), lines[header_line]
    are_all_spaced = header_text.count(separator + " ") == header_text.count(separator)
    has_space_after_separator = column_count > 1 and are_all_spaced
    field_counts = map(len, rows or [header])
    agreement = np.mean(
        [
            1 if count == column_count else SHORT_ROW_AGREEMENT * (1 < count < column_count)
            for count in field_counts
        ]
    )
    # Commas also occur in text and numbers, so they lose a tie.
    score = (
        column_count > 1,
        float(agreement) - HEADER_ROW_PENALTY * header_index,
        column_count,
        (separator == ",") == (column_count == 1),
    )
    return CsvDialect(separator, has_space_after_separator, header_line, score)


@dataclass(frozen=True)
class CsvRecords:
    """The positions of the records and fields in a block.

    A blank line is a record of one empty field, and so is the end of the content after a line end.
    """

    content: bytes  # UTF-8
    field_starts: np.ndarray  # `[fields]`, byte offsets that include the quotes
    field_stops: np.ndarray
    quote_counts: np.ndarray  # `[fields]`, 0 unless the field starts with a quote
    byte_offsets: np.ndarray  # `[records + 1]`, record boundaries in bytes
    field_offsets: np.ndarray  # `[records + 1]`, record boundaries in fields
    line_offsets: np.ndarray  # `[records + 1]`, record boundaries in lines
    line_field_counts: np.ndarray  # `[lines]`, the number of fields if quotes are ignored
    has_unclosed_quote: bool  # the content ends inside quotes

    @classmethod
    def from_bytes(cls, content: bytes, separator: str, has_space_after_separator: bool) -> Self:
        """Split `content` at every separator and line end, then merge the pieces that are inside quotes."""
        data = np.frombuffer(content + b"\n", np.uint8)
        stops, next_starts, ends_line = _find_delimiters(data, separator.encode())
        starts = np.append(0, next_starts[:-1])
        if has_space_after_separator:
            non_space_offsets = np.flatnonzero(data != SPACE)
            starts = np.minimum(non_space_offsets[non_space_offsets.searchsorted(starts)], stops)
        line_ends = np.flatnonzero(ends_line)
        line_field_counts, last_lines = np.diff(line_ends, prepend=-1), np.arange(len(line_ends))
        quote_counts, has_unclosed_quote = np.zeros(len(stops), np.int64), False
        if QUOTE in content:
            starts_with_quote = data[starts] == QUOTE
            quote_counts = np.bincount(
                stops.searchsorted(np.flatnonzero(data == QUOTE)), minlength=len(stops)
            )
            ends_in_quotes = _mark_open_quotes(starts_with_quote, quote_counts)
            has_unclosed_quote, ends_in_quotes[-1] = bool(ends_in_quotes[-1]), False
            last_pieces = np.flatnonzero(~ends_in_quotes)
            last_lines = np.flatnonzero(~ends_in_quotes[line_ends])
            first_pieces = np.append(0, last_pieces[:-1] + 1)
            quote_counts = (
                np.diff(quote_counts.cumsum()[last_pieces], prepend=0) * starts_with_quote[first_pieces]
            )
            starts, stops, ends_line = starts[first_pieces], stops[last_pieces], ends_line[last_pieces]
        return cls(
            content,
            starts,
            stops,
            quote_counts,
            np.append(0, np.minimum(next_starts[line_ends[last_lines]], len(content))),
            np.append(0, np.flatnonzero(ends_line) + 1),
            np.append(0, last_lines + 1),
            line_field_counts,
            has_unclosed_quote,
        )

    def __len__(self) -> int:
        return len(self.byte_offsets) - 1

    @cached_property
    def field_counts(self) -> np.ndarray:
        return np.diff(self.field_offsets)

    @cached_property
    def nonempty_fields(self) -> np.ndarray:
        """The indices of the fields that contain text."""
        return np.flatnonzero(self.field_stops - self.field_starts > 2 * self._is_quoted)

    @cached_property
    def nonblank_records(self) -> np.ndarray:
        """The indices of the records that are not blank lines."""
        first_fields = self.field_offsets[:-1]
        return np.flatnonzero(
            (self.field_counts > 1) | (self.field_stops[first_fields] > self.field_starts[first_fields])
        )

    @property
    def malformed_records(self) -> np.ndarray:
        """The ascending indices of the records with a stray or unclosed quote."""
        fields, inner_texts = self._escaped_fields
        is_paired = 2 * pc.count_substring(inner_texts, '""').to_numpy() == self.quote_counts[fields] - 2
        return self.get_record_indices(
            np.union1d(np.flatnonzero((self.quote_counts > 0) & ~self._is_quoted), fields[~is_paired])
        )

    def get_record_indices(self, fields: np.ndarray) -> np.ndarray:
        return self.field_offsets.searchsorted(fields, "right") - 1

    def read_columns(self, records: np.ndarray, column_count: int) -> list[pa.Array]:
        """Return the first `column_count` fields of `records` as columns. A short record is padded."""
        columns = np.arange(column_count)[:, None]
        fields = np.where(columns < self.field_counts[records], self.field_offsets[records] + columns, -1)
        cells = self.read_fields(fields.ravel())
        return [cells.slice(column * len(records), len(records)) for column in range(column_count)]

    def read_fields(self, fields: np.ndarray) -> pa.Array:
        """Return the unquoted texts of `fields`. The index -1 gives the empty text."""
        escaped_fields, inner_texts = self._escaped_fields
        pieces = self._pieces
        piece_indices = np.append(2 * np.arange(len(self.field_starts)) + 1, len(self._pieces) - 1)
        if len(escaped_fields):
            piece_indices[escaped_fields] = len(pieces) + np.arange(len(escaped_fields))
            pieces = pa.concat_arrays([pieces, pc.replace_substring(inner_texts, '""', '"')])
        return pieces.take(piece_indices[fields])

    @cached_property
    def _is_quoted(self) -> np.ndarray:
        is_quoted = self.quote_counts > 1
        is_quoted[is_quoted] = np.frombuffer(self.content, np.uint8)[self.field_stops[is_quoted] - 1] == QUOTE
        return is_quoted

    @cached_property
    def _pieces(self) -> pa.Array:
        """The split content. Piece `2 * i + 1` is field `i` without outer quotes, and the last is empty."""
        starts, stops = self.field_starts + self._is_quoted, self.field_stops - self._is_quoted
        end = len(self.content)
        return split_buffer(self.content, np.append(starts, end), np.append(stops, end))

    @cached_property
    def _escaped_fields(self) -> tuple[np.ndarray, pa.Array]:
        """The fields that contain escaped quotes, and their texts between the outer quotes."""
        fields = np.flatnonzero(self._is_quoted & (self.quote_counts > 2))
        return fields, self._pieces.take(2 * fields + 1)


def _find_delimiters(data: np.ndarray, separator: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start and stop offsets of each separator or line end, and whether it is a line end."""
    is_separator = data == separator[0]
    for offset, byte in enumerate(separator[1:], 1):
        is_separator[:-offset] &= data[offset:] == byte
    is_line_feed, is_carriage_return = data == LINE_FEED, data == CARRIAGE_RETURN
    crlf_offsets = np.flatnonzero(is_carriage_return[:-1] & is_line_feed[1:])
    is_line_feed[crlf_offsets + 1] = False
    is_line_end = is_line_feed | is_carriage_return
    starts = np.flatnonzero(is_separator | is_line_end)
    ends_line = is_line_end[starts]
    stops = starts + len(separator)
    stops[ends_line] += 1 - len(separator)
    stops[starts.searchsorted(crlf_offsets)] += 1
    return starts, stops, ends_line


def _mark_open_quotes(starts_with_quote: np.ndarray, quote_counts: np.ndarray) -> np.ndarray:
    """Return whether each piece ends inside quotes.

    An even number of quotes keeps the state. An odd number closes an open field. Otherwise it opens one if
    the piece starts with a quote, and is plain text if not, as in `12" pipe`.
    """
    odd_pieces = np.flatnonzero(quote_counts & 1)
    toggle_counts = starts_with_quote[odd_pieces].cumsum()
    toggles_at_last_reset = np.maximum.accumulate(toggle_counts * ~starts_with_quote[odd_pieces])
    ends_in_quotes = (toggle_counts - toggles_at_last_reset) & 1 > 0
    return np.repeat(
        np.append(False, ends_in_quotes), np.diff(odd_pieces, prepend=0, append=len(starts_with_quote))
    )
