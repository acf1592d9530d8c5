"""Minibatch steps, scaled by running moments of the gradient. An epoch costs O(np).

Kingma and Ba, Adam: a method for stochastic optimization.
"""

from dataclasses import dataclass
from typing import NamedTuple

from linreg.backends import Array
from linreg.solvers.objective import Objective
from linreg.solvers.scheduled import ScheduledSolver

_DEFAULT_RATE = 0.1
"""A step's length is about the rate, and standardised coefficients are about 1."""


class Averages(NamedTuple):
    gradient: Array
    square: Array
    steps: int


@dataclass(frozen=True)
class Adam(ScheduledSolver):
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    name = "adam"
    needs_smoothness = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1 and self.epsilon > 0):
            raise ValueError(f"beta1 and beta2 must be in [0, 1) and epsilon positive: {self}.")

    def begin(self, objective: Objective, theta: Array) -> tuple[Array, Averages]:
        zeros, given = objective.xp.zeros_like(theta), objective.learning_rate
        return _DEFAULT_RATE if given is None else given, Averages(zeros, zeros, 0)

    def direction(
        self, objective: Objective, gradient: Array, memory: Averages
    ) -> tuple[Array, Averages]:
        steps = memory.steps + 1
        mean = self.beta1 * memory.gradient + (1 - self.beta1) * gradient
        square = self.beta2 * memory.square + (1 - self.beta2) * gradient * gradient
        size = objective.xp.sqrt(square / (1 - self.beta2**steps)) + self.epsilon
        return mean / (1 - self.beta1**steps) / size, Averages(mean, square, steps)
