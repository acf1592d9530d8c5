"""Minibatch solvers whose noise dies down only by a falling rate, and by averaging."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from linreg.backends import Array, Rows
from linreg.options import require_choice
from linreg.solvers.epochs import MinibatchSolver, Shuffle
from linreg.solvers.objective import Objective

_POWERS = {"constant": 0.0, "inverse": 1.0, "inverse_sqrt": 0.5}
_WINDOW = 10
"""The average, and the wait between reviews of the rate, span a tenth of the epochs so far."""


class Pace(NamedTuple):
    share: Array  # of the learning rate that is in force
    loss: Array  # at the last review
    due: int  # the epoch of the next
    reviews: int


class State(NamedTuple):
    theta: Array  # what is reported: the iterate, or its average
    iterate: Array
    memory: Any
    rate: Array
    pace: Pace
    shuffle: Shuffle


@dataclass(frozen=True)
class ScheduledSolver(MinibatchSolver):
    schedule: str = "adaptive"
    """Also "constant", "inverse" (1 / epoch) or "inverse_sqrt".

    "adaptive" halves the rate when the loss has risen since the last review. Reviews grow apart,
    so that slow progress is not mistaken for noise.
    """
    average: bool | None = None
    """Report the mean of the recent iterates. By default, unless a learning rate is given."""

    default_tol = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice(self.schedule, "schedule", ("adaptive", *_POWERS))

    @abstractmethod
    def begin(self, objective: Objective, theta: Array) -> tuple[Array, Any]:
        """The learning rate, and what `direction` remembers between batches."""

    @abstractmethod
    def direction(self, objective: Objective, gradient: Array, memory: Any) -> tuple[Array, Any]:
        """What to subtract from θ for each unit of the rate, and the new memory."""

    def init(self, objective: Objective, theta: Array) -> State:
        rate, memory = self.begin(objective, theta)
        ones = objective.xp.ones_like(theta[..., :1, :])
        pace = Pace(ones, ones * objective.xp.inf, 1, 0)
        return State(theta, theta, memory, rate, pace, self.first_shuffle(objective))

    def step(self, objective: Objective, state: State) -> State:
        rate = state.rate * state.pace.share

        def update(now: tuple[Array, Any, Array], batch: Rows, share: float) -> Any:
            iterate, memory, mean = now
            gradient = objective.batch_gradient(iterate, batch, share)
            direction, memory = self.direction(objective, gradient, memory)
            iterate = iterate - rate * direction
            return iterate, memory, mean + iterate * (batch.n / objective.n)

        start = state.iterate, state.memory, objective.xp.zeros_like(state.iterate)
        (iterate, memory, mean), shuffle = self.epoch(objective, state.shuffle, update, start)
        theta = iterate
        if self.average or (self.average is None and objective.learning_rate is None):
            theta = state.theta + (mean - state.theta) * (_WINDOW / (shuffle.epoch + _WINDOW - 1))
        pace = self._next_pace(objective, state.pace, theta, shuffle.epoch)
        return State(theta, iterate, memory, state.rate, pace, shuffle)

    def _next_pace(self, objective: Objective, pace: Pace, theta: Array, epoch: int) -> Pace:
        xp = objective.xp
        if self.schedule != "adaptive":
            share = (1.0 + epoch) ** -_POWERS[self.schedule]
            return pace._replace(share=xp.ones_like(pace.share) * share)

        def review() -> Pace:
            loss = objective.loss(theta)
            share = xp.where(loss > pace.loss, pace.share / 2, pace.share)
            return Pace(share, loss, epoch + 1 + epoch // _WINDOW, pace.reviews + 1)

        return objective.backend.cond(epoch == pace.due, review, lambda: pace)

    def passes(self, state: State, steps: int) -> float:
        return steps + state.pace.reviews + self.needs_smoothness  # `safe_rate` reads X too
