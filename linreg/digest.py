"""All that least squares needs to know of some rows: their weight, means and covariance root.

A digest lives on the host, whichever backend read the rows. Digests merge by QR, with a row for
the distance between their means (Chan, Golub and LeVeque's update, in square-root form).
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from linreg.backends import NUMPY, Array, Backend, Frame, Gram, Rows, compiled, lapack
from linreg.backends.partitioned import map_arrays
from linreg.backends.threads import THREADED_ORDER
from linreg.direct import doubled
from linreg.direct.cholesky import gram_roundoff, in_range
from linreg.direct.doubled import Pair
from linreg.direct.factor import length, outer
from linreg.direct.normal import summarise
from linreg.direct.qr import sharpened
from linreg.direct.survey import survey
from linreg.problem import Problem

_FEW_ENTRIES = 2**14
"""So few entries go straight to QR, which takes no longer than checking their Gram matrix."""
_FEW_ROWS = 32
"""Over so few rows, rounding errors cannot add up."""
_MOST_GROWTH = 100
"""A second pass may magnify the rounding of a column this much, and still take QR's place."""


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
    with _few_threads(len(heavy.root)):
        root = reduced(NUMPY, stacked / size, len(heavy.root) - 1) * size
    return Digest(weight, mean, root, 1 + max(heavy.depth, light.depth))


def of_rows(backend: Backend, problem: Problem) -> Digest | None:
    """The digest of a problem's rows, or None if they are invalid or all have weight zero."""
    rows = problem.rows
    if rows.n * rows.p >= _FEW_ENTRIES and rows.n > 2 * rows.p:
        frame, gram = summarise(backend, problem)
        upper = _by_cholesky(backend, problem, frame, map_arrays(backend.to_host, gram))
        if upper is not None:
            return _from_triangle(rows, map_arrays(backend.to_host, frame), upper)
    frame, valid = survey(backend, problem)
    if not valid[0, 0]:
        return None
    upper = _householder(backend, rows, frame, None)
    if rows.n > _FEW_ROWS:
        upper = sharpened(backend, _householder, rows, frame, upper)
    return _from_triangle(rows, *map_arrays(backend.to_host, (frame, upper)))


class _Cholesky(NamedTuple):
    upper: Array  # as from `reduced`
    inverse: Array  # of its square part
    loss: float  # the factor by which it magnifies the rounding of the Gram matrix


def _by_cholesky(backend: Backend, problem: Problem, frame: Frame, gram: Gram) -> Array:
    """`reduced` of [Z, Y] from its Gram matrix, or None where that would cost digits.

    Rounding that is small against these rows' Hessian is so against that of any rows they join.
    Where it is not, a second pass makes the columns orthogonal first (CholeskyQR2).
    """
    roundoff, squares = gram_roundoff(backend, problem), NUMPY.diagonal(gram.zz)
    if not in_range(NUMPY, squares, gram.zy[:, :1], gram.yy) or gram.zz[0, 0] == 0:
        return None
    first = _factor(gram)
    if first is None or first.loss * roundoff <= problem.tol.aim:
        return None if first is None else first.upper
    q, upper = len(squares), first.upper[:-1]
    # How much the second pass magnifies the rounding of each column, squared.
    growth = (squares.T @ first.inverse**2) @ upper**2
    if not (growth <= _MOST_GROWTH**2 * np.concat([squares.T, gram.yy], axis=1)).all():
        return None
    change = map_arrays(backend.to_device, (first.inverse, first.inverse @ upper[:, q:]))
    second = _factor(map_arrays(backend.to_host, _turned(backend, problem.rows, frame, *change)))
    if second is None or not second.loss <= 4:
        return None
    with _few_threads(q):
        repaired = second.upper[:, :q] @ upper
    repaired[:, q:] += second.upper[:, q:]
    return repaired


def _factor(gram: Gram) -> _Cholesky | None:
    zz, zy, yy = gram
    squares, q = NUMPY.diagonal(zz), len(zz)
    constant = np.diag(squares[:, 0] == 0)  # such a column is exactly zero about the anchor
    upper = np.zeros((q + 1, q + zy.shape[1]))
    with _few_threads(q):
        try:
            square = np.linalg.cholesky(zz + constant, upper=True)
        except np.linalg.LinAlgError:
            return None
        inverse = lapack.inverse_triangle(square)
        loss = float(length(NUMPY, outer(NUMPY, inverse, np.sqrt(squares))[1:].T).max())
        upper[:q, :q], upper[:q, q:] = square - constant, inverse.T @ zy
    # Where y fits closely this is only rounding, but no coefficient depends on it.
    upper[q:, q:] = np.sqrt(np.maximum(yy - NUMPY.column_sums(upper[:, q:] ** 2), 0))
    return _Cholesky(upper, inverse, loss)


def _few_threads(order: int) -> AbstractContextManager[Any]:
    """BLAS threads woken for a small matrix would keep spinning through the next chunk's pass."""
    return NUMPY.small_algebra() if order < THREADED_ORDER else nullcontext()


def _block_turned(
    backend: Backend, block: Rows, frame: Frame, inverse: Array, theta: Array
) -> Gram:
    columns, q = backend.design(block, frame, backend.xp.float64), 1 + block.p
    Q, residual = columns[:, :q] @ inverse, columns[:, q:] - columns[:, :q] @ theta
    return Gram(backend.cross(Q, Q), backend.cross(Q, residual), backend.column_sums(residual**2))


@compiled
def _turned(backend: Backend, rows: Rows, frame: Frame, inverse: Array, theta: Array) -> Gram:
    return backend.fold(_block_turned, rows, frame, inverse, theta)


def _block_triangle(backend: Backend, block: Rows, frame: Frame, turn: Array) -> Array:
    columns = backend.design(block, frame, backend.xp.float64)
    return reduced(backend, columns if turn is None else columns @ turn, 1 + block.p)


def _stack(backend: Backend, first: Array, second: Array) -> Array:
    return reduced(backend, backend.xp.concat([first, second]), first.shape[0] - 1)


@compiled
def _householder(backend: Backend, rows: Rows, frame: Frame, turn: Array) -> Array:
    return backend.fold(
        _block_triangle, rows, frame, turn, merge=functools.partial(_stack, backend)
    )


def _from_triangle(rows: Rows, frame: Frame, upper: Array) -> Digest:
    """The constant comes first in Z, so the first row holds the means and the rest is centred."""
    pivot, scaled = float(upper[0, 0]), upper[:, 1:] / upper[0, 0]
    weight = pivot * pivot
    if frame.units is not None:
        scaled = scaled / np.concat(frame.units[:2], axis=1)
        weight /= frame.units.weight.item()
    mean = doubled.two_sum(np.concat(frame[:2], axis=1), scaled[:1])
    return Digest(float(rows.n) if rows.weights is None else weight, mean, scaled[1:])
