"""Send slabs to the GPU through two pinned buffers, so that copies overlap with computation."""

import itertools
from collections.abc import Iterator
from typing import Any

import cupy
import cupyx
import numpy as np

from linreg.backends import threads
from linreg.backends.rows import Rows
from linreg.backends.trees import Array, tree_map

_STAGED_BYTES = 2**22
"""One thread stages this much at a time. A single thread could not keep the link busy."""


class _Buffer:
    """Pinned and device memory for one array of a slab, or of any shorter one."""

    def __init__(self, array: Array) -> None:
        dtype = array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.dtype(np.float64)
        self.pinned = cupyx.empty_pinned(array.size, dtype)
        self.device = cupy.empty(array.size, dtype)

    def send(self, array: Array, stream: Any) -> Array:
        if abs(array.strides[-2]) < abs(array.strides[-1]) and array.ndim == 2:
            return self.send(array.T, stream).T  # transposing on the host would be slow
        pinned, device = self.pinned[: array.size], self.device[: array.size]
        staged = pinned.reshape(array.shape)
        height = max(1, _STAGED_BYTES * len(array) // array.nbytes)
        parts = [slice(top, top + height) for top in range(0, len(array), height)]
        threads.run(lambda part: np.copyto(staged[part], array[part]), parts, _wait)
        device.set(pinned, stream=stream)
        return device.reshape(array.shape)


def _wait(tasks: Iterator[None]) -> None:
    list(tasks)


def feed(slabs: list[Rows]) -> Iterator[Rows]:
    """Each slab on the current GPU. Queue all work on one before asking for the next."""
    work, copies = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    buffers = [tree_map(_Buffer, slab) for slab in slabs[:2]]
    # The pool may have handed out memory that earlier work is still using.
    free = [work.record()] * 2
    try:
        for slab, turn in zip(slabs, itertools.cycle((0, 1))):
            free[turn].synchronize()
            sent = tree_map(lambda buffer, array: buffer.send(array, copies), buffers[turn], slab)
            work.wait_event(copies.record())
            yield sent
            free[turn] = work.record()
    finally:
        copies.synchronize()  # no copy may outlive its buffers
