"""`ols` and `ridge`: read the call, run a solver, deliver the fit."""

import functools
import math
from typing import Any

import numpy as np

from linreg import inputs, memory, penalties, report, solvers
from linreg.arrays import option_array
from linreg.backends import Array, Backend, Gram
from linreg.direct import ladder
from linreg.fit import Fit, History
from linreg.inputs import Data, Shape, flatten
from linreg.options import Options, require_choice
from linreg.penalties import Penalty
from linreg.problem import Problem, Solution, Tolerance
from linreg.solvers import Solver, driver
from linreg.status import Status

EPS = {"float32": 2.0**-23, "float64": 2.0**-52}
DIRECT_TOL = {"float32": 1e-5, "float64": 1e-11}


def ols(X: Any, y: Any = None, **options: Any) -> Fit:
    """Least squares, with the minimum norm where columns are dependent.

    X is (..., n, p), and y is (..., n) or (..., n, k). Leading axes are independent problems.

    Options:
        fit_intercept: True by default.
        sample_weight: (..., n). A row of weight 0 is ignored, whatever it holds.
        solver: "auto", "cholesky", "qr", "svd", a name in `linreg.solvers.BY_NAME`, or a `Solver`.
        backend: "numpy", "cupy" or "jax". By default the work is done where X lives.
        tol: the relative error to aim for in the standardised coefficients. 0 asks a direct
            solver for all that the data allow, and an iterative one for exactly `max_iter` steps.
        max_iter, start, history, progress: an iterative solver's step limit, its warm start (a
            `Fit` or coefficients), whether to record each step, and whether to show a bar.
    """
    return _fit(X, y, None, None, Options.of(options))


def ridge(
    X: Any, y: Any = None, alpha: Any = 1.0, *, penalty_factor: Any = None, **options: Any
) -> Fit:
    """Minimise ‖y − Xw − b‖² + alpha · Σ penalty_factor · w². Takes the options of `ols`.

    `alpha` is a number, or an array with one for each problem and target.
    """
    if alpha is None:
        raise TypeError("alpha must be a number or an array of numbers, not None.")
    return _fit(X, y, alpha, penalty_factor, Options.of(options))


def _fit(X: Any, y: Any, alpha: Any, penalty_factor: Any, options: Options) -> Fit:
    solver = _choose_solver(options.solver)
    data = options.read(X, y)
    with data.backend.numerics():
        groups = [Penalty(None)] if alpha is None else penalties.read(data, alpha, penalty_factor)
        if isinstance(solver, str):
            return _fit_directly(data, groups, solver, options, alpha)
        return _fit_iteratively(data, groups, solver, options, alpha)


def _choose_solver(solver: Any) -> str | Solver:
    if isinstance(solver, Solver):
        return solver
    if not isinstance(solver, str):
        raise TypeError(f"solver must be a name or an instance of a Solver, not {solver!r}.")
    if solver in ladder.NAMES:
        return solver
    require_choice(solver, "solver", (*ladder.NAMES, *solvers.BY_NAME))
    return solvers.BY_NAME[solver]()


def pose(data: Data, batch: Shape, options: Options, default_tol: float) -> Problem:
    """The problem without a penalty."""
    tol = Tolerance.of(default_tol if options.tol is None else float(options.tol), default_tol)
    eps = EPS[data.dtype] if data.eps is None else flatten(data.backend, data.eps, batch)
    return Problem(data.rows(batch), None, float(options.fit_intercept), eps, tol)


def _for_group(backend: Backend, problem: Problem, group: Penalty, batch: Shape) -> Problem:
    rows = problem.rows
    if group.targets is not None:
        rows = rows._replace(Y=_take_targets(backend, rows.Y, group))
    return problem._replace(rows=rows, penalty=flatten(backend, group.values, batch))


def _take_targets(backend: Backend, array: Array, group: Penalty) -> Array:
    if group.targets is None or array is None:
        return array
    return backend.xp.take(array, backend.to_device(np.asarray(group.targets)), axis=-1)


def _join_groups(backend: Backend, groups: list[Penalty], solutions: list[Solution]) -> Solution:
    """One solution for all targets, which reports the worst of each field."""
    if len(solutions) == 1 and groups[0].targets is None:
        return solutions[0]
    xp, (thetas, *fields) = backend.xp, zip(*solutions, strict=True)
    order = np.argsort([target for group in groups for target in group.targets or ()])
    theta = xp.take(backend.join(thetas, axis=-1), backend.to_device(order), axis=-1)
    zero = xp.zeros_like(theta[..., :1, :1])
    return Solution(theta, *(functools.reduce(xp.maximum, field, zero) for field in fields))


def _fit_directly(
    data: Data, groups: list[Penalty], method: str, options: Options, alpha: Any
) -> Fit:
    backend = data.backend
    batch = inputs.broadcast_batch(data=data.batch, penalty=groups[0].batch)
    _require_memory(data, batch)
    problem = pose(data, batch, options, DIRECT_TOL[data.dtype])
    shared = None
    if len(groups) > 1 and method in ("auto", "cholesky") and not ladder.is_wide(problem):
        shared = ladder.summarise(backend, problem)

    def solve(group: Penalty) -> Solution:
        summary = None
        if shared is not None:
            frame, (zz, zy, yy) = shared
            y_shift, zy, yy = (_take_targets(backend, a, group) for a in (frame.y_shift, zy, yy))
            summary = ladder.Summary(frame._replace(y_shift=y_shift), Gram(zz, zy, yy))
        part = problem if group.values is None else _for_group(backend, problem, group, batch)
        return ladder.solve(backend, part, method, summary)

    solution = _join_groups(backend, groups, [solve(group) for group in groups])
    advice = functools.partial(_direct_advice, method)
    return report.deliver(data, batch, solution, advice, requested=method, alpha=_kept(alpha))


def _kept(alpha: Any) -> Any:
    """`alpha` as the fit records it: nothing that the caller can change afterwards."""
    return np.array(alpha) if isinstance(alpha, list | tuple | np.ndarray) else alpha


def _require_memory(data: Data, batch: Shape) -> None:
    backend, (n, p), k = data.backend, data.X.shape[-2:], data.Y.shape[-1]
    members = math.prod(batch)
    each = 8 * (12 * min(n, p) * p + 4 * p * k)
    at_once = members if backend.name == "jax" else 1
    memory.require(
        backend,
        at_once * each + 16 * members * p * k,
        f"A direct solve with {n:,} rows and {p:,} features",
        'Use solver="cg", which forms no matrix, or solve fewer problems in one call.',
    )


def _direct_advice(method: str, status: Status) -> str:
    if method in ("cholesky", "qr"):
        return (
            f"solver={method!r} did not reach the tolerance, because the columns are dependent, "
            'or nearly so. Use solver="auto".'
        )
    return (
        "The coefficients could not be found to the tolerance: the problem is too ill-conditioned "
        "for float64, or they lie outside the range of their dtype. `fit.error` estimates their "
        "error. Drop or rescale columns, or add a ridge penalty."
    )


def _fit_iteratively(
    data: Data, groups: list[Penalty], solver: Solver, options: Options, alpha: Any
) -> Fit:
    backend = data.backend
    rate, start = solver.read_learning_rate(backend), _read_start(data, options.start)
    batch = inputs.broadcast_batch(
        data=data.batch,
        penalty=groups[0].batch,
        learning_rate=() if rate is None else rate.shape[:-2],
        start=() if start is None else start.shape[:-2],
    )
    problem = pose(data, batch, options, solver.default_tol[data.dtype])
    rate, start = flatten(backend, rate, batch), flatten(backend, start, batch)
    runs = [
        driver.solve(
            backend,
            solver,
            _for_group(backend, problem, group, batch),
            driver.Request(
                rate,
                _take_targets(backend, start, group),
                solver.max_iter if options.max_iter is None else int(options.max_iter),
                options.history,
                options.progress,
            ),
        )
        for group in groups
    ]
    solution = _join_groups(backend, groups, [run.solution for run in runs])
    history = _join_histories(backend, groups, runs, batch) if options.history else None
    described = {"requested": solver.name, "form": runs[0].form, "alpha": _kept(alpha)}
    return report.deliver(data, batch, solution, runs[0].advice, history, **described)


def _read_start(data: Data, start: Any) -> Array:
    """θ in the user's units, with NaN for an intercept that was not given."""
    if start is None:
        return None
    backend, (p, k) = data.backend, (data.X.shape[-1], data.Y.shape[-1])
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


def _join_histories(
    backend: Backend, groups: list[Penalty], runs: list[driver.Outcome], batch: Shape
) -> History:
    """The mean loss and the worst error over targets."""
    xp, steps = backend.xp, max(run.history.loss.shape[0] for run in runs)

    def padded(values: Array) -> Array:
        if values.shape[0] == 0:
            return backend.zeros((steps, *values.shape[1:]))
        return xp.take(values, xp.minimum(backend.arange(steps), values.shape[0] - 1), axis=0)

    sizes = [len(group.targets or (0,)) for group in groups]
    loss = sum(padded(r.history.loss) * (n / sum(sizes)) for r, n in zip(runs, sizes, strict=True))
    error = functools.reduce(xp.maximum, (padded(run.history.error) for run in runs))
    return History(*(xp.reshape(part, (steps, *batch)) for part in (loss, error)))
