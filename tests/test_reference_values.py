"""Textbook values, NIST's certified problems and published data sets."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import exact_fit, fit_on, standardised_error
from sklearn.model_selection import train_test_split

import linreg
from linreg.solvers import GradientDescent

WEEKS = np.array([
    [230, 37, 69, 22.1], [44, 39, 45, 10.4], [17, 45, 69, 9.3], [151, 41, 58, 18.5],
    [180, 10, 58, 12.9], [8, 49, 75, 7.2], [57, 32, 23, 11.8], [120, 19, 11, 13.2],
    [8, 35, 65, 4.8], [199, 3, 70, 10.6],
])  # fmt: skip
SPEND, REVENUE = WEEKS[:, :3], WEEKS[:, 3]
NIST_LIMITS = {
    "Norris": 14.1, "Pontius": 13.5, "NoInt1": 14.7, "NoInt2": 15, "Filip": 7.6, "Longley": 14.6,
    "Wampler1": 15, "Wampler2": 13.2, "Wampler3": 15, "Wampler4": 15, "Wampler5": 15,
}  # fmt: skip


@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_ten_weeks_of_advertising(backend, solver):
    fit, coef, intercept = fit_on(backend, SPEND, REVENUE, solver=solver, tol=1e-9)
    assert_allclose(coef, [0.076566, 0.264870, -0.078233], atol=5e-7)
    assert_allclose(intercept, 0.353285, atol=5e-7)
    assert_allclose(fit.predict([[100, 40, 30]]), [16.2577], atol=5e-5)


def test_descent_takes_the_textbooks_steps(backend):
    ones_first, theta, losses = np.c_[np.ones(10), SPEND], np.zeros(4), []
    for _ in range(60):
        theta = theta - 2e-5 * (2 / 10) * ones_first.T @ (ones_first @ theta - REVENUE)
        losses.append(np.mean((ones_first @ theta - REVENUE) ** 2))
    for form in ("data", "gram"):
        solver = GradientDescent(2e-5, standardize=False, form=form)
        fit, *found = fit_on(
            backend, SPEND, REVENUE, solver=solver, tol=0, max_iter=60, history=True
        )
        assert_allclose(np.r_[found[1], found[0]], theta, rtol=1e-12)
        assert_allclose(backend.to_host(fit.history.loss), losses, rtol=1e-12)
        assert (fit.n_iter, fit.form, fit.solver) == (60, form, "gd")


def test_a_rate_past_the_bound_diverges_and_the_warning_names_the_bound():
    with pytest.warns(linreg.ConvergenceWarning, match=r"diverges above 5\.19e-05"):
        fit = linreg.ols(SPEND, REVENUE, solver=GradientDescent(1e-4, False), history=True)
    assert fit.status == linreg.Status.DIVERGED
    assert np.isnan(fit.coef).all()
    assert fit.history.loss[-1] > fit.history.loss[0]
    assert linreg.ols(SPEND, REVENUE, solver=GradientDescent(0.1), max_iter=500).converged


def test_a_line_by_ten_thousand_steps():
    solver = GradientDescent(0.08, standardize=False)
    fit = linreg.ols([1, 2, 3, 4, 5], [5, 7, 9, 11, 13], solver=solver, tol=0, max_iter=10_000)
    assert_allclose([fit.coef[0], fit.intercept], [2, 3], rtol=1e-12)


def test_california_housing(backend, data_dir):
    table = pd.read_csv(data_dir / "california_housing.csv").to_numpy()
    train, test = train_test_split(table, test_size=0.2, random_state=42)
    for solver in ("auto", "gd"):
        fit, *_ = fit_on(backend, train[:, :-1], train[:, -1], solver=solver)
        score = fit.score(backend.to_device(test[:, :-1]), backend.to_device(test[:, -1]))
        assert float(score) == pytest.approx(0.575788, abs=1e-6)


@pytest.mark.parametrize("backend", ["numpy", "jax"], indirect=True)
def test_nist(backend, data_dir):
    for name, problem in json.loads((data_dir / "nist" / "certified.json").read_text()).items():
        X, y, certified = (np.array(problem[key], float) for key in ("x", "y", "coef"))
        X = X ** np.arange(1, problem["degree"] + 1) if problem["degree"] else X
        for tol, needed in ((None, min(11, NIST_LIMITS[name] - 0.5)), (0, NIST_LIMITS[name] - 0.5)):
            _, coef, intercept = fit_on(backend, X, y, fit_intercept=problem["intercept"], tol=tol)
            found = np.r_[intercept, coef] if problem["intercept"] else coef
            assert np.abs(found / certified - 1).max() <= 10.0**-needed, (name, tol)


def test_gasoline_spectra_are_solved_in_the_dual(data_dir):
    table = pd.read_csv(data_dir / "gasoline_nir.csv").to_numpy()
    X, y = table[:, 1:], table[:, 0]
    centred = X - X.mean(axis=0)
    fit = linreg.ols(X, y)
    assert fit.rank == 59
    assert standardised_error(fit.coef, np.linalg.pinv(centred, 1e-10) @ (y - y.mean()), X) < 1e-11
    few = X[:20, ::16]
    exact, _ = exact_fit(few, y[:20], penalty=1e-6)
    assert standardised_error(linreg.ridge(few, y[:20], 1e-6).coef, exact, few) < 1e-11
