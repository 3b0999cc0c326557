import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holo.repair.edits import Edit, EditClass, LetterCase, trim_spaces


@pytest.mark.parametrize(
    ("observed", "suggestion", "expected"),
    [
        (" united  states", "United States", EditClass.FORMATTING),
        ("Denver,", "Denver", EditClass.PUNCTUATION),
        ("Montreal", "Montréal", EditClass.PUNCTUATION),
        ("Montréal", "Montreal", EditClass.CORRUPTION),
        ("O'Neill", "ONeill", EditClass.CORRUPTION),
        ("Cicago", "Chicago", EditClass.MISSPELLING),
        ("6x608", "60608", EditClass.CORRUPTION),
        ("Iraq", "Iran", EditClass.SUBSTITUTION),
        ("Hypotension", "Hypertension", EditClass.SUBSTITUTION),
        ("Kirche", "Kirsche", EditClass.SUBSTITUTION),
        ("139.00", "149.00", EditClass.SUBSTITUTION),
        ("AB12", "AB13", EditClass.SUBSTITUTION),
        ("6-8", "68", EditClass.SUBSTITUTION),
        ("New Guinea", "Papua New Guinea", EditClass.AFFIX),
        ("-149.00", "149.00", EditClass.QUALIFIER),
        ("(149.00)", "149.00", EditClass.QUALIFIER),
        ("$-12", "$12", EditClass.QUALIFIER),
        (">17h00", "17h00", EditClass.QUALIFIER),
        ("Sudan?", "Sudan", EditClass.QUALIFIER),
        ("B-", "B", EditClass.QUALIFIER),
        ("A", "A+", EditClass.QUALIFIER),
        ("O-", "O+", EditClass.QUALIFIER),
        ("C#", "C", EditClass.QUALIFIER),
    ],
)
def test_classify_change(observed, suggestion, expected):
    assert Edit(observed, suggestion).classify_change(1e-7) == expected


SPELLINGS = st.text("abAB ", min_size=1, max_size=6)


@settings(derandomize=True, max_examples=500)
@given(SPELLINGS, SPELLINGS, st.sampled_from(LetterCase), st.integers(1, 3), st.integers(1, 3))
def test_canonical_order_never_runs_in_both_directions(left, right, column_case, left_count, right_count):
    assert not (
        Edit(left, right).is_toward_canonical_form(column_case, left_count, right_count)
        and Edit(right, left).is_toward_canonical_form(column_case, right_count, left_count)
    )


@settings(derandomize=True)
@given(SPELLINGS, SPELLINGS)
def test_suggestion_never_adds_stray_whitespace(observed, suggestion):
    revised = Edit(observed, suggestion).remove_added_whitespace().suggestion
    assert len(revised) - len(trim_spaces(revised)) <= len(observed) - len(trim_spaces(observed))


@pytest.mark.parametrize(
    ("observed", "suggestion", "expected"),
    [
        ("McEnroe", "Mcenroe", False),
        ("BioLab north", "Biolab North", False),
        ("Fonda", "fonda", False),
        ("USA", "Usa", False),
        ("Salem", "SALEM", False),
        ("SALEM", "Salem", True),
        ("salem", "Salem", True),
    ],
)
def test_well_formed_case_is_kept_against_a_more_frequent_variant(observed, suggestion, expected):
    assert Edit(observed, suggestion).is_toward_canonical_form(LetterCase.MIXED, 1, 9) == expected


def test_unbalances_brackets():
    assert Edit("size (large)", "size large)").unbalances_brackets()
    assert not Edit("size large)", "size (large)").unbalances_brackets()
