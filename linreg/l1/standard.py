"""Centre the columns and the targets, and scale them to length 1.

That removes the intercept, and makes every threshold free of units. The penalties are scaled to
match, so the optimum is that of the user's problem. Every array here has a batch axis.
"""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.backends.trees import batched
from linreg.direct.cholesky import column_moments, gram_roundoff, in_range
from linreg.direct.factor import length
from linreg.direct.normal import Summary
from linreg.direct.qr import QR_ROUNDOFF, triangle
from linreg.l1.faces import largest
from linreg.l1.forms import BLUR, CarefulForm, ColumnForm, Form, GramForm, PassForm
from linreg.problem import ROUNDOFF, Problem, anchored, in_frame, in_user_units, with_constant

_HEAVIEST = 1e150
"""A standardised penalty is cut off here, where it has long since left nothing of a coefficient."""


class Scales(NamedTuple):
    """Of X's columns and then Y's, as (B, 1, p + k) in the frame."""

    frame: Frame
    means: Array
    spreads: Array  # the lengths after centring
    weight: Array  # (B, 1, 1), in all

    def split(self, values: Array) -> tuple[Array, Array]:
        """X's part as (B, 1, p), and Y's as (B, k, 1)."""
        p = self.frame.x_shift.shape[-1]
        return values[..., :p], values[..., p:].mT

    def inverses(self, backend: Backend) -> tuple[Array, Array]:
        """One over each spread, or 0 for what is constant."""
        return self.split(backend.xp.where(self.spreads > 0, 1 / self.spreads, 0.0))


class Standard(NamedTuple):
    form: Form
    targets: Array
    scales: Scales
    sound: Array  # (B, 1, 1): no sum overflowed, underflowed or met a NaN


def _scales(
    backend: Backend, frame: Frame, sums: Array, squares: Array, roundoff: float
) -> tuple[Scales, Array, Array]:
    """From `column_moments`. Also the rounding of products after centring, and `sound`."""
    xp, q = backend.xp, 1 + frame.x_shift.shape[-1]
    sound = in_range(backend, squares[..., :q, :], sums[..., :q, :], squares[..., q:, :].mT)
    weight, sums, squares = sums[..., :1, :], sums[..., 1:, :].mT, squares[..., 1:, :].mT
    means = xp.where(weight > 0, sums / weight, 0.0)
    centred = squares - means * sums
    varies = centred > 4 * roundoff * squares
    cancelled = largest(backend, xp.where(varies, squares / centred, 1.0))
    scales = Scales(frame, means, xp.sqrt(xp.where(varies, centred, 0.0)), weight)
    return scales, roundoff * cancelled, sound


@compiled
def from_summary(backend: Backend, summary: Summary, roundoff: float) -> Standard:
    frame, whole = batched(summary)
    (zz, zy, _), (sums, squares) = whole, column_moments(backend, whole)
    scales, rounding, sound = _scales(backend, frame, sums, squares, roundoff)
    (x_scales, y_scales), (x_means, y_means) = scales.inverses(backend), scales.split(scales.means)
    gram = (zz[..., 1:, 1:] - zz[..., 1:, :1] * x_means) * x_scales * x_scales.mT
    targets = (zy[..., 1:, :].mT - y_means * zz[..., :1, 1:]) * x_scales * y_scales
    return Standard(GramForm(gram, rounding), targets, scales, sound)


@compiled
def by_gram(backend: Backend, problem: Problem, frame: Frame | None) -> Standard:
    frame = frame or anchored(backend, problem)
    summary = Summary(frame, backend.gram(problem.rows, frame))
    return from_summary(backend, summary, gram_roundoff(backend, problem))


@compiled
def by_passes(backend: Backend, problem: Problem, frame: Frame | None) -> Standard:
    rows, frame = problem.rows, frame or anchored(backend, problem)
    sums, squares = batched(backend.column_moments(rows, frame))
    roundoff = gram_roundoff(backend, problem)
    scales, rounding, sound = _scales(backend, batched(frame), sums, squares, roundoff)
    (x_scales, y_scales), (x_means, y_means) = scales.inverses(backend), scales.split(scales.means)
    level = backend.join([y_means.mT, backend.zeros((1, rows.p, rows.k))], axis=-2)
    zr = batched(backend.gradient(rows, frame, level if rows.batched else level[0, ...]).zr)
    targets = (zr[..., 1:, :].mT - zr[..., :1, :].mT * x_means) * x_scales * y_scales
    form = PassForm(Rows(rows.X, None, rows.weights), frame, x_means, x_scales, rounding)
    return Standard(form, targets, scales, sound)


@compiled
def by_columns(
    backend: Backend, problem: Problem, frame: Frame | None, *, careful: bool = False
) -> Standard:
    """The columns themselves where they are short, and else those of their QR triangle."""
    xp, rows, frame = backend.xp, problem.rows, frame or anchored(backend, problem)
    if rows.n <= rows.width and not backend.is_sparse:
        design = batched(backend.design(rows, frame, xp.float64))
    else:
        design = batched(triangle(backend, rows, frame))
    constant, columns = design[..., :1], design[..., 1:]
    sums, squares = (constant.mT @ design).mT, length(backend, design).mT ** 2
    scales, _, sound = _scales(backend, batched(frame), sums, squares, QR_ROUNDOFF)
    columns = columns - constant * scales.means
    spreads = length(backend, columns)
    varies = spreads > 4 * QR_ROUNDOFF * xp.sqrt(squares[..., 1:, :].mT)
    scales = scales._replace(spreads=xp.where(varies, spreads, 0.0))
    columns = (columns * xp.where(varies, 1 / spreads, 0.0)).mT
    # Flattening lays each column out in one piece, which is how faces fetch them.
    columns = xp.reshape(xp.reshape(columns, (-1,)), columns.shape)
    roundoff = xp.zeros_like(scales.weight) + (QR_ROUNDOFF if careful else 2 * QR_ROUNDOFF)
    shift = frame.x_shift if frame.units is None else frame.x_shift * frame.units.x
    offsets = xp.abs(shift + scales.split(scales.means)[0]) * xp.sqrt(scales.weight)
    blur = BLUR + 2 * ROUNDOFF * offsets * scales.inverses(backend)[0]
    form = (CarefulForm if careful else ColumnForm)(columns[:, : rows.p, :], roundoff, blur)
    return Standard(form, columns[:, rows.p :, :], scales, sound)


@compiled
def standard_penalties(
    backend: Backend, scales: Scales, l1: Array, ridge: Array
) -> tuple[Array, Array]:
    """Penalties (B, q, 1 or k) of the user's problem, as standardised rows (B, k, p)."""
    xp, (x_scales, y_scales) = backend.xp, scales.inverses(backend)
    l1, ridge = l1[..., 1:, :].mT, ridge[..., 1:, :].mT
    if (units := scales.frame.units) is not None:
        l1 = l1 * units.weight * units.x * units.y.mT
        ridge = ridge * units.weight * units.x * units.x
    l1 = xp.where(x_scales * y_scales > 0, xp.minimum(l1 * x_scales * y_scales, _HEAVIEST), 0.0)
    ridge = xp.minimum(ridge * x_scales * x_scales, _HEAVIEST)
    return l1 + xp.zeros_like(ridge), ridge + xp.zeros_like(l1)


@compiled
def standard_coef(backend: Backend, scales: Scales, theta: Array) -> Array:
    """The user's θ as standardised rows. Whatever is not finite becomes zero."""
    coef = in_frame(backend, scales.frame, theta)[..., 1:, :].mT
    coef = coef * scales.split(scales.spreads)[0] * scales.inverses(backend)[1]
    return backend.xp.where(backend.xp.isfinite(coef), coef, 0.0)


def framed_theta(backend: Backend, scales: Scales, coef: Array) -> Array:
    """Standardised rows (..., B, k, p) as θ (..., B, q, k) in the frame."""
    x_means, y_means = scales.split(scales.means)
    coef = (coef * scales.inverses(backend)[0] * scales.split(scales.spreads)[1]).mT
    return backend.xp.concat([y_means.mT - x_means @ coef, coef], axis=-2)


@compiled
def user_theta(backend: Backend, scales: Scales, coef: Array) -> Array:
    return in_user_units(backend, scales.frame, framed_theta(backend, scales, coef))


def user_slopes(backend: Backend, standard: Standard, coef: Array = None) -> Array:
    """Xᵀr at standardised `coef` or at zero, as (B, q, k) in the user's units."""
    form, targets, scales, _ = standard
    x_spreads, y_spreads = scales.split(scales.spreads)
    coef = backend.xp.zeros_like(x_spreads * y_spreads) if coef is None else coef
    slopes = form.slope(backend, targets, coef)[0] * x_spreads * y_spreads
    if (units := scales.frame.units) is not None:
        slopes = slopes / units.x / units.y.mT / units.weight
    return with_constant(backend, 0.0, slopes.mT)
