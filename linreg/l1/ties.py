"""What a tie leaves open: a zero whose slope equals its penalty, to within rounding."""

from typing import NamedTuple

import numpy as np

from linreg.backends import Array, Backend
from linreg.l1.faces import Layout, Noise, largest, norm, times, total
from linreg.l1.forms import BLUR, CarefulForm, PassForm

_RESOLVED = 1e-3
"""A random vector has a part this small along a given direction once in a thousand draws."""
_ROUNDS = 4


def _layout(backend: Backend, chosen: Array, most: int) -> Layout:
    """Of the first `most` coefficients in each row that are `chosen`."""
    xp, chosen = backend.xp, backend.double(chosen)
    count = xp.minimum(xp.astype(total(backend, chosen), xp.int64), most)
    size = most if backend.is_traced(count) else max(int(xp.max(count)), 1)
    return Layout(backend, xp.argsort(-chosen, axis=-1), count, size)


def least_curvature(
    backend: Backend, form: CarefulForm, support: Array, tied: Array, ridge: Array
) -> Array:
    """(B, K, 1): how little the objective bends as a `tied` column takes over from the `support`.

    That is the column's squared distance from their span. One that lies in the span, to within the
    rounding of the input, only leads to other optima, and does not count.
    """
    xp, most = backend.xp, form.factored_size
    tied = tied & (total(backend, backend.double(support)) <= most)
    if not backend.is_traced(tied) and not xp.any(tied):
        return xp.zeros_like(ridge[..., :1]) + xp.inf
    inside, outside = _layout(backend, support, most), _layout(backend, tied, most)
    root = form.factored(inside, inside.gather(ridge)).root
    used, rest = form.chosen(inside), form.chosen(outside)
    basis, shares = root.mT @ used, 0.0
    for _ in range(2):  # the second projection removes the rounding of the first
        more = (rest @ basis.mT) @ root.mT
        rest, shares = rest - more @ used, shares + more
    blur = form.blur + xp.zeros_like(ridge)
    blur = outside.gather(blur) + times(inside.gather(blur), xp.abs(shares).mT)
    squares = xp.sum(rest * rest, axis=-1)
    apart = outside.used & (squares > blur * blur)
    return -largest(backend, xp.where(apart, -squares - outside.gather(ridge), -xp.inf))


class _Probe(NamedTuple):
    rest: Array
    product: Array  # the Hessian times `rest`
    going: Array
    trace: Array
    rounds: int


def probed_curvature(backend: Backend, form: PassForm, chosen: Array, ridge: Array) -> Array:
    """(B, K, 1): the least curvature among the `chosen` columns, or 0 if it is too small to find.

    Conjugate gradients meet only the directions that their slope has. A random vector has them
    all, and what they cannot remove of it must be level, or else it hides a slight curvature.
    """
    xp, p = backend.xp, chosen.shape[-1]
    layout, everywhere = _layout(backend, chosen, p), xp.ones_like(chosen[..., :1])

    def measured(rest: Array, trace: Array, rounds: int) -> _Probe:
        product, squares = form.bend(backend, rest)
        squares, size = squares + total(backend, ridge * rest * rest), norm(backend, rest)
        going = (size > _RESOLVED) & (squares > (BLUR * size) ** 2)
        return _Probe(rest, xp.where(going, product + ridge * rest, 0.0), going, trace, rounds)

    def remove(now: _Probe) -> _Probe:
        face = form.face(layout, layout.gather(ridge), everywhere)
        step = face.step(layout.gather(now.product), Noise(0.0, 0.0, 0.0))
        trace = xp.maximum(now.trace, face.trace)
        return measured(now.rest - layout.scatter(step), trace, now.rounds + 1)

    vector = xp.where(chosen, backend.to_device(np.random.default_rng(0).standard_normal(p)), 0.0)
    end = backend.while_loop(
        lambda now: xp.any(now.going) & (now.rounds < _ROUNDS),
        remove,
        measured(vector, xp.zeros_like(vector[..., :1]), 0),
    )
    return xp.where(end.going, 0.0, 1 / end.trace)
