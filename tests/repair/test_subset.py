import numpy as np
import pytest
import torch

from holo.repair.hyperparameters import MethodHyperparameters
from holo.repair.subset import find_most_probable_subset

TRACTABLE_RULES = ["unique a, b", "a -> b", "c > 1, a -> b", "a -> b\nc != 3"]
HARD_RULES = [
    "a -> b, c",
    "a -> b\nb -> c",
    "never t1.a > t2.a and t1.b < t2.b",
    "unique a, c\nnever t1.a = t2.b",
]


def enumerate_subsets(problem):
    """Return the `[subsets, rows]` masks of all subsets, and whether each is consistent."""
    row_count = len(problem.table)
    masks = (np.arange(2**row_count)[:, None] >> np.arange(row_count)) % 2 == 1
    conflicts = [
        (i, j)
        for i in range(row_count)
        for j in range(i + 1)
        if problem.count_violations(problem.table[sorted({i, j})])
    ]
    return masks, ~np.any([masks[:, i] & masks[:, j] for i, j in conflicts] or [masks[:, 0] & False], 0)


@pytest.mark.parametrize("rules", TRACTABLE_RULES + HARD_RULES)
@pytest.mark.parametrize("seed", range(3))
def test_subset_is_optimal_or_within_approximation_bound(build_problem, rules, seed):
    problem = build_problem(seed, rules)
    row_probs = np.random.default_rng(seed).uniform(0.35, 0.99, 9) if seed else np.full(9, 0.9)
    log_odds = torch.tensor(row_probs).logit()
    subsets, consistent = enumerate_subsets(problem)
    probability = np.where(subsets, row_probs, 1 - row_probs).prod(1) * consistent

    def get_subset_index(dropped):
        return (~dropped.numpy() << np.arange(9)).sum()

    dropped, is_exact = find_most_probable_subset(
        problem.counters, problem.table, log_odds, MethodHyperparameters()
    )
    assert is_exact and probability[get_subset_index(dropped)] == pytest.approx(probability.max())

    params = MethodHyperparameters(max_exact_rows=0)
    with torch.device("meta"):
        greedy, is_exact = find_most_probable_subset(problem.counters, problem.table, log_odds, params)
    assert is_exact or rules in HARD_RULES
    assert consistent[get_subset_index(greedy)]
    assert not any(
        consistent[get_subset_index(greedy) + 2**row] for row in range(9) if greedy[row] and log_odds[row] > 0
    )
    greedy_cost, optimal_cost = (log_odds[mask].clamp(min=0).sum() for mask in (greedy, dropped))
    assert greedy_cost <= optimal_cost * (1 if is_exact else 2.5) + 1e-9


def test_long_conflict_chain_yields_consistent_subset(build_problem):
    problem = build_problem({"a": range(3000), "b": range(1, 3001)}, "never t1.a = t2.b")
    dropped, is_exact = find_most_probable_subset(
        problem.counters, problem.table, torch.ones(3000), MethodHyperparameters()
    )
    assert not is_exact and not problem.count_violations(problem.table[~dropped])
    assert 1500 <= dropped.sum() <= 2000
