"""Decide when the numba kernels are worth running, and spread them over threads."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from linreg.backends import threads
from linreg.backends.rows import Frame, Gradient, Rows
from linreg.backends.trees import Array, member_count, merge_pairwise

LOAD_SIZE = 2**22
"""A pass over fewer entries never imports numba, which takes half a second even when cached."""
USE_SIZE = 2**14
"""Once they are loaded, the kernels repay their launch from about this many entries."""
_KERNELS = "linreg.backends.cpu_kernels"
_DOUBLED = "linreg.backends.cpu_doubled"
_TASK_SIZE = 2**20
_TASK_ROWS = 2**16  # bounds the length of a running sum, and so its rounding error
_CORES = os.cpu_count() or 1
_NO_WEIGHTS = np.empty((1, 0))


@functools.cache
def _has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


def applies(rows: Rows, frame: Frame) -> bool:
    X = rows.X
    if X.size < USE_SIZE or frame.units is not None or X.dtype not in (np.float32, np.float64):
        return False
    if not X.flags.aligned:
        return False
    return _KERNELS in sys.modules or (X.size >= LOAD_SIZE and _has_numba())


def expect(entries: int) -> None:
    """Load the kernels if a job of this size, done in parts, will repay it."""
    if entries >= LOAD_SIZE and _has_numba():
        importlib.import_module(_KERNELS)


def gram(rows: Rows, frame: Frame, *, single: bool) -> Array:
    """[Z, Y]ᵀ[Z, Y]. In a batch the members are adjacent in memory, which suits tiny matrices."""
    kernels, width = importlib.import_module(_KERNELS), rows.width
    dtype = np.dtype(np.float32 if single else np.float64)
    lanes = 64 // dtype.itemsize
    padded = (-(-width // lanes) | 1) * lanes  # an odd number of cache lines avoids conflicts
    data, height = _arguments(rows, frame), 64 if width < 256 else 128

    def run(first: int, count: int, start: int, stop: int) -> Array:
        out = np.empty((width, width, count))
        tile, total = _aligned((height + 1, padded), dtype), _aligned((padded, padded), float)
        kernels.gram(*data, first, start, stop, tile, total, out)
        return out.transpose(2, 0, 1)

    members = member_count((rows, frame)) if rows.batched else 1
    return _spread(run, rows, members, result_rows=width)


def inverse_root(matrices: Array) -> Array | None:
    """For a batch that `gram` has laid out with its members adjacent, else None."""
    if _KERNELS not in sys.modules or matrices.strides[0] != matrices.itemsize:
        return None
    root = np.zeros((*matrices.shape[1:], len(matrices)))
    given = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    importlib.import_module(_KERNELS).inverse_root(_read_only(given), root)
    return root.transpose(2, 0, 1)


def scatter_rows(values: Array, targets: Array, factors: Array, size: int) -> Array | None:
    if _KERNELS not in sys.modules or values.ndim != 2 or values.size < USE_SIZE:
        return None
    out = np.zeros((size, values.shape[1]))
    arguments = (_read_only(np.ascontiguousarray(a)) for a in (values, targets, factors))
    importlib.import_module(_KERNELS).scatter_rows(*arguments, out)
    return out


def gradient(rows: Rows, frame: Frame, theta: Array) -> Gradient:
    kernels, q, k = importlib.import_module(_KERNELS), 1 + rows.p, theta.shape[-1]
    data = _arguments(rows, frame)
    by_target = _read_only(np.ascontiguousarray(theta.mT).reshape(-1, k, q))

    def run(first: int, count: int, start: int, stop: int) -> Array:
        out = np.zeros((count, k, q + 1))
        kernels.gradient(*data, first, start, stop, by_target, out)
        return out

    members = member_count((rows, frame, theta)) if rows.batched else 1
    sums = _spread(run, rows, members, result_rows=1).mT
    return Gradient(sums[..., :q, :], sums[..., q:, :])


def doubled_gradient(rows: Rows, frame: Frame, theta: tuple[Array, Array]) -> tuple[Array, Array]:
    kernels, (q, k) = importlib.import_module(_DOUBLED), theta[0].shape[-2:]
    data = _arguments(rows, frame)
    high, low = (_read_only(np.ascontiguousarray(part.mT).reshape(-1, k, q)) for part in theta)

    def run(first: int, count: int, start: int, stop: int) -> Array:
        out = np.zeros((count, 2, k, q))
        kernels.gradient(*data, first, start, stop, high, low, out)
        return out

    members = member_count((rows, frame, theta)) if rows.batched else 1
    sums = _spread(run, rows, members, result_rows=1, merge=kernels.merge).mT
    return sums[..., 0, :, :], sums[..., 1, :, :]


def sparse_gradient(X: Any, slopes: Array, residual: Array, weights: Array) -> Array | None:
    """Take X·slopes from `residual` (n, 1), and return Xᵀ·weights·residual, in one read of X."""
    if _KERNELS not in sys.modules or X.nnz < USE_SIZE or slopes.shape[1] > 1:
        return None
    kernel, n = importlib.import_module(_KERNELS).sparse_gradient, X.shape[0]
    values, columns, slopes = map(
        _read_only, (X.data, X.indices, np.ascontiguousarray(slopes[:, 0]))
    )
    height = -(-n // min(2 * _CORES, 1 + X.nnz // (_TASK_SIZE + X.shape[1])))

    def run(top: int) -> Array:
        zr, part = np.zeros(X.shape[1]), slice(top, top + height)
        own = _read_only(_NO_WEIGHTS[0] if weights is None else weights[part, 0])
        kernel(values, columns, _read_only(X.indptr[top:]), slopes, residual[part, 0], own, zr)
        return zr[:, None]

    return threads.run(run, range(0, n, height), functools.partial(merge_pairwise, np.add))


def _spread(
    run: Callable[..., Array], rows: Rows, members: int, result_rows: int, merge: Any = np.add
) -> Array:
    """Merge `run(first, count, start, stop)` over tasks of whole members, or of rows of one."""
    # Several tasks a core even out the load, unless each has a large matrix to fill and merge.
    tasks = _CORES * (4 if result_rows < 256 else 1)
    least = max(_TASK_SIZE // rows.width, 2 * result_rows)
    height = min(_TASK_ROWS, max(least, -(-rows.n // tasks)))
    pieces = -(-rows.n // height)
    height = -(-rows.n // (pieces + pieces % 2 * (pieces > 1)))  # an even count shares out better
    group = max(1, _TASK_SIZE // (rows.width * rows.n))

    def over_rows(first: int) -> Array:
        def piece(start: int) -> Array:
            return run(first, min(group, members - first), start, min(start + height, rows.n))

        starts = range(0, rows.n, height)
        return threads.run(piece, starts, functools.partial(merge_pairwise, merge))

    if members <= group:
        return over_rows(0) if rows.batched else over_rows(0)[0]
    return threads.run(over_rows, range(0, members, group), lambda parts: np.concat(list(parts)))


def _arguments(rows: Rows, frame: Frame) -> tuple[Any, ...]:
    """Only X's dtype varies, since each combination of types is compiled anew."""
    X = rows.X if rows.batched else rows.X[None]

    def plain(array: Array, *shape: int) -> Array:
        return _read_only(np.ascontiguousarray(array, np.float64).reshape(-1, *shape))

    return (
        _read_only(X[:1, 0, 0]),
        (X.strides[0] * (len(X) > 1), *X.strides[1:]),
        _read_only(np.empty((1, 0, 0))) if rows.Y is None else plain(rows.Y, rows.n, rows.k),
        _read_only(_NO_WEIGHTS) if rows.weights is None else plain(rows.weights, rows.n),
        plain(frame.x_shift, rows.p),
        plain(frame.y_shift, frame.y_shift.shape[-1]),
        float(frame.constant),
    )


def _read_only(array: Array) -> Array:
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def _aligned(shape: tuple[int, int], dtype: Any) -> Array:
    """Zeros that start on a cache line."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)
