"""Minibatch gradient descent with reshuffling. An epoch costs O(np).

Mishchenko, Khaled and Richtárik, Random reshuffling: simple analysis with vast improvements.
"""

from dataclasses import dataclass
from typing import NamedTuple

from linreg.backends import Array, Rows
from linreg.solvers.epochs import Pace, ScheduledSolver, Shuffle
from linreg.solvers.objective import Objective


class State(NamedTuple):
    theta: Array  # what is reported: the iterate, or its average
    iterate: Array
    rate: Array
    pace: Pace
    shuffle: Shuffle


@dataclass(frozen=True)
class SGD(ScheduledSolver):
    average: bool = False
    """Report the mean of the iterates, with later epochs weighing more."""

    name = "sgd"

    def init(self, objective: Objective, theta: Array) -> State:
        pace = self.first_pace(objective, theta)
        return State(theta, theta, self.safe_rate(objective), pace, self.first_shuffle(objective))

    def step(self, objective: Objective, state: State) -> State:
        rate = state.rate * state.pace.share

        def update(sums: tuple[Array, Array], batch: Rows, share: float) -> tuple[Array, Array]:
            iterate = sums[0] - rate * objective.batch_gradient(sums[0], batch, share)
            return iterate, sums[1] + iterate * (batch.n / objective.n)

        start = state.iterate, objective.xp.zeros_like(state.iterate)
        (iterate, mean), shuffle = self.epoch(objective, state.shuffle, update, start)
        theta = iterate
        if self.average:
            theta = state.theta + (mean - state.theta) * (4 / (shuffle.epoch + 3))
        pace = self.next_pace(objective, state.pace, iterate, shuffle.epoch)
        return State(theta, iterate, state.rate, pace, shuffle)
