"""Turn what a caller holds into a real array of its own framework, or say why it cannot be."""

import numbers
from decimal import Decimal
from typing import Any

import numpy as np

from linreg import backends, frames
from linreg.backends import NUMPY, Array, Backend

_SINGLE = ("float32", "float16", "bfloat16")
_REAL = ("float", "bfloat", "int", "uint", "bool", "longdouble", "longlong", "ulonglong")


def common_backend(**named: Any) -> Backend:
    """The one framework that these values belong to. Lists and frames go with any."""
    found: Backend | None = None
    for name, value in named.items():
        owner = None if value is None else backends.of(value)
        if found is None:
            found, first = owner, name
        elif owner is not None and owner.name != found.name:
            raise TypeError(
                f"{first} is a {found.name} array and {name} is a {owner.name} array. "
                "Convert one of them, so that both belong to the same framework."
            )
    return found or NUMPY


def real_array(value: Any, name: str) -> tuple[Array, Backend]:
    """`value` as an array of real numbers, and its owner. An array is not copied or converted."""
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value, NUMPY
    owner = backends.of(value) or NUMPY
    if owner is NUMPY and (type(value) is not np.ndarray or value.dtype == object):
        value = _on_host(value, name)
    kind = owner.dtype_name(value)
    if kind.startswith(_REAL):
        return value, owner
    if kind.startswith("complex") or kind == "clongdouble":
        remedy = "complex numbers. Fit their real and imaginary parts as separate columns"
    elif kind in ("datetime64", "timedelta64"):
        remedy = "dates or durations. Convert them to numbers in a unit of your choice"
    elif kind in ("str_", "bytes_", "str"):
        remedy = "text. Parse numbers first, and code categories as indicator columns"
    else:
        remedy = f"values of dtype {value.dtype}. Pass a plain array of real numbers"
    raise TypeError(f"{name} holds {remedy}.")


def sized_array(value: Any, name: str) -> tuple[Array, Backend]:
    """`real_array`, with the rows of a Dask array counted if need be."""
    array, owner = real_array(value, name)
    if owner is not NUMPY and backends.is_dask(array) and np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()  # which would change the caller's array
    return array, owner


def _on_host(value: Any, name: str) -> Array:
    if hasattr(type(value), "to_dask_array"):
        raise TypeError(f"{name} is a Dask frame or series. Pass {name}.to_dask_array().")
    if frames.is_tabular(value):
        value = frames.read(value, name)[0]
    rows = value if isinstance(value, list | tuple) else ()
    if _is_masked(value) or any(_is_masked(row) for row in rows):
        raise ValueError(
            f"{name} has masked entries. Fill them, or drop their rows, and pass a plain array."
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: its rows differ in length.") from error
    if array.dtype != object:
        return array
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array of numbers, not {type(value).__name__}.")
    for index, entry in np.ndenumerate(array):
        if not isinstance(entry, numbers.Real | Decimal | np.bool_):
            kind = "text" if isinstance(entry, str | bytes) else "not a real number"
            raise TypeError(
                f"{name}{list(index)} is {entry!r}, which is {kind}. "
                "Replace it with a number, or drop its row."
            )
        if isinstance(entry, int) and abs(entry) > 2**64 and float(entry) != entry:
            raise ValueError(
                f"{name}{list(index)} is {entry}, which float64 would round. "
                "Subtract an offset from its column, or convert it to float yourself."
            )
    return array.astype(np.float64)


def _is_masked(value: Any) -> bool:
    return hasattr(value, "_mask") and isinstance(value, np.ndarray) and np.ma.is_masked(value)


def move(array: Array, source: Backend, target: Backend) -> Array:
    if source is target:
        return array
    direct = source.name == target.name and not backends.is_dask(array)
    return target.to_device(array if direct else source.to_host(array))


def result_dtype(backend: Backend, array: Array) -> str:
    """The name of the dtype in which results about `array` are given."""
    return "float32" if backend.dtype_name(array) in _SINGLE else "float64"


def option_array(value: Any, name: str, backend: Backend) -> Array:
    """A numeric option as a float64 array on `backend`."""
    array, owner = real_array(value, name)
    if owner.is_traced(array) and backend.name != owner.name:
        raise TypeError(f"{name} is traced by JAX, so X must be a JAX array too.")
    return backend.double(move(array, owner, backend))


def require_non_negative(value: Any, name: str, *, strictly: bool = False) -> None:
    """Raise unless a numeric option is finite and ≥ 0. Traced values cannot be checked."""
    array, owner = real_array(value, name)
    if owner.is_traced(array):
        return
    host = owner.to_host(array)
    bad = ~((host > 0 if strictly else host >= 0) & np.isfinite(host))
    if bad.any():
        wanted = "positive" if strictly else "zero or positive"
        raise ValueError(f"{name} must be finite and {wanted}, but is {host[bad].flat[0]}.")
