"""Conjugate gradients, preconditioned by the QR of a sparse sign sketch of X.

A sketch of s rows shrinks the error by about √(p/s) a step, whatever X's condition. Restarting
from the true gradient makes the method stable.
Epperly, Meier and Nakatsukasa, Fast randomized least-squares solvers can be just as accurate and
stable as classical direct solvers.
"""

import functools
from dataclasses import dataclass

import numpy as np

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.direct.factor import Factor
from linreg.direct.qr import fold_triangles, sharpened, square_triangle, triangle
from linreg.direct.safe import orthogonal_factor
from linreg.options import require_count
from linreg.problem import Problem
from linreg.solvers.cg import ConjugateGradient, State
from linreg.solvers.objective import Objective

_COPIES = 4
"""Each row goes into this many rows of the sketch, so that no two important ones merge for good."""
_RESTART = 12


@dataclass(frozen=True)
class Sketch(ConjugateGradient):
    rows_per_feature: int = 24
    seed: int = 0

    name = "sketch"
    max_iter = 200
    check_every = 6
    forms = ("data",)
    preconditioned = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self.rows_per_feature, "rows_per_feature", least=2)
        require_count(self.seed, "seed", least=0)

    def factor(self, backend: Backend, problem: Problem, frame: Frame) -> Factor:
        rows = problem.rows._replace(Y=None)
        band = max(self.rows_per_feature * (1 + rows.p) // _COPIES, 64)
        if rows.n <= band * _COPIES:
            upper = triangle(backend, rows, frame)
        else:
            draws = np.random.default_rng(self.seed).integers(
                2 * band, size=(rows.n, _COPIES), dtype=np.int32
            )
            tags = backend.to_device(draws[None] if rows.batched else draws)
            upper = _sketched_triangle(backend, rows._replace(tags=tags), frame, band=band)
            upper = sharpened(backend, fold_triangles, rows, frame, upper)
        return orthogonal_factor(backend, problem, frame, upper)[0]

    def step(self, objective: Objective, state: State) -> State:
        current = objective.backend.cond(
            state.steps == _RESTART, lambda: self.init(objective, state.theta), lambda: state
        )
        return super().step(objective, current)

    def passes(self, state: State, steps: int) -> float:
        return 2 + steps + (steps - state.steps) // _RESTART


def _sketch_block(backend: Backend, block: Rows, frame: Frame, band: int) -> Array:
    """A tag's lowest bit is the sign, and the rest is the row within that copy's band."""
    xp = backend.xp
    draws = xp.astype(xp.reshape(block.tags, (-1, _COPIES)), xp.int64)
    targets = draws // 2 + band * backend.arange(_COPIES)
    signs = (2 * backend.double(draws % 2) - 1) / _COPIES**0.5
    Z = backend.design(block, frame, xp.float64)
    return backend.scatter_rows(Z, targets, signs, band * _COPIES)


@compiled
def _sketched_triangle(backend: Backend, rows: Rows, frame: Frame, *, band: int) -> Array:
    sketch = functools.partial(_sketch_block, band=band)
    return square_triangle(backend, backend.fold(sketch, rows, frame, least_rows=band * _COPIES))
