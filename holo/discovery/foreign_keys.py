"""Discover inclusion dependencies: the columns of a table that reference a key of a related table.

Inclusion alone is weak evidence for small numbers, since any numbering contains them. Those also need
matching names, or values that spread over the key like a random sample (Zhang et al., VLDB 2010).
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.discovery.constraint_hyperparameters import ForeignKeyHyperparameters
from holo.discovery.histories import combine_value_ids
from holo.discovery.profile import MinedRule
from holo.rules.constraints import InclusionDependency
from holo.rules.inclusion import EXEMPT, ORPHAN, find_parent_rows
from holo.rules.predicates import (
    CellReference,
    ComparisonPredicate,
    MembershipPredicate,
    Predicate,
    TextLiteral,
    format_column_name,
)
from holo.rules.related import RelatedTables
from holo.rules.rule import RuleSet
from holo.table.chunked_table import ChunkedTable, TextChunk
from holo.table.formats import ValueFormat, infer_value_format
from holo.table.partitions import SumTuple
from holo.table.strings import is_nonblank
from holo.table.table import Table

_KEY_SUFFIXES = frozenset(("id", "key", "code", "no", "nr", "num", "number", "ref", "fk"))
_MIN_ABBREVIATION_LENGTH = 3
_KS_CRITICAL_VALUE = 1.36  # times 1 / sqrt(n), at the 5% level
_MAX_END_GAPS = 5  # mean gaps between sampled keys; a random sample leaves more at one end with P < 1%


@dataclass(frozen=True)
class _Column:
    name: str
    cells: pa.Array
    kind: str | None = None  # the explicit type

    @cached_property
    def _encoded(self) -> tuple[pa.Array, np.ndarray]:
        is_filled = is_nonblank(self.cells)
        encoded = self.cells.filter(is_filled).dictionary_encode()
        ids = np.full(len(self.cells), -1)
        ids[is_filled] = encoded.indices.to_numpy()
        return encoded.dictionary, ids

    @property
    def values(self) -> pa.Array:
        """The distinct non-blank texts."""
        return self._encoded[0]

    @property
    def ids(self) -> np.ndarray:
        """The index of each cell in `values`, or -1."""
        return self._encoded[1]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.ids[self.ids >= 0])

    @cached_property
    def value_format(self) -> ValueFormat:
        return infer_value_format(self.values, self.kind)

    @cached_property
    def numbers(self) -> np.ndarray:
        is_text = self.value_format.kind == "text"
        return np.full(len(self.values), np.nan) if is_text else self.value_format.parse_values(self.values)

    @cached_property
    def sorted_numbers(self) -> np.ndarray:
        return np.unique(self.numbers[np.isfinite(self.numbers)])

    @property
    def is_measurement(self) -> bool:
        return self.value_format.kind == "number" and 2 * (self.numbers % 1 > 0).sum() > len(self.numbers)


@dataclass(frozen=True)
class _ColumnPair:
    """A column, and a column of the related table `parent` that has some of its values."""

    column: _Column
    parent: str
    parent_column: _Column
    is_included: np.ndarray  # [distinct values of `column`]
    params: ForeignKeyHyperparameters

    @cached_property
    def is_mostly_included(self) -> bool:
        """Whether most rows are included, also without the commonest value, which may be a default."""
        counts = self.column.counts
        other_counts = counts * (np.arange(len(counts)) != counts.argmax())
        return all(
            weights[self.is_included].sum() >= self.params.min_inclusion * weights.sum()
            for weights in (counts, other_counts)
        )

    @cached_property
    def has_name_evidence(self) -> bool:
        """Whether the column is named like the parent's column, or after the parent table."""
        tokens, key_tokens = _split_name(self.column.name), _split_name(self.parent_column.name)
        if "".join(tokens) == "".join(key_tokens):
            # Two tables that number their own rows both have a unique `id`.
            is_unique = len(self.column.values) >= self.params.min_unique_fraction * self.column.counts.sum()
            return not (is_unique and _KEY_SUFFIXES.issuperset(tokens))
        stem = next(
            (token for token in reversed(tokens) if token not in {*_KEY_SUFFIXES, *key_tokens[-1:]}), ""
        )
        stem = re.sub("(?:y|id)$", "", stem)  # as in category, and customerid
        parent_tokens = [*_split_name(self.parent)[-1:], *key_tokens[:-1]]
        return len(stem) >= _MIN_ABBREVIATION_LENGTH and any(
            token.startswith(stem) for token in parent_tokens
        )

    @cached_property
    def is_distinctive(self) -> bool:
        """Whether the parent's values would not include those of another column by chance."""
        numbers, params = self.parent_column.sorted_numbers, self.params
        if not len(numbers):
            return True
        return bool(
            self.parent_column.value_format.kind == "number"
            and np.median(np.abs(numbers)) >= params.min_code_magnitude
            and len(numbers) <= params.max_code_density * np.ptp(numbers)
        )

    @cached_property
    def is_spread(self) -> bool:
        """Whether the included numbers look like a random sample of the parent's, drawn with replacement."""
        keys, params = self.parent_column.sorted_numbers, self.params
        quantiles = (np.unique(keys.searchsorted(self.column.numbers[self.is_included])) + 0.5) / len(keys)
        count = len(quantiles)
        if count < params.min_spread_values or count >= params.min_unique_fraction * self.column.counts.sum():
            return False
        distance = np.abs(quantiles - (np.arange(count) + 0.5) / count).max()
        sampling_noise = _KS_CRITICAL_VALUE * np.sqrt(max(1 / count - 1 / len(keys), 0))
        # A quantity exceeds the key's range, whereas mistyped and deleted keys are few.
        return bool(
            distance <= params.max_spread_distance + sampling_noise
            and max(quantiles[0], 1 - quantiles[-1]) <= _MAX_END_GAPS / count
            and self.column.counts[~self.is_included].sum()
            <= params.max_condition_noise * self.column.counts.sum()
        )

    @property
    def is_plausible(self) -> bool:
        has_enough_values = self.is_included.sum() >= self.params.min_value_count
        return self.has_name_evidence or (has_enough_values and (self.is_distinctive or self.is_spread))

    @property
    def rank(self) -> tuple[bool, int, float]:
        """Higher for the better of two keys that include one column."""
        included_count = int(self.is_included.sum())
        return self.has_name_evidence, included_count, included_count / len(self.parent_column.values)


def find_new_foreign_keys(
    table: Table | ChunkedTable,
    related: RelatedTables,
    user_rules: RuleSet,
    types: Mapping[str, str],
    params: ForeignKeyHyperparameters,
) -> tuple[list[MinedRule], list[str]]:
    """Return the foreign keys on columns that `user_rules` give none, and a note per table without any."""
    given_keys = [rule for rule in user_rules.constraints if isinstance(rule, InclusionDependency)]
    given_columns = {name for dependency in given_keys for name in dependency.key_columns}
    mined_rules, referenced_names = [], {dependency.parent for dependency in given_keys}
    for dependency, support, orphan_count in find_foreign_keys(table, related, types, params):
        if not given_columns.issuperset(dependency.key_columns):
            mined_rules.append(MinedRule(dependency, "inclusion", support, orphan_count))
            referenced_names.add(dependency.parent)
    return mined_rules, [
        f"No foreign key to {name} was found. "
        f"State one as a rule: COLUMN references {format_column_name(name)}.KEY"
        for name in related.names
        if name not in referenced_names
    ]


def find_foreign_keys(
    table: Table | ChunkedTable,
    related: RelatedTables,
    types: Mapping[str, str],
    params: ForeignKeyHyperparameters,
) -> list[tuple[InclusionDependency, int, int]]:
    """Return each inclusion dependency on a table in `related.names`, with its support and orphan count."""
    table = ChunkedTable.from_table(table)
    rows = np.random.default_rng(0).choice(len(table), min(params.sample_rows, len(table)), replace=False)
    sample = table.take_rows(np.sort(rows))
    columns = [_Column(name, sample.get_column(name), types.get(name)) for name in sample.column_names]
    columns = [column for column in columns if len(column.values) and not column.is_measurement]
    single_keys: list[tuple[_ColumnPair, tuple[Predicate, ...]]] = []
    composite_keys: list[InclusionDependency] = []
    for parent in related.names if columns else ():
        pairs = list(_pair_columns(columns, parent, related.load_table(parent), params))
        other_pairs = []
        for pair in pairs:
            if not _is_key(pair.parent_column.ids, params):
                other_pairs += [pair] * pair.is_mostly_included
            elif condition := _find_condition(pair, columns):
                single_keys.append((pair, (condition,)))
            elif pair.is_mostly_included and pair.is_plausible:
                single_keys.append((pair, ()))
        composite_keys += _find_composite_keys(other_pairs, sample, related.load_table(parent), types, params)

    dependencies = []
    best_keys: dict[tuple[str, tuple[Predicate, ...]], _ColumnPair] = {}
    for pair, conditions in sorted(single_keys, key=lambda key: key[0].rank, reverse=True):
        best_keys.setdefault((pair.column.name, conditions), pair)
    for (_, conditions), pair in best_keys.items():
        key_columns, parent_columns = (pair.column.name,), (pair.parent_column.name,)
        dependencies.append(InclusionDependency(key_columns, pair.parent, parent_columns, conditions))
    # The first columns of a table are usually its key, and the others its attributes.
    dependencies.sort(key=lambda key: related.load_table(key.parent).get_column_index(key.parent_columns[0]))
    return list(_verify_keys([*dependencies, *composite_keys], table, related, types, params))


def _pair_columns(
    columns: Sequence[_Column], parent: str, parent_table: Table, params: ForeignKeyHyperparameters
) -> Iterator[_ColumnPair]:
    texts = pa.concat_arrays([column.values for column in columns])
    numbers = np.concatenate([column.numbers for column in columns])
    sizes = [len(column.values) for column in columns]
    kinds = np.repeat([column.value_format.kind for column in columns], sizes)
    for parent_column in map(_Column, parent_table.column_names, parent_table.columns):
        if len(parent_column.values) < 2 or parent_column.is_measurement:
            continue
        is_included = pc.is_in(texts, parent_column.values).to_numpy(zero_copy_only=False) | (
            (kinds == parent_column.value_format.kind) & np.isin(numbers, parent_column.sorted_numbers)
        )
        for column, mask in zip(columns, np.split(is_included, np.cumsum(sizes)[:-1]), strict=True):
            if mask.any():
                yield _ColumnPair(column, parent, parent_column, mask, params)


def _is_key(ids: np.ndarray, params: ForeignKeyHyperparameters) -> bool:
    """Return whether most rows have an ID, which is -1 for a blank, and few IDs repeat."""
    filled_ids = ids[ids >= 0]
    distinct_count = np.count_nonzero(np.bincount(filled_ids))
    return 2 * len(filled_ids) > len(ids) and distinct_count >= params.min_unique_fraction * len(filled_ids)


def _find_condition(pair: _ColumnPair, columns: Sequence[_Column]) -> Predicate | None:
    """Return a condition on another column that separates the rows with a parent from those without."""
    params, is_filled = pair.params, pair.column.ids >= 0
    has_parent = pair.is_included[pair.column.ids[is_filled]]
    if min(has_parent.sum(), (~has_parent).sum()) < params.min_condition_rows or not pair.is_plausible:
        return None
    for column in sorted(columns, key=lambda column: len(column.values)):
        if column is pair.column or len(column.values) > min(
            params.max_condition_values, pair.is_included.sum() - 1
        ):
            continue
        ids = column.ids[is_filled] + 1  # 0 for a blank, which meets no condition
        is_selected = 2 * np.bincount(ids, has_parent) > np.bincount(ids)
        is_selected[0] = False
        meets_condition = is_selected[ids]
        error_counts = (meets_condition & ~has_parent).sum(), (~meets_condition & has_parent).sum()
        # The condition must also account for nearly all orphans, or for nearly all of a few matches.
        if (
            error_counts[0] <= params.max_condition_noise * meets_condition.sum()
            and error_counts[1]
            <= params.max_condition_noise * min((~meets_condition).sum(), has_parent.sum())
            and 2 * error_counts[0] < (~has_parent).sum()
        ):
            cell = CellReference(column.name)
            literals = tuple(
                map(TextLiteral, sorted(column.values.take(np.flatnonzero(is_selected[1:])).to_pylist()))
            )
            return (
                MembershipPredicate(cell, literals)
                if literals[1:]
                else ComparisonPredicate(cell, "=", literals[0])
            )
    return None


def _find_composite_keys(
    pairs: Sequence[_ColumnPair],
    sample: Table,
    parent_table: Table,
    types: Mapping[str, str],
    params: ForeignKeyHyperparameters,
) -> Iterator[InclusionDependency]:
    """Yield the narrowest keys of `parent_table` that the `pairs`, none of them a key, form."""
    pairs = [pair for pair in pairs if pair.is_plausible or pair.rank[2] >= params.min_inclusion]
    pairs = sorted(pairs, key=lambda pair: pair.rank, reverse=True)[: params.max_composite_columns]
    pairs.sort(key=lambda pair: parent_table.get_column_index(pair.parent_column.name))
    for width in range(2, params.max_key_width + 1):
        best_keys: dict[tuple[str, ...], tuple[tuple[int, float], InclusionDependency]] = {}
        for parts in combinations(pairs, width):
            key_columns = tuple(pair.column.name for pair in parts)
            parent_columns = tuple(pair.parent_column.name for pair in parts)
            if (
                len({*key_columns}) == len({*parent_columns}) == width
                and any(pair.is_plausible for pair in parts)
                and _is_key(combine_value_ids([pair.parent_column.ids for pair in parts]), params)
            ):
                dependency = InclusionDependency(key_columns, parts[0].parent, parent_columns)
                parent_rows = find_parent_rows(dependency, sample, parent_table, types)
                inclusion = (parent_rows >= 0).sum() / max((parent_rows != EXEMPT).sum(), 1)
                rank = sum(pair.has_name_evidence for pair in parts), inclusion
                if inclusion >= params.min_inclusion and rank > best_keys.get(parent_columns, ((0, 0),))[0]:
                    best_keys[parent_columns] = rank, dependency
        if best_keys:
            yield max(best_keys.values(), key=lambda entry: entry[0])[1]
            return


def _verify_keys(
    dependencies: Sequence[InclusionDependency],
    table: ChunkedTable,
    related: RelatedTables,
    types: Mapping[str, str],
    params: ForeignKeyHyperparameters,
) -> Iterator[tuple[InclusionDependency, int, int]]:
    """Count on all rows. A key that selects the same parent rows as an earlier one is redundant."""
    if not dependencies:
        return
    parents = [related.load_table(key.parent).select_columns(key.all_parent_columns) for key in dependencies]

    def count_rows(chunk: TextChunk) -> SumTuple:
        """Return the `[keys]` supports and orphans, and the `[keys, keys]` rows that have the same parent."""
        rows = np.stack(
            [
                find_parent_rows(key, chunk.table, parent, types)
                for key, parent in zip(dependencies, parents, strict=True)
            ]
        )
        shared_counts = np.stack([((rows == own_rows) & (own_rows >= 0)).sum(1) for own_rows in rows])
        return SumTuple([(rows != EXEMPT).sum(1), (rows == ORPHAN).sum(1), shared_counts])

    supports, orphan_counts, shared_counts = table.chunks.map_sum(count_rows)
    accepted: list[int] = []
    for index, (dependency, counts) in enumerate(zip(dependencies, shared_counts, strict=True)):
        if counts[index] and not any(
            dependencies[other].parent == dependency.parent
            and counts[other] / counts[index] >= params.min_copy_agreement
            for other in accepted
        ):
            accepted.append(index)
            yield replace(dependency, is_learned=True), int(supports[index]), int(orphan_counts[index])


def _split_name(name: str) -> list[str]:
    """Return the lowercase words of a name such as `customer_id` or `CustomerID`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
