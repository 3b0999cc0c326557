"""Review of a cleaning result: the session, its threshold, rules and export."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from holo.drift import ColumnDrift
from holo.errors import InputError
from holo.io.output_directory import write_atomically
from holo.io.replay import ReplayCommand
from holo.io.results import read_result_csv
from holo.normalization.mappings import MAPPING_COLUMNS, MAPPINGS_FILE
from holo.report.charts import compute_probability_histogram
from holo.report.patterns import describe_cells, to_records
from holo.report.text_diff import diff_texts
from holo.review.labels import CellLabelStore, LabelFile, UndoCallback
from holo.review.mappings import MappingStore
from holo.review.rule_file import RuleFile
from holo.review.run_directory import RunDirectory, get_file_digest
from holo.review.session import ActionHandler, ActionResponse, ReviewSession, RunResult, Threshold
from holo.review.suspects import load_suspects
from holo.review.table_state import STATUS_OPEN, TableState, compute_cell_ids
from holo.settings import apply_overrides
from holo.supervision.hyperparameters import SupervisionHyperparameters

_BOUNDARY_CELL_COUNT = 8  # cells previewed on each side of a threshold
_MIN_LISTED_PROBABILITY = 0.5  # cells.csv lists every suggestion with at least this probability


@dataclass(frozen=True)
class CellResult(RunResult):
    suspects: pd.DataFrame  # as in `TableState`
    proposals: pd.DataFrame  # the lines of mappings.csv that the model proposed

    @property
    def is_threshold_movable(self) -> bool:
        """Whether each cell is repaired by its own confidence, so that a new threshold needs no run."""
        return self.summary["settings"]["method.name"] == "posterior"

    def select_repairs(self, threshold: float | None) -> np.ndarray:
        """Return whether each suspect cell is repaired at `threshold`. None disables all repairs."""
        suspects, trained_threshold = self.suspects, _get_trained_threshold(self.run_directory)
        is_repaired, confidence = (suspects["action"] == "repaired").to_numpy(), suspects["p_suggestion"]
        if threshold is None:
            return is_repaired & False
        if threshold == trained_threshold or not self.is_threshold_movable:
            return is_repaired
        # A cell that reached the run's threshold and was only flagged is withheld for another reason.
        is_withheld = ~is_repaired & (confidence >= (trained_threshold or np.inf))
        return (suspects["writable"] & (confidence >= threshold) & ~is_withheld).to_numpy(bool)


class CleaningSession(ReviewSession[CellResult, TableState]):
    """The review state of a `holo clean` or `holo score` result."""

    def __init__(self, run_directory: RunDirectory, input_locations: Sequence[str]) -> None:
        super().__init__(run_directory, input_locations)
        self.source, self.table = self.sources[0], self.sources[0].table
        self.cell_labels = CellLabelStore(run_directory, self.log, self.source)
        self.label_file = self.cell_labels.label_file
        self.mappings = MappingStore(run_directory, self.log, self.source)
        self._rule_file: RuleFile | None = None  # None for a score result, whose rules are in its model
        self.load_latest_result()

    @property
    def trained_threshold(self) -> float | None:
        return _get_trained_threshold(self.run_directory)

    @property
    def modelled_columns(self) -> list[str]:
        return [name for name in self.run_directory.summary["columns"] if name in self.table.column_names]

    @property
    def editable_columns(self) -> list[str]:
        return [name for name in self.modelled_columns if name not in self.run_directory.read_only_columns]

    def read_result(self, labelled_ids: pd.Index) -> CellResult:
        if self.run_directory.summary["settings"]["method.name"] == "subset":
            raise InputError(
                "The subset method drops rows, and a review decides cells. Use another --method."
            )
        suspects = load_suspects(self.run_directory, self.source, labelled_ids)
        self.cell_labels.get_fingerprints(suspects["row"].unique())  # fills the cache
        if self.can_retrain:
            self._rule_file = RuleFile(self.run_directory, self.table.column_names)
        self.mappings.load_external_mappings(self.run_directory.replay.options.get("--mappings", []))
        path = self.run_directory.get_file_path(MAPPINGS_FILE)
        lines = read_result_csv(path) if path.exists() else pd.DataFrame(columns=MAPPING_COLUMNS, dtype=str)
        lines["probability"] = pd.to_numeric(lines["probability"], errors="coerce")
        # The user's own lines have the probability 0 or 1.
        return CellResult(self.run_directory, suspects, lines[lines["probability"].between(0, 1, "neither")])

    def list_decided_ids(self) -> pd.Index:
        return super().list_decided_ids().append(self.mappings.list_mapped_cells().index)

    def list_decision_files(self) -> list[LabelFile]:
        return [self.label_file, self.mappings.file]

    def read_external_labels(self, paths: Sequence[str]) -> pd.DataFrame:
        return self.cell_labels.read_external_labels(
            paths, self.modelled_columns, self._read_supervision_hyperparameters()
        )

    def build_state(self, result: CellResult) -> TableState:
        return self._build_table_state(result, self.threshold)

    def compare_results(self, previous: CellResult, current: CellResult) -> pd.DataFrame:
        """Return the undecided cells whose value or flag differs, grouped by change, largest group first."""
        old_cells, new_cells = (self.build_state(result).cells for result in (previous, current))
        cells = pd.concat([old_cells, new_cells])
        is_decided = cells.index.isin(cells.index[cells["status"] != STATUS_OPEN])
        cells = cells.loc[~cells.index.duplicated() & ~is_decided, ["row", "column", "observed"]].sort_index()
        for prefix, state_cells in (("old", old_cells), ("new", new_cells)):
            value = cells[f"{prefix}_value"] = (
                state_cells["value"].reindex(cells.index).fillna(cells["observed"])
            )
            cells[f"{prefix}_status"] = np.select(
                [value != cells["observed"], cells.index.isin(state_cells.index)],
                ["repaired", "flagged"],
                "unflagged",
            )
        cells = cells[
            (cells["old_value"] != cells["new_value"]) | (cells["old_status"] != cells["new_status"])
        ]
        groups = cells.groupby(cells.columns.drop("row").tolist(), sort=False, as_index=False)
        changes = groups.agg(row=("row", "first"), cell_count=("row", "size"))
        return changes.sort_values("cell_count", ascending=False, kind="stable")

    def describe_changes(self, changes: pd.DataFrame) -> list[dict[str, Any]]:
        return [
            change | {"segments": diff_texts(change["old_value"], change["new_value"])}
            for change in to_records(changes)
        ]

    def list_notes(self) -> list[str]:
        drifts = (ColumnDrift(**drift) for drift in self.result.summary["drift"])
        drift_notes = [f"Left unchanged because of drift: {drift}" for drift in drifts]
        return drift_notes + super().list_notes()

    def list_questions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the active learning rows, and whether each has an unlabelled editable cell."""
        rows = np.array(self.result.summary.get("questions", []), np.int64)
        cell_ids = compute_cell_ids(self.table, rows[:, None], np.array(self.editable_columns, object))
        return rows, ~np.isin(cell_ids, self.state.labelled_cell_ids).all(1)

    def _read_supervision_hyperparameters(self) -> SupervisionHyperparameters:
        """Return the values in summary.json, and the default of each one that it does not list."""
        prefix = "supervision.hyperparameters."
        overrides = {
            name.removeprefix(prefix): value
            for name, value in self.run_directory.summary["settings"].items()
            if name.startswith(prefix)
        }
        return apply_overrides(SupervisionHyperparameters(), overrides, prefix)

    def apply_overrides(self, replay: ReplayCommand) -> ReplayCommand:
        mapping_paths = [str(self.mappings.file.path.resolve())] if len(self.mappings.file.frame) else []
        replay = replay.with_option("--mappings", self.mappings.external_paths + mapping_paths)
        if self._rule_file:
            review_path = str(self._rule_file.path.resolve())
            external_paths = [path for path in replay.options.get("--rules", []) if path != review_path]
            replay = replay.with_option(
                "--rules", [review_path] if self._rule_file.is_modified else external_paths
            )
        if self.threshold == self.trained_threshold:
            return replay
        flag_only = self.threshold is None
        return replay.with_settings(
            {"decision.flag_only": flag_only or None, "decision.min_confidence": self.threshold}
        )

    def needs_retraining(self) -> bool:
        is_threshold_applied = self.result.is_threshold_movable or self.threshold == self.trained_threshold
        return super().needs_retraining() or not is_threshold_applied

    def get_overview(self) -> ActionResponse:
        cells = self.state.cells
        is_open = cells["status"] == STATUS_OPEN
        return {
            "rows": len(self.table),
            "open": int(is_open.sum()),
            "changed": int(cells["changed"].sum()),
            "questions": int(self.list_questions()[1].sum()),
        }

    def list_actions(self) -> list[ActionHandler]:
        rule_actions: list[ActionHandler] = [
            self.list_rules,
            self.switch_rule,
            self.add_rule,
            self.delete_rule,
        ]
        return [*super().list_actions(), self.preview_threshold, self.export_table, *rule_actions]

    def list_downloads(self) -> list[Path]:
        rule_paths = [self._rule_file.path] if self._rule_file else []
        return [self._get_export_path(), *rule_paths, *super().list_downloads()]

    def prepare_download(self, path: Path) -> None:
        if path == self._get_export_path():
            self.export_table()

    def label_cells(self, labels: pd.DataFrame, cell_ids: np.ndarray | None = None) -> ActionResponse:
        """Call `replace_labels` as one undo step."""
        cell_count = labels.index.nunique() if cell_ids is None else len(cell_ids)
        return self.register_undo(self.replace_labels(labels, cell_ids)) | {"cells": cell_count}

    def replace_labels(self, labels: pd.DataFrame, cell_ids: np.ndarray | None = None) -> UndoCallback:
        """Replace the labels of `cell_ids` (default: those in `labels`). Cells without one are reopened."""
        cell_ids = labels.index.unique().to_numpy() if cell_ids is None else cell_ids
        self.cell_labels.check_conflicts(labels, self.external_labels, self.list_external_label_files())
        return self.cell_labels.replace_labels(cell_ids, labels, self.modelled_columns)

    def preview_threshold(self, threshold: Threshold | None) -> ActionResponse:
        """Return the effect of `threshold` on the open cells, without applying it."""
        cells = self._build_table_state(self.result, threshold).cells
        cells = cells[cells["status"] == STATUS_OPEN]
        is_repaired, confidence = cells["changed"].to_numpy(bool), cells["p_suggestion"]
        nearest_below = cells[~is_repaired & cells["writable"]].nlargest(_BOUNDARY_CELL_COUNT, "p_suggestion")
        return {
            "lowest": min(
                _MIN_LISTED_PROBABILITY, self.run_directory.summary["settings"]["decision.min_confidence"]
            ),
            "movable": self.result.is_threshold_movable,
            "acted": int(is_repaired.sum()),
            "left": int((~is_repaired).sum()),
            "expected_wrong": float((1 - confidence[is_repaired]).sum()),
            "spread": compute_probability_histogram(confidence.to_numpy(), is_repaired),
            "above": describe_cells(cells[is_repaired].nsmallest(_BOUNDARY_CELL_COUNT, "p_suggestion")),
            "below": describe_cells(nearest_below),
        }

    def list_rules(self) -> ActionResponse:
        return {"rules": self._get_rule_file().list_rules()}

    def switch_rule(self, text: str, on: bool) -> ActionResponse:
        return self.register_undo(self._get_rule_file().toggle_rule(text, on))

    def add_rule(self, text: str) -> ActionResponse:
        return self.register_undo(self._get_rule_file().add_rule(text))

    def delete_rule(self, text: str) -> ActionResponse:
        return self.register_undo(self._get_rule_file().delete_rule(text))

    def export_table(self) -> ActionResponse:
        """Write the table with the current repairs and labels applied."""
        path = self._get_export_path()
        with TemporaryDirectory(dir=self.run_directory.path / ".holo") as temporary_directory:
            self.source.write_copy(temporary_path := Path(temporary_directory) / path.name, self.state.edits)
            write_atomically(path, temporary_path.read_bytes())
        self.run_directory.update_state(exported=get_file_digest(path))
        return {"name": path.name, "path": str(path), "cells": len(self.state.edits)}

    def _get_export_path(self) -> Path:
        """Return the export path, skipping any file that has been modified since it was exported."""
        exported_digest = self.run_directory.load_state().get("exported")
        return self.run_directory.find_available_path(
            f"reviewed{self.source.suffix}", lambda path: get_file_digest(path) == exported_digest
        )

    def _get_rule_file(self) -> RuleFile:
        if not self._rule_file:
            raise InputError(
                "The rules of holo score are in its model. Change them in a review of holo clean."
            )
        return self._rule_file

    def _build_table_state(self, result: CellResult, threshold: float | None) -> TableState:
        return TableState(
            self.table,
            self.mappings.map_suggestions(result.suspects),
            result.select_repairs(threshold),
            self.label_file.frame,
            self.external_labels,
            self.mappings.list_mapped_cells(),
            self.run_directory.read_only_columns,
        )


def _get_trained_threshold(run_directory: RunDirectory) -> float | None:
    settings = run_directory.summary["settings"]
    return None if settings["decision.flag_only"] else settings["decision.min_confidence"]
