"""Detect the encoding of a text file from a sample of its bytes."""

import codecs
import re
from collections import Counter
from dataclasses import dataclass

from holo.io.read_options import normalize_encoding_name

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16, whose mark is its prefix
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# The Windows code pages, and the other encodings that spreadsheets and databases export.
LEGACY_ENCODINGS = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "big5hkscs", "euc_jis_2004"),
    *("iso8859-2", "koi8-r", "mac-roman", "cp850", "cp866"),
)
# Both are on the scale of chardet's confidence. benchmarks/input_formats.py measures their effect.
WESTERN_PRIOR = 0.02  # added to the confidence of Windows-1252, which is certain only if it leads without it
MIN_MARGIN = 0.03  # over the best different decoding, for any other encoding to be certain
# Splits only at bytes that no multibyte encoding uses as a trail byte.
_FIELD_REGEX = re.compile(rb'[^\x00-\x1f",;]+')
_NON_ASCII_WORD_REGEX = re.compile(rb"[\x80-\xff][@-\xff]|[A-Za-z][\x80-\xff]")  # excludes `12 €` and `£5`


@dataclass(frozen=True)
class TextEncoding:
    name: str
    byte_order_mark: str = ""
    alternative: str | None = None  # if detection is uncertain, an encoding that gives other text


def detect_encoding(sample: bytes, requested: str | None) -> TextEncoding:
    """Return the encoding of `sample`, which must end on a character boundary.

    A byte order mark and non-ASCII UTF-8 identify themselves, and take precedence over `requested`. So one
    option serves a command whose other files are Unicode.
    """
    for mark, name in BYTE_ORDER_MARKS.items():
        if sample.startswith(mark):
            return TextEncoding(name, "\ufeff")
    is_utf8 = _can_decode(sample, "utf-8")
    if requested and (sample.isascii() or not is_utf8):
        return TextEncoding(normalize_encoding_name(requested))
    if b"\0" in sample[:256] and (wide := _rank_encodings(sample, tuple(BYTE_ORDER_MARKS.values()))):
        return TextEncoding(next(iter(wide)))
    return TextEncoding("utf-8") if is_utf8 else _detect_legacy_encoding(sample)


def find_byte_variants(sample: bytes, encoding: str) -> dict[int, str]:
    """Return a `str.translate` table that makes the encoder reproduce the bytes of `sample`.

    Shift-JIS and Big5 have two byte sequences for some characters, and Windows and Python prefer different
    ones. The table's values are surrogate escapes.
    """
    variants = {}
    for field in _extract_non_ascii_fields(sample):
        if field.decode(encoding, "surrogateescape").encode(encoding, "surrogateescape") == field:
            continue
        decoder, start = codecs.getincrementaldecoder(encoding)("surrogateescape"), 0
        for stop in range(1, len(field) + 1):
            if text := decoder.decode(field[stop - 1 : stop]):
                if len(text) == 1 and text.encode(encoding, "surrogateescape") != field[start:stop]:
                    variants[ord(text)] = field[start:stop].decode("ascii", "surrogateescape")
                start = stop
    return variants


def _detect_legacy_encoding(sample: bytes) -> TextEncoding:
    """Rank the encodings on the distinct non-ASCII fields. The ASCII bulk of a table is no evidence."""
    fields = _extract_non_ascii_fields(sample)
    western = "cp1252" if _can_decode(sample, "cp1252") else "iso8859-1"
    if Counter(_can_decode(field, "utf-8") for field in fields)[True] * 2 >= len(fields):
        return TextEncoding(western, alternative="utf-8")  # it is UTF-8 with stray bytes, or concatenated
    if not (words := b"\n".join(filter(_NON_ASCII_WORD_REGEX.search, fields))):
        return TextEncoding(western)
    scores = dict.fromkeys([western], 0.0) | _rank_encodings(words + b"\n", LEGACY_ENCODINGS)
    # Encodings that give the same text are one candidate.
    candidates = {words.decode(western): (scores[western] + WESTERN_PRIOR, western)}
    for name, score in scores.items():
        if _can_decode(sample, name):
            best_score, best_name = candidates.setdefault(words.decode(name), (score, name))
            if best_name == western:
                candidates[words.decode(name)] = max(best_score, score + WESTERN_PRIOR), western
    (score, name), (rival_score, rival), *_ = *sorted(candidates.values(), reverse=True), (0.0, western)
    is_certain = score - rival_score >= (WESTERN_PRIOR if name == western else MIN_MARGIN)
    return TextEncoding(name, alternative=None if is_certain else rival)


def _rank_encodings(content: bytes, encodings: tuple[str, ...]) -> dict[str, float]:
    """Return the confidence in each of `encodings` that may fit `content`, in descending order."""
    from chardet import detect_all  # most files are UTF-8

    results = detect_all(
        content,
        ignore_threshold=True,
        include_encodings=encodings,
        compat_names=False,
        no_match_encoding=None,
    )
    return {
        normalize_encoding_name(result["encoding"]): result["confidence"]
        for result in results
        if result["encoding"]
    }


def _extract_non_ascii_fields(sample: bytes) -> list[bytes]:
    return [field for field in dict.fromkeys(_FIELD_REGEX.findall(sample)) if not field.isascii()]


def _can_decode(content: bytes, encoding: str) -> bool:
    try:
        content.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
