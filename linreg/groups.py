"""One fit for each label. Groups of like size are padded with rows of weight zero into a batch."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from linreg import frames, labels, report, streams
from linreg.arrays import real_array
from linreg.backends import Array, Backend, Rows, is_dask
from linreg.backends.trees import tree_map
from linreg.fit import PER_PROBLEM, Fit, History
from linreg.inputs import Data
from linreg.options import Options


def fit_each(
    fit: Callable[[Data, Any, Options], Fit], X: Any, y: Any, alpha: Any, options: Options
) -> Fit:
    """`fit(data, alpha, options)` for each label of `options.groups`, as a batch in their order."""
    rates: Any = getattr(options.solver, "learning_rate", None)
    if np.ndim(rates):
        raise ValueError(f"groups takes one learning rate, not {np.shape(rates)} of them.")
    streams.require_rows(X, y, "groups")
    frames.require_same_index(X=X, groups=options.groups)
    data = options.read(X, y)
    if data.batch:
        raise ValueError(f"groups needs one table of rows, but the data are a batch {data.batch}.")
    if data.backend.is_sparse or is_dask(data.X):
        raise TypeError("groups needs a dense X in memory. Fit each group on its own.")
    names, order, starts = labels.sort_into_runs(labels.read(options.groups, data.X.shape[-2]))
    start = options.start.coef if isinstance(options.start, Fit) else options.start
    target_axes, members, fits = int(not data.one_target), [], []
    with report.deferred_warnings() as advice, data.backend.numerics():
        for chosen, part in batches(data, order, starts):
            own_alpha = _share(alpha, "alpha", target_axes, chosen, len(names))
            own_start = _share(start, "start", 1 + target_axes, chosen, len(names))
            members.append(chosen)
            fits.append(fit(part, own_alpha, dataclasses.replace(options, start=own_start)))
            if fits[-1].status.shape != chosen.shape:
                raise ValueError("With groups, only alpha and start may differ between them.")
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


def _share(given: Any, name: str, own_axes: int, members: Array, count: int) -> Any:
    """These members' part of an option, which has more than its `own_axes` if groups differ."""
    if given is None:
        return None
    values, owner = real_array(given, name)
    if values.ndim <= own_axes or values.shape[0] == 1:
        return given
    if values.shape[0] != count:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but there are {count} groups.")
    return owner.xp.take(values, owner.to_device(members), axis=0)


def _merge(home: Backend, fits: list[Fit], order: Array) -> Fit:
    if len(fits) == 1:
        return fits[0]
    xp, index = home.xp, home.to_device(order)

    def gather(parts: list[Array], axis: int = 0) -> Array:
        return xp.take(xp.concat(parts, axis=axis), index, axis=axis)

    with home.numerics():
        fields = {name: gather([getattr(fit, name) for fit in fits]) for name in PER_PROBLEM}
        histories = [fit.history for fit in fits if fit.history is not None]
        if histories:
            columns = zip(*report.equally_long(home, histories), strict=True)
            fields["history"] = History(*(gather(list(parts), axis=1) for parts in columns))
    return dataclasses.replace(fits[0], **fields)
