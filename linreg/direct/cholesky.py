"""Normal equations: one pass for ZᵀZ, then O(q³). About κ²·u of the answer is lost.

Higham, Accuracy and Stability of Numerical Algorithms, chapter 20.
"""

from linreg.backends import Array, Backend, Frame, Gram
from linreg.direct.factor import (
    NARROW,
    NARROW_IN_BATCH,
    Factor,
    assess,
    assess_narrow,
    clear_of_noise,
    contracts,
    input_noise,
    length,
    relative,
    with_condition,
)
from linreg.problem import ROUNDOFF, TINY, Problem, framed_penalty


def gram_roundoff(backend: Backend, problem: Problem, *, single: bool = False) -> float:
    """Rounding errors along a sum mostly cancel, and grow as the root of its length."""
    unit = 2.0**-24 if single else ROUNDOFF
    return float(unit * max(4, backend.gram_chain(problem.rows) ** 0.5))


def factor_gram(
    backend: Backend, problem: Problem, frame: Frame, zz: Array, roundoff: float
) -> tuple[Factor, Array]:
    """The factor, and whether it can be trusted. Columns of zeros get a coefficient of zero."""
    xp, order, squares, sums = backend.xp, zz.shape[-1], backend.diagonal(zz), zz[..., :1]
    penalty = framed_penalty(backend, problem, frame)
    hessian = zz if penalty is None else zz + backend.eye(order) * penalty
    root = backend.inverse_root(hessian)
    live = squares if penalty is None else squares + penalty
    rank = backend.number(backend.column_sums(xp.sign(live[..., 1:, :])))
    means = sums / (backend.number(zz[..., :1, :1]) + TINY)
    centred = xp.abs(squares - means * sums)
    if order <= (NARROW if zz.ndim == 2 else NARROW_IN_BATCH):
        factor = assess_narrow(backend, root, squares, centred, rank, roundoff)
    else:
        factor = assess(backend, root, xp.sqrt(squares), xp.sqrt(centred), rank, roundoff)
        factor = with_condition(backend, factor, (hessian - means * sums.mT)[..., 1:, 1:])
    noise = input_noise(backend, problem, frame, factor.norms)
    return factor, contracts(factor) & clear_of_noise(backend, factor, noise)


def column_moments(backend: Backend, gram: Gram) -> tuple[Array, Array]:
    """`Backend.column_moments`, where the Gram matrix is at hand."""
    sums = backend.join([gram.zz[..., :1], gram.zy[..., :1, :].mT], axis=-2)
    return sums, backend.join([backend.diagonal(gram.zz), gram.yy.mT], axis=-2)


def in_range(
    backend: Backend, squares: Array, products: Array, yy: Array, *, single: bool = False
) -> Array:
    """Whether Z's `squares` (..., q, 1) and `yy` are finite, and lost nothing to underflow.

    A column counts as empty only if its `products` with one of ordinary size vanish too.
    """
    yy = backend.number(yy)
    if single:
        squares = squares[..., 1:, :]
        columns, targets = squares > 1e-20, yy > 1e-20
    else:
        columns, targets = (squares > 1e-200) | (products == squares), yy > 1e-40
    return backend.holds(columns & targets & (squares + yy < 1e200))


def solve_error(backend: Backend, factor: Factor, theta: Array, y_norms: Array) -> Array:
    """The relative error that rounding in ZᵀZ and ZᵀY leaves in θ = H⁻¹·ZᵀY."""
    size = y_norms + backend.number(length(backend, factor.norms * theta))
    return relative(backend, factor, factor.roundoff * factor.sensitivity * size, theta, y_norms)
