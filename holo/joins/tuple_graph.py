"""The tuple-level graph of a join of several tables, and the selection of the edges to ask about.

This follows CDB (Li et al., SIGMOD 2017). A vertex is a row, and an edge is a pair of rows that satisfies the
condition between their tables. A candidate has one row of each table and one edge of each link. It is a
result if all its edges match. The links form a tree, so every sum or maximum over the candidates is computed
by message passing, without listing them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from holo.array_ops import FILTER_TOLERANCE, compute_segment_ids, concatenate_ranges, split_by_size

_RESULT_BATCH_SIZE = 50_000
# A round takes edges of lower priority until it has this fraction of the open ones, which saves many rounds.
_MIN_ROUND_FRACTION = 0.2


@dataclass(frozen=True)
class TupleGraph:
    row_counts: tuple[int, ...]  # by table
    link_tables: tuple[tuple[int, int], ...]  # by link, the indices of its left and its right table
    link_indices: np.ndarray  # [edges], sorted
    rows: np.ndarray  # [2, edges]: the left and the right row

    def __len__(self) -> int:
        return len(self.link_indices)

    @cached_property
    def link_slices(self) -> list[slice]:
        bounds = np.searchsorted(self.link_indices, np.arange(len(self.link_tables) + 1))
        return [slice(*bound_pair) for bound_pair in pairwise(bounds)]

    @cached_property
    def bundle_ids(self) -> np.ndarray:
        """`[2, edges]` ids, shared by the edges of one link at one row. Both ends use one id range."""
        sizes = np.array([[self.row_counts[table] for table in tables] for tables in self.link_tables])
        offsets = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)
        return self.rows + offsets[self.link_indices].T

    def select_edges(self, selection: np.ndarray) -> Self:
        return replace(self, link_indices=self.link_indices[selection], rows=self.rows[:, selection])

    def reduce_bundles(self, values: np.ndarray, operator: np.ufunc = np.add) -> np.ndarray:
        """Reduce `values`, `[edges]` or `[2, edges]`, over the bundle at each end of each edge."""
        totals = np.full(self.bundle_ids.max(initial=0) + 1, _get_identity(operator))
        operator.at(totals, self.bundle_ids.ravel(), np.broadcast_to(values, self.rows.shape).ravel())
        return totals[self.bundle_ids]

    def pass_messages(
        self, values: np.ndarray, combine: np.ufunc, reduce: np.ufunc, end_weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Aggregate the partial candidates beyond each end of each edge, `[2, edges]`.

        `combine` joins the `values` of the edges of one partial candidate, and `reduce` joins alternatives.
        `end_weights`, `[2, edges]`, scale what an edge receives from each end before it passes it on.
        """

        @cache
        def compute_message(link: int, end: int) -> np.ndarray:
            edges, far_values = self.link_slices[link], gather_end(link, 1 - end)
            if end_weights is not None:
                far_values = far_values * end_weights[1 - end, edges]
            message = np.full(self.row_counts[self.link_tables[link][end]], _get_identity(reduce))
            reduce.at(message, self.rows[end, edges], combine(values[edges], far_values))
            return message

        @cache
        def gather_end(link: int, end: int) -> np.ndarray:
            table, rows = self.link_tables[link][end], self.rows[end, self.link_slices[link]]
            totals = np.full(len(rows), _get_identity(combine))
            for other_link, tables in enumerate(self.link_tables):
                if other_link != link and table in tables:
                    totals = combine(totals, compute_message(other_link, tables.index(table))[rows])
            return totals

        links = range(len(self.link_tables))
        return np.stack([np.concatenate([gather_end(link, end) for link in links]) for end in (0, 1)])

    def sum_candidates(self, weights: np.ndarray) -> np.ndarray:
        """Sum the product of the edges' `weights` over the candidates through each edge, `[edges]`.

        A mask gives the number of candidates within it, and probabilities the expected number of results.
        """
        return weights * self.pass_messages(weights.astype(float), np.multiply, np.add).prod(0)

    def sum_all_candidates(self, weights: np.ndarray) -> float:
        return float(self.sum_candidates(weights)[self.link_slices[0]].sum())

    def iterate_candidates(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of candidates as rows, `[tables, candidates]`, and edges, `[links, candidates]`.

        They are sorted by the row of the first table. There is at least one batch.
        """
        counts = self.sum_candidates(np.ones(len(self), bool))
        steps, bound_tables = [], [0]
        for table in bound_tables:  # breadth first; the list grows
            for link, tables in enumerate(self.link_tables):
                if table in tables and (far_table := sum(tables) - table) not in bound_tables:
                    end, edges = (
                        tables.index(table),
                        np.flatnonzero((self.link_indices == link) & (counts > 0)),
                    )
                    edges = edges[np.lexsort([self.rows[1 - end, edges], self.rows[end, edges]])]
                    steps.append((link, end, edges, self.rows[end, edges]))
                    bound_tables.append(far_table)
        _, _, first_edges, first_rows = steps[0]
        root_counts = np.bincount(first_rows, counts[first_edges]).astype(np.int64)
        root_rows = np.flatnonzero(root_counts)
        for batch in list(split_by_size(root_counts[root_rows], _RESULT_BATCH_SIZE)) or [slice(0)]:
            rows = np.tile(root_rows[batch], (len(self.row_counts), 1))
            candidate_edges = np.zeros((len(self.link_tables), rows.shape[1]), np.int64)
            for link, end, edges, near_rows in steps:
                starts, stops = (
                    np.searchsorted(near_rows, rows[self.link_tables[link][end]], side)
                    for side in ("left", "right")
                )
                parents = compute_segment_ids(stops - starts)
                rows, candidate_edges = rows[:, parents], candidate_edges[:, parents]
                candidate_edges[link] = edges[concatenate_ranges(starts, stops - starts)]
                rows[self.link_tables[link][1 - end]] = self.rows[1 - end, candidate_edges[link]]
            yield rows, candidate_edges


def select_questions(
    graph: TupleGraph, probabilities: np.ndarray, is_open: np.ndarray, max_count: int
) -> np.ndarray:
    """Return the indices of up to `max_count` open edges to ask about in one round, most useful first.

    Every edge of `graph` must be in a candidate, and be either open or a known match. No two selected edges
    are in one candidate, so no answer can make another question of the round unnecessary.
    """
    order = np.argsort(-compute_expected_pruning(graph, probabilities, is_open), kind="stable")
    priorities, tiers = -order.argsort().astype(float), [order[:0]]
    is_eligible, is_selected = is_open, np.zeros(len(graph), bool)
    while is_eligible.any() and is_selected.sum() < min(_MIN_ROUND_FRACTION * is_open.sum(), max_count):
        eligible_priorities = np.where(is_eligible, priorities, -np.inf)
        is_top = eligible_priorities > graph.pass_messages(eligible_priorities, np.maximum, np.maximum).max(0)
        tiers.append(order[is_top[order]])
        is_selected |= is_top
        has_conflict = graph.pass_messages(is_selected.astype(float), np.maximum, np.maximum).max(0) > 0
        is_eligible = is_open & ~is_selected & ~has_conflict
    return np.concatenate(tiers)[:max_count]


def compute_expected_pruning(graph: TupleGraph, probabilities: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    """Return the expected number of questions that asking about each edge saves, `[edges]`.

    If no edge of a bundle matches, its row is in no result, and the row's edges in other links need no
    question. Neither do the edges beyond them, of which each edge of a bundle accounts for an equal fraction.
    """
    degrees = graph.reduce_bundles(np.ones(len(graph)))
    dependent_counts = graph.pass_messages(is_open.astype(float), np.add, np.add, 1 / degrees)
    cut_probabilities = graph.reduce_bundles(1 - probabilities, np.multiply)
    return (cut_probabilities * dependent_counts / degrees).sum(0)


def score_best_candidates(graph: TupleGraph, probabilities: np.ndarray) -> np.ndarray:
    """Return the log probability of the most probable candidate through each edge, `[edges]`."""
    log_probabilities = np.log(probabilities.clip(np.finfo(float).tiny))
    return log_probabilities + graph.pass_messages(log_probabilities, np.add, np.maximum).sum(0)


def select_probable_edges(
    graph: TupleGraph, probabilities: np.ndarray, is_open: np.ndarray, max_open_count: int, tolerance: float
) -> np.ndarray:
    """Return the indices of the edges of the most probable candidates.

    These have `max_open_count` open edges, apart from ties. They have fewer if the other candidates are
    expected to contain at most `tolerance` results.
    """
    scores = score_best_candidates(graph, probabilities)
    order = np.flatnonzero(is_open)[np.argsort(scores[is_open], kind="stable")]
    skipped_count = np.searchsorted(graph.sum_candidates(probabilities)[order].cumsum(), tolerance)
    order = order[max(skipped_count, len(order) - max_open_count) :]
    return np.flatnonzero(scores >= scores[order[0]] - FILTER_TOLERANCE) if len(order) else order


def _get_identity(operator: np.ufunc) -> float:
    return -np.inf if operator is np.maximum else float(operator.identity)
