"""Cross-validation against fits that really leave the rows out."""

import numpy as np
import pytest
from sklearn import linear_model, model_selection

import linreg

ALPHAS = np.geomspace(1e-3, 1e3, 5)


def problem(n=48, p=6, k=None, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) + 3
    Y = X[:, :3] @ rng.normal(size=(3, k or 1)) + rng.normal(size=(n, k or 1)) + 2
    return X, Y if k else Y[:, 0]


def refitted(fit, X, y, pairs, alphas, weights=None, **options):
    """(folds, alphas, targets): the held-out errors of one separate fit each."""
    Y, weights = y.reshape(len(y), -1), np.ones(len(y)) if weights is None else weights
    errors = []
    for train, test in pairs:
        test = test[weights[test] > 0]
        fits = [fit(X[train], Y[train], a, sample_weight=weights[train], **options) for a in alphas]
        squares = np.array([(each.predict(X[test]) - Y[test]) ** 2 for each in fits])
        errors.append(np.average(squares, axis=1, weights=weights[test]))
    return np.array(errors)


def folds(n, count=4):
    return list(model_selection.KFold(count).split(np.arange(n)))


def left_out(X, y, alphas, weights=None, **options):
    """(alphas, targets)."""
    shares = np.ones(len(y)) if weights is None else weights
    pairs = [pair for pair in folds(len(y), len(y)) if shares[pair[1]] > 0]
    errors = refitted(linreg.ridge, X, y, pairs, alphas, weights, **options)
    return np.average(errors, axis=0, weights=shares[shares > 0])


def test_cross_validate_matches_scikit_learn(backend):
    X, y = problem()
    scores = linreg.cross_validate(backend.to_device(X), backend.to_device(y), cv=4)
    scoring = {"mse": "neg_mean_squared_error", "r2": "r2"}
    peer = model_selection.cross_validate(linear_model.Ridge(1e-14), X, y, cv=4, scoring=scoring)
    np.testing.assert_allclose(backend.to_host(scores.mse), -peer["test_mse"], rtol=1e-10)
    np.testing.assert_allclose(backend.to_host(scores.r2), peer["test_r2"], rtol=1e-10)


@pytest.mark.parametrize("shape", [(48, 6), (16, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("cv", [None, 4])
def test_ridge_cv_on_every_backend(backend, shape, cv):
    X, y = problem(*shape)
    fit = linreg.ridge_cv(backend.to_device(X), backend.to_device(y), ALPHAS, cv=cv)
    if cv is None:
        expected = left_out(X, y, ALPHAS)[:, 0]
    else:
        expected = refitted(linreg.ridge, X, y, folds(len(y)), ALPHAS).mean(axis=(0, 2))
    np.testing.assert_allclose(backend.to_host(fit.cv.mse), expected, rtol=1e-8)
    assert fit.alpha == ALPHAS[expected.argmin()]
    peer = linear_model.Ridge(fit.alpha).fit(X, y)
    np.testing.assert_allclose(backend.to_host(fit.coef), peer.coef_, rtol=1e-8)


def test_lasso_cv_matches_scikit_learn(backend):
    X, y = problem()
    fit = linreg.lasso_cv(backend.to_device(X), backend.to_device(y), 20, cv=4)
    peer = linear_model.LassoCV(alphas=20, cv=4, tol=1e-13, max_iter=10**5).fit(X, y)
    np.testing.assert_allclose(backend.to_host(fit.cv.alphas), peer.alphas_, rtol=1e-12)
    np.testing.assert_allclose(backend.to_host(fit.cv.fold_mse), peer.mse_path_.T, rtol=1e-5)
    assert fit.alpha == pytest.approx(peer.alpha_, rel=1e-12)
    np.testing.assert_allclose(backend.to_host(fit.coef), peer.coef_, atol=1e-8)
