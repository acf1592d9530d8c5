"""The first layer of a backend: where its arrays live, and how it loops and branches."""

import itertools
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar

import numpy as np

from linreg.backends.trees import Array, T, map_unshared, member_count, tree_map

Function = TypeVar("Function", bound=Callable[..., Any])
Task = TypeVar("Task")


class BackendUnavailableError(RuntimeError):
    """The backend cannot run here. The message gives the cause and the remedy."""


class Device:
    on_gpu = False

    def __init__(self, name: str, xp: Any, device: Any = None) -> None:
        self.name, self.xp, self.device = name, xp, device

    def __repr__(self) -> str:
        return f"<linreg backend {self.name}>"

    def beside(self, array: Array) -> Self:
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

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return self.xp.zeros(shape, dtype=self.xp.float64, device=self.device)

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
