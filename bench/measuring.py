"""Clocks and memory gauges for one call, and the ceilings of the machine that it runs on."""

import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil

from linreg.backends import Backend
from linreg.bench.entrants import Answer, Call

_SAMPLE_SECONDS = 0.003


def clock(call: Call, steps: int | None, backend: Backend) -> tuple[float, Answer]:
    """The seconds from the call to the moment that the device has its answer."""
    start = time.perf_counter()
    answer = call(steps)
    backend.synchronize(answer.value)
    return time.perf_counter() - start - answer.off_clock, answer


@contextmanager
def peak_memory(backend: Backend, *, trace: bool) -> Iterator[Callable[[], int]]:
    """Watch the rise in private memory, or in the GPU's. Call the result after the block.

    Sampling misses short peaks and memory that the allocator reuses. With `trace`, Python's and
    NumPy's allocations are also counted exactly, which slows the block.
    """
    process = psutil.Process()

    def in_use() -> int:
        if backend.on_gpu:
            return -backend.free_memory()
        info = process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))  # a mapped file is not private

    before, rise, done = in_use(), 0, threading.Event()

    def sample() -> None:
        nonlocal rise
        while not done.wait(_SAMPLE_SECONDS):
            rise = max(rise, in_use() - before)

    sampler = threading.Thread(target=sample)
    sampler.start()
    if trace:
        tracemalloc.start()
    try:
        yield lambda: rise
    finally:
        done.set()
        sampler.join()
        rise = max(rise, in_use() - before, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()


def ceilings(backend: Backend) -> dict[str, float]:
    """The best rates of reading a large matrix, and of multiplying square ones, on this backend."""
    xp = backend.xp
    side, rows = (8192, 1 << 19) if backend.on_gpu else (1536, 1 << 16)
    product = backend.jit(xp.matmul)

    def best(left: Any, right: Any) -> float:
        def call(_: int | None) -> Answer:
            return Answer(product(left, right))

        return min(clock(call, None, backend)[0] for _ in range(4))

    with backend.numerics():
        tall, vector = xp.ones((rows, 1024), dtype=xp.float64), xp.ones(1024, dtype=xp.float64)
        found = {"gb_per_s": rows * 1024 * 8 / best(tall, vector) / 1e9}
        for dtype in ("float64", "float32"):
            square = xp.ones((side, side), dtype=getattr(xp, dtype))
            found[f"gflop_per_s_{dtype}"] = 2 * side**3 / best(square, square + 1) / 1e9
    return found


def to_host(value: Any, backend: Backend) -> Any:
    if isinstance(value, tuple):
        return tuple(to_host(part, backend) for part in value)
    on_host = isinstance(value, np.ndarray | np.generic | int | float)
    return value if on_host else backend.to_host(value)
