"""Find from the data what an iterative solver needs: units, a step size, and a way to judge it."""

from typing import NamedTuple

from linreg import memory
from linreg.backends import Array, Backend, Frame, Gram, compiled
from linreg.direct import dual
from linreg.direct.cholesky import column_moments, in_range
from linreg.direct.safe import factorize
from linreg.direct.survey import survey
from linreg.problem import (
    TINY,
    Problem,
    anchored,
    column_units,
    framed_penalty,
    is_wide,
    with_constant,
)
from linreg.solvers import spectrum
from linreg.solvers.gauge import Gauge
from linreg.solvers.objective import Coordinates, Setup
from linreg.solvers.protocol import Solver

SMALL_ORDER = 512
"""Up to this many features, the Gram matrix costs less than estimating its spectrum does."""
_LARGEST_GRAM = 10_000


class Plan(NamedTuple):
    setup: Setup
    gauge: Gauge
    valid: Array
    passes: Array
    zz: Array  # None where no Gram matrix was made


class _Columns(NamedTuple):
    """Of the constant, X and Y together, as (..., q + k, 1)."""

    means: Array
    squares: Array  # about the means
    weight: Array


def choose_form(solver: Solver, problem: Problem, max_iter: int) -> str:
    if solver.form != "auto":
        return solver.form
    p = problem.rows.p
    repaid = p <= SMALL_ORDER or (p <= _LARGEST_GRAM and max_iter > p / 32)
    return "gram" if repaid and not is_wide(problem) else "data"


@compiled
def _first_pass(
    backend: Backend, problem: Problem, frame: Frame | None, *, explicit: bool
) -> tuple[Frame, _Columns, Gram | None, Array]:
    """The last result says whether the sums stayed within float64's range."""
    xp, q = backend.xp, 1 + problem.rows.p
    frame = frame or anchored(backend, problem)
    counting, gram = frame._replace(constant=1.0), None
    if explicit:
        zz, zy, yy = counted = backend.gram(problem.rows, counting)
        sums, squares = column_moments(backend, counted)
        used = with_constant(backend, frame.constant, xp.ones_like(zz[..., 1:, :1]))
        gram = Gram(zz * used * used.mT, zy * used, yy)
    else:
        sums, squares = backend.column_moments(problem.rows, counting)
    fine = in_range(backend, squares[..., :q, :], sums[..., :q, :], squares[..., q:, :].mT)
    weight = sums[..., :1, :]
    means = frame.constant * sums / weight
    return frame, _Columns(means, xp.abs(squares - means * sums), weight), gram, fine


@compiled
def _coordinates(
    backend: Backend, problem: Problem, frame: Frame, columns: _Columns, uniform: Array
) -> Coordinates:
    """Standardised columns. Where `uniform`, all get one scale, which keeps the minimum norm."""
    xp, q = backend.xp, 1 + problem.rows.p
    squares, penalty = columns.squares[..., 1:q, :], framed_penalty(backend, problem, frame)
    if penalty is not None:
        squares = squares + penalty[..., 1:, :]
    scales = xp.where(squares > 0, xp.sqrt(columns.weight / squares), 0.0)
    unit = (column_units(backend, frame) + xp.zeros_like(columns.means[..., :q, :]))[..., 1:, :]
    least = xp.min(xp.where(squares > 0, scales * unit, xp.inf), axis=-2, keepdims=True)
    scales = xp.where((squares > 0) & uniform, least / unit, scales)
    y_spread = xp.sqrt(columns.squares[..., q:, :] / columns.weight).mT
    return Coordinates(
        with_constant(backend, frame.constant, scales),
        with_constant(backend, 0.0, columns.means[..., 1:q, :]),
        xp.where(y_spread > 0, y_spread, 1.0),
        columns.means[..., q:, :].mT,
    )


@compiled
def _raw_coordinates(backend: Backend, frame: Frame) -> Coordinates:
    """The user's own units and origin."""
    ones = backend.xp.ones_like
    x_unit, y_unit, _ = frame.units or (ones(frame.x_shift), ones(frame.y_shift), None)
    scales = with_constant(backend, frame.constant, 1 / x_unit.mT)
    centres = with_constant(backend, 0.0, -(frame.x_shift * x_unit).mT)
    return Coordinates(scales, centres, y_unit, -frame.y_shift * y_unit)


def prepare(
    backend: Backend, solver: Solver, problem: Problem, rate: Array, max_iter: int, judged: bool
) -> Plan:
    """`judged` says whether errors will be estimated, which takes a factor or a probe."""
    xp, rows, wide = backend.xp, problem.rows, is_wide(problem)
    form = choose_form(solver, problem, max_iter)
    explicit = form == "gram" or (rows.p <= SMALL_ORDER and not wide and not solver.preconditioned)
    if wide and solver.preconditioned and backend.is_sparse:
        raise ValueError(f'{solver.name} would make this wide matrix dense. Use solver="cg".')
    if explicit or solver.preconditioned:
        needed = 96 * rows.p * (rows.p if explicit else min(rows.n, 4 * rows.p))
        memory.require(backend, needed, f"{solver.name} in {form} form", 'Use solver="cg".')

    if form == "data":
        backend.expect(rows, min(max_iter, 20) if problem.tol.aim else max_iter)
    frame, columns, gram, valid = _first_pass(backend, problem, None, explicit=explicit)
    passes: Array = 1.0
    if backend.is_traced(valid) or not xp.all(valid):
        frame, valid = survey(backend, problem)
        _, columns, gram, _ = _first_pass(backend, problem, frame, explicit=explicit)
        passes += 2

    factor = None
    small = rows.n <= SMALL_ORDER and not backend.is_sparse
    if wide and (solver.preconditioned or (judged and small)):
        factor, passes = dual.factor_rows(backend, problem, frame)[0], passes + 4
    elif solver.preconditioned:
        factor = solver.factor(backend, problem, frame)
    elif judged and gram is not None:
        factor = factorize(backend, problem, frame, gram.zz)

    # Scaling changes the norm that an iteration minimises. A factor can undo that afterwards.
    uniform = wide and not solver.preconditioned and (factor is None or problem.penalty is not None)
    standard = _coordinates(backend, problem, frame, columns, False)
    setup = Setup(problem, frame, standard, columns.weight, gram if form == "gram" else None)
    least = null = None
    if judged and factor is None:
        least, singular, null, steps = spectrum.probe(backend, setup, max(max_iter, 1000))
        uniform, passes = singular | uniform, passes + steps

    if not solver.standardize:
        setup = setup._replace(coordinates=_raw_coordinates(backend, frame))
    elif uniform is not False:
        setup = setup._replace(coordinates=_coordinates(backend, problem, frame, columns, uniform))
    zz = None if gram is None else gram.zz
    if solver.needs_smoothness and (rate is None or zz is not None):
        setup = setup._replace(smoothness=spectrum.largest(backend, setup, zz))
        passes += spectrum.POWER_STEPS * (zz is None)
    gauge = _gauge(backend, frame, standard, columns, least, null)
    return Plan(setup._replace(factor=factor, learning_rate=rate), gauge, valid, passes, zz)


@compiled
def _gauge(
    backend: Backend,
    frame: Frame,
    standard: Coordinates,
    columns: _Columns,
    least: Array,
    null: Array,
) -> Gauge:
    q, norms = standard.scales.shape[-2], backend.xp.sqrt(columns.squares)
    spreads = with_constant(backend, 0.0, norms[..., 1:q, :])
    level = abs(frame.y_shift) * (1.0 if frame.units is None else frame.units.y)
    y_spreads = norms[..., q:, :].mT
    y_spreads = backend.xp.where(y_spreads > 0, y_spreads, level * backend.xp.sqrt(columns.weight))
    return Gauge(standard, spreads, y_spreads + TINY, least, null)
