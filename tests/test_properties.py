"""Seeded random problems against mpmath, and the invariances of the accuracy contract."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import conditioned, exact_fit, fit_on, standardised_error

import linreg

TOL = {np.dtype(np.float64): 1e-11, np.dtype(np.float32): 1e-5}


def draw_problem(seed, shape=None):
    rng = np.random.default_rng(seed)
    single, wide = rng.random() < 0.25 and not shape, rng.random() < 0.2
    n, p = shape or (
        (4, rng.integers(4, 9)) if wide else (rng.integers(12, 50), rng.integers(1, 8))
    )
    digits = rng.uniform(0, 4 if single else 12) * (rng.random() < 0.7)
    X = conditioned(rng, n, p, 10**digits)
    y = X @ rng.standard_normal(p) + rng.choice([0, 1e-6, 1, 1e3]) * rng.standard_normal(n)
    kind = rng.choice(["plain", "offset", "outlier", "sorted", "constant"])
    if kind == "offset":
        X, y = X + 10 ** rng.uniform(0, (4 if single else 12) - digits, p), y + 1e3
    elif kind == "outlier" and digits < 1:
        X[rng.integers(n)] *= 10 ** rng.uniform(3, 11)
    elif kind == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    elif kind == "constant" and p > 1:
        X[:, 0] = 0.1
    reach = rng.choice([0, 10, 30] if single or p >= n else [0, 10, 60, 450])
    X, y = X * 2.0 ** rng.integers(-reach, reach + 1, p), y * 2.0 ** rng.integers(-reach, reach + 1)
    X = np.asarray(X, np.float32 if single else np.float64, order=rng.choice(["C", "F"]))
    weights = rng.uniform(0.1, 3, n) * np.r_[1, 1, 1, rng.random(n - 3) < 0.8]
    X[weights == 0] = np.nan
    alpha = 0.0 if rng.random() < 0.6 else 10 ** rng.uniform(-12, 14)
    if not shape and rng.random() < 0.5:
        X, y, weights = X[weights > 0], y[weights > 0], None
    return X, y.astype(X.dtype), weights, alpha, bool(rng.random() < 0.75)


def true_error(coef, X, y, weights, alpha, intercept):
    exact, _ = exact_fit(X, y, weights, alpha, intercept)
    return standardised_error(coef, exact, X, weights, intercept)


seeds = st.integers(0, 2**32)


@given(seeds)
@settings(max_examples=300)
def test_the_default_meets_its_tolerance(seed):
    X, y, weights, alpha, intercept = problem = draw_problem(seed)
    fit = linreg.ridge(X, y, alpha, sample_weight=weights, fit_intercept=intercept)
    assert true_error(fit.coef, *problem) <= TOL[X.dtype]


def test_each_member_of_a_batch_meets_it_on_every_backend(backend):
    problems = [draw_problem(seed, shape=(20, 4))[:4] for seed in range(40)]
    X, y, weights, alphas = map(np.array, zip(*problems, strict=True))
    _, coef, _ = fit_on(backend, X, y, alphas, sample_weight=weights)
    errors = [true_error(c, *problem, True) for c, problem in zip(coef, problems, strict=True)]
    assert max(errors) <= 1e-11


@pytest.mark.parametrize("solver", ["cholesky", "qr", *linreg.solvers.BY_NAME])
@given(seeds)
@settings(max_examples=25)
def test_converged_is_never_said_of_a_point_far_from_the_optimum(solver, seed):
    X, y, weights, alpha, intercept = problem = draw_problem(seed)
    options = {"sample_weight": weights, "fit_intercept": intercept, "tol": 1e-4, "max_iter": 100}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", linreg.ConvergenceWarning)
        fit = linreg.ridge(X, y, alpha, solver=solver, **options)
    assert fit.converged == (not caught)
    assert not fit.converged or true_error(fit.coef, *problem) <= 1e-2


@given(seeds)
@settings(max_examples=40)
def test_units_offsets_order_and_layout_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    X = np.round(conditioned(rng, 2000, 5, 10 ** rng.uniform(0, 6)) * 2.0**26) * 2.0**-26
    y = X @ rng.standard_normal(5) + rng.standard_normal(2000)
    units, order = 2.0 ** rng.integers(-300, 300, 5), rng.permutation(2000)
    moved = np.asfortranarray(((X + rng.integers(-(10**7), 10**7, 5)) * units)[order])
    assert (
        standardised_error(linreg.ols(moved, y[order]).coef * units, linreg.ols(X, y).coef, X)
        < 2e-11
    )


@given(seeds)
@settings(max_examples=25)
def test_an_integer_weight_repeats_a_row(seed):
    rng = np.random.default_rng(seed)
    X, y, counts = rng.standard_normal((30, 3)), rng.standard_normal(30), rng.integers(4, size=30)
    repeated = linreg.ridge(X.repeat(counts, axis=0), y.repeat(counts), 2.0)
    X[counts == 0], y[counts == 0] = np.inf, np.nan
    for solver, tol in (("auto", 1e-11), ("svd", 1e-11), ("cg", 1e-5), ("svrg", 1e-5)):
        weighted = linreg.ridge(X, y, 2.0, sample_weight=counts, solver=solver)
        assert standardised_error(weighted.coef, repeated.coef, X, counts) < tol
