import json

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from holo.cli.main import app
from holo.discovery.api import discover
from holo.rules.api import check


def discover_rules(table, *rules, **options):
    return discover(pd.DataFrame(table), *rules, progress=False, device="cpu", **options)


def get_rule_texts(discovered):
    return {rule.removeprefix("learned ") for rule in discovered.findings["rule"]}


def shuffle_random_cells(table, rate, rng):
    return table.apply(lambda column: column.mask(rng.random(len(table)) < rate, rng.permutation(column)))


@pytest.fixture(scope="module")
def staff():
    rng, row_count = np.random.default_rng(0), 1500
    office = rng.integers(60, size=row_count)
    salary = rng.integers(20, 45, row_count)
    hired = rng.integers(900, size=row_count)
    state, active = office % 6, rng.random(row_count) < 0.6
    day = np.datetime64("2020-01-01")
    table = pd.DataFrame(
        {
            "office": [f"O-{number:03}" for number in office],
            "phone": 5550000 + office * 7,
            "state": np.array(["Ohio", "Iowa", "Utah", "Texas", "Maine", "Idaho"])[state],
            "salary": salary * 1000,
            "rate": salary // 4 + np.array([7, 1, 12, 4, 0, 9])[state],
            "hired": (day + hired.astype("m8[D]")).astype(str),
            "reviewed": (day + (hired + rng.integers(200, size=row_count)).astype("m8[D]")).astype(str),
            "status": np.where(active, "active", "left"),
            "reason": np.where(active, "", rng.choice(["moved", "retired", "studies"], row_count)),
        }
    )
    return shuffle_random_cells(table, 0.004, rng).assign(
        badge=[f"B{number:05}" for number in rng.permutation(row_count)]
    )


@pytest.fixture(scope="module")
def discovered(staff):
    with torch.device("meta"):  # exposes any tensor that is made without a device
        return discover_rules(staff)


def test_discover_finds_each_rule_kind_in_noisy_table_with_few_extra_rules(discovered):
    assert get_rule_texts(discovered) >= {
        "office -> phone",
        "phone -> office",
        "office -> state",
        "state, salary -> rate",
        "unique badge",
        "never t1.hired > t1.reviewed",
        "never t1.state = t2.state and t1.salary > t2.salary and t1.rate < t2.rate",
        r"office matches '[A-Z]-\d{3}'",
        "status in ('active', 'left')",
    }
    assert any("status" in rule and "reason is" in rule for rule in get_rule_texts(discovered))
    assert len(discovered.dependencies) == 4 and len(discovered.findings) <= 15
    assert discovered.equivalent == [["office", "phone"]]
    repairable = discovered.predictable.query("use == 'repair'")
    assert set(repairable["column"]) == {"office", "phone", "state", "rate"}
    assert "hired" not in set(discovered.predictable["column"]) and repairable["accuracy"].min() > 0.95


def test_saved_rules_reproduce_exception_counts_in_check(staff, discovered, tmp_path):
    discovered.save(tmp_path / "rules.txt")
    rule_summary = check(staff, tmp_path / "rules.txt").rules
    assert rule_summary["rule"].tolist() == discovered.findings["rule"].tolist()
    assert (
        rule_summary["exceptions"] - discovered.findings["exceptions"]
    ).abs().max() <= 1  # the count for an order rule is approximate
    assert all("  # support " in line and "exception" in line for line in discovered.rules)


def test_discover_keeps_user_rules_and_omits_them_from_findings(staff):
    user_rules = ["phone -> state tolerate 9", "unique badge", "off office -> phone"]
    result = discover_rules(
        staff, user_rules, ignore=["hired", "reviewed", "rate"], settings={"rules.most": 2}
    )
    assert result.rules[:3] == user_rules
    assert result.dependencies[0] == {"determinant": ["phone"], "dependent": "office"}
    assert not get_rule_texts(result) & {"office -> phone", "unique badge", "phone -> state"}
    assert len(result.findings) == 2 and "rules.most" in result.notes[0]


def test_discover_excludes_continuous_determinants():
    rng = np.random.default_rng(2)
    item = rng.integers(1500, size=1500)
    table = {
        "code": item + 10_000,
        "profit": item * 1.37 + 0.005,
        "aisle": rng.integers(30, size=1500)[item],
    }
    assert "code -> aisle" in get_rule_texts(discover_rules(table, ignore="profit"))
    assert not discover_rules(table, ignore="code").dependencies


def test_discover_finds_conditional_dependency_composite_key_and_overlap_rule():
    rng, row_count = np.random.default_rng(1), 1200
    country, code = rng.choice(["US", "FR"], row_count), rng.integers(30, size=row_count)
    region = np.where(country == "US", code % 7, rng.integers(7, size=row_count))
    assert "country = 'US', code -> region" in get_rule_texts(
        discover_rules({"country": country, "code": code, "region": region})
    )

    room, week = np.divmod(rng.permutation(row_count), 30)
    assert get_rule_texts(discover_rules({"room": room, "week": week})) == {"unique room, week"}

    nights = rng.integers(1, 9, (40, 30))
    end = (nights + rng.integers(3, size=nights.shape)).cumsum(1)
    stays = {"room": np.arange(row_count) // 30, "start": (end - nights).ravel(), "end": end.ravel()}
    assert "never t1.room = t2.room and t1.start < t2.end and t1.end > t2.start" in get_rule_texts(
        discover_rules(stays)
    )


def test_discover_omits_dependencies_implied_by_formula():
    rng = np.random.default_rng(5)
    price = rng.integers(100, 110, 900) / 10
    count = rng.integers(1, 9, 900)
    fee = rng.integers(9, size=900)
    net = (price * count).round(2)
    table = pd.DataFrame(
        {"price": price, "count": count, "net": net, "fee": fee, "total": (net + fee).round(2)}
    )
    discovered = discover_rules(shuffle_random_cells(table, 0.004, rng))
    assert {"never t1.net != t1.price * t1.count", "never t1.total != t1.net + t1.fee"} <= get_rule_texts(
        discovered
    )
    assert "net, fee -> total" not in get_rule_texts(discovered)


def test_discover_tolerates_typos_but_rejects_ambiguous_determinant():
    rng = np.random.default_rng(2)
    shop = rng.integers(40, size=1000)
    state = pd.Series(np.where(shop < 2, "Texas", "Alabama"))
    state = state.mask(rng.random(1000) < 0.03, state.str[:-1] + "x")
    discovered = discover_rules({"shop": shop, "town": np.where(shop < 8, shop // 2, shop), "state": state})
    assert {"shop -> town", "town -> state"} <= get_rule_texts(
        discovered
    ) and "town -> shop" not in get_rule_texts(discovered)


@pytest.mark.parametrize(("seed", "row_count"), [(0, 40), (1, 300), (2, 3000)])
def test_discover_finds_no_rule_or_edge_in_independent_columns(seed, row_count):
    rng = np.random.default_rng(seed)
    table = {f"n{size}": rng.integers(size, size=row_count) for size in (2, 3, 5, 12, 40, 700, 10**6)}
    table |= {
        "skewed": rng.zipf(2.5, row_count),
        "rare": rng.random(row_count) < 0.04,
        "real": rng.normal(size=row_count),
    }
    discovered = discover_rules(table)
    assert set(discovered.findings["kind"]) <= {"format"}
    assert not discovered.structure and discovered.predictable.empty


def test_discover_recovers_bayesian_network_skeleton():
    rng = np.random.default_rng(3)

    def sample_bernoulli(probability):
        return rng.random(2000) < probability

    rain, hose = sample_bernoulli(0.3), sample_bernoulli(0.4)
    wet = sample_bernoulli(np.where(rain | hose, 0.9, 0.1))
    table = {
        "fall": sample_bernoulli(0.1 + 0.5 * wet),
        "rain": rain,
        "wet": wet,
        "hose": hose,
        "hat": sample_bernoulli(0.2 + 0.4 * rain),
    }
    edges = {"-".join(sorted(edge)) for edge in discover_rules(table).structure}
    assert edges == {"rain-wet", "hose-wet", "fall-wet", "hat-rain"}


@pytest.mark.parametrize(
    "table",
    [
        {"a": []},
        {"a": ["x"] * 30},
        {"a": [None] * 30, "b": range(30)},
        {"a": ["x", "y", None] * 10, "b": [None, None, "1"] * 10, "c": [1.5, np.inf, -np.inf] * 10},
        {"two\nlines": ["it's", "é(", "\\"] * 20, "never": ["[1]", "a\tb", "#"] * 20},
    ],
)
def test_degenerate_tables_pass_their_discovered_rules(table):
    assert check(pd.DataFrame(table), [*discover_rules(table).rules, "at least 0 rows"]).passed


def test_discover_command_writes_rules_and_preserves_edited_file(staff, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    staff[["office", "state"]].to_csv("table.csv", index=False)
    assert "learned office -> state" in CliRunner().invoke(app, ["discover", "table.csv"]).stdout
    summary = json.loads((tmp_path / "discovered/summary.json").read_text())
    assert summary["dependencies"] == [{"determinant": ["office"], "dependent": "state"}]
    assert [set(edge) for edge in summary["structure"]] == [{"office", "state"}]
    (tmp_path / "discovered/rules.txt").write_text("mine")
    assert "rules.new.txt" in CliRunner().invoke(app, ["discover", "table.csv"]).stdout
    assert (tmp_path / "discovered/rules.txt").read_text() == "mine"
