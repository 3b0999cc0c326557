"""Cost-based choice of a candidate generator for each clause, and batched execution of the plan."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from holo.array_ops import RowPairs, deduplicate_pairs, split_by_size, union_pairs
from holo.joins.conditions import Clause, JoinCondition, JoinPredicate
from holo.joins.indexes import CandidateGenerator, FullScan, IndexRanges, PrefixIndex, SegmentIndex
from holo.joins.scores import JoinTables, TokenSetScorer
from holo.joins.sketch_scan import SketchScan

RANGE_BATCH_SIZE = 1 << 17  # index ranges looked up in one batch
ENTRY_BATCH_SIZE = 1 << 20  # index entries read in one batch
_LEFT_SAMPLE_SIZE = 96  # left rows sampled to estimate selectivity and cost
_RIGHT_SAMPLE_SIZE = 1024  # right rows sampled to estimate selectivity
_LOOKUP_COST = 20  # of one index lookup, relative to reading one entry
_VERIFY_COST = 30  # of verifying one candidate pair, relative to reading one entry
_VERIFY_COST_PER_SCAN_COST = 5  # the same for long texts, relative to comparing the pair in a scan
_PAIR_COUNT_STANDARD_ERRORS = 4  # subtracted from the estimated pair count to get a lower bound


@dataclass(frozen=True)
class ClausePlan:
    """`generator` yields candidate pairs for `driving_predicate`, and `filter_predicates` verify them."""

    generator: CandidateGenerator
    driving_predicate: JoinPredicate
    filter_predicates: Clause  # in evaluation order


@dataclass(frozen=True)
class JoinPlan:
    tables: JoinTables
    clause_plans: tuple[ClausePlan, ...]
    upper_triangle_only: bool  # in a self-join, return only pairs with left row < right row
    thread_count: int = 1

    def iterate_pairs(self, rows: np.ndarray) -> Iterator[RowPairs]:
        """Yield the pairs of the left `rows` in order, in bounded batches that never split a row's pairs."""
        with ThreadPoolExecutor(self.thread_count) as pool:
            pending: deque[Future[RowPairs]] = deque()
            for task in self._iterate_tasks(rows):
                pending.append(pool.submit(task))
                if len(pending) >= self.thread_count:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _iterate_tasks(self, rows: np.ndarray) -> Iterator[Callable[[], RowPairs]]:
        """Split `rows` by range count and then by entry count, and yield a verification task per batch."""
        generators = [plan.generator for plan in self.clause_plans]
        range_counts = np.sum([generator.estimate_cost(rows) for generator in generators], 0)
        for batch_rows in (rows[batch] for batch in split_by_size(range_counts + 1, RANGE_BATCH_SIZE)):
            clause_ranges = [
                generator.find_ranges(batch_rows, self.upper_triangle_only) for generator in generators
            ]
            entry_counts = np.sum([ranges.sum_sizes_by_row(batch_rows) for ranges in clause_ranges], 0)
            for batch in split_by_size(entry_counts, ENTRY_BATCH_SIZE):
                yield partial(
                    self._verify_candidates,
                    [ranges.select_rows(batch_rows[batch]) for ranges in clause_ranges],
                )

    def _verify_candidates(self, clause_ranges: list[IndexRanges]) -> RowPairs:
        clause_pairs = []
        for plan, ranges in zip(self.clause_plans, clause_ranges, strict=True):
            left, right = plan.generator.generate_candidates(ranges)
            if self.tables.is_self_join:
                is_allowed = left < right if self.upper_triangle_only else left != right
                left, right = left[is_allowed], right[is_allowed]
            clause_pairs.append(
                self.tables.filter_by_predicates(plan.filter_predicates, *deduplicate_pairs(left, right))
            )
        return clause_pairs[0] if len(clause_pairs) == 1 else union_pairs(clause_pairs)


class JoinPlanner:
    """Estimates the selectivity and cost of each predicate on a sample of rows."""

    def __init__(self, tables: JoinTables, seed: int) -> None:
        self.tables, rng = tables, np.random.default_rng(seed)
        self.left_sample = sample_indices(len(tables.left), _LEFT_SAMPLE_SIZE, rng)
        self.right_sample = tables.eligible_right_rows[
            sample_indices(len(tables.eligible_right_rows), _RIGHT_SAMPLE_SIZE, rng)
        ]
        self._get_sample_matches, self._get_generator = (
            cache(self._evaluate_sample),
            cache(self._choose_generator),
        )

    def plan_clause(self, clause: Clause) -> ClausePlan:
        """Drive `clause` by its cheapest predicate, and verify the most selective predicates first."""
        options = {
            predicate: self._get_generator(
                predicate, tuple(other for other in clause if other.is_equality and other != predicate)
            )
            for predicate in clause
        }
        driving_predicate = min(options, key=lambda predicate: options[predicate][0])
        generator = options[driving_predicate][1]
        filters = [
            predicate
            for predicate in clause
            if predicate != driving_predicate or not isinstance(generator, FullScan)
        ]
        return ClausePlan(generator, driving_predicate, tuple(sorted(filters, key=self.estimate_selectivity)))

    def estimate_selectivity(self, predicate: JoinPredicate) -> float:
        return float(self._get_sample_matches(predicate).mean())

    def estimate_min_pair_count(self, condition: JoinCondition) -> float:
        """Return a lower confidence bound on the number of ordered pairs that satisfy `condition`."""
        is_match = np.any(
            [np.all(list(map(self._get_sample_matches, clause)), 0) for clause in condition.clauses], 0
        )
        if self.tables.is_self_join:
            is_match &= self.left_sample[:, None] != self.right_sample
        standard_error = sum(is_match.mean(axis).var() / is_match.shape[1 - axis] for axis in (0, 1)) ** 0.5
        return (
            float(is_match.mean() - _PAIR_COUNT_STANDARD_ERRORS * standard_error)
            * len(self.tables.left)
            * len(self.tables.right)
        )

    def _evaluate_sample(self, predicate: JoinPredicate) -> np.ndarray:
        """Return `[left sample, right sample]`: whether each sampled pair satisfies `predicate`."""
        scorer = self.tables.get_scorer(predicate.measure)
        return predicate.evaluate_scores(
            scorer.score_matrix(self.left_sample, self.right_sample, predicate.bound)
        )

    def _choose_generator(
        self, predicate: JoinPredicate, equalities: Clause
    ) -> tuple[float, CandidateGenerator]:
        """Return the cost per left row and the cheapest generator. An index is salted with `equalities`."""
        scorer, bound = self.tables.get_scorer(predicate.measure), predicate.bound
        scan = FullScan(scorer, predicate)
        scan_cost = len(self.tables.eligible_right_rows) * (
            scan.read_cost + _VERIFY_COST * self.estimate_selectivity(predicate)
        )
        if bound is None or len(self.tables.left) == 1:
            return scan_cost, scan
        index: CandidateGenerator
        if isinstance(scorer, TokenSetScorer):
            index = PrefixIndex(scorer, bound, self.tables.compute_equality_salts(equalities))
        else:
            index = SegmentIndex(scorer, bound, self.tables.compute_equality_salts(equalities))
        verify_cost = max(_VERIFY_COST, _VERIFY_COST_PER_SCAN_COST * scan.read_cost)
        index_cost = self._estimate_index_cost(index, verify_cost)
        options: list[tuple[float, CandidateGenerator]] = [(index_cost, index), (scan_cost, scan)]
        if verify_cost > _VERIFY_COST:  # the indexes' own 64-bit sketches suffice for shorter texts
            sketch_scan = SketchScan(scorer, bound)
            if sketch_scan.read_cost * len(scorer.right_rows) < min(index_cost, scan_cost):
                options.append((self._estimate_index_cost(sketch_scan, verify_cost), sketch_scan))
        return min(options, key=lambda option: option[0])

    def _estimate_index_cost(self, index: CandidateGenerator, verify_cost: float) -> float:
        """Measure the mean cost per left row on at most one batch of the sample."""
        range_counts = index.estimate_cost(self.left_sample)
        rows = self.left_sample[next(split_by_size(range_counts, RANGE_BATCH_SIZE))]
        ranges = index.find_ranges(rows, upper_triangle_only=False)
        entry_counts = ranges.sum_sizes_by_row(rows)
        rows = rows[next(split_by_size(entry_counts, ENTRY_BATCH_SIZE))]
        candidate_count = len(
            deduplicate_pairs(*index.generate_candidates(ranges.select_rows(rows)))[0]
        ) / len(rows)
        return (
            _LOOKUP_COST * range_counts.mean()
            + index.read_cost * entry_counts.mean()
            + verify_cost * candidate_count
        )


def sample_indices(population_size: int, sample_size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw up to `sample_size` distinct indices below `population_size`, in ascending order."""
    return np.sort(rng.choice(population_size, min(population_size, sample_size), replace=False))
