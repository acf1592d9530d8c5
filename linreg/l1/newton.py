"""An active-set Newton method for ½‖y − Xw‖² + Σ (½ ridge · w² + l1 · |w|), on standardised data.

With the signs fixed, the objective is a quadratic, which one Newton step minimises. A step that
would change signs stops at zeros instead, and those coefficients leave the face. At the optimum of
a face, the zeros whose slope most exceeds their penalty join it. The objective falls and no face
returns, so the method ends, and its zeros are exact. It is Lawson and Hanson's method for
non-negative least squares, with many coefficients joining or leaving at once.
"""

from typing import NamedTuple, cast

from linreg.backends import Array, Backend, compiled
from linreg.backends.trees import T, tree_map
from linreg.l1.faces import Face, Factored, Layout, Noise, largest, norm, times, total
from linreg.l1.forms import CarefulForm, Form, PassForm
from linreg.l1.ties import least_curvature, probed_curvature
from linreg.status import Status

RUNNING = float(Status.STEP_LIMIT)  # which is what remains if the steps run out
_FIRST_ENTRANTS = 16


class Task(NamedTuple):
    """Rows for each of B problems and K targets."""

    targets: Array  # as the form wants them
    l1: Array  # (B, K, p)
    ridge: Array  # (B, K, p)


class Limits(NamedTuple):
    aim: float  # negative to use all the steps
    accept: float
    max_iter: int


class Result(NamedTuple):
    """(B, K, 1), apart from the coefficients and the history."""

    coef: Array
    status: Array
    error: Array
    n_iter: Array
    tie_penalty: Array  # the least penalty on a coefficient that rounding leaves undecided
    tie_stiffness: Array  # the same, without l1 where it cannot choose between equal columns
    losses: Array = None  # (B, K, steps)
    errors: Array = None
    in_play: Array = None  # (B, K, p), after passes over X: false where the optimum is surely zero


class _Point(NamedTuple):
    coef: Array
    slope: Array  # of the smooth part, downhill
    descent: Array  # the same with the l1 term: the nearest subgradient, downhill
    noise: Noise


class _State(NamedTuple):
    point: _Point
    priority: Array  # the next face is the `count` coefficients for which this is highest
    count: Array
    result: Result
    steps: int


def within_penalty(
    backend: Backend, values: Array, low: Array, high: Array, positive: bool
) -> Array:
    """The part of `values` that the penalty can absorb. A sign constraint absorbs any fall."""
    return backend.xp.minimum(values if positive else backend.xp.maximum(values, low), high)


def steepest(backend: Backend, coef: Array, slope: Array, l1: Array, positive: bool) -> Array:
    """Minus the subgradient of least length, which is zero at the optimum."""
    held = within_penalty(backend, slope, -l1, l1, positive)
    return slope - backend.xp.where(coef == 0, held, backend.xp.sign(coef) * l1)


def without_specks(backend: Backend, coef: Array, ridge: Array, tie: Array) -> Array:
    """Zero for a coefficient so small that it could not have won its place on the face."""
    return backend.xp.where(backend.xp.abs(coef) * (1 + ridge) <= tie / 4, 0.0, coef)


def yardstick(backend: Backend, coef: Array, ridge: Array) -> Array:
    """The largest coefficient. Those that are all but zero are held to a small share of y."""
    return largest(backend, backend.xp.abs(coef) + 1e-7 / (1 + ridge))


def _point(
    backend: Backend, task: Task, coef: Array, slope: Array, noise: Noise, positive: bool
) -> _Point:
    xp, descent = backend.xp, steepest(backend, coef, slope, task.l1, positive)
    tied = (coef == 0) & (xp.abs(descent) <= noise.tie)
    return _Point(coef, slope, xp.where(tied, 0.0, descent), noise)


def _visit(backend: Backend, form: Form, task: Task, coef: Array, positive: bool) -> _Point:
    slope, noise = form.slope(backend, task.targets, coef)
    return _point(backend, task, coef, slope - task.ridge * coef, noise, positive)


def _sharpened(
    form: CarefulForm, task: Task, layout: Layout, face: Face, point: _Point, positive: bool
) -> _Point:
    """The slopes at the face's exact optimum, of which `point` is only the rounding.

    A column that is almost in the face can matter, though its slope is below that rounding.
    """
    backend, noise = layout.backend, point.noise
    rest = layout.scatter(face.step(layout.gather(point.descent), noise))
    slope = point.slope - (rest @ form.columns) @ form.columns.mT - task.ridge * rest
    noise = noise._replace(tie=4 * noise.slope + form.roundoff * norm(backend, rest))
    return _point(backend, task, point.coef, slope, noise, positive)


def _next_face(
    backend: Backend, form: Form, task: Task, point: _Point, invited: Array
) -> tuple[Array, Array]:
    """The support may grow fourfold, but only creeps near the rank, where entrants oust others."""
    xp, support = backend.xp, point.coef != 0
    priority = xp.where(support, xp.inf, xp.where(invited, xp.abs(point.descent), 0.0))
    held = total(backend, backend.double(support))
    room = xp.maximum((form.most_rank - held) / 2, 1 + held / 32)
    room = xp.where(largest(backend, task.ridge) > 0, xp.inf, room)
    room = xp.minimum(room, xp.maximum(3 * held, _FIRST_ENTRANTS))
    count = xp.minimum(total(backend, backend.double(priority > 0)), held + room)
    return priority, xp.astype(count, xp.int64)


def _search(
    backend: Backend, face: Face, coef: Array, descent: Array, step: Array, signed: Array
) -> tuple[Array, Array, Array]:
    """The best point along the step, with coefficients held at zero once they reach it.

    It tries the full step, and stopping where 1, 2, 4, … coefficients have reached zero. Also
    returns which entrants set off with the wrong sign, and whether the step met no zero at all.
    """
    xp, size = backend.xp, coef.shape[-1]
    wrong = signed & (coef == 0) & (xp.sign(step) * descent < 0)
    step = xp.where(wrong, 0.0, step)
    zero_at = xp.where(signed & (xp.sign(step) * coef < 0), -coef / step, 2.0)
    ranks = xp.minimum(2 ** backend.arange(size.bit_length() + 1) - 1, size - 1)
    lengths = xp.minimum(xp.take(xp.sort(zero_at, axis=-1), ranks, axis=-1), 1.0)[..., None]
    stopped = zero_at[..., None, :] <= lengths
    moves = xp.where(stopped, -coef[..., None, :], lengths * step[..., None, :])
    gains = times(descent, moves.mT) - face.curvature(moves) / 2
    best = backend.arange(gains.shape[-1]) == xp.argmax(gains, axis=-1, keepdims=True)
    move = xp.sum(xp.where(best[..., None], moves, 0.0), axis=-2)
    misled = xp.any(wrong, axis=-1, keepdims=True)
    move = xp.where(misled & (largest(backend, gains) <= 0), 0.0, move)
    return coef + move, wrong, ~misled & (lengths[..., 0, :] >= 1)


def _choose(backend: Backend, mask: Array, chosen: T, otherwise: T) -> T:
    return tree_map(lambda a, b: backend.xp.where(mask, a, b), chosen, otherwise)


def _advance(
    backend: Backend, form: Form, task: Task, limits: Limits, now: _State, size: int, positive: bool
) -> _State:
    xp, old, running = backend.xp, now.point, now.result.status == RUNNING
    count = xp.where(running, now.count, 0)
    layout = Layout(backend, xp.argsort(-now.priority, axis=-1), count, size)

    def outside(point: _Point) -> Array:
        return largest(backend, xp.where(layout.inside, 0.0, xp.abs(point.descent)))

    coef, descent, ridge = map(layout.gather, (old.coef, old.descent, task.ridge))
    entering, covered = layout.used & (coef == 0), outside(old) == 0
    same_face = ~xp.any(entering, axis=-1, keepdims=True)
    face = form.face(layout, ridge, covered & same_face)
    step = xp.where(layout.used, face.step(descent, old.noise), 0.0)
    signed = layout.used if positive else layout.gather(task.l1) > 0
    moved, wrong, complete = _search(backend, face, coef, descent, step, signed)
    moved = without_specks(backend, moved, ridge, old.noise.slope + old.noise.fitted)
    # Slopes that are mere rounding must not move a point that has arrived.
    arrived = covered & face.gap(descent, old.noise).closed
    coef = xp.where(running & ~arrived, layout.scatter(moved), old.coef)
    point = _visit(backend, form, task, coef, positive)

    gap = face.gap(layout.gather(point.descent), point.noise)
    careful = isinstance(form, CarefulForm) and isinstance(face, Factored)
    if careful:
        sharp = _sharpened(cast("CarefulForm", form), task, layout, face, point, positive)
        point = _choose(backend, xp.all(coef == old.coef, axis=-1, keepdims=True), old, point)
        point = _choose(backend, gap.closed & xp.where(arrived, same_face, complete), sharp, point)
    missed = outside(point)
    error = (gap.error + gap.rounding + missed) / yardstick(backend, coef, task.ridge)
    done = gap.closed if careful else gap.closed | (complete & (error <= limits.aim))
    done = done & (missed == 0) & (limits.aim >= 0)
    stuck = xp.isnan(error) | (gap.damped & complete & same_face)
    status = xp.where(done, xp.zeros_like(error), RUNNING)
    status = xp.where(stuck | (done & (error > limits.accept)), float(Status.INACCURATE), status)
    tie_penalty = xp.where(gap.flat, xp.zeros_like(error), xp.inf)
    result = Result(coef, status, error, now.result.n_iter + 1, tie_penalty, tie_penalty)
    if now.result.losses is not None:
        later = backend.arange(now.result.losses.shape[-1]) >= now.steps
        past = now.result.losses, now.result.errors
        losses, errors = _choose(backend, later, (_loss(backend, form, task, point), error), past)
        result = result._replace(losses=losses, errors=errors)

    invited = complete | (layout.scatter(backend.double(entering & ~wrong)) > 0)
    result = _choose(backend, running, result, now.result)
    return _State(point, *_next_face(backend, form, task, point, invited), result, now.steps + 1)


def _loss(backend: Backend, form: Form, task: Task, point: _Point) -> Array:
    """Twice the objective."""
    xp, coef = backend.xp, point.coef
    at_zero, _ = form.slope(backend, task.targets, xp.zeros_like(coef))
    return xp.abs(1 + total(backend, 2 * task.l1 * xp.abs(coef) - coef * (at_zero + point.slope)))


@compiled
def descend(
    backend: Backend, form: Form, task: Task, limits: Limits, start: Result, *, positive: bool
) -> Result:
    """Improve the rows of `start` that are still running."""
    xp, p = backend.xp, start.coef.shape[-1]
    point = _visit(backend, form, task, start.coef, positive)
    everyone = xp.ones_like(point.coef) > 0
    state = _State(point, *_next_face(backend, form, task, point, everyone), start, 0)
    size = 0

    def needed(now: _State) -> Array:
        """The size of the largest face, or 0 once all are done."""
        going = (now.result.status == RUNNING) & (now.steps < limits.max_iter)
        return xp.max(xp.where(going, xp.maximum(now.count, 1), 0))

    def proceed(now: _State) -> Array:
        nonlocal size
        wanted = needed(now)
        if backend.is_traced(wanted):
            return wanted > 0
        size = int(wanted)  # the one read from the device, between steps
        return size > 0

    def advance(now: _State) -> _State:
        def at(size: int) -> _State:
            return _advance(backend, form, task, limits, now, size, positive)

        if not backend.is_traced(now):
            return at(size)
        # A compiled loop cannot follow the size of the face.
        if form.factored_size in (0, p):
            return at(p)
        small = form.factored_size
        return backend.cond(needed(now) <= small, lambda: at(small), lambda: at(p))

    end = backend.while_loop(proceed, advance, state)
    return _with_ties(backend, form, task, limits, end, positive)


def _with_ties(
    backend: Backend, form: Form, task: Task, limits: Limits, end: _State, positive: bool
) -> Result:
    """Account for the coefficients whose place on the face, or off it, rounding has decided."""
    xp, (coef, slope, descent, noise) = backend.xp, end.point
    pull = slope if positive else xp.abs(slope)
    tied = (coef == 0) & (slope != 0) & (pull > task.l1 - noise.tie)
    tied = tied | ((end.result.tie_penalty == 0) & (coef != 0))
    # Where a path begins there is always a tie, but no column in use that could be swapped for it.
    begins = xp.all((coef == 0) | (task.l1 == 0), axis=-1, keepdims=True)
    penalty, stiffness = (
        xp.min(xp.where(tied, task.ridge + l1, xp.inf), axis=-1, keepdims=True)
        for l1 in (task.l1, xp.where(begins, task.l1, 0.0))
    )
    result = end.result._replace(tie_penalty=penalty, tie_stiffness=stiffness)
    converged = result.status == float(Status.CONVERGED)
    if isinstance(form, CarefulForm):
        undecided = tied & (coef == 0) & converged
        doubt = noise.tie / least_curvature(backend, form, coef != 0, undecided, task.ridge)
    elif isinstance(form, PassForm):
        unsettled, used = norm(backend, descent) + noise.tie, coef != 0
        chosen = (used | tied) & converged & xp.any(used, axis=-1, keepdims=True)
        doubt = unsettled / probed_curvature(backend, form, chosen, task.ridge)
        # The fitted values, and so every slope, are within √(2 · duality gap) of the optimum's.
        reach = 2 * xp.sqrt(unsettled * norm(backend, coef))
        result = result._replace(in_play=used | ((pull >= task.l1 - reach) & (slope != 0)))
    else:
        return result
    doubt = doubt / yardstick(backend, coef, task.ridge)
    status = xp.where(doubt > limits.accept, float(Status.INACCURATE), result.status)
    return result._replace(status=status, error=xp.maximum(result.error, doubt))
