"""numba versions of the NumPy backend's hot primitives. `cpu_launch.py` prepares their arguments.

Every array has one batch axis, of length 1 where the members share it.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from linreg.backends.simd import STRIP, VECTOR_BYTES, outer_products, prefetch

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_LINE = 64
_add_one, _add_two, _add_three = (outer_products(vectors) for vectors in (1, 2, 3))


def _kernel(*flags: str) -> Callable[[Kernel], Kernel]:
    # No flag lets LLVM assume finite values: a NaN in the data must reach the result.
    options = {"nogil": True, "cache": True, "error_model": "numpy", "fastmath": set(flags)}
    return cast("Callable[[Kernel], Kernel]", numba.njit(**options))


@_kernel()
def gram(
    X: Any, Y: Any, weights: Any, x_shift: Any, y_shift: Any, constant: float,
    first: int, start: int, stop: int, tile: Any, total: Any, out: Any,
) -> None:  # fmt: skip
    """Write ZᵀZ over rows start:stop into `out` (width, width, members), from member `first`.

    Z = √weights · [constant, X − x_shift, Y − y_shift] is made one `tile` at a time.
    """
    p, k = X.shape[2], Y.shape[2]
    width = 1 + p + k
    lanes = VECTOR_BYTES // tile.itemsize
    by_rows = X.strides[2] <= X.strides[1]
    height = tile.shape[0]
    blocks = max(1, (width // STRIP + 1) * (width // (3 * lanes) + 1) // 2)
    lines = height * p * X.itemsize // _LINE // blocks + 1
    for member in range(out.shape[2]):
        at = first + member
        x, y, w = X[min(at, len(X) - 1)], Y[min(at, len(Y) - 1)], weights[min(at, len(weights) - 1)]
        cx, cy = x_shift[min(at, len(x_shift) - 1)], y_shift[min(at, len(y_shift) - 1)]
        total[:] = 0.0
        for top in range(start, stop, height):
            count = min(height, stop - top)
            base = np.uint64(top)
            if by_rows and p >= 8:
                for r in range(count):
                    for c in range(p):
                        tile[r, 1 + c] = x[base + np.uint64(r), c] - cx[c]
            else:
                for c in range(p):
                    for r in range(count):
                        tile[r, 1 + c] = x[base + np.uint64(r), c] - cx[c]
            for c in range(k):
                for r in range(count):
                    tile[r, np.uint64(1 + p + c)] = y[base + np.uint64(r), c] - cy[c]
            for r in range(count):
                tile[r, 0] = constant
            if len(w):
                for r in range(count):
                    root = np.sqrt(np.float64(w[top + r]))
                    for c in range(width):
                        tile[r, c] = 0.0 if root == 0 else tile[r, c] * root

            # The next tile is fetched while this one is multiplied.
            ahead = np.intp(x.ctypes.data) + (top + count) * x.strides[0]
            j = 0
            while j < width:
                vectors = min(3, (width - j + lanes - 1) // lanes)
                for i in range(0, min(width, j + vectors * lanes), STRIP):
                    if by_rows:
                        for _ in range(lines):
                            prefetch(ahead)
                            ahead += _LINE
                    below = max(0, i - j) // lanes
                    if vectors - below == 3:
                        _add_three(tile, count, i, j, total)
                    elif vectors - below == 2:
                        _add_two(tile, count, i, j + below * lanes, total)
                    else:
                        _add_one(tile, count, i, j + below * lanes, total)
                j += vectors * lanes
        for i in range(width):
            for j in range(i, width):
                out[i, j, member] = out[j, i, member] = total[i, j]


@_kernel()
def _minus(value: Any, shift: float) -> Any:
    """Compiled on its own, so that callers that reorder their sums cannot take it apart."""
    return value - shift


@_kernel("reassoc", "contract")
def _gradient_by_rows(
    x: Any, y: Any, w: Any, cx: Any, level: float, slopes: Any, start: int, stop: int, zr: Any
) -> tuple[float, float]:
    """For X stored row by row: four rows at a time, used twice while they are in cache."""
    p, last = x.shape[1], stop - 1
    total = squares = 0.0
    for top in range(start, stop, 4):
        i0, i1, i2, i3 = top, min(top + 1, last), min(top + 2, last), min(top + 3, last)
        w0, w1, w2, w3 = 1.0, 1.0 * (i1 > i0), 1.0 * (i2 > i1), 1.0 * (i3 > i2)
        if len(w):
            w0, w1, w2, w3 = w[i0] * w0, w[i1] * w1, w[i2] * w2, w[i3] * w3
            # A row of weight zero may hold NaN, so a row that counts stands in for it.
            stand_in = i0 if w0 != 0 else i1 if w1 != 0 else i2 if w2 != 0 else i3
            if w0 == 0 and w1 == 0 and w2 == 0 and w3 == 0:
                continue
            i0, i1 = i0 if w0 != 0 else stand_in, i1 if w1 != 0 else stand_in
            i2, i3 = i2 if w2 != 0 else stand_in, i3 if w3 != 0 else stand_in
        a, b, c, d = np.uint64(i0), np.uint64(i1), np.uint64(i2), np.uint64(i3)
        f0 = f1 = f2 = f3 = 0.0
        for j in range(p):
            f0 += _minus(x[a, j], cx[j]) * slopes[j]
            f1 += _minus(x[b, j], cx[j]) * slopes[j]
            f2 += _minus(x[c, j], cx[j]) * slopes[j]
            f3 += _minus(x[d, j], cx[j]) * slopes[j]
        r0, r1, r2, r3 = -level - f0, -level - f1, -level - f2, -level - f3
        ahead = np.intp(x.ctypes.data) + top * x.strides[0] + max(4096, 8 * x.strides[0])
        for offset in range(0, 4 * p * x.itemsize, _LINE):
            prefetch(ahead + offset)
        if len(y):
            r0, r1 = r0 + y[i0 - start], r1 + y[i1 - start]
            r2, r3 = r2 + y[i2 - start], r3 + y[i3 - start]
        s0, s1, s2, s3 = w0 * r0, w1 * r1, w2 * r2, w3 * r3
        total += s0 + s1 + s2 + s3
        squares += s0 * r0 + s1 * r1 + s2 * r2 + s3 * r3
        for j in range(p):
            zr[j] += (
                _minus(x[a, j], cx[j]) * s0
                + _minus(x[b, j], cx[j]) * s1
                + _minus(x[c, j], cx[j]) * s2
                + _minus(x[d, j], cx[j]) * s3
            )
    return total, squares


@_kernel("reassoc", "contract")
def _gradient_by_columns(
    x: Any, y: Any, w: Any, cx: Any, level: float, slopes: Any, start: int, stop: int, zr: Any
) -> tuple[float, float]:
    """For X stored column by column: a band of rows that stays in cache, read twice."""
    height = max(256, 2**16 // x.shape[1])
    residual = np.empty(height)
    total = squares = 0.0
    for top in range(start, stop, height):
        count, base = min(height, stop - top), np.uint64(top)
        for i in range(count):
            residual[i] = (y[top - start + i] if len(y) else 0.0) - level
        for j in range(x.shape[1]):
            shift, slope = cx[j], slopes[j]
            for i in range(count):
                residual[i] -= _minus(x[base + np.uint64(i), j], shift) * slope
        for i in range(count):
            weight = w[top + i] if len(w) else 1.0
            plain = residual[i] if weight != 0 else 0.0
            residual[i] = weight * plain
            total += residual[i]
            squares += residual[i] * plain
        for j in range(x.shape[1]):
            shift, product = cx[j], 0.0
            for i in range(count):
                term = _minus(x[base + np.uint64(i), j], shift) * residual[i]
                product += term if residual[i] != 0 else 0.0
            zr[j] += product
    return total, squares


@_kernel()
def gradient(
    X: Any, Y: Any, weights: Any, x_shift: Any, y_shift: Any, constant: float,
    first: int, start: int, stop: int, theta: Any, out: Any,
) -> None:  # fmt: skip
    """Write Zᵀr, then rᵀr, over rows start:stop into `out` (members, k, q + 1).

    `theta` is (members, k, q). Y without columns stands for zeros.
    """
    p, count = X.shape[2], stop - start
    y = np.empty(count if Y.shape[2] else 0)
    for member in range(out.shape[0]):
        at = first + member
        x, w = X[min(at, len(X) - 1)], weights[min(at, len(weights) - 1)]
        cx, cy = x_shift[min(at, len(x_shift) - 1)], y_shift[min(at, len(y_shift) - 1)]
        for target in range(out.shape[1]):
            for i in range(len(y)):
                y[i] = Y[min(at, len(Y) - 1), start + i, target] - cy[target]
            coefficients, result = theta[min(at, len(theta) - 1), target], out[member, target]
            arguments = (x, y, w, cx, constant * coefficients[0], coefficients[1:], start, stop)
            if X.strides[2] <= X.strides[1] and p >= 8:
                total, squares = _gradient_by_rows(*arguments, result[1:])
            else:
                total, squares = _gradient_by_columns(*arguments, result[1:])
            result[0], result[1 + p] = constant * total, squares
