"""A file that is cleaned in chunks gives the model and the results of the same table in memory."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import holo
from holo.cleaning import encoding, normalization, pipeline, training
from holo.cleaning.encoded_chunks import EncodedChunk
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cleaning.options import CleaningOptions
from holo.cleaning.runs import run_clean, run_score
from holo.datasets.generators import make_orders
from holo.datasets.related import make_histories, make_sales
from holo.inference.shards import Shard
from holo.io.base import ChunkedSource
from holo.io.dataframes import read_frame
from holo.io.sources import TableLocation
from holo.progress import StageTracker
from holo.supervision.preprocessing import PreprocessedTable
from holo.table.fingerprints import compute_fingerprints
from holo.table.source_table import SourceTable
from holo.table.table import Table

SETTINGS = {
    "trainer.steps": 5,
    "detection.steps": 5,
    "inference.rounds": 2,
    # Each sample is a small part of the table.
    "inference.fit_rows": 300,
    "discovery.hyperparameters.claims.detection_rows": 300,
    "normalization.hyperparameters.context_rows": 300,
    "realizer.hyperparameters.rewrites.determinant_sample_size": 300,
    "supervision.hyperparameters.alignment_sample_size": 300,
    "inference.chunk_cells": 200,  # a file chunk has ten times as many
}
CHUNKED_SETTINGS = SETTINGS | {"inference.memory_cells": 2500}


def run_both(table, directory, suffix=".csv", **options):
    """Return the runs in memory and in chunks, and the most rows that the second held in one object."""
    path = directory / f"table{suffix}"
    (table.to_csv if suffix == ".csv" else table.to_parquet)(path, index=False)

    def clean_file(name, settings):
        cleaning_options = CleaningOptions(**options | {"settings": settings | options.get("settings", {})})
        return run_clean(TableLocation(str(path)), directory / name, cleaning_options, StageTracker())

    in_memory = clean_file("whole", SETTINGS)
    row_counts = []

    def record_rows(owner, name, count_rows):
        def call_and_record(*arguments, **keywords):
            result = function(*arguments, **keywords)
            row_counts.append(count_rows(arguments[0] if result is None else result))
            return result

        function = getattr(owner, name)
        patch.setattr(owner, name, call_and_record)

    with pytest.MonkeyPatch.context() as patch:
        record_rows(SourceTable, "__init__", len)
        record_rows(Table, "__init__", lambda table: len(table) * (len(table.columns) > 3))
        for owner in (Shard, EncodedChunk, PreprocessedTable):
            record_rows(owner, "__init__", lambda rows: len(rows.codes))
        for module in (encoding, normalization, training):
            record_rows(module, "collect_codes", len)
        patch.setattr(ChunkedSource, "single_chunk", property(lambda _: pytest.fail("loaded all rows")))
        return in_memory, clean_file("chunked", CHUNKED_SETTINGS), max(row_counts)


def assert_same_run(in_memory, chunked):
    *notes, last_note = chunked.summary["notes"]
    assert notes == in_memory.summary["notes"] and "Cleaned in chunks" in last_note
    for name in ("counts", "columns", "labelled_rows", "rewrites", "offered_mappings", "losses"):
        assert chunked.summary[name] == in_memory.summary[name]
    file_names = {path.name for path in in_memory.output_directory.iterdir()}
    assert {path.name for path in chunked.output_directory.iterdir()} == file_names
    for name in file_names & {"cleaned.csv", "cells.csv", "rules.txt", "mappings.csv"}:
        assert chunked.get_path(name).read_text() == in_memory.get_path(name).read_text()
    for name in file_names & {"cleaned.parquet", "posterior.parquet", "detections.parquet"}:
        frames = (pd.read_parquet(run.get_path(name)) for run in (in_memory, chunked))
        pd.testing.assert_frame_equal(*frames, atol=1e-4)
    expected, model = (
        CLEANER_FORMAT.read_file(run.get_path("model.holo"), "cpu") for run in (in_memory, chunked)
    )
    assert CLEANER_FORMAT.to_bytes(replace(model, settings=expected.settings)) == CLEANER_FORMAT.to_bytes(
        expected
    )


def make_supervised_orders():
    """Return orders, and options with labels by fingerprint, key and index, a mapping and a reference."""
    orders = make_orders(900, 4)
    names = ["order_id", "customer", "city", "state", "zip", "product", "unit_price", "status"]
    clean, table = orders.clean[names], orders.dirty[names].copy()
    table.loc[5::7, "product"] = clean["product"] + " [x]"
    table.loc[3::50, "status"] = "gone"
    table.iloc[[90, 610]] = ""
    table.loc[610, ["order_id", "unit_price"]] = "Total", "12.50"
    table.iloc[[420, 880], 1:] = table.iloc[40, 1:].to_numpy()

    rows = np.array([5, 12, 299, 306, 705, 712])
    fingerprints = compute_fingerprints(read_frame(table).table, ["order_id"], rows)
    by_fingerprint = clean.iloc[rows].assign(_row=rows[::-1], _fingerprint=fingerprints)
    # A spreadsheet has dropped the leading zeros.
    by_key = clean[clean["zip"].str.startswith("0")][-4:].assign(zip=lambda rows: rows["zip"].str.lstrip("0"))
    by_index = pd.DataFrame(
        [
            (420, "city", "Oz", "is"),
            (610, "status", "", "is"),
            (500, "state", table["state"][500], "is_not"),
            (19, "product", clean["product"][19], "is_not"),
        ],
        columns=["row", "column", "value", "verdict"],
    )
    reference = clean[["zip", "city", "state"]].drop_duplicates("zip")
    return table, {
        "rules": "zip -> city\nnever t1.unit_price < 2",
        "key": "order_id",
        "labels": [by_fingerprint, by_key, by_index],
        "mappings": pd.DataFrame({"column": ["status"], "observed": "gone", "expected": "shipped"}),
        "reference": reference.assign(coast=reference["state"].isin(["CA", "WA", "OR"]).astype(str)),
    }


def test_chunked_clean_with_labels_mappings_and_reference_equals_in_memory_clean(tmp_path):
    table, options = make_supervised_orders()
    in_memory, chunked, max_row_count = run_both(table, tmp_path, **options)
    assert_same_run(in_memory, chunked)
    assert 250 < max_row_count < len(table) / 2

    cells = pd.read_csv(chunked.get_path("cells.csv"))
    assert {"label", "rewrite", "mapping", "reference"} <= set(cells["kind"])
    assert cells.query("suggestion == 'Oz'")["row"].tolist() == [420]  # not the rows that equal it
    assert {5, 610, 712} < set(chunked.summary["labelled_rows"])
    assert "spreadsheet's reformatting: 4" in chunked.summary["notes"][0]
    assert "adds coast as evidence" in chunked.summary["notes"][1]

    new_rows = table[[name for name in table if name != "order_id"]].loc[[26, 3]].assign(unit_price="")
    scored = holo.load(chunked.get_path("model.holo")).inspect(new_rows)
    assert "[x]" not in scored.table["product"].iloc[0] and scored.table["status"].iloc[1] == "shipped"


def test_chunked_clean_with_keys_histories_and_similar_rows_equals_in_memory_clean(tmp_path):
    """The rows of an entity, and those of an orphan key, are spread over the chunks."""
    histories, (sales, customers) = make_histories(900, 1), make_sales(900, 1)
    table = pd.concat(
        [histories.dirty[["date", "customer", "city"]], sales.dirty[["buyer", "currency"]]], axis=1
    )
    table.loc[[7, 450, 890], "buyer"] = customers["id"].iloc[0][:-1] + "x"
    table.loc[30::100, "city"] = ""
    labels = pd.DataFrame({"row": [600], "column": "city", "value": "Oz"})
    in_memory, chunked, _ = run_both(
        table,
        tmp_path,
        ".parquet",
        rules="learned edit(buyer) <= 1 -> currency\nat least 1000 rows",
        related={"customers": customers},
        labels=labels,
        settings={"inference.fit_rows": 900, "constraints.hyperparameters.histories.sample_rows": 400},
    )
    assert_same_run(in_memory, chunked)

    rules = chunked.get_path("rules.txt").read_text()
    assert "learned buyer references customers.id" in rules and "learned customer -> city within" in rules
    assert {"temporal", "foreign_key"} <= set(pd.read_csv(chunked.get_path("cells.csv"))["kind"])
    assert "breaks the rule at least 1000 rows" in chunked.summary["notes"][0]

    def score_file(name, overrides):
        location, model_path = TableLocation(str(tmp_path / "new.csv")), chunked.get_path("model.holo")
        return run_score(model_path, [location], tmp_path / name, overrides, False, StageTracker())

    # The rows repeat after the training rows, and one is blank.
    new_table = table.assign(date=(pd.to_datetime(table["date"]) + pd.Timedelta(days=900)).astype(str))
    new_table.iloc[100] = ""
    new_table.to_csv(tmp_path / "new.csv", index=False)
    whole, streamed, limited = (
        score_file("scored", {"inference.chunk_cells": 10_000}),
        score_file("streamed", {"inference.memory_cells": 10_000}),
        score_file("limited", {"inference.memory_cells": 1000}),
    )
    assert streamed.get_path("cells.csv").read_text() == whole.get_path("cells.csv").read_text()
    assert streamed.summary["notes"] == whole.summary["notes"] == limited.summary["notes"][:-1]
    assert "without the histories in the others" in limited.summary["notes"][-1]
    assert limited.get_path("cells.csv").read_text() != whole.get_path("cells.csv").read_text()


def test_file_that_changes_during_fit_is_rejected(tmp_path, monkeypatch):
    path, fit_chunks = tmp_path / "table.csv", pipeline.fit_chunks
    path.write_text("a,b\n" + "north,1\nsouth,2\n" * 800)

    def fit_and_edit(*arguments):
        fitted = fit_chunks(*arguments)
        path.write_text(path.read_text()[:-8] + "north,2\n")
        return fitted

    monkeypatch.setattr(pipeline, "fit_chunks", fit_and_edit)
    options = CleaningOptions(settings=CHUNKED_SETTINGS | {"inference.rounds": 1, "trainer.steps": 0})
    with pytest.raises(holo.InputError, match="changed while it was being cleaned"):
        run_clean(TableLocation(str(path)), tmp_path / "out", options, StageTracker())
    assert not (tmp_path / "out" / "cleaned.csv").exists()
