"""Turn a solver's `Solution` into the caller's `Fit`, and its status into a warning or an error."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from linreg.arrays import move
from linreg.backends import Array, Backend, compiled
from linreg.backends.trees import tree_map
from linreg.fit import Fit, History
from linreg.inputs import Data, Shape
from linreg.problem import Solution
from linreg.status import ConvergenceWarning, Status

Advice = Callable[[Status], str | None]
"""What to tell the user about a status, or None if it was what they asked for."""

_deferred: ContextVar[list[Advice] | None] = ContextVar("deferred", default=None)
_INACCURATE = float(Status.INACCURATE)
_COUNTS = ("status", "rank", "method", "n_iter")


@contextlib.contextmanager
def deferred_warnings() -> Iterator[list[Advice]]:
    """Collect the advice of fits that fall short, for a caller that will speak for them all."""
    collected: list[Advice] = []
    token = _deferred.set(collected)
    try:
        yield collected
    finally:
        _deferred.reset(token)


def kept(alpha: Any) -> Any:
    """`alpha` as a fit records it: nothing that the caller can change afterwards."""
    return np.array(alpha) if isinstance(alpha, list | tuple | np.ndarray) else alpha


def equally_long(backend: Backend, histories: list[History]) -> list[History]:
    """A history that ended early repeats its last entry."""
    xp, steps = backend.xp, max(history.loss.shape[0] for history in histories)

    def padded(values: Array) -> Array:
        if values.shape[0] == steps:
            return values
        if values.shape[0] == 0:
            return backend.zeros((steps, *values.shape[1:]))
        return xp.take(values, xp.minimum(backend.arange(steps), values.shape[0] - 1), axis=0)

    return [History(*map(padded, history)) for history in histories]


def reshape_members(backend: Backend, array: Array, batch: Shape) -> Array:
    """Undo `inputs.flatten`."""
    if not batch:
        return array
    xp, core = backend.xp, array.shape[1:]
    if array.shape[0] == 1:
        return xp.broadcast_to(xp.reshape(array, core), (*batch, *core))
    return xp.reshape(array, (*batch, *core))


@compiled
def _unpack(
    backend: Backend, solution: Solution, origin: Any, *, batch: Shape, one_target: bool, dtype: str
) -> tuple[Array, Array, Solution]:
    xp, theta = backend.xp, reshape_members(backend, solution.theta, batch)
    if origin is not None:
        moved = theta[..., :1, :] - origin[0] @ theta[..., 1:, :] + origin[1]
        theta = xp.concat([moved, theta[..., 1:, :]], axis=-2)
    if dtype != "float64":
        theta = xp.astype(theta, getattr(xp, dtype))
    # A coefficient may lie outside the range of the result's dtype.
    status = reshape_members(backend, solution.status, batch)
    accounted = backend.holds(xp.isfinite(theta)) | (status > _INACCURATE)
    status = backend.where(accounted, status, _INACCURATE)
    theta = theta[..., 0] if one_target else theta
    last = () if one_target else (slice(None),)
    coef, intercept = theta[(..., slice(1, None), *last)], theta[(..., 0, *last)]
    return coef, intercept, Solution(None, status, *solution[2:])


@compiled
def _per_member(backend: Backend, solution: Solution, *, batch: Shape) -> dict[str, Array]:
    xp, fields = backend.xp, {}
    for name, value in zip(solution._fields[1:], solution[1:], strict=True):
        value = xp.reshape(value + backend.zeros((1, 1)), (-1,))
        value = reshape_members(backend, value, batch) if batch else value[0]
        fields[name] = xp.astype(value, xp.int32 if name in _COUNTS else xp.float32)
    return fields


def deliver(
    data: Data,
    batch: Shape,
    solution: Solution,
    advice: Advice,
    history: History | None = None,
    **described: Any,
) -> Fit:
    """The fit, in the caller's array type. `described` holds further fields of `Fit`."""
    backend, home = data.backend, data.home
    coef, intercept, solution = _unpack(
        backend, solution, data.origin, batch=batch, one_target=data.one_target, dtype=data.dtype
    )
    traced = backend.is_traced(solution.status)
    if traced:
        home = backend
    fields: dict[str, Any]
    if batch or traced:
        fields = _per_member(backend, solution, batch=batch)
        if not traced:
            warn_of_members(backend.to_host(fields["status"]), [advice])
        fields = {name: move(value, backend, home) for name, value in fields.items()}
    else:
        status, error, rank, condition, method, n_iter, passes = backend.read(solution[1:])
        fields = {"status": Status(int(status)), "error": error, "rank": int(rank)}
        fields |= {"condition": condition, "method": int(method), "n_iter": int(n_iter)}
        fields["passes"] = passes
        if status == Status.INVALID_DATA:
            raise ValueError(describe_invalid(data))
        if status and _deferred.get() is None and (message := advice(fields["status"])):
            warn(message)
    coef, intercept = move(coef, backend, home), move(intercept, backend, home)
    if home.name == "numpy":
        intercept = intercept[()]
    if history is not None:
        history = History(*(move(part, backend, home) for part in history))
    return Fit(
        coef, intercept, one_target=data.one_target, history=history,
        feature_names=data.feature_names, **fields, **described,
    )  # fmt: skip


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("linreg."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ConvergenceWarning, stacklevel=level)


def warn_of_members(statuses: Any, advice: list[Advice], labels: Any = None) -> None:
    """One warning for a batch, which may have been solved in parts that each have advice."""
    if not statuses.any():
        return
    if (collected := _deferred.get()) is not None:
        collected += advice
        return
    sentences = []
    for status in map(Status, np.unique(statuses[statuses != 0])):
        if status == Status.INVALID_DATA:
            message: str | None = (
                "They hold NaN or infinity, or weights that are negative or all zero, "
                "and their coefficients are NaN."
            )
        else:
            message = next(filter(None, (advise(status) for advise in advice)), None)
        if message:
            members = np.argwhere(statuses == status)
            first = members[0].tolist() if labels is None else repr(labels[members[0]].tolist()[0])
            sentences.append(
                f"{status}: {len(members)} of {statuses.size} problems, first {first}. {message}"
            )
    if sentences:
        warn("\n".join(sentences))


def describe_invalid(data: Data) -> str:
    """Name the first value that made one problem's data invalid."""
    backend, rows = data.backend, data.rows(())
    height = backend.block_rows(rows)
    for top in range(backend.invalid_rows_start(rows), rows.n, height):
        index = backend.to_device(np.arange(top, min(top + height, rows.n)))
        X, Y, weights, _ = tree_map(backend.to_host, backend.take_rows(rows, index))
        weights = np.ones((len(Y), 1)) if weights is None else weights
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            return (
                f"sample_weight is {_spelled(weights[row, 0])} in row {top + row}. "
                "Weights must be finite, and zero or positive."
            )
        X = X.toarray() if backend.is_sparse else X
        for name, values in (("X", X), ("y", Y)):
            for row, column in np.argwhere(~np.isfinite(values) & (weights != 0))[:1]:
                place = f"row {top + row}"
                if name == "X" or not data.one_target:
                    named = name == "X" and data.feature_names
                    place += f", column {column}" + (f" ({named[column]!r})" if named else "")
                return (
                    f"{name} holds {_spelled(values[row, column])} in {place}. "
                    "Fill the missing value in, drop the row, or give it a sample_weight of 0."
                )
    if rows.weights is not None and not backend.to_host(rows.weights).any():
        return "Every sample_weight is zero, so there are no rows to fit."
    return "The data hold values beyond the range of float64. Rescale them."


def _spelled(value: Any) -> str:
    if np.isnan(value):
        return "NaN"
    return "infinity" if np.isinf(value) else f"negative ({value})"
