"""Lasso, elastic net and non-negative least squares: one active-set Newton method for all."""
