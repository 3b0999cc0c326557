"""Build report.html for a cleaned table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from holo.cleaning.corruption import Realizer
from holo.cleaning.result import CleaningResult
from holo.normalization.characters import WHITESPACE_KIND
from holo.report.charts import compute_graph_layouts, compute_probability_histogram
from holo.report.page import Report, render_report
from holo.report.patterns import CELL_RESULT_COLUMNS, assign_pattern_ids, describe_patterns, get_kind_label
from holo.rules.report import iterate_dependency_edges, parse_rule_entries
from holo.table.table import Table

_MAX_EXAMPLE_ROWS = 3  # per error pattern
_MAX_CONTEXT_COLUMNS = 12  # per example row


@dataclass(frozen=True)
class CleaningReportData:
    title: str
    table: Table  # the input, before repairs
    key_columns: Sequence[str]
    ignored_columns: Sequence[str]
    cells: pd.DataFrame  # as in cells.csv
    counts: Mapping[str, int]
    rules_text: str  # as in rules.txt
    rewrites: pd.DataFrame  # as in rewrites.csv
    trust: pd.DataFrame  # [sources, attributes] accuracy
    min_confidence: float | None  # None with decision.flag_only
    method: str
    notes: Sequence[str]


def report_cleaning_result(result: CleaningResult, title: str = "Cleaned table") -> Report:
    checkpoint, decision = result.checkpoint, result.checkpoint.settings.decision
    return render_cleaning_report(
        CleaningReportData(
            title=title,
            table=result.source.table,
            key_columns=checkpoint.column_options.key_columns,
            ignored_columns=checkpoint.column_options.ignored_columns,
            cells=result.cells,
            counts=result.counts,
            rules_text=checkpoint.rules_text,
            rewrites=Realizer(checkpoint).rewrites,
            trust=checkpoint.source_accuracy,
            min_confidence=None if decision.flag_only else decision.min_confidence,
            method=checkpoint.settings.method.name,
            notes=result.notes,
        )
    )


def render_cleaning_report(data: CleaningReportData) -> Report:
    cells = data.cells[CELL_RESULT_COLUMNS].assign(pattern=assign_pattern_ids(data.cells))
    is_repaired = (cells["action"] == "repaired").to_numpy()
    rules = parse_rule_entries(data.rules_text, data.table.column_names)
    kind_labels = cells["kind"].map({kind: get_kind_label(kind) for kind in cells["kind"].unique()})
    trimmed_counts = cells["column"][is_repaired & (cells["kind"] == WHITESPACE_KIND)].value_counts()
    columns = [
        column | {"trimmed": int(trimmed_counts.get(column["name"], 0))}
        for column in _count_cells_by_group(cells["column"], kind_labels, is_repaired)
    ]
    base_context = {
        "result": data,
        "columns": sorted(columns, key=lambda column: column["trimmed"] - column["cells"]),
        "kinds": _count_cells_by_group(kind_labels, cells["column"], is_repaired),
        "rows_touched": cells["row"].nunique(),
        "expected_wrong": float((1 - cells["p_suggestion"][is_repaired]).sum()),
        "spread": compute_probability_histogram(cells["p_suggestion"].to_numpy(), is_repaired),
        "rules": rules,
        "drawings": compute_graph_layouts(iterate_dependency_edges(rules)),
    }
    repaired_cells, flagged_cells = cells[is_repaired], cells[~is_repaired]

    def build_context(max_patterns: int) -> dict[str, Any]:
        return base_context | {
            "repairs": _list_patterns(data, repaired_cells, max_patterns),
            "flags": _list_patterns(data, flagged_cells, max_patterns),
        }

    return render_report("cleaning.html", build_context)


def _count_cells_by_group(
    groups: pd.Series, subgroups: pd.Series, is_repaired: np.ndarray
) -> list[dict[str, Any]]:
    """Count the cells, repairs and subgroups of each group, largest group first. Arguments are [cells]."""
    subgroup_counts = subgroups.groupby(groups).value_counts()
    totals = pd.Series(is_repaired, groups.index).groupby(groups).agg(["size", "sum"])
    totals = totals.sort_values("size", ascending=False, kind="stable")
    return [
        {
            "name": name,
            "cells": int(cell_count),
            "repaired": int(repair_count),
            "parts": list(subgroup_counts[name].items()),
        }
        for name, cell_count, repair_count in totals.itertuples()
    ]


def _list_patterns(data: CleaningReportData, cells: pd.DataFrame, max_patterns: int) -> dict[str, Any]:
    """Describe the largest patterns with example rows. Half of `max_patterns` is split evenly by column."""
    if cells.empty:
        return {"cells": 0}
    sizes = cells.groupby("pattern").agg(size=("row", "size"), column=("column", "first"))
    sizes = sizes.sort_values("size", ascending=False, kind="stable")
    is_reserved = sizes.groupby("column").cumcount() < max_patterns // 2 // sizes["column"].nunique()
    pattern_ids = sizes.index[is_reserved].append(sizes.index[~is_reserved])[:max_patterns]
    patterns = describe_patterns(cells, sizes.index[sizes.index.isin(pattern_ids)].to_numpy())
    examples = cells[cells["pattern"].isin(pattern_ids)].groupby("pattern").head(_MAX_EXAMPLE_ROWS)
    rows = examples["row"].to_numpy()
    context_names = {name: _select_context_columns(data, name) for name in sizes["column"].unique()}
    texts = {
        name: data.table.get_column(name).take(rows).to_pylist()
        for name in set().union(*context_names.values())
    }
    example_indices = examples.groupby("pattern").indices
    for pattern in patterns:
        names = pattern["names"] = context_names[pattern["column"]]
        pattern["rows"] = [
            (rows[index], [texts[name][index] for name in names])
            for index in example_indices[pattern["pattern"]]
        ]
    return {"patterns": patterns, "count": len(sizes), "cells": len(cells), "columns": list(context_names)}


def _select_context_columns(data: CleaningReportData, column: str) -> list[str]:
    """Return `column`, the key columns and the columns nearest to `column`, in table order."""
    names = [name for name in data.table.column_names if name not in data.ignored_columns]
    column_index = names.index(column)
    ranked_indices = sorted(
        range(len(names)), key=lambda index: (names[index] not in data.key_columns, abs(index - column_index))
    )
    return [names[index] for index in sorted({column_index, *ranked_indices[:_MAX_CONTEXT_COLUMNS]})]
