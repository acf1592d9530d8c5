"""Fast, checked linear regression on NumPy, CuPy and JAX."""

import importlib
from types import ModuleType

from linreg import metrics, solvers
from linreg.backends import BackendUnavailableError
from linreg.fit import Fit, History
from linreg.fitting import ols, ridge
from linreg.inference import Inference, infer
from linreg.l1.fitting import lasso
from linreg.moments import Moments
from linreg.selection.paths import Path, lasso_path, ridge_path
from linreg.selection.validation import Curve, Scores, cross_validate, lasso_cv, ridge_cv
from linreg.status import ConvergenceWarning, Status

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError",
    "ConvergenceWarning",
    "Curve",
    "Fit",
    "History",
    "Inference",
    "Moments",
    "Path",
    "Scores",
    "Status",
    "cross_validate",
    "infer",
    "lasso",
    "lasso_cv",
    "lasso_path",
    "metrics",
    "ols",
    "ridge",
    "ridge_cv",
    "ridge_path",
    "solvers",
]
_ON_DEMAND = ("bench", "datasets", "estimators", "plots")
"""Some of these need an extra, so none is imported until it is used."""


def __getattr__(name: str) -> ModuleType:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'linreg' has no attribute {name!r}")
    return importlib.import_module(f"linreg.{name}")
