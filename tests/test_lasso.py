"""Lasso and elastic net against scikit-learn, exact optimality conditions and known answers."""

import tracemalloc
import warnings

import cupy_standin
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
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


def exact_optimum(X, y, alpha, guess, l1_ratio=1.0):
    """The optimum in 60 digits, after proving that it has the signs of `guess`."""
    with mpmath.workdps(60):
        Z, t = (np.vectorize(mpmath.mpf)(np.asarray(a, float)) for a in (X, y))
        Z, t, on = Z - Z.sum(axis=0) / len(t), t - t.sum() / len(t), np.flatnonzero(guess)
        l1, ridge = (
            mpmath.mpf(alpha) * len(t) * l1_ratio,
            mpmath.mpf(alpha) * len(t) * (1 - l1_ratio),
        )
        hessian = mpmath.matrix(Z[:, on].T @ Z[:, on]) + ridge * mpmath.eye(len(on))
        coef = np.zeros(len(guess), object)
        coef[on] = list(mpmath.lu_solve(hessian, list(Z[:, on].T @ t - np.sign(guess[on]) * l1)))
        assert (np.sign(coef.astype(float)) == np.sign(guess)).all()
        assert all(abs(slope) <= l1 for slope in (Z.T @ (t - Z @ coef))[guess == 0])
        return coef.astype(float)


def error(X, coef, exact):
    return np.abs((coef - exact) * X.std(axis=0)).max() / np.abs(exact * X.std(axis=0)).max()


def violation(X, y, fit, l1, ridge=0.0):
    """How far the optimality conditions are from holding, on standardised data."""
    X, y, w = X - X.mean(axis=0), y - y.mean(), fit.coef
    slope = X.T @ (y - X @ w) / len(y) - ridge * w
    at_zero = np.maximum((slope if fit.positive else np.abs(slope)) - l1, 0)
    excess = np.where(w == 0, at_zero, slope - l1 * np.sign(w))
    return np.abs(excess / np.where(X.std(axis=0) > 0, X.std(axis=0), 1)).max() / y.std()


@pytest.mark.parametrize("closeness", [1e-1, 1e-3, 1e-5, 1e-7, 1e-9])
@pytest.mark.parametrize("share", [1e-2, 1e-6, 1e-12])
def test_the_reported_error_bounds_the_true_one(closeness, share):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(40, 1)) + closeness * rng.normal(size=(40, 6))
    y = X @ rng.normal(size=6) + closeness * 0.01 * rng.normal(size=40)
    fit = linreg.lasso(X, y, share * closeness)
    assert fit.converged
    assert error(X, fit.coef, exact_optimum(X, y, share * closeness, fit.coef)) <= fit.error <= 1e-4


def twins(distance, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 3))
    X[:, 1] = X[:, 0] + distance * rng.normal(size=30)
    return X, X @ [1, 1, -1] + (0.1 if seed % 2 else 1e-4) * rng.normal(size=30)


@pytest.mark.parametrize("distance", [1e-10, 1e-11, 1e-12, 1e-13])
@pytest.mark.parametrize("alpha", [0.1, 1e-2, 1e-6])
def test_of_two_nearly_equal_columns_the_right_one_is_used_or_the_fit_is_flagged(distance, alpha):
    for seed in range(8):
        X, y = twins(distance, seed)
        with warnings.catch_warnings(action="ignore", category=linreg.ConvergenceWarning):
            fit = linreg.lasso(X, y, alpha)
        assert fit.converged or distance < 1e-12
        if fit.converged:
            assert error(X, fit.coef, exact_optimum(X, y, alpha, fit.coef)) < 1e-6


def among_sparse_columns(X, seed):
    others = scipy.sparse.random_array((len(X), 2100), density=0.01, rng=seed) * 1e-9
    return scipy.sparse.hstack([X, others]).tocsr()


@pytest.mark.parametrize("distance", [1e-5, 1e-7, 1e-9, 1e-10, 1e-11, 1e-12])
@pytest.mark.parametrize("alpha", [0.1, 1e-2, 1e-4])
def test_conjugate_gradients_use_the_right_one_of_two_nearly_equal_columns(distance, alpha):
    for seed in range(6):
        X, y = twins(distance, seed)
        fit = linreg.lasso(among_sparse_columns(X, seed), y, alpha)
        assert not fit.coef[3:].any()
        assert error(X, fit.coef[:3], exact_optimum(X, y, alpha, fit.coef[:3])) < 1e-6


def test_conjugate_gradients_accept_equal_columns_and_flag_those_they_cannot_tell(monkeypatch):
    monkeypatch.setattr("linreg.l1.solve.LARGEST_ORDER", 0)
    X, y = twins(0, 1)
    fit = linreg.lasso(X, y, 0.01)
    assert fit.coef[:2].sum() == pytest.approx(peer(X[:, 1:], y, 0.01).coef_[0])
    with pytest.warns(linreg.ConvergenceWarning, match="nearly dependent"):
        assert not linreg.lasso(*twins(1e-11, 0), 0.01).converged


@pytest.mark.parametrize("offset", [0, 273.15, 1e6])
def test_columns_that_differ_by_rounding_alone_count_as_equal(offset):
    X, y = problem()
    X[:, 7] = X[:, 0] + offset
    fit = linreg.lasso(X, y, 0.1)
    assert fit.converged
    assert fit.coef[0] + fit.coef[7] == pytest.approx(peer(X[:, :7], y, 0.1).coef_[0])


def test_hopeless_conditioning_is_reported():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(40, 1)) + 1e-13 * rng.normal(size=(40, 4))
    with pytest.warns(linreg.ConvergenceWarning, match="nearly dependent"):
        assert not linreg.lasso(X, rng.normal(size=40), 1e-18).converged


@pytest.mark.parametrize("seed", range(60))
def test_optimality_holds_on_awkward_columns(seed):
    rng = np.random.default_rng(seed)
    n, p = [(80, 10), (25, 90), (30, 30), (5, 4), (2, 5)][seed % 5]
    X = rng.normal(size=(n, p))
    X = [
        X,
        np.cumsum(X, axis=1),
        1e-5 * X + rng.normal(size=(n, 1)),
        X[:, np.arange(p) // 2] * rng.choice([1, -1, 3], p),
        np.c_[np.eye(4)[np.arange(n) % 4], X[:, 4:] > 0.8],
        X * 10 ** rng.uniform(-3, 3, p),
    ][seed % 6]
    y = X @ (rng.normal(size=p) * (rng.random(p) < 0.3)) + rng.normal(size=n)
    alpha, ratio = 10 ** rng.uniform(-6, 0), rng.choice([1, 1, 0.5])
    factor = rng.choice([1.0, 2.0], p) * (np.arange(p) != seed % 20)
    fit = linreg.lasso(X, y, alpha, l1_ratio=ratio, penalty_factor=factor, positive=seed % 7 == 0)
    assert fit.converged
    assert violation(X, y, fit, alpha * ratio * factor, alpha * (1 - ratio) * factor) < 1e-8


def test_spectra_with_more_wavelengths_than_samples(data_dir):
    table = np.loadtxt(data_dir / "gasoline_nir.csv", delimiter=",", skiprows=1)
    X, y = table[:, 1:], table[:, 0]
    fit = linreg.lasso(X, y, 1e-4)
    assert error(X, fit.coef, exact_optimum(X, y, 1e-4, fit.coef)) < 1e-6


def test_an_orthogonal_design_is_soft_thresholded():
    X = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    fit = linreg.lasso(X.tolist(), X @ [3, -2, 1] + 7, 1.0)
    np.testing.assert_allclose(fit.coef, [2, -1, 0], atol=0, rtol=1e-12)
    assert (fit.intercept, fit.alpha, fit.solver) == (pytest.approx(7), 1.0, "active-set")


@pytest.mark.parametrize("shape", [(60, 8), (12, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize("settings", [{"positive": True}, {"fit_intercept": False}], ids=str)
def test_options_agree_with_scikit_learn(shape, settings):
    X, y = problem(*shape)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    expected = peer(X, y, 0.05, weights, **settings)
    X[weights == 0] = np.nan
    fit = linreg.lasso(X, y, 0.05, sample_weight=weights, **settings)
    np.testing.assert_array_equal(fit.coef != 0, expected.coef_ != 0)
    np.testing.assert_allclose(fit.coef, expected.coef_, atol=1e-7)
    assert fit.intercept == pytest.approx(expected.intercept_, abs=1e-6)


def test_a_penalty_factor_of_zero_leaves_a_feature_free():
    X, y = problem()
    fit = linreg.lasso(X, y, 1e6, penalty_factor=[0, 0, 1, 1, 1, 1, 1, 1])
    np.testing.assert_allclose(fit.coef, np.r_[linreg.ols(X[:, :2], y).coef, np.zeros(6)], 1e-10)


def test_without_an_l1_term_it_is_ols_ridge_or_nnls():
    X, y = problem()
    twice = np.c_[X, 2 * X[:, 0]]
    np.testing.assert_allclose(linreg.lasso(twice, y, 0).coef, linreg.ols(twice, y).coef, 1e-10)
    ridge = linreg.ridge(X, y, 0.3 * len(y)).coef
    np.testing.assert_allclose(linreg.lasso(X, y, 0.3, l1_ratio=0).coef, ridge, 1e-10)
    np.testing.assert_allclose(linreg.lasso(X, y, np.array(0.3), l1_ratio=0).coef, ridge, 1e-8)
    fit = linreg.lasso(X, y, 0, positive=True, fit_intercept=False)
    np.testing.assert_allclose(fit.coef, scipy.optimize.nnls(X, y)[0], 1e-9)


@pytest.mark.parametrize("shape", [(60, 8), (12, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("x_unit", "y_unit"), [(1e-18, 1), (1e160, 1e-100), (1e-150, 1e140), (1, 1e-200)]
)
def test_units_do_not_matter(shape, x_unit, y_unit):
    X, y = problem(*shape)
    fit = linreg.lasso(X * x_unit, y * y_unit, 0.1 * x_unit * y_unit)
    np.testing.assert_allclose(fit.coef * x_unit / y_unit, linreg.lasso(X, y, 0.1).coef, 1e-9)


def test_offsets_constants_and_float32():
    X, y = problem()
    X, y = np.round(X * 64) / 64, np.round(y * 64) / 64
    expected = linreg.lasso(X, y, 0.1).coef
    moved = linreg.lasso(np.c_[X + 1.7e9, np.full(len(y), 0.1)], y + 1e9, 0.1)
    np.testing.assert_allclose(moved.coef, np.r_[expected, 0], 1e-9)
    single = linreg.lasso((X + 300).astype(np.float32), y.astype(np.float32), 0.1)
    assert single.coef.dtype == np.float32
    np.testing.assert_allclose(single.coef, expected, 1e-6)
    level = linreg.lasso(X, np.full(len(y), 3.0), 0.1)
    assert (level.converged, level.intercept, level.coef.any()) == (True, 3.0, False)


def test_very_uneven_weights():
    bits = (np.arange(16)[:, None] >> np.arange(4)) & 1
    weights = np.r_[1e20, np.ones(14), 1e20]
    fit = linreg.lasso(bits, bits @ [1, 2, 3, 4], 1e-28, sample_weight=weights)
    np.testing.assert_allclose(fit.coef, [1, 2, 3, 4], rtol=1e-4)


@pytest.mark.parametrize("shape", [(60, 8), (12, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize("k", [2, 20])
def test_each_problem_and_target_has_its_own_alpha(shape, k):
    rng = np.random.default_rng(0)
    X = np.stack([problem(*shape, seed)[0] for seed in range(3)])
    Y = X[..., :3] @ rng.normal(size=(3, k)) + rng.normal(size=(3, shape[0], k))
    alpha = rng.uniform(0.01, 1, (3, k))
    fit = linreg.lasso(X, Y, alpha, l1_ratio=0.9)
    for member, target in [(0, 0), (1, k - 1), (2, 1)]:
        expected = peer(X[member], Y[member, :, target], alpha[member, target], l1_ratio=0.9)
        np.testing.assert_allclose(fit.coef[member, :, target], expected.coef_, atol=1e-5)


def test_targets_and_members_that_do_not_fit_at_once(monkeypatch):
    rng = np.random.default_rng(0)
    X, Y, weights = problem()[0], rng.normal(size=(60, 5)), rng.integers(1, 4, (3, 60))
    expected = linreg.lasso(X, Y, 0.05, sample_weight=weights)
    monkeypatch.setattr("linreg.l1.sweep._FACE_BYTES", 2048)
    monkeypatch.setattr(linreg.backends.NUMPY, "batch_bytes", 2048)
    np.testing.assert_allclose(linreg.lasso(X, Y, 0.05, sample_weight=weights).coef, expected.coef)
    np.testing.assert_allclose(expected.coef[2].T, peer(X, Y, 0.05, weights[2]).coef_, atol=1e-8)


def test_one_bad_member_leaves_the_others_solved():
    X, y = (np.stack(arrays) for arrays in zip(*(problem(seed=s) for s in range(3)), strict=True))
    X[1, 5, 2] = np.nan
    X[2, :, 1] = X[2, :, 0] * (1 + 1e-7 * np.sin(np.arange(60)))
    with pytest.warns(linreg.ConvergenceWarning, match="1 of 3"):
        fit = linreg.lasso(X, y, [0.1, 0.1, 1e-12])
    assert fit.status.tolist() == [0, linreg.Status.INVALID_DATA, 0]
    assert np.isnan(fit.coef[1]).all()
    np.testing.assert_allclose(fit.coef[0], peer(X[0], y[0], 0.1).coef_, atol=1e-8)
    assert error(X[2], fit.coef[2], exact_optimum(X[2], y[2], 1e-12, fit.coef[2])) < 1e-6


def test_history_step_limit_and_warm_start(capsys):
    X, y = problem(100, 60)
    fit = linreg.lasso(X, y, 0.01, history=True, progress=True)
    assert "100%" in capsys.readouterr().err
    assert len(fit.history.loss) == fit.n_iter > 2
    assert (np.diff(fit.history.loss) <= 1e-12).all()
    loss = np.mean((y - fit.predict(X)) ** 2) + 0.02 * np.abs(fit.coef).sum()
    assert fit.history.loss[-1] == pytest.approx(loss)
    assert linreg.lasso(X, y, 0.01, start=fit).n_iter == 1
    np.testing.assert_allclose(linreg.lasso(X, y, 0.01, start=np.ones(60)).coef, fit.coef, 1e-8)
    with pytest.warns(linreg.ConvergenceWarning, match="max_iter"):
        assert linreg.lasso(X, y, 0.01, max_iter=1).status == linreg.Status.STEP_LIMIT
    assert linreg.lasso(X, y, 0.01, max_iter=40, tol=0).n_iter == 40
    assert linreg.lasso(X, y, 0.01, tol=0).converged


def test_frames_moments_and_groups():
    X, y = problem()
    expected = linreg.lasso(X, y, 0.1)
    moments = linreg.Moments.of(X[:7], y[:7]) + linreg.Moments.of(X[7:], y[7:])
    for fit in linreg.lasso(moments, alpha=0.1), linreg.lasso(pd.DataFrame(X), y, 0.1):
        np.testing.assert_allclose(fit.coef, expected.coef, 1e-9)
        assert fit.intercept == pytest.approx(expected.intercept, 1e-9)
    grouped = linreg.lasso(X, y, 0.1, groups=np.arange(60) >= 25)
    np.testing.assert_allclose(grouped.coef[0], peer(X[:25], y[:25], 0.1).coef_, atol=1e-8)


@pytest.mark.parametrize("shape", [(300, 40), (40, 300), (150, 30_000)], ids=str)
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_sparse_gives_the_dense_answer_without_a_square_matrix(shape, l1_ratio):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array(shape, density=max(0.02, 10 / shape[1]), rng=rng).tocsr()
    y = X[:, :30] @ rng.normal(size=30) + 0.1 * rng.normal(size=shape[0]) + 2
    tracemalloc.start()
    fit = linreg.lasso(X, y, 1e-3, l1_ratio=l1_ratio)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert fit.converged
    assert peak < 30e6
    dense = linreg.lasso(X.toarray(), y, 1e-3, l1_ratio=l1_ratio)
    np.testing.assert_allclose(fit.coef, dense.coef, atol=1e-6)
    assert fit.intercept == pytest.approx(dense.intercept, abs=1e-6)


def test_passes_over_the_rows_serve_where_no_gram_matrix_fits(backend, monkeypatch):
    X, y = problem()
    monkeypatch.setattr("linreg.l1.solve.LARGEST_ORDER", 0)
    fit = linreg.lasso(backend.to_device(X), backend.to_device(y), 0.1)
    assert fit.converged
    np.testing.assert_allclose(backend.to_host(fit.coef), peer(X, y, 0.1).coef_, atol=1e-6)


def test_a_dense_elastic_net_on_wide_data_forms_no_square_matrix():
    X, y = problem(20, 5000)
    tracemalloc.start()
    fit = linreg.lasso(X, y, 0.1, l1_ratio=1e-3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.count_nonzero(fit.coef) > 1000
    assert peak < 20 * X.nbytes
    assert violation(X, y, fit, 1e-4, 0.1 - 1e-4) < 1e-9


def test_inside_jit_and_vmap():
    import jax

    X, y = (array.astype(np.float32) for array in problem())
    alphas = np.float32([0.01, 0.1, -1])
    fits = jax.jit(jax.vmap(linreg.lasso, (None, None, 0)))(X, y, alphas)
    assert fits.status.tolist() == [0, 0, linreg.Status.INVALID_DATA]
    np.testing.assert_allclose(fits.coef[1], linreg.lasso(X, y, 0.1).coef, rtol=1e-5)


def test_derivatives_of_a_non_negative_fit_are_those_of_the_columns_in_use():
    jax = pytest.importorskip("jax")
    X, y = problem()
    weights = np.linspace(0.5, 2, len(y))
    used = np.flatnonzero(linreg.ridge(X, y, 0.5, sample_weight=weights, positive=True).coef)
    assert 0 < len(used) < X.shape[1]

    def ours(X, y, weights, alpha):
        return (linreg.ridge(X, y, alpha, sample_weight=weights, positive=True).coef ** 2).sum()

    def closed_form(X, y, weights, alpha):
        Z = (X - weights @ X / weights.sum())[:, used]
        hessian = (Z.T * weights) @ Z + alpha * np.eye(len(used))
        return (jax.numpy.linalg.solve(hessian, (Z.T * weights) @ y) ** 2).sum()

    with jax.enable_x64(True):
        found, expected = (
            jax.grad(each, (0, 1, 2, 3))(*map(jax.numpy.asarray, (X, y, weights, 0.5)))
            for each in (ours, jax.jit(closed_form))
        )
    for part, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(part, wanted, atol=1e-10)


def test_cupy_waits_once_a_step(standin):
    X, y = map(standin.asarray, problem(100, 60))

    def syncs(steps):
        with cupy_standin.counting() as count:
            linreg.lasso(X, y, 0.01, tol=0, max_iter=steps)
        return count.syncs, count.uploads

    assert np.subtract(syncs(12), syncs(2)).tolist() == [10, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": -1}, "alpha must be finite"),
        ({"alpha": [1, 2]}, "path function"),
        ({"l1_ratio": 1.5}, "l1_ratio"),
        ({"solver": "qr"}, "active-set"),
        ({"penalty_factor": [1, 2]}, "8 features"),
        ({"sample_weight": -np.ones(60)}, "negative"),
        ({"sample_weight": np.zeros(60)}, "Every sample_weight is zero"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        linreg.lasso(*problem(), **settings)
