"""Move an iterate to the least norm in the user's units, which scaled steps do not lead to."""

from linreg.backends import Array, Backend
from linreg.direct.factor import newton_step, peak, unseen_error
from linreg.problem import TINY, framed_penalty
from linreg.solvers.objective import Setup

_MAX_PROJECTIONS = 40


def least_norm(backend: Backend, setup: Setup, theta: Array) -> tuple[Array, Array]:
    """H⁺·H·θ, the shortest θ in the user's units with the same fitted values, and what
    that leaves in doubt.

    It is refined, since the factor may be a sketch's or an ill-conditioned one.
    """
    xp, factor, rows = backend.xp, setup.factor, setup.problem.rows._replace(Y=None)
    assert factor is not None
    penalty = framed_penalty(backend, setup.problem, setup.frame)

    def correct(now: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        change = theta - now[0]
        product = -backend.gradient(rows, setup.frame, change).zr
        step = newton_step(
            backend, factor, product if penalty is None else product + penalty * change
        )
        moved, size = (peak(backend, factor.spreads, part) for part in (step, now[0] + step))
        return now[0] + step, xp.max(moved / (size + TINY), axis=-1, keepdims=True), now[2] + 1

    shortest, left, _ = backend.while_loop(
        lambda now: xp.any(now[1] > setup.problem.tol.aim / 100) & (now[2] < _MAX_PROJECTIONS),
        correct,
        (xp.zeros_like(theta), xp.ones_like(theta[..., :1, :1]), 0),
    )
    return shortest, left + unseen_error(backend, factor, shortest)
