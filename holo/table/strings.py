"""Vectorized operations on Arrow string arrays, with NumPy masks and results."""

from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SPACE_CHARACTERS = " \u00a0\u2009\u202f"  # a Unicode class would take milliseconds to compile
SPACE_PATTERN = rf"[\s{SPACE_CHARACTERS}]"
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(ord("！"), ord("～") + 1)}
_MAX_CACHED_LENGTH = 100  # characters
RegexGroups = dict[str, pa.Array]
# Markers of a missing value, to be matched case-insensitively.
MISSING_VALUE_PATTERN = (
    r"#?n/?a|n\.a\.?|nan|nat|null|none|nil|unknown|missing|empty|undefined|tbd|\\n"
    r"|not (?:available|applicable|known|given)|[-?._*–—]+"
)


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return the mask of the texts that fully match `pattern`. Arrow uses RE2, which takes linear time."""
    if len(texts) == 1 and (text := texts[0].as_py()) is not None and len(text) <= _MAX_CACHED_LENGTH:
        return np.array([_match_text(text, pattern)])
    return _match_texts(texts, pattern) if len(texts) else np.zeros(0, bool)


@lru_cache(maxsize=1 << 14)
def _match_text(text: str, pattern: str) -> bool:
    """Arrow compiles the pattern in every call, which takes most of the time for a single row."""
    return bool(_match_texts(pa.array([text], pa.large_string()), pattern)[0])


def _match_texts(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def is_nonblank(texts: pa.Array) -> np.ndarray:
    return pc.not_equal(pc.utf8_trim_whitespace(texts), "").to_numpy(zero_copy_only=False)


def extract_groups(texts: pa.Array, pattern: str) -> tuple[np.ndarray, RegexGroups]:
    """Return the mask of the texts that fully match `pattern`, and the named groups of those texts only."""
    matches = pc.extract_regex(texts, f"^{SPACE_PATTERN}*(?:{pattern}){SPACE_PATTERN}*$")
    groups = dict(zip(matches.type.names, matches.drop_null().flatten(), strict=True))
    return matches.is_valid().to_numpy(zero_copy_only=False), groups


def normalize_full_width(texts: pa.Array) -> pa.Array:
    """Convert the texts that contain full-width digits, as East Asian keyboards type them, to ASCII."""
    if pc.all(pc.string_is_ascii(texts)).as_py():
        return texts
    has_full_width = pc.match_substring_regex(texts, "[０-９]")
    ascii_texts = [text.translate(FULL_WIDTH_TO_ASCII) for text in texts.filter(has_full_width).to_pylist()]
    return (
        pc.replace_with_mask(texts, has_full_width, pa.array(ascii_texts, texts.type))
        if ascii_texts
        else texts
    )


def parse_floats(texts: pa.Array, mask: np.ndarray) -> np.ndarray:
    """Parse the texts where `mask` is true. All others give NaN."""
    if mask.all():
        return texts.cast(pa.float64()).to_numpy(writable=True, zero_copy_only=False)
    if not mask.any():
        return np.full(len(mask), np.nan)
    return scatter_by_mask(texts.filter(mask).cast(pa.float64()).to_numpy(), mask)


def scatter_by_mask(numbers: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return an array with `numbers` where `mask` is true, and NaN elsewhere."""
    result = np.full(len(mask), np.nan)
    result[mask] = numbers
    return result


def get_string_lengths(texts: pa.Array) -> np.ndarray:
    return pc.utf8_length(texts).to_numpy()


def split_buffer(content: bytes, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
    """Split UTF-8 `content` without copying. Odd elements are the byte ranges, and even ones the gaps."""
    offsets = np.empty(2 * len(starts) + 2, np.int64)
    offsets[0], offsets[1:-1:2], offsets[2::2], offsets[-1] = 0, starts, stops, len(content)
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))


def get_string_bytes(texts: pa.Array) -> memoryview:
    """Return the concatenated bytes of a `large_string` array without copying."""
    offsets = _get_offsets(texts)
    return memoryview(texts.buffers()[2])[offsets[0] : offsets[-1]]


def get_first_bytes(texts: pa.Array) -> np.ndarray:
    """Return the first UTF-8 byte of each text of a `large_string` array, and 0 for an empty one."""
    offsets, content = _get_offsets(texts), np.frombuffer(texts.buffers()[2] or b"\0", np.uint8)
    return content.take(offsets[:-1], mode="clip") * (offsets[1:] > offsets[:-1])


class StringArrayBuilder:
    """Concatenates `large_string` arrays incrementally, in half the memory of one final concatenation."""

    def __init__(self) -> None:
        self._content, self._offsets = bytearray(), bytearray(8)

    def append_array(self, texts: pa.Array) -> None:
        offsets = _get_offsets(texts)
        self._offsets += (offsets[1:] + (len(self._content) - offsets[0])).data
        self._content += get_string_bytes(texts)

    def to_array(self) -> pa.Array:
        buffers = pa.py_buffer(self._offsets), pa.py_buffer(self._content)
        return pa.LargeStringArray.from_buffers(len(self._offsets) // 8 - 1, *buffers)


def _get_offsets(texts: pa.Array) -> np.ndarray:
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)


def quote_csv_fields(texts: pa.Array, mask: np.ndarray | pa.Array) -> pa.Array:
    """Quote and escape the texts where `mask` is true."""
    quote, empty = pa.scalar('"', texts.type), pa.scalar("", texts.type)
    quoted = pc.binary_join_element_wise(quote, pc.replace_substring(texts, '"', '""'), quote, empty)
    return pc.if_else(mask, quoted, texts)


def find_most_common(texts: pa.Array, default: str = "") -> str:
    """Return the most frequent text. A tie gives the smallest, so the order of `texts` has no effect."""
    if not len(texts):
        return default
    values, counts = texts.value_counts().flatten()
    return pc.min(values.filter(pc.equal(counts, pc.max(counts)))).as_py()
