"""Wide problems, p ≥ n, in O(n²p) time and O(np) memory: the solution lies in X's row space."""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, compiled
from linreg.backends.blocks import framed
from linreg.backends.trees import tree_map
from linreg.direct import doubled
from linreg.direct.doubled import Pair
from linreg.direct.factor import Factor, assess, largest_eigenvalue, length, peak
from linreg.direct.qr import QR_ROUNDOFF, noise_levels, penalty_roots
from linreg.direct.refine import exact_offsets
from linreg.direct.svd import leading, norm_metric, numerical_rank, row_sizes
from linreg.problem import (
    CHOLESKY,
    ROUNDOFF,
    TINY,
    Problem,
    Solution,
    anchored,
    in_user_units,
    spread_over_batch,
    with_constant,
)
from linreg.status import Status


def _centred(backend: Backend, problem: Problem, frame: Frame) -> tuple[Array, ...]:
    """√weights · X and · Y about their means, those means, and √weights scaled to norm 1."""
    xp = backend.xp
    X, Y, weights, _ = framed(backend, problem.rows, frame)
    roots = xp.ones_like(X[..., :1]) if weights is None else xp.sqrt(weights)
    direction = frame.constant * roots / length(backend, roots)
    x_mean, y_mean = ((direction * direction).mT @ values for values in (X, Y))
    X, Y = X - x_mean, Y - y_mean
    if weights is not None:
        X, Y = X * roots, Y * roots
    return X, Y, x_mean, y_mean, direction


@compiled
def solve_kernel(backend: Backend, problem: Problem, bound: float) -> Solution:
    """Cholesky on the n × n matrix X·Xᵀ, with two corrections. Quick where it is accurate."""
    xp, frame, n = backend.xp, anchored(backend, problem), problem.rows.n
    X, Y, x_mean, y_mean, direction = _centred(backend, problem, frame)
    spreads = length(backend, X).mT
    ridge, stretch = 0.0, 1.0
    if problem.penalty is not None:
        penalty = problem.penalty[..., 1:, :]
        ridge = backend.column_maxima(penalty)
        stretch = xp.where(penalty == ridge, 1.0, xp.sqrt(ridge / penalty))
        X = X * stretch.mT
    kernel = backend.cross(X.mT, X.mT) + ridge * backend.eye(n)
    size = backend.column_sums(backend.diagonal(kernel))
    # Centring leaves the kernel singular along the constant, where Y has nothing either.
    root = backend.inverse_cholesky(kernel + size / n * direction * direction.mT)

    dual = root @ (root.mT @ Y)
    coef = (dual.mT @ X).mT
    for _ in range(2):
        residual = Y - X @ coef - ridge * dual
        change = root @ (root.mT @ (residual - direction * (direction.mT @ residual)))
        step = (change.mT @ X).mT
        dual, coef = dual + change, coef + step

    inverse_size = backend.column_sums(length(backend, root).mT ** 2)
    scale = spreads * stretch
    drift = 4 * ROUNDOFF * backend.column_maxima(scale) ** 2 * length(backend, dual)
    noise = ROUNDOFF * backend.column_maxima(scale) * xp.sqrt(inverse_size) * length(backend, Y)
    error = (peak(backend, scale, step) + drift + noise) / (peak(backend, scale, coef) + TINY)
    # Rows that rounding alone sets apart are for the rank-revealing route to judge.
    offsets = backend.column_sums((frame.x_shift + x_mean).mT ** 2) * n
    rounding = (
        backend.column_maxima(problem.eps + 0 * spreads) ** 2
        * (size + offsets)
        * backend.double(ridge + 0 * size == 0)
    )
    trusted = inverse_size * (QR_ROUNDOFF * size + 4 * problem.rows.p * rounding) < 0.05
    y_size = backend.column_maxima(length(backend, Y).mT)
    trusted = (
        trusted & (size > 1e-200) & (xp.min(length(backend, Y), axis=-1, keepdims=True) > 1e-100)
    )
    error = xp.where(trusted & (y_size < 1e100), backend.column_maxima(error.mT), xp.inf)

    coef = coef * stretch
    theta = in_user_units(backend, frame, backend.join([y_mean - x_mean @ coef, coef], axis=-2))
    condition = xp.sqrt(
        largest_eigenvalue(backend, kernel) * largest_eigenvalue(backend, root.mT @ root)
    )
    status = backend.double(~(error <= bound)) * float(Status.INACCURATE)
    rank = n - frame.constant
    return spread_over_batch(
        backend, Solution(theta, status, error, rank, condition, CHOLESKY, 2.0, 8.0)
    )


class Leakage(NamedTuple):
    coordinates: Array  # (..., n, p): of θ, in the basis of the row space
    errors: Array  # (..., p, n): what each basis vector's rounding adds to the standardised θ


def _row_space(backend: Backend, problem: Problem, frame: Frame) -> tuple[Pair, Array, Array]:
    """(..., p, n) columns that lie exactly in the row space, the rank, and the condition.

    With an intercept that is the span of the differences from any one row. Weights play no part.
    """
    xp, rows = backend.xp, problem.rows
    origin = frame._replace(x_shift=xp.zeros_like(frame.x_shift))
    raw = exact_offsets(backend, rows, origin)[0].high
    sizes = row_sizes(backend, raw)
    candidates = sizes if rows.weights is None else xp.where(rows.weights != 0, sizes, xp.inf)
    smallest = xp.argmin(candidates, axis=-2, keepdims=True)
    reference = frame.constant * backend.double(xp.take_along_axis(rows.X, smallest, axis=-2))
    X, _ = exact_offsets(backend, rows, frame._replace(x_shift=reference))

    balanced = X.high / sizes
    raw_norms, norms = (
        with_constant(backend, 0.0, length(backend, a).mT) for a in (raw / sizes, balanced)
    )
    noise = noise_levels(backend, problem, origin, raw_norms, norms)
    U, values, V = backend.svd(balanced / xp.where(norms[..., 1:, :] > 0, noise, 1.0).mT)
    rank = numerical_rank(backend, values, V)
    kept = leading(backend, rank, rows.n)
    least = xp.min(xp.where(kept, values, xp.inf), axis=-1, keepdims=True)
    # V strays from the row space by κ·u. This product does not.
    combinations = doubled.exactly(backend, xp.where(kept, U / sizes / values, 0.0))
    span = doubled.product(backend, tree_map(lambda part: part.mT, X), combinations)
    return span, rank, values[..., :1] / least


def _graded_qr(backend: Backend, matrix: Array, kept: Array) -> tuple[Array, Array]:
    """Q and R⁻¹. Householder QR keeps rows of very different sizes accurate if the large lead."""
    xp, eye = backend.xp, backend.eye(matrix.shape[-1])
    order = xp.argsort(-xp.max(xp.abs(matrix), axis=-1, keepdims=True), axis=-2)
    Q, upper = xp.linalg.qr(xp.take_along_axis(matrix, order, axis=-2))
    Q = xp.where(kept, xp.take_along_axis(Q, xp.argsort(order, axis=-2), axis=-2), 0.0)
    return Q, backend.solve_triangular(upper + eye * backend.double(~kept), eye)


@compiled
def factor_rows(backend: Backend, problem: Problem, frame: Frame) -> tuple[Factor, Leakage]:
    """A factor confined to the row space, and how far its basis may stray from it."""
    xp, n = backend.xp, problem.rows.n
    exact, rank, condition = _row_space(backend, problem, frame)
    kept, metric = leading(backend, rank, n), norm_metric(backend, problem, frame)
    stretch = xp.min(metric, axis=-2, keepdims=True) / metric
    # The columns are rounded only once they are about orthonormal in the norm that is minimised.
    _, inverse = _graded_qr(backend, exact.high * stretch, kept)
    span = doubled.product(backend, exact, doubled.exactly(backend, inverse)).high * stretch
    Q, inverse = _graded_qr(backend, span, kept)
    basis = Q * stretch
    basis = basis / (backend.column_maxima(xp.abs(basis)) + TINY)

    first = with_constant(backend, 1.0, xp.zeros_like(basis[..., :1]))
    basis = backend.join([first, with_constant(backend, 0.0, basis)], axis=-1)
    Z = backend.design(problem.rows._replace(Y=None), frame, xp.float64)
    roots = penalty_roots(backend, problem, frame, first)
    spare = backend.eye(1 + n) * with_constant(backend, 0.0, backend.double(~kept).mT)
    reduced = backend.qr_factor(backend.join([Z @ basis, roots * basis, spare], axis=-2))
    root = basis @ backend.solve_triangular(reduced, backend.eye(1 + n))
    root = xp.where(first > 0, frame.constant * root, root)

    spreads = with_constant(backend, 0.0, length(backend, _centred(backend, problem, frame)[0]).mT)
    factor = assess(backend, root, length(backend, Z).mT, spreads, rank, QR_ROUNDOFF)

    # Rounding a row of `span` moves θ by as much of that row as lies outside the row space.
    outside = 1 - length(backend, Q.mT).mT ** 2
    reach = xp.sqrt(xp.where(outside > 1e-12, outside, 0.0)) * stretch * spreads[..., 1:, :]
    leakage = Leakage(inverse @ (Q / stretch).mT, 2 * ROUNDOFF * reach * xp.abs(span))
    return factor._replace(condition=condition), leakage


def row_space_error(backend: Backend, factor: Factor, leakage: Leakage, theta: Array) -> Array:
    """The relative error that refinement cannot see, since it leaves the fitted values alone."""
    shares = backend.xp.abs(leakage.coordinates @ theta[..., 1:, :])
    error = backend.column_maxima(leakage.errors @ shares)
    return backend.column_maxima((error / (peak(backend, factor.spreads, theta) + TINY)).mT)
