"""Put the rows where they will be read: on one device, in slabs, in shards or in Dask's chunks."""

import importlib
import mmap
from typing import Any

import numpy as np

from linreg import backends, memory
from linreg.arrays import move
from linreg.backends import NUMPY, Array, Backend, Rows, streamed
from linreg.backends.trees import leaves, tree_map

_MOST_STREAMED_COLUMNS = 1500
"""Slabs leave the q × q algebra to the host. With more columns, a copy on the device is quicker."""


def place(worker: Backend, rows: Rows, rereads: bool, progress: bool) -> tuple[Backend, Rows]:
    """The backend that will read `rows`, and the rows as it needs them.

    `rereads` says that an iterative solver, with a bar of its own, will pass over them many times.
    """
    X, shown = rows.X, progress and not rereads
    if type(X) is np.ndarray:
        if _in_slabs(worker, rows, rereads, shown):
            return streamed.StreamedBackend(worker, progress=shown), _moved(rows, NUMPY)
        if worker.name != "numpy":
            way_out = 'Only a single tall X is streamed. Pass less at once, or backend="numpy".'
            memory.require(worker, _bytes(rows), "A copy of the data", way_out)
    elif backends.is_dask(X):
        if X.ndim > 2:
            raise ValueError(
                f"X is a Dask array of shape {X.shape}, but only rows may be spread over chunks. "
                "For a batch of problems, fit each block with map_blocks."
            )
        if _is_tall(rows):
            dask = importlib.import_module("linreg.backends.dask")
            reader = None if worker is NUMPY else worker.name
            return dask.DaskBackend(reader, progress=shown), dask.aligned(rows)
        # Such an X is smaller than the matrices that a solve makes.
        memory.require(NUMPY, _bytes(rows), "Fetching a wide Dask array", "Use fewer columns.")
    elif worker.name == "jax" and _owner(X) is worker:
        sharded = importlib.import_module("linreg.backends.sharded")
        if rows.n > rows.p:
            worker = sharded.backend_for(X, worker)
        else:
            rows = tree_map(sharded.gathered, rows)
    return worker, _moved(rows, worker)


def is_spread(X: Any) -> bool:
    """Whether one problem's X is a memory map, a Dask array or sharded, and is not being traced."""
    owner = backends.of(X)
    if owner is None or X.ndim > 2 or owner.is_traced(X):
        return False
    if owner.name == "jax":
        return not X.is_fully_replicated
    return backends.is_dask(X) or _is_mapped(X)


def _is_tall(rows: Rows) -> bool:
    """Tall enough for each fold of a cross-validation to be so too."""
    return rows.n > 4 * (1 + rows.p)


def _in_slabs(worker: Backend, rows: Rows, rereads: bool, shown: bool) -> bool:
    if worker is NUMPY:
        wanted = shown or (not rereads and _is_mapped(rows.X))
        return wanted and rows.X.ndim == 2 and _is_tall(rows)
    size = _bytes(rows)
    if size <= 2 * streamed.SLAB_BYTES or rows.X.ndim > 2 or not _is_tall(rows):
        return False
    if not rereads and rows.p <= _MOST_STREAMED_COLUMNS:
        return True
    return size + 8 * streamed.SLAB_BYTES > worker.free_memory()


def _is_mapped(array: Array) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _bytes(rows: Rows) -> int:
    return sum(getattr(array, "nbytes", 0) for array in leaves(rows))


def _owner(array: Array) -> Backend:
    return backends.of(array) or NUMPY


def _moved(rows: Rows, worker: Backend) -> Rows:
    if worker is NUMPY and {*map(type, rows)} <= {np.ndarray, type(None)}:
        return rows
    return tree_map(lambda array: move(array, _owner(array), worker), rows)
