"""Ridge's held-out errors on K folds: from Gram matrices, else triangles, else the rows."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from linreg import fitting, routing
from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.direct.cholesky import factor_gram
from linreg.direct.factor import length
from linreg.direct.safe import orthogonal_factor
from linreg.inputs import Data
from linreg.options import Options
from linreg.problem import Problem, framed_penalty, is_wide, with_constant
from linreg.selection import spectrum
from linreg.selection.folds import Fold, Folds, Part, is_sound, moved_gram
from linreg.selection.spectrum import Band, Spectrum


class Ridge(NamedTuple):
    """The family of fits to be compared."""

    alphas: Array  # on the host
    factor: Array  # (p, 1)
    options: Options
    accuracy: float  # of each fold's coefficients, beyond which the Gram matrix will not do

    def penalty(self, backend: Backend, band: Band) -> Array:
        return with_constant(backend, 0.0, band.centre * self.factor)

    def at(self, backend: Backend, problem: Problem, band: Band) -> Problem:
        return problem._replace(penalty=self.penalty(backend, band) if band.centre else None)


def can_summarise(data: Data, problem: Problem, options: Options) -> bool:
    """Whether a direct solve on a p × p matrix is what a single fit would use."""
    plain = options.solver == "auto" and not options.positive
    return plain and not is_wide(problem) and not routing.iteration_budget(data)


@compiled
def _try_gram(
    backend: Backend, problem: Problem, frame: Frame, zz: Array, roundoff: float
) -> tuple[Array, Array]:
    factor, trusted = factor_gram(backend, problem, frame, zz, roundoff)
    return factor.root, backend.xp.where(trusted, roundoff * factor.inflation, backend.xp.inf)


def by_gram(
    backend: Backend,
    problem: Problem,
    ridge: Ridge,
    band: Band,
    frame: Frame,
    zz: Array,
    roundoff: float,
) -> Spectrum | None:
    """None if rounding in the Gram matrix would show."""
    root, error = _try_gram(backend, ridge.at(backend, problem, band), frame, zz, roundoff)
    (error,) = backend.read([error])
    if not error <= ridge.accuracy:
        return None
    found = _decompose(backend, problem, ridge, band, frame, root)
    return found if error * float(backend.xp.max(found.filters)) <= ridge.accuracy else None


def by_triangle(
    backend: Backend, problem: Problem, ridge: Ridge, band: Band, frame: Frame, upper: Array
) -> Spectrum:
    factor, _ = orthogonal_factor(backend, ridge.at(backend, problem, band), frame, upper)
    return _decompose(backend, problem, ridge, band, frame, factor.root)


def _decompose(
    backend: Backend, problem: Problem, ridge: Ridge, band: Band, frame: Frame, root: Array
) -> Spectrum:
    penalty = framed_penalty(backend, problem._replace(penalty=ridge.penalty(backend, band)), frame)
    return spectrum.decompose(backend, root, penalty, band.ratios)


def _gram_squares(folds: Folds, fold: Fold, found: Spectrum) -> Array:
    backend, train, test = folds.backend, fold.train, fold.test
    assert train is not None
    assert test is not None
    count = found.filters.shape[0]
    squares, sure = np.zeros((count, folds.problem.rows.k)), np.zeros(count, bool)
    if count > 2:
        gram = moved_gram(backend, test.sums, test.frame, train.frame)
        results = spectrum.held_out_squares(backend, found, train.sums.zy, gram, folds.roundoff)
        squares, sure = (np.array(backend.to_host(result)) for result in results)
    for place in np.flatnonzero(~sure).tolist():
        theta = spectrum.solve(found, place, train.sums.zy)
        squares[place] = folds.squares(fold, train.frame, theta[None, ...])[0]
    return squares


def _triangle_squares(folds: Folds, fold: Fold, ridge: Ridge, band: Band, train: Part) -> Array:
    backend, problem, q = folds.backend, folds.problem, 1 + folds.problem.rows.p
    if not band.centre or not backend.xp.all(ridge.factor > 0):
        # The rank may have to be decided, and that looks at the training rows alone.
        problem = problem._replace(rows=folds.train_rows(fold))
    upper, targets = train.sums[:q, :q], train.sums[:q, q:]
    found, squares = by_triangle(backend, problem, ridge, band, train.frame, upper), []
    for place in range(len(band.places)):
        penalty = ridge.penalty(backend, band) * band.ratios[place, :]
        theta = backend.xp.zeros_like(targets)
        for _ in range(3):  # corrections bring the seminormal equations to the accuracy of QR
            descent = upper.mT @ (targets - upper @ theta) - penalty * theta
            theta = theta + spectrum.solve(found, place, descent)
        squares.append(folds.squares(fold, train.frame, theta[None, ...])[0])
    return np.stack(squares)


def _refit_squares(folds: Folds, fold: Fold, ridge: Ridge) -> Array:
    xp, (X, Y, weights, _) = folds.backend.xp, folds.train_rows(fold)
    data = dataclasses.replace(
        folds.data, X=X, Y=Y, weights=weights, home=folds.backend, one_target=False, origin=None
    )
    squares = []
    for alpha in ridge.alphas.tolist():
        fit = fitting.fit_data(data, alpha, ridge.factor[:, 0], ridge.options)
        theta = folds.backend.double(xp.concat([fit.intercept[None, :], fit.coef]))
        squares.append(folds.squares(fold, None, theta[None, ...])[0])
    return np.stack(squares)


def held_out(folds: Folds, ridge: Ridge) -> Iterator[tuple[Fold, Array]]:
    """Each fold with its squared errors, (A, k) on the host."""
    backend, bands = folds.backend, list(spectrum.bands(folds.backend, ridge.alphas))
    for fold in folds:
        if fold.train is None or not is_sound(backend, fold.train.sums):
            yield fold, _refit_squares(folds, fold, ridge)
            continue
        squares, triangle = np.empty((len(ridge.alphas), folds.problem.rows.k)), None
        frame, zz = fold.train.frame, fold.train.sums.zz
        for band in bands:
            found = by_gram(backend, folds.problem, ridge, band, frame, zz, folds.roundoff)
            if found is None:
                triangle = triangle or folds.train_triangle(fold)
                squares[band.places] = _triangle_squares(folds, fold, ridge, band, triangle)
            else:
                squares[band.places] = _gram_squares(folds, fold, found)
        yield fold, squares


def gains_by_narrowing(data: Data, problem: Problem, ridge: Ridge) -> bool:
    """For a wide problem."""
    plain = ridge.options.solver == "auto" and not ridge.options.positive
    if not plain or routing.iteration_budget(data):
        return False
    # At alpha = 0 the rank depends on the columns as they were given.
    free = int(data.backend.xp.sum(data.backend.double(ridge.factor == 0)))
    return len(ridge.alphas) > 1 and ridge.alphas.min() > 0 and free < problem.rows.n


def narrowed(data: Data, problem: Problem, ridge: Ridge) -> tuple[Rows, Array]:
    """A wide X, turned so that n columns hold all of it, with the penalty factor to match.

    Ridge's predictions do not change when the penalised columns are rotated. Each row is rotated
    on its own, so a wild one cannot blur the others.
    """
    backend, xp, rows = data.backend, data.backend.xp, problem.rows
    X = backend.double(rows.X)
    if rows.weights is not None:
        heaviest, _ = backend.anchor(rows)
        X = xp.where(backend.double(rows.weights) == 0, heaviest, X)
    if problem.constant:
        sample = xp.sort(X[:: 1 + rows.n // 16, :], axis=0)
        X = X - sample[sample.shape[0] // 2, :]
    free, penalised = split_columns(backend, X, ridge.factor)
    _, _, directions = backend.svd(penalised)
    turned = penalised @ directions
    factor = xp.concat([backend.zeros((free.shape[1], 1)), 1 + backend.zeros((turned.shape[1], 1))])
    return rows._replace(X=xp.concat([free, turned], axis=1)), factor


def split_columns(backend: Backend, X: Array, factor: Array) -> tuple[Array, Array]:
    """The free columns, and the others scaled to a penalty factor of 1.

    Those come largest first, which is the order in which reflections keep small ones accurate.
    """
    xp, free = backend.xp, int(backend.xp.sum(backend.double(factor == 0)))
    X = X / xp.sqrt(xp.where(factor > 0, factor, 1.0)).mT
    sizes = xp.where(factor[:, 0] > 0, length(backend, X)[0, :], xp.inf)
    X = xp.take(X, xp.argsort(-sizes), axis=1)
    return X[:, :free], X[:, free:]
