"""What entrants are given: a synthetic problem or the user's arrays, placed on a backend."""

import math
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from linreg import backends, datasets
from linreg.bench.scoring import Scorer, as_columns, least_squares_scorer

# Up to here, rounding X and y to float64 moves the optimum by less than any solver's error.
_KNOWN_OPTIMUM_CONDITION = 1e3


@dataclass(frozen=True)
class Arena:
    """One problem, ready on one backend, with the function that scores an answer to it."""

    backend: backends.Backend
    X: Any
    y: Any
    score: Callable[[Any], float]
    weights: Any = None
    transfer_seconds: float = 0.0
    given: dict[str, Any] = field(default_factory=dict)  # settings that all entrants share


@dataclass(frozen=True)
class Synthetic:
    """The arguments of `linreg.datasets.make_problem`, with a memory order and row weights."""

    rows: int = 1_000_000
    columns: int = 100
    batch: int | None = None
    targets: int | None = None
    dtype: str = "float64"
    condition: float = 10.0
    spectrum: str = "geometric"
    correlation: float | None = None
    tails: float | None = None
    scales: float = 1.0
    offset: float = 1.0
    noise: float = 0.1
    seed: int = 0
    order: str = "C"
    weighted: bool = False

    @property
    def label(self) -> str:
        shape = f"{self.rows:,} × {self.columns:,}"
        return shape if self.batch is None else f"{self.batch:,} problems of {shape}"

    @property
    def nbytes(self) -> int:
        entries = (self.batch or 1) * self.rows * (self.columns + (self.targets or 1))
        return entries * np.dtype(self.dtype).itemsize

    def facts(self) -> dict[str, Any]:
        return asdict(self)

    def check(self) -> None:
        """Raise at once for any argument that `make` would refuse."""
        if self.order not in ("C", "F"):
            raise ValueError(f"order must be C or F: {self.order!r}")
        if self.rows <= self.columns:
            raise ValueError(f"a unique optimum needs more rows than columns: {self.label}")
        batch, targets = (size and min(size, 2) for size in (self.batch, self.targets))
        replace(self, rows=4, columns=min(self.columns, 2), batch=batch, targets=targets).make()

    def scaled(self, share: float) -> Self:
        """With this share of the problems in a batch, or else of the rows."""
        if self.batch is not None:
            return replace(self, batch=max(2, round(self.batch * share)))
        least = min(self.rows, 200 + 2 * self.columns)
        return replace(self, rows=max(least, round(self.rows * share)))

    def make(self, backend: str = "numpy") -> datasets.Problem:
        options = self.facts()
        del options["order"], options["weighted"]
        return datasets.make_problem(**options, backend=backend)

    def known_scorer(self, coef: Any) -> Scorer:
        truth = coef if self.targets else coef[..., None]
        return Scorer(truth, np.geomspace(1, self.scales, self.columns))

    @contextmanager
    def open(self, backend: str) -> Iterator[Arena]:
        """Make the problem on the host, so that every backend is given the same floats."""
        X, y, coef, _ = self.make()
        X = np.asfortranarray(X) if self.order == "F" else X
        weights = None
        if self.weighted:
            weights = np.random.default_rng(self.seed).uniform(0.5, 2, self.rows).astype(X.dtype)
        known = self.dtype == "float64" and self.condition <= _KNOWN_OPTIMUM_CONDITION
        if known and weights is None and X.size > 100_000:
            scorer = self.known_scorer(coef)
        else:
            scorer = least_squares_scorer(X, y, weights)
        arena = _place(backends.get(backend), scorer, X, y, weights)
        del X, y
        yield arena


class Arrays:
    """The user's own problem. X is (..., n, p), and y is (..., n) or (..., n, k)."""

    def __init__(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        self.X, self.y = _floats("X", X), _floats("y", y)
        self.weights = None if sample_weight is None else _floats("sample_weight", sample_weight)
        if self.X.ndim == 1:
            self.X = self.X[:, None]
        if as_columns(self.y, self.X).shape[:-1] != self.X.shape[:-1]:
            raise ValueError(f"X of shape {self.X.shape} does not match y of shape {self.y.shape}")
        rows = self.X.shape[-2]
        if self.weights is not None and (self.weights.shape != (rows,) or self.weights.min() < 0):
            raise ValueError(f"sample_weight must be {rows} numbers, none of them negative")
        self.label = " × ".join(f"{size:,}" for size in self.X.shape)
        self.nbytes = self.X.nbytes + self.y.nbytes

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read the arrays `X`, `y` and, if it is there, `sample_weight` from an .npz file."""
        with Path(path).open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError(f"{path} is not an .npz file; write one with numpy.savez")
        with np.load(path) as stored:
            if not {"X", "y"} <= set(stored):
                raise ValueError(f"{path} must hold arrays named X and y; it has {list(stored)}")
            return cls(stored["X"], stored["y"], stored.get("sample_weight"))

    def facts(self) -> dict[str, Any]:
        digest = sha256()
        for array in (self.X, self.y, self.weights):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        rows, columns = self.X.shape[-2:]
        batch = math.prod(self.X.shape[:-2]) if self.X.ndim > 2 else None
        targets = self.y.shape[-1] if self.y.ndim == self.X.ndim else None
        sizes = {"rows": rows, "columns": columns, "batch": batch, "targets": targets}
        return {**sizes, "dtype": self.X.dtype.name, "sha256": digest.hexdigest()}

    @contextmanager
    def open(self, backend: str) -> Iterator[Arena]:
        scorer = least_squares_scorer(self.X, self.y, self.weights)
        yield _place(backends.get(backend), scorer, self.X, self.y, self.weights)


def _floats(name: str, values: Any) -> Any:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must be an array of real numbers: {array.dtype}, {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity; drop or fill those rows")
    return array.astype(np.float32 if array.dtype.name == "float32" else np.float64, copy=False)


def _place(backend: backends.Backend, scorer: Scorer, X: Any, y: Any, weights: Any) -> Arena:
    with backend.numerics():
        backend.synchronize(backend.to_device(np.zeros(1)))  # starting a device is not transfer
        start = time.perf_counter()
        X, y = backend.to_device(X), backend.to_device(y)
        weights = None if weights is None else backend.to_device(weights)
        backend.synchronize((X, y))
    return Arena(backend, X, y, scorer, weights, time.perf_counter() - start)
