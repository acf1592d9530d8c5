"""A salary model with engineered features: a logarithm, a square, indicators and an interaction.

The data are made up. It needs pandas.
"""

import numpy as np
import pandas as pd

import linreg

rng = np.random.default_rng(0)
staff = pd.DataFrame({
    "years": rng.integers(0, 40, 2000),
    "degree": rng.choice(["bachelor", "master", "phd"], 2000, p=[0.6, 0.3, 0.1]),
    "manager": rng.random(2000) < 0.2,
    "firm": rng.integers(0, 50, 2000),
})  # fmt: skip
career = 0.05 * staff.years - 0.0008 * staff.years**2 + 0.008 * staff.years * staff.manager
premium = staff.degree.map({"bachelor": 0.0, "master": 0.12, "phd": 0.25})
luck = rng.normal(0, 0.08, 50)[staff.firm] + rng.normal(0, 0.1, 2000)
log_salary = 10.6 + career + premium + luck


def features(people):
    """Bachelors are the baseline: an indicator for every degree would repeat the intercept."""
    return pd.DataFrame({
        "years": people.years,
        "years²": people.years**2,
        "master": people.degree == "master",
        "phd": people.degree == "phd",
        "manager × years": people.manager * people.years,
    })  # fmt: skip


X = features(staff)
plain = linreg.cross_validate(staff[["years"]], log_salary).r2.mean()
engineered = linreg.cross_validate(X, log_salary).r2.mean()
print(f"5-fold R² {plain:.3f} from years alone, {engineered:.3f} with all features", end="\n\n")

# Colleagues share their firm's luck, so their errors are not independent.
fit = linreg.ols(X, log_salary)
result = linreg.infer(fit, X, log_salary, cluster=staff.firm)
print(result, end="\n\n")

candidate = features(pd.DataFrame({"years": [8], "degree": ["phd"], "manager": [False]}))
low, high = np.exp(result.prediction_interval(candidate, level=0.8)[0])
median = np.exp(fit.predict(candidate)[0])
print(f"A PhD with 8 years earns about {median:,.0f} (80%: {low:,.0f} to {high:,.0f})")
