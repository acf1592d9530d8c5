"""Lasso and elastic net against scikit-learn, exact optimality conditions and known answers."""

import numpy as np
import pytest
from sklearn.linear_model import ElasticNet

import linreg


def problem(n=60, p=8, seed=0):
    """Correlated columns of uneven scale, away from the origin."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    y = X[:, :3] @ [2.0, -1.5, 1.0] + 0.3 * rng.normal(size=n) + 4
    return X * np.geomspace(0.3, 5, p) + 2, y


def peer(X, y, alpha, sample_weight=None, l1_ratio=1.0, **settings):
    model = ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-13, max_iter=10**6, **settings)
    return model.fit(X, y, sample_weight)


@pytest.mark.parametrize("shape", [(60, 8), (12, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0.1, 1.0), (0.05, 0.5), (0.5, 0.01)])
def test_agrees_with_scikit_learn_on_every_backend(backend, shape, alpha, l1_ratio):
    X, y = problem(*shape)
    fit = linreg.lasso(backend.to_device(X), backend.to_device(y), alpha, l1_ratio=l1_ratio)
    expected, coef = peer(X, y, alpha, l1_ratio=l1_ratio), backend.to_host(fit.coef)
    assert fit.converged
    np.testing.assert_array_equal(coef != 0, expected.coef_ != 0)
    np.testing.assert_allclose(coef, expected.coef_, atol=1e-7)
    np.testing.assert_allclose(backend.to_host(fit.intercept), expected.intercept_, atol=1e-6)
