"""Decide when the numba kernels are worth running, and spread them over threads."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from linreg.backends import threads
from linreg.backends.buffers import aligned_zeros
from linreg.backends.rows import Frame, Gradient, Rows
from linreg.backends.trees import (
    Array,
    batched,
    map_unshared,
    member_count,
    merge_pairwise,
)

LOAD_SIZE = 2**22
"""A pass over fewer entries never imports numba, which takes half a second even when cached."""
USE_SIZE = 2**14
"""Once they are loaded, the kernels repay their launch from about this many entries."""
_KERNELS = "linreg.backends.cpu_kernels"
_DOUBLED = "linreg.backends.cpu_doubled"
_TASK_SIZE = 2**20
_CONVERTED_SIZE = 2**17
_TASK_ROWS = 2**16  # bounds the length of a running sum, and so its rounding error
_NO_WEIGHTS = np.empty((1, 0))


@functools.cache
def _has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


def applies(rows: Rows, frame: Frame) -> bool:
    if rows.X.size < USE_SIZE or frame.units is not None:
        return False
    return _KERNELS in sys.modules or (rows.X.size >= LOAD_SIZE and _has_numba())


def _is_readable(X: Array) -> bool:
    """Any other X is converted, a small task at a time."""
    return X.dtype in (np.float32, np.float64) and X.flags.aligned


def expect(entries: int) -> None:
    """Load the kernels if a job of this size, done in parts, will repay it."""
    if entries >= LOAD_SIZE and _has_numba():
        importlib.import_module(_KERNELS)


def gram(rows: Rows, frame: Frame, *, single: bool) -> Array:
    """[Z, Y]ᵀ[Z, Y]. In a batch the members are adjacent in memory, which suits tiny matrices."""
    kernels, width = importlib.import_module(_KERNELS), rows.width
    dtype = np.dtype(np.float32 if single else np.float64)
    lanes = kernels.VECTOR_BYTES // dtype.itemsize
    # A register block may overhang, and an odd number of cache lines avoids conflicts.
    padded = 8 * (-(-width // 16) * 2 + 1)

    def run(count: int, *data: Any) -> Array:
        out, total = np.empty((width, width, count)), aligned_zeros((padded, padded), float)
        tile = aligned_zeros((-(-padded // lanes), kernels.TILE_ROWS + 2, lanes), dtype)
        kernels.gram(*data, tile, total, out)
        return out.transpose(2, 0, 1)

    return _spread(run, rows, frame, result_rows=width)


def inverse_root(matrices: Array) -> Array | None:
    """For a batch that `gram` has laid out with its members adjacent, else None."""
    if _KERNELS not in sys.modules or matrices.strides[0] != matrices.itemsize:
        return None
    root = np.empty((*matrices.shape[1:], len(matrices)))
    importlib.import_module(_KERNELS).inverse_root(_read_only(matrices.transpose(1, 2, 0)), root)
    return root.transpose(2, 0, 1)


def scatter_rows(values: Array, targets: Array, factors: Array, size: int) -> Array | None:
    if _KERNELS not in sys.modules or values.ndim != 2 or values.size < USE_SIZE:
        return None
    out = np.zeros((size, values.shape[1]))
    arguments = (_read_only(np.ascontiguousarray(a)) for a in (values, targets, factors))
    importlib.import_module(_KERNELS).scatter_rows(*arguments, out)
    return out


def gradient(rows: Rows, frame: Frame, theta: Array) -> Gradient:
    kernels, (q, k) = importlib.import_module(_KERNELS), theta.shape[-2:]

    def run(count: int, *data: Any) -> Array:
        out = np.zeros((count, k, q + 1))
        kernels.gradient(*data, out)
        return out

    sums = _spread(run, rows, frame, theta).mT
    return Gradient(sums[..., :q, :], sums[..., q:, :])


def doubled_gradient(rows: Rows, frame: Frame, theta: tuple[Array, Array]) -> tuple[Array, Array]:
    kernels, (q, k) = importlib.import_module(_DOUBLED), theta[0].shape[-2:]

    def run(count: int, *data: Any) -> Array:
        out = np.zeros((count, 2, k, q))
        kernels.gradient(*data, out)
        return out

    sums = _spread(run, rows, frame, *theta, merge=kernels.merge).mT
    return sums[..., 0, :, :], sums[..., 1, :, :]


def sparse_gradient(X: Any, slopes: Array, residual: Array, weights: Array) -> Array | None:
    """Take X·slopes from `residual` (n, 1), and return Xᵀ·weights·residual, in one read of X."""
    if _KERNELS not in sys.modules or X.nnz < USE_SIZE or slopes.shape[1] > 1:
        return None
    kernel, n = importlib.import_module(_KERNELS).sparse_gradient, X.shape[0]
    values, columns, slopes = map(
        _read_only, (X.data, X.indices, np.ascontiguousarray(slopes[:, 0]))
    )
    height = -(-n // min(2 * threads.CORES, 1 + X.nnz // (_TASK_SIZE + X.shape[1])))

    def run(top: int) -> Array:
        zr, part = np.zeros(X.shape[1]), slice(top, top + height)
        own = _read_only(_NO_WEIGHTS[0] if weights is None else weights[part, 0])
        kernel(values, columns, _read_only(X.indptr[top:]), slopes, residual[part, 0], own, zr)
        return zr[:, None]

    return threads.run(run, range(0, n, height), functools.partial(merge_pairwise, np.add))


def _spread(
    run: Callable[..., Array], rows: Rows, frame: Frame, *thetas: Array,
    result_rows: int = 1, merge: Any = np.add,
) -> Array:  # fmt: skip
    """Merge `run(members, *a kernel's arguments)` over tasks of whole members, or rows of one."""
    whole = batched((rows[:3], (frame.x_shift, frame.y_shift, *(theta.mT for theta in thetas))))
    members, height = member_count(whole), _task_height(rows, result_rows)
    group = members if threads.in_task() else max(1, _TASK_SIZE // (rows.width * rows.n))
    if not _is_readable(rows.X):
        height = min(height, max(_CONVERTED_SIZE // rows.width, 2 * result_rows))
        group = max(1, _CONVERTED_SIZE // (rows.width * rows.n))

    def over_rows(first: int) -> Array:
        data, small = map_unshared(lambda array: array[first : first + group], whole)
        x_shift, y_shift, *by_target = map(_plain, small)
        shared = x_shift, y_shift, float(frame.constant), *by_target

        def piece(top: int) -> Array:
            own = (None if array is None else array[:, top : top + height] for array in data)
            return run(min(group, members - first), *_row_arguments(*own), *shared)

        tops = range(0, rows.n, height)
        return threads.run(piece, tops, functools.partial(merge_pairwise, merge))

    if members <= group:
        return over_rows(0) if rows.batched else over_rows(0)[0]
    return threads.run(over_rows, range(0, members, group), lambda parts: np.concat(list(parts)))


def _task_height(rows: Rows, result_rows: int) -> int:
    # Several tasks a core even out the load, unless each has a large matrix to fill and merge.
    tasks = threads.CORES * (4 if result_rows < 256 else 1)
    least = max(_TASK_SIZE // rows.width, 2 * result_rows)
    most = _TASK_ROWS * (4 if result_rows > 1 else 1)  # the Gram kernel keeps its sums short itself
    pieces = -(-rows.n // min(most, max(least, -(-rows.n // tasks))))
    return -(-rows.n // (pieces + pieces % 2 * (pieces > 1)))  # an even count shares out better


def _row_arguments(X: Array, Y: Array, weights: Array) -> tuple[Any, ...]:
    """Only X's dtype varies, since each combination of types is compiled anew."""
    if not _is_readable(X):
        X = X.astype(np.float64, "K" if len(X) == 1 else "C")
    return (
        _read_only(X[:1, 0, 0]),
        (X.strides[0] * (len(X) > 1), *X.strides[1:]),
        _plain(np.empty((1, X.shape[1], 0)) if Y is None else Y),
        _plain(_NO_WEIGHTS if weights is None else weights[..., 0]),
    )


def _plain(array: Array) -> Array:
    return _read_only(np.ascontiguousarray(array, np.float64))


def _read_only(array: Array) -> Array:
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view
