"""The order in which direct methods are tried. A problem pays only for the rungs that it needs.

1. Normal equations in float32, with float64 corrections, where that is quicker.
2. Normal equations in float64, refined if the error estimate asks for it.
3. The same without columns that plainly depend on the others.
4. QR in safe units, and the SVD of its triangle if columns may be dependent, both refined.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from linreg.backends import Array, Backend, Frame, Gram, compiled
from linreg.direct import dependent, dual
from linreg.direct.cholesky import factor_gram, gram_roundoff, in_range, solve_error
from linreg.direct.factor import Factor, newton_step
from linreg.direct.kernel import solve_kernel
from linreg.direct.qr import factor_triangle, triangle
from linreg.direct.refine import Draft, conclude, is_polished, refine, refine_plain
from linreg.direct.survey import has_plain_units, survey
from linreg.direct.svd import factor_svd
from linreg.problem import (
    CHOLESKY,
    METHODS,
    QR,
    SVD,
    Problem,
    Solution,
    anchored,
    in_frame,
    in_user_units,
    spread_over_batch,
)
from linreg.status import Status

NAMES = ("auto", *METHODS)
_THREADED_ORDER = 1500
"""From this many features, the q × q algebra gains by BLAS's threads."""
_UNTHREADED_ENTRIES = 4096
"""BLAS wakes no threads for so few."""
_NEARLY_SQUARE = 3
"""Up to this many features a row, a p × p factor is quicker than a basis of the row space."""


class Summary(NamedTuple):
    """The first pass, which problems that differ only in their penalty can share."""

    frame: Frame
    gram: Gram


@compiled
def summarise(backend: Backend, problem: Problem) -> Summary:
    frame = anchored(backend, problem)
    return Summary(frame, backend.gram(problem.rows, frame))


def is_wide(problem: Problem) -> bool:
    return problem.rows.p >= problem.rows.n


def threads_for(backend: Backend, problem: Problem) -> AbstractContextManager[Any]:
    """Where the passes are the work, the algebra between them must not compete for cores."""
    n, p = problem.rows.X.shape[-2:]
    tall_or_flat = min(n, p) < _THREADED_ORDER and n * p > _UNTHREADED_ENTRIES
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
        return _safe_route(backend, problem, 0.0, method)
    rows, wide = problem.rows, is_wide(problem)
    if wide:
        bound = problem.tol.aim if method == "auto" else problem.tol.accept
        solution = solve_kernel(backend, problem, bound)
        if method == "cholesky":
            return _check_data(backend, problem, solution)
        if problem.penalty is not None and rows.p <= _NEARLY_SQUARE * rows.n:
            # Unlike X·Xᵀ, the normal equations do not mind uneven scales.
            solution = _retry(backend, problem, solution, _normal_equations, solution.passes)
    elif method == "auto" and summary is None and _suits_single(backend, problem):
        solution = _mixed_precision(backend, problem)
        solution = _retry(backend, problem, solution, _normal_equations, solution.passes)
    else:
        solution = _normal_equations(backend, problem, 0.0, summary)

    if not backend.is_traced(solution.status):
        if not backend.any_of(solution.status != 0):
            return solution
        if method == "auto" and problem.penalty is None and problem.entrywise and not wide:
            solution = _retry(backend, problem, solution, _without_dependent, solution)
    safely = functools.partial(_safe_route, method=method)
    return _retry(backend, problem, solution, safely, solution.passes)


def _retry(
    backend: Backend, problem: Problem, solution: Solution, rung: Callable[..., Solution], more: Any
) -> Solution:
    """`rung(backend, problem, more)`, for the members that have fallen short."""
    run = functools.partial(rung, backend)
    return backend.revise(solution.status != 0, solution, run, problem, more)


@compiled
def _first_draft(
    backend: Backend, problem: Problem, passes: Array, summary: Summary | None, *, single: bool
) -> tuple[Solution, Draft, Array]:
    """The solution, its draft, and whether it needs refining and can be refined."""
    xp = backend.xp
    if summary is None:
        frame = anchored(backend, problem)
        gram = backend.gram(problem.rows, frame, single=single)
    else:
        frame, gram = summary
    roundoff = gram_roundoff(backend, problem, single=single)
    factor, trusted = factor_gram(backend, problem, frame, gram.zz, roundoff)
    if frame.units is None:
        squares = backend.diagonal(gram.zz)
        trusted = trusted & in_range(backend, squares, gram.zy[..., :1], gram.yy, single=single)
    theta = newton_step(backend, factor, gram.zy)
    draft = Draft(frame, factor, theta, xp.sqrt(backend.number(gram.yy)), CHOLESKY, 0.0, passes + 1)
    error = backend.where(trusted, solve_error(backend, factor, theta, draft.y_norms), xp.inf)
    theta = in_user_units(backend, frame, theta)
    bound = problem.tol.aim / (200 if is_polished(problem) else 1)
    solution = conclude(backend, draft, theta, error, bound)
    return solution, draft, trusted & (solution.status != 0)


def _normal_equations(
    backend: Backend, problem: Problem, passes: Array, summary: Summary | None = None
) -> Solution:
    solution, draft, refinable = _first_draft(backend, problem, passes, summary, single=False)
    return backend.revise(refinable, solution, functools.partial(refine, backend), problem, draft)


def _suits_single(backend: Backend, problem: Problem) -> bool:
    """A sample, where one is cheap, spares ill-conditioned columns a float32 pass in vain."""
    if not backend.prefers_single(problem.rows):
        return False
    if (sample := backend.trial_rows(problem.rows)) is None:
        return True
    penalty = None if problem.penalty is None else problem.penalty * (sample.n / problem.rows.n)
    frame, gram = summarise(backend, problem._replace(rows=sample))
    roundoff = gram_roundoff(backend, problem, single=True)
    _, trusted = factor_gram(backend, problem._replace(penalty=penalty), frame, gram.zz, roundoff)
    return backend.any_of(trusted)


def _mixed_precision(backend: Backend, problem: Problem) -> Solution:
    solution, draft, refinable = _first_draft(backend, problem, 0.0, None, single=True)
    return backend.revise(
        refinable, solution, lambda *arguments: refine_plain(backend, *arguments)[0], problem, draft
    )


def _without_dependent(backend: Backend, problem: Problem, short: Solution) -> Solution:
    def confirm(problem: Problem, found: dependent.Suspicion, short: Solution) -> Solution:
        count = int(backend.xp.max(backend.column_sums(found.suspects)))
        factor, holds = dependent.confirm(backend, problem, found, count=count)
        short = short._replace(passes=short.passes + dependent.PASSES)
        draft, finish = (
            (found.frame, factor, CHOLESKY, short.passes),
            functools.partial(_from_factor, backend),
        )
        solution = backend.revise(holds, short, finish, problem, *draft)
        return _with_error(backend, solution, 0.0, problem.tol.plain)

    found, short = dependent.suspect(backend, problem), short._replace(passes=short.passes + 1)
    return backend.revise(found.plain, short, confirm, problem, found, short)


@compiled
def _invalid(backend: Backend, problem: Problem, valid: Array) -> Solution:
    rows, nan = problem.rows, backend.double(valid) + backend.xp.nan
    theta = backend.zeros((1 + rows.p, rows.k)) + nan
    invalid = Solution(theta, float(Status.INVALID_DATA), nan, 0.0, nan, CHOLESKY, 0.0, 1.0)
    return spread_over_batch(backend, invalid)


def _check_data(backend: Backend, problem: Problem, solution: Solution) -> Solution:
    """Tell invalid data from a method that fell short."""

    def judge(problem: Problem, solution: Solution) -> Solution:
        _, valid = survey(backend, problem)
        return backend.revise(valid, _invalid(backend, problem, valid), lambda s: s, solution)

    return backend.revise(solution.status != 0, solution, judge, problem, solution)


def _safe_route(backend: Backend, problem: Problem, passes: Array, method: str) -> Solution:
    def run(problem: Problem, frame: Frame, passes: Array) -> Solution:
        if is_wide(problem):
            return _row_space(backend, problem, frame, passes)
        if method == "cholesky":
            summary = Summary(frame, backend.gram(problem.rows, frame))
            return _normal_equations(backend, problem, passes, summary)
        upper = triangle(backend, problem.rows._replace(Y=None), frame)
        factor, clear = orthogonal_factor(backend, problem, frame, upper, method)
        if method == "auto":
            used = QR + (SVD - QR) * backend.double(~clear)
        else:
            used = float(METHODS.index(method))
        solution = _from_factor(backend, problem, frame, factor, used, passes + 1)
        if method != "qr":
            return solution
        # With dependent columns, refinement settles on a solution that rounding has chosen.
        return _with_error(backend, solution, 1 / backend.double(clear) - 1, problem.tol.accept)

    frame, valid = survey(backend, problem)
    if not is_wide(problem) and not backend.is_traced(frame) and has_plain_units(backend, frame):
        frame = frame._replace(units=None)  # the tuned passes take none
    return backend.revise(valid, _invalid(backend, problem, valid), run, problem, frame, passes + 1)


def orthogonal_factor(
    backend: Backend, problem: Problem, frame: Frame, upper: Array, method: str = "auto"
) -> tuple[Factor, Array]:
    """The factor from Z's triangle, and whether the columns are clearly independent."""
    factor, clear = factor_triangle(backend, problem, frame, upper)
    if method != "qr":
        by_svd = functools.partial(factor_svd, backend)
        factor = backend.revise(~clear | (method == "svd"), factor, by_svd, problem, frame, upper)
    return factor, clear


@compiled
def _try_cholesky(
    backend: Backend, problem: Problem, frame: Frame, zz: Array
) -> tuple[Factor, Array]:
    factor, trusted = factor_gram(backend, problem, frame, zz, gram_roundoff(backend, problem))
    return factor._replace(drift=backend.xp.zeros_like(factor.variances)), ~trusted


def factorize(backend: Backend, problem: Problem, frame: Frame, zz: Array) -> Factor:
    """The cheapest factor that can be trusted, given the Gram matrix."""

    def by_qr(problem: Problem, frame: Frame) -> Factor:
        upper = triangle(backend, problem.rows._replace(Y=None), frame)
        return orthogonal_factor(backend, problem, frame, upper)[0]

    factor, failed = _try_cholesky(backend, problem, frame, zz)
    return backend.revise(failed, factor, by_qr, problem, frame)


@compiled
def _seminormal_draft(
    backend: Backend, problem: Problem, frame: Frame, factor: Factor, method: Array, passes: Array
) -> Draft:
    rows = problem.rows
    zero = backend.zeros((1,) * rows.batched + (1 + rows.p, rows.k))
    zy, yy = backend.gradient(rows, frame, zero)
    theta = newton_step(backend, factor, zy)
    return Draft(frame, factor, theta, backend.xp.sqrt(yy), method, 0.0, passes + 1)


def _from_factor(backend: Backend, problem: Problem, *draft: Array) -> Solution:
    return refine(backend, problem, _seminormal_draft(backend, problem, *draft))


@compiled
def _with_error(backend: Backend, solution: Solution, more: Array, bound: float) -> Solution:
    error = solution.error + more
    status = backend.xp.where(error <= bound, solution.status, float(Status.INACCURATE))
    return solution._replace(error=error, status=status)


def _row_space(backend: Backend, problem: Problem, frame: Frame, passes: Array) -> Solution:
    factor, leakage = dual.factor_rows(backend, problem, frame)
    solution = _from_factor(backend, problem, frame, factor, SVD, passes + 4)
    theta = in_frame(backend, frame, solution.theta)
    unseen = dual.row_space_error(backend, factor, leakage, theta)
    return _with_error(backend, solution, unseen, problem.tol.accept)
