"""Summaries of folds. A training set's is a sum of other folds', and never a difference.

Each summary has its origin among its own rows, so no value outside them can touch it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from linreg import memory, report
from linreg.backends import Array, Backend, Frame, Gram, Rows, compiled
from linreg.backends.trees import merge_pairwise
from linreg.direct.cholesky import gram_roundoff, in_range
from linreg.direct.factor import length
from linreg.direct.normal import Summary, summarise
from linreg.direct.qr import stack_triangles, triangle
from linreg.direct.survey import survey
from linreg.inputs import Data
from linreg.l1.fitting import total_weight
from linreg.problem import Problem, anchored, with_constant
from linreg.selection import splits
from linreg.selection.splits import Round, Selection

SCORE_TOL = 1e-8
"""A sum of squares is taken from a summary only if rounding leaves it this accurate."""


class Part(NamedTuple):
    """Some rows, of positive weight in all."""

    weight: float
    frame: Frame
    sums: Any  # a `Gram`, or the triangle of [Z, Y]


class Fold(NamedTuple):
    """The summaries are None where the problem has too many columns for them."""

    round: Round
    number: int  # within the round
    weight: float  # of the test rows
    train: Part | None = None
    test: Part | None = None

    @property
    def test_rows(self) -> Selection:
        return self.round.tests[self.number]


def _moves(backend: Backend, old: Frame, new: Frame) -> tuple[Array, Array]:
    """What a change of origin adds to each row of Z, as a column, and of Y."""
    return with_constant(backend, 0.0, (old.x_shift - new.x_shift).mT), old.y_shift - new.y_shift


@compiled
def moved_gram(backend: Backend, gram: Gram, old: Frame, new: Frame) -> Gram:
    xp, (zz, zy, yy), (dz, dy) = backend.xp, gram, _moves(backend, old, new)
    weight, y_sums = zz[:1, :1], zy[:1, :]
    halfway, sums = zz[:, :1] + weight * dz / 2, zz[:, :1] + weight * dz
    return Gram(
        zz + xp.concat([halfway, dz], axis=1) @ xp.concat([dz, halfway], axis=1).mT,
        zy + xp.concat([dz, sums], axis=1) @ xp.concat([y_sums, dy]),
        yy + dy * (2 * y_sums + weight * dy),
    )


@compiled
def _add_grams(backend: Backend, first: Gram, frame: Frame, second: Gram, old: Frame) -> Gram:
    return Gram(
        *(a + b for a, b in zip(first, moved_gram(backend, second, old, frame), strict=True))
    )


@compiled
def _add_triangles(
    backend: Backend, first: Array, frame: Frame, second: Array, old: Frame
) -> Array:
    dz, dy = _moves(backend, old, frame)
    moved = second + second[:, :1] * backend.xp.concat([dz.mT, dy], axis=1)
    return stack_triangles(backend, first, moved)


def merge(backend: Backend, first: Part | None, second: Part | None) -> Part | None:
    if first is None or second is None:
        return first or second
    if second.weight > first.weight:
        first, second = second, first
    add = _add_grams if isinstance(first.sums, Gram) else _add_triangles
    sums = add(backend, first.sums, first.frame, second.sums, second.frame)
    return Part(first.weight + second.weight, first.frame, sums)


class Folds:
    """The splits of one problem's rows."""

    def __init__(self, data: Data, problem: Problem, rounds: list[Round], summarised: bool) -> None:
        self.data, self.backend, self.problem = data, data.backend, problem
        self.rounds, self.summarised = rounds, summarised
        self.roundoff = gram_roundoff(self.backend, problem)
        self._triangles: tuple[Round, Iterator[tuple[int, Part | None]]] | None = None
        self._checked = False

    def __iter__(self) -> Iterator[Fold]:
        for each in self.rounds:
            yield from self._summarise(each) if self.summarised else self._weigh(each)

    def _weigh(self, each: Round) -> Iterator[Fold]:
        self.require_valid()
        weights = [sum(map(self._weight, self._pieces(part))) for part in (*each.tests, each.rest)]
        for number in range(len(each.tests)):
            _require_weight(number, weights[number] > 0, sum(map(bool, weights)) > 1)
            yield Fold(each, number, weights[number])

    def _summarise(self, each: Round) -> Iterator[Fold]:
        *tests, rest = self._first_grams if each is self.rounds[0] else self._grams(each)
        for number, train in enumerate(self._all_but_one(tests, rest)):
            test = tests[number]
            _require_weight(number, test is not None, train is not None)
            assert test is not None
            yield Fold(each, number, test.weight, train, test)

    def _grams(self, each: Round) -> list[Part | None]:
        rows = self.problem.rows
        memory.require(
            self.backend,
            16 * (len(each.tests) + 8) * (1 + rows.p) * rows.width,
            f"Cross-validation with {len(each.tests):,} folds and {rows.p:,} features",
            "Use fewer folds. For leave-one-out, call ridge_cv with cv=None.",
        )
        return [self._part(part, self._gram) for part in (*each.tests, each.rest)]

    @functools.cached_property
    def _first_grams(self) -> list[Part | None]:
        return self._grams(self.rounds[0])

    def whole(self) -> Summary | None:
        """The summary of all the rows, where the folds' add up to it."""
        if not (self.summarised and splits.covers_once(self.rounds[0], self.problem.rows.n)):
            return None
        part = functools.reduce(functools.partial(merge, self.backend), self._first_grams)
        return None if part is None else Summary(part.frame, part.sums)

    def _all_but_one(
        self, parts: Sequence[Part | None], rest: Part | None
    ) -> Iterator[Part | None]:
        join = functools.partial(merge, self.backend)
        later = [None, *itertools.accumulate(reversed(parts[1:]), join)]
        for index, part in enumerate(parts):
            yield join(rest, later.pop())
            rest = join(rest, part) if index + 1 < len(parts) else None

    def _pieces(self, selection: Selection) -> Iterator[Rows]:
        return splits.pieces(self.backend, self.problem.rows, selection)

    def _weight(self, rows: Rows) -> float:
        weight = weight_of(self.backend, rows)
        if not weight > 0:
            self.require_valid()
        return weight

    def _part(self, selection: Selection, read: Callable[[Problem], Any]) -> Part | None:
        def parts() -> Iterable[Part | None]:
            yield None
            for rows in self._pieces(selection):
                if (weight := self._weight(rows)) > 0:
                    yield Part(weight, *read(self.problem._replace(rows=rows)))

        return merge_pairwise(functools.partial(merge, self.backend), parts())

    def _gram(self, problem: Problem) -> Summary:
        summary = summarise(self.backend, problem)
        if not is_sound(self.backend, summary.gram):
            self.require_valid()
        return summary

    def require_valid(self) -> None:
        if not self._checked:
            require_valid(self.data, self.problem)
        self._checked = True

    def train_triangle(self, fold: Fold) -> Part:
        """Folds must ask in their order. One more pass serves the whole round."""

        def read(problem: Problem) -> tuple[Frame, Array]:
            frame = anchored(self.backend, problem)
            return frame, triangle(self.backend, problem.rows, frame)

        if self._triangles is None or self._triangles[0] is not fold.round:
            *tests, rest = (self._part(p, read) for p in (*fold.round.tests, fold.round.rest))
            self._triangles = fold.round, enumerate(self._all_but_one(tests, rest))
        return next(part for number, part in self._triangles[1] if number == fold.number and part)

    def train_rows(self, fold: Fold) -> Rows:
        return splits.take(self.backend, self.problem.rows, fold.round.training(fold.number))

    def squares(self, fold: Fold, frame: Frame | None, theta: Array) -> Array:
        """(A, k) on the host: the test rows' squared errors for each θ of (A, q, k).

        θ is in `frame`, or else in the user's units.
        """
        backend, (count, _, k) = self.backend, theta.shape
        squares, unsure = np.zeros((count, k)), np.arange(count)
        if frame is not None and fold.test is not None:
            gram = moved_gram(backend, fold.test.sums, fold.test.frame, frame)
            found, sure = map(backend.to_host, _squares(backend, gram, theta, self.roundoff))
            unsure, squares = np.flatnonzero(~sure), np.where(sure[:, None], found, 0.0)
        for rows in self._pieces(fold.test_rows) if len(unsure) else ():
            problem = self.problem._replace(rows=rows)
            sums = [_residuals(backend, problem, frame, theta[i, ...]) for i in unsure.tolist()]
            squares[unsure] += backend.to_host(backend.xp.concat(sums))
        return squares

    def variation(self, fold: Fold) -> Array:
        """(k,) on the host: the test targets' squares about their own mean."""

        def of_targets(problem: Problem) -> Summary:
            rows = problem.rows._replace(X=problem.rows.X[:, :1])
            return summarise(self.backend, problem._replace(rows=rows, constant=1.0))

        part = fold.test if self.problem.constant else None
        part = part or self._part(fold.test_rows, of_targets)
        assert part is not None
        y_sums, yy = self.backend.to_host(part.sums.zy[0, :]), self.backend.to_host(part.sums.yy)
        return np.maximum(yy[0] - y_sums * (y_sums / part.weight), 0.0)


def weight_of(backend: Backend, rows: Rows) -> float:
    return float(rows.n) if rows.weights is None else backend.read([total_weight(backend, rows)])[0]


def _require_weight(number: int, in_test: bool, in_train: bool) -> None:
    if not (in_test and in_train):
        raise ValueError(
            f"Every {'training' if in_test else 'test'} row of fold {number} has a sample_weight "
            "of 0. Drop those rows first, or choose other folds."
        )


def require_valid(data: Data, problem: Problem) -> Frame:
    """The frame of `survey`, or an error that names the value at fault."""
    frame, valid = survey(data.backend, problem)
    if not data.backend.xp.all(valid):
        raise ValueError(report.describe_invalid(data))
    return frame


def is_sound(backend: Backend, gram: Gram) -> bool:
    """Whether the sums are finite, and lost nothing to underflow."""
    return bool(backend.read([_in_range(backend, gram)])[0])


@compiled
def _in_range(backend: Backend, gram: Gram) -> Array:
    return backend.double(in_range(backend, backend.diagonal(gram.zz), gram.zy[:, :1], gram.yy))


@compiled
def _squares(backend: Backend, gram: Gram, theta: Array, roundoff: float) -> tuple[Array, Array]:
    """The sums, and for each θ whether they are clear of their rounding."""
    xp, (count, q, k) = backend.xp, theta.shape
    beside = xp.reshape(xp.moveaxis(theta, 0, 1), (q, count * k))
    bent = xp.moveaxis(xp.reshape(gram.zz @ beside, (q, count, k)), 1, 0)
    squares = gram.yy + backend.column_sums(theta * (bent - 2 * gram.zy))
    size = gram.yy + length(backend, xp.sqrt(xp.abs(backend.diagonal(gram.zz))) * theta) ** 2
    return squares[:, 0, :], xp.all(roundoff * size <= SCORE_TOL * squares, axis=(1, 2))


@compiled
def _residuals(backend: Backend, problem: Problem, frame: Frame | None, theta: Array) -> Array:
    if frame is None:
        zero = backend.xp.zeros_like
        frame = Frame(zero(theta[1:, :1].mT), zero(theta[:1, :]), problem.constant)
    return backend.gradient(problem.rows, frame, theta).rr
