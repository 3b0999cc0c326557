"""Recognise the rows of a table that are not records: totals, units, footers and repeated headers.

Each row is judged by its own cells, so the result does not depend on how a table is split into chunks.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.table.strings import get_first_bytes
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary

_TOTAL = (
    r"(?:(?:grand |sub[- ]?)?total[es]?|sum|summe|gesamt(?:summe)?|totaal|somme|suma|average|mean"
    r"|итого|合計|合计)"
    r"(?:[ :(][^\n]{0,30})?"
)
_UNIT = (
    r"units?:?|\([^\d()][^()]{0,11}\)|\[[^\d\[\]][^\[\]]{0,11}\]|[%$€£]|°[cf]|usd|eur|gbp|pcs|years|days|hours|min"
    r"|[kcmµ]?[gml](?:/[a-zµ]{1,3})?|lbs?|oz|kwh?|mmhg|bpm"
)
_FOOTER = r"(?:sources?|notes?|generated|exported|printed|created|page|end of|confidential)\b.*|[*©†].*"
_NUMBER = r"[^\w]{0,3}\d[\d.,' ]*[^\w]{0,2}"
_BATCH_CELLS = 500_000
_MIN_FOOTER_COLUMNS = 3  # in a narrower table, a row with one value is usually a record
_NO_ROWS = pd.Series([], np.zeros(0, int), object)


def find_record_rows(table: Table, vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
    """Return the indices of the records of `table`, encoded as `codes`. Other rows are not modelled."""
    is_record = np.ones(len(codes), bool)
    blank_rows = np.flatnonzero(vocabulary.is_blank[codes[:, :1]].all(1))
    is_record[blank_rows] = ~vocabulary.is_blank[codes[blank_rows]].all(1)
    is_record[find_non_record_rows(table).index] = False
    return np.flatnonzero(is_record)


def find_non_record_rows(table: Table) -> pd.Series:
    """Return a description of each row that is not a record, indexed by row in ascending order."""
    width, batch_size = len(table.columns), _BATCH_CELLS // max(len(table.columns), 1) + 1
    batches = [_find_candidate_rows(table, start, batch_size) for start in range(0, len(table), batch_size)]
    rows = np.concatenate([np.zeros(0, int), *batches])
    if not len(rows):
        return _NO_ROWS
    cells = [pc.utf8_trim_whitespace(column.take(rows)) for column in table.columns]
    encoded = pa.concat_arrays(cells).dictionary_encode()

    def count_matches(pattern: str) -> np.ndarray:
        is_match = pc.match_substring_regex(encoded.dictionary, f"(?i)^(?:{pattern})$").to_numpy(False)
        return is_match[encoded.indices.to_numpy()].reshape(width, -1).sum(0)

    blank_counts = count_matches("")
    value_counts, number_counts = width - blank_counts, count_matches(_NUMBER)
    header_counts = np.sum(
        [
            pc.equal(column, name).to_numpy(zero_copy_only=False)
            for name, column in zip(table.column_names, cells, strict=True)
        ],
        0,
    )
    descriptions = np.select(
        [
            (header_counts >= 2) & (2 * header_counts > width),
            (count_matches(_TOTAL) == 1)
            & (number_counts == value_counts - 1)
            & (number_counts * blank_counts > 0),
            # Single letters are also categories, such as M and L.
            (count_matches(_UNIT) == value_counts) & (value_counts - count_matches(".") >= 2),
            (value_counts == 1) & (count_matches(_FOOTER) == 1) & (width >= _MIN_FOOTER_COLUMNS),
        ],
        ["a repeated header", "a total", "a row of units", "a footer"],
        "",
    )
    return pd.Series(descriptions, rows, object)[descriptions != ""]


def _find_candidate_rows(table: Table, start: int, row_count: int) -> np.ndarray:
    """Return a superset of the non-records among the `row_count` rows from `start`."""
    width = len(table.columns)
    cells = pa.concat_arrays([column.slice(start, row_count) for column in table.columns])
    # The first bytes rule out most rows. A cell with another first byte may be blank, or may be padded.
    first_bytes = get_first_bytes(cells).reshape(width, -1)
    is_letter, is_digit = (first_bytes | 32) - ord("a") < 26, first_bytes - ord("0") < 10
    is_other = ~(is_letter | is_digit)
    name_bytes = np.array([ord(name[:1] or " ") for name in table.column_names])[:, None]
    rows = np.flatnonzero(
        ((is_letter.sum(0) <= 1) & is_other.any(0))  # a total or a footer
        | ~is_digit.any(0)  # units
        | (2 * (is_other | (first_bytes == name_bytes)).sum(0) > width)  # a header
    )
    if not len(rows):
        return rows
    # Arrow compiles the pattern in every call, so each call matches the cells of all columns.
    cells = cells.take((np.arange(width)[:, None] * first_bytes.shape[1] + rows).ravel())
    is_marker = pc.match_substring_regex(cells, rf"(?i)^\s*(?:{_TOTAL}|{_UNIT}|{_FOOTER})\s*$")
    is_marker = is_marker.to_numpy(False).reshape(width, -1)
    is_blank = pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy().reshape(width, -1) == 0
    names = pa.array(table.column_names, cells.type).take(np.repeat(np.arange(width), len(rows)))
    has_name = pc.equal(cells, names).to_numpy(False).reshape(width, -1).any(0)
    # A total or a footer has a blank cell, and a row of units has only markers.
    return start + rows[has_name | (is_marker.any(0) & (is_blank.any(0) | is_marker.all(0)))]
