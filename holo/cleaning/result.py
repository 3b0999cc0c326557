"""The scores of one table or chunk, and the result tables and edits derived from them."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.detection.active_learning import build_labelling_form, select_rows_to_label
from holo.detection.ensemble import select_detector_names
from holo.detection.predictions import DetectorPredictions
from holo.drift import ColumnDrift
from holo.inference.batch import CellScorer
from holo.inference.scoring import ScoringResult
from holo.io.base import EditableTable
from holo.normalization.characters import WHITESPACE_KIND
from holo.normalization.mappings import MAPPING_COLUMNS
from holo.repair.constraints import TableEvidence
from holo.repair.decision import (
    Decisions,
    build_posterior_table,
    decide_repairs,
    restrict_to_detected_cells,
    sort_in_table_order,
)
from holo.repair.methods import (
    RepairResult,
    apply_repair_method,
    count_remaining_violations,
    select_enforced_rules,
)
from holo.repair.normalized import JoinedDecisions, NormalizedCells
from holo.repair.revisions import RevisedCells
from holo.supervision.preprocessing import PreprocessedTable
from holo.table.records import find_non_record_rows
from holo.table.table import CellEdits
from holo.tensor_ops import use_float32_default

NON_RECORD_KIND = "non_record"


@dataclass(frozen=True)
class CleaningResult:
    """Frames and edits use the row indices of `source`; `preprocessed` and `scores` use encoded rows."""

    source: EditableTable
    checkpoint: CleaningCheckpoint
    scorer: CellScorer
    row_indices: np.ndarray  # the row of `source` for each encoded row; only records are encoded
    normalized: NormalizedCells | None  # None for a model without a normalizer
    preprocessed: PreprocessedTable
    scores: ScoringResult
    detector_predictions: DetectorPredictions | None  # None for a model file of format 1
    drift: list[ColumnDrift] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # one per EM iteration
    notes: list[str] = field(default_factory=list)
    repair: RepairResult | None = None  # None for the posterior method
    remaining_violation_count: int | None = None  # rule violations after `repair`
    table_evidence: TableEvidence | None = None  # of the table that `source` is a chunk of

    def apply_repair_method(self) -> "CleaningResult":
        """Return a copy that is repaired by the rule-based method `method.name`."""
        checkpoint, preprocessed = self.checkpoint, self.preprocessed
        settings, vocabulary = checkpoint.settings, self.scorer.model.vocabulary
        codes, labels = preprocessed.codes, preprocessed.labels.entries
        rules = select_enforced_rules(
            checkpoint.rules_text, checkpoint.column_names, checkpoint.modelled_names
        )
        is_read_only = codes.new_tensor(
            [name in checkpoint.column_options.read_only_columns for name in vocabulary.column_names]
        )
        is_fixed = preprocessed.label_masks.is_known_correct | is_read_only.bool()
        if self.normalized:
            is_fixed |= is_fixed.new_tensor(self.normalized.get_mapped_mask())
        negative_labels = codes.new_tensor(labels[labels[:, 3] == 0, :3])  # (row, column, code) of each
        repair = apply_repair_method(
            settings.method,
            self.scorer,
            codes,
            self.scores,
            rules,
            self._decide_by_posterior(),
            is_fixed,
            negative_labels,
            settings.decision,
        )
        result = replace(self, repair=repair)
        cells = result.cells[result.cells["kind"] != NON_RECORD_KIND]
        encoded_cells = cells.assign(row=self.row_indices.searchsorted(cells["row"]))
        violation_count = count_remaining_violations(
            rules, vocabulary, codes, encoded_cells, self.row_indices.searchsorted(result.edits.dropped_rows)
        )
        notes = [*self.notes, *repair.notes, f"Violations of the rules that remain: {violation_count:,}"]
        return replace(result, remaining_violation_count=violation_count, notes=notes)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The content of cells.csv. A repair that cannot be written to `source` becomes a flag."""
        cells = self._revised_cells.cells.copy()
        if self.repair and len(self.repair.dropped_rows):
            is_void = cells["row"].isin(self.repair.dropped_rows["row"]) & (cells["action"] == "repaired")
            cells.loc[is_void, "action"] = "flagged"
        cells["row"] = self.row_indices[cells["row"]]
        if len(repair_indices := cells.index[cells["action"].to_numpy() == "repaired"]):
            read_only_names = self.checkpoint.column_options.read_only_columns
            is_read_only = cells["column"][repair_indices].isin(read_only_names).to_numpy()
            is_storable = self.source.get_storable_mask(self._build_edits(cells.loc[repair_indices]))
            for is_blocked, cause in (
                (is_read_only, "the column is read-only"),
                (~is_storable & ~is_read_only, "the cell cannot hold it"),
            ):
                if is_blocked.any():
                    cells.loc[repair_indices[is_blocked], "action"] = "flagged"
                    cells.loc[repair_indices[is_blocked], "reason"] += f"; not repaired, as {cause}"
        return self._insert_key_columns(self._append_non_records(cells))

    @cached_property
    def posterior(self) -> pd.DataFrame:
        frame = self._decisions.revise_posterior(build_posterior_table(self.scorer.model, self.scores))
        frame = self._revised_cells.revise_posterior(self._joined_decisions.revise_posterior(frame))
        return self._insert_key_columns(frame.assign(row=self.row_indices[frame["row"]]))

    @cached_property
    def mappings(self) -> pd.DataFrame:
        """The content of mappings.csv. A line says `yes` only if this result applies it."""
        checkpoint, decision = self.checkpoint, self.checkpoint.settings.decision
        if not checkpoint.normalizer:
            return pd.DataFrame(columns=MAPPING_COLUMNS)
        lines = checkpoint.normalizer.list_mappings(self.scorer.model.vocabulary, decision.min_confidence)
        lines.loc[
            lines["column"].isin(checkpoint.column_options.read_only_columns)
            & (lines["observed"] != lines["expected"]),
            "apply",
        ] = "no"
        # Loaded again, a line must neither block nor overrule a repair that the model made from the row.
        repairs = self.cells[self.cells["action"] == "repaired"][
            ["column", "observed", "suggestion"]
        ].drop_duplicates()
        repairs = lines.reset_index().merge(repairs, on=["column", "observed"])
        is_conflict = (repairs["expected"] == repairs["suggestion"]) != (repairs["apply"] == "yes")
        return lines.drop(repairs["index"][is_conflict & (repairs["probability"] < 1)]).reset_index(drop=True)

    @cached_property
    @use_float32_default
    def detections(self) -> pd.DataFrame:
        frame = (
            self.detector_predictions.flag_frame
            if self.detector_predictions
            else pd.DataFrame({"row": 0, "column": ""}, index=[])
        )
        return frame.assign(row=self.row_indices[frame["row"]])

    @cached_property
    @use_float32_default
    def questions(self) -> tuple[pd.DataFrame, np.ndarray]:
        """The form of rows to label, and a mask of the same shape with the cells to highlight."""
        table, settings = self.source.table, self.checkpoint.settings
        if self.detector_predictions:
            encoded_rows, is_queried = select_rows_to_label(
                self.detector_predictions.detection_run,
                self.scores,
                settings.questions,
                settings.seed,
                self.normalized.list_uncertain_cells(
                    self._joined_decisions.cells.query("action == 'repaired'")
                )
                if self.normalized
                else None,
            )
        else:
            encoded_rows = self.preprocessed.codes[:0, 0]
            is_queried = self.preprocessed.label_masks.is_known_correct[:0]
        rows, key_names = self.row_indices[encoded_rows.cpu().numpy()], self._key_names
        form_names = [
            name for name in table.column_names if name in (*key_names, *self.checkpoint.modelled_names)
        ]
        form = build_labelling_form(table, form_names, key_names, rows, self.cells)

        names = pd.Index(self.scorer.model.vocabulary.column_names)
        is_highlighted, suspects = is_queried.cpu().numpy().copy(), self.cells[self.cells["row"].isin(rows)]
        suspect_rows = pd.Index(rows).get_indexer(suspects["row"])
        is_highlighted[suspect_rows, names.get_indexer(suspects["column"])] = True
        mask = pd.DataFrame(is_highlighted, columns=names).reindex(columns=form.columns, fill_value=False)
        return form, mask.to_numpy(bool)

    @property
    def labelled_rows(self) -> list[int]:
        return self.row_indices[np.unique(self.preprocessed.labels.entries[:, 0])].tolist()

    @property
    def edits(self) -> CellEdits:
        edits = self._build_edits(self.cells[self.cells["action"] == "repaired"])
        if not self.repair or self.checkpoint.settings.decision.flag_only:
            return edits
        return replace(edits, dropped_rows=self.row_indices[self.repair.dropped_rows["row"].to_numpy(int)])

    @cached_property
    def dropped_rows(self) -> pd.DataFrame:
        """The rows that the subset method drops: `_row`, the most violated `_rule`, and the row's cells."""
        dropped, table = (self.repair or RepairResult(self.cells)).dropped_rows, self.source.table
        rows = self.row_indices[dropped["row"].to_numpy(int)]
        columns = [
            rows,
            dropped["rule"].to_numpy(object),
            *(column.take(rows).to_pandas() for column in table.columns),
        ]
        return pd.DataFrame(dict(enumerate(columns))).set_axis(["_row", "_rule", *table.column_names], axis=1)

    @property
    def counts(self) -> dict[str, int]:
        table, is_repaired = self.source.table, self.cells["action"] == "repaired"
        is_missing = (self.cells["kind"] == "missing") | (self.cells["observed"].str.strip() == "")
        is_trimmed = is_repaired & (self.cells["kind"] == WHITESPACE_KIND)
        filled_count = int((is_repaired & is_missing & ~is_trimmed).sum())
        counts = {
            "rows": len(table),
            "columns": len(table.column_names),
            "corrected": int(is_repaired.sum()) - filled_count,
            "trimmed": int(is_trimmed.sum()),
            "filled": filled_count,
            "flagged": int((~is_repaired).sum()),
        }
        if self.repair:
            counts["dropped"] = len(self.edits.dropped_rows)
            counts["violations"] = self.remaining_violation_count or 0
        return counts

    @property
    def _key_names(self) -> list[str]:
        """The key columns that `source` has. A scored table may omit them."""
        names = self.source.table.column_names
        return [name for name in self.checkpoint.column_options.key_columns if name in names]

    @cached_property
    def _decisions(self) -> Decisions:
        settings, risk_model = self.checkpoint.settings.decision, self.checkpoint.risk_model
        return decide_repairs(self.scorer, self.preprocessed.codes, self.scores, settings, risk_model)

    @cached_property
    def _joined_decisions(self) -> JoinedDecisions:
        cells, settings = (
            self.repair.cells if self.repair else self._decide_by_posterior(),
            self.checkpoint.settings,
        )
        if not self.normalized:
            return JoinedDecisions(cells, cells[:0], cells[:0])
        # A method that enforces rules makes all repairs itself, and an ensemble lists only its own cells.
        action = (
            "ignore" if settings.detection.combine != "posterior" else "flag" if self.repair else "repair"
        )
        is_labelled = self.preprocessed.label_masks.is_known_correct.cpu().numpy()
        return self.normalized.join_decisions(
            cells, is_labelled, [entry.column for entry in self.drift], settings.decision, action
        )

    @cached_property
    def _revised_cells(self) -> RevisedCells:
        settings = self.checkpoint.settings
        return self.checkpoint.constraints.revise_cells(
            self._joined_decisions.cells,
            self.source.table,
            self.row_indices,
            self.scorer.model,
            self.preprocessed,
            self.scores.predictions,
            [entry.column for entry in self.drift],
            settings.decision,
            settings.constraints.hyperparameters,
            self.table_evidence,
        )

    def _append_non_records(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return `cells` with a flag for each value in a row that is not a record and has no label."""
        table, names = self.source.table, self.checkpoint.modelled_names
        if len(self.row_indices) == len(table):
            return cells
        descriptions = find_non_record_rows(table).drop(self.row_indices, errors="ignore")
        rows = descriptions.index.to_numpy()
        values = pd.DataFrame(
            {name: table.get_column(name).take(rows).to_pylist() for name in names}, rows, dtype=object
        )
        values = values.stack().rename_axis(["row", "column"]).rename("observed").reset_index()
        values = values[values["observed"].str.strip() != ""]
        flags = values.assign(
            suggestion="",
            p_error=1.0,
            p_suggestion=0.0,
            action="flagged",
            reason="this row is "
            + values["row"].map(descriptions).astype(str)
            + ", not a record, so it is left unchanged",
            kind=NON_RECORD_KIND,
        )
        return sort_in_table_order(pd.concat([cells, flags.astype(cells.dtypes)]), table.column_names)

    def _decide_by_posterior(self) -> pd.DataFrame:
        """Return the suspect cells by encoded row, restricted to those that `detection.combine` selects."""
        settings, model = self.checkpoint.settings, self.scorer.model
        cells = self._decisions.cells.copy()
        predictions, detection_model = self.detector_predictions, self.checkpoint.detection_model
        if not predictions or not detection_model or settings.detection.combine == "posterior":
            return cells
        if settings.detection.combine == "ordered":
            detector_names = list(detection_model.ordered_precisions)
        else:
            detector_names = select_detector_names(settings.detection, detection_model.custom_detector_names)
        flagged_cells = predictions.select_flagged_cells(detector_names, settings.detection)
        return restrict_to_detected_cells(cells, flagged_cells, model.vocabulary.column_names)

    def _build_edits(self, cells: pd.DataFrame) -> CellEdits:
        columns = pd.Index(self.source.table.column_names).get_indexer(cells["column"])
        return CellEdits(cells["row"].to_numpy(), columns, cells["suggestion"].to_numpy(object))

    def _insert_key_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Insert the key columns after `row`, in place. A name that `frame` has gets the prefix `key_`."""
        for name in reversed(self._key_names):
            values = self.source.table.get_column(name).take(frame["row"].to_numpy())
            frame.insert(1, f"key_{name}" if name in frame else name, values.to_numpy(zero_copy_only=False))
        return frame
