"""Rank, and the minimum norm in the user's units, from the SVD of the q × q triangle.

Columns are scaled so that the rounding in each has norm 1. A direction v is then null if its
singular value is at most 1 + ‖v‖₁, about the most that rounding can add along it.
"""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.direct.factor import Factor, assess, length, with_condition
from linreg.direct.qr import QR_ROUNDOFF, column_norms, noise_levels, penalised
from linreg.problem import TINY, Problem, column_units, with_constant


def numerical_rank(backend: Backend, values: Array, V: Array) -> Array:
    cutoffs = 1 + backend.column_sums(backend.xp.abs(V))
    return backend.column_sums(backend.double(values > cutoffs).mT)


def leading(backend: Backend, rank: Array, count: int) -> Array:
    """(..., 1, count): True for the first `rank` directions."""
    return backend.double(backend.arange(count)) < rank


def _balanced_gram(backend: Backend, block: Rows, frame: Frame) -> Array:
    """ZᵀZ without shift or weights, and with each row scaled down to an ordinary size."""
    xp = backend.xp
    present = None if block.weights is None else backend.double(backend.double(block.weights) != 0)
    units = frame.units and frame.units._replace(weight=xp.ones_like(frame.units.weight))
    raw = frame._replace(x_shift=xp.zeros_like(frame.x_shift), units=units)
    Z = backend.design(Rows(block.X, None, present), raw, xp.float64)
    sample = xp.abs(Z[..., :: max(1, block.n // 32), :])
    logs = backend.column_sums(xp.log(xp.where(sample > 0, sample, 1.0)))
    typical = xp.exp(logs / xp.maximum(backend.column_sums(backend.double(sample > 0)), 1.0))
    Z = Z / xp.maximum(xp.max(xp.abs(Z) / typical, axis=-1, keepdims=True), 1.0)
    return backend.cross(Z, Z)


@compiled
def evident_rank(backend: Backend, problem: Problem, frame: Frame) -> Array:
    """A lower bound on the rank that no weight or outlier can spoil.

    One heavy row makes independent columns look parallel, though rounding is relative to each
    entry and cannot have hidden the light rows.
    """
    products = backend.fold(_balanced_gram, problem.rows, frame)
    scale, q = backend.xp.sqrt(backend.diagonal(products)) + TINY, products.shape[-1]
    _, values, _ = backend.svd(products / scale / scale.mT)
    cutoff = q * (1e-13 + 16 * backend.column_maxima(problem.eps + 0 * scale[..., 1:, :]) ** 2)
    independent = backend.column_sums(backend.double(values > cutoff).mT)
    return problem.entrywise * (independent - frame.constant)


class _Echelon(NamedTuple):
    basis: Array
    pending: Array  # (..., 1, p): null vectors that have no pivot yet


def _sparse_null_basis(backend: Backend, V: Array, null: Array, doubt: Array) -> Array:
    """The null space in reduced echelon form, with entries within `doubt` of zero made zero.

    A stray 1e-16 on a column in tiny units would otherwise outweigh the true entries.
    """
    xp, p = backend.xp, V.shape[-1]
    index = backend.arange(p)

    def eliminate(now: _Echelon) -> _Echelon:
        sizes = xp.where(now.pending, xp.abs(now.basis), -1.0)
        column = xp.argmax(backend.column_maxima(sizes), axis=-1, keepdims=True)
        chosen = (index == column) & now.pending
        vector = now.basis @ backend.double(chosen).mT
        row = backend.double(index == xp.argmax(xp.abs(vector), axis=-2, keepdims=True))
        vector = vector / (row @ vector + TINY)
        basis = xp.where(chosen, vector, now.basis - vector * (row @ now.basis))
        return _Echelon(basis, now.pending & ~chosen)

    start = _Echelon(xp.where(null, V, 0.0), null)
    basis = backend.while_loop(lambda now: xp.any(now.pending), eliminate, start).basis
    limit = xp.minimum(doubt * backend.column_sums(xp.abs(basis)), 1e-3)
    return xp.where(xp.abs(basis) > limit, basis, 0.0)


def _least_norm(backend: Backend, root: Array, basis: Array, null: Array, metric: Array) -> Array:
    """Move each column of `root` along the null space until ‖metric · column‖ is least."""
    xp = backend.xp
    basis = basis / (backend.column_maxima(xp.abs(metric * basis)) + TINY)
    spare = backend.eye(null.shape[-1]) * backend.double(~null)
    upper = backend.qr_factor(backend.join([metric * basis, spare], axis=-2))
    orthonormal = basis @ backend.solve_triangular(upper, backend.eye(null.shape[-1]))
    for _ in range(2):  # the second projection removes the rounding of the first
        root = root - orthonormal @ ((metric * orthonormal).mT @ (metric * root))
    return root


def norm_metric(backend: Backend, problem: Problem, frame: Frame) -> Array:
    """(..., p, 1): weights on θ whose norm is the one to minimise, with a largest weight of 1.

    That is the penalty's norm, so that ridge with a vanishing alpha joins up with OLS.
    """
    xp = backend.xp
    metric = xp.ones_like(frame.x_shift.mT)
    if frame.units is not None:
        metric = column_units(backend, frame)[..., 1:, :]
    if problem.penalty is not None:
        roots = xp.sqrt(problem.penalty[..., 1:, :])
        least = xp.min(xp.where(roots > 0, roots, xp.inf), axis=-2, keepdims=True)
        metric = metric * xp.where(roots > 0, roots / least, 1e-30)
    return metric / backend.column_maxima(metric)


@compiled
def factor_svd(
    backend: Backend, problem: Problem, frame: Frame, upper: Array, least_rank: Array
) -> Factor:
    """The factor from the triangle of Z, for columns that may be dependent."""
    xp = backend.xp
    norms, spreads = column_norms(backend, upper, frame.constant)
    full = penalised(backend, problem, frame, upper)
    sizes, centred = length(backend, full).mT, full[..., 1:, 1:]
    noise = noise_levels(backend, problem, frame, norms, sizes)
    noise = xp.where(sizes[..., 1:, :] > 0, noise, 1.0)
    _, values, V = backend.svd(centred / noise.mT)
    rank = xp.maximum(numerical_rank(backend, values, V), least_rank)
    kept = leading(backend, rank, values.shape[-1])
    root = xp.where(kept, V / values, 0.0)
    basis = _sparse_null_basis(backend, V, ~kept, doubt=length(backend, root.mT).mT)
    metric = norm_metric(backend, problem, frame)
    root = _least_norm(backend, root / noise, basis / noise, ~kept, metric)
    root = xp.where(sizes[..., 1:, :] > 0, root, 0.0)

    # The constant takes up the means of whatever the other columns do.
    pivot = frame.constant / full[..., :1, :1]
    first = with_constant(backend, pivot, xp.zeros_like(root[..., :1]))
    others = backend.join([-pivot * (full[..., :1, 1:] @ root), root], axis=-2)
    root = backend.join([first, others], axis=-1)
    factor = assess(backend, root, norms, spreads, rank, QR_ROUNDOFF)
    return with_condition(backend, factor, centred.mT @ centred)
