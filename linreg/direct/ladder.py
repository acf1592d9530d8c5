"""The order in which direct methods are tried. A problem pays only for the rungs that it needs.

1. Normal equations in float32, with float64 corrections, where that is quicker.
2. Normal equations in float64, refined if the error estimate asks for it.
3. The same without columns that plainly depend on the others.
4. QR in safe units, and the SVD of its triangle if columns may be dependent, both refined.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from linreg.backends import Backend, compiled
from linreg.backends.threads import THREADED_ORDER
from linreg.direct.dependent import without_dependent
from linreg.direct.kernel import solve_kernel
from linreg.direct.normal import Summary, mixed_precision, normal_equations, suits_single
from linreg.direct.safe import check_data, safe_route
from linreg.problem import METHODS, Problem, Solution, is_wide

NAMES = ("auto", *METHODS)
_UNTHREADED_ENTRIES = 4096
"""BLAS wakes no threads for so few."""
_NEARLY_SQUARE = 3
"""Up to this many features a row, a p × p factor is quicker than a basis of the row space."""


def threads_for(backend: Backend, problem: Problem) -> AbstractContextManager[Any]:
    """Where the passes are the work, the algebra between them must not compete for cores."""
    n, p = problem.rows.X.shape[-2:]
    tall_or_flat = min(n, p) < THREADED_ORDER and n * p > _UNTHREADED_ENTRIES
    return backend.small_algebra() if tall_or_flat else nullcontext()


def solve(
    backend: Backend, problem: Problem, method: str = "auto", summary: Summary | None = None
) -> Solution:
    rows = problem.rows
    if backend.is_traced(problem):
        return _climb_compiled(backend, problem, summary, method=method)
    if not rows.batched:
        with threads_for(backend, problem):
            return _climb(backend, method, problem, summary)
    order = min(rows.n, rows.p) + 1
    size = min(
        backend.batch_bytes // (8 * order * rows.width),
        64 * backend.batch_bytes // (8 * rows.n * rows.width),  # members are copied when refined
    )
    return backend.map_members(functools.partial(_climb, backend, method), (problem, summary), size)


@compiled
def _climb_compiled(
    backend: Backend, problem: Problem, summary: Summary | None, *, method: str
) -> Solution:
    """The whole ladder as one program. Concrete data compile only the rungs that they reach."""
    return _climb(backend, method, problem, summary)


def _climb(backend: Backend, method: str, problem: Problem, summary: Summary | None) -> Solution:
    if method in ("qr", "svd"):
        return safe_route(backend, problem, 0.0, method)
    rows, wide = problem.rows, is_wide(problem)
    if wide:
        bound = problem.tol.aim if method == "auto" else problem.tol.accept
        solution = solve_kernel(backend, problem, bound)
        if method == "cholesky":
            return check_data(backend, problem, solution)
        if problem.penalty is not None and rows.p <= _NEARLY_SQUARE * rows.n:
            # Unlike X·Xᵀ, the normal equations do not mind uneven scales.
            solution = _retry(backend, problem, solution, normal_equations, solution.passes)
    elif method == "auto" and summary is None and suits_single(backend, problem):
        solution = mixed_precision(backend, problem)
        solution = _retry(backend, problem, solution, normal_equations, solution.passes)
    else:
        solution = normal_equations(backend, problem, 0.0, summary)

    if not backend.is_traced(solution.status):
        if not backend.any_of(solution.status != 0):
            return solution
        if method == "auto" and problem.penalty is None and problem.entrywise and not wide:
            solution = _retry(backend, problem, solution, without_dependent, solution)
    safely = functools.partial(safe_route, method=method)
    return _retry(backend, problem, solution, safely, solution.passes)


def _retry(
    backend: Backend, problem: Problem, solution: Solution, rung: Callable[..., Solution], more: Any
) -> Solution:
    """`rung(backend, problem, more)`, for the members that have fallen short."""
    run = functools.partial(rung, backend)
    return backend.revise(solution.status != 0, solution, run, problem, more)
