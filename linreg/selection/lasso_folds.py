"""The lasso's held-out errors on K folds. The folds' paths are followed together, as a batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from linreg import report
from linreg.backends import Array, Backend, Frame, Gram, compiled
from linreg.direct.normal import Summary
from linreg.l1 import solve, standard
from linreg.l1.fitting import split_penalty, total_weight
from linreg.l1.sweep import Settings, falls_short, sweep
from linreg.selection.folds import Fold, Folds, Part
from linreg.status import Status

_FAINT = 1e-6
"""Lower than for a fit: which of two all but equal columns is used hardly changes a score."""
_TOGETHER = 16
_BATCH_BYTES = 2**26


class Lasso(NamedTuple):
    """The family of fits to be compared."""

    alphas: Array  # on the host, falling
    factor: Array  # (p, 1)
    l1_ratio: float
    settings: Settings


Scored = tuple[Fold, Array, Array]
"""A fold, its squared errors (A, k), and the status of each fit, both on the host."""


def held_out(folds: Folds, lasso: Lasso) -> Iterator[tuple[Fold, Array]]:
    """Each fold with its squared errors, (A, k) on the host. Warns if any fit fell short."""
    rows, remaining, worst = folds.problem.rows, iter(folds), Status.CONVERGED
    each = 8 * rows.p * (rows.p + 4 * rows.k * len(lasso.alphas))
    while some := list(itertools.islice(remaining, min(_TOGETHER, 1 + _BATCH_BYTES // each))):
        if folds.summarised:
            scored = _from_summaries(folds, some, lasso)
        else:
            scored = (_from_rows(folds, fold, lasso) for fold in some)
        for fold, squares, statuses in scored:
            worst = max(worst, Status(int(statuses.max())))
            yield fold, squares
    if worst and (message := solve.advice(worst, silent=folds.problem.tol.aim == 0)):
        report.warn(f"Some of the folds' scores may be off. {message}")


def _stacked(backend: Backend, parts: Sequence[Part]) -> Summary:
    stack = backend.xp.stack
    x_shift, y_shift = (stack([part.frame[side] for part in parts]) for side in (0, 1))
    sums = zip(*(part.sums for part in parts), strict=True)
    return Summary(Frame(x_shift, y_shift, parts[0].frame.constant), Gram(*map(stack, sums)))


@compiled
def _by_alpha(backend: Backend, scales: standard.Scales, coef: Array) -> Array:
    """θ in each fold's frame, as (A, folds, q, k)."""
    xp, k = backend.xp, scales.frame.y_shift.shape[-1]
    coef = xp.moveaxis(xp.reshape(coef, (coef.shape[0], -1, k, coef.shape[-1])), 1, 0)
    return standard.framed_theta(backend, scales, coef)


def _from_summaries(folds: Folds, some: list[Fold], lasso: Lasso) -> Iterator[Scored]:
    backend, trains = folds.backend, [fold.train for fold in some if fold.train is not None]
    found = standard.from_summary(backend, _stacked(backend, trains), folds.roundoff)
    weights = backend.to_device(np.array([[[train.weight]] for train in trains]))
    l1, ridge = split_penalty(backend, lasso.factor, weights, lasso.l1_ratio)
    alphas, settings = lasso.alphas.tolist(), lasso.settings
    result = sweep(backend, found, folds.problem.tol, l1, ridge, alphas, settings)
    short = falls_short(backend, result, settings, result.tie_penalty < _FAINT)
    again = backend.to_host(short | ~found.sound)
    theta, statuses = _by_alpha(backend, found.scales, result.coef), backend.to_host(result.status)
    for index, (fold, train) in enumerate(zip(some, trains, strict=True)):
        if again[index].any():
            yield _from_rows(folds, fold, lasso._replace(settings=settings._replace(tick=None)))
        else:
            yield fold, folds.squares(fold, train.frame, theta[:, index, ...]), statuses[index]


def _from_rows(folds: Folds, fold: Fold, lasso: Lasso) -> Scored:
    backend, rows = folds.backend, folds.train_rows(fold)
    l1, ridge = split_penalty(backend, lasso.factor, total_weight(backend, rows), lasso.l1_ratio)
    problem = folds.problem._replace(rows=rows, penalty=ridge)
    solved = solve.solve_path(backend, problem, l1, lasso.alphas.tolist(), lasso.settings)
    theta = backend.xp.reshape(solved.theta, (len(lasso.alphas), rows.k, -1)).mT
    return fold, folds.squares(fold, None, theta), backend.to_host(solved.status)[0]
