"""Newton's equations on a face: the coefficients that are free to move, with their signs fixed.

Vectors are rows, (B, K, m) for B problems of K targets each. A face is padded to the common
length m, and its padding holds zeros.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from linreg.backends import Array, Backend
from linreg.problem import TINY

Operator = Callable[[Array], Array]

_WITHIN_NOISE = 4
_CG_BLOCK, _CG_LIMIT = 5, 2000


def total(backend: Backend, rows: Array) -> Array:
    return backend.column_sums(rows.mT).mT


def largest(backend: Backend, rows: Array) -> Array:
    return backend.column_maxima(rows.mT).mT


def norm(backend: Backend, rows: Array) -> Array:
    return backend.xp.sqrt(total(backend, rows * rows))


def times(rows: Array, matrices: Array) -> Array:
    """Each row times a matrix of its own."""
    return (rows[..., None, :] @ matrices)[..., 0, :]


def pick(backend: Backend, array: Array, index: Array) -> Array:
    """The entries of `array` at these places of its flattened form."""
    xp = backend.xp
    return xp.reshape(xp.take(xp.reshape(array, (-1,)), xp.reshape(index, (-1,))), index.shape)


class Layout:
    """Moves rows between all p coefficients and the first `size` of them in `order`."""

    def __init__(self, backend: Backend, order: Array, count: Array, size: int) -> None:
        xp, (members, targets, p) = backend.xp, order.shape
        first = xp.reshape(backend.arange(members * targets), (members, targets, 1))
        place = xp.argsort(order, axis=-1)
        self.backend, self.size, self.columns = backend, size, order[..., :size]
        self.used, self.inside = backend.arange(size) < count, place < count
        self._sources = self.columns + first * p
        self._places = xp.minimum(place, size - 1) + first * size

    def gather(self, rows: Array) -> Array:
        return self.backend.xp.where(self.used, pick(self.backend, rows, self._sources), 0.0)

    def scatter(self, rows: Array) -> Array:
        return self.backend.xp.where(self.inside, pick(self.backend, rows, self._places), 0.0)


class Noise(NamedTuple):
    """What rounding adds, as (B, K, 1)."""

    slope: Array  # to each entry of the gradient
    fitted: Array  # to the fitted values
    tie: Array  # a coefficient whose slope exceeds its penalty by less than this stays at zero


class Gap(NamedTuple):
    """What the duality gap on a face says of a point, as (B, K, 1)."""

    error: Array  # bounds the distance of any coefficient from the optimum on the face
    rounding: Array  # how far rounding may have moved that optimum
    closed: Array  # the gap is down to rounding
    flat: Array  # the face holds dependent columns, along which the objective is level
    damped: Array  # or along which it falls, at a pace that the damping sets


class Face(Protocol):
    def step(self, slope: Array, noise: Noise) -> Array:
        """The Newton step, for the steepest descent `slope`."""

    def gap(self, slope: Array, noise: Noise) -> Gap:
        """Only after `step`."""

    def curvature(self, moves: Array) -> Array:
        """ΔᵀHΔ for each of the (B, K, T, m) moves."""


class Factored:
    """A face with P·Pᵀ = (H + damping)⁻¹.

    The nearest subgradient gives a dual point with a gap of ½‖slope·P‖². No coefficient is then
    further from the optimum than √(2·gap) times the length of its row of P.
    """

    def __init__(self, layout: Layout, root: Array, damping: Array, curvature: Operator) -> None:
        self.backend, self.root, self.curvature = layout.backend, root, curvature
        self.squares = root * root
        reach = self.backend.column_sums(self.squares)[..., 0, :]
        reach = self.backend.xp.where(layout.used, reach, 0.0)
        self.used, self.reach = layout.used, self.backend.xp.sqrt(reach)
        self.dependent = reach * damping > 0.3

    def _whiten(self, slope: Array, noise: Noise) -> tuple[Array, Array, Array]:
        """slope·P without its level directions, its noise, and which entries are within that."""
        xp, whitened = self.backend.xp, times(slope, self.root)
        doubt = noise.slope * self.reach + noise.fitted
        faint = xp.abs(whitened) <= _WITHIN_NOISE * doubt
        return xp.where(faint & self.dependent, 0.0, whitened), doubt, faint

    def step(self, slope: Array, noise: Noise) -> Array:
        return times(self._whiten(slope, noise)[0], self.root.mT)

    def gap(self, slope: Array, noise: Noise) -> Gap:
        backend, xp = self.backend, self.backend.xp
        whitened, doubt, faint = self._whiten(slope, noise)
        level = faint & self.dependent
        kept = backend.double(self.used & ~level)
        reach = xp.sqrt(largest(backend, times(kept, self.squares.mT)))
        return Gap(
            reach * norm(backend, whitened),
            reach * norm(backend, kept * doubt),
            xp.all(faint, axis=-1, keepdims=True),
            xp.any(level, axis=-1, keepdims=True),
            xp.any(self.dependent & ~faint, axis=-1, keepdims=True),
        )


class _Iterate(NamedTuple):
    step: Array
    residual: Array
    direction: Array
    size: Array
    trace: Array
    steps: int


class Iterated:
    """A face that is solved by conjugate gradients, until the residual falls by `reduction`.

    The directions are conjugate, so their inverse curvatures sum to the trace of H⁻¹ on all that
    the slope has reached. That trace turns the slope into a gap.
    """

    def __init__(
        self, layout: Layout, product: Operator, precondition: Operator, thorough: Array
    ) -> None:
        self.backend, self.product, self.precondition = layout.backend, product, precondition
        self.thorough, self.solved, self.trace = thorough, thorough, self.backend.xp.inf

    def step(self, slope: Array, noise: Noise) -> Array:
        backend, xp = self.backend, self.backend.xp
        reduction = 1e-8 + 1e-2 * backend.double(~self.thorough)
        enough = xp.maximum(reduction * largest(backend, xp.abs(slope)), noise.tie)

        def unfinished(now: _Iterate) -> Array:
            return largest(backend, xp.abs(now.residual)) > enough

        def advance(_: int, now: _Iterate) -> _Iterate:
            bent = self.product(now.direction)
            bend = total(backend, now.direction * bent)
            inverse = xp.where(unfinished(now) & (bend > 0), 1 / bend, 0.0)
            residual = now.residual - now.size * inverse * bent
            smoothed = self.precondition(residual)
            size = total(backend, residual * smoothed)
            return _Iterate(
                now.step + now.size * inverse * now.direction,
                residual,
                smoothed + xp.where(inverse > 0, size / (now.size + TINY), 0.0) * now.direction,
                size,
                now.trace + inverse * total(backend, now.direction * now.direction),
                now.steps + 1,
            )

        smoothed = self.precondition(slope)
        size = total(backend, slope * smoothed)
        end = backend.while_loop(
            lambda now: xp.any(unfinished(now)) & (now.steps < _CG_LIMIT),
            lambda now: backend.repeat(_CG_BLOCK, advance, now),
            _Iterate(xp.zeros_like(slope), slope, smoothed, size, xp.zeros_like(size), 0),
        )
        self.trace = end.trace
        self.solved = self.thorough & ~unfinished(end)
        return end.step

    def gap(self, slope: Array, noise: Noise) -> Gap:
        backend, xp = self.backend, self.backend.xp
        closed = largest(backend, xp.abs(slope)) <= _WITHIN_NOISE * noise.tie
        error = xp.where(self.solved | closed, self.trace * norm(backend, slope), xp.inf)
        never = xp.zeros_like(closed)
        return Gap(error, self.trace * noise.slope, closed, never, never)

    def curvature(self, moves: Array) -> Array:
        each = [moves[..., index, :] for index in range(moves.shape[-2])]
        bends = [total(self.backend, move * self.product(move)) for move in each]
        return self.backend.xp.concat(bends, axis=-1)
