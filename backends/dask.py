"""Dask arrays of NumPy or CuPy chunks. A pass is one task for each chunk, and a tree of merges."""

import functools
import operator
import sys
import uuid
from typing import Any

import dask
import dask.array as da
import numpy as np

from linreg import backends
from linreg.backends import cpu_launch
from linreg.backends.base import Backend
from linreg.backends.partitioned import PartitionedBackend, Pass, map_arrays
from linreg.backends.rows import Rows
from linreg.backends.trees import Array, leaves, merge_pairwise, tree_map

_FAN_IN = 16


class DaskBackend(PartitionedBackend):
    def __init__(self, reader: str | None = None, *, progress: bool = False) -> None:
        """Each chunk is read by the backend named `reader`, or else by its own."""
        super().__init__()
        self.reader, self.progress = reader, progress

    def __repr__(self) -> str:
        return "<linreg backend dask>"

    def to_device(self, array: Any) -> Array:
        return array if isinstance(array, da.Array) else super().to_device(array)

    def to_host(self, array: Array) -> Any:
        if isinstance(array, da.Array):
            array = array.map_blocks(
                backends.to_host, meta=np.empty((0,) * array.ndim, array.dtype)
            )
        return np.asarray(array)

    def run(self, job: Pass, rows: Rows) -> Any:
        rows = aligned(rows)
        present = [field is not None for field in rows]
        name, grid = f"linreg-{uuid.uuid4().hex}", rows.X.numblocks
        # As a task of its own, the job travels to each worker once.
        reader = functools.partial(_read_chunk, job, self.reader, present, rows.X.size)
        boxes = da.map_blocks(
            operator.call,
            dask.delayed(reader, name=f"{name}-job"),
            *leaves(rows),
            chunks=tuple((1,) * count for count in grid),
            meta=np.empty((0,) * len(grid), object),
            name=name,
        )
        while (count := boxes.numblocks[-2]) > 1:
            boxes = boxes.rechunk({boxes.ndim - 2: _FAN_IN}, method="tasks")
            boxes = boxes.map_blocks(
                functools.partial(_merge_boxes, job.merge),
                chunks=tuple((1,) * blocks for blocks in boxes.numblocks),
                meta=boxes._meta,
                name=f"{name}-merge{count}",
            )
        return self._compute(boxes).item()

    def _compute(self, boxes: Array) -> Array:
        if not self.progress:
            return boxes.compute()
        from tqdm.dask import TqdmCallback

        with TqdmCallback(desc="reading"):  # hears from Dask's local schedulers only
            boxes = boxes.persist()
        if (distributed := sys.modules.get("distributed")) and distributed.futures_of(boxes):
            distributed.progress(boxes)
        return boxes.compute()

    def gram_chain(self, rows: Rows) -> int:
        X = aligned(rows).X
        if self.reader in (None, "numpy") and isinstance(X._meta, np.ndarray):
            return super().gram_chain(rows)
        return int(max(X.chunks[-2]))

    def anchor(self, rows: Rows) -> tuple[Array, Array]:
        """From one chunk, so that the others need not be loaded."""
        quiet, rows = DaskBackend(self.reader), aligned(rows)
        edges = np.cumsum((0, *rows.X.chunks[-2])).tolist()
        chosen: Array = np.zeros((1, 1), int)
        if rows.weights is not None and len(edges) > 2:
            peaks = quiet.run(Pass(_heaviest, merge=_stack), Rows(rows.weights))
            chosen = peaks.argmax(axis=-2, keepdims=True)
        anchors: tuple[Array, Array] = (0.0, 0.0)
        for index in np.unique(chosen):  # the members of a batch may differ in their choice
            found = quiet.run(Pass(_anchor), rows.between(edges[index], edges[index + 1]))
            anchors = tree_map(functools.partial(np.where, chosen == index), found, anchors)
        return anchors

    def take_rows(self, rows: Rows, index: Array) -> Rows:
        return tree_map(lambda array: array[..., index, :], rows)

    def apply(self, X: Array, coef: Array) -> Array:
        return self.affine(X, coef, np.zeros_like(coef[..., :1, :]))

    def affine(self, X: Array, coef: Array, intercept: Array) -> Array:
        """Lazily, and in chunks of the same kind as X's."""
        X = X.rechunk({axis: -1 for axis in range(X.ndim) if axis != X.ndim - 2})
        batch = np.broadcast_shapes(X.shape[:-2], coef.shape[:-2])
        X = X[(None,) * (len(batch) + 2 - X.ndim)]
        return X.map_blocks(
            functools.partial(_predict_chunk, coef, intercept),
            chunks=(*batch, X.chunks[-2], coef.shape[-1]),
            meta=da.utils.meta_from_array(X, dtype=coef.dtype),
        )


def aligned(rows: Rows) -> Rows:
    """Dask arrays that all have X's row chunks, none of them empty, and are whole otherwise."""
    X = rows.X if isinstance(rows.X, da.Array) else da.from_array(rows.X, name=False)
    if X.npartitions > X.numblocks[-2]:  # whole rows of such chunks could be far too large
        X = X.rechunk((*[-1] * (X.ndim - 2), "auto", -1))
    heights = tuple(height for height in X.chunks[-2] if height)

    def align(array: Array) -> Array:
        chunks = (*array.shape[:-2], heights, array.shape[-1])
        if isinstance(array, da.Array):
            return array.rechunk(chunks, method="tasks")
        return da.from_array(array, chunks, name=False)

    return tree_map(align, rows._replace(X=X))


# What follows runs on the workers.


def _owner(chunk: Array) -> Backend:
    return backends.of(chunk) or backends.NUMPY


def _read_chunk(
    job: Pass, reader: str | None, present: list[bool], entries: int, *chunks: Array
) -> Array:
    backend = _owner(chunks[0]) if reader is None else backends.get(reader)
    if backend.name == "numpy":
        cpu_launch.expect(entries)

    def readable(chunk: Array) -> Array:
        if np.ma.is_masked(chunk):
            raise ValueError("A Dask chunk has masked entries. Fill them, or drop their rows.")
        native = _owner(chunk).name == backend.name
        return backend.to_device(chunk if native else backends.to_host(chunk))

    with backend.numerics():
        given = map(readable, chunks)
        rows = Rows(*(next(given) if there else None for there in present))
        return _boxed(job.finish(backend, job.start(backend, rows)), rows.X.ndim)


def _boxed(result: Any, ndim: int) -> Array:
    """A record as the one entry of a chunk, so that Dask can gather records as it does numbers."""
    box = np.empty((1,) * ndim, object)
    box[(0,) * ndim] = result
    return box


def _merge_boxes(merge: Any, boxes: Array) -> Array:
    with np.errstate(all="ignore"):
        return _boxed(merge_pairwise(merge, boxes.flat), boxes.ndim)


def _heaviest(backend: Backend, weights: Rows) -> Array:
    return backend.column_maxima(backend.double(weights.X))


def _stack(first: Array, second: Array) -> Array:
    return np.concat([first, second], axis=-2)


def _anchor(backend: Backend, rows: Rows) -> tuple[Array, Array]:
    return backend.anchor(rows)


def _predict_chunk(coef: Array, intercept: Array, X: Array) -> Array:
    backend = _owner(X)
    with backend.numerics():
        coef, intercept = map_arrays(backend.to_device, (coef, intercept))
        return backend.apply(X, coef) + intercept


DASK = DaskBackend()
