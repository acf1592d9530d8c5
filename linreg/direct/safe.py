"""The careful rungs: check the data, choose safe units, and factor by QR or an SVD."""

import functools

from linreg.backends import Array, Backend, Frame, compiled
from linreg.backends.trees import member_count
from linreg.direct import dual
from linreg.direct.cholesky import factor_gram, gram_roundoff
from linreg.direct.factor import Factor
from linreg.direct.normal import Summary, normal_equations
from linreg.direct.qr import factor_triangle, triangle
from linreg.direct.refine import from_factor, with_error
from linreg.direct.survey import has_plain_units, survey
from linreg.direct.svd import factor_svd
from linreg.problem import (
    CHOLESKY,
    METHODS,
    QR,
    SVD,
    Problem,
    Solution,
    in_frame,
    is_wide,
    spread_over_batch,
)
from linreg.status import Status


def safe_route(backend: Backend, problem: Problem, passes: Array, method: str) -> Solution:
    def run(problem: Problem, frame: Frame, passes: Array) -> Solution:
        if is_wide(problem):
            return _row_space(backend, problem, frame, passes)
        if method == "cholesky":
            summary = Summary(frame, backend.gram(problem.rows, frame))
            return normal_equations(backend, problem, passes, summary)
        upper = triangle(backend, problem.rows._replace(Y=None), frame)
        factor, clear = orthogonal_factor(backend, problem, frame, upper, method)
        if method == "auto":
            used = QR + (SVD - QR) * backend.double(~clear)
        else:
            used = float(METHODS.index(method))
        solution = from_factor(backend, problem, frame, factor, used, passes + 1)
        if method != "qr":
            return solution
        # With dependent columns, refinement settles on a solution that rounding has chosen.
        return with_error(backend, solution, 1 / backend.double(clear) - 1, problem.tol.accept)

    frame, valid = survey(backend, problem)
    if not is_wide(problem) and not backend.is_traced(frame) and has_plain_units(backend, frame):
        frame = frame._replace(units=None)  # the tuned passes take none
    return backend.revise(valid, _invalid(backend, problem, valid), run, problem, frame, passes + 1)


def check_data(backend: Backend, problem: Problem, solution: Solution) -> Solution:
    """Tell invalid data from a method that fell short."""

    def judge(problem: Problem, solution: Solution) -> Solution:
        _, valid = survey(backend, problem)
        return backend.revise(valid, _invalid(backend, problem, valid), lambda s: s, solution)

    return backend.revise(solution.status != 0, solution, judge, problem, solution)


@compiled
def _invalid(backend: Backend, problem: Problem, valid: Array) -> Solution:
    rows, nan = problem.rows, backend.double(valid) + backend.xp.nan
    if rows.batched:  # the members may share their data
        nan = nan + backend.zeros((member_count(problem), 1, 1))
    theta = backend.zeros((1 + rows.p, rows.k)) + nan
    invalid = Solution(theta, float(Status.INVALID_DATA), nan, 0.0, nan, CHOLESKY, 0.0, 1.0)
    return spread_over_batch(backend, invalid)


def _row_space(backend: Backend, problem: Problem, frame: Frame, passes: Array) -> Solution:
    factor, leakage = dual.factor_rows(backend, problem, frame)
    solution = from_factor(backend, problem, frame, factor, SVD, passes + 4)
    theta = in_frame(backend, frame, solution.theta)
    unseen = dual.row_space_error(backend, factor, leakage, theta)
    return with_error(backend, solution, unseen, problem.tol.accept)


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
