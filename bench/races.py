"""Suites in which solvers and peers fit the same problems: convergence, sweeps and accuracy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from linreg.backends import NAMES
from linreg.bench.entrants import DIRECT, Entrant, solver_entrant
from linreg.bench.problems import Arrays, Synthetic
from linreg.bench.results import Results
from linreg.bench.rivals import RIVALS, rivals
from linreg.bench.runner import Heat, RunOptions, run
from linreg.bench.trials import PAUSE, Curve, WholeFit
from linreg.solvers import BY_NAME, Solver

Solvers = Sequence[str | Solver | Entrant]

EVERY_SOLVER = ("cholesky", "qr", "svd", "gd:gram", *BY_NAME)
SWEPT_SOLVERS = ("auto", "cg", "sketch")
SWEEPS: dict[str, tuple[Synthetic, tuple[Any, ...]]] = {
    "rows": (Synthetic(columns=50), (1_000, 10_000, 100_000, 1_000_000)),
    "columns": (Synthetic(rows=100_000), (4, 16, 64, 256)),
    "batch": (Synthetic(rows=50, columns=4), (10, 100, 1_000, 10_000)),
    "condition": (Synthetic(rows=100_000, columns=50), (1.0, 1e2, 1e4, 1e6)),
    "dtype": (Synthetic(rows=500_000, columns=50), ("float32", "float64")),
}
CONVERGENCE_PROBLEM = Synthetic(condition=4.0)
ACCURACY_PROBLEM = Synthetic(rows=400, columns=8, noise=1e-3)


def convergence(
    problem: Synthetic | Arrays | None = None,
    *,
    solvers: Solvers = EVERY_SOLVER,
    peers: bool | Sequence[str] = False,
    backends: Sequence[str] = NAMES,
    accuracy: float | None = None,
    budget: float = 1.5,
    repeats: int | None = None,
    **options: Unpack[RunOptions],
) -> Results:
    """Race to `accuracy`, by default 1e-6 (1e-4 in float32), in fits of up to `budget` seconds."""
    problem = problem or CONVERGENCE_PROBLEM
    facts = problem.facts()
    if accuracy is None:
        accuracy = 1e-4 if facts["dtype"] == "float32" else 1e-6
    _require_positive(accuracy=accuracy, budget=budget, repeats=repeats)
    entrants = _entrants(solvers, peers, pin_form=True)
    heats = _heats({problem.label: problem}, entrants, backends)
    settings = {"problem": facts, "accuracy": accuracy, "budget": budget, "repeats": repeats}
    return run(
        "convergence",
        settings,
        heats,
        Curve(accuracy, budget, repeats, PAUSE * bool(peers)),
        **options,
    )


def sweep(
    over: str = "rows",
    values: Sequence[Any] | None = None,
    problem: Synthetic | None = None,
    *,
    solvers: Solvers = SWEPT_SOLVERS,
    peers: bool | Sequence[str] = False,
    backends: Sequence[str] = NAMES,
    repeats: int | None = None,
    **options: Unpack[RunOptions],
) -> Results:
    """Time default fits of `problem` while its field `over` takes each of `values`."""
    if over not in SWEEPS:
        raise ValueError(f"cannot sweep over {over!r}; choose from {', '.join(SWEEPS)}")
    _require_positive(repeats=repeats)
    problem = problem or SWEEPS[over][0]
    cases = _varied(problem, over, SWEEPS[over][1] if values is None else values)
    heats = _heats(cases, _entrants(solvers, peers), backends)
    settings = {"problem": problem.facts(), "over": over, "repeats": repeats}
    return run(
        "sweep",
        settings,
        heats,
        WholeFit(repeats, pause=PAUSE * bool(peers)),
        ceilings=True,
        **options,
    )


def accuracy(
    conditions: Sequence[float] | None = None,
    problem: Synthetic = ACCURACY_PROBLEM,
    *,
    solvers: Solvers = DIRECT,
    peers: bool | Sequence[str] = True,
    backends: Sequence[str] = NAMES,
    **options: Unpack[RunOptions],
) -> Results:
    """Count the correct digits of default fits as the condition number grows."""
    if conditions is None:
        powers = range(7) if problem.dtype == "float32" else range(0, 13, 2)
        conditions = [10.0**power for power in powers]
    heats = _heats(_varied(problem, "condition", conditions), _entrants(solvers, peers), backends)
    settings = {"problem": problem.facts(), "over": "condition"}
    return run("accuracy", settings, heats, WholeFit(repeats=1), **options)


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"{name} must be positive and finite: {value}")


def _entrants(
    solvers: Solvers, peers: bool | Sequence[str], *, pin_form: bool = False
) -> list[Entrant]:
    names = peers if isinstance(peers, Sequence) else RIVALS if peers else ()
    return [*(solver_entrant(solver, pin_form=pin_form) for solver in solvers), *rivals(*names)]


def _varied(problem: Synthetic, over: str, values: Sequence[Any]) -> dict[str, Synthetic]:
    if len(values) == 0:
        raise ValueError(f"give at least one value of {over}")
    if over == "condition" and problem.correlation is not None:
        raise ValueError("correlation fixes the condition number; leave it out to vary that")
    style = {"condition": "g", "dtype": ""}.get(over, ",")
    return {f"{over} {value:{style}}": replace(problem, **{over: value}) for value in values}


def _heats(
    cases: dict[str, Synthetic] | dict[str, Any], entrants: list[Entrant], backends: Sequence[str]
) -> list[Heat]:
    heats = []
    for case, problem in cases.items():
        if isinstance(problem, Synthetic):
            problem.check()
        # Room for the problem and for one copy, on a backend or in another order.
        needed, facts = 2 * problem.nbytes, problem.facts()
        heats += [
            Heat(case, name, problem.open, entrants, needed, facts)
            for name in dict.fromkeys(backends)
        ]
    return heats
