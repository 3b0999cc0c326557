"""Split the condition of a join of several tables into links, and find each link's pairs of rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Self

import numpy as np
import pandas as pd

from holo.array_ops import concatenate_pairs, pack_row_pairs
from holo.errors import InputError, suggest_name
from holo.joins.conditions import Clause, JoinCondition, JoinPredicate, Operand
from holo.joins.executor import SimilarityJoin
from holo.joins.parser import format_condition, format_measure
from holo.joins.results import SELECTION_QUERY_TABLE
from holo.joins.settings import JoinSettings, MultijoinSettings
from holo.table.table import Table

_EXAMPLE_PREDICATE = "jaccard(orders.supplier, suppliers.name) >= 0.4"


@dataclass(frozen=True)
class Link:
    """The condition between two tables. In a selection, `right_name` is the quoted literal."""

    left_name: str
    right_name: str
    condition: JoinCondition

    @property
    def operands(self) -> tuple[list[Operand], list[Operand]]:
        """The distinct operands of the left and of the right table."""
        measures = self.condition.measures
        return list(dict.fromkeys(m.left for m in measures)), list(dict.fromkeys(m.right for m in measures))


@dataclass(frozen=True)
class LinkEdges:
    """The pairs of rows that satisfy a link's condition, sorted."""

    rows: np.ndarray  # [2, edges]
    similarities: np.ndarray  # [edges], scaled from 0 for the link's worst scores to 1 for identical texts
    is_certain: np.ndarray  # [edges]: whether the pair matches without a question
    question_ids: np.ndarray  # [edges], shared by the edges that one answer decides

    @classmethod
    def from_link(cls, link: Link, left: Table, right: Table, settings: MultijoinSettings) -> Self:
        options = settings.multijoin
        join_settings = JoinSettings(seed=settings.seed, max_pairs=options.max_edges)
        join = SimilarityJoin(left, right, link.condition, None, join_settings)
        try:
            rows = np.stack(concatenate_pairs(join))
        except InputError:
            raise InputError(
                f"{format_condition(link.condition)} admits more than {options.max_edges:,} pairs. "
                "Tighten a threshold, or raise the setting multijoin.max_edges."
            ) from None
        similarities, is_identical = [], np.ones(rows.shape[1], bool)
        question_ids = np.zeros(rows.shape[1], np.int64) if options.per_value else np.arange(rows.shape[1])
        for measure in link.condition.measures:
            scorer = join.tables.get_scorer(measure)
            scores = scorer.score_pairs(*rows)
            distances = scores if measure.is_distance else 1 - scores
            max_distance = np.nanmax(distances, initial=0) or 1
            similarities.append(np.nan_to_num(1 - distances / max_distance))
            codes = scorer.texts.dictionary_encode().indices.to_numpy().astype(np.int64)
            text_codes = codes[rows[0]], codes[rows[1] + scorer.right_offset]
            is_identical &= text_codes[0] == text_codes[1]
            for side_codes in text_codes if options.per_value else ():
                question_ids = pd.factorize(pack_row_pairs(question_ids, side_codes))[0]
        is_equi_join = all(predicate.is_equality for predicate in chain(*link.condition.clauses))
        is_certain = (is_identical & (not options.ask_identical)) | is_equi_join
        return cls(rows, np.mean(similarities, 0), is_certain, question_ids)

    def find_pairs(self, left_rows: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
        """Return the edge index of each pair, or -1."""
        return pd.Index(pack_row_pairs(*self.rows)).get_indexer(pack_row_pairs(left_rows, right_rows))


def split_into_links(conditions: Iterable[JoinCondition], tables: Mapping[str, Table]) -> list[Link]:
    """Group the conjunction of `conditions` by pair of tables, and check that the links form a tree."""
    clauses_by_pair: dict[tuple[str, ...], list[Clause]] = {}
    for condition in conditions:
        for pair, clauses in _factor_condition(condition, tables, list(clauses_by_pair)).items():
            combinations = product(clauses_by_pair.get(pair, [()]), clauses)
            clauses_by_pair[pair] = [tuple(dict.fromkeys(chain(*parts))) for parts in combinations]
    links = [
        Link(left, right, JoinCondition(tuple(clauses))) for (left, right), clauses in clauses_by_pair.items()
    ]
    _check_tree(links, list(tables))
    return links


def get_link_tables(link: Link, tables: Mapping[str, Table]) -> tuple[Table, Table]:
    right = SELECTION_QUERY_TABLE if link.condition.is_selection else tables[link.right_name]
    return tables[link.left_name], right


def _factor_condition(
    condition: JoinCondition, tables: Mapping[str, Table], known_pairs: list[tuple[str, ...]]
) -> dict[tuple[str, ...], list[Clause]]:
    """Write `condition` as a conjunction of one disjunction per pair of tables."""
    factored_clauses = []
    for clause in condition.clauses:
        predicates_by_pair: dict[tuple[str, ...], Clause] = {}
        for predicate in clause:
            pair = _resolve_tables(predicate, tables)
            if pair[::-1] in known_pairs or not predicate.measure.left.columns:
                pair, predicate = pair[::-1], predicate.mirrored
            known_pairs.append(pair)
            predicates_by_pair[pair] = (*predicates_by_pair.get(pair, ()), predicate)
        factored_clauses.append(predicates_by_pair)
    pairs = list(dict.fromkeys(chain(*factored_clauses)))
    combinations = dict.fromkeys(tuple(parts.get(pair, ()) for pair in pairs) for parts in factored_clauses)
    factors = [list(dict.fromkeys(alternatives)) for alternatives in zip(*combinations, strict=True)]
    if len(combinations) != np.prod(list(map(len, factors))) or any(() in factor for factor in factors):
        raise InputError(
            "The condition has an 'or' between different pairs of tables. "
            "Put each 'or' in parentheses, between predicates on the same two tables."
        )
    return dict(zip(pairs, factors, strict=True))


def _resolve_tables(predicate: JoinPredicate, tables: Mapping[str, Table]) -> tuple[str, ...]:
    """Return the table name, or the quoted literal, of each operand of `predicate`."""
    measure, names = predicate.measure, []
    for operand in (measure.left, measure.right):
        if operand.columns and not operand.table:
            raise InputError(
                f"{format_measure(measure)} must name each column's table, as in {_EXAMPLE_PREDICATE}."
            )
        if operand.columns and operand.table not in tables:
            raise InputError(f"There is no table {operand.table!r}. {suggest_name(operand.table, tables)}")
        for name in operand.columns:
            if name not in (column_names := tables[operand.table].column_names):
                raise InputError(
                    f"The table {operand.table!r} has no column {name!r}. {suggest_name(name, column_names)}"
                )
        names.append(operand.table or repr(operand.literal))
    if names[0] == names[1]:
        raise InputError(
            f"{format_measure(measure)} compares the table {names[0]!r} with itself. "
            "For a self-join, give the table twice under different names."
        )
    return tuple(names)


def _check_tree(links: Sequence[Link], names: Sequence[str]) -> None:
    components = {name: {name} for name in names}
    for link in (link for link in links if not link.condition.is_selection):
        if link.right_name in components[link.left_name]:
            raise InputError(
                f"The condition between {link.left_name!r} and {link.right_name!r} closes a cycle of tables. "
                "Remove it, and filter the result by it instead."
            )
        merged = components[link.left_name] | components[link.right_name]
        components |= dict.fromkeys(merged, merged)
    if unlinked_names := [name for name in names if name not in components[names[0]]]:
        raise InputError(
            f"No condition connects the table {unlinked_names[0]!r} to {names[0]!r}. "
            f"Add one like {_EXAMPLE_PREDICATE}."
        )
