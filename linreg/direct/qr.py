"""Tall-skinny QR: the R of each block, merged pairwise. 2nq² flops, and no copy of X.

Demmel, Grigori, Hoemmen and Langou, Communication-optimal parallel and sequential QR and LU
factorizations.
"""

import functools
from typing import Any

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.direct.factor import Factor, assess, clear_of_noise, input_noise, length, with_condition
from linreg.problem import ROUNDOFF, Problem, framed_penalty

QR_ROUNDOFF = 8 * ROUNDOFF
_DOUBTFUL = 1e-8
"""A column may be dependent if the others leave no more than this share of it."""
_LARGEST_TERM = 4


def square_triangle(backend: Backend, matrix: Array) -> Array:
    """The R of `matrix`, padded to a square if there are too few rows."""
    *batch, rows, columns = matrix.shape
    if rows < columns:
        matrix = backend.join([matrix, backend.zeros((*batch, columns - rows, columns))], axis=-2)
    return backend.qr_factor(matrix)


def stack_triangles(backend: Backend, first: Array, second: Array) -> Array:
    return backend.qr_factor(backend.join([first, second], axis=-2))


def _block_triangle(backend: Backend, block: Rows, frame: Frame, turn: Array) -> Array:
    columns = backend.design(block, frame, backend.xp.float64)
    return square_triangle(backend, columns if turn is None else columns @ turn)


@compiled
def fold_triangles(
    backend: Backend, rows: Rows, frame: Frame, turn: Array, *, of_block: Any = _block_triangle
) -> Array:
    merge, least = functools.partial(stack_triangles, backend), min(12 * rows.width, 4096)
    return backend.fold(of_block, rows, frame, turn, merge=merge, least_rows=least)


def triangle(backend: Backend, rows: Rows, frame: Frame) -> Array:
    """The R of √weights · [Z, Y]."""
    rough = fold_triangles(backend, rows, frame, None)
    return sharpened(backend, fold_triangles, rows, frame, rough)


@compiled
def _weak_columns(backend: Backend, upper: Array, *, q: int) -> tuple[Array, Array]:
    """(..., q, 1) each: those of Z that the others leave little of, and those of them not zero."""
    square = upper[..., :q, :q]
    pivots, norms = backend.xp.abs(backend.diagonal(square)), length(backend, square).mT
    return pivots <= _DOUBTFUL * norms, (pivots <= _DOUBTFUL * norms) & (norms > 0)


def _exchanged(backend: Backend, null: Array) -> Array:
    """The same null vectors, each with a 1 on the diagonal, and with no entry much larger.

    A fit by large terms that cancel would magnify their rounding. The constant is never fitted.
    """
    xp, index = backend.xp, backend.arange(null.shape[-1])

    def sizes(null: Array) -> Array:
        return xp.where(index[:, None] > 0, xp.abs(null), 0.0)

    def lopsided(null: Array) -> Array:
        largest = xp.max(sizes(null), axis=(-2, -1), keepdims=True)
        return (largest > _LARGEST_TERM) & (largest < xp.inf)

    def exchange(null: Array) -> Array:
        column = index == xp.argmax(backend.column_maxima(sizes(null)), axis=-1, keepdims=True)
        vector = null @ backend.double(column).mT
        row = backend.double(index == xp.argmax(sizes(vector), axis=-2, keepdims=True))
        vector = vector / (row @ vector)
        swapped = xp.where(column, 0.0, null - vector * (row @ null)) + vector * row
        return xp.where(lopsided(null), swapped, null)

    return backend.while_loop(lambda null: xp.any(lopsided(null)), exchange, null)


@compiled
def _remainders(backend: Backend, upper: Array, *, q: int) -> tuple[Array, Array]:
    """I + N, which takes from each nearly dependent column its fit by the others, and I − N.

    N² = 0, so each is the other's inverse.
    """
    xp, width, eye = backend.xp, upper.shape[-1], backend.eye(q)
    weak, doubtful = _weak_columns(backend, upper, q=q)
    fits = backend.solve_triangular(xp.where(weak, eye, upper[..., :q, :q]), eye)
    norms = length(backend, upper[..., :q, :q])
    norms = xp.where(norms > 0, norms, 1.0)
    null = _exchanged(backend, xp.where(doubtful.mT, fits * norms.mT / norms, 0.0))
    change = backend.eye(width, q) @ (null * (1 - eye) * norms / norms.mT) @ backend.eye(q, width)
    return backend.eye(width) + change, backend.eye(width) - change


def refolded(backend: Backend, fold: Any, rows: Rows, frame: Frame, upper: Array) -> Array:
    """The triangle from `fold(backend, rows, frame, turn)`, given a rough one.

    On repeated values, such as indicators, Householder's errors do not cancel but add up along a
    block, and can pass for an independent direction. They are relative to each column, so they do
    no harm to a column that holds only its remainder.
    """
    turn, back = _remainders(backend, upper, q=1 + rows.p)
    return backend.qr_factor(fold(backend, rows, frame, turn) @ back)


def sharpened(backend: Backend, fold: Any, rows: Rows, frame: Frame, upper: Array) -> Array:
    """`upper`, which is `refolded` if its rank is in doubt."""
    _, doubtful = _weak_columns(backend, upper, q=1 + rows.p)
    needed = backend.xp.any(doubtful, axis=-2, keepdims=True)
    redo = functools.partial(refolded, backend, fold)
    return backend.revise(needed, upper, redo, rows, frame, upper)


def penalty_roots(backend: Backend, problem: Problem, frame: Frame, like: Array) -> Array:
    """(..., q, 1): √penalty, with a 1 that pins the constant's coefficient if it is off."""
    pinned = backend.eye(like.shape[-2], 1) * (1 - frame.constant) + backend.xp.zeros_like(like)
    penalty = framed_penalty(backend, problem, frame)
    return pinned if penalty is None else pinned + backend.xp.sqrt(penalty)


def penalised(backend: Backend, problem: Problem, frame: Frame, upper: Array) -> Array:
    """The triangle of the data and the penalty together."""
    roots = penalty_roots(backend, problem, frame, upper[..., :1])
    return stack_triangles(backend, backend.eye(upper.shape[-1]) * roots, upper)


def column_norms(backend: Backend, upper: Array, constant: float) -> tuple[Array, Array]:
    """Norms and spreads of Z's columns. The first row of its triangle holds the means."""
    norms = length(backend, upper).mT
    return norms, constant * length(backend, upper[..., 1:, :]).mT + (1 - constant) * norms


def noise_levels(
    backend: Backend, problem: Problem, frame: Frame, norms: Array, with_penalty: Array
) -> Array:
    """(..., p, 1): a column's input noise, and the rounding of its own factorisation."""
    arithmetic = 2 * QR_ROUNDOFF * with_penalty[..., 1:, :]
    return input_noise(backend, problem, frame, norms) + arithmetic


@compiled
def factor_triangle(
    backend: Backend, problem: Problem, frame: Frame, upper: Array
) -> tuple[Factor, Array]:
    """The factor from the triangle of Z, and whether the columns are clearly independent."""
    xp, eye = backend.xp, backend.eye(upper.shape[-1])
    norms, spreads = column_norms(backend, upper, frame.constant)
    roots = penalty_roots(backend, problem, frame, norms)
    sizes = xp.hypot(norms, roots)
    live = backend.double(sizes != 0)
    full = stack_triangles(backend, eye * (roots + (1 - live)), upper)
    root = backend.solve_triangular(full, eye) * live
    root = xp.where(backend.eye(upper.shape[-1], 1) > 0, frame.constant * root, root)
    factor = assess(backend, root, norms, spreads, backend.column_sums(live) - 1, QR_ROUNDOFF)
    factor, centred = factor._replace(drift=xp.zeros_like(sizes)), full[..., 1:, 1:]
    clear = clear_of_noise(backend, factor, noise_levels(backend, problem, frame, norms, sizes))
    return with_condition(backend, factor, centred.mT @ centred), clear
