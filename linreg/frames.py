"""Data frames and series (pandas, polars, Arrow), read through narwhals."""

import sys
from collections import Counter
from typing import Any

import numpy as np

from linreg.backends import Array

_LIBRARIES = ("pandas", "polars", "pyarrow", "modin", "cudf")


def is_tabular(value: Any) -> bool:
    """Whether this is a frame or a series. It imports nothing."""
    return not isinstance(value, np.ndarray | list) and any(
        kind.__module__.partition(".")[0] in _LIBRARIES for kind in type(value).__mro__
    )


def _wrap(value: Any, name: str) -> Any:
    """A narwhals frame, or None for something else that the library offers, such as an index."""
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
    if not is_tabular(value) or (table := _wrap(value, "X")) is None:
        return None
    if hasattr(table, "columns"):
        return tuple(map(str, table.columns))
    return (str(table.name),) if table.name else None


def to_array(value: Any, name: str) -> Array:
    """Missing values become NaN, so that a row of weight zero may hold them."""
    import narwhals as nw

    table = _wrap(value, name)
    if table is None:
        return np.asarray(value)
    is_series = isinstance(table, nw.Series)
    schema = {table.name: table.dtype} if is_series else table.schema
    for label, dtype in schema.items():
        if not (dtype.is_numeric() or dtype == nw.Boolean or _holds_numbers(table, label)):
            place = name if is_series else f"Column {label!r} of {name}"
            remedy = (
                "Convert it to numbers in a unit of your choice"
                if dtype.is_temporal()
                else "Drop it, parse it as numbers, or code its categories as indicator columns"
            )
            raise TypeError(f"{place} is not numeric: its type is {dtype}. {remedy}.")
    if len(set(schema.values())) == 1 and (whole := table.to_numpy()).dtype != object:
        return whole  # often without a copy
    single = all(dtype in (nw.Float32, nw.Boolean) for dtype in schema.values())
    columns = [table] if is_series else list(table.iter_columns())
    matrix = np.empty((len(table), len(columns)), np.float32 if single else np.float64, order="F")
    for place, column in enumerate(columns):
        values, missing = column.to_numpy(), column.is_null().to_numpy()
        matrix[:, place] = np.where(missing, np.nan, values) if missing.any() else values
    return matrix[:, 0] if is_series else matrix


def _holds_numbers(table: Any, label: Any) -> bool:
    """pandas keeps Python numbers, and booleans with gaps, in columns of objects."""
    column = table.get_column(label) if hasattr(table, "columns") else table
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
