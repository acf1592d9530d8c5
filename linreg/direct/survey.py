"""One pass that finds the size of every column, so that no later product can overflow."""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, Units, compiled
from linreg.backends.trees import tree_map
from linreg.direct.doubled import power_of_two
from linreg.problem import Problem, anchored


class Extents(NamedTuple):
    """Maxima over the rows that count. NaN or infinity marks invalid data."""

    x: Array
    y: Array
    weight: Array


def _extents(backend: Backend, block: Rows, frame: Frame) -> Extents:
    xp = backend.xp
    weights = None if block.weights is None else backend.double(block.weights)

    def farthest(values: Array, shift: Array) -> Array:
        distance = xp.abs(backend.double(values) / 2 - shift / 2)  # halved, so as not to overflow
        return backend.column_maxima(
            distance if weights is None else xp.where(weights == 0, 0.0, distance)
        )

    x, y = farthest(block.X, frame.x_shift), farthest(block.Y, frame.y_shift)
    if weights is None:
        return Extents(x, y, xp.ones_like(x[..., :1]))
    heaviest = backend.column_maxima(xp.where(weights < 0, xp.nan, weights))
    return Extents(x, y, heaviest + xp.zeros_like(x[..., :1]))


@compiled
def survey(backend: Backend, problem: Problem) -> tuple[Frame, Array]:
    """A frame in which all values are near 1, and whether the data are valid."""
    xp, frame = backend.xp, anchored(backend, problem)
    x, y, weight = backend.fold(
        _extents, problem.rows, frame, merge=lambda a, b: tree_map(xp.maximum, a, b)
    )
    valid = backend.all_finite(x) & backend.all_finite(y) & xp.isfinite(weight) & (weight > 0)
    if problem.penalty is not None:
        x = xp.maximum(x, xp.sqrt(problem.penalty[..., 1:, :].mT) / xp.sqrt(weight))

    def unit(extent: Array, shift: Array | float) -> Array:
        return 1 / power_of_two(backend, xp.where(extent > 0, extent, abs(shift) + 1 + extent))

    units = Units(unit(x, frame.x_shift), unit(y, frame.y_shift), unit(weight, 0.0))
    return frame._replace(units=units), valid
