"""`run_score` reads CSV and Parquet files in chunks, with the same result as for the whole table."""

import json
import warnings
from unittest.mock import Mock

import pandas as pd
import pytest

from holo.cleaning import pipeline
from holo.cleaning.runs import run_score
from holo.datasets.generators import make_orders
from holo.errors import InputError
from holo.evaluation.cell_metrics import evaluate_cleaning_run
from holo.io.results import read_result_csv
from holo.io.sources import TableLocation
from holo.progress import StageTracker


@pytest.fixture(scope="module")
def batch(orders):
    """Training rows, a blank row, and rows with new customers."""
    blank_row = orders.dirty[:1].map(lambda _: "")
    return pd.concat([orders.dirty[:100], blank_row, make_orders(140, 2).dirty], ignore_index=True)


@pytest.fixture
def score_file(model_file, tmp_path):
    def score_file(frame, overrides, suffix=".csv"):
        path = tmp_path / f"batch{suffix}"
        if frame is not None:
            (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path, index=False)
        return run_score(
            model_file, [TableLocation(str(path))], tmp_path / "out", overrides, False, StageTracker()
        )

    return score_file


def read_table(path):
    return (
        pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, dtype=str, na_filter=False)
    )


def assert_equals_in_memory_result(run, cleaner, frame):
    with warnings.catch_warnings(action="ignore"):
        expected = cleaner.inspect(frame)
    cells = read_result_csv(run.get_path("cells.csv"))
    columns = ["row", "order_id", "column", "suggestion", "action", "reason"]
    assert read_table(run.get_path(run.summary["cleaned"])).equals(expected.table)
    assert cells[columns].to_numpy().tolist() == expected.cells[columns].astype(str).to_numpy().tolist()
    assert cells["p_error"].astype(float).tolist() == pytest.approx(
        expected.cells["p_error"].tolist(), abs=2e-4
    )
    assert (
        read_table(run.get_path("detections.parquet")).to_numpy().tolist()
        == expected.detections.to_numpy().tolist()
    )
    assert (run.summary["counts"], run.summary["notes"]) == (expected.counts, expected.notes)
    assert run.summary["drift"] == [vars(drift) for drift in expected.drift]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_chunked_score_equals_in_memory_score(score_file, cleaner, batch, suffix):
    run = score_file(batch, {"inference.chunk_cells": 120}, suffix)
    assert run.summary["counts"]["corrected"]
    assert_equals_in_memory_result(run, cleaner, batch)


@pytest.mark.parametrize(
    ("first_row", "last_row", "drifted_columns"), [(0, 80, []), (80, 240, ["unit_price"])]
)
def test_drift_is_computed_on_whole_file(score_file, cleaner, batch, first_row, last_row, drifted_columns):
    frame = batch.copy()
    frame.loc[first_row:last_row, "unit_price"] = [
        f"{70_000 + 131 * row}" for row in frame.loc[first_row:last_row].index
    ]
    run = score_file(frame, {"inference.chunk_cells": 120})
    assert [drift["column"] for drift in run.summary["drift"]] == drifted_columns
    assert (run.summary["columns"]["unit_price"]["repaired"] == 0) == bool(drifted_columns)
    assert_equals_in_memory_result(run, cleaner, frame)


def test_mostly_suspect_column_is_skipped_in_all_chunks_in_one_pass(score_file, cleaner, orders, monkeypatch):
    read_chunks = Mock(wraps=pipeline.read_chunks)
    monkeypatch.setattr(pipeline, "read_chunks", read_chunks)
    frame = orders.clean[:240].assign(category=orders.clean["category"].to_numpy()[::-1][:240])
    run = score_file(frame, {"inference.chunk_cells": 180})
    assert [(drift["column"], drift["measure"]) for drift in run.summary["drift"]] == [
        ("category", "suspect")
    ]
    assert read_chunks.call_count == 1
    assert_equals_in_memory_result(run, cleaner, frame)


def test_suspect_first_chunk_does_not_drift_the_file(score_file, cleaner, orders):
    frame = orders.clean[:600].copy()
    frame.loc[:119, "category"] = orders.clean["category"].to_numpy()[::-1][:120]
    run = score_file(frame, {"inference.chunk_cells": 180})
    assert not run.summary["drift"]
    assert_equals_in_memory_result(run, cleaner, frame)


def test_malformed_late_line_keeps_previous_results(score_file, orders, tmp_path):
    run = score_file(orders.dirty[:100], {"inference.chunk_cells": 80})
    orders.clean[:100].to_csv(tmp_path / "truth.csv", index=False)
    assert (
        evaluate_cleaning_run(run.output_directory, str(tmp_path / "truth.csv")).metrics["repair_precision"]
        > 0.8
    )
    before = {path: path.read_bytes() for path in run.output_directory.rglob("*") if path.is_file()}
    with (tmp_path / "batch.csv").open("a") as file:
        file.write("x," * 20 + "\n")
    with pytest.raises(InputError, match="line 102: the row has 21"):
        score_file(None, {"inference.chunk_cells": 80})
    assert {path: path.read_bytes() for path in run.output_directory.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_score_accepts_file_without_rows(score_file, batch, suffix):
    run = score_file(batch[:0], {}, suffix)
    assert list(read_table(run.get_path(f"cleaned{suffix}"))) == list(batch)
    assert len(read_result_csv(run.get_path("cells.csv"))) == run.summary["counts"]["rows"] == 0


def test_summary_has_time_and_memory_of_each_stage(score_file, batch):
    summary = json.loads(score_file(batch[:20], {}).get_path("summary.json").read_bytes())
    assert {"read", "score", "decide", "write"} <= set(summary["seconds"])
    assert set(summary["seconds"]) == set(summary["cpu_seconds"]) == set(summary["peak_mb"])
