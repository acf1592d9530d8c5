"""Arithmetic with about 106 bits, on pairs of float64 arrays.

A matrix product cuts both operands into slices so short that BLAS multiplies them without any
rounding (the scheme of Ozaki, Ogita, Oishi and Rump). Slices come from rounding to a grid, which
survives a compiler's fused multiply-adds as Dekker's splitting does not.
"""

import functools
from typing import NamedTuple

from linreg.backends import Array, Backend
from linreg.problem import TINY

_SLICES = 3


class Pair(NamedTuple):
    """The unevaluated sum high + low."""

    high: Array
    low: Array


def power_of_two(backend: Backend, size: Array) -> Array:
    """The power of two in (size, 2·size], for sizes not near the ends of float64's range."""
    xp = backend.xp
    size = xp.minimum(xp.maximum(size, TINY), 1 / TINY)
    return (xp.nextafter(size, 2 * size) - size) * 2.0**53


def two_sum(a: Array, b: Array) -> Pair:
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def add(a: Pair, b: Pair) -> Pair:
    high, low = two_sum(a.high, b.high)
    return two_sum(high, low + (a.low + b.low))


def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, Pair(-b.high, -b.low))


def _total(exact_terms: list[Array], rest: Array) -> Pair:
    def include(partial: Pair, term: Array) -> Pair:
        high, low = two_sum(partial.high, term)
        return Pair(high, partial.low + low)

    return two_sum(*functools.reduce(include, exact_terms[1:], Pair(exact_terms[0], rest)))


def scale(backend: Backend, factor: Array, values: Pair) -> Pair:
    """factor · values, entry by entry."""

    def halves(array: Array) -> tuple[Array, Array]:
        grid = power_of_two(backend, backend.xp.abs(array)) * 2.0**-26
        head = backend.xp.round(array / grid) * grid
        return head, array - head

    (a, a_tail), (b, b_tail) = halves(factor), halves(values.high)
    return _total([a * b, a * b_tail, a_tail * b], a_tail * b_tail + factor * values.low)


class Sliced(NamedTuple):
    """A matrix as a sum of short slices, and what is left after each number of them."""

    slices: tuple[Array, ...]
    rests: tuple[Array, ...]
    low: Array

    def transposed(self) -> "Sliced":
        slices, rests = (tuple(part.mT for part in parts) for parts in self[:2])
        return Sliced(slices, rests, self.low.mT)


def cut(backend: Backend, values: Pair, terms: int, axis: int | tuple[int, int]) -> Sliced:
    """Slice for a product that sums `terms` terms, on a grid that is constant along `axis`."""
    xp = backend.xp
    bits = (53 - (terms - 1).bit_length()) // 2
    largest = xp.max(xp.abs(values.high), axis=axis, keepdims=True)
    grid = power_of_two(backend, xp.maximum(largest, 1e-250))
    slices, rests = [], [values.high]
    for _ in range(_SLICES):
        grid = grid * 2.0**-bits
        slices.append(xp.round(rests[-1] * (1 / grid)) * grid)
        rests.append(rests[-1] - slices[-1])
    return Sliced(tuple(slices), tuple(rests), values.low)


def multiply(backend: Backend, left: Sliced, right: Pair, terms: int) -> Pair:
    """left @ right, where `left` was cut for this many terms."""
    other, width = cut(backend, right, terms, axis=-2), right.high.shape[-1]
    exact, rest = [], (left.rests[-1] + left.low) @ right.high
    for level, part in enumerate(left.slices):
        count = _SLICES - level
        operands = [*other.slices[:count], other.rests[count] + other.low]
        products = part @ backend.xp.concat(operands, axis=-1)
        exact += [products[..., i * width : (i + 1) * width] for i in range(count)]
        rest = rest + products[..., count * width :]
    return _total(exact, rest)


def product(backend: Backend, left: Pair, right: Pair) -> Pair:
    terms = left.high.shape[-1]
    return multiply(backend, cut(backend, left, terms, axis=-1), right, terms)


def exactly(backend: Backend, values: Array) -> Pair:
    return Pair(values, backend.xp.zeros_like(values))
