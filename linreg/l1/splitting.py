"""A head start for many penalties or targets on one Gram matrix: Douglas–Rachford splitting.

They all share one factorisation, and a step is one matrix product for all of them. On
well-conditioned columns that beats a factorisation for each. It gives up once progress is slow,
and leaves what it has not finished to Newton's method.
"""

from typing import NamedTuple

from linreg.backends import Array, Backend, compiled
from linreg.backends.trees import tree_map
from linreg.l1.faces import largest, norm
from linreg.l1.forms import GramForm
from linreg.l1.newton import Task, steepest, within_penalty, without_specks, yardstick

LEAST_SHARED = 16
"""With fewer solves than this, factoring for each is quicker."""
_BLOCK, _LEAST_GAIN = 10, 3.0
"""The error must fall by this factor in each block of steps."""
_RELAXATION = 1.9
_MOST_INFLATION = 10.0
"""Beyond this mean variance inflation, the steps are slow from the start."""


class Estimate(NamedTuple):
    coef: Array  # (B, K, p)
    error: Array  # (B, K, 1): a bound, from the duality gap
    n_iter: Array


class _State(NamedTuple):
    point: Array
    estimate: Estimate
    going: Array


@compiled
def estimate(
    backend: Backend, form: GramForm, task: Task, aim: float, *, positive: bool
) -> Estimate:
    xp, eye = backend.xp, backend.eye(form.gram.shape[-1])
    gram = form.gram + eye * backend.double(backend.diagonal(form.gram) == 0)
    root = backend.inverse_cholesky(gram)
    inflations = xp.sum(root * root, axis=-1)[:, None, :]
    mean, most = xp.mean(inflations, axis=-1, keepdims=True), largest(backend, inflations)

    # This stiffness is near the geometric mean of the spectrum's ends, where the rate is best.
    stiffness = 1.1 / xp.sqrt(mean)
    smooth = backend.inverse_cholesky(gram + eye * stiffness)
    smooth = _RELAXATION * smooth @ smooth.mT
    pull, smooth = task.targets @ smooth, smooth * stiffness
    threshold, shrink = task.l1 / stiffness, 1 / (1 + task.ridge / stiffness)
    floor = -threshold

    def shrunk(point: Array) -> Array:
        return (point - within_penalty(backend, point, floor, threshold, positive)) * shrink

    def step(_: int, point: Array) -> Array:
        coef = shrunk(point)
        moved = (2 * coef - point) @ smooth + pull
        return moved + point - _RELAXATION * coef

    def block(now: _State) -> _State:
        point = backend.repeat(_BLOCK, step, now.point)
        coef = without_specks(backend, shrunk(point), task.ridge, form.roundoff)
        slope, noise = form.slope(backend, task.targets, coef)
        descent = steepest(backend, coef, slope - task.ridge * coef, task.l1, positive)
        error = xp.sqrt(most) * norm(backend, descent @ root) + most * noise.slope
        error = xp.where(xp.all((descent == 0) & (coef == 0), axis=-1, keepdims=True), 0.0, error)
        error, old = error / yardstick(backend, coef, task.ridge), now.estimate
        gaining = backend.double((error > aim) & (error * _LEAST_GAIN < old.error))
        going = now.going & (xp.mean(gaining, axis=1, keepdims=True) > 1 / LEAST_SHARED)
        new = Estimate(coef, error, old.n_iter + _BLOCK)
        return _State(point, tree_map(lambda a, b: xp.where(now.going, a, b), new, old), going)

    zero = xp.zeros_like(pull[..., :1] + threshold[..., :1])
    point = within_penalty(backend, task.targets / stiffness, floor, threshold, positive)
    start = _State(
        point, Estimate(xp.zeros_like(point), zero + xp.inf, zero), mean < _MOST_INFLATION
    )
    return backend.while_loop(lambda now: xp.any(now.going), block, start).estimate
