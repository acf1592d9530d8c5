"""The benchmark suite. Each command of `linreg-bench` is a function of the same name here."""

from linreg.bench.device import gpu
from linreg.bench.entrants import Answer, Entrant
from linreg.bench.interfaces import features
from linreg.bench.large import scale
from linreg.bench.page import report
from linreg.bench.problems import Arena, Arrays, Synthetic
from linreg.bench.races import accuracy, convergence, sweep
from linreg.bench.results import Results, load
from linreg.bench.tables import compare
from linreg.bench.workloads import peers

__all__ = [
    "Answer",
    "Arena",
    "Arrays",
    "Entrant",
    "Results",
    "Synthetic",
    "accuracy",
    "compare",
    "convergence",
    "features",
    "gpu",
    "load",
    "peers",
    "report",
    "scale",
    "sweep",
]
