"""Write the questions of a join of several tables, and read their answers as pair labels."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.io.dataframes import read_frame
from holo.io.sources import read_source
from holo.joins.conditions import Operand
from holo.joins.links import get_link_tables
from holo.joins.resolution import MATCH, MISMATCH, JoinGraph
from holo.supervision.pair_labels import PAIR_SIDES, read_pair_labels
from holo.table.dtypes import TEXT_TYPE
from holo.table.fingerprints import compute_fingerprints
from holo.table.table import Table

_TABLE_COLUMNS = ["left_table", "right_table"]
_QUESTION_COLUMNS = [
    *("left", "right", "match", "left_context", "right_context"),
    *(f"{side}_{suffix}" for suffix in ("table", "row", "print") for side in PAIR_SIDES),
]
_MAX_CONTEXT_COLUMNS = 8
_MAX_CONTEXT_CELL_LENGTH = 80


def build_question_table(join: JoinGraph, edge_indices: np.ndarray) -> pd.DataFrame:
    """Return one row per edge, with the compared texts, the rows' other cells, and an empty `match`."""
    frames = []
    for link_index, link in enumerate(join.links):
        indices = np.flatnonzero(join.graph.link_indices[edge_indices] == link_index)
        columns: dict[str, Any] = {"match": "", "left_table": link.left_name, "right_table": link.right_name}
        for side, table, operands, rows in zip(
            PAIR_SIDES,
            get_link_tables(link, join.tables),
            link.operands,
            join.graph.rows[:, edge_indices[indices]],
            strict=True,
        ):
            columns[side], columns[f"{side}_context"] = _describe_rows(table, operands, rows)
            columns |= {f"{side}_row": rows, f"{side}_print": compute_fingerprints(table, (), rows)}
        frames.append(pd.DataFrame(columns, indices))
    return pd.concat(frames).sort_index()[_QUESTION_COLUMNS]


def read_answers(join: JoinGraph, sources: Sequence[Any]) -> tuple[np.ndarray, list[str]]:
    """Return the state that the label files or frames in `sources` give each edge, and notes for the user."""
    answers, notes, unused_count = np.zeros(len(join.graph), int), [], 0
    named_frames = [_read_label_frame(source, join) for source in sources]
    for link, edges, edge_slice in zip(join.links, join.link_edges, join.graph.link_slices, strict=True):
        # Blank the answers about other links, so that an error cites the position in the whole file.
        frames = [
            frame.assign(match=frame["match"].where(_is_about(frame, link.left_name, link.right_name), ""))
            for _, frame in named_frames
        ]
        tables = get_link_tables(link, join.tables)
        try:
            labels = read_pair_labels(frames, tables, ())
        except InputError as error:
            names = " or ".join(name for name, _ in named_frames)
            raise InputError(f"In {names}, about {link.left_name} and {link.right_name}: {error}") from None
        indices = edges.find_pairs(labels.left_rows, labels.right_rows)
        answers[edge_slice][indices[indices >= 0]] = np.where(labels.is_match, MATCH, MISMATCH)[indices >= 0]
        unused_count += int((indices < 0).sum())
        notes += [f"{link.left_name} and {link.right_name}: {note}" for note in labels.notes]
    if unused_count:
        notes.append(f"Answers left out, as their pairs do not satisfy the condition: {unused_count:,}")
    return answers, notes


def _read_label_frame(source: Any, join: JoinGraph) -> tuple[str, pd.DataFrame]:
    """Return the name and the texts of `source`, with each pair in the order of its link's tables."""
    is_path = isinstance(source, str | PathLike)
    source_name = str(source) if is_path else "labels"
    table = (read_source(Path(source)) if is_path else read_frame(source)).table
    names = [name.strip().casefold().replace(" ", "_") for name in table.column_names]
    frame = pa.table(list(map(pc.utf8_trim_whitespace, table.columns)), names).to_pandas()
    frame = frame.loc[:, ~frame.columns.duplicated()]
    if missing_names := [
        name for name in (*_TABLE_COLUMNS, "left_row", "right_row", "match") if name not in frame
    ]:
        raise InputError(
            f"{source_name} has no column {missing_names[0]!r}. "
            "Answers need left_table, right_table, left_row, right_row and match, as in questions.xlsx."
        )
    pairs = [(link.left_name, link.right_name) for link in join.links]
    is_reversed = np.any([_is_about(frame, right, left) for left, right in pairs], 0)
    for suffix in ("table", "row", "print"):
        left_name, right_name = (f"{side}_{suffix}" for side in PAIR_SIDES)
        left, right = (frame.get(name, pd.Series("", frame.index)) for name in (left_name, right_name))
        frame = frame.assign(
            **{left_name: left.mask(is_reversed, right), right_name: right.mask(is_reversed, left)}
        )
    is_unknown = (frame["match"] != "") & ~np.any([_is_about(frame, *pair) for pair in pairs], 0)
    if is_unknown.any():
        left_table, right_table = frame.loc[is_unknown.idxmax(), _TABLE_COLUMNS]
        raise InputError(
            f"{source_name}, answer {is_unknown.idxmax() + 1}: the condition does not compare {left_table!r} "
            f"with {right_table!r}. Use the table names and the condition of the run that asked."
        )
    return source_name, frame


def _is_about(frame: pd.DataFrame, left_name: str, right_name: str) -> np.ndarray:
    return ((frame["left_table"] == left_name) & (frame["right_table"] == right_name)).to_numpy()


def _describe_rows(
    table: Table, operands: Sequence[Operand], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the compared cells of each of `rows`, and its other cells with their column names."""
    compared_names = list(dict.fromkeys(name for operand in operands for name in operand.columns))
    if not compared_names:
        return np.full(len(rows), operands[0].literal, object), np.full(len(rows), "", object)
    context_names = [name for name in table.column_names if name not in compared_names][:_MAX_CONTEXT_COLUMNS]
    context_cells = [
        pc.binary_replace_slice(
            pc.utf8_slice_codeunits(table.get_column(name).take(rows), 0, _MAX_CONTEXT_CELL_LENGTH),
            0,
            0,
            f"{name}: ",
        )
        for name in context_names
    ]
    compared, context = (
        pc.binary_join_element_wise(*cells, pa.scalar(" | ", TEXT_TYPE)).to_numpy(zero_copy_only=False)
        if cells
        else np.full(len(rows), "", object)
        for cells in ([table.get_column(name).take(rows) for name in compared_names], context_cells)
    )
    return compared, context
