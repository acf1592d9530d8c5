"""`Moments` against exact answers, however the rows are cut and merged."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import conditioned, exact_fit, standardised_error
from scipy.sparse import coo_array

import linreg
from linreg import Moments, digest


def sample(n=300, p=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p)) + rng.uniform(-5, 5, p)
    return X, X @ np.arange(1, p + 1) + rng.standard_normal(n), rng.uniform(0.1, 3, n)


def pieces(height, *arrays):
    tops = range(0, len(arrays[0]), height)
    return [Moments.of(*(array[top : top + height] for array in arrays)) for top in tops]


def householder(X, y):
    """The peer that the contract names: QR on centred, scaled columns."""
    centred = X - X[0]
    centred -= centred.mean(axis=0)
    scale = np.linalg.norm(centred, axis=0)
    Q, R = np.linalg.qr(centred / scale)
    return np.linalg.solve(R, Q.T @ (y - y[0] - (y - y[0]).mean())) / scale


@pytest.fixture
def qr_calls(monkeypatch):
    calls, original = [], digest.survey
    monkeypatch.setattr(digest, "survey", lambda *a: calls.append(1) or original(*a))
    return calls


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("height", [1, 3, 77, 300])
@pytest.mark.parametrize("alpha", [0.0, 40.0])
def test_any_chunks_in_any_order_give_the_exact_fit(height, intercept, alpha):
    X, y, w = sample()
    parts = pieces(height, X, y, w)
    np.random.default_rng(1).shuffle(parts)
    moments = sum(parts)
    fit = linreg.ridge(moments, alpha=alpha, fit_intercept=intercept)
    coef, level = exact_fit(X, y, w, alpha, intercept)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-12)
    assert fit.intercept == pytest.approx(level, abs=1e-11)
    assert (moments.n_rows, moments.weight) == (300, pytest.approx(w.sum()))


@pytest.mark.parametrize("n", [200, 4200])
def test_every_backend_summarises_and_gets_its_own_arrays_back(backend, n):
    X, y, _ = sample(2 * n)
    first, second = (
        Moments.of(backend.to_device(X[rows]), backend.to_device(y[rows]))
        for rows in (slice(n), slice(n, None))
    )
    fit = linreg.ols(first + second)
    assert type(fit.coef) is type(backend.to_device(y))
    np.testing.assert_allclose(backend.to_host(fit.coef), householder(X, y), rtol=1e-12)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**31),
    condition=st.sampled_from([1, 1e2, 1e5, 1e8, 1e11]),
    noise=st.sampled_from([0, 1e-8, 1]),
    offset=st.sampled_from([0, 10]),
    height=st.sampled_from([2, 25, 120]),
)
def test_as_accurate_as_householder(seed, condition, noise, offset, height):
    rng = np.random.default_rng(seed)
    X = (conditioned(rng, 120, 5, condition) + offset) * 10.0 ** rng.integers(-8, 8, 5)
    y = X @ (1 / X.std(axis=0)) + noise * rng.standard_normal(120)
    exact, _ = exact_fit(X, y)
    error = standardised_error(linreg.ols(sum(pieces(height, X, y))).coef, exact, X)
    peer = standardised_error(householder(X, y), exact, X)
    assert error <= max(30 * peer, 5e-15 * condition)


@pytest.mark.parametrize("condition", [10, 300, 1e4, 1e6, 1e9])
@pytest.mark.parametrize("noise", [0, 1e-3])
def test_large_chunks_are_as_accurate_as_householder(condition, noise):
    rng = np.random.default_rng(0)
    X = conditioned(rng, 6000, 8, condition) + 3
    y = X.sum(axis=1) + noise * rng.standard_normal(6000)
    exact = linreg.ols(X, y, tol=0).coef
    error = standardised_error(linreg.ols(sum(pieces(3000, X, y))).coef, exact, X)
    assert error <= max(
        10 * standardised_error(householder(X, y), exact, X), 1e-15 * condition, 1e-13
    )


def test_ill_conditioned_chunks_of_a_better_whole(backend):
    t = np.linspace(0, 1, 4 * 4200)
    X, y = np.vander(t, 5)[:, :4], np.sin(5 * t)
    parts = (
        map(backend.to_device, pair) for pair in zip(np.split(X, 4), np.split(y, 4), strict=True)
    )
    coef = backend.to_host(linreg.ols(sum(Moments.of(*pair) for pair in parts)).coef)
    assert standardised_error(coef, linreg.ols(X, y, tol=0).coef, X) < 1e-12


def test_sparse_chunks():
    X, y, _ = sample()
    fit = linreg.ols(Moments.of(coo_array(X[:99]), y[:99]) + Moments.of(X[99:], y[99:]))
    np.testing.assert_allclose(fit.coef, householder(X, y), rtol=1e-12)


def test_only_hard_chunks_pay_for_qr(qr_calls):
    X, y, w = sample(5000)
    X[:, 2] = 0.1
    Moments.of(X, y, w)
    exact = Moments.of(X + 1e9, (X + 1e9) @ [1.0, 2, 0, 4])
    assert not qr_calls
    np.testing.assert_allclose(linreg.ols(exact).coef, [1, 2, 0, 4], atol=1e-7)
    X[:, 2] = X[:, 0] + 1e-4 * np.random.default_rng(1).standard_normal(5000)
    Moments.of(X, y)
    assert not qr_calls
    X[:, 2] = X[:, 0] + 1e-10 * y
    Moments.of(X, y)
    assert qr_calls


def test_a_column_that_is_constant_within_each_chunk():
    X, y, _ = sample(15000)
    X[:, 0] = 1.7e9 + 86400 * (np.arange(15000) // 5000)
    y += 1e-5 * (X[:, 0] - 1.7e9)
    fit = linreg.ols(sum(pieces(5000, X, y)))
    assert standardised_error(fit.coef, householder(X, y), X) < 1e-12


@pytest.mark.parametrize("height", [7, 5000])
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "w_unit"),
    [(1e-170, 1, 1), (1e200, 1e200, 1), (1e-250, 1e-250, 1e200), (1, 1, 1e-280), (1e150, 1, 1e250)],
)
def test_extreme_magnitudes(x_unit, y_unit, w_unit, height):
    X, y, w = sample(2 * height + 10)
    fit = linreg.ols(sum(pieces(height, X * x_unit, y * y_unit, w * w_unit)))
    expected = linreg.ols(X, y, sample_weight=w)
    np.testing.assert_allclose(fit.coef * (x_unit / y_unit), expected.coef, rtol=1e-11)


def test_offsets_cost_no_digits():
    rng = np.random.default_rng(0)
    elapsed, flag = 86400 * np.arange(365), rng.integers(2, size=365)
    for times in (1.7e15 + elapsed, 1_700_000_000_000_000_001 + elapsed):
        X = np.column_stack([times, flag])
        fit = linreg.ols(sum(pieces(10, X, 1e-7 * elapsed + 5 * flag)))
        np.testing.assert_allclose(fit.coef, [1e-7, 5], rtol=1e-13)


def test_an_offset_without_an_intercept():
    k = np.arange(50.0)
    X = np.column_stack([np.ones(50), 4.2e9 + 200 * k])
    fit = linreg.ols(sum(pieces(7, X, 3 + 100 * k)), fit_intercept=False)
    assert fit.coef[1] == pytest.approx(0.5, rel=1e-9)


@pytest.mark.parametrize("height", [1, 5, 16])
def test_uneven_weights(height):
    bits = (np.arange(16)[:, None] >> np.arange(4) & 1).astype(float)
    weights = np.ones(16)
    weights[[0, -1]] = 1e20
    fit = linreg.ols(sum(pieces(height, bits, bits @ [1, 2, 3, 4], weights)))
    np.testing.assert_allclose(fit.coef, [1, 2, 3, 4], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("height", [1, 40, 6000])
def test_rank_follows_the_rounding_of_the_input(dtype, height):
    n = max(1200, 2 * height)
    levels = np.eye(3, dtype=dtype)[np.arange(n) % 3]
    fit = linreg.ols(sum(pieces(height, levels, levels @ np.array([1, 2, 6], dtype))))
    assert (fit.rank, fit.coef.dtype) == (2, dtype)
    np.testing.assert_allclose([*fit.coef, fit.intercept], [-2, -1, 3, 3], rtol=1e-6)

    a = 300 + np.random.default_rng(0).standard_normal((n, 1))
    X = (a * [1, 0.3, 0.7, 1.1, 5.3]).astype(dtype)
    assert linreg.ols(sum(pieces(max(height, 40), X, a[:, 0]))).rank == 1


def test_a_constant_column_and_a_single_row():
    fit = linreg.ols(sum(pieces(30, np.full(1000, 0.1), np.arange(1000.0))))
    assert (fit.coef[0], fit.rank, fit.intercept) == (0, 0, pytest.approx(499.5))
    fit = linreg.ols(Moments.of([[1.0, 2.0]], [3.0]))
    assert (*fit.coef, fit.intercept) == (0, 0, 3)


def test_fewer_rows_than_features_give_the_minimum_norm():
    X, y, _ = sample(5, 9)
    fit = linreg.ols(sum(pieces(2, X, y)))
    np.testing.assert_allclose(fit.coef, exact_fit(X, y)[0], rtol=1e-10)
    assert fit.rank == 4


@pytest.mark.parametrize("n", [60, 12000])
def test_many_targets(n):
    X, _, _ = sample(n)
    rng = np.random.default_rng(1)
    Y, alphas = X @ rng.standard_normal((4, 90)) + rng.standard_normal((n, 90)), np.arange(90) % 2
    fit = linreg.ridge(sum(pieces(n // 2, X, Y)), alpha=alphas)
    np.testing.assert_allclose(fit.coef, linreg.ridge(X, Y, alphas).coef, atol=1e-11)


def test_the_other_solvers_take_moments():
    X, y, w = sample()
    moments = sum(pieces(50, X, y, w))
    for function, options in [
        (linreg.lasso, {"alpha": 1.5, "l1_ratio": 0.9}),
        (linreg.lasso_path, {"alphas": 5}),
        (linreg.ridge_path, {"alphas": [1.0, 100.0]}),
        (linreg.ols, {"solver": "gd", "history": True}),
        (linreg.ols, {"positive": True}),
    ]:
        fit, expected = function(moments, **options), function(X, y, sample_weight=w, **options)
        np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-5, atol=1e-12)
        np.testing.assert_allclose(fit.intercept, expected.intercept, atol=1e-4)
        if fit.history:
            assert fit.history.loss[-1] == pytest.approx(expected.history.loss[-1])


@pytest.mark.parametrize("function", [linreg.ridge_cv, linreg.lasso_cv, linreg.cross_validate])
def test_what_needs_rows_refuses_moments(function):
    with pytest.raises(TypeError, match="needs the rows themselves"):
        function(Moments.of(*sample()), None)


def test_frames_are_aligned_by_name():
    X, y, _ = sample()
    table, targets = pd.DataFrame(X, columns=list("abcd")), pd.DataFrame({"u": y, "v": -y})
    first = Moments.of(table[:100], targets[:100])
    fit = linreg.ols(first + Moments.of(table[100:][list("dbac")], targets[100:][["v", "u"]]))
    assert fit.feature_names == tuple("abcd")
    np.testing.assert_allclose(fit.coef, np.outer(householder(X, y), [1, -1]), rtol=1e-12)
    with pytest.raises(ValueError, match=r"lack \['d'\] and add \['e'\]"):
        first + Moments.of(table.rename(columns={"d": "e"}), targets)


@pytest.mark.parametrize("n", [20, 5000])
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (0, np.nan, "X holds NaN in row 7"),
        (1, np.inf, "y holds infinity in row 7"),
        (2, -1, r"sample_weight is negative \(-1.0\) in row 7"),
    ],
)
def test_a_bad_chunk_is_refused_and_nothing_is_lost(n, part, value, message):
    arrays = sample(n)
    total = Moments.of(*arrays)
    before = pickle.dumps(total)
    arrays[part][7] = value
    with pytest.raises(ValueError, match=message):
        total += Moments.of(*arrays)
    with pytest.raises(ValueError, match="3 features cannot join rows with 4"):
        total += Moments.of(*sample(p=3))
    assert pickle.dumps(total) == before


@pytest.mark.parametrize("n", [20, 5000])
def test_rows_that_do_not_count(n):
    X, y, w = sample(n)
    expected = linreg.ols(X[1:], y[1:], sample_weight=w[1:]).coef
    X[0], w[0] = np.nan, 0
    nothing = Moments.of(X[:0], y[:0]) + Moments.of(X, y, 0 * w)
    np.testing.assert_allclose(linreg.ols(nothing + Moments.of(X, y, w)).coef, expected, rtol=1e-12)
    with pytest.raises(ValueError, match="Every sample_weight is zero"):
        linreg.ols(nothing)


def test_moments_are_small_immutable_and_picklable():
    X, y, _ = sample(5000)
    few, many = Moments.of(X[:10], y[:10]), sum(pieces(100, X, y))
    assert len(pickle.dumps(many)) <= len(pickle.dumps(few)) + 16
    assert np.array_equal(linreg.ols(pickle.loads(pickle.dumps(many))).coef, linreg.ols(many).coef)
    assert repr(many) == "Moments(n_rows=5000, n_features=4, n_targets=1, weight=5000)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        many.n_rows = 0


def test_misuse_is_named():
    X, y, _ = sample()
    with pytest.raises(TypeError, match="alpha by name"):
        linreg.ridge(Moments.of(X, y), 2.0)
    with pytest.raises(ValueError, match="one problem"):
        Moments.of(X[None], y[None])
    with pytest.raises(ValueError, match="Rescale"):
        Moments.of([1e308], [0.0]) + Moments.of([-1e308], [1.0])


def test_a_frame_may_hold_its_target_and_weights():
    table = pd.DataFrame({"w": [1, 2, 3, 0], "y": [3, 5, 7, 0], "x": [1, 2, 3, 4]})
    fit = linreg.ols(linreg.Moments.of(table, "y", "w"))
    assert fit.feature_names == ("x",)
    np.testing.assert_allclose([fit.intercept, *fit.coef], [1, 2])
