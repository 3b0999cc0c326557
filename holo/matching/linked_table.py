"""The matched rows of two linked tables, side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.io.base import TableSource
from holo.io.writers import create_writer
from holo.matching.merging import make_unique_name
from holo.supervision.pair_labels import PAIR_SIDES
from holo.table.table import Table

_PAIR_COLUMNS = ["left_row", "right_row", "probability"]


def write_linked_file(matches: pd.DataFrame, sources: Sequence[TableSource], directory: Path) -> str:
    """Write the rows of `matches` in the format of the left source, and return the file name."""
    writer = create_writer(sources[0], None)
    columns = [writer.encode_column(pa.array(matches[name])) for name in _PAIR_COLUMNS]
    for side, source in zip(PAIR_SIDES, sources, strict=True):
        rows = matches[f"{side}_row"].to_numpy()
        columns += [
            writer.encode_column(source.get_typed_column(index)).take(rows)
            for index in range(len(source.table.column_names))
        ]
    path = directory / f"linked{writer.suffix}"
    writer.write_batches(path, _build_column_names([source.table for source in sources]), iter([columns]))
    return path.name


def build_linked_frame(matches: pd.DataFrame, frames: Sequence[Any], tables: Sequence[Table]) -> pd.DataFrame:
    """Return the rows of `matches` with the dtypes of `frames`, from which `tables` were read."""
    parts = [matches[_PAIR_COLUMNS]]
    for side, frame in zip(PAIR_SIDES, frames, strict=True):
        pandas_frame = (
            pd.DataFrame(frame) if isinstance(frame, pd.DataFrame | np.ndarray) else frame.to_pandas()
        )
        parts.append(pandas_frame.iloc[matches[f"{side}_row"]].reset_index(drop=True))
    linked = pd.concat([part.set_axis(range(part.shape[1]), axis=1) for part in parts], axis=1)
    return linked.set_axis(_build_column_names(tables), axis=1)


def _build_column_names(tables: Sequence[Table]) -> list[str]:
    """Prefix the names that both tables have with `left_` and `right_`."""
    names = list(_PAIR_COLUMNS)
    for side, table, other_table in zip(PAIR_SIDES, tables, reversed(tables), strict=True):
        for name in table.column_names:
            names.append(
                make_unique_name(f"{side}_{name}" if name in other_table.column_names else name, names)
            )
    return names
