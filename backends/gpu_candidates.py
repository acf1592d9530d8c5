"""Variants of the CuPy primitives that may be faster than the default. None has been timed.

Pass one as `backend=CANDIDATES[name]()`. Each leaves the shapes it does not suit to the default.
"""

from collections.abc import Callable

import cupy

from linreg.backends import blocks, gpu_launch
from linreg.backends.base import Backend
from linreg.backends.cupy import CupyBackend
from linreg.backends.rows import Frame, Gradient, Gram, Rows
from linreg.backends.trees import Array

_TALL = 1024
"""Below this many rows, a product or a sum is too short to be worth rearranging."""


class SyrkGram(CupyBackend):
    """Half the arithmetic of a general product."""

    def cross(self, left: Array, right: Array) -> Array:
        if left is not right or left.ndim != 2 or left.dtype.char not in "fd" or not left.size:
            return super().cross(left, right)
        from cupy.cublas import syrk  # needs cuBLAS just to be imported

        # CuPy's wrapper copies a C-ordered operand and misreads a strided one.
        upper = syrk("N", cupy.asfortranarray(left.T))
        return upper + cupy.triu(upper, 1).T


class SplitGram(CupyBackend):
    """A batch of short products, in case one with so small a result leaves the GPU idle."""

    def cross(self, left: Array, right: Array) -> Array:
        height = max(_TALL // 2, 8 * max(left.shape[-1], right.shape[-1]))
        count = left.shape[-2] // height
        if left.ndim != 2 or right.ndim != 2 or count < 2:
            return super().cross(left, right)
        whole = count * height
        first, second = (a[:whole].reshape(count, height, a.shape[1]) for a in (left, right))
        total = (first.mT @ second).sum(axis=0)
        return total if whole == len(left) else total + left[whole:].T @ right[whole:]


class ProductSums(CupyBackend):
    """Column sums by cuBLAS, since CuPy's own reduction is slow along a strided axis."""

    def column_sums(self, matrix: Array) -> Array:
        if matrix.shape[-2] < _TALL or matrix.dtype.char not in "fd":
            return super().column_sums(matrix)
        return cupy.ones((1, matrix.shape[-2]), matrix.dtype) @ matrix


class FusedGram(CupyBackend):
    """Shifts, weighs and multiplies in one read of X, always in float64."""

    def _fuses(self, rows: Rows, frame: Frame) -> bool:
        return rows.width <= gpu_launch.TILED_WIDTH and gpu_launch.can_read(rows, frame)

    def gram(self, rows: Rows, frame: Frame, *, single: bool = False) -> Gram:
        if not self._fuses(rows, frame):
            return super().gram(rows, frame, single=single)
        small = rows.width <= gpu_launch.TINY_WIDTH and rows.n <= gpu_launch.TINY_ROWS
        kernel = gpu_launch.tiny_gram if rows.batched and small else gpu_launch.tiled_gram
        return blocks.split_gram(self, kernel(rows, frame), 1 + rows.p)

    def prefers_single(self, rows: Rows) -> bool:
        return super().prefers_single(rows) and not self._fuses(rows, Frame(None, None, 1.0))


class FusedGradient(CupyBackend):
    """The residual and the gradient in one read of X."""

    def gradient(self, rows: Rows, frame: Frame, theta: Array) -> Gradient:
        fits = (
            rows.p <= gpu_launch.GRADIENT_COLUMNS
            and 0 < theta.shape[-1] <= gpu_launch.GRADIENT_TARGETS
            and rows.k <= theta.shape[-1]
        )
        if fits and gpu_launch.can_read(rows, frame):
            return gpu_launch.gradient(rows, frame, theta)
        return super().gradient(rows, frame, theta)


class TinyCholesky(CupyBackend):
    """One launch for a batch of tiny factorisations and their inverses."""

    def inverse_cholesky(self, matrix: Array) -> Array:
        if matrix.ndim == 3 and matrix.size and matrix.shape[-1] <= gpu_launch.CHOLESKY_ORDER:
            return gpu_launch.inverse_cholesky(matrix)
        return super().inverse_cholesky(matrix)


class AllKernels(FusedGram, FusedGradient, TinyCholesky):
    """The hand-written kernels together."""


CANDIDATES: dict[str, Callable[[], Backend]] = {
    "syrk-gram": SyrkGram,
    "split-gram": SplitGram,
    "product-sums": ProductSums,
    "fused-gram": FusedGram,
    "fused-gradient": FusedGradient,
    "tiny-cholesky": TinyCholesky,
    "all-kernels": AllKernels,
}
