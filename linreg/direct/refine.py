"""Iterative refinement: θ += H⁻¹·(Zᵀr − penalty·θ), at one pass over the data per correction.

In float64 it reaches the accuracy of Householder QR. With r, Zᵀr and θ in doubled precision it
reaches the exact solution, rounded, as long as κ·u is well below 1.
Björck, Numerical Methods for Least Squares Problems, sections 2.9 and 6.6.5.
"""

import functools
from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.backends.trees import tree_map
from linreg.direct import doubled
from linreg.direct.doubled import Pair
from linreg.direct.factor import (
    Factor,
    contracts,
    length,
    newton_step,
    peak,
    relative,
    unseen_error,
)
from linreg.problem import (
    ROUNDOFF,
    TINY,
    Problem,
    Solution,
    column_units,
    framed_penalty,
    in_user_units,
    spread_over_batch,
    with_constant,
)
from linreg.status import Status

SMALL = 100_000
"""A problem of up to this many entries gets doubled precision rather than miss its aim."""
_MAX_CORRECTIONS = 30
_INACCURATE = float(Status.INACCURATE)


class Draft(NamedTuple):
    """A solution in its frame, with all that is needed to improve it."""

    frame: Frame
    factor: Factor
    theta: Array
    y_norms: Array
    method: Array
    n_iter: Array
    passes: Array


def conclude(backend: Backend, draft: Draft, theta: Array, error: Array, bound: float) -> Solution:
    """The record of `theta`, which is in the user's units."""
    factor = draft.factor
    error = error + unseen_error(backend, factor, draft.theta)
    status = _INACCURATE - _INACCURATE * backend.double(error <= bound)
    solution = Solution(theta, status, error, factor.rank, factor.condition, *draft[-3:])
    return spread_over_batch(backend, solution)


def is_polished(problem: Problem) -> bool:
    """Refining a problem of few entries takes no time, so it is done well inside the tolerance.

    That gives small coefficients, and an intercept far from the data, their own digits too.
    """
    return problem.rows.n * problem.rows.p <= 256 and not problem.rows.batched


def refine(backend: Backend, problem: Problem, draft: Draft) -> Solution:
    if problem.rows.n * problem.rows.p <= SMALL:
        if is_polished(problem) or backend.is_traced(problem):  # the latter, to compile less
            return refine_doubled(backend, problem, draft)
        problem = problem._replace(tol=problem.tol._replace(plain=problem.tol.aim / 4))
    solution, draft = refine_plain(backend, problem, draft)
    again = functools.partial(refine_doubled, backend)
    return backend.revise(solution.status != 0, solution, again, problem, draft)


class _Progress(NamedTuple):
    theta: Array | Pair
    error: Array
    going: Array
    steps: Array
    energy: Array  # the size of the last step in the fitted values, against y


def _begin(backend: Backend, theta: Array | Pair, going: Array) -> _Progress:
    zero = backend.xp.zeros_like(backend.double(going))
    return _Progress(theta, zero + backend.xp.inf, going, zero, zero + 100)


def _advance(
    backend: Backend, old: _Progress, theta: Array, error: Array, go: Array, energy: Array = 0.0
) -> _Progress:
    """Members that have stopped keep their result, whatever the others still need."""
    new = _Progress(theta, error, go & (old.steps + 1 < _MAX_CORRECTIONS), old.steps + 1, energy)
    return tree_map(lambda a, b: backend.xp.where(old.going, a, b), new, old)


def _counted(draft: Draft, count: Array) -> Draft:
    return draft._replace(n_iter=draft.n_iter + count, passes=draft.passes + count)


@compiled
def refine_plain(backend: Backend, problem: Problem, draft: Draft) -> tuple[Solution, Draft]:
    xp, frame, factor = backend.xp, draft.frame, draft.factor
    penalty = framed_penalty(backend, problem, frame)

    def correct(now: _Progress) -> _Progress:
        zr, rr = backend.gradient(problem.rows, frame, now.theta)
        step = newton_step(backend, factor, zr if penalty is None else zr - penalty * now.theta)
        theta = now.theta + step
        left = factor.roundoff * factor.sensitivity * length(backend, factor.norms * step)
        size = draft.y_norms + length(backend, factor.norms * theta)
        noise = ROUNDOFF * (factor.sensitivity * xp.sqrt(rr) + xp.sqrt(factor.sensitivity) * size)
        left, noise = (relative(backend, factor, e, theta, draft.y_norms) for e in (left, noise))
        go = (left > problem.tol.aim / 2) & (left > noise / 2)
        return _advance(backend, now, theta, left + noise, go)

    start = _begin(backend, draft.theta, contracts(factor))
    end = backend.while_loop(lambda now: xp.any(now.going), correct, start)
    draft = _counted(draft._replace(theta=end.theta), end.steps)
    theta = in_user_units(backend, frame, draft.theta)
    return conclude(backend, draft, theta, end.error, problem.tol.plain), draft


def exact_offsets(backend: Backend, block: Rows, frame: Frame) -> tuple[Pair, Pair]:
    """X and Y in the frame, with no rounding at all."""
    x_unit, y_unit, _ = frame.units or (1.0, 1.0, 1.0)

    def offset(values: Array, shift: Array, unit: Array) -> Pair:
        pair = doubled.two_sum(backend.double(values) * unit, -shift * unit)
        if block.weights is None:
            return pair
        absent = backend.double(block.weights) == 0
        return tree_map(lambda part: backend.xp.where(absent, 0.0, part), pair)

    return offset(block.X, frame.x_shift, x_unit), offset(block.Y, frame.y_shift, y_unit)


def _exact_descent(backend: Backend, block: Rows, frame: Frame, unit: Array, theta: Pair) -> Pair:
    """Zᵀr for one block. Slices share a grid, so `unit` brings the columns to a common size."""
    X, Y = exact_offsets(backend, block, frame)
    zeros = backend.xp.zeros_like(X.high[..., :1])
    Z = tree_map(
        lambda first, rest: backend.join([first, rest], axis=-1) * unit.mT,
        Pair(zeros + frame.constant, zeros),
        X,
    )
    terms = max(block.n, 1 + block.p)
    sliced = doubled.cut(backend, Z, terms, axis=(-2, -1))
    fitted = doubled.multiply(backend, sliced, tree_map(lambda part: part / unit, theta), terms)
    residual = doubled.subtract(Y, fitted)
    if block.weights is not None:
        weight_unit = 1.0 if frame.units is None else frame.units.weight
        residual = doubled.scale(backend, backend.double(block.weights) * weight_unit, residual)
    descent = doubled.multiply(backend, sliced.transposed(), residual, terms)
    return tree_map(lambda part: part / unit, descent)


def _exactly_in_user_units(backend: Backend, frame: Frame, theta: Pair) -> Array:
    """The intercept may be a small difference of large terms."""
    y_unit = 1.0 if frame.units is None else frame.units.y
    unit = column_units(backend, frame)
    shift = with_constant(backend, -1.0, frame.x_shift.mT) * unit
    offset = doubled.product(backend, doubled.exactly(backend, shift.mT), theta)
    intercept = doubled.subtract(doubled.exactly(backend, frame.y_shift * y_unit), offset).high
    return backend.join([intercept, (theta.high * unit)[..., 1:, :]], axis=-2) / y_unit


@compiled
def refine_doubled(backend: Backend, problem: Problem, draft: Draft) -> Solution:
    xp, rows, frame, factor = backend.xp, problem.rows, draft.frame, draft.factor
    penalty = framed_penalty(backend, problem, frame)
    largest = backend.column_maxima(factor.norms)
    unit = 1 / doubled.power_of_two(backend, xp.where(factor.norms > 0, factor.norms, largest))

    def correct(now: _Progress) -> _Progress:
        tuned = backend.doubled_gradient(rows, frame, now.theta)
        if tuned is None:
            descent = backend.fold(_exact_descent, rows, frame, unit, now.theta, merge=doubled.add)
        else:
            descent = Pair(*tuned)
        if penalty is not None:
            descent = doubled.subtract(descent, doubled.scale(backend, penalty, now.theta))
        half_step = backend.matmul(factor.root.mT, descent.high)
        step = backend.matmul(factor.root, half_step)
        theta = doubled.add(now.theta, doubled.exactly(backend, step))
        # A step can be small by chance, while the fitted values still carry an error.
        hidden = ROUNDOFF * factor.sensitivity * length(backend, half_step)
        error = peak(backend, factor.spreads, step) + hidden
        error = relative(backend, factor, error, theta.high, draft.y_norms)
        # In the fitted values the steps shrink steadily, unless the factor is too poor to use.
        energy = backend.column_maxima((length(backend, half_step) / (draft.y_norms + TINY)).mT)
        theta = tree_map(lambda new, old: xp.where(energy < now.energy, new, old), theta, now.theta)
        go = (error > problem.tol.aim) & (error > ROUNDOFF) & (energy < 0.9 * now.energy)
        return _advance(backend, now, theta, error, go, energy)

    start = _begin(backend, doubled.exactly(backend, draft.theta), factor.sensitivity >= 0)
    end = backend.while_loop(lambda now: xp.any(now.going), correct, start)
    theta = _exactly_in_user_units(backend, frame, end.theta)
    draft = _counted(draft._replace(theta=end.theta.high), end.steps)
    return conclude(backend, draft, theta, end.error, problem.tol.accept)


@compiled
def products_with_y(backend: Backend, problem: Problem, frame: Frame) -> tuple[Array, Array]:
    """ZᵀY, and the squares of Y."""
    rows = problem.rows
    return backend.gradient(rows, frame, backend.zeros((1,) * rows.batched + (1 + rows.p, rows.k)))


@compiled
def _seminormal_draft(
    backend: Backend, problem: Problem, frame: Frame, factor: Factor, method: Array, passes: Array
) -> Draft:
    zy, yy = products_with_y(backend, problem, frame)
    theta = newton_step(backend, factor, zy)
    return Draft(frame, factor, theta, backend.xp.sqrt(yy), method, 0.0, passes + 1)


def from_factor(backend: Backend, problem: Problem, *draft: Array) -> Solution:
    """Solve and refine, given the frame, the factor, the method and the passes so far."""
    return refine(backend, problem, _seminormal_draft(backend, problem, *draft))


@compiled
def with_error(backend: Backend, solution: Solution, more: Array, bound: float) -> Solution:
    error = solution.error + more
    status = backend.xp.where(error <= bound, solution.status, float(Status.INACCURATE))
    return solution._replace(error=error, status=status)
