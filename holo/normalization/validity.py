"""Values that cannot belong to their column: text among numbers, disguised missing values, absurd sizes."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from holo.knowledge.units import MAGNITUDES
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.values import NO_FINDINGS, ColumnValues, build_findings, combine_findings
from holo.table.strings import get_first_bytes, match_pattern

PLACEHOLDER_KIND = "placeholder"
_PUNCTUATION_MARKER = r"[-?._*–—]+"
_NULL_TOKEN = r"NA|NULL|null|NaN|nan|NaT|None|\\N"  # programs write these, and read them as missing
_ERROR_MARKER = r"#(?:N/A|REF!|VALUE!|DIV/\d!|NAME\?|NUM!|NULL!)|#{3,}"
# Bounds, estimates, ranges and magnitudes are valid statements of a number or a date.
_QUALIFIED_VALUE = (
    r"-?(?i:inf(?:inity)?)|\d+:\d\d[:.\d]*"
    r"|(?i:[<>≤≥~≈±]=? ?|(?:ca?|approx|about|before|after|over|under|circa)\.? ?)\D{0,3}\d.*"
    rf"|\D{{0,3}}\d[\d.,]* ?(?:[+?*s]|{'|'.join(MAGNITUDES)}|(?:-|–|to|or) ?\D{{0,3}}\d[\d.,]*)"
)
_MIN_DATE_MARGIN = 50 * 365  # days
_LEADING_NUMBER = re.compile(r"(-?\d+(?:[.,]\d+)*)(?: \D+|%)")
_SENTINEL_NUMBERS = (-1, -9, -99, -999, -9999, -99999, 99, 999, 9999, 99999, 999999, 9999999, 99999999)
_SENTINEL_DAYS = (-719162, -25569, -25568, -25567, 0, 2932896)  # years 1, 1899, 1900, 1970 and 9999


@dataclass(frozen=True)
class TypeConvention:
    """A column of numbers, dates or words, in which few cells hold anything else."""

    type_name: str
    categories: tuple[str, ...] = ()  # the repeated texts of a column whose few numbers are codes

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        type_name = values.value_format.kind
        if type_name == "text":
            has_few_values = 2 * values.is_present.sum() <= values.counts[values.is_present].sum()
            is_words = values.compute_fraction(~values.match_shapes(r".*\d.*")) >= params.min_word_fraction
            return cls("word") if has_few_values and is_words else None
        is_valid = np.isfinite(values.numbers) | values.match_shapes(_QUALIFIED_VALUE)
        if values.compute_fraction(is_valid) < params.min_valid_fraction:
            return None
        is_coded = np.isfinite(values.numbers).sum() < params.min_range_values
        return cls(
            type_name, tuple(values.get_texts(~is_valid & is_coded & (values.counts > params.max_typo_cells)))
        )

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        if self.type_name == "word":
            indices = np.flatnonzero(np.isfinite(values.numbers))
            return build_findings(
                indices, "type", "it is a number in a column of words", params.doubtful_probability
            )
        indices = np.flatnonzero(
            np.isnan(values.numbers) & values.is_present & ~values.match_shapes(_QUALIFIED_VALUE)
        )
        if not len(indices):
            return NO_FINDINGS
        indices = indices[~np.isin(np.array(values.get_texts(indices), object), self.categories)]
        matches = map(_LEADING_NUMBER.fullmatch, values.get_texts(indices))
        suggestions = [match[1] if match and self.type_name == "number" else None for match in matches]
        reason = f"it is not a valid {self.type_name}, unlike the column's other values"
        findings = build_findings(indices, "type", reason, params.invalid_probability, suggestions)
        return findings.assign(p_suggestion=findings["p_suggestion"].clip(upper=params.doubtful_probability))


@dataclass(frozen=True)
class PlaceholderConvention:
    """The texts that hide a missing value in a column."""

    rejects_punctuation: bool  # such as `-` and `?`
    rejects_filler_digits: bool  # such as `00000` and `999-999-9999`
    own_markers: tuple[str, ...] | None  # words such as `N/A` that are the column's convention; None for all

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self:
        is_typed = values.value_format.kind != "text"
        # Among words, a frequent mark is a category of its own, as `-` is beside `+`.
        mark_fraction = values.compute_fraction(values.match_shapes(_PUNCTUATION_MARKER), ~values.is_blank)
        is_rare = mark_fraction <= max(
            params.max_rare_fraction,
            1 / max(values.counts[~values.is_blank].sum(), params.min_identifier_count),
        )
        has_symbols = (values.match_shapes(r"[[:punct:]]+") & values.is_present).any()
        is_fixed_width = (
            values.compute_fraction(values.shape_ids == values.dominant_shape_id)
            >= params.min_convention_fraction
        )
        fillers = _find_filler_digits(values)
        # A counter passes through 00000 and 99999, so a filler must repeat or have no neighbours.
        is_isolated = not np.isin(np.abs(values.numbers[:, None] - values.numbers[fillers][:8]), (1, 2)).any()
        is_frequent_marker = ~values.is_present & (
            values.counts > params.max_foreign_fraction * values.counts.sum()
        )
        return cls(
            is_typed or (is_rare and not has_symbols),
            bool(is_fixed_width and is_isolated and values.is_present.sum() >= params.min_identifier_count),
            tuple(values.get_texts(is_frequent_marker)) if is_typed else None,
        )

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        mask = values.match_shapes(
            f"{_ERROR_MARKER}|{_PUNCTUATION_MARKER}" if self.rejects_punctuation else _ERROR_MARKER
        )
        if self.rejects_filler_digits:
            mask = mask | _find_filler_digits(values)
        if self.own_markers is not None:
            is_word = ~values.is_present & ~values.match_shapes(f"{_NULL_TOKEN}|{_PUNCTUATION_MARKER}|")
            is_word[is_word] = [text not in self.own_markers for text in values.get_texts(is_word)]
            mask = mask | is_word
        reason = "it seems to stand for a missing value"
        return build_findings(np.flatnonzero(mask), PLACEHOLDER_KIND, reason, params.invalid_probability)


def _find_filler_digits(values: ColumnValues) -> np.ndarray:
    pattern = r"\(?(?:(?:0[ ()/-]{0,2}){5,}|(?:9[ ()/-]{0,2}){5,})"
    mask = values.match_shapes(r"\(?(?:\d[ ()/-]{0,2}){5,}") & np.isin(
        get_first_bytes(values.texts), list(b"(09")
    )
    if mask.any():
        mask[mask] = match_pattern(values.texts.filter(mask), pattern)
    return mask


@dataclass(frozen=True)
class RangeConvention:
    """The numbers or days that lie apart from a column's distribution."""

    sentinels: tuple[float, ...]  # codes for a missing value, such as 0 and -999
    max_number: float  # 0 if the column sets no bound
    is_zero_isolated: bool  # 0 lies apart, but too little to be a sentinel on the column's own evidence

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        is_date, numbers = values.value_format.kind == "date", values.numbers
        if values.value_format.kind == "text" or (
            is_date and not re.search("%[Yy]", values.value_format.date_format)
        ):
            return None
        candidates = _SENTINEL_DAYS if is_date else (0, *_SENTINEL_NUMBERS)
        bulk = np.where(np.isin(numbers, candidates), np.nan, numbers)
        distinct = np.unique(bulk[np.isfinite(bulk)])
        if len(distinct) < params.min_range_values:
            return None
        low, median, high = values.compute_quantiles(
            bulk, [params.tail_fraction, 0.5, 1 - params.tail_fraction]
        )
        gaps = {number: _compute_gap(number, distinct, low, high) for number in candidates}
        spreads = {number: median - low if number < median else high - median for number in candidates}
        min_gap = (
            0
            if is_date
            else params.min_zero_spacings * np.median(np.diff(distinct[: params.min_range_values]))
        )
        ratios = {
            number: params.min_zero_gap if abs(number) <= 1 and not is_date else params.min_sentinel_gap
            for number in candidates
        }
        sentinels = [
            number for number in candidates if gaps[number] > max(spreads[number] * ratios[number], min_gap)
        ]
        if (
            not is_date
            and distinct[0] >= 0
            and values.compute_fraction(numbers < 0) <= params.max_rare_fraction
        ):
            sentinels += [number for number in candidates if number < 0 and number not in sentinels]
        if not is_date and values.compute_fraction(numbers == 0) > 0.5:  # 0 is then the usual amount
            sentinels = list(filter(None, sentinels))
        max_number = 0.0
        if not is_date and low > 0:
            max_number = max(
                median * (high / median) ** params.magnitude_exponent, params.min_magnitude_ratio * high
            )
        if is_date and high > 0:
            max_number = high + max(params.min_magnitude_ratio * (high - low), _MIN_DATE_MARGIN)
        return cls(tuple(map(float, sentinels)), float(max_number), bool(not is_date and gaps[0] > min_gap))

    def with_zero_as_sentinel(self, is_sentinel: bool) -> "RangeConvention":
        return replace(self, sentinels=(*filter(None, self.sentinels), *[0.0] * is_sentinel))

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        return combine_findings(
            build_findings(
                np.flatnonzero(np.isin(values.numbers, self.sentinels)),
                PLACEHOLDER_KIND,
                "it lies apart from the column's other values, and seems to stand for a missing value",
                params.doubtful_probability,
            ),
            build_findings(
                np.flatnonzero(values.numbers > (self.max_number or np.inf)),
                "magnitude",
                "it is far beyond the column's other values",
                params.doubtful_probability,
            ),
        )


def _compute_gap(number: float, distinct: np.ndarray, low: float, high: float) -> float:
    """Return how far `number` lies from the nearest of `distinct`, or 0 if it is between `low` and `high`."""
    return 0.0 if low <= number <= high else float(np.abs(distinct - number).min())
