"""Accelerated descent. The error shrinks by about 1 − 1/√κ(H) a step, at the cost of `gd`'s.

O'Donoghue and Candès, Adaptive restart for accelerated gradient schemes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from linreg.backends import Array
from linreg.solvers.objective import Objective
from linreg.solvers.protocol import Solver


class State(NamedTuple):
    theta: Array
    lookahead: Array
    age: Array  # steps since the last restart


@dataclass(frozen=True)
class Nesterov(Solver):
    """Momentum grows until it points uphill and then restarts, so κ need not be known."""

    name = "nesterov"

    def init(self, objective: Objective, theta: Array) -> State:
        return State(theta, theta, objective.xp.zeros_like(theta[..., :1, :]))

    def step(self, objective: Objective, state: State) -> State:
        gradient = objective.gradient(state.lookahead)
        theta = state.lookahead - objective.step_size * gradient
        move = theta - state.theta
        age = objective.xp.where(objective.dot(gradient, move) > 0, 0.0, state.age + 1)
        return State(theta, theta + age / (age + 3) * move, age)
