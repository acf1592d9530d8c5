"""Rank, and the minimum norm in the user's units, from the SVD of the q × q triangle.

Columns are scaled so that the rounding in each has norm 1. A direction v is then null if its
singular value is at most 1 + ‖v‖₁, about the most that rounding can add along it.
"""

import functools
from typing import Any, NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.backends.trees import tree_map
from linreg.direct.factor import Factor, assess, length, with_condition
from linreg.direct.qr import (
    QR_ROUNDOFF,
    column_norms,
    fold_triangles,
    noise_levels,
    penalised,
    refolded,
    square_triangle,
)
from linreg.problem import ROUNDOFF, TINY, Problem, column_units, with_constant

_MARGIN = 8
"""A null vector's errors are typical sizes, not bounds."""
_SHARPER = 64
"""How much clearer balanced rows must show the null space, to be worth their unshifted columns."""


def numerical_rank(backend: Backend, values: Array, V: Array) -> Array:
    cutoffs = 1 + backend.column_sums(backend.xp.abs(V))
    return backend.column_sums(backend.double(values > cutoffs).mT)


def leading(backend: Backend, rank: Array, count: int) -> Array:
    """(..., 1, count): True for the first `rank` directions."""
    return backend.double(backend.arange(count)) < rank


def log_sizes(backend: Backend, sample: Array) -> tuple[Array, Array]:
    """The sum of each column's log sizes, and their count. Zeros have no size."""
    xp, present = backend.xp, sample != 0
    logs = xp.log(xp.where(present, xp.abs(sample), 1.0))
    return backend.column_sums(logs), backend.column_sums(backend.double(present))


def typical_sizes(backend: Backend, logs: Array, count: Array) -> Array:
    """The geometric mean, which a few huge values hardly move."""
    return backend.xp.where(count > 0, backend.xp.exp(logs / count), backend.xp.inf)


def row_sizes(backend: Backend, matrix: Array) -> Array:
    """(..., n, 1): how many times a row exceeds its columns' typical sizes, and at least 1."""
    xp, sample = backend.xp, matrix[..., :: max(1, matrix.shape[-2] // 32), :]
    typical = typical_sizes(backend, *log_sizes(backend, sample))
    return xp.maximum(xp.max(xp.abs(matrix) / typical, axis=-1, keepdims=True), 1.0)


def _without_weights(backend: Backend, block: Rows, frame: Frame) -> Array:
    """Z, where every row that counts has the weight 1."""
    xp = backend.xp
    present = None if block.weights is None else backend.double(backend.double(block.weights) != 0)
    units = frame.units and frame.units._replace(weight=xp.ones_like(frame.units.weight))
    return backend.design(Rows(block.X, None, present), frame._replace(units=units), xp.float64)


def _balanced_triangle(backend: Backend, block: Rows, frame: Frame, turn: Array) -> Array:
    Z = _without_weights(backend, block, frame)
    return square_triangle(backend, (Z @ turn) / row_sizes(backend, Z))


def _unweighted_triangle(backend: Backend, block: Rows, frame: Frame, turn: Array) -> Array:
    return square_triangle(backend, _without_weights(backend, block, frame) @ turn)


class _Spectrum(NamedTuple):
    """The SVD of the centred triangle, with each column in units of its noise."""

    matrix: Array
    noise: Array
    values: Array
    V: Array
    rank: Array


def _decompose(
    backend: Backend, problem: Problem, frame: Frame, upper: Array, full: Array
) -> _Spectrum:
    sizes = length(backend, full).mT
    noise = noise_levels(backend, problem, frame, length(backend, upper).mT, sizes)
    noise = backend.xp.where(sizes[..., 1:, :] > 0, noise, 1.0)
    matrix = full[..., 1:, 1:] / noise.mT
    _, values, V = backend.svd(matrix)
    return _Spectrum(matrix, noise, values, V, numerical_rank(backend, values, V))


def _second_opinion(
    backend: Backend, problem: Problem, frame: Frame, upper: Array, of_block: Any
) -> _Spectrum:
    """The spectrum of rescaled rows, which have the same null space."""
    bare, rows = problem._replace(penalty=None), problem.rows._replace(Y=None)
    fold = functools.partial(fold_triangles, of_block=of_block)
    even = refolded(backend, fold, rows, frame, upper)
    return _decompose(backend, bare, frame, even, penalised(backend, bare, frame, even))


def _balanced(backend: Backend, problem: Problem, frame: Frame, upper: Array) -> _Spectrum:
    """The spectrum of rows that are scaled down to an ordinary size.

    One huge row makes independent columns look parallel, though rounding is relative to each
    entry and cannot have hidden the other rows. They are not shifted: the origin may be that row.
    """
    shift = with_constant(backend, 0.0, frame.x_shift.mT) * column_units(backend, frame)
    raw = frame._replace(x_shift=backend.xp.zeros_like(frame.x_shift))
    unshifted = upper + upper[..., :1] * shift.mT
    return _second_opinion(backend, problem, raw, unshifted, _balanced_triangle)


def _decide_rank(
    backend: Backend, problem: Problem, frame: Frame, upper: Array, spectrum: _Spectrum
) -> tuple[Array, _Spectrum]:
    """The highest rank that any scaling of the rows shows, and the one that shows it best."""
    xp, witness = backend.xp, spectrum
    opinions = [(_balanced(backend, problem, frame, upper), _SHARPER)]
    if problem.rows.weights is not None:  # uneven ones blur the null space
        unweighted = _second_opinion(backend, problem, frame, upper, _unweighted_triangle)
        opinions.insert(0, (unweighted, 0))
    ranks = [problem.entrywise * other.rank for other, _ in opinions]
    rank = functools.reduce(xp.maximum, ranks, spectrum.rank)
    last = backend.double(backend.arange(problem.rows.p)) == rank - 1

    def gap(spectrum: _Spectrum) -> Array:
        return backend.column_sums(xp.where(last, spectrum.values, 0.0).mT)

    for (other, margin), own_rank in zip(opinions, ranks, strict=True):
        better = (own_rank == rank) & (gap(other) > margin * gap(witness))
        witness = tree_map(functools.partial(xp.where, better), other, witness)
    return rank, witness


def _largest_misfit(
    backend: Backend, block: Rows, frame: Frame, vectors: Array, typical: Array
) -> Array:
    """For each vector, the largest |row · vector| in units of the row's size along it."""
    xp, Z = backend.xp, _without_weights(backend, block, frame)
    return backend.column_maxima(
        xp.abs(Z @ vectors) / ((xp.abs(Z) + typical) @ xp.abs(vectors) + TINY)
    )


def _with_credible_rounding(
    backend: Backend, problem: Problem, frame: Frame, upper: Array, full: Array
) -> Problem:
    """Treat columns as exact if a few rows set them apart by far more than rounding could.

    Their norm would not show it, since the rounding of many rows outweighs any one.
    """
    xp, p = backend.xp, problem.rows.p
    _, noise, _, V, rank = _decompose(backend, problem, frame, upper, full)
    slopes, pivot = V / noise, full[..., :1, :1]
    vectors = backend.join([-(full[..., :1, 1:] @ slopes) / pivot, slopes], axis=-2)
    shift = frame.x_shift * (1.0 if frame.units is None else frame.units.x)
    weight = xp.where(upper[..., :1, :1] != 0, xp.abs(upper[..., :1, :1]), problem.rows.n**0.5)
    typical = length(backend, upper) / weight + with_constant(backend, 0.0, xp.abs(shift).mT).mT
    rows = problem.rows._replace(Y=None)
    misfit = backend.fold(_largest_misfit, rows, frame, vectors, typical, merge=xp.maximum)
    eps = problem.eps + 0 * noise
    real = ~leading(backend, rank, p) & (
        problem.entrywise * misfit > 32 * backend.column_maxima(eps)
    )
    exact = xp.any(real & (xp.abs(V) > 0.01), axis=-1, keepdims=True)
    return problem._replace(eps=xp.where(exact, 0.0, eps))


class _Echelon(NamedTuple):
    basis: Array
    pending: Array  # (..., 1, p): null vectors that have no pivot yet


def _echelon(backend: Backend, V: Array, null: Array) -> Array:
    """The null vectors among V's columns in reduced echelon form, which sets dependencies apart."""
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
    return backend.while_loop(lambda now: xp.any(now.pending), eliminate, start).basis


def _null_basis(backend: Backend, spectrum: _Spectrum, kept: Array) -> tuple[Array, Array]:
    """The null space with exact zeros where rounding put noise, and the error of each entry.

    A stray 1e-16 on a column in tiny units would otherwise outweigh the true entries.
    """
    xp, (matrix, noise, values, V, _) = backend.xp, spectrum

    def doubt(values: Array, V: Array) -> Array:
        return length(backend, xp.where(kept, V / values, 0.0).mT).mT

    def is_null(vectors: Array) -> Array:
        return length(backend, matrix @ vectors) <= 2 * backend.column_sums(xp.abs(vectors))

    # Columns outside every dependency are set aside, so that their conditioning does no harm.
    shares = length(backend, xp.where(kept, 0.0, V).mT).mT
    involved = shares > xp.minimum(2 * doubt(values, V), 1e-3)
    aside = backend.eye(V.shape[-1]) * backend.double(~involved) * values[..., :1]
    _, fewer, W = backend.svd(backend.join([matrix * backend.double(involved).mT, aside], axis=-2))
    W = xp.where(kept | involved, W, 0.0)
    same = xp.all(kept | is_null(W), axis=-1, keepdims=True)
    values, V = xp.where(same, fewer, values), xp.where(same, W, V)

    basis, unsure = _echelon(backend, V, ~kept), doubt(values, V)
    # Strays on columns that resemble each other cancel, and can go only together. Others go first.
    for reach in (1 / (length(backend, matrix).mT + TINY), unsure):
        limit = xp.minimum(reach * backend.column_sums(xp.abs(basis)), 1e-3)
        cleaned = xp.where(xp.abs(basis) > limit, basis, 0.0)
        basis = xp.where(is_null(cleaned), cleaned, basis)
    errors = ROUNDOFF * unsure * (length(backend, matrix) @ xp.abs(basis))
    return basis / noise, xp.where(basis != 0, errors / noise, 0.0)


class NullBasis(NamedTuple):
    vectors: Array  # as columns, of which those not in use are zero
    errors: Array  # of each entry
    metric: Array  # a column, as from `norm_metric`


def least_norm(
    backend: Backend, root: Array, null: NullBasis, spreads: Array
) -> tuple[Array, Array]:
    """`root`, with each column moved along the null space until ‖metric · column‖ is least.

    Also a factor's `drift`. An error in a null vector tilts the plane of least norm, which matters
    most on a column whose coefficient is large in the user's units.
    """
    xp, metric, eye = backend.xp, null.metric, backend.eye(null.vectors.shape[-1])
    sizes = backend.column_maxima(xp.abs(metric * null.vectors))
    basis, errors = (part / (sizes + TINY) for part in null[:2])
    upper = backend.qr_factor(
        backend.join([metric * basis, eye * backend.double(sizes == 0)], axis=-2)
    )
    inverse = backend.solve_triangular(upper, eye)
    orthonormal = basis @ inverse
    for _ in range(2):  # the second projection removes the rounding of the first
        root = root - orthonormal @ ((metric * orthonormal).mT @ (metric * root))
    reach = backend.column_maxima(xp.abs(spreads * orthonormal @ inverse.mT))
    return root, _MARGIN * metric * (metric * errors) @ reach.mT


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
def factor_svd(backend: Backend, problem: Problem, frame: Frame, upper: Array) -> Factor:
    """The factor from the triangle of Z, for columns that may be dependent."""
    xp, full = backend.xp, penalised(backend, problem, frame, upper)
    problem = _with_credible_rounding(backend, problem, frame, upper, full)
    spectrum = _decompose(backend, problem, frame, upper, full)
    rank, witness = backend.revise(
        spectrum.rank < problem.rows.p, (spectrum.rank, spectrum),
        functools.partial(_decide_rank, backend), problem, frame, upper, spectrum,
    )  # fmt: skip

    kept = leading(backend, rank, problem.rows.p)
    null = NullBasis(*_null_basis(backend, witness, kept), norm_metric(backend, problem, frame))
    (norms, spreads), centred = column_norms(backend, upper, frame.constant), full[..., 1:, 1:]
    root = xp.where(kept, spectrum.V / spectrum.values, 0.0) / spectrum.noise
    root, drift = least_norm(backend, root, null, spreads[..., 1:, :])
    root = xp.where(length(backend, full[..., 1:]).mT > 0, root, 0.0)

    # The constant takes up the means of whatever the other columns do.
    pivot = frame.constant / full[..., :1, :1]
    first = with_constant(backend, pivot, xp.zeros_like(root[..., :1]))
    others = backend.join([-pivot * (full[..., :1, 1:] @ root), root], axis=-2)
    root = backend.join([first, others], axis=-1)
    factor = assess(backend, root, norms, spreads, rank, QR_ROUNDOFF)
    factor = factor._replace(drift=with_constant(backend, 0.0, drift))
    return with_condition(backend, factor, centred.mT @ centred)
