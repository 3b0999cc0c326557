"""Rewrites of normalized values that remove differences of notation before similarities are computed.

Each function maps an array of normalized strings to an array of the same length.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.knowledge import words as word_classes
from holo.table.dtypes import TEXT_TYPE

LIST_SEPARATOR = ";"  # between the items of a normalized list
_IDEOGRAPH_PATTERN = r"([\p{Han}\p{Hiragana}\p{Katakana}])"
_LEGAL_FORM_PATTERN = "(?: (?:{}))+$|{}|^(?:{}) | (?:{})$".format(
    *(
        "|".join(sorted(forms))
        for forms in (
            word_classes.LEGAL_FORMS | word_classes.TRAILING_LEGAL_FORMS,
            word_classes.UNSPACED_LEGAL_FORMS,
            word_classes.LEADING_LEGAL_FORMS | word_classes.SINGLE_CHARACTER_LEGAL_FORMS,
            word_classes.SINGLE_CHARACTER_LEGAL_FORMS,
        )
    )
)
_ADDRESS_REWRITES = (  # word>replacement
    "street>st saint>st str>st avenue>ave av>ave road>rd drive>dr lane>ln boulevard>blvd court>ct place>pl "
    "square>sq terrace>ter highway>hwy parkway>pkwy circle>cir crescent>cres close>cl trail>trl mount>mt "
    "fort>ft floor>fl building>bldg north>n south>s east>e west>w northeast>ne northwest>nw southeast>se "
    "southwest>sw first>1 second>2 third>3 fourth>4 fifth>5 "
    "apartment> apt> flat> unit> suite> ste> room> rm> no> number>"
)
_ADDRESS_ABBREVIATIONS = dict(rewrite.split(">") for rewrite in _ADDRESS_REWRITES.split())
_DESIGNATOR_PATTERN = r"\d|\p{Han}|^(?:[a-z]|x{0,3}(?:ix|iv|v?i{0,3})|jr|sr|xs|xx?l)$"


def space_ideographs(values: pa.Array) -> pa.Array:
    """Make each Chinese or Japanese character a word, so that 3-grams cover one or two characters."""
    if pc.all(pc.string_is_ascii(values)).as_py():
        return values
    return _collapse_spaces(pc.replace_substring_regex(values, _IDEOGRAPH_PATTERN, r" \1 "))


def canonicalize_name(values: pa.Array) -> pa.Array:
    """Remove the legal forms of companies, unless nothing else remains."""
    stripped = pc.utf8_trim(pc.replace_substring_regex(values, _LEGAL_FORM_PATTERN, ""), " ")
    return space_ideographs(pc.if_else(pc.equal(stripped, ""), values, stripped))


def canonicalize_address(values: pa.Array) -> pa.Array:
    """Abbreviate street types and directions, and remove ordinal suffixes and the words for a unit."""
    values = pc.replace_substring_regex(values, r"(\d)(?:st|nd|rd|th)\b|#|(str)a(?:ss|ß)e\b", r"\1\2 ")
    return space_ideographs(_replace_words(values, _ADDRESS_ABBREVIATIONS))


def extract_designators(values: pa.Array) -> pa.Array:
    """Keep the words that name a variant: numbers, Roman numerals, letters, sizes and Han characters."""
    return _filter_words(values, _DESIGNATOR_PATTERN)


def remove_single_letters(values: pa.Array) -> pa.Array:
    return _filter_words(values, r"[^a-z]|..")


def extract_numerals(values: pa.Array) -> pa.Array:
    """Keep the words that contain a digit, such as sizes, versions and model numbers."""
    return _filter_words(values, r"\d")


def split_list_items(values: pa.Array) -> pa.Array:
    """Make each item of a list one word."""
    return pc.replace_substring(remove_spaces(values), LIST_SEPARATOR, " ")


def remove_spaces(values: pa.Array) -> pa.Array:
    return pc.replace_substring(values, " ", "")


def remove_century(values: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(values, r"^\d\d(\d{6})", r"00\1")


def join_words(words: pa.Array, value_indices: np.ndarray, value_count: int, separator: str) -> pa.Array:
    """Join the non-empty `words` by their sorted `value_indices` into `value_count` strings."""
    is_present = pc.not_equal(words, "").to_numpy(zero_copy_only=False)
    offsets = np.r_[0, np.bincount(value_indices[is_present], minlength=value_count).cumsum()]
    word_lists = pa.LargeListArray.from_arrays(offsets, words.filter(is_present).cast(TEXT_TYPE))
    return pc.binary_join(word_lists, pa.scalar(separator, TEXT_TYPE))


def _split_words(values: pa.Array) -> tuple[pa.DictionaryArray, np.ndarray]:
    """Return the words of all `values`, and the index of each word's value."""
    word_lists = pc.split_pattern(values, " ")
    return word_lists.flatten().dictionary_encode(), pc.list_parent_indices(word_lists).to_numpy()


def _filter_words(values: pa.Array, pattern: str) -> pa.Array:
    words, value_indices = _split_words(values)
    dictionary = pc.if_else(pc.match_substring_regex(words.dictionary, pattern), words.dictionary, "")
    return join_words(dictionary.take(words.indices), value_indices, len(values), " ")


def _replace_words(values: pa.Array, replacements: Mapping[str, str]) -> pa.Array:
    words, value_indices = _split_words(values)
    positions = pc.index_in(words.dictionary, pa.array(list(replacements), TEXT_TYPE))
    replaced = pa.array(list(replacements.values()), TEXT_TYPE).take(positions)
    dictionary = pc.coalesce(replaced, words.dictionary)
    return join_words(dictionary.take(words.indices), value_indices, len(values), " ")


def _collapse_spaces(values: pa.Array) -> pa.Array:
    return pc.utf8_trim(pc.replace_substring_regex(values, " +", " "), " ")
