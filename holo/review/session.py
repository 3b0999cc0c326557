"""State shared by cleaning and matching reviews: results, labels, threshold, undo history and retraining."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from holo.errors import InputError
from holo.io.redaction import redact_passwords
from holo.io.replay import ReplayCommand
from holo.report.page import REPORT_FILE_NAME, build_report_title
from holo.review.labels import LabelFile, UndoCallback
from holo.review.revisions import ConflictError, RevisionLog
from holo.review.run_directory import RunDirectory, get_file_digest, get_file_signature
from holo.review.training import TrainingProcess

ActionResponse = dict[str, Any]
ActionHandler = Callable[..., ActionResponse]
NonNegativeIndex = Annotated[int, Field(ge=0, lt=2**53)]
Threshold = Annotated[float, Field(gt=0, le=1)]
PAGE_SIZE = 25
_MAX_RETAINED_RESULTS = 4  # that open tabs may still display
_QUESTIONS_FILE_NAME = "questions.xlsx"


@dataclass(frozen=True)
class RunResult:
    """The files of one run, in memory, so that a tab can display them after a later run replaces them."""

    run_directory: RunDirectory

    @property
    def digest(self) -> str:
        return self.run_directory.summary_digest

    @property
    def summary(self) -> dict[str, Any]:
        return self.run_directory.summary


class ReviewSession[Result: RunResult, State](ABC):
    """Base class of reviews. The client may call the methods that `list_actions` returns.

    Decisions are shared by all tabs, but each tab chooses the result that it displays: `result` is that of
    the current request, and `run_directory` describes the latest run.

    Not thread-safe: the server serializes calls and runs `begin_request` before each one.
    """

    label_file: LabelFile
    result: Result
    external_labels: pd.DataFrame  # from the other --labels files, indexed like `label_file`

    def __init__(self, run_directory: RunDirectory, input_locations: Sequence[str]) -> None:
        self.run_directory, self._input_locations = run_directory, input_locations
        self.sources = run_directory.read_sources()
        self.log = RevisionLog()
        self._results: dict[str, Result] = {}  # by digest, oldest first
        self._changes: dict[str, pd.DataFrame] = {}  # by digest: the differences from the preceding result
        self._states: dict[tuple[str, int], State] = {}  # by digest and revision
        self._undo_callbacks: dict[str, UndoCallback] = {}
        self._training: TrainingProcess | None = None
        self._training_label_ids: pd.Index | None = None  # set until this session's retraining is loaded
        self._label_signatures: dict[str, Any] = {}
        self._answered_workbooks: list[str] = []
        self._label_notes: list[str] = []
        saved_state = run_directory.load_state()
        is_same_result = saved_state.get("result") == run_directory.summary_digest
        self.threshold: float | None = saved_state["threshold"] if is_same_result else self.trained_threshold
        # The latest threshold that was not None, which applies when automatic repairs are enabled again.
        self.last_threshold: float = (
            self.threshold
            or saved_state.get("last_threshold")
            or run_directory.summary["settings"]["decision.min_confidence"]
        )

    @property
    @abstractmethod
    def trained_threshold(self) -> float | None:
        """The threshold that the latest result was computed with, or None for a flag-only run."""

    @abstractmethod
    def read_result(self, labelled_ids: pd.Index) -> Result:
        """Read the result files of `run_directory`. The run may have had labels for `labelled_ids`."""

    @abstractmethod
    def read_external_labels(self, paths: Sequence[str]) -> pd.DataFrame:
        """Return the labels in the files `paths`, which may be empty."""

    @abstractmethod
    def build_state(self, result: Result) -> State:
        """Return `result` under the current decisions."""

    @abstractmethod
    def compare_results(self, previous: Result, current: Result) -> pd.DataFrame:
        """Return one row per difference that remains when the current decisions are applied to both."""

    @abstractmethod
    def describe_changes(self, changes: pd.DataFrame) -> list[dict[str, Any]]:
        """Return the display form of some rows of `compare_results`."""

    @abstractmethod
    def apply_overrides(self, replay: ReplayCommand) -> ReplayCommand:
        """Return `replay` with the threshold and rules of this review. The caller adds the labels."""

    @abstractmethod
    def get_overview(self) -> ActionResponse: ...

    @property
    def state(self) -> State:
        """The displayed result under the current decisions, cached per revision."""
        key = self.result.digest, self.log.revision
        if key not in self._states:
            self._states = {other: state for other, state in self._states.items() if other[1] == key[1]}
            self._states[key] = self.build_state(self.result)
        return self._states[key]

    @property
    def can_retrain(self) -> bool:
        return self.run_directory.replay.command != "score"

    def list_actions(self) -> list[ActionHandler]:
        return [
            self.get_state,
            self.list_changes,
            self.undo_step,
            self.set_threshold,
            self.start_training,
            self.stop_training,
        ]

    def list_downloads(self) -> list[Path]:
        return [
            *(file.path for file in self.list_decision_files()),
            self.run_directory.get_file_path(REPORT_FILE_NAME),
        ]

    def prepare_download(self, path: Path) -> None:  # noqa: B027
        """Bring `path`, which is one of `list_downloads`, up to date."""

    def list_decided_ids(self) -> pd.Index:
        """Return the ids of the cells or pairs that this review has decided."""
        return self.label_file.frame.index

    def list_decision_files(self) -> list[LabelFile]:
        return [self.label_file]

    def list_notes(self) -> list[str]:
        return [*self.result.summary["notes"], *self._label_notes]

    def begin_request(self, result_digest: str | None = None, displayed_revision: int | None = None) -> None:
        """Reload changed files, and select the result and the revision that the client displays."""
        self._reload_files()
        self.log.displayed_revision = displayed_revision
        digest = result_digest or self.run_directory.summary_digest
        if digest not in self._results:
            raise ConflictError(
                "Nothing was saved: this tab showed an outdated result.", is_result_expired=True
            )
        self.result = self._results[digest]

    def get_state(self) -> ActionResponse:
        replay = self.run_directory.replay
        titles = map(build_report_title, replay.get_locations(), self.sources)
        changes = self._changes.get(self.result.digest)
        return self.get_overview() | {
            "command": replay.command,
            "title": " and ".join(titles),
            "revision": self.log.revision,
            "result": self.result.digest,
            "latest_result": self.run_directory.summary_digest,
            "change_count": None if changes is None else len(changes),
            "notes": self.list_notes(),
            "decided": sum(file.frame.index.nunique() for file in self.list_decision_files()),
            "external_count": self.external_labels.index.nunique(),
            "external_files": [Path(path).name for path in self.list_external_label_files()],
            "threshold": self.threshold,
            "last_threshold": self.last_threshold,
            "trained_threshold": self.trained_threshold,
            "unlearned": self.can_retrain and self.needs_retraining(),
            "replay": self.format_replay_command(),
            "training": self._training.get_status() if self._training else {"status": "idle"},
            "files": [path.name for path in self.list_downloads() if path.exists()],
        }

    def list_changes(self, offset: NonNegativeIndex = 0) -> ActionResponse:
        """Return a page of the differences from the preceding result, other than the user's decisions."""
        changes = self._changes.get(self.result.digest, pd.DataFrame())
        page_slice, page = select_page(offset, len(changes))
        return page | {"changes": self.describe_changes(changes[page_slice]) if len(changes) else []}

    def undo_step(self, step: str) -> ActionResponse:
        if step not in self._undo_callbacks:
            raise ConflictError("That has been undone already.")
        self._undo_callbacks[step]()
        del self._undo_callbacks[step]
        self.log.increment_revision()
        return {}

    def set_threshold(self, threshold: Threshold | None) -> ActionResponse:
        previous_threshold = self.threshold
        self._store_threshold(threshold)
        return self.register_undo(lambda: self._store_threshold(previous_threshold))

    def start_training(self) -> ActionResponse:
        if not self.can_retrain:
            raise InputError("holo score fits no model. Pass the labels to holo clean with --labels.")
        if not (self._training and self._training.is_running):
            arguments = self._build_replay_command().to_arguments(self.run_directory.path)
            self._training, self._training_label_ids = TrainingProcess(arguments), self.list_decided_ids()
        return {}

    def stop_training(self) -> ActionResponse:
        if self._training:
            self._training.stop_process()
        return {}

    def register_undo(self, undo: UndoCallback) -> ActionResponse:
        """Store `undo` and return its step id. Each browser tab holds its own ids and undoes only those."""
        step = token_hex(8)
        self._undo_callbacks[step] = undo
        self.log.increment_revision()
        return {"step": step}

    def needs_retraining(self) -> bool:
        """Return whether the current label and rule files differ from those that the latest result used."""
        files = [path for path in self._build_replay_command().get_input_files() if Path(path).is_file()]
        return {path: get_file_digest(Path(path)) for path in files} != self.run_directory.replay.hashes

    def format_replay_command(self) -> str | None:
        if not self.can_retrain:
            return None
        arguments = self._build_replay_command().to_arguments(self.run_directory.path)
        return shlex.join(["holo", *map(redact_passwords, arguments)])

    def list_external_label_files(self) -> list[str]:
        """Return the run's other --labels files, and its questions.xlsx if that has been answered."""
        return self._list_recorded_label_files() + self._answered_workbooks

    def load_latest_result(self) -> None:
        """Read the result of `run_directory`. Subclasses call this once they have a `label_file`."""
        labelled_ids = self.list_decided_ids()
        if self._training_label_ids is not None:
            labelled_ids = labelled_ids.append(self._training_label_ids)
        self._reload_external_labels()
        self.result = self.read_result(labelled_ids)
        if self._results:
            *_, previous = self._results.values()
            self._changes[self.result.digest] = self.compare_results(previous, self.result)
        self._results[self.result.digest] = self.result
        for digest in list(self._results)[:-_MAX_RETAINED_RESULTS]:
            del self._results[digest]
            self._changes.pop(digest, None)
        self.log.increment_revision()

    def _reload_files(self) -> None:
        for file in self.list_decision_files():
            file.reload_if_changed()
        if self._training and self._training.is_running:
            return
        if self.run_directory.is_stale:
            run_directory = RunDirectory.from_path(self.run_directory.path, self._input_locations)
            if _get_input_identity(run_directory) != _get_input_identity(self.run_directory):
                raise InputError(
                    f"{run_directory.path} now holds the result of another table. Restart holo review."
                )
            previous_directory, self.run_directory = self.run_directory, run_directory
            is_own_result = self._training_label_ids is not None
            try:
                self._store_threshold(self.threshold if is_own_result else self.trained_threshold)
                self.load_latest_result()
            except Exception:
                self.run_directory = previous_directory  # so that the next request tries again
                raise
        self._training_label_ids = None
        self._reload_external_labels()

    def _list_recorded_label_files(self) -> list[str]:
        label_paths = self.run_directory.replay.options.get("--labels", [])
        return [path for path in label_paths if Path(path) != self.label_file.path.resolve()]

    def _reload_external_labels(self) -> None:
        """Read the external label files if one has changed. An unreadable file becomes a note."""
        paths = self._list_recorded_label_files()
        workbook = self.run_directory.get_file_path(_QUESTIONS_FILE_NAME).resolve()
        signatures = {path: get_file_signature(Path(path)) for path in [*paths, str(workbook)]}
        if signatures == self._label_signatures:
            return
        self._label_signatures, self._answered_workbooks, self._label_notes = signatures, [], []
        self.external_labels = self.read_external_labels([])
        try:
            self.external_labels = self.read_external_labels(paths)
            if workbook.exists() and str(workbook) not in paths:
                labels = self.read_external_labels([*paths, str(workbook)])
                if len(labels) and not labels.equals(self.external_labels):
                    self.external_labels, self._answered_workbooks = labels, [str(workbook)]
        except InputError as error:
            self._label_notes = [f"Labels not shown: {error}"]
        self.log.increment_revision()

    def _build_replay_command(self) -> ReplayCommand:
        review_label_paths = [str(self.label_file.path.resolve())] if len(self.label_file.frame) else []
        return self.apply_overrides(
            self.run_directory.replay.with_option(
                "--labels", self.list_external_label_files() + review_label_paths
            )
        )

    def _store_threshold(self, threshold: float | None) -> None:
        last_threshold = threshold or self.last_threshold
        self.run_directory.update_state(
            result=self.run_directory.summary_digest, threshold=threshold, last_threshold=last_threshold
        )
        self.threshold, self.last_threshold = threshold, last_threshold


def select_page(offset: int, item_count: int, page_size: int = PAGE_SIZE) -> tuple[slice, ActionResponse]:
    """Return the slice of the page that contains `offset`, or of the last page, and its description."""
    offset = min(offset, max(item_count - 1, 0)) // page_size * page_size
    return slice(offset, offset + page_size), {"offset": offset, "size": page_size, "count": item_count}


def find_next_pending(ids: np.ndarray, is_pending: np.ndarray, previous_id: int | None) -> int | None:
    """Return the first pending id after `previous_id` in the cyclic queue `ids`, or None if there is none."""
    pending_indices = np.flatnonzero(is_pending)
    if not len(pending_indices):
        return None
    previous_index = np.flatnonzero(ids == previous_id).max(initial=-1)
    next_rank = pending_indices.searchsorted(previous_index, "right") % len(pending_indices)
    return int(ids[pending_indices[next_rank]])


def search_columns(columns: Iterable[pa.Array], query: str) -> np.ndarray:
    """Return whether any of `columns` contains `query` in each row, ignoring case."""
    return np.any(
        [pc.match_substring(pc.utf8_lower(column), query.lower()).to_numpy(False) for column in columns], 0
    )


def check_row_index(row: int, row_count: int) -> None:
    if row >= row_count:
        raise InputError(f"There is no row {row}. The table has {row_count:,} rows, indexed from 0.")


def _get_input_identity(run_directory: RunDirectory) -> tuple[Any, ...]:
    return run_directory.replay.command, run_directory.input_digests, run_directory.summary["keys"]
