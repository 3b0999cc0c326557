from itertools import product

import numpy as np
import pytest
import torch

from holo.repair.hyperparameters import MethodHyperparameters
from holo.repair.joint import CellVariables, GibbsOptions, estimate_joint_marginals
from holo.table.vocabulary import NULL_CODE


def build_test_variables(problem, seed):
    """Return five variables with two or three states, two of them in one row."""
    rng = np.random.default_rng(seed)
    rows, columns = torch.tensor([0, 0, 1, 2, 3]), torch.tensor([0, 1, 1, 1, 0])
    codes = torch.stack(
        [problem.table[rows, columns], problem.table[rows + 2, columns], rows * 0 + NULL_CODE], 1
    )
    prior = torch.tensor(rng.uniform(0.1, 1, (5, 3)))
    prior[1:4, 2] = 0
    return CellVariables(rows, columns, codes, prior.log(), rows * 0)


@pytest.mark.parametrize(
    ("seed", "rules"),
    list(enumerate(["a -> b\nb -> c", "never t1.a >= t2.a and t1.b < t2.b", "unique a, b\na != 2"])),
)
def test_marginals_match_exact_enumeration(build_problem, seed, rules):
    problem = build_problem(seed, rules, row_count=6)
    variables, expected = build_test_variables(problem, seed), torch.zeros((5, 3), dtype=torch.float64)
    for states in product(*map(range, (3, 2, 2, 2, 3))):
        indices = torch.arange(5), torch.tensor(states)
        table = variables.cells.scatter_values(problem.table, variables.candidate_codes[indices])
        violations = sum(
            counter.count_table_violations(table).sum()
            * (0.5 if counter.rule.is_pairwise else MethodHyperparameters.single_row_violation_weight)
            for counter in problem.counters
        )
        expected[indices] += (variables.log_prior[indices].sum() - 0.7 * violations).exp()
    expected /= expected.sum(1, keepdim=True)
    with torch.device("meta"):
        _, sampled = estimate_joint_marginals(
            problem.counters, problem.table, variables, GibbsOptions(0.7, 300, 30, 0), MethodHyperparameters()
        )
    assert (expected - variables.log_prior.softmax(1)).abs().max() > 0.1
    np.testing.assert_allclose(sampled, expected, atol=0.02)


def test_oversized_graph_samples_least_confident_cells(build_problem):
    problem = build_problem(0, "a -> b", row_count=6)
    variables = build_test_variables(problem, 0)
    sampled, marginals = estimate_joint_marginals(
        problem.counters,
        problem.table,
        variables,
        GibbsOptions(1, 2, 4, 0),
        MethodHyperparameters(max_configurations=8),
    )
    assert 0 < len(marginals) < 5
    assert sampled.log_prior[:, 0].max() == variables.log_prior[:, 0].sort().values[len(marginals) - 1]
