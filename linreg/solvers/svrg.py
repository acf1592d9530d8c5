"""Minibatch steps whose noise a full gradient cancels, so that convergence is linear.

Johnson and Zhang, Accelerating stochastic gradient descent using predictive variance reduction.
"""

from dataclasses import dataclass
from typing import NamedTuple

from linreg.backends import Array, Rows
from linreg.solvers.epochs import MinibatchSolver, Shuffle
from linreg.solvers.objective import Objective


class State(NamedTuple):
    theta: Array
    rate: Array
    shuffle: Shuffle


@dataclass(frozen=True)
class SVRG(MinibatchSolver):
    name = "svrg"

    def init(self, objective: Objective, theta: Array) -> State:
        return State(theta, self.safe_rate(objective), self.first_shuffle(objective))

    def step(self, objective: Objective, state: State) -> State:
        gradient = objective.gradient(state.theta)

        def update(move: Array, batch: Rows, share: float) -> Array:
            # On a quadratic, the difference of two gradients is the Hessian times the move.
            change = objective.batch_curvature(move, batch, share)
            return move - state.rate * (gradient * (batch.n / objective.n / share) + change)

        still = objective.xp.zeros_like(state.theta)
        move, shuffle = self.epoch(objective, state.shuffle, update, still)
        return State(state.theta + move, state.rate, shuffle)

    def passes(self, state: State, steps: int) -> float:
        return 1 + 2 * steps
