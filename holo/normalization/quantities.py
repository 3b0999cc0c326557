"""Numbers that are written with other marks, magnitudes or units than their column's."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from holo.knowledge.units import MAGNITUDES, Unit, find_unit
from holo.knowledge.words import get_number_words
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.values import ColumnValues, Finding, judge_values
from holo.table.formats import ValueFormat, infer_value_format
from holo.table.numbers import CURRENCY_PATTERN
from holo.table.strings import SPACE_CHARACTERS, extract_groups

_GROUP_MARKS = f"'’{SPACE_CHARACTERS}"
_MAX_DIGITS = 15  # that a float holds exactly
_BODY = rf"\d(?:[\d.,{_GROUP_MARKS}]*\d)?"
QUANTITY_PATTERN = (
    rf"(?P<sign>-?)(?P<prefix>(?:{CURRENCY_PATTERN} ?)?)(?P<body>{_BODY})(?P<suffix>[^\d]{{0,14}}2?)"
)
_QUANTITY = re.compile(QUANTITY_PATTERN, re.ASCII)
_FEET_AND_INCHES = re.compile(
    r"""(\d) ?(?:['’′]|ft\.?|feet) ?(\d\d?(?:\.\d+)?) ?(?:["”″]|''|in\.?|inches)?"""
)
_NUMBER_BY_DECIMAL_MARK = {
    decimal: re.compile(rf"(\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUP_MARKS}]\d{{3}})+)(?:[{decimal}](\d+))?")
    for decimal, group in (".,", ",.")
}


@dataclass(frozen=True)
class QuantityConvention:
    """How a column writes its numbers, and the unit that follows them."""

    number_format: ValueFormat
    unit_text: str  # with its leading space; empty without a unit
    is_grouping_consistent: bool  # numbers from 1,000 nearly all have thousands marks, or nearly none
    has_letter_suffixes: bool  # as house numbers have, so that `12B` is no magnitude
    low: float  # `low` and `high` bound the plausible values
    high: float
    is_integer: bool
    is_currency_consistent: bool  # nearly all cells have the same sign, or none
    currencies: tuple[str, ...]  # the signs that precede any of its numbers
    converted_units: tuple[str, ...] = ()  # other units whose values lie in the range of `unit_text`'s

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        if values.value_format.kind == "date":
            return None
        is_quantity_shape, groups = extract_groups(values.shapes.dictionary, QUANTITY_PATTERN)
        is_quantity = is_quantity_shape[values.shape_ids]
        if values.compute_fraction(is_quantity) < params.min_convention_fraction:
            return None
        suffixes = np.full(len(is_quantity_shape), None, object)
        suffixes[is_quantity_shape] = [
            suffix.replace("9", "2") for suffix in groups["suffix"].to_pylist()
        ]  # of `m2`, whose digit the shape masks
        suffix_counts = pd.Series(np.bincount(values.shape_ids, values.counts)).groupby(suffixes).sum()
        unit_text, is_typed = suffix_counts.idxmax(), values.value_format.kind == "number"
        unit = None if unit_text.strip() in ("C", "F") else find_unit(unit_text)  # alone, they may be seats
        is_same_unit = [
            text == unit_text or (unit and find_unit(text) == unit) for text in suffix_counts.index
        ]
        fraction = suffix_counts[list(map(bool, is_same_unit))].sum() / suffix_counts.sum()
        if not (fraction > 0.5 if unit else is_typed and fraction >= params.min_convention_fraction):
            return None

        indices = values.sample_indices((suffixes == unit_text)[values.shape_ids], params.sample_size)
        texts = values.texts.take(indices)
        texts = pc.utf8_slice_codeunits(texts, 0, -len(unit_text)) if unit else texts
        number_format = infer_value_format(texts, "number") if unit else values.value_format
        numbers = np.full(len(values), np.nan)
        numbers[indices] = number_format.parse_values(texts)
        if not np.isfinite(numbers).any():
            return None
        is_grouped = values.match_shapes(rf"\D*\d{{1,3}}{re.escape(number_format.thousands_mark)}\d{{3}}.*")
        is_ungrouped = values.match_shapes(r"\D*\d{4}.*")
        is_large = np.abs(numbers) >= 1000
        has_own_prefix = values.match_shapes(rf"-?{re.escape(number_format.prefix)}-?\d.*")
        low, high = values.compute_quantiles(numbers, [0.01, 0.99]).tolist()
        convention = cls(
            number_format,
            unit_text if unit else "",
            not is_large.any()
            or values.compute_fraction(is_grouped if number_format.thousands_mark else is_ungrouped, is_large)
            >= params.min_convention_fraction,
            any(re.fullmatch(" ?[ACa-d]", suffix) for suffix in suffix_counts.index),
            low,
            high,
            not unit and number_format.max_decimals == 0 and not np.nansum(values.numbers % 1),
            values.compute_fraction(has_own_prefix, is_quantity) >= params.min_convention_fraction,
            tuple(sorted({prefix.strip() for prefix in pc.unique(groups["prefix"]).to_pylist()} - {""})),
        )
        if not unit:
            return convention
        return replace(convention, converted_units=convention._find_converted_units(values, params))

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        return judge_values(
            values, self._find_irregular_values(values), lambda text: self._correct_text(text, params)
        )

    def _find_irregular_values(self, values: ColumnValues) -> np.ndarray:
        number_format = self.number_format
        group = re.escape(number_format.thousands_mark)
        integer = rf"\d{{1,3}}(?:{group}\d{{2,3}})*" if group else r"\d+"
        decimals = "" if self.is_integer else rf"(?:[{number_format.decimal_mark}]\d+)?"
        pattern = (
            rf"-?{re.escape(number_format.prefix)}-?{integer}{decimals}"
            rf"(?:[eE][-+]?\d+)?{re.escape(number_format.suffix + self.unit_text)}"
        )
        return ~values.match_shapes(pattern) & values.is_present

    def _find_converted_units(
        self, values: ColumnValues, params: NormalizationHyperparameters
    ) -> tuple[str, ...]:
        """Return the units that measure the same population. `2 kg` among grams is a choice of scale."""
        unit = find_unit(self.unit_text)
        texts = values.get_texts(
            values.sample_indices(self._find_irregular_values(values), params.sample_size)
        )
        measurements = [
            (other.name, self._is_plausible(other.convert_value(number, unit), params.unit_range_margin))
            for number, other in filter(None, map(self._parse_measurement, texts if unit else []))
            if unit and other.dimension == unit.dimension
        ]
        fractions = pd.DataFrame(measurements, columns=["unit", "fits"]).groupby("unit")["fits"].mean()
        return tuple(fractions.index[fractions > 0.5])

    def _is_plausible(self, number: float, factor: float) -> bool:
        return (
            min(self.low / factor, self.low * factor) <= number <= max(self.high * factor, self.high / factor)
        )

    def _parse_measurement(self, text: str) -> tuple[float, Unit] | None:
        if (match := _FEET_AND_INCHES.fullmatch(text)) and (inch := find_unit("in")):
            return 12 * int(match[1]) + float(match[2]), inch
        match = _QUANTITY.fullmatch(text)
        if match and (unit := find_unit(match["suffix"])) and (readings := self._read_digits(match["body"])):
            return float(match["sign"] + readings[0]), unit
        return None

    def _read_digits(self, body: str) -> list[str]:
        """Return the plain numbers that `body` can mean, first under the column's decimal mark."""
        marks = sorted(".,", key=self.number_format.decimal_mark.__ne__)
        matches = filter(None, (_NUMBER_BY_DECIMAL_MARK[mark].fullmatch(body) for mark in marks))
        return list(
            dict.fromkeys(
                ".".join(filter(None, [re.sub(r"\D", "", match[1]), match[2]])) for match in matches
            )
        )

    def _write_digits(self, plain_number: str) -> str:
        """Write a plain number in the column's format, with the same decimals."""
        decimal_count = len(plain_number.partition(".")[2])
        number_format = replace(self.number_format, min_decimals=decimal_count, max_decimals=decimal_count)
        return number_format.format_number(float(plain_number)) + self.unit_text

    def _correct_text(self, text: str, params: NormalizationHyperparameters) -> Finding | None:
        unit = find_unit(self.unit_text)
        if unit and (measurement := self._parse_measurement(text)) and measurement[1] != unit:
            return self._convert_unit(*measurement, unit, params)
        if (spelled := get_number_words().get(re.sub("[ -]", "", text.lower()))) is not None:
            is_plausible = self._is_plausible(spelled, 1)
            probability = params.converted_probability if is_plausible else params.doubtful_probability
            return Finding(
                "number", "the column writes numbers in digits", probability, self._write_digits(str(spelled))
            )
        match = _QUANTITY.fullmatch(text)
        if not match or not (readings := self._read_digits(match["body"])) or len(readings[0]) > _MAX_DIGITS:
            return None
        return self._correct_number(match, [match["sign"] + reading for reading in readings], params)

    def _convert_unit(
        self, number: float, source: Unit, target: Unit, params: NormalizationHyperparameters
    ) -> Finding | None:
        converted = round(source.convert_value(number, target), 9)
        is_converted = source.name in self.converted_units or self._is_plausible(converted, 1)
        if source.dimension != target.dimension or not is_converted:
            return None
        rounding_error = abs(round(converted, self.number_format.max_decimals) - converted)
        is_precise = rounding_error <= params.max_rounding_error * abs(converted)
        probability = params.converted_probability if is_precise else params.doubtful_probability
        suggestion = self.number_format.format_number(converted) + self.unit_text
        return Finding("unit", f"the column's unit is {self.unit_text.strip()}", probability, suggestion)

    def _correct_percentage(self, reading: str, params: NormalizationHyperparameters) -> Finding | None:
        """Write a percentage as the column's other values, which are either percentages or fractions."""
        readings = [reading, f"{Decimal(reading).scaleb(-2):f}"]
        readings = [
            number for number in readings if self._is_plausible(float(number), params.unit_range_margin)
        ]
        if not readings:
            return None
        probability = params.converted_probability if len(readings) == 1 else params.doubtful_probability
        return Finding(
            "number",
            "the column's other values have no percent sign",
            probability,
            self._write_digits(readings[0]),
        )

    def _correct_number(
        self, match: re.Match[str], readings: list[str], params: NormalizationHyperparameters
    ) -> Finding | None:
        """Correct the marks and the spelling of the unit. `readings` are those of `_read_digits`."""
        number_format, unit, suffix = self.number_format, find_unit(self.unit_text), match["suffix"]
        currency = match["prefix"].strip()
        if currency != number_format.prefix.strip():
            if not self.is_currency_consistent:
                return None
            # A sign is added or dropped only if the column has no other.
            if self.currencies != (currency or number_format.prefix.strip(),):
                return Finding(
                    "unit", "its currency sign differs from the column's", params.doubtful_probability
                )
        if not unit and suffix.strip() == "%" != number_format.suffix.strip():
            return self._correct_percentage(readings[0], params)
        if not unit and (magnitude := MAGNITUDES.get(suffix.strip())) and not self.has_letter_suffixes:
            number = round(float(readings[0]) * magnitude, 6)
            if self._is_plausible(number, params.magnitude_range_margin):
                reason = "the column writes its numbers in full"
                return Finding(
                    "number", reason, params.converted_probability, number_format.format_number(number)
                )
        if unit and not suffix and self._is_plausible(float(readings[0]), 1):
            return Finding(
                "unit", "it lacks a unit", params.doubtful_probability, self._write_digits(readings[0])
            )
        if find_unit(suffix) != unit or (not unit and suffix.strip() != number_format.suffix.strip()):
            return None
        # A decimal comma in a column of whole numbers is more probably a list.
        allows_decimals = number_format.max_decimals > 0 or unit is not None
        readings = [
            reading
            for reading in readings
            if self._is_plausible(float(reading), params.mark_range_margin)
            and (allows_decimals or float(reading).is_integer())
        ]
        if not readings or re.match(r"0\d", match["body"]):
            return None
        suggestion = self._write_digits(re.sub(r"\.0+$", "", readings[0]) if self.is_integer else readings[0])
        if suggestion == match[0] or (abs(float(readings[0])) >= 1000 and not self.is_grouping_consistent):
            return None
        if len(readings) > 1:
            reason = "its mark may group thousands or start decimals"
            return Finding("number", reason, params.doubtful_probability, suggestion)
        reason = f"the column writes numbers like {number_format.format_number(self.high)}{self.unit_text}"
        return Finding("number", reason, params.converted_probability, suggestion)
