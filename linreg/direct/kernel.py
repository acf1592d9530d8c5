"""The quick route for wide problems, p ≥ n: Cholesky on the n × n matrix X·Xᵀ, in O(n²p)."""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.backends.blocks import framed
from linreg.direct.factor import largest_eigenvalue, length, peak, sum_of_squares
from linreg.direct.qr import QR_ROUNDOFF
from linreg.problem import (
    CHOLESKY,
    ROUNDOFF,
    TINY,
    Problem,
    Solution,
    anchored,
    in_user_units,
    spread_over_batch,
)
from linreg.status import Status

_CORRECTIONS = 2


class Centred(NamedTuple):
    X: Array  # √weights · (X − x_mean)
    Y: Array
    x_mean: Array  # in the frame
    y_mean: Array
    constant: Array  # (..., n, 1), √weights at norm 1; zero without an intercept


def centred(backend: Backend, problem: Problem, frame: Frame) -> Centred:
    xp = backend.xp
    X, Y, weights, _ = framed(backend, problem.rows, frame)
    roots = xp.ones_like(X[..., :1]) if weights is None else xp.sqrt(weights)
    constant = frame.constant * roots / length(backend, roots)
    x_mean, y_mean = ((constant * constant).mT @ values for values in (X, Y))
    X, Y = X - x_mean, Y - y_mean
    if weights is not None:
        X, Y = X * roots, Y * roots
    return Centred(X, Y, x_mean, y_mean, constant)


def row_products(backend: Backend, X: Array) -> Array:
    """X·Xᵀ, by the tuned Gram pass."""
    zeros = backend.xp.zeros_like(X[..., :1].mT)
    gram = backend.gram(Rows(X.mT, X[..., :1, :].mT), Frame(zeros, zeros[..., :1], 0.0))
    return gram.zz[..., 1:, 1:]


def _is_trusted(
    backend: Backend, problem: Problem, means: Array, trace: Array, inverse_trace: Array, Y: Array
) -> Array:
    """Whether the sums are in range, and no rounding could make the rows dependent."""
    rows, squares = problem.rows, backend.column_squares(Y)
    eps = backend.column_maxima(problem.eps + 0 * means.mT)
    input_noise = 4 * rows.p * eps**2 * (trace + rows.n * sum_of_squares(backend, means))
    if problem.penalty is not None:
        input_noise = backend.xp.where(backend.column_maxima(problem.penalty) > 0, 0.0, input_noise)
    in_range = (trace > 1e-200) & backend.all_of((squares > 1e-200) & (squares < 1e200))
    return in_range & (inverse_trace * (QR_ROUNDOFF * trace + input_noise) < 0.05)


@compiled
def solve_kernel(backend: Backend, problem: Problem, bound: float) -> Solution:
    xp, frame, n = backend.xp, anchored(backend, problem), problem.rows.n
    X, Y, x_mean, y_mean, constant = centred(backend, problem, frame)
    ridge, stretch = 0.0, 1.0
    if problem.penalty is not None:  # stretching the columns makes it the same for all
        penalty = problem.penalty[..., 1:, :]
        ridge = backend.column_maxima(penalty)
        stretch = xp.where(penalty == ridge, 1.0, xp.sqrt(ridge / penalty))
        X = X * stretch.mT
    kernel = row_products(backend, X) + ridge * backend.eye(n)
    trace = backend.column_sums(backend.diagonal(kernel))
    # Centring leaves the kernel singular along the constant, where Y has nothing either.
    root = backend.inverse_cholesky(kernel + trace / n * constant * constant.mT)

    dual = root @ (root.mT @ Y)
    coef = (dual.mT @ X).mT
    for _ in range(_CORRECTIONS):
        residual = Y - X @ coef - ridge * dual
        change = root @ (root.mT @ (residual - constant * (constant.mT @ residual)))
        step = (change.mT @ X).mT
        dual, coef = dual + change, coef + step

    # No correction sees the rounding that takes Xᵀ·dual out of the row space, or that of Y.
    spreads, inverse_trace = length(backend, X).mT, sum_of_squares(backend, root)
    widest = backend.column_maxima(spreads)
    unseen = 4 * widest * length(backend, dual) + xp.sqrt(inverse_trace) * length(backend, Y)
    error = peak(backend, spreads, step) + ROUNDOFF * widest * unseen
    error = backend.column_maxima((error / (peak(backend, spreads, coef) + TINY)).mT)
    trusted = _is_trusted(backend, problem, frame.x_shift + x_mean, trace, inverse_trace, Y)
    error = xp.where(trusted, error, xp.inf)

    coef = coef * stretch
    theta = in_user_units(backend, frame, backend.join([y_mean - x_mean @ coef, coef], axis=-2))
    status = backend.double(~(error <= bound)) * float(Status.INACCURATE)
    spread = largest_eigenvalue(backend, kernel) * largest_eigenvalue(backend, root.mT @ root)
    counts = float(_CORRECTIONS), 4.0 + 2 * _CORRECTIONS
    solution = Solution(
        theta, status, error, n - frame.constant, xp.sqrt(spread), CHOLESKY, *counts
    )
    return spread_over_batch(backend, solution)
