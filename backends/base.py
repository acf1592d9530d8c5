"""The interface that algorithms are written against, with a portable version of each primitive.

As it stands, this class serves any eager array-API library. Subclasses tune primitives.
"""

import functools
import itertools
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import numpy as np

from linreg.backends import blocks
from linreg.backends.rows import Extents, Frame, Gradient, Gram, Rows
from linreg.backends.trees import (
    Array,
    T,
    add,
    map_unshared,
    member_count,
    merge_pairwise,
    tree_map,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Task = TypeVar("Task")


class BackendUnavailableError(RuntimeError):
    """The backend cannot run here. The message gives the cause and the remedy."""


def compiled(function: Function) -> Function:
    """Compile `function(backend, *arrays, **constants)` where the backend has a compiler."""

    @functools.wraps(function)
    def call(backend: "Backend", *arrays: Any, **constants: Any) -> Any:
        return backend.call(function, arrays, constants)

    return cast("Function", call)


class Backend:
    on_gpu = False
    is_sparse = False
    block_bytes = 2**20
    """A pass converts this much of the data at a time."""
    batch_bytes = 2**20
    """A batch is solved in parts whose q × q matrices take about this much."""

    def __init__(self, name: str, xp: Any, device: Any = None) -> None:
        self.name, self.xp, self.device = name, xp, device

    def __repr__(self) -> str:
        return f"<linreg backend {self.name}>"

    # The device

    def beside(self, array: Array) -> "Backend":
        """This backend on the device that holds `array`."""
        return self

    def to_device(self, array: Any) -> Array:
        """A host array, or one of this backend's own, as one of this backend's own."""
        return self.xp.asarray(array, device=self.device)

    def to_host(self, array: Array) -> Any:
        return np.from_dlpack(array, device="cpu")

    def read(self, values: Sequence[Any]) -> list[float]:
        """Numbers and arrays of one entry as Python floats, in one transfer."""
        arrays = [self.xp.reshape(v, (1,)) for v in values if hasattr(v, "shape")]
        fetched = iter(self.to_host(self.xp.concat(arrays)).tolist())
        return [next(fetched) if hasattr(v, "shape") else v for v in values]

    def synchronize(self, results: T) -> T:
        """Wait until the work behind `results` is done."""
        return results

    def numerics(self) -> AbstractContextManager[Any]:
        """True float64 and float32 arithmetic, in which NaN and overflow pass without a word."""
        return np.errstate(all="ignore")

    def small_algebra(self) -> AbstractContextManager[Any]:
        """For a run of operations on matrices too small to share between threads."""
        return nullcontext()

    def is_traced(self, tree: Any) -> bool:
        """Whether any of these values is unknown until a compiled program runs."""
        return False

    def free_memory(self) -> int:
        import psutil

        return int(psutil.virtual_memory().available)

    def device_name(self) -> str:
        return platform.processor() or platform.machine()

    def random_normal(self, seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
        """Drawn on the device. The values differ between backends."""
        return self.to_device(np.random.default_rng(seed).standard_normal(shape, dtype=dtype))

    # Control flow

    def jit(self, function: Function) -> Function:
        return function

    def call(self, function: Callable[..., T], arrays: Sequence[Any], constants: Any) -> T:
        """Run a function that is marked `compiled`."""
        return function(self, *arrays, **constants)

    def while_loop(self, proceed: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
        while proceed(state):
            state = body(state)
        return state

    def repeat(self, count: Any, body: Callable[[Any, T], T], state: T) -> T:
        """`state = body(index, state)`, `count` times, reading nothing back from the device."""
        for index in range(count):
            state = body(index, state)
        return state

    def cond(self, predicate: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if predicate else if_false()

    def run_tasks(
        self,
        function: Callable[[Task], T],
        tasks: Sequence[Task],
        collect: Callable[[Iterator[T]], T],
    ) -> T:
        """Run independent tasks, and `collect` their results in order."""
        return collect(map(function, tasks))

    def map_members(self, function: Callable[..., T], arguments: Any, size: int) -> T:
        """`function(*arguments)` on `size` members of a batch at a time."""
        count, size = member_count(arguments), max(1, size)
        if count <= size:
            return function(*arguments)

        spans = [slice(first, min(first + size, count)) for first in range(0, count, size)]

        def run(members: slice) -> T:
            return function(*map_unshared(lambda array: array[members, ...], arguments))

        def room_for(part: Array) -> Array:
            return self.xp.empty((count, *part.shape[1:]), dtype=part.dtype, device=self.device)

        def gather(parts: Iterator[T]) -> T:
            """Each part is freed once it is in place, so the next reuses its memory."""
            first = next(parts)
            whole = tree_map(room_for, first)
            for members, part in zip(spans, itertools.chain([first], parts), strict=True):
                tree_map(lambda into, values, at=members: self.put(into, at, values), whole, part)
            return whole

        return self.run_tasks(run, spans, gather)

    def revise(self, needed: Array, current: T, function: Callable[..., T], *arguments: Any) -> T:
        """`current`, with `function(*arguments)` for the members where `needed` (..., 1, 1) holds.

        Only those members pay for it.
        """
        xp = self.xp
        if needed.ndim < 3 or needed.shape[0] == 1:
            return function(*arguments) if needed[(0,) * needed.ndim] else current
        mask = needed[:, 0, 0]
        (members,) = xp.nonzero(mask)
        if members.shape[0] == 0:
            return current
        if members.shape[0] == mask.shape[0]:
            return function(*arguments)
        revised = function(*map_unshared(lambda array: xp.take(array, members, axis=0), arguments))
        place = xp.maximum(xp.cumulative_sum(xp.astype(mask, xp.int64)) - 1, 0)

        def scatter(new: Array, old: Array) -> Array:
            new = map_unshared(lambda array: xp.take(array, place, axis=0), new)
            return xp.where(needed, new, old + self.zeros((1, 1, 1)))

        return tree_map(scatter, revised, current)

    def detach(self, tree: T) -> T:
        """The same values, without derivatives."""
        return tree

    def fixed_point(self, correction: Callable[[Array], Array], point: Array) -> Array:
        """`point`, with the derivatives of the root of `correction`, a Newton step towards it."""
        return point

    def put(self, buffer: Array, index: Any, value: Array) -> Array:
        """`buffer` with `buffer[index] = value`. The buffer passed in is spent."""
        buffer[index, ...] = value
        return buffer

    # Small arrays

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def double(self, array: Array) -> Array:
        return self.xp.astype(array, self.xp.float64, copy=False)

    def number(self, array: Array) -> Array:
        """`array`, for arithmetic alone: a (1, 1) may become a scalar, where those are quicker."""
        return array

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        """`xp.where`, but a `number` stays one."""
        return self.xp.where(condition, chosen, otherwise)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return self.xp.zeros(shape, dtype=self.xp.float64, device=self.device)

    def eye(self, rows: int, columns: int | None = None) -> Array:
        return self.xp.eye(rows, columns or rows, dtype=self.xp.float64, device=self.device)

    def arange(self, count: int) -> Array:
        return self.xp.arange(count, device=self.device)

    def join(self, parts: Sequence[Array], axis: int) -> Array:
        """Concatenate matrices, of which some may be shared by a batch."""
        xp = self.xp
        if parts[0].ndim == 3:
            count = max(part.shape[0] for part in parts)
            parts = [xp.broadcast_to(part, (count, *part.shape[1:])) for part in parts]
        return xp.concat(parts, axis=axis)

    def diagonal(self, matrix: Array) -> Array:
        """The diagonal, as a column."""
        return self.xp.linalg.diagonal(matrix)[..., None]

    def as_column(self, values: Array) -> Array:
        return values[..., None]

    def column_sums(self, matrix: Array) -> Array:
        return self.xp.sum(matrix, axis=-2, keepdims=True)

    def column_maxima(self, matrix: Array) -> Array:
        return self.xp.max(matrix, axis=-2, keepdims=True)

    def column_squares(self, matrix: Array) -> Array:
        return self.column_sums(matrix * matrix)

    def inner(self, first: Array, second: Array) -> Array:
        """(..., 1, k): the inner products of corresponding columns."""
        return self.column_sums(first * second)

    def all_of(self, mask: Array) -> Array:
        """(..., 1, 1): whether a matrix is true throughout."""
        return self.xp.all(mask, axis=(-2, -1), keepdims=True)

    def holds(self, mask: Array) -> Array:
        """`all_of`, as a `number`."""
        return self.all_of(mask)

    def any_of(self, mask: Array) -> bool:
        """Whether it is true anywhere, in any member. This waits for the device."""
        return bool(self.xp.any(mask) if mask.ndim else mask)

    def matmul(self, left: Array, right: Array) -> Array:
        """`left @ right`, for what may be a large batch of tiny matrices."""
        return left @ right

    def cross(self, left: Array, right: Array) -> Array:
        """leftᵀ·right, for tall matrices."""
        return left.mT @ right

    # Factorisations. None raises: a member that fails is not finite, and the others are unharmed.

    def each_matrix(self, function: Callable[..., T], *matrices: Array) -> T:
        """Apply one of `xp.linalg`'s factorisations to stacks of the same shape."""
        return function(*matrices)

    def inverse_cholesky(self, matrix: Array) -> Array:
        """The upper triangular P with P·Pᵀ = matrix⁻¹."""
        order, columns = matrix.shape[-1], []
        basis = self.xp.zeros_like(matrix) + self.eye(order)
        for _ in range(order):
            pivot = self.xp.sqrt(matrix[..., :1, :1])
            columns.append(basis[..., :1] / pivot)
            if len(columns) < order:
                row = matrix[..., :1, 1:] / pivot
                matrix = matrix[..., 1:, 1:] - row.mT * row
                basis = basis[..., 1:] - columns[-1] * row
        return self.xp.concat(columns, axis=-1)

    def inverse_root(self, matrix: Array) -> Array:
        """`inverse_cholesky`, but a row and column of zeros stay zeros and do not make it fail."""
        live = self.double(self.diagonal(matrix) != 0)
        return self.inverse_cholesky(matrix + self.eye(matrix.shape[-1]) * (1 - live)) * live

    def solve_triangular(self, upper: Array, right: Array) -> Array:
        """upper⁻¹·right."""
        xp = self.xp
        singular = xp.any(self.diagonal(upper) == 0, axis=-2, keepdims=True)
        usable = self.all_finite(upper) & ~singular
        solved = xp.linalg.solve(xp.where(usable, upper, self.eye(upper.shape[-1])), right)
        return xp.where(usable, solved, xp.nan)

    def qr_factor(self, matrix: Array) -> Array:
        """R of the thin QR factorisation."""
        return self.xp.linalg.qr(matrix)[1]

    def svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        """The thin U, singular values as a row, and V."""
        xp, usable = self.xp, self.all_finite(matrix)
        thin = functools.partial(xp.linalg.svd, full_matrices=False)
        U, values, Vt = self.each_matrix(thin, xp.where(usable, matrix, 0.0))
        return U, xp.where(usable, values[..., None, :], xp.nan), Vt.mT

    def all_finite(self, matrix: Array) -> Array:
        return self.all_of(self.xp.isfinite(matrix))

    # Passes over the data. Algorithms reach the rows through these alone.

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
