"""Run tasks on as many threads as the user allows BLAS, while BLAS itself keeps to one."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

Task = TypeVar("Task")
Result = TypeVar("Result")


@functools.cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _SerialBlas:
    """BLAS thread counts are global, so the first holder saves them and the last restores them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders: set[object] = set()
        self.saved: list[tuple[Any, int]] = []

    def acquire(self, holder: object) -> int:
        """Returns the number of threads that the user allows."""
        with self.lock:
            self.holders.add(holder)
            if not self.saved:
                self.saved = [(library, library.num_threads) for library in _blas_libraries()]
                for library, _ in self.saved:
                    library.set_num_threads(1)
            return min((count for _, count in self.saved), default=os.cpu_count() or 1)

    def release(self, holder: object) -> None:
        with self.lock:
            self.holders.discard(holder)
            if not self.holders:
                for library, count in self.saved:
                    library.set_num_threads(count)
                self.saved = []

    def after_fork(self) -> None:
        """The threads that held the limit do not exist in the child."""
        self.lock, self.holders = threading.Lock(), set()
        self.release(None)


_serial_blas = _SerialBlas()
_this_thread = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_serial_blas.after_fork)


@contextlib.contextmanager
def serial_blas() -> Iterator[int]:
    """Keep BLAS to one thread, and yield the number of threads that the user allows.

    Once woken, its threads spin for a while, and would slow whatever comes next.
    """
    holder = object()
    try:
        yield _serial_blas.acquire(holder)
    finally:
        _serial_blas.release(holder)


def _start_worker() -> None:
    _this_thread.is_worker = True
    np.seterr(all="ignore")


def run(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    collect: Callable[[Iterator[Result]], Result],
) -> Result:
    """`collect(map(function, tasks))`. A task that calls this again runs its own tasks in turn."""
    if len(tasks) < 2 or getattr(_this_thread, "is_worker", False):
        return collect(map(function, tasks))
    with serial_blas() as allowed:
        pool = ThreadPoolExecutor(min(allowed, len(tasks)), initializer=_start_worker)
        try:
            return collect(pool.map(function, tasks))
        finally:
            pool.shutdown(cancel_futures=True)
