"""The interface that algorithms are written against, with a portable version of each primitive.

It adds the passes over the data to `Device` and `Algebra`. Algorithms reach the rows through these
alone. As it stands, it serves any eager array-API library. Subclasses tune primitives.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

from linreg.backends import blocks
from linreg.backends.algebra import Algebra
from linreg.backends.device import Function
from linreg.backends.rows import Extents, Frame, Gradient, Gram, Rows
from linreg.backends.trees import Array, T, add, merge_pairwise, tree_map


def compiled(function: Function) -> Function:
    """Compile `function(backend, *arrays, **constants)` where the backend has a compiler."""

    @functools.wraps(function)
    def call(backend: "Backend", *arrays: Any, **constants: Any) -> Any:
        return backend.call(function, arrays, constants)

    return cast("Function", call)


class Backend(Algebra):
    is_sparse = False
    block_bytes = 2**20
    """A pass converts this much of the data at a time."""
    batch_bytes = 2**20
    """A batch is solved in parts whose q × q matrices take about this much."""

    def block_rows(self, rows: Rows) -> int:
        """Enough rows to fill a block, and to outweigh the q × q result of one."""
        return max(self.block_bytes // (8 * rows.width), min(4 * (1 + rows.p), 8192))

    def fold(
        self,
        function: Callable[..., T],
        rows: Rows,
        *arguments: Any,
        merge: Callable[[T, T], T] = add,
        least_rows: int = 1,
    ) -> T:
        """Merge `function(backend, block, *arguments)` over blocks of rows.

        The result's shape must not depend on the block's length. In a batch, every argument
        that is an array, and every result, leads with the batch axis.
        """
        height = max(self.block_rows(rows), least_rows)
        if rows.n <= height and not rows.batched:
            return function(self, rows, *arguments)

        def over_rows(rows: Rows, *arguments: Any) -> T:
            if rows.n <= height:
                return function(self, rows, *arguments)

            def run(starts: range) -> T:
                parts = (function(self, rows.between(s, s + height), *arguments) for s in starts)
                return merge_pairwise(merge, parts)

            starts = range(0, rows.n, height)
            step = min(16, max(1, len(starts) // 8))
            spans = [starts[first : first + step] for first in range(0, len(starts), step)]
            return self.run_tasks(run, spans, lambda parts: merge_pairwise(merge, parts))

        if not rows.batched:
            return over_rows(rows, *arguments)
        return self.map_members(over_rows, (rows, *arguments), height // rows.n)

    def design(self, block: Rows, frame: Frame, dtype: Any) -> Array:
        return blocks.design(self, block, frame, dtype)

    def gram(self, rows: Rows, frame: Frame, *, single: bool = False) -> Gram:
        """The cross-products of Z and Y. With `single`, blocks are multiplied in float32."""
        return self.fold(functools.partial(blocks.gram, single=single), rows, frame)

    def column_moments(self, rows: Rows, frame: Frame) -> tuple[Array, Array]:
        """The first column and the diagonal of [Z, Y]ᵀ[Z, Y], each (..., q + k, 1), in O(np)."""
        return self.fold(blocks.column_moments, rows, frame)

    def prefers_single(self, rows: Rows) -> bool:
        """Whether a float32 Gram matrix and its float64 corrections beat a float64 one."""
        if rows.n < max(8 * rows.p, 10_000) or rows.k > 4:
            return False
        return rows.p >= (48 if rows.X.dtype == self.xp.float32 else 400)

    def trial_rows(self, rows: Rows) -> Rows | None:
        """A sample with a few rows a column, if a fit of it would take next to no time."""
        return None

    def gram_chain(self, rows: Rows) -> int:
        """About how many roundings in a row one entry of the Gram matrix suffers."""
        return min(rows.n, 1024)

    def gradient(self, rows: Rows, frame: Frame, theta: Array) -> Gradient:
        return self.fold(blocks.gradient, rows, frame, theta)

    def doubled_gradient(self, rows: Rows, frame: Frame, theta: tuple[Array, Array]) -> Array:
        """Zᵀr for θ = high + low, as such a pair. None without a kernel for doubled precision."""
        return None

    def extents(self, rows: Rows, frame: Frame) -> Extents:
        larger = functools.partial(tree_map, self.xp.maximum)
        extents: Extents = self.fold(blocks.extents, rows, frame, merge=larger)
        return extents

    def invalid_rows_start(self, rows: Rows) -> int:
        """A row before which all values are known to be valid."""
        return 0

    def expect(self, rows: Rows, passes: int) -> None:
        """Announce about this many passes, for a backend that can prepare for a long job."""

    def apply(self, X: Array, coef: Array) -> Array:
        """X @ coef in coef's dtype, converting X a block at a time."""
        if X.dtype == coef.dtype:
            return X @ coef
        rows = Rows(X)
        height = self.block_rows(rows)
        parts = (rows.between(top, top + height).X for top in range(0, max(rows.n, 1), height))
        return self.xp.concat([self.xp.astype(part, coef.dtype) @ coef for part in parts], axis=-2)

    def affine(self, X: Array, coef: Array, intercept: Array) -> Array:
        return self.apply(X, coef) + intercept

    def window(self, rows: Rows, start: int, stop: int) -> Rows:
        """Rows that a pass reads as `rows.between`. A backend may give the others weight zero."""
        return rows.between(start, stop)

    def anchor(self, rows: Rows) -> tuple[Array, Array]:
        """Typical values that occur in X and in Y, as float64 rows.

        Subtracting them leaves integers exact and constant columns zero, as a mean would not.
        """
        xp = self.xp
        if rows.weights is not None:
            heaviest = xp.argmax(rows.weights, axis=-2, keepdims=True)
            x, y = (xp.take_along_axis(array, heaviest, axis=-2) for array in rows[:2])
            return self.double(x), self.double(y)
        if rows.n <= 1024:
            return self.double(rows.X[..., :1, :]), self.double(rows.Y[..., :1, :])
        step = rows.n // 15
        x, y = (xp.sort(self.double(a[..., : 15 * step : step, :]), axis=-2) for a in rows[:2])
        return x[..., 7:8, :], y[..., 7:8, :]

    def take_rows(self, rows: Rows, index: Array) -> Rows:
        return tree_map(lambda array: self.xp.take(array, index, axis=-2), rows)

    def take_columns(self, X: Array, index: Array) -> Array:
        return self.xp.take(X, index, axis=-1)

    def scatter_rows(self, values: Array, targets: Array, factors: Array, size: int) -> Array:
        """`size` rows, where row targets[i, j] receives factors[i, j] · values[..., i, :]."""
        hits = self.double(targets[None, ...] == self.arange(size)[:, None, None])
        return self.xp.sum(hits * factors, axis=-1) @ values
