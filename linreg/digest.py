"""All that least squares needs to know of some rows: their weight, means and covariance root.

A digest lives on the host, whichever backend read the rows. Digests merge by QR, with a row for
the distance between their means (Chan, Golub and LeVeque's update, in square-root form).
"""

import functools
from typing import NamedTuple

import numpy as np

from linreg.backends import NUMPY, Array, Backend, Frame, Gram, Rows, compiled
from linreg.backends.partitioned import map_arrays
from linreg.direct import doubled
from linreg.direct.cholesky import gram_roundoff, in_range
from linreg.direct.doubled import Pair
from linreg.direct.factor import length
from linreg.direct.ladder import summarise
from linreg.direct.survey import survey
from linreg.problem import Problem

_FEW_ENTRIES = 2**14
"""So few entries go straight to QR, which takes no longer than checking their Gram matrix."""


class Digest(NamedTuple):
    weight: float
    mean: Pair  # (1, p + k), of [X, Y]; doubled, so that a large offset costs no digits
    root: Array  # (p + 1, p + k), as from `reduced`; rootᵀ·root is the covariance of [X, Y]
    depth: int = 0  # the longest chain of merges that it went through


def empty(p: int, k: int) -> Digest:
    return Digest(0.0, doubled.exactly(NUMPY, np.zeros((1, p + k))), np.zeros((p + 1, p + k)))


def reduced(backend: Backend, matrix: Array, q: int) -> Array:
    """q + 1 rows that pose the same least-squares problems as `matrix`, which is [Z, Y].

    They are the first q rows of its R, and the norms of what those leave of each target.
    """
    xp = backend.xp
    # Householder QR keeps light rows accurate beside heavy ones if the heavy ones come first.
    matrix = xp.take(matrix, xp.argsort(-xp.max(xp.abs(matrix[:, :q]), axis=1)), axis=0)
    upper = backend.qr_factor(matrix)
    if (missing := q + 1 - upper.shape[0]) > 0:
        upper = xp.concat([upper, backend.zeros((missing, upper.shape[1]))])
    return xp.concat([upper[:q, :], length(backend, upper[q:, :])])


def merge(first: Digest, second: Digest) -> Digest:
    heavy, light = (first, second) if first.weight >= second.weight else (second, first)
    if light.weight == 0:
        return heavy
    weight = heavy.weight + light.weight
    most, rest = (heavy.weight / weight) ** 0.5, light.weight**0.5 / weight**0.5
    distance = doubled.subtract(light.mean, heavy.mean).high
    mean = doubled.add(heavy.mean, doubled.exactly(NUMPY, distance * rest * rest))
    stacked = np.concat([heavy.root * most, light.root * rest, distance * (most * rest)])
    size = doubled.power_of_two(NUMPY, NUMPY.column_maxima(np.abs(stacked)))
    root = reduced(NUMPY, stacked / size, len(heavy.root) - 1) * size
    return Digest(weight, mean, root, 1 + max(heavy.depth, light.depth))


def of_rows(backend: Backend, problem: Problem) -> Digest | None:
    """The digest of a problem's rows, or None if they are invalid or all have weight zero.

    Their Gram matrix serves if its rounding stays within the problem's tolerance. That rounding
    is then small against the Hessian of any set of rows that these become part of.
    """
    rows = problem.rows
    if rows.n * rows.p >= _FEW_ENTRIES and rows.n > 2 * rows.p:
        frame, gram = map_arrays(backend.to_host, summarise(backend, problem))
        upper, loss = _factor_gram(gram)
        if loss * gram_roundoff(backend, problem) <= problem.tol.aim:
            return _from_triangle(rows, frame, upper)
    frame, valid = survey(backend, problem)
    if not valid[0, 0]:
        return None
    upper = _householder(backend, rows, frame)
    return _from_triangle(rows, *map_arrays(backend.to_host, (frame, upper)))


def _factor_gram(gram: Gram) -> tuple[Array, float]:
    """`reduced` of [Z, Y] by Cholesky, and the factor by which that magnifies rounding."""
    zz, zy, yy = gram
    squares = NUMPY.diagonal(zz)
    if not in_range(NUMPY, squares, zy[:, :1], yy) or zz[0, 0] == 0:
        return None, np.inf
    constant = np.diag(squares[:, 0] == 0)  # such a column is exactly zero about the anchor
    try:
        upper = np.linalg.cholesky(zz + constant, upper=True)
    except np.linalg.LinAlgError:
        return None, np.inf
    inverse = NUMPY.solve_triangular(upper, NUMPY.eye(len(zz)))
    scaled = inverse * np.sqrt(squares)
    loss = float(length(NUMPY, scaled @ scaled[1:].T).max())
    explained = inverse.T @ zy
    # Where y fits closely this is only rounding, but no coefficient depends on it.
    left = np.sqrt(np.maximum(yy - NUMPY.column_sums(explained * explained), 0))
    return np.block([[upper - constant, explained], [np.zeros((1, len(zz))), left]]), loss


def _block_triangle(backend: Backend, block: Rows, frame: Frame) -> Array:
    return reduced(backend, backend.design(block, frame, backend.xp.float64), 1 + block.p)


def _stack(backend: Backend, first: Array, second: Array) -> Array:
    return reduced(backend, backend.xp.concat([first, second]), first.shape[0] - 1)


@compiled
def _householder(backend: Backend, rows: Rows, frame: Frame) -> Array:
    return backend.fold(_block_triangle, rows, frame, merge=functools.partial(_stack, backend))


def _from_triangle(rows: Rows, frame: Frame, upper: Array) -> Digest:
    """The constant comes first in Z, so the first row holds the means and the rest is centred."""
    pivot, scaled = float(upper[0, 0]), upper[:, 1:] / upper[0, 0]
    weight = pivot * pivot
    if frame.units is not None:
        scaled = scaled / np.concat(frame.units[:2], axis=1)
        weight /= frame.units.weight.item()
    mean = doubled.two_sum(np.concat(frame[:2], axis=1), scaled[:1])
    return Digest(float(rows.n) if rows.weights is None else weight, mean, scaled[1:])
