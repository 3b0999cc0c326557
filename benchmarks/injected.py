"""Measure false repairs and accuracy on any table: clean it unmodified, then with injected errors.

python benchmarks/injected.py planes.csv weather.csv
"""

from pathlib import Path

import numpy as np
import pandas as pd
import typer

import holo
from holo.datasets.generators import inject_typos
from holo.evaluation.cell_metrics import compute_cell_metrics, count_cell_outcomes
from holo.io.dataframes import read_frame

METRIC_NAMES = ("detect_f1", "repair_precision", "repair_f1", "calibration_gap")
MAX_DISTINCT_FRACTION = 0.9  # a column with more distinct values per row is an identifier


def corrupt_table(table: pd.DataFrame, rate: float, rng: np.random.Generator) -> pd.DataFrame:
    """Inject typos, blanks and other rows' values, each with probability `rate`, except in identifiers."""
    dirty = table.copy()
    for name in table.columns[table.nunique() <= MAX_DISTINCT_FRACTION * len(table)]:
        values = table[name].to_numpy(object)
        for corrupt_values in (
            lambda selected, population: inject_typos(selected, rng),
            lambda selected, population: "",
            lambda selected, population: rng.choice(population, len(selected)),
        ):
            is_selected = (rng.random(len(values)) < rate) & (values != "")
            if is_selected.any():
                dirty.loc[is_selected, name] = corrupt_values(values[is_selected], values)
    return dirty


def main(tables: list[Path], rate: float = 0.01, rows: int = 12_000, seed: int = 0) -> None:
    """Print a Markdown table of results on the first --rows rows of each table."""
    header = ["Table", "Cells", "Changed", "Flagged", *METRIC_NAMES]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for path in tables:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, nrows=rows)
        baseline = holo.clean(table, seed=seed).counts
        result = holo.clean(corrupt_table(table, rate, np.random.default_rng(seed)), seed=seed)
        outcomes = count_cell_outcomes(
            read_frame(result.table).table, result.cells, read_frame(table).table, []
        )
        metrics = compute_cell_metrics(outcomes.sum())
        counts = (table.size, baseline["corrected"] + baseline["filled"], baseline["flagged"])
        entries = [*(f"{count:,}" for count in counts), *(f"{metrics[name]:.3f}" for name in METRIC_NAMES)]
        print(f"| {path.name} | {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
