"""`ols` and `ridge`: read the call, run a solver, deliver the fit."""

import dataclasses
import functools
import math
from typing import Any

from linreg import groups, inputs, penalties, report, routing, solvers
from linreg.backends import Backend, Gram
from linreg.direct import ladder
from linreg.direct.normal import Summary, summarise
from linreg.fit import Fit
from linreg.gradients import differentiable
from linreg.inputs import Data, flatten
from linreg.l1 import solve as l1
from linreg.options import Options, require_choice
from linreg.penalties import NO_PENALTY, Penalty
from linreg.posing import (
    DIRECT_TOL,
    for_group,
    join_groups,
    join_histories,
    pose,
    read_start,
    take_targets,
)
from linreg.problem import Problem, Solution, is_wide
from linreg.solvers import Solver, driver
from linreg.status import Status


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
        positive: keep the coefficients from being negative.
        groups: a label for each row. The result is a batch of one fit for each label.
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
    options.solver = _choose_solver(options.solver)  # a typo is refused before a stream is read
    if options.groups is None:
        return fit_data(options.read(X, y), alpha, penalty_factor, options)

    def fit(data: Data, alpha: Any, options: Options) -> Fit:
        return fit_data(data, alpha, penalty_factor, options)

    return groups.fit_each(fit, X, y, alpha, options)


def fit_data(
    data: Data,
    alpha: Any,
    penalty_factor: Any,
    options: Options,
    summary: Summary | None = None,
) -> Fit:
    """`ridge`, or `ols` if alpha is None. A `summary` of all the rows saves the first pass."""
    solver = _choose_solver(options.solver)
    if options.positive and solver != "auto":
        raise ValueError('positive=True has a method of its own. Leave solver="auto".')
    with data.backend.numerics():
        parts = NO_PENALTY if alpha is None else penalties.read(data, alpha, penalty_factor)
        described = {"alpha": report.kept(alpha), "fit_intercept": options.fit_intercept}
        if options.positive:
            return _solve_positive(data, parts, options, described)
        if not isinstance(solver, str):
            return _iterate(data, parts, solver, options, described)
        if solver == "auto" and (budget := routing.iteration_budget(data)):
            return _iterate_first(data, parts, budget, options, described)
        return _solve_directly(data, parts, solver, options, described, summary)


def _choose_solver(solver: Any) -> str | Solver:
    if not isinstance(solver, str):
        if isinstance(solver, Solver):
            return solver
        raise TypeError(f"solver must be a name or an instance of a Solver, not {solver!r}.")
    if solver in ladder.NAMES:
        return solver
    require_choice(solver, "solver", (*ladder.NAMES, *solvers.BY_NAME))
    return solvers.BY_NAME[solver]()


def _solve_directly(
    data: Data,
    parts: list[Penalty],
    method: str,
    options: Options,
    described: dict[str, Any],
    shared: Summary | None = None,
) -> Fit:
    backend = data.backend
    batch = inputs.broadcast_batch(data=data.batch, penalty=parts[0].batch)
    routing.require_direct_memory(data, batch)
    problem = pose(data, batch, options, DIRECT_TOL[data.dtype])
    if backend.is_sparse and is_wide(problem):
        raise ValueError(f'solver={method!r} would make this wide matrix dense. Use "auto".')
    shareable = len(parts) > 1 and method in ("auto", "cholesky") and not is_wide(problem)
    if shared is None and shareable:
        shared = summarise(backend, backend.detach(problem))
    solutions = []
    for part in parts:
        summary = shared and _for_targets(backend, shared, part)
        run = functools.partial(ladder.solve, backend, method=method, summary=summary)
        solutions.append(differentiable(backend, run, for_group(backend, problem, part, batch)))
    solution = join_groups(backend, parts, solutions)
    advice = functools.partial(direct_advice, method)
    return report.deliver(data, batch, solution, advice, requested=method, **described)


def _for_targets(backend: Backend, summary: Summary, part: Penalty) -> Summary:
    frame, (zz, zy, yy) = summary
    y_shift, zy, yy = (take_targets(backend, array, part) for array in (frame.y_shift, zy, yy))
    return Summary(frame._replace(y_shift=y_shift), Gram(zz, zy, yy))


def direct_advice(method: str, status: Status) -> str:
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


def _solve_positive(
    data: Data, parts: list[Penalty], options: Options, described: dict[str, Any]
) -> Fit:
    backend = data.backend
    batch = inputs.broadcast_batch(data=data.batch, penalty=parts[0].batch)
    problem = pose(data, batch, options, DIRECT_TOL[data.dtype])
    run = functools.partial(l1.solve_positive, backend)
    no_l1 = flatten(backend, backend.zeros((1 + problem.rows.p, 1)), batch)
    posed = (for_group(backend, problem, part, batch) for part in parts)
    solution = join_groups(backend, parts, [differentiable(backend, run, p, no_l1) for p in posed])
    return report.deliver(
        data, batch, solution, l1.advice, requested=l1.NAME, positive=True, **described
    )


def _iterate_first(
    data: Data, parts: list[Penalty], budget: float, options: Options, described: dict[str, Any]
) -> Fit:
    """`auto` where factoring is dear: CG to the direct solvers' tolerance, within a budget."""
    solver, tol = solvers.ConjugateGradient(), options.tol
    tol = DIRECT_TOL[data.dtype] if tol is None else max(tol, 1e-14)
    if budget == math.inf:
        return _iterate(data, parts, solver, dataclasses.replace(options, tol=tol), described)
    with report.deferred_warnings():
        attempt = dataclasses.replace(options, tol=tol, max_iter=int(budget))
        fit = _iterate(data, parts, solver, attempt, described)
    return fit if fit.converged else _solve_directly(data, parts, "auto", options, described)


def _iterate(
    data: Data, parts: list[Penalty], solver: Solver, options: Options, described: dict[str, Any]
) -> Fit:
    backend = data.backend
    rate, start = solver.read_learning_rate(backend), read_start(data, options.start)
    batch = inputs.broadcast_batch(
        data=data.batch,
        penalty=parts[0].batch,
        learning_rate=() if rate is None else rate.shape[:-2],
        start=() if start is None else start.shape[:-2],
    )
    problem = pose(data, batch, options, solver.tolerance(data.dtype))
    rate, start = flatten(backend, rate, batch), flatten(backend, start, batch)
    max_iter = solver.step_limit(problem.rows.n)
    if options.max_iter is not None:
        max_iter = min(int(options.max_iter), 2**60)
    runs: list[driver.Outcome] = []

    def solve(part: Penalty) -> Solution:
        begin = take_targets(backend, start, part)
        request = driver.Request(rate, begin, max_iter, options.history, options.progress)

        def run(problem: Problem) -> Solution:
            with ladder.threads_for(backend, problem):
                runs.append(driver.solve(backend, solver, problem, request))
            return runs[-1].solution

        posed = for_group(backend, problem, part, batch)
        # A set number of steps does not end at an optimum, whose derivative could be taken.
        return differentiable(backend, run, posed) if problem.tol.aim else run(posed)

    solution = join_groups(backend, parts, [solve(part) for part in parts])
    history = None
    if options.history:
        history = join_histories(backend, parts, [run.history for run in runs], batch)

    def advice(status: Status) -> str | None:
        return next(filter(None, (run.advice(status) for run in runs)), None)

    described = {"requested": solver.name, "form": runs[0].form, **described}
    return report.deliver(data, batch, solution, advice, history, **described)
