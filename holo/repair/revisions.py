"""Revise the decided cells with evidence that the posterior lacks: related tables, and time."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from holo.repair.decision import DecisionSettings, sort_in_table_order
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary

CELL_KEY = ["row", "column"]
EXPLICIT_KINDS = ("label", "mapping")  # the values of `kind` for which the user chose the outcome
_PROBABILITY_DECIMALS = 4


@dataclass(frozen=True)
class DecidedRows:
    """Encoded rows with their suspect cells. The masks and `codes` are `[rows, columns]`."""

    table: Table  # as observed
    row_indices: np.ndarray  # the row of `table` for each encoded row
    vocabulary: Vocabulary
    codes: np.ndarray  # as the model reads them
    is_labelled_correct: np.ndarray
    is_supervised: np.ndarray  # a label, a rewrite or a reference table has decided the cell
    cells: pd.DataFrame  # the rows of cells.csv, by encoded row
    violating_cells: pd.MultiIndex  # the row and column name of the cells that break a given `Rule`
    settings: DecisionSettings

    def get_column_index(self, name: str) -> int:
        return self.vocabulary.column_names.index(name)

    def read_observed(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self.table.get_column(name).take(self.row_indices[rows]).to_numpy(zero_copy_only=False)

    def select_suspects(self, name: str) -> pd.DataFrame:
        return self.cells[self.cells["column"] == name].reset_index(drop=True)

    def find_violating(self, cells: pd.DataFrame) -> np.ndarray:
        return pd.MultiIndex.from_frame(cells[CELL_KEY]).isin(self.violating_cells)

    def get_repairs(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the value to which each of `rows` is repaired in the column `name`, or NaN."""
        repairs = self.cells[(self.cells["column"] == name) & (self.cells["action"] == "repaired")]
        return repairs.set_index("row")["suggestion"].reindex(rows).to_numpy(object)

    def build_cells(self, name: str, rows: np.ndarray, **columns: object) -> pd.DataFrame:
        """Return rows of cells.csv without `action`. `columns` has the others, as arrays or scalars."""
        return pd.DataFrame(
            {"row": rows, "column": name, "observed": self.read_observed(name, rows), **columns}
        )

    def withhold_repairs(self, cells: pd.DataFrame, objections: np.ndarray | str) -> pd.DataFrame:
        """Return `cells` with a confidence too low for a repair, wherever the objection is not empty."""
        max_probability = self.settings.hyperparameters.risk.withheld_probability
        is_lowered = (cells["p_suggestion"] > max_probability) & (objections != "")
        reasons = cells["reason"].to_numpy(object)
        return cells.assign(
            p_suggestion=cells["p_suggestion"].mask(is_lowered, max_probability),
            reason=np.where(is_lowered, reasons + "; confidence is lowered because " + objections, reasons),
        )


def clear_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return overrides that remove `cells` from the suspects."""
    return cells.assign(p_error=0.0, p_suggestion=0.0)


@dataclass(frozen=True)
class RevisedCells:
    """The rows of cells.csv, of which `overrides` has replaced some."""

    cells: pd.DataFrame
    overrides: pd.DataFrame | None = None

    @classmethod
    def from_overrides(cls, rows: DecidedRows, overrides: pd.DataFrame) -> Self:
        """Decide `overrides`, which has at most one row per cell, by the thresholds of `rows.settings`."""
        settings = rows.settings
        overrides = overrides.round(dict.fromkeys(("p_error", "p_suggestion"), _PROBABILITY_DECIMALS))
        p_suggestion = overrides["p_suggestion"]
        min_probability = min(settings.hyperparameters.min_suggestion_probability, settings.min_confidence)
        is_shown = (p_suggestion >= min_probability) & (p_suggestion > 0)
        is_repaired = is_shown & (p_suggestion >= settings.min_confidence) & (not settings.flag_only)
        overrides = overrides.assign(
            suggestion=overrides["suggestion"].where(is_shown, ""),
            p_suggestion=p_suggestion * is_shown,
            action=np.where(is_repaired, "repaired", "flagged"),
        )[rows.cells.columns]
        cells = pd.concat([exclude_cells(rows.cells, overrides), overrides[overrides["p_error"] > 0]])
        return cls(
            sort_in_table_order(cells.astype(rows.cells.dtypes), rows.vocabulary.column_names), overrides
        )

    def revise_posterior(self, posterior: pd.DataFrame) -> pd.DataFrame:
        """Return the frame of `build_posterior_table` with the same changes as `cells`."""
        if self.overrides is None:
            return posterior
        cells = self.overrides[self.overrides["p_error"] > 0]
        entries = pd.concat(
            [
                cells.assign(value=cells["observed"], probability=1 - cells["p_error"]),
                cells.assign(value=cells["suggestion"], probability=cells["p_suggestion"]),
                cells.assign(value=None, probability=cells["p_error"] - cells["p_suggestion"]),
            ]
        )[posterior.columns].astype(posterior.dtypes)
        frame = pd.concat([exclude_cells(posterior, self.overrides), entries[entries["probability"] > 0]])
        return frame.sort_values([*CELL_KEY, "probability"], ascending=[True, True, False], ignore_index=True)


def exclude_cells(frame: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    return frame[~pd.MultiIndex.from_frame(frame[CELL_KEY]).isin(pd.MultiIndex.from_frame(cells[CELL_KEY]))]
