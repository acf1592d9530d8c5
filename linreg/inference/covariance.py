"""The covariance of the coefficients, kept as factors so that no digits cancel when it is used."""

from typing import NamedTuple

import numpy as np

from linreg.backends import NUMPY, Array, Backend, Frame, Rows, compiled
from linreg.backends.trees import tree_map
from linreg.direct.factor import length
from linreg.inference.basis import NullSpace, is_estimable
from linreg.problem import column_units


class Covariance(NamedTuple):
    """σ²·P·M·Pᵀ for each target, in the frame."""

    frame: Frame
    root: Array  # P, (..., q, q)
    null: NullSpace
    middle: Array  # M, (..., k, q, q); None stands for the identity
    sigma: Array  # (..., 1, k), in y's own units

    @property
    def noise(self) -> Array:
        """The standard deviation of a row whose weight is 1 in the user's units."""
        assert self.frame.units is not None
        return self.sigma / self.frame.units.weight**0.5


def deviations(
    backend: Backend, covariance: Covariance, along_root: Array, along_null: Array
) -> Array:
    """(..., m, k): the standard errors of A·θ given A·P and A·null, or NaN where it has none."""
    xp = backend.xp
    if covariance.middle is None:
        sizes = length(backend, along_root.mT).mT
    else:
        stacked = along_root[..., None, :, :]
        sizes = xp.sqrt(xp.maximum(xp.vecdot(stacked @ covariance.middle, stacked), 0.0)).mT
    return xp.where(is_estimable(backend, along_root, along_null), sizes * covariance.sigma, xp.nan)


@compiled
def _block_deviations(backend: Backend, covariance: Covariance, X: Array) -> Array:
    frame, xp = covariance.frame, backend.xp
    assert frame.units is not None
    X = X.toarray() if backend.is_sparse else X
    offsets = backend.double(X) * frame.units.x - frame.x_shift * frame.units.x
    Z = xp.concat([xp.zeros_like(offsets[..., :1]) + frame.constant, offsets], axis=-1)
    return deviations(backend, covariance, Z @ covariance.root, Z @ covariance.null.vectors)


def fitted_deviations(backend: Backend, covariance: Covariance, X: Array) -> Array:
    """(..., n, k): the standard error of the fitted value at each row, from a host `covariance`."""
    rows, copies = Rows(backend.to_device(X)), covariance.sigma.size
    height = max(1, backend.block_rows(rows) // copies)
    covariance = tree_map(backend.to_device, covariance)
    blocks = (rows.between(top, top + height).X for top in range(0, max(rows.n, 1), height))
    return backend.xp.concat([_block_deviations(backend, covariance, b) for b in blocks], axis=-2)


def _by_coefficient(covariance: Covariance, matrix: Array) -> Array:
    """`matrix` with its first row moved from the frame's origin to the user's."""
    frame = covariance.frame
    assert frame.units is not None
    slopes = matrix[..., 1:, :]
    level = matrix[..., :1, :] - (frame.x_shift * frame.units.x) @ slopes
    return np.concat([level, slopes], axis=-2)


def coefficient_deviations(covariance: Covariance) -> Array:
    """(..., q, k), on the host. A constant column has a row of zeros in P, and no estimate."""
    root, null = (
        _by_coefficient(covariance, a) for a in (covariance.root, covariance.null.vectors)
    )
    scaled = deviations(NUMPY, covariance, root, null) * column_units(NUMPY, covariance.frame)
    return np.where(root.any(axis=-1, keepdims=True) & (covariance.null.tied == 0), scaled, np.nan)


def coefficient_covariance(covariance: Covariance) -> Array:
    """(..., k, q, q), on the host."""
    root = _by_coefficient(covariance, covariance.root) * column_units(NUMPY, covariance.frame)
    root = root[..., None, :, :] * covariance.sigma.mT[..., None]
    full = (root if covariance.middle is None else root @ covariance.middle) @ root.mT
    unknown = np.isnan(coefficient_deviations(covariance)).mT[..., None]
    return np.where(unknown | unknown.mT, np.nan, full)
