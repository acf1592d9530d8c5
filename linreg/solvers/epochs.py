"""What the minibatch solvers share: seeded shuffling and batches. Their step is an epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linreg.backends import Array, Backend, Frame, Rows
from linreg.backends.trees import T
from linreg.options import require_count
from linreg.problem import TINY
from linreg.solvers.objective import Coordinates, Objective
from linreg.solvers.protocol import Solver


class Shuffle(NamedTuple):
    """Each epoch's order is the last one, rotated and then permuted by one seeded permutation.

    So the order is the same on every backend, and a compiled loop needs no generator.
    """

    permutation: Array
    order: Array
    epoch: int


@dataclass(frozen=True)
class MinibatchSolver(Solver):
    form: str = "data"
    batch_size: int | None = None
    """By default a 128th of the rows, and at least 32."""
    seed: int = 0
    shuffle: bool = True

    max_iter = 300_000  # batches
    check_every = 1
    forms = ("data",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self.seed, "seed", least=0)
        if self.batch_size is not None:
            require_count(self.batch_size, "batch_size")

    def rows_per_batch(self, n: int) -> int:
        return min(n, self.batch_size or max(32, -(-n // 128)))

    def step_limit(self, n: int) -> int:
        return max(100, self.max_iter // -(-n // self.rows_per_batch(n)))

    def first_shuffle(self, objective: Objective) -> Shuffle:
        backend, n = objective.backend, objective.n
        if not self.shuffle:
            return Shuffle(None, backend.arange(n), 0)
        permutation = backend.to_device(np.random.default_rng(self.seed).permutation(n))
        return Shuffle(permutation, permutation, 0)

    def safe_rate(self, objective: Objective) -> Array:
        """The user's learning rate, or one that the steepest batch can bear."""
        if objective.learning_rate is not None:
            return objective.learning_rate
        backend, setup, size = objective.backend, objective.setup, self.rows_per_batch(objective.n)
        rows = setup.problem.rows._replace(Y=None)
        steepest = backend.fold(
            _steepest_row, rows, setup.frame, setup.coordinates, merge=backend.xp.maximum
        )
        steepest = 2 * steepest * (rows.n - size) / (setup.weight * size)
        return 1 / (objective.smoothness + steepest + TINY)

    def epoch(
        self,
        objective: Objective,
        shuffle: Shuffle,
        update: Callable[[T, Rows, float], T],
        state: T,
    ) -> tuple[T, Shuffle]:
        """Apply `update(state, batch, share)` to each batch.

        A short last batch keeps the others' `share`, so that each row counts once and equally.
        """
        backend, xp, n = objective.backend, objective.xp, objective.n
        rows, size = objective.setup.problem.rows, self.rows_per_batch(objective.n)
        full = n // size
        batches = xp.reshape(shuffle.order[: full * size], (full, size))

        def visit(index: Array, state: T) -> T:
            return update(state, backend.take_rows(rows, batches[index, :]), size / n)

        state = backend.repeat(full, visit, state)
        if n % size:
            state = update(state, backend.take_rows(rows, shuffle.order[full * size :]), size / n)
        order, epoch = shuffle.order, shuffle.epoch + 1
        if self.shuffle:
            order = xp.take(order, (shuffle.permutation + epoch) % n)
        return state, Shuffle(shuffle.permutation, order, epoch)


def _steepest_row(backend: Backend, block: Rows, frame: Frame, coordinates: Coordinates) -> Array:
    Z = backend.design(block, frame, backend.xp.float64)
    Z = (Z - Z[..., :1] * coordinates.centres.mT) * coordinates.scales.mT
    return backend.column_maxima(backend.column_sums((Z * Z).mT).mT)
