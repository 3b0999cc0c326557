import numpy as np
import pytest
import torch
from sklearn.covariance import graphical_lasso as reference_lasso

from holo.discovery.autofd import factorize_precision, fit_graphical_lasso
from holo.discovery.hyperparameters import AutoFDHyperparameters


@pytest.mark.parametrize("seed", range(3))
def test_graphical_lasso_matches_scikit_learn_and_factorizes_to_acyclic_graph(seed):
    rng = np.random.default_rng(seed)
    correlation = np.corrcoef((rng.normal(size=(200, 6)) @ (np.eye(6) + 0.4 * rng.normal(size=(6, 6)))).T)
    precision = fit_graphical_lasso(
        torch.tensor(correlation), 0.1, AutoFDHyperparameters(admm_tolerance=1e-6)
    )
    np.testing.assert_allclose(precision, reference_lasso(correlation, 0.1)[1], atol=0.02)

    edges = factorize_precision(precision)
    inverse = torch.linalg.inv(torch.eye(6) - edges)
    noise = inverse @ precision @ inverse.T
    np.testing.assert_allclose(noise, noise.diagonal().diag(), atol=1e-8)
    assert not torch.linalg.matrix_power(edges, 6).any()  # no cycle
