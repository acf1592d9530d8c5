"""`lasso`: read the call, scale the penalties to the total weight, solve, deliver the fit."""

import contextlib
import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

from linreg import groups, inputs, penalties, report, routing
from linreg.backends import Array, Backend, Rows, compiled
from linreg.direct import ladder
from linreg.fit import Fit, History
from linreg.gradients import differentiable
from linreg.inputs import Data, Shape, flatten
from linreg.l1 import solve
from linreg.l1.solve import NAME, Solved, advice
from linreg.l1.standard import Standard
from linreg.l1.sweep import Settings
from linreg.options import Options, require_choice
from linreg.posing import DIRECT_TOL, pose, read_start
from linreg.problem import Problem, Solution, with_constant

DEFAULT_TOL = {"float32": 1e-4, "float64": 1e-6}


def lasso(
    X: Any, y: Any = None, alpha: Any = 1.0, *,
    l1_ratio: float = 1.0, penalty_factor: Any = None, **options: Any,
) -> Fit:  # fmt: skip
    """Minimise ½ · mean squared error + alpha · Σ f · (l1_ratio · |w| + ½ (1 − l1_ratio) · w²).

    That is scikit-learn's Lasso, and with `l1_ratio` below 1 its ElasticNet. `alpha` is a number,
    or an array with one for each problem and target. f is `penalty_factor`, one number a feature,
    where 0 leaves a feature free. Takes the options of `ols`, and `positive=True`.
    """
    chosen, l1_ratio = read_options(options), read_ratio(l1_ratio)
    if alpha is None:
        raise TypeError("alpha must be a number or an array of numbers, not None.")

    def fit(data: Data, alpha: Any, options: Options) -> Fit:
        with data.backend.numerics():
            return fit_lasso(data, alpha, l1_ratio, penalty_factor, options)

    if chosen.groups is None:
        return fit(chosen.read(X, y), alpha, chosen)
    return groups.fit_each(fit, X, y, alpha, chosen)


def read_options(given: dict[str, Any]) -> Options:
    options = Options.of(given)
    require_choice(options.solver, "solver", ("auto", NAME))
    return options


def read_ratio(l1_ratio: Any) -> float:
    if not isinstance(l1_ratio, numbers.Real) or not 0 <= float(l1_ratio) <= 1:
        raise ValueError(f"l1_ratio must be one plain number from 0 to 1, not {l1_ratio!r}.")
    return float(l1_ratio)


def _block_weight(backend: Backend, block: Rows) -> Array:
    return backend.column_sums(backend.double(block.weights))


@compiled
def total_weight(backend: Backend, rows: Rows) -> Array:
    return float(rows.n) if rows.weights is None else backend.fold(_block_weight, rows)


@compiled
def split_penalty(
    backend: Backend, strength: Array, weight: Array, l1_ratio: float
) -> tuple[Array, Array]:
    """alpha · penalty_factor, (..., p, 1 or k), as the l1 and ridge penalties of a `Problem`."""
    whole = with_constant(backend, 0.0, strength * weight)
    return whole * l1_ratio, whole * (1 - l1_ratio)


@contextlib.contextmanager
def settings_for(options: Options, count: int) -> Iterator[Settings]:
    """The solver's settings, with a bar over `count` solves if one was asked for."""
    max_iter = None if options.max_iter is None else int(options.max_iter)
    settings = Settings(bool(options.positive), max_iter, bool(options.history))
    if not options.progress:
        yield settings
        return
    from tqdm.auto import tqdm

    with tqdm(total=count, desc="lasso", unit="fit") as bar:
        yield settings._replace(tick=bar.update)


def fit_lasso(
    data: Data, alpha: Any, l1_ratio: float, penalty_factor: Any, options: Options,
    found: Standard | None = None,
) -> Fit:  # fmt: skip
    """`found` is the standardised data, where the caller has read them already."""
    backend, start = data.backend, read_start(data, options.start)
    factor, values = penalties.read_factor(data, penalty_factor), penalties.read_alpha(data, alpha)
    batch = inputs.broadcast_batch(
        data=data.batch,
        alpha=values.shape[:-2],
        penalty_factor=factor.shape[:-2],
        start=() if start is None else start.shape[:-2],
    )
    problem = pose(data, batch, options, DEFAULT_TOL[data.dtype])
    weight = total_weight(backend, problem.rows)
    l1, ridge = split_penalty(backend, flatten(backend, values * factor, batch), weight, l1_ratio)
    described = {"alpha": report.kept(alpha), "fit_intercept": options.fit_intercept}

    smooth = isinstance(alpha, numbers.Real) and l1_ratio * float(alpha) == 0
    if smooth and not (options.positive or options.history or routing.iteration_budget(data)):
        # Only the direct solvers give dependent columns the minimum norm.
        routing.require_direct_memory(data, batch)
        problem = pose(data, batch, options, DIRECT_TOL[data.dtype])
        directly = functools.partial(ladder.solve, backend)
        solution = differentiable(
            backend, directly, problem._replace(penalty=ridge if alpha else None)
        )
        return report.deliver(data, batch, solution, advice, requested="auto", **described)

    start, attempts = backend.detach(flatten(backend, start, batch)), []

    def run(problem: Problem, l1: Array) -> Solution:
        with settings_for(options, math.prod(batch) * problem.rows.k) as settings:
            attempts.append(solve.solve_path(backend, problem, l1, [1.0], settings, start, found))
        return solve.as_solution(backend, attempts[0], batch_axis=bool(batch))

    solution = differentiable(
        backend, run, problem._replace(penalty=None if l1_ratio == 1 else ridge), l1
    )
    history = _history(backend, attempts[0], weight, batch) if options.history else None
    explain = functools.partial(advice, silent=problem.tol.aim == 0)
    described |= {"requested": NAME, "positive": options.positive}
    return report.deliver(data, batch, solution, explain, history, **described)


@compiled
def _summary_of_steps(backend: Backend, solved: Solved, weight: Array) -> History:
    xp = backend.xp
    return History(xp.mean(solved.losses / weight, axis=1).mT, xp.max(solved.errors, axis=1).mT)


def _history(backend: Backend, solved: Solved, weight: Array, batch: Shape) -> History:
    xp, steps = backend.xp, solved.losses.shape[-1]
    if not backend.is_traced(solved):
        steps = int(xp.max(solved.n_iter))
    parts = _summary_of_steps(backend, solved, weight)
    return History(*(xp.reshape(part[:steps, :], (steps, *batch)) for part in parts))
