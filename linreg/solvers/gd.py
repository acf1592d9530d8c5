"""Gradient descent. The error shrinks by 1 − 1/κ(H) a step, at O(np), or O(p²) in Gram form."""

from dataclasses import dataclass
from typing import NamedTuple

from linreg.backends import Array
from linreg.solvers.objective import Objective
from linreg.solvers.protocol import Solver


class State(NamedTuple):
    theta: Array


@dataclass(frozen=True)
class GradientDescent(Solver):
    """With a given `learning_rate` and `standardize=False`, the iterates are the textbook's."""

    name = "gd"

    def init(self, objective: Objective, theta: Array) -> State:
        return State(theta)

    def step(self, objective: Objective, state: State) -> State:
        return State(state.theta - objective.step_size * objective.gradient(state.theta))
