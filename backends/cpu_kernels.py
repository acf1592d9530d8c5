"""numba versions of the NumPy backend's hot primitives. `cpu_launch.py` prepares their arguments.

Every array has one batch axis, of length 1 where the members share it. X comes as its first entry
and its three strides in bytes, so that one compiled kernel serves every layout.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from linreg.backends.emitter import LANES, VECTOR_BYTES
from linreg.backends.simd import (
    STRIP,
    add_multiples,
    dots,
    outer_products,
    pointer,
    prefetch,
    scale_row,
    shift_columns,
    shift_row,
)

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_LINE = 64
_FLUSH = 32
_add_one, _add_two, _add_three = (outer_products(STRIP, vectors) for vectors in (1, 2, 3))
_add_tall = outer_products(2 * STRIP, 1)  # four sums alone would leave the multipliers waiting


def kernel(*flags: str) -> Callable[[Kernel], Kernel]:
    # No flag lets LLVM assume finite values: a NaN in the data must reach the result.
    options = {"nogil": True, "cache": True, "error_model": "numpy", "fastmath": set(flags)}
    return cast("Callable[[Kernel], Kernel]", numba.njit(**options))


@kernel()
def _multiply(tile: Any, count: int, width: int, total: Any, X: Any, ahead: Any) -> None:
    """Add the upper triangle of tileᵀ·tile to `total`, and fetch the next tile meanwhile.

    That lies in `runs` stretches of `length` bytes, `step` apart, from `address` in X on.
    """
    address, length, step, runs = ahead
    lanes = VECTOR_BYTES // tile.itemsize
    blocks = max(1, (width // STRIP + 1) * (width // (3 * lanes) + 1) // 2)
    lines, offset, j = runs * length // _LINE // blocks + 1, 0, 0
    while j < width:
        vectors = min(3, (width - j + lanes - 1) // lanes)
        i, end = 0, min(width, j + vectors * lanes)
        while i < end:
            for _ in range(lines):
                prefetch(X, address + offset)
                offset += _LINE
                if offset >= length:
                    address, offset = address + step, 0
            below = max(0, i - j) // lanes
            if vectors - below == 3:
                _add_three(tile, count, i, j, total)
            elif vectors - below == 2:
                _add_two(tile, count, i, j + below * lanes, total)
            elif i + STRIP < end:
                _add_tall(tile, count, i, j + below * lanes, total)
                i += STRIP
            else:
                _add_one(tile, count, i, j + below * lanes, total)
            i += STRIP
        j += vectors * lanes


@kernel()
def gram(
    X: Any, strides: tuple[int, int, int], Y: Any, weights: Any, x_shift: Any, y_shift: Any,
    constant: float, first: int, start: int, stop: int, tile: Any, total: Any, out: Any,
) -> None:  # fmt: skip
    """Write ZᵀZ over rows start:stop into `out` (width, width, members), from member `first`.

    Z = √weights · [constant, X − x_shift, Y − y_shift] is made in `tile`, which has a spare row.
    """
    p, k, height = x_shift.shape[1], Y.shape[2], tile.shape[0] - 1
    width, (member_step, row_step, column_step) = 1 + p + k, strides
    shift, roots = np.zeros(p + LANES), np.empty(height)
    for member in range(out.shape[2]):
        at = first + member
        y, w = np.uint64(min(at, len(Y) - 1)), np.uint64(min(at, len(weights) - 1))
        own_x, own_y = np.uint64(min(at, len(x_shift) - 1)), np.uint64(min(at, len(y_shift) - 1))
        for c in range(p):
            shift[c] = x_shift[own_x, c]
        for top in range(start, stop, height):
            count, base = min(height, stop - top), np.uint64(top)
            place, packed = at * member_step + top * row_step, 0
            if column_step != X.itemsize and row_step == X.itemsize:
                packed = count - count % LANES
                for r in range(0, packed, LANES):
                    shift_columns(pointer(X, place + r * row_step), column_step, p, r, shift, tile)
            for r in range(count):
                if column_step == X.itemsize:
                    shift_row(pointer(X, place + r * row_step), p, r, shift, tile)
                elif r >= packed:
                    for c in range(p):
                        value = pointer(X, place + r * row_step + c * column_step)[0]
                        tile[r, 1 + c] = value - shift[c]
                tile[r, 0] = constant
                tile[r, np.uint64(1 + p)] = Y[y, base + np.uint64(r), 0] - y_shift[own_y, 0]
            if k > 1:
                for r in range(count):
                    for c in range(k):
                        value = Y[y, base + np.uint64(r), c]
                        tile[r, np.uint64(1 + p + c)] = value - y_shift[own_y, c]
            if weights.shape[1]:
                for r in range(count):
                    roots[r] = np.sqrt(weights[w, base + np.uint64(r)])
                for r in range(count):
                    scale_row(roots[r], width, r, tile)
            after = place + count * row_step
            if 0 < column_step <= row_step:
                ahead = (after, count * p * X.itemsize, 0, 1)
            else:
                ahead = (after, count * X.itemsize, column_step, p)
            _multiply(tile, count, width, total, X, ahead)
            # Emptying `total` now and then keeps every running sum short, and so its rounding.
            if top + height >= stop or (top - start) // height % _FLUSH == _FLUSH - 1:
                earlier = top - start >= _FLUSH * height
                for i in range(width):
                    for j in range(i, width):
                        value = total[i, j] + (out[i, j, member] if earlier else 0.0)
                        out[i, j, member], total[i, j] = value, 0.0
                        if top + height >= stop:
                            out[j, i, member] = value


@kernel("contract")
def inverse_root(matrix: Any, root: Any) -> None:
    """`Backend.inverse_root` on (order, order, members), a whole vector of members at a time."""
    order, _, members = matrix.shape
    upper = np.empty((order, order, members))
    for j in range(order):
        for i in range(j + 1):
            for m in range(members):
                upper[i, j, m] = matrix[i, j, m]
            for c in range(i):
                for m in range(members):
                    upper[i, j, m] -= upper[c, i, m] * upper[c, j, m]
            if i < j:
                for m in range(members):
                    upper[i, j, m] *= root[i, i, m]
        for m in range(members):
            root[j, j, m] = 0.0 if matrix[j, j, m] == 0 else 1 / np.sqrt(upper[j, j, m])
        for i in range(j):
            for c in range(i, j):
                for m in range(members):
                    root[i, j, m] -= root[i, c, m] * upper[c, j, m] * root[j, j, m]


@kernel()
def _gradient_by_rows(
    X: Any, place: int, step: int, shift: Any, slopes: Any, residual: Any, weights: Any, zr: Any
) -> None:
    """Take X·slopes from `residual`, and add Xᵀ·weights·residual to `zr`.

    For X stored row by row, `step` bytes apart: four rows at a time, used twice while in cache.
    """
    last, weighted, ahead = len(residual) - 1, len(weights) > 0, max(4096, 4 * step)
    for top in range(0, last + 1, 4):
        i0, i1, i2, i3 = top, min(top + 1, last), min(top + 2, last), min(top + 3, last)
        w0, w1, w2, w3 = 1.0, 1.0 * (i1 > i0), 1.0 * (i2 > i1), 1.0 * (i3 > i2)
        if weighted:
            w0, w1, w2, w3 = weights[i0] * w0, weights[i1] * w1, weights[i2] * w2, weights[i3] * w3
            if w0 == 0 and w1 == 0 and w2 == 0 and w3 == 0:
                continue
            # A row of weight zero may hold NaN, so a row that counts stands in for it.
            stand_in = i0 if w0 != 0 else i1 if w1 != 0 else i2 if w2 != 0 else i3
            i0, i1 = i0 if w0 != 0 else stand_in, i1 if w1 != 0 else stand_in
            i2, i3 = i2 if w2 != 0 else stand_in, i3 if w3 != 0 else stand_in
        rows = place + i0 * step, place + i1 * step, place + i2 * step, place + i3 * step
        f0, f1, f2, f3 = dots(X, rows, shift, ahead, slopes)
        r0, r1, r2, r3 = residual[i0] - f0, residual[i1] - f1, residual[i2] - f2, residual[i3] - f3
        residual[i0], residual[i1], residual[i2], residual[i3] = r0, r1, r2, r3
        add_multiples(X, rows, shift, ahead, zr, (w0 * r0, w1 * r1, w2 * r2, w3 * r3))


@kernel()
def _four(values: Any, first: int, last: int, beyond: float) -> tuple[float, float, float, float]:
    """values[first : first + 4], with `beyond` for those past `last`."""
    return (
        values[first],
        values[first + 1] if first + 1 <= last else beyond,
        values[first + 2] if first + 2 <= last else beyond,
        values[first + 3] if first + 3 <= last else beyond,
    )


@kernel()
def _gradient_by_columns(
    X: Any, place: int, step: int, shift: Any, slopes: Any, residual: Any, weights: Any, zr: Any
) -> None:
    """The same for X stored column by column. The band of rows stays in cache for both reads."""
    last, ahead = len(slopes) - 1, len(residual) * X.itemsize

    def columns(j: int) -> tuple[int, int, int, int]:
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        return place + j * step, place + j1 * step, place + j2 * step, place + j3 * step

    for j in range(0, last + 1, 4):
        t0, t1, t2, t3 = _four(slopes, j, last, 0.0)
        origins = _four(shift, j, last, shift[last])
        add_multiples(X, columns(j), origins, ahead, residual, (-t0, -t1, -t2, -t3))
    pull = residual.copy() if len(weights) else residual
    for i in range(len(weights)):
        pull[i] = weights[i] * residual[i] if weights[i] != 0 else 0.0
    for j in range(0, last + 1, 4):
        products = dots(X, columns(j), _four(shift, j, last, shift[last]), ahead, pull)
        for c in range(min(4, last + 1 - j)):
            zr[j + c] += products[c]


@kernel("reassoc")
def _sums(residual: Any, weights: Any) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(len(residual)):
        weight = weights[i] if len(weights) else 1.0
        value = residual[i] if weight != 0 else 0.0
        total += weight * value
        squares += weight * value * value
    return total, squares


@kernel()
def gradient(
    X: Any, strides: tuple[int, int, int], Y: Any, weights: Any, x_shift: Any, y_shift: Any,
    constant: float, first: int, start: int, stop: int, theta: Any, out: Any,
) -> None:  # fmt: skip
    """Add Zᵀr, then rᵀr, over rows start:stop to `out` (members, k, q + 1).

    `theta` is (members, k, q). Y without columns stands for zeros. X's rows or columns are dense.
    """
    p, (member_step, row_step, column_step) = x_shift.shape[1], strides
    height = max(64, min(2048, 2**14 // p // 8 * 8))
    buffer = np.empty(height)
    for member in range(out.shape[0]):
        at = first + member
        y, shift = min(at, len(Y) - 1), x_shift[min(at, len(x_shift) - 1)]
        for top in range(start, stop, height):
            residual, place = buffer[: min(height, stop - top)], at * member_step + top * row_step
            w = weights[min(at, len(weights) - 1), top : top + len(residual)]
            for target in range(out.shape[1]):
                coefficients, sums = theta[min(at, len(theta) - 1), target], out[member, target]
                level = constant * coefficients[0]
                origin = y_shift[min(at, len(y_shift) - 1), min(target, y_shift.shape[1] - 1)]
                for i in range(len(residual)):
                    value = Y[y, np.uint64(top + i), target] - origin if Y.shape[2] else 0.0
                    residual[i] = value - level
                rest = (shift, coefficients[1:], residual, w, sums[1 : 1 + p])
                if column_step == X.itemsize and (p > 1 or row_step != X.itemsize):
                    _gradient_by_rows(X, place, row_step, *rest)
                else:
                    _gradient_by_columns(X, place, column_step, *rest)
                total, squares = _sums(residual, w)
                sums[0] += constant * total
                sums[1 + p] += squares


@kernel("contract")
def scatter_rows(values: Any, targets: Any, factors: Any, out: Any) -> None:
    for row in range(len(values)):
        for copy in range(targets.shape[1]):
            target, factor = np.uint64(targets[row, copy]), factors[row, copy]
            for c in range(values.shape[1]):
                out[target, c] += factor * values[row, c]


@kernel("contract")
def sparse_gradient(
    values: Any, columns: Any, starts: Any, slopes: Any, residual: Any, weights: Any, zr: Any
) -> None:
    """`_gradient_by_rows` for rows of a CSR matrix, which begin at `starts`."""
    for row in range(len(residual)):
        begin, end, fitted = np.uint64(starts[row]), np.uint64(starts[row + 1]), 0.0
        for entry in range(begin, end):
            fitted += values[entry] * slopes[np.uint64(columns[entry])]
        residual[row] -= fitted
        pull = residual[row] * weights[row] if len(weights) else residual[row]
        for entry in range(begin, end):
            zr[np.uint64(columns[entry])] += values[entry] * pull
