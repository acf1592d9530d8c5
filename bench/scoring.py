"""The scorer. It works in float64 or better, off the clock, and shares no code with any solver."""

import decimal
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
_BLOCK_ENTRIES = 1 << 20
_EXACT_ENTRIES = 4096


@dataclass(frozen=True)
class Scorer:
    """The largest error on standardised columns, relative to the largest such coefficient.

    `truth` is (..., p, k) and `deviations` (..., p). The worst problem and target counts.
    """

    truth: Floats
    deviations: Floats

    def __call__(self, coef: Any) -> float:
        found = np.asarray(coef, dtype=np.float64).reshape(self.truth.shape)
        scale = self.deviations[..., None]
        largest = np.max(np.abs(self.truth * scale), axis=-2)
        error = np.max(np.abs((found - self.truth) * scale), axis=-2)
        return float(np.max(error / np.where(largest > 0, largest, 1)))


def as_columns(y: Any, X: Any) -> Any:
    """y, or coefficients, with an axis for the targets."""
    return y[..., None] if y.ndim < X.ndim else y


def least_squares_scorer(X: Any, y: Any, weights: Any = None) -> Scorer:
    """Solve for the floats that are stored: exactly if they are few, else by Householder QR."""
    Y, p = as_columns(y, X), X.shape[-1]
    weights = np.ones(X.shape[-2]) if weights is None else np.asarray(weights, dtype=np.float64)
    factor = _triangular_factor(X, Y, weights)[..., 1:, 1:]
    deviations = np.linalg.norm(factor[..., :p], axis=-2)
    diagonal = np.abs(np.diagonal(factor[..., :p], axis1=-2, axis2=-1))
    if X.shape[-2] <= p or np.any(diagonal <= 4 * np.finfo(np.float64).eps * deviations):
        raise ValueError(
            "X has constant or dependent columns, or too few rows, so there is no single "
            "optimum to score against; drop those columns"
        )
    if X.ndim == 2 and X.size <= _EXACT_ENTRIES:
        return Scorer(_solve_exactly(X, Y, weights), deviations)
    return Scorer(np.linalg.solve(factor[..., :p, :p], factor[..., :p, p:]), deviations)


def _triangular_factor(X: Any, Y: Any, weights: Floats) -> Floats:
    """R of the weighted [1, X, Y], a block at a time. A shift keeps offsets from costing digits."""
    width = 1 + X.shape[-1] + Y.shape[-1]
    height = max(8 * width, _BLOCK_ENTRIES // width)
    typical = int(np.argmax(weights))
    shift = np.concat([X[..., [typical], :], Y[..., [typical], :]], axis=-1, dtype=np.float64)
    factor: Any = np.zeros((*X.shape[:-2], 0, width))
    for start in range(0, X.shape[-2], height):
        rows = slice(start, start + height)
        block = np.concat([X[..., rows, :], Y[..., rows, :]], axis=-1) - shift
        block = np.insert(block, 0, 1.0, axis=-1) * np.sqrt(weights[rows, None])
        factor = np.linalg.qr(np.concat([factor, block], axis=-2), mode="r")
    return np.asarray(factor)


def _solve_exactly(X: Any, Y: Any, weights: Floats) -> Floats:
    """The normal equations by elimination, with more digits than any float64 problem can lose."""
    exact = np.vectorize(lambda value: decimal.Decimal(float(value)), otypes=[object])
    width = 1 + X.shape[1]
    with decimal.localcontext(prec=120):
        rows = exact(np.column_stack([np.ones(len(X)), X, Y]))
        system = (rows[:, :width].T * exact(weights)) @ rows
        for pivot in range(width):
            row = system[pivot] / system[pivot, pivot]
            system = system - np.outer(system[:, pivot], row)
            system[pivot] = row
    return np.asarray(system[1:, width:], dtype=np.float64)
