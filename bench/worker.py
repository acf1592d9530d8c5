"""A process that runs trials, so that a crash, a hang or a lack of memory costs only one row."""

import math
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import IO, Any

import psutil

from linreg.bench.rivals import NotApplicableError

Reply = dict[str, Any]
Stage = Callable[[], AbstractContextManager[Any]]
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # else JAX reserves most of a GPU
    "SCIPY_ARRAY_API": "1",  # scikit-learn takes device arrays only with this set
}
_GRACE_SECONDS = 10


class Worker:
    """Runs tasks in a child process, which is started again after it dies.

    A stage is a context manager whose value, such as a large problem, is kept for as long as
    tasks name the same stage. A failure comes back as a `status` and a `detail`.
    """

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline
        self._process: subprocess.Popen[bytes] | None = None
        self._stage: Stage | None = None

    def attempt(self, stage: Stage, task: Callable[[Any], Reply], timeout: float) -> Reply:
        if stage is not self._stage:
            self._stage = None
            failure = self._ask(("enter", stage), math.inf)
            if failure:
                return {**failure, "at_setup": True}
            self._stage = stage
        return self._ask(("run", task), timeout)

    def _ask(self, request: tuple[str, Any], timeout: float) -> Reply:
        import cloudpickle  # sends functions and classes from scripts and notebooks by value

        timeout = min(timeout, self.deadline - time.monotonic(), threading.TIMEOUT_MAX)
        if timeout <= 0:
            return {"status": "timed out", "detail": "the run's time was used up"}
        process = self._process or self._start()
        assert process.stdin is not None
        with suppress(BrokenPipeError):  # the reader reports the death
            pickle.dump(cloudpickle.dumps(request), process.stdin)
            process.stdin.flush()
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            self.stop()
            return {"status": "timed out", "detail": f"stopped after {timeout:.3g} s"}
        if reply is None:
            code = process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            self.stop()
            return {"status": "crashed", "detail": "; ".join([f"exit status {code}", *last_words])}
        return reply

    def _start(self) -> "subprocess.Popen[bytes]":
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self._replies: queue.Queue[Reply | None] = queue.Queue()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**_ENVIRONMENT, **os.environ, "PYTHONPATH": _search_path()},
        )
        arguments = (self._process.stdout, self._replies)
        threading.Thread(target=_read_replies, args=arguments, daemon=True).start()
        return self._process

    def stop(self, *, gently: bool = False) -> None:
        """End the process and its children. Gently, it first gets to leave its stage."""
        process, self._process, self._stage = self._process, None, None
        if process is None:
            return
        assert process.stdin is not None
        family = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True)
        with suppress(BrokenPipeError):
            process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS if gently else 0)
        process.kill()
        process.wait()
        for child in family:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self._log.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.stop(gently=failure is None)


def _search_path() -> str:
    return os.pathsep.join(entry or os.curdir for entry in sys.path)


def _read_replies(stream: IO[bytes], replies: "queue.Queue[Reply | None]") -> None:
    with stream, suppress(EOFError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(stream))
    replies.put(None)


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    with ExitStack() as stage:
        value = None
        while requests.peek(1):  # type: ignore[attr-defined]
            try:
                kind, function = pickle.loads(pickle.load(requests))
                if kind == "enter":
                    value = None
                    stage.close()
                    value, reply = stage.enter_context(function()), {}
                else:
                    reply = function(value)
            except NotApplicableError as error:
                reply = {"status": "skipped", "detail": str(error)}
            except Exception as error:
                exhausted = isinstance(error, MemoryError) or "out of memory" in str(error).lower()
                status = "out of memory" if exhausted else "failed"
                reply = {"status": status, "detail": f"{type(error).__name__}: {error}"}
            pickle.dump(reply, replies)
            replies.flush()


def main() -> None:
    warnings.simplefilter("ignore")  # the scorer judges each answer
    with os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)  # what an entrant prints must not reach the channel
        _serve(sys.stdin.buffer, channel)
