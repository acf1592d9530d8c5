"""House prices end to end: split, fit, score, cross-validate, rank features, check collinearity.

Run it with no argument on made-up houses, or give it a CSV file of numbers whose last column is
the price. It needs pandas and scikit-learn.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, train_test_split

import linreg
from linreg import metrics


def made_up_houses(count=5000):
    rng = np.random.default_rng(0)
    area = rng.lognormal(4.7, 0.35, count)
    houses = pd.DataFrame({
        "area": area,
        "rooms": np.round(area / 25 + rng.normal(0, 0.3, count)),
        "age": rng.integers(0, 90, count),
        "km_to_centre": rng.gamma(3, 3, count),
    })  # fmt: skip
    value = 90 + 2.4 * area - 0.6 * houses.age - 5 * houses.km_to_centre
    return houses.assign(price=value + rng.normal(0, 0.35 * area))


houses = pd.read_csv(sys.argv[1]) if len(sys.argv) > 1 else made_up_houses()
X, y = houses.iloc[:, :-1], houses.iloc[:, -1]
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=42)

fit = linreg.ols(X_train, y_train)
for name, rows, prices in ("Train", X_train, y_train), ("Test", X_test, y_test):
    rmse = metrics.rmse(prices, fit.predict(rows))
    print(f"{name} R² {fit.score(rows, prices):.6f}, RMSE {rmse:.4g}")

folds = linreg.cross_validate(X_train, y_train, cv=KFold(5, shuffle=True, random_state=0))
print(f"5-fold R² {folds.r2.mean():.3f} ± {folds.r2.std():.3f}", end="\n\n")

# Dear houses vary more in price than cheap ones, so the standard errors must be robust.
result = linreg.infer(fit, X_train, y_train, cov="HC3")
print(result, end="\n\n")

ranked = X.columns[np.argsort(-np.abs(result.standardized))]
print("By standardised coefficient:", ", ".join(ranked))
print("Collinear (VIF above 5):", ", ".join(X.columns[result.vif > 5]) or "none")
