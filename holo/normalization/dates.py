"""Dates that are written in another format than their column's."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.values import NO_FINDINGS, ColumnValues, build_findings, combine_findings
from holo.table.dates import SERIAL_NUMBER_OF_EPOCH, TIME_PATTERN
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat
from holo.table.strings import match_pattern, parse_floats

_TIME_SUFFIX = "(?:(?:T|,? +)" + re.sub(r"\?P<\w+>", "?:", TIME_PATTERN) + ")?"
_DIRECTIVE_PATTERNS = {
    **dict.fromkeys(("%m", "%d", "%y"), r"\d\d"),
    **dict.fromkeys(("%-m", "%-d"), r"[1-9]\d?"),
    **dict.fromkeys(("%a", "%A"), "[A-Z][a-z]+"),
    "%Y": r"\d{4}",
}


@dataclass(frozen=True)
class DateConvention:
    """The format of the date part of a column's values. A time of day is left as it is written."""

    value_format: ValueFormat
    min_day: float  # in days since 1970, as is `max_day`
    max_day: float
    # The separators with which the column's other numeric dates show their own order, such as {"/": "mdy"}.
    orders_by_separator: dict[str, str]

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        if values.value_format.kind != "date" or not np.isfinite(values.numbers).any():
            return None
        date_format = re.sub(r"(?:T|,?\s*)%-?[HI].*", "", values.value_format.date_format)
        if not all(re.search(f"%-?[{letters}]", date_format) for letters in ("d", "mB", "yY")):
            return None
        low, high = values.compute_quantiles(values.numbers, [0.01, 0.99])
        margin = params.date_range_margin * (high - low) + 31
        convention = cls(
            replace(values.value_format, date_format=date_format), low - margin, high + margin, {}
        )
        is_conforming = convention._match_format(values.texts)
        if values.compute_fraction(is_conforming) <= 1 / 3:
            return None
        dates, orders = convention._split_times(values.texts.filter(~is_conforming))[0], {}
        is_month_first, is_day_first = map(np.isfinite, convention._parse_both_orders(dates))
        for separator in "/-.":
            has_separator = match_pattern(dates, rf"\d\d?\{separator}.*")
            evidence = {"mdy": is_month_first & ~is_day_first, "dmy": is_day_first & ~is_month_first}
            shown = [order for order, mask in evidence.items() if (mask & has_separator).any()]
            if len(shown) == 1 and (evidence[shown[0]] & has_separator).sum() >= params.min_convention_values:
                orders[separator] = shown[0]
        return replace(convention, orders_by_separator=orders)

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        is_conforming = self._match_format(values.texts)
        indices = np.flatnonzero((~is_conforming | np.isnan(values.numbers)) & values.is_present)
        if not len(indices):
            return NO_FINDINGS
        dates, times = self._split_times(values.texts.take(indices))
        month_first, day_first = self._parse_both_orders(dates)
        separators = pc.replace_substring_regex(dates, r"^\d*(.?).*", r"\1").to_numpy(zero_copy_only=False)
        orders = np.array([self.orders_by_separator.get(separator, "") for separator in separators], object)
        prefers_day = np.where(orders == "", self.value_format.date_order == "dmy", orders == "dmy")
        preferred, other = np.where(prefers_day, [day_first, month_first], [month_first, day_first])
        is_ambiguous = np.isfinite(preferred) & np.isfinite(other) & (preferred != other) & (orders == "")
        # Only the padding differs, so the value has the column's order.
        is_own_order = self._match_format(dates, is_padding_free=True)
        is_ambiguous &= ~is_own_order
        is_transposed = np.isnan(values.numbers[indices]) & is_own_order
        days = np.where(np.isfinite(preferred), preferred, other)

        serial_days = parse_floats(dates, match_pattern(dates, r"\d{5}(?:\.0+)?")) - SERIAL_NUMBER_OF_EPOCH
        digits = pc.replace_substring_regex(dates, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
        compact_days = np.where(match_pattern(dates, r"\d{8}"), self.value_format.parse_dates(digits), np.nan)
        has_day = match_pattern(dates, r"(?:[A-Za-z]+,? )?[^\s/.,-]+(?:(?:[\s/.,-]+| de )[^\s/.,-]+){2}")
        has_day &= match_pattern(dates, r".*\d.*\D.*\d.*")
        has_century = match_pattern(dates, r".*\d{4}.*") & has_day
        days = np.fmax(np.where(has_day, days, np.nan), np.fmax(serial_days, compact_days))
        # A short year or a bare number is read only inside the column's range. No century is ever dropped.
        is_readable = np.where(
            has_century, np.isfinite(days), (days >= self.min_day) & (days <= self.max_day)
        )
        if "%y" in self.value_format.date_format:
            is_readable &= ~has_century
        suggestions = self.value_format.format_values(days) + times
        is_readable &= suggestions != values.texts.take(indices).to_numpy(zero_copy_only=False)

        example = self.value_format.format_date(np.floor((self.min_day + self.max_day) / 2))
        return combine_findings(
            *(
                build_findings(indices[selected], "date", reason, probability, suggestions[selected])
                for mask, reason, probability in (
                    (is_transposed, "its day and month are transposed", params.doubtful_probability),
                    (is_ambiguous, "its order of day and month is ambiguous", params.doubtful_probability),
                    (
                        np.isfinite(serial_days),
                        "it is a spreadsheet's day number",
                        params.converted_probability,
                    ),
                    (is_readable, f"the column writes dates like {example}", params.lossless_probability),
                )
                for selected in [mask & is_readable]
            )
        )

    def _match_format(self, texts: pa.Array, is_padding_free: bool = False) -> np.ndarray:
        return match_pattern(texts, self._patterns[is_padding_free] + _TIME_SUFFIX)

    @cached_property
    def _patterns(self) -> list[str]:
        """The pattern of the format, and the same with any padding of its numbers."""
        names = "|".join(map(re.escape, self.value_format.month_names.split()))
        strict = _DIRECTIVE_PATTERNS | {"%B": f"(?:{names})"}
        loose = strict | dict.fromkeys(("%m", "%d", "%-m", "%-d"), r"\d\d?") | {"%Y": r"\d\d(?:\d\d)?"}
        parts = re.findall("%-?.|.", self.value_format.date_format)
        return [
            "".join(patterns.get(part) or re.escape(part) for part in parts) for patterns in (strict, loose)
        ]

    def _split_times(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """Return the date part of each text, and the rest."""
        dates, times = pc.extract_regex(texts, f"^(?P<date>(?s:.*?))(?P<time>{_TIME_SUFFIX})$").flatten()
        return dates.cast(TEXT_TYPE), times.to_numpy(zero_copy_only=False)

    def _parse_both_orders(self, dates: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        month_first, day_first = (
            replace(self.value_format, date_order=order).parse_dates(dates) for order in ("mdy", "dmy")
        )
        return month_first, day_first


@dataclass(frozen=True)
class TimeConvention:
    """A column of times of day, nearly all on either the 12-hour or the 24-hour clock."""

    value_format: ValueFormat

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        if values.value_format.kind != "date" or not re.match("%-?[HI]", values.value_format.date_format):
            return None
        convention = cls(values.value_format)
        return (
            convention
            if values.compute_fraction(~convention._match_other_clock(values))
            >= params.min_convention_fraction
            else None
        )

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        indices = np.flatnonzero(
            self._match_other_clock(values) & (values.numbers < 1) & (values.numbers >= 0)
        )
        days = values.numbers[indices]
        suggestions = self.value_format.format_values(days)
        is_lossless = np.isclose(
            self.value_format.parse_values(pa.array(suggestions, TEXT_TYPE)), days, 0, 1e-9
        )
        # Without AM or PM, a time before 13:00 has two readings on the 12-hour clock.
        is_ambiguous = ("%p" in self.value_format.date_format) & (days >= 1 / 24) & (days < 13 / 24)
        probabilities = np.where(is_ambiguous, params.doubtful_probability, params.lossless_probability)
        reason = f"the column writes times like {self.value_format.format_date(0.75)}"
        return build_findings(indices, "date", reason, probabilities, suggestions)[is_lossless]

    def _match_other_clock(self, values: ColumnValues) -> np.ndarray:
        return values.match_shapes(r".*[AaPp]\.?[Mm].*") != ("%p" in self.value_format.date_format)
