import pytest
from hypothesis import given
from hypothesis import strategies as st

from holo.report.text_diff import diff_texts


def format_segments(segments):
    return "".join(f"[{text}]" if is_highlighted else text for text, is_highlighted in segments)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("Cicago", "Chicago", ("Cicago", "C[h]icago")),
        ("Paris ", "Paris", ("Paris[ ]", "Paris")),
        ("Pa\u200bris", "Paris", ("Pa[\\u200b]ris", "Paris")),
        ("North Denver", "North Philadelphia", ("North [Denver]", "North [Philadelphia]")),
        ("", "Paris", ("", "Paris")),
    ],
)
def test_diff_highlights_differences(left, right, expected):
    assert tuple(map(format_segments, diff_texts(left, right))) == expected


def test_diff_shows_late_difference_in_long_text():
    before, after = map(
        format_segments, diff_texts("ab " * 5000 + "x" + " cd" * 5000, "ab " * 5000 + "y" + " cd" * 5000)
    )
    assert ("[x]" in before, "[y]" in after, before[0], before[-1]) == (True, True, "…", "…")
    assert len(before) < 130


@given(*[st.text("ab ,A", max_size=60)] * 2)
def test_segments_of_short_text_concatenate_to_original(left, right):
    assert ["".join(text for text, _ in segments) for segments in diff_texts(left, right)] == [left, right]
