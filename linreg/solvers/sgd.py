"""Minibatch gradient descent with reshuffling. An epoch costs O(np).

Mishchenko, Khaled and Richtárik, Random reshuffling: simple analysis with vast improvements.
"""

from dataclasses import dataclass

from linreg.backends import Array
from linreg.solvers.objective import Objective
from linreg.solvers.scheduled import ScheduledSolver


@dataclass(frozen=True)
class SGD(ScheduledSolver):
    name = "sgd"

    def begin(self, objective: Objective, theta: Array) -> tuple[Array, None]:
        return self.safe_rate(objective), None

    def direction(self, objective: Objective, gradient: Array, memory: None) -> tuple[Array, None]:
        return gradient, None
