"""cuSOLVER and cuBLAS as CuPy wraps them: nothing broadcasts, and no failure is reported."""

import numpy as np

from cupy_standin import ledger
from cupy_standin.array import launch, launch_and_wait, require_arrays

_RUBBISH = 0.5


def _unchecked(function, *matrices):
    """`function` of each member of a batch. One that LAPACK refuses gets finite rubbish."""
    require_arrays(*matrices)
    if matrices[0].ndim < 2:
        raise np.linalg.LinAlgError("Array must be at least two-dimensional")

    def run(first, *others):
        try:
            if np.isfinite(first).all():
                return function(first, *others)
        except np.linalg.LinAlgError:
            pass
        if first.ndim == 2:
            return function(_RUBBISH * np.eye(*first.shape, dtype=first.dtype), *others)
        members = [run(*member) for member in zip(first, *others, strict=True)]
        if isinstance(members[0], tuple):
            return tuple(map(np.stack, zip(*members, strict=True)))
        return np.stack(members)

    return launch(run, *matrices)


def cholesky(a):
    return _unchecked(np.linalg.cholesky, a)


def inv(a):
    return _unchecked(np.linalg.inv, a)


def solve(a, b):
    if b.ndim != 1 and a.shape[:-1] != b.shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    return _unchecked(np.linalg.solve, a, b)


def svd(a, full_matrices=True, compute_uv=True):
    return _unchecked(lambda a: np.linalg.svd(a, full_matrices, compute_uv), a)


def eigh(a, UPLO="L"):
    return _unchecked(lambda a: np.linalg.eigh(a, UPLO), a)


def eigvalsh(a, UPLO="L"):
    return _unchecked(lambda a: np.linalg.eigvalsh(a, UPLO), a)


def qr(a, mode="reduced"):
    require_arrays(a)
    return launch(np.linalg.qr, a, mode)


def norm(x, ord=None, axis=None, keepdims=False):
    require_arrays(x)
    return launch(np.linalg.norm, x, ord, axis, keepdims)


def lstsq(a, b, rcond=None):
    require_arrays(a, b)
    return launch_and_wait(np.linalg.lstsq, a, b, rcond)


def solve_triangular(a, b, *, lower=False):
    """Plain substitution, in `a`'s dtype. A zero pivot gives infinities, as division does."""
    require_arrays(a, b)
    if a.shape[-1] != a.shape[-2] or a.shape[:-1] != b.shape[: a.ndim - 1]:
        raise ValueError("incompatible dimensions or batch count")

    def substitute(a, b):
        x = b.astype(np.promote_types(a.dtype, "f")).reshape(*a.shape[:-1], -1)
        order = range(a.shape[-1])
        for i in order if lower else reversed(order):
            known = slice(0, i) if lower else slice(i + 1, None)
            x[..., i : i + 1, :] -= a[..., i : i + 1, known] @ x[..., known, :]
            x[..., i, :] /= a[..., i, i, None]
        return x.reshape(b.shape)

    return launch(substitute, a, b)


def syrk(trans, a, *, lower=False):
    """One triangle. CuPy misreads an operand that is not contiguous, so that is refused."""
    require_arrays(a)
    assert a.ndim == 2
    assert a.flags.c_contiguous or a.flags.f_contiguous
    if a.dtype.char not in "fd":
        raise TypeError("invalid dtype")
    if not a.flags.f_contiguous:
        ledger.count(hidden_copy_bytes=a.nbytes)
    a = {"N": a, "T": a.T}[trans]
    return launch(lambda a: (np.tril if lower else np.triu)(a @ a.T), a, layout="F")


MODULES = {
    "cupy.linalg": {
        each.__name__: each for each in (cholesky, eigh, eigvalsh, inv, lstsq, norm, qr, solve, svd)
    }
    | {"LinAlgError": np.linalg.LinAlgError},
    "cupy.cublas": {"syrk": syrk},
    "cupyx.scipy": {},
    "cupyx.scipy.linalg": {"solve_triangular": solve_triangular},
}
