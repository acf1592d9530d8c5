"""Read X, y and weights into `Data`: checked shapes, on the backend that will do the work."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from linreg import backends, frames, placement, sparse_input
from linreg.arrays import common_backend, result_dtype, sized_array
from linreg.backends import NUMPY, Array, Backend, Rows
from linreg.backends.partitioned import PartitionedBackend

Shape = tuple[int, ...]


@dataclass(slots=True)
class Data:
    backend: Backend  # computes
    home: Backend  # receives the results
    X: Array  # (..., n, p)
    Y: Array  # (..., n, k)
    weights: Array  # (..., n, 1) or None
    batch: Shape  # what the leading axes broadcast to
    one_target: bool  # y had no axis of targets
    dtype: str  # of the results
    feature_names: tuple[str, ...] | None = None
    origin: tuple[Array, Array] | None = None  # rows that were subtracted from X and Y
    eps: Array = None  # (p, 1), where X is rounded more coarsely than `dtype` says
    summarised: bool = False  # the rows are stand-ins for a `Moments`: only their loss is true

    def rows(self, batch: Shape) -> Rows:
        """The arrays with the leading axes of `batch` as one."""
        if not batch:
            return Rows(self.X, self.Y, self.weights)
        return Rows(*(flatten(self.backend, a, batch) for a in (self.X, self.Y, self.weights)))


def flatten(backend: Backend, matrices: Array, batch: Shape) -> Array:
    """Give a stack of matrices one batch axis, of length 1 if it is the same for all members."""
    if matrices is None or not batch:
        return matrices
    xp, (*leading, rows, columns) = backend.xp, matrices.shape
    if math.prod(leading) not in (1, math.prod(batch)):
        matrices = xp.broadcast_to(matrices, (*batch, rows, columns))
    return xp.reshape(matrices, (-1, rows, columns))


def broadcast_batch(**leading: Shape) -> Shape:
    if not any(leading.values()):
        return ()
    try:
        return np.broadcast_shapes(*leading.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in leading.items() if shape)
        raise ValueError(
            f"The leading axes, which count independent problems, do not match: {listed}. "
            "Each must be equal to the others, or 1."
        ) from None


def as_matrix(X: Array, name: str = "X") -> Array:
    if X.ndim == 0:
        raise ValueError(f"{name} is a single number. It needs the shape (rows, features).")
    return X[:, None] if X.ndim == 1 else X


def as_targets(backend: Backend, y: Array, X: Array) -> tuple[Array, bool]:
    """y as (..., n, k), and whether it came without an axis of targets."""
    one_target = y.ndim < X.ndim
    Y = backend.as_column(y) if one_target else y
    if Y.ndim < 2 or Y.shape[-2] != X.shape[-2]:
        raise ValueError(
            f"X of shape {tuple(X.shape)} has {X.shape[-2]} rows, which y of shape "
            f"{tuple(y.shape)} does not match. y must be (..., rows), with one axis fewer than X, "
            "or (..., rows, targets)."
        )
    return Y, one_target


def as_weights(backend: Backend, weights: Array, n: int) -> Array:
    """sample_weight as (..., n, 1)."""
    shape = tuple(weights.shape)
    if shape[-1:] == (n,):
        return backend.as_column(weights)
    if shape[-2:] == (n, 1):
        return weights
    if not shape:
        return backend.xp.broadcast_to(weights, (n, 1))
    raise ValueError(f"sample_weight has shape {shape}, but X has {n} rows. Give one weight a row.")


def read(
    X: Any,
    y: Any,
    sample_weight: Any,
    backend: str | Backend | None,
    fit_intercept: bool,
    progress: bool = False,
    *,
    rereads: bool = False,
    may_be_empty: bool = False,
) -> Data:
    if y is None:
        raise TypeError("y is missing. Pass the targets after X.")
    owner = backends.of(X)
    if owner is not None and owner.is_sparse:
        X, y, backend = sparse_input.prepare(owner, X, y, backend)
    home = common_backend(X=X, y=y, sample_weight=sample_weight)
    if home is not NUMPY and isinstance(home, PartitionedBackend):
        home = NUMPY
    worker = choose_backend(backend, home)
    if worker.name != home.name and home.is_traced((X, y, sample_weight)):
        raise TypeError(f"backend={worker.name!r} cannot work on arrays that JAX is tracing.")

    names = None
    if (tabular := frames.is_tabular(X)) or frames.is_tabular(y):
        frames.require_same_index(X=X, y=y, sample_weight=sample_weight)
    if tabular:
        X, names = frames.read(X, "X", to_fit=True)
    X, x_owner = sized_array(X, "X")
    y, y_owner = sized_array(y, "y")
    X = as_matrix(X)
    Y, one_target = as_targets(y_owner, y, X)
    if 0 in (X.shape[-1], Y.shape[-1]) or (0 in (*X.shape, *Y.shape) and not may_be_empty):
        missing = {X.shape[-1]: "X has no columns", X.shape[-2]: "X has no rows"}
        raise ValueError(
            f"{missing.get(0, 'There is nothing to fit')}: X has shape {tuple(X.shape)} "
            f"and y has shape {tuple(y.shape)}."
        )
    dtype, origin, weights, leading = result_dtype(x_owner, X), None, None, ()
    if fit_intercept and (_exceeds_float64(x_owner, X) or _exceeds_float64(y_owner, Y)):
        (X, x_origin), (Y, y_origin) = _from_origin(x_owner, X), _from_origin(y_owner, Y)
        origin = x_origin, y_origin
    if sample_weight is not None:
        weights, owner = sized_array(sample_weight, "sample_weight")
        weights = as_weights(owner, weights, X.shape[-2])
        leading = weights.shape[:-2]
    batch = broadcast_batch(X=X.shape[:-2], y=Y.shape[:-2], sample_weight=leading)
    worker, rows = placement.place(worker, Rows(X, Y, weights), rereads, progress)
    if origin is not None:
        origin = worker.to_device(origin[0]), worker.to_device(origin[1])
    return Data(worker, home, *rows[:3], batch, one_target, dtype, names, origin)


def choose_backend(backend: str | Backend | None, home: Backend) -> Backend:
    if backend is None or backend == home.name:
        return home
    return backend if isinstance(backend, Backend) else backends.get(backend)


def _exceeds_float64(owner: Backend, array: Array) -> bool:
    if owner.name != "numpy" or array.dtype.kind not in "iu" or array.dtype.itemsize < 8:
        return False
    if owner.is_sparse or not array.size:
        return False
    return max(int(array.max()), -int(array.min())) > 2**53


def _from_origin(owner: Backend, array: Array) -> tuple[Array, Array]:
    """Take an exact offset from integer columns, such as nanosecond times, that would round."""
    if not _exceeds_float64(owner, array):
        return array, np.zeros((1, array.shape[-1]))
    low, high = (owner.to_host(end(axis=-2, keepdims=True)) for end in (array.min, array.max))
    origin = np.where((low > 0) | (high < 0), low >> 11 << 11, 0).astype(array.dtype)
    return array - origin, origin.astype(np.float64)
