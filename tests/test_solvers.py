"""One contract over every iterative solver, and what is particular to each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import conditioned, fit_on, standardised_error
from sklearn.datasets import load_diabetes

import linreg
from linreg import Status
from linreg.solvers import BY_NAME, SGD, SVRG, Adam, GradientDescent, Nesterov, Sketch, Solver

RNG = np.random.default_rng(0)
X = conditioned(RNG, 300, 3, 3) * [1e-3, 1, 1e4] + [5, -200, 1e6]
Y = X @ [1e3, 2, 1e-4] + 0.3 * RNG.standard_normal(300)
WEIGHTS = RNG.uniform(0, 2, 300)


class Momentum(NamedTuple):
    theta: Any
    velocity: Any


@dataclass(frozen=True)
class HeavyBall(Solver):
    momentum: float = 0.5

    def init(self, objective, theta):
        return Momentum(theta, objective.xp.zeros_like(theta))

    def step(self, objective, state):
        pull = objective.step_size * objective.gradient(state.theta)
        velocity = self.momentum * state.velocity - pull
        return Momentum(state.theta + velocity, velocity)


@pytest.mark.parametrize(
    "solver", [*(kind() for kind in BY_NAME.values()), HeavyBall()], ids=lambda s: s.name
)
def test_defaults_converge_on_raw_units_and_agree_across_backends(backend, solver):
    alphas = np.array([0, 50.0])
    options = {"sample_weight": WEIGHTS, "solver": solver}
    fit, coef, _ = fit_on(backend, X[None], Y[None], alphas, **options)
    exact = linreg.ridge(X[None], Y[None], alphas, sample_weight=WEIGHTS).coef
    for found, wanted in zip(coef, exact, strict=True):
        assert standardised_error(found, wanted, X, WEIGHTS) <= solver.default_tol
    on_host = linreg.ridge(X[None], Y[None], alphas, **options)
    assert backend.to_host(fit.n_iter).tolist() == on_host.n_iter.tolist()
    assert fit.solver == solver.name


@pytest.mark.parametrize("name", BY_NAME)
def test_steps_history_and_warm_starts(name):
    fixed = linreg.ols(X, Y, solver=name, tol=0, max_iter=7, history=True)
    assert (fixed.n_iter, len(fixed.history.loss), fixed.converged) == (7, 7, False)
    assert fixed.history.loss[-1] == pytest.approx(linreg.metrics.mse(Y, fixed.predict(X)))
    assert_allclose(linreg.ols(X, Y, solver=name, tol=0, max_iter=7).coef, fixed.coef, rtol=1e-12)
    exact = linreg.ols(X, Y)
    assert linreg.ols(X, Y, solver=name, start=exact).n_iter == 0
    assert linreg.ols(X, Y, solver=name, start=exact.coef).n_iter == 0
    with pytest.warns(linreg.ConvergenceWarning, match="stopped after 1 steps"):
        short = linreg.ols(np.c_[X, X[:, 0] ** 2], Y, solver=name, max_iter=1, tol=1e-15)
    assert short.status == Status.STEP_LIMIT
    assert np.isfinite(short.coef).all()


@pytest.mark.parametrize("name", ["gd", "nesterov", "cg", "svrg", "sketch"])
def test_float32_and_many_targets(name):
    Z = (conditioned(RNG, 2000, 4, 3) + 300).astype(np.float32)
    targets = Z @ RNG.standard_normal((4, 3)).astype(np.float32) * np.float32([1, 1e-6, 1e6])
    fit, exact = linreg.ols(Z, targets, solver=name), linreg.ols(Z, targets)
    assert fit.coef.dtype == np.float32
    assert max(standardised_error(fit.coef[:, j], exact.coef[:, j], Z) for j in range(3)) < 1e-4


def test_a_sweep_of_learning_rates_is_one_batch(backend):
    rates = np.array([0.05, 0.2, 5.0])
    with pytest.warns(linreg.ConvergenceWarning, match="diverged: 1 of 3"):
        fit, coef, _ = fit_on(backend, X, Y, solver=GradientDescent(rates), history=True)
    assert backend.to_host(fit.status).tolist() == [0, 0, Status.DIVERGED]
    assert fit.history.loss.shape == (backend.to_host(fit.n_iter).max(), 3)
    assert_allclose(coef[1], linreg.ols(X, Y, solver=GradientDescent(0.2)).coef, rtol=1e-10)


@pytest.mark.parametrize("kappa", [100, 2500])
def test_descent_and_nesterov_converge_at_their_theoretical_rates(kappa):
    Z = conditioned(np.random.default_rng(1), 200, 8, kappa**0.5)
    y, steps = Z @ np.ones(8), 12 * int(kappa**0.5)

    def errors(kind, steps):
        solver = kind(learning_rate=0.5, standardize=False)
        options = {"fit_intercept": False, "tol": 0, "max_iter": steps, "history": True}
        return linreg.ols(Z, y, solver=solver, **options).history.error

    descent = errors(GradientDescent, 8 * kappa)
    assert 1 - descent[-1] / descent[-2] == pytest.approx(1 / kappa, rel=0.01)
    accelerated = errors(Nesterov, steps)
    assert 1 - (accelerated[-1] / accelerated[0]) ** (1 / steps) > 0.5 / kappa**0.5


def test_the_sketch_barely_notices_conditioning(backend):
    steps = []
    for condition in (10, 1e4, 1e8):
        Z = conditioned(np.random.default_rng(2), 3000, 8, condition)
        fit, coef, _ = fit_on(backend, Z, Z @ np.ones(8), solver="sketch")
        assert standardised_error(coef, np.ones(8), Z) < 1e-6
        steps.append(fit.n_iter)
    assert max(steps) <= 20


def test_the_sketch_keeps_rows_that_alone_carry_a_column():
    Z = np.c_[np.eye(20_000, 30), np.random.default_rng(3).standard_normal(20_000)]
    for seed in range(3):
        assert_allclose(linreg.ols(Z, Z @ np.ones(31), solver=Sketch(seed=seed)).coef, 1, rtol=1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam", "svrg"])
def test_minibatch_defaults_converge_on_noisy_correlated_data(name):
    Z, y = load_diabetes(return_X_y=True, scaled=False)
    assert standardised_error(linreg.ols(Z, y, solver=name).coef, linreg.ols(Z, y).coef, Z) < 1e-3


def test_a_short_last_batch_counts_once():
    Z, y, theta = RNG.standard_normal((10, 2)), RNG.standard_normal(10), np.zeros(2)
    for rows in (slice(0, 4), slice(4, 8), slice(8, 10)):
        theta = theta - 0.1 * (2 / 4) * Z[rows].T @ (Z[rows] @ theta - y[rows])
    solver = SGD(0.1, standardize=False, batch_size=4, shuffle=False)
    for name in ("numpy", "jax"):
        fit = linreg.ols(Z, y, solver=solver, fit_intercept=False, tol=0, max_iter=1, backend=name)
        assert_allclose(fit.coef, theta, rtol=1e-12)


def test_seeds_schedules_and_averaging():
    def error(average=False, **settings):
        solver = SGD(batch_size=8, average=average, **settings)
        fit = linreg.ols(X, Y, solver=solver, tol=0, max_iter=60)
        return standardised_error(fit.coef, linreg.ols(X, Y).coef, X)

    constant = error(schedule="constant")
    assert constant == error(schedule="constant") != error(schedule="constant", seed=1)
    assert error(schedule="constant", average=True) < constant / 3
    assert max(error(schedule=name) for name in ("adaptive", "inverse", "inverse_sqrt")) < constant


@pytest.mark.parametrize("shape", [(900, 600), (40, 700), (520, 900)])
def test_without_a_matrix_cg_still_finds_the_minimum_norm(shape):
    rng = np.random.default_rng(4)
    Z, y = rng.standard_normal(shape) * rng.uniform(1, 3, shape[1]), rng.standard_normal(shape[0])
    Z[:, 0] = 2 * Z[:, 1]
    exact = np.linalg.lstsq(Z - Z.mean(axis=0), y - y.mean(), rcond=1e-10)[0]
    assert standardised_error(linreg.ols(Z, y, solver="cg").coef, exact, Z) < 1e-5


def test_a_small_gradient_does_not_pass_for_convergence():
    rng = np.random.default_rng(5)
    Z = rng.standard_normal((3000, 520))
    Z[:, 0] = Z[:, 1] + 1e-5 * Z[:, 0]
    y = Z @ np.r_[5, -5, np.ones(518)]
    with pytest.warns(linreg.ConvergenceWarning):
        assert not linreg.ols(Z, y, solver=Nesterov(form="data"), max_iter=150).converged


def test_a_near_dependency_is_not_taken_for_an_exact_one():
    rng = np.random.default_rng(6)
    Z = rng.standard_normal((1500, 520))
    Z[:, 1] = Z[:, 0] + 1e-7 * Z[:, 1]
    with pytest.warns(linreg.ConvergenceWarning):
        assert not linreg.ols(Z, rng.standard_normal(1500), solver="cg").converged


def test_the_intercept_must_converge_too():
    x = np.tile([-10.0, 10], 50)
    solver = GradientDescent(standardize=False)
    assert linreg.ols(x, 2 * x + 50, solver=solver).intercept == pytest.approx(50, rel=1e-5)
    assert linreg.ols(x * 0, x * 0 + 7, solver=solver).intercept == pytest.approx(7, rel=1e-5)


def test_a_plain_class_with_a_list_and_its_own_rate_is_not_confused_on_jax():
    class Damped(HeavyBall):
        def __init__(self, rate, damping):
            super().__init__(rate)
            self.damping = damping

        def step(self, objective, state):
            pull = self.learning_rate * self.damping[0] * objective.gradient(state.theta)
            return state._replace(theta=state.theta - pull)

    for rate, damping in ((0.1, 1.0), (0.1, 0.5), (0.2, 0.5)):
        fit = linreg.ols(X, Y, solver=Damped(rate, [damping]), tol=0, max_iter=3, backend="jax")
        plain = linreg.ols(X, Y, solver=GradientDescent(rate * damping), tol=0, max_iter=3)
        assert_allclose(fit.coef, plain.coef, rtol=1e-12)


def test_progress_shows_a_bar(capsys):
    assert linreg.ols(X, Y, solver="gd", progress=True).converged
    assert "gd:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (GradientDescent, {"learning_rate": -1}),
        (GradientDescent, {"form": "dual"}),
        (SVRG, {"form": "gram"}),
        (SGD, {"batch_size": 0}),
        (SGD, {"schedule": "cosine"}),
        (Adam, {"beta1": 1.0}),
        (Sketch, {"learning_rate": 0.1}),
    ],
)
def test_bad_settings_are_named(kind, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        kind(**settings)
