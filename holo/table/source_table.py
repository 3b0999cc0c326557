"""A table as it was read, with what its texts do not tell about the source's cells."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.table.dtypes import (
    SCALAR_TYPES,
    column_to_texts,
    get_value_type,
    has_scalar_type,
    is_opaque,
    values_to_texts,
)
from holo.table.table import Table

NESTED_OR_BINARY_REASON = "it has nested or binary values. Convert them to text, or leave out the rule"


class CellOrigin(IntEnum):
    """What happened to a cell between being entered and being read."""

    UNKNOWN = 0  # a spreadsheet or pandas may have parsed it and written it in another format
    VERBATIM = 1
    TYPED = 2  # it was parsed, and is stored as a number, date or boolean without its format


@dataclass(frozen=True)
class SourceColumn:
    texts: pa.Array
    unreadable_reason: str | None = None  # the cause and remedy, if a cell has a value but no text
    version_1_texts: pa.Array | None = None  # if they differ, the texts that earlier fingerprints hashed

    @classmethod
    def from_values(cls, values: Sequence[Any] | np.ndarray) -> "SourceColumn":
        texts = values_to_texts(values)
        other_types = {kind for kind in set(map(type, values)) if not issubclass(kind, SCALAR_TYPES)}
        if other_types <= {type(None)}:
            return cls(texts)
        is_other = np.fromiter((type(value) in other_types for value in values), bool, len(values))
        reason = NESTED_OR_BINARY_REASON if any(map(is_opaque, values)) else None
        return cls(texts, reason, pc.if_else(is_other, "", texts))

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> "SourceColumn":
        texts, value_type = column_to_texts(column), get_value_type(column.type)
        if has_scalar_type(value_type):
            return cls(texts)
        is_unreadable = pa.types.is_nested(value_type) and (
            column.null_count < len(column) or not len(column)
        )
        is_blank = pc.and_(pc.equal(texts, ""), column.is_valid())
        if not is_unreadable and pc.any(is_blank).as_py():
            is_unreadable = any(map(is_opaque, column.take(pc.indices_nonzero(is_blank)).to_pylist()))
        return cls(
            texts, NESTED_OR_BINARY_REASON if is_unreadable else None, pc.utf8_slice_codeunits(texts, 0, 0)
        )

    def take_rows(self, rows: pa.Array) -> "SourceColumn":
        """Return the cells of `rows`, with a blank for each null."""
        version_1_texts = (
            None if self.version_1_texts is None else self.version_1_texts.take(rows).fill_null("")
        )
        return SourceColumn(self.texts.take(rows).fill_null(""), self.unreadable_reason, version_1_texts)


@dataclass(frozen=True, eq=False)
class SourceTable(Table):
    unreadable_reasons: Mapping[str, str] = field(default_factory=dict)  # by column name
    version_1_texts: Mapping[str, pa.Array] = field(default_factory=dict)  # by column name
    # From a column index to the `CellOrigin` of its cells. Only labels need it, so it is computed on demand.
    read_cell_origins: Callable[[int], np.ndarray] | None = None
    is_unconverted: bool = False  # it is in memory, or has line ends that Excel does not write

    @classmethod
    def from_columns(cls, names: tuple[str, ...], columns: Sequence[SourceColumn]) -> "SourceTable":
        named_columns = list(zip(names, columns, strict=True))
        return cls(
            names,
            tuple(column.texts for column in columns),
            {name: column.unreadable_reason for name, column in named_columns if column.unreadable_reason},
            {
                name: column.version_1_texts
                for name, column in named_columns
                if column.version_1_texts is not None
            },
        )


def check_readable_columns(table: Table, names: Iterable[str]) -> None:
    """Raise if a rule names a column whose values read as blank, since that would satisfy most rules."""
    reasons = table.unreadable_reasons if isinstance(table, SourceTable) else {}
    for name in names:
        if name in reasons:
            raise InputError(f"A rule names the column {name!r}, which holo cannot read: {reasons[name]}.")


def to_version_1_table(table: Table) -> Table | None:
    """Return `table` with the texts that earlier fingerprints hashed, or None if they are the same."""
    if not isinstance(table, SourceTable) or not table.version_1_texts:
        return None
    return Table(table.column_names, tuple(map(table.version_1_texts.get, table.column_names, table.columns)))
