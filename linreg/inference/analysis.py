"""The passes over the data that inference needs. What they return is small."""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows, Units, compiled
from linreg.backends.trees import tree_map
from linreg.direct.factor import length, peak
from linreg.inference import sandwich
from linreg.inference.basis import Basis, NullSpace, find_basis
from linreg.problem import ROUNDOFF, TINY, Problem, in_frame, in_user_units


class Request(NamedTuple):
    cov: str
    clusters: sandwich.Clusters | None
    weighting: str


class Claim(NamedTuple):
    """What the fit says of itself."""

    theta: Array  # (..., q, k), in the user's units
    slack: Array  # (..., 1, 1), the relative error that its solver may have left
    rounding: Array  # (1, 1), of its dtype
    origin: tuple[Array, Array] | None  # what was subtracted from X and Y as they were read


class Analysis(NamedTuple):
    """In the units of `frame`, but for `theta`. Fields without a shape are (..., 1, 1)."""

    frame: Frame
    root: Array  # P, (..., q, q)
    null: NullSpace
    middle: Array  # M, (..., k, q, q) with no small-sample factor; None stands for the identity
    theta: Array  # (..., q, k), the fit's, corrected
    effects: Array  # (..., q, k), y's coordinates in the basis
    spreads: Array  # (..., q, 1)
    rss: Array  # (..., 1, k)
    yy: Array  # (..., 1, k)
    rank: Array
    n: Array  # observations
    counted: Array  # 1 where weights count repeated rows
    clusters: Array
    matches: Array  # 1 where the fit's coefficients solve this problem


def analyse(backend: Backend, request: Request, problem: Problem, claim: Claim) -> Analysis:
    rows, basis = problem.rows, find_basis(backend, problem)
    n, counted = _observations(backend, rows, weighting=request.weighting)
    theta, rss, matches = _settle(backend, rows, basis, claim)
    frame, factor = basis.frame, basis.factor
    middle, clusters = None, 0.0
    if request.cov != "classical":
        sigma = backend.xp.sqrt(rss / (n - factor.rank - frame.constant)) + TINY
        model = sandwich.Model(frame, factor.root, theta, sigma, counted > 0)
        targets = (_one_target(rows, model, target) for target in range(rows.k))
        if request.clusters is None:
            power = sandwich.LEVERAGE_POWER[request.cov]
            middles = [sandwich.heteroskedastic(backend, *each, power=power) for each in targets]
        else:
            sums = [sandwich.clustered(backend, *each, request.clusters) for each in targets]
            middles, clusters = [middle for middle, _ in sums], sums[0][1]
        middle = backend.xp.stack(middles, axis=-3)
    basis = basis._replace(frame=_as_given(frame, claim))
    return _gather(backend, basis, middle, theta, rss, (n, counted, clusters, matches))


def _as_given(frame: Frame, claim: Claim) -> Frame:
    """The frame, seen from the caller's own arrays."""
    x, y = claim.origin or (0.0, 0.0)
    return frame._replace(x_shift=frame.x_shift + x, y_shift=frame.y_shift + y)


def _block_census(backend: Backend, block: Rows) -> Array:
    weights = backend.double(block.X)
    kinds = (
        weights,
        backend.double(weights != 0),
        backend.xp.abs(weights - backend.xp.round(weights)),
    )
    return backend.column_sums(backend.join(kinds, axis=-1))


@compiled
def _observations(backend: Backend, rows: Rows, *, weighting: str) -> tuple[Array, Array]:
    """How many there are, and whether the weights count them."""
    zero = backend.zeros((1,) * rows.X.ndim)
    if rows.weights is None:
        return zero + rows.n, zero
    census = backend.fold(_block_census, Rows(rows.weights))
    total, present, fractions = (census[..., i : i + 1] for i in range(3))
    counted = fractions == 0 if weighting == "auto" else zero == float(weighting != "frequency")
    return backend.xp.where(counted, total, present), backend.double(counted)


@compiled
def _settle(backend: Backend, rows: Rows, basis: Basis, claim: Claim) -> tuple[Array, Array, Array]:
    """θ in the frame after one Newton step, its residual sum of squares, and whether it fits.

    The step removes what an iterative solver or a float32 result has left in the residuals.
    Its size shows whether the coefficients belong to these data at all.
    """
    xp, frame, factor = backend.xp, basis.frame, basis.factor
    given = _as_given(frame, claim)
    theta = in_frame(backend, given, claim.theta)
    zr, rr = backend.gradient(rows, frame, theta)
    change = backend.matmul(factor.root.mT, zr)

    magnitudes = given._replace(x_shift=xp.abs(given.x_shift), y_shift=-xp.abs(given.y_shift))
    terms = factor.norms * in_frame(backend, magnitudes, xp.abs(claim.theta))
    arithmetic = 16 * ROUNDOFF * xp.sqrt(factor.inflation * rr * theta.shape[-2])
    allowed = arithmetic + 16 * claim.rounding * (backend.column_sums(terms) + xp.sqrt(basis.yy))
    allowed = allowed + claim.slack * peak(backend, factor.spreads, theta) * rows.p**0.5
    matches = xp.all(length(backend, change) <= allowed, axis=-1, keepdims=True)

    theta = theta + backend.matmul(factor.root, change)
    return theta, backend.gradient(rows, frame, theta).rr, backend.double(matches)


def _one_target(rows: Rows, model: sandwich.Model, target: int) -> tuple[Rows, sandwich.Model]:
    def only(array: Array) -> Array:
        return array[..., target : target + 1]

    frame = model.frame
    units = frame.units and frame.units._replace(y=only(frame.units.y))
    frame = frame._replace(y_shift=only(frame.y_shift), units=units)
    model = model._replace(frame=frame, theta=only(model.theta), sigma=only(model.sigma))
    return rows._replace(Y=only(rows.Y)), model


@compiled
def _gather(
    backend: Backend,
    basis: Basis,
    middle: Array,
    theta: Array,
    rss: Array,
    counts: tuple[Array, ...],
) -> Analysis:
    """The same arrays by either route to the basis, so that the parts of a batch can be joined."""
    xp, frame, factor = backend.xp, basis.frame, basis.factor
    ones = xp.ones_like(rss)
    units = frame.units or Units(xp.ones_like(frame.x_shift), ones, ones[..., :1])
    null = basis.null or NullSpace(xp.zeros_like(factor.root[..., 1:]), xp.zeros_like(factor.norms))
    effects = backend.matmul(factor.root.mT, basis.zy)
    analysis = Analysis(
        frame._replace(units=units), factor.root, null, None, in_user_units(backend, frame, theta),
        effects, factor.spreads, rss, basis.yy, factor.rank, *counts,
    )  # fmt: skip
    zero = xp.zeros_like(rss[..., :1])
    return tree_map(lambda field: field + zero, analysis)._replace(middle=middle)
