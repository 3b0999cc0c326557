"""The label files of a review, in the format that --labels reads.

Every change is written to disk before its request returns.
"""

import codecs
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from holo.errors import InputError
from holo.io.base import TableSource
from holo.io.output_directory import write_atomically
from holo.io.results import read_result_csv, serialize_result_csv
from holo.io.sources import read_source
from holo.review.revisions import ConflictError, RevisionLog, check_unchanged
from holo.review.run_directory import RunDirectory, get_file_signature
from holo.review.table_state import build_edits, compute_cell_ids
from holo.supervision.cell_labels import FINGERPRINT_COLUMN, read_cell_labels
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.table.fingerprints import ROW_NOT_FOUND, compute_fingerprints, locate_rows
from holo.table.table import Table

UndoCallback = Callable[[], None]


def resolve_row_indices(
    table: Table, keys: Sequence[str], rows: pd.Series, fingerprints: pd.Series
) -> np.ndarray:
    """Return the current index of each labelled row, or `ROW_NOT_FOUND`.

    A row is located by its fingerprint. If that is empty, its stored index in `rows` is used.
    """
    stored_rows, stored_fingerprints = rows.astype(np.int64).to_numpy(), fingerprints.to_numpy(object)
    indices = np.where(
        stored_fingerprints == "", stored_rows, locate_rows(table, keys, stored_rows, stored_fingerprints)
    )
    return np.where((indices >= 0) & (indices < len(table)), indices, ROW_NOT_FOUND)


class LabelFile:
    """A CSV file of labels, indexed in memory by cell, pair or value id. An id may have several labels."""

    def __init__(
        self,
        run_directory: RunDirectory,
        log: RevisionLog,
        file_name: str,
        fields: Sequence[str],
        compute_ids: Callable[[pd.DataFrame], np.ndarray],
    ) -> None:
        """`compute_ids` maps the labels of a file to their ids, or to `ROW_NOT_FOUND`."""
        self._log, self._fields, self._compute_ids = log, list(fields), compute_ids

        def is_review_file(path: Path) -> bool:
            header = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()[:1]
            if header != [",".join(fields).encode()]:
                return False
            ids = self._read_labels(path).index  # the file may belong to an earlier run on another table
            return run_directory.is_run_input(path) or ids.empty or (ids != ROW_NOT_FOUND).any()

        self.path = run_directory.find_available_path(file_name, is_review_file)
        self._signature, self._labels = get_file_signature(self.path), self._read_labels(self.path)

    @property
    def frame(self) -> pd.DataFrame:
        """The labels whose rows exist in the table. The other labels are preserved in the file."""
        return self._labels[self._labels.index != ROW_NOT_FOUND]

    def reload_if_changed(self) -> None:
        """Reload the file if it was modified externally."""
        if (signature := get_file_signature(self.path)) != self._signature:
            labels = self._read_labels(self.path)
            changed_labels = pd.concat([self._labels, labels]).drop_duplicates(keep=False)
            self._signature, self._labels = signature, labels
            self._log.record_change(self.path, changed_labels.index.to_numpy())

    def find_unseen_ids(self) -> np.ndarray:
        """Return the ids whose labels changed after the client displayed them."""
        return self._log.find_unseen_ids(self.path)

    def replace_labels(self, ids: np.ndarray, labels: pd.DataFrame) -> UndoCallback:
        """Replace all labels of `ids` with `labels`, and return a callback that reverts the change."""
        check_unchanged(np.isin(self.find_unseen_ids(), ids).any())
        old_labels, new_labels = self._get_labels(ids), labels[self._fields].astype(str)
        self._write_labels(ids, new_labels)

        def restore_labels() -> None:
            if serialize_result_csv(self._get_labels(ids)) != serialize_result_csv(
                new_labels.sort_index(kind="stable")
            ):
                raise ConflictError("Cannot undo: a later decision changed these labels. Label them again.")
            self._write_labels(ids, old_labels)

        return restore_labels

    def _get_labels(self, ids: np.ndarray) -> pd.DataFrame:
        return self._labels[self._labels.index.isin(ids)]

    def _write_labels(self, ids: np.ndarray, labels: pd.DataFrame) -> None:
        # Sorted, so that an undo restores the file byte for byte.
        labels = pd.concat([self._labels[~self._labels.index.isin(ids)], labels]).sort_index(kind="stable")
        write_atomically(self.path, serialize_result_csv(labels))
        self._signature, self._labels = get_file_signature(self.path), labels
        self._log.record_change(self.path, ids)

    def _read_labels(self, path: Path) -> pd.DataFrame:
        labels = read_result_csv(path) if path.exists() else pd.DataFrame(columns=self._fields, dtype=str)
        try:
            labels = labels[self._fields]
            return labels.set_axis(self._compute_ids(labels) if len(labels) else np.empty(0, np.int64))
        except (LookupError, ValueError):
            raise InputError(f"{path} is not a valid review labels file. Fix or rename it.") from None


def build_label_frame(values: pd.Series, verdict: str = "is") -> pd.DataFrame:
    """Return a label with `verdict` ("is" or "is_not") for each of `values`, indexed by cell id."""
    return pd.DataFrame({"value": values.astype(str), "verdict": verdict})


def check_storable(source: TableSource, texts: pd.Series) -> None:
    """Raise `InputError` unless `source` can store all `texts`, which are indexed by cell id."""
    edits = build_edits(source.table, texts)
    for index in np.flatnonzero(~source.get_storable_mask(edits))[:1]:
        raise InputError(
            f"Row {edits.rows[index]} of {source.table.column_names[edits.columns[index]]!r} cannot hold "
            f"{edits.texts[index]!r} in this table's format or encoding. Give another value."
        )


class CellLabelStore:
    """Validates cell labels against the table and the external label files, and stores them."""

    def __init__(self, run_directory: RunDirectory, log: RevisionLog, source: TableSource) -> None:
        self._source, self._table, self._keys = source, source.table, run_directory.summary["keys"]
        self._fingerprint_cache = np.full(len(self._table), None, object)
        fields = ["row", "column", "value", "verdict", FINGERPRINT_COLUMN]
        self.label_file = LabelFile(run_directory, log, "labels.csv", fields, self._compute_label_ids)

    def read_external_labels(
        self, paths: Sequence[str], modelled_columns: Sequence[str], params: SupervisionHyperparameters
    ) -> pd.DataFrame:
        """Return the labels that the files `paths` have for `modelled_columns`, except unstorable values."""
        if not paths:
            return build_label_frame(pd.Series(index=np.empty(0, np.int64), dtype=str))
        tables = [(path, read_source(path).table) for path in paths]
        cells = read_cell_labels(tables, self._table, self._keys, params).cells
        cells = cells[cells["column"].isin(modelled_columns)].astype({"row": np.int64, "holds": bool})
        cells.index = compute_cell_ids(self._table, cells["row"].to_numpy(), cells["column"].to_numpy())
        cells = cells[
            self._source.get_storable_mask(build_edits(self._table, cells["value"])) | ~cells["holds"]
        ]
        return build_label_frame(cells["value"]).assign(verdict=np.where(cells["holds"], "is", "is_not"))

    def replace_labels(
        self, cell_ids: np.ndarray, labels: pd.DataFrame, modelled_columns: Sequence[str]
    ) -> UndoCallback:
        """Replace the labels of `cell_ids`. Raise `InputError` if a run would reject or fail to write one."""
        rows, columns = np.divmod(labels.index.to_numpy(np.int64), len(self._table.column_names))
        column_names = np.array(self._table.column_names, object)[columns]
        for index in np.unique(columns):
            if self._table.column_names[index] not in modelled_columns:
                raise InputError(
                    f"{self._table.column_names[index]!r} is a key or ignored, and is never changed."
                )
        check_storable(self._source, labels["value"][labels["verdict"] == "is"])
        labels = labels.assign(
            row=rows, column=column_names, **{FINGERPRINT_COLUMN: self.get_fingerprints(rows)}
        )
        return self.label_file.replace_labels(cell_ids, labels)

    def check_conflicts(
        self, labels: pd.DataFrame, external_labels: pd.DataFrame, paths: Sequence[str]
    ) -> None:
        """Raise `InputError` if `labels` contradict the `external_labels` from the files `paths`."""
        joined = labels[["value", "verdict"]].join(external_labels.add_prefix("other_"), how="inner")
        is_review_positive = joined["verdict"] == "is"
        is_external_positive = joined["other_verdict"] == "is"
        is_same_value = joined["value"] == joined["other_value"]
        is_conflict = is_review_positive & is_external_positive & ~is_same_value
        is_conflict |= (is_review_positive != is_external_positive) & is_same_value
        for cell_id in joined.index[is_conflict][:1]:
            row, column = divmod(cell_id, len(self._table.column_names))
            raise InputError(
                f"{' or '.join(Path(path).name for path in paths)} says otherwise of row {row}, "
                f"{self._table.column_names[column]!r}. Edit the label in that file."
            )

    def get_fingerprints(self, rows: np.ndarray) -> np.ndarray:
        if len(uncached_rows := np.unique(rows[pd.isna(self._fingerprint_cache[rows])])):
            self._fingerprint_cache[uncached_rows] = compute_fingerprints(
                self._table, self._keys, uncached_rows
            )
        return self._fingerprint_cache[rows]

    def _compute_label_ids(self, labels: pd.DataFrame) -> np.ndarray:
        rows = resolve_row_indices(self._table, self._keys, labels["row"], labels[FINGERPRINT_COLUMN])
        is_valid = (rows != ROW_NOT_FOUND) & labels["column"].isin(self._table.column_names)
        is_valid &= labels["verdict"].isin(["is", "is_not"])
        return np.where(
            is_valid, compute_cell_ids(self._table, rows, labels["column"].to_numpy()), ROW_NOT_FOUND
        )
