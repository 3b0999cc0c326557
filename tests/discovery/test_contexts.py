import numpy as np
import pytest
import torch

from holo.discovery.contexts import ContextAgreement, DiscoverySettings, select_contexts
from holo.intension.cooccurrence import ContextTerm
from holo.intension.tokens import Tokenizer


def build_tokens(*columns):
    codes = torch.tensor(np.stack(columns, 1))
    empty = torch.zeros(0, dtype=torch.long)
    return Tokenizer(empty, empty.bool(), empty).tokenize_rows(codes)


def find_dependencies(tokens, disabled_dependencies=()):
    selection = select_contexts(tokens, disabled_dependencies, DiscoverySettings(), seed=0)
    return {
        (dependency.determinant, dependency.dependent) for dependency in selection.dependencies
    }, selection


def test_context_agreement_matches_brute_force():
    rng = np.random.default_rng(0)
    context, target = rng.integers(-1, 12, 60), rng.integers(3, size=60)
    agreement = ContextAgreement.from_tokens(
        build_tokens(context, target), [[ContextTerm(0)]], torch.arange(len(target)), torch.tensor(target)
    )
    partners = (context[:, None] == context) & (context >= 0) & ~np.eye(60, dtype=bool)
    assert agreement.partner_counts[0].tolist() == partners.sum(1).tolist()
    assert agreement.agreement_counts[0].tolist() == (partners & (target[:, None] == target)).sum(1).tolist()


def test_select_contexts_finds_noisy_and_composite_dependencies_unless_disabled():
    rng = np.random.default_rng(1)
    zips, size, grade = rng.integers(60, size=2000), rng.integers(5, size=2000), rng.integers(4, size=2000)
    city = np.where(rng.random(2000) < 0.03, rng.integers(15, size=2000), zips % 15)
    tokens = build_tokens(zips, city, size, grade, (size + 2 * grade) // 2)
    rules, selection = find_dependencies(tokens)
    assert {((0,), 1), ((2, 3), 4)} <= rules
    assert not any(dependent == 0 for _, dependent in rules)
    assert {0, 1} in [set(edge) for edge in selection.edges]
    assert ((0,), 1) not in find_dependencies(tokens, [([0], 1)])[0]


@pytest.mark.parametrize("seed", range(3))
def test_select_contexts_finds_nothing_in_independent_columns(seed):
    rng = np.random.default_rng(seed)
    rules, selection = find_dependencies(
        build_tokens(*(rng.integers(cardinality, size=1500) for cardinality in (2, 5, 40, 700, 10**6)))
    )
    assert not rules and not any(selection.contexts)
