"""Ready a sparse X, in any format, for the backend that will work on it."""

from typing import Any

from linreg.arrays import real_array
from linreg.backends import Backend, sparse

ONE_BLOCK = 2**22
"""A wide matrix of up to this many entries, gaps included, is read as one dense block."""


def prepare(
    owner: Backend, X: Any, y: Any, backend: str | Backend | None
) -> tuple[Any, Any, str | Backend | None]:
    if backend not in (None, "numpy", "cupy"):
        raise ValueError(f'backend={backend!r} takes no sparse X. Use "numpy" or "cupy".')
    with owner.numerics():
        X, y = owner.to_device(real_array(X, "X")[0]), y.toarray() if hasattr(y, "toarray") else y
        n, p = X.shape
        if p >= n and n * p <= ONE_BLOCK:
            return X.toarray(), y, backend
    return X, y, sparse.backend_for(str(backend or owner.name))
