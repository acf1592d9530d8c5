"""Read `cv` into rounds: splits whose test rows are disjoint, and which can so share one pass."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from linreg.arrays import real_array
from linreg.backends import Array, Backend, Rows
from linreg.inputs import Data

Selection = range | np.ndarray[Any, Any]
"""Row numbers in rising order, on the host. A row may be listed more than once."""

_PIECE_ENTRIES = 2**22
_KINDS = "a number of folds, a splitter such as KFold, or a list of (train, test) row numbers"


class Round(NamedTuple):
    """Each of the `tests` is left out in turn. The `rest` is always trained on."""

    tests: list[Selection]
    rest: Selection

    def training(self, fold: int) -> Selection:
        parts = [self.rest, *self.tests[:fold], *self.tests[fold + 1 :]]
        return _compact(np.sort(np.concat([_listed(part) for part in parts])))


def read(cv: Any, data: Data, X: Any) -> list[Round]:
    """`X` is as the caller gave it, for a splitter to look at."""
    n = data.X.shape[-2]
    if isinstance(cv, numbers.Integral) and not isinstance(cv, bool):
        return [_contiguous(n, int(cv))]
    if hasattr(cv, "split") and not isinstance(cv, str):
        y = data.backend.to_host(data.Y)
        cv = cv.split(X, y[:, 0] if data.one_target else y)
    if not isinstance(cv, Iterable) or isinstance(cv, str):
        raise TypeError(f"cv must be {_KINDS}, not {cv!r}.")
    rounds = list(_gather(cv, n))
    if not rounds:
        raise ValueError("cv holds no splits. If it is a generator, it may have been used up.")
    return rounds


def _contiguous(n: int, count: int) -> Round:
    if not 2 <= count <= n:
        raise ValueError(f"cv={count} folds cannot be made of {n} rows. It must be from 2 to {n}.")
    edges = [fold * (n // count) + min(fold, n % count) for fold in range(count + 1)]
    return Round([range(*pair) for pair in itertools.pairwise(edges)], range(0))


def _gather(pairs: Iterable[Any], n: int) -> Iterator[Round]:
    """A split joins the round before it if it uses the same rows and tests on new ones."""
    tests: list[Selection] = []
    used = untested = np.zeros(n, int)
    for number, pair in enumerate(pairs):
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise TypeError(f"cv must be {_KINDS}, but its entry {number} is not a pair.")
        train, test = (
            _counts(side, n, f"The {name} rows of split {number} in cv")
            for name, side in zip(("train", "test"), pair, strict=True)
        )
        if not (np.array_equal(train + test, used) and (test <= untested).all()):
            if tests:
                yield Round(tests, _from_counts(untested))
            tests, used, untested = [], train + test, train + test
        tests.append(_from_counts(test))
        untested = untested - test
    if tests:
        yield Round(tests, _from_counts(untested))


def _counts(side: Any, n: int, name: str) -> Array:
    """How often each row is listed."""
    array, owner = real_array(np.arange(n)[side] if isinstance(side, slice) else side, "cv")
    index = owner.to_host(array)
    if index.dtype == bool and index.shape == (n,):
        index = np.flatnonzero(index)
    if index.size == 0:
        raise ValueError(f"{name} are none. Both sides of a split need at least one row.")
    if index.ndim != 1 or index.dtype.kind not in "iu":
        raise TypeError(f"{name} must be a list of whole numbers, or a mask of {n} booleans.")
    if (outside := (index < -n) | (index >= n)).any():
        raise ValueError(f"{name} include row {index[outside][0]}, but X has {n} rows.")
    return np.bincount(index.astype(np.int64) % n, minlength=n)


def _from_counts(counts: Array) -> Selection:
    return _compact(np.repeat(np.arange(len(counts)), counts))


def _compact(index: Array) -> Selection:
    if len(index) and (np.diff(index) == 1).all():
        return range(int(index[0]), int(index[-1]) + 1)
    return index  # type: ignore[no-any-return]


def _listed(selection: Selection) -> Array:
    return np.arange(selection.start, selection.stop) if isinstance(selection, range) else selection


def covers_once(each: Round, n: int) -> bool:
    """Whether the round uses every row, and none twice."""
    parts = [*each.tests, each.rest]
    if sum(map(len, parts)) != n:
        return False
    seen = np.zeros(n, bool)
    for part in parts:
        seen[slice(part.start, part.stop) if isinstance(part, range) else part] = True
    return bool(seen.all())


def singly(chosen: Sequence[int], n: int) -> Round:
    """Leave out each of these rows on its own."""
    return Round([range(row, row + 1) for row in chosen], np.setdiff1d(np.arange(n), chosen))


def take(backend: Backend, rows: Rows, selection: Selection) -> Rows:
    if isinstance(selection, range):
        return backend.window(rows, selection.start, selection.stop)
    return backend.take_rows(rows, backend.to_device(selection))


def pieces(backend: Backend, rows: Rows, selection: Selection) -> Iterator[Rows]:
    """The selected rows, with scattered ones copied a few at a time."""
    height = max(_PIECE_ENTRIES // rows.width, backend.block_rows(rows), rows.n // 64)
    if isinstance(selection, range):
        height = max(len(selection), 1)
    for top in range(0, len(selection), height):
        yield take(backend, rows, selection[top : top + height])
