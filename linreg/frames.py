"""Data frames and series (pandas, polars, Arrow), read through narwhals."""

import sys
from collections import Counter
from typing import Any

import numpy as np

from linreg.backends import Array

_LIBRARIES = ("pandas", "polars", "pyarrow", "modin", "cudf")
_LEAST_SPAN = 1e-5
"""Integers that span this share of their size keep 11 digits of their spread in float64."""


def is_tabular(value: Any) -> bool:
    """Whether this is a frame or a series. It imports nothing."""
    return not isinstance(value, np.ndarray | list) and any(
        kind.__module__.partition(".")[0] in _LIBRARIES for kind in type(value).__mro__
    )


def _wrap(value: Any, name: str) -> Any:
    """A narwhals frame or series, or None for something else, such as an index."""
    import narwhals as nw

    if (arrow := sys.modules.get("pyarrow")) is not None:
        if isinstance(value, arrow.RecordBatch):
            value = arrow.Table.from_batches([value])
        elif isinstance(value, arrow.Array):
            value = arrow.chunked_array([value])
    try:
        wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} has columns of the same name. Rename them. {error}") from None
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame. Collect it first, or pass its batches in turn.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def column_names(value: Any) -> tuple[str, ...] | None:
    return _names(_wrap(value, "X")) if is_tabular(value) else None


def _names(table: Any) -> tuple[str, ...] | None:
    if hasattr(table, "columns"):
        return tuple(map(str, table.columns))
    return (str(table.name),) if table is not None and table.name else None


def read(value: Any, name: str, *, to_fit: bool = False) -> tuple[Array, tuple[str, ...] | None]:
    """The values and the names. A missing value becomes NaN: a row of weight zero may hold one."""
    table = _wrap(value, name)
    if table is None:
        return np.asarray(value), None
    # One kind of number needs no look at each column, and often no copy.
    if len(kinds := set(_native_types(value, table))) == 1:
        whole = value.to_numpy() if hasattr(value, "iloc") else table.to_numpy()
        if whole.dtype.kind in "fiub":
            return whole, _names(table)
    is_series = not hasattr(table, "columns")
    columns = [table] if is_series else list(table.iter_columns())
    single = all(str(column.dtype) in ("Float32", "Boolean") for column in columns)
    matrix = np.empty((len(table), len(columns)), np.float32 if single else np.float64, order="F")
    for place, column in enumerate(columns):
        title = name if is_series else f"Column {column.name!r} of {name}"
        matrix[:, place] = _numbers(column, title, to_fit and len(kinds) > 1)
    return matrix[:, 0] if is_series else matrix, _names(table)


def _native_types(value: Any, table: Any) -> Any:
    if not hasattr(table, "columns"):
        return [table.dtype]
    return value.dtypes if hasattr(value, "dtypes") else table.schema.values()


def _numbers(column: Any, title: str, exactly: bool) -> Array:
    dtype = column.dtype
    if not (dtype.is_numeric() or str(dtype) == "Boolean" or _holds_numbers(column)):
        remedy = (
            "Convert it to numbers in a unit of your choice"
            if dtype.is_temporal()
            else "Drop it, parse it as numbers, or code its categories as indicator columns"
        )
        raise TypeError(f"{title} is not numeric: its type is {dtype}. {remedy}.")
    values = column.to_numpy()
    if values.dtype == object:
        return np.where(column.is_null().to_numpy(), np.nan, values)
    if exactly and values.dtype.kind in "iu" and len(values):
        low, high = int(values.min()), int(values.max())
        size = max(high, -low)
        if size > 2**53 and 0 < high - low < size * _LEAST_SPAN:
            raise ValueError(
                f"{title} holds integers near {size:.1e} whose differences would be lost "
                "beside floats. Subtract its first value from it."
            )
    return values


def _holds_numbers(column: Any) -> bool:
    """pandas keeps Python numbers, and booleans with gaps, in columns of objects."""
    if str(column.dtype) != "Object":
        return False
    return all(hasattr(entry, "__float__") for entry in column.drop_nulls().to_numpy())


def aligned(X: Any, names: tuple[str, ...] | None) -> Any:
    """A frame's columns in the order of `names`, without any others. Arrays go by position."""
    given = column_names(X) if names is not None else None
    if names is None or given is None or given == names:
        return X
    if missing := [name for name in names if name not in given]:
        raise ValueError(
            f"X lacks columns that the fit was made with: {missing[:10]}. "
            f"It has {list(given[:10])}. Add or rename them."
        )
    if repeated := [name for name, count in Counter(given).items() if count > 1]:
        raise ValueError(f"X has columns of the same name: {repeated}. Rename them.")
    places = {name: place for place, name in enumerate(given)}
    return _wrap(X, "X")[:, [places[name] for name in names]].to_native()


def by_feature(values: Any, names: tuple[str, ...] | None, name: str) -> Any:
    """A pandas series that is labelled by feature, in the order of `names`. All else as it is."""
    if names is None or not hasattr(values, "iloc") or values.ndim != 1:
        return values
    labels = [str(label) for label in values.index]
    if sorted(labels) == sorted(names):
        return values.iloc[[labels.index(feature) for feature in names]]
    if any(isinstance(label, str) for label in values.index):
        raise ValueError(f"{name} is labelled {labels[:10]}, but X has {list(names[:10])}.")
    return values


def require_same_index(**named: Any) -> None:
    """Rows are matched by position, which is a mistake if pandas' labels are in another order."""
    pandas = sys.modules.get("pandas")
    kinds = () if pandas is None else (pandas.DataFrame, pandas.Series)
    labelled = [(name, value.index) for name, value in named.items() if isinstance(value, kinds)]
    for name, index in labelled[1:]:
        first_name, first = labelled[0]
        if len(index) == len(first) and not index.equals(first) and index.isin(first).all():
            raise ValueError(
                f"{first_name} and {name} have the same row labels in different orders. Use "
                f"{name}.loc[{first_name}.index] to match by label, or .to_numpy() by position."
            )
