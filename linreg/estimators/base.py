"""What all the estimators share: scikit-learn's conventions around a `Fit`."""

import dataclasses
import numbers
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from linreg import backends, frames
from linreg.arrays import real_array
from linreg.backends import NUMPY, Array
from linreg.fit import Fit


def _lives_elsewhere(value: Any) -> bool:
    """Whether turning it into a NumPy array would fetch it from a device or a cluster."""
    return (backends.of(value) or NUMPY).name != "numpy" or backends.is_dask(value)


class LinearEstimator(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Subclasses are dataclasses of their parameters, and supply `_solve`."""

    fit_intercept: bool
    backend: str | None
    _keeps_target_axis: ClassVar[bool] = False
    """Whether a y of shape (n, 1) gives `coef_` of shape (1, p) rather than (p,)."""

    def _solve(self, X: Any, y: Any, **options: Any) -> Fit:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit afresh. A call that fails leaves the estimator as it was."""
        return self._fit(X, y, sample_weight)

    def _fit(self, X: Any, y: Any, sample_weight: Any, **more: Any) -> Self:
        X, y = self._checked(X, y, sample_weight)
        fit = self._solve(X, y, sample_weight=sample_weight, **self._options(), **more)
        validate_data(self, X, skip_check_array=True)
        self._keep(fit)
        return self

    def _options(self) -> dict[str, Any]:
        return {"fit_intercept": self.fit_intercept, "backend": self.backend}

    def _checked(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any]:
        """One problem, in a form that the core reads. The core itself finds NaN and infinity."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if sample_weight is not None and real_array(sample_weight, "sample_weight")[0].ndim > 1:
            raise ValueError("sample_weight must be one number, or 1-D with one weight a row.")
        return self._readable(X, "X"), self._readable(y, "y")

    def _readable(self, values: Any, name: str) -> Any:
        """scikit-learn converts, or refuses in its own words, all but plain arrays and frames."""
        shape, is_x = getattr(values, "shape", ()), name == "X"
        if len(shape) in ((2,) if is_x else (1, 2)) and 0 not in shape:
            numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
            if numeric or _lives_elsewhere(values) or frames.is_tabular(values):
                return values
        return check_array(
            values, accept_sparse=is_x, ensure_2d=is_x, ensure_all_finite=False, estimator=self,
            input_name=name,
        )  # fmt: skip

    def _keep(self, fit: Fit) -> None:
        self.fit_, coef = fit, fit.coef
        if not fit.one_target:
            coef = coef.mT if coef.shape[1] > 1 or self._keeps_target_axis else coef[:, 0]
        self.coef_ = coef
        self.intercept_ = fit.intercept if self.fit_intercept else 0.0

    def predict(self, X: Any) -> Array:
        """X·coef_ᵀ + intercept_, in X's array type."""
        fit, X = self._applied_to(X)
        predicted = fit.predict(X)
        xp = (backends.of(predicted) or NUMPY).xp
        if not backends.is_dask(X) and not xp.all(finite := xp.isfinite(predicted)):
            row = int(xp.nonzero(~finite)[0][0])
            raise ValueError(
                f"The prediction for row {row} is not finite: X holds NaN or infinity there, or "
                "values that overflow. Fill them in, or drop the row."
            )
        return predicted

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as the mean over targets."""
        if not _lives_elsewhere(X):
            return float(super().score(X, y, sample_weight))
        fit, X = self._applied_to(X)
        return float(fit.score(X, y, sample_weight))

    def _applied_to(self, X: Any) -> tuple[Fit, Any]:
        """The fit with `coef_` and `intercept_`, which callers may have changed, and X checked."""
        check_is_fitted(self)
        X = self._readable(X, "X")
        validate_data(self, X, reset=False, skip_check_array=True)
        owner, one_target = backends.of(self.coef_) or NUMPY, self.coef_.ndim == 1
        with owner.numerics():
            coef = self.coef_ if one_target else self.coef_.mT
            intercept = (owner.xp.zeros_like(coef[:1, ...]) + self.intercept_)[0, ...]
        changes = {"coef": coef, "intercept": intercept, "one_target": one_target}
        return dataclasses.replace(self.fit_, feature_names=None, **changes), X

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


def lasso_tolerance(tol: float | None) -> float | None:
    """scikit-learn's `tol` bounds a duality gap. Here it can only tighten the default."""
    if tol is not None and not (isinstance(tol, numbers.Real) and float(tol) >= 0):
        raise ValueError(f"tol must be a number, 0 or more, not {tol!r}.")
    return None if tol is None or tol >= 1e-6 else max(tol, 1e-10)
