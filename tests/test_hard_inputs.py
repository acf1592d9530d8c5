"""Ordinary data on which other libraries return wrong coefficients without a word."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import conditioned, exact_fit, fit_on, standardised_error

import linreg
from linreg.backends import cpu_launch, threads

BITS = np.array(list(itertools.product([0.0, 1.0], repeat=4)))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def two_column_cases():
    """(X, y, coef) of one shape, so that JAX compiles each rung once."""
    rng = np.random.default_rng(1)
    z, flag = rng.standard_normal((365, 2)), rng.integers(2, size=365)
    elapsed = 86_400.0 * np.arange(365)
    yield np.c_[1.7e9 + elapsed, flag], 1e-7 * elapsed + 5 * flag, [1e-7, 5]
    for x_unit, y_unit in [(1e-18, 1), (1e18, 1), (1e-200, 1e-200), (1e200, 1e200), (1e-170, 1)]:
        yield x_unit * z, y_unit * z @ [1, 2], np.array([1, 2]) * (y_unit / x_unit)
    yield z * [1e-150, 1e150], z @ [1, 2], [1e150, 2e-150]
    yield np.c_[np.full(365, 0.1), z[:, 0]], 3 * z[:, 0], [0, 3]
    yield z[:, [0, 0]] * [1, 2], z[:, 0], [0.2, 0.4]
    spiked = np.r_[[[1e12, 1e12]], z[1:]]
    yield spiked, spiked @ [1, 2], [1, 2]


def test_units_offsets_outliers_and_dependence(backend):
    for X, y, expected in two_column_cases():
        fit, coef, _ = fit_on(backend, X, y)
        assert fit.converged
        assert_allclose(coef, expected, rtol=1e-9)


@pytest.mark.parametrize("solver", ["qr", "svd", "cholesky", "gd", "cg", "sketch"])
def test_named_solvers_bear_extreme_units(solver):
    for X, y, expected in itertools.islice(two_column_cases(), 8):
        assert_allclose(linreg.ols(X, y, solver=solver).coef, expected, rtol=1e-5)


def test_offset_without_an_intercept():
    k = np.arange(50)
    fit = linreg.ols(np.c_[np.ones(50), 4.2e9 + 200 * k], 3 + 100 * k, fit_intercept=False)
    assert_allclose(fit.coef, [3 - 2.1e9, 0.5], rtol=1e-14)
    assert fit.intercept == 0


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("heavy", [1e10, 1e20, 1e26])
def test_uneven_weights(dtype, heavy):
    weights = np.r_[heavy, np.ones(14), heavy]
    fit = linreg.ols(BITS.astype(dtype), BITS @ [1, 2, 3, 4], sample_weight=weights)
    assert_allclose(fit.coef, [1, 2, 3, 4], rtol=1e-5 if dtype == np.float32 else 1e-11)
    assert fit.rank == 4


@pytest.mark.parametrize("order", "CF")
def test_float32_sums(rng, order):
    X = np.asarray(300 + rng.standard_normal((1_000_000, 2)), np.float32, order=order)
    fit = linreg.ols(X, (X.astype(float) @ [2, -1] + 5).astype(np.float32))
    assert_allclose(fit.coef, [2, -1], rtol=1e-6)
    assert fit.coef.dtype == fit.intercept.dtype == np.float32


def test_float32_conditioning(backend, rng):
    X = (rng.standard_normal((200_000, 2)) @ [[1, 1], [0, 0.01]]).astype(np.float32)
    assert_allclose(fit_on(backend, X, X @ np.float32([3, -2]))[1], [3, -2], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dummy_trap(backend, dtype):
    X = np.eye(3, dtype=dtype)[np.arange(300) % 3]
    fit, coef, intercept = fit_on(backend, X, X @ np.array([1, 2, 6], dtype))
    assert_allclose(np.r_[intercept, coef], [3, -2, -1, 3], rtol=1e-6)
    assert (fit.rank, fit.solver) == (2, "cholesky")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("offset", [0, 100])
def test_a_rounded_sum_of_columns_is_dependent(rng, dtype, offset):
    a, b = (offset + rng.standard_normal((2, 5000))).astype(dtype)
    fit = linreg.ols(np.c_[a, b, a + b], a + b, fit_intercept=bool(offset))
    assert_allclose(fit.coef, [1 / 3, 1 / 3, 2 / 3], rtol=1e-5)
    assert fit.rank == 2


@pytest.mark.parametrize("solver", ["auto", "svd", "gd", "cg", "sketch"])
def test_the_minimum_norm_is_in_the_users_units(rng, solver):
    z = rng.standard_normal((90, 2))
    X = np.c_[np.eye(3)[np.arange(90) % 3], z * [1e-18, 1e9], 4e9 * z[:, 1]]
    y = np.arange(90) % 3 + z @ [1, 17]
    assert_allclose(
        linreg.ols(X, y, solver=solver).coef[[0, 2, 3, 4, 5]], [-1, 1, 1e18, 1e-9, 4e-9], 1e-5
    )


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
def test_a_named_solver_says_when_it_is_not_enough(rng, solver):
    X = rng.standard_normal((40, 2)) @ [[1, 0, 1], [0, 1, 1]]
    with pytest.warns(linreg.ConvergenceWarning, match="dependent"):
        fit = linreg.ols(X, rng.standard_normal(40), solver=solver)
    assert (fit.converged, fit.solver) == (False, solver)


def test_a_problem_beyond_float64_is_flagged():
    with pytest.warns(linreg.ConvergenceWarning, match="ill-conditioned"):
        fit = linreg.ols(
            BITS,
            BITS @ [1, 2, 3, 4] + np.sin(np.arange(16)),
            sample_weight=np.r_[1e40, np.ones(14), 1e40],
        )
    assert fit.status == linreg.Status.INACCURATE


def test_coefficients_that_overflow_float32_are_flagged(rng):
    z = rng.standard_normal(20).astype(np.float32)
    with pytest.warns(linreg.ConvergenceWarning, match="range"):
        assert not linreg.ols(z * np.float32(1e-30), z * np.float32(1e30)).converged


@pytest.mark.parametrize(
    "column", [np.full(1000, 0.1), np.where(np.arange(1000) % 2, 0.3, 0.1 + 0.2)]
)
def test_a_column_that_is_constant_but_for_rounding(rng, column):
    y = rng.standard_normal(1000)
    fit = linreg.ols(column, y)
    assert (fit.coef[0], fit.rank) == (0, 0)
    assert fit.intercept == pytest.approx(y.mean())


def test_one_row_and_a_constant_target(rng):
    assert_allclose(linreg.ols([[3, 4]], [50], fit_intercept=False).coef, [6, 8])
    one = linreg.ols([[3, 4]], [50])
    assert (list(one.coef), one.intercept, one.rank) == ([0, 0], 50, 0)
    for solver in ("auto", "gd", "cg", "sgd"):
        flat = linreg.ols(rng.standard_normal((30, 2)), np.full(30, 0.7), solver=solver)
        assert (list(flat.coef), flat.intercept, flat.converged) == ([0, 0], 0.7, True)


def test_a_target_that_is_orthogonal_to_the_columns():
    for solver in ("auto", "gd"):
        fit = linreg.ols([-0.1, 0, 0.1], [0.3, 0, 0.3], solver=solver)
        assert fit.converged
        assert abs(fit.coef[0]) < 1e-15


def test_integers_beyond_float64():
    ticks = np.arange(50)
    fit = linreg.ols(1_700_000_000_000_000_000 + 7 * ticks, 14 * ticks)
    assert fit.coef[0] == pytest.approx(2, rel=1e-14)


def test_descent_in_raw_units_and_on_a_small_target(backend, rng):
    X = np.c_[rng.uniform(500, 4000, 200), rng.standard_normal(200)]
    for coef, intercept in (([0.1, 0], 20), ([1e-6, 2e-3], 0)):
        _, found, level = fit_on(backend, X, X @ coef + intercept, solver="gd")
        assert standardised_error(found, np.array(coef), X) < 1e-6
        assert level == pytest.approx(intercept, rel=1e-4, abs=1e-8)


@pytest.mark.parametrize("alpha", [0, 1e-30, 1e-8, 1, 1e12, 1e40, 1e200])
@pytest.mark.parametrize("solver", ["auto", "qr", "svd"])
def test_ridge_from_nothing_to_huge_on_uneven_columns(rng, alpha, solver):
    X = conditioned(rng, 40, 4, 1e7) * [1e-9, 1, 1e4, 1e9]
    y = rng.standard_normal(40)
    fit = linreg.ridge(X, y, alpha, penalty_factor=[1, 0, 2, 1], solver=solver)
    assert (
        standardised_error(fit.coef, exact_fit(X, y, penalty=alpha * np.array([1, 0, 2, 1]))[0], X)
        < 1e-11
    )


@pytest.mark.parametrize("condition", [1e1, 1e3, 1e6, 1e10])
def test_large_problems_with_an_answer_known_by_construction(rng, condition):
    """Rows come in equal pairs with opposite residuals, and every product is exact."""
    half = np.round(conditioned(rng, 15_000, 6, condition) * 2.0**38) * 2.0**-38
    coef, noise = rng.integers(1, 9, 6), np.round(rng.standard_normal(15_000) * 64) / 64
    X, y = np.r_[half, half], np.r_[half @ coef + noise, half @ coef - noise] + 3
    fit = linreg.ols(X, y)
    assert standardised_error(fit.coef, coef, X) < 1e-11
    assert condition / 4 < fit.condition < condition * 4
    assert (fit.passes == 1) == (condition == 1e1)


@pytest.mark.parametrize(("dtype", "p", "tol"), [(np.float32, 220, 1e-5), (np.float64, 400, 1e-11)])
def test_mixed_precision_keeps_the_contract(rng, dtype, p, tol):
    X = (rng.standard_normal((10_000, p)) + rng.standard_normal((10_000, 1)) + 5).astype(dtype)
    y = (X @ rng.standard_normal(p) + rng.standard_normal(10_000)).astype(dtype)
    centred = X.astype(float) - X.mean(axis=0, dtype=float)
    exact = np.linalg.lstsq(centred, y.astype(float) - y.mean(dtype=float))[0]
    assert standardised_error(linreg.ols(X, y).coef, exact, X) < tol


@pytest.mark.parametrize("weight", [2**-6, 2**-9, 2**-12])
def test_the_dummy_trap_behind_a_sum_that_holds_a_little_of_it(rng, weight):
    for _ in range(10):
        (a, b), dummies = np.round(64 * rng.standard_normal((2, 77))), np.eye(3)[np.arange(77) % 3]
        X = np.c_[a, b, a - 2 * b + weight * (dummies @ [1, 2, 0]), dummies]
        y = rng.standard_normal(77)
        with warnings.catch_warnings(action="ignore", category=linreg.ConvergenceWarning):
            fit, summarised = linreg.ols(X, y), linreg.ols(linreg.Moments.of(X, y))
        assert fit.rank == summarised.rank == 4
        assert not fit.converged or standardised_error(fit.coef, exact_fit(X, y)[0], X) < 1e-9


@pytest.mark.parametrize("row", [0, 5])
def test_a_huge_row_does_not_hide_a_small_difference_between_columns(backend, rng, row):
    a, b = np.round(64 * rng.standard_normal((2, 30)))
    X = np.c_[a, b, a - 2 * b]
    X[row] *= 2.0**24
    X[9, 2] += 2.0**-22
    y = rng.standard_normal(30)
    with warnings.catch_warnings(action="ignore", category=linreg.ConvergenceWarning):
        fit, coef, _ = fit_on(backend, X, y)
    assert fit.rank == 3
    assert not fit.converged or standardised_error(coef, exact_fit(X, y)[0], X) < 1e-9


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 1e-5), (np.float64, 1e-11)])
@pytest.mark.parametrize("kind", ["easy", "hard", "hard outside the sample"])
def test_a_sample_only_chooses_the_precision(rng, monkeypatch, dtype, tol, kind):
    monkeypatch.setattr(threads, "CORES", 2)
    monkeypatch.setattr("linreg.backends.numpy._TRIAL_WORK", 0)
    X = conditioned(rng, 45_000, 100, 1e3 if kind == "hard" else 3) + 2
    if kind == "hard outside the sample":
        X[1] *= 1e5
    X, asked = X.astype(dtype), []
    y = (X @ rng.standard_normal(100) + rng.standard_normal(len(X))).astype(dtype)
    exact = linreg.ols(X.astype(float), y, solver="qr", tol=0).coef
    gram = cpu_launch.gram

    def watched(rows, frame, *, single):
        asked.append(single)
        return gram(rows, frame, single=single)

    monkeypatch.setattr(cpu_launch, "gram", watched)
    assert standardised_error(linreg.ols(X, y).coef, exact, X) < tol
    assert any(asked) == (kind != "hard")


@pytest.mark.parametrize("solver", ["auto", "cg", "sketch"])
@pytest.mark.parametrize("weight", [None, 0.1])
@pytest.mark.parametrize("n", [3000, 30_000])
def test_the_dummy_trap_at_size_where_rounding_errors_add_up(solver, weight, n):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        levels, z = rng.integers(3, size=n), rng.standard_normal(n)
        X = np.c_[np.eye(3)[np.sort(levels) if seed % 2 else levels], z]
        y = X @ [1, 2, 6, 1] + rng.standard_normal(n)
        means = np.linalg.lstsq(X, y)[0]
        fit = linreg.ols(X, y, sample_weight=weight, solver=solver)
        assert fit.rank == 3
        assert_allclose(
            fit.coef, means - np.r_[[means[:3].mean()] * 3, 0], atol=1e-5 if fit.form else 1e-11
        )


@pytest.mark.parametrize("weight", [None, 0.1])
def test_the_dummy_trap_at_size_in_summaries_folds_and_standard_errors(weight):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        levels, z = rng.integers(3, size=30_000), rng.standard_normal(30_000)
        X = np.c_[np.eye(3)[np.sort(levels) if seed % 2 else levels], z]
        y = X @ [1, 2, 6, 1] + rng.standard_normal(len(X))
        fit = linreg.ols(X, y, sample_weight=weight)
        assert_allclose(linreg.ols(linreg.Moments.of(X, y, weight)).coef, fit.coef, atol=1e-11)
        assert_allclose(
            linreg.lasso(X, y, 0.0, sample_weight=weight).predict(X), fit.predict(X), atol=1e-5
        )
        folds = [linreg.cross_validate(Z, y, sample_weight=weight).mse for Z in (X, X[:, 1:])]
        assert_allclose(*folds, rtol=1e-9)
        assert np.isnan(linreg.infer(fit, X, y, sample_weight=weight).stderr[1:4]).all()


def test_sums_of_millions_of_equal_terms():
    a = np.repeat([0.1, 1.2], 2_200_000)
    X = np.c_[a, a + 0.063 * (np.arange(len(a)) % 2)]
    assert (
        standardised_error(linreg.ols(X, X @ [1, 2] + 0.1).coef, np.array([1, 2]), X[::1001])
        < 1e-11
    )


def test_one_row_that_differs_counts_among_any_number():
    x = np.full(300_000, 1e4, np.float32)
    x[7] += 1
    assert linreg.ols(x, 50 * (x - 1e4)).coef[0] == pytest.approx(50)


def with_dependent_columns(rng, n, dtype):
    """Indicators, a rounded sum and a copy in other units, among columns of uneven scale."""
    z = ((rng.standard_normal((n, 4)) + rng.choice([0, 5])) * 10 ** rng.uniform(-3, 3, 4)).astype(
        dtype
    )
    z[:, 1] *= z[:, 0].std() / z[:, 1].std()
    extra = [
        np.eye(3)[rng.integers(3, size=n)],
        z[:, :1] + z[:, 1:2],
        z[:, 2:3] * 2.0 ** rng.integers(-9, 9),
    ]
    X = np.concat([z, *extra], axis=1).astype(dtype)
    return X, X / X.std(axis=0) @ rng.standard_normal(9) + rng.standard_normal(n)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-11), (np.float32, 1e-5)])
@pytest.mark.parametrize("n", [40, 5000])
def test_plain_dependence_needs_no_svd_and_gets_its_answer(dtype, tol, n):
    quick = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, y = with_dependent_columns(rng, n, dtype)
        weights = rng.integers(3, size=n) if seed % 2 else None
        fit, careful = (linreg.ols(X, y, sample_weight=weights, solver=s) for s in ("auto", "svd"))
        assert fit.rank == careful.rank == 6
        assert standardised_error(fit.coef, careful.coef, X, weights) < tol
        quick += fit.solver == "cholesky"
    assert quick >= 12


def test_each_member_of_a_batch_has_its_own_dependence(backend, rng):
    X, y = rng.integers(-9, 9, (4, 30, 4)).astype(float), rng.standard_normal((4, 30))
    X[1, :, 3] = X[1, :, 0] - X[1, :, 1]
    X[2, :, 1:3] = X[2, :, :1] * [2, -4]
    X[3, :, 1] = X[3, :, 0] + 1e-9 * rng.standard_normal(30)
    fit, coef, _ = fit_on(backend, X, y)
    assert backend.to_host(fit.rank).tolist() == [4, 3, 2, 4]
    for member in range(4):
        assert (
            standardised_error(coef[member], exact_fit(X[member], y[member])[0], X[member]) < 1e-11
        )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("place", [0, 7])
def test_a_huge_row_makes_no_columns_dependent(rng, dtype, place):
    X = rng.integers(1, 99, (50, 2)).astype(dtype)
    X[place] = 2.0**40
    assert_allclose(linreg.ols(X, X.astype(float) @ [1, 2]).coef, [1, 2], rtol=1e-5)


@pytest.mark.parametrize("distance", [1e-7, 1e-10, 1e-13])
def test_columns_that_differ_in_one_row_are_not_dependent(rng, distance):
    X = rng.standard_normal((60, 3))[:, [0, 0, 1]]
    X[17, 1] += distance
    y = rng.standard_normal(60)
    assert standardised_error(linreg.ols(X, y).coef, exact_fit(X, y)[0], X) < 1e-11


def test_nearly_square_ridge_on_uneven_scales_needs_no_basis_of_the_row_space(rng):
    X, y = rng.standard_normal((30, 32)) * np.geomspace(1e-4, 1e4, 32), rng.standard_normal(30)
    fit = linreg.ridge(X, y, 1.0)
    assert standardised_error(fit.coef, exact_fit(X, y, penalty=1.0)[0], X) < 1e-11
    assert fit.solver == "cholesky"


@pytest.mark.filterwarnings("ignore::linreg.ConvergenceWarning")
@pytest.mark.parametrize("trouble", ["a huge row", "far-apart units"])
def test_a_least_norm_that_rounding_has_tilted_is_mended_or_flagged(trouble):
    right = 0
    for seed in range(25):
        rng = np.random.default_rng(seed)
        base = np.round(conditioned(rng, 40, 3, 100) * 2.0**20)
        base[19] *= 2.0**10 if trouble == "a huge row" else 1
        X = np.c_[base, base @ rng.integers(-3, 4, (3, 2)), np.eye(3)[np.arange(40) % 3]]
        X *= 2.0 ** rng.integers(-30, 30, 8) if trouble == "far-apart units" else 1
        y = X / X.std(axis=0) @ rng.standard_normal(8) + rng.standard_normal(40)
        fit = linreg.ols(X, y)
        if fit.converged:
            assert standardised_error(fit.coef, exact_fit(X, y)[0], X) < 1e-9
            right += 1
    assert right >= (25 if trouble == "a huge row" else 15)
