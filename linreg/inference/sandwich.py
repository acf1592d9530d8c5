"""The middle M of a robust covariance σ²·P·M·Pᵀ, for one target, in one pass over X.

MacKinnon and White, Some heteroskedasticity-consistent covariance matrix estimators.
Cameron and Miller, A practitioner's guide to cluster-robust inference.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from linreg.backends import Array, Backend, Frame, Rows, compiled
from linreg.backends.trees import add
from linreg.labels import sort_into_runs

LEVERAGE_POWER = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
"""The power of 1 − leverage that divides each squared residual."""
_FULL_LEVERAGE = 1 - 1e-10


class Model(NamedTuple):
    """What turns a block of rows into residuals and leverages."""

    frame: Frame
    root: Array  # P
    theta: Array  # (..., q, 1), in the frame
    sigma: Array  # (..., 1, 1), positive
    counted: Array  # (..., 1, 1), whether weights count repeated rows


def _residuals(backend: Backend, block: Rows, model: Model) -> tuple[Array, Array]:
    """√weights · Z, and √weights · r / σ."""
    columns = backend.design(block, model.frame, backend.xp.float64)
    Z = columns[..., :-1]
    return Z, (columns[..., -1:] - Z @ model.theta) / model.sigma


def _block_middle(backend: Backend, block: Rows, model: Model, *, power: int | None) -> Array:
    """With no `power`, the middle in Z's own coordinates, which the tuned Gram kernel gives."""
    xp, (Z, residual) = backend.xp, _residuals(backend, block, model)
    weights, copies = 1.0, 1.0
    if block.weights is not None:
        weights = backend.double(block.weights)
        copies = xp.where(model.counted & (weights > 0), weights, 1.0)
    squares = residual * residual / copies
    if power is None:
        return backend.gram(Rows(block.X, block.Y, weights * squares), model.frame).zz
    U = Z @ model.root
    if power:
        leverage = xp.vecdot(U, U)[..., None] / copies
        # A row that the fit must pass through has no residual, only rounding.
        squares = xp.where(leverage > _FULL_LEVERAGE, 0.0, squares / (1 - leverage) ** power)
    U = U * xp.sqrt(squares)
    return backend.cross(U, U)


@compiled
def heteroskedastic(backend: Backend, rows: Rows, model: Model, *, power: int) -> Array:
    # A frame without units came with a basis from the Gram matrix, so Z is well conditioned.
    if power or model.frame.units is not None:
        return backend.fold(functools.partial(_block_middle, power=power), rows, model)
    middle = backend.fold(functools.partial(_block_middle, power=None), rows, model)
    return model.root.mT @ middle @ model.root


class Clusters(NamedTuple):
    """Host arrays that visit the rows cluster by cluster, so that no sum is kept for long."""

    order: Any
    codes: Any  # of the rows in that order: ascending from 0, with no gaps

    @classmethod
    def of(cls, labels: Any) -> "Clusters":
        _, order, starts = sort_into_runs(labels)
        return cls(order, np.repeat(np.arange(len(starts) - 1), np.diff(starts)))


class Totals(NamedTuple):
    middle: Array
    clusters: Array  # those that have any weight


def _by_cluster(backend: Backend, values: Array, ids: Array, size: int) -> Array:
    return backend.scatter_rows(values, ids[:, None], backend.zeros((ids.shape[0], 1)) + 1, size)


@compiled
def _totals(backend: Backend, sums: Array, root: Array) -> Totals:
    """A row of `sums` is a whole cluster's score, and then how many of its rows have a weight."""
    scores, present = sums[..., :-1] @ root, backend.double(sums[..., -1:] > 0)
    return Totals(backend.cross(scores, scores), backend.column_sums(present))


@compiled
def _block_clusters(
    backend: Backend, rows: Rows, model: Model, index: Array, ids: Array, *, size: int
) -> tuple[Totals, Array]:
    """Totals, and apart from them the sums of the first and last cluster, which may go on."""
    xp, block = backend.xp, backend.take_rows(rows, index)
    block = block._replace(X=block.X.toarray()) if backend.is_sparse else block
    Z, residual = _residuals(backend, block, model)
    present = xp.ones_like(residual) if block.weights is None else block.weights != 0
    values = backend.join([Z * residual, backend.double(present)], axis=-1)
    sums, places = _by_cluster(backend, values, ids, size), backend.arange(size)[:, None]
    inner = xp.where((places > 0) & (places < ids[-1]), sums, 0.0)
    last = xp.where(ids[-1] > 0, xp.take(sums, ids[-1:], axis=-2), 0.0)
    return _totals(backend, inner, model.root), xp.concat([sums[..., :1, :], last], axis=-2)


def clustered(backend: Backend, rows: Rows, model: Model, clusters: Clusters) -> Totals:
    members = model.theta.shape[0] if rows.batched else 1
    height, (order, codes) = max(backend.block_rows(rows) // members, 64), clusters
    tops = np.arange(0, rows.n, height)
    ends = np.stack([codes[tops], codes[np.minimum(tops + height, rows.n) - 1]], axis=-1)
    size = int(np.diff(ends).max()) + 1

    def run(top: int) -> tuple[Totals, Array]:
        part = slice(top, top + height)
        index, ids = backend.to_device(order[part]), backend.to_device(codes[part] - codes[top])
        return _block_clusters(backend, rows, model, index, ids, size=size)

    def collect(results: Iterator[tuple[Totals, Array]]) -> tuple[Totals, Array]:
        totals, first = next(results)
        edges = [first]
        for more, edge in results:
            totals = add(totals, more)
            edges.append(edge)
        return totals, backend.xp.concat(edges, axis=-2)

    inner, edges = backend.run_tasks(run, tops.tolist(), collect)
    distinct, ids = np.unique(ends.ravel(), return_inverse=True)
    sums = _by_cluster(backend, edges, backend.to_device(ids), len(distinct))
    return add(inner, _totals(backend, sums, model.root))
