"""The records that a pass over the data takes and returns.

Arrays have no batch axis, or all have one, of length B or (where members share the array) 1.
A pass sees the rows through a `Frame`, as Z = [constant, X − shift] with q = 1 + p columns.
"""

from typing import NamedTuple

from linreg.backends.trees import Array, tree_map


class Rows(NamedTuple):
    """Arrays that are aligned row by row. X may have any real dtype: blocks are converted."""

    X: Array  # (..., n, p)
    Y: Array = None  # (..., n, k); None stands for zeros in a gradient
    weights: Array = None  # (..., n, 1); a row of weight zero may hold anything
    tags: Array = None  # (..., n, t), for whatever else a block function needs per row

    @property
    def n(self) -> int:
        return self.X.shape[-2]  # type: ignore[no-any-return]

    @property
    def p(self) -> int:
        return self.X.shape[-1]  # type: ignore[no-any-return]

    @property
    def k(self) -> int:
        return 0 if self.Y is None else int(self.Y.shape[-1])

    @property
    def width(self) -> int:
        return 1 + self.p + self.k

    @property
    def batched(self) -> bool:
        return len(self.X.shape) == 3

    def between(self, start: int, stop: int) -> "Rows":
        stop = min(stop, self.n)
        return tree_map(lambda array: array[..., start:stop, :], self)


class Units(NamedTuple):
    """Powers of two that bring values of extreme size near 1, without rounding them."""

    x: Array  # (..., 1, p)
    y: Array  # (..., 1, k)
    weight: Array  # (..., 1, 1)


class Frame(NamedTuple):
    """The origin and units in which a pass reads the rows. All float64."""

    x_shift: Array  # (..., 1, p), in the data's own units
    y_shift: Array  # (..., 1, k)
    constant: float  # the value of Z's first column: 1, or 0 to switch it off
    units: Units | None = None


class Gram(NamedTuple):
    """Weighted cross-products in float64."""

    zz: Array  # (..., q, q)
    zy: Array  # (..., q, k)
    yy: Array  # (..., 1, k), the diagonal alone


class Gradient(NamedTuple):
    """Weighted sums over the residual r = Y − Zθ, in float64."""

    zr: Array  # (..., q, k)
    rr: Array  # (..., 1, k)


class Extents(NamedTuple):
    """Half the largest distance from the shift among rows that count; infinite if invalid."""

    x: Array  # (..., 1, p)
    y: Array  # (..., 1, k)
    weight: Array  # (..., 1, 1), the largest weight; infinite if any is negative
