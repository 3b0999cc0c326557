"""Infer, parse and write number formats: separators, currencies, percentages and accounting negatives."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.table.strings import (
    SPACE_CHARACTERS,
    SPACE_PATTERN,
    extract_groups,
    find_most_common,
    get_string_lengths,
    match_pattern,
    parse_floats,
    scatter_by_mask,
)

PLAIN_NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
# Leading zeros, more digits than a float represents exactly, or a phone number.
NUMERIC_IDENTIFIER_PATTERN = r"0\d+|[-+]?\d{16,}|\+\d{7,}"
CURRENCY_PATTERN = (
    r"(?:[A-Z]{0,2}[$£¥₠-₿฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR"
    r"|Rs\.?|Fr\.|kr\.?|zł|Kč|Ft)"
)
FORMATTED_NUMBER_PATTERN = (
    rf"(?P<lead>[-+−(]?)(?P<prefix>(?:{CURRENCY_PATTERN}{SPACE_PATTERN}*)?)(?P<sign>[-−(]?)"
    rf"(?P<body>[.,]?\d(?:[\d.,'’{SPACE_CHARACTERS}]*\d)?\.?)(?P<exponent>(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?P<close>\)?)(?P<suffix>(?:{SPACE_PATTERN}*(?:{CURRENCY_PATTERN}|%))?)(?P<trail>[-)]?)"
)
SIGN_PATTERN = r"|\+|[-−]|\(\)"
THOUSANDS_MARK_BY_DECIMAL_MARK = {".": ",", ",": "."}
MAX_TYPO_FRACTION = 0.05  # fraction of the cells that may contradict a format through typos alone
DECIMAL_COUNT_QUANTILES = (0.1, 0.95)  # of the cells' decimal counts; give min_decimals and max_decimals
DEFAULT_MAX_DECIMALS = 12  # for a column with no numbers to infer it from
SCIENTIFIC_MAX_DECIMALS = 30  # for a column in scientific notation


@dataclass(frozen=True, kw_only=True)
class NumberFormat:
    decimal_mark: str = "."
    thousands_mark: str = ""
    has_indian_grouping: bool = False  # as in 12,34,567
    min_decimals: int = 0
    max_decimals: int = DEFAULT_MAX_DECIMALS
    prefix: str = ""  # a currency
    suffix: str = ""  # a currency or the percent sign
    negative_template: str = "-{}"

    def parse_numbers(self, texts: pa.Array) -> np.ndarray:
        numbers = parse_plain_numbers(texts)
        # With a decimal comma, 1.234 is 1234, although it parses as a plain number.
        needs_format = np.isnan(numbers) | (self.decimal_mark == ",")
        if needs_format.any():
            formatted_numbers = _parse_formatted_numbers(texts.filter(needs_format), self.decimal_mark)
            numbers[needs_format] = np.where(
                np.isfinite(formatted_numbers), formatted_numbers, numbers[needs_format]
            )
        return numbers

    def format_number(self, number: float) -> str:
        digits = np.format_float_positional(abs(number), self.max_decimals, trim="-")
        integer_part, _, fraction = digits.partition(".")
        fraction = fraction.ljust(self.min_decimals, "0")
        grouping_pattern = (
            r"(?<=\d)(?=(\d\d)*\d{3}$)" if self.has_indian_grouping else r"(?<=\d)(?=(\d{3})+$)"
        )
        body = re.sub(grouping_pattern, self.thousands_mark, integer_part) + (
            fraction and self.decimal_mark + fraction
        )
        text = self.prefix + body + self.suffix
        return self.negative_template.format(text) if number < 0 and float(digits) else text


def parse_plain_numbers(texts: pa.Array) -> np.ndarray:
    """Parse the texts that match `PLAIN_NUMBER_PATTERN` and are finite. All others give NaN."""
    trimmed = pc.utf8_trim_whitespace(texts)
    numbers = parse_floats(trimmed, match_pattern(trimmed, PLAIN_NUMBER_PATTERN))
    return np.where(np.isfinite(numbers), numbers, np.nan)


def infer_number_format(cells: pa.Array, decimal_mark: str = "") -> NumberFormat:
    """Infer the most common format of `cells`. An empty `decimal_mark` is inferred too."""
    if not decimal_mark and match_pattern(cells, r"-?\d+").all():
        return NumberFormat(max_decimals=0 if len(cells) else DEFAULT_MAX_DECIMALS)
    _, groups = extract_groups(cells, FORMATTED_NUMBER_PATTERN)
    mark = decimal_mark or _infer_decimal_mark(groups["body"])
    is_valid = match_pattern(groups["body"], _build_body_pattern(mark))
    if not is_valid.any():
        return NumberFormat(decimal_mark=mark)
    groups = {name: group.filter(is_valid) for name, group in groups.items()}
    integer_parts = pc.replace_substring_regex(groups["body"], f"[{mark}].*", "")
    decimal_counts = np.maximum(get_string_lengths(groups["body"]) - get_string_lengths(integer_parts) - 1, 0)
    min_decimals, max_decimals = np.quantile(decimal_counts, DECIMAL_COUNT_QUANTILES, method="nearest")
    long_integer_parts = integer_parts.filter(get_string_lengths(integer_parts) > 3)
    indian_count = match_pattern(long_integer_parts, r".*\D\d\d\D\d{3}").sum()
    western_count = match_pattern(long_integer_parts, r".*\d{3}\D\d{3}").sum()
    is_scientific = get_string_lengths(groups["exponent"]).mean() > MAX_TYPO_FRACTION
    return NumberFormat(
        decimal_mark=mark,
        thousands_mark=find_most_common(
            pc.replace_substring_regex(long_integer_parts, r"^\d*(\D?).*", r"\1")
        ),
        has_indian_grouping=bool(indian_count > western_count),
        min_decimals=int(min_decimals),
        max_decimals=SCIENTIFIC_MAX_DECIMALS if is_scientific else int(max_decimals),
        prefix=find_most_common(groups["prefix"]),
        suffix=find_most_common(groups["suffix"]),
        negative_template={"()": "({})", "−": "−{}"}.get(
            _find_most_common_negative_sign(_join_signs(groups)), "-{}"
        ),
    )


def _build_body_pattern(decimal_mark: str) -> str:
    """Return the pattern of an unsigned number with this decimal mark and any valid digit grouping."""
    separator = rf"[{THOUSANDS_MARK_BY_DECIMAL_MARK[decimal_mark]}'’{SPACE_CHARACTERS}]"
    western = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+"
    indian = rf"[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}"
    return rf"(?:\d*|{western}|{indian})(?:[{decimal_mark}]\d*)?"


def _join_signs(groups: dict[str, pa.Array]) -> pa.Array:
    sign_groups = [groups[name].cast(pa.string()) for name in ("lead", "sign", "close", "trail")]
    return pc.binary_join_element_wise(*sign_groups, "")


def _find_most_common_negative_sign(signs: pa.Array) -> str:
    return find_most_common(signs.filter(~match_pattern(signs, r"\+?")))


def _parse_formatted_numbers(texts: pa.Array, decimal_mark: str) -> np.ndarray:
    is_match, groups = extract_groups(texts, FORMATTED_NUMBER_PATTERN)
    if not is_match.any():
        return np.full(len(texts), np.nan)
    signs = _join_signs(groups)
    is_valid = match_pattern(groups["body"], _build_body_pattern(decimal_mark)) & match_pattern(
        signs, SIGN_PATTERN
    )
    digits = pc.replace_substring(
        pc.replace_substring_regex(groups["body"], rf"[^\d{decimal_mark}]", ""), decimal_mark, "."
    )
    plain_texts = pc.binary_join_element_wise(digits, groups["exponent"], pa.scalar("", digits.type))
    return scatter_by_mask(
        parse_floats(plain_texts, is_valid) * np.where(match_pattern(signs, r"\+?"), 1, -1), is_match
    )


def _infer_decimal_mark(bodies: pa.Array) -> str:
    """Return `.` or `,`. Cells such as 1.234 are valid under both, so the other cells decide."""
    fits_point, fits_comma = (
        match_pattern(bodies, _build_body_pattern(decimal_mark)) for decimal_mark in ".,"
    )
    point_only_count, comma_only_count = (fits_point & ~fits_comma).sum(), (fits_comma & ~fits_point).sum()
    ambiguous_count = match_pattern(bodies, r"[1-9]\d{0,2}[.,]\d{3}").sum()
    if comma_only_count > point_only_count + MAX_TYPO_FRACTION * ambiguous_count:
        return ","
    # The dot is a thousands mark if 1.234 and 987 occur, but neither 1234 nor 1.23.
    dot_grouped_count = match_pattern(bodies, r"[1-9]\d{0,2}(?:\.\d{3})+").sum()
    if (
        point_only_count >= MAX_TYPO_FRACTION * dot_grouped_count
        or dot_grouped_count < 2 * MAX_TYPO_FRACTION * len(bodies)
    ):
        return "."
    three_digit_count = match_pattern(bodies, r"[1-9]\d\d").sum()
    ungrouped_count = match_pattern(bodies, r"\d{4,}").sum()
    return (
        ","
        if max(three_digit_count, comma_only_count)
        > MAX_TYPO_FRACTION * dot_grouped_count / 2
        >= ungrouped_count
        else "."
    )
