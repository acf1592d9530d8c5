"""Read whatever a fit takes as X: arrays, a frame that holds y too, `Moments`, or chunks."""

from collections.abc import Iterable, Iterator
from typing import Any

from linreg import backends, frames, inputs
from linreg.backends import Backend
from linreg.backends.trees import merge_pairwise
from linreg.inputs import Data
from linreg.moments import Moments

_CHUNK_FORMS = (
    "A chunk is (X, y), (X, y, weights), a Moments, or a frame whose target column y names."
)


def read(
    X: Any,
    y: Any,
    sample_weight: Any,
    backend: str | Backend | None,
    fit_intercept: bool,
    progress: bool = False,
) -> Data:
    if type(X) is not Moments and _is_stream(X, y):
        if not all(given is None or _is_name(given) for given in (y, sample_weight)):
            raise TypeError(f"y and sample_weight cannot be arrays beside chunks. {_CHUNK_FORMS}")
        return _gather(X, y, sample_weight, backend, progress).as_data(backend, fit_intercept)
    if isinstance(X, Moments):
        if y is not None or sample_weight is not None:
            raise TypeError(
                "Moments already hold y and the weights, so pass neither. "
                "Give alpha by name, as in ridge(moments, alpha=1.0)."
            )
        return X.as_data(backend, fit_intercept)
    if _is_name(y):
        X, y, sample_weight = _split(X, y, sample_weight)
    return inputs.read(X, y, sample_weight, backend, fit_intercept)


def _is_name(value: Any) -> bool:
    """Whether this names one column or several."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(entry, str) for entry in value)
    return isinstance(value, str)


def _is_stream(X: Any, y: Any) -> bool:
    if isinstance(X, Iterator):
        return True
    if not (y is None or _is_name(y)) or not isinstance(X, Iterable) or isinstance(X, str):
        return False
    if isinstance(X, list | tuple):
        return bool(X) and _is_chunk(X[0], y)
    return not hasattr(X, "shape") and backends.of(X) is None and not hasattr(X, "collect")


def _is_chunk(value: Any, y: Any) -> bool:
    """Tell a list of chunks from a list of rows."""
    if y is not None:
        return frames.is_tabular(value)
    if isinstance(value, list | tuple):
        return bool(value) and hasattr(value[0], "__len__") and len(value) in (2, 3)
    return isinstance(value, Moments)


def _split(table: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights, where names in `y` and `sample_weight` pick columns of `table`."""
    names = frames.column_names(table)
    if names is None:
        raise TypeError(f"y holds text ({y!r:.60}), but X is not a frame with columns to name.")
    targets = (y,) if isinstance(y, str) else tuple(y)
    taken = (*targets, sample_weight) if isinstance(sample_weight, str) else targets
    if missing := [name for name in taken if name not in names]:
        raise ValueError(f"X has no column named {missing[0]!r}. It has {list(names[:20])}.")

    def column(name: str) -> Any:
        return frames.to_array(frames.aligned(table, (name,)), "X")[:, 0]

    return (
        frames.aligned(table, tuple(name for name in names if name not in taken)),
        column(y) if isinstance(y, str) else frames.aligned(table, targets),
        column(sample_weight) if isinstance(sample_weight, str) else sample_weight,
    )


def _summarise(chunk: Any, y: Any, sample_weight: Any, backend: str | Backend | None) -> Moments:
    if y is not None:
        return Moments.of(*_split(chunk, y, sample_weight), backend=backend)
    if sample_weight is None:
        if isinstance(chunk, Moments):
            return chunk
        if isinstance(chunk, list | tuple) and len(chunk) in (2, 3):
            return Moments.of(*chunk, backend=backend)
    raise TypeError(f"It is a {type(chunk).__name__}, and y names no column. {_CHUNK_FORMS}")


def _gather(
    chunks: Iterable[Any], y: Any, sample_weight: Any, backend: str | Backend | None, progress: bool
) -> Moments:
    def parts() -> Iterator[Moments]:
        layout, index, top = None, 0, 0
        for chunk in chunks:
            try:
                part = _summarise(chunk, y, sample_weight, backend)
                # Columns are matched here, where a mismatch can be laid at one chunk's door.
                layout = layout or part.without_rows()
                part = layout + part
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"Chunk {index}, which starts at row {top:,}: {error}") from None
            del chunk  # so that the next one need not share memory with it
            index, top = index + 1, top + part.n_rows
            yield part
        if layout is None:
            raise ValueError("There are no chunks to fit. An iterator can be read only once.")

    return merge_pairwise(Moments.__add__, _with_bar(parts()) if progress else parts())


def _with_bar(parts: Iterator[Moments]) -> Iterator[Moments]:
    from tqdm.auto import tqdm

    with tqdm(desc="reading", unit=" rows", unit_scale=True) as bar:
        for part in parts:
            bar.update(part.n_rows)
            yield part
