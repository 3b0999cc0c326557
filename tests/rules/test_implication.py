from itertools import combinations, permutations

import numpy as np
import pytest

from holo.discovery.contexts import ScoredDependency, format_learned_rules
from holo.rules.implication import DependencyGraph, compute_minimal_cover
from holo.rules.parser import load_rules

COLUMN_SETS = [columns for width in (1, 2) for columns in combinations(range(6), width)]


def compute_closures(dependencies):
    def compute_closure(closure):
        extended = closure | {dependent for columns, dependent in dependencies if closure.issuperset(columns)}
        return closure if extended == closure else compute_closure(extended)

    return [compute_closure(set(columns)) for columns in COLUMN_SETS]


@pytest.mark.parametrize("seed", range(20))
def test_minimal_cover_preserves_closures_and_has_no_redundant_dependency(seed):
    rng = np.random.default_rng(seed)
    candidates = [
        (columns, dependent) for columns in COLUMN_SETS for dependent in range(6) if dependent not in columns
    ]
    known_dependency, *dependencies = (
        candidates[index] for index in rng.choice(len(candidates) // 2, 14, replace=False)
    )
    cover = compute_minimal_cover(dependencies, [known_dependency])
    expected = compute_closures([known_dependency, *dependencies])
    assert [
        DependencyGraph([known_dependency, *cover]).compute_closure(columns) for columns in COLUMN_SETS
    ] == expected
    assert all(
        compute_closures({known_dependency, *cover} - {dependency}) != expected for dependency in cover
    )


def test_minimal_cover_uses_first_equivalent_column_as_representative():
    dependencies = [((determinant,), dependent) for determinant, dependent in permutations(range(3), 2)] + [
        ((determinant,), 3) for determinant in (2, 1, 0)
    ]
    assert DependencyGraph(dependencies).find_equivalence_classes() == [[0, 1, 2]]
    assert set(compute_minimal_cover(dependencies)) == {((0,), 1), ((0,), 2), ((1,), 0), ((2,), 0), ((0,), 3)}


def test_format_learned_rules_omits_implied_dependencies():
    names = ["zip", "city", "state"]
    dependencies = [
        ScoredDependency((determinant,), dependent, 1, 1, 50, 9)
        for determinant, dependent in ((0, 1), (0, 2), (1, 2))
    ]
    text = format_learned_rules(load_rules("city -> state tolerate 2%", names), dependencies, names)
    assert load_rules(text, names).to_lines() == ["city -> state tolerate 2%", "learned zip -> city"]
