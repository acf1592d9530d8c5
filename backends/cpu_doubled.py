"""The numba gradient in doubled precision, on pairs high + low. Arguments are as in `cpu_kernels`.

Ogita, Rump and Oishi, Accurate sum and dot product. No kernel here may reorder its arithmetic.
"""

from typing import Any

import numpy as np

from linreg.backends.cpu_kernels import kernel
from linreg.backends.simd import fused_multiply_add, pointer

_HEIGHT = 64
"""Rows of a tile. Each has sums of its own, so that they share vector instructions."""


@kernel()
def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@kernel()
def _add_product(high: float, low: float, a: Any, b: Any) -> tuple[float, float]:
    """high + low + a·b, for pairs a and b."""
    product = a[0] * b[0]
    rest = fused_multiply_add(a[0], b[0], -product) + (a[0] * b[1] + a[1] * b[0])
    high, lost = _two_sum(high, product)
    return high, low + (lost + rest)


@kernel()
def _add_multiple(high: Any, low: Any, column: Any, shift: float, factor: Any) -> None:
    for r in range(len(column)):
        high[r], low[r] = _add_product(high[r], low[r], _two_sum(column[r], -shift), factor)


@kernel()
def _add_products(high: Any, low: Any, column: Any, shift: float, pull: Any, pull_low: Any) -> None:
    for r in range(len(column)):
        entry = _two_sum(column[r], -shift)
        high[r], low[r] = _add_product(high[r], low[r], entry, (pull[r], pull_low[r]))


@kernel()
def _add_tile(tile: Any, shift: Any, theta: Any, residual: Any, weights: Any, sums: Any) -> None:
    """Take Z·θ from `residual` (2, rows), and add Z · weights · residual to `sums` (q, 2, rows)."""
    high, low = residual[0], residual[1]
    for c in range(len(tile)):
        _add_multiple(high, low, tile[c], shift[c], (-theta[0][c], -theta[1][c]))
    for r in range(len(weights)):
        high[r], low[r] = _add_product(0.0, 0.0, _two_sum(high[r], low[r]), (weights[r], 0.0))
    for c in range(len(tile)):
        _add_products(sums[c, 0], sums[c, 1], tile[c], shift[c], high, low)


@kernel()
def gradient(
    X: Any, strides: tuple[int, int, int], Y: Any, weights: Any, x_shift: Any, y_shift: Any,
    constant: float, high: Any, low: Any, out: Any,
) -> None:  # fmt: skip
    """Write Zᵀr to `out` (members, 2, k, q). θ's parts are (members, k, q)."""
    (members, _, k, q), (member_step, row_step, column_step) = out.shape, strides
    tile, shift = np.full((q, _HEIGHT), constant), np.zeros(q)
    residual, own = np.empty((2, _HEIGHT)), np.empty(_HEIGHT)
    for at in range(members):
        n, sums = Y.shape[1], np.zeros((k, q, 2, _HEIGHT))
        y, w, t = min(at, len(Y) - 1), min(at, len(weights) - 1), min(at, len(high) - 1)
        origins = y_shift[min(at, len(y_shift) - 1), 0]
        for c in range(1, q):
            shift[c] = x_shift[min(at, len(x_shift) - 1), 0, c - 1]
        for top in range(0, n, _HEIGHT):
            for r in range(_HEIGHT):
                own[r] = 0.0 if top + r >= n else weights[w, top + r] if weights.shape[1] else 1.0
                place = at * member_step + (top + r) * row_step
                if own[r] == 0:  # such a row may hold anything
                    tile[1:, r] = 0.0
                    continue
                for c in range(q - 1):
                    tile[c + 1, r] = pointer(X, place + c * column_step)[0]
            for target in range(k):
                for r in range(_HEIGHT):
                    value = Y[y, top + r, target] if own[r] else 0.0
                    residual[0, r], residual[1, r] = _two_sum(value, -origins[target])
                _add_tile(
                    tile, shift, (high[t, target], low[t, target]), residual, own, sums[target]
                )
        for target in range(k):
            for c in range(q):
                total = 0.0, 0.0
                for r in range(_HEIGHT):
                    part = sums[target, c, 0, r], sums[target, c, 1, r]
                    total = _add_product(total[0], total[1], part, (1.0, 0.0))
                out[at, 0, target, c], out[at, 1, target, c] = _two_sum(*total)


def merge(first: Any, second: Any) -> Any:
    """The sum of two results of `gradient`."""
    two_sum = _two_sum.py_func  # type: ignore[attr-defined]
    high, lost = two_sum(first[:, 0], second[:, 0])
    return np.stack(two_sum(high, lost + (first[:, 1] + second[:, 1])), axis=1)
