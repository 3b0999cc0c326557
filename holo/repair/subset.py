"""The most probable consistent subset of rows (Gribkoff, Van den Broeck and Suciu, 2014).

If rows are independent, it is the complement of the conflict graph's vertex cover with the smallest total log
odds.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from holo.repair.hyperparameters import MethodHyperparameters
from holo.rules.vertex_cover import find_vertex_cover
from holo.rules.violations import ViolationCounter
from holo.tensor_ops import find_nonzero


def find_most_probable_subset(
    counters: Sequence[ViolationCounter], table: Tensor, log_odds: Tensor, params: MethodHyperparameters
) -> tuple[Tensor, bool]:
    """Return the `[rows]` mask of rows to drop, and whether it is optimal.

    With equal positive `log_odds`, it minimizes the number of dropped rows.
    """
    is_dropped = log_odds <= 0
    candidate_rows = find_nonzero(~is_dropped)
    is_dropped[candidate_rows], is_exact, conflicting_rows = find_vertex_cover(
        counters, table[candidate_rows], log_odds[candidate_rows]
    )
    if not is_exact and len(conflicting_rows := candidate_rows[conflicting_rows]) <= params.max_exact_rows:
        pairs = [
            counter.find_violating_pairs(counter.select_rule_columns(table[conflicting_rows]))
            for counter in counters
            if counter.rule.is_pairwise
        ]
        cover = _solve_minimum_cover(
            torch.cat(pairs, 1).cpu().numpy(),
            log_odds[conflicting_rows].cpu().numpy(),
            params.max_solver_nodes,
        )
        if cover is not None:
            is_dropped[conflicting_rows], is_exact = torch.as_tensor(cover, device=table.device), True
    return is_dropped, is_exact


def _solve_minimum_cover(edges: np.ndarray, costs: np.ndarray, node_limit: int) -> np.ndarray | None:
    """Return the mask of a minimum-cost vertex cover of `[2, edges]`, or None at the node limit."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import coo_array

    edges = np.unique(np.sort(edges, 0), axis=1)
    edge_indices = np.tile(np.arange(edges.shape[1]), 2)
    incidence = coo_array((np.ones(edges.size), (edge_indices, edges.ravel())), (edges.shape[1], len(costs)))
    solution = milp(
        costs,
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(incidence, lb=1),
        options={"node_limit": node_limit, "mip_rel_gap": 0},
    )
    return solution.x > 0.5 if solution.status == 0 else None
