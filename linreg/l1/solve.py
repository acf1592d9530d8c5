"""Minimise the objective of a `Problem` plus 2 · Σ l1 · |θ|, for one penalty or a path of them.

Tall problems are solved on XᵀX, wide ones on X, and those too large for either by passes over X.
A problem on which rounding leaves doubt is solved again by QR, or after passes over X, on
just the columns that are still in play.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from linreg import memory
from linreg.backends import Array, Backend, Frame, compiled
from linreg.backends.trees import batched, member_count, tree_map
from linreg.direct.survey import survey
from linreg.l1 import standard
from linreg.l1.forms import PassForm
from linreg.l1.newton import Result
from linreg.l1.standard import Standard
from linreg.l1.sweep import Settings, falls_short, sweep
from linreg.problem import CHOLESKY, QR, Problem, Solution, Tolerance, is_wide, spread_over_batch
from linreg.routing import LARGEST_ORDER
from linreg.status import Status

NAME = "active-set"
_FAINT = 1e-3
_LARGEST_SPARSE_GRAM = 2_000
"""Passes over sparse rows are so cheap that factoring stops paying much sooner."""


class Solved(NamedTuple):
    """For each of B problems, the A penalties of a path times k targets, penalty by penalty."""

    theta: Array  # (B, A·k, q), in the user's units
    status: Array  # (B, A·k, 1), as are the next three
    error: Array
    n_iter: Array
    method: Array
    losses: Array = None  # (B, A·k, steps), as a `History` has them
    errors: Array = None


def _largest_gram(backend: Backend) -> int:
    return _LARGEST_SPARSE_GRAM if backend.is_sparse else LARGEST_ORDER


def uses_gram(backend: Backend, problem: Problem) -> bool:
    return problem.rows.p <= _largest_gram(backend) and (backend.is_sparse or not is_wide(problem))


def _route(backend: Backend, problem: Problem) -> Callable[..., Standard]:
    rows, route = problem.rows, standard.by_gram
    entries = 8 * rows.p * rows.width
    if is_wide(problem) and not backend.is_sparse:
        route, entries = standard.by_columns, 4 * rows.n * rows.width
    elif not uses_gram(backend, problem):
        route, entries = standard.by_passes, 64 * rows.p * rows.k
    memory.require(
        backend,
        8 * entries * (member_count(rows) if rows.batched else 1),
        f"A lasso with {rows.n:,} rows and {rows.p:,} features",
        "Solve fewer problems in one call, or pass X as a sparse matrix if it is mostly zeros.",
    )
    return route


def prepare(backend: Backend, problem: Problem) -> Standard:
    """Read the data. Afterwards `sound` is false only where they are invalid."""
    route, problem = _route(backend, problem), problem._replace(penalty=None)
    if not backend.is_traced(problem):
        found = route(backend, problem, None)
        if backend.xp.all(found.sound):
            return found
    frame, valid = survey(backend, problem)
    return route(backend, problem, frame)._replace(sound=batched(valid))


@compiled
def _in_user_terms(
    backend: Backend, scales: standard.Scales, result: Result, method: float
) -> Solved:
    xp, (members, columns, p) = backend.xp, result.coef.shape
    k = scales.frame.y_shift.shape[-1]
    coef = xp.moveaxis(xp.reshape(result.coef, (members, columns // k, k, p)), 1, 0)
    theta = xp.moveaxis(standard.user_theta(backend, scales, coef).mT, 0, 1)
    theta = xp.reshape(theta, (members, columns, 1 + p))
    theta = xp.where(result.status == float(Status.INVALID_DATA), xp.nan, theta)
    losses = result.losses
    if losses is not None:
        sizes, units = scales.split(scales.spreads)[1], scales.frame.units
        if units is not None:
            sizes = sizes / units.y.mT / xp.sqrt(units.weight)
        losses = losses * sizes * sizes
    method = xp.zeros_like(result.status) + method
    return Solved(theta, result.status, result.error, result.n_iter, method, losses, result.errors)


def solve_path(
    backend: Backend, problem: Problem, l1: Array, alphas: Sequence[float], settings: Settings,
    start: Array = None, found: Standard | None = None,
) -> Solved:  # fmt: skip
    """`l1` and the problem's penalty are (..., q, 1 or k), and each alpha multiplies both."""
    arrays = problem, l1, start, found
    if not backend.is_traced(arrays):
        return _climb(backend, *arrays, alphas=alphas, tol=problem.tol, settings=settings)
    quiet = settings._replace(tick=None)
    return _climb_compiled(backend, *arrays, alphas=tuple(alphas), tol=problem.tol, settings=quiet)


def _climb(
    backend: Backend, problem: Problem, l1: Array, start: Array, found: Standard | None, *,
    alphas: Sequence[float], tol: Tolerance, settings: Settings,
) -> Solved:  # fmt: skip
    found = found or prepare(backend, problem)
    ridge = backend.xp.zeros_like(l1) if problem.penalty is None else problem.penalty
    l1, ridge, start = batched((l1, ridge, start))
    result = sweep(backend, found, tol, l1, ridge, alphas, settings, start)
    solved = _in_user_terms(backend, found.scales, result, CHOLESKY)
    quiet = settings._replace(tick=None)
    if isinstance(found.form, PassForm):
        if backend.is_traced(result) or not backend.xp.any(falls_short(backend, result, settings)):
            return solved
        posed = problem._replace(penalty=ridge), l1, alphas, quiet
        return _on_columns(backend, backend.to_host(result.in_play), *posed) or solved

    def by_qr(problem: Problem, frame: Frame, l1: Array, ridge: Array, start: Array) -> Solved:
        careful = standard.by_columns(backend, problem, frame, careful=True)
        careful = careful._replace(sound=backend.all_finite(careful.targets))
        result = sweep(backend, careful, tol, l1, ridge, alphas, quiet, start)
        return _in_user_terms(backend, careful.scales, result, QR)

    needed = falls_short(backend, result, settings, result.tie_stiffness < _FAINT) & found.sound
    frame = found.scales.frame
    if not problem.rows.batched:
        frame = tree_map(lambda a: a[0, ...] if getattr(a, "ndim", 0) else a, frame)
    return backend.revise(
        needed, solved, by_qr, problem._replace(penalty=None), frame, l1, ridge, start
    )


_climb_compiled = compiled(_climb)


def _on_columns(
    backend: Backend, in_play: Array, problem: Problem, l1: Array, alphas: Sequence[float],
    settings: Settings,
) -> Solved | None:  # fmt: skip
    """Solve for the columns in play, with the others at zero. None if they are too many."""
    xp, rows, kept = backend.xp, problem.rows, np.append(True, in_play.any(axis=(0, 1)))
    if kept.all() or not 1 < kept.sum() <= 1 + _largest_gram(backend):
        return None
    places = np.flatnonzero(kept)
    X = backend.take_columns(rows.X, backend.to_device(places[1:] - 1))
    l1, ridge = (xp.take(a, backend.to_device(places), axis=1) for a in (l1, problem.penalty))
    fewer = problem._replace(rows=rows._replace(X=X), penalty=ridge)
    solved = solve_path(backend, fewer, l1, alphas, settings)
    theta = xp.take(solved.theta, backend.to_device(np.cumsum(kept) - 1), axis=-1)
    return solved._replace(theta=xp.where(backend.to_device(kept), theta, 0.0))


@compiled
def as_solution(backend: Backend, solved: Solved, *, batch_axis: bool) -> Solution:
    """Each problem reports its worst target. No rank is decided."""
    xp = backend.xp
    status, error, n_iter, method = (xp.max(field, axis=1, keepdims=True) for field in solved[1:5])
    nan = xp.zeros_like(status) + xp.nan
    solution = Solution(
        solved.theta.mT, status, error, 0 * status - 1, nan, method, n_iter, 1 + method
    )
    if batch_axis:
        return spread_over_batch(backend, solution)
    return tree_map(lambda field: field[0, ...], solution)


def solve_positive(backend: Backend, problem: Problem, l1: Array) -> Solution:
    """The optimum with no coefficient below zero."""
    solved = solve_path(backend, problem, l1, [1.0], Settings(positive=True))
    return as_solution(backend, solved, batch_axis=problem.rows.batched)


def advice(status: Status, *, silent: bool = False) -> str | None:
    """`silent` is for a caller who asked for a set number of steps."""
    if status != Status.STEP_LIMIT:
        return (
            "The coefficients could not be found to the tolerance: the columns in use are too "
            "nearly dependent for float64, or the coefficients lie outside the range of their "
            "dtype. Raise the penalty, or drop or rescale columns."
        )
    return None if silent else "The steps ran out before the tolerance was met. Raise max_iter."
