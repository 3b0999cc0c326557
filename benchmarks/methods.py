"""Compare the repair methods, and measure the coverage of query intervals.

python benchmarks/methods.py repairs DIRECTORY...    # each with dirty.csv, clean.csv and constraints.txt
python benchmarks/methods.py intervals
"""

import time
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import typer

import holo
from holo.datasets.generators import inject_errors, make_orders

app = typer.Typer()
QUERIES = (
    "SELECT city AS g, count(*) AS v FROM t GROUP BY g",
    "SELECT state AS g, sum(unit_price::DOUBLE * quantity::INT) AS v FROM t GROUP BY g",
    "SELECT city AS g, avg(unit_price::DOUBLE) AS v FROM t GROUP BY g",
)
TOLERANCE = 1e-6  # absolute, for comparing aggregates


def switch_repair_method(result: holo.Result, method: str) -> holo.Result:
    """Return `result` repaired by `method`. `holo.clean(method=...)` would fit the model again."""
    checkpoint = result._outcome.checkpoint
    checkpoint = replace(checkpoint, settings=checkpoint.settings.with_overrides({"method.name": method}))
    return replace(result, _outcome=replace(result._outcome, checkpoint=checkpoint).apply_repair_method())


@app.command("repairs")
def compare_repair_methods(directories: list[Path]) -> None:
    """Print a Markdown table of accuracy and time by method. The methods share one fitted model."""
    print("| Table | Method | Cells changed | Rows dropped | Precision | F1 | Violations left | Time |")
    print("|---" * 8 + "|")
    for directory in directories:
        dirty, clean = (
            pd.read_csv(directory / name, dtype=str, na_filter=False) for name in ("dirty.csv", "clean.csv")
        )
        rules_path, is_error, start = directory / "constraints.txt", dirty != clean, time.perf_counter()
        fitted_result = holo.clean(dirty, rules_path, progress=False)
        fit_seconds = time.perf_counter() - start
        violation_count = holo.check(dirty, rules_path).rules["violations"].sum()
        print(f"| {directory.name} | none | | | | | {violation_count:,} | |")
        for method in ("posterior", "joint", "holistic", "subset"):
            start = time.perf_counter()
            result = switch_repair_method(fitted_result, method)
            method_seconds = time.perf_counter() - start
            is_changed, dropped_rows = result.table != dirty.loc[result.table.index], result.dropped["_row"]
            changed_count = is_changed.to_numpy().sum()
            if method == "subset":  # scored by row: dropping a row that has an error is correct
                has_error = is_error.any(axis=1)
                correct_count = has_error.iloc[dropped_rows].sum()
                predicted_count, error_count = len(dropped_rows), has_error.sum()
            else:
                correct_count = (
                    (is_changed & (result.table == clean.loc[result.table.index])).to_numpy().sum()
                )
                predicted_count, error_count = changed_count, is_error.to_numpy().sum()
            entries = [
                f"{changed_count:,}",
                f"{len(dropped_rows):,}",
                f"{correct_count / predicted_count:.3f}",
                f"{2 * correct_count / (predicted_count + error_count):.3f}",
                f"{result.counts['violations']:,}",
                f"{fit_seconds:.1f} s" if method == "posterior" else f"+ {method_seconds:.1f} s",
            ]
            print(f"| {directory.name} | `{method}` | {' | '.join(entries)} |", flush=True)


@app.command("intervals")
def measure_interval_coverage(rows: int = 2000, tables: int = 5, passes: int = 1) -> None:
    """Clean generated orders, corrupted --passes times, and compare 90% intervals with the true values."""
    outcome_frames = []
    for seed in range(tables):
        orders, rng = make_orders(rows, 100 + seed), np.random.default_rng(seed)
        for _ in range(passes - 1):
            orders = replace(orders, dirty=inject_errors(orders.dirty, rng))
        result = holo.clean(orders.dirty, key="order_id", progress=False)
        for sql in QUERIES:
            true_values, dirty_values = (
                duckdb.connect().register("t", table.replace("", None)).execute(sql).df().set_index("g")["v"]
                for table in (orders.clean, orders.dirty)
            )
            answers = result.query(sql).set_index("g").reindex(true_values.index).astype(float)
            columns = {
                "sql": sql,
                "is_covered": true_values.between(
                    answers["v_low"] - TOLERANCE, answers["v_high"] + TOLERANCE
                ),
                "is_unaffected": (dirty_values.reindex(true_values.index) - true_values).abs() < TOLERANCE,
                "has_width": answers["v_high"] > answers["v_low"] + TOLERANCE,
            }
            outcome_frames.append(pd.DataFrame(columns))
    print("| Query | Aggregates | Covered | Nonzero width | Of those, covered | Correct before cleaning |")
    print("|---" * 6 + "|")
    for sql, outcomes in pd.concat(outcome_frames).groupby("sql", sort=False):
        is_covered, has_width = outcomes["is_covered"], outcomes["has_width"]
        coverage = f"{is_covered.mean():.0%} | {has_width.sum()} | {is_covered[has_width].mean():.0%}"
        print(f"| `{sql}` | {len(outcomes)} | {coverage} | {outcomes['is_unaffected'].mean():.0%} |")


if __name__ == "__main__":
    app()
