"""The one command for a GPU machine: its tests, then its speed rows, within a time limit."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from linreg import backends
from linreg.bench import jobs
from linreg.bench.entrants import Answer, Call, Entrant
from linreg.bench.problems import Arena, Synthetic
from linreg.bench.results import Location, Results
from linreg.bench.rivals import rivals
from linreg.bench.runner import Heat, RunOptions, describe, run
from linreg.bench.worker import Worker
from linreg.bench.workloads import Workload, whole_fit

_REHEARSAL_SCALE = 0.002
_STEPS = 100
_COPY_BYTES = 2**28


def gpu(
    checkout: Location = ".",
    *,
    rehearse: bool = False,
    seconds: float = 450.0,
    **options: Unpack[RunOptions],
) -> Results:
    """Run the speed rows for up to half of `seconds`, and the checkout's tests for the rest.

    A rehearsal takes the same path on the CPU, with NumPy in CuPy's place and small problems.
    """
    start = time.monotonic()
    if not Path(checkout, "tests").is_dir():
        raise ValueError(f"{Path(checkout).resolve()} has no tests folder; name the checkout")
    if find_spec("pytest") is None:
        raise ModuleNotFoundError("the GPU tests need pytest; install it", name="pytest")
    names, unusable = (["jax", "numpy"], {}) if rehearse else _gpu_backends()
    scale = _REHEARSAL_SCALE if rehearse else 1.0
    heats = [heat for name in names for heat in gpu_heats(name, scale)]
    options = {"timeout": 20.0, **options, "deadline": start + seconds / 2}
    results = run("gpu", {"rehearsal": rehearse}, heats, whole_fit(scale), ceilings=True, **options)
    results.skipped |= unusable
    results.tests = _run_tests(Path(checkout), results.folder, start + seconds - time.monotonic())
    results.save()
    return results


def _gpu_backends() -> tuple[list[str], dict[str, str]]:
    usable, unusable = [], {}
    for name in ("jax", "cupy"):  # JAX has fewer entrants, and leaves its spare time to CuPy
        with Worker() as worker:
            found = describe(name, worker)
        if found.get("on_gpu"):
            usable.append(name)
        else:
            unusable[name] = found.get("detail", "It sees only the CPU.")
    if not usable:
        reasons = " ".join(f"{name}: {reason}" for name, reason in unusable.items())
        raise backends.BackendUnavailableError(f"no GPU is usable; rehearse on the CPU. {reasons}")
    return usable, unusable


def gpu_heats(backend: str, scale: float) -> list[Heat]:
    """In each, the library's default comes first, then its candidate variants, then the peers."""
    variants: dict[str, Any] = {"linreg": None}
    if backend == "cupy":
        candidates = import_module("linreg.backends.gpu_candidates").CANDIDATES
        variants |= {f"linreg:{name}": make for name, make in candidates.items()}
    fits = [_variant(jobs.fit, name, make) for name, make in variants.items()]
    steps = [_variant(partial(jobs.descent, "data"), *variant) for variant in variants.items()]
    lstsq = rivals("torch", "cuml", "cupy-lstsq", "jax-lstsq", "sklearn-ridge-gpu")
    tall = Synthetic(10_000_000, 100)
    loads = [
        Workload("OLS", tall, [*fits, *lstsq], 2, target_seconds=0.006),
        Workload(
            f"{_STEPS} descent steps, data form", tall, [*steps, jobs.TIDY_LOOP], None,
            pose=partial(jobs.pose_descent, steps=_STEPS), reads=_STEPS,
            target_seconds=0.0035 * _STEPS,
        ),
        Workload("OLS", Synthetic(50, 4, batch=1_000_000), [*fits, *rivals("torch")], 2),
        Workload(
            "OLS from host memory", tall, [jobs.fit(backend=backend), _PINNED_COPY], 0.7,
            pose=_moved_to_host,
        ),
        Workload("OLS", replace(tall, columns=10), [*fits, *rivals("torch")], None),
    ]  # fmt: skip
    if scale != 1:
        loads = [
            replace(at, problem=at.problem.scaled(scale), target=None, target_seconds=None)
            for at in loads
        ]
    return [
        replace(load.heat(copies=1), backend=backend, open=partial(_open_on_device, load))
        for load in loads
    ]


def _variant(entrant: Callable[..., Entrant], name: str, make: Any) -> Entrant:
    """The variant's backend is made in the worker, which alone may touch the device."""

    def prepare(arena: Arena) -> Call:
        return entrant(backend=make and make()).prepare(arena)

    return replace(entrant(), name=name, prepare=prepare)


@contextmanager
def _open_on_device(load: Workload, name: str) -> Iterator[Arena]:
    backend = backends.get(name)
    X, y, coef, _ = load.problem.make(name)
    arena = load.pose(Arena(backend, X, y, load.problem.known_scorer(backend.to_host(coef))))
    del X, y
    yield arena


def _moved_to_host(arena: Arena) -> Arena:
    return replace(arena, X=arena.backend.to_host(arena.X), y=arena.backend.to_host(arena.y))


def _pinned_copy(arena: Arena) -> Call:
    """Send as many bytes as X holds from pinned memory, which is the most the link can do."""
    pieces = -(-arena.X.nbytes // _COPY_BYTES)
    size = arena.X.size // pieces
    target = arena.backend.xp.empty(size)
    if arena.backend.name == "cupy":
        send = partial(target.set, import_module("cupyx").empty_pinned(size))
    else:
        send = partial(np.copyto, target, np.ones(size))

    def call(_: int | None) -> Answer:
        for _ in range(pieces):
            send()
        return Answer(None)

    return call


_PINNED_COPY = Entrant("pinned-copy", _pinned_copy, ("numpy", "cupy"))


def _run_tests(checkout: Path, folder: Path | None, seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-k", "cupy or jax", "-q", "--tb=short"]
    if find_spec("xdist") is not None:
        command += ["-n", str(min(8, os.cpu_count() or 1))]
    with subprocess.Popen(
        command, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as tests:
        try:
            output = tests.communicate(timeout=max(seconds - 10, 0))[0]
            status = "passed" if tests.returncode == 0 else "failed"
        except subprocess.TimeoutExpired:
            status, output = "timed out", b""
            tests.send_signal(signal.SIGINT)  # pytest then reports what it has seen
            with suppress(subprocess.TimeoutExpired):
                output = tests.communicate(timeout=10)[0]
            tests.kill()
    if folder is not None:
        (folder / "tests.log").write_bytes(output)
    summary = output.decode(errors="replace").strip().rpartition("\n")[2]
    return {"status": status, "summary": summary}
