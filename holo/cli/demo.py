"""`holo demo`."""

from pathlib import Path

import typer

from holo.cli.cleaning import clean_table
from holo.cli.matching import dedupe_table
from holo.cli.options import (
    DeviceOption,
    OutputDirectoryOption,
    OverridesOption,
    SeedOption,
    TrackOption,
    resolve_run_options,
)
from holo.cli.scoring import evaluate_run
from holo.progress import StageTracker

app = typer.Typer()


@app.command("demo")
def run_demo(
    output_directory: OutputDirectoryOption = Path("out"),
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Clean and deduplicate an example table of orders, and evaluate both results."""
    from holo.cli.output import print_cell_metrics, print_example_repairs
    from holo.datasets.generators import write_orders
    from holo.evaluation.cell_metrics import evaluate_cleaning_run
    from holo.io.output_directory import resolve_output_path

    with StageTracker(True).time_stage("start"):
        from holo.cleaning.options import CleaningSettings

        # Reject invalid options before any file is written.
        resolve_run_options(CleaningSettings(), assignments, {"seed": seed, "device": device}, track)
    example_directory = output_directory / "example"
    write_orders(example_directory)
    print(f"Cleaning {example_directory / 'dirty.csv'}")
    clean_table(
        str(example_directory / "dirty.csv"),
        output_directory,
        key=["order_id"],
        seed=seed,
        device=device,
        assignments=assignments,
        track=track,
    )
    print_example_repairs(output_directory)
    print(f"Evaluated against {example_directory / 'clean.csv'}:")
    print_cell_metrics(evaluate_cleaning_run(output_directory, str(example_directory / "clean.csv"), None))

    cleaned_path = resolve_output_path(output_directory, "cleaned.csv")
    dedupe_directory = output_directory / "dedupe"
    print(f"\nDeduplicating {cleaned_path}")
    dedupe_table(str(cleaned_path), dedupe_directory, key=["order_id"], seed=seed, device=device)
    evaluate_run(dedupe_directory, str(example_directory / "clusters.csv"))
    report_path = resolve_output_path(output_directory, "report.html")
    print(f"\nNext, open {report_path}, or clean a table of your own: holo clean TABLE")
