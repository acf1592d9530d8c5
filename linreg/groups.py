"""One fit for each label. Groups of like size are padded with rows of weight zero into a batch."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from linreg import frames, labels, report, streams
from linreg.arrays import real_array
from linreg.backends import Array, Backend, Rows, is_dask
from linreg.backends.trees import tree_map
from linreg.fit import Fit, History
from linreg.inputs import Data
from linreg.options import Options

_PER_GROUP = (
    "coef",
    "intercept",
    "rank",
    "condition",
    "error",
    "status",
    "n_iter",
    "passes",
    "method",
)


def fit_all(fit: Callable[[Data, Any], Fit], X: Any, y: Any, alpha: Any, options: Options) -> Fit:
    """`fit(data, alpha)`, on all the rows or on each of `options.groups`."""
    if options.groups is None:
        return fit(options.read(X, y), alpha)
    streams.require_rows(X, y, "groups")
    frames.require_same_index(X=X, groups=options.groups)
    return _fit_each(fit, options.read(X, y), options.groups, alpha)


def _fit_each(fit: Callable[[Data, Any], Fit], data: Data, groups: Any, alpha: Any) -> Fit:
    """`fit(data, alpha)` for each label of `groups`, as one batch in the order of the labels."""
    if data.batch:
        raise ValueError(f"groups needs one table of rows, but the data are a batch {data.batch}.")
    if data.backend.is_sparse or is_dask(data.X):
        raise TypeError("groups needs a dense X in memory. Fit each group on its own.")
    names, order, starts = labels.sort_into_runs(labels.read(groups, data.X.shape[-2]))
    members, fits = [], []
    with report.deferred_warnings() as advice, data.backend.numerics():
        for chosen, part in batches(data, order, starts):
            members.append(chosen)
            fits.append(fit(part, _alpha_of(data, alpha, chosen, len(names))))
            if fits[-1].status.shape != chosen.shape:
                raise ValueError("With groups, only alpha may differ between the problems.")
    merged = _merge(data.home, fits, np.argsort(np.concat(members)))
    if not data.home.is_traced(merged.status):
        report.warn_of_members(data.home.to_host(merged.status), advice, names)
    alpha = merged.alpha if len(fits) == 1 else report.kept(alpha)
    return dataclasses.replace(merged, groups=tuple(names.tolist()), alpha=alpha)


def batches(data: Data, order: Array, starts: Array) -> Iterator[tuple[Array, Data]]:
    """Sizes within a batch differ by less than a factor of two, which bounds the padding."""
    backend, xp, sizes = data.backend, data.backend.xp, np.diff(starts)
    classes = np.frexp(sizes)[1]
    for size_class in np.unique(classes):
        members = np.flatnonzero(classes == size_class)
        places = np.arange(sizes[members].max())
        real = places < sizes[members, None]
        index = order[starts[members, None] + places * real]
        rows = backend.take_rows(
            Rows(data.X, data.Y, data.weights), backend.to_device(index.ravel())
        )
        X, Y, weights, _ = tree_map(lambda a, s=real.shape: xp.reshape(a, (*s, -1)), rows)
        if not real.all():
            mask = backend.double(backend.to_device(real[..., None]))
            weights = mask if weights is None else backend.double(weights) * mask
        yield members, dataclasses.replace(data, X=X, Y=Y, weights=weights, batch=members.shape)


def _alpha_of(data: Data, alpha: Any, members: Array, count: int) -> Any:
    if alpha is None:
        return None
    values, owner = real_array(alpha, "alpha")
    if values.ndim <= (not data.one_target) or values.shape[0] == 1:
        return alpha
    if values.shape[0] != count:
        raise ValueError(f"alpha has shape {tuple(values.shape)}, but there are {count} groups.")
    return owner.xp.take(values, owner.to_device(members), axis=0)


def _merge(home: Backend, fits: list[Fit], order: Array) -> Fit:
    if len(fits) == 1:
        return fits[0]
    xp, index = home.xp, home.to_device(order)

    def gather(parts: list[Array], axis: int = 0) -> Array:
        return xp.take(xp.concat(parts, axis=axis), index, axis=axis)

    with home.numerics():
        fields = {name: gather([getattr(fit, name) for fit in fits]) for name in _PER_GROUP}
        histories = [fit.history for fit in fits if fit.history is not None]
        if histories:
            columns = zip(*report.equally_long(home, histories), strict=True)
            fields["history"] = History(*(gather(list(parts), axis=1) for parts in columns))
    return dataclasses.replace(fits[0], **fields)
