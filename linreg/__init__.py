"""Fast, checked linear regression on NumPy, CuPy and JAX."""

from linreg import metrics, solvers
from linreg.backends import BackendUnavailableError
from linreg.fit import Fit, History
from linreg.fitting import ols, ridge
from linreg.status import ConvergenceWarning, Status

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError",
    "ConvergenceWarning",
    "Fit",
    "History",
    "Status",
    "metrics",
    "ols",
    "ridge",
    "solvers",
]
