"""Grouping of suspect cells into patterns: sets of cells that receive the same change."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.report.text_diff import diff_texts, to_plain_segments, truncate_text

CELL_RESULT_COLUMNS = [
    "row",
    "column",
    "observed",
    "suggestion",
    "p_error",
    "p_suggestion",
    "action",
    "reason",
    "kind",
]
_KIND_LABELS = {
    "typo": "Misspelled",
    "digits": "Wrong digits",
    "case": "Letter case",
    "unit": "Wrong unit",
    "partial": "Cut short or padded",
    "exchange": "In the wrong column",
    "swap": "Another row's value",
    "junk": "Unrelated text",
    "missing": "Missing",
    "whitespace": "Whitespace",
    "encoding": "Wrong encoding",
    "date": "Date format",
    "number": "Number format",
    "format": "Code format",
    "leading_zero": "Lost leading zero",
    "converted": "Changed by a spreadsheet",
    "variant": "Spelling variant",
    "abbreviation": "Abbreviation",
    "alias": "Another name",
    "misspelling": "Misspelled",
    "domain": "Not in the domain",
    "invalid": "Invalid identifier",
    "type": "Wrong type",
    "placeholder": "Placeholder",
    "magnitude": "Impossible size",
    "mapping": "Mapped",
    "rewrite": "Learned rewrite",
    "reference": "Unlike the reference",
    "foreign_key": "Unlike the related table",
    "temporal": "Out of sequence in time",
    "non_record": "Not a record",
    "label": "Labelled",
    "rule": "Breaks a rule",
    "classifier": "Unusual",
    "detector": "Found by a detector",
}
_MAX_REASON_LENGTH = 400  # characters


def get_kind_label(kind: str) -> str:
    return _KIND_LABELS.get(kind, kind.replace("_", " ").capitalize())


def has_suggestion(cells: Any) -> Any:
    """Return whether a cell, or each cell of a frame, has a suggestion, which may be the empty string."""
    return (cells["p_suggestion"] > 0) | (cells["action"] == "repaired")


def assign_pattern_ids(cells: pd.DataFrame) -> np.ndarray:
    """Return a pattern id per cell: equal for the same column and value change, or the same rewrite."""
    is_rewrite = cells["kind"] == "rewrite"
    keys = [
        cells["column"],
        cells["observed"].where(~is_rewrite, cells["reason"]),
        cells["suggestion"].where(~is_rewrite, ""),
        is_rewrite,
        has_suggestion(cells),
    ]
    return cells.groupby(keys, sort=False).ngroup().to_numpy()


def describe_patterns(cells: pd.DataFrame, pattern_ids: np.ndarray) -> list[dict[str, Any]]:
    """Describe each of `pattern_ids` by its first cell, its size and its confidence range."""
    cells = cells[cells["pattern"].isin(pattern_ids)]
    groups, first_cells = cells.groupby("pattern"), cells.drop_duplicates("pattern")
    first_cells = first_cells.set_axis(first_cells["pattern"].to_numpy()).assign(
        cells=groups.size(),
        values=groups["observed"].nunique(),
        lowest=groups["p_suggestion"].min(),
        highest=groups["p_suggestion"].max(),
    )
    return describe_cells(first_cells.loc[pattern_ids])


def to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert `frame` to dicts. For text columns, this is several times faster than `DataFrame.to_dict`."""
    return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1).to_pylist()


def describe_cells(cells: pd.DataFrame) -> list[dict[str, Any]]:
    return list(map(_describe_cell, to_records(cells)))


def _describe_cell(cell: dict[str, Any]) -> dict[str, Any]:
    """Add the diff segments `before` and `after` to `cell`. `after` is None without a suggestion."""
    segments = (
        diff_texts(cell["observed"], cell["suggestion"])
        if has_suggestion(cell)
        else (to_plain_segments(cell["observed"]), None)
    )
    display_texts = {
        "kind": get_kind_label(cell["kind"]),
        "reason": truncate_text(cell["reason"], _MAX_REASON_LENGTH),
    }
    return cell | display_texts | {"before": segments[0], "after": segments[1]}
