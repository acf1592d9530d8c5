"""Ridge for many alphas from one factor and one eigendecomposition.

With P·Pᵀ = (H + α₀D)⁻¹ and α₀·PᵀDP = V·diag(e)·Vᵀ, the inverse at any alpha is
PV · diag(1 / (1 + (alpha/α₀ − 1)·e)) · (PV)ᵀ. The eigenvalues lie in [0, 1] whatever the columns'
units, so small columns keep their digits, as they would not in an eigendecomposition of H itself.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from linreg.backends import Array, Backend, Gram, compiled
from linreg.problem import ROUNDOFF, TINY
from linreg.selection.folds import SCORE_TOL

_BAND = 1e10
"""One decomposition serves alphas over this ratio, and loses its square root in accuracy."""
_NEAR = 1e-5


class Band(NamedTuple):
    places: Array  # in the caller's list of alphas
    centre: float
    ratios: Array  # (A, 1) on the device: each alpha over the centre


class Spectrum(NamedTuple):
    basis: Array  # (q, m)
    values: Array  # (1, m)
    filters: Array  # (A, m)
    ratios: Array


def bands(backend: Backend, alphas: Array) -> Iterator[Band]:
    """Zero has a band of its own."""
    left = np.argsort(alphas)
    while len(left):
        count = np.count_nonzero(alphas[left] / _BAND <= alphas[left[0]])
        places, left = left[:count], left[count:]
        centre = float(np.sqrt(alphas[places[0]]) * np.sqrt(alphas[places[-1]]))
        ratios = alphas[places] / centre if centre else np.ones(count)
        yield Band(places, centre, backend.to_device(ratios[:, None]))


@compiled
def decompose(backend: Backend, root: Array, penalty: Array, ratios: Array) -> Spectrum:
    """`root` is the factor for `penalty`, a column."""
    xp = backend.xp
    if ratios.shape[0] == 1:
        ones = xp.ones_like(root[:1, :])
        return Spectrum(root, 0 * ones, ones, ratios)
    weighted = root * xp.sqrt(penalty)
    values, vectors = xp.linalg.eigh(backend.cross(weighted, weighted))
    values = xp.minimum(xp.maximum(values[None, :], 0.0), 1.0)
    return Spectrum(root @ vectors, values, 1 / (1 - values + ratios * values), ratios)


def solve(spectrum: Spectrum, place: int, sums: Array) -> Array:
    """(H + alpha·D)⁻¹·sums for one alpha of the band."""
    return spectrum.basis @ (spectrum.filters[place, :][:, None] * (spectrum.basis.mT @ sums))


@compiled
def held_out_squares(
    backend: Backend, spectrum: Spectrum, zy: Array, test: Gram, roundoff: float
) -> tuple[Array, Array]:
    """The test rows' squared errors (A, k), and which alphas' are clear of rounding.

    They hold Σ Gᵢⱼ·zᵢ·zⱼ·fᵢ·fⱼ, which would take a matrix product for each alpha. Partial fractions
    give fᵢ·fⱼ = (eᵢ·fᵢ − eⱼ·fⱼ) / (eᵢ − eⱼ), and for close eigenvalues (fᵢ² + fⱼ²) / 2 is right to
    second order. So two products serve all alphas.
    """
    xp, (basis, values, filters, ratios) = backend.xp, spectrum
    z, products = basis.mT @ zy, basis.mT @ (test.zz @ basis)
    apart = values.mT - values
    reach = values * (1 - values + xp.minimum(xp.min(ratios), 1.0))
    gaps = xp.abs(apart) / (xp.minimum(reach, reach.mT) + TINY)
    near = xp.where(gaps < _NEAR, products, 0.0)
    far = xp.where(gaps < _NEAR, 0.0, products / apart)
    squared, shrunk = filters * filters, filters * values
    squares = test.yy - 2 * filters @ (z * (basis.mT @ test.zy))
    squares = squares + squared @ (z * (near @ z)) + 2 * shrunk @ (z * (far @ z))

    sizes = xp.abs(backend.diagonal(test.zz)).mT @ (basis * basis)
    blurred = backend.column_sums(xp.abs(near) * xp.minimum(gaps, _NEAR) ** 2)
    cancelled = 4 * ROUNDOFF * backend.column_sums(xp.abs(far))
    doubt = (squared * (roundoff * sizes + blurred) + shrunk * cancelled) @ (z * z)
    return squares, xp.all(doubt + roundoff * test.yy <= SCORE_TOL * squares, axis=1)
