"""Exact answers for the floats that were passed in, and the error measure of the contract."""

import mpmath
import numpy as np

import linreg


def exact_fit(X, y, weights=None, penalty=0.0, intercept=True):
    """Solve the normal equations with 300 digits. A vanishing ridge picks the minimum norm."""
    X = np.asarray(X, float).reshape(len(X), -1)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, float)
    kept = weights != 0
    with mpmath.workdps(300):
        number = np.frompyfunc(mpmath.mpf, 1, 1)
        X, y, w = number(X[kept]), number(np.asarray(y, float)[kept]), number(weights[kept])
        x_mean, y_mean = (w @ X / w.sum(), w @ y / w.sum()) if intercept else (0 * X[0], 0 * y[0])
        X, y = X - x_mean, y - y_mean
        gram = X.T @ (X * w[:, None])
        vanishing = min((d for d in gram.diagonal() if d > 0), default=1) * mpmath.mpf(10) ** -90
        gram = gram + np.diag(
            number(np.broadcast_to(penalty, X.shape[1]).astype(float)) + vanishing
        )
        scale = np.array([1 / mpmath.sqrt(d) for d in gram.diagonal()])
        system = mpmath.matrix((gram * scale * scale[:, None]).tolist())
        solved = mpmath.lu_solve(system, mpmath.matrix((X.T @ (w * y) * scale).tolist()))
        coef = np.array(list(solved)) * scale
        return coef.astype(float), float(y_mean - x_mean @ coef)


def standardised_error(coef, exact, X, weights=None, intercept=True):
    """The largest error on standardised columns, against the largest such coefficient."""
    X = np.asarray(X, np.longdouble).reshape(len(X), -1)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, np.longdouble)
    X, weights = X[weights != 0], weights[weights != 0]
    if intercept:
        X = X - X[weights.argmax()]
        X = X - weights @ X / weights.sum()
    size = np.abs(X).max(axis=0)
    spreads = size * np.sqrt(weights @ (X / np.where(size > 0, size, 1)) ** 2)
    return float(np.abs((coef - exact) * spreads).max() / np.abs(exact * spreads).max())


def conditioned(rng, n, p, condition):
    """Columns of about unit variance whose singular values fall geometrically."""
    m = min(n, p)
    U, V = (np.linalg.qr(rng.standard_normal((size, m)))[0] for size in (n, p))
    return (U * np.geomspace(1, 1 / condition, m)) @ V.T * np.sqrt(n)


def fit_on(backend, X, y, *alpha, sample_weight=None, **options):
    """`ols`, or with an alpha `ridge`, on the backend's arrays: the fit, coef and intercept."""
    X, y = backend.to_device(np.asarray(X)), backend.to_device(np.asarray(y))
    if sample_weight is not None:
        options["sample_weight"] = backend.to_device(np.asarray(sample_weight))
    fit = (linreg.ridge if alpha else linreg.ols)(X, y, *alpha, **options)
    return fit, backend.to_host(fit.coef), backend.to_host(fit.intercept)
