import pytest

from holo.knowledge.words import find_inner_edits, iterate_word_edits, load_word_frequencies


@pytest.mark.parametrize(
    "word", ["hospitl", "recieve", "cafes", "cafés", "naive", "dogss", "élitte", "wont", "llama"]
)
def test_inner_edits_equal_brute_force(word):
    known_edits = load_word_frequencies("en").keys() & iterate_word_edits(word)
    assert sorted(find_inner_edits(word, "en")) == sorted(
        edit for edit in known_edits if edit[-1] == word[-1]
    )
