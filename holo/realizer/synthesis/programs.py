"""String transformation programs. Each maps an Arrow array, and returns null where it does not apply."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.table.dates import MONTH_NAMES_BY_LANGUAGE, parse_month_names
from holo.table.dtypes import TEXT_TYPE, normalize_number_text
from holo.table.formats import ValueFormat

LETTER_PATTERN = r"[^\x00-@\[-`{-\x7f]"  # and all beyond ASCII, since a Unicode class is slow to compile
PUNCTUATION_PATTERN = r"[!-/:-@\[-`{-~]"
_MONTH_NAMES = pa.array(MONTH_NAMES_BY_LANGUAGE[0].split(), TEXT_TYPE)
_NULL_TEXT = pa.scalar(None, TEXT_TYPE)


def escape_regex(text: str) -> str:
    """Return an RE2 pattern that matches `text` literally."""
    return "".join(character if character.isalnum() else rf"\x{{{ord(character):x}}}" for character in text)


def _make_regex_replacer(pattern: str, replacement: str = "") -> Callable[[pa.Array], pa.Array]:
    return lambda texts: pc.replace_substring_regex(texts, pattern, replacement)


def _convert_to_month_numbers(month_names: pa.Array) -> pa.Array:
    return pa.array(parse_month_names(month_names), from_pandas=True).cast(pa.int64()).cast(TEXT_TYPE)


def _convert_to_month_names(numbers: pa.Array) -> pa.Array:
    return _MONTH_NAMES.take(
        pc.index_in(pc.utf8_ltrim(numbers, "0"), pa.array(map(str, range(1, 13)), TEXT_TYPE))
    )


def _remove_rounding_noise(numbers: pa.Array) -> pa.Array:
    """Round away floating-point noise, so that 0.30000000000000004 becomes 0.3."""
    is_noisy = pc.match_substring_regex(numbers, r"^-?\d+\.\d*(?:0{8}|9{8})\d+$")
    rounded = [normalize_number_text(f"{float(text):.12g}") for text in numbers.filter(is_noisy).to_pylist()]
    return pc.replace_with_mask(numbers, is_noisy, pa.array(rounded, TEXT_TYPE))


def _repair_mojibake(text: str) -> str | None:
    try:
        return text.encode("cp1252").decode()
    except UnicodeError:
        return None


# Model files store these keys, so a key must keep its meaning.
TEXT_TRANSFORMS: dict[str, Callable[[pa.Array], pa.Array]] = {
    "": lambda texts: texts,
    "in capitals": pc.utf8_upper,
    "in lower case": pc.utf8_lower,
    "in title case": pc.utf8_title,
    "backwards": pc.utf8_reverse,
    "without accents": lambda texts: _make_regex_replacer("[\u0300-\u036f]")(pc.utf8_normalize(texts, "NFD")),
    "read again as UTF-8": lambda texts: pa.array(map(_repair_mojibake, texts.to_pylist()), TEXT_TYPE),
    "without leading zeros": _make_regex_replacer(r"^0+(\d)", r"\1"),
    "without trailing zeros": _make_regex_replacer(r"(\.\d*[1-9])0+$|\.0+$", r"\1"),
    "without rounding noise": _remove_rounding_noise,
    "without commas": _make_regex_replacer(","),
    "as its initial": lambda texts: pc.utf8_slice_codeunits(texts, 0, 1),
    "as its last two digits": lambda texts: pc.utf8_slice_codeunits(texts, -2),
    "as a month's number": _convert_to_month_numbers,
    "as a month's name": _convert_to_month_names,
    "as a month's short name": lambda texts: pc.utf8_slice_codeunits(_convert_to_month_names(texts), 0, 3),
}


@dataclass(frozen=True)
class ReplaceProgram:
    """Replaces every match of a pattern."""

    pattern: str
    replacement: str  # may name a group, as \1
    description: str

    def transform_texts(self, texts: pa.Array) -> pa.Array:
        replaced = pc.replace_substring_regex(texts, self.pattern, self.replacement)
        return pc.if_else(pc.match_substring_regex(texts, self.pattern), replaced, _NULL_TEXT)


@dataclass(frozen=True)
class ConstantProgram:
    """Maps one whole text to another."""

    input_text: str
    output_text: str
    description: str

    def transform_texts(self, texts: pa.Array) -> pa.Array:
        return pc.if_else(
            pc.equal(texts, self.input_text), pa.scalar(self.output_text, TEXT_TYPE), _NULL_TEXT
        )


@dataclass(frozen=True)
class TemplateSegment:
    """A literal `text`, or else a captured group that is transformed and then padded with zeros."""

    text: str = ""
    group_index: int = 0
    transform_name: str = ""
    pad_width: int = 0


@dataclass(frozen=True)
class TemplateProgram:
    """Captures groups from a text and concatenates `segments`."""

    pattern: str  # of the whole text, with a named group for each part
    segments: tuple[TemplateSegment, ...]
    description: str

    def transform_texts(self, texts: pa.Array) -> pa.Array:
        matches = pc.extract_regex(texts, f"^(?s:{self.pattern})$")
        groups = matches.drop_null().flatten()
        segment_texts = [
            pa.scalar(segment.text, TEXT_TYPE)
            if segment.text
            else pc.utf8_lpad(
                TEXT_TRANSFORMS[segment.transform_name](groups[segment.group_index]), segment.pad_width, "0"
            )
            for segment in self.segments
        ]
        joined = pc.binary_join_element_wise(*segment_texts, pa.scalar("", TEXT_TYPE))
        return pc.replace_with_mask(pa.nulls(len(texts), TEXT_TYPE), matches.is_valid(), joined)


@dataclass(frozen=True)
class ScaleProgram:
    factor: float
    value_format: ValueFormat
    description: str

    def transform_texts(self, texts: pa.Array) -> pa.Array:
        numbers = self.value_format.parse_values(texts) * self.factor
        return pa.array(self.value_format.format_values(numbers), TEXT_TYPE, mask=~np.isfinite(numbers))


Program = ReplaceProgram | ConstantProgram | TemplateProgram | ScaleProgram


def compute_text_shapes(texts: pa.Array) -> pa.Array:
    """Collapse each run of uppercase, lowercase, digit or non-ASCII characters to A, a, 9 or é."""
    for pattern, symbol in (("[A-Z]+", "A"), ("[a-z]+", "a"), (r"\d+", "9"), (r"[^\x00-\x7f]+", "é")):
        texts = pc.replace_substring_regex(texts, pattern, symbol)
    return texts
