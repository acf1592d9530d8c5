"""Labels that put rows into groups. They are always handled on the host."""

from typing import Any

import numpy as np

from linreg import backends
from linreg.backends import NUMPY, Array


def read(values: Any, n: int, name: str = "groups") -> Array:
    owner = backends.of(values) or NUMPY
    if owner.is_traced(values):
        raise TypeError(f"{name} decides the shape of the result, so JAX must not trace it.")
    if isinstance(values, list) and values and isinstance(values[0], tuple):
        values = np.fromiter(values, object, len(values))
    labels = owner.to_host(values)
    if labels.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} has shape {labels.shape}, but X has {n} rows. Give a label a row."
        )
    labels = labels.reshape(n)
    if isinstance(values, list | tuple) and labels.dtype.kind == "U":
        labels = np.array(values, object).reshape(n)  # NumPy has turned NaN and numbers into text
    if labels.dtype == object:
        missing = np.array([label is None or str(label != label) != "False" for label in labels])
    else:
        missing = labels != labels
    if missing.any():
        raise ValueError(
            f"{name} has no label in row {missing.argmax()}. Fill it, or drop the row."
        )
    if labels.dtype == object and len({isinstance(label, str) for label in labels}) > 1:
        raise TypeError(f"{name} mixes text with other labels. Convert them all to one type.")
    return labels.astype(str) if isinstance(labels[0], str) else labels


def sort_into_runs(labels: Array) -> tuple[Array, Array, Array]:
    """The distinct labels in order, the rows sorted by label, and where each run starts or ends."""
    keys = labels
    if labels.dtype.kind in "iu" and int(labels.max()) - int(labels.min()) < 2**16:
        keys = labels.astype(np.uint16) - labels.min().astype(np.uint16)  # NumPy sorts by radix
    order = np.argsort(keys, kind="stable")
    ordered = labels[order]
    starts = np.flatnonzero(np.concat([[True], ordered[1:] != ordered[:-1], [True]]))
    return ordered[starts[:-1]], order, starts


def positions(labels: Array, known: tuple[Any, ...]) -> Array:
    """Where each label stands among those that are `known`."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    places = {label: place for place, label in enumerate(known)}
    if unknown := [label for label in distinct.tolist() if label not in places]:
        raise ValueError(f"The fit has no coefficients for the groups {unknown[:10]}.")
    return np.array([places[label] for label in distinct.tolist()])[inverse]
