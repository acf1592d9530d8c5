"""Sums over many tiny matrices, written out term by term.

On the CPU, XLA's products and reductions are slow along short axes. Written out, they fuse.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from linreg.backends import blocks
from linreg.backends.base import Backend
from linreg.backends.rows import Frame, Gram, Rows
from linreg.backends.trees import Array, add, member_count

ORDER = 10
"""Longer axes would take too long to compile."""
_MANY = 256
_ROWS = 32


def has_few_rows(matrices: Array) -> bool:
    return matrices.ndim == 3 and len(matrices) >= _MANY and 0 < matrices.shape[1] <= ORDER


def _each_row(matrices: Array) -> list[Array]:
    return jnp.split(matrices, matrices.shape[-2], axis=-2)


def over_rows(merge: Callable[[Array, Array], Array], matrices: Array) -> Array:
    return functools.reduce(merge, _each_row(matrices))


def matmul(left: Array, right: Array) -> Array:
    pairs = zip(_each_row(left.mT), _each_row(right), strict=True)
    return functools.reduce(jnp.add, (column.mT * row for column, row in pairs))


def suits_gram(rows: Rows, frame: Frame) -> bool:
    narrow = rows.batched and rows.k > 0 and rows.width <= ORDER + 2
    return narrow and member_count((rows, frame)) >= _MANY


def block_height(rows: Rows) -> int:
    return -(-rows.n // -(-rows.n // _ROWS))


def block_sums(backend: Backend, frame: Frame, block: Rows) -> tuple[Array, ...]:
    """The weighted sums of 1, x, y, xᵀx, xᵀy and y². Joining the columns first would copy them."""
    X, Y, weights, _ = blocks.framed(backend, block, frame)
    if weights is None:
        weights = jnp.ones_like(X[..., :1])

    def terms(weight: Array, x: Array, y: Array) -> tuple[Array, ...]:
        wx, wy = weight * x, weight * y
        return weight, wx, wy, wx.mT * x, wx.mT * y, wy * y

    weights = jnp.where(weights < 0, jnp.nan, weights)
    return functools.reduce(add, map(terms, *map(_each_row, (weights, X, Y))))


def as_gram(backend: Backend, frame: Frame, sums: tuple[Array, ...]) -> Gram:
    (weight, x, y, xx, xy, yy), one, join = sums, frame.constant, backend.join
    first, rest = join([one * weight, one * x], axis=-1), join([one * x.mT, xx], axis=-1)
    return Gram(join([first, rest], axis=-2), join([one * y, xy], axis=-2), yy)
