"""The result of a fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linreg import backends, frames, labels, metrics, scoring
from linreg.arrays import common_backend, move, real_array, result_dtype, sized_array
from linreg.backends import NUMPY, Array, Backend
from linreg.inputs import as_matrix, broadcast_batch
from linreg.problem import METHODS, Solution
from linreg.status import Status

PER_PROBLEM = ("coef", "intercept", *Solution._fields[1:])
"""The fields that have an entry for each problem of a batch."""
_CONSTANTS = (
    "requested", "form", "feature_names", "one_target", "fit_intercept", "positive", "groups",
)  # fmt: skip
_SHOWN_FEATURES = 20


class History(NamedTuple):
    """An entry after each step, as (steps, ...batch). A member that stops repeats its last."""

    loss: Array  # the weighted mean squared error, plus the penalty over the total weight
    error: Array  # the estimated relative error of the coefficients


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Coefficients and how they were reached.

    For one problem, the fields from `rank` to `passes` are plain numbers. In a batch, and inside
    `jax.jit`, they are arrays with one entry for each problem.
    """

    coef: Array  # (..., p) or (..., p, k), in the user's units
    intercept: Array  # (...) or (..., k)
    rank: Any  # of the centred columns and any penalty; −1 where no factorisation was made
    condition: Any  # estimated, of the standardised columns
    error: Any  # estimated, relative to the largest standardised coefficient
    status: Any
    n_iter: Any  # steps of an iterative solver, or corrections of a direct one
    passes: Any  # over X, set-up included
    method: Any  # which direct method gave the result; `solver` names it
    requested: str
    one_target: bool
    form: str | None = None  # "data" or "gram", for an iterative solver
    history: History | None = None
    alpha: Array = None  # None for a fit without a penalty
    cv: Any = None  # the score curve, from a function that chose alpha
    feature_names: tuple[str, ...] | None = None
    groups: tuple[Any, ...] | None = None  # the labels along the batch axis
    fit_intercept: bool = True
    positive: bool = False

    def __post_init__(self) -> None:
        backends.let_through_jit(type(self), _CONSTANTS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    @property
    def converged(self) -> Any:
        return self.status == int(Status.CONVERGED)

    @property
    def solver(self) -> str:
        """What ran. In a batch, the most careful method that any member needed."""
        if self.requested != "auto" or self._is_traced():
            return self.requested
        return METHODS[int(np.max(backends.to_host(self.method)))]

    def predict(self, X: Any, groups: Any = None) -> Array:
        """X·coef + intercept, in X's array type.

        A frame's columns are matched by name. With `groups`, each row uses its own label's fit.
        """
        if isinstance(X, Iterator) and groups is None:
            return (self.predict(chunk[0] if isinstance(chunk, tuple) else chunk) for chunk in X)
        _, predicted = self._predict(X, groups)
        return predicted[..., 0] if self.one_target else predicted

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Any:
        """R² on these rows: the mean over targets, and one value for each problem of a batch."""
        single = groups is None and self.coef.ndim + self.one_target == 2
        if single and not self._is_traced() and scoring.applies(X, y):
            return scoring.r2(self.coef, self.intercept, self.feature_names, X, y, sample_weight)
        common_backend(X=X, y=y, sample_weight=sample_weight)
        frames.require_same_index(X=X, y=y, sample_weight=sample_weight)
        backend, predicted = self._predict(X, groups)
        if backends.is_dask(predicted):
            backend, predicted = NUMPY, backend.to_host(predicted)
        y, owner = sized_array(y, "y")
        if y.ndim == 1 or (self.one_target and tuple(y.shape[-2:]) != tuple(predicted.shape[-2:])):
            y = y[..., None]
        return metrics.r2(move(y, owner, backend), predicted, sample_weight=sample_weight)

    def _is_traced(self) -> bool:
        return (backends.of(self.coef) or NUMPY).is_traced((self.coef, self.method))

    def _predict(self, X: Any, groups: Any) -> tuple[Backend, Array]:
        X, backend = real_array(frames.aligned(X, self.feature_names), "X")
        owner = backends.of(self.coef) or NUMPY
        if owner.is_traced(self.coef):
            X, backend = move(X, backend, owner), owner
        with backend.numerics():
            matrix = as_matrix(X)
            coef, intercept = (
                move(a[..., None] if self.one_target else a, owner, backend)
                for a in (self.coef, self.intercept)
            )
            if matrix.shape[-1] != coef.shape[-2]:
                hint = " A 1-D X is one feature: for one row, pass X[None]." if X.ndim == 1 else ""
                raise ValueError(
                    f"X has shape {tuple(X.shape)}, so {matrix.shape[-1]} features, "
                    f"but the fit has {coef.shape[-2]}.{hint}"
                )
            if result_dtype(backend, X) == "float64":
                coef = backend.double(coef)
            if groups is not None:
                return backend, self._predict_by_group(backend, matrix, coef, intercept, groups)
            broadcast_batch(X=matrix.shape[:-2], fit=coef.shape[:-2])
            return backend, backend.affine(matrix, coef, intercept[..., None, :])

    def _predict_by_group(
        self, backend: Backend, X: Array, coef: Array, intercept: Array, groups: Any
    ) -> Array:
        if self.groups is None or X.ndim != 2 or backend.is_sparse or backends.is_dask(X):
            raise ValueError("groups needs a fit that was made with groups, and a dense 2-D X.")
        xp, n = backend.xp, X.shape[0]
        places = backend.to_device(labels.positions(labels.read(groups, n), self.groups))
        height = max(1, backend.block_bytes // (8 * coef.shape[-2] * coef.shape[-1]))

        def block(top: int) -> Array:
            rows = slice(top, min(top + height, n))
            slopes, levels = (xp.take(a, places[rows], axis=0) for a in (coef, intercept))
            return xp.sum(xp.astype(X[rows, :, None], coef.dtype) * slopes, axis=-2) + levels

        return xp.concat([block(top) for top in range(0, n, height)])

    def __repr__(self) -> str:
        shape = tuple(self.coef.shape)
        if self._is_traced():
            return f"Fit(traced, coef of shape {shape})"
        status = backends.to_host(self.status)
        if status.ndim:
            codes, counts = np.unique(status, return_counts=True)
            tally = ", ".join(f"{n} {Status(c)}" for c, n in zip(codes, counts, strict=True))
            return f"Fit of {status.size} problems by {self.solver}: {tally}; coef of shape {shape}"
        coef = backends.to_host(self.coef)
        names = self.feature_names or [f"x{j}" for j in range(len(coef))]
        table = [("intercept", backends.to_host(self.intercept))]
        table += zip(names[:_SHOWN_FEATURES], coef, strict=False)
        width = max(len(name) for name, _ in table)
        lines = [f"Fit by {self.solver}: {Status(int(status))}{self._details()}"]
        lines += [f"  {name:<{width}}  {_numbers(values)}" for name, values in table]
        if len(coef) > _SHOWN_FEATURES:
            lines.append(f"  and {len(coef) - _SHOWN_FEATURES} more features")
        return "\n".join(lines)

    def _details(self) -> str:
        details = f", {int(self.n_iter)} steps" if self.form else ""
        if self.rank >= 0:
            details += f", rank {int(self.rank)}, condition {float(self.condition):.2g}"
        return details


def _numbers(values: Array) -> str:
    flat = np.ravel(values)
    return " ".join(f"{value:12.6g}" for value in flat[:6]) + " …" * (len(flat) > 6)
