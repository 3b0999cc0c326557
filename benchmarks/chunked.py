"""Cleaning with labels, mappings and a reference: in chunks and on Spark, beside the same table in memory.

python benchmarks/chunked.py file ROWS...   # time and peak memory of holo clean, and equality of its outputs
python benchmarks/chunked.py spark ROWS     # time of clean and score, and equality; it needs Java
"""

import filecmp
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from scale import measure_process

from holo.datasets.generators import inject_errors, make_orders

BLOCK_ROWS = 50_000
LABELLED_ROWS = 40
TIMEOUT_SECONDS = 3600


def write_inputs(directory: Path, row_count: int) -> None:
    """Write orders of a fixed set of customers, so that the model grows little with `row_count`."""
    rng, orders, labels = np.random.default_rng(0), make_orders(BLOCK_ROWS, 7).clean, []
    for start in range(0, row_count, BLOCK_ROWS):
        clean = orders.assign(
            order_id=[f"SO-{row}" for row in range(start, start + BLOCK_ROWS)],
            quantity=rng.permutation(orders["quantity"]),
            status=rng.permutation(orders["status"]),
        )[: row_count - start]
        dirty = inject_errors(clean, rng)
        dirty.loc[rng.random(len(dirty)) < 0.03, "product"] += " (old)"
        dirty.loc[rng.random(len(dirty)) < 0.002, "status"] = "gone"
        dirty.to_csv(directory / "table.csv", mode="a", header=not start, index=False)
        labels.append(clean[dirty["product"].str.endswith("(old)") | (clean.index % 30 == 0)][:LABELLED_ROWS])
    pd.concat(labels).sample(LABELLED_ROWS, random_state=0).to_csv(directory / "labels.csv", index=False)
    orders[["zip", "city", "state"]].drop_duplicates().to_csv(directory / "reference.csv", index=False)
    (directory / "mappings.csv").write_text("column,observed,expected\nstatus,gone,shipped\n")


def measure_file(directory: Path, row_count: int) -> None:
    arguments: list[str | Path] = ["-m", "holo", "clean", directory / "table.csv", "--key", "order_id"]
    for name in ("labels", "reference", "mappings"):
        arguments += [f"--{name}", directory / f"{name}.csv"]
    for mode, memory_cells in (("chunks", 1_000_000), ("memory", 10**12)):
        options: list[str | Path] = [
            "--set",
            f"inference.memory_cells={memory_cells}",
            "--out",
            directory / mode,
        ]
        cost = measure_process([*arguments, *options], directory / mode, TIMEOUT_SECONDS)
        model_mb = (directory / mode / "model.holo").stat().st_size / 2**20
        print(f"{row_count:,} rows, {mode}: {cost} (s / CPU s / peak MB), model file {model_mb:.0f} MB")
        print("  " + ", ".join(f"{name} {stage}" for name, stage in cost.stages.items()), flush=True)
    names = ["cleaned.csv", "cells.csv", "rules.txt", "mappings.csv", "rewrites.csv"]
    print("Equal files:", *filecmp.cmpfiles(directory / "chunks", directory / "memory", names, False)[0])


def measure_spark(directory: Path, row_count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import holo.spark
    from holo.spark.runs import open_session

    def run_timed(name: str, function: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), function()
        print(f"{row_count:,} rows, {name}: {time.perf_counter() - start:.1f} s, {result}", flush=True)
        return result

    def print_equality(result: Any, expected: Any) -> None:
        pairs = (result.table.toArrow(), expected.table), (result.cells.toArrow(), pa.table(expected.cells))
        print("Equal table and cells:", [left.to_pylist() == right.to_pylist() for left, right in pairs])

    table = pa.table(pd.read_csv(directory / "table.csv", dtype=str, na_filter=False))
    options: dict[str, Any] = {"key": "order_id", "progress": False}
    options |= {name: directory / f"{name}.csv" for name in ("labels", "reference", "mappings")}
    batch = table.set_column(table.schema.get_field_index("status"), "status", table["status"][::-1])
    expected = run_timed("holo.clean", lambda: holo.clean(table, **options))
    expected.save(directory / "local.holo")
    expected_scores = run_timed("Cleaner.inspect", lambda: holo.load(directory / "local.holo").inspect(batch))
    pq.write_table(table, directory / "table.parquet", 50_000)
    pq.write_table(batch, directory / "batch.parquet", 50_000)
    with open_session("local[2]") as spark:
        frame, batch_frame = (
            spark.read.parquet(str(directory / f"{name}.parquet")) for name in ("table", "batch")
        )
        result = run_timed("spark.clean", lambda: holo.spark.clean(frame, **options))
        print_equality(result, expected)
        result.save(directory / "spark.holo")
        scores = run_timed("spark.score", lambda: holo.spark.score(directory / "spark.holo", batch_frame))
        print_equality(scores, expected_scores)
    print("Equal model files:", filecmp.cmp(directory / "local.holo", directory / "spark.holo", False))


if __name__ == "__main__":
    measure = {"file": measure_file, "spark": measure_spark}[sys.argv[1]]
    for rows in map(int, sys.argv[2:]):
        with TemporaryDirectory() as temporary_directory:
            write_inputs(Path(temporary_directory), rows)
            measure(Path(temporary_directory), rows)
