"""Fits inside a caller's jit, vmap and grad, with JAX's 64-bit mode off unless a test says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import conditioned, exact_fit, standardised_error

import linreg
from linreg import Status

RNG = np.random.default_rng(0)
X = RNG.standard_normal((12, 3)) + 2
Y = X @ [1, 0, -2] + 0.3 * RNG.standard_normal(12)
WEIGHTS = RNG.uniform(0.5, 2, 12)


def test_the_whole_ladder_runs_inside_jit_and_vmap():
    problems = np.float32([X, X[:, [0, 1, 1]], 300 + conditioned(RNG, 12, 3, 1e2), X * 1e-25, X])
    problems[4, 3, 1] = np.nan
    y = Y.astype(np.float32)
    fit = jax.vmap(jax.jit(linreg.ols), in_axes=(0, None))(problems, y)
    assert fit.status.tolist() == [0, 0, 0, 0, Status.INVALID_DATA]
    assert fit.rank[:4].tolist() == [3, 2, 3, 3]
    assert np.isnan(fit.coef[4]).all()
    for coef, Z in zip(np.asarray(fit.coef[:4]), problems, strict=False):
        assert standardised_error(coef, exact_fit(Z, y)[0], Z) < 1e-6
    assert not jax.config.jax_enable_x64


def test_doubled_precision_survives_data_that_are_compile_time_constants():
    Z = conditioned(RNG, 12, 3, 1e11) + 1
    with jax.enable_x64(True):
        constant = jnp.asarray(Z)
        fit = jax.jit(lambda y: linreg.ols(constant, y))(jnp.asarray(Y))
    assert standardised_error(np.asarray(fit.coef), exact_fit(Z, Y)[0], Z) < 1e-11


def test_divergence_inside_jit_is_a_status():
    def run(rate):
        return linreg.ols(
            jnp.asarray(X), jnp.asarray(Y), solver=linreg.solvers.GradientDescent(rate)
        )

    fits = [jax.jit(run)(rate) for rate in (0.1, 9.0)]
    assert [int(fit.status) for fit in fits] == [Status.CONVERGED, Status.DIVERGED]
    assert_allclose(fits[0].coef, linreg.ols(X, Y).coef, atol=1e-3)


def test_a_fit_passes_into_jit():
    fit = linreg.ols(X, Y)
    assert_allclose(
        jax.jit(lambda fit, X: fit.predict(X))(fit, X), fit.predict(X), rtol=1e-5, atol=1e-6
    )


def finite_differences(function, arguments, place):
    base, gradient = np.asarray(arguments[place], float), np.zeros(np.shape(arguments[place]))
    for index in np.ndindex(base.shape):
        step = np.zeros_like(base)
        step[index] = 1e-6
        ahead, behind = (
            function(*arguments[:place], base + sign * step, *arguments[place + 1 :])
            for sign in (1, -1)
        )
        gradient[index] = (ahead - behind) / 2e-6
    return gradient


def summary(fit):
    return (fit.coef**2).sum() + 3 * fit.intercept


CASES = {
    "ridge": (lambda X, y, w, a: summary(linreg.ridge(X, y, a, sample_weight=w)), 12),
    "wide ridge": (lambda X, y, w, a: summary(linreg.ridge(X, y, a, sample_weight=w)), 3),
    "wide ols": (lambda X, y, w, a: a * summary(linreg.ols(X, y, sample_weight=w)), 3),
    "lasso": (lambda X, y, w, a: summary(linreg.lasso(X, y, a, sample_weight=w, tol=1e-12)), 12),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_finite_differences(case):
    function, n = CASES[case]
    arguments = X[:n], Y[:n], WEIGHTS[:n], 0.2
    gradients = jax.grad(function, argnums=(0, 1, 2, 3))(*map(jnp.asarray, arguments))
    for place, gradient in enumerate(gradients):
        assert_allclose(
            gradient, finite_differences(function, arguments, place), rtol=1e-3, atol=1e-4
        )


def test_forward_mode_and_second_derivatives_of_a_compiled_fit():
    def ours(alpha):
        return (linreg.ridge(jnp.asarray(X), jnp.asarray(Y), alpha).coef ** 2).sum()

    def closed_form(alpha):
        centred = X - X.mean(axis=0)
        return (
            jnp.linalg.solve(centred.T @ centred + alpha * jnp.eye(3), centred.T @ Y) ** 2
        ).sum()

    assert_allclose(jax.hessian(jax.jit(ours))(0.7), jax.hessian(closed_form)(0.7), rtol=1e-4)
