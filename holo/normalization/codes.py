"""Errors in codes and identifiers: what a spreadsheet does to them, other separators, and failed checks."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from holo.knowledge.identifiers import IDENTIFIER_KINDS
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.values import (
    NO_FINDINGS,
    ColumnValues,
    Finding,
    build_findings,
    combine_findings,
    judge_values,
)
from holo.table.strings import get_string_lengths, match_pattern

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_CONVERTED_DATE = rf"\d\d?-{_MONTH}(?:-\d\d)?|{_MONTH}-\d\d"
_ROUNDED_NUMBER = r"\d(?:[.,]\d{1,6})?[Ee]\+\d\d"
_MIN_ROUNDED_DIGITS = 11  # spreadsheets show longer integers in scientific notation
_MIN_TEMPLATE_DIGITS, _MAX_TEMPLATE_DIGITS = 7, 20
_GROUPED_DIGITS = re.compile(r"(?:\(9+\)[ -]?|9+[ .-])9+(?:[ .-]9+)*")
_NUMBER_OR_ADDRESS = re.compile(r"9+\.9+|(?:9{1,3}\.){3}9+")
_PREFIX_LENGTH = 2
_MIN_SHAPE_DIGITS, _MAX_SHAPE_LENGTH = 4, 30
_STRAY_MARK = "[.,:;_`]"


@dataclass(frozen=True)
class PaddingConvention:
    """Codes of `width` digits, some of which start with a zero."""

    width: int
    prefixes: tuple[str, ...]  # the first digits of those that start with a zero

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        is_digits = values.match_shapes(r"\d+")
        if values.compute_fraction(is_digits) < params.min_convention_fraction:
            return None
        is_padded = (
            is_digits & values.match_shapes(r"\d{3,}") & pc.starts_with(values.texts, "0").to_numpy(False)
        )
        is_padded &= pc.not_equal(pc.utf8_ltrim(values.texts, "0"), "").to_numpy(False)
        if not is_padded.any():
            return None
        lengths = get_string_lengths(values.texts)
        width = int(np.bincount(lengths[is_padded], values.counts[is_padded]).argmax())
        if values.compute_fraction(lengths == width, is_padded) < params.min_valid_fraction:
            return None  # codes of several widths, as in a hierarchy
        is_padded &= lengths == width
        if (
            values.compute_fraction(lengths == width, is_digits) <= 0.5
            or values.compute_fraction(lengths <= width, is_digits) < params.min_valid_fraction
            or values.counts[is_padded].sum() < params.min_convention_values
        ):
            return None
        prefixes = pc.unique(pc.utf8_slice_codeunits(values.texts.filter(is_padded), 0, _PREFIX_LENGTH))
        return cls(width, tuple(sorted(prefixes.to_pylist())))

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        is_short = values.match_shapes(rf"\d{{1,{self.width - 1}}}|\d{{1,{self.width}}}\.\d")
        if not len(indices := np.flatnonzero(is_short)):
            return NO_FINDINGS
        indices = indices[match_pattern(values.texts.take(indices), r"[1-9]\d*(?:\.0)?")]
        padded = pc.utf8_lpad(pc.replace_substring(values.texts.take(indices), ".0", ""), self.width, "0")
        prefixes = pc.utf8_slice_codeunits(padded, 0, _PREFIX_LENGTH).to_numpy(zero_copy_only=False)
        return build_findings(
            indices,
            "leading_zero",
            f"the column's codes have {self.width} digits, and spreadsheets drop leading zeros",
            np.where(
                np.isin(prefixes, self.prefixes) | (prefixes >= "1"),
                params.converted_probability,
                params.doubtful_probability,
            ),
            padded.to_numpy(zero_copy_only=False),
        )


@dataclass(frozen=True)
class SeparatorConvention:
    """Codes such as phone numbers, whose digits are grouped as in `template`, where each is a 9."""

    template: str

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        if values.value_format.kind != "text":
            return None
        shape_id = values.dominant_shape_id
        template = values.shapes.dictionary[shape_id].as_py()
        if not _GROUPED_DIGITS.fullmatch(template) or _NUMBER_OR_ADDRESS.fullmatch(template):
            return None
        if not _MIN_TEMPLATE_DIGITS <= template.count("9") <= _MAX_TEMPLATE_DIGITS:
            return None
        convention = cls(template)
        is_same_code = convention._match_digit_count(values)
        is_dominant = values.compute_fraction(values.shape_ids == shape_id, is_same_code) > 0.5
        return (
            convention
            if is_dominant and values.compute_fraction(is_same_code) >= params.min_convention_fraction
            else None
        )

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        indices = np.flatnonzero(
            self._match_digit_count(values) & ~values.match_shapes(re.escape(self.template))
        )
        if not len(indices):
            return NO_FINDINGS
        group_ends = np.cumsum([len(group) for group in re.findall("9+", self.template)]).tolist()

        def has_same_groups(text: str) -> bool:
            return set(np.cumsum([len(group) for group in re.findall(r"\d+", text)]).tolist()) <= set(
                group_ends
            )

        indices = indices[np.array(list(map(has_same_groups, values.get_texts(indices))), bool)]
        form = self.template.replace("9", "{}")
        suggestions = [form.format(*re.findall(r"\d", text)) for text in values.get_texts(indices)]
        reason = f"the column groups its digits as {self.template}"
        return build_findings(indices, "format", reason, params.converted_probability, suggestions)

    def _match_digit_count(self, values: ColumnValues) -> np.ndarray:
        return values.match_shapes(rf"\(?(?:\d[ ()./-]{{0,2}}){{{self.template.count('9') - 1}}}\d")


@dataclass(frozen=True)
class ShapeConvention:
    """Codes of one `shape`, in which each digit is a 9, so that a stray character stands out."""

    shape: str

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        shape_id = values.dominant_shape_id
        shape = values.shapes.dictionary[shape_id].as_py()
        is_code = (
            values.value_format.kind != "number"
            and shape.count("9") >= _MIN_SHAPE_DIGITS
            and len(shape) <= _MAX_SHAPE_LENGTH
        )
        is_shape = values.shape_ids == shape_id
        is_shown = is_shape.sum() >= params.min_identifier_count and values.compute_fraction(is_shape) > 1 / 3
        return cls(shape) if is_code and is_shown else None

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        splits = [
            (re.escape(self.shape[:index]), re.escape(self.shape[index:]))
            for index in range(1, len(self.shape))
        ]
        mask = values.match_shapes("|".join(f"{head}{_STRAY_MARK}{tail}" for head, tail in splits))

        def remove_mark(text: str) -> Finding:
            candidates = (
                text[: match.start()] + text[match.end() :] for match in re.finditer(_STRAY_MARK, text)
            )
            suggestion = next(
                candidate for candidate in candidates if re.sub("[0-8]", "9", candidate) == self.shape
            )
            return Finding(
                "format",
                f"the column's values have the form {self.shape}",
                params.doubtful_probability,
                suggestion,
            )

        return judge_values(values, mask, remove_mark)


@dataclass(frozen=True)
class ConversionConvention:
    """A column of codes or names, in which a date or a rounded number is a spreadsheet's conversion."""

    rejects_dates: bool
    rejects_rounded_numbers: bool

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        is_long_code = values.match_shapes(rf"\d{{{_MIN_ROUNDED_DIGITS},}}|[A-Za-z\d-]*\d[A-Za-z\d-]*")
        is_long_code &= ~values.match_shapes(rf"-?\d{{1,{_MIN_ROUNDED_DIGITS - 1}}}")
        has_month = values.match_shapes(rf"(?:.*[^A-Za-z])?{_MONTH}(?:[^A-Za-z].*)?")
        convention = cls(
            values.value_format.kind != "date"
            and values.compute_fraction(~has_month) >= params.min_convention_fraction,
            values.compute_fraction(is_long_code) > 0.5,
        )
        return convention if convention.rejects_dates or convention.rejects_rounded_numbers else None

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        return combine_findings(
            *(
                build_findings(
                    np.flatnonzero(values.match_shapes(pattern)),
                    "converted",
                    reason,
                    params.invalid_probability,
                )
                for is_enabled, pattern, reason in (
                    (
                        self.rejects_dates,
                        _CONVERTED_DATE,
                        "a spreadsheet seems to have turned it into a date",
                    ),
                    (
                        self.rejects_rounded_numbers,
                        _ROUNDED_NUMBER,
                        "a spreadsheet rounded it, so digits are lost",
                    ),
                )
                if is_enabled
            )
        )


@dataclass(frozen=True)
class IdentifierConvention:
    """A column whose values nearly all pass the test of one of `IDENTIFIER_KINDS`."""

    kind_name: str
    has_other_scheme: bool  # so that only the values of this kind's form are tested

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        indices = values.sample_indices(values.is_present, params.identifier_sample_size)
        if len(indices) < params.min_identifier_count or values.value_format.kind == "date":
            return None
        texts = values.get_texts(indices)
        for name, kind in IDENTIFIER_KINDS.items():
            matches = [text for text in texts if len(text) < 2000 and re.fullmatch(kind.pattern, text)]
            min_count = params.min_convention_fraction * len(texts)
            if len(matches) > len(texts) / 2 and sum(map(kind.is_valid, matches)) >= min_count:
                is_foreign = ~match_pattern(values.texts, f"(?s:.*(?:{kind.pattern}).*)")
                return cls(
                    name,
                    kind.has_check_digit
                    and values.compute_fraction(is_foreign) > params.max_foreign_fraction,
                )
        return None

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        kind = IDENTIFIER_KINDS[self.kind_name]
        indices = np.flatnonzero(
            match_pattern(values.texts, kind.pattern) if self.has_other_scheme else values.is_present
        )
        is_accepted = np.fromiter(map(kind.accepts_text, values.get_texts(indices)), bool, len(indices))
        reason = f"it is not a valid {self.kind_name}, unlike the column's other values"
        invalid = build_findings(indices[~is_accepted], "invalid", reason, params.invalid_probability)
        if not kind.has_check_digit:
            return invalid
        indices = indices[is_accepted & values.match_shapes(".*[a-z].*")[indices]]
        upper_texts = [text.upper() for text in values.get_texts(indices)]
        reason = f"the letters of a valid {self.kind_name} are capitals"
        return combine_findings(
            invalid, build_findings(indices, "case", reason, params.lossless_probability, upper_texts)
        )
