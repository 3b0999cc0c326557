"""Resolve foreign keys: find the parent row that each row references, and the rows that have none."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.rules.compiler import compute_value_keys
from holo.rules.constraints import InclusionDependency
from holo.rules.frames import TableReader
from holo.rules.violations import evaluate_conditions
from holo.table.formats import FORMAT_SAMPLE_SIZE, ValueFormat, infer_value_format
from holo.table.strings import is_nonblank
from holo.table.table import Table

ORPHAN = -1  # in place of a parent row: no parent has the row's key
EXEMPT = -2  # in place of a parent row: the key has a blank, or the row does not meet the conditions


def find_orphan_rows(
    dependency: InclusionDependency, table: TableReader, parent: TableReader, types: Mapping[str, str]
) -> np.ndarray:
    """Return the rows of `table` that violate `dependency`. Integers are compared without conversion."""
    name = dependency.key_columns[0]
    if not (
        dependency.key_columns[1:] or dependency.conditions or dependency.parent_conditions or name in types
    ):
        keys, parent_keys = table.read_integers(name), parent.read_integers(dependency.parent_columns[0])
        if keys is not None and parent_keys is not None:
            is_orphan = pc.and_not(keys.is_valid(), pc.is_in(keys, parent_keys))
            return np.flatnonzero(is_orphan.to_numpy(zero_copy_only=False))
    tables = table.read_columns(dependency.columns), parent.read_columns(dependency.all_parent_columns)
    return np.flatnonzero(find_parent_rows(dependency, *tables, types) == ORPHAN)


def find_parent_rows(
    dependency: InclusionDependency, table: Table, parent: Table, types: Mapping[str, str] | None = None
) -> np.ndarray:
    """Return, for each row of `table`, the first row of `parent` with its key, or `ORPHAN` or `EXEMPT`."""
    keys = list(map(table.get_column, dependency.key_columns))
    parent_keys = list(map(parent.get_column, dependency.parent_columns))
    eligible_rows = np.flatnonzero(evaluate_conditions(dependency.parent_conditions, parent))
    if dependency.parent_conditions:
        parent_keys = [column.take(eligible_rows) for column in parent_keys]
    kinds = [(types or {}).get(name) for name in dependency.key_columns]
    parent_rows = match_keys(keys, parent_keys, kinds)
    if dependency.parent_conditions:
        parent_rows[parent_rows >= 0] = eligible_rows[parent_rows[parent_rows >= 0]]
    if dependency.conditions:
        parent_rows[~evaluate_conditions(dependency.conditions, table, types)] = EXEMPT
    return parent_rows


def match_keys(
    keys: Sequence[pa.Array], parent_keys: Sequence[pa.Array], kinds: Sequence[str | None]
) -> np.ndarray:
    """Return, for each row of `keys`, an equal row of `parent_keys`, or `ORPHAN` or `EXEMPT`.

    `kinds` has the explicit type of each column of `keys`, or None.
    """
    if len(keys) > 1:
        return _match_by_value(keys, parent_keys, kinds)
    # Nearly all keys match as text, which needs no parsing.
    parent_rows = _find_indices(keys[0], parent_keys[0])
    if len(blank_parents := np.flatnonzero(~is_nonblank(parent_keys[0]))):
        parent_rows[np.isin(parent_rows, blank_parents)] = EXEMPT
    if len(unmatched_rows := np.flatnonzero(parent_rows == ORPHAN)):
        unmatched_keys = keys[0].take(unmatched_rows)
        parent_rows[unmatched_rows] = np.where(is_nonblank(unmatched_keys), ORPHAN, EXEMPT)
        if (parent_rows[unmatched_rows] == ORPHAN).any() and (
            formats := _infer_common_formats(keys[0], parent_keys[0], kinds[0])
        ):
            parent_rows[unmatched_rows] = _match_by_value([unmatched_keys], parent_keys, kinds, formats)
    return parent_rows


def _find_indices(values: pa.Array, targets: pa.Array) -> np.ndarray:
    return pc.index_in(values, targets).fill_null(ORPHAN).to_numpy(zero_copy_only=False, writable=True)


def _match_by_value(
    keys: Sequence[pa.Array],
    parent_keys: Sequence[pa.Array],
    kinds: Sequence[str | None],
    known_formats: Sequence[ValueFormat] = (),
) -> np.ndarray:
    row_count = len(keys[0])
    row_ids, has_blank = np.zeros(row_count + len(parent_keys[0]), np.int64), np.zeros(row_count, bool)
    for column, parent_column, kind in zip(keys, parent_keys, kinds, strict=True):
        formats = known_formats or _infer_common_formats(column, parent_column, kind) or [ValueFormat()] * 2
        sides = column.dictionary_encode(), parent_column.dictionary_encode()
        value_keys = compute_value_keys([side.dictionary for side in sides], formats)
        ids = np.concatenate(
            [ids[side.indices.to_numpy()] for ids, side in zip(value_keys, sides, strict=True)]
        )
        row_ids = pd.factorize(row_ids * len(row_ids) + ids)[0]
        has_blank |= ~is_nonblank(sides[0].dictionary)[sides[0].indices.to_numpy()]
    parent_rows = _find_indices(pa.array(row_ids[:row_count]), pa.array(row_ids[row_count:]))
    return np.where(has_blank, EXEMPT, parent_rows)


def _infer_common_formats(column: pa.Array, parent_column: pa.Array, kind: str | None) -> list[ValueFormat]:
    """Return the formats of both columns if both hold numbers or both hold dates, or else nothing."""
    value_format = _infer_sampled_format(column, kind)
    if value_format.kind == "text":
        return []
    parent_format = _infer_sampled_format(parent_column, kind and value_format.kind)
    if parent_format.kind != value_format.kind:
        return []
    # Dates that read both ways must not be read in a different order than those of the other table.
    if parent_format.is_order_ambiguous:
        return [value_format] * 2
    return [parent_format if value_format.is_order_ambiguous and not kind else value_format, parent_format]


def _infer_sampled_format(column: pa.Array, kind: str | None) -> ValueFormat:
    """Infer the format from evenly spaced cells, which avoids hashing the whole column."""
    stride = len(column) // (4 * FORMAT_SAMPLE_SIZE) + 1
    return infer_value_format(column.take(np.arange(0, len(column), stride)), kind)
