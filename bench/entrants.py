"""Who takes part: the library's solvers, a user's own, or any function that gives coefficients."""

import dataclasses
import pkgutil
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import linreg
from linreg import backends, solvers
from linreg.bench.problems import Arena

DIRECT = ("auto", "cholesky", "qr", "svd")
_FORMS = ("data", "gram")


class Answer(NamedTuple):
    """What one timed call gives. Only `value`, usually the coefficients, is scored."""

    value: Any
    steps: Any = None
    passes: Any = None
    form: str | None = None
    converged: Any = None
    ran: str | None = None
    off_clock: float = 0.0  # seconds within the call that went to making its input


# Takes exactly that many steps, or stops by its own rule when given None.
Call = Callable[[int | None], Answer]


@dataclass(frozen=True)
class Entrant:
    """`prepare` runs off the clock, for imports and the like, and returns the call to time."""

    name: str
    prepare: Callable[[Arena], Call]
    backends: tuple[str, ...] = tuple(backends.NAMES)
    iterative: bool = False
    peer: bool = True
    compiles: bool = False  # its first call is never the one that counts
    requires: str | None = None  # a module
    work: float = 1.0  # rows or steps, where entrants are given different amounts

    @property
    def installed(self) -> bool:
        return self.requires is None or find_spec(self.requires) is not None


def answer_of(fit: Any) -> Answer:
    return Answer(fit.coef, fit.n_iter, fit.passes, fit.form, fit.converged, fit.solver)


def own(name: str, call: Callable[[Arena], Answer], work: float = 1.0) -> Entrant:
    """An entrant that makes one call of this library."""
    return Entrant(name, lambda arena: lambda _: call(arena), peer=False, compiles=True, work=work)


def solver_entrant(solver: str | solvers.Solver | Entrant, *, pin_form: bool = False) -> Entrant:
    """The entrant for a solver object, or for a name as the command line takes it.

    With `pin_form`, a form left open becomes "data", so that it cannot change along a curve.
    """
    if isinstance(solver, Entrant):
        return solver
    chosen = _find(solver) if isinstance(solver, str) else solver
    if isinstance(chosen, str):
        return Entrant(chosen, _fitting(chosen), peer=False, compiles=True)
    if not isinstance(chosen, solvers.Solver):
        raise TypeError(f"expected a solver's name or a linreg.solvers.Solver, not {chosen!r}")
    name = chosen.name if chosen.form == type(chosen).form else f"{chosen.name}:{chosen.form}"
    if pin_form and chosen.form == "auto":
        chosen = _in_form(chosen, "data")
    return Entrant(name, _fitting(chosen), iterative=True, peer=False, compiles=True)


def _fitting(solver: str | solvers.Solver) -> Callable[[Arena], Call]:
    def prepare(arena: Arena) -> Call:
        def call(steps: int | None) -> Answer:
            limits: dict[str, Any] = {} if steps is None else {"tol": 0, "max_iter": steps}
            fit = linreg.ols(arena.X, arena.y, sample_weight=arena.weights, solver=solver, **limits)
            return answer_of(fit)

        return call

    return prepare


def _in_form(solver: Any, form: str) -> Any:
    if not isinstance(solver, solvers.Solver):
        raise ValueError(f"{solver} has one form only; leave out ':{form}'")
    return dataclasses.replace(solver, form=form)


def _find(spec: str) -> Any:
    """Read `qr`, `gd`, `gd:gram`, `file.py:Name` or `module:Name`."""
    source, _, member = spec.rpartition(":")
    if spec in DIRECT:
        return spec
    if spec in solvers.BY_NAME:
        return solvers.BY_NAME[spec]()
    if source and member in _FORMS:
        return _in_form(_find(source), member)
    if not source:
        raise ValueError(
            f"unknown solver {spec!r}; choose from {', '.join([*DIRECT, *solvers.BY_NAME])}, "
            "or give your own as file.py:Name or module:Name"
        )
    try:
        if Path(source).suffix == ".py":
            found = runpy.run_path(source)[member]
        else:
            found = pkgutil.resolve_name(spec)
    except (KeyError, AttributeError, ImportError) as error:
        raise ValueError(f"cannot load the solver {spec!r}: {error!r}") from error
    return found() if isinstance(found, type) else found
