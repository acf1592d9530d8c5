"""Scores of predictions, computed in float64 where the arrays live.

Arrays are (n,), (n, k), or (..., n, k) for a batch. Each function returns the mean over targets,
or with `per_target=True` one value for each.
"""

from collections.abc import Callable
from typing import Any

from linreg.arrays import common_backend, move, real_array
from linreg.backends import NUMPY, Array, Backend
from linreg.backends.partitioned import PartitionedBackend
from linreg.inputs import as_matrix, as_weights, broadcast_batch

__all__ = ["mae", "mse", "r2", "rmse"]

_Mean = Callable[[Array], Array]
_Score = Callable[[Backend, Array, Array, _Mean], Array]


def mse(y_true: Any, y_pred: Any, *, sample_weight: Any = None, per_target: bool = False) -> Any:
    """Mean squared error."""
    return _evaluate(_mse, y_true, y_pred, sample_weight, per_target)


def rmse(y_true: Any, y_pred: Any, *, sample_weight: Any = None, per_target: bool = False) -> Any:
    """Root of the mean squared error."""
    return _evaluate(_rmse, y_true, y_pred, sample_weight, per_target)


def mae(y_true: Any, y_pred: Any, *, sample_weight: Any = None, per_target: bool = False) -> Any:
    """Mean absolute error."""
    return _evaluate(_mae, y_true, y_pred, sample_weight, per_target)


def r2(y_true: Any, y_pred: Any, *, sample_weight: Any = None, per_target: bool = False) -> Any:
    """The share of variance explained. A constant target scores 1 if it is met exactly, else 0."""
    return _evaluate(_r2, y_true, y_pred, sample_weight, per_target)


def _mse(backend: Backend, truth: Array, error: Array, mean: _Mean) -> Array:
    return mean(error * error)


def _mae(backend: Backend, truth: Array, error: Array, mean: _Mean) -> Array:
    return mean(backend.xp.abs(error))


def _size(backend: Backend, values: Array) -> Array:
    """A divisor that keeps the squares of `values` in range."""
    largest = backend.column_maxima(backend.xp.abs(values))
    return backend.xp.where(largest > 0, largest, 1.0)


def _rmse(backend: Backend, truth: Array, error: Array, mean: _Mean) -> Array:
    size = _size(backend, error)
    return size * backend.xp.sqrt(mean((error / size) ** 2))


def _r2(backend: Backend, truth: Array, error: Array, mean: _Mean) -> Array:
    xp, size = backend.xp, _size(backend, truth)
    total, left = mean((truth / size - mean(truth / size)) ** 2), mean((error / size) ** 2)
    explained = 1 - left / xp.where(total == 0, 1.0, total)
    return xp.where(total == 0, backend.double(left == 0) + 0 * left, explained)


def _evaluate(score: _Score, y_true: Any, y_pred: Any, weights: Any, per_target: bool) -> Any:
    backend = common_backend(y_true=y_true, y_pred=y_pred, sample_weight=weights)
    if isinstance(backend, PartitionedBackend):
        backend = NUMPY  # targets are narrow enough to fetch
    xp = backend.xp

    def read(value: Any, name: str) -> Array:
        return backend.double(move(*real_array(value, name), backend))

    with backend.numerics():
        truth = as_matrix(read(y_true, "y_true"), "y_true")
        predicted = as_matrix(read(y_pred, "y_pred"), "y_pred")
        if truth.shape[-2:] != predicted.shape[-2:] or 0 in truth.shape:
            raise ValueError(
                f"y_true has shape {tuple(truth.shape)} and y_pred has shape "
                f"{tuple(predicted.shape)}. They need the same rows, at least one, and targets."
            )
        broadcast_batch(y_true=truth.shape[:-2], y_pred=predicted.shape[:-2])
        # Scores need y_true only about its mean, and a shift by one of its values is exact.
        error, shares, origin = truth - predicted, None, backend.column_maxima(truth)
        if weights is not None:
            shares = as_weights(backend, read(weights, "sample_weight"), truth.shape[-2])
            usable = xp.all(shares >= 0) & xp.all(backend.column_sums(shares) > 0)
            if not backend.is_traced(usable) and not usable:
                raise ValueError("sample_weight must be zero or positive, and not all zero.")
            shares = shares / backend.column_sums(shares)
            origin = backend.column_maxima(xp.where(shares > 0, truth, -xp.inf))
            error, truth = xp.where(shares == 0, 0.0, error), xp.where(shares == 0, origin, truth)

        def mean(values: Array) -> Array:
            if shares is None:
                return backend.column_sums(values) / values.shape[-2]
            return backend.column_sums(shares * values)

        scores = score(backend, truth - origin, error, mean)[..., 0, :]
        result = scores if per_target else xp.mean(scores, axis=-1)
        return float(result) if backend is NUMPY and result.ndim == 0 else result
