"""Paths over alpha against single fits and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import enet_path

import linreg

PAIRS = [(linreg.ridge_path, linreg.ridge), (linreg.lasso_path, linreg.lasso)]


def problem(n=48, p=6, shared=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + shared * rng.normal(size=(n, 1)) + 3
    return X, X[:, :3] @ [2, -1, 0.5] + rng.normal(size=n)


@pytest.mark.parametrize(("path", "single"), PAIRS)
def test_alphas_keep_their_order_on_every_backend(backend, path, single):
    (X, y), alphas = problem(), [0.1, 3.0, 0.0, 0.1]
    found = path(backend.to_device(X), backend.to_device(y), alphas)
    assert backend.to_host(found.alphas).tolist() == alphas
    assert backend.to_host(found.status).tolist() == [0] * 4
    for place, alpha in enumerate(alphas):
        fit = single(X, y, alpha)
        np.testing.assert_allclose(backend.to_host(found.coef)[place], fit.coef, rtol=1e-9)
        assert backend.to_host(found.intercept)[place] == pytest.approx(fit.intercept)


@pytest.mark.parametrize("shape", [(200, 20, 0), (48, 20, 10), (15, 50, 1)], ids=str)
@pytest.mark.parametrize("settings", [{}, {"l1_ratio": 0.5}, {"positive": True}], ids=str)
def test_the_default_lasso_path_is_scikit_learns(shape, settings):
    X, y = problem(*shape)
    found = linreg.lasso_path(X, y, 30, eps=0.003, **settings)
    centred, settings = (X - X.mean(axis=0), y - y.mean()), {"l1_ratio": 1} | settings
    _, coef, _ = enet_path(*centred, alphas=found.alphas, tol=1e-13, max_iter=10**6, **settings)
    np.testing.assert_allclose(found.coef, coef.T, atol=1e-5)
    np.testing.assert_array_equal(found.coef[1:] != 0, coef.T[1:] != 0)
    assert (found.coef[0].any(), found.coef[1].any()) == (False, True)
    assert found.alphas[-1] == pytest.approx(0.003 * found.alphas[0])


def test_the_lasso_grid_starts_where_the_first_penalised_feature_enters():
    X, y = problem()
    factor = [0, 1, 2, 1, 1, 1]
    found = linreg.lasso_path(X, y, 2, eps=0.999, penalty_factor=factor)
    assert np.count_nonzero(found.coef, axis=1).tolist() == [1, 2]
    assert not linreg.lasso_path(X, np.ones(48)).coef.any()


def test_the_ridge_grid_runs_from_least_squares_to_nothing():
    X, y = problem()
    X = X * np.geomspace(1e-5, 1e5, 6)
    found, plain = linreg.ridge_path(X, y), linreg.ols(X, y).coef
    np.testing.assert_allclose(found.coef[0], plain, rtol=1e-3)
    assert found.score(X, y)[-1] < 0.1 * found.score(X, y)[0]
    np.testing.assert_allclose(found.coef[17], linreg.ridge(X, y, found.alphas[17]).coef, 1e-11)


@pytest.mark.parametrize(("path", "single"), PAIRS)
@pytest.mark.parametrize("shape", [(48, 6), (10, 30)], ids=["tall", "wide"])
def test_batches_and_targets(path, single, shape):
    (X, y), alphas = problem(*shape), np.geomspace(0.01, 1, 9)
    weights, Y = np.random.default_rng(0).integers(1, 4, (2, 3, len(y))), np.c_[y, X[:, 4] - y]
    found = path(X, Y, alphas, sample_weight=weights)
    assert found.predict(X).shape == (9, 2, 3, len(y), 2)
    expected = single(X, Y, alphas[2], sample_weight=weights[1, 2])
    np.testing.assert_allclose(found.coef[2, 1, 2], expected.coef, atol=1e-5)
    np.testing.assert_allclose(found.intercept[2, 1, 2], expected.intercept, atol=1e-4)


@pytest.mark.parametrize("path", [linreg.ridge_path, linreg.lasso_path])
def test_frames_moments_sparse_and_float32(path):
    X, y = problem()
    expected = path(pd.DataFrame(X, columns=list("abcdef")), y, 5)
    assert expected.feature_names == tuple("abcdef")
    for data in (
        (linreg.Moments.of(X, y), None),
        (scipy.sparse.csr_array(X), y),
        (X.astype("f4"), y),
    ):
        found = path(*data, 5)
        np.testing.assert_allclose(found.coef, expected.coef, atol=1e-5)
        np.testing.assert_allclose(found.intercept, expected.intercept, atol=1e-5)
    assert found.coef.dtype == found.intercept.dtype == np.float32


@pytest.mark.parametrize("path", [linreg.ridge_path, linreg.lasso_path])
def test_bad_input_is_named(path):
    X, y = problem()
    for alphas, message in (
        ([], "list of numbers"),
        ([1, -1], "zero or positive"),
        (0, "grid points"),
    ):
        with pytest.raises(ValueError, match=message):
            path(X, y, alphas)
    with pytest.raises(MemoryError, match="fewer alphas"):
        path(X, y, 10**12)
    X[3, 1] = np.inf
    with pytest.raises(ValueError, match="infinity in row 3, column 1"):
        path(X, y)


def test_a_lasso_path_has_derivatives():
    jax = pytest.importorskip("jax")
    X, y = problem()

    def size(X, y):
        return (linreg.lasso_path(X, y, [0.05, 0.5], l1_ratio=0.7, tol=1e-12).coef ** 2).sum()

    turn = 1e-6 * np.random.default_rng(1).normal(size=X.shape)
    gradient = np.asarray(jax.grad(size)(*map(jax.numpy.asarray, (X, y))))
    change = (size(X + turn, y) - size(X - turn, y)) / 2
    assert (gradient * turn).sum() == pytest.approx(change, rel=1e-4)


def test_a_ridge_path_inside_jit():
    jax = pytest.importorskip("jax")
    (X, y), alphas = problem(), [0.0, 0.5, 20.0]
    with jax.enable_x64(True):
        found = jax.jit(lambda X, y: linreg.ridge_path(X, y, alphas).coef)(X, y)
    expected = [linreg.ridge(X, y, alpha).coef for alpha in alphas]
    np.testing.assert_allclose(found, expected, atol=1e-10)
