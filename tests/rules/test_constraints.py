"""Foreign keys, temporal dependencies and matching dependencies in `check`, against brute force."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from rapidfuzz.distance import Levenshtein
from typer.testing import CliRunner

from holo.cli.main import app
from holo.errors import InputError
from holo.rules.api import check

SEEDS = range(6)


def make_table(seed, row_count, **choices):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({name: rng.choice(values, row_count) for name, values in choices.items()})


def assert_equals_brute_force(result, table, is_conflict):
    rows = list(table.itertuples())
    conflicts = np.array(
        [[left is not right and is_conflict(left, right) for right in rows] for left in rows]
    )
    violations = result.violations
    assert violations["row"].tolist() == np.flatnonzero(conflicts.any(1)).tolist()
    assert violations["violations"].tolist() == conflicts.sum(1)[violations["row"]].tolist()
    assert violations["partner_row"].tolist() == conflicts.argmax(1)[violations["row"]].tolist()
    assert result.rules["violations"].tolist() == [conflicts.sum() // 2]
    is_retained = ~table.index.isin(violations["row"][violations["exception"]])
    assert not conflicts[is_retained][:, is_retained].any()
    assert conflicts[~is_retained][:, is_retained].any(1).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_orphans_equal_brute_force(seed):
    table = make_table(seed, 40, a=["x", "y", "X", "", " "], n=["1", "2.0", "3", "4", ""], kind=["p", "q"])
    parent = make_table(seed + 100, 5, a=["x", "y", ""], n=["1.0", "2", "3", ""], state=["on", "on", "off"])

    def get_key(row, names):
        texts = [getattr(row, name).strip() for name in names]
        return all(texts) and tuple(text.removesuffix(".0") for text in texts)

    for names in (["a"], ["n"], ["a", "n"]):
        for is_conditional in (False, True):
            rule = f"{', '.join(names)} references p({', '.join(names)})"
            rule = f"kind = 'p', {rule} where state != 'off'" if is_conditional else rule
            keys = {
                get_key(row, names) for row in parent.itertuples() if row.state == "on" or not is_conditional
            }
            expected = [
                row.Index
                for row in table.itertuples()
                if get_key(row, names) not in (False, *keys) and (row.kind == "p" or not is_conditional)
            ]
            assert check(table, rule, related={"p": parent}).violations["row"].tolist() == expected


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.DataFrame])
@pytest.mark.parametrize(
    "buyers", [[1, None, None, 7, 2], [1.0, None, None, 7.5, 2.0], ["1", "", None, "7", "2"]]
)
def test_typed_frames_give_same_orphans_and_row_count(convert, buyers):
    table = convert({"buyer": buyers, "note": ["a", "b", None, None, "c"]})
    result = check(table, "buyer references p.id", related={"p": convert({"id": [2, 1, None]})})
    assert (result.violations["row"].tolist(), result.row_count) == ([3], 4)
    assert result.violations["values"][0].startswith("buyer=7")


def test_keys_compare_as_dates_and_keep_leading_zeros_and_long_numbers():
    def find_orphans(keys, parent_keys):
        related = {"p": pd.DataFrame({"id": parent_keys})}
        return (
            check(pd.DataFrame({"key": keys}), "key references p.id", related=related)
            .violations["row"]
            .tolist()
        )

    assert find_orphans(["31/01/2024", "01/02/2024"], ["2024-01-31", "2024-01-02"]) == [1]
    assert find_orphans(["007", "7"], ["007", "008"]) == [1]
    assert find_orphans([2**53, 2**53 + 1], [str(2**53)]) == [1]
    assert find_orphans(["a"], []) == [0]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("duration", "hours"), [("2 days", 48), ("7 hours", 7), ("0 seconds", 0)])
def test_temporal_violations_equal_brute_force(seed, duration, hours):
    times = ["", *pd.date_range("2024-02-27", periods=80, freq="h").strftime("%Y-%m-%d %H:%M:%S")]
    table = make_table(seed, 40, person=["a", "b", ""], city=["x", "y", "z", ""], at=times, n=[1, 1, 1, 2])

    def is_conflict(left, right):
        is_filled = all(row.person and row.city and row.at and row.n == 1 for row in (left, right))
        is_near = is_filled and abs(pd.Timestamp(left.at) - pd.Timestamp(right.at)) <= pd.Timedelta(
            hours=hours
        )
        return is_near and left.person == right.person and left.city != right.city

    assert_equals_brute_force(
        check(table, f"n = 1, person -> city within {duration} of at"), table, is_conflict
    )


def test_time_column_must_have_one_reading():
    def check_times(times, unit="days"):
        return check(pd.DataFrame({"a": "x", "b": ["p", "q"], "t": times}), f"a -> b within 2 {unit} of t")

    assert not check_times([2020, 2022], "years")
    assert not check_times([20240131, 20240201])
    assert check_times(["", ""])
    for times, unit, message in (
        (["soon", "later"], "days", "neither dates nor numbers"),
        (["01/02/2024", "02/02/2024"], "days", "day-first or month-first"),
        (["2024-01-01", "2024-01-02"], "months", "no fixed length"),
    ):
        with pytest.raises(InputError, match=message):
            check_times(times, unit)


@pytest.mark.parametrize("seed", SEEDS)
def test_matching_violations_equal_brute_force(seed):
    names = ["", "ann", "anna", "Anna", "hanna", "hannah", "bob", "rob", "robert"]
    table = make_table(seed, 30, name=names, zip=["1", "1", "2", ""], phone=["5", "5.0", "6", ""], n=[1])

    def is_conflict(left, right):
        return bool(
            all(row.name and row.zip and row.phone for row in (left, right))
            and Levenshtein.distance(left.name.lower(), right.name.lower()) <= 1
            and left.zip == right.zip
            and float(left.phone) != float(right.phone)
        )

    assert_equals_brute_force(check(table, "edit(fold(name)) <= 1, zip -> phone"), table, is_conflict)


def test_constraints_accept_table_without_rows():
    table = pd.DataFrame({"a": [], "b": [], "t": []}, dtype=str)
    rules = ["a, b references p.a, p.b", "a -> b within 1 day of t", "edit(a) <= 1 -> b", "at least 0 rows"]
    assert check(table, rules, related={"p": table})


def test_unknown_related_table_or_column_is_named():
    table, related = pd.DataFrame({"a": [1]}), {"customers": pd.DataFrame({"id": [1]})}
    with pytest.raises(InputError, match=r"--related customer=TABLE.*Did you mean 'customers'"):
        check(table, "a references customer.id", related=related)
    with pytest.raises(InputError, match="'customers' has no column 'ID'"):
        check(table, "a references customers.ID", related=related)
    with pytest.raises(InputError, match="must map names to tables"):
        check(table, "a references customers.id", related=table)


def test_commands_read_declared_keys_and_related_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("shop.db")) as database:
        database.executescript(
            """CREATE TABLE customers (id INTEGER PRIMARY KEY);
            CREATE TABLE items (sku TEXT, size TEXT, PRIMARY KEY (sku, size));
            CREATE TABLE orders (buyer INTEGER REFERENCES customers, sku TEXT, size TEXT,
                shop REFERENCES absent (id),
                FOREIGN KEY (sku, size) REFERENCES items (SKU, size));
            INSERT INTO customers VALUES (1), (2);
            INSERT INTO items VALUES ('a', 'S'), ('b', 'M');
            INSERT INTO orders VALUES (1, 'a', 'M', 1), (3, 'b', 'M', 1), (NULL, 'c', NULL, 1);"""
        )

    def run_holo(*arguments):
        return CliRunner().invoke(app, list(arguments))

    result = run_holo("check", "sqlite:///shop.db", "--table", "orders")
    assert (result.exit_code, "Skipped the declared foreign key `shop" in result.output) == (1, True)
    expected = [[1, "buyer references customers.id"], [0, "sku, size references items.sku, items.size"]]
    assert pd.read_csv("checked/violations.csv")[["row", "rule"]].to_numpy().tolist() == expected
    assert run_holo("check", "shop.db", "--table", "orders", "--set", "declared_keys=false").exit_code == 2
    assert run_holo("discover", "shop.db", "--table", "orders").exit_code == 0
    assert "\nbuyer references customers.id\n" in (tmp_path / "discovered/rules.txt").read_text()

    (tmp_path / "orders.csv").write_text("buyer,total\n1,5\n3,6\n")
    (tmp_path / "rules.txt").write_text("buyer references customers.id\n")
    (tmp_path / "customers.csv").write_text("id,name\n1,a\n")
    with pd.ExcelWriter("shop.xlsx") as workbook:
        for sheet, keys in (("Other", [1, 3]), ("Customers", [1, 2])):
            pd.DataFrame({"id": keys, "name": "a"}).to_excel(workbook, sheet_name=sheet, index=False)
    for address in (
        "customers.csv",
        "customers=shop.db",
        "customers=shop.xlsx",
        "customers=shop.xlsx#Customers",
    ):
        assert run_holo("check", "orders.csv", "--rules", "rules.txt", "--related", address).exit_code == 1
        assert json.loads((tmp_path / "checked/summary.json").read_text())["counts"]["violating_rows"] == 1
