"""Learn a Bayesian network over the columns by hill climbing on variable orders, starting from AutoFD's."""

import math
from collections import defaultdict
from collections.abc import Collection
from functools import cache, lru_cache
from random import Random

import numpy as np
import torch
from torch import Tensor

from holo.array_ops import compute_segment_ids, compute_segment_starts, concatenate_ranges
from holo.discovery.autofd import ColumnGraph
from holo.discovery.hyperparameters import NetworkHyperparameters
from holo.discovery.profile import TableProfile
from holo.rules.counting import renumber_keys
from holo.table.vocabulary import NULL_CODE

_PRIOR_STRENGTHS = (0.1, 1.0, 10.0, 100.0)  # Dirichlet pseudo-counts; each family uses its best
_GROUPING_CACHE_SIZE = 256
_SCORE_DECIMALS = 6


ParentSet = frozenset[int]


def learn_network_structure(
    profile: TableProfile, column_graph: ColumnGraph, identifier_columns: Collection[int], seed: int
) -> list[tuple[int, int]]:
    """Return sorted (parent, child) edges. Numbers are binned, except in `identifier_columns`."""
    params = profile.hyperparameters.network
    states_by_column = {
        column: _encode_states(profile, column, column in identifier_columns)
        for column in range(len(profile.value_counts))
    }
    states_by_column = {
        column: states
        for column, states in states_by_column.items()
        if 0 < states.max() < len(states) * params.max_distinct_fraction
    }
    candidates = {column: set[int]() for column in states_by_column}
    for column in states_by_column:
        related_columns = [
            candidate
            for candidate in column_graph.rank_related_columns(column, len(profile.value_counts))
            if candidate in states_by_column
        ]
        candidate_count = min(
            params.max_candidate_parents, params.candidate_parent_budget // len(states_by_column)
        )
        for candidate in related_columns[: max(candidate_count, params.min_candidate_parents)]:
            candidates[column].add(candidate)
            candidates[candidate].add(column)
    search = _OrderSearch(states_by_column, candidates, params)
    initial_order = column_graph.get_topological_order(params.min_ordering_edge_weight)
    order = search.find_best_order(
        [column for column in initial_order if column in states_by_column], Random(seed)
    )
    return sorted(
        (parent, child) for child, (_, parents) in search.get_families(order).items() for parent in parents
    )


def _encode_states(profile: TableProfile, column: int, is_identifier: bool) -> Tensor:
    """Return the discrete state of each sampled row. A blank is a separate state."""
    params = profile.hyperparameters.network
    states = profile.value_ids[column, : params.sample_rows]
    if (
        profile.get_column_kind(column) != "text"
        and not is_identifier
        and len(profile.value_counts[column]) > params.max_unbinned_values
    ):
        numbers = profile.get_number_matrix([column], params.sample_rows)[:, 0]
        sorted_numbers = numbers[numbers.isfinite()].sort().values
        bins = torch.searchsorted(sorted_numbers, numbers) * params.bin_count // max(len(sorted_numbers), 1)
        states = bins.masked_fill(numbers.isnan(), NULL_CODE)
    return renumber_keys(states - NULL_CODE)


class _OrderSearch:
    """Hill climbing on column orders, in which parents precede their children.

    A family is a child with its best parents, and an order's score is the sum over its families.
    """

    def __init__(
        self,
        states_by_column: dict[int, Tensor],
        candidates: dict[int, set[int]],
        params: NetworkHyperparameters,
    ) -> None:
        self._params = params
        self._candidates = candidates
        self._scorer = _FamilyScorer(states_by_column)
        # By child and parents: the score after adding or removing each column.
        self._scores_by_change = defaultdict[tuple[int, ParentSet], dict[int, float]](dict)
        self._get_best_family = cache(self._select_parents)

    def find_best_order(self, order: list[int], rng: Random) -> list[int]:
        """Climb from `order`, then restart repeatedly after shuffling the neighbourhood of a column."""
        params = self._params
        order = self._climb_order(order, list(order))
        for column in (rng.sample(order, len(order)) * params.restart_count)[: params.restart_count]:
            families = [{child, *parents} for child, (_, parents) in self.get_families(order).items()]
            neighbors = {column}
            for _ in range(params.perturbation_radius):
                neighbors = neighbors.union(*(family for family in families if neighbors & family))
            shuffled = rng.sample(sorted(neighbors), len(neighbors))
            trial_order = self._climb_order(
                [shuffled.pop() if member in neighbors else member for member in order], sorted(neighbors)
            )
            order = max(order, trial_order, key=self._score_order)
        return order

    def get_families(self, order: list[int]) -> dict[int, tuple[float, ParentSet]]:
        """Return the score and the parents of each column under `order`."""
        return {child: self._get_family(child, order[:position]) for position, child in enumerate(order)}

    def _score_order(self, order: list[int]) -> float:
        return sum(score for score, _ in self.get_families(order).values())

    def _climb_order(self, order: list[int], queue: list[int]) -> list[int]:
        while queue and len(self._scorer.scores) < self._params.max_scored_families:
            column = queue.pop(0)
            order, gain = self._move_column(order, column)
            if gain > self._params.min_move_gain:
                queue += sorted(self._candidates[column].difference(queue))
        return order

    def _get_family(self, child: int, predecessors: Collection[int]) -> tuple[float, ParentSet]:
        return self._get_best_family(child, frozenset(self._candidates[child].intersection(predecessors)))

    def _move_column(self, order: list[int], column: int) -> tuple[list[int], float]:
        """Move `column` to its best position. Return the new order and the gain in score."""
        other_columns, scores, score_change = [member for member in order if member != column], [], 0.0
        column_score = self._get_family(column, [])[0]
        for position, member in enumerate(other_columns):
            scores.append(column_score + score_change)
            if member in self._candidates[column]:
                column_score = self._get_family(column, other_columns[: position + 1])[0]
                predecessors = other_columns[:position]
                score_change += (
                    self._get_family(member, predecessors)[0]
                    - self._get_family(member, [*predecessors, column])[0]
                )
        scores.append(column_score + score_change)
        best_position = max(range(len(scores)), key=scores.__getitem__)
        gain = scores[best_position] - scores[order.index(column)]
        return [*other_columns[:best_position], column, *other_columns[best_position:]], gain

    def _select_parents(self, child: int, allowed: ParentSet) -> tuple[float, ParentSet]:
        """Greedily add or remove one parent from `allowed` until the score stops improving."""
        parents, columns = ParentSet(), sorted(allowed)
        score = self._scorer.get_score(child, parents, parents)
        while columns:
            scores = self._scores_by_change[child, parents]
            for column in allowed.difference(scores):
                changed = parents ^ {column}
                is_allowed = len(changed) <= self._params.max_parents
                scores[column] = (
                    self._scorer.get_score(child, changed, changed & parents) if is_allowed else -math.inf
                )
            if scores[best_column := max(columns, key=scores.__getitem__)] <= score:
                break
            score, parents = scores[best_column], parents ^ {best_column}
        return score, parents


class _FamilyScorer:
    """The log marginal likelihood of a family under a Dirichlet prior, less a penalty per parent.

    Unlike BIC, it penalizes only the parent configurations that occur. The search scores thousands of
    families one at a time on a small sample, where NumPy is several times faster than torch on any device.
    """

    def __init__(self, states_by_column: dict[int, Tensor]) -> None:
        self.scores: dict[tuple[int, ParentSet], float] = {}
        self._states_by_column = {column: states.cpu().numpy() for column, states in states_by_column.items()}
        self._counts = {column: np.bincount(states) for column, states in self._states_by_column.items()}
        self._row_count = max(map(len, states_by_column.values()), default=0)
        self._marginal_scores = {
            column: float(counts @ np.log(counts / self._row_count))
            for column, counts in self._counts.items()
        }
        self._group_log_ratios = _compute_repeat_log_ratios(np.ones(1), np.arange(self._row_count + 1))
        self._get_groups = lru_cache(_GROUPING_CACHE_SIZE)(self._group_rows)
        self._get_repeat_table = cache(self._build_repeat_table)

    def get_score(self, child: int, parents: ParentSet, base: ParentSet) -> float:
        """`base` is `parents` without at most one column. Calls with an equal `base` share its grouping."""
        if (child, parents) not in self.scores:
            self.scores[child, parents] = self._compute_score(child, parents, base)
        return self.scores[child, parents]

    def _compute_score(self, child: int, parents: ParentSet, base: ParentSet) -> float:
        if not parents:  # also the limit for an infinite prior strength, and for singleton groups
            return self._marginal_scores[child]
        rows, keys, key_count = self._extend_keys(base, parents - base)
        state_bits = len(self._counts[child]).bit_length()
        cells = (keys << state_bits) + self._states_by_column[child].take(rows)
        cells = cells.astype(np.int32 if key_count << state_bits < 2**31 else np.int64, copy=False)
        cells.sort()
        cell_starts, cell_sizes = _find_repeats(cells)
        offsets, log_ratios = self._get_repeat_table(child)
        entries = offsets.take(cells.take(cell_starts) & ((1 << state_bits) - 1)) + cell_sizes
        gains = log_ratios.take(entries, 1).sum(1)
        gains -= self._group_log_ratios.take(_find_repeats(cells >> state_bits)[1], 1).sum(1)
        penalty = len(parents) * (1 + math.log(len(self._states_by_column)))
        # Rounding keeps the order of summation from deciding between equivalent parents.
        return round(self._marginal_scores[child] + float(gains.max()) - penalty, _SCORE_DECIMALS)

    def _build_repeat_table(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each state's offset, and at offset + count the [strengths] log ratios of that many draws."""
        lengths = self._counts[column] + 1
        marginals = np.repeat(self._counts[column] / self._row_count, lengths)
        log_ratios = _compute_repeat_log_ratios(marginals, concatenate_ranges(0, lengths))
        return compute_segment_starts(lengths), log_ratios

    def _extend_keys(self, base: ParentSet, columns: ParentSet) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the rows that repeat in `base`, their keys in it and `columns`, and a bound on the keys."""
        rows, keys, key_count = self._get_groups(base)
        for column in columns:
            keys = keys * len(self._counts[column]) + self._states_by_column[column].take(rows)
            key_count *= len(self._counts[column])
        return rows, keys, key_count

    def _group_rows(self, parents: ParentSet) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the rows that agree with another row on `parents`, their group IDs, and the group count."""
        if not parents:
            return np.arange(self._row_count), np.zeros(self._row_count, np.int64), 1
        last_parent = frozenset([max(parents)])
        rows, keys, _ = self._extend_keys(parents - last_parent, last_parent)
        order = keys.argsort()
        starts, sizes = _find_repeats(keys.take(order))
        return (
            rows.take(order.take(concatenate_ranges(starts, sizes))),
            compute_segment_ids(sizes),
            len(sizes),
        )


def _find_repeats(sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each run of two or more equal keys."""
    is_repeat = np.zeros(len(sorted_keys) + 1, bool)
    np.equal(sorted_keys[1:], sorted_keys[:-1], out=is_repeat[1:-1])
    edges = (is_repeat[1:] != is_repeat[:-1]).nonzero()[0]
    return edges[::2], edges[1::2] - edges[::2] + 1


def _compute_repeat_log_ratios(marginals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `[strengths, counts]` log likelihood ratios of equal draws, Pólya urn to independent."""
    priors, draws = torch.from_numpy(np.outer(_PRIOR_STRENGTHS, marginals)), torch.from_numpy(counts)
    return ((priors + draws).lgamma() - priors.lgamma() - draws * priors.log()).numpy()
