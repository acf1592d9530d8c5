"""Run tasks on as many threads as the user allows BLAS, while BLAS itself keeps to one."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

Task = TypeVar("Task")
Result = TypeVar("Result")
CORES = os.cpu_count() or 1
THREADED_ORDER = 1500
"""From this order, a factorisation gains by BLAS's threads."""


@functools.cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _SerialBlas:
    """BLAS thread counts are global, so the first holder saves them and the last restores them.

    The pool lasts as long, so that the passes of one solve share its threads and none outlives it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders: set[object] = set()
        self.saved: list[tuple[Any, int]] = []
        self.pool: ThreadPoolExecutor | None = None

    def acquire(self, holder: object) -> int:
        """Returns the number of threads that the user allows."""
        with self.lock:
            self.holders.add(holder)
            if not self.saved:
                self.saved = [(library, library.num_threads) for library in _blas_libraries()]
                for library, _ in self.saved:
                    library.set_num_threads(1)
            return min((count for _, count in self.saved), default=CORES)

    def release(self, holder: object) -> None:
        with self.lock:
            self.holders.discard(holder)
            if self.holders:
                return
            for library, count in self.saved:
                library.set_num_threads(count)
            self.saved, pool, self.pool = [], self.pool, None
        if pool is not None:
            pool.shutdown(wait=not in_task())  # an interrupted task may be the last holder

    def submit(self, job: Callable[[], None]) -> Future[None]:
        """For a holder."""
        with self.lock:
            self.pool = self.pool or ThreadPoolExecutor(CORES, "linreg")
            return self.pool.submit(job)

    def after_fork(self) -> None:
        """The threads that held the limit do not exist in the child."""
        self.lock, self.holders, self.pool = threading.Lock(), set(), None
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


def in_task() -> bool:
    return getattr(_this_thread, "in_task", False)


def run(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    collect: Callable[[Iterator[Result]], Result],
) -> Result:
    """`collect(map(function, tasks))`. A task that calls this again runs its own tasks in turn."""
    if len(tasks) < 2 or in_task():
        return collect(map(function, tasks))
    with serial_blas() as allowed:
        results = _shared_out(function, tasks, min(allowed, len(tasks)) - 1)
        with contextlib.closing(results):
            return collect(results)


def _shared_out(
    function: Callable[[Task], Result], tasks: Sequence[Task], helpers: int
) -> Generator[Result, None, None]:
    """The results in order. The calling thread works too, which halves a pool's overhead."""
    waiting, done = collections.deque(enumerate(tasks)), dict[int, Result]()

    def take_one() -> bool:
        try:
            place, task = waiting.popleft()
        except IndexError:
            return False
        try:
            _this_thread.in_task = True
            done[place] = function(task)
        finally:
            _this_thread.in_task = False
        return True

    def help_out() -> None:
        with np.errstate(all="ignore"):
            while take_one():
                pass

    jobs: list[Future[None]] = []
    try:
        jobs.extend(_serial_blas.submit(help_out) for _ in range(helpers))
        for place in range(len(tasks)):
            while place not in done and take_one():
                pass
            if place not in done:
                for job in _started(jobs):
                    job.result()
            yield done.pop(place)
    finally:
        waiting.clear()
        wait(_started(jobs))


def _started(jobs: list[Future[None]]) -> list[Future[None]]:
    """Withdraw those that still queue, perhaps behind another caller's."""
    return [job for job in jobs if not job.cancel()]
