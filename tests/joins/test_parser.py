import pyarrow as pa
import pytest

from holo.errors import InputError
from holo.joins.conditions import Operand
from holo.joins.parser import format_condition, parse_condition
from holo.table.table import Table


@pytest.mark.parametrize(
    "text",
    [
        "jaccard(name, brand) >= 0.8 and edit(storage, capacity) <= 1",
        'equal(fold("first name" + or)) or cosine(fold, grams, grams=3) > 0.25',
        "edit(名前, 'it''s # not a comment')",
        'edit_similarity(e"two\\nlines", "and") = 0.7142857142857143',
    ],
)
def test_format_round_trips_parsed_condition(text):
    assert format_condition(parse_condition(text)) == text


def test_parse_converts_to_disjunctive_normal_form():
    condition = parse_condition("# why\n(EDIT(a)<=1 OR equal(b))\n and jaccard(c,c)>=.5  # and why\n")
    assert (
        format_condition(condition) == "edit(a) <= 1 and jaccard(c) >= 0.5 or equal(b) and jaccard(c) >= 0.5"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends early"),
        ("edit(a) <=", "ends early"),
        ("edit(first name) <= 1", "double quotes"),
        ("edit(a) <= 1\nedit(b) <= 1", "line 2"),
        ("jacard(a) > 0.5", "Did you mean 'jaccard'"),
        ("jaccard(a) >= 80", "between 0 and 1"),
        ("edit('a') <= 1", "names no column"),
        ("edit(a, grams=2) <= 1", "Only jaccard and cosine"),
        ("cosine(a, grams=0.5)", "whole number"),
        ("equal(a) <= 1", "no threshold"),
        ("edit(a, e'\\xzz')", "malformed escape"),
        (" and ".join(f"(equal(a{n}) or equal(b{n}))" for n in range(40)), "more than 64"),
        ("(" * 30_000, "at most 20,000"),
    ],
    ids=lambda text: text[:20],
)
def test_parse_error_names_the_problem(text, message):
    with pytest.raises(InputError, match=message):
        parse_condition(text)


def test_fold_removes_case_accents_and_punctuation_and_keeps_vowel_signs():
    texts = pa.array(["  Café-MÜLLER,  Ｌtd. ", "किताब", "が", "--"], pa.large_string())
    folded = Operand(("a",), is_folded=True).extract_texts(Table(("a",), (texts,)))
    assert folded.to_pylist() == ["cafe muller ltd", "किताब", "が", ""]
