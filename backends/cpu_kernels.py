"""numba versions of the NumPy backend's hot primitives. `cpu_launch.py` prepares their arguments.

Every array has one batch axis, of length 1 where the members share it. X comes as its first entry
and its three strides in bytes, so that one compiled kernel serves every layout. The shifts are
(members, 1, columns).
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from linreg.backends.emitter import LANES, VECTOR_BYTES
from linreg.backends.simd import (
    STRIP,
    TILE_ROWS,
    add_multiples,
    dots,
    outer_products,
    pointer,
    prefetch,
    scale_rows,
    shift_columns,
    shift_rows,
)

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_LINE = 64
_FLUSH = 32
_MEMBERS = 136
_add_one, _add_two, _add_three = (outer_products(STRIP, vectors) for vectors in (1, 2, 3))
_add_tall = outer_products(2 * STRIP, 1)  # four sums alone would leave the multipliers waiting


def kernel(*flags: str) -> Callable[[Kernel], Kernel]:
    # No flag lets LLVM assume finite values: a NaN in the data must reach the result.
    options = {"nogil": True, "cache": True, "error_model": "numpy", "fastmath": set(flags)}
    return cast("Callable[[Kernel], Kernel]", numba.njit(**options))


@kernel()
def _register_blocks(width: int, itemsize: int) -> Any:
    """Rows of (i, j, vectors) that cover an upper triangle. 0 vectors is one, twice as tall."""
    blocks, j, lanes = [], 0, VECTOR_BYTES // itemsize
    while j < width:
        # Any narrow strip of columns comes first, where the triangle is shortest.
        vectors = 1 + (width - j - 1) // lanes % 3
        i, end = 0, min(width, j + vectors * lanes)
        while i < end:
            below = max(0, i - j) // lanes
            tall = vectors - below == 1 and i + STRIP < end
            blocks.append((i, j + below * lanes, vectors - below - tall))
            i += STRIP * (1 + tall)
        j += vectors * lanes
    return np.array(blocks)


@kernel()
def gram(
    X: Any, strides: tuple[int, int, int], Y: Any, weights: Any, x_shift: Any, y_shift: Any,
    constant: float, tile: Any, total: Any, out: Any,
) -> None:  # fmt: skip
    """Write ZᵀZ into `out` (width, width, members).

    Z = √weights · [constant, X − x_shift, Y − y_shift] is made in `tile`, with the constant last.
    """
    p, (_, n, k), height = x_shift.shape[2], Y.shape, TILE_ROWS
    width, (member_step, row_step, column_step) = 1 + p + k, strides
    lanes, roots = np.uint64(VECTOR_BYTES // tile.itemsize), np.empty(height)
    blocks = _register_blocks(width, tile.itemsize)
    pace = min(_LINE, -(-p * X.itemsize // len(blocks)))
    gap = 0 if 0 <= column_step <= row_step else column_step - height * X.itemsize

    def put(row: int, column: int, value: float) -> None:
        tile[np.uint64(column) // lanes, np.uint64(row), np.uint64(column) % lanes] = value

    for at in range(out.shape[2]):
        y, w = np.uint64(min(at, len(Y) - 1)), np.uint64(min(at, len(weights) - 1))
        shift, own_y = x_shift[min(at, len(x_shift) - 1), 0], np.uint64(min(at, len(y_shift) - 1))
        for top in range(0, n, height):
            count, base = min(height, n - top), np.uint64(top)
            place, filled = at * member_step + top * row_step, 0
            if column_step == X.itemsize:
                filled = count
                shift_rows(pointer(X, place), row_step, p, filled, shift, tile)
            elif row_step == X.itemsize:
                filled = count - count % LANES
                shift_columns(pointer(X, place), column_step, p, filled, shift, tile)
            for r in range(filled, count):
                for c in range(p):
                    put(r, c, pointer(X, place + r * row_step + c * column_step)[0] - shift[c])
            for c in range(k):
                origin = y_shift[own_y, 0, c]
                for r in range(count):
                    put(r, p + c, Y[y, base + np.uint64(r), c] - origin)
            for r in range(count):
                put(r, p + k, constant)
            if weights.shape[1]:
                for r in range(count):
                    roots[r] = np.sqrt(weights[w, base + np.uint64(r)])
                scale_rows(roots, width, count, tile)
            for offset in range(0, count * k * 8, _LINE):
                prefetch(Y, y * Y.strides[0] + (top + height) * k * 8 + offset)
            after = pointer(X, place + height * row_step)
            for block in range(len(blocks)):
                i, j, vectors = blocks[block, 0], blocks[block, 1], blocks[block, 2]
                rest = (count, i, j, total, after, block * count * pace, pace, gap)
                if vectors == 3:
                    _add_three(tile, *rest)
                elif vectors == 2:
                    _add_two(tile, *rest)
                elif vectors == 1:
                    _add_one(tile, *rest)
                else:
                    _add_tall(tile, *rest)
            # Emptying `total` now and then keeps every running sum short, and so its rounding.
            if top + height >= n or top // height % _FLUSH == _FLUSH - 1:
                earlier = top >= _FLUSH * height
                for i in range(width):
                    for j in range(i, width):
                        a = np.uint64(i + 1 if i + 1 < width else 0)
                        b = np.uint64(j + 1 if j + 1 < width else 0)
                        value = total[i, j] + (out[a, b, at] if earlier else 0.0)
                        out[a, b, at], total[i, j] = value, 0.0
                        if top + height >= n:
                            out[b, a, at] = value


@kernel("contract")
def inverse_root(matrix: Any, root: Any) -> None:
    """`Backend.inverse_root` on (order, order, members), for a cacheful of members at a time."""
    order, _, members = matrix.shape
    most = min(members, _MEMBERS)
    upper, inverse = np.empty((order, order, most)), np.empty((order, order, most))
    for first in range(0, members, most):
        count, base = min(most, members - first), np.uint64(first)
        for j in range(order):
            for i in range(j + 1):
                for m in range(count):
                    upper[i, j, m] = matrix[i, j, base + np.uint64(m)]
                for c in range(i):
                    for m in range(count):
                        upper[i, j, m] -= upper[c, i, m] * upper[c, j, m]
                if i < j:
                    for m in range(count):
                        upper[i, j, m] *= inverse[i, i, m]
            for m in range(count):
                empty = matrix[j, j, base + np.uint64(m)] == 0
                inverse[j, j, m] = 0.0 if empty else 1 / np.sqrt(upper[j, j, m])
            for i in range(j):
                inverse[i, j, :] = 0.0
                for c in range(i, j):
                    for m in range(count):
                        inverse[i, j, m] -= inverse[i, c, m] * upper[c, j, m] * inverse[j, j, m]
            for i in range(order):
                for m in range(count):
                    root[i, j, base + np.uint64(m)] = inverse[i, j, m] if i <= j else 0.0


@kernel()
def _gradient_by_rows(
    X: Any, place: int, step: int, shift: Any, slopes: Any, residual: Any, weights: Any, zr: Any
) -> None:
    """Take X·slopes from `residual`, and add Xᵀ·weights·residual to `zr`.

    For X stored row by row, `step` bytes apart: four rows at a time, used twice while in cache.
    They come from the four quarters, since the memory serves several streams faster than one.
    """
    count, weighted, ahead = len(residual), len(weights) > 0, 2048
    quarter = (count + 3) // 4
    for i0 in range(quarter):
        i1, i2, i3 = i0 + quarter, i0 + 2 * quarter, i0 + 3 * quarter
        w0, w1, w2, w3 = 1.0, 1.0 * (i1 < count), 1.0 * (i2 < count), 1.0 * (i3 < count)
        i1, i2, i3 = i1 if w1 else i0, i2 if w2 else i0, i3 if w3 else i0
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
    """The same for X stored column by column. The band of rows stays in cache for both reads.

    The second runs backwards, from the freshest columns, and meanwhile fetches the next band.
    """
    last, band = len(slopes) - 1, len(residual) * X.itemsize

    def columns(j: int) -> tuple[int, int, int, int]:
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        return place + j * step, place + j1 * step, place + j2 * step, place + j3 * step

    for j in range(0, last + 1, 4):
        t0, t1, t2, t3 = _four(slopes, j, last, 0.0)
        origins = _four(shift, j, last, shift[last])
        add_multiples(X, columns(j), origins, 1024, residual, (-t0, -t1, -t2, -t3))
    pull = residual.copy() if len(weights) else residual
    for i in range(len(weights)):
        pull[i] = weights[i] * residual[i] if weights[i] != 0 else 0.0
    for j in range(last - last % 4, -1, -4):
        products = dots(X, columns(j), _four(shift, j, last, shift[last]), band, pull)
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
    constant: float, theta: Any, out: Any,
) -> None:  # fmt: skip
    """Add Zᵀr, then rᵀr, to `out` (members, k, q + 1).

    `theta` is (members, k, q). Y without columns stands for zeros. X's rows or columns are dense.
    """
    n, p, (member_step, row_step, column_step) = Y.shape[1], x_shift.shape[2], strides
    by_rows = column_step == X.itemsize and (p > 1 or row_step != X.itemsize)
    read_once = by_rows and out.shape[1] == 1  # or else a band of rows must stay in cache
    cached = 2**14 if by_rows else 2**18  # short runs of a column are slow to fetch
    height = 2048 if read_once else max(64, min(2048, cached // p // 8 * 8))
    buffer = np.empty(height)
    for at in range(out.shape[0]):
        y, shift = min(at, len(Y) - 1), x_shift[min(at, len(x_shift) - 1), 0]
        for top in range(0, n, height):
            residual, place = buffer[: min(height, n - top)], at * member_step + top * row_step
            w = weights[min(at, len(weights) - 1), top : top + len(residual)]
            for target in range(out.shape[1]):
                coefficients, sums = theta[min(at, len(theta) - 1), target], out[at, target]
                level = constant * coefficients[0]
                origin = y_shift[min(at, len(y_shift) - 1), 0, min(target, y_shift.shape[2] - 1)]
                for i in range(len(residual)):
                    value = Y[y, np.uint64(top + i), target] - origin if Y.shape[2] else 0.0
                    residual[i] = value - level
                rest = (shift, coefficients[1:], residual, w, sums[1 : 1 + p])
                if by_rows:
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
