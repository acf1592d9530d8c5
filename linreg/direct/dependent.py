"""Plainly dependent columns, such as a full set of indicators, at the cost of a few quick passes.

Cholesky's pivots name the suspects, and each is fitted by the other columns. A Gram matrix cannot
tell a dependency from a column that is 1e-8 away from one, so every row must bear the fit out.
Whatever is less clear than that is left to QR and the SVD.
"""

import functools
from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.backends.blocks import framed
from linreg.backends.trees import tree_map
from linreg.direct.cholesky import factor_gram, gram_roundoff, in_range
from linreg.direct.factor import Factor, assess, newton_step
from linreg.direct.qr import QR_ROUNDOFF, noise_levels
from linreg.direct.refine import from_factor, with_error
from linreg.direct.svd import NullBasis, least_norm, log_sizes, typical_sizes
from linreg.problem import CHOLESKY, ROUNDOFF, TINY, Problem, Solution, anchored, with_constant

_CORRECTIONS = 2
_PASSES = _CORRECTIONS + 1.0
"""Those of `_confirm`."""


class Suspicion(NamedTuple):
    frame: Frame
    zz: Array
    suspects: Array  # (..., q, 1), 1 for a column that those before it seem to account for
    others: Factor
    plain: Array  # there are suspects, and the others are far from being any


@compiled
def _suspect(backend: Backend, problem: Problem) -> Suspicion:
    xp, frame = backend.xp, anchored(backend, problem)
    zz, zy, yy = backend.gram(problem.rows, frame)
    squares, order, roundoff = backend.diagonal(zz), zz.shape[-1], gram_roundoff(backend, problem)
    damping = 4 * roundoff * order**0.5
    root = backend.inverse_root(zz * (1 + damping * backend.eye(order)))
    inflations, limit = backend.diagonal(root) ** 2 * squares, 10 / damping**0.5
    suspects = backend.double(inflations > limit)
    kept = zz * (1 - suspects) * (1 - suspects).mT
    others, trusted = factor_gram(backend, problem, frame, kept, roundoff)
    trusted = (
        trusted & in_range(backend, squares, zy[..., :1], yy) & (others.inflation < limit / 10)
    )
    return Suspicion(
        frame, zz, suspects, others, trusted & xp.any(suspects > 0, axis=-2, keepdims=True)
    )


def _block_misfits(
    backend: Backend, block: Rows, frame: Frame, null: Array, slack: Array
) -> tuple[Array, ...]:
    """How many rows each null vector misses by more than the slack, and `log_sizes` of X."""
    xp, Z = backend.xp, backend.design(block, frame, backend.xp.float64)
    misfits = backend.double(~(xp.abs(Z @ null) <= xp.abs(Z) @ slack))
    sample = tree_map(lambda array: array[..., :: max(1, block.n // 16), :], block)
    raw = framed(backend, sample, frame._replace(x_shift=None)).X
    return backend.column_sums(misfits), *log_sizes(backend, raw)


def _holds_in_every_row(backend: Backend, problem: Problem, frame: Frame, null: Array) -> Array:
    """Whether each row's rounding can account for what the null vectors leave of that row."""
    xp, sizes, origin = backend.xp, backend.xp.abs(null), backend.xp.abs(frame.x_shift)
    rounding = problem.eps * sizes[..., 1:, :]
    slack = 2 * QR_ROUNDOFF * sizes + with_constant(backend, origin @ rounding, rounding)
    misfits, *logs = backend.fold(_block_misfits, problem.rows._replace(Y=None), frame, null, slack)
    # If the origin is a huge row, its rounding would excuse all the others.
    remote = backend.double(origin > 4 * typical_sizes(backend, *logs)) @ sizes[..., 1:, :]
    return xp.all(misfits + remote == 0, axis=-1, keepdims=True)


@compiled
def _confirm(
    backend: Backend, problem: Problem, suspicion: Suspicion, *, count: int
) -> tuple[Factor, Array]:
    """The factor that leads to the least norm, and whether it holds, for up to `count` suspects."""
    xp, (frame, zz, suspects, others, plain) = backend.xp, suspicion
    numbers = suspects * xp.cumulative_sum(suspects, axis=-2)
    chosen = backend.double(numbers == 1 + backend.double(backend.arange(count)))
    null, rows = chosen - newton_step(backend, others, zz @ chosen), problem.rows._replace(Y=None)
    for _ in range(_CORRECTIONS):
        null = null + newton_step(backend, others, backend.gradient(rows, frame, null).zr)

    # A stray 1e-16 on a column in tiny units would outweigh the true entries.
    squares, sums = backend.diagonal(zz), zz[..., :1]
    norms = xp.sqrt(squares)
    spreads = xp.sqrt(xp.abs(squares - sums * sums / (sums[..., :1, :] + TINY)))
    noise = noise_levels(backend, problem, frame, norms, norms).mT @ xp.abs(null[..., 1:, :])
    null = xp.where(xp.abs(null) > xp.sqrt(others.variances) * noise, null, 0.0)

    errors = ROUNDOFF * xp.sqrt(others.variances) * (norms.mT @ xp.abs(null))
    metric = with_constant(backend, 0.0, xp.ones_like(norms[..., 1:, :]))
    basis = NullBasis(null, xp.where(null != 0, errors + ROUNDOFF * chosen, 0.0), metric)
    root, drift = least_norm(backend, others.root, basis, spreads)
    factor = assess(backend, root, norms, spreads, others.rank, others.roundoff)
    factor = factor._replace(
        sensitivity=xp.maximum(factor.sensitivity, others.sensitivity),
        inflation=xp.maximum(factor.inflation, others.inflation),
        condition=others.condition,
        drift=drift,
    )
    return factor, plain & _holds_in_every_row(backend, problem, frame, null)


def without_dependent(backend: Backend, problem: Problem, short: Solution) -> Solution:
    """A better solution than `short`, for the members whose columns are plainly dependent."""

    def attempt(problem: Problem, found: Suspicion, short: Solution) -> Solution:
        count = int(backend.xp.max(backend.column_sums(found.suspects)))
        factor, holds = _confirm(backend, problem, found, count=count)
        short = short._replace(passes=short.passes + _PASSES)
        draft = found.frame, factor, CHOLESKY, short.passes
        finish = functools.partial(from_factor, backend)
        solution = backend.revise(holds, short, finish, problem, *draft)
        return with_error(backend, solution, 0.0, problem.tol.plain)

    found, short = _suspect(backend, problem), short._replace(passes=short.passes + 1)
    return backend.revise(found.plain, short, attempt, problem, found, short)
