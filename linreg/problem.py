"""What every solver takes and returns.

Coefficients travel as θ = [intercept, coef] of shape (..., q, k), with q = 1 + p. Arrays have one
batch axis or none, as in `linreg.backends.rows`, and are float64 apart from the data.
"""

import functools
from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows
from linreg.backends.trees import member_count, tree_map

ROUNDOFF = 2.0**-53
TINY = 1e-290
"""Keeps a divisor from zero, with room to spare on devices that flush subnormal numbers."""

METHODS = ("cholesky", "qr", "svd")
CHOLESKY, QR, SVD = 0.0, 1.0, 2.0


class Tolerance(NamedTuple):
    """Bounds on the estimated relative error of the standardised coefficients."""

    aim: float
    plain: float  # a large problem settles for this before it pays for doubled precision
    accept: float  # beyond this a fit is not called converged

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of(tol: float, default: float) -> "Tolerance":
        return Tolerance(tol, max(tol, min(100 * tol, 1e-9)), 100 * (tol or default))


class Problem(NamedTuple):
    """Minimise Σ weights · (Y − constant · θ₀ − X θ₁..)² + Σ penalty · θ², for each target."""

    rows: Rows
    penalty: Array  # (..., q, 1) with a zero for the intercept, or None
    constant: float  # 1 with an intercept, else 0
    eps: Array  # X's relative rounding, against which rank is decided: a number or (..., p, 1)
    tol: Tolerance
    entrywise: float = 1.0  # 0 for rows that stand in for others, and are rounded as whole columns


class Solution(NamedTuple):
    """All but `theta` are (..., 1, 1), or plain numbers where there is no batch."""

    theta: Array  # in the user's units
    status: Array
    error: Array
    rank: Array
    condition: Array
    method: Array  # an index into METHODS
    n_iter: Array
    passes: Array


def is_wide(problem: Problem) -> bool:
    return problem.rows.p >= problem.rows.n


def spread_over_batch(backend: Backend, solution: Solution) -> Solution:
    """Give each member of a batch its own entry in every field."""
    if solution.theta.ndim == 2:
        return solution
    zeros = backend.zeros((member_count(solution), 1, 1))

    def spread(field: Array) -> Array:
        return field if getattr(field, "shape", ())[:1] == zeros.shape[:1] else field + zeros

    return tree_map(spread, solution)


def anchored(backend: Backend, problem: Problem) -> Frame:
    """The frame in which an intercept absorbs the columns' offsets before any product is taken."""
    x, y = backend.anchor(problem.rows)
    return Frame(x * problem.constant, y * problem.constant, problem.constant)


def framed_penalty(backend: Backend, problem: Problem, frame: Frame) -> Array:
    """The penalty in the frame's units, or None."""
    if problem.penalty is None or frame.units is None:
        return problem.penalty
    unit = column_units(backend, frame)
    return problem.penalty * unit * frame.units.weight * unit


def with_constant(backend: Backend, first: Array | float, rest: Array) -> Array:
    """Put an entry for the constant column above a (..., p, k) array."""
    return backend.join([backend.xp.zeros_like(rest[..., :1, :]) + first, rest], axis=-2)


def column_units(backend: Backend, frame: Frame) -> Array:
    """(..., q, 1), or 1 where the frame keeps the data's own units."""
    return 1.0 if frame.units is None else with_constant(backend, 1.0, frame.units.x.mT)


def in_user_units(backend: Backend, frame: Frame, theta: Array) -> Array:
    if frame.units is not None:
        theta = theta * column_units(backend, frame) / frame.units.y
    coef = theta[..., 1:, :]
    intercept = theta[..., :1, :] - backend.matmul(frame.x_shift, coef) + frame.y_shift
    return backend.xp.concat([intercept, coef], axis=-2)


def in_frame(backend: Backend, frame: Frame, theta: Array) -> Array:
    """The inverse of `in_user_units`."""
    coef = theta[..., 1:, :]
    level = frame.constant * theta[..., :1, :] + backend.matmul(frame.x_shift, coef) - frame.y_shift
    theta = backend.join([level, coef], axis=-2)
    return theta if frame.units is None else theta * frame.units.y / column_units(backend, frame)
