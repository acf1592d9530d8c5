"""From a call's `Data` to a solver's `Problem`, and back from groups of targets."""

import functools
import math
from typing import Any

import numpy as np

from linreg import frames
from linreg.arrays import option_array
from linreg.backends import Array, Backend
from linreg.fit import Fit, History
from linreg.inputs import Data, Shape, flatten
from linreg.options import Options
from linreg.penalties import Penalty
from linreg.problem import Problem, Solution, Tolerance
from linreg.report import equally_long

EPS = {"float32": 2.0**-23, "float64": 2.0**-52}
DIRECT_TOL = {"float32": 1e-5, "float64": 1e-11}


def pose(data: Data, batch: Shape, options: Options, default_tol: float) -> Problem:
    """The problem without a penalty."""
    if batch and data.backend.is_sparse:
        raise ValueError(f"A sparse X is one problem, not a batch {batch}. Fit them in turn.")
    tol = Tolerance.of(default_tol if options.tol is None else float(options.tol), default_tol)
    eps = EPS[data.dtype] if data.eps is None else flatten(data.backend, data.eps, batch)
    constant, entrywise = float(options.fit_intercept), float(not data.summarised)
    return Problem(data.rows(batch), None, constant, eps, tol, entrywise)


def for_group(backend: Backend, problem: Problem, group: Penalty, batch: Shape) -> Problem:
    if group.values is None:
        return problem
    rows = problem.rows._replace(Y=take_targets(backend, problem.rows.Y, group))
    return problem._replace(rows=rows, penalty=flatten(backend, group.values, batch))


def take_targets(backend: Backend, array: Array, group: Penalty) -> Array:
    if group.targets is None or array is None:
        return array
    return backend.xp.take(array, backend.to_device(np.asarray(group.targets)), axis=-1)


def join_groups(backend: Backend, groups: list[Penalty], solutions: list[Solution]) -> Solution:
    """One solution for all targets, which reports the largest of each field."""
    if len(solutions) == 1:
        return solutions[0]
    xp, (thetas, *fields) = backend.xp, zip(*solutions, strict=True)
    order = np.argsort([target for group in groups for target in group.targets or ()])
    theta = xp.take(backend.join(thetas, axis=-1), backend.to_device(order), axis=-1)
    least = xp.zeros_like(theta[..., :1, :1]) - 1
    return Solution(theta, *(functools.reduce(xp.maximum, field, least) for field in fields))


def join_histories(
    backend: Backend, groups: list[Penalty], histories: list[History], batch: Shape
) -> History:
    """The mean loss and the worst error over targets."""
    xp, sizes = backend.xp, [len(group.targets or (0,)) for group in groups]
    losses, errors = zip(*equally_long(backend, histories), strict=True)
    loss = sum(part * (size / sum(sizes)) for part, size in zip(losses, sizes, strict=True))
    error = functools.reduce(xp.maximum, errors)
    return History(*(xp.reshape(part, (error.shape[0], *batch)) for part in (loss, error)))


def read_start(data: Data, start: Any) -> Array:
    """θ in the user's units, with NaN for an intercept that was not given."""
    if start is None:
        return None
    backend, (p, k) = data.backend, (data.X.shape[-1], data.Y.shape[-1])
    start = frames.by_feature(start, data.feature_names, "start")
    given = (start.coef, start.intercept) if isinstance(start, Fit) else (start, math.nan)
    coef, intercept = (option_array(part, "start", backend) for part in given)
    shape = tuple(coef.shape)
    if data.one_target:
        coef, intercept = coef[..., None], intercept[..., None]
    if tuple(coef.shape[-2:]) != (p, k):
        wanted = (p,) if data.one_target else (p, k)
        raise ValueError(f"start has coefficients of shape {shape}, but this fit needs {wanted}.")
    first = backend.xp.zeros_like(coef[..., 0, :]) + intercept
    if data.origin is not None:
        first = first + (data.origin[0] @ coef - data.origin[1])[..., 0, :]
    return backend.xp.concat([first[..., None, :], coef], axis=-2)
