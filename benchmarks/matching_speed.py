"""Measure the time and peak memory of a `holo dedupe` process, against Splink or by table size.

python benchmarks/matching_speed.py splink DIRECTORY PYTHON    # historical_50k; an interpreter with Splink
python benchmarks/matching_speed.py people DIRECTORY 1000000   # writes a DIRECTORY for the line above
python benchmarks/matching_speed.py scale 50000 1000000
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
import typer

from holo.datasets.generators import make_people
from holo.evaluation.pair_metrics import compute_cluster_metrics
from holo.progress import maxrss_to_megabytes

app = typer.Typer()
TABLE_HEADER = "| Run | Seconds | CPU seconds | GB | Pair F1 |\n|---|---|---|---|---|"
type Cost = tuple[float, float, float]  # wall seconds, CPU seconds, peak memory in GiB


def measure_command(*command: str | Path) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(wait_status):
        raise SystemExit(f"Exit code {exit_code} from: {' '.join(map(str, command))}")
    return (
        time.perf_counter() - start,
        usage.ru_utime + usage.ru_stime,
        maxrss_to_megabytes(usage.ru_maxrss) / 1024,
    )


def measure_dedupe(table_path: Path, output_directory: Path, *options: str) -> Cost:
    return measure_command(
        sys.executable, "-m", "holo", "dedupe", table_path, "--out", output_directory, *options
    )


def print_result(name: str, costs: list[Cost], clusters: pd.Series, true_clusters: pd.Series) -> None:
    seconds, cpu_seconds, peak_gib = map(median, zip(*costs, strict=True))
    f1 = compute_cluster_metrics(clusters.to_numpy(), true_clusters.to_numpy())["pair_f1"]
    print(f"| {name} | {seconds:.1f} | {cpu_seconds:.1f} | {peak_gib:.2f} | {f1:.3f} |", flush=True)


@app.command("splink")
def compare_with_splink(directory: Path, splink_python: Path, runs: int = 3) -> None:
    """Run holo and Splink alternately, --runs times each, and print the medians."""
    table_path, splink_script = directory / "records.csv", Path(__file__).with_name("matching_splink.py")
    true_clusters = pd.read_csv(directory / "clusters.csv", index_col=0).iloc[:, 0]
    holo_costs, splink_costs = [], []
    with TemporaryDirectory() as temporary_directory:
        holo_directory, splink_path = (
            Path(temporary_directory, "out"),
            Path(temporary_directory, "splink.csv"),
        )
        for _ in range(runs):
            shutil.rmtree(holo_directory, ignore_errors=True)
            holo_costs.append(measure_dedupe(table_path, holo_directory, "--key", "id"))
            splink_costs.append(measure_command(splink_python, splink_script, table_path, splink_path))
        holo_clusters = pd.read_csv(holo_directory / "clusters.csv", index_col="id")["cluster"]
        splink_clusters = pd.read_csv(splink_path, index_col="id")["cluster_id"]
    print(TABLE_HEADER)
    print_result("holo", holo_costs, holo_clusters[true_clusters.index], true_clusters)
    print_result("Splink", splink_costs, splink_clusters[true_clusters.index], true_clusters)


@app.command("people")
def write_people(directory: Path, size: int) -> None:
    """Write records.csv and clusters.csv for generated people."""
    people, true_clusters = make_people(size)
    directory.mkdir(parents=True, exist_ok=True)
    people.to_csv(directory / "records.csv", index_label="id")
    pd.Series(true_clusters, name="cluster").to_csv(directory / "clusters.csv", index_label="id")


@app.command("scale")
def measure_scaling(sizes: list[int]) -> None:
    """Deduplicate generated tables of people, in which 30% of the rows are duplicates."""
    print(TABLE_HEADER)
    for size in sizes:
        with TemporaryDirectory() as temporary_directory:
            table_path = Path(temporary_directory, "people.csv")
            output_directory = Path(temporary_directory, "out")
            people, true_clusters = make_people(size)
            people.to_csv(table_path, index=False)
            del people
            cost = measure_dedupe(table_path, output_directory)
            clusters = pd.read_csv(output_directory / "clusters.csv")["cluster"]
        print_result(f"{size:,} rows", [cost], clusters, pd.Series(true_clusters))


if __name__ == "__main__":
    app()
