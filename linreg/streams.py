"""Read whatever a fit takes as X: arrays, a frame that holds y too, `Moments`, or chunks."""

from collections.abc import Iterable, Iterator
from typing import Any

from linreg import chunks, inputs
from linreg.backends import NUMPY, Backend
from linreg.backends.trees import merge_pairwise
from linreg.inputs import Data
from linreg.moments import Moments


def read(
    X: Any,
    y: Any,
    sample_weight: Any,
    backend: str | Backend | None,
    fit_intercept: bool,
    progress: bool = False,
    rereads: bool = False,
) -> Data:
    if isinstance(X, Moments):
        if y is not None or sample_weight is not None:
            raise TypeError(
                "Moments already hold y and the weights, so pass neither. "
                "Give alpha by name, as in ridge(moments, alpha=1.0)."
            )
        return X.as_data(backend, fit_intercept)
    if chunks.is_stream(X, y):
        inputs.choose_backend(backend, NUMPY)  # a typo is refused before a chunk is used up
        return _gather(X, y, sample_weight, backend, progress).as_data(backend, fit_intercept)
    if chunks.is_name(y):
        X, y, sample_weight = chunks.split(X, y, sample_weight)
    return inputs.read(X, y, sample_weight, backend, fit_intercept, progress, rereads=rereads)


def require_rows(X: Any, y: Any, purpose: str) -> None:
    """Refuse a stream before it is used up, for a purpose that no summary can serve."""
    if isinstance(X, Moments) or chunks.is_stream(X, y):
        raise TypeError(
            f"{purpose} needs the rows themselves, which Moments and streams do not keep. "
            "Pass X and y as arrays, memory maps or frames."
        )


def _gather(
    source: Iterable[Any], y: Any, sample_weight: Any, backend: str | Backend | None, progress: bool
) -> Moments:
    layout: Moments | None = None

    def summarise(chunk: Any) -> Moments:
        nonlocal layout
        if not isinstance(chunk, Moments):
            chunk = Moments.of(*chunks.unpack(chunk, y, sample_weight), backend=backend)
        # Columns are matched here, where a mismatch can be traced to its chunk.
        layout = layout or chunk.without_rows()
        matched: Moments = layout + chunk
        return matched

    parts = chunks.read_each(summarise, source, y, sample_weight)
    return merge_pairwise(Moments.__add__, _with_bar(parts) if progress else parts)


def _with_bar(parts: Iterator[Moments]) -> Iterator[Moments]:
    from tqdm.auto import tqdm

    with tqdm(desc="reading", unit=" rows", unit_scale=True) as bar:
        for part in parts:
            bar.update(part.n_rows)
            yield part
