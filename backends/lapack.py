"""LAPACK on one float64 matrix, without SciPy's checks. A failure gives NaN."""

import functools
from typing import Any

import numpy as np

from linreg.backends import threads
from linreg.backends.trees import Array

_LEAF = 64


@functools.cache
def _scipy() -> Any:
    from scipy import linalg  # takes longer to import than NumPy does

    return linalg


def inverse_cholesky(matrix: Array) -> Array:
    if not _LEAF < len(matrix) < threads.THREADED_ORDER:
        return _inverse_cholesky(matrix)
    # SciPy has its own BLAS, whose threads would compete with NumPy's long after a short job.
    with threads.serial_blas():
        return _inverse_cholesky(matrix)


def _inverse_cholesky(matrix: Array) -> Array:
    lower, failed = _scipy().lapack.dpotrf(matrix.T, lower=True)
    return np.full_like(matrix, np.nan) if failed else _inverted(lower).T


def inverse_triangle(upper: Array) -> Array:
    """For a triangle with no zero on its diagonal."""
    return _inverted(np.array(upper.T, order="F")).T


def _inverted(lower: Array) -> Array:
    """By halves, which leaves more of the work to matrix products than OpenBLAS's trtri does."""
    if len(lower) <= _LEAF:
        return _scipy().lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
    half, multiply = len(lower) // 2, _scipy().blas.dtrmm
    first, second = _inverted(lower[:half, :half]), _inverted(lower[half:, half:])
    corner = multiply(-1.0, first, lower[half:, :half], side=1, lower=True)
    lower[half:, :half] = multiply(1.0, second, corner, lower=True, overwrite_b=True)
    lower[:half, :half], lower[half:, half:] = first, second
    return lower


def solve_triangular(upper: Array, right: Array) -> Array:
    solved, failed = _scipy().lapack.dtrtrs(upper, right)
    return np.full_like(solved, np.nan) if failed else solved
