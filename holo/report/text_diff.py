"""Text diffs for display, as segments in which the differences are highlighted."""

import re

from rapidfuzz.distance import Indel, Prefix

TextSegments = list[tuple[str, bool]]  # (text, is_highlighted)

MAX_DISPLAY_LENGTH = 120  # characters displayed per text
_CONTEXT_LENGTH = 30  # characters displayed before a difference that would otherwise be truncated
_MAX_DIFF_LENGTH = 2000  # characters compared; the cost is quadratic
_MIN_CHARACTER_DIFF_SIMILARITY = 0.55  # below this, common characters are coincidental
_MAX_CHARACTER_DIFF_DISTANCE = 10  # larger edit distances are more readable as a word diff
_TOKEN_PATTERN = re.compile(r"\w+|\W")


def escape_unprintable(text: str) -> str:
    """Replace invisible and bidirectional control characters with their escape sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def truncate_text(text: str, length: int = MAX_DISPLAY_LENGTH) -> str:
    return escape_unprintable(text[:length]) + "…" * (len(text) > length)


def to_plain_segments(text: str, length: int = MAX_DISPLAY_LENGTH) -> TextSegments:
    return [(truncate_text(text, length), False)] if text else []


def diff_texts(left: str, right: str, length: int = MAX_DISPLAY_LENGTH) -> tuple[TextSegments, TextSegments]:
    """Return the segments of both texts, diffed by character if they are similar and otherwise by word."""
    if left == right or not left or not right:
        return to_plain_segments(left, length), to_plain_segments(right, length)
    prefix_length = Prefix.similarity(left, right)
    start = prefix_length - _CONTEXT_LENGTH if prefix_length > length - _CONTEXT_LENGTH else 0
    left, right = left[start : start + _MAX_DIFF_LENGTH], right[start : start + _MAX_DIFF_LENGTH]
    is_similar = Indel.normalized_similarity(left.lower(), right.lower()) >= _MIN_CHARACTER_DIFF_SIMILARITY
    by_character = is_similar and Indel.distance(left, right) <= _MAX_CHARACTER_DIFF_DISTANCE
    left_tokens, right_tokens = (
        list(text) if by_character else _TOKEN_PATTERN.findall(text) for text in (left, right)
    )
    opcodes = Indel.opcodes(left_tokens, right_tokens)
    segments = (
        [
            ("".join(left_tokens[opcode.src_start : opcode.src_end]), opcode.tag != "equal")
            for opcode in opcodes
        ],
        [
            ("".join(right_tokens[opcode.dest_start : opcode.dest_end]), opcode.tag != "equal")
            for opcode in opcodes
        ],
    )
    return _truncate_segments(segments[0], start > 0, length), _truncate_segments(
        segments[1], start > 0, length
    )


def _truncate_segments(
    segments: TextSegments, has_omitted_prefix: bool, remaining_length: int
) -> TextSegments:
    truncated = [("…", False)] * has_omitted_prefix
    for text, is_highlighted in segments:
        if text:
            truncated.append((truncate_text(text, remaining_length), is_highlighted))
        if (remaining_length := remaining_length - len(text)) < 0:
            break
    return truncated
