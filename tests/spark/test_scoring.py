import json
import os
import signal
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import holo
import holo.spark
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cli.main import app
from holo.datasets.generators import make_orders
from holo.datasets.related import make_histories, make_sales
from holo.realizer.error_types import ERROR_TYPES
from holo.spark.scoring import read_model

PLUGIN_PATH = Path(__file__).parents[1] / "plugins" / "word_order.py"
OPTIONS = {"key": "order_id", "settings": {"trainer.steps": 0, "inference.rounds": 2}, "progress": False}
ORDERS = pa.Table.from_pandas(make_orders(600, 1).dirty, preserve_index=False).replace_schema_metadata()
ORDERS = ORDERS.append_column("tags.`x`", [[[row] for row in range(600)]])
ORDERS = ORDERS.append_column("seen", pa.repeat(pa.scalar(0, pa.timestamp("us", "UTC")), 600))


@pytest.fixture(scope="module")
def fitted_result():
    return holo.clean(ORDERS[:400], "zip -> city", **OPTIONS)


@pytest.fixture(scope="module")
def model(fitted_result, tmp_path_factory):
    fitted_result.save(path := tmp_path_factory.mktemp("model") / "model.holo")
    return path


def assert_same_result(result, expected):
    assert expected.counts["corrected"] > 10 and result.counts == expected.counts
    assert result.table.toArrow().to_pylist() == expected.table.to_pylist()
    assert result.cells.toArrow().to_pylist() == pa.table(expected.cells).to_pylist()


def assert_same_model(result, expected):
    checkpoint = read_model(result, {})
    assert CLEANER_FORMAT.to_bytes(checkpoint) == CLEANER_FORMAT.to_bytes(read_model(expected, {}))
    return checkpoint


def make_supervised_orders(row_count):
    """Return a narrow table, and options with labels by key and by index, a mapping and a reference."""
    orders, names = make_orders(row_count, 2), ["order_id", "city", "zip", "status"]
    table, clean = orders.dirty[names].copy(), orders.clean[names]
    table.loc[5::70, "status"] += " #"
    table.loc[3::500, "status"] = "gone"
    table.iloc[row_count // 2] = ""
    # Many rows of every partition equal the last one, whose label says that it is right.
    table.loc[1::3000, ["city", "zip"]] = table.loc[row_count - 1, ["city", "zip"]] = "Austin", "02101"
    cell_labels = pd.DataFrame({"row": [row_count - 1, 40], "column": "city", "value": ["Austin", "Oz"]})
    return pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata(), {
        "labels": [clean[5::70].sample(6, random_state=0), cell_labels],
        "mappings": pd.DataFrame({"column": ["status"], "observed": "gone", "expected": "shipped"}),
        "reference": clean[["zip", "city"]].drop_duplicates(),
    }


def test_clean_and_score_of_100000_rows_equal_one_machine(spark, tmp_path):
    def to_spark(table, name):
        """Spark's optimizer would copy each row of a frame that is created from an Arrow table."""
        paths = [str(tmp_path / f"{name}{index}.parquet") for index in range(2)]
        for path, part in zip(paths, (table[:45_000], table[45_000:]), strict=True):
            pq.write_table(part, path)
        return spark.read.parquet(paths[0]).union(spark.read.parquet(paths[1]))

    table, options = make_supervised_orders(100_000)
    options |= OPTIONS | {
        "settings": OPTIONS["settings"] | {"inference.fit_rows": 2000, "detection.steps": 5}
    }
    frame, expected = to_spark(table, "training"), holo.clean(table, **options)
    result = holo.spark.clean(frame, **options)
    assert_same_result(result, expected)
    assert {"label", "rewrite", "mapping", "reference"} <= set(expected.cells["kind"])
    assert (result.rules, result.notes) == (expected.rules, expected.notes)

    assert_same_model(result, expected)

    result.save(model_path := tmp_path / "spark.holo")
    new_table = table.set_column(3, "status", table["status"][::-1])
    cleaner = holo.load(model_path)
    assert_same_result(holo.spark.score(cleaner, to_spark(new_table, "new")), cleaner.inspect(new_table))


def test_score_registers_custom_error_type_before_reading_model(spark, to_spark, tmp_path, monkeypatch):
    settings, builtin_classes = {"realizer.custom": "word_order:WordOrder"}, dict(ERROR_TYPES._classes)
    monkeypatch.setattr(sys, "path", [str(PLUGIN_PATH.parent), *sys.path])
    monkeypatch.setattr(ERROR_TYPES, "_classes", dict(builtin_classes))
    spark.sparkContext.addPyFile(str(PLUGIN_PATH))
    names = ["Ada Lovelace", "Grace Hopper", "Barbara Liskov", "John Backus"] * 100
    corrupted = [" ".join(name.split()[::-1]) if row % 25 == 0 else name for row, name in enumerate(names)]
    table = pa.table({"name": corrupted, "site": ["north", "south"] * 200})
    holo.clean(table, settings=OPTIONS["settings"] | settings, progress=False).save(tmp_path / "model.holo")
    ERROR_TYPES._classes = builtin_classes.copy()

    result = holo.spark.score(tmp_path / "model.holo", to_spark(table), settings=settings)
    assert result.table.toArrow()["name"].to_pylist() == names
    assert result.cells.toArrow()["kind"].to_pylist() == ["word_order"] * 16


def test_clean_with_rule_based_method_runs_on_driver_within_memory_cells(to_spark):
    frame, options = to_spark(ORDERS[:400]), {"rules": "zip -> city", "method": "holistic", **OPTIONS}
    assert_same_result(holo.spark.clean(frame, **options), holo.clean(ORDERS[:400], **options))
    with pytest.raises(holo.InputError, match="6,800 cells are more than"):
        holo.spark.clean(frame, method="holistic", settings={"inference.memory_cells": 6000})


def test_score_command_measures_drift_over_whole_directory(spark, model, tmp_path, monkeypatch):
    """Only the last file lacks cities, which is enough for the column to drift in the whole table."""
    monkeypatch.chdir(tmp_path)
    table = ORDERS.set_column(4, "city", [[*ORDERS["city"][:250].to_pylist(), *[""] * 350]])
    pq.write_table(table, "whole.parquet")
    Path("night [1]").mkdir()
    for name, part in {"a": table[:50], "b": table[50:250], "c": table[250:]}.items():
        pq.write_table(part, f"night [1]/{name}.parquet")

    def run_score(*arguments):
        return CliRunner().invoke(app, ["score", str(model), *arguments])

    assert run_score("whole.parquet", "--out", "local").exit_code == 1
    completed = run_score("night [1]", "--spark", spark.sparkContext.master, "--out", "distributed")
    assert completed.exit_code == 1 and "Nothing was repaired in 'city'" in completed.output
    assert (
        pq.read_table("distributed/cleaned").to_pylist() == pq.read_table("local/cleaned.parquet").to_pylist()
    )
    assert Path("distributed/cells.csv").read_bytes() == Path("local/cells.csv").read_bytes()
    expected, summary = (
        json.loads(Path(directory, "summary.json").read_bytes()) for directory in ("local", "distributed")
    )
    assert all(expected[name] == summary[name] for name in ("counts", "columns", "drift"))

    Path("distributed/cleaned/mine.parquet").write_text("not Parquet")
    for table, directory, message in [
        ("night [1]", "distributed", "holo did not write"),
        ("night [1]", "night [1]/out", "would mix"),
        ("local/cells.csv", "other", "Check that it contains Parquet"),
    ]:
        rejected = run_score(table, "--spark", "local", "--out", directory)
        assert rejected.exit_code == 2 and message in rejected.output
    assert not Path("other").exists()


def test_clean_equals_in_memory_fit_after_executor_loss(to_spark, tmp_path):
    """The driver trains on a sample, and `max_counts` leaves some columns distributed."""
    marker_path, driver_pid = tmp_path / "lost", os.getpid()

    def kill_executor_once(frame):
        """A detector that flags nothing and kills its own executor once, in the last partition."""
        from pyspark import TaskContext

        task = TaskContext.get()
        if os.getpid() != driver_pid and task.partitionId() == 2 and not marker_path.exists():
            daemon_stat = Path(f"/proc/{os.getppid()}/stat").read_text()
            executor_pid = int(daemon_stat.rpartition(")")[2].split()[1])
            assert b"CoarseGrainedExecutorBackend" in Path(f"/proc/{executor_pid}/cmdline").read_bytes()
            marker_path.write_text(str(executor_pid))
            os.kill(executor_pid, signal.SIGKILL)
        return frame.isna()

    if not Path("/proc").exists():
        pytest.skip("finds its executor through /proc")
    histories, (sales, customers) = make_histories(600, 1), make_sales(600, 1)
    rows = pd.concat(
        [histories.dirty[["date", "customer", "city"]], sales.dirty[["buyer", "currency"]]], axis=1
    )
    rows.loc[[7, 300, 590], "buyer"] = customers["id"].iloc[0][:-1] + "x"
    table = pa.table({**ORDERS.select(["order_id", "tags.`x`", "seen"]).to_pydict(), **rows.to_dict("list")})
    options = OPTIONS | {
        "rules": "buyer -> currency\ncustomer -> city within 30 days of date",
        "settings": OPTIONS["settings"] | {"inference.fit_rows": 250},
        "detectors": [kill_executor_once],
    }
    expected = holo.clean(table, related={"customers": customers}, **options)
    related = {"customers": to_spark(pa.table(customers.to_dict("list")))}
    result = holo.spark.clean(to_spark(table), related=related, max_counts=300, **options)
    assert_same_result(result, expected)
    assert {"temporal", "foreign_key"} <= set(expected.cells["kind"])
    assert result.rules == expected.rules and not Path("/proc", marker_path.read_text()).exists()
    assert len(assert_same_model(result, expected).model.cooccurrence.group_value_counts.keys) > 300

    later_dates = (pd.to_datetime(rows["date"]) + pd.Timedelta(days=900)).astype(str)
    new_table = table.set_column(3, "date", [later_dates.tolist()])
    expected.save(tmp_path / "model.holo")
    cleaner = holo.load(tmp_path / "model.holo", detectors=options["detectors"])
    assert_same_result(holo.spark.score(cleaner, to_spark(new_table)), cleaner.inspect(new_table))
