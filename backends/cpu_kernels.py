"""numba versions of the NumPy backend's hot primitives. `compiled.py` prepares their arguments.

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
    """Write ZᵀZ over rows start:stop into `out`, for members from `first` on.

    Z = √weights · [constant, X − x_shift, Y − y_shift] is made one `tile` at a time.
    """
    p, k = X.shape[2], Y.shape[2]
    width = 1 + p + k
    lanes = VECTOR_BYTES // tile.itemsize
    by_rows = X.strides[2] <= X.strides[1]
    height = tile.shape[0]
    blocks = max(1, (width // STRIP + 1) * (width // (3 * lanes) + 1) // 2)
    lines = height * p * X.itemsize // _LINE // blocks + 1
    for member in range(out.shape[0]):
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
                out[member, i, j] = out[member, j, i] = total[i, j]
