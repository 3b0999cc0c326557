import pytest
import torch

from holo.inference.predictions import CandidateProbabilities
from holo.repair.holistic import compute_holistic_repair
from holo.repair.hyperparameters import MethodHyperparameters

RULES = [
    "a -> b, c",
    "a -> b\nb -> c\nc -> a",
    "unique a, b\nc in (1, 2)",
    "never t1.c = t2.c and t1.a > t2.a and t1.b < t2.b\nnever t1.a + t1.c = 5",
    "a -> b\nrequired b\nnever t1.a = 1 and t1.c is blank",
]
EMPTY = torch.zeros(0, dtype=torch.long)


def run_repair(problem, costs=None, candidates=None, negative_labels=()):
    costs = torch.ones(problem.table.shape) if costs is None else costs
    candidates = candidates or CandidateProbabilities(EMPTY, EMPTY, EMPTY, EMPTY.float())
    negative_labels = EMPTY.new_tensor(negative_labels).view(-1, 3)
    with torch.device("meta"):
        return compute_holistic_repair(
            problem.counters,
            problem.vocabulary,
            problem.table,
            costs,
            candidates,
            problem.blanks,
            negative_labels,
            MethodHyperparameters(),
        )


def decode_last_column(problem, table):
    return problem.vocabulary.texts[table[:, -1]].tolist()


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("seed", range(3))
def test_repair_removes_all_violations_with_only_necessary_changes(build_problem, rules, seed):
    problem = build_problem(seed, rules, row_count=20)
    table = run_repair(problem)
    assert problem.count_violations(problem.table) and not problem.count_violations(table)
    for row, column in (table != problem.table).nonzero():
        assert problem.count_violations(table.index_put((row, column), problem.table[row, column]))


def build_last_column_costs(problem):
    return torch.full(problem.table.shape, torch.inf).index_fill(
        1, torch.tensor(problem.table.shape[1] - 1), 1
    )


@pytest.mark.parametrize(
    ("left", "right", "rule", "expected"),
    [
        ("11112", "xxyxz", "a -> b", ["x", "x", "x", "x", "z"]),
        ("123456", "129456", "never t1.a > t2.a and t1.b < t2.b", ["1", "2", "4", "4", "5", "6"]),
        ("123", "xyw", "b in ('x', 'z')", ["x", "x", "x"]),
        ("12", "xy", "b matches '\\d'", ["", ""]),
    ],
)
def test_cell_gets_consistent_value_or_is_emptied(build_problem, left, right, rule, expected):
    problem = build_problem({"a": list(left), "b": list(right)}, rule)
    assert decode_last_column(problem, run_repair(problem, build_last_column_costs(problem))) == expected


def test_repair_respects_costs_candidates_and_negative_labels(build_problem):
    problem = build_problem({"a": list("1112"), "b": list("xxyz")}, "a -> b")
    x, z, costs = problem.table[0, 1], problem.table[3, 1], build_last_column_costs(problem)
    assert decode_last_column(problem, run_repair(problem, costs, negative_labels=[(2, 1, x)])) == [
        "x",
        "x",
        "",
        "z",
    ]
    costs[2, 1] = torch.inf
    assert decode_last_column(problem, run_repair(problem, costs)) == ["y", "y", "y", "z"]
    assert run_repair(problem, costs * torch.inf).equal(problem.table)

    problem = build_problem({"a": list("1112"), "b": list("xxyz")}, "b != 'y'")
    candidates = CandidateProbabilities(*torch.tensor([[2], [1], [z]]), torch.tensor([0.6]))
    assert decode_last_column(problem, run_repair(problem, candidates=candidates)) == ["x", "x", "z", "z"]
