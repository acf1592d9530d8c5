"""OLS, ridge or lasso? It depends on the rows to hand, and on how many features matter."""

import numpy as np

import linreg
from linreg import metrics

rng = np.random.default_rng(0)
FEATURES = 60
many_small = rng.normal(0, 0.3, FEATURES)
few_large = np.where(np.arange(FEATURES) < 4, 1.5, 0.0)


def draw(rows, coef):
    """Penalties treat all features alike, so these share one scale. Standardise your own."""
    X = rng.normal(size=(rows, FEATURES)) + 0.5 * rng.normal(size=(rows, 1))
    return X, X @ coef + rng.normal(0, 2, rows)


errors = {}
print(f"{'Test RMSE':<30}{'ols':>7}{'ridge':>7}{'lasso':>7}   kept by lasso")
for case, rows, coef in [
    ("many rows", 20_000, many_small),
    ("few rows, many small effects", 80, many_small),
    ("few rows, few large effects", 80, few_large),
]:
    (X, y), (X_test, y_test) = draw(rows, coef), draw(5000, coef)
    # Both functions choose alpha by cross-validation on the training rows, then refit.
    fits = {"ols": linreg.ols(X, y), "ridge": linreg.ridge_cv(X, y), "lasso": linreg.lasso_cv(X, y)}
    errors[case] = {name: metrics.rmse(y_test, fit.predict(X_test)) for name, fit in fits.items()}
    scores = "".join(f"{error:7.3f}" for error in errors[case].values())
    print(f"{case:<30}{scores}   {np.count_nonzero(fits['lasso'].coef)} of {FEATURES}")
