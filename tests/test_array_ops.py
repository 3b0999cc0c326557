import numpy as np
from scipy import special, stats

from holo.array_ops import compute_binomial_tail, compute_sigmoid


def test_binomial_tail_equals_that_of_scipy():
    rng = np.random.default_rng(0)
    trials = rng.integers(300, size=500)
    successes, rates = rng.integers(trials + 2), rng.choice([0, 1, 1e-6, 0.01, 0.3, 0.9], 500)
    expected = stats.binom.sf(successes - 1, trials, rates)
    np.testing.assert_allclose(compute_binomial_tail(successes, trials, rates), expected, 1e-9, 1e-250)
    assert np.isclose(compute_binomial_tail(2, 3, 0.5), 0.5)
    assert compute_binomial_tail(trials[:0], trials[:0], 0.5).shape == (0,)


def test_sigmoid_equals_that_of_scipy():
    logits = np.array([-np.inf, -1000, -3, 0, 2, 1000, np.inf])
    np.testing.assert_allclose(compute_sigmoid(logits), special.expit(logits))
