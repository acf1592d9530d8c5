"""Data that memory or one process cannot hold: streams, memory maps, Dask and sparse matrices."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Unpack

import numpy as np

import linreg
from linreg import backends
from linreg.bench import jobs
from linreg.bench.entrants import Answer, Call, Entrant, answer_of, own
from linreg.bench.problems import Arena, Synthetic
from linreg.bench.results import Results
from linreg.bench.rivals import estimator
from linreg.bench.runner import Heat, RunOptions, run
from linreg.bench.scoring import Scorer
from linreg.bench.workloads import choose, whole_fit

_CHUNK = Synthetic(200_000, 50)
_LOOPBACK = "127.0.0.1"


def _chunks(arena: Arena, count: int) -> Iterator[tuple[Any, Any]]:
    """Chunks that all differ, cost little to make, and keep the arena's optimum.

    Each is the arena's rows, stretched about the origin and about the fitted intercept.
    """
    intercept = arena.given["intercept"]
    for stretch in np.random.default_rng(0).uniform(0.5, 2, count):
        yield arena.X * stretch, (arena.y - intercept) * stretch + intercept


@contextmanager
def _open_chunk(chunk: Synthetic, backend: str) -> Iterator[Arena]:
    X, y, coef, intercept = chunk.make()
    yield Arena(
        backends.get(backend), X, y, chunk.known_scorer(coef), given={"intercept": intercept}
    )


def _fill(X: Any, y: Any, arena: Arena) -> None:
    height = len(arena.y)
    for index, (X_chunk, y_chunk) in enumerate(_chunks(arena, len(y) // height)):
        rows = slice(index * height, (index + 1) * height)
        X[rows], y[rows] = X_chunk, y_chunk


def _stream(rows: int, scale: float) -> Heat:
    chunk = replace(_CHUNK, rows=rows).scaled(scale**0.5)
    count, held = math.ceil(100_000_000 / rows * scale**0.5), 2_000_000 // rows

    def streamed(arena: Arena) -> Answer:
        making = 0.0

        def timed_chunks() -> Iterator[tuple[Any, Any]]:
            nonlocal making
            start = time.perf_counter()
            for pair in _chunks(arena, count):
                making += time.perf_counter() - start
                yield pair
                start = time.perf_counter()

        fit = linreg.ols(timed_chunks())
        return answer_of(fit)._replace(off_clock=making)

    def in_memory(arena: Arena) -> Call:
        X, y = np.empty((held * chunk.rows, chunk.columns)), np.empty(held * chunk.rows)
        _fill(X, y, arena)
        return lambda _: answer_of(linreg.ols(X, y))

    whole = replace(chunk, rows=count * chunk.rows)
    entrants = [
        # The fit in memory goes first, and pays for any compilation.
        Entrant("in memory", in_memory, compiles=True, work=held * chunk.rows),
        replace(own("linreg", streamed, whole.rows), compiles=False),
    ]
    facts = {**whole.facts(), "target": 1 / 1.3}
    opener = partial(_open_chunk, chunk)
    title = f"Stream, {whole.label}, {count} chunks"
    return Heat(title, "numpy", opener, entrants, (held + 6) * chunk.nbytes, facts)


def _memory_map(scale: float) -> Heat:
    chunk = _CHUNK.scaled(scale)
    whole = replace(chunk, rows=30 * chunk.rows)

    @contextmanager
    def open_files(backend: str) -> Iterator[Arena]:
        with _open_chunk(chunk, backend) as arena, tempfile.TemporaryDirectory() as folder:
            X = np.memmap(Path(folder, "X"), np.float64, "w+", shape=(whole.rows, whole.columns))
            y = np.memmap(Path(folder, "y"), np.float64, "w+", shape=whole.rows)
            _fill(X, y, arena)
            X.flush()
            yield replace(arena, X=X, y=y)

    def first(rows: int) -> Callable[[Arena], Answer]:
        return lambda arena: answer_of(linreg.ols(arena.X[:rows], arena.y[:rows]))

    entrants = [
        own("linreg", first(whole.rows), whole.rows),
        replace(own("a tenth of the rows", first(whole.rows // 10), whole.rows // 10), peer=True),
    ]
    facts = {**whole.facts(), "target": 1 / 1.3}
    return Heat(
        f"Memory map, {whole.label}", "numpy", open_files, entrants, 4 * chunk.nbytes, facts
    )


def _dask(scale: float) -> Heat:
    problem = Synthetic(2_000_000, 50).scaled(scale)

    @contextmanager
    def open_cluster(backend: str) -> Iterator[Arena]:
        import dask.array
        from distributed import Client, LocalCluster, wait

        with (
            LocalCluster(
                n_workers=2,
                threads_per_worker=1,
                host=_LOOPBACK,
                dashboard_address=f"{_LOOPBACK}:0",
                worker_dashboard_address=f"{_LOOPBACK}:0",
            ) as cluster,
            Client(cluster) as client,
            problem.open(backend) as arena,
        ):

            def spread(array: Any) -> Any:
                parts = np.array_split(array, 16)
                pairs = zip(client.scatter(parts, hash=False), parts, strict=True)
                blocks = [dask.array.from_delayed(at, part.shape, part.dtype) for at, part in pairs]
                return dask.array.concatenate(blocks).persist()

            X, y = spread(arena.X), spread(arena.y)
            wait([X, y])
            yield replace(arena, X=X, y=y)

    def lstsq(arena: Arena) -> Call:
        array = import_module("dask.array")
        design = array.concatenate([array.ones_like(arena.X[:, :1]), arena.X], axis=1)
        return lambda _: Answer(
            array.linalg.lstsq(design.rechunk({1: -1}), arena.y)[0].compute()[1:]
        )

    entrants = [
        replace(jobs.fit(), requires="distributed"),
        # Its Newton solver leaves the penalty out, and one step solves least squares.
        estimator("dask-ml", "dask_ml.linear_model", "LinearRegression", solver="newton"),
        Entrant("dask-lstsq", lstsq, requires="distributed"),
    ]
    facts = {**problem.facts(), "target": 5, "rival": "dask-ml"}
    case = f"Dask, two workers, {problem.label}"
    return Heat(case, "numpy", open_cluster, entrants, 6 * problem.nbytes, facts)


def _sparse(scale: float) -> Heat:
    columns = max(20, round(50_000 * scale))
    rows, per_row = 20 * columns, 10

    @contextmanager
    def open_matrix(backend: str) -> Iterator[Arena]:
        from scipy import sparse

        rng = np.random.default_rng(0)
        where = rng.integers(columns, size=rows * per_row, dtype=np.int32)
        scales = np.geomspace(1, 10, columns)
        starts = np.arange(0, len(where) + 1, per_row, dtype=np.int32)
        X = sparse.csr_array(
            ((1 + rng.standard_normal(len(where))) * scales[where], where, starts), (rows, columns)
        )
        X.sum_duplicates()
        coef = rng.standard_normal(columns) / scales
        # Without noise, the coefficients that made y are its optimum.
        yield Arena(backends.get(backend), X, X @ coef + 1, Scorer(coef[:, None], scales))

    def sklearn(*, scaled: bool) -> Callable[[Arena], Call]:
        def prepare(arena: Arena) -> Call:
            from sklearn.linear_model import LinearRegression
            from sklearn.preprocessing import StandardScaler

            def fitted(tol: float) -> Any:
                if not scaled:
                    return LinearRegression(tol=tol).fit(arena.X, arena.y).coef_
                scaler = StandardScaler(with_mean=False)
                X = scaler.fit_transform(arena.X)
                return LinearRegression(tol=tol).fit(X, arena.y).coef_ / scaler.scale_

            # The loosest tolerance that is accurate enough is found off the clock.
            ladder = [10.0**-power for power in range(7, 14)]
            tol = next((t for t in ladder if arena.score(fitted(t)) <= jobs.ACCURACY), ladder[-1])
            return lambda _: Answer(fitted(tol))

        return prepare

    entrants = [
        jobs.fit(tol=jobs.ACCURACY),
        Entrant("sklearn", sklearn(scaled=False), requires="sklearn"),
        Entrant("sklearn-scaled", sklearn(scaled=True), requires="sklearn"),
    ]
    case = f"Sparse to 1e-6, {rows:,} × {columns:,}"
    facts = {"seed": 0, "target": 2, "rival": "sklearn"}
    return Heat(case, "numpy", open_matrix, entrants, 64 * rows * per_row, facts)


LARGE: dict[str, Callable[[float], Heat]] = {
    "stream": partial(_stream, 500_000),
    "stream-small": partial(_stream, 200_000),
    "memory-map": _memory_map,
    "dask": _dask,
    "sparse": _sparse,
}


def scale(
    only: Sequence[str] | None = None, *, scale: float = 1.0, **options: Unpack[RunOptions]
) -> Results:
    """Run the rows of `LARGE` named in `only`, with `scale` times as much data."""
    heats = [make(scale) for make in choose(LARGE, only, scale)]
    return run("scale", {"scale": scale}, heats, whole_fit(scale), ceilings=True, **options)
