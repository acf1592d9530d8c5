"""Recognise a stream of chunks, and take each chunk apart into X, y and weights."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from linreg import backends, frames

_FORMS = "A chunk is (X, y), (X, y, weights), or a frame whose target column y names."


class _Counted(Protocol):
    @property
    def n_rows(self) -> int: ...


Part = TypeVar("Part", bound=_Counted)


def is_name(value: Any) -> bool:
    """Whether this names one column or several."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(entry, str) for entry in value)
    return isinstance(value, str)


def is_stream(X: Any, y: Any) -> bool:
    if hasattr(X, "shape"):
        return False
    if isinstance(X, Iterator):
        return True
    if not (y is None or is_name(y)) or not isinstance(X, Iterable) or isinstance(X, str | dict):
        return False
    if isinstance(X, list | tuple):
        return bool(X) and _is_chunk(X[0], y)
    return backends.of(X) is None and not hasattr(X, "collect")  # which a lazy frame has


def _is_chunk(value: Any, y: Any) -> bool:
    """Tell a list of chunks from a list of rows."""
    if y is not None:
        return frames.is_tabular(value)
    if isinstance(value, list | tuple):
        return len(value) in (2, 3) and hasattr(value[0], "__len__")
    return hasattr(value, "n_rows")


def split(table: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights, where names in `y` and `sample_weight` pick columns of `table`."""
    names = frames.column_names(table)
    if names is None:
        raise TypeError(f"y holds text ({y!r:.60}), which can name columns only if X is a frame.")
    targets = (y,) if isinstance(y, str) else tuple(y)
    taken = (*targets, sample_weight) if isinstance(sample_weight, str) else targets
    if missing := [name for name in taken if name not in names]:
        raise ValueError(
            f"y or sample_weight is the text {missing[0]!r}, which names no column of X. "
            f"Its columns are {list(names[:20])}."
        )

    def column(name: str) -> Any:
        return frames.read(frames.aligned(table, (name,)), "X")[0][:, 0]

    frames.require_same_index(X=table, sample_weight=sample_weight)
    return (
        frames.aligned(table, tuple(name for name in names if name not in taken)),
        column(y) if isinstance(y, str) else frames.aligned(table, targets),
        column(sample_weight) if isinstance(sample_weight, str) else sample_weight,
    )


def unpack(chunk: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    if y is not None:
        return split(chunk, y, sample_weight)
    if not isinstance(chunk, list | tuple) or len(chunk) not in (2, 3):
        raise TypeError(f"It is a {type(chunk).__name__}, and y names no column. {_FORMS}")
    return chunk[0], chunk[1], chunk[2] if len(chunk) == 3 else None


def read_each(
    read: Callable[[Any], Part], chunks: Iterable[Any], y: Any, sample_weight: Any
) -> Iterator[Part]:
    """`read(chunk)` for each chunk, with the chunk's place added to any complaint."""
    by_name = is_name(y) and isinstance(sample_weight, str | None)
    if not by_name and (y is not None or sample_weight is not None):
        raise TypeError(
            "Beside chunks, y and sample_weight can only be column names, and alpha must be "
            f"given as alpha=. {_FORMS}"
        )
    index = top = 0
    for chunk in chunks:
        try:
            part = read(chunk)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Chunk {index}, which starts at row {top:,}: {error}") from None
        del chunk  # so that it is freed before the next one is made
        index, top = index + 1, top + part.n_rows
        yield part
    if not index:
        raise ValueError("There are no chunks. An iterator can be read only once.")
