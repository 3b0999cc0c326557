"""The rules of `--keep`, which select the value of a cluster that survives in the merged table."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.table.formats import infer_value_format
from holo.table.strings import get_string_lengths, is_nonblank
from holo.table.table import Table

# Maps a column's cells and the cluster of each row to the priority of each row.
type KeepRule = Callable[[pa.Array, np.ndarray], np.ndarray]


def parse_keep_rules(text: str, table: Table, source_column: str | None) -> dict[str | None, KeepRule | None]:
    """Parse `[COLUMN=]RULE` entries that semicolons separate. The key None is the rule of all other columns.

    The default rule, `likeliest`, gives no priorities, so its value is None.
    """
    rules: dict[str | None, KeepRule | None] = {}
    for entry in filter(None, map(str.strip, text.split(";"))):
        name, has_name, rule_text = entry.partition("=")
        if has_name:
            table.get_column_index(name.strip())
        rules[name.strip() if has_name else None] = _parse_rule(
            rule_text if has_name else entry, table, source_column
        )
    return rules


def _parse_rule(text: str, table: Table, source_column: str | None) -> KeepRule | None:
    rule_name, _, argument = map(str.strip, text.partition(":"))
    match rule_name, bool(argument):
        case "likeliest", False:
            return None
        case "commonest", False:
            return _count_in_cluster
        case "longest", False:
            return lambda cells, _: get_string_lengths(pc.utf8_trim_whitespace(cells)).astype(float)
        case "newest" | "oldest", True:
            priorities = _parse_times(table, argument) * (1 if rule_name == "newest" else -1)
        case "source", True:
            priorities = _rank_sources(table, source_column, [name.strip() for name in argument.split(",")])
        case _:
            raise InputError(
                f"{text!r} is not a rule for keep. Choose likeliest, commonest, longest, newest:COLUMN, "
                "oldest:COLUMN or source:FIRST,SECOND."
            )
    return lambda *_: np.nan_to_num(priorities, nan=np.finfo(float).min)


def _count_in_cluster(cells: pa.Array, clusters: np.ndarray) -> np.ndarray:
    groups = pd.Series(clusters).groupby([clusters, cells.dictionary_encode().indices.to_numpy()])
    return groups.transform("size").to_numpy(float, copy=True)


def _parse_times(table: Table, name: str) -> np.ndarray:
    """Return the dates or numbers in the column `name`, with NaN for other cells."""
    cells = table.columns[table.get_column_index(name)]
    times = infer_value_format(cells).parse_values(cells)
    if np.isnan(times).all() and is_nonblank(cells).any():
        raise InputError(f"newest and oldest need a column of dates or numbers, and {name!r} has neither.")
    return times


def _rank_sources(table: Table, source_column: str | None, sources: list[str]) -> np.ndarray:
    """Return minus the position of each row's source in `sources`, or NaN if it is not listed."""
    if source_column is None:
        raise InputError(
            "The keep rule source needs the column that names each row's source. Add --source COLUMN."
        )
    cells = pc.utf8_trim_whitespace(table.columns[table.get_column_index(source_column)])
    if unknown_sources := set(sources).difference(cells.unique().to_pylist()):
        raise InputError(f"The source column {source_column!r} has no value {min(unknown_sources)!r}.")
    return (
        -pc.index_in(cells, pa.array(sources, cells.type)).cast(pa.float64()).to_numpy(zero_copy_only=False)
    )
