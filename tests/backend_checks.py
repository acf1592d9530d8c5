"""Problems for a backend's passes over the data, and their answers by the textbook formulas."""

import numpy as np

from linreg.backends import Frame, Gradient, Gram, Rows
from linreg.backends.trees import tree_map


def run(backend, function, *arguments):
    """`function` on the backend's device, from host arrays to host arrays."""

    def send(leaf):
        return backend.to_device(leaf) if isinstance(leaf, np.ndarray) else leaf

    with backend.numerics():
        return tree_map(backend.to_host, function(*tree_map(send, arguments)))


def problem(
    n, p, *, k=1, members=None, shared="", weighted=False, dtype="f8", layout="C", offset=50,
    constant=1.0,
):  # fmt: skip
    """Rows, a frame and coefficients. Rows of weight zero hold NaN and infinity."""
    random = np.random.default_rng([n, p, k])
    batch = () if members is None else (members,)
    own_x, own_y = ((1,) if name in shared else batch for name in "XY")
    X = (offset + 4 * random.standard_normal((*own_x, n, p))).astype(dtype)
    Y = (offset + random.standard_normal((*own_y, n, k))).astype(dtype)
    shifts = (offset + random.standard_normal(a[..., :1, :].shape) for a in (X, Y))
    weights = None
    if weighted:
        absent = np.isin(np.arange(n) % 19, [0, 3, 8, 9, 10, 11, 12, 13, 14]) & (n > 1)
        weights = (0.1 + random.random((*batch, n, 1))).astype(dtype)
        weights[..., absent, :], X[..., absent, :], Y[..., absent, :] = 0, np.nan, np.inf
    if layout == "F":
        X = np.asfortranarray(X)
    if layout == "strided":
        X = X[..., ::-1, :].repeat(2, axis=-1)[..., ::-1, ::2]
    theta = random.standard_normal((*batch, 1 + p, k))
    return Rows(X, Y, weights), Frame(*shifts, float(constant)), theta


def _terms(rows, frame):
    weights = np.ones((rows.n, 1)) if rows.weights is None else rows.weights.astype(float)
    X = rows.X - frame.x_shift
    Z = np.concat([np.full_like(X[..., :1], frame.constant), X], axis=-1)
    Y = 0.0 if rows.Y is None else rows.Y - frame.y_shift
    return np.where(weights > 0, Z, 0), np.where(weights > 0, Y, 0), weights


def textbook_gram(rows, frame):
    Z, Y, weights = _terms(rows, frame)
    return Gram(Z.mT @ (weights * Z), Z.mT @ (weights * Y), weights.mT @ Y**2)


def textbook_gradient(rows, frame, theta):
    Z, Y, weights = _terms(rows, frame)
    residual = Y - Z @ theta
    return Gradient(Z.mT @ (weights * residual), weights.mT @ residual**2)


def assert_agree(actual, expected, tolerance=1e-13):
    """Equal shapes and dtypes, and errors that are small beside the largest entry."""
    for first, second in zip(actual, expected, strict=True):
        assert (first.shape, first.dtype) == (second.shape, second.dtype)
        assert np.abs(first - second).max() <= tolerance * np.abs(second).max()


def check_gram(backend, rows, frame, single=False):
    gram = backend.jit(lambda rows, frame: backend.gram(rows, frame, single=single))
    expected = textbook_gram(rows, frame)
    assert_agree(run(backend, gram, rows, frame), expected, 1e-5 if single else 1e-13)


def check_gradient(backend, rows, frame, theta):
    actual = run(backend, backend.jit(backend.gradient), rows, frame, theta)
    assert_agree(actual, textbook_gradient(rows, frame, theta))
