"""Split cell labels into a training set and a holdout set, and compute metrics on the holdout set."""

from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np
import pandas as pd

from holo.errors import InputError
from holo.evaluation.cell_metrics import ColumnComparison, compute_cell_metrics, count_outcomes_by_column
from holo.io.columns import ColumnOptions
from holo.io.results import read_result_csv
from holo.io.summary import RunOutput
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.supervision.inputs import TableInputs, load_cell_labels
from holo.table.table import Table

HOLDOUT_METRIC_PREFIX = "holdout_"
TRAINING_LABELS_FILE_NAME = "training-labels.csv"


@dataclass
class HoldoutSettings:
    share: float = 0.0
    """Fraction of the labelled rows that is held out from the fit to compute the `holdout_` metrics."""
    seed: int = 0
    """Seed of the split. It is independent of `seed`, so all trials of a sweep use the same split."""


@dataclass(frozen=True)
class HoldoutSplit:
    training_labels: pd.DataFrame  # with the columns of a cell label file
    holdout_labels: pd.DataFrame  # row, column, value, and is_error: whether the cell differs from it

    @classmethod
    def from_labels(
        cls,
        labels: TableInputs,
        table: Table,
        columns: ColumnOptions,
        settings: HoldoutSettings,
        params: SupervisionHyperparameters,
    ) -> Self:
        """Hold out whole rows, stratified by whether a row has an erroneous cell."""
        if not 0 < settings.share <= 1 or settings.seed < 0:
            raise InputError(
                "holdout.share must be from 0 to 1 and holdout.seed must not be negative, "
                f"but they are {settings.share} and {settings.seed}."
            )
        names = columns.get_modelled_names(table)
        cells, _ = load_cell_labels(labels, table, names, columns.key_columns, params)
        cells = cells.assign(column=np.array(names, object)[cells["column"]], is_error=False)
        for name, column_labels in cells[cells["holds"]].groupby("column"):
            observed = table.get_column(name).take(column_labels["row"].to_numpy()).to_numpy(False)
            cells.loc[column_labels.index, "is_error"] = column_labels["value"] != observed
        if not cells["is_error"].any():
            raise InputError(
                "A holdout needs labels that correct at least one cell. Answer the questions.xlsx of a "
                "first run and give it as data.labels, or set holdout.share=0 and choose another objective."
            )
        rng, row_has_error = np.random.default_rng(settings.seed), cells.groupby("row")["is_error"].any()
        strata = (
            rng.permutation(row_has_error.index[row_has_error == has_error]) for has_error in (True, False)
        )
        holdout_rows = np.concatenate([rows[: ceil(settings.share * len(rows))] for rows in strata])
        is_held_out = cells["row"].isin(holdout_rows)
        training = cells[~is_held_out].assign(verdict=lambda frame: np.where(frame["holds"], "is", "is_not"))
        return cls(training[["row", "column", "value", "verdict"]], cells[is_held_out & cells["holds"]])

    def compute_metrics(self, run: RunOutput) -> dict[str, float]:
        """Compute the metrics of `holo evaluate` on the held-out cells."""
        suspects = read_result_csv(run.get_path("cells.csv")).astype({"row": int, "p_suggestion": float})
        joined = self.holdout_labels.assign(label_index=np.arange(len(self.holdout_labels))).merge(
            suspects[["row", "column", "suggestion", "p_suggestion", "action"]]
        )
        is_repaired = (joined["action"] == "repaired").to_numpy()
        comparison = ColumnComparison(
            is_error=self.holdout_labels["is_error"].to_numpy(),
            suspect_rows=joined["label_index"].to_numpy(),
            is_repaired=is_repaired,
            is_correct_repair=is_repaired & (joined["suggestion"] == joined["value"]).to_numpy(),
            repair_confidences=joined["p_suggestion"].to_numpy() * is_repaired,
        )
        metrics = compute_cell_metrics(count_outcomes_by_column({"": comparison}).sum())
        return {HOLDOUT_METRIC_PREFIX + name: value for name, value in metrics.items()}
