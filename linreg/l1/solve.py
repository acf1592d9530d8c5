"""Minimise the objective of a `Problem` plus 2 · Σ l1 · |θ|, for one penalty or a path of them.

Tall problems are solved on XᵀX, wide ones on X, and those too large for either by passes over X.
A problem on which rounding leaves doubt is solved again by QR.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from linreg import memory
from linreg.backends import Array, Backend, Frame, compiled
from linreg.backends.trees import member_count, tree_map
from linreg.direct.ladder import is_wide
from linreg.direct.survey import survey
from linreg.l1 import newton, standard
from linreg.l1.forms import CarefulForm, PassForm
from linreg.l1.newton import RUNNING, Limits, Result, Task
from linreg.l1.standard import Standard, batched
from linreg.problem import CHOLESKY, QR, Problem, Solution, Tolerance, spread_over_batch
from linreg.routing import LARGEST_ORDER
from linreg.status import Status

NAME = "active-set"
_LARGEST_SPARSE_GRAM = 2_000
"""Passes over sparse rows are so cheap that factoring stops paying much sooner."""
_FACE_BYTES = 2**24


class Settings(NamedTuple):
    positive: bool = False
    max_iter: int | None = None  # for each penalty
    history: bool = False
    tick: Callable[[int], object] | None = None  # is told how many more targets are solved


class Sweep(NamedTuple):
    """For each of B problems, the A penalties of a path times k targets, penalty by penalty."""

    theta: Array  # (B, A·k, q), in the user's units
    status: Array  # (B, A·k, 1), as are the next three
    error: Array
    n_iter: Array
    method: Array
    losses: Array = None  # (B, A·k, steps), as a `History` has them
    errors: Array = None


def uses_gram(backend: Backend, problem: Problem) -> bool:
    if backend.is_sparse:
        return problem.rows.p <= _LARGEST_SPARSE_GRAM
    return problem.rows.p <= LARGEST_ORDER and not is_wide(problem)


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


def _limits(tol: Tolerance, settings: Settings, p: int, last_resort: bool) -> Limits:
    accept = tol.accept if last_resort or tol.aim > 0 else 0.0
    if settings.max_iter is None:
        return Limits(tol.aim, accept if last_resort else accept / 100, 1000 + 10 * min(p, 1000))
    return Limits(tol.aim or -1.0, accept if last_resort else accept / 100, settings.max_iter)


@compiled
def _opening(
    backend: Backend, coef: Array, task: Task, sound: Array, *, positive: bool, recorded: int | None
) -> Result:
    xp = backend.xp
    coef = (xp.maximum(coef, 0.0) if positive else coef) + xp.zeros_like(task.l1)
    usable = sound & xp.all((task.l1 >= 0) & (task.ridge >= 0), axis=-1, keepdims=True)
    zero = xp.zeros_like(coef[..., :1])
    status = xp.where(usable, zero + RUNNING, float(Status.INVALID_DATA))
    history = None if recorded is None else zero + backend.zeros((1, 1, recorded)) + xp.nan
    return Result(coef, status, zero + xp.inf, zero, zero, history, history)


@compiled
def _extrapolated(backend: Backend, older: Array, latest: Array, ratio: float) -> Array:
    """Between changes of the face, a lasso's path is a straight line."""
    ahead = latest + ratio * (latest - older)
    return backend.xp.where(ahead * latest > 0, ahead, 0.0)


def _follow(
    backend: Backend, limits: Limits, settings: Settings, alphas: Sequence[float],
    found: Standard, l1: Array, ridge: Array, coef: Array,
) -> tuple[Result, ...]:  # fmt: skip
    """One result for each alpha, each started from those before it."""
    recorded = max(limits.max_iter, 1) if settings.history else None
    results: list[Result] = []
    for index, alpha in enumerate(alphas):
        task = Task(found.targets, l1 * alpha, ridge * alpha)
        if index >= 2 and alphas[index - 1] != alphas[index - 2]:
            ratio = (alpha - alphas[index - 1]) / (alphas[index - 1] - alphas[index - 2])
            coef = _extrapolated(backend, results[-2].coef, coef, min(ratio, 1.0))
        start = _opening(
            backend, coef, task, found.sound, positive=settings.positive, recorded=recorded
        )
        results.append(
            newton.descend(backend, found.form, task, limits, start, positive=settings.positive)
        )
        coef = results[-1].coef
        if settings.tick is not None:
            settings.tick(coef.shape[0] * coef.shape[1])
    return tuple(results)


def sweep(
    backend: Backend, found: Standard, tol: Tolerance, l1: Array, ridge: Array,
    alphas: Sequence[float], settings: Settings, start: Array = None,
) -> Result:  # fmt: skip
    """The standardised optimum for the penalties times each alpha, with (B, A·k, …) fields."""
    xp, form, p = backend.xp, found.form, l1.shape[-2] - 1
    limits = _limits(tol, settings, p, isinstance(form, CarefulForm | PassForm))
    l1, ridge = standard.standard_penalties(backend, found.scales, l1, ridge)
    coef = xp.zeros_like(l1)
    if start is not None:
        coef = coef + standard.standard_coef(backend, found.scales, start)
        l1, ridge = l1 + 0 * coef, ridge + 0 * coef
    follow = functools.partial(_follow, backend, limits, settings, alphas)

    # Faces are solved for so many problems and targets at a time as their matrices allow.
    each = 8 * max(form.factored_size * max(form.most_rank, form.factored_size), 16 * p)
    room, k = max(1, max(backend.batch_bytes, _FACE_BYTES) // each), l1.shape[1]
    height = k if backend.is_traced((found, l1, coef)) else min(k, room)

    def some_targets(first: int) -> tuple[Result, ...]:
        targets, *rest = (
            a[:, first : min(first + height, k), :] for a in (found.targets, l1, ridge, coef)
        )
        arguments = (found._replace(targets=targets), *rest)
        if isinstance(form, PassForm) and not form.rows.batched:
            return follow(*arguments)
        return backend.map_members(follow, arguments, room // height)

    def side_by_side(parts: Iterator[tuple[Result, ...]]) -> tuple[Result, ...]:
        return tree_map(lambda *arrays: xp.concat(arrays, axis=1), *parts)

    results = backend.run_tasks(some_targets, range(0, k, height), side_by_side)
    return tree_map(lambda *arrays: xp.concat(arrays, axis=1), *results)


def falls_short(backend: Backend, result: Result, settings: Settings) -> Array:
    """(B, 1, 1): whether QR might do better."""
    short = (result.status == float(Status.INACCURATE)) | (result.doubtful > 0)
    if settings.max_iter is None:
        short = short | (result.status == RUNNING)
    return backend.xp.any(short, axis=1, keepdims=True)


@compiled
def _in_user_terms(
    backend: Backend, scales: standard.Scales, result: Result, method: float
) -> Sweep:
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
    return Sweep(theta, result.status, result.error, result.n_iter, method, losses, result.errors)


def solve_path(
    backend: Backend, problem: Problem, l1: Array, alphas: Sequence[float], settings: Settings,
    start: Array = None, found: Standard | None = None,
) -> Sweep:  # fmt: skip
    """`l1` and the problem's penalty are (..., q, 1 or k), and each alpha multiplies both."""
    arrays = problem, l1, start, found
    if backend.is_traced(arrays):
        return _climb_compiled(
            backend, *arrays, alphas=tuple(alphas), settings=settings._replace(tick=None)
        )
    return _climb(backend, *arrays, alphas=alphas, settings=settings)


def _climb(
    backend: Backend, problem: Problem, l1: Array, start: Array, found: Standard | None, *,
    alphas: Sequence[float], settings: Settings,
) -> Sweep:  # fmt: skip
    found = found or prepare(backend, problem)
    ridge = backend.xp.zeros_like(l1) if problem.penalty is None else problem.penalty
    l1, ridge, start = batched((l1, ridge, start))
    result = sweep(backend, found, problem.tol, l1, ridge, alphas, settings, start)
    solved = _in_user_terms(backend, found.scales, result, CHOLESKY)
    if isinstance(found.form, PassForm):
        return solved

    def by_qr(problem: Problem, frame: Frame, l1: Array, ridge: Array, start: Array) -> Sweep:
        careful = standard.by_columns(backend, problem, frame, careful=True)
        careful = careful._replace(sound=backend.all_finite(careful.targets))
        quiet = settings._replace(tick=None)
        result = sweep(backend, careful, problem.tol, l1, ridge, alphas, quiet, start)
        return _in_user_terms(backend, careful.scales, result, QR)

    frame, needed = found.scales.frame, falls_short(backend, result, settings) & found.sound
    if not problem.rows.batched:
        frame = tree_map(lambda a: a[0, ...] if getattr(a, "ndim", 0) else a, frame)
    return backend.revise(
        needed, solved, by_qr, problem._replace(penalty=None), frame, l1, ridge, start
    )


_climb_compiled = compiled(_climb)


@compiled
def as_solution(backend: Backend, solved: Sweep, *, batch_axis: bool) -> Solution:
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


def solve_positive(backend: Backend, problem: Problem, l1: Array = None) -> Solution:
    """OLS or ridge with no coefficient below zero. Any `l1` is added to the objective."""
    if l1 is None:
        l1 = backend.zeros((1,) * problem.rows.batched + (1 + problem.rows.p, 1))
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
