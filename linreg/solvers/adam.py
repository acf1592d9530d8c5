"""Minibatch steps, scaled by running moments of the gradient. An epoch costs O(np).

Kingma and Ba, Adam: a method for stochastic optimization.
"""

from dataclasses import dataclass
from typing import NamedTuple

from linreg.backends import Array, Rows
from linreg.solvers.epochs import Pace, ScheduledSolver, Shuffle
from linreg.solvers.objective import Objective

_DEFAULT_RATE = 0.1
"""A step's length is about the rate, and standardised coefficients are about 1."""


class Moments(NamedTuple):
    theta: Array
    mean: Array
    square: Array
    steps: int


class State(NamedTuple):
    theta: Array
    moments: Moments
    pace: Pace
    shuffle: Shuffle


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

    def init(self, objective: Objective, theta: Array) -> State:
        zeros, pace = objective.xp.zeros_like(theta), self.first_pace(objective, theta)
        return State(theta, Moments(theta, zeros, zeros, 0), pace, self.first_shuffle(objective))

    def step(self, objective: Objective, state: State) -> State:
        given = objective.learning_rate
        rate = (_DEFAULT_RATE if given is None else given) * state.pace.share

        def update(now: Moments, batch: Rows, share: float) -> Moments:
            gradient, count = objective.batch_gradient(now.theta, batch, share), now.steps + 1
            mean = self.beta1 * now.mean + (1 - self.beta1) * gradient
            square = self.beta2 * now.square + (1 - self.beta2) * gradient * gradient
            size = objective.xp.sqrt(square / (1 - self.beta2**count)) + self.epsilon
            theta = now.theta - rate * mean / (1 - self.beta1**count) / size
            return Moments(theta, mean, square, count)

        moments, shuffle = self.epoch(objective, state.shuffle, update, state.moments)
        pace = self.next_pace(objective, state.pace, moments.theta, shuffle.epoch)
        return State(moments.theta, moments, pace, shuffle)

    def passes(self, objective: Objective) -> tuple[float, float]:
        return 0, super().passes(objective)[1]
