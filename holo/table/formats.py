"""Infer whether a column holds text, numbers or dates, and in which format."""

import re
from dataclasses import asdict, dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.table.dates import (
    DATETIME_PATTERN,
    DateFormat,
    infer_date_format,
    infer_first_year,
    parse_date_format,
)
from holo.table.numbers import (
    FORMATTED_NUMBER_PATTERN,
    NUMERIC_IDENTIFIER_PATTERN,
    NumberFormat,
    infer_number_format,
    parse_plain_numbers,
)
from holo.table.strings import MISSING_VALUE_PATTERN, get_first_bytes, match_pattern, normalize_full_width

FORMAT_SAMPLE_SIZE = 1000  # cells per column from which the format is inferred
MIN_PARSED_FRACTION = 0.6  # of the sample, for a column to be typed as number or date
MAX_IDENTIFIER_FRACTION = 0.02  # of the sample; with more cells like 007, the column is text


@dataclass(frozen=True)
class ValueFormat(NumberFormat, DateFormat):
    """The format of one column. All fields are JSON values, so that a model file can store them."""

    kind: str = "text"  # text, number or date

    def parse_values(self, texts: pa.Array) -> np.ndarray:
        """Parse `texts` as numbers, or as days since 1970 in a date column. Unparsable texts give NaN."""
        texts = normalize_full_width(texts)
        if self.kind == "date":
            return self.parse_dates(texts)
        return self.parse_numbers(texts) if self.kind == "number" else parse_plain_numbers(texts)

    def format_values(self, numbers: np.ndarray) -> np.ndarray:
        """Format `numbers` as this column does. NaN gives the empty text."""
        format_value = self.format_date if self.kind == "date" else self.format_number
        distinct, inverse = np.unique(np.asarray(numbers, float), return_inverse=True)
        return np.array([format_value(number) if np.isfinite(number) else "" for number in distinct], object)[
            inverse
        ]


def infer_value_format(cells: pa.Array, kind: str | None = None) -> ValueFormat:
    """Infer the format of a column from a sample of its `cells`.

    `kind` fixes the type (`text`, `number`, `date`) or also the format (`number:,`, `date:%d/%m/%Y`).
    A date format may end in the first year that two digits stand for (`date:%d/%m/%y@1930`, `date:@1930`).
    """
    sample = normalize_full_width(_sample_cells(cells))
    if kind is not None:
        return _infer_format_of_kind(sample, kind)
    if not _is_mostly_true(match_pattern(sample, r".*\d.*")):
        return ValueFormat()
    if (
        _is_mostly_true(match_pattern(sample, FORMATTED_NUMBER_PATTERN))
        and match_pattern(sample, NUMERIC_IDENTIFIER_PATTERN).mean() <= MAX_IDENTIFIER_FRACTION
    ):
        value_format = _infer_format_of_kind(sample, "number")
        if _is_mostly_true(np.isfinite(value_format.parse_values(sample))):
            return value_format
    if _is_mostly_true(match_pattern(sample, DATETIME_PATTERN)):
        value_format = _infer_format_of_kind(sample, "date")
        if _is_mostly_true(np.isfinite(value_format.parse_values(sample))):
            return value_format
    return ValueFormat()


def _infer_format_of_kind(sample: pa.Array, kind: str) -> ValueFormat:
    type_name, _, format_spec = kind.partition(":")
    if kind == "text":
        return ValueFormat()
    if type_name == "number" and format_spec in ("", ".", ","):
        return ValueFormat(kind="number", **asdict(infer_number_format(sample, format_spec)))
    if type_name == "date":
        format_spec, first_year = re.split(r"(?:@(?=[12]\d{3}$)|$)", format_spec, maxsplit=1)
        format_spec = format_spec or (
            "%Y%m%d" if _is_mostly_true(match_pattern(sample, r"[12]\d{7}")) else ""
        )
        date_format = parse_date_format(format_spec) if format_spec else infer_date_format(sample)
        date_format = replace(
            date_format, first_year=int(first_year or infer_first_year(sample, date_format))
        )
        return ValueFormat(kind="date", **asdict(date_format))
    raise InputError(
        f"{kind!r} is not a column type. Choose text, number or date, or add a format, "
        "as in 'number:,' for decimal commas or 'date:%d/%m/%Y'."
    )


def drop_missing_cells(cells: pa.Array) -> pa.Array:
    """Return the cells that are neither blank nor a missing-value marker, trimmed and dictionary-encoded."""
    encoded = cells.dictionary_encode()
    trimmed = pc.utf8_trim_whitespace(encoded.dictionary)
    is_missing = get_first_bytes(trimmed.cast(pa.large_string())) - ord("0") > 9  # no marker has a digit
    is_missing[is_missing] = match_pattern(trimmed.filter(is_missing), f"(?i:{MISSING_VALUE_PATTERN})?")
    indices = encoded.indices
    present_indices = indices.filter(~is_missing[indices.to_numpy()]) if is_missing.any() else indices
    return pa.DictionaryArray.from_arrays(present_indices, trimmed, safe=False)


def get_sample_indices(count: int) -> np.ndarray:
    """Return the indices, among `count` non-missing cells, of the sample for format inference."""
    if count <= FORMAT_SAMPLE_SIZE:
        return np.arange(count)
    return np.random.default_rng(0).choice(count, FORMAT_SAMPLE_SIZE, replace=False)


def _sample_cells(cells: pa.Array) -> pa.Array:
    present_cells = drop_missing_cells(cells)
    return present_cells.take(get_sample_indices(len(present_cells))).dictionary_decode()


def _is_mostly_true(mask: np.ndarray) -> bool:
    return bool(len(mask) and mask.mean() >= MIN_PARSED_FRACTION)
