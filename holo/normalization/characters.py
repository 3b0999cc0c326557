"""Errors in characters that a reader cannot see or did not type: whitespace, Unicode forms and mojibake."""

import html
import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.text import INVISIBLE_PATTERN, compose_characters, map_texts, repair_mojibake
from holo.normalization.values import NO_FINDINGS, ColumnValues, build_findings
from holo.table.strings import SPACE_CHARACTERS, get_string_lengths

WHITESPACE_KIND = "whitespace"
_SPECIAL_SPACE = f"[{SPACE_CHARACTERS[1:]}]"
_ENTITY = r"&(?:amp|lt|gt|quot|apos|nbsp|#\d+|[a-zA-Z](?:acute|grave|uml|tilde|circ|cedil));"
_CANDIDATE = rf"^\s|\s$|  |[^\x00-\x7f]|{_ENTITY}"
_INDENTED = r"^(?:  |\t)[ \t]*\S"
# Two spaces between sentences, and any in a text of several lines, are layout.
_REPEATED_SPACES = r"([^\s.?!])  +(\S)|(\S)  +([^\sA-Z])|(\S)   +(\S)"
# Invisible characters separate the words of Thai, Lao, Myanmar and Khmer, and mark line breaks in prose.
# Outside a word, a soft hyphen stands for a dash.
_INVISIBLE_LAYOUT = "[\u0e00-\u109f\u1780-\u17ff]|(?:\\S+ +){10}|\u00ad\\s"
_MULTILINE = r"\S\s*[\r\n]\s*\S"


def _contains_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _collapse_spaces(texts: pa.Array) -> pa.Array:
    collapsed = texts
    for _ in range(2):  # matches that share a one-letter word overlap
        collapsed = pc.replace_substring_regex(collapsed, _REPEATED_SPACES, r"\1\3\5 \2\4\6")
    return pc.if_else(pc.match_substring_regex(texts, _MULTILINE), texts, collapsed)


def _unescape_entities(texts: pa.Array) -> pa.Array:
    is_escaped = _contains_pattern(texts, _ENTITY) & ~_contains_pattern(texts, "<[a-zA-Z/]|://")
    return map_texts(
        texts, is_escaped, lambda text: re.sub(_ENTITY, lambda match: html.unescape(match[0]), text)
    )


@dataclass(frozen=True)
class CharacterConvention:
    """The irregular characters that a column uses on purpose. All others are errors."""

    has_indentation: bool = False
    has_padding: bool = False  # every value is padded with spaces to one width
    has_aligned_words: bool = False
    has_special_spaces: bool = False  # as French typography and digit groups have
    has_decomposed_accents: bool = False
    has_entities: bool = False
    has_invisible_characters: bool = False  # in most cells, so that values compare alike with them

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self:
        if not values.match_shapes(f"(?s:.*(?:{_CANDIDATE}).*)").any():
            return cls()
        shapes, is_filled = values.shapes.dictionary, ~values.match_shapes(r"\s*")

        def find_values(pattern: str) -> np.ndarray:
            return _contains_pattern(shapes, pattern)[values.shape_ids]

        def is_dominant(pattern: str, alternative: str) -> bool:
            """Return whether `pattern` occurs in several values, and in more cells than `alternative`."""
            mask = find_values(pattern)
            return bool(
                mask.sum() >= params.min_convention_values
                and values.counts[mask].sum() > values.counts[find_values(alternative) & ~mask].sum()
            )

        # An indented value that also occurs without its indentation is no level of a hierarchy.
        trimmed = pc.utf8_trim_whitespace(values.texts)
        is_indented = find_values(_INDENTED)
        has_twin = pc.is_in(trimmed, values.texts.filter(~find_values(r"^\s"))).to_numpy(False)
        is_padded = find_values(r"^ | $") & is_filled
        return cls(
            values.compute_fraction(is_indented & ~has_twin, is_filled) >= params.min_indented_fraction
            and values.compute_fraction(has_twin, is_indented) < 0.5,
            bool(
                len(np.unique(get_string_lengths(values.texts)[is_filled])) == 1
                and len(np.unique(get_string_lengths(trimmed)[is_filled])) > 1
                and is_padded.any()
            ),
            is_dominant(r"\S  +\S", r"\S \S"),
            is_dominant(rf"\S{_SPECIAL_SPACE}\S", r"\S \S"),
            is_dominant("[\u0300-\u036f]", "[À-ž]"),
            is_dominant(_ENTITY, "[&<>À-ž]") and values.compute_fraction(find_values(_ENTITY)) >= 0.5,
            values.compute_fraction(find_values(INVISIBLE_PATTERN)) >= params.min_convention_fraction,
        )

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        if not len(indices := np.flatnonzero(values.match_shapes(f"(?s:.*(?:{_CANDIDATE}).*)"))):
            return NO_FINDINGS
        texts = values.texts.take(indices)
        kinds, reasons = np.full((2, len(indices)), "", object)
        for is_enabled, kind, reason, transform in (
            (True, "encoding", "it is UTF-8 that was read in another encoding", repair_mojibake),
            (not self.has_entities, "encoding", "it has an HTML entity", _unescape_entities),
            (not self.has_decomposed_accents, "encoding", "it has a decomposed accent", compose_characters),
            (True, WHITESPACE_KIND, "it has an invisible character", self._replace_special_spaces),
            (
                not self.has_padding,
                WHITESPACE_KIND,
                "it has leading or trailing whitespace",
                self._trim_texts,
            ),
            (not self.has_aligned_words, WHITESPACE_KIND, "it has repeated spaces", _collapse_spaces),
        ):
            if is_enabled:
                texts, previous_texts = transform(texts), texts
                is_first_change = pc.not_equal(texts, previous_texts).to_numpy(False) & (kinds == "")
                kinds[is_first_change], reasons[is_first_change] = kind, reason
        is_changed = kinds != ""
        return build_findings(
            indices[is_changed],
            kinds[is_changed],
            reasons[is_changed],
            params.lossless_probability,
            texts.filter(is_changed).to_numpy(zero_copy_only=False),
        )

    def _replace_special_spaces(self, texts: pa.Array) -> pa.Array:
        if not self.has_invisible_characters:
            visible_texts = pc.replace_substring_regex(texts, INVISIBLE_PATTERN, "")
            texts = pc.if_else(pc.match_substring_regex(texts, _INVISIBLE_LAYOUT), texts, visible_texts)
        return texts if self.has_special_spaces else pc.replace_substring_regex(texts, _SPECIAL_SPACE, " ")

    def _trim_texts(self, texts: pa.Array) -> pa.Array:
        return pc.utf8_rtrim_whitespace(texts) if self.has_indentation else pc.utf8_trim_whitespace(texts)
