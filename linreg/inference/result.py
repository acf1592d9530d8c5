"""The result of `infer`."""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linreg import backends, frames
from linreg.arrays import option_array, real_array, require_non_negative
from linreg.backends import NUMPY, Array, Backend, to_host
from linreg.fit import Fit
from linreg.inference import table
from linreg.inference.covariance import Covariance, coefficient_covariance, fitted_deviations
from linreg.inputs import as_matrix, as_weights

_SHOWN_TARGETS = 4


class Layout(NamedTuple):
    """Gives host arrays the caller's array type, dtype and axes."""

    home: Backend
    dtype: str
    one_target: bool

    def array(self, values: Array) -> Array:
        return self.home.to_device(np.array(values, self.dtype))

    def per_target(self, values: Array) -> Array:
        return self.array(values[..., 0] if self.one_target else values)

    def per_fit(self, values: Array) -> Any:
        """From (..., 1, k). One problem with one target gets a plain number."""
        return self.per_problem(values) if self.one_target else self.array(values[..., 0, :])

    def per_problem(self, values: Array) -> Any:
        return values.item() if values.ndim == 2 else self.array(values[..., 0, 0])


@dataclass(frozen=True, eq=False, repr=False)
class Inference:
    """Prints as a table. A coefficient that the data do not determine has NaN statistics.

    The fields from `coef` to `p_value` are (..., terms) or (..., terms, k), with the intercept
    first if there is one. Those from `r2` to `residual_std` have an entry for each problem and
    target, and the counts one for each problem. A single entry is a plain number.
    """

    names: tuple[str, ...]  # of the terms
    coef: Array
    stderr: Array
    t: Array
    p_value: Array  # two-sided
    standardized: Array  # like `fit.coef`: deviations of y for one deviation of the feature
    vif: Array  # (..., p); infinite for a dependent column
    r2: Any  # about zero, not about the mean, where there is no intercept
    adjusted_r2: Any
    f: Any  # tests that all slopes are zero, with the chosen covariance
    f_p_value: Any
    residual_std: Any  # of a row of weight 1
    n: Any  # observations
    df_model: Any
    df_resid: Any
    df: Any  # of t and of F's denominator: `df_resid`, or one less than the clusters
    cov: str
    clusters: Any  # how many, or None
    weighting: str | None  # "frequency" or "precision"; "mixed" if a batch holds both
    fit: Fit
    factors: Covariance

    @property
    def dependent(self) -> tuple[str, ...]:
        """The features that are constant or a combination of others, in any member of a batch."""
        vif = to_host(self.vif)
        features = self.names[-vif.shape[-1] :]
        flags = np.isinf(vif).reshape(-1, len(features)).any(axis=0)
        return tuple(name for name, flag in zip(features, flags, strict=True) if flag)

    @property
    def covariance(self) -> Array:
        """Of `coef`: (..., terms, terms), or (..., terms, terms, k)."""
        terms = slice(-len(self.names), None)
        with NUMPY.numerics():
            matrices = coefficient_covariance(self.factors)[..., terms, terms]
            return self._layout().per_target(np.moveaxis(matrices, -3, -1))

    def confidence_interval(self, level: float = 0.95) -> Array:
        """For `coef`, with a last axis that holds the lower and the upper end."""
        quantile = self._quantile(level)
        reach = to_host(self.stderr) * (quantile[..., 0] if self.fit.one_target else quantile)
        return self._layout().array(to_host(self.coef)[..., None] + reach[..., None] * [-1, 1])

    def mean_interval(self, X: Any, level: float = 0.95) -> Array:
        """For the expected y at each row of X: `fit.predict(X)` with a last axis of two ends."""
        return self._interval(X, level, None)

    def prediction_interval(
        self, X: Any, level: float = 0.95, *, sample_weight: Any = 1.0
    ) -> Array:
        """For a new y at each row of X, whose variance is `residual_std`² / `sample_weight`."""
        require_non_negative(sample_weight, "sample_weight", strictly=True)
        return self._interval(X, level, sample_weight)

    def _interval(self, X: Any, level: float, sample_weight: Any) -> Array:
        if backends.is_dask(X):
            raise TypeError(
                "Intervals need X in memory. For a Dask array, call this in map_blocks."
            )
        quantile = self._quantile(level)
        X, backend = real_array(frames.aligned(X, self.fit.feature_names), "X")
        centre, X, xp = self.fit.predict(X), as_matrix(X), backend.xp
        with backend.numerics():
            deviation = fitted_deviations(backend, self.factors, X)
            if sample_weight is not None:
                weights = option_array(sample_weight, "sample_weight", backend)
                roots = xp.sqrt(as_weights(backend, weights, X.shape[-2]))
                deviation = xp.hypot(deviation, backend.to_device(self.factors.noise) / roots)
            reach = xp.astype(deviation * backend.to_device(quantile), centre.dtype)
            reach = reach[..., 0] if self.fit.one_target else reach
            return xp.stack([centre - reach, centre + reach], axis=-1)

    def _quantile(self, level: float) -> Array:
        """(..., 1, 1), on the host."""
        from scipy.special import stdtrit

        if not isinstance(level, numbers.Real) or not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
        df = np.asarray(to_host(self.df), np.float64)
        return -stdtrit(df, (1 - level) / 2)[..., None, None]

    def _layout(self) -> Layout:
        home = backends.of(self.stderr) or NUMPY
        return Layout(home, home.dtype_name(self.stderr), self.fit.one_target)

    def table(self, *index: int, target: int | None = None, level: float = 0.95) -> str:
        """The table of the problem at `index` in a batch, for one target or for each in turn."""
        *batch, _, k = self.factors.sigma.shape
        if len(index) != len(batch):
            raise ValueError(f"The batch has shape {tuple(batch)}. Pass one index for each axis.")
        if target is None and not self.fit.one_target:
            tables = (self.table(*index, target=each, level=level) for each in range(k))
            return "\n\n".join(f"Target {each}\n{text}" for each, text in enumerate(tables))

        def pick(name: str) -> Any:
            values = to_host(getattr(self, name))[index]
            return values[..., target] if name in table.BY_TARGET and many else values

        many = not self.fit.one_target
        interval = to_host(self.confidence_interval(level))[index]
        fields = {name: pick(name) for name in (*table.BY_TARGET, *table.BY_PROBLEM)}
        errors = f"{self.cov} standard errors"
        if self.clusters is not None:
            errors += f" in {pick('clusters'):,.0f} clusters"
        if self.weighting is not None:
            errors = f"{self.weighting} weights, {errors}"
        return table.render(
            self.names, fields, interval[:, target] if many else interval, level, errors
        )

    def __repr__(self) -> str:
        *batch, _, k = self.factors.sigma.shape
        if batch or k > _SHOWN_TARGETS:
            call = ", ".join(["0"] * len(batch) + ["target=0"] * (k > 1))
            held = f"{self.cov} standard errors of shape {tuple(self.stderr.shape)}"
            return f"Inference with {held}. Print .table({call}) for one fit."
        return self.table()
