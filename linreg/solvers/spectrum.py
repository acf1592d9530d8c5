"""The ends of the Hessian's spectrum, from products with it alone."""

from typing import NamedTuple

import numpy as np

from linreg.backends import Array, Backend, compiled
from linreg.direct.factor import length
from linreg.problem import TINY
from linreg.solvers.cg import ConjugateGradient, State
from linreg.solvers.objective import Objective, Setup

POWER_STEPS = 16
_NULL = 1e-20
_RESOLVED = 1e-3
"""A random vector has a part this small along a given eigenvector once in a thousand draws."""


def _random_vector(backend: Backend, setup: Setup) -> Array:
    scales = setup.coordinates.scales
    values = np.random.default_rng(0).standard_normal((scales.shape[-2], 1))
    return backend.xp.where(scales > 0, backend.to_device(values), 0.0)


@compiled
def largest(backend: Backend, setup: Setup, zz: Array) -> Array:
    """An upper bound from the Gram matrix, or without one an estimate with a margin."""
    xp, objective = backend.xp, Objective(backend, setup)
    if zz is not None and zz.shape[-1] <= 256:
        # ‖Hᵐ‖^(1/m) falls to the largest eigenvalue from above: within 1.1% at m = 256.
        power, bound = objective.hessian(zz), 1.0
        for level in range(9):
            size = length(backend, length(backend, power).mT) + TINY
            bound = bound * size ** (0.5**level)
            power = backend.matmul(power / size, power / size)
        return bound
    hessian = None if zz is None else objective.hessian(zz)

    def multiply(_: Array, vector: Array) -> Array:
        unit = vector / (length(backend, vector) + TINY)
        return objective.curvature(unit) if hessian is None else hessian @ unit

    vector = backend.repeat(POWER_STEPS, multiply, _random_vector(backend, setup))
    return xp.maximum(1.1 * length(backend, vector), TINY)


class Probe(NamedTuple):
    least: Array  # about the smallest eigenvalue that is not zero; 0 if it was not found
    singular: Array
    null: Array  # (..., q, 1): a random null vector in the frame, or zeros
    steps: Array


class _Search(NamedTuple):
    state: State
    least: Array


@compiled
def probe(backend: Backend, setup: Setup, max_steps: int) -> Probe:
    """Minimise vᵀHv from a random v, by conjugate gradients.

    The minimum is known, so the error is in plain sight: v vanishes only once the method has met
    every eigenvalue, the least among them. What cannot be removed is a null vector.
    """
    xp, objective, method = backend.xp, Objective(backend, setup), ConjugateGradient()

    def unresolved(state: State) -> Array:
        return length(backend, state.theta) > _RESOLVED

    def going(state: State) -> Array:
        return (
            unresolved(state)
            & (state.size > 1e-26 * state.first_size)
            & (length(backend, state.direction) > 0)
        )

    def step(_: Array, search: _Search) -> _Search:
        now = search.state
        quotient = objective.dot(now.theta, now.gradient) / objective.dot(now.theta, now.theta)
        least = xp.where(going(now), xp.minimum(search.least, quotient), search.least)
        return _Search(method.step(objective, now), least)

    def search(vector: Array) -> _Search:
        state = method.begin(objective, vector, objective.curvature(vector))
        return backend.while_loop(
            lambda now: xp.any(going(now.state)) & (now.state.steps < max_steps),
            lambda now: backend.repeat(5, step, now),
            _Search(state, xp.ones_like(state.size)),
        )

    vector = _random_vector(backend, setup)
    first = search(vector)
    singular = unresolved(first.state) & ~going(first.state)
    last = backend.cond(xp.any(singular), lambda: search(vector - first.state.theta), lambda: first)
    # The data resolve far smaller curvatures than the iteration does, and may show it to be real.
    null = objective.forward(xp.where(singular, first.state.theta, 0.0))
    moved = backend.gradient(setup.problem.rows._replace(Y=None), setup.frame, null).rr
    rounding = xp.maximum(
        16 * backend.column_maxima(setup.problem.eps + 0 * null[..., 1:, :]) ** 2, _NULL
    )
    real = moved / setup.weight > rounding * objective.dot(first.state.theta, first.state.theta)
    least = xp.where(unresolved(last.state) | real, 0.0, xp.maximum(last.least, 0.0))
    return Probe(
        least, singular, null, first.state.steps + backend.double(singular) * last.state.steps
    )
