"""Ridge's exact leave-one-out errors: a row's residual over one minus its leverage.

That quotient is 0/0 for a row that alone decides a coefficient, so such rows are left out in fact.
"""

import functools
import math

import numpy as np

from linreg import routing
from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.direct.cholesky import gram_roundoff
from linreg.direct.factor import length
from linreg.direct.kernel import row_products
from linreg.direct.normal import Summary, summarise
from linreg.direct.qr import QR_ROUNDOFF, square_triangle, stack_triangles, triangle
from linreg.inputs import Data
from linreg.options import Options
from linreg.problem import ROUNDOFF, TINY, Problem, anchored, with_constant
from linreg.selection import ridge_folds, spectrum, splits
from linreg.selection.folds import Folds, is_sound, require_valid, weight_of
from linreg.selection.ridge_folds import Ridge
from linreg.selection.spectrum import Band, Spectrum

_LEAST_SLACK = 1e-6
"""One minus a leverage that is smaller than this has lost too many digits."""


def first_pass(data: Data, problem: Problem, options: Options) -> Summary | None:
    """The summary of a tall problem, or None for one that is scored in the dual."""
    if options.positive or options.solver != "auto":
        raise ValueError("Leave-one-out takes neither positive=True nor a solver. Pass cv=5.")
    if routing.iteration_budget(data) == math.inf:
        raise ValueError("Leave-one-out needs a dense factor, too large for this X. Pass cv=5.")
    rows, backend = problem.rows, data.backend
    if rows.n < 2:
        raise ValueError("Leave-one-out needs at least two rows.")
    routing.require_direct_memory(data, ())
    if rows.n > rows.p + 1 or backend.is_sparse:
        return summarise(backend, problem)
    require_valid(data, problem)
    return None


def mean_squares(data: Data, problem: Problem, ridge: Ridge, summary: Summary | None) -> Array:
    """(A, k) on the host, weighted as the rows are."""
    backend = data.backend
    if summary is None:
        score = _Wide(backend, problem, ridge).score
    else:
        score = _Tall(data, problem, ridge, summary).score
    total = np.empty((len(ridge.alphas), problem.rows.k))
    for band in spectrum.bands(backend, ridge.alphas):
        total[band.places], decisive = score(band)
        if decisive:
            summarised = ridge_folds.can_summarise(data, problem, ridge.options)
            folds = Folds(data, problem, [splits.singly(decisive, problem.rows.n)], summarised)
            some = ridge._replace(alphas=ridge.alphas[band.places])
            total[band.places] += sum(part for _, part in ridge_folds.held_out(folds, some))
    return total / weight_of(backend, problem.rows)


def _slack(backend: Backend, block: Rows, frame: Frame, found: Spectrum) -> tuple[Array, ...]:
    """The rows in the spectrum's basis, their targets, 1 − leverage, and which are decisive."""
    design, q = backend.design(block, frame, backend.xp.float64), 1 + block.p
    turned = design[:, :q] @ found.basis
    slack = 1 - (turned * turned) @ found.filters.mT
    return turned, design[:, q:], slack, backend.xp.any(slack < _LEAST_SLACK, axis=1, keepdims=True)


def _block_squares(
    backend: Backend, block: Rows, frame: Frame, found: Spectrum, z: Array
) -> tuple[Array, Array]:
    xp, (turned, Y, slack, decisive) = backend.xp, _slack(backend, block, frame, found)
    shares, count = xp.where(decisive, 0.0, 1 / (slack * slack)), found.filters.shape[0]
    if block.k == 1:
        residual = Y - turned @ (found.filters.mT * z)
        sums = backend.column_sums(shares * residual * residual).mT
    else:

        def one_alpha(place: int, sums: Array) -> Array:
            residual = Y - (turned * found.filters[place, :]) @ z
            return backend.put(sums, place, shares[:, place] @ (residual * residual))

        sums = backend.repeat(count, one_alpha, backend.zeros((count, block.k)))
    return sums, xp.sum(backend.double(decisive))


@compiled
def _tall_squares(
    backend: Backend, rows: Rows, frame: Frame, found: Spectrum, zy: Array
) -> tuple[Array, Array]:
    return backend.fold(_block_squares, rows, frame, found, found.basis.mT @ zy)


def _block_decisive(
    backend: Backend, block: Rows, frame: Frame, found: Spectrum, most: Array
) -> Array:
    """The highest numbers of decisive rows, padded with −1 to the length of `most`."""
    decisive = _slack(backend, block, frame, found)[-1]
    return _highest(backend, most, backend.xp.where(decisive, block.tags, -1.0)[:, 0])


def _highest(backend: Backend, first: Array, second: Array) -> Array:
    return backend.xp.sort(backend.xp.concat([first, second]))[-first.shape[0] :]


class _Tall:
    def __init__(self, data: Data, problem: Problem, ridge: Ridge, summary: Summary) -> None:
        backend = data.backend
        self.backend, self.problem, self.ridge = backend, problem, ridge
        self.frame, self.gram = summary
        self.upper: Array = None
        if not is_sound(backend, self.gram):
            heaviest = with_constant(backend, 0.0, float(ridge.alphas.max()) * ridge.factor)
            self.frame = require_valid(data, problem._replace(penalty=heaviest))
            self.gram = backend.gram(problem.rows, self.frame)

    def score(self, band: Band) -> tuple[Array, list[int]]:
        backend, rows, frame = self.backend, self.problem.rows, self.frame
        posed = backend, self.problem, self.ridge, band, frame
        found = ridge_folds.by_gram(*posed, self.gram.zz, gram_roundoff(backend, self.problem))
        if found is None:
            if self.upper is None:
                self.upper = triangle(backend, rows._replace(Y=None), frame)
            found = ridge_folds.by_triangle(*posed, self.upper)
        sums, count = _tall_squares(backend, rows, frame, found, self.gram.zy)
        if frame.units is not None:
            sums = sums / frame.units.y / frame.units.y / frame.units.weight
        return backend.to_host(sums), self._decisive(found, int(count))

    def _decisive(self, found: Spectrum, count: int) -> list[int]:
        if not count:
            return []
        backend, rows = self.backend, self.problem.rows
        numbered = rows._replace(tags=backend.double(backend.arange(rows.n))[:, None])
        merge, none = functools.partial(_highest, backend), backend.zeros((count,)) - 1
        numbers = backend.fold(_block_decisive, numbered, self.frame, found, none, merge=merge)
        return [int(number) for number in backend.to_host(numbers)]


class _Wide:
    """With G = (XXᵀ + alpha)⁻¹ apart from the free columns, row i's error is (Gy)ᵢ / Gᵢᵢ."""

    def __init__(self, backend: Backend, problem: Problem, ridge: Ridge) -> None:
        xp, rows, q = backend.xp, problem.rows, 1 + problem.rows.p
        design = backend.design(rows, anchored(backend, problem), xp.float64)
        free, penalised = ridge_folds.split_columns(backend, design[:, 1:q], ridge.factor)
        free = xp.concat([design[:, :1], free], axis=1)
        U, values, _ = xp.linalg.svd(free / (length(backend, free) + TINY), full_matrices=True)
        rank = int(xp.sum(backend.double(values > free.shape[1] * 4 * QR_ROUNDOFF)))
        self.backend, self.Y, self.n = backend, design[:, q:], rows.n
        self.counted = np.ones(rows.n, bool)
        if rows.weights is not None:
            self.counted = backend.to_host(rows.weights)[:, 0] != 0
        self.outside: Array = U[:, rank:] if rank < rows.n and penalised.shape[1] else None
        self.penalised, self.accuracy = penalised, ridge.accuracy
        self.kernel = row_products(backend, penalised) if self.outside is not None else None

    def _by_kernel(self, band: Band) -> Spectrum | None:
        """None if rounding in XXᵀ would show."""
        backend, xp, squares = self.backend, self.backend.xp, self.backend.diagonal(self.kernel)
        total, largest = float(xp.sum(squares)), float(xp.max(squares))
        if not 1e-100 < total < 1e100:
            return None
        inside = self.outside.mT @ self.kernel @ self.outside
        penalty = band.centre + backend.zeros((inside.shape[0], 1))
        root = backend.inverse_cholesky(inside + backend.eye(inside.shape[0]) * penalty)
        if not xp.all(xp.isfinite(root)):
            return None
        found = spectrum.decompose(backend, root, penalty, band.ratios)
        # The norm of G at the least alpha, or for a single alpha its trace, which is no less.
        sizes = found.filters * backend.column_squares(found.basis)
        inverse = float(xp.max(sizes) if len(band.places) > 1 else xp.sum(sizes))
        rounding = 64 * ROUNDOFF * (total * largest) ** 0.5
        return found if rounding * inverse <= self.accuracy else None

    @functools.cached_property
    def _upper(self) -> Array:
        return square_triangle(self.backend, self.penalised.mT @ self.outside)

    def _by_triangle(self, band: Band) -> Spectrum | None:
        backend, xp, eye = self.backend, self.backend.xp, self.backend.eye(self._upper.shape[0])
        upper = stack_triangles(backend, self._upper, band.centre**0.5 * eye)
        pivots = xp.abs(backend.diagonal(upper))
        if not band.centre and not xp.min(pivots) > _LEAST_SLACK * xp.max(pivots):
            return None
        root = backend.solve_triangular(upper, eye)
        return spectrum.decompose(backend, root, band.centre + 0 * pivots, band.ratios)

    def score(self, band: Band) -> tuple[Array, list[int]]:
        backend, xp = self.backend, self.backend.xp
        found = None if self.outside is None else self._by_kernel(band) or self._by_triangle(band)
        if found is None:
            nothing = np.zeros((len(band.places), self.Y.shape[1]))
            return nothing, np.flatnonzero(self.counted).tolist()
        # Only the ratio of two entries counts, so the basis may be brought to a safe size.
        basis = self.outside @ (found.basis / xp.max(xp.abs(found.basis)))
        decisive = length(backend, self.outside.mT).mT < _LEAST_SLACK
        z, diagonals, sums = basis.mT @ self.Y, (basis * basis) @ found.filters.mT, []
        for place in range(len(band.places)):
            dual = basis @ (found.filters[place, :][:, None] * z)
            errors = dual / diagonals[:, place : place + 1]
            sums.append(backend.column_sums(xp.where(decisive, 0.0, errors) ** 2))
        chosen = np.flatnonzero(backend.to_host(decisive)[:, 0] & self.counted)
        return backend.to_host(xp.concat(sums)), chosen.tolist()
