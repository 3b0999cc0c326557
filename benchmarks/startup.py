"""Measure the latency of `holo --help`, of cleaning a small table, and of scoring one row.

python benchmarks/startup.py TABLE
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
import typer

import holo

BASELINE_IMPORTS = "import pandas, pyarrow, torch"


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main(table: Path, repeats: int = 3) -> None:
    """Print median times. The rows that are scored one at a time are held out from training."""

    def time_python(*arguments: str | Path) -> float:
        run_process = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        return median(time_call(run_process) for _ in range(repeats))

    import_seconds = time_python("-c", BASELINE_IMPORTS)
    with TemporaryDirectory() as output_directory:
        clean_seconds = time_python("-m", "holo", "clean", table, "--out", output_directory)
    ratio = clean_seconds / import_seconds
    print(f"holo --help: {time_python('-m', 'holo', '--help'):.2f} s")
    print(f"imports: {import_seconds:.1f} s; holo clean: {clean_seconds:.1f} s; ratio {ratio:.2f}")

    frame = pd.read_csv(table, dtype=str, keep_default_na=False)
    holdout = frame[:: max(len(frame) // 100, 5)]
    cleaner = holo.Cleaner(progress=False).fit(frame.drop(holdout.index))
    rows = [holdout[index : index + 1] for index in range(len(holdout))]
    latencies_ms = pd.Series([1000 * time_call(partial(cleaner.transform, row)) for row in rows])
    print(
        f"one row: median {latencies_ms.median():.0f} ms; 90th percentile {latencies_ms.quantile(0.9):.0f} ms"
    )


if __name__ == "__main__":
    typer.run(main)
