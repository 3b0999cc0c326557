"""Convert typed values to one canonical text, whatever their source, and back where that is lossless."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

TEXT_TYPE = pa.large_string()
SCALAR_TYPES = (str, int, float, Decimal, date, time, timedelta, UUID, np.integer, np.floating, np.bool_)
MAX_EXPONENT = 30  # numbers with a larger absolute exponent keep scientific notation
# Excludes leading zeros: 007 is not the number 7.
CANONICAL_NUMBER_REGEX = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
UNREPRESENTABLE: Any = object()  # sentinel for a text that a type cannot store exactly
ARROW_TYPES = {
    str: TEXT_TYPE,
    bytes: pa.large_binary(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    date: pa.date32(),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
    UUID: pa.uuid(),
}
WIDEST_DECIMAL_TYPE = pa.decimal256(76, 30)
_BATCH_ROWS = 1 << 16
_CONTROL_BYTE_REGEX = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f]")


def is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating | Decimal):
        return bool(value != value)
    return value is None or value is pd.NA or value is pd.NaT


def is_opaque(value: Any) -> bool:
    """Return whether `value` is nested, binary or has no text form. It reads as blank and never changes."""
    if isinstance(value, SCALAR_TYPES) or is_missing(value):
        return False
    if isinstance(value, bytes):
        return _decode_text(value) is None
    has_text_form = type(value).__str__ is not object.__str__
    return isinstance(value, Collection) or not has_text_form


def _decode_text(content: bytes) -> str | None:
    """Return the text that a binary value stores, as Hive and Impala write strings, or None."""
    with suppress(UnicodeDecodeError):
        return None if _CONTROL_BYTE_REGEX.search(content) else content.decode()
    return None


def is_binary_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def has_scalar_type(arrow_type: pa.DataType) -> bool:
    """Return whether every value of `arrow_type` is missing or one of `SCALAR_TYPES`."""
    types = pa.types
    return (
        is_text_type(arrow_type)
        or arrow_type in (pa.uuid(), pa.null())
        or types.is_decimal(arrow_type)
        or (types.is_primitive(arrow_type) and not types.is_interval(arrow_type))
    )


def is_text_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def to_non_view_type(arrow_type: pa.DataType) -> pa.DataType:
    """Replace a view type, for which Arrow has no `take` or `filter` kernel, with the large type."""
    return (
        TEXT_TYPE
        if arrow_type == pa.string_view()
        else pa.large_binary()
        if arrow_type == pa.binary_view()
        else arrow_type
    )


def value_to_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value) or is_opaque(value):
        return ""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating | Decimal):
        return normalize_number_text(str(value))
    if isinstance(value, timedelta):
        return normalize_number_text(str(value / timedelta(seconds=1)))
    if isinstance(value, datetime) and value.tzinfo:
        return _trim_fraction(value.astimezone(UTC).replace(tzinfo=None).isoformat()) + "Z"
    if isinstance(value, datetime | time) and not value.tzinfo:
        return _trim_fraction(value.isoformat()).removesuffix("T00:00:00")
    return str(value)


def normalize_number_text(text: str) -> str:
    """Remove redundant zeros and, up to `MAX_EXPONENT`, the exponent."""
    number = Decimal(text)
    if not number.is_finite() or abs(number.adjusted()) > MAX_EXPONENT:
        return str(float(number))
    return _trim_fraction(f"{number:f}") if number else "0"


def values_to_texts(values: Sequence[Any] | np.ndarray) -> pa.Array:
    """Convert Python objects, which may be of mixed types, to their canonical texts."""
    texts = [value if type(value) is str else value_to_text(value) for value in values]
    try:
        return pa.array(texts, TEXT_TYPE)
    except UnicodeEncodeError:  # an unpaired surrogate
        return pa.array([text.encode(errors="replace") for text in texts], TEXT_TYPE)


def column_to_texts(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Apply the equivalent of `value_to_text` to each cell of an Arrow column."""
    if isinstance(column, pa.ChunkedArray):
        if column.num_chunks != 1:
            return pa.chunked_array(map(column_to_texts, column.chunks), TEXT_TYPE).combine_chunks()
        column = column.chunk(0)
    texts = column if column.type == TEXT_TYPE else _to_nullable_texts(column)
    return texts.fill_null("") if texts.null_count else texts


def _to_nullable_texts(column: pa.Array) -> pa.Array:
    arrow_type, types = column.type, pa.types
    if types.is_dictionary(arrow_type):
        return _to_nullable_texts(column.dictionary).take(column.indices)
    if (
        is_text_type(arrow_type)
        or types.is_integer(arrow_type)
        or types.is_boolean(arrow_type)
        or types.is_date(arrow_type)
    ):
        return column.cast(TEXT_TYPE)
    if types.is_floating(arrow_type) or types.is_decimal(arrow_type):
        return _format_distinct_values(_format_numbers, column)
    if types.is_timestamp(arrow_type) or types.is_time(arrow_type):
        return _format_distinct_values(_format_timestamps, column)
    if types.is_nested(arrow_type) or types.is_null(arrow_type):
        return pa.nulls(len(column), TEXT_TYPE)
    if is_binary_type(arrow_type):
        encoded = column.cast(pa.large_binary()).dictionary_encode()
        return values_to_texts(encoded.dictionary.to_pylist()).take(encoded.indices)
    if isinstance(arrow_type, pa.ExtensionType) and arrow_type.extension_name.startswith("pandas."):
        return values_to_texts(list(column.to_pandas()))  # a Period or an Interval
    return values_to_texts(column.to_pylist())


def _format_distinct_values(format_values: Callable[[pa.Array], pa.Array], column: pa.Array) -> pa.Array:
    encoded = column.view(pa.binary(column.type.byte_width)).dictionary_encode()  # not every type is hashable
    return format_values(encoded.dictionary.view(column.type)).take(encoded.indices)


def _format_numbers(column: pa.Array) -> pa.Array:
    texts = pc.replace_substring_regex(column.cast(TEXT_TYPE), r"^-?nan$|\.0*$|(\.\d*[1-9])0+$", r"\1")
    needs_normalization = pc.match_substring_regex(texts, "[eE]|^-0$").fill_null(False)
    normalized = pa.array(
        map(normalize_number_text, texts.filter(needs_normalization).to_pylist()), TEXT_TYPE
    )
    return pc.replace_with_mask(texts, needs_normalization, normalized)


def _format_timestamps(column: pa.Array) -> pa.Array:
    has_time_zone = bool(getattr(column.type, "tz", None))
    texts = (column.cast(pa.timestamp(column.type.unit)) if has_time_zone else column).cast(TEXT_TYPE)
    texts = pc.replace_substring(pc.replace_substring_regex(texts, r"\.0*$|(\.\d*[1-9])0+$", r"\1"), " ", "T")
    return pc.replace_substring_regex(texts, *((r"(.)$", r"\1Z") if has_time_zone else ("T00:00:00$", "")))


def _trim_fraction(text: str) -> str:
    return text.rstrip("0").rstrip(".") if "." in text else text


@lru_cache(maxsize=65_536)
def parse_typed_value(text: str, arrow_type: pa.DataType) -> Any:
    """Parse `text` as `arrow_type`. Return None if it is empty, and `UNREPRESENTABLE` if that is lossy."""
    if not text or is_text_type(arrow_type):
        return text or None
    with suppress(ValueError, ArithmeticError, pa.ArrowException):
        return _parse_losslessly(text, arrow_type)
    return UNREPRESENTABLE


def _parse_losslessly(text: str, arrow_type: pa.DataType) -> Any:
    types = pa.types
    if types.is_timestamp(arrow_type):  # the cast raises if it would drop a time zone or a fraction
        return pa.scalar(text).cast(arrow_type).as_py()
    if is_binary_type(arrow_type):
        return text.encode()
    if types.is_time(arrow_type):
        cell = pa.array([time.fromisoformat(text)], arrow_type)
    elif arrow_type == pa.uuid():
        return UUID(text) if str(UUID(text)) == text else UNREPRESENTABLE
    elif types.is_date(arrow_type) or types.is_boolean(arrow_type):
        cell = pa.array([text]).cast(arrow_type)
    elif types.is_duration(arrow_type) and CANONICAL_NUMBER_REGEX.fullmatch(text):
        cell = pa.array([timedelta(seconds=float(text))], arrow_type)
    elif (
        types.is_primitive(arrow_type) or types.is_decimal(arrow_type)
    ) and CANONICAL_NUMBER_REGEX.fullmatch(text):
        text = normalize_number_text(text)
        cell = pa.array([text]).cast(arrow_type)
    else:
        return UNREPRESENTABLE
    if column_to_texts(cell)[0].as_py() != text:
        return UNREPRESENTABLE
    return Decimal(text) if types.is_decimal(arrow_type) else cell[0].as_py()


def _is_replaceable(value: Any) -> bool:
    """Return False for an opaque value, and for an object that cannot be built from its text."""
    return is_missing(value) or (isinstance(value, (*SCALAR_TYPES, bytes)) and not is_opaque(value))


def infer_arrow_type(value: Any) -> pa.DataType | None:
    """Return the Arrow type of a Python value, or None if it is missing or cannot be replaced."""
    if is_missing(value) or not _is_replaceable(value):
        return None
    if isinstance(value, datetime):
        return pa.timestamp("us", "UTC" if value.tzinfo else None)
    python_value = value.item() if isinstance(value, np.generic) else value
    return next(
        (
            arrow_type
            for python_type, arrow_type in ARROW_TYPES.items()
            if isinstance(python_value, python_type)
        ),
        WIDEST_DECIMAL_TYPE,
    )


class UntypedColumn:
    """Python values with no declared type. A new value takes the most frequent type that can store it.

    With `allow_floats`, a column of integers also accepts floats, for formats with one number type.
    """

    def __init__(self, values: Any, *, allow_floats: bool = False) -> None:
        self.values = values
        counts = Counter(filter(None, map(infer_arrow_type, values)))
        is_empty = not counts and all(map(is_missing, values))
        self.observed_types = [arrow_type for arrow_type, _ in counts.most_common()] + [TEXT_TYPE] * is_empty
        if allow_floats and pa.int64() in self.observed_types:
            self.observed_types.insert(self.observed_types.index(pa.int64()) + 1, pa.float64())

    def parse_value(self, row: int, text: str) -> Any:
        """Return the value to store in `row` for `text`, or `UNREPRESENTABLE`."""
        if not _is_replaceable(self.values[row]):
            return UNREPRESENTABLE
        candidates = (parse_typed_value(text, arrow_type) for arrow_type in self.observed_types)
        return next((value for value in candidates if value is not UNREPRESENTABLE), UNREPRESENTABLE)


def can_field_store(field: pa.Field, text: str) -> bool:
    value_type = get_value_type(field.type)
    if not (has_scalar_type(value_type) or is_binary_type(value_type)):
        return False
    if not text and not field.nullable:
        return is_text_type(field.type)
    return parse_typed_value(text, value_type) is not UNREPRESENTABLE


def replace_column_cells(
    column: pa.ChunkedArray, field: pa.Field, texts: Mapping[int, str]
) -> pa.ChunkedArray:
    """Return a copy of `column` in its own type, with `texts`, which maps ascending rows to new texts."""
    arrow_type = get_value_type(field.type)
    arrow_type = TEXT_TYPE if is_text_type(arrow_type) else to_non_view_type(arrow_type)
    empty_value = None if field.nullable else ""
    rows = np.fromiter(texts, int)
    new_values = pa.array(
        [parse_typed_value(text, arrow_type) if text else empty_value for text in texts.values()], arrow_type
    )
    if pa.types.is_dictionary(field.type):
        return _replace_dictionary_cells(column, rows, new_values)
    # In batches, because one array of `string` holds at most 2 GB.
    chunks, start = [], 0
    for batch in pa.table({"": column}).to_batches(_BATCH_ROWS):
        chunk, edit_range = batch[0], slice(*rows.searchsorted([start, start + len(batch)]))
        if len(rows[edit_range]):
            chunk = _replace_rows(
                chunk.cast(arrow_type), rows[edit_range] - start, new_values[edit_range]
            ).cast(field.type)
        chunks.append(chunk)
        start += len(batch)
    return pa.chunked_array(chunks, field.type)


def _replace_dictionary_cells(
    column: pa.ChunkedArray, rows: np.ndarray, new_values: pa.Array
) -> pa.ChunkedArray:
    arrow_type = column.type
    wide_type = pa.dictionary(pa.int64(), arrow_type.value_type, arrow_type.ordered)
    unified = column.cast(wide_type).combine_chunks()
    old_values = unified.dictionary.cast(new_values.type)
    merged = pa.concat_arrays([old_values, new_values]).dictionary_encode()
    old_indices = merged.indices[: len(old_values)].take(unified.indices)
    indices = _replace_rows(old_indices, rows, merged.indices[len(old_values) :])
    return pa.chunked_array(
        _encode_dictionary_chunks(indices, merged.dictionary.cast(arrow_type.value_type), arrow_type),
        arrow_type,
    )


def _encode_dictionary_chunks(
    indices: pa.Array, values: pa.Array, arrow_type: pa.DictionaryType
) -> Iterator[pa.Array]:
    """Yield one array, or several if `values` overflow the index type, as those of several row groups can."""
    if len(values) > get_dictionary_capacity(arrow_type):
        used_indices = indices.drop_null().unique().sort()
        indices, values = pc.index_in(indices, used_indices), values.take(used_indices)
    if len(values) > get_dictionary_capacity(arrow_type):
        for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
            yield from _encode_dictionary_chunks(half, values, arrow_type)
    else:
        yield pa.DictionaryArray.from_arrays(
            indices.cast(arrow_type.index_type), values, ordered=arrow_type.ordered
        )


def collect_dictionary_values(column: pa.ChunkedArray) -> pa.Array:
    """Return the distinct values in the dictionaries of all chunks of `column`."""
    value_type = to_non_view_type(column.type.value_type)
    return pa.chunked_array(
        [chunk.dictionary.cast(value_type) for chunk in column.chunks], value_type
    ).unique()


def has_dictionary_overflow(column: pa.ChunkedArray) -> bool:
    """Return whether the chunks of `column` have more categories together than its index type can number."""
    is_dictionary = pa.types.is_dictionary(column.type)
    return is_dictionary and len(collect_dictionary_values(column)) > get_dictionary_capacity(column.type)


def get_dictionary_capacity(arrow_type: pa.DictionaryType) -> int:
    """Return the largest dictionary that every reader accepts for the index type."""
    return 2 ** (arrow_type.index_type.bit_width - pa.types.is_signed_integer(arrow_type.index_type)) - 1


def get_value_type(arrow_type: pa.DataType) -> pa.DataType:
    return arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type


def _replace_rows(column: pa.Array, rows: np.ndarray, new_values: pa.Array) -> pa.Array:
    indices = np.arange(len(column))
    indices[rows] = len(column) + np.arange(len(new_values))
    return pa.concat_arrays([column, new_values]).take(indices)


def to_arrow_array(values: list[Any]) -> pa.Array:
    """Convert `values` to their common Arrow type, or to text if they have none."""
    with suppress(pa.ArrowException, TypeError, OverflowError):
        column = pa.array(values)
        if "struct" not in str(column.type) and (column.type != pa.binary() or str not in map(type, values)):
            return column
    return pa.array(map(serialize_value, values))


def serialize_value(value: Any) -> str | None:
    """Convert any value to text, including a nested or binary one. None stays None."""
    if not is_opaque(value):
        return None if value is None else value_to_text(value)
    if isinstance(value, bytes):
        return value.hex()
    value = value.tolist() if isinstance(value, np.ndarray) else value  # NumPy would abridge a long one
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)
