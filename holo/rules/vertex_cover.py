"""Vertex covers of the conflict graph: the rows or cells to remove so that the rules hold."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from holo.rules.violations import ViolationCounter, find_first_conflicts, partition_conflicting_rows
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import arange_like, find_nonzero, sample_permutation, segment_argmax, segment_sum

# A row cover costs at most 2 / (1 - _COST_SLACK) times the optimum. Less slack takes more iterations.
_COST_SLACK = 0.2


class VertexCover(NamedTuple):
    is_dropped: Tensor  # [rows]
    is_optimal: bool  # whether the cover is known to have minimum cost
    conflicting_rows: Tensor  # indices of the rows that violate a pairwise rule and no single-row rule


def find_vertex_cover(counters: Sequence[ViolationCounter], codes: Tensor, costs: Tensor) -> VertexCover:
    """Find a low-cost set of rows whose removal leaves no violation. No dropped row can be restored.

    `codes` is `[rows, columns]`, and `costs` is `[rows]`.
    """
    is_dropped = torch.zeros_like(costs, dtype=torch.bool)
    for counter in (counter for counter in counters if not counter.rule.is_pairwise):
        is_dropped |= counter.count_table_violations(codes) > 0
    remaining_rows = find_nonzero(~is_dropped)
    counts = {
        counter: counter.count_table_violations(codes[remaining_rows])
        for counter in counters
        if counter.rule.is_pairwise
    }
    violated_counters = [counter for counter, violations in counts.items() if violations.any()]
    if not violated_counters:
        return VertexCover(is_dropped, True, remaining_rows[:0])
    conflicting_rows = remaining_rows[torch.stack([counts[counter] for counter in violated_counters]).any(0)]
    exact_cover = _find_exact_cover(violated_counters, codes[conflicting_rows], costs[conflicting_rows])
    is_dropped[conflicting_rows] = (
        _find_approximate_cover(violated_counters, codes[conflicting_rows], costs[conflicting_rows])
        if exact_cover is None
        else exact_cover
    )
    return VertexCover(is_dropped, exact_cover is not None, conflicting_rows)


def find_exception_rows(counter: ViolationCounter, codes: Tensor) -> Tensor:
    """Return a `[rows]` mask of a minimal set of rows without which `counter.rule` holds."""
    return find_vertex_cover([counter], codes, torch.ones(len(codes), device=codes.device)).is_dropped


def run_primal_dual(counters: Sequence[ViolationCounter], codes: Tensor, costs: Tensor) -> Tensor:
    """Approximate a minimum-cost cover, and return each element's priority for being restored.

    `costs` is `[rows, 1]` to cover rows or `[rows, columns]` to cover cells. The result has the same shape,
    and is infinite outside the cover.

    All violations charge their elements at the same rate, which needs only violation counts. An element
    enters the cover when at most `_COST_SLACK` of its cost remains. Later entries get higher priority.
    """
    costs = costs.double()
    residual_costs, priorities = costs.clone(), torch.full_like(costs, torch.inf)
    codes, iteration = codes.clone(), 0
    rows_by_counter = dict.fromkeys(counters, arange_like(codes))
    while True:
        degrees = torch.zeros_like(costs)
        for counter, rows in rows_by_counter.items():
            counts = counter.count_table_violations(codes.index_select(0, rows))
            columns = counter.column_indices if costs.shape[1] > 1 else [0]
            degrees[rows[:, None], rows.new_tensor(columns)] += counts[:, None]
            rows_by_counter[counter] = rows[counts > 0]
        rows_by_counter = {counter: rows for counter, rows in rows_by_counter.items() if len(rows)}
        active = ((degrees > 0) & priorities.isinf() & costs.isfinite()).nonzero(as_tuple=True)
        if not len(active[0]):
            return priorities
        residual_costs[active] -= degrees[active] * (residual_costs[active] / degrees[active]).min()
        residual_fractions, iteration = residual_costs[active] / costs[active], iteration + 1
        priorities[active] = torch.where(
            residual_fractions <= _COST_SLACK, iteration + residual_fractions, torch.inf
        )
        covered_rows = active[0][residual_fractions <= _COST_SLACK]
        codes[covered_rows] = codes[covered_rows].masked_fill(priorities[covered_rows].isfinite(), NULL_CODE)


def argsort_by_priority(priorities: Tensor) -> Tensor:
    """Sort descending. Ties are shuffled, or a chain of conflicts would take one iteration per link."""
    order = sample_permutation(priorities, 0)
    return order[priorities[order].argsort(descending=True, stable=True)]


def find_independent_rows(counter: ViolationCounter, codes: Tensor) -> Tensor:
    """Return a `[rows]` mask of the rows that conflict with no earlier row."""
    partners = find_first_conflicts(counter, codes)
    return (partners < 0) | (partners > arange_like(codes))


def _find_exact_cover(counters: Sequence[ViolationCounter], codes: Tensor, costs: Tensor) -> Tensor | None:
    """Keep the costliest class of each group. Return None if the conflicts do not form classes."""
    groups, classes = partition_conflicting_rows(counters, codes)
    if classes is None:
        return None
    class_costs = segment_sum(costs.double(), classes, len(classes))[classes]
    return classes != classes[segment_argmax(class_costs, groups, int(groups.max()) + 1)][groups]


def _find_approximate_cover(counters: Sequence[ViolationCounter], codes: Tensor, costs: Tensor) -> Tensor:
    """Run the primal-dual cover, then restore conflict-free rows in order of priority."""
    priorities = run_primal_dual(counters, codes, costs[:, None])[:, 0]
    is_dropped = priorities.isfinite()
    pending_rows = find_nonzero(is_dropped)[argsort_by_priority(priorities[is_dropped])]
    restored_rows = find_nonzero(~is_dropped)
    while len(pending_rows):
        for counter in counters:
            conflict_counts = counter.count_violations(
                counter.select_rule_columns(codes[pending_rows]),
                counter.select_rule_columns(codes[restored_rows]),
            )
            pending_rows = pending_rows[conflict_counts == 0]
        is_independent = torch.stack(
            [find_independent_rows(counter, codes[pending_rows]) for counter in counters]
        ).all(0)
        restored_rows, pending_rows = pending_rows[is_independent], pending_rows[~is_independent]
        is_dropped[restored_rows] = False
    return is_dropped
