"""Vector instructions for the numba kernels, which LLVM does not find in a plain loop.

numba calls each function here once, with the types of its arguments, for a signature and the code.
"""

from collections.abc import Callable
from typing import Any, cast

from numba import extending, types
from numba.core import cgutils

from linreg.backends.emitter import DOUBLES, LANES, VECTOR_BYTES, Emitter, generator

TILE_ROWS = 128
STRIP = 4
"""Rows of a register block. With three vectors across, its sums fit in 16 registers."""

_intrinsic = cast("Callable[[Callable[..., Any]], Any]", extending.intrinsic)


@_intrinsic
def pointer(_context: Any, array: Any, offset: Any) -> Any:
    """`offset` bytes from the array's first entry, without the cost of a view."""

    def emit(e: Emitter) -> Any:
        return cgutils.pointer_add(e.builder, e.start(0), e.args[1])

    return types.CPointer(array.dtype)(array, types.intp), generator(emit)


@_intrinsic
def prefetch(_context: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line at `offset` bytes. Beyond the array it is harmless."""

    def emit(e: Emitter) -> None:
        e.prefetch(e.start(0), e.args[1], cache_level=2)

    return types.void(array, types.intp), generator(emit)


@_intrinsic
def fused_multiply_add(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, rounded once."""

    def emit(e: Emitter) -> Any:
        return e.builder.fma(*e.args)

    return types.float64(types.float64, types.float64, types.float64), generator(emit)


# The Gram matrix: fill a tile with shifted rows, then multiply it by itself. A tile is stored as
# (panels, rows, lanes), with one vector of columns to a panel, so that products read it in order.


def _lanes(e: Emitter, argument: int) -> int:
    return int(VECTOR_BYTES * 8 // e.kinds[argument].dtype.bitwidth)


def _in_tile(e: Emitter, argument: int, kind: Any, row: Any, column: Any) -> Any:
    builder, lanes, zero = e.builder, column.type(_lanes(e, argument)), column.type(0)
    place = builder.add(builder.mul(row, lanes), builder.urem(column, lanes))
    return e.address(argument, kind, builder.udiv(column, lanes), zero, place)


def _store(e: Emitter, values: Any, row: Any, column: Any) -> None:
    """Write a float64 vector into the tile, which is the last argument."""
    kind = e.vector_of(-1, LANES)
    e.builder.store(e.builder.fptrunc(values, kind), _in_tile(e, -1, kind, row, column), align=4)


@_intrinsic
def shift_rows(
    _context: Any, source: Any, step: Any, width: Any, count: Any, shift: Any, tile: Any
) -> Any:
    """Begin `count` rows of the tile with `width` values − shift, from rows `step` bytes apart."""

    def emit(e: Emitter) -> None:
        builder, (source, step, width, count, _, _) = e.builder, e.args

        def fill(at: Any, mask: Any) -> None:
            shift = e.load(e.start(4), at, mask)
            with cgutils.for_range(builder, count) as loop:
                row = cgutils.pointer_add(builder, source, builder.mul(loop.index, step))
                _store(e, builder.fsub(e.load(row, at, mask), shift), loop.index, at)

        e.each_vector(width, fill)

    return types.void(source, types.intp, types.intp, types.intp, shift, tile), generator(emit)


def _transposed(e: Emitter, vectors: list[Any]) -> list[Any]:
    half = LANES // 2
    for _ in range(half.bit_length()):  # interleaving log₂(LANES) times is a transposition
        vectors = [
            e.shuffle(low, high, [start + n // 2 + n % 2 * LANES for n in range(LANES)])
            for low, high in zip(vectors[:half], vectors[half:], strict=True)
            for start in (0, half)
        ]
    return vectors


@_intrinsic
def shift_columns(
    _context: Any, source: Any, step: Any, width: Any, count: Any, shift: Any, tile: Any
) -> Any:
    """`shift_rows` from columns that are `step` bytes apart. `count` is a multiple of LANES."""

    def emit(e: Emitter) -> None:
        builder, (source, step, width, count, _, _) = e.builder, e.args
        last, stride = e.plus(width, -1), count.type(LANES)

        def column(index: Any) -> Any:
            inside = builder.select(builder.icmp_signed("<", index, width), index, last)
            return cgutils.pointer_add(builder, source, builder.mul(inside, step))

        def fill(at: Any, mask: Any) -> None:
            shift = e.load(e.start(4), at, mask)
            columns = [column(e.plus(at, lane)) for lane in range(LANES)]
            with cgutils.for_range_slice(builder, count.type(0), count, stride) as (top, _):
                rows = _transposed(e, [e.load(each, top, None) for each in columns])
                for lane, values in enumerate(rows):
                    _store(e, builder.fsub(values, shift), e.plus(top, lane), at)

        e.each_vector(width, fill)

    return types.void(source, types.intp, types.intp, types.intp, shift, tile), generator(emit)


@_intrinsic
def scale_rows(_context: Any, factors: Any, width: Any, count: Any, tile: Any) -> Any:
    """Multiply each of `count` rows of the tile by its factor. Zero gives zeros, even from NaN."""

    def emit(e: Emitter) -> None:
        builder, (_, width, count, _), zero = e.builder, e.args, DOUBLES(None)

        def scale(at: Any, _mask: Any) -> None:
            with cgutils.for_range(builder, count) as loop:
                factor = e.spread(builder.load(builder.gep(e.start(0), [loop.index])), LANES)
                row = _in_tile(e, -1, e.vector_of(-1, 1).element, loop.index, at)
                scaled = builder.fmul(e.load(row, at.type(0), None), factor)
                absent = builder.fcmp_ordered("==", factor, zero)
                _store(e, builder.select(absent, zero, scaled), loop.index, at)

        e.each_vector(width, scale)

    return types.void(factors, types.intp, types.intp, tile), generator(emit)


def outer_products(strip: int, vectors: int) -> Any:
    """Make `f(tile, count, i, j, out, …)`, which adds a register block of tileᵀ·tile to `out`.

    The block is `strip` rows from i by `vectors` vectors from j, summed over `count` rows of the
    tile in the tile's precision. `out` is float64.

    The other arguments prefetch the next tile, `pace` bytes a row, from `done` bytes past `source`
    on. A `gap` of so many bytes follows every TILE_ROWS values.
    """

    def emit(e: Emitter) -> None:
        builder, (_, count, i, j, _, source, done, pace, gap) = e.builder, e.args
        column_bytes = gap.type(TILE_ROWS * e.kinds[5].dtype.bitwidth // 8)
        lanes = _lanes(e, 0)
        vector, wide = e.vector_of(0, lanes), e.vector_of(4, lanes)
        sums = {
            (a, b): cgutils.alloca_once_value(builder, vector(None))
            for a in range(strip)
            for b in range(vectors)
        }
        targets = {(a, b): e.address(4, wide, e.plus(i, a), e.plus(j, b * lanes)) for a, b in sums}
        for target in targets.values():
            e.prefetch(target, i.type(0), cache_level=1)
        with cgutils.for_range(builder, count) as loop:
            reached = builder.add(done, builder.mul(loop.index, pace))
            skipped = builder.mul(builder.udiv(reached, column_bytes), gap)
            e.prefetch(source, builder.add(reached, skipped), cache_level=2)
            right = [
                builder.load(_in_tile(e, 0, vector, loop.index, e.plus(j, b * lanes)), align=4)
                for b in range(vectors)
            ]
            for a in range(strip):
                within = a % min(STRIP, lanes)  # these are in one panel, and so share an address
                first = _in_tile(e, 0, vector.element, loop.index, e.plus(i, a - within))
                left = e.spread(builder.load(builder.gep(first, [i.type(within)])), lanes)
                for b in range(vectors):
                    total = e.multiply_add(left, right[b], builder.load(sums[a, b]))
                    builder.store(total, sums[a, b])
        for (a, b), slot in sums.items():
            target, total = targets[a, b], builder.fpext(builder.load(slot), wide)
            builder.store(builder.fadd(builder.load(target, align=8), total), target, align=8)

    def typed(
        _context: Any, tile: Any, count: Any, i: Any, j: Any, out: Any,
        source: Any, done: Any, pace: Any, gap: Any,
    ) -> Any:  # fmt: skip
        counts = [types.intp] * 3
        return types.void(tile, *counts, out, source, *counts), generator(emit)

    return _intrinsic(typed)


# The gradient: two products with four lines of X, which are its rows or its columns.


def _along_lines(e: Emitter, fetched: slice, body: Callable[[Any, Any, list[Any]], None]) -> None:
    """`body(first, mask, shifted vectors)`, for the arguments of `dots`."""
    builder, (_, places, shift, ahead) = e.builder, e.args[:4]
    places = cgutils.unpack_tuple(builder, places)
    lines = [cgutils.pointer_add(builder, e.start(0), place) for place in places]
    own = cgutils.unpack_tuple(builder, shift) if isinstance(e.kinds[2], types.UniTuple) else []

    def visit(at: Any, mask: Any) -> None:
        for line in lines[fetched]:
            e.prefetch(builder.gep(line, [at]), ahead, cache_level=1)
        shifts = [e.spread(each, LANES) for each in own] or [e.load(e.start(2), at, mask)] * 4
        pairs = zip(lines, shifts, strict=True)
        body(at, mask, [builder.fsub(e.load(line, at, mask), shift) for line, shift in pairs])

    e.each_vector(e.length(4), visit)


@_intrinsic
def dots(_context: Any, X: Any, lines: Any, shift: Any, ahead: Any, values: Any) -> Any:
    """(line − shift)·values for each line. Where a value is zero, a line may hold anything.

    `lines` says at which bytes they start. `shift` is an array along them, or a number for each.
    What lies `ahead` bytes further on is prefetched, half of it here and half in `add_multiples`,
    so that the memory is never idle.
    """

    def emit(e: Emitter) -> Any:
        builder, zero = e.builder, DOUBLES(None)
        sums = [cgutils.alloca_once_value(builder, zero) for _ in range(4)]

        def add(at: Any, mask: Any, vectors: list[Any]) -> None:
            values = e.load(e.start(4), at, mask)
            counts = builder.fcmp_unordered("!=", values, zero)
            for vector, slot in zip(vectors, sums, strict=True):
                old = builder.load(slot)
                builder.store(
                    builder.select(counts, e.multiply_add(vector, values, old), old), slot
                )

        _along_lines(e, slice(0, 2), add)
        return cgutils.pack_array(builder, [e.total(builder.load(slot)) for slot in sums])

    return types.UniTuple(types.float64, 4)(X, lines, shift, types.intp, values), generator(emit)


@_intrinsic
def add_multiples(
    _context: Any, X: Any, lines: Any, shift: Any, ahead: Any, values: Any, factors: Any
) -> Any:
    """values += Σ factor · (line − shift), for the arguments of `dots`."""

    def emit(e: Emitter) -> None:
        factors = [e.spread(each, LANES) for each in cgutils.unpack_tuple(e.builder, e.args[5])]

        def add(at: Any, mask: Any, vectors: list[Any]) -> None:
            total = e.load(e.start(4), at, mask)
            for vector, factor in zip(vectors, factors, strict=True):
                total = e.multiply_add(vector, factor, total)
            e.store(total, e.start(4), at, mask)

        _along_lines(e, slice(2, 4), add)

    return types.void(X, lines, shift, types.intp, values, factors), generator(emit)
