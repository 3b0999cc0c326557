from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import holo
from holo.claims.fact_graph import BODY_COLUMNS, NO_STEP, BodyForm, FactGraph
from holo.cli.main import app
from holo.datasets.graphs import hold_out_claims, make_company_facts, write_graph_examples

TRIPLE = ["subject", "predicate", "object"]
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "data/example"
CITIES = pd.DataFrame(
    {
        "subject": [f"city {index}" for index in range(40)],
        "country": ["France", "Norway"] * 20,
        "mayor": [
            f"{first}{last} Smith" for first, last in product(["Al", "Ber", "Cor", "Dan", "Ev"], "aeiouylm")
        ],
        "area": [f"{100 + index}.50" for index in range(40)],
        "founded": [f"{1900 + index}-01-02" for index in range(40)],
    }
).melt("subject", var_name="predicate", value_name="object")


def judge_triples(triples, reference, **options):
    return holo.verify(pd.DataFrame(triples, columns=TRIPLE), reference, progress=False, **options)


@pytest.mark.parametrize("seed", range(4))
def test_bodies_equal_brute_force(seed, monkeypatch):
    monkeypatch.setattr("holo.claims.fact_graph._EDGE_BATCH_SIZE", 100)
    facts = np.array(np.nonzero(np.random.default_rng(seed).random((6, 2, 6)) < 0.2))
    edges = [(x, 2 * p, y) for x, p, y in facts.T[1:]] + [(y, 2 * p + 1, x) for x, p, y in facts.T[1:]]
    unique_edges = [edge for edge in edges if sum(edge[:2] == other[:2] for other in edges) == 1]

    def list_walks(edges):
        one_step = [(x, step, NO_STEP, y) for x, step, y in edges]
        return one_step + [
            (x, first, second, y) for x, first, z in edges for other, second, y in edges if other == z
        ]

    expected = {(6 * x + y, BodyForm.PATH, *steps) for x, *steps, y in list_walks(edges)}
    for (start, *steps, end), other in product(list_walks(unique_edges), range(6)):
        if end != other and (end != start or steps[1] == NO_STEP):
            expected |= {
                (6 * start + other, BodyForm.OTHER_OBJECT, *steps),
                (6 * other + start, BodyForm.OTHER_SUBJECT, *steps),
            }
    graph = FactGraph.from_facts(facts, 6).hide_facts(np.array([0]))
    bodies = pd.concat(graph.iterate_bodies(*np.divmod(np.arange(36), 6)))
    assert sorted(map(tuple, bodies[["pair", *BODY_COLUMNS]].to_numpy())) == sorted(expected)
    assert (facts[1, bodies["first_fact"]] == bodies["first_step"] // 2).all()


def test_held_out_claims_are_judged_precisely_and_cite_reference_rows():
    reference, claims = hold_out_claims(*make_company_facts(400, seed=5), 0.1)
    result = holo.verify(claims, reference, progress=False)
    judgments = result.judgments
    assert claims["is_true"][judgments["verdict"] == "supported"].mean() > 0.95
    assert claims["is_true"][judgments["verdict"] == "refuted"].mean() < 0.05
    assert min(result.counts["supported"], result.counts["refuted"]) > 0.2 * len(claims)
    assert {
        "member_of(x, z) and led_by(z, y) => reports_to(x, y)",
        "shares_desk_with(y, x) => shares_desk_with(x, y)",
        "member_of(x, z) and based_in(z, w) and w != y => not works_in(x, y)",
    } <= set(result.rules["rule"])
    assert "positive" not in set(result.rules.query("predicate in ('has_skill', 'lives_in')")["kind"])
    fact_texts = (
        reference["predicate"] + "(" + reference["subject"] + ", " + reference["object"] + ")"
    ).tolist()
    for claim in judgments[judgments["verdict"] != "unknown"].itertuples():
        assert claim.facts == " and ".join(fact_texts[int(row)] for row in claim.reference_rows.split())


def test_other_values_refute_and_possible_aliases_do_not():
    expected_judgments = {
        ("CITY  0", "Country", "france"): "supported",
        ("city 0", "area", "100.5"): "supported",
        ("city 0", "country", "Norway"): "refuted",
        ("city 0", "area", "7"): "refuted",
        ("city 0", "founded", "1900-01-03"): "refuted",
        ("city 0", "mayor", "Jo Brown"): "refuted",
        ("city 0", "country", "French Republic"): "unknown",
        ("city 0", "mayor", "Smith, Ala"): "unknown",
        ("city 0", "founded", "2 January 1900"): "unknown",
        ("city 0", "founded", "02-01-1900"): "unknown",
        ("city 0", "mayor", ""): "unknown",
        ("", "mayor", "Ala Smith"): "unknown",
        ("Atlantis", "country", "France"): "unknown",
        ("city 0", "contry", "France"): "unknown",
    }
    result = judge_triples(list(expected_judgments), CITIES)
    assert dict(zip(expected_judgments, result.judgments["verdict"], strict=True)) == expected_judgments
    assert "Did you mean 'country'" in result.notes[0]


def test_path_refutes_asymmetric_predicate_and_disagreeing_rules_give_unknown():
    rng = np.random.default_rng(0)
    pairs = np.sort(rng.integers(150, size=(600, 2))) + np.array([0, 1])
    cites = pd.DataFrame({"subject": pairs[:, 1], "predicate": "cites", "object": pairs[:, 0]}).astype(str)
    [claim] = judge_triples([cites.iloc[0, ::-1].tolist()], cites).judgments.itertuples()
    assert (claim.verdict, claim.rule) == ("refuted", "cites(y, x) => not cites(x, y)")
    capitals = CITIES[CITIES["predicate"] == "country"].assign(predicate="state")
    reference = pd.concat([CITIES, capitals[1:], capitals[:1].assign(object="Norway")])
    [claim] = judge_triples(
        [("city 0", "state", "France")], reference, min_confidence=0.8
    ).judgments.itertuples()
    assert (claim.verdict, claim.reason, claim.rule.count("=>")) == ("unknown", "rules disagree", 2)


@pytest.mark.parametrize("claim_count", [0, 2])
def test_tiny_reference_only_supports_its_facts(claim_count):
    result = judge_triples(
        [("city 0", "country", "France"), ("city 0", "country", "Norway")][:claim_count], CITIES[:1]
    )
    assert result.judgments["verdict"].tolist() == ["supported", "unknown"][:claim_count]
    assert result.rules.empty and "1 fact" in result.report().html


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        (CITIES.rename(columns={"object": "objects"}), {}, "reference has no column 'object'.*--object"),
        (CITIES.assign(object=""), {}, "no row with a subject"),
        (CITIES, {"subject": "object"}, "three different"),
        (CITIES, {"settings": {"verify.folds": 1}}, "at least 2"),
    ],
)
def test_invalid_input_names_the_cause(reference, options, message):
    with pytest.raises(holo.InputError, match=message):
        judge_triples([], reference, **options)


def test_command_writes_judgments_rules_and_report_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CITIES.to_parquet("facts.parquet")
    Path("claims.csv").write_text("City,Predicate,Object\ncity 0,mayor,=<b>\ncity 1,country,Norway\n")
    arguments = ["verify", "claims.csv", "--reference", "facts.parquet", "--subject", "city"]
    assert "1 supported, 1 refuted, 0 unknown" in CliRunner().invoke(app, arguments).stdout
    assert ",'=<b>,refuted," in Path("verified/judgments.csv").read_text()
    assert pd.read_csv("verified/horn_rules.csv")["claims"].sum() == 1
    assert "=&lt;b&gt;" in Path("verified/report.html").read_text()


def test_bundled_examples_equal_generator_output(tmp_path):
    write_graph_examples(tmp_path)
    for path in tmp_path.glob("*/*.csv"):
        assert path.read_bytes() == (EXAMPLE_DIRECTORY / path.relative_to(tmp_path)).read_bytes()
