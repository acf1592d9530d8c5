"""Conjugate gradients on the normal equations, which are never formed: one pass over X a step.

The error shrinks by at least (κ − 1)/(κ + 1) a step, where κ is the condition number of X.
Hestenes and Stiefel, Methods of conjugate gradients for solving linear systems.
"""

from dataclasses import dataclass
from typing import NamedTuple

from linreg.backends import Array
from linreg.solvers.objective import Objective
from linreg.solvers.protocol import Solver

_FAINT, _EXHAUSTED = 1e-26, 1e-31
"""Shares of its first size at which the gradient may be, and surely is, all rounding."""
_FLAT, _NULL = 1e-3, 1e-14
"""Shares of the largest curvature. Rounding along a null direction would be followed for ever."""


class State(NamedTuple):
    theta: Array
    gradient: Array
    direction: Array
    size: Array  # gradientᵀ · preconditioned gradient
    first_size: Array
    steepest: Array  # the largest curvature along any direction so far
    steps: int


@dataclass(frozen=True)
class ConjugateGradient(Solver):
    form: str = "data"

    name = "cg"
    max_iter = 20_000
    check_every = 8
    needs_smoothness = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate is not None:
            raise ValueError(f"{self.name} finds each step's length itself: drop learning_rate.")

    def init(self, objective: Objective, theta: Array) -> State:
        return self.begin(objective, theta, objective.gradient(theta))

    def begin(self, objective: Objective, theta: Array, gradient: Array) -> State:
        direction = self._scaled(objective, gradient)
        size = objective.dot(gradient, direction)
        return State(theta, gradient, direction, size, size, objective.xp.zeros_like(size), 0)

    def step(self, objective: Objective, state: State) -> State:
        bend = objective.curvature(state.direction)
        rise = objective.dot(state.direction, bend)
        steepest, spent = state.steepest, state.size <= _EXHAUSTED * state.first_size
        if not self.preconditioned:  # a preconditioner keeps to the row space
            curvature = objective.ratio(rise, objective.dot(state.direction, state.direction))
            steepest = objective.xp.maximum(steepest, curvature)
            faint = (state.size < _FAINT * state.first_size) & (curvature < _FLAT * steepest)
            spent = spent | faint | (curvature < _NULL * steepest)
        alive = objective.xp.where(spent, 0.0, state.size)
        length = objective.ratio(alive, rise)
        gradient = state.gradient - length * bend
        scaled = self._scaled(objective, gradient)
        size = objective.dot(gradient, scaled)
        direction = scaled + objective.ratio(size, alive) * state.direction
        direction = objective.xp.where(spent, 0.0, direction)
        theta = state.theta - length * state.direction
        return State(theta, gradient, direction, size, state.first_size, steepest, state.steps + 1)

    def passes(self, state: State, steps: int) -> float:
        return 1 + steps

    def _scaled(self, objective: Objective, gradient: Array) -> Array:
        return objective.precondition(gradient) if self.preconditioned else gradient
