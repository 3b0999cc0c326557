"""The roles and types that the user assigns to columns, and checks of a table against them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from holo.errors import InputError, suggest_name
from holo.io.dataframes import label_to_column_name
from holo.table.strings import is_nonblank
from holo.table.table import Table

ColumnNames = str | int | Iterable[Any] | None


@dataclass(frozen=True)
class ColumnOptions:
    key_columns: tuple[
        str, ...
    ] = ()  # identify a row in results; never changed, and modelled only for a rule
    ignored_columns: tuple[str, ...] = ()  # never modelled, changed, stored or shown in results
    read_only_columns: tuple[str, ...] = ()  # modelled and flagged, but never changed
    types: dict[str, str] = field(default_factory=dict)  # by column name, such as `number` or `date:%d/%m/%Y`
    source_column: str | None = None  # names the data source of each row

    @classmethod
    def from_arguments(
        cls,
        key: ColumnNames = (),
        ignore: ColumnNames = (),
        read_only: ColumnNames = (),
        types: Mapping[Any, str] | None = None,
        source: Any = None,
    ) -> Self:
        def to_names(labels: ColumnNames) -> tuple[str, ...]:
            label_list = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
            return () if labels is None else tuple(dict.fromkeys(map(label_to_column_name, label_list)))

        kinds = {label_to_column_name(label): str(kind) for label, kind in (types or {}).items()}
        source = None if source is None else label_to_column_name(source)
        return cls(to_names(key), to_names(ignore), to_names(read_only), kinds, source)

    def get_modelled_names(self, table: Table, modelled_keys: Sequence[str] = ()) -> list[str]:
        """Return `modelled_keys` and the columns that are neither keys nor ignored, in the table's order.

        Raise for an unknown column name.
        """
        for name in (
            *self.key_columns,
            *self.ignored_columns,
            *self.read_only_columns,
            *self.types,
            *filter(None, [self.source_column]),
        ):
            table.get_column_index(name)
        excluded_names = set(self.key_columns).difference(modelled_keys).union(self.ignored_columns)
        names = [name for name in table.column_names if name not in excluded_names]
        if set(names) <= set(modelled_keys):
            raise InputError("Every column is a key or ignored. Leave at least one to clean.")
        if self.source_column is not None and self.source_column not in names:
            raise InputError(
                f"source={self.source_column!r} is a key or ignored column. "
                "Remove it from key and ignore, or choose another source column."
            )
        return names


def check_required_columns(table: Table, names: Sequence[str]) -> None:
    """Raise unless `table` has all the columns `names` that a model needs to score it."""
    if missing_names := [name for name in names if name not in table.column_names]:
        extra_names = [name for name in table.column_names if name not in names]
        suggestion = suggest_name(missing_names[0], extra_names)
        hint = suggestion if suggestion.endswith("?") else "Add or rename them, or fit a model without them."
        raise InputError(
            f"The table lacks columns that the model needs: {', '.join(map(repr, missing_names))}. {hint}"
        )


def find_non_empty_rows(table: Table) -> np.ndarray:
    """Return the indices of the rows that are not all blank. In a one-column table, every row counts."""
    is_non_empty = np.full(len(table), len(table.column_names) == 1)
    for column in table.columns:
        if not is_non_empty.all():
            is_non_empty |= is_nonblank(column)
    return np.flatnonzero(is_non_empty)
