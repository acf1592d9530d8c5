"""The loop that runs every iterative solver: eagerly on NumPy and CuPy, compiled on JAX.

It looks at the device only between blocks of steps. A target that has finished keeps its result
while the others go on.
"""

import copy
import functools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from linreg.backends import Array, Backend, compiled
from linreg.fit import History
from linreg.problem import Problem, Solution, in_frame, in_user_units, spread_over_batch
from linreg.report import Advice
from linreg.solvers.advice import advise
from linreg.solvers.gauge import relative_error
from linreg.solvers.least_norm import least_norm
from linreg.solvers.objective import Objective
from linreg.solvers.prepare import Plan, prepare
from linreg.solvers.protocol import Solver
from linreg.status import Status

_RUNNING = float(Status.STEP_LIMIT)  # which is what remains if the steps run out
_SEGMENT = 500
"""Steps between updates of the progress bar, and in one piece of history."""
_UNJUDGED_INTERVAL = 200
"""With tol=0, only divergence can end a run, and that can wait."""
_RUNAWAY, _WORSE = 1e6, 1e2
"""A loss this many times the first means divergence: during a run, and at its end."""


class Request(NamedTuple):
    learning_rate: Array
    start: Array  # θ in the user's units; an intercept of NaN is chosen to suit the rest
    max_iter: int
    history: bool
    progress: bool


class Outcome(NamedTuple):
    solution: Solution
    history: Any
    form: str
    advice: Advice


class _Rule:
    """A solver as the key of a compiled program. The rate travels apart, to need no new one."""

    def __init__(self, solver: Solver) -> None:
        self._solver = copy.copy(solver)
        settings = [item for item in vars(solver).items() if item[0] != "learning_rate"]
        self._key = type(solver), tuple((name, _hashable(value)) for name, value in settings)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rule) and self._key == other._key

    def solver(self, objective: Objective) -> Solver:
        solver = copy.copy(self._solver)
        object.__setattr__(solver, "learning_rate", objective.learning_rate)
        return solver


def _hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return pickle.dumps(value)
    return value


class _Verdict(NamedTuple):
    """For each target, as of its last check."""

    theta: Array
    status: Array
    error: Array
    loss: Array
    n_iter: Array


class _Run(NamedTuple):
    state: Any
    steps: int
    checks: int
    verdict: _Verdict
    first_loss: Array


def solve(backend: Backend, solver: Solver, problem: Problem, request: Request) -> Outcome:
    judged = problem.tol.aim > 0 or request.history
    plan = prepare(backend, solver, problem, request.learning_rate, request.max_iter, judged)
    rule = _Rule(solver)
    interval = solver.check_every if judged else _UNJUDGED_INTERVAL
    run, pieces = _begin(backend, plan, request.start, rule=rule), []
    traced = backend.is_traced(run)
    whole = traced or not (request.history or request.progress)
    length = request.max_iter if whole else _SEGMENT if request.history else 5 * interval
    for stop in _stops(request.max_iter, length, solver.name, request.progress and not traced):
        recorded = length if request.history else None
        run, piece = _advance(backend, plan, run, stop, interval, rule=rule, recorded=recorded)
        pieces.append(piece)
        if whole or not backend.xp.any(run.verdict.status == _RUNNING):
            break

    history = None
    if request.history:
        steps = request.max_iter if traced else int(run.steps)
        parts = zip(*pieces, strict=True)
        history = History(*(backend.xp.concat(part)[:steps, ...] for part in parts))
    solution = _conclude(backend, plan, run, rule=rule)
    form = "data" if plan.setup.gram is None else "gram"
    return Outcome(
        solution, history, form, functools.partial(advise, backend, solver, plan, solution)
    )


def _stops(max_iter: int, length: int, name: str, progress: bool) -> Iterator[int]:
    stops = range(length, max_iter + length, length) if max_iter else range(1)
    if not progress:
        yield from (min(stop, max_iter) for stop in stops)
        return
    from tqdm.auto import tqdm

    with tqdm(total=max_iter, desc=name, unit="step") as bar:
        for stop in stops:
            yield min(stop, max_iter)
            bar.update(min(stop, max_iter) - bar.n)


def _measure(objective: Objective, plan: Plan, theta: Array) -> tuple[Array, Array]:
    """The error, and the loss in the frame's units."""
    descent, squares = objective.evaluate(theta)
    return relative_error(objective, plan.gauge, theta, descent), squares / plan.setup.weight


def _judge(objective: Objective, plan: Plan, run: _Run) -> _Run:
    xp, aim = objective.xp, plan.setup.problem.tol.aim
    error, loss = _measure(objective, plan, run.state.theta)
    status = _RUNNING * objective.backend.double(~(error <= aim) | (aim == 0))
    # An iterate that no longer moves is as good as it will get.
    stalled = xp.all(run.state.theta == run.verdict.theta, axis=-2, keepdims=True) & (aim > 0)
    short = objective.backend.double(~(error <= plan.setup.problem.tol.accept))
    status = xp.where(stalled, short * float(Status.INACCURATE), status)
    status = xp.where(loss <= _RUNAWAY * run.first_loss, status, float(Status.DIVERGED))
    latest = _Verdict(run.state.theta, status, error, loss, xp.zeros_like(status) + run.steps)
    running = run.verdict.status == _RUNNING
    verdict = _Verdict(
        *(xp.where(running, *pair) for pair in zip(latest, run.verdict, strict=True))
    )
    return run._replace(verdict=verdict, checks=run.checks + 1)


@compiled
def _begin(backend: Backend, plan: Plan, start: Array, *, rule: _Rule) -> _Run:
    xp, setup, objective = backend.xp, plan.setup, Objective(backend, plan.setup)
    shaping = (*setup.coordinates, setup.problem.penalty, setup.learning_rate, start)
    theta = sum(xp.zeros_like(array) for array in shaping if array is not None)
    if start is not None:
        given = xp.isfinite(start)
        warm = objective.from_frame(in_frame(backend, setup.frame, xp.where(given, start, 0.0)))
        theta = theta + xp.where(given, warm, 0.0)
    error, loss = _measure(objective, plan, theta)
    aim = setup.problem.tol.aim
    status = _RUNNING * backend.double(~(error <= aim) | (aim == 0))
    status = xp.where(plan.valid, status, float(Status.INVALID_DATA))
    verdict = _Verdict(theta, status, error, loss, xp.zeros_like(status))
    first_loss = loss + plan.gauge.y_spreads**2 / setup.weight + 1e-300
    state = rule.solver(objective).init(objective, theta)
    if not hasattr(state, "theta"):
        raise TypeError(
            f"A solver's state must be a NamedTuple with a field theta, not {type(state)}."
        )
    return _Run(state, 0, 1, verdict, first_loss)


@compiled
def _advance(
    backend: Backend, plan: Plan, run: _Run, stop: int, interval: int, *,
    rule: _Rule, recorded: int | None,
) -> tuple[_Run, History | None]:  # fmt: skip
    """Run until step `stop`, or until no target is running. Records up to `recorded` steps."""
    xp, objective, first = backend.xp, Objective(backend, plan.setup), run.steps
    solver, units = rule.solver(objective), plan.setup.frame.units

    def summary(verdict: _Verdict, error: Array, loss: Array) -> History:
        running = verdict.status == _RUNNING
        loss = xp.where(running, loss, verdict.loss)
        loss = loss if units is None else loss / units.y / units.y
        error = xp.where(running, error, verdict.error)
        return History(xp.mean(loss, axis=(-2, -1)), xp.max(error, axis=(-2, -1)))

    def block(carried: tuple[_Run, History | None]) -> tuple[_Run, History | None]:
        run, history = carried

        def step(index: Any, now: tuple[Any, History | None]) -> tuple[Any, History | None]:
            state, history = solver.step(objective, now[0]), now[1]
            if history is not None:
                entries = summary(run.verdict, *_measure(objective, plan, state.theta))
                at = run.steps - first + index
                history = History(*map(backend.put, history, (at, at), entries))
            return state, history

        left = stop - run.steps
        count = interval + (left - interval) * (left < interval)  # min(), for traced numbers too
        state, history = backend.repeat(count, step, (run.state, history))
        return _judge(objective, plan, run._replace(state=state, steps=run.steps + count)), history

    def proceed(carried: tuple[_Run, History | None]) -> Array:
        return xp.any(carried[0].verdict.status == _RUNNING) & (carried[0].steps < stop)

    history = None
    if recorded is not None:
        shape = (max(recorded, 1), *run.verdict.status.shape[:-2])
        history = History(backend.zeros(shape) + xp.nan, backend.zeros(shape) + xp.nan)
    return backend.while_loop(proceed, block, (run, history))


def _shortened(backend: Backend, plan: Plan, theta: Array) -> tuple[Array, Array]:
    """θ in the frame at its least norm, and its error, measured anew against that."""
    objective = Objective(backend, plan.setup)
    theta, left = least_norm(backend, plan.setup, theta)
    error, _ = _measure(objective, plan, objective.from_frame(theta))
    return theta, left + backend.xp.max(error, axis=-1, keepdims=True)


@compiled
def _conclude(backend: Backend, plan: Plan, run: _Run, *, rule: _Rule) -> Solution:
    xp, setup, verdict = backend.xp, plan.setup, run.verdict
    objective, factor = Objective(backend, setup), setup.factor
    worse = (verdict.status == _RUNNING) & (verdict.loss > _WORSE * run.first_loss)
    status = xp.where(worse, float(Status.DIVERGED), verdict.status)
    status, error, n_iter = (
        xp.max(field, axis=-1, keepdims=True) for field in (status, verdict.error, verdict.n_iter)
    )
    theta, rank, condition = objective.to_frame(verdict.theta), -1.0, xp.nan
    if factor is not None:
        rank, condition = factor.rank, factor.condition
        dependent = (rank < setup.problem.rows.p) & (setup.problem.tol.aim > 0)
        shorten = functools.partial(_shortened, backend)
        theta, error = backend.revise(
            dependent & (status == 0), (theta, error), shorten, plan, theta
        )
        failed = (status == 0) & ~(error <= setup.problem.tol.accept)
        status = xp.where(failed, float(Status.INACCURATE), status)
    theta = in_user_units(backend, setup.frame, theta)
    theta = xp.where(status >= float(Status.DIVERGED), xp.nan, theta)
    passes = plan.passes + 0 * n_iter
    if setup.gram is None:
        passes = passes + rule.solver(objective).passes(run.state, run.steps) + run.checks
    solution = Solution(theta, status, error, rank, condition, 0.0, n_iter, passes)
    return spread_over_batch(backend, solution)
