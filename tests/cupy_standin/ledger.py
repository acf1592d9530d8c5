"""What the simulated GPU has been asked to do: counts, memory, and the order of its streams."""

import contextlib
import dataclasses
import threading
import weakref

import numpy as np

DEVICE_COUNT = 2
DEVICE_BYTES = 2**33


class RaceError(AssertionError):
    """On a GPU, the result would depend on timing."""


@dataclasses.dataclass(eq=False)
class Counts:
    syncs: int = 0  # times that the host waited for the device, downloads included
    launches: int = 0  # array operations; on a GPU, some are several kernels
    uploads: int = 0
    upload_bytes: int = 0
    largest_upload: int = 0
    downloads: int = 0
    download_bytes: int = 0
    hidden_copy_bytes: int = 0  # what CuPy would copy to suit cuBLAS
    live_bytes: int = 0  # like the peak, above the level at which counting began
    peak_bytes: int = 0


_open = []
_lock = threading.RLock()


@contextlib.contextmanager
def counting():
    counts = Counts()
    _open.append(counts)
    try:
        yield counts
    finally:
        _open.remove(counts)


def count(**amounts):
    with _lock:
        for counts in tuple(_open):
            for name, amount in amounts.items():
                setattr(counts, name, getattr(counts, name) + amount)
            counts.peak_bytes = max(counts.peak_bytes, counts.live_bytes)
            counts.largest_upload = max(counts.largest_upload, amounts.get("upload_bytes", 0))


class Timeline:
    """A stream's progress, and how far it is known to come after each other stream."""

    def __init__(self):
        self.after = {}

    def wait_for(self, moment):
        for timeline, tick in tuple(moment.items()):
            self.after[timeline] = max(tick, self.after.get(timeline, 0))

    def follows(self, moment):
        return all(self.after.get(line, 0) >= tick for line, tick in tuple(moment.items()))

    def advance(self):
        self.wait_for(HOST.after)
        self.after[self] = self.after.get(self, 0) + 1
        return {self: self.after[self]}


HOST, NULL_STREAM = Timeline(), Timeline()
TIMELINES = weakref.WeakSet([NULL_STREAM])
_in_flight = []


class _Current(threading.local):
    device = 0
    stream = None

    @property
    def timeline(self):
        return NULL_STREAM if self.stream is None else self.stream._timeline


current = _Current()


def synchronize(moment):
    count(syncs=1)
    with _lock:
        HOST.wait_for(moment)
        done = [copy for copy in _in_flight if HOST.follows(copy[0])]
        _in_flight[:] = [copy for copy in _in_flight if not HOST.follows(copy[0])]
    if any(source.tobytes() != snapshot for _, source, snapshot in done):
        raise RaceError("A pinned buffer was changed while the device was still reading it.")


def watch_upload(moment, source):
    with _lock:
        _in_flight.append((moment, source, source.tobytes()))


@dataclasses.dataclass
class Allocation:
    size: int
    device: int
    written: dict = dataclasses.field(default_factory=dict)
    read: dict = dataclasses.field(default_factory=dict)


_allocations = {}
pinned = weakref.WeakValueDictionary()


def owner(values):
    while isinstance(values.base, np.ndarray):
        values = values.base
    return values


def allocation(values):
    """The record of the device memory behind `values`, which is made on first sight."""
    buffer = owner(values)
    if id(buffer) not in _allocations:
        _allocations[id(buffer)] = Allocation(buffer.nbytes, current.device)
        weakref.finalize(buffer, _free, id(buffer))
        count(live_bytes=buffer.nbytes)
    return _allocations[id(buffer)]


def _free(key):
    count(live_bytes=-_allocations.pop(key).size)


def used_bytes():
    return sum(each.size for each in tuple(_allocations.values()) if each.device == current.device)


def access(reads, writes, timeline=None):
    """Queue work on a stream, which must come after all that it depends on."""
    timeline = timeline or current.timeline
    with _lock:
        moment = timeline.advance()
        needed = [memory.written for memory in (*reads, *writes)] + [m.read for m in writes]
        if not all(map(timeline.follows, needed)):
            raise RaceError("Two streams use the same device memory with no event between them.")
        for memory in reads:
            memory.read.update(moment)
        for memory in writes:
            memory.written, memory.read = moment, {}
    return moment
