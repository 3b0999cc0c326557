"""Foreign keys, temporal dependencies and matching dependencies in `clean` and `score`."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.datasets.related import make_histories, make_sales
from holo.repair.constraint_hyperparameters import KeyRepairHyperparameters
from holo.repair.similar_keys import SimilarKeyIndex
from holo.rules.related import RelatedTables

SHORT_FIT = {"inference.rounds": 1, "detection.steps": 5, "trainer.steps": 5}


def fit_cleaner(table, rules=None, **arguments):
    cleaner = holo.Cleaner(rules, settings=SHORT_FIT, device="cpu", **arguments)
    return cleaner, cleaner._fit_table(table, None)


def reload_cleaner(cleaner, directory):
    cleaner.save(directory / "model.holo")
    return holo.load(directory / "model.holo", device="cpu")


def get_actions(result, column):
    cells = result.cells[result.cells["column"] == column]
    return dict(zip(cells["row"], cells["action"], strict=True))


@pytest.fixture(scope="module")
def sales():
    example, customers = make_sales(500, 1)
    return example, customers, *fit_cleaner(example.dirty, related={"customers": customers})


@pytest.fixture(scope="module")
def histories():
    example = make_histories(700, 1, blip_rate=0.03)
    return example, *fit_cleaner(example.dirty, "customer -> city within 30 days of date")


@pytest.mark.parametrize(
    ("keys", "orphan", "expected"),
    [
        ([f"C{n:04}" for n in range(200)], "c-42", "C0042"),
        ([f"C{n:04}" for n in range(200)], "C00x42", "C0042"),
        ([f"C{n:04}" for n in range(200)], "C0200", None),
        ([f"C{n:03}" for n in range(1000)], "C1000", None),
        ([str(n * 7919 + 10**6) for n in range(200)], "1007991", "1007919"),
        (["Electronics", "Furniture", "Stationery"], "Electronis", "Electronics"),
        (["Australia", "Guatemala", "Madagascar", "Iceland"], "Ireland", None),
        (["US", "DE", "FR", "JP"], "UK", None),
        (["15", "2300", "870"], "-15", None),
    ],
)
def test_only_an_improbable_neighbor_explains_an_orphan(keys, orphan, expected):
    index = SimilarKeyIndex(pa.array(keys, pa.large_string()), KeyRepairHyperparameters(), 1e-7)
    candidates = index.weigh_candidates(pa.array([orphan], pa.large_string()))
    confident = candidates[candidates["weight"] >= 0.8 * (1 + candidates["weight"].sum())]
    assert [keys[key] for key in confident["key"]] == [expected] * bool(expected)


def test_clean_repairs_mistyped_keys_and_flags_true_orphans(sales):
    example, customers, _, result = sales
    assert result.rules[-1].startswith("learned buyer references customers.id")
    is_deleted = ~example.clean["buyer"].isin(customers["id"])
    assert (example.dirty["buyer"] != example.clean["buyer"]).sum() >= 5
    assert result.table[~is_deleted].equals(example.clean[~is_deleted])
    is_orphan = is_deleted & (example.dirty["buyer"] == example.clean["buyer"])
    assert {get_actions(result, "buyer")[row] for row in np.flatnonzero(is_orphan)} == {"flagged"}
    assert result.posterior.groupby(["row", "column"])["probability"].sum().to_numpy() == pytest.approx(
        1, abs=1e-3
    )
    assert b"Unlike the related table" in result.report().to_bytes()


def test_score_uses_stored_parent_unless_current_one_is_given(sales, tmp_path):
    example, customers, cleaner, result = sales
    cleaner = reload_cleaner(cleaner, tmp_path)
    assert cleaner.inspect(example.dirty).cells.equals(result.cells)
    current = pd.concat(
        [customers, pd.DataFrame([["C9999999", "newcomer@example.org", "Japan"]], columns=customers.columns)]
    )
    batch = pd.DataFrame([["C9999999", "newcomre@example.org", "JPY", "20"]], columns=example.dirty.columns)
    stale = cleaner.inspect(batch)
    assert (get_actions(stale, "buyer"), "as it was at the fit" in stale.notes[0]) == ({0: "flagged"}, True)
    fresh = cleaner.inspect(batch, related={"customers": current})
    assert (get_actions(fresh, "buyer"), fresh.table["email"][0], fresh.notes) == (
        {},
        "newcomer@example.org",
        [],
    )
    with pytest.raises(holo.InputError, match="Did you mean 'customers'"):
        cleaner.inspect(batch, related={"customer": current})


def test_model_stores_no_parent_keys_for_a_key_column(sales):
    _, customers, cleaner, _ = sales
    constraints = cleaner.checkpoint_.constraints.remove_values(["buyer"])
    assert "C0" not in repr(constraints) and "were not checked" in constraints.describe_stored_parents()[0]
    (foreign_key,) = constraints.with_related(RelatedTables({"customers": customers})).foreign_keys
    assert foreign_key.keys.to_pylist() == customers["id"].tolist()


def test_typo_that_gives_another_valid_key_is_attributed_to_the_key(sales):
    example, _, cleaner, _ = sales
    serial = pd.DataFrame(
        {"id": [f"C{n:07}" for n in range(600)], "email": [f"{n}@example.org" for n in range(600)]}
    )
    batch = pd.DataFrame([["C0000124", "123@example.org", "EUR", "20"]], columns=example.dirty.columns)
    cells = cleaner.inspect(batch, related={"customers": serial.assign(country="Spain")}).cells
    assert cells[["column", "suggestion", "action"]].to_numpy().tolist() == [
        ["buyer", "C0000123", "repaired"]
    ]


def test_clean_keeps_changes_and_lists_blips(histories):
    example, _, result = histories
    is_blip = example.dirty != example.clean
    assert (result.table == example.clean)[~is_blip].all(axis=None)
    for name in ("city", "price"):  # the first has a given rule, and the second is discovered
        assert np.isin(np.flatnonzero(is_blip[name]), list(get_actions(result, name))).mean() >= 0.8
    assert (result.table["city"] == example.clean["city"])[is_blip["city"]].mean() >= 0.6
    assert result.notes[0].startswith("price changes over date for each product")


def test_score_continues_the_training_history(histories, tmp_path):
    example, cleaner, result = histories
    cleaner = reload_cleaner(cleaner, tmp_path)
    assert get_actions(cleaner.inspect(example.dirty), "city") == get_actions(result, "city")
    last = example.clean.iloc[-1]
    old, new = last["city"], "Boston" if last["city"] != "Boston" else "Denver"

    def build_batch(days, cities):
        dates = (pd.Timestamp(last["date"]) + pd.to_timedelta(days, "D")).strftime("%Y-%m-%d")
        return pd.DataFrame({**last, "date": dates, "city": cities})

    assert get_actions(cleaner.inspect(build_batch([2, 4], [new, old])), "city") == {0: "repaired"}
    assert get_actions(cleaner.inspect(build_batch([2], [new])), "city") == {0: "flagged"}
    assert get_actions(cleaner.adapt(build_batch([60, 62], [new, new])), "city") == {}
    assert get_actions(cleaner.inspect(build_batch([64, 66], [old, new])), "city") == {0: "repaired"}


def test_similar_rows_vote_under_a_matching_dependency(tmp_path):
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list("bcdfgklmnprst"), 12)) for _ in range(30)]
    rows = [
        (name[:index] + name[index + 1 :], f"A{900 + number}")
        for number, name in enumerate(names)
        for index in range(0, 12, 2)
    ]
    truth = pd.DataFrame(rows, columns=["name", "account"])
    table = truth.copy()
    table.loc[8, "account"] = "A925"
    cleaner, result = fit_cleaner(table, "edit(name) <= 2 -> account")
    assert result.table.equals(truth)
    batch = pd.DataFrame({"name": [names[3], "someone else"], "account": ["A920", "A920"]})
    assert reload_cleaner(cleaner, tmp_path).transform(batch)["account"].tolist() == ["A903", "A920"]


def test_commands_use_declared_key_and_related_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("shop.db")) as database:
        database.executescript(
            """CREATE TABLE items (sku TEXT, size TEXT, PRIMARY KEY (sku, size));
            CREATE TABLE orders (sku TEXT, size TEXT, FOREIGN KEY (sku, size) REFERENCES items);
            INSERT INTO items VALUES ('cardigan', 'small'), ('cardigan', 'large'), ('trousers', 'small');
            INSERT INTO orders VALUES ('cardigna', 'large'), ('trousers', 'large'), ('trousers', 'small');"""
        )

    def run_holo(*arguments):
        result = CliRunner().invoke(app, list(arguments))
        assert result.exit_code == 0, result.output

    run_holo(
        "clean",
        "shop.db",
        "--table",
        "orders",
        *(f"--set={name}={value}" for name, value in SHORT_FIT.items()),
    )
    cells = pd.read_csv("out/cells.csv")[["row", "column", "action"]].to_numpy().tolist()
    assert cells == [[0, "sku", "repaired"], [1, "size", "flagged"]]
    (tmp_path / "new.csv").write_text("sku,size\nmittens,small\ncardigan,small\n")
    (tmp_path / "items.csv").write_text("sku,size\nmittens,small\n")
    run_holo("score", "out", "new.csv", "--related", "items=items.csv")
    assert pd.read_csv("scored/cells.csv")["row"].tolist() == [1]
    summary = json.loads((tmp_path / "scored/summary.json").read_text())
    assert summary["replay"]["options"]["--related"] == ["items=../items.csv"]
