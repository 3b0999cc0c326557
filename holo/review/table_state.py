"""The current state of a reviewed table: the model's repairs at a threshold, overridden by labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.normalization.mappings import MAPPING_KIND
from holo.report.patterns import assign_pattern_ids, has_suggestion
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import CellEdits, Table

# "open": not reviewed yet. "labelled": specified by an external labels file, and therefore read-only.
# "mapped": decided by a mapping of its value.
CELL_STATUSES = ("open", "accepted", "kept", "edited", "wrong", "labelled", "mapped")
STATUS_OPEN, STATUS_ACCEPTED, STATUS_KEPT, STATUS_EDITED, STATUS_WRONG, STATUS_LABELLED, STATUS_MAPPED = (
    CELL_STATUSES
)
DECISION_KINDS = ("label", MAPPING_KIND)  # of the cells that a run lists because the user decided them


def compute_cell_ids(table: Table, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the row-major id of each cell, from its row index and its column name."""
    return rows * len(table.column_names) + pd.Index(table.column_names).get_indexer(columns)


def build_edits(table: Table, texts: pd.Series) -> CellEdits:
    """Convert `texts`, indexed by cell id, to `CellEdits`."""
    rows, columns = np.divmod(texts.index.to_numpy(np.int64), len(table.column_names))
    return CellEdits(rows, columns, texts.to_numpy(object))


def _gather_texts(table: Table, cell_ids: np.ndarray) -> pd.Series:
    rows, columns = np.divmod(cell_ids, len(table.column_names))
    texts_by_column = [
        column.take(rows[columns == column_index]) for column_index, column in enumerate(table.columns)
    ]
    texts = pa.concat_arrays(texts_by_column).take(columns.argsort(kind="stable").argsort())
    return texts.to_pandas().set_axis(cell_ids)


@dataclass(frozen=True)
class TableState:
    """An immutable view of the table under review. All frames are indexed by cell id."""

    observed_table: Table  # the input, without repairs
    suspects: pd.DataFrame  # as in cells.csv, with `pattern`, and the flags `writable` and `is_carried`
    is_repaired: np.ndarray  # [suspects] whether the model repairs the cell at the threshold
    decisions: pd.DataFrame  # the labels of this review: `value` and `verdict`
    external_labels: pd.DataFrame  # the same columns, from the other --labels files
    mapped_values: pd.Series  # the expected text of each cell whose value has a mapping
    read_only_columns: list[str]

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The suspect and labelled cells, with their `status`, current `value` and `changed` flag."""
        labels = pd.concat([self.decisions[["value", "verdict"]], self.external_labels])
        is_positive = (labels["verdict"] == "is").to_numpy()
        positive_values, negative_values = labels["value"][is_positive], labels["value"][~is_positive]
        is_mapped = ~self.mapped_values.index.isin(labels.index)  # a label overrides a mapping
        mapped_values = self.mapped_values[is_mapped]
        decided_ids = labels.index.append(mapped_values.index)
        positive_values = pd.concat([positive_values, mapped_values])
        positive_values = positive_values[~positive_values.index.duplicated()]
        cells = self.suspects.assign(repaired=self.is_repaired)
        # Drop the repairs that came from decisions which have since been removed.
        cells = cells[~cells["kind"].isin(DECISION_KINDS) | cells.index.isin(decided_ids)]
        # A carried prediction takes precedence, unless a negative label has led the run to another one.
        is_superseded = cells["is_carried"].to_numpy() == cells.index.isin(negative_values.index)
        cells = cells[~(is_superseded & cells.index.duplicated(keep=False))]
        if len(unsuspected_ids := decided_ids.difference(cells.index)):
            cells = pd.concat([cells, self._build_unsuspected_cells(unsuspected_ids, positive_values)])

        value = positive_values.reindex(cells.index)
        has_value_label, is_suggested = value.notna().to_numpy(), has_suggestion(cells).to_numpy()
        is_rejected = cells.index.isin(
            negative_values.index[negative_values == cells["suggestion"].reindex(negative_values.index)]
        )
        is_applied = (
            cells["repaired"].to_numpy(bool) & ~is_rejected & ~cells["kind"].isin(DECISION_KINDS).to_numpy()
        )
        status_masks = {
            STATUS_LABELLED: cells.index.isin(self.locked_cell_ids),
            STATUS_MAPPED: cells.index.isin(mapped_values.index),
            STATUS_KEPT: value == cells["observed"],
            STATUS_ACCEPTED: (value == cells["suggestion"]) & is_suggested,
            STATUS_EDITED: has_value_label,
            STATUS_WRONG: cells.index.isin(negative_values.index) & (is_rejected | ~is_suggested),
        }
        status_codes = np.select(list(status_masks.values()), list(map(CELL_STATUSES.index, status_masks)), 0)
        value = value.where(has_value_label, cells["suggestion"].where(is_applied, cells["observed"]))
        value = value.where(~cells["column"].isin(self.read_only_columns), cells["observed"])
        return cells.assign(
            cell=cells.index,
            status=pd.Categorical.from_codes(status_codes, CELL_STATUSES),
            value=value,
            changed=value != cells["observed"],
        )

    @cached_property
    def locked_cell_ids(self) -> pd.Index:
        """The cells whose value an external labels file specifies. A review cannot change them."""
        return self.external_labels.index[self.external_labels["verdict"] == "is"].unique()

    @cached_property
    def labelled_cell_ids(self) -> pd.Index:
        """The cells with an "is" label, from this review or an external file."""
        return self.locked_cell_ids.union(self.decisions.index[self.decisions["verdict"] == "is"])

    @cached_property
    def edits(self) -> CellEdits:
        return build_edits(self.observed_table, self.cells["value"][self.cells["changed"]].sort_index())

    @cached_property
    def current_table(self) -> Table:
        edits, columns = self.edits, list(self.observed_table.columns)
        for column_index in np.unique(edits.columns):
            in_column, mask = edits.columns == column_index, np.zeros(len(self.observed_table), bool)
            mask[edits.rows[in_column]] = True
            columns[column_index] = pc.replace_with_mask(
                columns[column_index], mask, pa.array(edits.texts[in_column], TEXT_TYPE)
            )
        return Table(self.observed_table.column_names, tuple(columns))

    def _build_unsuspected_cells(self, cell_ids: pd.Index, positive_values: pd.Series) -> pd.DataFrame:
        """Return rows in the format of `suspects` for labelled cells that the model did not flag."""
        rows, columns = np.divmod(cell_ids.to_numpy(np.int64), len(self.observed_table.column_names))
        cells = pd.DataFrame(
            {"row": rows, "column": np.array(self.observed_table.column_names, object)[columns]}, cell_ids
        )
        cells = cells.assign(
            observed=_gather_texts(self.observed_table, cell_ids.to_numpy(np.int64)),
            suggestion=positive_values.reindex(cell_ids).fillna(""),
            p_error=0.0,
            p_suggestion=0.0,
            action="flagged",
            reason="",
            kind=np.where(cell_ids.isin(self.mapped_values.index), MAPPING_KIND, "label"),
            is_carried=False,
            writable=False,
            repaired=False,
        )
        pattern_ids = assign_pattern_ids(cells) + len(self.suspects)
        return cells.assign(pattern=pattern_ids).astype(self.suspects.dtypes)
