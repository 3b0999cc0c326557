"""Misspelled words in a column of text, judged by the word frequencies of its language."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz.distance import OSA

from holo.knowledge.words import detect_language, find_inner_edits, is_known_word, load_word_frequencies
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.values import NO_FINDINGS, ColumnValues, build_findings

_MIN_WORD_LENGTH = 5
_ADDRESS = r"(?s:.*(?:@|://|www\.).*)"
_WORD_SEPARATOR = r"""[\s!-&(-/:-@\[-`{-~]+"""


def _split_words(values: ColumnValues, indices: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """Return the index of each word's value, and the lower-case words, of the values at `indices`."""
    words = pc.split_pattern_regex(pc.utf8_lower(values.texts.take(indices)), _WORD_SEPARATOR)
    is_word = pc.utf8_is_alpha(words.flatten())
    return indices[pc.list_parent_indices(words).filter(is_word).to_numpy()], words.flatten().filter(is_word)


@dataclass(frozen=True)
class SpellingConvention:
    """A column of words in `language`, in which an unknown word near a common one is probably a typo."""

    language: str
    name_fraction: float  # of its long words, those that are not common
    own_words: np.ndarray  # unknown to the language, but used in several of the column's values

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        if values.value_format.kind != "text":
            return None
        is_text = values.is_present & ~values.match_shapes(_ADDRESS)
        words = _split_words(values, values.sample_indices(is_text, params.sample_size))[1]
        distinct_words = pc.unique(words.filter(pc.greater(pc.utf8_length(words), 3))).to_pylist()[
            : params.sample_size
        ]
        if not distinct_words:
            return None
        language = detect_language(distinct_words, params.common_word_frequency)
        frequencies = load_word_frequencies(language, is_complete=True)
        if np.mean([word in frequencies for word in distinct_words]) < params.min_language_coverage:
            return None
        indices, words = _split_words(values, np.flatnonzero(is_text))
        usage = pa.table({"word": words, "cells": values.counts[indices]}).group_by("word", use_threads=False)
        usage = usage.aggregate([("cells", "sum")])
        repeated = usage["word"].filter(pc.greater(usage["cells_sum"], params.max_typo_cells)).to_pylist()
        own_words = np.array(
            sorted(word for word in repeated if frequencies.get(word, 0) < params.min_word_frequency), object
        )
        long_words = [word for word in distinct_words if len(word) >= params.min_typo_word_length][
            : params.sample_size // 10
        ]
        name_count = sum(frequencies.get(word, 0) < params.common_word_frequency for word in long_words)
        return cls(language, (name_count + 0.5) / (len(long_words) + 10), own_words)

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        indices, words = _split_words(
            values, np.flatnonzero(values.is_present & ~values.match_shapes(_ADDRESS))
        )
        frequencies = load_word_frequencies(self.language, is_complete=True)
        distinct_words = set(pc.unique(words).to_pylist()).difference(self.own_words)
        unknown_words = [
            word for word in distinct_words if frequencies.get(word, 0) < params.min_word_frequency
        ]
        corrections = {
            word: _correct_word(word, self.language, params)
            for word in unknown_words
            if self._compute_odds(word, params) * params.transposition_odds >= 1
        }
        typos = [
            word
            for word, correction in corrections.items()
            if correction and self._is_typo(word, correction, params)
        ]
        if not typos:
            return NO_FINDINGS
        is_typo = pc.is_in(words, pa.array(typos, words.type)).to_numpy(zero_copy_only=False)
        indices, first_positions = np.unique(indices[is_typo], return_index=True)
        typos = words.filter(is_typo).take(first_positions).to_pylist()
        suggestions = list(
            map(_replace_word, values.get_texts(indices), typos, map(corrections.__getitem__, typos))
        )
        reasons = [
            f"{word!r} is not a known word, and is spelled almost like {corrections[word]!r}"
            for word in typos
        ]
        return build_findings(indices, "misspelling", reasons, params.doubtful_probability, suggestions)

    def _compute_odds(self, word: str, params: NormalizationHyperparameters) -> float:
        """A near word is likelier to be chance for a short word, and in a column with many names."""
        extra_length = min(len(word), params.max_typo_word_length) - params.min_typo_word_length
        return params.typo_odds * params.typo_odds_per_letter**extra_length / self.name_fraction

    def _is_typo(self, word: str, correction: str, params: NormalizationHyperparameters) -> bool:
        is_transposition, is_substitution = sorted(word) == sorted(correction), len(word) == len(correction)
        exponent = 1 if is_transposition else -1 if is_substitution else 0
        exponent -= not is_transposition and word in load_word_frequencies(self.language, is_complete=True)
        return self._compute_odds(word, params) * params.transposition_odds**exponent >= 1


def _correct_word(word: str, language: str, params: NormalizationHyperparameters) -> str:
    """Return the most frequent common word at one edit from the unknown `word`, or the empty text."""
    if not _MIN_WORD_LENGTH <= len(word) <= params.max_typo_word_length:
        return ""
    frequencies = load_word_frequencies(language, is_complete=True)
    # Another last letter is usually an inflection, or the same word in another language.
    neighbors = find_inner_edits(word, language)
    if (transposed := word[:-2] + word[-1] + word[-2]) in frequencies:
        neighbors.append(transposed)
    if not neighbors and len(word) >= params.min_typo_word_length:
        neighbors = _index_anagrams(language, params.common_word_frequency).get(_sort_inner_letters(word), [])
        neighbors = [other for other in neighbors if OSA.distance(word, other) <= 2]
    best = max(sorted(neighbors), key=frequencies.__getitem__, default="")
    # Word lists hold frequent misspellings too, but far below their right spelling.
    min_frequency = (
        params.common_word_frequency
        if len(word) < params.min_double_typo_length
        else params.min_word_frequency / 2
    )
    is_common = frequencies.get(best, 0) >= max(
        min_frequency, params.min_misspelling_ratio * frequencies.get(word, 0)
    )
    return best if is_common and not is_known_word(word, params.min_word_frequency) else ""


def _sort_inner_letters(word: str) -> str:
    return word[0] + "".join(sorted(word[1:-1])) + word[-1]


@cache
def _index_anagrams(language: str, min_frequency: float) -> dict[str, list[str]]:
    """Return the common words by `_sort_inner_letters`, which is equal for a word typed out of order."""
    frequencies = load_word_frequencies(language, is_complete=True)  # in descending order
    common_words = takewhile(lambda word: frequencies[word] >= min_frequency, frequencies)
    return {_sort_inner_letters(word): [word] for word in reversed(list(common_words))}


def _replace_word(text: str, word: str, correction: str) -> str:
    def copy_case(match: re.Match[str]) -> str:
        return correction.upper() if match[0].isupper() else match[0][0] + correction[1:]

    return re.sub(re.escape(word), copy_case, text, flags=re.IGNORECASE)
