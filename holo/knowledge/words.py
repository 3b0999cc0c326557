"""Word frequencies, and the closed word classes that comparisons of names need."""

import gzip
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, repeat, takewhile
from string import ascii_lowercase
from typing import Any

import msgpack
import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from holo.knowledge.package_data import get_data_path

LANGUAGES = ("en", "de", "es", "fr", "it", "nl", "pt")
STOP_WORDS = frozenset(
    "a an and at for in of on the to de del des du da do di la le les el et y e der die das und van".split()  # noqa: SIM905
)
LEGAL_FORMS = frozenset(
    "ltd limited inc incorporated llc llp plc corp corporation co gmbh ag kg bv nv sa sas sarl srl "  # noqa: SIM905
    "spa ab oy pty pvt ltda".split()
)
# Legal forms that are also common words or initials, or that have periods. They end a name.
TRAILING_LEGAL_FORMS = frozenset(
    "company,lp,pte,mbh,ohg,ug,sl,oyj,aps,kk,l l c,l l p,s a,s r l,s p a,b v,n v,a s,sp z o o".split(",")  # noqa: SIM905
)
LEADING_LEGAL_FORMS = frozenset(("ооо", "оао", "зао"))
SINGLE_CHARACTER_LEGAL_FORMS = frozenset("株有주")  # abbreviations, at either end of a name
# In scripts without spaces, anywhere in a name.
UNSPACED_LEGAL_FORMS = frozenset(
    "股份有限公司 有限责任公司 有限責任公司 有限公司 公司 株式会社 有限会社 合同会社 "  # noqa: SIM905
    "주식회사 บริษัท จํากัด".split()
)
# Names of organisations and places are written with and without these.
GENERIC_NAME_WORDS = frozenset(
    "company group holding holdings international online services systems technologies publishing publishers "  # noqa: SIM905
    "publications press journal journals city town county province region district island islands".split()
)
# A name with one of these words is another thing than the name without it.
CONTRAST_WORDS = frozenset(
    "north south east west northern southern eastern western central new old upper lower "  # noqa: SIM905
    "great little not non no ex former junior senior "
    "vice deputy assistant jr sr ii iii iv plus pro max mini".split()
)
_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def load_word_frequencies(language: str, is_complete: bool = False) -> dict[str, float]:
    """Return the frequency of each lower-case word. Rare words are included for English or `is_complete`."""
    return _load_word_list(language, is_complete or language == "en")


@cache
def _load_word_list(language: str, is_complete: bool) -> dict[str, float]:
    bins = list(_iterate_frequency_bins(language, is_complete))
    frequencies = chain.from_iterable(repeat(frequency, len(words)) for frequency, words in bins)
    return dict(zip(chain.from_iterable(words for _, words in bins), frequencies, strict=True))


@cache
def load_frequent_words(language: str, min_frequency: float) -> frozenset[str]:
    """Return the words of `load_word_frequencies(language)` with at least `min_frequency`."""
    bins = _iterate_frequency_bins(language, is_complete=language == "en")
    bins = takewhile(lambda item: item[0] >= min_frequency, bins)
    return frozenset(chain.from_iterable(words for _, words in bins))


def _iterate_frequency_bins(language: str, is_complete: bool) -> Iterator[tuple[float, list[str]]]:
    """Yield each frequency with its words, in descending order, from a file of wordfreq.

    The file is a MessagePack list of a header and then one list of words per centibel.
    """
    size = "large" if is_complete else "small"
    with gzip.open(get_data_path("wordfreq", f"data/{size}_{language}.msgpack.gz")) as file:
        unpacker = msgpack.Unpacker(file, read_size=1 << 17)
        bin_count = unpacker.read_array_header() - 1
        unpacker.skip()
        for index in range(bin_count):
            yield 10 ** (-index / 100), unpacker.unpack()


@lru_cache(maxsize=1 << 16)
def get_word_frequency(word: str) -> float:
    """Return the highest frequency of the case-folded `word` in any of `LANGUAGES`."""
    return max(load_word_frequencies(language).get(word, 0.0) for language in LANGUAGES)


def is_known_word(word: str, min_frequency: float) -> bool:
    """Return whether the case-folded `word` is at least `min_frequency` of the words of some language."""
    return any(word in load_frequent_words(language, min_frequency) for language in LANGUAGES)


def americanize_word(word: str) -> str:
    """Return `word` in American spelling, if it has a regular British one such as `colour`."""
    for pattern, replacement in (
        ("(?<=...)our", "or"),
        ("(?<=....)is(?=e|ation)", "iz"),
        ("(?<=...[tb])re$", "er"),
        ("(?<=...e)ll(?=ed|ing)", "l"),
    ):
        word = re.sub(pattern, replacement, word)
    return word


def detect_language(words: Sequence[str], unknown_frequency: float) -> str:
    """Return the language under which `words` are most probable. No word counts as rarer than the bound."""

    def compute_log_likelihood(language: str) -> float:
        frequencies = load_word_frequencies(language)
        return float(np.log([max(frequencies.get(word, 0), unknown_frequency) for word in words]).sum())

    return max(LANGUAGES, key=compute_log_likelihood)


def iterate_word_edits(word: str) -> Iterable[str]:
    """Return the texts that one deletion, transposition, substitution or insertion makes of `word`.

    The first letter stays, since a typo rarely changes it.
    """
    splits = [(word[:index], word[index:]) for index in range(1, len(word) + 1)]
    return [
        *(head + tail[1:] for head, tail in splits[:-1]),
        *(head + tail[1] + tail[0] + tail[2:] for head, tail in splits[:-2]),
        *(head + letter + tail[1:] for head, tail in splits[:-1] for letter in ascii_lowercase),
        *(head + letter + tail for head, tail in splits for letter in ascii_lowercase),
    ]


def find_inner_edits(word: str, language: str) -> list[str]:
    """Return the known words among `iterate_word_edits(word)` that end in the same letter as `word`."""
    words, keys = _index_by_outline(language)
    key = _encode_outlines(word.encode()[0], word.encode()[-1], len(word))
    start, stop = keys.searchsorted([key - 1, key + 2])
    matches = process.extract(word, words[start:stop], scorer=OSA.distance, score_cutoff=1, limit=None)
    neighbors = [other for other, _, _ in matches if (other[0], other[-1]) == (word[0], word[-1])]
    if all(other.isascii() and other.isalpha() and other != word for other in neighbors):
        return neighbors
    return list(set(neighbors).intersection(iterate_word_edits(word)))


@cache
def _index_by_outline(language: str) -> tuple[list[str], np.ndarray]:
    """Return all words of `language` in the order of their outlines, and those outlines."""
    words = np.fromiter(load_word_frequencies(language, is_complete=True), object)
    content = np.frombuffer("\n".join(["", *words, ""]).encode(), np.uint8)
    separators = np.flatnonzero(content == ord("\n"))
    first_bytes, last_bytes = content[separators[:-1] + 1].astype(int), content[separators[1:] - 1]
    keys = _encode_outlines(first_bytes, last_bytes, np.fromiter(map(len, words), int, len(words)))
    order = keys.argsort()
    return words[order].tolist(), keys[order]


def _encode_outlines(first_bytes: Any, last_bytes: Any, lengths: Any) -> Any:
    """Return keys in which words with equal first and last UTF-8 bytes and similar lengths are adjacent."""
    return ((first_bytes * 256 + last_bytes) << 32) + lengths


@cache
def get_number_words() -> dict[str, int]:
    """Return the English numbers below 100, written without spaces or hyphens."""
    numbers = {word: number for number, word in enumerate(_SMALL_NUMBERS.split())}
    digits = {"": 0, **{word: number for word, number in numbers.items() if 0 < number < 10}}
    return numbers | {
        tens + word: 10 * index + digit
        for index, tens in enumerate(_TENS.split(), 2)
        for word, digit in digits.items()
    }
