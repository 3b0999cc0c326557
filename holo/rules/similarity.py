"""Evaluate matching dependencies with the similarity join.

The join runs once, on the distinct left sides. The rule engine then counts violations within the connected
components of its result. This is the only module below `holo.joins` that imports it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from holo.array_ops import RowPairs, concatenate_pairs
from holo.errors import InputError
from holo.joins.executor import SimilarityJoin
from holo.joins.parser import format_condition, parse_condition
from holo.joins.settings import JoinSettings
from holo.rules.compiler import SlotPairs, build_slot_table
from holo.rules.constraints import MatchingDependency
from holo.rules.frames import TableReader
from holo.rules.predicates import BlankPredicate, CellReference, format_column_name
from holo.rules.rule import Rule, build_conditional_rule
from holo.rules.violations import ViolationCounter, evaluate_conditions
from holo.table.dtypes import TEXT_TYPE
from holo.table.strings import is_nonblank
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary, build_vocabulary
from holo.tensor_ops import find_sorted, pack_keys

MAX_SIMILAR_PAIRS = 20_000_000  # of distinct left sides


def parse_similarity(text: str) -> tuple[str, tuple[str, ...]]:
    """Return the canonical text of one join predicate, and the columns that it reads."""
    condition = parse_condition(text, "The similarity")
    ((predicate,),) = condition.clauses
    if predicate.measure.left != predicate.measure.right:
        raise InputError("A similarity compares a column with itself in another row, as in edit(name) <= 1.")
    if predicate.bound is None or (predicate.comparator == "=" and not predicate.is_equality):
        raise InputError(
            "A similarity needs a bound that equal texts meet, as in edit(name) <= 1 or jaccard(name) >= 0.8."
        )
    return format_condition(condition), predicate.measure.left.columns


def find_similar_pairs(similarities: Sequence[str], left: Table, right: Table | None = None) -> RowPairs:
    """Join on all `similarities`. Without `right`, return each pair of different rows of `left` once."""
    return _run_join(" and ".join(similarities), left, right)[1]


def score_similar_pairs(
    similarity: str, left: Table, right: Table
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the left row, the right row and the score of each pair that satisfies `similarity`."""
    join, pairs = _run_join(similarity, left, right)
    return *pairs, join.tables.get_scorer(join.condition.measures[0]).score_pairs(*pairs)


def _run_join(condition: str, left: Table, right: Table | None) -> tuple[SimilarityJoin, RowPairs]:
    settings = JoinSettings(max_pairs=MAX_SIMILAR_PAIRS)
    join = SimilarityJoin(left, right, parse_condition(condition), settings=settings)
    try:
        return join, concatenate_pairs(join)
    except InputError:  # its remedies are options of `holo join`
        raise InputError(
            f"`{condition}` holds for more than {MAX_SIMILAR_PAIRS:,} pairs of distinct values. "
            "Tighten its threshold, or add a column that must be equal."
        ) from None


def get_join_predicates(dependency: MatchingDependency) -> list[str]:
    """Return the left side as join predicates. Its plain columns must have equal texts."""
    return [
        *dependency.similarities,
        *(f"equal({format_column_name(name)})" for name in dependency.determinant),
    ]


def group_left_sides(
    dependency: MatchingDependency, table: Table, types: Mapping[str, str] | None = None
) -> tuple[Table, np.ndarray]:
    """Return the distinct left sides, and the index of each row's own. It is -1 if the rule skips the row."""
    left_sides = table.select_columns(
        list(dict.fromkeys([*dependency.similar_columns, *dependency.determinant]))
    )
    is_eligible = evaluate_conditions(dependency.conditions, table, types)
    for predicate in parse_condition(" and ".join(get_join_predicates(dependency))).clauses[0]:
        is_eligible &= is_nonblank(predicate.measure.left.extract_texts(table))
    rows, row_ids = np.flatnonzero(is_eligible), np.zeros(is_eligible.sum(), np.int64)
    for column in left_sides.columns:
        row_ids = pd.factorize(row_ids * len(table) + column.dictionary_encode().indices.to_numpy()[rows])[0]
    group_ids = np.full(len(table), -1)
    group_ids[rows] = row_ids
    return TableReader(table).read_columns(
        left_sides.column_names, rows[np.unique(row_ids, return_index=True)[1]]
    ), group_ids


def build_matching_counter(
    dependency: MatchingDependency, table: Table, types: Mapping[str, str], device: torch.device
) -> tuple[ViolationCounter, Tensor]:
    """Return a counter for `dependency`, and the `[rows, 3]` codes of `table` that it reads."""
    left_sides, group_ids = group_left_sides(dependency, table, types)
    group_count = len(left_sides)
    left_groups, right_groups = find_similar_pairs(get_join_predicates(dependency), left_sides)
    graph = coo_array(
        (np.ones(len(left_groups), bool), (left_groups, right_groups)), (group_count, group_count)
    )
    component_ids = np.append(connected_components(graph, directed=False)[1].astype(int), -1)[group_ids]

    def to_texts(ids: np.ndarray) -> pa.Array:
        return pa.array(ids, mask=ids < 0).cast(TEXT_TYPE).fill_null("")

    columns = (to_texts(group_ids), to_texts(component_ids), table.get_column(dependency.dependent))
    kinds = {"group": "text", "component": "text"}
    if dependency.dependent in types:
        kinds["dependent"] = types[dependency.dependent]
    vocabulary, codes = build_vocabulary(Table(("group", "component", "dependent"), columns), kinds)
    rule = build_conditional_rule([BlankPredicate(CellReference("group"), True)], ["component"], "dependent")
    group_slots = np.zeros(group_count + 1, np.int64)
    group_slots[group_ids] = build_slot_table(vocabulary, [0])[codes[:, 0]]
    slot_pairs = torch.as_tensor(group_slots[np.stack([left_groups, right_groups])], device=device)
    return _build_counter(dependency, rule, vocabulary, slot_pairs), torch.as_tensor(codes, device=device)


def _build_counter(
    dependency: MatchingDependency, rule: Rule, vocabulary: Vocabulary, slot_pairs: Tensor
) -> ViolationCounter:
    """Restrict `rule` to the rows whose groups are equal, or are one of the `[2, pairs]` `slot_pairs`."""
    pair_keys, index = (
        pack_keys(slot_pairs.amin(0), slot_pairs.amax(0)).sort().values,
        rule.columns.index("group"),
    )

    def are_similar(slots: SlotPairs) -> Tensor:
        left, right = (side[:, index].long() for side in slots)
        return (left == right) | (
            find_sorted(pair_keys, pack_keys(left.minimum(right), left.maximum(right))) >= 0
        )

    counter = ViolationCounter(rule, vocabulary, slot_pairs.device, are_similar)
    counter.rule_text = dependency.text
    return counter
