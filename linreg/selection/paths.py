"""`ridge_path` and `lasso_path`: the fits for many alphas, from one summary of X."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from linreg import fitting, inputs, memory, penalties, report
from linreg.backends import Array, Backend, compiled
from linreg.backends.partitioned import PartitionedBackend
from linreg.backends.trees import batched, tree_map
from linreg.direct.normal import summarise
from linreg.fit import PER_PROBLEM, Fit
from linreg.gradients import attach
from linreg.inputs import Data, Shape, flatten
from linreg.l1 import solve
from linreg.l1.fitting import (
    DEFAULT_TOL,
    read_options,
    read_ratio,
    settings_for,
    split_penalty,
    total_weight,
)
from linreg.l1.solve import Solved
from linreg.options import Options
from linreg.posing import DIRECT_TOL, pose
from linreg.problem import Problem, Solution
from linreg.selection import grids
from linreg.selection.folds import is_sound, require_valid
from linreg.selection.ridge_folds import can_summarise


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path(Fit):
    """A batch of fits whose first axis runs over `alphas`. So do its predictions and scores."""

    @property
    def alphas(self) -> Array:
        return self.alpha


def refuse_single_fit_options(options: Options, purpose: str) -> None:
    if options.groups is not None:
        raise TypeError(
            f"{purpose} does not take groups. Call it for each group. To keep groups together in "
            "cross-validation, pass cv=list(GroupKFold().split(X, y, groups))."
        )
    if options.history or options.start is not None:
        raise TypeError(f"{purpose} takes neither history nor start, which belong to a single fit.")


def _as_path(data: Data, fit: Fit, alphas: Array, **changes: Any) -> Path:
    fields = {field.name: getattr(fit, field.name) for field in dataclasses.fields(fit)}
    return Path(**fields | changes | {"alpha": data.home.to_device(alphas)})


def _read(
    purpose: str, X: Any, y: Any, grid: Array | int, penalty_factor: Any, options: Options
) -> tuple[Data, Array, Shape]:
    """The data, the penalty factor, and the batch that they make together."""
    refuse_single_fit_options(options, purpose)
    data, count = options.read(X, y), grid if isinstance(grid, int) else len(grid)
    with data.backend.numerics():
        factor = penalties.read_factor(data, penalty_factor)
    batch = inputs.broadcast_batch(data=data.batch, penalty_factor=factor.shape[:-2])
    needed = 48 * count * math.prod(batch) * (1 + data.X.shape[-1]) * data.Y.shape[-1]
    way_out = "Use fewer alphas, or fewer targets in one call."
    memory.require(data.backend, needed, f"A path of {count:,} alphas", way_out)
    return data, factor, batch


def ridge_path(
    X: Any, y: Any = None, alphas: Any = None, *, penalty_factor: Any = None, **options: Any
) -> Path:
    """`ridge` for each of `alphas`, in their order and as accurately. Takes its options.

    `alphas` is a list, or the number of points in a rising grid that is found from the data.
    """
    chosen, grid = Options.of(options), grids.read(alphas, grids.RIDGE_COUNT)
    data, factor, batch = _read("ridge_path", X, y, grid, penalty_factor, chosen)
    backend = data.backend
    with backend.numerics():
        problem, summary = pose(data, batch, chosen, DIRECT_TOL[data.dtype]), None
        if can_summarise(data, problem, chosen):
            summary = summarise(backend, backend.detach(problem))
        if isinstance(grid, int):
            grid = grids.for_ridge(backend, problem, flatten(backend, factor, batch), grid, summary)
        if not batch and _suits_one_batch(data, factor, chosen):
            concrete = not backend.is_traced((problem, summary))
            if concrete and not (summary and is_sound(backend, summary.gram)):
                require_valid(data, problem)
            factors = backend.to_device(grid[:, None]) * factor.mT
            fit = fitting.fit_data(data, 1.0, factors, chosen, batched(summary))
            return _as_path(data, fit, grid)
        fits = [fitting.fit_data(data, a, factor[..., 0], chosen, summary) for a in grid.tolist()]
    with data.home.numerics():
        fields = {name: _stack(data, [getattr(fit, name) for fit in fits]) for name in PER_PROBLEM}
    return _as_path(data, fits[-1], grid, **fields)


def _suits_one_batch(data: Data, factor: Array, options: Options) -> bool:
    """Whether the alphas can be members of a batch that shares X."""
    backend, (n, p) = data.backend, data.X.shape[-2:]
    if backend.is_sparse or isinstance(backend, PartitionedBackend):
        return False
    # Each thread holds a member's matrices, and a traced program those of all members.
    most = 2**13 if backend.is_traced((data.X, data.Y, data.weights, factor)) else 2**21
    return options.solver == "auto" and not options.positive and p * min(n, p) <= most


def _stack(data: Data, values: list[Any]) -> Array:
    if isinstance(values[0], int | float | np.generic):
        return data.home.to_device(np.array(values))
    return (data.backend if data.backend.is_traced(values[0]) else data.home).xp.stack(values)


def lasso_path(
    X: Any, y: Any = None, alphas: Any = None, *,
    l1_ratio: float = 1.0, penalty_factor: Any = None, eps: float = grids.LASSO_RANGE,
    **options: Any,
) -> Path:  # fmt: skip
    """`lasso` for each of `alphas`, in their order. Takes its options.

    `alphas` is a list, or the number of points (100 by default) in a grid that falls from the
    least alpha at which all coefficients are zero to `eps` times that.
    """
    chosen, l1_ratio = read_options(options), read_ratio(l1_ratio)
    grid, eps = grids.read(alphas, grids.LASSO_COUNT), grids.read_range(eps)
    data, factor, batch = _read("lasso_path", X, y, grid, penalty_factor, chosen)
    backend = data.backend
    with backend.numerics():
        problem, found = pose(data, batch, chosen, DEFAULT_TOL[data.dtype]), None
        factor, weight = flatten(backend, factor, batch), total_weight(backend, problem.rows)
        if not backend.is_traced((problem, factor)):
            found = solve.prepare(backend, problem)
            if not batch and not backend.xp.all(found.sound):
                require_valid(data, problem)
        if isinstance(grid, int):
            strength, _ = split_penalty(backend, factor, weight, 1.0)
            top = grids.emptying_alpha(backend, problem, found, strength, chosen.positive)
            grid = grids.for_lasso(top, l1_ratio, eps, grid)

        l1, ridge = split_penalty(backend, factor, weight, l1_ratio)
        problem, order = problem._replace(penalty=ridge), np.argsort(-grid, kind="stable")
        with settings_for(chosen, len(grid) * math.prod(batch) * problem.rows.k) as settings:
            solved = solve.solve_path(
                backend, *backend.detach((problem, l1)), grid[order].tolist(), settings, None, found
            )
        solution = _alpha_first(backend, solved, backend.to_device(np.argsort(order)))
        if backend.is_traced((problem, l1)):
            alphas = backend.to_device(grid)
            theta = _with_derivatives(backend, problem, l1, alphas, solution.theta)
            solution = solution._replace(theta=theta)
        advice = functools.partial(solve.advice, silent=problem.tol.aim == 0)
        fit = report.deliver(
            data, (len(grid), *batch), solution, advice,
            requested=solve.NAME, fit_intercept=chosen.fit_intercept, positive=chosen.positive,
        )  # fmt: skip
    return _as_path(data, fit, grid)


@compiled
def _with_derivatives(
    backend: Backend, problem: Problem, l1: Array, alphas: Array, theta: Array
) -> Array:
    """`theta`, alpha by alpha, as a function of the problem that it solves."""
    xp, members = backend.xp, (-1,) * problem.rows.batched
    each = xp.reshape(theta, (alphas.shape[0], *members, *theta.shape[-2:]))

    def at(index: Any, done: Array) -> Array:
        alpha = alphas[index]
        penalised = problem._replace(penalty=problem.penalty * alpha)
        here = xp.reshape(backend.arange(len(alphas)) == index, (-1,) + (1,) * (each.ndim - 1))
        return xp.where(here, attach(backend, penalised, l1 * alpha, each[index]), done)

    return xp.reshape(backend.repeat(alphas.shape[0], at, each), theta.shape)


@compiled
def _alpha_first(backend: Backend, solved: Solved, places: Array) -> Solution:
    xp, count = backend.xp, places.shape[0]

    def rearrange(field: Array) -> Array:
        members, columns, width = field.shape
        field = xp.moveaxis(xp.reshape(field, (members, count, columns // count, width)), 1, 0)
        return xp.reshape(xp.take(field, places, axis=0), (count * members, -1, width))

    return solve.as_solution(backend, tree_map(rearrange, solved), batch_axis=True)
