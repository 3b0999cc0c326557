"""Read row and cell labels, match them to the table's rows, and resolve disagreements."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.crowd.dawid_skene import TruthInferenceSettings, infer_truth
from holo.errors import InputError, suggest_name
from holo.io.labeling_workbook import sanitize_excel_text
from holo.io.results import unescape_formulas
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.supervision.reformatting import ColumnRestorer
from holo.table.chunked_table import ChunkedTable, TextChunk, take_table_rows
from holo.table.dtypes import TEXT_TYPE
from holo.table.fingerprints import ROW_NOT_FOUND, build_key_index, find_candidate_rows, locate_rows
from holo.table.source_table import CellOrigin, SourceTable
from holo.table.table import Table

RESERVED_COLUMNS = ROW_COLUMN, CHECKED_COLUMN, FINGERPRINT_COLUMN, REASON_COLUMN = (
    "_row",
    "_checked",
    "_fingerprint",
    "_why",
)
_CHECKED_VALUES = {
    **dict.fromkeys(("yes", "y", "true", "1", "x"), True),
    **dict.fromkeys(("no", "n", "false", "0", ""), False),
}
_NEGATIVE_VERDICTS = ("is_not", "is not", "is-not", "isnot")
_VERDICT_VALUES = {"is": True, **dict.fromkeys(_NEGATIVE_VERDICTS, False), "": None}
_CELL_LAYOUT_COLUMNS = ("row", "column", "value")
_MAX_LISTED_LINES = 8  # line numbers in one note
_CELL_KEY = ["row", "column"]
_CONSENSUS_SETTINGS = TruthInferenceSettings(answers="typed", fold=False)


@dataclass(frozen=True)
class CellLabels:
    cells: pd.DataFrame  # columns row, column, value and holds (False for an `is_not` label)
    notes: list[str]


def read_cell_labels(
    named_tables: Sequence[tuple[str, Table]],
    table: Table | ChunkedTable,
    keys: Sequence[str],
    params: SupervisionHyperparameters,
) -> CellLabels:
    """Parse tables of row labels or cell labels for `table`. The names are used in messages."""
    table, parts, notes = ChunkedTable.from_table(table), [], list[str]()
    for name, labels in named_tables:
        headers = set(_match_names(labels.column_names, (ROW_COLUMN, *_CELL_LAYOUT_COLUMNS)))
        has_cell_layout = ROW_COLUMN not in headers and headers.issuperset(_CELL_LAYOUT_COLUMNS)
        known_names = (*_CELL_LAYOUT_COLUMNS, "verdict") if has_cell_layout else table.column_names
        names = _match_names(labels.column_names, (*known_names, *RESERVED_COLUMNS, "worker"))
        if not has_cell_layout:  # `Row` stands for `_row`, unless the table has such a column
            unprefixed_names = _match_names([f"_{header}" for header in names], RESERVED_COLUMNS)
            names = [
                reserved if reserved in RESERVED_COLUMNS and header not in table.column_names else header
                for header, reserved in zip(names, unprefixed_names, strict=True)
            ]
        for repeated_name in pd.Index(names)[pd.Index(names).duplicated()][:1]:
            raise InputError(f"{name}, line 1: two columns are named {repeated_name!r}. Remove one.")
        parser = _LabelParser(name, replace(labels, column_names=tuple(names)), table, keys)
        cells = parser.parse_cell_labels() if has_cell_layout else parser.parse_row_labels()
        cells = parser.restore_reformatted_values(cells, notes)
        is_unmatched = cells["row"] == ROW_NOT_FOUND
        if is_unmatched.any() and is_unmatched.all():
            raise InputError(f"No row of {name} is in this table. Give the labels that were made for it.")
        if is_unmatched.any():
            line_numbers = _format_line_numbers(cells["line"][is_unmatched])
            notes.append(f"Labels ignored because their row is not in the table: {name}, {line_numbers}")
        if cells.empty:
            notes.append(
                f"{name} holds no answer. Mark each row that you have checked with yes in {CHECKED_COLUMN}."
            )
        parts.append(cells[~is_unmatched].assign(name=name))
    cells = _aggregate_votes(pd.concat(parts, ignore_index=True), notes, params)
    _check_conflicts(cells)
    return CellLabels(cells[[*_CELL_KEY, "value", "holds"]].drop_duplicates(ignore_index=True), notes)


@dataclass(frozen=True)
class _LabelParser:
    """Parses the `labels` table called `name`. Its data starts at line 2, after the header."""

    name: str
    labels: Table
    table: ChunkedTable
    keys: Sequence[str]

    def parse_row_labels(self) -> pd.DataFrame:
        data_columns = [
            name
            for name in self.labels.column_names
            if name in self.table.column_names and name not in RESERVED_COLUMNS
        ]
        for name in self.labels.column_names:
            if name not in (*data_columns, *RESERVED_COLUMNS, "worker"):
                raise self._build_unknown_column_error(name, 1)
        is_checked = np.ones(len(self.labels), bool)
        if CHECKED_COLUMN in self.labels.column_names:
            is_checked = self._parse_choices(CHECKED_COLUMN, _CHECKED_VALUES).astype(bool)
        is_filled = np.any([self._get_texts(name) != "" for name in self.labels.column_names], 0)
        indices = np.flatnonzero(is_checked & is_filled)
        rows = self._resolve_rows(ROW_COLUMN, indices)
        workers = self._get_texts("worker")[indices] if "worker" not in data_columns else ""
        parts = [
            pd.DataFrame(
                {"row": rows, "column": name, "value": self._get_texts(name)[indices], "worker": workers}
            ).assign(origin=self._get_origins(name)[indices])
            for name in data_columns
        ]
        if not parts:
            raise InputError(f"{self.name} has none of the table's columns. Add those that you have checked.")
        return pd.concat(parts, ignore_index=True).assign(
            holds=True, line=np.tile(indices + 2, len(data_columns))
        )

    def parse_cell_labels(self) -> pd.DataFrame:
        has_verdict = "verdict" in self.labels.column_names
        for name in set(self.labels.column_names) - {*_CELL_LAYOUT_COLUMNS, "verdict"}:
            if not has_verdict and self._get_choice_texts(name).isin(_NEGATIVE_VERDICTS).any():
                raise InputError(f"{self.name}, line 1: the column {name!r} has is_not. Name it verdict.")
        holds = (
            self._parse_choices("verdict", _VERDICT_VALUES)
            if has_verdict
            else np.full(len(self.labels), True)
        )
        indices = np.flatnonzero(pd.notna(holds) & (self._get_texts("row") + self._get_texts("column") != ""))
        columns, values = (
            unescape_formulas(self.labels.get_column(name)).to_numpy(False)[indices]
            for name in ("column", "value")
        )
        columns = np.array(_match_names(columns, self.table.column_names), object)
        for unknown_index in np.flatnonzero(~np.isin(columns, self.table.column_names))[:1]:
            raise self._build_unknown_column_error(columns[unknown_index], indices[unknown_index] + 2)
        cells = pd.DataFrame({"row": self._resolve_rows("row", indices), "column": columns, "value": values})
        return cells.assign(
            worker=self._get_texts("worker")[indices],
            holds=holds[indices].astype(bool),
            line=indices + 2,
            origin=self._get_origins("value")[indices],
        )

    def _resolve_rows(self, row_column: str, indices: np.ndarray) -> np.ndarray:
        """Return the table row of each label in `indices`: by fingerprint, else unique key, else position."""
        row_texts = pd.Series(self._get_texts(row_column)[indices], dtype=object).str.strip()
        is_integer = row_texts.str.fullmatch(r"[0-9]{1,15}(\.0)?")
        rows = pd.to_numeric(row_texts.where(is_integer)).fillna(ROW_NOT_FOUND)
        rows, fingerprints = rows.to_numpy(np.int64), self._get_texts(FINGERPRINT_COLUMN)[indices]
        is_identified = fingerprints != ""
        resolved_rows = (
            np.where(is_identified, _locate_fingerprints(self.table, self.keys, rows, fingerprints), rows)
            if is_identified.any()
            else rows
        )
        if self.keys and set(self.keys) <= set(self.labels.column_names):
            key_rows, is_repeated = _locate_keys(self.table, self._restore_keys(rows, indices))
            uses_key = ~is_identified & ~is_repeated
            uses_key &= np.any([self._get_texts(key)[indices] != "" for key in self.keys], 0)
            resolved_rows = np.where(uses_key, key_rows, resolved_rows)
            is_identified = is_identified | uses_key
        elif row_column not in self.labels.column_names and not is_identified.all():
            raise InputError(
                f"{self.name} does not say which rows it labels. Give it a column {ROW_COLUMN} with each "
                "row's position from 0, or the columns row, column and value for single cells."
            )
        for index in np.flatnonzero(~is_identified & ((rows < 0) | (rows >= len(self.table))))[:1]:
            raise InputError(
                f"{self.name}, line {indices[index] + 2}: there is no row {row_texts[index]!r}. "
                f"The table's rows are numbered from 0 to {len(self.table) - 1:,}."
            )
        return resolved_rows

    def restore_reformatted_values(self, cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
        """Give each label the text that it had before a spreadsheet saved it, and append to `notes`."""
        saved_values, values = cells["value"].to_numpy(object), cells["value"].to_numpy(object, copy=True)
        origins = cells["origin"].to_numpy()
        observed = read_labelled_cells(self.table, cells)
        for name, indices in cells.groupby("column").indices.items():
            values[indices] = self._restore_values(
                name, observed[indices], saved_values[indices], origins[indices]
            )
        is_ambiguous = pd.isna(values)
        is_restored = (values != saved_values) & ~is_ambiguous & (origins != CellOrigin.VERBATIM)
        for index in np.flatnonzero(is_restored)[:1]:
            notes.append(
                f"Labels read as a spreadsheet's reformatting: {is_restored.sum():,} in {self.name}, such as "
                f"{saved_values[index]!r} for {values[index]!r}. "
                "To change a format on purpose, use holo review or questions.xlsx."
            )
        if is_ambiguous.any():
            notes.append(
                f"Labels ignored because the order of day and month is ambiguous: {self.name}, "
                f"{_format_line_numbers(cells['line'][is_ambiguous])}. Write them in the column's format."
            )
        return cells.assign(value=values)[~is_ambiguous].drop(columns="origin")

    def _restore_values(
        self, name: str, observed: np.ndarray, values: np.ndarray, origins: np.ndarray
    ) -> np.ndarray:
        restored, changed = values.copy(), np.flatnonzero(values != observed)
        is_sanitized = np.array(list(map(sanitize_excel_text, observed[changed])), object) == values[changed]
        restored[changed[is_sanitized]] = observed[changed[is_sanitized]]
        changed = changed[~is_sanitized & (origins[changed] != CellOrigin.VERBATIM)]
        if len(changed):
            restored[changed] = ColumnRestorer(self.table, name, values[changed]).restore_labels(
                observed[changed], origins[changed]
            )
        return restored

    def _restore_keys(self, rows: np.ndarray, indices: np.ndarray) -> Table:
        """Return the key of each label in `indices`, with 00123 for 123. `rows` are their stated rows."""
        columns = [
            self._restore_values(
                key, observed.to_numpy(False), self._get_texts(key)[indices], self._get_origins(key)[indices]
            )
            for key, observed in zip(self.keys, self.table.take_rows(rows, self.keys).columns, strict=True)
        ]
        return Table(tuple(self.keys), tuple(pa.array(texts, TEXT_TYPE) for texts in columns))

    def _get_origins(self, name: str) -> np.ndarray:
        """Return the `CellOrigin` of each cell of the column `name`."""
        labels, origins = self.labels, np.full(len(self.labels), CellOrigin.UNKNOWN)
        if not isinstance(labels, SourceTable):
            return origins
        if labels.read_cell_origins:
            origins = labels.read_cell_origins(labels.get_column_index(name))
        # The review page's labels.csv and `Result.questions` have fingerprints, and are written by holo.
        is_own_layout = ROW_COLUMN not in labels.column_names or labels.read_cell_origins is not None
        if labels.is_unconverted and is_own_layout and FINGERPRINT_COLUMN in labels.column_names:
            return np.where(origins == CellOrigin.UNKNOWN, CellOrigin.VERBATIM, origins)
        return origins

    def _get_choice_texts(self, name: str) -> pd.Series:
        return pd.Series(self._get_texts(name), dtype=object).str.strip().str.lower()

    def _get_texts(self, name: str) -> np.ndarray:
        empty_texts = np.full(len(self.labels), "", object)
        return (
            self.labels.get_column(name).to_numpy(False) if name in self.labels.column_names else empty_texts
        )

    def _parse_choices(self, name: str, choices: Mapping[str, bool | None]) -> np.ndarray:
        texts = self._get_choice_texts(name)
        for line, text in texts[~texts.isin(choices)][:1].items():
            allowed = "yes or no" if name == CHECKED_COLUMN else "is or is_not"
            raise InputError(f"{self.name}, line {line + 2}: {name} must be {allowed}, not {text!r}.")
        return texts.map(choices).to_numpy(object)

    def _build_unknown_column_error(self, column: str, line: int) -> InputError:
        hint = suggest_name(column, self.table.column_names)
        return InputError(f"{self.name}, line {line}: the table has no column {column!r}. {hint}")


def read_labelled_cells(table: ChunkedTable, cells: pd.DataFrame) -> np.ndarray:
    """Return the text at each `row` and `column` name of `cells`. It is empty for a row out of range."""
    row_positions, rows = pd.factorize(cells["row"].to_numpy(np.int64))
    texts, indices_by_name = np.full(len(cells), "", object), cells.groupby("column").indices
    if indices_by_name:
        labelled_rows = table.take_rows(rows, list(indices_by_name))
        for column, indices in zip(labelled_rows.columns, indices_by_name.values(), strict=True):
            texts[indices] = column.take(row_positions[indices]).to_numpy(False)
    return texts


def _locate_fingerprints(
    table: ChunkedTable, keys: Sequence[str], rows: np.ndarray, fingerprints: np.ndarray
) -> np.ndarray:
    """Return the result of `locate_rows` for the whole table, from only the rows that may match."""
    former_rows = np.unique(rows)
    candidate_rows, candidates = table.collect_rows(
        lambda chunk: np.union1d(
            chunk.select_local_rows(former_rows), find_candidate_rows(chunk.table, keys, fingerprints)
        )
    )
    # Rows that are out of range stay so, and keep their order.
    former_indices = candidate_rows.searchsorted(rows) + rows - rows.clip(0, len(table))
    return np.append(candidate_rows, ROW_NOT_FOUND)[
        locate_rows(candidates, keys, former_indices, fingerprints)
    ]


def _locate_keys(table: ChunkedTable, label_keys: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the only row with each key of `label_keys`, or `ROW_NOT_FOUND`, and whether several have it."""
    names = label_keys.column_names
    label_index = build_key_index(label_keys, names)

    def select_matches(chunk: TextChunk) -> np.ndarray:
        """Return the first and the last row with each key, which show whether it is unique."""
        keys = chunk.table.select_columns(names)
        masks = [mask.to_numpy(False) for mask in map(pc.is_in, keys.columns, label_keys.columns)]
        rows = np.flatnonzero(np.all(masks, 0))
        index = build_key_index(take_table_rows(keys, rows), names)
        return rows[index.isin(label_index) & ~(index.duplicated("first") & index.duplicated("last"))]

    rows, matches = table.collect_rows(select_matches, names)
    table_index = build_key_index(matches, names)
    is_unique = ~table_index.duplicated(keep=False)
    key_rows = np.append(rows[is_unique], ROW_NOT_FOUND)[table_index[is_unique].get_indexer(label_index)]
    return key_rows, label_index.isin(table_index[~is_unique])


def _match_names(names: Sequence[str] | np.ndarray, known_names: Sequence[str]) -> list[str]:
    """Replace each name with the one known name that differs from it only in case and separators."""

    def fold_name(name: str) -> str:
        return re.sub(r"[\s_-]+", "_", name.strip()).casefold()

    folded_names = pd.Series(list(known_names), list(map(fold_name, known_names))).drop_duplicates()
    matches = folded_names[~folded_names.index.duplicated(keep=False)].to_dict()
    matched_names = {
        name: name if name in known_names else matches.get(fold_name(name), name) for name in set(names)
    }
    return [matched_names[name] for name in names]


def _aggregate_votes(
    cells: pd.DataFrame, notes: list[str], params: SupervisionHyperparameters
) -> pd.DataFrame:
    """Replace the labels of named workers with one consensus label per cell, and append to `notes`."""
    is_vote = (cells["worker"] != "") & cells["holds"]
    if not is_vote.any():
        return cells
    votes = cells[is_vote]
    tasks = votes.groupby(_CELL_KEY, sort=False).ngroup().to_numpy()
    consensus = infer_truth(
        tasks, votes["worker"].to_numpy(object), votes["value"].to_numpy(object), _CONSENSUS_SETTINGS
    )
    agreed = votes.drop_duplicates(_CELL_KEY).assign(value=consensus.answers)
    has_disagreement = votes.groupby(tasks)["value"].nunique().to_numpy() > 1
    is_disputed = has_disagreement & (np.asarray(consensus.probabilities) < params.min_consensus_probability)
    if is_disputed.any():
        row, column = agreed[is_disputed].iloc[0][_CELL_KEY]
        notes.append(
            f"Labels ignored because workers disagree: {is_disputed.sum():,} cells, "
            f"such as row {row}, {column}"
        )
    agreed = agreed[~is_disputed]
    other_labels = cells[~is_vote].merge(agreed[[*_CELL_KEY, "value"]], how="left", indicator=True)
    is_outvoted = (other_labels["worker"] != "") & (other_labels.pop("_merge") == "both")
    return pd.concat([agreed, other_labels[~is_outvoted]], ignore_index=True)


def _check_conflicts(cells: pd.DataFrame) -> None:
    distinct_labels = cells.drop_duplicates([*_CELL_KEY, "value", "holds"])
    pairs = distinct_labels[distinct_labels["holds"]].merge(
        distinct_labels, on=_CELL_KEY, suffixes=("", "_other")
    )
    for conflict in pairs[(pairs["value"] == pairs["value_other"]) != pairs["holds_other"]][:1].itertuples():
        raise InputError(
            f"Two labels conflict on row {conflict.row}, column {conflict.column!r}: "
            f"{conflict.name}, line {conflict.line} says {conflict.value!r}, and "
            f"{conflict.name_other}, line {conflict.line_other} says "
            f"{'' if conflict.holds_other else 'not '}{conflict.value_other!r}. Remove one."
        )


def _format_line_numbers(numbers: pd.Series) -> str:
    distinct = numbers.unique()
    listed = ", ".join(map(str, distinct[:_MAX_LISTED_LINES])) + ", ..." * (len(distinct) > _MAX_LISTED_LINES)
    return f"line{'s' * (len(distinct) > 1)} {listed}"
