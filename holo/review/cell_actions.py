"""The actions of a cleaning review on suspect cells and on whole rows."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from holo.errors import InputError
from holo.repair.update_rules import CellCorrection, UpdateRule, propose_update_rules
from holo.report.patterns import describe_cells, describe_patterns, get_kind_label, has_suggestion
from holo.report.text_diff import diff_texts, truncate_text
from holo.review.cleaning import CleaningSession
from holo.review.labels import build_label_frame
from holo.review.revisions import ConflictError, check_unchanged
from holo.review.session import (
    ActionHandler,
    ActionResponse,
    NonNegativeIndex,
    check_row_index,
    find_next_pending,
    search_columns,
    select_page,
)
from holo.review.table_state import STATUS_LABELLED, STATUS_OPEN, compute_cell_ids

_PREVIEW_ROW_COUNT = 8  # rows in the preview of an update rule
_CELL_PAGE_SIZE = 10  # cells per page within a pattern


@dataclass(frozen=True)
class CellFilter:
    """A selection of the suspect and labelled cells. All conditions must hold."""

    show: Literal["open", "repaired", "flagged", "decided", "all"] = "open"
    column: str | None = None
    kind: str | None = None
    search: str = ""
    like: NonNegativeIndex | None = None  # a cell id; selects the pattern of that cell
    cell: NonNegativeIndex | None = None  # a cell id; selects only that cell
    min_confidence: float = 0


@dataclass(frozen=True)
class CellActions:
    """Actions that list and label suspect cells, individually or by pattern."""

    session: CleaningSession

    def list_actions(self) -> list[ActionHandler]:
        return [self.list_patterns, self.list_cells, self.summarize_suggestions, self.decide_cells]

    def list_patterns(
        self,
        selection: CellFilter,
        offset: NonNegativeIndex = 0,
        order: Literal["size", "confidence"] = "size",
    ) -> ActionResponse:
        """Return a page of the selected patterns, by descending size or ascending confidence."""
        all_cells, cells = self.session.state.cells, self._select_cells(selection)
        min_confidences = cells.groupby("pattern")["p_suggestion"].min()
        # The size includes labelled cells, so that the order is stable during labelling.
        sort_keys = (
            -np.bincount(all_cells["pattern"])[min_confidences.index]
            if order == "size"
            else min_confidences.to_numpy()
        )
        page_slice, page = select_page(offset, len(min_confidences))
        pattern_ids = min_confidences.index.to_numpy()[sort_keys.argsort(kind="stable")[page_slice]]
        page_cells = cells[cells["pattern"].isin(pattern_ids)]
        status_counts = (
            page_cells.groupby(["pattern", "status"], observed=False).size().unstack().to_dict("index")
        )
        repaired_counts = (
            (page_cells["changed"] & (page_cells["status"] == STATUS_OPEN))
            .groupby(page_cells["pattern"])
            .sum()
        )
        patterns = [
            pattern
            | {
                "statuses": status_counts[pattern["pattern"]],
                "repaired": int(repaired_counts[pattern["pattern"]]),
            }
            for pattern in describe_patterns(page_cells, pattern_ids)
        ]
        return page | {
            "patterns": patterns,
            "cells": len(cells),
            "suggestions": int(has_suggestion(cells).sum()),
            "columns": sorted(all_cells["column"].unique(), key=self.session.table.get_column_index),
            "kinds": {kind: get_kind_label(kind) for kind in sorted(all_cells["kind"].unique())},
        }

    def list_cells(self, selection: CellFilter, offset: NonNegativeIndex = 0) -> ActionResponse:
        """Return a page of the selected cells, with their rows."""
        cells = self._select_cells(selection)
        page_slice, page = select_page(offset, len(cells), _CELL_PAGE_SIZE)
        page_cells = cells.iloc[page_slice]
        rows = RowActions(self.session).describe_rows(page_cells["row"].to_numpy())
        return page | {"cells": describe_cells(page_cells)} | rows

    def summarize_suggestions(self, selection: CellFilter) -> ActionResponse:
        """Count the selected cells and their suggestions, and estimate how many suggestions are wrong."""
        cells = self._select_cells(selection)
        confidences = cells["p_suggestion"][has_suggestion(cells)].to_numpy()
        return {
            "cell_count": len(cells),
            "suggestion_count": len(confidences),
            "min_confidence": confidences.min(initial=1),
            "expected_wrong": (1 - confidences).sum(),
        }

    def decide_cells(
        self,
        selection: CellFilter,
        verdict: Literal["accept", "reject", "edit", "neither", "reopen"],
        count: int,
        value: str = "",
    ) -> ActionResponse:
        """Label the selected cells according to `verdict`. `value` is the new text for "edit".

        `count` is the number of cells that the client displayed. Another number means that the request would
        label cells that the user has not seen.
        """
        cells = self._select_cells(selection)
        check_unchanged(count != len(cells), "these cells")
        cells = cells[cells["status"] != STATUS_LABELLED]
        suggestions, existing_labels = (
            cells["suggestion"][has_suggestion(cells)],
            self.session.label_file.frame,
        )
        match verdict:
            case "accept":
                labels = build_label_frame(suggestions)
            case "reject":
                labels = build_label_frame(cells["observed"])
            case "edit":
                labels = build_label_frame(pd.Series(value, cells.index))
            case "neither":
                rejected_values = existing_labels["value"][
                    existing_labels.index.isin(cells.index) & (existing_labels["verdict"] == "is_not")
                ]
                labels = build_label_frame(
                    pd.concat([rejected_values, cells["observed"], suggestions]), "is_not"
                )
                labels = labels[~labels.reset_index().duplicated().to_numpy()]
            case "reopen":
                return self.session.label_cells(
                    existing_labels[:0], existing_labels.index.intersection(cells.index).to_numpy()
                )
        if cells.empty:
            raise InputError("These cells are labelled in another --labels file. Edit that file.")
        if labels.empty:
            raise InputError("There is no suggestion to accept. Type the right value, or keep the original.")
        return self.session.label_cells(labels)

    def _select_cells(self, selection: CellFilter) -> pd.DataFrame:
        cells = self.session.state.cells
        is_open, is_changed = cells["status"] == STATUS_OPEN, cells["changed"]
        is_selected = {
            "open": is_open,
            "repaired": is_open & is_changed,
            "flagged": is_open & ~is_changed,
            "decided": ~is_open,
            "all": is_open | True,
        }[selection.show] & (cells["p_suggestion"] >= selection.min_confidence)
        for name in ("column", "kind"):
            if (expected := getattr(selection, name)) is not None:
                is_selected = is_selected & (cells[name] == expected)
        if selection.like is not None:
            is_selected = is_selected & (cells["pattern"] == cells["pattern"].get(selection.like, -1))
        if selection.cell is not None:
            is_selected = is_selected & (cells.index == selection.cell)
        if query := selection.search.lower():
            texts = (cells[name].str.lower() for name in ("observed", "suggestion", "value"))
            is_selected = is_selected & np.any(
                [column.str.contains(query, regex=False) for column in texts], 0
            )
        return cells[is_selected]


@dataclass(frozen=True)
class RowActions:
    """Actions that list rows, label them and propagate a correction to other rows."""

    session: CleaningSession

    def list_actions(self) -> list[ActionHandler]:
        return [
            self.list_rows,
            self.get_question,
            self.correct_row,
            self.list_update_rules,
            self.apply_update,
        ]

    def list_rows(self, offset: NonNegativeIndex = 0, search: str = "") -> ActionResponse:
        """Return a page of the rows that contain `search` in a current or an observed value."""
        state = self.session.state
        rows = np.arange(len(state.observed_table))
        if search:
            is_match = search_columns(
                map(state.current_table.get_column, self._list_visible_columns()), search
            )
            observed_matches = state.cells["observed"].str.lower().str.contains(search.lower(), regex=False)
            is_match[state.cells["row"][observed_matches]] = True
            rows = rows[is_match]
        page_slice, page = select_page(offset, len(rows))
        return page | self.describe_rows(rows[page_slice])

    def get_question(
        self, current: NonNegativeIndex | None = None, previous: NonNegativeIndex | None = None
    ) -> ActionResponse:
        """Return the row `current`, or else the unanswered question that follows the row `previous`."""
        rows, is_pending = self.session.list_questions()
        if current is None:
            current = find_next_pending(rows, is_pending, previous)
        else:
            check_row_index(current, len(self.session.table))
        question_rows = np.array([] if current is None else [current], np.int64)
        return {"count": int(is_pending.sum())} | self.describe_rows(question_rows)

    def correct_row(self, row: NonNegativeIndex, values: dict[str, str]) -> ActionResponse:
        """Label the cells of `row` that `values` names. Its other cells remain unlabelled."""
        cell_ids = [self._get_cell_id(row, name) for name in values]
        return self.session.label_cells(
            build_label_frame(pd.Series(list(values.values()), np.array(cell_ids, np.int64)))
        )

    def list_update_rules(self, row: NonNegativeIndex, column: str) -> ActionResponse:
        """Return the update rules that generalize the correction of a cell, each with a preview."""
        current_table, updates = self.session.state.current_table, []
        update_rules, value = (
            self._propose_updates(row, column),
            current_table.get_column(column)[row].as_py(),
        )
        for update in update_rules:
            preview = self.describe_rows(update.affected_rows[:_PREVIEW_ROW_COUNT])
            texts = (
                current_table.get_column(column).take(update.affected_rows[:_PREVIEW_ROW_COUNT]).to_pylist()
            )
            updates.append(
                {
                    "conditions": [(name, truncate_text(text)) for name, text in update.conditions.items()],
                    "count": len(update.affected_rows),
                    "agreeing": update.support_count,
                    "plausibility": update.plausibility,
                    "changes": [diff_texts(text, value) for text in texts],
                    **preview,
                }
            )
        return {"value": value, "updates": updates}

    def apply_update(
        self, row: NonNegativeIndex, column: str, value: str, conditions: list[str], count: int
    ) -> ActionResponse:
        """Label every cell that an update rule changes.

        `value`, `conditions` and `count` must equal those of the preview, or the request is stale.
        """
        for update in self._propose_updates(row, column):
            is_value_current = self.session.state.current_table.get_column(column)[row].as_py() == value
            if is_value_current and (list(update.conditions), len(update.affected_rows)) == (
                conditions,
                count,
            ):
                cell_ids = compute_cell_ids(
                    self.session.table, update.affected_rows, np.array([column], object)
                )
                return self.session.label_cells(build_label_frame(pd.Series(value, cell_ids)))
        raise ConflictError("Nothing was saved, because these cells changed meanwhile. Edit the cell again.")

    def describe_rows(self, rows: np.ndarray) -> ActionResponse:
        """Return the current texts of `rows`, with the details of their suspect and labelled cells."""
        state, names = self.session.state, self._list_visible_columns()
        texts = zip(
            *(state.current_table.get_column(name).take(rows).to_pylist() for name in names), strict=True
        )
        cells_by_row: dict[int, dict[int, Any]] = {row: {} for row in rows.tolist()}
        cells = state.cells[state.cells["row"].isin(rows)]
        for cell in cells[cells["column"].isin(names)].to_dict("records"):
            cells_by_row[cell["row"]][names.index(cell["column"])] = cell
        return {
            "names": names,
            "editable": [name in self.session.editable_columns for name in names],
            "rows": [
                {"row": row, "texts": row_texts, "notes": cells_by_row[row]}
                for row, row_texts in zip(rows.tolist(), texts, strict=True)
            ],
        }

    def _list_visible_columns(self) -> list[str]:
        visible_columns = {*self.session.modelled_columns, *self.session.result.summary["keys"]}
        return [name for name in self.session.table.column_names if name in visible_columns]

    def _get_cell_id(self, row: int, column: str) -> int:
        table = self.session.table
        check_row_index(row, len(table))
        return row * len(table.column_names) + table.get_column_index(column)

    def _propose_updates(self, row: int, column: str) -> list[UpdateRule]:
        state, table = self.session.state, self.session.table
        cell_id = self._get_cell_id(row, column)
        if cell_id not in state.labelled_cell_ids or not state.cells["changed"].get(cell_id, False):
            return []
        rows, columns = np.divmod(state.labelled_cell_ids.to_numpy(), len(table.column_names))
        is_labelled = np.zeros(len(table), bool)
        is_labelled[rows[columns == table.get_column_index(column)]] = True
        current_table = state.current_table.select_columns(self.session.modelled_columns)
        return propose_update_rules(
            CellCorrection(current_table, table.get_column(column), row, column, is_labelled)
        )
