"""The estimators with a given penalty, or none. All of them can also learn chunk by chunk."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from scipy.sparse import csr_matrix
from sklearn.utils.validation import validate_data

from linreg.backends import to_host
from linreg.estimators.base import LinearEstimator, lasso_tolerance
from linreg.fit import Fit
from linreg.fitting import ols, ridge
from linreg.l1.fitting import lasso
from linreg.moments import Moments

_SKLEARN_SOLVERS = ("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")


class _Incremental(LinearEstimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit afresh. A call that fails leaves the estimator as it was."""
        self._fit(X, y, sample_weight)
        self.__dict__.pop("moments_", None)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit these rows together with those of earlier calls, which `moments_` summarises.

        A chunk that is refused changes nothing.
        """
        X, y = self._checked(X, y, sample_weight)
        if self.__sklearn_is_fitted__():
            validate_data(self, X, reset=False, skip_check_array=True)
        moments = Moments.of(X, y, sample_weight, backend=self.backend)
        if hasattr(self, "moments_"):
            moments = self.moments_ + moments
        elif self.__sklearn_is_fitted__():
            warnings.warn(
                "fit keeps no summary of its rows, so partial_fit starts again without them. "
                "Pass the first rows to partial_fit too.",
                stacklevel=2,
            )
        fit = self._solve(moments, None, **self._options())
        if not self.__sklearn_is_fitted__():
            validate_data(self, X, skip_check_array=True)
        self._keep(fit)
        self.moments_: Moments = moments
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class LinearRegression(_Incremental):
    """`linreg.ols` as an estimator. `copy_X`, `tol` and `n_jobs` have no effect."""

    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False
    backend: str | None = None
    _keeps_target_axis: ClassVar[bool] = True

    def _solve(self, X: Any, y: Any, **options: Any) -> Fit:
        return ols(X, y, positive=self.positive, **options)

    def _keep(self, fit: Fit) -> None:
        super()._keep(fit)
        self.rank_ = fit.rank


@dataclass(eq=False, repr=False)
class Ridge(_Incremental):
    """`linreg.ridge` as an estimator. `copy_X` and `random_state` have no effect.

    All of scikit-learn's solver names mean "auto", which finds the optimum that they approach.
    Any other is one of linreg's own, and only that takes `tol` and `max_iter`.
    """

    alpha: Any = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: Any = "auto"
    positive: bool = False
    random_state: Any = None
    backend: str | None = None

    def _solve(self, X: Any, y: Any, **options: Any) -> Fit:
        if self.solver not in _SKLEARN_SOLVERS:
            options |= {"solver": self.solver, "tol": self.tol, "max_iter": self.max_iter}
        return ridge(X, y, self.alpha, positive=self.positive, **options)

    def _keep(self, fit: Fit) -> None:
        super()._keep(fit)
        self.solver_, self.n_iter_ = fit.solver, max(fit.n_iter, 1)


@dataclass(eq=False, repr=False)
class _Sparsifying(_Incremental):
    alpha: float = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    precompute: Any = False
    copy_X: bool = True
    max_iter: int | None = 1000
    tol: float = 1e-4
    warm_start: bool = False
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"
    backend: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit afresh, or with `warm_start` from the last coefficients. Input is always checked."""
        return super().fit(X, y, sample_weight)

    def _solve(self, X: Any, y: Any, **options: Any) -> Fit:
        shape = X.coef_shape if isinstance(X, Moments) else (X.shape[1], *y.shape[1:])
        if self.warm_start and self.__sklearn_is_fitted__() and self.fit_.coef.shape == shape:
            options["start"] = self.fit_
        options |= {"tol": lasso_tolerance(self.tol), "max_iter": self.max_iter}
        return lasso(X, y, self.alpha, l1_ratio=self.l1_ratio, positive=self.positive, **options)

    def _keep(self, fit: Fit) -> None:
        super()._keep(fit)
        self.n_iter_ = max(fit.n_iter, 1)

    @property
    def sparse_coef_(self) -> Any:
        return csr_matrix(to_host(self.coef_))


class Lasso(_Sparsifying):
    """`linreg.lasso` as an estimator.

    `precompute`, `copy_X`, `random_state` and `selection` have no effect.
    """

    l1_ratio = 1.0


@dataclass(eq=False, repr=False, kw_only=True)
class ElasticNet(_Sparsifying):
    """`linreg.lasso` with an `l1_ratio`, as an estimator. Otherwise the same as `Lasso`."""

    l1_ratio: float = 0.5
