"""Sparse matrices give the dense answer, and `auto` follows its cost model."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import standardised_error
from scipy import io, sparse

import linreg
from linreg import routing


def uneven(n, p, density, seed=0):
    rng = np.random.default_rng(seed)
    X = sparse.random_array((n, p), density=density, rng=rng, format="csr")
    scales = np.geomspace(1, 1e4, p)
    X.data *= scales[X.indices]
    return X, X @ (rng.standard_normal(p) / scales) + 0.1 * rng.standard_normal(n) + 7


@pytest.mark.parametrize(
    "kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_matrix]
)
def test_every_format_gives_the_dense_answer(kind):
    X, y = uneven(200, 30, 0.2)
    fit, dense = linreg.ols(kind(X), y), linreg.ols(X.toarray(), y)
    assert_allclose(fit.coef, dense.coef, rtol=1e-9)
    assert_allclose(fit.predict(kind(X)), dense.predict(X.toarray()), rtol=1e-10)
    assert fit.score(kind(X), y) == pytest.approx(dense.score(X.toarray(), y))


@pytest.mark.parametrize("solver", ["auto", "qr", "svd", "gd", "cg", "svrg", "sketch"])
@pytest.mark.parametrize("intercept", [True, False])
def test_weights_penalty_and_an_offset_column(solver, intercept):
    X, y = uneven(200, 8, 0.3)
    dense = np.c_[X.toarray(), 1.7e9 * intercept + np.arange(200) - 100.5]
    weights = np.arange(200) % 3
    dense[0, 0] = np.nan
    options = {"sample_weight": weights, "fit_intercept": intercept}
    fit = linreg.ridge(sparse.csr_array(dense), y, 3.0, solver=solver, **options)
    error = standardised_error(
        fit.coef, linreg.ridge(dense, y, 3.0, **options).coef, dense, weights
    )
    assert error < (1e-5 if fit.form else 1e-11)


def test_duplicate_entries_integers_and_the_dummy_trap():
    levels = np.arange(60) % 3
    X = sparse.csr_array((np.ones(120, int), levels.repeat(2), np.arange(0, 121, 2)))
    fit = linreg.ols(X, np.array([2, 4, 12])[levels])
    assert_allclose(fit.coef, [-2, -1, 3])
    assert X.nnz == 120


@pytest.mark.parametrize(
    ("name", "residual"), [("illc1850", 1.2781393459), ("well1850", 1.2781393464)]
)
def test_harwell_boeing(data_dir, name, residual):
    X = io.mmread(data_dir / "sparse" / f"{name}.mtx", spmatrix=False)
    y = np.ravel(io.mmread(data_dir / "sparse" / f"{name}_b.mtx", spmatrix=False))
    fit = linreg.ols(X, y, fit_intercept=False)
    assert np.linalg.norm(y - fit.predict(X)) == pytest.approx(residual, abs=1e-9)
    assert standardised_error(fit.coef, np.linalg.lstsq(X.toarray(), y)[0], X.toarray()) < 1e-11


def test_many_columns_are_solved_without_a_matrix():
    X, y = uneven(100_000, 12_000, 5e-4)
    tracemalloc.start()
    fit = linreg.ols(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    residual = y - fit.predict(X)
    assert (fit.solver, fit.converged) == ("cg", True)
    assert np.abs(X.T @ residual / sparse.linalg.norm(X, axis=0)).max() < 1e-10
    assert peak < 12 * X.data.nbytes
    X.data[-1] = np.nan
    with pytest.raises(ValueError, match=f"row {X.tocoo().row[-1]}, column {X.indices[-1]}"):
        linreg.ols(X, y)


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_wide_matrices(alpha):
    for n, p in ((20, 60), (600, 8000)):
        X = sparse.random_array((n, p), density=30 / p, rng=1, format="csr")
        y = np.sin(np.arange(n))
        fit, dense = linreg.ridge(X, y, alpha), linreg.ridge(X.toarray(), y, alpha)
        assert standardised_error(fit.coef, dense.coef, X.toarray()) < 1e-10


def test_auto_iterates_past_its_largest_order(monkeypatch):
    X, y = uneven(3000, 600, 0.5)
    direct = linreg.ols(X.toarray(), y)
    monkeypatch.setattr(routing, "LARGEST_ORDER", 500)
    fit = linreg.ols(X.toarray(), y)
    assert (direct.solver, fit.solver) == ("cholesky", "cg")
    assert standardised_error(fit.coef, direct.coef, X.toarray()) < 1e-11


def test_cupy_sparse_matrices(cupy):
    from cupyx.scipy.sparse import csr_matrix

    X, y = uneven(200, 30, 0.2)
    expected = linreg.ols(X, y).coef
    assert_allclose(linreg.ols(csr_matrix(X), cupy.asarray(y)).coef.get(), expected, rtol=1e-9)
    assert_allclose(linreg.ols(X, y, backend="cupy", solver="cg").coef, expected, rtol=1e-3)


def test_what_sparse_input_cannot_do_is_named():
    X, y = uneven(50, 4, 0.5)
    with pytest.raises(ValueError, match="takes no sparse"):
        linreg.ols(X, y, backend="jax")
    with pytest.raises(ValueError, match="not a batch"):
        linreg.ols(X, y, sample_weight=np.ones((2, 50)))
