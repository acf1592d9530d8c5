"""Read `alpha` and `penalty_factor`."""

import math
from typing import Any, NamedTuple

import numpy as np

from linreg import frames
from linreg.arrays import option_array, real_array, require_non_negative
from linreg.backends import Array
from linreg.inputs import Data, Shape, broadcast_batch

_COPIED_ENTRIES = 2**22
"""A group's columns of Y are copied, so a large group is cut into pieces of about this size."""


class Penalty(NamedTuple):
    """The penalty that some of the targets share."""

    values: Array  # (..., q, 1), or None for no penalty
    targets: list[int] | None = None  # None stands for all

    @property
    def batch(self) -> Shape:
        return () if self.values is None else tuple(self.values.shape[:-2])


NO_PENALTY = [Penalty(None)]


def read_factor(data: Data, penalty_factor: Any) -> Array:
    """(..., p, 1)."""
    backend, p = data.backend, data.X.shape[-1]
    if penalty_factor is None:
        return backend.zeros((p, 1)) + 1
    penalty_factor = frames.by_feature(penalty_factor, data.feature_names, "penalty_factor")
    require_non_negative(penalty_factor, "penalty_factor")
    factor = option_array(penalty_factor, "penalty_factor", backend)
    if factor.shape[-1:] != (p,):
        raise ValueError(
            f"penalty_factor has shape {tuple(factor.shape)}, but X has {p} features. "
            "Give one factor a feature."
        )
    return factor[..., None]


def read_alpha(data: Data, alpha: Any) -> Array:
    """(..., 1, k) with an alpha per target, else (..., 1, 1)."""
    require_non_negative(alpha, "alpha")
    values = option_array(alpha, "alpha", data.backend)
    shape, k = tuple(values.shape), data.Y.shape[-1]
    values = values[..., None, None] if data.one_target or not shape else values[..., None, :]
    if values.shape[-1] not in (1, k) or (not data.batch and values.size not in (1, k)):
        wanted = data.batch if data.one_target else (*data.batch, k)
        raise ValueError(
            f"alpha has shape {shape}. It must be one number, or one for each problem and target, "
            f"which is shape {wanted}. For many alphas on the same data, use a path function."
        )
    broadcast_batch(data=data.batch, alpha=values.shape[:-2])
    return values if data.batch else data.backend.xp.reshape(values, values.shape[-2:])


def read(data: Data, alpha: Any, penalty_factor: Any) -> list[Penalty]:
    """One entry for each group of targets that have the same alpha."""
    backend = data.backend
    if penalty_factor is None and isinstance(alpha, int | float) and 0 < alpha < math.inf:
        return [Penalty(float(alpha) * (1 - backend.eye(1 + data.X.shape[-1], 1)))]
    factor, values = read_factor(data, penalty_factor), read_alpha(data, alpha)
    if isinstance(alpha, int | float) and alpha == 0 and factor.ndim == 2:
        return NO_PENALTY
    broadcast_batch(data=data.batch, penalty_factor=factor.shape[:-2])

    def penalty(target: int) -> Array:
        rest = values[..., target : target + 1] * factor
        return backend.xp.concat([backend.xp.zeros_like(rest[..., :1, :]), rest], axis=-2)

    if values.shape[-1] == 1:
        return [Penalty(penalty(0))]
    given, owner = real_array(alpha, "alpha")
    labels = np.arange(values.shape[-1])
    if not owner.is_traced(given):
        host = owner.to_host(given).reshape(-1, len(labels))
        labels = np.unique(host, axis=1, return_inverse=True)[1].ravel()
    groups = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    if len(groups) == 1:
        return [Penalty(penalty(0))]
    most = max(256, _COPIED_ENTRIES // data.X.shape[-2])
    pieces = (group[at : at + most] for group in groups for at in range(0, len(group), most))
    return [Penalty(penalty(targets[0]), targets) for targets in pieces]
