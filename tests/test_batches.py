"""Leading axes, many targets, and groups."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import fit_on
from sklearn.linear_model import Ridge

import linreg
from linreg import Status


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_every_problem_and_target_has_its_own_alpha(backend, rng, solver):
    X, Y = rng.standard_normal((2, 3, 25, 4)), rng.standard_normal((2, 3, 25, 2))
    weights, alpha = rng.uniform(1, 2, (3, 25)), rng.uniform(0, 9, (2, 1, 2))
    fit, coef, intercept = fit_on(backend, X, Y, alpha, sample_weight=weights, solver=solver)
    predicted = backend.to_host(fit.predict(backend.to_device(X)))
    for i, j in np.ndindex(2, 3):
        peer = Ridge(alpha[i, 0]).fit(X[i, j], Y[i, j], weights[j])
        assert_allclose(coef[i, j], peer.coef_.T, atol=1e-9)
        assert_allclose(intercept[i, j], peer.intercept_, atol=1e-9)
        assert_allclose(predicted[i, j], peer.predict(X[i, j]), atol=1e-9)
    assert fit.status.shape == fit.score(backend.to_device(X), backend.to_device(Y)).shape == (2, 3)


def test_more_targets_than_features_and_repeated_alphas(rng):
    X, Y, alpha = rng.standard_normal((50, 3)), rng.standard_normal((50, 12)), np.arange(12) % 3 + 1
    assert_allclose(linreg.ridge(X, Y, alpha).coef, Ridge(alpha).fit(X, Y).coef_.T, rtol=1e-10)


@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_one_bad_member_does_not_stop_the_others(backend, rng, solver):
    X = rng.standard_normal((4, 10, 2))
    X[1, :, 0] = 7
    y = X @ [1, 2]
    X[2, 5, 1] = np.nan
    with pytest.warns(linreg.ConvergenceWarning, match=r"1 of 4 problems, first \[2\]") as caught:
        fit, coef, _ = fit_on(backend, X, y, solver=solver)
    assert len(caught) == 1
    assert_allclose(coef, [[1, 2], [0, 2], [np.nan, np.nan], [1, 2]], atol=1e-5)
    assert backend.to_host(fit.status).tolist() == [0, 0, Status.INVALID_DATA, 0]
    assert "3 converged, 1 invalid data" in repr(fit)


@pytest.mark.parametrize(
    ("shape", "backend"),
    [((30_000, 40, 4), None), ((300, 8, 12), None), ((40, 60, 20), None), ((9000, 9, 3), "jax")],
)
def test_large_batches_with_a_few_hard_members(rng, shape, backend):
    X, y = rng.standard_normal(shape) + 3, rng.standard_normal(shape[:2])
    X[::97, :, 0] = X[::97, :, 1] * 2
    fit = linreg.ols(X, y, backend=backend)
    some = np.r_[0 : len(X) : 97, 1 : len(X) : 13]
    centred = X[some] - X[some].mean(axis=1, keepdims=True)
    assert_allclose(
        fit.coef[some, :, None], np.linalg.pinv(centred, 1e-10) @ y[some, :, None], atol=1e-10
    )
    assert fit.converged.all()


@pytest.mark.parametrize(
    ("solver", "order"), [("auto", "C"), ("auto", "F"), ("qr", "C"), ("cg", "F")]
)
def test_a_fit_holds_no_copy_of_x(rng, solver, order):
    X, y = np.asarray(rng.random((400_000, 40)), order=order), rng.random(400_000)
    linreg.ols(X, y, solver=solver)
    tracemalloc.start()
    linreg.ols(X, y, solver=solver)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * X.nbytes


def test_a_bootstrap_shares_x(rng):
    X, y = rng.standard_normal((5000, 20)), rng.standard_normal(5000)
    counts = rng.poisson(size=(100, 5000))
    linreg.ols(X, y, sample_weight=counts)
    tracemalloc.start()
    fit = linreg.ols(X, y, sample_weight=counts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * X.nbytes
    resample = np.arange(5000).repeat(counts[63])
    assert_allclose(fit.coef[63], linreg.ols(X[resample], y[resample]).coef, rtol=1e-9)


@pytest.mark.parametrize("backend", ["numpy", "strict", "cupy"], indirect=True)
@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_groups_of_uneven_size(backend, rng, solver):
    labels = rng.permutation(np.repeat(["d", "a", "c", "b", "e"], [90, 2, 17, 20, 1]))
    X, y, weights = rng.standard_normal((130, 3)), rng.standard_normal(130), rng.uniform(1, 2, 130)
    alphas = np.arange(1.0, 6.0)
    options = {
        "sample_weight": weights,
        "groups": labels,
        "solver": solver,
        "history": solver == "cg",
    }
    fit, coef, _ = fit_on(backend, X, y, alphas, **options)
    predicted = backend.to_host(fit.predict(backend.to_device(X), groups=labels))
    assert fit.groups == tuple("abcde")
    for place, label in enumerate(fit.groups):
        rows = labels == label
        peer = Ridge(alphas[place]).fit(X[rows], y[rows], weights[rows])
        assert_allclose(coef[place], peer.coef_, atol=1e-9)
        assert_allclose(predicted[rows], peer.predict(X[rows]), atol=1e-9)


@pytest.mark.parametrize("name", ["numpy", "jax"])
def test_one_fit_for_each_firm(data_dir, name):
    table = pd.read_csv(data_dir / "grunfeld.csv").iloc[3:]
    fit = linreg.ols(
        table[["value", "capital"]], table["invest"], groups=table["firm"], backend=name
    )
    for place, (firm, rows) in enumerate(table.groupby("firm")):
        design = np.c_[rows[["value", "capital"]], np.ones(len(rows))]
        assert fit.groups[place] == firm
        assert_allclose(fit.coef[place], np.linalg.lstsq(design, rows["invest"])[0][:2], rtol=1e-9)


@pytest.mark.parametrize(
    "names", [np.int8([-128, 0, 127]), [-70_000, -69_999, -4465], [2**40, 2**40 + 1, 2**40 + 2**16]]
)
def test_whole_numbers_as_labels_keep_their_order(rng, names):
    places, x = rng.integers(3, size=60), rng.standard_normal(60)
    fit = linreg.ols(x, x * places, groups=np.asarray(names)[places])
    assert fit.groups == tuple(names)
    assert_allclose(fit.coef[:, 0], [0, 1, 2], atol=1e-12)


def test_groups_name_what_is_wrong(rng):
    X, y = rng.standard_normal((30, 2)), rng.standard_normal(30)
    labels = ["x"] * 5 + ["y"] * 20 + ["z"] * 5
    fit = linreg.ols(X, y, groups=labels)
    with pytest.raises(ValueError, match=r"no coefficients for the groups \['w'\]"):
        fit.predict(X[:2], groups=["x", "w"])
    with pytest.raises(ValueError, match="no label in row 29"):
        linreg.ols(X, y, groups=[*labels[:-1], np.nan])
    y[[7, 27]] = np.nan
    with pytest.warns(linreg.ConvergenceWarning, match="2 of 3 problems, first 'y'") as caught:
        assert linreg.ols(X, y, groups=labels).converged.tolist() == [True, False, False]
    assert len(caught) == 1


@pytest.mark.parametrize(("fit", "options"), [(linreg.ridge, {"solver": "gd"}), (linreg.lasso, {})])
def test_each_group_starts_from_its_own_coefficients(fit, options):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(200, 3)), np.repeat(["c", "a", "b"], [20, 150, 30])
    y = X[:, 0] * (groups == "a") + X[:, 1] * (groups == "b") + X[:, 2] * (groups == "c")
    cold = fit(X, y, 0.01, groups=groups, **options)
    warm = fit(X, y, 0.01, groups=groups, start=cold, **options)
    np.testing.assert_allclose(warm.coef, np.eye(3), atol=0.03)
    assert warm.n_iter.max() <= 1
