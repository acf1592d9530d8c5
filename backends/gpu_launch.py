"""Decide which shapes the candidate CUDA kernels can take, and launch them."""

import functools
from typing import Any

import cupy

from linreg.backends.gpu_kernels import SOURCES
from linreg.backends.rows import Frame, Gradient, Rows
from linreg.backends.trees import Array, member_count

TILED_WIDTH = 124
"""Up to this width, 512 threads cover the upper triangle with a 4 × 4 patch each."""
TINY_WIDTH, TINY_ROWS = 16, 512
GRADIENT_COLUMNS, GRADIENT_TARGETS = 512, 2
CHOLESKY_ORDER = 10
"""These bound what a thread must keep in its registers, or how often X is read."""

_THREADS = 256
_THREADS_TO_FILL = 2**19  # about twice what the largest GPUs run at once
_TILE_ENTRIES = 4096  # with the rest, within the 48 KiB of static shared memory
_LONGEST_SUM = 2**16
_C_TYPES = {"f": "float", "d": "double"}


def can_read(rows: Rows, frame: Frame) -> bool:
    floats = all(array is None or array.dtype.char in _C_TYPES for array in rows[:3])
    return floats and frame.units is None and rows.X.size > 0


def tiled_gram(rows: Rows, frame: Frame) -> Array:
    """[Z, Y]ᵀ[Z, Y] from one read of the rows."""
    members, width = _members(rows, frame), rows.width
    side = -(-width // 4)
    threads = _THREADS if side * (side + 1) // 2 <= _THREADS else 2 * _THREADS
    tile = min(_THREADS, _TILE_ENTRIES // (4 * side))
    parts = _parts(rows.n, members * threads, least_rows=max(32 * width, tile))
    out = cupy.empty((members, parts, width, width))
    arguments = (*_arguments(rows, frame), -(-rows.n // parts), parts, out)
    _launch("tiled_gram", members * parts, arguments, THREADS=threads, TILE=tile, **_macros(rows))
    return _total(out, rows)


def tiny_gram(rows: Rows, frame: Frame) -> Array:
    """The same, for a batch of small problems."""
    members = _members(rows, frame)
    out = cupy.empty((members, rows.width, rows.width))
    arguments = (*_arguments(rows, frame), members, out)
    _launch("tiny_gram", _blocks(members * rows.width), arguments, **_macros(rows))
    return out


def gradient(rows: Rows, frame: Frame, theta: Array) -> Gradient:
    members, targets = _members(rows, frame, theta), theta.shape[-1]
    lanes = min(32, 1 << ((rows.p - 1) // 4).bit_length())  # about four columns to a thread
    parts = _parts(rows.n, members * targets * lanes, least_rows=64)
    out = cupy.empty((members, parts, targets, rows.p + 2))
    arguments = (*_arguments(rows, frame), *_strided(_double(theta)), members, parts, targets, out)
    blocks = _blocks(members * parts * targets * lanes)
    _launch("gradient", blocks, arguments, LANES=lanes, **_macros(rows))
    sums = _total(out, rows).mT
    return Gradient(sums[..., :-1, :], sums[..., -1:, :])


def inverse_cholesky(matrix: Array) -> Array:
    members, order, _ = matrix.shape
    out = cupy.empty(matrix.shape)
    arguments = (*_strided(_double(matrix)), members, out)
    _launch("inverse_cholesky", _blocks(members), arguments, ORDER=order)
    return out


def _members(rows: Rows, *others: Any) -> int:
    return member_count((rows[:3], *others)) if rows.batched else 1


def _parts(n: int, threads_each: int, least_rows: int) -> int:
    """Enough parts to fill the GPU, but few enough that their results stay small beside X."""
    return max(min(_THREADS_TO_FILL // threads_each, n // least_rows), -(-n // _LONGEST_SUM))


def _total(out: Array, rows: Rows) -> Array:
    sums = out[:, 0] if out.shape[1] == 1 else out.sum(axis=1)
    return sums if rows.batched else sums[0]


def _blocks(threads: int) -> int:
    return -(-threads // _THREADS)


def _double(array: Array) -> Array:
    return array.astype(cupy.float64, copy=False)


def _strided(array: Array) -> tuple[Any, ...]:
    """The array and its three strides in elements. A kernel receives only its address."""
    steps = zip(array.shape, array.strides, strict=True)
    strides = [0 if length == 1 else stride // array.itemsize for length, stride in steps]
    return (array, *[0, *strides][-3:])


def _data(rows: Rows) -> list[Array]:
    """X fills the place of an absent array, which the kernel then does not read."""
    return [rows.X if array is None else array for array in rows[:3]]


def _arguments(rows: Rows, frame: Frame) -> tuple[Any, ...]:
    y_shift = frame.x_shift if rows.Y is None else frame.y_shift
    arrays = (*_data(rows), _double(frame.x_shift), _double(y_shift))
    return (*(part for array in arrays for part in _strided(array)), float(frame.constant), rows.n)


def _macros(rows: Rows) -> dict[str, Any]:
    x, y, weight = (_C_TYPES[array.dtype.char] for array in _data(rows))
    types = {"X_TYPE": x, "Y_TYPE": y, "WEIGHT_TYPE": weight}
    return {"P": rows.p, "K": rows.k, "WEIGHTED": int(rows.weights is not None), **types}


def _launch(name: str, blocks: int, arguments: tuple[Any, ...], **macros: Any) -> None:
    """CuPy passes Python's integers and floats as 64 bits, which is what the kernels declare."""
    threads = macros.setdefault("THREADS", _THREADS)
    definitions = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    _kernel(name, definitions)((blocks,), (threads,), arguments)


@functools.cache
def _kernel(name: str, definitions: str) -> Any:
    return cupy.RawKernel(definitions + SOURCES[name], name)
