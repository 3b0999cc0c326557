"""Cell-level detection and repair metrics of a cleaning result against the true table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.io.results import ResultDirectory
from holo.io.sources import TableLocation
from holo.table.fingerprints import build_key_index
from holo.table.table import Table

# True errors, suspect cells, suspects that are errors, repairs, correct repairs, repairs of correct cells,
# and the sum of the repairs' confidences.
_COUNT_COLUMNS = ("wrong", "suspect", "found", "repaired", "fixed", "harmed", "claimed")


@dataclass(frozen=True)
class ColumnComparison:
    """The comparison of one column with its ground truth."""

    is_error: np.ndarray  # [rows] whether the observed value differs from the truth
    suspect_rows: np.ndarray  # [suspects] row indices
    is_repaired: np.ndarray  # [suspects]
    is_correct_repair: np.ndarray  # [suspects]
    repair_confidences: np.ndarray  # [suspects] p_suggestion, or 0 if not repaired

    def count_outcomes(self, excluded_rows: Sequence[int]) -> list[float]:
        """Return the counts named in `_COUNT_COLUMNS`, ignoring `excluded_rows`."""
        is_included = ~np.isin(np.arange(len(self.is_error)), excluded_rows)
        is_true_error = self.is_error[self.suspect_rows]
        outcomes = (
            self.suspect_rows >= 0,
            is_true_error,
            self.is_repaired,
            self.is_correct_repair,
            self.is_repaired & ~is_true_error,
            self.repair_confidences,
        )
        return [
            self.is_error[is_included].sum(),
            *(outcome[is_included[self.suspect_rows]].sum() for outcome in outcomes),
        ]


@dataclass(frozen=True)
class CleaningEvaluation:
    """The outcome counts and detector metrics of a cleaning run."""

    counts: pd.DataFrame  # outcome counts, one row per table column
    unlabelled_counts: pd.DataFrame | None  # the same without the labelled rows, if there are any
    detector_metrics: pd.DataFrame  # one row per detector
    detector_overlap: pd.DataFrame  # [detectors, detectors] true errors that both flag

    @property
    def metrics(self) -> dict[str, float]:
        unlabelled_metrics = (
            {} if self.unlabelled_counts is None else compute_cell_metrics(self.unlabelled_counts.sum())
        )
        return compute_cell_metrics(self.counts.sum()) | {
            f"unlabelled_{name}": value for name, value in unlabelled_metrics.items()
        }


def evaluate_cleaning_run(path: Path, truth: str, sheet: str | None = None) -> CleaningEvaluation:
    """Evaluate the result in `path` against the table at `truth` (worksheet `sheet`)."""
    directory = ResultDirectory(path)
    summary = directory.summary
    directory.check_command("cleaned" in summary or "tables" in summary, "clean or score")
    if summary["counts"].get("dropped"):
        raise InputError(f"{path} has had rows dropped, so its cells cannot be scored. Use another --method.")
    cleaned = directory.get_cleaned_location().read_source()
    truth_location = TableLocation(truth, sheet)
    truth_source = (
        truth_location if cleaned.has_header else replace(truth_location, header=False)
    ).read_source()
    exact = type(truth_source) is type(cleaned)
    comparisons = compare_with_truth(
        cleaned.table, directory.read_csv("cells.csv"), truth_source.table, summary["keys"], exact
    )
    detections = pd.DataFrame({"row": 0, "column": ""}, index=[])
    if directory.get_path("detections.parquet").exists():
        detections = directory.read_parquet("detections.parquet")
    unlabelled_counts = (
        count_outcomes_by_column(comparisons, rows) if (rows := summary.get("labelled_rows")) else None
    )
    return CleaningEvaluation(
        count_outcomes_by_column(comparisons), unlabelled_counts, *evaluate_detectors(comparisons, detections)
    )


def compare_with_truth(
    cleaned: Table, cells: pd.DataFrame, truth: Table, keys: list[str], exact: bool = True
) -> dict[str, ColumnComparison]:
    """Compare each column that `cleaned` and `truth` have in common.

    `cells` lists the suspect cells, with their values before repair. With `exact=False`, 13.20 equals 13.2,
    because typed formats do not preserve trailing zeros.
    """
    common_columns = [name for name in cleaned.column_names if name in truth.column_names]
    truth_rows = _align_rows(cleaned, truth, [key for key in keys if key in common_columns])
    cells_by_column = dict(list(cells.groupby("column")))
    if not common_columns:
        raise InputError(
            "The truth has none of the result's columns. Give the true version of the same table."
        )
    comparisons = {}
    for name in common_columns:
        expected, suspects = _get_column_texts(truth, name)[truth_rows], cells_by_column.get(name, cells[:0])
        rows, is_repaired = suspects["row"].to_numpy(int), (suspects["action"] == "repaired").to_numpy()
        if rows.max(initial=-1) >= len(cleaned):
            raise InputError("The cleaned table has lost rows since it was written. Run the command again.")
        observed = _get_column_texts(cleaned, name)
        observed[rows] = suspects["observed"].to_numpy(object)
        suggested = suspects["suggestion"].to_numpy(object)
        if not exact:
            observed, suggested, expected = map(_strip_trailing_zeros, (observed, suggested, expected))
        is_correct_repair = is_repaired & (suggested == expected[rows])
        confidences = suspects["p_suggestion"].to_numpy(float) * is_repaired
        comparisons[name] = ColumnComparison(
            observed != expected, rows, is_repaired, is_correct_repair, confidences
        )
    return comparisons


def count_cell_outcomes(
    cleaned: Table, cells: pd.DataFrame, truth: Table, keys: list[str], exact: bool = True
) -> pd.DataFrame:
    return count_outcomes_by_column(compare_with_truth(cleaned, cells, truth, keys, exact))


def count_outcomes_by_column(
    comparisons: dict[str, ColumnComparison], excluded_rows: Sequence[int] = ()
) -> pd.DataFrame:
    """Return a frame of outcome counts with one row per column, ignoring `excluded_rows`."""
    counts = {name: comparison.count_outcomes(excluded_rows) for name, comparison in comparisons.items()}
    return pd.DataFrame.from_dict(counts, orient="index", columns=list(_COUNT_COLUMNS))


def evaluate_detectors(
    comparisons: dict[str, ColumnComparison], detections: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the metrics of each detector, and the number of true errors that each pair both flags."""
    detections = detections[detections["column"].isin(list(comparisons))]
    is_error = np.stack([comparison.is_error for comparison in comparisons.values()])
    is_true_positive = is_error[
        pd.Index(list(comparisons)).get_indexer(detections["column"]), detections["row"]
    ]
    flags = detections.drop(columns=["row", "column"]).astype(int)
    true_positives = flags[is_true_positive]
    by_detector = pd.DataFrame(
        {
            "flagged": flags.sum(),
            "found": true_positives.sum(),
            "only": true_positives[true_positives.sum(axis=1) == 1].sum(),
        }
    )
    by_detector["precision"] = by_detector["found"] / by_detector["flagged"]
    by_detector["recall"] = by_detector["found"] / (is_error.sum() or np.nan)
    effective_flags = true_positives.loc[:, true_positives.any()]
    overlap = (
        effective_flags.to_numpy().T @ effective_flags.to_numpy()
    )  # pandas cannot multiply frames without columns
    return by_detector, pd.DataFrame(overlap, effective_flags.columns, effective_flags.columns)


def compute_cell_metrics(counts: pd.Series) -> dict[str, float]:
    """Compute metrics from the outcome counts of one column, or from their sum over columns."""
    error_count, suspect_count, detected_count, repair_count, fixed_count, harmed_count, confidence_sum = (
        float(counts[name]) for name in _COUNT_COLUMNS
    )
    return {
        "wrong_before": error_count,
        "wrong_after": error_count - fixed_count + harmed_count,
        "right_cells_changed": harmed_count,
        **compute_precision_recall_f1("detect", detected_count, suspect_count, error_count),
        **compute_precision_recall_f1("repair", fixed_count, repair_count, error_count),
        "calibration_gap": abs(confidence_sum - fixed_count) / max(repair_count, 1),
    }


def compute_precision_recall_f1(
    prefix: str, true_positives: float, predicted_count: float, actual_count: float
) -> dict[str, float]:
    """Return `{prefix}_precision`, `_recall` and `_f1`. A ratio of 0/0 is 1: nothing is false or missed."""
    ratios = {
        "precision": (true_positives, predicted_count),
        "recall": (true_positives, actual_count),
        "f1": (2 * true_positives, predicted_count + actual_count),
    }
    return {
        f"{prefix}_{metric}": float(numerator / denominator) if denominator else 1.0
        for metric, (numerator, denominator) in ratios.items()
    }


def _get_column_texts(table: Table, name: str) -> np.ndarray:
    return table.get_column(name).to_numpy(zero_copy_only=False, writable=True)


def _strip_trailing_zeros(texts: np.ndarray) -> np.ndarray:
    pattern = r"^(-?\d+)(?:(\.\d*[1-9])|\.)0*$"
    return pc.replace_substring_regex(pa.array(texts, pa.large_string()), pattern, r"\1\2").to_numpy(False)


def _align_rows(cleaned: Table, truth: Table, keys: list[str]) -> np.ndarray:
    """Return the row of `truth` for each row of `cleaned`: by key if possible, else by position."""
    if keys:
        result_keys, truth_keys = build_key_index(cleaned, keys), build_key_index(truth, keys)
        if truth_keys.is_unique and (truth_rows := truth_keys.get_indexer(result_keys)).min(initial=0) >= 0:
            return truth_rows
    if len(truth) != len(cleaned):
        raise InputError(
            f"The truth has {len(truth):,} rows and the result {len(cleaned):,}. "
            "Give the same rows in the same order, or run with a --key that both hold."
        )
    return np.arange(len(truth))
