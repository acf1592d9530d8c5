"""NumPy: threads over cache-sized blocks, LAPACK without wrappers, and numba where it pays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from linreg.backends import blocks, cpu_launch, lapack, threads
from linreg.backends.base import Backend
from linreg.backends.device import Task
from linreg.backends.rows import Frame, Gradient, Gram, Rows
from linreg.backends.trees import Array, T, leaves, tree_map

_TINY = 16
"""Up to this order, looping over a batch in LAPACK costs more than the arithmetic."""
_TRIAL_WORK = 2e9
"""A Gram matrix of fewer operations takes too little time to repay a trial and corrections."""


def _is_near_origin(rows: Rows, frame: Frame) -> bool:
    """Whether a large X, by a sample, is shifted by no more than a few times its spread."""
    if rows.weights is not None or rows.batched or rows.X.size < 2**17:
        return False
    distances = np.abs(rows.X[:: max(1, rows.n // 16)] - frame.x_shift)
    return bool((np.abs(frame.x_shift) <= 16 * np.median(distances, axis=0)).all())


class NumpyBackend(Backend):
    block_bytes = 2**19

    def __init__(self) -> None:
        super().__init__("numpy", np)

    def to_device(self, array: Any) -> Array:
        return np.asarray(array)

    def to_host(self, array: Array) -> Any:
        return np.asarray(array)

    def read(self, values: Sequence[Any]) -> list[float]:
        return [value.item() if type(value) is np.ndarray else float(value) for value in values]

    def small_algebra(self) -> AbstractContextManager[Any]:
        return threads.serial_blas()

    def run_tasks(
        self,
        function: Callable[[Task], T],
        tasks: Sequence[Task],
        collect: Callable[[Iterator[T]], T],
    ) -> T:
        return threads.run(function, tasks, collect)

    def map_members(self, function: Callable[..., T], arguments: Any, size: int) -> T:
        cpu_launch.expect(max(np.size(leaf) for leaf in leaves(arguments)))
        return super().map_members(function, arguments, size)

    # NumPy's function wrappers take longer than the work on a small problem.

    def dtype_name(self, array: Array) -> str:
        return array.dtype.type.__name__  # type: ignore[no-any-return]

    def number(self, array: Array) -> Array:
        return array[0, 0] if array.shape == (1, 1) else array

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        if (
            type(condition) is np.bool_
            and isinstance(chosen, float)
            and isinstance(otherwise, float)
        ):
            return np.float64(chosen if condition else otherwise)
        return np.where(condition, chosen, otherwise)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape)

    def double(self, array: Array) -> Array:
        return np.float64(array) if type(array) is np.bool_ else array.astype(float, copy=False)

    def diagonal(self, matrix: Array) -> Array:
        return matrix.diagonal(0, -2, -1)[..., None]

    def column_sums(self, matrix: Array) -> Array:
        return np.add.reduce(matrix, -2, keepdims=True)

    def column_maxima(self, matrix: Array) -> Array:
        if matrix.ndim == 2 and matrix.shape[1] == 1:
            return matrix[matrix.argmax(), None]
        return np.maximum.reduce(matrix, -2, keepdims=True)

    def column_squares(self, matrix: Array) -> Array:
        if matrix.ndim == 2 and matrix.size < 1000:
            return (
                matrix.T.dot(matrix)
                if matrix.shape[1] == 1
                else np.vecdot(matrix.T, matrix.T)[None]
            )
        return self.inner(matrix, matrix)

    def inner(self, first: Array, second: Array) -> Array:
        if first.shape == second.shape and first.shape[1:] == (1,) and len(first) < 1000:
            return first.T.dot(second)
        return np.einsum("...ij,...ij->...j", first, second)[..., None, :]

    def all_of(self, mask: Array) -> Array:
        return np.logical_and.reduce(mask, (-2, -1), keepdims=True)

    def holds(self, mask: Array) -> Array:
        everywhere = np.count_nonzero(mask) == mask.size
        if mask.ndim == 2:
            return np.bool_(everywhere)
        return np.ones((*mask.shape[:-2], 1, 1), bool) if everywhere else self.all_of(mask)

    def matmul(self, left: Array, right: Array) -> Array:
        if left.ndim == right.ndim == 2:
            return left.dot(right)
        if left.ndim == 2 or left.shape[0] <= _TINY or left.strides[0] != left.itemsize:
            return left @ right
        if right.shape[-1] > 2:
            return np.ascontiguousarray(left) @ np.ascontiguousarray(right)
        # With the members adjacent in memory, each term is one long vector operation.
        return np.einsum("...ij,...jk->...ik", left, right)

    def inverse_root(self, matrix: Array) -> Array:
        root = None
        if matrix.ndim == 2 and np.count_nonzero(matrix.diagonal()) == len(matrix):
            root = lapack.inverse_cholesky(matrix)
        elif matrix.ndim == 3 and matrix.shape[-1] <= min(128, 32 + 16 * len(matrix)):
            root = cpu_launch.inverse_root(matrix)
        return super().inverse_root(matrix) if root is None else root

    def inverse_cholesky(self, matrix: Array) -> Array:
        if matrix.ndim == 3:
            if matrix.shape[-1] <= _TINY < matrix.shape[0]:
                return super().inverse_cholesky(matrix)
            return np.stack([self.inverse_cholesky(member) for member in matrix])
        return lapack.inverse_cholesky(matrix)

    def solve_triangular(self, upper: Array, right: Array) -> Array:
        if upper.ndim == 3 or right.ndim == 3:
            return super().solve_triangular(upper, right)
        return lapack.solve_triangular(upper, right)

    def qr_factor(self, matrix: Array) -> Array:
        return np.linalg.qr(matrix, mode="r")

    def design(self, block: Rows, frame: Frame, dtype: Any) -> Array:
        """Written straight into one buffer, in the layout that gives NumPy long inner loops."""
        if frame.units is not None:
            return super().design(block, frame, dtype)
        X, Y, weights, _ = block
        *batch, n, p = X.shape
        if batch:
            batch = [max(len(array) for array in leaves((X, Y, weights, *frame[:2])))]
        if p < _TINY or X.strides[-2] < X.strides[-1]:
            columns = np.empty((*batch, block.width, n), dtype).mT
        else:
            columns = np.empty((*batch, n, block.width), dtype)
        columns[..., 0] = frame.constant
        shift = frame.x_shift
        if X.dtype == dtype == np.float32 and (shift.astype(dtype) == shift).all():
            shift = shift.astype(dtype)
        np.subtract(X, shift, out=columns[..., 1 : 1 + p])
        if Y is not None:
            np.subtract(Y, frame.y_shift, out=columns[..., 1 + p :])
        if weights is not None:
            columns *= np.sqrt(weights, dtype=np.float64).astype(dtype, copy=False)
            if not weights.all():
                np.copyto(columns, 0, where=weights == 0)
        return columns

    def _compiles_gram(self, rows: Rows, frame: Frame) -> bool:
        return cpu_launch.applies(rows, frame) and 0 < rows.k <= max(8, rows.p)

    def gram(self, rows: Rows, frame: Frame, *, single: bool = False) -> Gram:
        if rows.X.size < cpu_launch.USE_SIZE and rows.X.ndim == 2 and rows.k <= _TINY:
            return blocks.gram(self, rows, frame, single=single)
        if not self._compiles_gram(rows, frame):
            return super().gram(rows, frame, single=single)
        return blocks.split_gram(self, cpu_launch.gram(rows, frame, single=single), 1 + rows.p)

    def column_moments(self, rows: Rows, frame: Frame) -> tuple[Array, Array]:
        if rows.width > 128 or not self._compiles_gram(rows, frame):
            return super().column_moments(rows, frame)
        products = cpu_launch.gram(rows, frame, single=False)  # quicker than NumPy's two sums
        return products[..., :1], self.diagonal(products)

    def prefers_single(self, rows: Rows) -> bool:
        if rows.X.size < cpu_launch.USE_SIZE:
            return False
        if not self._compiles_gram(rows, Frame(None, None, 1.0)):
            return super().prefers_single(rows)
        if self.trial_rows(rows) is None or rows.k > 1:
            return rows.p >= 200 and super().prefers_single(rows)
        # The more cores share the memory, the dearer a correction's pass is against arithmetic.
        columns_per_core = 28 if rows.X.dtype == np.float32 else 48
        return rows.p >= min(400, columns_per_core * max(2, threads.CORES))

    def trial_rows(self, rows: Rows) -> Rows | None:
        step = rows.n // (6 * rows.p)
        if step < 24 or rows.n * rows.p**2 < _TRIAL_WORK or rows.batched:
            return None
        return tree_map(lambda array: array[::step], rows)

    def gradient(self, rows: Rows, frame: Frame, theta: Array) -> Gradient:
        dense = rows.X.itemsize in rows.X.strides[-2:]
        if theta.shape[-1] <= 4 and dense and cpu_launch.applies(rows, frame):
            return cpu_launch.gradient(rows, frame, theta)
        if frame.units is not None or not _is_near_origin(rows, frame):
            return super().gradient(rows, frame, theta)
        # Shifting θ instead of X spares a copy of each block, at a cost of a few bits at most.
        level = frame.constant * theta[..., :1, :] - frame.x_shift @ theta[..., 1:, :]
        moved = self.join([level, theta[..., 1:, :]], axis=-2)
        zr, rr = self.fold(
            blocks.gradient,
            rows,
            Frame(None, frame.y_shift, 1.0),
            moved,
            least_rows=2**18 // rows.p,
        )
        total = zr[..., :1, :]
        slopes = zr[..., 1:, :] - frame.x_shift.mT * total
        return Gradient(np.concat([frame.constant * total, slopes], axis=-2), rr)

    def doubled_gradient(self, rows: Rows, frame: Frame, theta: tuple[Array, Array]) -> Array:
        if isinstance(rows.X, np.ndarray) and cpu_launch.applies(rows, frame):
            return cpu_launch.doubled_gradient(rows, frame, theta)
        return None

    def anchor(self, rows: Rows) -> tuple[Array, Array]:
        x, y = super().anchor(rows)
        return (x, y) if x.ndim == 2 else (np.asfortranarray(x), np.asfortranarray(y))

    def expect(self, rows: Rows, passes: int) -> None:
        cpu_launch.expect(np.size(rows.X) * max(1, passes // 16))

    def take_rows(self, rows: Rows, index: Array) -> Rows:
        # np.take is quicker, but first copies the whole of any other layout.
        return tree_map(
            lambda a: a.take(index, axis=-2) if a.flags.c_contiguous else a[..., index, :], rows
        )

    def take_columns(self, X: Array, index: Array) -> Array:
        return X[..., index]

    def scatter_rows(self, values: Array, targets: Array, factors: Array, size: int) -> Array:
        if (scattered := cpu_launch.scatter_rows(values, targets, factors, size)) is not None:
            return scattered
        from scipy.sparse import csc_array

        count, each = targets.shape
        starts = np.arange(0, count * each + 1, each)
        matrix = csc_array((factors.ravel(), targets.ravel(), starts), shape=(size, count))
        return matrix @ values if values.ndim == 2 else np.stack([matrix @ v for v in values])
