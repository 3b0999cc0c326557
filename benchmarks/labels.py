"""Compare holo with Raha and Baran, given 20 labelled rows: process wall time and F1.

python benchmarks/labels.py RAHA_ENV/bin/python BENCHMARKS/hospital BENCHMARKS/flights BENCHMARKS/beers

Each directory contains dirty.csv and clean.csv. holo selects the rows to label in two batches of ten.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import typer

from holo.evaluation.cell_metrics import evaluate_cleaning_run

RUN_COUNT = 3  # the first run has no labels
LABEL_BATCH_SIZE = 10  # rows labelled between runs


def time_command(*command: str | Path) -> tuple[float, str]:
    """Return the wall seconds and the standard output of `command`."""
    start = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, process.stdout


def run_holo(dirty_path: Path, clean_path: Path) -> tuple[list[float], dict[str, float]]:
    """Return the seconds of the runs with 0, 10 and 20 labelled rows, and the metrics of the last run."""
    truth = pd.read_csv(clean_path, dtype=str, keep_default_na=False)
    output_directory, labels_path = dirty_path.with_name("out"), dirty_path.with_name("labels.csv")
    command = (sys.executable, "-m", "holo", "clean", str(dirty_path), "--out", str(output_directory))
    labelled_rows: list[int] = []
    durations = []
    for _ in range(RUN_COUNT):
        truth.iloc[labelled_rows].assign(_row=labelled_rows).to_csv(labels_path, index=False)
        label_options = ["--labels", str(labels_path)] if labelled_rows else []
        durations.append(time_command(*command, *label_options)[0])
        summary = json.loads((output_directory / "summary.json").read_bytes())
        labelled_rows += summary["questions"][:LABEL_BATCH_SIZE]
    return durations, evaluate_cleaning_run(output_directory, str(clean_path)).metrics


def main(raha_python: Path, directories: list[Path]) -> None:
    """Print a Markdown table of times and of detection / repair F1."""
    print("| Table | Raha + Baran | holo, 20 rows | Ratio | holo's three runs | Raha + Baran F1 | holo F1 |")
    print("|---" * 7 + "|")
    raha_script = Path(__file__).with_name("raha_baran.py")
    for directory in directories:
        with TemporaryDirectory() as temporary_directory:  # Raha writes a cache next to the table
            dirty_path, clean_path = (
                Path(shutil.copy(directory / name, temporary_directory))
                for name in ("dirty.csv", "clean.csv")
            )
            holo_durations, holo_metrics = run_holo(dirty_path, clean_path)
            raha_seconds, raha_output = time_command(raha_python, raha_script, dirty_path, clean_path)
        raha_metrics, holo_seconds = json.loads(raha_output.splitlines()[-1]), holo_durations[-1]
        entries = [
            directory.name,
            f"{raha_seconds:.0f} s",
            f"{holo_seconds:.1f} s",
            f"{raha_seconds / holo_seconds:.1f}",
            f"{sum(holo_durations):.0f} s",
            *(
                "{detect_f1:.3f} / {repair_f1:.3f}".format(**metrics)
                for metrics in (raha_metrics, holo_metrics)
            ),
        ]
        print(f"| {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
