"""Run `holo clean` on one generated table on the CPU and on a GPU, and compare the times and the decisions.

python benchmarks/devices.py --rows 5000000
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
import typer

from holo.datasets.generators import make_orders
from holo.io.results import read_result_csv
from holo.tensor_ops import resolve_device

TENSOR_STAGES = ("discover", "count", "train", "clean", "score", "detect")


def compare_decisions(left_cells: pd.DataFrame, right_cells: pd.DataFrame) -> pd.Series:
    """Return, for each cell in either result, whether both flag it or both repair it to the same value."""
    cells = left_cells.merge(right_cells, "outer", ["row", "column"], suffixes=("_left", "_right"))
    return (cells["action_left"] == cells["action_right"]) & (
        (cells["action_left"] == "flagged") | (cells["suggestion_left"] == cells["suggestion_right"])
    )


def time_cleaning(table_path: Path, device: str, cell_count: int) -> tuple[dict[str, float], pd.DataFrame]:
    """Clean the table in memory. Return the seconds by stage and the suspect cells."""
    output_directory = table_path.with_name("out")
    options = ["--key", "order_id", "--device", device, "--set", f"inference.memory_cells={2 * cell_count}"]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "holo", "clean", table_path, "--out", output_directory, *options],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    command_seconds = time.perf_counter() - start
    stage_seconds = json.loads((output_directory / "summary.json").read_text())["seconds"]
    seconds = {stage: stage_seconds[stage] for stage in TENSOR_STAGES}
    totals = {"tensor stages": sum(seconds.values()), "whole command": command_seconds}
    return seconds | totals, read_result_csv(output_directory / "cells.csv")


def main(rows: int = 5_000_000, device: str = "cuda") -> None:
    """Print a Markdown table that compares --device with the CPU."""
    gpu_name = torch.cuda.get_device_name() if resolve_device(device).type == "cuda" else "none"
    print(f"GPU: {gpu_name}; CPU threads: {torch.get_num_threads()}; rows: {rows:,}\n", flush=True)
    table = make_orders(rows, 1).dirty
    with TemporaryDirectory() as directory:
        table.to_csv(table_path := Path(directory) / "orders.csv", index=False)
        runs = [time_cleaning(table_path, name, table.size) for name in ("cpu", device)]
    (cpu_timings, cpu_cells), (device_timings, device_cells) = runs

    print(f"| Stage | cpu | {device} | Speedup |\n|---|---|---|---|")
    for stage, cpu_seconds in cpu_timings.items():
        device_seconds = device_timings[stage]
        print(
            f"| {stage} | {cpu_seconds:.1f} s | {device_seconds:.1f} s | {cpu_seconds / device_seconds:.1f} |"
        )
    is_equal = compare_decisions(cpu_cells, device_cells)
    print(f"\nThe same decision on {is_equal.mean():.3%} of {len(is_equal):,} suspect cells")


if __name__ == "__main__":
    typer.run(main)
