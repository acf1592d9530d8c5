"""Advertising spend to revenue, by the normal equations and by gradient descent."""

import numpy as np

import linreg

# Ten weeks: spend on TV, radio and newspapers, then revenue.
weeks = np.array([
    [230, 37, 69, 22.1], [44, 39, 45, 10.4], [17, 45, 69, 9.3], [151, 41, 58, 18.5],
    [180, 10, 58, 12.9], [8, 49, 75, 7.2], [57, 32, 23, 11.8], [120, 19, 11, 13.2],
    [8, 35, 65, 4.8], [199, 3, 70, 10.6],
])  # fmt: skip
spend, revenue = weeks[:, :3], weeks[:, 3]

exact = linreg.ols(spend, revenue)
print(exact, end="\n\n")

# Descent finds its own step size and scaling, so the columns stay in their raw units.
descent = linreg.ols(spend, revenue, solver="gd", history=True)
print(descent, end="\n\n")
print(
    f"Mean squared error fell from {descent.history.loss[0]:.3f} to {descent.history.loss[-1]:.3f}"
)

plan = [[100, 40, 30]]
low, high = linreg.infer(exact, spend, revenue).prediction_interval(plan)[0]
print(f"Spending {plan[0]} brings {exact.predict(plan)[0]:.4f} (95%: {low:.1f} to {high:.1f})")
