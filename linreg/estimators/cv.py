"""The estimators that choose their own penalty by cross-validation."""

import dataclasses
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.utils.validation import column_or_1d

from linreg.backends import to_host
from linreg.estimators.base import LinearEstimator, lasso_tolerance
from linreg.fit import Fit
from linreg.fitting import ridge
from linreg.selection.validation import lasso_cv, ridge_cv

_NEGATIVE_MSE = "neg_mean_squared_error"


class _Searching(LinearEstimator):
    cv: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose alpha and refit. `groups` goes to a splitter that needs it, as `GroupKFold`."""
        if groups is None:
            return self._fit(X, y, sample_weight, cv=self.cv)
        if not hasattr(self.cv, "split"):
            raise ValueError(f"cv={self.cv!r} makes no use of groups. Pass cv=GroupKFold().")
        return self._fit(X, y, sample_weight, cv=list(self.cv.split(X, y, groups)))

    def _checked(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any]:
        X, y = super()._checked(X, y, sample_weight)
        if X.shape[0] == 1:
            raise ValueError("Cross-validation needs rows to hold out, but X has 1 sample.")
        return X, y

    def _keep(self, fit: Fit) -> None:
        super()._keep(fit)
        self.alpha_ = fit.alpha


@dataclass(eq=False, repr=False)
class RidgeCV(_Searching):
    """`linreg.ridge_cv` as an estimator. As in scikit-learn, folds are compared by R².

    Scores other than the mean squared error and the folds' R², and `store_cv_results`, need each
    held-out prediction. scikit-learn's own search then chooses alpha, with `gcv_mode`.
    """

    alphas: Any = (0.1, 1.0, 10.0)
    _: KW_ONLY
    fit_intercept: bool = True
    scoring: Any = None
    cv: Any = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False
    backend: str | None = None

    def _solve(self, X: Any, y: Any, *, cv: Any = None, **options: Any) -> Fit:
        scoring = self.scoring or (_NEGATIVE_MSE if cv is None else "r2")
        by_r2 = scoring == "r2" and cv is not None
        if self.store_cv_results or not (by_r2 or scoring == _NEGATIVE_MSE):
            return self._search_by_sklearn(X, y, cv, options)
        alphas = [self.alphas] if isinstance(self.alphas, numbers.Real) else self.alphas
        per_target = self.alpha_per_target and y.shape[1:] != (1,)
        fit = ridge_cv(X, y, alphas, cv=cv, alpha_per_target=per_target, **options)
        scores = to_host(fit.cv.fold_r2).mean(axis=0) if by_r2 else -to_host(fit.cv.mse)
        # Folds of one row have the same R² at every alpha, so the squared error breaks ties.
        best = np.lexsort((to_host(fit.cv.mse), -scores), axis=0)[0]
        alpha = to_host(fit.cv.alphas)[best]
        if np.any(alpha != to_host(fit.alpha)):
            fit = dataclasses.replace(ridge(X, y, alpha, **options), cv=fit.cv)
        self.best_score_ = np.nanmax(scores, axis=0)
        if cv is None and options["sample_weight"] is not None:
            # scikit-learn divides the weighted errors by the number of rows, not by their weight.
            self.best_score_ *= to_host(options["sample_weight"]).mean()
        return fit

    def _search_by_sklearn(self, X: Any, y: Any, cv: Any, options: dict[str, Any]) -> Fit:
        parameters = self.get_params(deep=False) | {"cv": cv}
        del parameters["backend"]
        search = linear_model.RidgeCV(**parameters).fit(X, y, options["sample_weight"])
        fit = ridge(X, y, search.alpha_, **options)
        self.best_score_ = search.best_score_
        if self.store_cv_results:
            self.cv_results_ = search.cv_results_
        return fit


@dataclass(eq=False, repr=False, kw_only=True)
class LassoCV(_Searching):
    """`linreg.lasso_cv` as an estimator, for one target. `verbose` shows a progress bar.

    `precompute`, `copy_X`, `n_jobs`, `random_state` and `selection` have no effect.
    """

    eps: float = 1e-3
    alphas: Any = 100
    fit_intercept: bool = True
    precompute: Any = "auto"
    max_iter: int | None = 1000
    tol: float = 1e-4
    copy_X: bool = True
    cv: Any = None
    verbose: bool | int = False
    n_jobs: int | None = None
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"
    backend: str | None = None

    def _solve(self, X: Any, y: Any, *, cv: Any = None, **options: Any) -> Fit:
        if len(y.shape) > 1:
            y = column_or_1d(to_host(y), warn=True)
        options |= {"tol": lasso_tolerance(self.tol), "max_iter": self.max_iter}
        options |= {"positive": self.positive, "progress": bool(self.verbose)}
        return lasso_cv(X, y, self.alphas, cv=5 if cv is None else cv, eps=self.eps, **options)

    def _keep(self, fit: Fit) -> None:
        super()._keep(fit)
        alphas = to_host(fit.cv.alphas)
        falling = np.argsort(-alphas, kind="stable")
        self.alphas_, self.mse_path_ = alphas[falling], to_host(fit.cv.fold_mse).T[falling]
        self.n_iter_ = max(fit.n_iter, 1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags
