"""Match rules, sources, and the rules for the surviving value."""

from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.io.columns import ColumnOptions
from holo.io.dataframes import read_frame
from holo.matching.constraints import MatchConstraints, MatchRule, parse_match_rules
from holo.matching.merging import MergedRecords

CUSTOMERS = pd.DataFrame(
    [
        ("John Smith", "12 Oak Street", "Boston", "A1", "crm"),
        ("Jon Smith", "12 Oak St", "Boston", "", "web"),
        ("John Smith", "12 Oak Street", "Boston", "B2", "web"),
        ("Mary Jones", "4 Elm Road", "Denver", "C3", "crm"),
        ("M. Carter", "77 Hill Lane", "Austin", "c-3", "shop"),
        ("Peter Brown", "99 Pine Ave", "Reno", "", "shop"),
    ],
    columns=["name", "address", "city", "tax id", "feed"],
)
RULES = 'must match: same "tax id"  # one taxpayer\n\nNever match: different "tax id"'


def test_rules_join_and_separate_rows_and_apply_to_new_rows(tmp_path):
    holo.Matcher(ignore=["tax id", "feed"], rules=RULES).fit(CUSTOMERS).save(tmp_path / "model.holo")
    matcher = holo.load(tmp_path / "model.holo")
    clusters = matcher.labels_
    assert clusters[3] == clusters[4] and clusters[0] != clusters[2] and clusters[1] in clusters[[0, 2]]
    new_rows = CUSTOMERS.iloc[[0, 0, 5]].assign(**{"tax id": ["B2", "Z9", "C3"]})
    assert matcher.predict(new_rows).tolist() == [clusters[2], clusters.max() + 1, clusters[3]]
    assert parse_match_rules("\n".join(matcher.rules)) == parse_match_rules(RULES)


def test_labels_override_rules():
    labels = pd.DataFrame({"left_row": [0, 3], "right_row": [2, 4], "match": ["yes", "no"]})
    result = holo.dedupe(CUSTOMERS, labels, ignore="feed", rules=RULES, progress=False)
    clusters = result.clusters["cluster"]
    assert clusters[0] == clusters[2] and clusters[3] != clusters[4]
    assert any("Must-match pairs" in note for note in result.notes)


def test_cluster_has_at_most_one_row_per_source(people):
    table, entity_ids = people[0][:300], pd.Series(people[1][:300])
    sources = entity_ids.groupby(entity_ids).cumcount() % 3
    table = pd.concat([table.assign(feed=sources), table[:30].assign(feed=sources)], ignore_index=True)
    result = holo.dedupe(table, source="feed", progress=False)
    assert not table.assign(cluster=result.clusters["cluster"]).duplicated(["cluster", "feed"]).any()
    assert result.counts["duplicates"] > 0.9 * (sources > 0).sum() and "feed" not in result.kinds


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=7),
    st.sampled_from([(("a",), ()), ((), ("a",)), (("a",), ("b",)), ((), ("a", "b"))]),
)
def test_violation_is_found_if_brute_force_finds_one(rows, columns):
    clusters, first_hashes, second_hashes = torch.tensor(rows).T.contiguous()
    hashes = {"a": first_hashes, "b": second_hashes}
    expected_pairs = {
        (left, right)
        for left, right in combinations(range(len(rows)), 2)
        if clusters[left] == clusters[right]
        and all(0 != hashes[name][left] == hashes[name][right] for name in columns[0])
        and all(0 != hashes[name][left] != hashes[name][right] != 0 for name in columns[1])
    }
    violations = MatchConstraints((MatchRule(False, *columns),), hashes).find_violations(clusters)
    pairs = set(zip(violations.left.tolist(), violations.right.tolist(), strict=True))
    assert pairs <= expected_pairs and bool(pairs) == bool(expected_pairs)


def test_link_command_obeys_rules_and_writes_linked_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    left, right = CUSTOMERS.iloc[[0, 3, 5], :4], CUSTOMERS.iloc[[2, 4, 5]].rename(columns={"tax id": "vat"})
    left.to_csv("left.csv", index=False)
    right.to_parquet("right.parquet", index=False)
    Path("rules.txt").write_text(RULES)
    arguments = ["link", "left.csv", "right.parquet", "--rules", "rules.txt", "--align", "tax id=vat"]
    assert (result := CliRunner().invoke(app, arguments)).exit_code == 0, result.output
    linked = pd.read_csv("out/linked.csv")
    assert linked[["left_name", "right_name", "feed"]].to_numpy().tolist() == [
        ["Mary Jones", "M. Carter", "shop"],
        ["Peter Brown", "Peter Brown", "shop"],
    ]
    frame = holo.link(left, right, rules="rules.txt", align={"tax id": "vat"}, progress=False).linked
    assert frame.columns.tolist() == linked.columns.tolist() and frame["vat"].tolist() == ["c-3", ""]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("commonest", "Jon"),
        ("longest", "Jonathan"),
        ("newest:seen", "Johnny"),
        ("longest; name=oldest:seen", "John"),
        ("source:web,shop", "Jonathan"),
        ("source:app", "Jon"),
    ],
)
def test_keep_selects_surviving_value(keep, expected):
    frame = pd.DataFrame(
        {
            "name": ["John", "Jon", "Jon", "Jonathan", "Johnny", ""],
            "seen": ["28/01/2020", "", "02/03/2021", "15/06/2022", "01/02/2023", "01/01/2024"],
            "feed": ["crm", "crm", "crm", "web", "shop", "app"],
        }
    )
    options = ColumnOptions(source_column="feed")
    merged = MergedRecords.from_clusters(read_frame(frame).table, options, torch.zeros(6).long(), keep, {})
    assert merged.to_frame(frame)["name"].tolist() == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": "must match: name"}, "Line 1 of the rules is not a match rule"),
        ({"rules": ["", "must match: different city"]}, "Line 2.*only 'same'"),
        ({"rules": "never match: same citty"}, "Did you mean 'city'"),
        ({"rules": "absent.txt"}, "absent.txt"),
        ({"source": "fed"}, "Did you mean 'feed'"),
        ({"keep": "latest"}, "not a rule for keep"),
        ({"keep": {"nam": "longest"}}, "Did you mean 'name'"),
        ({"keep": "newest:city"}, "dates or numbers"),
        ({"keep": "source:crm"}, "Add --source"),
        ({"keep": "source:erp", "source": "feed"}, "no value 'erp'"),
    ],
)
def test_invalid_rule_raises_input_error(options, message):
    with pytest.raises(holo.InputError, match=message):
        holo.dedupe(CUSTOMERS, progress=False, **options)
