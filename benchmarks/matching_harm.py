"""Measure the fraction of rows that are matched in tables without duplicates.

python benchmarks/matching_harm.py DIRECTORY

DIRECTORY contains febrl3, historical_50k, chicago_childcare, abt_buy, dblp_acm and amazon_google.
"""

from pathlib import Path

import pandas as pd
import typer

import holo


def read_table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False, index_col=0)


def read_distinct_records(directory: Path) -> pd.DataFrame:
    """Return the first record of each true cluster."""
    records = read_table(directory / "records.csv")
    return records[~read_table(directory / "clusters.csv").loc[records.index].duplicated()]


def main(directory: Path) -> None:
    """Print a Markdown table of false match rates."""
    dedupe_cases = {
        f"One record of each cluster of {name}": read_distinct_records(directory / name)
        for name in ("febrl3", "historical_50k", "chicago_childcare")
    }
    febrl, historical, _ = dedupe_cases.values()
    dedupe_cases |= {
        f"The left table of {name}": read_table(directory / name / "left.csv")
        for name in ("abt_buy", "dblp_acm")
    }
    link_cases = {
        "Two halves of those febrl3 records": (febrl[::2], febrl[1::2]),
        "Two halves of those historical_50k records": (historical[::2], historical[1::2]),
        "Those febrl3 and historical_50k records": (febrl, historical),
        "The products of abt_buy and amazon_google": (
            read_table(directory / "abt_buy/left.csv"),
            read_table(directory / "amazon_google/left.csv"),
        ),
    }
    print("| Command | Table | Rows with a match |\n|---|---|---|")
    for name, table in dedupe_cases.items():
        is_matched = holo.dedupe(table, progress=False).clusters["cluster"].duplicated(keep=False)
        print(f"| `dedupe` | {name} | {is_matched.mean():.2%} |", flush=True)
    for name, (left, right) in link_cases.items():
        counts = holo.link(left, right, progress=False).counts
        matched_fraction = (counts["left_matched"] + counts["right_matched"]) / (len(left) + len(right))
        print(f"| `link` | {name} | {matched_fraction:.2%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
