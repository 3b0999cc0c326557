"""Normal forms of text that do not depend on a column."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.table.strings import SPACE_CHARACTERS

# A UTF-8 lead byte and a continuation byte, as Latin-1, Windows-1252 or Mac Roman show them.
_MOJIBAKE = "[Â-ô][\u0080-¿ŒœŠšŸŽžƒˆ˜–—‘’‚“”„†‡•…‰‹›€™]|Ã |√[^ -~]|‚Ä"
INVISIBLE_PATTERN = "[\u200b\ufeff\u00ad\u2060]"  # joiners are absent: they belong to spellings
_COMBINING_ACCENTS = re.compile("[\u0300-\u036f]")
_UNDECOMPOSABLE_LETTERS = str.maketrans(
    {"ł": "l", "ø": "o", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th", "’": "'", "‘": "'"}
)
# Beside a digit, a separator is a sign, a decimal mark or a unit. A final hyphen is a sign, as in `A-`.
# The pattern starts with one character class, for which `re` has a fast scan.
_SEPARATOR = re.compile(
    r"""[,'"`´_/:;!()\[\]ʻʼ“”.\-– ](?:(?<!\d.)(?:(?<![.\-–])|(?!\d|$)|(?<=\.)$)|(?<= )(?!\d))"""
)
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
_LETTERS = re.compile(r"[^\W\d]+")


def map_texts(texts: pa.Array, mask: pa.Array | np.ndarray, function: Callable[[str], str]) -> pa.Array:
    """Apply `function` to the texts where `mask` is true."""
    mapped = list(map(function, texts.filter(mask).to_pylist()))
    return pc.replace_with_mask(texts, mask, pa.array(mapped, texts.type)) if mapped else texts


def repair_mojibake(texts: pa.Array) -> pa.Array:
    """Decode again the texts whose UTF-8 bytes were read in a single-byte encoding."""

    def repair_text(text: str) -> str:
        from ftfy import fix_encoding

        return fix_encoding(text, replace_lossy_sequences=False)

    return map_texts(texts, pc.match_substring_regex(texts, _MOJIBAKE), repair_text)


def compose_characters(texts: pa.Array) -> pa.Array:
    """Convert the texts that have combining accents, voicing marks or Hangul jamo to the Unicode form NFC."""
    is_decomposed = pc.match_substring_regex(texts, "[\u0300-\u036f\u3099\u309a\u1161-\u11c2]")
    return map_texts(texts, is_decomposed, lambda text: unicodedata.normalize("NFC", text))


def normalize_text(texts: pa.Array) -> pa.Array:
    """Repair mojibake, compose characters, drop invisible ones, and collapse and trim whitespace."""
    texts = pc.replace_substring_regex(compose_characters(repair_mojibake(texts)), INVISIBLE_PATTERN, "")
    irregular_space = rf"[\s{SPACE_CHARACTERS}\x{{3000}}]{{2,}}|[\t\n\r{SPACE_CHARACTERS[1:]}\x{{3000}}]"
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, irregular_space, " "))


def fold_text(texts: pa.Array) -> pa.Array:
    """Apply `normalize_text`, and remove the differences in letter case and accents."""
    texts = normalize_text(texts)
    return map_texts(pc.ascii_lower(texts), pc.invert(pc.string_is_ascii(texts)), fold_value)


def fold_value(text: str) -> str:
    """Return `text` in lower case, without accents and compatibility characters."""
    if text.isascii():
        return text.lower()
    stripped = _COMBINING_ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", stripped).translate(_UNDECOMPOSABLE_LETTERS)


def build_spelling_key(text: str) -> str:
    """Return what remains of `text` without case, accents, separators and a leading article.

    Signs and qualifiers such as `<`, `?` and `+` remain.
    """
    folded = fold_value(text).replace("&", " and ")
    folded = folded.removeprefix("the ") if len(folded) > len("the x") else folded
    letters = folded.replace(" ", "")
    return letters if letters.isalpha() else _SEPARATOR.sub("", folded)


def split_words(text: str) -> list[str]:
    """Return the folded words and numbers of `text`."""
    return _WORD.findall(fold_value(text))


def extract_marks(key: str) -> str:
    """Return the digits, signs and qualifiers of a spelling key, in which no two variants differ."""
    return _LETTERS.sub("", key)
