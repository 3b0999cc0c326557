import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.datasets.generators import make_orders
from holo.io.dataframes import read_frame
from holo.io.sources import read_source
from holo.table.table import CellEdits

RULES = ["zip -> city, state", "sku -> product, unit_price", "never t1.shipped_on < t1.ordered_on"]
FAST_SETTINGS = {"trainer.steps": 0, "inference.rounds": 2}
ORDERS = make_orders(300, 1)


@pytest.fixture(scope="module")
def repair_with():
    """Fit once, and return a function that applies a repair method to that fit."""
    labels = pd.DataFrame({"row": [0], "column": "city", "value": "Atlantis", "verdict": "is"})
    fitted = holo.clean(
        ORDERS.dirty, RULES, labels=labels, key="order_id", read_only="state", settings=FAST_SETTINGS
    )

    def run_method(method, **overrides):
        outcome = fitted._outcome
        settings = outcome.checkpoint.settings.with_overrides({"method.name": method, **overrides})
        return replace(
            fitted,
            _outcome=replace(
                outcome, checkpoint=replace(outcome.checkpoint, settings=settings)
            ).apply_repair_method(),
        )

    return run_method


@pytest.mark.parametrize("method", ["holistic", "subset", "joint"])
def test_method_reports_changes_and_keeps_labelled_and_read_only_cells(repair_with, method):
    result = repair_with(method)
    table, repairs = result.table, result.cells.query("action == 'repaired'")
    changed = (table != ORDERS.dirty.loc[table.index]).stack()
    assert set(changed[changed].index) == set(zip(repairs["row"], repairs["column"], strict=True))
    assert table["city"].get(0, "Atlantis") == "Atlantis" and "state" not in set(repairs["column"])
    assert result.cells["reason"].str.len().min() > 0 and not result.cells.duplicated(["row", "column"]).any()
    violation_count = holo.check(table, RULES).rules["violations"].sum()
    assert (
        result.counts["violations"]
        == violation_count
        < holo.check(ORDERS.dirty, RULES).rules["violations"].sum() / 2
    )
    assert method == "joint" or violation_count == 0
    assert len(table) + len(result.dropped) == 300 and (len(result.dropped) > 0) == (method == "subset")
    assert repair_with(method, **{"decision.flag_only": True}).table.equals(ORDERS.dirty)


@pytest.mark.parametrize("method", ["holistic", "subset"])
def test_keep_repairs_starts_from_posterior_repairs(repair_with, method):
    def count_correct_cells(result):
        return (result.table == ORDERS.clean.loc[result.table.index]).to_numpy().sum()

    result = repair_with(method, **{"method.keep_repairs": True})
    assert holo.check(result.table, RULES).passed and count_correct_cells(result) > count_correct_cells(
        repair_with(method)
    )


def test_queries_and_samples_exclude_dropped_rows(repair_with):
    result = repair_with("subset")
    assert result.query("SELECT count(*) AS n FROM t", samples=5)["n"].tolist() == [len(result.table)]
    first, second = result.sample(2)
    assert first.index.equals(result.table.index) and first.dtypes.equals(ORDERS.dirty.dtypes)
    error_counts = [
        (table != ORDERS.clean.loc[first.index]).to_numpy().sum() for table in (first, second, result.table)
    ]
    assert max(error_counts[:2]) < error_counts[2]


def test_clean_command_writes_dropped_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["zip;city", *["1;Rome"] * 4, '1;"Ro\nma"', *["2;Oslo"] * 3, ""]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    (tmp_path / "rules.txt").write_text("zip -> city")
    command = "clean table.csv --rules rules.txt --method subset --set trainer.steps=0"
    assert "1 rows were dropped" in CliRunner().invoke(app, command.split()).stdout
    assert (tmp_path / "out/cleaned.csv").read_text() == "\n".join(lines[:5] + lines[6:])
    assert (tmp_path / "out/dropped.csv").read_text() == '_row,_rule,zip,city\n4,zip -> city,1,"Ro\nma"\n'
    assert json.loads((tmp_path / "out/summary.json").read_text())["counts"]["violations"] == 0
    assert CliRunner().invoke(app, ["query", "out", "SELECT count(*) FROM t"]).stdout.split()[-4:] == list(
        "7771"
    )


def test_every_format_supports_dropping_rows(tmp_path):
    frame = pd.DataFrame({"n": [1, 2, 3], "text": ["a", "b", "c"]})
    edits = CellEdits(np.array([2]), np.array([1]), np.array(["z"], object), dropped_rows=np.array([1]))
    for table_input in (frame, frame.to_numpy(), pa.table(frame), pl.from_pandas(frame)):
        assert read_frame(read_frame(table_input).apply_edits(edits)).table.columns[1].to_pylist() == [
            "a",
            "z",
        ]
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        frame.to_sql("t", database, index=False)
    for name in ("t.parquet", "t.jsonl", "t.xlsx", "t.db"):
        source = read_source(tmp_path / name)
        source.write_copy(path := tmp_path / f"new{source.suffix}", edits)
        assert read_source(path).table.get_column("text").to_pylist() == [
            "a",
            *[""] * (name == "t.xlsx"),
            "z",
        ]
    source.write_table("kept", edits)
    assert read_source(tmp_path / "t.db", table="kept").table.get_column("n").to_pylist() == ["1", "3"]


def test_hyperparameter_override_changes_result_and_is_saved(repair_with, tmp_path):
    result = repair_with("joint", **{"method.hyperparameters.max_configurations": 50})
    assert any("too large" in note for note in result.notes)
    assert not any("too large" in note for note in repair_with("joint").notes)
    result.save(tmp_path / "model.holo")
    settings = holo.load(tmp_path / "model.holo").checkpoint_.settings
    assert settings.method.hyperparameters.max_configurations == 50
