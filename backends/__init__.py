"""The array-API shim: one object per framework, which supplies primitives and no algorithms."""

import dataclasses
import functools
import importlib
import sys
import threading
from typing import Any

import numpy as np

from linreg.backends.base import Backend, compiled
from linreg.backends.device import BackendUnavailableError
from linreg.backends.numpy import NumpyBackend
from linreg.backends.rows import Frame, Gradient, Gram, Rows, Units
from linreg.backends.trees import Array

__all__ = [
    "NAMES",
    "NUMPY",
    "Array",
    "Backend",
    "BackendUnavailableError",
    "Frame",
    "Gradient",
    "Gram",
    "Rows",
    "Units",
    "compiled",
    "get",
    "is_dask",
    "let_through_jit",
    "of",
    "to_host",
]

NAMES = ("numpy", "cupy", "jax")
NUMPY = NumpyBackend()
_PACKAGES = {"cupy": "cupy-cuda12x or cupy-cuda13x, to match your driver", "jax": "jax"}
_pytrees: set[type] = set()
_pytree_lock = threading.Lock()


def get(name: str) -> Backend:
    """The backend of this name, importing its framework if need be."""
    if name not in NAMES:
        raise ValueError(f"backend={name!r} is unknown. Choose one of {', '.join(NAMES)}.")
    return NUMPY if name == "numpy" else _load(name)


def of(array: Any) -> Backend | None:
    """The backend that owns `array`, or None for a list, a frame or another plain value."""
    if isinstance(array, np.ndarray):
        return NUMPY
    for name, kind in (("jax", "Array"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(name), kind, ())):
            return _load(name).beside(array)
    for module, name in (("scipy.sparse", "numpy"), ("cupyx.scipy.sparse", "cupy")):
        if (sparse := sys.modules.get(module)) is not None and sparse.issparse(array):
            found: Backend = importlib.import_module("linreg.backends.sparse").backend_for(name)
            return found.beside(array.data) if name == "cupy" else found
    if is_dask(array):
        return importlib.import_module("linreg.backends.dask").DASK  # type: ignore[no-any-return]
    if hasattr(array, "__array_namespace__") and not isinstance(array, np.generic):
        return _portable(array.__array_namespace__(), array.device)
    return None


def to_host(value: Any) -> Any:
    """Any framework's array, or a plain value, as a NumPy array."""
    return (of(value) or NUMPY).to_host(value)


def is_dask(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


def let_through_jit(record: type, constants: tuple[str, ...]) -> None:
    """Make a dataclass a pytree if JAX is in use. Its `constants` are the fields without arrays."""
    if record not in _pytrees and (jax := sys.modules.get("jax")) is not None:
        with _pytree_lock:
            if record not in _pytrees:
                arrays = [f.name for f in dataclasses.fields(record) if f.name not in constants]
                jax.tree_util.register_dataclass(record, arrays, constants)
                _pytrees.add(record)


@functools.cache
def _load(name: str) -> Backend:
    try:
        module = importlib.import_module(f"linreg.backends.{name}")
    except ImportError as error:
        raise BackendUnavailableError(
            f"The {name} backend cannot be imported ({error}). Install {_PACKAGES[name]}."
        ) from error
    backend: Backend = getattr(module, f"{name.capitalize()}Backend")()
    return backend


@functools.cache
def _portable(xp: Any, device: Any) -> Backend:
    return Backend(xp.__name__, xp, device)
