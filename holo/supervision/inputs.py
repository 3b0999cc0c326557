"""Load the inputs of a fit besides the table: labels, reference tables and context columns."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.errors import InputError
from holo.io.dataframes import read_frame
from holo.io.sources import read_source
from holo.supervision.cell_labels import read_cell_labels, read_labelled_cells
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.supervision.reference import ReferenceTable, align_reference_columns
from holo.table.chunked_table import ChunkedTable
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table

TableInputs = Any  # a frame or a path, or a list of them


def read_named_tables(inputs: TableInputs, frame_name: str) -> list[tuple[str, Table]]:
    """Read `inputs`. A file is named by its file name, and a frame by `frame_name`."""
    parts = to_list(inputs)
    return [
        (Path(part).name, read_source(Path(part)).table)
        if isinstance(part, str | PathLike)
        else (f"{frame_name}[{index}]" if len(parts) > 1 else frame_name, read_frame(part).table)
        for index, part in enumerate(parts)
    ]


def load_cell_labels(
    inputs: TableInputs,
    table: Table | ChunkedTable,
    model_columns: list[str],
    keys: Sequence[str],
    params: SupervisionHyperparameters,
) -> tuple[pd.DataFrame, list[str]]:
    """Return the labels of `model_columns`, with `column` as an index into them, and notes for the user."""
    if not (tables := read_named_tables(inputs, "labels")):
        return pd.DataFrame({"row": 0, "column": 0, "value": "", "holds": True}, index=[]), []
    table = ChunkedTable.from_table(table)
    labels = read_cell_labels(tables, table, keys, params)
    column_indices = pd.Index(model_columns).get_indexer(labels.cells["column"])
    unmodelled = labels.cells[column_indices < 0]
    is_change = (unmodelled["value"] == read_labelled_cells(table, unmodelled)) != unmodelled["holds"]
    notes = labels.notes + [
        f"Labels that change {name!r} are not applied: {name!r} is a key or ignored column"
        for name in sorted(set(unmodelled["column"][is_change]))
    ]
    return labels.cells.assign(column=column_indices)[column_indices >= 0], notes


def load_references(
    inputs: TableInputs, table: ChunkedTable, model_columns: list[str], params: SupervisionHyperparameters
) -> tuple[list[ReferenceTable], list[str]]:
    """Return one `ReferenceTable` per aligned group of `model_columns`, and notes for the user."""
    if not (reference_tables := read_named_tables(inputs, "the reference")):
        return [], []
    references, notes, stride = [], [], max(len(table) // params.alignment_sample_size, 1)
    sample = table.take_rows(np.arange(0, len(table), stride), model_columns)
    for name, reference_table in reference_tables:
        if not (groups := align_reference_columns(sample, reference_table, params)):
            raise InputError(
                f"No column of {name} matches a column of the table. Pass a reference that contains the "
                f"values of at least {params.min_matched_fraction:.0%} of some column's cells, "
                "ignoring case and spacing."
            )
        for column_mapping in groups:
            reference = ReferenceTable.from_alignment(name, table, reference_table, column_mapping, params)
            references.append(reference)
            pairs = ", ".join(
                column if column == reference_column else f"{column} as {reference_column}"
                for column, reference_column in column_mapping.items()
            )
            suffix = f", and adds {', '.join(reference.context_values)} as evidence" * bool(
                reference.context_values
            )
            notes.append(f"{name} lists {reference.coverage:.0%} of the rows by {pairs}{suffix}")
    return references, notes


def append_context_columns(
    table: Table,
    references: Sequence[ReferenceTable],
    extra_columns: dict[str, pa.Array],
    fitted_names: Sequence[str] = (),
) -> Table:
    """Append `extra_columns` and the references' context columns, which are evidence and never repaired.

    If `fitted_names` is given, exactly those columns are appended, blank where unavailable.
    """
    columns = dict(extra_columns)
    for reference in references:
        for name, texts in reference.lookup_context_columns(table).items():
            columns[f"{name} of {reference.columns[0]} in {reference.name}"] = texts
    columns = {_make_unique_name(name, table.column_names): texts for name, texts in columns.items()}
    columns = {
        name: columns.get(name, pa.array(np.full(len(table), ""), TEXT_TYPE))
        for name in fitted_names or columns
    }
    return Table((*table.column_names, *columns), (*table.columns, *columns.values()))


def _make_unique_name(name: str, names: Sequence[str]) -> str:
    return _make_unique_name(f"{name}_", names) if name in names else name


def to_list(value: Any) -> list[Any]:
    """Return None as an empty list, one text, path or frame as a list of one, and an iterable as a list."""
    is_single = isinstance(value, str) or hasattr(value, "shape") or not isinstance(value, Iterable)
    return [] if value is None else [value] if is_single else list(value)
