"""The form that every factorisation takes, and the error bounds that follow from it.

H = ZᵀZ + diag(penalty) is the Hessian in the frame of the pass. A factor is a matrix P with
P·Pᵀ = H⁻¹, or the pseudo-inverse that leads to the minimum norm where columns are dependent.
"""

import functools
from typing import NamedTuple

import numpy as np

from linreg.backends import Array, Backend, Frame
from linreg.problem import ROUNDOFF, TINY, Problem, column_units

NARROW = 16
"""Up to this order, the diagonal of H⁻¹ gives bounds that are sharp enough, at far less cost."""
NARROW_IN_BATCH = 128
"""Short members are quicker to refine, now and then, than to bound sharply."""
_EXACT_ORDER = 200
_PROBES = 32


class Factor(NamedTuple):
    root: Array  # P, (..., q, m)
    norms: Array  # (..., q, 1), of Z's columns
    spreads: Array  # (..., q, 1), the same after centring: they standardise θ
    variances: Array  # (..., q, 1), the diagonal of H⁻¹
    sensitivity: Array  # (..., 1, 1), how far a unit change in Zᵀr moves a standardised coefficient
    inflation: Array  # (..., 1, 1), the Frobenius norm of H⁻¹ for columns of unit norm
    rank: Array
    condition: Array
    roundoff: Array  # the relative error in the entries of the H that was factored
    drift: Array = None  # (..., q, 1), for `unseen_error`; None where the rank is surely full


@functools.lru_cache(maxsize=4)
def _probes(order: int) -> Array:
    """Random columns G with E[G·Gᵀ] = I, so that M·G has about M's row norms at O(order²)."""
    return np.random.default_rng(0).standard_normal((order, _PROBES)) / _PROBES**0.5


def outer(backend: Backend, matrix: Array, scale: Array) -> Array:
    """M·Mᵀ for M = scale · matrix, or if that is large a narrow matrix of about its row norms."""
    if matrix.shape[-2] <= _EXACT_ORDER:
        scaled = matrix * scale
        return backend.matmul(scaled, scaled.mT)
    probes = backend.to_device(_probes(matrix.shape[-2]))
    with backend.small_algebra():  # the threads that made the factor are still spinning
        return scale * (matrix @ ((scale * probes).mT @ matrix).mT)


def assess(
    backend: Backend, root: Array, norms: Array, spreads: Array, rank: Array, roundoff: float
) -> Factor:
    """Complete a factor with its error bounds."""
    xp, inverse = backend.xp, outer(backend, root, norms)
    row_squares = backend.column_squares(inverse.mT).mT
    sensitivity = backend.column_maxima(xp.sqrt(row_squares) * spreads / (norms + TINY))
    inflation = xp.sqrt(backend.column_sums(row_squares))
    variances = backend.column_squares(root.mT).mT
    return Factor(root, norms, spreads, variances, sensitivity, inflation, rank, xp.nan, roundoff)


def assess_narrow(
    backend: Backend, root: Array, squares: Array, centred: Array, rank: Array, roundoff: float
) -> Factor:
    """`assess`, from the squared norms and spreads. Entry (i, j) of H⁻¹ is at most √(vᵢ·vⱼ)."""
    xp, number, variances = backend.xp, backend.number, backend.column_squares(root.mT).mT
    inflation, factors = number(backend.inner(variances, squares)), variances * centred
    sensitivity = xp.sqrt(number(backend.column_maxima(factors)) * inflation)
    # Σ (VIF − 1) is about the largest eigenvalue of the inverse correlation matrix, less 1.
    excess = number(backend.inner(variances, centred)) - rank
    excess = backend.where(excess < 0, 0.0, excess)
    condition = xp.sqrt((1 + excess) * (1 + backend.where(excess > 1, 1.0, excess)))
    norms, spreads = xp.sqrt(squares), xp.sqrt(centred)
    return Factor(
        root, norms, spreads, variances, sensitivity, inflation, rank, condition, roundoff
    )


def largest_eigenvalue(backend: Backend, matrix: Array) -> Array:
    """Σλ²/Σλ of a positive semi-definite matrix: at most about √order / 2 times too small."""
    return sum_of_squares(backend, matrix) / (backend.column_sums(backend.diagonal(matrix)) + TINY)


def with_condition(backend: Backend, factor: Factor, centred: Array) -> Factor:
    """Add the condition number of the standardised columns, given their centred Hessian."""
    xp, squares = backend.xp, backend.diagonal(centred)
    scale = xp.sqrt(squares) + TINY
    # Each eigenvalue is estimated as in `largest_eigenvalue`.
    correlations = backend.column_sums(backend.column_squares(centred / scale).mT / scale / scale)
    largest = correlations / (backend.column_sums(xp.sign(squares)) + TINY)
    trace = backend.inner(factor.variances[..., 1:, :], squares)
    inverse = sum_of_squares(backend, outer(backend, factor.root[..., 1:, :], scale))
    return factor._replace(condition=xp.sqrt(largest * inverse / (trace + TINY)))


def sum_of_squares(backend: Backend, matrix: Array) -> Array:
    return backend.column_sums(backend.column_squares(matrix).mT)


def newton_step(backend: Backend, factor: Factor, descent: Array) -> Array:
    """H⁻¹·descent."""
    return backend.matmul(factor.root, backend.matmul(factor.root.mT, descent))


def contracts(factor: Factor) -> Array:
    """Whether the factor is so near the truth that each correction gains digits.

    The margin is for repeated values, whose rounding errors add up where others cancel.
    """
    return factor.inflation < 0.005 / factor.roundoff


def input_noise(backend: Backend, problem: Problem, frame: Frame, norms: Array) -> Array:
    """(..., p, 1): the norm of what rounding to X's dtype may have added to each column.

    A penalised column has none, since its coefficient is determined whatever the data say.
    """
    offsets = backend.xp.abs(frame.x_shift.mT)
    if frame.units is not None:
        offsets = offsets * column_units(backend, frame)[..., 1:, :]
    noise = problem.eps * (offsets * backend.number(norms[..., :1, :]) + norms[..., 1:, :])
    if problem.penalty is None:
        return noise
    return backend.xp.where(problem.penalty[..., 1:, :] > 0, 0.0, noise)


def clear_of_noise(backend: Backend, factor: Factor, noise: Array) -> Array:
    """Whether no change of the columns within `noise` can make them dependent."""
    total = backend.number(backend.inner(factor.variances[..., 1:, :], noise * noise))
    return total < (1 + noise.shape[-2] ** 0.5) ** -2


def unseen_error(backend: Backend, factor: Factor, theta: Array) -> Array:
    """(..., 1, 1): the relative error of θ along the null space, which no residual shows."""
    if factor.drift is None:
        return 0.0
    error = backend.inner(factor.drift, backend.xp.abs(theta))
    return backend.column_maxima((error / (peak(backend, factor.spreads, theta) + TINY)).mT)


def length(backend: Backend, columns: Array) -> Array:
    return backend.xp.sqrt(backend.column_squares(columns))


def peak(backend: Backend, spreads: Array, theta: Array) -> Array:
    """(..., 1, k): the largest standardised coefficient, in which all errors are measured."""
    return backend.column_maxima(backend.xp.abs(spreads * theta))


def relative(backend: Backend, factor: Factor, error: Array, theta: Array, y_norms: Array) -> Array:
    """(..., 1, 1): the worst target's `error` against its largest standardised coefficient.

    Coefficients that are all zero are held to the rounding of y instead.
    """
    floor = ROUNDOFF * y_norms * backend.where(factor.sensitivity > 1, 1.0, factor.sensitivity)
    ratios = error / (backend.number(peak(backend, factor.spreads, theta)) + floor + TINY)
    return ratios if theta.shape[-1] == 1 else backend.column_maxima(ratios.mT)
