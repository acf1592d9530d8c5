"""scikit-learn estimators on linreg's solvers. Importing this needs scikit-learn."""

from linreg.estimators.cv import LassoCV, RidgeCV
from linreg.estimators.linear import ElasticNet, Lasso, LinearRegression, Ridge

__all__ = ["ElasticNet", "Lasso", "LassoCV", "LinearRegression", "Ridge", "RidgeCV"]
