"""R² from mergeable sums, for rows whose predictions should not all be held in one place."""

import functools
from typing import Any, NamedTuple

import numpy as np

from linreg import chunks, frames, inputs, placement
from linreg.arrays import option_array
from linreg.backends import NUMPY, Array, Backend, Rows, compiled
from linreg.backends.trees import merge_pairwise, tree_map


class _Tally(NamedTuple):
    """Norms take the place of sums of squares, which could leave float64's range."""

    weight: Array  # (1, 1); NaN if any weight is negative
    origin: Array  # (1, k), a value of y
    mean: Array  # about the origin
    spread: Array  # the norm of y about its mean
    error: Array  # the norm of the residual


class _Part(NamedTuple):
    n_rows: int
    tally: _Tally | None


def applies(X: Any, y: Any) -> bool:
    return chunks.is_stream(X, y) or chunks.is_name(y) or placement.is_spread(X)


def r2(
    coef: Array, intercept: Array, names: tuple[str, ...] | None, X: Any, y: Any, sample_weight: Any
) -> float:
    """The mean over targets, for one problem's `coef`, (p,) or (p, k), and `intercept`."""
    coef = option_array(coef, "coef", NUMPY).reshape(len(coef), -1)
    intercept = option_array(intercept, "intercept", NUMPY).reshape(1, -1)

    def read(X: Any, y: Any, weights: Any) -> _Part:
        data = inputs.read(frames.aligned(X, names), y, weights, None, False, may_be_empty=True)
        backend, rows = data.backend, data.rows(())
        if data.batch or (rows.p, rows.k) != coef.shape:
            raise ValueError(
                f"X has shape {tuple(data.X.shape)} and y has {rows.k} targets, but the fit has "
                f"{len(coef)} features and {coef.shape[1]} targets."
            )
        if not rows.n:
            return _Part(0, None)
        with backend.numerics():
            tally = _count(backend, rows, backend.to_device(coef), backend.to_device(intercept))
        return _Part(rows.n, tree_map(backend.to_host, tally))

    if chunks.is_stream(X, y):
        parts = chunks.read_each(
            lambda chunk: read(*chunks.unpack(chunk, y, sample_weight)), X, y, sample_weight
        )
    else:
        whole = chunks.split(X, y, sample_weight) if chunks.is_name(y) else (X, y, sample_weight)
        parts = iter([read(*whole)])
    with NUMPY.numerics():
        total = merge_pairwise(_merge_on_host, (part.tally for part in parts))
        if total is None or not total.weight > 0:
            raise ValueError("A score needs rows, and weights that are not negative or all zero.")
        constant = (total.error == 0) + 0 * total.error
        scores = np.where(total.spread == 0, constant, 1 - (total.error / total.spread) ** 2)
    return float(scores.mean())


def _merge_on_host(first: _Tally | None, second: _Tally | None) -> _Tally | None:
    return _merge(NUMPY, first, second) if first and second else first or second


@compiled
def _count(backend: Backend, rows: Rows, coef: Array, intercept: Array) -> _Tally:
    merge = functools.partial(_merge, backend)
    return _Tally(*backend.fold(_tally, rows, coef, intercept, merge=merge))


def _tally(backend: Backend, block: Rows, coef: Array, intercept: Array) -> _Tally:
    xp, truth = backend.xp, backend.double(block.Y)
    weights = xp.ones_like(truth[:, :1]) if block.weights is None else backend.double(block.weights)
    weight = backend.column_sums(xp.where(weights < 0, xp.nan, weights))

    def present(values: Array) -> Array:
        return xp.where(weights == 0, 0.0, values)

    def norm(values: Array) -> Array:
        values = present(values) * xp.sqrt(weights)
        size = backend.column_maxima(xp.abs(values))
        return size * xp.sqrt(backend.column_sums((values / xp.where(size > 0, size, 1.0)) ** 2))

    origin = xp.where(weight > 0, backend.column_maxima(xp.where(weights > 0, truth, -xp.inf)), 0.0)
    shares = weights / xp.where(weight > 0, weight, 1.0)
    mean = backend.column_sums(present(truth - origin) * shares)
    error = truth - (backend.apply(block.X, coef) + intercept)
    return _Tally(weight, origin, mean, norm(truth - origin - mean), norm(error))


def _merge(backend: Backend, first: _Tally, second: _Tally) -> _Tally:
    xp, weight = backend.xp, first.weight + second.weight
    heavy = tree_map(functools.partial(xp.where, first.weight >= second.weight), first, second)
    light = tree_map(functools.partial(xp.where, first.weight >= second.weight), second, first)
    share = light.weight / xp.where(weight > 0, weight, 1.0)
    distance = (light.origin - heavy.origin) + (light.mean - heavy.mean)
    between = distance * xp.sqrt(heavy.weight * share)
    spread = xp.hypot(xp.hypot(heavy.spread, light.spread), between)
    error = xp.hypot(heavy.error, light.error)
    return _Tally(weight, heavy.origin, heavy.mean + share * distance, spread, error)
