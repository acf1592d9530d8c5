"""Runs heats, one process per backend, and saves each row as it comes."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import psutil
from tqdm import tqdm

from linreg import backends
from linreg.bench import measuring
from linreg.bench.entrants import Entrant
from linreg.bench.problems import Arena
from linreg.bench.results import Location, Results, begin
from linreg.bench.trials import Curve, Row, WholeFit
from linreg.bench.worker import Worker

Trial = Curve | WholeFit


class RunOptions(TypedDict, total=False):
    """What every suite takes; see `run`."""

    out: Location | None
    resume: bool
    overwrite: bool
    timeout: float
    deadline: float
    progress: bool


@dataclass(frozen=True)
class Heat:
    """One case on one backend. `facts` are copied into each entrant's row."""

    case: str
    backend: str
    open: Callable[[str], AbstractContextManager[Arena]]
    entrants: Sequence[Entrant]
    host_bytes: int
    facts: dict[str, Any] = field(default_factory=dict)


def run(
    suite: str,
    settings: dict[str, Any],
    heats: Sequence[Heat],
    trial: Trial,
    *,
    ceilings: bool = False,
    out: Location | None = None,
    resume: bool = False,
    overwrite: bool = False,
    timeout: float = 600.0,
    deadline: float = math.inf,
    progress: bool = False,
) -> Results:
    """Run every entrant of every heat that `out` does not already hold.

    An entrant is stopped after `timeout` seconds, and nothing runs past `deadline`, which is a
    time on `time.monotonic`. Each backend gets an equal share of the time that is left.
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be positive: {timeout}")
    if not heats:
        raise ValueError("there is nothing to run; name at least one backend")
    for heat in heats:
        _check(heat)
    results = begin(suite, settings, out, resume=resume, overwrite=overwrite)
    waiting = [(heat, _to_run(heat, results)) for heat in heats]
    results.save()  # a folder that cannot be written fails before the work, not after
    total = sum(len(entrants) for _, entrants in waiting)
    with tqdm(total=total, disable=not progress, leave=False, unit="entrant") as bar:
        names = list(dict.fromkeys(heat.backend for heat, entrants in waiting if entrants))
        for index, backend in enumerate(names):
            own = [(heat, entrants) for heat, entrants in waiting if heat.backend == backend]
            bar.set_description(f"starting {backend}")
            share = (deadline - time.monotonic()) / (len(names) - index)
            with Worker(time.monotonic() + share) as worker:
                if not _admit(backend, worker, results, ceilings):
                    bar.total -= sum(len(entrants) for _, entrants in own)
                    continue
                for heat, entrants in own:
                    rows = _rows(heat, entrants, trial, worker, timeout)
                    for entrant in entrants:
                        bar.set_description(f"{heat.case}: {entrant.name} on {backend}")
                        results.rows.append(next(rows))
                        results.save()
                        bar.update()
    results.save()
    return results


def _check(heat: Heat) -> None:
    if heat.backend not in backends.NAMES:
        raise ValueError(f"unknown backend {heat.backend!r}; choose from {backends.NAMES}")
    for name, count in Counter(entrant.name for entrant in heat.entrants).items():
        if count > 1:
            raise ValueError(f"two entrants are named {name!r}; give each its own name")
    free = psutil.virtual_memory().available
    if heat.host_bytes > free:
        raise MemoryError(
            f"{heat.case} needs {heat.host_bytes / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB "
            "are free; choose a smaller size"
        )


def _to_run(heat: Heat, results: Results) -> list[Entrant]:
    done = {row["entrant"] for row in results.where(case=heat.case, backend=heat.backend)}
    eligible = [entrant for entrant in heat.entrants if heat.backend in entrant.backends]
    for entrant in eligible:
        if not entrant.installed:
            results.skipped[entrant.name] = f"{entrant.requires} is not installed"
    return [entrant for entrant in eligible if entrant.installed and entrant.name not in done]


def _admit(backend: str, worker: Worker, results: Results, ceilings: bool) -> bool:
    """Record the backend's device, or why it cannot be used."""
    if backend not in results.backends:
        reply = describe(backend, worker, ceilings)
        if "detail" in reply:
            results.skipped[backend] = reply["detail"]
            return False
        results.backends[backend] = reply
        results.skipped.pop(backend, None)
    return True


def describe(backend: str, worker: Worker, ceilings: bool = False) -> dict[str, Any]:
    """The backend's device and ceilings, or a `detail` that says why it is unusable."""
    return worker.attempt(nullcontext, lambda _: _describe(backend, ceilings), math.inf)


def _describe(name: str, ceilings: bool) -> dict[str, Any]:
    try:
        backend = backends.get(name)
    except backends.BackendUnavailableError as error:
        return {"detail": str(error)}
    rates = measuring.ceilings(backend) if ceilings else {}
    return {"device": backend.device_name(), "on_gpu": backend.on_gpu, **rates}


def _rows(
    heat: Heat, entrants: list[Entrant], trial: Trial, worker: Worker, timeout: float
) -> Iterator[Row]:
    stage = partial(heat.open, heat.backend)
    reply: Row = {}
    for entrant in entrants:
        if not reply.get("at_setup"):  # a problem that could not be made is not tried again
            reply = worker.attempt(stage, partial(trial, entrant=entrant), timeout)
        names = {"case": heat.case, "backend": heat.backend, "entrant": entrant.name}
        yield {**names, "peer": entrant.peer, "work": entrant.work, **heat.facts, **reply}
