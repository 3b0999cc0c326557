"""Undo what a spreadsheet does to a label file that it opens and saves.

It drops leading and trailing zeros, rounds long numbers and respells dates. Taken literally, such labels
would teach rewrites that change every correct cell of a column.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.table.chunked_table import ChunkedTable
from holo.table.dates import MONTH_NUMBERS, SECONDS_PER_DAY, SERIAL_NUMBER_OF_EPOCH
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat, infer_value_format
from holo.table.source_table import CellOrigin
from holo.table.strings import match_pattern
from holo.table.table import Table

DAYS_PER_CENTURY = (36_524, 36_525)
MIN_ROUNDED_LENGTH = 11  # characters; the General format rounds a number that is longer
_GENERAL_NUMBER_REGEX = re.compile(r"-?(0|[1-9]\d*)([.,]\d*[1-9])?|-?\d([.,]\d+)?E[-+]\d\d\d?", re.ASCII)
_SPREADSHEET_DATE_REGEX = re.compile(
    r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|(\d\d?[-.] ?)?[^\W\d]{3,4}\.?([- ]\d{2,4})?)?"
    r"([ T]?\d\d?:\d\d(:\d\d(\.\d+)?)?(\s?[AP]M)?)?"
)
_PARTIAL_DATE_REGEX = re.compile(r"\d{1,4}[-/.]\d{1,4}|[^\W\d]{3,9}[- ]?\d{1,4}|\d\d?[- ]?[^\W\d]{3,9}")
_SERIAL_NUMBER_REGEX = re.compile(r"[1-6][0-9]{4}(\.[0-9]+)?")  # of a date from 1927 to 2091
_ZERO_OR_PLUS_PREFIX_REGEX = re.compile(r"0\d|\+")  # a spreadsheet never adds these
_NUMBER_BODY_PATTERN = r"[-+−()\d.,'’\s]|(?<=\d)[eE](?=[-+]?\d)"


@dataclass(frozen=True)
class _Label:
    """A label's text and the cell that it labels. Numbers and dates are NaN if the text is none."""

    observed: str
    text: str
    is_typed: bool
    observed_number: float
    number: float  # with the column's decimal mark, or else with the other one
    observed_days: tuple[float, ...]  # with the column's order of day and month, and with the other one
    days: tuple[float, ...]
    is_observed_conventional: bool  # it has the column's format
    is_conventional: bool


class ColumnRestorer:
    """Restores the label `texts` for the column `name` of `table`, which gives the format that they had."""

    def __init__(self, table: ChunkedTable, name: str, texts: np.ndarray) -> None:
        self.table, self.name, self.texts = table, name, texts
        [self.sampled_cells] = table.sample_format_cells([name])
        self.value_format = infer_value_format(self.sampled_cells)

    def restore_labels(self, observed: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Return the text that each label had before it was saved, or None for a date that is ambiguous.

        A label that differs from its `observed` cell only by reformatting becomes that cell. Any other takes
        the column's format. All arrays have shape `[labels]`.
        """
        keys = list(zip(observed, self.texts, origins == CellOrigin.TYPED, strict=True))
        labels = self._parse_labels(list(dict.fromkeys(keys)))
        order_index = self._infer_order_index(labels)
        restored = {
            (label.observed, label.text, label.is_typed): label.observed
            if self._is_reformatted(label, order_index)
            else self._restore_correction(label, order_index)
            for label in labels
        }
        return np.array([restored[key] for key in keys], object)

    def _parse_labels(self, keys: list[tuple[str, str, bool]]) -> list[_Label]:
        observed, texts, is_typed = zip(*keys, strict=True)
        observed_array, text_array = (pa.array(values, TEXT_TYPE) for values in (observed, texts))
        own_format = self.value_format
        formats = (
            own_format,
            replace(
                own_format,
                decimal_mark="," if own_format.decimal_mark == "." else ".",
                date_order="mdy" if own_format.date_order == "dmy" else "dmy",
            ),
        )
        numbers, other_numbers = (value_format.parse_numbers(text_array) for value_format in formats)
        columns = (
            own_format.parse_numbers(observed_array),
            np.where(
                np.isnan(numbers) | (np.array(is_typed) & (own_format.decimal_mark == ",")),
                other_numbers,
                numbers,
            ),
            zip(*(value_format.parse_dates(observed_array) for value_format in formats), strict=True),
            zip(*(value_format.parse_dates(text_array) for value_format in formats), strict=True),
            *(_is_conventional(values, own_format) for values in (observed_array, text_array)),
        )
        return list(map(_Label, observed, texts, is_typed, *columns))

    def _infer_order_index(self, labels: list[_Label]) -> int | None:
        """Return the index in `_Label.days` of the order in which the labels were saved, if they show it."""
        if self._has_ordered_dates:
            return None  # a spreadsheet of the other order converts some of these dates and skips the rest
        votes = Counter(
            index
            for label in labels
            for index in (0, 1)
            if np.isfinite(label.days[index]) and label.days[0] != label.days[1]
            if np.isnan(label.days[1 - index]) or label.days[index] // 1 == label.observed_days[0] // 1
        )
        return votes.most_common(1)[0][0] if votes else None

    def _is_reformatted(self, label: _Label, order_index: int | None) -> bool:
        observed, text = label.observed.strip(), label.text.strip()
        if _is_misdecoded(label.observed, label.text) or _is_evaluated(observed, text):
            return True
        if text in ("TRUE", "FALSE", "true", "false") and text.lower() == observed.lower():
            return (label.is_typed or text.isupper()) and self._count(label.text) <= self._count(
                label.observed
            )
        if not label.is_conventional:
            return _is_same_number(label) or _is_same_date(label, order_index)
        if label.is_observed_conventional:
            return label.is_typed and _is_same_number(label)
        # The label gives the cell the column's format. Zeros may still matter, as in 007 or version 1.10.
        zeros_pattern = "0*{}" if self.value_format.max_decimals == 0 else "0*{}[.,]?0*"
        return bool(re.fullmatch(zeros_pattern.format(re.escape(text)), label.observed)) and _is_same_number(
            label
        )

    def _restore_correction(self, label: _Label, order_index: int | None) -> str | None:
        text, value_format = label.text, self.value_format
        if label.is_conventional or not text:
            return text
        if text.lower() in ("true", "false") and (label.is_typed or text.isupper()):
            return max((text, text.lower(), text.title(), text.upper()), key=self._count)
        if value_format.kind == "text" and (integer := re.fullmatch(r"(0|[1-9][0-9]*)(\.0)?", text)):
            restored = self._restore_leading_zeros(integer[1])
            return restored if restored != integer[1] else text
        if value_format.kind == "number" and not _ZERO_OR_PLUS_PREFIX_REGEX.match(text):
            return self._restore_number(label)
        return self._restore_date(label, order_index) if value_format.kind == "date" else text

    def _restore_number(self, label: _Label) -> str:
        value_format, symbol = self.value_format, _extract_symbol(label.text)
        column_symbol = _extract_symbol(value_format.prefix + value_format.suffix)
        # A CSV export keeps a currency or percent sign, so the user removed it.
        if not np.isfinite(label.number) or (symbol != column_symbol and (symbol or not label.is_typed)):
            return label.text
        number = float(Decimal(str(label.number)) * (100 if column_symbol == "%" and not symbol else 1))
        restored = value_format.format_number(number)
        is_exact = value_format.parse_numbers(pa.array([restored], TEXT_TYPE))[0] == number
        return restored if is_exact else label.text

    def _restore_leading_zeros(self, digits: str) -> str:
        """Return the code that the column has for `digits`, or else pad them to its codes' common width."""
        if matches := self._padded_codes.get(digits.lstrip("0")):
            return min(matches, key=len)
        codes = self.sampled_cells.filter(match_pattern(self.sampled_cells, r"\d+")).unique()
        widths, is_padded = pc.utf8_length(codes).to_numpy(), match_pattern(codes, r"0\d+")
        if not is_padded.any():
            return digits
        width = np.bincount(widths[is_padded]).argmax()
        return digits.zfill(width) if (widths == width).sum() > (widths < width).sum() else digits

    def _restore_date(self, label: _Label, order_index: int | None) -> str | None:
        days = [value for value in dict.fromkeys(label.days) if np.isfinite(value)]
        if _SERIAL_NUMBER_REGEX.fullmatch(label.text):
            days = [float(label.text) - SERIAL_NUMBER_OF_EPOCH]
        if not days:
            return label.text
        if len(days) > 1 and order_index is None and not self._has_ordered_dates:
            return None
        value = days[order_index or 0] if len(days) > 1 else days[0]
        restored = self.value_format.format_date(value)
        [parsed_value] = self.value_format.parse_dates(pa.array([restored], TEXT_TYPE))
        return restored if abs(parsed_value - value) * SECONDS_PER_DAY < 1e-3 else label.text

    @property
    def _has_ordered_dates(self) -> bool:
        """Whether the column's dates start with the day and month as numbers, in either order."""
        return bool(re.match("%-?[dm].%-?[dm]", self.value_format.date_format))

    @cached_property
    def _variant_counts(self) -> dict[str, int]:
        """The counts of the column's booleans, and of its codes that a label gives without leading zeros."""
        name = self.name
        integers = pa.array([text.removesuffix(".0").lstrip("0") for text in self.texts], TEXT_TYPE)

        def select_variants(table: Table) -> Table:
            cells = table.get_column(name)
            is_labelled = pc.is_in(pc.utf8_ltrim(cells, "0"), integers).to_numpy(False)
            is_boolean = match_pattern(pc.utf8_trim_whitespace(cells), "(?i:true|false)")
            return Table((name,), (cells.filter(is_boolean | (is_labelled & match_pattern(cells, r"\d+"))),))

        variants, counts = self.table.count_rows(select_variants)
        return dict(zip(variants.columns[0].to_pylist(), counts.tolist(), strict=True))

    @cached_property
    def _padded_codes(self) -> dict[str, list[str]]:
        """The keys of `_variant_counts`, by their text without leading zeros."""
        codes = defaultdict(list)
        for text in self._variant_counts:
            codes[text.lstrip("0")].append(text)
        return codes

    def _count(self, text: str) -> int:
        return self._variant_counts.get(text, 0)


def _is_conventional(texts: pa.Array, value_format: ValueFormat) -> np.ndarray:
    if value_format.kind == "text":
        return np.zeros(len(texts), bool)
    formatted = value_format.format_values(value_format.parse_values(texts))
    return (formatted == texts.to_numpy(zero_copy_only=False)) & (formatted != "")


def _is_same_number(label: _Label) -> bool:
    observed, text = label.observed.strip(), label.text.strip()
    observed_symbol, symbol = _extract_symbol(observed), _extract_symbol(text)
    if _ZERO_OR_PLUS_PREFIX_REGEX.match(text) or (
        symbol != observed_symbol and (symbol or not label.is_typed)
    ):
        return False
    number = label.observed_number / (100 if observed_symbol == "%" and not symbol else 1)
    if not (np.isfinite(number) and np.isfinite(label.number)):
        return False
    if not _GENERAL_NUMBER_REGEX.fullmatch(text) or re.fullmatch(r"-?\d{1,3}[.,]\d{3}", text):
        return f"{number:.15g}" == f"{label.number:.15g}"
    shown = Decimal(text.replace(",", "."))
    if "E" in text or (len(observed) > len(text) >= MIN_ROUNDED_LENGTH and shown != int(shown)):
        return abs(Decimal(number) - shown) <= Decimal(1).scaleb(int(shown.as_tuple().exponent)) / 2
    if re.fullmatch(r"\+?\d{16,}", observed) and text.isdigit():  # digits after the 15th become zeros
        digits = observed.lstrip("+0")
        rounded_forms = (f"{Decimal(rounded):f}" for rounded in (f"{number:.15g}", str(float(number))))
        return text in (digits, digits[:15].ljust(len(digits), "0"), *rounded_forms)
    return f"{number:.15g}" == f"{float(shown):.15g}"


def _extract_symbol(text: str) -> str:
    """Return the currency, percent sign or other text around a number."""
    return re.sub(_NUMBER_BODY_PATTERN, "", text)


def _is_same_date(label: _Label, order_index: int | None) -> bool:
    observed, text = label.observed.strip(), label.text.strip()
    if _SERIAL_NUMBER_REGEX.fullmatch(text):
        return any(abs(float(text) - SERIAL_NUMBER_OF_EPOCH - days) < 1e-4 for days in label.observed_days)
    if re.fullmatch(r"\d\d:\d\d\.\d", text):  # the format that Excel gives a time with fractional seconds
        return bool(re.search(rf"\d:{text[:3]}\d\d\.\d", observed))
    is_spreadsheet_date = bool(text and _SPREADSHEET_DATE_REGEX.fullmatch(text))
    if not (is_spreadsheet_date or label.is_observed_conventional):
        return False
    if is_spreadsheet_date and _PARTIAL_DATE_REGEX.fullmatch(observed):
        observed_parts = _extract_date_parts(observed)  # 1-2 and MARCH1 become 2-Jan and 1-Mar
        return observed_parts.total() == 2 and not observed_parts - _extract_date_parts(text)
    has_short_year = not all(re.search(r"\d{4}", value) for value in (observed, text))
    max_seconds = 60 if text.count(":") == 1 else 1
    return any(
        -1 < (observed_days - days + offset) * SECONDS_PER_DAY < max_seconds - 1e-3
        for observed_days in label.observed_days
        for days in (label.days if order_index is None else [label.days[order_index]])
        for offset in (
            0,
            *[sign * length for length in DAYS_PER_CENTURY for sign in (1, -1)] * has_short_year,
        )
    )


def _extract_date_parts(text: str) -> Counter[int]:
    """Count the numbers and months in `text`, with years as two digits."""
    words = re.findall(r"\d+|[^\W\d]+", text.lower())
    return Counter(
        int(word) % 100 if word.isdigit() else MONTH_NUMBERS[word]
        for word in words
        if word.isdigit() or word in MONTH_NUMBERS
    )


def _is_evaluated(observed: str, text: str) -> bool:
    """Return whether `observed` ran as a formula, and `text` is its error or result."""
    is_error = bool(re.fullmatch(r"#[\w/]+[?!]", text))
    is_result = observed.startswith("=") and bool(_GENERAL_NUMBER_REGEX.fullmatch(text))
    return observed.startswith(("=", "+", "-", "@")) and (is_error or is_result)


def _is_misdecoded(observed: str, text: str) -> bool:
    """Return whether `text` is `observed` opened in the wrong encoding, or saved in one that lacks it."""
    if observed.isascii():
        return False
    is_replaced = len(observed) == len(text) and all(
        old == new or (new == "?" and not old.isascii()) for old, new in zip(observed, text, strict=True)
    )
    return is_replaced or text in (
        observed.encode().decode(name, "replace") for name in ("cp1252", "mac_roman")
    )
