"""Tables of cells as NumPy arrays. For the few cells of a small batch, pandas would take most of the time."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class CellArrays:
    """Distinct cells with named fields. Every array is [cells]."""

    keys: np.ndarray  # the index of each cell in the flattened table
    fields: dict[str, np.ndarray]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, column_names: Sequence[str]) -> Self:
        """Convert a frame whose `row` and `column` identify each cell."""
        fields = {str(name): values.to_numpy() for name, values in frame.items()}
        columns = pd.Index(column_names, object).get_indexer(pd.Index(fields["column"], object))
        return cls(fields["row"].astype(int) * len(column_names) + columns, fields)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.fields[name]

    def select_cells(self, indices: np.ndarray) -> "CellArrays":
        return CellArrays(self.keys[indices], {name: values[indices] for name, values in self.fields.items()})

    def with_fields(self, **fields: np.ndarray) -> "CellArrays":
        return CellArrays(self.keys, self.fields | fields)

    def fill_fields(self, mask: np.ndarray, **values: Any) -> "CellArrays":
        """Return a copy with `values`, which are scalars or [cells], at the cells of `mask`."""
        return self.with_fields(**{name: np.where(mask, value, self[name]) for name, value in values.items()})

    def align_cells(self, other: "CellArrays") -> "CellArrays":
        """Return the fields at the cells of `other`, with NaN for an absent cell."""
        indices = pd.Index(self.keys).get_indexer(pd.Index(other.keys))
        fields = {name: np.append(values, np.nan)[indices] for name, values in self.fields.items()}
        return CellArrays(other.keys, fields)

    def overwrite_cells(self, other: "CellArrays") -> "CellArrays":
        """Return the cells of both in table order, preferring `other`. A field that it lacks becomes NaN."""
        keys, indices = np.unique(np.concatenate([other.keys, self.keys]), return_index=True)
        absent = np.full(len(other.keys), np.nan)
        fields = {
            name: np.concatenate([other.fields.get(name, absent), values])[indices]
            for name, values in self.fields.items()
        }
        return CellArrays(keys, fields)

    def to_frame(self, dtypes: Mapping[Hashable, Any] | None = None) -> pd.DataFrame:
        return build_frame(
            self.fields, dtypes or {name: values.dtype for name, values in self.fields.items()}
        )


def build_frame(arrays: Mapping[str, np.ndarray], dtypes: Mapping[Any, Any]) -> pd.DataFrame:
    """Return `pd.DataFrame(arrays).astype(dtypes)` without inferring the types first."""
    return pd.DataFrame(
        {name: pd.Series(values, dtype=dtypes[name]) for name, values in arrays.items()}, copy=False
    )
