"""Derivatives of a fit, from its optimality condition rather than from the solver's steps.

At the optimum ZᵀW·r − penalty·θ − l1·sign(θ) is zero on the coefficients that are not held at
zero. Differentiating that costs one more factorisation, and only when a derivative is asked for.
"""

from collections.abc import Callable

from linreg.backends import Array, Backend, compiled
from linreg.backends.blocks import shifted
from linreg.backends.trees import tree_map
from linreg.direct.factor import newton_step
from linreg.direct.safe import factorize
from linreg.direct.survey import survey
from linreg.direct.svd import norm_metric
from linreg.problem import (
    Problem,
    Solution,
    column_units,
    framed_penalty,
    in_frame,
    in_user_units,
    with_constant,
)

_PINNED = 1e250
"""A penalty that holds a coefficient at zero."""


def differentiable(
    backend: Backend, solve: Callable[..., Solution], problem: Problem, l1: Array = None
) -> Solution:
    """`solve(problem)`, or `solve(problem, l1)`, with derivatives where the backend has them.

    `l1`, (..., q, 1) or (..., q, k), adds 2 · Σ l1·|θ| to the objective of `problem`.
    """
    arguments = (problem,) if l1 is None else (problem, l1)
    if not backend.is_traced(arguments):
        return solve(*arguments)
    solution = solve(*backend.detach(arguments))
    return solution._replace(theta=attach(backend, problem, l1, solution.theta))


@compiled
def attach(backend: Backend, problem: Problem, l1: Array, theta: Array) -> Array:
    """`theta` unchanged, as a function of the problem that it solves."""
    rows = problem.rows
    if l1 is None or rows.k == 1:
        return _as_root(backend, problem, l1, theta)
    # Each target holds other coefficients at zero, and so has a Hessian of its own.

    def of_target(j: int) -> Array:
        Y, penalty, own_l1, optimum = tree_map(
            lambda a: a if a.shape[-1] == 1 else a[..., j : j + 1],
            (rows.Y, problem.penalty, l1, theta),
        )
        own = problem._replace(rows=rows._replace(Y=Y), penalty=penalty)
        return _as_root(backend, own, own_l1, optimum)

    return backend.xp.concat([of_target(j) for j in range(rows.k)], axis=-1)


def _as_root(backend: Backend, problem: Problem, l1: Array, optimum: Array) -> Array:
    xp, rows = backend.xp, problem.rows
    fixed, free = backend.detach(problem), 1.0
    if l1 is not None:
        free = with_constant(backend, 1.0, backend.double(optimum[..., 1:, :] != 0))
        penalty = 0.0 if fixed.penalty is None else fixed.penalty
        fixed = fixed._replace(penalty=xp.where(free > 0, penalty, _PINNED))
    frame, _ = survey(backend, fixed)
    assert frame.units is not None
    x_unit, y_unit, weight_unit = frame.units
    factor = factorize(backend, fixed, frame, backend.gram(fixed.rows, frame).zz)

    def descent(problem: Problem, theta: Array, with_targets: bool) -> Array:
        # Unlike the solvers' passes this keeps rows of weight zero, which have a derivative.
        X, Y, weights, _ = tree_map(lambda a: xp.where(xp.isfinite(a), a, 0), problem.rows)
        X = shifted(backend, X, frame.x_shift, x_unit)
        residual = -(X @ theta[..., 1:, :] + frame.constant * theta[..., :1, :])
        if with_targets:
            residual = residual + shifted(backend, Y, frame.y_shift, y_unit)
        residual = residual * (weight_unit if weights is None else weights * weight_unit)
        level = frame.constant * backend.column_sums(residual)
        sums = backend.join([level, backend.cross(residual, X).mT], axis=-2)
        penalty = framed_penalty(backend, problem, frame)
        return sums if penalty is None else sums - penalty * theta

    def least_norm_step(theta: Array) -> Array:
        """Where columns are dependent, θ must also follow the row space as X turns it."""
        dependent = factor.rank < rows.p
        metric = xp.where(dependent, norm_metric(backend, fixed, frame) ** 2, 1.0)
        metric, held = with_constant(backend, 1.0, metric), backend.detach(theta)
        dual = newton_step(backend, factor, metric * with_constant(backend, 0.0, held[..., 1:, :]))
        gap = -descent(problem, dual, False) / metric - theta
        return xp.where(
            dependent, gap + newton_step(backend, factor, descent(fixed, gap, False)), 0
        )

    def correction(user_theta: Array) -> Array:
        theta = in_frame(backend, frame, user_theta)
        pull = descent(problem, theta, True)
        if l1 is not None:
            pull = (
                pull - l1 * xp.sign(optimum) * column_units(backend, frame) * weight_unit * y_unit
            )
        step = newton_step(backend, factor, pull * free) - (1 - free) * theta
        if problem.penalty is None and l1 is None:
            step = step + least_norm_step(theta)
        return in_user_units(backend, frame._replace(y_shift=0 * frame.y_shift), step)

    return backend.fixed_point(correction, optimum)
