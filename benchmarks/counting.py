"""Compare the time that holo and DuckDB take to count rule violations.

python benchmarks/counting.py --rows 200000

Both start from a loaded table of integers and use every core. holo's time includes compiling the rule.
"""

import time
from collections.abc import Callable
from functools import partial

import duckdb
import numpy as np
import pandas as pd
import torch
import typer

from holo.io.dataframes import read_frame
from holo.rules.parser import parse_rules
from holo.rules.violations import ViolationCounter
from holo.table.vocabulary import build_vocabulary

# Each query returns twice the number of violating pairs, which equals the sum of holo's per-row counts.
SQL_BY_RULE = {
    "never t1.state = t2.state and t1.salary > t2.salary and t1.rate < t2.rate": """
        SELECT 2 * count(*) FROM t a JOIN t b
        ON a.state = b.state AND a.salary > b.salary AND a.rate < b.rate""",
    "never t1.salary > t2.salary and t1.tax < t2.tax": """
        SELECT 2 * count(*) FROM t a JOIN t b ON a.salary > b.salary AND a.tax < b.tax""",
    "zip -> city": """
        SELECT sum(n) FROM (
        SELECT count(*) OVER (PARTITION BY zip) - count(*) OVER (PARTITION BY zip, city) AS n FROM t)""",
}
ERROR_RATE = 0.01  # fraction of cells that take another row's value


def make_taxpayers(row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    zip_codes, salaries = rng.integers(20_000, size=row_count), rng.integers(10_000, 200_000, row_count)
    states = zip_codes % 50
    table = pd.DataFrame({"zip": zip_codes, "city": zip_codes % 5000, "state": states, "salary": salaries})
    table = table.assign(rate=salaries // 5000 + states, tax=salaries // 40)
    return table.apply(
        lambda column: column.mask(rng.random(row_count) < ERROR_RATE, rng.permutation(column))
    )


def measure_best_time(function: Callable[[], int], min_total_seconds: float = 2) -> tuple[int, float]:
    """Call `function` repeatedly for `min_total_seconds`, and return its result and its minimum time."""
    durations: list[float] = []
    while sum(durations) < min_total_seconds:
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return result, min(durations)


def main(rows: int = 200_000) -> None:
    """Print a Markdown table of violation counts and times."""
    table, connection = make_taxpayers(rows), duckdb.connect()
    connection.from_df(table).create("t")
    vocabulary, codes = build_vocabulary(read_frame(table).table)

    def count_with_holo(rule_text: str) -> int:
        (rule,) = parse_rules(rule_text, vocabulary.column_names).rules
        counter = ViolationCounter(rule, vocabulary, torch.device("cpu"))
        return int(counter.count_table_violations(torch.from_numpy(codes)).sum())

    def count_with_duckdb(sql: str) -> int:
        return connection.execute(sql).fetchall()[0][0]

    print(f"| Rule | Violations | holo | DuckDB {duckdb.__version__} | Ratio |\n|---|---|---|---|---|")
    for rule_text, sql in SQL_BY_RULE.items():
        holo_count, holo_seconds = measure_best_time(partial(count_with_holo, rule_text))
        duckdb_count, duckdb_seconds = measure_best_time(partial(count_with_duckdb, sql))
        if holo_count != duckdb_count:
            raise SystemExit(
                f"The counts differ for {rule_text!r}: holo {holo_count}, DuckDB {duckdb_count}."
            )
        timings = f"{holo_seconds:.3f} s | {duckdb_seconds:.3f} s | {duckdb_seconds / holo_seconds:.1f}"
        print(f"| `{rule_text}` | {holo_count // 2:,} | {timings} |")


if __name__ == "__main__":
    typer.run(main)
