"""Measure the detection F1 of the classifier alone on the unlabelled rows, for each augmentation.

python benchmarks/augmentation.py BENCHMARKS/hospital BENCHMARKS/beers

Each directory contains dirty.csv and clean.csv. The labelled rows are sampled uniformly.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import typer

import holo
from holo.detection.training import train_classifier

LABEL_BUDGETS = (5, 20, 100)  # numbers of labelled rows
AUGMENTATIONS = ("none", "random", "learned")
FLAG_THRESHOLD = 0.5  # on the classifier's calibrated error probability


def evaluate_augmentations(
    dirty: pd.DataFrame, clean: pd.DataFrame, labelled_rows: np.ndarray, seed: int
) -> list[float]:
    """Return the F1 of each augmentation, then of the default run. The classifiers share one fitted model."""
    labels = clean.iloc[labelled_rows].assign(_row=labelled_rows)
    result, is_error = (
        holo.clean(dirty, labels=labels, seed=seed, progress=False),
        (dirty != clean).to_numpy(),
    )
    cleaning_result = result._outcome  # the public API does not expose the detection run
    assert cleaning_result.detector_predictions
    detection_run = cleaning_result.detector_predictions.detection_run
    suspect_rows = cleaning_result.row_indices[detection_run.suspect_cells.rows.cpu().numpy()]
    suspect_columns = detection_run.suspect_cells.columns.cpu().numpy()

    def compute_f1(rows: np.ndarray, columns: np.ndarray) -> float:
        is_true_positive = is_error[rows, columns][~np.isin(rows, labelled_rows)]
        error_count = np.delete(is_error, labelled_rows, 0).sum()
        return 2 * is_true_positive.sum() / (len(is_true_positive) + error_count)

    f1_scores = []
    for augmentation in AUGMENTATIONS:
        settings = replace(cleaning_result.checkpoint.settings.detection, augmentation=augmentation)
        classifier, output = train_classifier(detection_run, settings, seed)
        if classifier:
            is_flagged = (classifier.marginal_calibrator(output.logits) >= FLAG_THRESHOLD).cpu().numpy()
        else:
            is_flagged = np.zeros(len(suspect_rows), bool)
        f1_scores.append(compute_f1(suspect_rows[is_flagged], suspect_columns[is_flagged]))
    default_f1 = compute_f1(result.cells["row"].to_numpy(), dirty.columns.get_indexer(result.cells["column"]))
    return [*f1_scores, default_f1]


def main(directories: list[Path], seed: int = 0) -> None:
    """Print a Markdown table of detection F1 by number of labelled rows."""
    print(f"| Table | Rows | {' | '.join(AUGMENTATIONS)} | default run |\n{'|---' * 6}|")
    for directory in directories:
        dirty, clean = (
            pd.read_csv(directory / name, dtype=str, keep_default_na=False)
            for name in ("dirty.csv", "clean.csv")
        )
        shuffled_rows = np.random.default_rng(seed).permutation(len(dirty))
        for budget in LABEL_BUDGETS:
            f1_scores = evaluate_augmentations(dirty, clean, shuffled_rows[:budget], seed)
            print(
                f"| {directory.name} | {budget} | {' | '.join(f'{f1:.2f}' for f1 in f1_scores)} |", flush=True
            )


if __name__ == "__main__":
    typer.run(main)
