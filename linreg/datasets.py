"""Seeded least-squares problems with a chosen condition number and a known optimum.

Random rows are whitened exactly, then mixed by a matrix that has the wanted singular values. The
noise is made orthogonal to every column, so the coefficients that made y are also its
least-squares fit. Rows are made in blocks, on the device that will hold them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_writeable_array
from numpy.typing import DTypeLike, NDArray

from linreg import backends

__all__ = ["SPECTRA", "Problem", "make_problem"]

Floats = NDArray[np.floating[Any]]
_BLOCK_ENTRIES = 1 << 21

# Each maps positions from 0 to 1, and the ratio of last to first, to singular values.
SPECTRA: dict[str, Callable[[Floats, float], Floats]] = {
    "geometric": lambda at, least: least**at,
    "linear": lambda at, least: (1 - at) + at * least,
    "clustered": lambda at, least: np.where(at < 0.5, 1.0, least),
    "one-large": lambda at, least: np.where(at == 0, 1.0, least),
    "one-small": lambda at, least: np.where(at < 1, 1.0, least),
}


class Problem(NamedTuple):
    """X and y, and the coefficients and intercept that fit them best."""

    X: Any
    y: Any
    coef: Any
    intercept: Any


def make_problem(
    rows: int,
    columns: int,
    *,
    batch: int | None = None,
    targets: int | None = None,
    dtype: DTypeLike = "float64",
    condition: float = 10.0,
    spectrum: str = "geometric",
    correlation: float | None = None,
    tails: float | None = None,
    scales: float = 1.0,
    offset: float = 0.0,
    noise: float = 0.1,
    seed: int = 0,
    backend: str = "numpy",
) -> Problem:
    """Make a problem whose least-squares solution is known, up to the rounding of X and y.

    Args:
        batch: the number of independent problems, on a leading axis.
        targets: the number of columns of y. By default y has no such axis.
        condition: the ratio of largest to smallest singular value of the standardised columns.
        spectrum: how the singular values lie between those two; a key of `SPECTRA`.
        correlation: in place of `condition` and `spectrum`, give columns i and j the correlation
            `correlation ** abs(i - j)`.
        tails: draw rows from Student's t with these degrees of freedom, not from the normal.
        scales: the ratio of largest to smallest standard deviation of a column.
        offset: each column's mean, in its own standard deviations.
        noise: the standard deviation of the residual, before it is made orthogonal to X.
        seed: fixes the optimum and XᵀX on every backend. The rows differ between backends.
    """
    members = 1 if batch is None else batch
    k = 1 if targets is None else targets
    dtype = np.dtype(dtype)
    _require(min(columns, members, k) >= 1, "columns, batch and targets must be at least 1")
    _require(rows > columns, f"a unique optimum needs more rows than columns: {rows} × {columns}")
    _require(dtype.name in ("float32", "float64"), f"dtype must be float32 or float64: {dtype}")
    _require(1 <= condition < math.inf, f"condition must be finite and at least 1: {condition}")
    _require(spectrum in SPECTRA, f"spectrum must be one of {', '.join(SPECTRA)}: {spectrum!r}")
    _require(abs(correlation or 0) < 1, f"correlation must lie within (-1, 1): {correlation}")
    _require(tails is None or 1 <= tails < math.inf, f"tails must be at least 1: {tails}")
    _require(1 <= scales < math.inf, f"scales must be finite and at least 1: {scales}")
    _require(math.isfinite(offset + noise), f"offset and noise must be finite: {offset}, {noise}")

    device = backends.get(backend)
    xp = device.xp
    stored = getattr(xp, dtype.name)
    with device.numerics():
        in_place = is_writeable_array(xp.zeros(1))
    _refuse_oversize(members * rows * (columns + k) * dtype.itemsize * (2 - in_place), device)

    rng = np.random.default_rng(seed)
    deviations = np.geomspace(1, scales, columns)
    if correlation is None:
        singular = SPECTRA[spectrum](np.linspace(0, 1, columns), 1 / condition)
        mixing = _with_unit_columns(singular, rng)
    else:
        lags = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
        mixing = np.linalg.cholesky(float(correlation) ** lags).T
    coef = rng.standard_normal((members, columns, k)) / deviations[:, None]
    intercept = rng.standard_normal((members, 1, k))
    # The row for the column of ones carries the means.
    from_white = np.vstack([offset * deviations, mixing * deviations])

    with device.numerics():
        draws = _Draws(device, rows, columns, k, tails, seed)
        parts = (device.to_device(part) for part in (from_white, coef, intercept))
        blocks = _blocks(draws, noise, stored, *parts)
        X, y = _stack(blocks, xp, (members * rows, columns, k), stored, in_place)
        lead = () if batch is None else (batch,)
        trail = () if targets is None else (targets,)
        return Problem(
            xp.reshape(X, (*lead, rows, columns)),
            xp.reshape(y, (*lead, rows, *trail)),
            device.to_device(coef.reshape(*lead, columns, *trail)),
            device.to_device(intercept.reshape((*lead, *trail))),
        )


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def _refuse_oversize(needed: int, device: backends.Backend) -> None:
    free = device.free_memory()
    if needed > free:
        raise MemoryError(
            f"this problem needs {needed:,} bytes and {device.name} has {free:,} free; "
            "ask for fewer rows, or for float32"
        )


def _with_unit_columns(singular: Floats, rng: np.random.Generator) -> Floats:
    """A random square matrix with unit columns and singular values in the given proportions.

    Plane rotations keep the singular values, and each brings one column to unit length
    (Davies and Higham, 2000).
    """
    size = len(singular)
    rotation = np.linalg.qr(rng.standard_normal((size, size))).Q
    rows = rotation * (singular / np.sqrt(np.mean(singular**2)))
    excess = np.sum(rows**2, axis=1) - 1
    for _ in range(size - 1):
        short, long = np.argmin(excess), np.argmax(excess)
        if excess[short] * excess[long] >= 0:
            break
        inner = rows[short] @ rows[long]
        root = np.sqrt(inner**2 - excess[short] * excess[long])
        angle = np.arctan2(excess[short], inner + np.copysign(root, inner))
        cos, sin = np.cos(angle), np.sin(angle)
        rows[[short, long]] = np.array([[cos, -sin], [sin, cos]]) @ rows[[short, long]]
        excess[short], excess[long] = 0, excess[short] + excess[long]
    return np.asarray(rows.T)


@dataclass(frozen=True)
class _Draws:
    """Random rows [1, z, e] that come out the same each time, so none need be kept."""

    device: backends.Backend
    rows: int
    columns: int
    targets: int
    tails: float | None
    seed: int

    @property
    def block_rows(self) -> int:
        return max(1, _BLOCK_ENTRIES // (1 + self.columns + self.targets))

    def blocks(self, first: int, members: int) -> Iterator[Any]:
        xp = self.device.xp
        for start in range(0, self.rows, self.block_rows):
            shape = (members, min(self.block_rows, self.rows - start))
            rng = np.random.default_rng([self.seed, first, start])
            drawn = self.device.random_normal(
                int(rng.integers(2**31)), (*shape, self.columns + self.targets), xp.float64
            )
            if self.tails is not None:
                stretch = np.sqrt(self.tails / rng.chisquare(self.tails, (*shape, 1)))
                drawn = drawn * self.device.to_device(stretch)
            yield xp.concat([xp.ones((*shape, 1), dtype=xp.float64), drawn], axis=-1)


def _blocks(
    draws: _Draws, noise: float, dtype: Any, from_white: Any, coef: Any, intercept: Any
) -> Iterator[tuple[Any, Any]]:
    """Consecutive blocks of X and y: a few whole members, or some rows of one."""
    xp, width = draws.device.xp, 1 + draws.columns
    together = max(1, draws.block_rows // draws.rows)
    for first in range(0, coef.shape[0], together):
        own = slice(first, min(first + together, coef.shape[0]))
        members = own.stop - first
        gram = sum(_gram(block, xp) for block in draws.blocks(first, members)) / draws.rows
        gram = xp.asarray(gram)
        whiten = xp.matrix_transpose(xp.linalg.inv(xp.linalg.cholesky(gram[:, :width, :width])))
        explained = whiten @ (xp.matrix_transpose(whiten) @ gram[:, :width, width:])
        to_features = whiten @ from_white
        for block in draws.blocks(first, members):
            drawn, errors = block[..., :width], block[..., width:]
            X = xp.astype(drawn @ to_features, dtype, copy=False)
            signal = xp.astype(X, xp.float64, copy=False) @ coef[own, ...] + intercept[own, ...]
            y = xp.astype(signal + noise * (errors - drawn @ explained), dtype, copy=False)
            yield xp.reshape(X, (-1, draws.columns)), xp.reshape(y, (-1, draws.targets))


def _gram(block: Any, xp: Any) -> Any:
    return xp.matrix_transpose(block) @ block


def _stack(
    blocks: Iterator[tuple[Any, Any]],
    xp: Any,
    sizes: tuple[int, int, int],
    dtype: Any,
    in_place: bool,
) -> tuple[Any, Any]:
    if not in_place:
        X_blocks, y_blocks = zip(*blocks, strict=True)
        return xp.concat(X_blocks), xp.concat(y_blocks)
    rows, columns, targets = sizes
    X, y = xp.empty((rows, columns), dtype=dtype), xp.empty((rows, targets), dtype=dtype)
    start = 0
    for X_block, y_block in blocks:
        stop = start + X_block.shape[0]
        X[start:stop, :], y[start:stop, :] = X_block, y_block
        start = stop
    return X, y
