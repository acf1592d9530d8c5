"""`Moments`: a mergeable summary of rows, which fits take in place of X and y."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linreg import backends, chunks, digest, frames, inputs, memory
from linreg.backends import NUMPY, Array, Backend, cpu_launch
from linreg.digest import Digest
from linreg.direct import doubled
from linreg.inputs import Data
from linreg.problem import ROUNDOFF, Problem, Tolerance
from linreg.report import describe_invalid

Names = tuple[str, ...] | None

_GRAM_TOL = {"float32": 2e-8, "float64": 2e-12}
"""The estimated error up to which a chunk is read through its Gram matrix."""


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """A summary of rows whose size does not grow with them. Make one with `Moments.of`.

    `a + b` and `sum(parts)` summarise the rows of all parts, and change none of them.
    """

    n_rows: int  # those of weight zero included
    feature_names: Names
    _target_names: Names
    _digest: Digest
    _one_target: bool
    _dtype: str  # of the results
    _eps: float  # the rounding of the coarsest chunk
    _home: str | Backend  # receives the results

    @classmethod
    def of(
        cls, X: Any, y: Any, sample_weight: Any = None, *, backend: str | Backend | None = None
    ) -> "Moments":
        """Summarise X (n, p) and y (n,) or (n, k). Any number of rows will do, even none.

        If X is a frame, y and `sample_weight` may name its columns.
        """
        if chunks.is_name(y):
            X, y, sample_weight = chunks.split(X, y, sample_weight)
        data = inputs.read(X, y, sample_weight, backend, fit_intercept=True, may_be_empty=True)
        if data.batch:
            raise ValueError(
                f"Moments summarise one problem, but the data have leading axes {data.batch}. "
                "Make one Moments for each."
            )
        with data.backend.numerics(), NUMPY.numerics():
            summary = _in_range(_summarise(data))
        home = data.home.name if data.home.name in backends.NAMES else data.home
        targets = None if data.one_target else frames.column_names(y)
        described = data.one_target, data.dtype, float(np.finfo(data.dtype).eps), home
        return cls(int(data.X.shape[0]), data.feature_names, targets, summary, *described)

    @property
    def n_features(self) -> int:
        return len(self._digest.root) - 1

    @property
    def n_targets(self) -> int:
        return int(self._digest.root.shape[1]) - self.n_features

    @property
    def coef_shape(self) -> tuple[int, ...]:
        """The shape of `coef` in a fit of these rows."""
        return (self.n_features,) if self._one_target else (self.n_features, self.n_targets)

    @property
    def weight(self) -> float:
        """The sum of the weights, or the number of rows if there are none."""
        return self._digest.weight

    def without_rows(self) -> "Moments":
        """The summary of no rows that has these columns."""
        return replace(self, n_rows=0, _digest=digest.empty(self.n_features, self.n_targets))

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        p, k = self.n_features, self.n_targets
        features = _places("features", self.feature_names, p, other.feature_names, other.n_features)
        targets = _places("targets", self._target_names, k, other._target_names, other.n_targets)
        order = np.concat([features, p + targets])
        _, (high, low), root, _ = added = other._digest
        added = added._replace(
            mean=doubled.Pair(high[:, order], low[:, order]), root=root[:, order]
        )
        with NUMPY.numerics():
            merged = _in_range(digest.merge(self._digest, added))
        n_rows = self.n_rows + other.n_rows
        cpu_launch.expect(n_rows * p)  # more chunks are likely to follow
        # A part without rows, such as an empty list, has no dtype worth keeping.
        parts = [part for part in (self, other) if part.n_rows] or [self]
        return Moments(
            n_rows,
            self.feature_names or other.feature_names,
            self._target_names or other._target_names,
            merged,
            self._one_target and other._one_target,
            max(part._dtype for part in parts),
            max(part._eps for part in parts),
            parts[0]._home,
        )

    def __radd__(self, other: int) -> "Moments":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        return vars(self if isinstance(self._home, str) else replace(self, _home="numpy"))

    def __repr__(self) -> str:
        return (
            f"Moments(n_rows={self.n_rows}, n_features={self.n_features}, "
            f"n_targets={self.n_targets}, weight={self.weight:g})"
        )

    def as_data(self, backend: str | Backend | None, fit_intercept: bool) -> Data:
        """About 2p weighted rows with the same loss as the real ones, at any coefficients.

        They are the mean, and the mean plus and minus each row of the covariance root.
        """
        if self.weight == 0:
            cause = "Every sample_weight is zero" if self.n_rows else "X has no rows"
            raise ValueError(f"{cause}, so there is nothing to fit.")
        home = inputs.choose_backend(self._home, NUMPY)
        worker, p = inputs.choose_backend(backend, home), self.n_features
        weight, (mean, _), root, depth = self._digest
        if not fit_intercept:
            root, mean = np.concat([mean, root]), np.zeros_like(mean)
        stretch = _stretch(root)
        rows = np.concat([np.zeros_like(mean), stretch * root, -stretch * root])
        shares = np.full((len(rows), 1), 0.5 / stretch**2)
        shares[0] = 1 - shares[1:].sum()

        # Rounding was relative to the raw values, and these rows hold only their spread.
        with NUMPY.numerics():
            spread = np.hypot.reduce(root[:, :p], axis=0)
            offset = np.where(spread > 0, np.abs(mean[0, :p]) / spread, 0.0)
        eps = np.minimum(self._eps * (1 + offset), 2.0**10) + 2 * ROUNDOFF * depth**0.5
        X, Y, x_mean, y_mean, weights, eps = map(
            worker.to_device,
            (rows[:, :p], rows[:, p:], mean[:, :p], mean[:, p:], shares * weight, eps[:, None]),
        )
        return Data(
            worker, home, X, Y, weights, (), self._one_target, self._dtype, self.feature_names,
            (x_mean, y_mean) if fit_intercept else None, eps, summarised=True,
        )  # fmt: skip


def _summarise(data: Data) -> Digest:
    backend, rows = data.backend, data.rows(())
    if backend.is_traced(rows):
        raise TypeError("Moments.of checks its rows, which JAX is tracing. Call it outside jit.")
    memory.require(
        NUMPY,
        8 * 10 * rows.p * rows.width,
        f"A summary of {rows.p:,} features",
        'Fit the rows themselves with solver="cg", which forms no matrix.',
    )
    if rows.n == 0:
        return digest.empty(rows.p, rows.k)
    tol = _GRAM_TOL[data.dtype]
    summary = digest.of_rows(backend, Problem(rows, None, 1.0, 0.0, Tolerance.of(tol, tol)))
    if summary is None:
        if rows.weights is None or backend.to_host(rows.weights).any():
            raise ValueError(describe_invalid(data))
        return digest.empty(rows.p, rows.k)
    if data.origin is None:
        return summary
    origin = np.concat([backend.to_host(part) for part in data.origin], axis=1)
    return summary._replace(mean=doubled.add(summary.mean, doubled.exactly(NUMPY, origin)))


def _stretch(root: Array) -> float:
    """A power of two, so that it rounds nothing, which leaves the mean half the weight or more."""
    return float(2 ** math.ceil(math.log2(2 * len(root)) / 2))


def _in_range(summary: Digest) -> Digest:
    largest = np.abs(summary.root).max() + np.abs(summary.mean.high).max()
    if not np.isfinite([summary.weight, 2 * _stretch(summary.root) * largest]).all():
        raise ValueError("The data or their total weight come too near 1e308. Rescale them.")
    return summary


def _places(kind: str, names: Names, count: int, others: Names, other_count: int) -> Array:
    """Where a second summary holds the first's columns. Unnamed columns go by position."""
    if names is None or others is None or names == others:
        if count != other_count:
            raise ValueError(f"Rows with {other_count} {kind} cannot join rows with {count}.")
        return np.arange(count)
    if sorted(names) != sorted(others):
        missing, extra = sorted({*names} - {*others}), sorted({*others} - {*names})
        raise ValueError(
            f"The new rows do not have the same {kind} as the earlier ones: they lack "
            f"{missing[:10]} and add {extra[:10]}. Select or rename their columns."
        )
    places = {name: place for place, name in enumerate(others)}
    return np.array([places[name] for name in names])
