"""What a tie leaves open: a zero whose slope equals its penalty, to within rounding."""

from linreg.backends import Array, Backend
from linreg.l1.faces import Layout, largest, times, total
from linreg.l1.forms import CarefulForm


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
