"""Arrow tables in memory."""

import numpy as np
import pyarrow as pa

from holo.io.base import FrameSource
from holo.io.headers import build_table
from holo.table.dtypes import (
    can_field_store,
    collect_dictionary_values,
    column_to_texts,
    get_dictionary_capacity,
    replace_column_cells,
    to_non_view_type,
)
from holo.table.source_table import SourceColumn
from holo.table.table import CellEdits, check_column_count, group_edits_by_column


class ArrowFrame(FrameSource):
    def __init__(self, arrow_table: pa.Table, first_row: int = 0) -> None:
        check_column_count(arrow_table.num_columns)
        self.arrow_table = arrow_table
        table = build_table(
            arrow_table.column_names, map(SourceColumn.from_arrow, arrow_table.columns), first_row
        )
        self.table, self.unreadable_names = table, set(table.unreadable_reasons)

    def can_store(self, row: int, column: int, text: str) -> bool:
        is_readable = self.table.column_names[column] not in self.unreadable_names
        return is_readable and can_field_store(self.arrow_table.field(column), text)

    def get_storable_mask(self, edits: CellEdits) -> np.ndarray:
        is_storable = self.get_storable_mask_by_column(edits)
        for column in np.unique(edits.columns).tolist():
            edit_indices = np.flatnonzero(edits.columns == column)
            if allowed_texts := self._get_allowed_texts(column, edits.texts[edit_indices]):
                is_storable[edit_indices] &= np.fromiter(
                    map(allowed_texts.__contains__, edits.texts[edit_indices]), bool
                )
        return is_storable

    def apply_edits(self, edits: CellEdits) -> pa.Table:
        arrow_table = self.replace_cells(edits)
        if len(edits.dropped_rows):  # `take` would concatenate the chunks, which can overflow
            non_view_schema = pa.schema(
                field.with_type(to_non_view_type(field.type)) for field in arrow_table.schema
            )
            keep_mask = ~np.isin(np.arange(len(arrow_table)), edits.dropped_rows)
            arrow_table = arrow_table.cast(non_view_schema).filter(keep_mask).cast(arrow_table.schema)
        return arrow_table

    def replace_cells(self, edits: CellEdits) -> pa.Table:
        """Apply the new texts of `edits`, but keep its dropped rows."""
        arrow_table = self.arrow_table
        for column, texts in group_edits_by_column(edits).items():
            field = arrow_table.field(column)
            arrow_table = arrow_table.set_column(
                column, field, replace_column_cells(arrow_table.column(column), field, texts)
            )
        return arrow_table

    def _get_allowed_texts(self, column: int, texts: np.ndarray) -> set[str]:
        """Return the only texts that a dictionary column accepts if it is ordered or `texts` overflow it.

        The set is empty for a column without this restriction.
        """
        arrow_type = self.arrow_table.field(column).type
        if not pa.types.is_dictionary(arrow_type):
            return set()
        known_texts = {
            "",
            *column_to_texts(collect_dictionary_values(self.arrow_table.column(column))).to_pylist(),
        }
        would_overflow = len(known_texts.union(texts)) - 1 > get_dictionary_capacity(arrow_type)
        return known_texts if arrow_type.ordered or would_overflow else set()
