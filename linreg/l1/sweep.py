"""Solve standardised problems for each alpha of a path, in parts that fit in memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from linreg.backends import Array, Backend, compiled
from linreg.backends.trees import tree_map
from linreg.l1 import newton, splitting, standard
from linreg.l1.forms import CarefulForm, Form, GramForm, PassForm
from linreg.l1.newton import RUNNING, Limits, Result, Task
from linreg.l1.splitting import Estimate
from linreg.l1.standard import Standard
from linreg.problem import Tolerance
from linreg.status import Status

_FACE_BYTES = 2**24
_SMALL_FACE = 1200
_USEFUL_ERROR = 1e-2
"""An estimate this good is a better start than the solutions for the alphas before it."""


class Settings(NamedTuple):
    positive: bool = False
    max_iter: int | None = None  # for each alpha
    history: bool = False
    tick: Callable[[int], object] | None = None  # is told how many more targets are solved


class _Part(NamedTuple):
    """What differs between targets. Their axis is the last but one."""

    task: Task  # at alpha = 1
    coef: Array
    head_start: Estimate | None  # (B, A, k, …)


def _limits(form: Form, tol: Tolerance, settings: Settings, p: int) -> Limits:
    """Where QR can still be tried, a result must meet the aim itself."""
    accept = tol.accept if isinstance(form, CarefulForm | PassForm) else tol.aim
    if settings.max_iter is None:
        return Limits(tol.aim, accept, 1000 + 10 * min(p, 1000))
    return Limits(tol.aim or -1.0, accept, settings.max_iter)


@compiled
def _opening(
    backend: Backend, coef: Array, task: Task, sound: Array, head_start: Estimate | None,
    aim: float, *, positive: bool, recorded: int | None,
) -> Result:  # fmt: skip
    xp = backend.xp
    coef = (xp.maximum(coef, 0.0) if positive else coef) + xp.zeros_like(task.l1)
    zero = xp.zeros_like(coef[..., :1])
    status, error, n_iter = zero + RUNNING, zero + xp.inf, zero
    if head_start is not None:
        coef = xp.where(head_start.error <= _USEFUL_ERROR, head_start.coef, coef)
        _, error, n_iter = head_start
        status = xp.where(error <= aim, float(Status.CONVERGED), status)
    usable = sound & xp.all((task.l1 >= 0) & (task.ridge >= 0), axis=-1, keepdims=True)
    status = xp.where(usable, status, float(Status.INVALID_DATA))
    history = None if recorded is None else zero + backend.zeros((1, 1, recorded)) + xp.nan
    return Result(coef, status, error, n_iter, zero + xp.inf, zero + xp.inf, history, history)


@compiled
def _extrapolated(backend: Backend, older: Array, latest: Array, ratio: float) -> Array:
    """Between changes of the face, a lasso's path is a straight line."""
    ahead = latest + ratio * (latest - older)
    return backend.xp.where(ahead * latest > 0, ahead, 0.0)


def _follow(
    backend: Backend, limits: Limits, settings: Settings, alphas: Sequence[float],
    form: Form, sound: Array, part: _Part,
) -> tuple[Result, ...]:  # fmt: skip
    """One result for each alpha, each started from those before it."""
    (targets, l1, ridge), coef, positive = part.task, part.coef, settings.positive
    recorded = max(limits.max_iter, 1) if settings.history else None
    results: list[Result] = []
    for index, alpha in enumerate(alphas):
        task = Task(targets, l1 * alpha, ridge * alpha)
        if index >= 2 and alphas[index - 1] != alphas[index - 2]:
            ratio = (alpha - alphas[index - 1]) / (alphas[index - 1] - alphas[index - 2])
            coef = _extrapolated(backend, results[-2].coef, coef, min(ratio, 1.0))
        head_start = tree_map(lambda a, index=index: a[:, index, ...], part.head_start)
        start = _opening(
            backend, coef, task, sound, head_start, limits.aim, positive=positive, recorded=recorded
        )
        results.append(newton.descend(backend, form, task, limits, start, positive=positive))
        coef = results[-1].coef
        if settings.tick is not None:
            settings.tick(coef.shape[0] * coef.shape[1])
    return tuple(results)


@compiled
def _for_all_alphas(backend: Backend, task: Task, alphas: Array) -> Task:
    """(B, A·k, p)."""
    xp, multiples = backend.xp, (backend.xp.ones_like(alphas), alphas, alphas)
    spread = (a[:, None, ...] * m[:, None, None] for a, m in zip(task, multiples, strict=True))
    return Task(*(xp.reshape(a, (a.shape[0], -1, a.shape[-1])) for a in spread))


def sweep(
    backend: Backend, found: Standard, tol: Tolerance, l1: Array, ridge: Array,
    alphas: Sequence[float], settings: Settings, start: Array = None,
) -> Result:  # fmt: skip
    """The standardised optimum for the penalties times each alpha, with (B, A·k, …) fields."""
    xp, form = backend.xp, found.form
    l1, ridge = standard.standard_penalties(backend, found.scales, l1, ridge)
    coef = xp.zeros_like(l1)
    if start is not None:
        coef = coef + standard.standard_coef(backend, found.scales, start)
        l1, ridge = l1 + 0 * coef, ridge + 0 * coef
    task, (members, k, p), count = Task(found.targets, l1, ridge), coef.shape, len(alphas)
    limits, traced = _limits(form, tol, settings, p), backend.is_traced((found, task, coef))

    head_start = None
    unwatched = tol.aim > 0 and settings.max_iter is None and not settings.history
    if (
        isinstance(form, GramForm)
        and unwatched
        and start is None
        and count * k >= splitting.LEAST_SHARED
    ):
        every = _for_all_alphas(backend, task, backend.to_device(np.asarray(alphas)))
        estimate = functools.partial(splitting.estimate, backend, positive=settings.positive)
        size = backend.batch_bytes // (32 * p * max(count * k, p))
        head_start = backend.map_members(estimate, (form, every, tol.aim), size)
        if not traced and xp.all(head_start.error <= tol.aim):
            if settings.tick is not None:
                settings.tick(members * count * k)
            opened = head_start.coef, every, found.sound, head_start, tol.aim
            return _opening(backend, *opened, positive=settings.positive, recorded=None)
        head_start = tree_map(lambda a: xp.reshape(a, (members, count, k, -1)), head_start)

    # Faces are solved for so many problems and targets at a time as their matrices allow.
    each = 8 * max(form.factored_size * max(form.most_rank, form.factored_size), 16 * p)
    room = max(1, max(backend.batch_bytes, _FACE_BYTES) // each)
    height, whole = k if traced else min(k, room), _Part(task, coef, head_start)
    follow = functools.partial(_follow, backend, limits, settings, alphas)

    def some_targets(first: int) -> tuple[Result, ...]:
        part = tree_map(lambda a: a[..., first : min(first + height, k), :], whole)
        if isinstance(form, PassForm) and not form.rows.batched:
            return follow(form, found.sound, part)
        return backend.map_members(follow, (form, found.sound, part), room // height)

    def side_by_side(parts: Iterator[tuple[Result, ...]]) -> tuple[Result, ...]:
        return tree_map(lambda *arrays: xp.concat(arrays, axis=1), *parts)

    small = 0 < form.factored_size <= _SMALL_FACE
    with backend.small_algebra() if small else contextlib.nullcontext():
        results = backend.run_tasks(some_targets, range(0, k, height), side_by_side)
    return tree_map(lambda *arrays: xp.concat(arrays, axis=1), *results)


def falls_short(
    backend: Backend, result: Result, settings: Settings, faint: Array = False
) -> Array:
    """(B, 1, 1): whether QR might do better.

    A tie means columns that are equal to within rounding over the penalty. `faint` marks the
    ties in which they may differ enough to matter.
    """
    doubtful = (result.status == float(Status.CONVERGED)) & faint
    short = (result.status == float(Status.INACCURATE)) | doubtful
    if settings.max_iter is None:
        short = short | (result.status == RUNNING)
    return backend.xp.any(short, axis=1, keepdims=True)
