"""How far an iterate is from the optimum. No solver grades itself.

A small gradient proves nothing until it is divided by the curvature. With a factor of the Hessian
the error is the Newton step. Without one, the least eigenvalue bounds it.
"""

from typing import NamedTuple

from linreg.backends import Array
from linreg.direct.cholesky import gram_roundoff
from linreg.direct.factor import length, newton_step, peak
from linreg.direct.svd import norm_metric
from linreg.problem import ROUNDOFF, with_constant
from linreg.solvers.objective import Coordinates, Objective


class Gauge(NamedTuple):
    standard: Coordinates
    spreads: Array  # (..., q, 1)
    y_spreads: Array  # (..., 1, k); of a constant target, its norm
    least: Array  # the Hessian's least eigenvalue in `standard` coordinates, or None
    null: Array  # beside `least`: a random null vector in the frame, or zeros


def relative_error(objective: Objective, gauge: Gauge, theta: Array, descent: Array) -> Array:
    """(..., 1, k), given `objective.evaluate(theta).zr`. Infinite where nothing can tell."""
    backend, xp, setup = objective.backend, objective.xp, objective.setup
    coefficients, factor = objective.to_frame(theta), setup.factor
    if factor is not None:
        error = peak(backend, gauge.spreads, newton_step(backend, factor, descent))
        size = gauge.y_spreads + length(backend, gauge.spreads * coefficients)
        if setup.gram is None:
            error = error + ROUNDOFF * xp.sqrt(factor.sensitivity) * size
        else:
            error = error + gram_roundoff(backend, setup.problem) * factor.sensitivity * size
    elif gauge.least is not None:
        scales, centres, _, _ = gauge.standard
        gradient = (descent - centres * descent[..., :1, :]) * scales * (2 / setup.weight)
        reach = backend.column_maxima(gauge.spreads * scales)
        error = reach * length(backend, gradient)
        error = xp.where(error == 0, 0.0, error / gauge.least)
        # No gradient shows a drift along the null space, away from the least norm.
        metric = with_constant(backend, 0.0, norm_metric(backend, setup.problem, setup.frame))
        null = metric * gauge.null
        drift = objective.ratio(
            xp.abs(objective.dot(null, metric * coefficients)), objective.dot(null, null)
        )
        error = error + drift * peak(backend, gauge.spreads, gauge.null)
    else:
        return xp.full_like(descent[..., :1, :], xp.inf)
    # Coefficients that are all zero are held to a small share of y, less for a heavy penalty.
    share = backend.column_maxima(gauge.spreads * gauge.standard.scales) ** 2 / setup.weight
    floor = 1e-7 * gauge.y_spreads * share
    size = peak(backend, gauge.spreads, coefficients)
    level = xp.abs(descent[..., :1, :]) / xp.sqrt(setup.weight)  # the mean residual, standardised
    return xp.maximum(
        xp.where(error == 0, 0.0, error / (size + floor)), level / (size + gauge.y_spreads)
    )
