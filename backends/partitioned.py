"""Rows that lie in partitions: each pass runs where they are, and the host does the small algebra.

A partition is read by the backend that owns it, with that backend's tuned primitives.
"""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from linreg.backends.base import Backend, compiled
from linreg.backends.device import Task
from linreg.backends.numpy import NumpyBackend
from linreg.backends.rows import Extents, Frame, Gradient, Gram, Rows
from linreg.backends.trees import Array, T, add, leaves, merge_pairwise, tree_map


def map_arrays(function: Callable[[Array], Array], tree: T) -> T:
    """Apply `function` to the leaves that are arrays, and keep plain numbers as they are."""
    return tree_map(lambda leaf: function(leaf) if hasattr(leaf, "shape") else leaf, tree)


class Pass(NamedTuple):
    """`function(backend, rows, *arguments)` on every partition, merged in row order on the host."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    merge: Callable[[Any, Any], Any] = add
    least_rows: int | None = None  # given if `function` takes one block, not a whole partition

    def start(self, backend: Backend, rows: Rows) -> list[Any]:
        """Queue the work on one partition. The results stay on the device until `finish`."""
        function, arguments = self.function, map_arrays(backend.to_device, self.arguments)
        if self.least_rows is None:
            return [function(backend, rows, *arguments)]
        if self.merge is add or backend.name == "numpy":
            options = {"merge": self.merge, "least_rows": self.least_rows}
            return [_fold(backend, rows, *arguments, function=function, **options)]
        # Any other merge may have been written for the host's arrays.
        height = max(backend.block_rows(rows), self.least_rows)
        blocks = (rows.between(top, top + height) for top in range(0, rows.n, height))
        return [_call(backend, block, *arguments, function=function) for block in blocks]

    def finish(self, backend: Backend, results: list[Any]) -> Any:
        with np.errstate(all="ignore"):
            return merge_pairwise(self.merge, (map_arrays(backend.to_host, r) for r in results))


@compiled
def _call(backend: Backend, *arguments: Any, function: Callable[..., T]) -> T:
    return function(backend, *arguments)


@compiled
def _fold(backend: Backend, *arguments: Any, function: Callable[..., T], **options: Any) -> T:
    return backend.fold(function, *arguments, **options)


@compiled
def _gram(backend: Backend, rows: Rows, frame: Frame, *, single: bool) -> Gram:
    return backend.gram(rows, frame, single=single)


@compiled
def _gradient(backend: Backend, rows: Rows, frame: Frame, theta: Array) -> Gradient:
    return backend.gradient(rows, frame, theta)


@compiled
def _column_moments(backend: Backend, rows: Rows, frame: Frame) -> tuple[Array, Array]:
    return backend.column_moments(rows, frame)


@compiled
def _extents(backend: Backend, rows: Rows, frame: Frame) -> Extents:
    return backend.extents(rows, frame)


def _block_invalid(backend: Backend, block: Rows) -> tuple[Array, Array]:
    """The number of rows, and that of the first invalid one, or infinity."""
    xp, valid = backend.xp, True
    for values in leaves(block[:2]):
        valid = xp.all(xp.isfinite(backend.double(values)), axis=-1) & valid
    if block.weights is not None:
        weights = backend.double(block.weights[:, 0])
        valid = (weights == 0) | (valid & (weights > 0) & (weights < xp.inf))
    first = xp.min(xp.where(valid, xp.inf, backend.double(backend.arange(block.n))))
    return xp.zeros_like(first) + block.n, first


def _in_sequence(backend: Backend, first: Any, second: Any) -> tuple[Array, Array]:
    return first[0] + second[0], backend.xp.minimum(first[1], first[0] + second[1])


def first_invalid_row(backend: Backend, rows: Rows) -> int:
    """Found where the rows are, so that only the block at fault need be fetched."""
    _, first = backend.fold(_block_invalid, rows, merge=functools.partial(_in_sequence, backend))
    return int(min(float(first), rows.n))


class PartitionedBackend(NumpyBackend, abc.ABC):
    @abc.abstractmethod
    def run(self, job: Pass, rows: Rows) -> Any:
        """The merged result of `job`, in host arrays."""

    def run_tasks(
        self,
        function: Callable[[Task], T],
        tasks: Sequence[Task],
        collect: Callable[[Iterator[T]], T],
    ) -> T:
        """In turn, since each pass keeps the devices or the workers busy by itself."""
        return Backend.run_tasks(self, function, tasks, collect)

    def map_members(self, function: Callable[..., T], arguments: Any, size: int) -> T:
        return Backend.map_members(self, function, arguments, size)

    def expect(self, rows: Rows, passes: int) -> None:
        """The host reads no rows itself."""

    def fold(
        self,
        function: Callable[..., T],
        rows: Rows,
        *arguments: Any,
        merge: Callable[[T, T], T] = add,
        least_rows: int = 1,
    ) -> T:
        result: T = self.run(Pass(function, arguments, merge, least_rows), rows)
        return result

    def gram(self, rows: Rows, frame: Frame, *, single: bool = False) -> Gram:
        return Gram(*self.run(Pass(functools.partial(_gram, single=single), (frame,)), rows))

    def gradient(self, rows: Rows, frame: Frame, theta: Array) -> Gradient:
        return Gradient(*self.run(Pass(_gradient, (frame, theta)), rows))

    def column_moments(self, rows: Rows, frame: Frame) -> tuple[Array, Array]:
        sums, squares = self.run(Pass(_column_moments, (frame,)), rows)
        return sums, squares

    def extents(self, rows: Rows, frame: Frame) -> Extents:
        larger = functools.partial(tree_map, np.maximum)
        return Extents(*self.run(Pass(_extents, (frame,), larger), rows))

    def invalid_rows_start(self, rows: Rows) -> int:
        return first_invalid_row(self, rows)

    def prefers_single(self, rows: Rows) -> bool:
        """Its corrections are further passes, which cost more here than the arithmetic saves."""
        return False
