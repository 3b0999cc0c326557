"""Classify a proposed change of one value by what it would destroy if the observed value were true."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from rapidfuzz.distance import OSA

from holo.knowledge.words import is_known_word
from holo.normalization.letter_case import MAX_ACRONYM_LENGTH

_TOKEN = re.compile(r"[^\W_]+")
_QUALIFIERS = re.compile(r"[<>≤≥~≈?+±*#]|(?<=\w)[-−](?![\w ])")
_NEGATIVE_NUMBER = re.compile(
    r"\s*(?:[^\w\s]{0,3}\s?[-−]\D{0,3}\d[\d.,' ]*\D{0,4}|\(\D{0,3}[\d.,]+\)|[\d.,]+-)\s*"
)
_BRACKETS = ("()", "[]", "{}")
_DECIMAL_NUMBER = re.compile(r"\d+[.,]\d+")
_MIN_SHIFTED_DIGITS = 3  # with fewer, as in 5.00 and 50.00, equal digits occur by chance


class EditClass(StrEnum):
    """The values are stored in model files."""

    FORMATTING = "formatting"  # whitespace, letter case or Unicode form
    PUNCTUATION = "punctuation"  # or accents; the letters are equal
    MISSPELLING = "misspelling"  # an unknown word becomes a known one
    CORRUPTION = "corruption"  # any other change of a value that is not valid
    BLANK = "blank"  # a missing value is filled
    UNIT = "unit"  # a power of ten, or a unit symbol
    COLUMN_SWAP = "column_swap"  # two cells of a row are exchanged
    AFFIX = "affix"  # words are dropped or added
    SUBSTITUTION = "substitution"  # a valid value becomes another
    QUALIFIER = "qualifier"  # a sign, or a mark such as `<` or `?`, changes


class LetterCase(StrEnum):
    """The values are stored in model files."""

    UPPER = "upper"
    LOWER = "lower"
    MIXED = "mixed"


@dataclass(frozen=True)
class Edit:
    """A change of `observed` to `suggestion`."""

    observed: str
    suggestion: str

    @property
    def similarity(self) -> float:
        """1 minus the normalized edit distance."""
        return OSA.normalized_similarity(self.observed, self.suggestion)

    @property
    def moves_decimal_mark(self) -> bool:
        """Both are plain decimal numbers, and one is the other times a power of ten."""
        texts = (self.observed, self.suggestion)
        observed_digits, suggested_digits = (re.sub(r"\D", "", text).strip("0") for text in texts)
        return (
            len(observed_digits) >= _MIN_SHIFTED_DIGITS
            and observed_digits == suggested_digits
            and all(map(_DECIMAL_NUMBER.fullmatch, texts))
        )

    def classify_change(self, min_word_frequency: float) -> EditClass:
        """Return the class that the two strings imply. The error type determines the others."""
        observed, suggestion = normalize_text(self.observed), normalize_text(self.suggestion)
        if observed == suggestion:
            return EditClass.FORMATTING
        observed_tokens, suggested_tokens = split_tokens(observed), split_tokens(suggestion)
        has_digits = any(map(str.isdigit, observed + suggestion))
        if _strip_accents("".join(observed_tokens)) == _strip_accents("".join(suggested_tokens)):
            changes_sign = _is_negative(observed) != _is_negative(suggestion)
            if changes_sign or _QUALIFIERS.findall(observed) != _QUALIFIERS.findall(suggestion):
                return EditClass.QUALIFIER
            if re.findall(r"\d+", observed) != re.findall(r"\d+", suggestion):
                return EditClass.SUBSTITUTION
            # A mark beside a digit can be a unit, and one inside a word belongs to its spelling.
            is_lossy = has_digits or _count_spelling_marks(suggestion) < _count_spelling_marks(observed)
            return EditClass.CORRUPTION if is_lossy else EditClass.PUNCTUATION
        removed, added = self.find_changed_tokens()
        if observed_tokens and not (removed and added):
            return EditClass.AFFIX

        def is_valid(token: str) -> bool:
            return token.isdigit() or is_known_word(token, min_word_frequency)

        if removed and (all(map(is_valid, removed)) or _is_code_variant(observed, suggestion)):
            return EditClass.SUBSTITUTION
        is_alphabetic = all(map(str.isalpha, removed + added))
        if removed and is_alphabetic and all(map(is_valid, added)):
            return EditClass.MISSPELLING
        return EditClass.CORRUPTION

    def find_changed_tokens(self) -> tuple[list[str], list[str]]:
        """Return the tokens that only the observed value has, and those that only the suggestion has."""
        observed, suggested = (
            Counter(split_tokens(normalize_text(text))) for text in (self.observed, self.suggestion)
        )
        return list(observed - suggested), list(suggested - observed)

    def remove_added_whitespace(self) -> "Edit":
        """Trim the suggestion if it has more leading, trailing or repeated spaces than the observed value."""
        trimmed = trim_spaces(self.suggestion)
        is_added = len(self.suggestion) - len(trimmed) > len(self.observed) - len(trim_spaces(self.observed))
        return Edit(self.observed, trimmed) if is_added else self

    def unbalances_brackets(self) -> bool:
        return any(
            abs(self.suggestion.count(opening) - self.suggestion.count(closing))
            > abs(self.observed.count(opening) - self.observed.count(closing))
            for opening, closing in map(tuple, _BRACKETS)
        )

    def is_toward_canonical_form(
        self, column_case: str, observed_count: float, suggested_count: float
    ) -> bool:
        """Return whether the suggestion is the better of two spellings of one value.

        This is a strict order, so no repair runs in both directions: first by conformity to `column_case`,
        then by frequency. A conforming value never loses capitals.
        """
        observed, suggestion = trim_spaces(self.observed), trim_spaces(self.suggestion)
        if observed == suggestion:
            return len(self.suggestion) < len(self.observed) or suggested_count > observed_count
        conforms, suggestion_conforms = (_has_case(text, column_case) for text in (observed, suggestion))
        letter_pairs = zip(filter(str.isalpha, observed), filter(str.isalpha, suggestion), strict=False)
        if conforms and any(before.isupper() and after.islower() for before, after in letter_pairs):
            return False
        return (suggestion_conforms, suggested_count) > (conforms, observed_count)


def normalize_text(text: str) -> str:
    """Remove the differences in whitespace, letter case and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def split_tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def trim_spaces(text: str) -> str:
    return re.sub(" {2,}", " ", text.strip())


def _strip_accents(text: str) -> str:
    if text.isascii():
        return text
    return "".join(char for char in unicodedata.normalize("NFD", text) if not unicodedata.combining(char))


def _count_spelling_marks(text: str) -> int:
    """Count the accents, and the apostrophes and hyphens between letters."""
    accent_count = len(unicodedata.normalize("NFD", text)) - len(_strip_accents(text))
    return accent_count + len(re.findall(r"(?<=\w)['’-](?=\w)", text))


def _is_negative(text: str) -> bool:
    return bool(_NEGATIVE_NUMBER.fullmatch(text))


def _is_code_variant(observed: str, suggestion: str) -> bool:
    """Return whether both contain digits and have letters, digits and punctuation at the same positions."""
    shapes = [re.sub(r"\d", "9", re.sub(r"[^\W\d_]", "a", text)) for text in (observed, suggestion)]
    return (
        shapes[0] == shapes[1]
        and "9" in shapes[0]
        and re.sub(r"\D", "", observed) != re.sub(r"\D", "", suggestion)
    )


def _has_case(text: str, column_case: str) -> bool:
    if column_case == LetterCase.UPPER:
        return text == text.upper()
    if column_case == LetterCase.LOWER:
        return text == text.lower()
    if text.isupper():
        return sum(map(str.isalpha, text)) <= MAX_ACRONYM_LENGTH
    return not text[:1].islower() and not re.search(r"\b[A-Z]{2}[a-z]{2}|\b[A-Z]{2}[a-z]$", text)
