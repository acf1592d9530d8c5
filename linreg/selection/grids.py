"""Read `alphas`, or find a grid of them from the data."""

import numbers
from typing import Any

import numpy as np

from linreg.arrays import real_array, require_non_negative
from linreg.backends import Array, Backend
from linreg.backends.trees import batched
from linreg.direct.normal import Summary
from linreg.l1 import standard
from linreg.l1.standard import Standard
from linreg.l1.sweep import Settings, sweep
from linreg.options import require_count
from linreg.problem import Problem, anchored

RIDGE_COUNT, LASSO_COUNT = 40, 100
LASSO_RANGE = 1e-3
_LEAST_RATIO = 1e-3
"""No alpha empties a pure ridge fit, so its grid starts where this l1_ratio's would."""


def read(alphas: Any, default_count: int) -> Array | int:
    """The alphas on the host, or how many to find."""
    if alphas is None:
        return default_count
    if isinstance(alphas, numbers.Integral):
        require_count(alphas, "alphas, as a number of grid points,")
        return int(alphas)
    array, owner = real_array(alphas, "alphas")
    if owner.is_traced(array):
        raise TypeError("alphas must be plain numbers. To trace alpha, vmap over single fits.")
    require_non_negative(array, "alphas")
    if array.ndim > 1 or 0 in array.shape:
        raise ValueError(f"alphas must be a list of numbers, but has shape {tuple(array.shape)}.")
    return np.array(owner.to_host(array), np.float64, ndmin=1)


def _require_concrete(backend: Backend, values: Any) -> None:
    if backend.is_traced(values):
        raise TypeError("A grid cannot be found from arrays that JAX is tracing. Pass alphas.")


def _spaced(first: float, last: float, count: int) -> Array:
    first, last = np.clip([first, last], 1e-300, 1e300)
    return np.geomspace(first, last, count)


def read_range(eps: Any) -> float:
    if not isinstance(eps, numbers.Real) or not 0 < float(eps) <= 1:
        raise ValueError(f"eps must be above 0 and at most 1, not {eps!r}.")
    return float(eps)


def for_ridge(
    backend: Backend, problem: Problem, factor: Array, count: int, summary: Summary | None = None
) -> Array:
    """Rising from no shrinkage of the smallest column to nearly full shrinkage of all together."""
    _require_concrete(backend, (problem, factor))
    if summary is None:
        moments = backend.column_moments(problem.rows._replace(Y=None), anchored(backend, problem))
    else:
        moments = summary.gram.zz[..., :1], backend.diagonal(summary.gram.zz)
    sums, squares = map(backend.to_host, moments)
    with np.errstate(all="ignore"):
        means = sums[..., 1:, :] / sums[..., :1, :] if problem.constant else 0.0
        sizes = (squares[..., 1:, :] - means * sums[..., 1:, :]) / backend.to_host(factor)
    sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 0.0)
    if not sizes.any():
        sizes = sizes + 1
    return _spaced(1e-5 * sizes[sizes > 0].min(), 10 * sizes.sum(axis=-2).max(), count)


def emptying_alpha(
    backend: Backend, problem: Problem, found: Standard | None, strength: Array, positive: bool
) -> float:
    """The least multiple of the l1 penalty `strength` that leaves all it weighs on at zero."""
    _require_concrete(backend, (problem, strength))
    assert found is not None
    xp, strength, coef = backend.xp, batched(strength), None
    if xp.any(strength[:, 1:, :] == 0):
        # The free columns take their share of y first.
        barred, settings = xp.where(strength > 0, xp.inf, 0.0 * strength), Settings(positive)
        coef = sweep(backend, found, problem.tol, barred, 0 * strength, [1.0], settings).coef
    slopes = standard.user_slopes(backend, found, coef)
    needed = xp.where(strength > 0, (slopes if positive else xp.abs(slopes)) / strength, 0.0)
    return float(xp.max(xp.where(xp.isfinite(needed), needed, 0.0)))


def for_lasso(emptying: float, l1_ratio: float, eps: float, count: int) -> Array:
    top = emptying / (l1_ratio or _LEAST_RATIO) or 1.0
    return _spaced(top, top * eps, count)
