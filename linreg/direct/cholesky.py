"""Normal equations: one pass for ZᵀZ, then O(q³). About κ²·u of the answer is lost.

Higham, Accuracy and Stability of Numerical Algorithms, chapter 20.
"""

from linreg.backends import Array, Backend, Frame
from linreg.direct.factor import (
    Factor,
    assess,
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
    xp, eye = backend.xp, backend.eye(zz.shape[-1])
    squares = backend.diagonal(zz)
    penalty = framed_penalty(backend, problem, frame)
    hessian = zz if penalty is None else zz + eye * penalty
    live = backend.double(backend.diagonal(hessian) != 0)
    root = backend.inverse_cholesky(hessian + eye * (1 - live)) * live

    means = zz[..., :1] / (zz[..., :1, :1] + TINY)
    norms, spreads = xp.sqrt(squares), xp.sqrt(xp.abs(squares - means * zz[..., :1]))
    factor = assess(backend, root, norms, spreads, backend.column_sums(live[..., 1:, :]), roundoff)
    centred = hessian[..., 1:, 1:] - means[..., 1:, :] * zz[..., :1, 1:]
    noise = input_noise(backend, problem, frame, norms)
    trusted = contracts(factor) & clear_of_noise(backend, factor, noise)
    return with_condition(backend, factor, centred), trusted


def in_range(
    backend: Backend, squares: Array, products: Array, yy: Array, *, single: bool = False
) -> Array:
    """Whether Z's `squares` (..., q, 1) and `yy` are finite, and lost nothing to underflow.

    A column counts as empty only if its `products` with one of ordinary size vanish too.
    """
    if single:
        columns, targets = squares[..., 1:, :] > 1e-20, yy > 1e-20
    else:
        columns, targets = (squares > 1e-200) | (products == squares), yy > 1e-40
    return backend.xp.all(
        columns & targets & (squares[..., -columns.shape[-2] :, :] + yy < 1e200),
        axis=(-2, -1),
        keepdims=True,
    )


def solve_error(backend: Backend, factor: Factor, theta: Array, y_norms: Array) -> Array:
    """The relative error that rounding in ZᵀZ and ZᵀY leaves in θ = H⁻¹·ZᵀY."""
    size = y_norms + length(backend, factor.norms * theta)
    return relative(backend, factor, factor.roundoff * factor.sensitivity * size, theta, y_norms)
