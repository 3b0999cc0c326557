"""Generate a table of orders with errors, and its ground truth.

python data/generate.py OUTPUT_DIRECTORY --rows 100000
"""

from pathlib import Path
from typing import Annotated

import typer

from holo.datasets.generators import DEFAULT_ORDER_COUNT, write_orders


def main(
    output_directory: Path, rows: Annotated[int, typer.Option(min=1)] = DEFAULT_ORDER_COUNT, seed: int = 0
) -> None:
    """Write dirty.csv, clean.csv and clusters.csv (the true duplicates) into OUTPUT_DIRECTORY."""
    write_orders(output_directory, rows, seed)


if __name__ == "__main__":
    typer.run(main)
