"""Clean unmodified tables, and print every repair for manual review.

python benchmarks/untouched.py tables/*.csv
"""

from collections import Counter
from pathlib import Path

import pandas as pd
import typer

import holo


def main(tables: list[Path], rows: int = 3000, seed: int = 0) -> None:
    """Print the counts and the repairs for the first --rows rows of each table."""
    total_counts: Counter[str] = Counter()
    for path in tables:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, nrows=rows)
        cells = holo.clean(table, seed=seed, progress=False).cells
        counts = Counter(cells["action"], cells=table.size)
        print(path.name, dict(counts), flush=True)
        if counts["repaired"]:
            print(cells[cells["action"] == "repaired"].to_csv(index=False))
        total_counts += counts
    print(f"{len(tables)} tables", dict(total_counts))


if __name__ == "__main__":
    typer.run(main)
