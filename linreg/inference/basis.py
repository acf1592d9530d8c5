"""Factor the data into a basis P in which the weighted columns Z·P are orthonormal.

Every covariance is then σ²·P·M·Pᵀ, with an M near the identity however ill-conditioned Z is.
"""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, compiled
from linreg.direct.cholesky import factor_gram, gram_roundoff, in_range
from linreg.direct.factor import Factor, length
from linreg.direct.normal import summarise
from linreg.direct.qr import noise_levels, penalised, triangle
from linreg.direct.refine import SMALL, products_with_y
from linreg.direct.safe import orthogonal_factor
from linreg.direct.survey import survey
from linreg.direct.svd import leading
from linreg.problem import Problem, with_constant


class NullSpace(NamedTuple):
    vectors: Array  # (..., q, p), for `is_estimable`
    tied: Array  # (..., q, 1), 1 for a column that plainly takes part, however large its error


class Basis(NamedTuple):
    frame: Frame
    factor: Factor
    zy: Array  # (..., q, k)
    yy: Array  # (..., 1, k)
    null: NullSpace | None = None  # None where no columns are dependent


def find_basis(backend: Backend, problem: Problem) -> Basis:
    """From the Gram matrix if that keeps enough digits of H⁻¹ for every member, else by QR."""
    rows = problem.rows
    is_small = rows.n * rows.p <= SMALL and not rows.batched
    basis, accurate = _from_gram(backend, problem, 1e-13 if is_small else 1e-8)
    if accurate:
        return basis
    frame, _ = survey(backend, problem)
    upper = triangle(backend, rows._replace(Y=None), frame)
    factor, _ = orthogonal_factor(backend, problem, frame, upper)
    zy, yy = products_with_y(backend, problem, frame)
    if backend.xp.all(factor.rank == rows.p):
        return Basis(frame, factor, zy, yy)
    return Basis(frame, factor, zy, yy, _null_space(backend, problem, frame, factor, upper))


@compiled
def _from_gram(backend: Backend, problem: Problem, bound: float) -> tuple[Basis, Array]:
    frame, (zz, zy, yy) = summarise(backend, problem)
    factor, trusted = factor_gram(backend, problem, frame, zz, gram_roundoff(backend, problem))
    trusted = trusted & in_range(backend, backend.diagonal(zz), zy[..., :1], yy)
    accurate = trusted & (factor.inflation * factor.roundoff < bound)
    return Basis(frame, factor, zy, yy), backend.xp.all(accurate)


@compiled
def _null_space(
    backend: Backend, problem: Problem, frame: Frame, factor: Factor, upper: Array
) -> NullSpace:
    """Changes of θ that move the fitted values by no more than X's rounding does.

    A constant column is left out: its coefficient is held at zero, as if it had been dropped.
    """
    xp = backend.xp
    full = penalised(backend, problem, frame, upper)
    sizes = length(backend, full).mT
    live = sizes[..., 1:, :] > 0
    noise = xp.where(live, noise_levels(backend, problem, frame, factor.norms, sizes), 1.0)
    _, _, V = backend.svd(full[..., 1:, 1:] / noise.mT)
    V = xp.where(live & ~leading(backend, factor.rank, V.shape[-1]), V, 0.0)
    slopes, tied = V / noise, backend.double(length(backend, V.mT).mT > 0.1)
    level = -(full[..., :1, 1:] @ slopes) / full[..., :1, :1]
    return NullSpace(with_constant(backend, level, slopes), with_constant(backend, 0.0, tied))


def is_estimable(backend: Backend, along_root: Array, along_null: Array) -> Array:
    """(..., m, 1): whether the data determine A·θ, given A·P and A·null.

    Rounding leaves a share of the null space in an estimable row, of about that row's own spread.
    """
    margin = 4 * (1 + along_null.shape[-1] ** 0.5)
    return (length(backend, along_null.mT) <= margin * length(backend, along_root.mT)).mT
