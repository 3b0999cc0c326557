"""Measure pairwise F1 by number of active learning questions, with answers simulated from the truth.

python benchmarks/questions.py DIRECTORY

DIRECTORY contains records.csv and clusters.csv (id, cluster), in the same row order.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import pair_confusion_matrix

import holo

QUESTION_COUNTS = (0, 100, 200, 300, 500, 1000)  # the columns of the table; the last is the budget
TARGET_F1 = 0.95


def simulate_active_learning(
    records: pd.DataFrame, true_clusters: np.ndarray, noise_rate: float, seed: int
) -> dict[int, float]:
    """Return F1 by number of labels. Each answer is flipped with probability `noise_rate`."""
    rng, f1_by_label_count, labels = np.random.default_rng(seed), {}, list[pd.DataFrame]()
    while True:
        result = holo.dedupe(records, labels, key="id", budget=QUESTION_COUNTS[-1], seed=seed, progress=False)
        confusion = pair_confusion_matrix(true_clusters, result.clusters["cluster"])
        (_, false_positives), (false_negatives, true_positives) = confusion
        f1 = 2 * true_positives / (2 * true_positives + false_positives + false_negatives)
        f1_by_label_count[result.counts["labels"]] = f1
        questions = result.questions[["left_row", "right_row"]]
        if questions.empty:
            return f1_by_label_count
        is_match = true_clusters[questions["left_row"]] == true_clusters[questions["right_row"]]
        is_flipped = rng.random(len(is_match)) < noise_rate
        labels = [pd.concat([*labels, questions.assign(match=is_match ^ is_flipped)])]


def main(directory: Path, seeds: int = 3) -> None:
    """Print a Markdown table of the mean F1 over the seeds, and the range of the final F1."""
    records = pd.read_csv(directory / "records.csv", dtype=str, keep_default_na=False)
    true_clusters = pd.read_csv(directory / "clusters.csv")["cluster"].to_numpy()
    header = ["Wrong answers", *map(str, QUESTION_COUNTS), "Range", f"First at {TARGET_F1}"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for noise_rate in (0, 0.1):
        f1_scores = pd.DataFrame(
            simulate_active_learning(records, true_clusters, noise_rate, seed) for seed in range(seeds)
        )
        final_f1, meets_target = f1_scores[QUESTION_COUNTS[-1]], f1_scores >= TARGET_F1
        counts_at_target = meets_target.idxmax(axis=1).where(meets_target.any(axis=1))
        entries = [
            *(f"{f1_scores[count].mean():.3f}" for count in QUESTION_COUNTS),
            f"{final_f1.min():.3f} to {final_f1.max():.3f}",
            ", ".join("never" if pd.isna(count) else f"{count:.0f}" for count in counts_at_target),
        ]
        print(f"| {noise_rate:.0%} | {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
