"""What a pass computes on one block of rows, in plain array-API operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from linreg.backends.rows import Extents, Frame, Gradient, Gram, Rows
from linreg.backends.trees import Array

if TYPE_CHECKING:
    from linreg.backends.base import Backend


def shifted(backend: Backend, values: Array, shift: Array, unit: Array = None) -> Array:
    """(values − shift) · unit in float64. Scaling comes first, so nothing overflows."""
    values = backend.double(values)
    if shift is None:
        return values
    return values - shift if unit is None else values * unit - shift * unit


def framed(backend: Backend, block: Rows, frame: Frame) -> Rows:
    """The block in the frame's origin and units, with rows of weight zero blanked."""
    xp = backend.xp
    x_unit, y_unit, weight_unit = frame.units or (None, None, None)
    X = shifted(backend, block.X, frame.x_shift, x_unit)
    Y = None if block.Y is None else shifted(backend, block.Y, frame.y_shift, y_unit)
    if block.weights is None:
        return Rows(X, Y, None, block.tags)
    weights = backend.double(block.weights)
    absent = weights == 0
    return Rows(
        xp.where(absent, 0.0, X),
        None if Y is None else xp.where(absent, 0.0, Y),
        weights if weight_unit is None else weights * weight_unit,
        block.tags,
    )


def design(backend: Backend, block: Rows, frame: Frame, dtype: Any) -> Array:
    """√weights · [Z, Y], of shape (..., rows, q + k)."""
    xp = backend.xp
    X, Y, weights, _ = framed(backend, block, frame)
    constant = backend.zeros((*X.shape[:-1], 1)) + frame.constant
    columns = backend.join([constant, X] if Y is None else [constant, X, Y], axis=-1)
    weighted = columns if weights is None else columns * xp.sqrt(weights)
    return xp.astype(weighted, dtype, copy=False)


def gram(backend: Backend, block: Rows, frame: Frame, *, single: bool) -> Gram:
    xp, q = backend.xp, 1 + block.p
    columns = backend.design(block, frame, xp.float32 if single else xp.float64)
    if block.k <= q:
        return split_gram(backend, backend.double(backend.cross(columns, columns)), q)
    # With many targets, YᵀY would cost more than all the rest.
    Z, Y = columns[..., :q], columns[..., q:]
    parts = backend.cross(Z, Z), backend.cross(Z, Y), backend.column_squares(Y)
    return Gram(*map(backend.double, parts))


def split_gram(backend: Backend, products: Array, q: int) -> Gram:
    squares = backend.diagonal(products[..., q:, q:])
    return Gram(products[..., :q, :q], products[..., :q, q:], squares.mT)


def column_moments(backend: Backend, block: Rows, frame: Frame) -> tuple[Array, Array]:
    columns = backend.design(block, frame, backend.xp.float64)
    return (columns[..., :1].mT @ columns).mT, backend.column_squares(columns).mT


def gradient(backend: Backend, block: Rows, frame: Frame, theta: Array) -> Gradient:
    X, Y, weights, _ = framed(backend, block, frame)
    fitted = X @ theta[..., 1:, :] + frame.constant * theta[..., :1, :]
    residual = -fitted if Y is None else Y - fitted
    weighted = residual if weights is None else residual * weights
    # Not X.mT @ weighted, for which JAX and CuPy's batches copy X.
    slopes = (weighted.mT @ X).mT
    return Gradient(
        backend.join([frame.constant * backend.column_sums(weighted), slopes], axis=-2),
        backend.column_sums(weighted * residual),
    )


def extents(backend: Backend, block: Rows, frame: Frame) -> Extents:
    xp = backend.xp
    weights = None if block.weights is None else backend.double(block.weights)

    def farthest(values: Array, shift: Array) -> Array:
        distance = xp.abs(backend.double(values) / 2 - shift / 2)  # halved, so as not to overflow
        if weights is not None:
            distance = xp.where(weights == 0, 0.0, distance)
        return backend.column_maxima(xp.where(xp.isnan(distance), xp.inf, distance))

    x, y = farthest(block.X, frame.x_shift), farthest(block.Y, frame.y_shift)
    if weights is None:
        return Extents(x, y, xp.ones_like(x[..., :1]))
    heaviest = backend.column_maxima(xp.where(weights >= 0, weights, xp.inf))
    return Extents(x, y, heaviest + xp.zeros_like(x[..., :1]))
