"""In-memory execution of a similarity join as a stream of row pairs, with optional top-k ranking."""

import os
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import chain

import numpy as np
import pandas as pd

from holo.array_ops import RowPairs, concatenate_pairs, pack_row_pairs, rank_within_runs, split_by_size
from holo.errors import InputError
from holo.joins.conditions import Clause, JoinCondition, JoinPredicate, Measure
from holo.joins.indexes import FullScan
from holo.joins.planner import ENTRY_BATCH_SIZE, ClausePlan, JoinPlan, JoinPlanner, sample_indices
from holo.joins.scores import JoinTables
from holo.joins.settings import JoinSettings
from holo.progress import StageTracker
from holo.table.table import Table

_TOP_K_DISTANCE_BOUNDS = (1, 2, 3)  # thresholds that a top-k search tries before a full scan
_TOP_K_SIMILARITY_BOUNDS = (0.85, 0.7, 0.5)  # the same for similarities
_MAX_THREADS = 8
_ROWS_PER_PROGRESS_STEP = 20_000
_APPROXIMATE_TOP_K_FACTOR = 2  # minimum neighbors fetched per requested top pair


class SimilarityJoin:
    """An iterable of batches of pairs, sorted by left row and then by right row, or by rank with `top`.

    `right=None` means a self-join, which never pairs a row with itself. Without `top`, a self-join on a
    symmetric condition returns each pair once.
    """

    def __init__(
        self,
        left: Table,
        right: Table | None,
        condition: JoinCondition,
        top: int | None = None,
        settings: JoinSettings | None = None,
        stages: StageTracker | None = None,
    ) -> None:
        self.condition, self.top, self.settings = condition, top, settings or JoinSettings()
        eligible_rows = None
        if top is not None:  # a self-join needs one extra row, because a row cannot match itself
            eligible_rows = find_top_k_eligible_rows(
                condition, *((left, top + 1) if right is None else (right, top))
            )
        self.tables = JoinTables(left, right, self.settings.blanks_match, eligible_rows)
        self.upper_triangle_only = right is None and top is None and condition.is_symmetric
        self.planner, self.stages = JoinPlanner(self.tables, self.settings.seed), stages or StageTracker()
        self.is_empty = not len(left) or not len(self.tables.right)
        self.clause_plans: tuple[ClausePlan, ...] = ()  # set when iteration starts
        self.recall: dict[str, float] | None = None  # set when an approximate join ends

    def __iter__(self) -> Iterator[RowPairs]:
        if self.is_empty:
            return
        rows, pair_count = np.arange(len(self.tables.left)), 0
        is_approximate = self.settings.approximate.enabled
        if not is_approximate and self.top is None:
            check_pair_count(
                self.planner.estimate_min_pair_count(self.condition) / (1 + self.upper_triangle_only),
                self.settings,
            )
        plan = self._build_plan(self.condition, is_approximate)
        self.clause_plans = plan.clause_plans
        search, sample_keys = self._get_search_function(plan, is_approximate), []
        row_batches = np.array_split(rows, len(rows) // _ROWS_PER_PROGRESS_STEP + 1)
        for left, right in chain.from_iterable(
            map(search, self.stages.track_progress("compare", row_batches))
        ):
            check_pair_count(pair_count := pair_count + len(left), self.settings)
            if is_approximate:
                sample_keys.append(pack_row_pairs(left, right)[np.isin(left, self._recall_sample_rows)])
            yield left, right
        if is_approximate:
            self.recall = self._estimate_recall(np.concatenate(sample_keys))

    def _get_search_function(
        self, plan: JoinPlan, is_approximate: bool
    ) -> Callable[[np.ndarray], Iterator[RowPairs]]:
        if self.top is None:
            return plan.iterate_pairs
        return TopKSearch(
            self.condition, self.top, plan, None if is_approximate else self._build_plan
        ).iterate_pairs

    def _build_plan(self, condition: JoinCondition, is_approximate: bool = False) -> JoinPlan:
        plan_clause = self._plan_approximate_clause if is_approximate else self.planner.plan_clause
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        thread_count = self.settings.threads or min(core_count, _MAX_THREADS)
        return JoinPlan(
            self.tables, tuple(map(plan_clause, condition.clauses)), self.upper_triangle_only, thread_count
        )

    def _plan_approximate_clause(self, clause: Clause) -> ClausePlan:
        """Drive `clause` by vector search, unless its most selective predicate is not a neighbor search."""
        from holo.joins.approximate import ApproximateNeighborIndex

        predicates = tuple(sorted(clause, key=self.planner.estimate_selectivity))
        driving_predicate = predicates[0]
        if not driving_predicate.is_neighbor_search:
            return self.planner.plan_clause(clause)
        generator = ApproximateNeighborIndex(
            self.tables.get_scorer(driving_predicate.measure),
            driving_predicate,
            self.settings,
            _APPROXIMATE_TOP_K_FACTOR * (self.top or 0),
        )
        return ClausePlan(generator, driving_predicate, predicates[1:])

    @cached_property
    def _recall_sample_rows(self) -> np.ndarray:
        rng = np.random.default_rng([self.settings.seed, 1])
        return sample_indices(len(self.tables.left), self.settings.approximate.sample, rng)

    def _estimate_recall(self, approximate_keys: np.ndarray) -> dict[str, float]:
        """Compare the packed pairs `approximate_keys` with an exact join of the sampled left rows."""
        hit_count = exact_count = 0
        search = self._get_search_function(self._build_plan(self.condition), is_approximate=False)
        for left, right in search(self._recall_sample_rows):
            hit_count += int(np.isin(pack_row_pairs(left, right), approximate_keys).sum())
            exact_count += len(left)
        recall = hit_count / exact_count if exact_count else 1.0
        return {
            "estimate": round(recall, 4),
            "sampled_rows": len(self._recall_sample_rows),
            "sampled_pairs": exact_count,
        }


class TopKSearch:
    """Finds the `top_k` pairs of each left row, ranked by the measures in written order, then by right row.

    If `plan` needs a scan, `build_plan` is used to try tighter thresholds on the first measure: a row with
    `top_k` matches under a tighter threshold has its best matches among them.
    """

    def __init__(
        self,
        condition: JoinCondition,
        top_k: int,
        plan: JoinPlan,
        build_plan: Callable[[JoinCondition], JoinPlan] | None,
    ) -> None:
        self.condition, self.top_k, self.plan, self.tables = condition, top_k, plan, plan.tables
        self.build_plan = build_plan and cache(build_plan)

    def iterate_pairs(self, rows: np.ndarray) -> Iterator[RowPairs]:
        for batch in split_by_size(
            np.full(len(rows), min(self.top_k, len(self.tables.right))), ENTRY_BATCH_SIZE
        ):
            pending_rows, results = rows[batch], []
            for plan in self._iterate_tighter_plans():
                left, right = self._select_top_pairs(plan.iterate_pairs(pending_rows))
                completed_rows = left[rank_within_runs(left) == self.top_k - 1]
                results.append((left[is_complete := np.isin(left, completed_rows)], right[is_complete]))
                pending_rows = np.setdiff1d(pending_rows, completed_rows, assume_unique=True)
                if not len(pending_rows):
                    break
            else:
                search = self._scan_top_candidates if _has_full_scan(self.plan) else self.plan.iterate_pairs
                results.append(self._select_top_pairs(search(pending_rows)))
            left, right = concatenate_pairs(results)
            order = left.argsort(kind="stable")
            yield left[order], right[order]

    def _iterate_tighter_plans(self) -> Iterator[JoinPlan]:
        """Yield plans with increasingly loose thresholds, as long as an index replaces the scan."""
        first_measure = self.condition.measures[0]
        if not self.build_plan or not _has_full_scan(self.plan):
            return
        for bound in _TOP_K_DISTANCE_BOUNDS if first_measure.is_distance else _TOP_K_SIMILARITY_BOUNDS:
            predicate = JoinPredicate.from_bound(first_measure, bound)
            plan = self.build_plan(
                JoinCondition(tuple((predicate, *clause) for clause in self.condition.clauses))
            )
            if _has_full_scan(plan):
                return
            yield plan

    def _scan_top_candidates(self, rows: np.ndarray) -> Iterator[RowPairs]:
        """Scan all pairs, and yield those whose first measure is at least as good as the row's k-th best."""
        first_measure, right = self.condition.measures[0], self.tables.eligible_right_rows
        kth_index = min(self.top_k, len(right)) - 1
        for batch in split_by_size(np.full(len(rows), len(self.tables.right)), ENTRY_BATCH_SIZE):
            is_match, scores = self.tables.evaluate_cross_product(self.condition, rows[batch], right)
            sort_keys = np.where(is_match, _to_sort_keys(first_measure, scores[first_measure]), np.inf)
            left_indices, right_indices = (
                is_match & (sort_keys <= np.partition(sort_keys, kth_index)[:, [kth_index]])
            ).nonzero()
            yield rows[batch][left_indices], right[right_indices]

    def _select_top_pairs(self, blocks: Iterator[RowPairs]) -> RowPairs:
        top_pairs = []
        for left, right in blocks:
            measures = reversed(self.condition.measures)
            sort_keys = [
                _to_sort_keys(measure, self.tables.get_scorer(measure).score_pairs(left, right))
                for measure in measures
            ]
            order = np.lexsort([right, *sort_keys, left])[rank_within_runs(left) < self.top_k]
            top_pairs.append((left[order], right[order]))
        return concatenate_pairs(top_pairs)


def find_top_k_eligible_rows(condition: JoinCondition, right: Table, top_k: int) -> np.ndarray:
    """Return the first `top_k` rows of each group with identical operands. Later rows lose every tie."""
    texts = (operand.extract_texts(right) for operand in {measure.right for measure in condition.measures})
    codes = pd.DataFrame(dict(enumerate(column.dictionary_encode().indices.to_numpy() for column in texts)))
    return np.flatnonzero(codes.groupby(list(codes)).cumcount() < top_k)


def _has_full_scan(plan: JoinPlan) -> bool:
    return any(isinstance(clause_plan.generator, FullScan) for clause_plan in plan.clause_plans)


def _to_sort_keys(measure: Measure, scores: np.ndarray) -> np.ndarray:
    """Return keys that sort the best score first and NaN last."""
    return np.where(np.isnan(scores), np.inf, scores if measure.is_distance else -scores)


def check_pair_count(pair_count: float, settings: JoinSettings) -> None:
    if pair_count > settings.max_pairs:
        raise InputError(
            f"The condition admits more than {settings.max_pairs:,} pairs. Tighten a threshold, keep each "
            "row's best with --top, or raise the setting max_pairs."
        )
