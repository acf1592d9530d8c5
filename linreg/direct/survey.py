"""One pass that finds the size of every column, so that no later product can overflow."""

from linreg.backends import Array, Backend, Frame, Units, compiled
from linreg.direct.doubled import power_of_two
from linreg.problem import Problem, anchored


@compiled
def survey(backend: Backend, problem: Problem) -> tuple[Frame, Array]:
    """A frame in which all values are near 1, and whether the data are valid."""
    xp, frame = backend.xp, anchored(backend, problem)
    x, y, weight = backend.extents(problem.rows, frame)
    valid = backend.all_finite(x) & backend.all_finite(y) & xp.isfinite(weight) & (weight > 0)
    if problem.penalty is not None:
        x = xp.maximum(x, xp.sqrt(problem.penalty[..., 1:, :].mT) / xp.sqrt(weight))

    def unit(extent: Array, shift: Array | float) -> Array:
        return 1 / power_of_two(backend, xp.where(extent > 0, extent, abs(shift) + 1 + extent))

    weight_unit = weight if problem.rows.weights is None else unit(weight, 0.0)
    units = Units(unit(x, frame.x_shift), unit(y, frame.y_shift), weight_unit)
    return frame._replace(units=units), valid


def has_plain_units(backend: Backend, frame: Frame) -> bool:
    """Whether the values are so far inside float64's range that the frame's units do no good."""
    xp, units = backend.xp, backend.join(list(frame.units or ()), axis=-1)
    return bool(xp.all((units > 1e-20) & (units < 1e20)))
