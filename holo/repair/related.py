"""A foreign key as part of a cleaning model: its parent's keys, and the parent columns that are evidence."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.discovery.histories import combine_value_ids
from holo.repair.constraint_hyperparameters import KeyRepairHyperparameters
from holo.repair.similar_keys import KEY_SEPARATOR
from holo.rules.constraints import InclusionDependency
from holo.rules.inclusion import ORPHAN, find_parent_rows
from holo.rules.parser import parse_constraint
from holo.rules.violations import evaluate_conditions
from holo.table.chunked_table import ChunkedTable, TextChunk
from holo.table.dtypes import TEXT_TYPE
from holo.table.strings import is_nonblank
from holo.table.table import Table

_KEY_COLUMN = ""  # stands for the whole key among the parent's columns; no column has an empty name


@dataclass(frozen=True)
class ParentEvidence:
    """A column of the table that one column of the parent predicts."""

    column: str
    parent_column: str
    accuracy: float
    # The parent's values, and the value of `column` that each predicts. Both are empty if `column` is a copy.
    parent_values: np.ndarray
    predicted_values: np.ndarray

    @property
    def is_copy(self) -> bool:
        return not len(self.parent_values)

    def predict_values(self, parent_cells: np.ndarray) -> np.ndarray:
        """Return the prediction for each of `parent_cells`, or the empty text."""
        if self.is_copy:
            return parent_cells
        return np.append(self.predicted_values, "")[
            pd.Index(self.parent_values, object).get_indexer(parent_cells)
        ]


@dataclass(frozen=True)
class ForeignKeyModel:
    """An inclusion dependency, with the parts of its parent table that cleaning reads."""

    rule_text: str
    parent_cells: dict[
        str, np.ndarray
    ]  # by parent column, for one referable row per key; empty if not stored
    evidence: list[ParentEvidence]
    context_columns: dict[str, str]  # by the name of each context column, the parent column that it shows

    @classmethod
    def fit(
        cls,
        dependency: InclusionDependency,
        table: ChunkedTable,
        parent: Table,
        types: Mapping[str, str],
        params: KeyRepairHyperparameters,
    ) -> Self:
        evidence, context_names = _fit_evidence(dependency, table, parent, types, params)
        key_label = " and ".join(dependency.key_columns)
        context_columns = {f"{name} of {key_label} in {dependency.parent}": name for name in context_names}
        return cls(dependency.text, {}, evidence, context_columns).with_parent(parent)

    @cached_property
    def dependency(self) -> InclusionDependency:
        return parse_constraint(self.rule_text, InclusionDependency)

    def with_parent(self, parent: Table) -> Self:
        """Return a copy that references the rows of `parent`. An evidence column that it lacks is blank."""
        dependency = self.dependency
        is_referable = evaluate_conditions(dependency.parent_conditions, parent)
        for name in dependency.parent_columns:
            is_referable &= is_nonblank(parent.get_column(name))
        rows = np.flatnonzero(is_referable)
        keys = join_key_columns(parent, dependency.parent_columns).take(rows).dictionary_encode()
        rows = rows[np.unique(keys.indices.to_numpy(), return_index=True)[1]]
        names = [
            *dependency.parent_columns,
            *self.context_columns.values(),
            *(entry.parent_column for entry in self.evidence),
        ]
        cells = {
            name: parent.get_column(name).take(rows).to_numpy(zero_copy_only=False)
            if name in parent.column_names
            else np.full(len(rows), "", object)
            for name in names
            if name != _KEY_COLUMN
        }
        return replace(self, parent_cells=cells)

    def remove_values(self, names: Collection[str]) -> Self:
        """Return a copy without the values of the table's columns `names`, or their equals in the parent."""
        is_key_removed = any(name in names for name in self.dependency.key_columns)
        evidence = [
            entry
            for entry in self.evidence
            if entry.column not in names and not (is_key_removed and entry.parent_column == _KEY_COLUMN)
        ]
        copies = {entry.parent_column for entry in self.evidence if entry.is_copy and entry.column in names}
        cells = {
            name: np.full(len(values), "", object) if name in copies else values
            for name, values in self.parent_cells.items()
        }
        return replace(self, parent_cells={} if is_key_removed else cells, evidence=evidence)

    def lookup_context_columns(self, table: Table, types: Mapping[str, str]) -> dict[str, pa.Array]:
        """Return the context columns for `table`. They are blank in a row without a parent."""
        if not (self.context_columns and self.parent_cells):
            return {}
        parent_rows = self.find_parent_rows(table, types).clip(min=-1)
        return {
            name: pa.array(np.append(self.parent_cells[parent_column], "")[parent_rows], TEXT_TYPE)
            for name, parent_column in self.context_columns.items()
        }

    def find_parent_rows(self, table: Table, types: Mapping[str, str]) -> np.ndarray:
        return find_parent_rows(replace(self.dependency, parent_conditions=()), table, self.key_table, types)

    def count_orphans(self, table: ChunkedTable, types: Mapping[str, str]) -> pd.Series:
        """Return the number of rows with each key that has no parent, in order of first occurrence."""
        if not self.parent_cells:
            return pd.Series(dtype=int)
        key_names = self.dependency.key_columns

        def select_orphan_keys(chunk: Table) -> Table:
            rows = np.flatnonzero(self.find_parent_rows(chunk, types) == ORPHAN)
            return Table((_KEY_COLUMN,), (join_key_columns(chunk, key_names).take(rows),))

        keys, counts = table.count_rows(select_orphan_keys)
        return pd.Series(counts, pd.Index(keys.columns[0].to_numpy(False), object))

    @cached_property
    def key_table(self) -> Table:
        names = self.dependency.parent_columns
        return Table(names, tuple(pa.array(self.parent_cells[name], TEXT_TYPE) for name in names))

    @cached_property
    def keys(self) -> pa.Array:
        """The key of each parent row, as one text."""
        return join_key_columns(self.key_table, self.dependency.parent_columns)

    @cached_property
    def predicted_values(self) -> list[np.ndarray]:
        """Per entry of `evidence`, the `[parent rows]` value that a referencing row should have."""
        cells = {**self.parent_cells, _KEY_COLUMN: self.keys.to_numpy(zero_copy_only=False)}
        return [entry.predict_values(cells[entry.parent_column]) for entry in self.evidence]


def _fit_evidence(
    dependency: InclusionDependency,
    table: ChunkedTable,
    parent: Table,
    types: Mapping[str, str],
    params: KeyRepairHyperparameters,
) -> tuple[list[ParentEvidence], list[str]]:
    """Return the best predictor of each column that has one, and the parent columns to use as context."""
    sample = _sample_referencing_rows(dependency, table, parent, types, params.sample_rows)
    parent_rows = find_parent_rows(dependency, sample, parent, types)
    rows = np.flatnonzero(parent_rows >= 0)[: 2 * params.sample_rows]
    if len(rows) < params.min_evidence_rows:
        return [], []
    parent_names = [name for name in parent.column_names if name not in dependency.parent_columns]
    parent_columns = {name: parent.get_column(name) for name in parent_names[: params.max_compared_columns]}
    parent_columns[_KEY_COLUMN] = join_key_columns(parent, dependency.parent_columns)
    samples = {name: column.take(parent_rows[rows]) for name, column in parent_columns.items()}
    group_ids = {name: _encode_texts(cells) for name, cells in samples.items()}
    evidence, strengths = [], dict.fromkeys(parent_columns, 0.0)
    for name in [name for name in table.column_names if name not in dependency.columns][
        : params.max_compared_columns
    ]:
        cells = sample.get_column(name).take(rows)
        value_ids = _encode_texts(cells)
        chance = _compute_agreement(np.zeros_like(value_ids), value_ids, np.arange(len(rows)), params)
        if chance >= params.max_chance_agreement:
            continue
        candidates = []
        for parent_name, ids in group_ids.items():
            # Rows with the same parent agree whatever the parent's column is, so they do not test it.
            units = np.arange(len(rows)) if parent_name == _KEY_COLUMN else parent_rows[rows]
            agreement = _compute_agreement(ids, value_ids, units, params)
            strengths[parent_name] = max(strengths[parent_name], (agreement - chance) / (1 - chance))
            is_compared = (ids | value_ids) >= 0
            equal_count = (
                pc.equal(cells, samples[parent_name]).to_numpy(zero_copy_only=False)[is_compared].sum()
            )
            copy_accuracy = equal_count / (is_compared.sum() + 1)
            for accuracy, is_copy in ((copy_accuracy, True), (agreement, False)):
                if accuracy >= chance + params.min_evidence_strength * (1 - chance):
                    # A copy, and then a parent column, also predict the rows of a parent that has no others.
                    candidates.append((is_copy, parent_name != _KEY_COLUMN, accuracy, parent_name))
        if candidates:
            is_copy, _, accuracy, parent_name = max(candidates)
            mapping = np.empty(0, object), np.empty(0, object)
            if not is_copy:
                combinations, counts = table.count_combinations([*dependency.columns, name])
                parents = find_parent_rows(dependency, combinations, parent, types)
                groups = parent_columns[parent_name].take(parents.clip(min=0))
                mapping = _find_modes(groups, combinations.get_column(name), counts * (parents >= 0))
            evidence.append(ParentEvidence(name, parent_name, float(accuracy), *mapping))
    del strengths[_KEY_COLUMN]
    context_names = sorted(strengths, key=lambda name: -strengths[name])[: params.max_context_columns]
    return evidence, [name for name in context_names if strengths[name] >= params.min_context_strength]


def _sample_referencing_rows(
    dependency: InclusionDependency, table: ChunkedTable, parent: Table, types: Mapping[str, str], size: int
) -> Table:
    """Return about `size` rows that have a parent. Sampling by parent keeps those that share one together."""
    parent_keys = parent.select_columns(dependency.all_parent_columns)

    def find_parents(chunk: TextChunk) -> np.ndarray:
        return find_parent_rows(dependency, chunk.table, parent_keys, types)

    stride = table.chunks.map_sum(lambda chunk: (find_parents(chunk) >= 0).sum()) // size + 1

    def select_rows(chunk: TextChunk) -> np.ndarray:
        parent_rows = find_parents(chunk)
        return np.flatnonzero((parent_rows >= 0) & (parent_rows % stride == 0))[: 2 * size]

    return table.collect_rows(select_rows, table.column_names)[1]


def _compute_agreement(
    groups: np.ndarray, values: np.ndarray, units: np.ndarray, params: KeyRepairHyperparameters
) -> float:
    """Return the fraction of equal values among the row pairs of one group and different `units`."""
    is_filled = (groups | values) >= 0
    groups, values, units = groups[is_filled], values[is_filled], units[is_filled]

    def count_partners(*columns: np.ndarray) -> np.ndarray:
        ids = combine_value_ids(columns)
        return np.bincount(ids)[ids]

    partner_counts = count_partners(groups) - count_partners(groups, units)
    equal_counts = count_partners(groups, values) - count_partners(groups, values, units)
    fractions = equal_counts[partner_counts > 0] / partner_counts[partner_counts > 0]
    return (
        float(fractions.sum() / (len(fractions) + 1)) if len(fractions) >= params.min_evidence_rows else 0.0
    )


def _find_modes(groups: pa.Array, values: pa.Array, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct non-blank `groups`, and the most frequent non-blank of the `values` of each."""
    pairs = pa.table({"group": groups, "value": values, "count": counts})
    pairs = pairs.filter(is_nonblank(groups) & is_nonblank(values) & (counts > 0)).to_pandas()
    totals = pairs.groupby(["group", "value"], sort=False)["count"].sum()
    modes = totals.sort_values(ascending=False, kind="stable").reset_index().drop_duplicates("group")
    return modes["group"].to_numpy(object), modes["value"].to_numpy(object)


def _encode_texts(texts: pa.Array) -> np.ndarray:
    return np.where(is_nonblank(texts), texts.dictionary_encode().indices.to_numpy().astype(np.int64), -1)


def join_key_columns(table: Table, names: tuple[str, ...]) -> pa.Array:
    return pc.binary_join_element_wise(*map(table.get_column, names), pa.scalar(KEY_SEPARATOR, TEXT_TYPE))
