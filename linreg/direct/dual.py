"""The careful route for wide problems: a factor confined to X's row space, in O(np) memory."""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, compiled
from linreg.backends.trees import tree_map
from linreg.direct import doubled
from linreg.direct.doubled import Pair
from linreg.direct.factor import Factor, assess, length, peak
from linreg.direct.kernel import centred
from linreg.direct.qr import QR_ROUNDOFF, noise_levels, penalty_roots
from linreg.direct.refine import exact_offsets
from linreg.direct.svd import leading, norm_metric, numerical_rank, row_sizes
from linreg.problem import ROUNDOFF, TINY, Problem, with_constant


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
    Q, upper = backend.each_matrix(xp.linalg.qr, xp.take_along_axis(matrix, order, axis=-2))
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

    spreads = with_constant(backend, 0.0, length(backend, centred(backend, problem, frame).X).mT)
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
