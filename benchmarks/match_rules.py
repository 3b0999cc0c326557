"""Measure the pairwise F1 of the matcher, and of the match rules that are distilled from it.

python benchmarks/match_rules.py DIRECTORY...

A directory contains left.csv, right.csv and matches.csv (left_id, right_id), or records.csv and clusters.csv.
"""

from pathlib import Path

import pandas as pd
import typer

import holo

LABEL_COUNT = 100  # labelled pairs, sampled from the matcher's `pairs`
type PairSet = set[tuple[int, int]]


def extract_pairs(frame: pd.DataFrame) -> PairSet:
    return set(zip(frame["left_row"], frame["right_row"], strict=True))


def expand_clusters(cluster_ids: pd.Series) -> PairSet:
    """Return every pair of rows in the same cluster, with the lower row index first."""
    rows = pd.DataFrame({"row": range(len(cluster_ids)), "cluster": cluster_ids.to_numpy()})
    pairs = rows.add_prefix("left_").merge(
        rows.add_prefix("right_"), left_on="left_cluster", right_on="right_cluster"
    )
    return extract_pairs(pairs.query("left_row < right_row"))


def compute_pair_f1(predicted_pairs: PairSet, true_pairs: PairSet) -> float:
    return 2 * len(predicted_pairs & true_pairs) / (len(predicted_pairs) + len(true_pairs))


def evaluate_dataset(directory: Path) -> list[str]:
    """Return the formatted F1 of the matcher and of three sets of distilled rules."""

    def read_table(name: str) -> pd.DataFrame:
        return pd.read_csv(directory / f"{name}.csv", dtype=str, keep_default_na=False)

    if (directory / "left.csv").exists():
        left, right, true_matches = read_table("left"), read_table("right"), read_table("matches")
        left_rows = pd.Index(left["id"]).get_indexer(true_matches["left_id"])
        right_rows = pd.Index(right["id"]).get_indexer(true_matches["right_id"])
        true_pairs = set(zip(left_rows, right_rows, strict=True))
        link_result = holo.link(left, right, key="id", progress=False)
        matcher_pairs, scored_pairs = extract_pairs(link_result.matches), link_result.pairs
    else:
        left, right = read_table("records"), None
        true_pairs = expand_clusters(read_table("clusters")["cluster"])
        dedupe_result = holo.dedupe(left, key="id", progress=False)
        matcher_pairs, scored_pairs = expand_clusters(dedupe_result.clusters["cluster"]), dedupe_result.pairs
    pair_labels = scored_pairs.sample(LABEL_COUNT, random_state=0)[["left_row", "right_row"]]
    pair_labels["match"] = [pair in true_pairs for pair in pair_labels.itertuples(index=False, name=None)]

    entries = [f"{compute_pair_f1(matcher_pairs, true_pairs):.3f}"]
    for max_clauses, labels in (1, None), (5, None), (5, pair_labels):
        rules = holo.distil(
            left, right, labels, clauses=max_clauses, labels_only=labels is not None, key="id", progress=False
        )
        rule_pairs = extract_pairs(holo.join(left, right, on=rules.on, keep="id", progress=False))
        entries.append(f"{compute_pair_f1(rule_pairs, true_pairs):.3f} ({len(rules.clauses)})")
    return entries


def main(directories: list[Path]) -> None:
    """Print a Markdown table of pairwise F1, with the number of clauses in parentheses."""
    print(
        f"| Table | Matcher | 1 clause | Up to 5 | From {LABEL_COUNT} labels alone |\n|---|---|---|---|---|"
    )
    for directory in directories:
        print(f"| {directory.name} | {' | '.join(evaluate_dataset(directory))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
