"""Tabulate a sweep of `train.py experiment=ablation`: python benchmarks/ablation.py runs/sweep/TIME"""

import json
from pathlib import Path

import pandas as pd
import typer

ABLATED_GROUPS = ["realizer", "discovery", "rules"]  # Hydra config groups


def main(sweep_directory: Path) -> None:
    """Print a Markdown table of repair F1, with repair precision in parentheses."""
    runs = [json.loads(path.read_text()) for path in sweep_directory.glob("*/metrics.json")]
    records = pd.DataFrame(
        run["choices"] | {"metrics": "{repair_f1:.3f} ({repair_precision:.2f})".format(**run)} for run in runs
    )
    table = records.pivot(index=ABLATED_GROUPS, columns="data", values="metrics").fillna("").reset_index()
    for row in (table.columns, ["---"] * table.shape[1], *table.to_numpy()):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    typer.run(main)
