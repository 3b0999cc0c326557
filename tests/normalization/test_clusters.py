import numpy as np
import pytest

from holo.normalization.context import RowContext
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.table.formats import ValueFormat
from holo.table.vocabulary import Vocabulary

COUNTRIES = ["Germany"] * 60 + ["France", "Austria", "Australia", "Iceland", "Ireland"] * 20
FIRMS = ["Blue Heron Publishing", "Northern Timber Supply", "Société Maritime", "Saint Mary Hospital"] * 15
FIRMS += ["Northern Timber Supply ", "blue heron publishing"]
FIRM_REPAIRS = {FIRMS[-2]: "Northern Timber Supply", FIRMS[-1]: "Blue Heron Publishing"}


@pytest.mark.parametrize(
    ("variant", "canonical"),
    [
        ("BLUE HERON PUBLISHING", "Blue Heron Publishing"),
        ("Blue-Heron Publishing", "Blue Heron Publishing"),
        ("The Blue Heron Publishing", "Blue Heron Publishing"),
        ("Blue Heron Publishing, Ltd.", "Blue Heron Publishing"),
        ("Publishing, Blue Heron", "Blue Heron Publishing"),
        ("Blue Heron Publshing", "Blue Heron Publishing"),
        ("NTS", "Northern Timber Supply"),
        ("Northern Timber Supply (NTS)", "Northern Timber Supply"),
        ("St. Mary Hosp.", "Saint Mary Hospital"),
        ("Societe Maritime", "Société Maritime"),
    ],
)
def test_variant_joins_its_cluster(normalize, variant, canonical):
    assert normalize([*FIRMS, variant]) == (FIRM_REPAIRS | {variant: canonical}, {})


@pytest.mark.parametrize(
    "value",
    [
        "Southern Timber Supply",
        "Northern Timber Supply 2",
        "Blue Heron Publishing?",
        "Saint Mark Hospital",
        "Blue Heron Publishing Canada",
    ],
)
def test_other_entity_is_not_merged(normalize, value):
    assert normalize([*FIRMS, value])[0] == FIRM_REPAIRS


def test_well_formed_spelling_is_canonical_even_if_rarer(normalize):
    repairs, _ = normalize(
        ["Goiania"] * 12 + ["Goiânia"] * 8 + ["recife"] * 9 + ["Recife"] * 6 + ["Natal"] * 30
    )
    assert repairs == {"Goiania": "Goiânia", "recife": "Recife"}


def test_code_that_a_second_domain_of_the_column_has_is_only_flagged(normalize):
    regions = ["Texas", "Ohio", "Washington", "Oregon"] * 20 + ["Queensland", "Tasmania"] * 6
    assert normalize([*regions, "WA", "TX"]) == ({"TX": "Texas"}, {"WA": "alias"})


def test_acronym_and_reordered_list_are_not_merged(normalize):
    assert normalize(["Healthcare"] * 90 + ["HR"] * 30 + ["Retail"] * 50) == ({}, {})
    assert normalize(["Rome Oslo"] * 90 + ["Oslo Rome"] * 2 + ["Bern Riga"] * 50)[0] == {}


def test_unit_symbols_and_personal_names_are_not_typos(normalize):
    assert normalize(["mmol/L"] * 40 + ["umol/L", "U/L"] * 2 + ["g/dL"] * 20)[0] == {}
    names = ["Addison", "Michelle", "Rebecca"] * 12 + "Ida Olaf Ruth Tariq Wendy Yusuf Zara Kofi".split()  # noqa: SIM905
    assert normalize([*names, "Addisyn", "REBECCA"])[0] == {"REBECCA": "Rebecca"}


def test_frequent_codes_that_differ_in_case_stay_apart(normalize):
    assert normalize(["AA", "Aa", "aa"] * 30) == ({}, {})


def test_rest_of_row_keeps_similar_names_apart(normalize):
    names = ["Elm Grove", "Oakwood", "Pine Hill", "Fairview", "Lakeside", "Ashby"] * 10
    regions = list("abcdef") * 10
    assert normalize([*names, *["Oak Wood"] * 3], region=[*regions, *"bbb"])[0] == {"Oak Wood": "Oakwood"}
    assert normalize([*names, *["Oak Wood"] * 3], region=[*regions, *"eee"])[0] == {}


def test_spelling_that_its_row_repeats_is_kept(normalize):
    names, emails = ["Jonathan", "Margaret", "Theodore"] * 20, [f"user{index}" for index in range(60)]
    assert normalize([*names, "Jonaathan"], login=[*emails, "user60"])[0] == {"Jonaathan": "Jonathan"}
    assert normalize([*names, "Jonaathan"], login=[*emails, "jonaathan7"])[0] == {}


def test_aliases_of_a_domain_take_the_spelling_of_the_column(normalize):
    repairs = {
        "DE": "Germany",
        "Deutschland": "Germany",
        "germany": "Germany",
        "Germny": "Germany",
        "spain": "Spain",
    }
    assert normalize([*COUNTRIES, *repairs, "Gondor"]) == (repairs, {"Gondor": "domain"})
    assert normalize(["TX", "OH", "CA", "WA"] * 20 + ["Texas", "Vermont"])[0] == {
        "Texas": "TX",
        "Vermont": "VT",
    }
    assert normalize(["Yes", "No"] * 20 + ["Y", "no"])[0] == {"Y": "Yes", "no": "No"}


@pytest.mark.parametrize("name", ["Republic of Ireland", "Northern Ireland", "Iran", "France?", "Other"])
def test_valid_name_near_a_member_is_not_changed(normalize, name):
    assert normalize([*COUNTRIES, *[name] * 5]) == ({}, {})


def test_letter_case_follows_a_column_that_shows_case_errors(normalize):
    towns = ["Elm Grove", "Oakwood", "Pine Hill", "McKay Point", "Fairview"] * 10
    twins = {"ELM GROVE": "Elm Grove", "OAKWOOD": "Oakwood", "FAIRVIEW": "Fairview"}
    assert normalize([*towns, *twins, "MCKAY FALLS"])[0] == twins | {"MCKAY FALLS": "McKay Falls"}
    assert normalize([*towns, "NVIDIA", "adidas"]) == ({}, {})


def test_context_log_ratios_equal_brute_force():
    rng = np.random.default_rng(0)
    ids = rng.integers(8, size=120)
    contexts = np.where(rng.random(120) < 0.9, ids // 2, rng.integers(4, size=120))
    vocabulary = Vocabulary(
        ("value", "context"),
        (ValueFormat(),) * 2,
        np.array(list("abcd"), object),
        np.ones(4, int),
        np.zeros(4),
    )
    context = RowContext(vocabulary, np.stack([contexts, contexts], 1), 0, NormalizationHyperparameters())
    left, right = np.array([0, 0, 5]), np.array([1, 2, 4])
    support, objection, [kappa, *_] = context.compare_values(ids, left, right)
    expected = [
        np.mean(
            [
                np.log(1 - kappa + kappa * (contexts[ids == other] == x).mean() / (contexts == x).mean())
                for x in contexts[ids == one]
            ]
        )
        for one, other in zip(left, right, strict=True)
    ]
    assert support + objection == pytest.approx(expected)
    assert 0.5 < kappa < 0.9 and support[0] > 0 > objection[1]
