"""Devices, streams, events and pinned memory. Work runs at once; its order is checked."""

import time

import numpy as np

from cupy_standin import ledger


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class _Selectable:
    """`with` makes it the thread's current device or stream."""

    def __enter__(self):
        self._previous.append(getattr(ledger.current, self._role))
        return self.use()

    def __exit__(self, *error):
        setattr(ledger.current, self._role, self._previous.pop())


class Device(_Selectable):
    _role = "device"

    def __init__(self, device=None):
        self.id = ledger.current.device if device is None else int(device)
        self._previous = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    __hash__ = None

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def use(self):
        if not 0 <= self.id < ledger.DEVICE_COUNT:
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        ledger.current.device = self.id
        return self

    def synchronize(self):
        ledger.synchronize({line: line.after.get(line, 0) for line in ledger.TIMELINES})


class Stream(_Selectable):
    _role = "stream"

    def __init__(self, null=False, non_blocking=False):
        # An ordinary stream takes turns with the null stream, so they share a timeline.
        self._timeline = ledger.Timeline() if non_blocking else ledger.NULL_STREAM
        ledger.TIMELINES.add(self._timeline)
        self._previous = []

    def use(self):
        ledger.current.stream = self
        return self

    def synchronize(self):
        ledger.synchronize(self._timeline.after)

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        self._timeline.wait_for(event._moment)


Stream.null = Stream(null=True)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._moment, self._timed, self._time = {}, not disable_timing, None

    def record(self, stream=None):
        self._moment = dict((stream or get_current_stream())._timeline.after)
        self._time = time.perf_counter() if self._timed else None

    def synchronize(self):
        ledger.synchronize(self._moment)


def get_current_stream():
    return ledger.current.stream or Stream.null


def get_elapsed_time(start_event, end_event):
    if None in (start_event._time, end_event._time) or not ledger.HOST.follows(end_event._moment):
        raise CUDARuntimeError("Both events must be timed, recorded and complete.")
    return 1000 * (end_event._time - start_event._time)


class MemoryPool:
    def used_bytes(self):
        return ledger.used_bytes()

    def total_bytes(self):
        return ledger.used_bytes()

    def free_bytes(self):
        return 0

    def get_limit(self):
        return 0

    def free_all_blocks(self):
        """Nothing is cached."""


def empty_pinned(shape, dtype=float, order="C"):
    buffer = np.empty(shape, dtype, order)
    ledger.pinned[id(buffer)] = buffer
    return buffer


def _properties(device):
    return {
        "name": b"stand-in for a GPU",
        "multiProcessorCount": 2,
        "totalGlobalMem": ledger.DEVICE_BYTES,
    }


MODULES = {
    "cupy.cuda": {
        each.__name__: each
        for each in (Device, Event, MemoryPool, Stream, get_current_stream, get_elapsed_time)
    },
    "cupy.cuda.device": {"Device": Device},
    "cupy.cuda.memory": {"OutOfMemoryError": OutOfMemoryError},
    "cupy.cuda.runtime": {
        "CUDARuntimeError": CUDARuntimeError,
        "deviceSynchronize": lambda: Device().synchronize(),
        "getDevice": lambda: ledger.current.device,
        "getDeviceCount": lambda: ledger.DEVICE_COUNT,
        "getDeviceProperties": _properties,
        "memGetInfo": lambda: (ledger.DEVICE_BYTES - ledger.used_bytes(), ledger.DEVICE_BYTES),
    },
    "cupyx": {"empty_pinned": empty_pinned},
}
