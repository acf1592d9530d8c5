"""The speed table: each job beside the fastest library that a user could pick for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, Unpack

from linreg.bench import jobs
from linreg.bench.entrants import Entrant
from linreg.bench.problems import Arena, Synthetic
from linreg.bench.results import Results
from linreg.bench.rivals import beside_numpy, rivals
from linreg.bench.runner import Heat, RunOptions, run
from linreg.bench.trials import PAUSE, WholeFit

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Workload:
    """`target` is the ratio aimed for, to the peer named `rival` or else to the fastest."""

    title: str
    problem: Synthetic
    entrants: Sequence[Entrant]
    target: float | None
    rival: str | None = None
    pose: Callable[[Arena], Arena] = lambda arena: arena
    backend: str = "numpy"
    reads: int = 1  # of X, at the least
    target_seconds: float | None = None

    @contextmanager
    def open(self, backend: str) -> Iterator[Arena]:
        with self.problem.open(backend) as arena:
            yield self.pose(arena)

    def heat(self, copies: int = 4) -> Heat:
        """`copies` of the problem must fit in memory. Some peers make three of their own."""
        problem = self.problem
        problem.check()
        case = f"{self.title}, {problem.label}"
        if problem.dtype != "float64":
            case += f", {problem.dtype}"
        facts = {
            **problem.facts(),
            "reads": self.reads,
            "target": self.target,
            "target_seconds": self.target_seconds,
            "rival": self.rival,
        }
        return Heat(case, self.backend, self.open, self.entrants, copies * problem.nbytes, facts)


_OURS = jobs.fit()
_TALL = [_OURS, *rivals("intelex", "sklearn-ridge", "normal-equations", "torch", "sklearn")]
_LINEAX = rivals("lineax-cholesky", "lineax-qr")
_MANY = [_OURS, *rivals("normal-equations", "torch"), *(beside_numpy(peer) for peer in _LINEAX)]
_DESCENT = Synthetic(200_000, 100)

WORKLOADS = {
    "ols-10": Workload("OLS", Synthetic(5_000_000, 10), _TALL, 2.5),
    "ols-30": Workload("OLS", Synthetic(2_000_000, 30), _TALL, 2),
    "ols-100": Workload("OLS", Synthetic(1_000_000, 100), _TALL, 2),
    "ols-float32": Workload("OLS", Synthetic(1_000_000, 100, dtype="float32"), _TALL, 1.4),
    "ols-1000": Workload("OLS", Synthetic(50_000, 1_000), _TALL, 2),
    "batch-4": Workload("OLS", Synthetic(50, 4, batch=100_000), _MANY, 2),
    "batch-8": Workload("OLS", Synthetic(200, 8, batch=20_000), _MANY, 2),
    "descent-data": Workload(
        "100 descent steps, data form", _DESCENT, [jobs.descent("data"), jobs.TIDY_LOOP], 2,
        pose=partial(jobs.pose_descent, steps=100), reads=100,
    ),
    "descent-gram": Workload(
        "1,000 descent steps, Gram form", _DESCENT, [jobs.descent("gram"), jobs.TIDY_LOOP], 50,
        pose=partial(jobs.pose_descent, steps=1000),
    ),
    "sketch": Workload(
        "Sketch to 1e-6, ill-conditioned", replace(_DESCENT, condition=1e3),
        [jobs.fit(solver="sketch"), *rivals("scipy-lsqr")], 50, pose=jobs.pose_lsqr,
    ),
    "ridge-cv": Workload(
        "Ridge CV, 1,000 targets", Synthetic(10_000, 500, targets=1_000), jobs.RIDGE_CV, 4,
        pose=jobs.pose_ridge_cv,
    ),
    "lasso-cv": Workload(
        "Lasso CV", Synthetic(200_000, 200), jobs.LASSO_CV, 8, pose=jobs.pose_lasso_cv
    ),
    "standard-errors": Workload(
        "Robust standard errors", Synthetic(200_000, 200), jobs.STANDARD_ERRORS, 5,
        pose=jobs.pose_standard_errors,
    ),
    "small": Workload(
        "One small call", Synthetic(200, 3),
        [_OURS, *rivals("sklearn"), jobs.statsmodels("params")], 4, rival="sklearn",
    ),
    "jax-tall": Workload(
        "OLS on JAX", Synthetic(200_000, 100), [_OURS, *_LINEAX], 1, backend="jax"
    ),
    "jax-batch": Workload(
        "OLS on JAX", Synthetic(50, 4, batch=100_000), [_OURS, *_LINEAX], 1, backend="jax"
    ),
}  # fmt: skip


def choose(table: Mapping[str, Choice], only: Sequence[str] | None, scale: float) -> list[Choice]:
    if not 0 < scale < float("inf"):
        raise ValueError(f"scale must be positive and finite: {scale}")
    for key in only or ():
        if key not in table:
            raise ValueError(f"unknown row {key!r}; choose from {', '.join(table)}")
    return [table[key] for key in dict.fromkeys(only or table)]


def whole_fit(scale: float) -> WholeFit:
    """Scaled-down runs are also repeated for less time."""
    return WholeFit(seconds=min(1.0, 10 * scale), pause=PAUSE)


def peers(
    only: Sequence[str] | None = None,
    *,
    scale: float = 1.0,
    changes: Mapping[str, Any] | None = None,
    **options: Unpack[RunOptions],
) -> Results:
    """Run the rows of `WORKLOADS` named in `only`, with `scale` times as much data.

    `changes` replaces fields of each row's `Synthetic`, as in `{"order": "F", "weighted": True}`.
    """
    heats = [
        replace(load, problem=replace(load.problem, **(changes or {})).scaled(scale)).heat()
        for load in choose(WORKLOADS, only, scale)
    ]
    # A new shape can make two rows the same.
    distinct = list({heat.case: heat for heat in heats}.values())
    settings = {"scale": scale, "changes": dict(changes or {})}
    return run("peers", settings, distinct, whole_fit(scale), ceilings=True, **options)
