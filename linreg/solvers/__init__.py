"""Iterative solvers, and the protocol for your own: subclass `Solver`."""

from linreg.solvers.adam import Adam
from linreg.solvers.cg import ConjugateGradient
from linreg.solvers.gd import GradientDescent
from linreg.solvers.nesterov import Nesterov
from linreg.solvers.objective import Objective
from linreg.solvers.protocol import Solver
from linreg.solvers.sgd import SGD
from linreg.solvers.sketch import Sketch
from linreg.solvers.svrg import SVRG

__all__ = [
    "BY_NAME",
    "SGD",
    "SVRG",
    "Adam",
    "ConjugateGradient",
    "GradientDescent",
    "Nesterov",
    "Objective",
    "Sketch",
    "Solver",
]

BY_NAME: dict[str, type[Solver]] = {
    solver.name: solver
    for solver in (GradientDescent, Nesterov, SGD, SVRG, Adam, ConjugateGradient, Sketch)
}
