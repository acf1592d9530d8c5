"""`cross_validate`, `ridge_cv` and `lasso_cv`."""

import dataclasses
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from linreg import fitting, penalties, streams
from linreg.backends import Array, Backend, Gram
from linreg.direct.normal import Summary
from linreg.fit import Fit
from linreg.inputs import Data
from linreg.l1 import solve, standard
from linreg.l1.fitting import (
    DEFAULT_TOL,
    fit_lasso,
    read_options,
    read_ratio,
    settings_for,
    split_penalty,
    total_weight,
)
from linreg.options import Options
from linreg.posing import DIRECT_TOL, pose
from linreg.problem import Problem, is_wide
from linreg.selection import grids, lasso_folds, leave_one_out, ridge_folds, splits
from linreg.selection.folds import Fold, Folds, require_valid
from linreg.selection.paths import refuse_single_fit_options
from linreg.selection.ridge_folds import Ridge

_TARGET_BLOCK = 2048
"""Targets are scored so many at a time, which bounds the memory that the folds take."""
_PATH_ENTRIES = 2**20
"""The same for the lasso, in coefficients along one fold's path."""
_SCORE_ACCURACY, _CURVE_ACCURACY, _LEVERAGE_ACCURACY = 1e-9, 1e-7, 1e-10
_LEAST_SQUARE = 1e-305


class Scores(NamedTuple):
    """One for each fold: the weighted mean over its test rows, then the mean over targets."""

    mse: Array
    r2: Array


class Curve(NamedTuple):
    """Held-out scores for each alpha. With `alpha_per_target` they end in an axis of targets."""

    alphas: Array
    mse: Array  # (alphas,), the mean over folds
    fold_mse: Array = None  # (folds, alphas); None for leave-one-out
    fold_r2: Array = None


def _read(
    purpose: str, X: Any, y: Any, penalty_factor: Any, options: Options, tols: dict[str, float]
) -> tuple[Data, Problem, Array]:
    refuse_single_fit_options(options, purpose)
    streams.require_rows(X, y, purpose)
    data = options.read(X, y)
    with data.backend.numerics():
        factor = penalties.read_factor(data, penalty_factor)
        if batch := data.batch or factor.shape[:-2]:
            raise ValueError(f"{purpose} takes one problem, not a batch {batch}. Call it for each.")
        problem = pose(data, (), options, tols[data.dtype])
    _require_concrete(data.backend, (problem, factor), purpose)
    return data, problem, factor


def _require_concrete(backend: Backend, values: Any, purpose: str) -> None:
    if backend.is_traced(values):
        raise TypeError(f"{purpose} decides from the data's values, so JAX cannot trace it.")


def _scores(folds: Folds, scored: Iterable[tuple[Fold, Array]]) -> Scores:
    """As (folds, alphas, k) on the host. A constant target has an R² of 1 if it is met, else 0."""
    mse, r2 = [], []
    for fold, squares in scored:
        variation = folds.variation(fold)
        mse.append(squares / fold.weight)
        r2.append(np.where(variation > 0, 1 - squares / variation, squares == 0))
    return Scores(np.stack(mse), np.stack(r2))


def _target_blocks(problem: Problem, size: int) -> list[Problem]:
    rows = problem.rows
    if rows.k <= size:
        return [problem]
    blocks = (rows.Y[:, first : min(first + size, rows.k)] for first in range(0, rows.k, size))
    return [problem._replace(rows=rows._replace(Y=Y)) for Y in blocks]


def _all_targets(blocks: list[Scores]) -> Scores:
    return Scores(*(np.concat(parts, axis=-1) for parts in zip(*blocks, strict=True)))


def _ridge_scores(
    data: Data, problem: Problem, rounds: list[splits.Round] | None, grid: Array | int, ridge: Ridge
) -> tuple[Array, Scores, Summary | None]:
    """The alphas, their scores, and any summary of all the rows.

    Without `rounds` it is leave-one-out, which counts as one fold and has no R².
    """
    backend, X = data.backend, problem.rows.X
    summarised = ridge_folds.can_summarise(data, problem, ridge.options)

    def with_alphas(ridge: Ridge, summary: Summary | None) -> Ridge:
        if ridge.alphas is not None:
            return ridge
        if isinstance(grid, int):
            return ridge._replace(
                alphas=grids.for_ridge(backend, problem, ridge.factor, grid, summary)
            )
        return ridge._replace(alphas=grid)

    if rounds is not None and is_wide(problem):
        require_valid(data, problem)
        ridge = with_alphas(ridge, None)
        if ridge_folds.gains_by_narrowing(data, problem, ridge):
            rows, factor = ridge_folds.narrowed(data, problem, ridge)
            data = dataclasses.replace(data, X=rows.X, dtype="float64")
            problem = problem._replace(rows=rows)
            ridge, summarised = ridge._replace(factor=factor), True

    blocks, summaries = [], []
    for some in _target_blocks(problem, _TARGET_BLOCK):
        if rounds is None:
            summary = leave_one_out.first_pass(data, some, ridge.options)
            ridge = with_alphas(ridge, summary)
            mse = leave_one_out.mean_squares(data, some, ridge, summary)[None]
            blocks.append(Scores(mse, mse * np.nan))
        else:
            folds = Folds(data, some, rounds, summarised)
            ridge = with_alphas(ridge, summary := folds.whole())
            blocks.append(_scores(folds, ridge_folds.held_out(folds, ridge)))
        summaries.append(summary)
    whole = _side_by_side(backend, summaries) if problem.rows.X is X else None
    return ridge.alphas, _all_targets(blocks), whole


def _side_by_side(backend: Backend, summaries: list[Any]) -> Summary | None:
    """One summary from those of blocks of targets."""
    if summaries[0] is None:
        return None
    frame, gram = summaries[0]
    columns = zip(*((each.frame.y_shift, *each.gram[1:]) for each in summaries), strict=True)
    y_shift, zy, yy = (backend.xp.concat(parts, axis=-1) for parts in columns)
    return Summary(frame._replace(y_shift=y_shift), Gram(gram.zz, zy, yy))


def _underflows(data: Data, mse: Array) -> bool:
    """Whether a curve is zero because y is too small to square, and not because it is constant."""
    if not (vanished := (mse < _LEAST_SQUARE).all(axis=0)).any():
        return False
    sizes = np.abs(data.backend.to_host(data.Y), dtype=np.float64)
    return bool((vanished & (sizes > 0) & (sizes < 1e10 * _LEAST_SQUARE**0.5)).any())


def _choose(data: Data, alphas: Array, scores: Scores, per_target: bool) -> tuple[Any, Curve]:
    """The alpha with the least mean error, which is the first of those that tie."""
    if not isinstance(per_target, bool | np.bool_):
        raise TypeError(f"alpha_per_target must be True or False, not {per_target!r}.")
    per_target = per_target and not data.one_target
    fold_mse, fold_r2 = scores if per_target else (part.mean(axis=-1) for part in scores)
    mse = fold_mse.mean(axis=0)
    if not np.isfinite(mse).any(axis=0).all() or _underflows(data, mse):
        raise ValueError("The held-out errors lie beyond the range of float64. Rescale y.")
    best = alphas[np.where(np.isnan(mse), np.inf, mse).argmin(axis=0)]
    curve = Curve(*map(data.home.to_device, (alphas, mse, fold_mse, fold_r2)))
    return data.home.to_device(best) if per_target else float(best), curve


def cross_validate(
    X: Any,
    y: Any = None,
    *,
    cv: Any = 5,
    alpha: Any = 0.0,
    penalty_factor: Any = None,
    **options: Any,
) -> Scores:
    """The held-out scores of `ols`, or of `ridge` for a positive `alpha`. Takes their options.

    `cv` is a number of contiguous folds, a splitter, or a list of (train, test) row numbers.
    """
    chosen = Options.of(options)
    data, problem, factor = _read("cross_validate", X, y, penalty_factor, chosen, DIRECT_TOL)
    rounds = splits.read(cv, data, X)
    with data.backend.numerics():
        given = penalties.read_alpha(data, alpha)
        _require_concrete(data.backend, given, "cross_validate")
        alphas, places = np.unique(data.backend.to_host(given)[0], return_inverse=True)
        ridge = Ridge(None, factor, chosen, _SCORE_ACCURACY)
        _, scores, _ = _ridge_scores(data, problem, rounds, alphas, ridge)
    own = (part[:, places, np.arange(problem.rows.k)].mean(axis=-1) for part in scores)
    return Scores(*map(data.home.to_device, own))


def ridge_cv(
    X: Any, y: Any = None, alphas: Any = None, *,
    cv: Any = None, alpha_per_target: bool = False, penalty_factor: Any = None, **options: Any,
) -> Fit:  # fmt: skip
    """`ridge` on all rows, at the alpha with the least held-out error. Takes its options.

    `alphas` is as in `ridge_path`, and `cv` as in `cross_validate` or None for exact leave-one-out.
    The choice is in `fit.alpha`, and the scores are in `fit.cv`.
    """
    chosen, grid = Options.of(options), grids.read(alphas, grids.RIDGE_COUNT)
    data, problem, factor = _read("ridge_cv", X, y, penalty_factor, chosen, DIRECT_TOL)
    rounds = None if cv is None else splits.read(cv, data, X)
    accuracy = _LEVERAGE_ACCURACY if cv is None else _CURVE_ACCURACY
    with data.backend.numerics():
        ridge = Ridge(None, factor, chosen, accuracy)
        grid, scores, summary = _ridge_scores(data, problem, rounds, grid, ridge)
        alpha, curve = _choose(data, grid, scores, alpha_per_target)
        fit = fitting.fit_data(data, alpha, penalty_factor, chosen, summary)
    return dataclasses.replace(fit, cv=Curve(*curve[:2]) if cv is None else curve)


def lasso_cv(
    X: Any, y: Any = None, alphas: Any = None, *,
    cv: Any = 5, l1_ratio: float = 1.0, alpha_per_target: bool = False, penalty_factor: Any = None,
    eps: float = grids.LASSO_RANGE, **options: Any,
) -> Fit:  # fmt: skip
    """`lasso` on all rows, at the alpha with the least held-out error. Takes its options.

    `alphas` and `eps` are as in `lasso_path`, and `cv` as in `cross_validate`. The choice is in
    `fit.alpha`, and the scores are in `fit.cv`.
    """
    chosen, l1_ratio = read_options(options), read_ratio(l1_ratio)
    grid, eps = grids.read(alphas, grids.LASSO_COUNT), grids.read_range(eps)
    data, problem, factor = _read("lasso_cv", X, y, penalty_factor, chosen, DEFAULT_TOL)
    backend, rounds = data.backend, splits.read(cv, data, X)
    with backend.numerics():
        count = grid if isinstance(grid, int) else len(grid)
        blocks = _target_blocks(problem, 1 + _PATH_ENTRIES // (count * problem.rows.p))
        summarised = solve.uses_gram(backend, problem)
        folds = Folds(data, blocks[0], rounds, summarised)
        found, whole = None, folds.whole() if len(blocks) == 1 else None
        if whole is not None:
            found = standard.from_summary(backend, whole, folds.roundoff)
        if found is None or not backend.xp.all(found.sound):
            require_valid(data, problem)
            found = solve.prepare(backend, problem)
        if isinstance(grid, int):
            strength, _ = split_penalty(backend, factor, total_weight(backend, problem.rows), 1.0)
            top = grids.emptying_alpha(backend, problem, found, strength, chosen.positive)
            grid = grids.for_lasso(top, l1_ratio, eps, grid)

        order, fits = np.argsort(-grid, kind="stable"), sum(len(each.tests) for each in rounds)
        with settings_for(chosen, fits * count * problem.rows.k) as settings:
            family = lasso_folds.Lasso(grid[order], factor, l1_ratio, settings)
            later = (Folds(data, block, rounds, summarised) for block in blocks[1:])
            parts = [
                _scores(each, lasso_folds.held_out(each, family)) for each in chain([folds], later)
            ]
        scores = Scores(*(part[:, np.argsort(order)] for part in _all_targets(parts)))
        alpha, curve = _choose(data, grid, scores, alpha_per_target)
        quiet = dataclasses.replace(chosen, progress=False)
        fit = fit_lasso(data, alpha, l1_ratio, penalty_factor, quiet, found)
    return dataclasses.replace(fit, cv=curve)
