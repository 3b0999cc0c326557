"""Review of a deduplication or linking result: the session, and its actions on pairs."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from holo.array_ops import pack_row_pairs, unpack_row_pairs
from holo.errors import InputError
from holo.io.replay import ReplayCommand
from holo.matching.report import build_comparison_rows
from holo.report.charts import compute_probability_histogram
from holo.review.labels import LabelFile, resolve_row_indices
from holo.review.match_state import (
    ANSWER_NO,
    ANSWER_YES,
    LinkState,
    MatchResult,
    pack_unordered_pairs,
)
from holo.review.run_directory import RunDirectory
from holo.review.session import (
    ActionHandler,
    ActionResponse,
    NonNegativeIndex,
    ReviewSession,
    Threshold,
    find_next_pending,
    search_columns,
)
from holo.supervision.pair_labels import PAIR_SIDES, read_pair_labels, select_present_keys
from holo.table.fingerprints import ROW_NOT_FOUND, compute_fingerprints

_LABEL_COLUMNS = ["left_row", "right_row", "match", "left_print", "right_print"]
_MIN_LISTED_PROBABILITY = 0.1  # pairs.csv lists every pair with at least this probability
_MAX_FIELD_LENGTH = 1000  # characters displayed per field of a pair
_MAX_PREVIEW_LENGTH = 200  # characters of a row in a list
_THRESHOLD_SETTING = "deciding.min_probability"
ANSWER_NAMES = {ANSWER_YES: "yes", ANSWER_NO: "no"}
QueueName = Literal["questions", "matches", "misses", "answered"]
RowPair = tuple[NonNegativeIndex, NonNegativeIndex]


class MatchingSession[State: LinkState](ReviewSession[MatchResult, State]):
    """The review state that dedupe and link share. Side 0 is the left table, and side 1 the right one."""

    state_class: type[State]

    def __init__(self, run_directory: RunDirectory, input_locations: Sequence[str]) -> None:
        super().__init__(run_directory, input_locations)
        self.tables = (self.sources[0].table, self.sources[-1].table)
        self._keys = [select_present_keys(table, run_directory.summary["keys"]) for table in self.tables]
        self._pack_pairs = pack_row_pairs if len(self.sources) > 1 else pack_unordered_pairs
        self.label_file = LabelFile(
            run_directory, self.log, "labels.csv", _LABEL_COLUMNS, self._compute_label_ids
        )
        self.load_latest_result()

    @property
    def trained_threshold(self) -> float | None:
        return self.run_directory.summary["settings"][_THRESHOLD_SETTING]

    def build_state(self, result: MatchResult) -> State:
        matches = pd.concat([self.external_labels["match"], self.label_file.frame["match"]])
        return self.state_class(result, (matches[~matches.index.duplicated("last")] == "yes").sort_index())

    def read_result(self, labelled_ids: pd.Index) -> MatchResult:
        return MatchResult.from_run_directory(self.run_directory)

    def read_external_labels(self, paths: Sequence[str]) -> pd.DataFrame:
        tables = [source.table for source in self.sources]
        labels = read_pair_labels(list(paths), tables, self.run_directory.summary["keys"])
        pair_ids = self._pack_pairs(labels.left_rows, labels.right_rows)
        return pd.DataFrame({"match": np.where(labels.is_match, "yes", "no")}, pair_ids)

    def apply_overrides(self, replay: ReplayCommand) -> ReplayCommand:
        is_changed = self.threshold != self.trained_threshold
        return replay.with_settings({_THRESHOLD_SETTING: self.threshold}) if is_changed else replay

    def get_overview(self) -> ActionResponse:
        queue_lengths = {name: int(is_pending.sum()) for name, (_, is_pending) in self.state.queues.items()}
        return queue_lengths | {"counts": self.result.summary["counts"]}

    def list_actions(self) -> list[ActionHandler]:
        return [*super().list_actions(), self.get_pair, self.label_pair, self.preview_threshold]

    def get_pair(
        self, queue: QueueName, current: RowPair | None = None, previous: RowPair | None = None
    ) -> ActionResponse:
        """Return the pair `current`, or else the pending pair of `queue` that follows `previous`."""
        pair_ids, is_pending = self.state.queues[queue]
        pair_id = (
            self.get_pair_id(current)
            if current
            else find_next_pending(pair_ids, is_pending, previous and self.get_pair_id(previous))
        )
        if pair_id is None:
            return {"count": 0, "rows": None}
        rows, pairs = unpack_row_pairs(pair_id), self.result.pairs
        [probability] = self.result.get_probabilities(np.array([pair_id]))
        label = self.state.labels.get(pair_id)
        return {
            "count": int(is_pending.sum()),
            "rows": rows,
            "lines": self.compare_rows(0, rows, _MAX_FIELD_LENGTH),
            "answer": None if label is None else "yes" if label else "no",
            "inferred_answer": ANSWER_NAMES.get(self.state.infer_answers(np.array([pair_id]))[0]),
            "is_external": label is not None and pair_id not in self.label_file.frame.index,
            "probability": None if np.isnan(probability) else probability,
            "matched": bool(pairs["matched"].to_numpy()[pairs.index == pair_id].any()),
        }

    def label_pair(self, rows: RowPair, match: Literal["yes", "no"] | None) -> ActionResponse:
        """Label the pair `rows`. `match=None` removes its label."""
        pair_ids = np.array([self.get_pair_id(rows)])
        if match is None and pair_ids[0] in self.external_labels.index.difference(
            self.label_file.frame.index
        ):
            raise InputError("This answer is from another labels file. Override it, or edit that file.")
        labels = pd.Series(match == "yes", pair_ids)[: int(match is not None)]
        self.check_labels(labels)
        return self.replace_labels(pair_ids, labels)

    def check_labels(self, labels: pd.Series) -> None:
        """Raise `ConflictError` if a run would reject the current labels, updated with `labels`."""

    def replace_labels(self, pair_ids: np.ndarray, labels: pd.Series) -> ActionResponse:
        """Replace the labels of `pair_ids` with `labels`, which says by pair id whether a pair matches."""
        columns = {"match": np.where(labels, "yes", "no")}
        rows_by_side = unpack_row_pairs(labels.index.to_numpy(np.int64))
        for side, table, keys, rows in zip(PAIR_SIDES, self.tables, self._keys, rows_by_side, strict=True):
            columns |= {f"{side}_row": rows, f"{side}_print": compute_fingerprints(table, keys, rows)}
        return self.register_undo(
            self.label_file.replace_labels(pair_ids, pd.DataFrame(columns, labels.index))
        )

    def preview_threshold(self, threshold: Threshold) -> ActionResponse:
        """Count the unlabelled pairs on each side of `threshold`. Updating the clusters requires a run."""
        pairs = self.result.pairs
        probabilities = pairs["probability"].to_numpy()[~pairs.index.isin(self.state.labels.index)]
        is_match = probabilities >= threshold
        return {
            "lowest": min(_MIN_LISTED_PROBABILITY, threshold),
            "movable": True,
            "acted": int(is_match.sum()),
            "left": int((~is_match).sum()),
            "expected_wrong": float((1 - probabilities[is_match]).sum()),
            "spread": compute_probability_histogram(probabilities, is_match),
        }

    def get_pair_id(self, rows: RowPair) -> int:
        is_out_of_range = any(row >= len(table) for row, table in zip(rows, self.tables, strict=True))
        if is_out_of_range or (len(self.sources) == 1 and rows[0] == rows[1]):
            raise InputError(f"The rows {rows[0]} and {rows[1]} are not a valid pair in this result.")
        return int(self._pack_pairs(*np.array(rows)))

    def compare_rows(self, side: int, rows: Sequence[int], max_length: int) -> list[dict[str, Any]]:
        """Return the fields of `rows`, with their differences from the first row highlighted.

        The first row is of `side`, and the others are of the other side.
        """
        order, summary = slice(None, None, -1 if side else 1), self.result.summary
        fields = [field["columns"][order] for field in summary["fields"]]
        tables = [source.table for source in self.sources][order]
        return build_comparison_rows(tables, summary["keys"], fields, rows, max_length)

    def preview_rows(self, side: int, rows: np.ndarray) -> list[str]:
        """Return the compared values of each of `rows` as one line of text."""
        columns = (self.tables[side].get_column(name).take(rows) for name in self._list_field_columns(side))
        row_texts = zip(*(column.to_pylist() for column in columns), strict=True)
        return [" · ".join(filter(None, texts))[:_MAX_PREVIEW_LENGTH] for texts in row_texts]

    def search_rows(self, side: int, query: str) -> np.ndarray:
        """Return whether each row of `side` contains `query` in a key or a compared value."""
        names = [*self._keys[side], *self._list_field_columns(side)]
        return search_columns(map(self.tables[side].get_column, names), query)

    def _list_field_columns(self, side: int) -> list[str]:
        return [name for field in self.result.summary["fields"] for name in field["columns"][-side]]

    def _compute_label_ids(self, labels: pd.DataFrame) -> np.ndarray:
        left, right = (
            resolve_row_indices(table, keys, labels[f"{side}_row"], labels[f"{side}_print"])
            for side, table, keys in zip(PAIR_SIDES, self.tables, self._keys, strict=True)
        )
        is_valid = labels["match"].isin(["yes", "no"]) & (left != ROW_NOT_FOUND) & (right != ROW_NOT_FOUND)
        return np.where(is_valid, self._pack_pairs(left, right), ROW_NOT_FOUND)
