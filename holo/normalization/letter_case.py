"""The letter case of a column, and the values that depart from it."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.knowledge.words import STOP_WORDS, is_known_word
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.values import ColumnValues, build_findings

UPPER, LOWER, MIXED = "upper", "lower", "mixed"  # model files store these
MAX_ACRONYM_LENGTH = 4
_MAX_NAME_WORDS = 5
_MIN_SHORT_WORD_FREQUENCY = 1e-5
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?")
_STOP_WORD = rf" (?:{'|'.join(sorted(STOP_WORDS))})\b"


def classify_case(texts: pa.Array) -> np.ndarray:
    """Return `UPPER`, `LOWER` or `MIXED` for each text, and "" if it has no cased letter."""
    is_upper, is_lower = (test(texts).to_numpy(False) for test in (pc.utf8_is_upper, pc.utf8_is_lower))
    is_cased = pc.not_equal(pc.utf8_lower(texts), texts).to_numpy(False)
    return np.select([is_upper, is_lower, is_cased], [UPPER, LOWER, MIXED], "")


def find_dominant_case(cases: np.ndarray, counts: np.ndarray) -> str:
    return max((MIXED, UPPER, LOWER), key=lambda case: counts[cases == case].sum())


def convert_case(text: str, case: str, word_forms: Mapping[str, str] | None = None) -> str:
    """Return `text` in `case`.

    For `MIXED`, each word except articles and prepositions gets a capital, or its spelling in `word_forms`,
    which is keyed by lower-case word. A short word in capitals that is not common is kept, as an acronym.
    """
    if case != MIXED:
        return text.upper() if case == UPPER else text.lower()

    def capitalize_word(match: re.Match[str]) -> str:
        word, lowered = match[0], match[0].lower()
        if not (word.islower() or text.isupper()) or text[: match.start()][-1:].isdigit():
            return word
        if match.start() > 0 and lowered in STOP_WORDS and len(word) > 1:
            return lowered
        is_acronym = (
            word.isupper()
            and len(word) <= MAX_ACRONYM_LENGTH
            and not is_known_word(lowered, _MIN_SHORT_WORD_FREQUENCY)
        )
        return (word_forms or {}).get(lowered, word if is_acronym else word.capitalize())

    return _WORD.sub(capitalize_word, text)


def _collect_word_forms(texts: list[str]) -> dict[str, str]:
    """Return the usual spelling of the words that are not simply capitalized, such as `McKay` and `BBC`."""
    word_counts = Counter(_WORD.findall(" ".join(texts)))
    forms = {word.lower(): word for word, _ in reversed(word_counts.most_common())}
    return {
        lowered: word
        for lowered, word in forms.items()
        if word[1:] != lowered[1:] or (len(word) <= MAX_ACRONYM_LENGTH and word != lowered)
    }


def _find_deviations(texts: pa.Array, case: str) -> dict[str, np.ndarray]:
    """Return, by the case that they have instead, the masks of the texts that are not in `case`."""
    cases = classify_case(texts)
    masks = {other: cases == other for other in (UPPER, LOWER, MIXED) if other != case}
    if case == MIXED:
        masks[UPPER] &= pc.match_substring_regex(
            texts, rf"[A-Z]{{{MAX_ACRONYM_LENGTH + 1}}}|[A-Z]{{3}} [A-Z]{{3}}"
        ).to_numpy(False)
        content = pc.replace_substring_regex(texts, _STOP_WORD, "")
        masks[MIXED] = (cases == MIXED) & pc.match_substring_regex(content, "(?:^| )[a-z]+(?: |$)").to_numpy(
            False
        )
        is_name = pc.count_substring(texts, " ").to_numpy() < _MAX_NAME_WORDS  # a sentence has no title case
        return {other: mask & is_name for other, mask in masks.items()}
    return masks


@dataclass(frozen=True)
class CaseConvention:
    """A column's case, and the other cases in which it repeats its own values, which shows them to be typos.

    Names such as `NASA` and `adidas` are right in another case, but then the column has no second spelling.
    """

    case: str
    wrong_cases: tuple[str, ...]
    word_forms: dict[str, str]  # see `convert_case`

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        if values.value_format.kind != "text":
            return None
        indices = values.sample_indices(values.is_present, params.max_clustered_values)
        texts, counts = values.texts.take(indices), values.counts[indices]
        cases = classify_case(texts)
        deviations = _find_deviations(texts, case := find_dominant_case(cases, counts))
        is_conforming = (cases == case) & ~np.any(list(deviations.values()), 0)
        if counts[is_conforming].sum() < params.min_convention_fraction * max(counts[cases != ""].sum(), 1):
            return None
        lowered = pc.utf8_lower(texts)
        has_twin = pc.is_in(lowered, lowered.filter(is_conforming)).to_numpy(zero_copy_only=False)
        # If a cell's case is a random error, it has a twin as often as a conforming cell repeats a value.
        repeat_rate = 1 - (counts[is_conforming] == 1).sum() / counts[is_conforming].sum()
        wrong_cases = tuple(
            other
            for other, mask in deviations.items()
            if has_twin[mask].sum()
            >= max(params.min_convention_values, params.min_twin_ratio * repeat_rate * mask.sum())
        )
        if not wrong_cases:
            return None
        return cls(
            case,
            wrong_cases,
            _collect_word_forms(texts.filter(is_conforming).to_pylist()) if case == MIXED else {},
        )

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        deviations = _find_deviations(values.texts, self.case)
        indices = np.flatnonzero(
            np.any([deviations[case] for case in self.wrong_cases], 0) & values.is_present
        )
        texts = np.array(values.get_texts(indices), object)
        suggestions = np.array([convert_case(text, self.case, self.word_forms) for text in texts], object)
        reason = f"the column is written in {'title' if self.case == MIXED else self.case} case"
        is_changed = suggestions != texts
        return build_findings(
            indices[is_changed], "case", reason, params.converted_probability, suggestions[is_changed]
        )
