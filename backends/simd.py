"""Vector instructions for the numba kernels, which LLVM does not find in a plain loop."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
LANES = VECTOR_BYTES // 8
"""float64 values in a vector."""
STRIP = 4
"""Rows of a register block. With three vectors across, its sums fit in 16 registers."""

_WORD = ir.IntType(32)


class _Emitter:
    """The few patterns of LLVM instructions that the intrinsics below are made of."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context, self.builder, self.kinds, self.args = context, builder, signature.args, args

    def vector_of(self, argument: int, lanes: int) -> Any:
        return ir.VectorType(self.context.get_value_type(self.kinds[argument].dtype), lanes)

    def plus(self, index: Any, offset: int) -> Any:
        return self.builder.add(index, index.type(offset))

    def address(self, argument: int, kind: Any, *index: Any) -> Any:
        """Of an entry of a C-contiguous array argument, as a pointer to `kind`."""
        builder = self.builder
        array = self.context.make_array(self.kinds[argument])(
            self.context, builder, self.args[argument]
        )
        place = index[-1]
        if len(index) == 2:
            place = builder.add(builder.mul(index[0], builder.extract_value(array.shape, 1)), place)
        return builder.bitcast(builder.gep(array.data, [place]), kind.as_pointer())

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_WORD, len(lanes))(lanes))

    def spread(self, value: Any, lanes: int) -> Any:
        single = self.builder.insert_element(
            ir.VectorType(value.type, lanes)(None), value, _WORD(0)
        )
        return self.shuffle(single, single, [0] * lanes)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), args
        )


def _generator(emit: Callable[[_Emitter], Any]) -> Callable[..., Any]:
    return lambda *parts: emit(_Emitter(*parts))


def outer_products(strip: int, vectors: int) -> Any:
    """Make `f(tile, count, i, j, out)`, which adds one register block of tileᵀ·tile to `out`.

    The block is `strip` rows from i by `vectors` vectors from j, summed over `count` rows of the
    tile in the tile's precision. `out` is float64.
    """

    def emit(e: _Emitter) -> None:
        builder, (_, count, i, j, _), bits = e.builder, e.args, e.kinds[0].dtype.bitwidth
        lanes = VECTOR_BYTES * 8 // bits
        vector, wide = e.vector_of(0, lanes), e.vector_of(4, lanes)
        sums = {
            (a, b): cgutils.alloca_once_value(builder, vector(None))
            for a in range(strip)
            for b in range(vectors)
        }
        with cgutils.for_range(builder, count) as loop:
            right = [
                builder.load(e.address(0, vector, loop.index, e.plus(j, b * lanes)), align=4)
                for b in range(vectors)
            ]
            for a in range(strip):
                value = builder.load(e.address(0, vector.element, loop.index, e.plus(i, a)))
                left = e.spread(value, lanes)
                for b in range(vectors):
                    terms = left, right[b], builder.load(sums[a, b])
                    builder.store(
                        e.call(f"llvm.fmuladd.v{lanes}f{bits}", vector, *terms), sums[a, b]
                    )
        for (a, b), slot in sums.items():
            target = e.address(4, wide, e.plus(i, a), e.plus(j, b * lanes))
            total = builder.fpext(builder.load(slot), wide)
            builder.store(builder.fadd(builder.load(target, align=8), total), target, align=8)

    def typed(_context: Any, tile: Any, count: Any, i: Any, j: Any, out: Any) -> Any:
        return types.void(tile, types.intp, types.intp, types.intp, out), _generator(emit)

    return intrinsic(typed)


def _store_shifted(e: _Emitter, values: Any, row: Any, column: Any) -> None:
    """tile[row, 1 + column ...] = values − shift[column ...], for arguments (…, shift, tile)."""
    builder, wide, stored = e.builder, e.vector_of(-2, LANES), e.vector_of(-1, LANES)
    shift = builder.load(e.address(-2, wide, column), align=8)
    shifted = builder.fptrunc(builder.fsub(builder.fpext(values, wide), shift), stored)
    builder.store(shifted, e.address(-1, stored, row, e.plus(column, 1)), align=4)


def _emit_shift_row(e: _Emitter) -> None:
    builder, (source, count, row, _, _), given = e.builder, e.args, e.vector_of(0, LANES)
    places = ir.VectorType(count.type, LANES)(list(range(LANES)))
    with cgutils.for_range_slice(builder, count.type(0), count, count.type(LANES)) as (column, _):
        inside = builder.icmp_signed("<", places, e.spread(builder.sub(count, column), LANES))
        address = builder.bitcast(builder.gep(source, [column]), given.as_pointer())
        name = f"llvm.masked.load.v{LANES}f{e.kinds[0].dtype.bitwidth}.p0"
        _store_shifted(e, e.call(name, given, address, _WORD(4), inside, given(None)), row, column)


def _typed_shift_row(
    _context: Any, source: Any, count: Any, row: Any, shift: Any, tile: Any
) -> Any:
    return types.void(source, types.intp, types.intp, shift, tile), _generator(_emit_shift_row)


shift_row = intrinsic(_typed_shift_row)
"""`shift_row(pointer, count, row, shift, tile)` sets tile[row, 1 : 1 + count] to values − shift.

It writes whole vectors, so `shift` and `tile` need a vector's room beyond their ends.
"""


def _emit_shift_columns(e: _Emitter) -> None:
    builder, (source, step, count, row, _, _), given = e.builder, e.args, e.vector_of(0, LANES)
    last, half = e.plus(count, -1), LANES // 2
    with cgutils.for_range_slice(builder, count.type(0), count, count.type(LANES)) as (first, _):
        block = []
        for column in (e.plus(first, lane) for lane in range(LANES)):
            inside = builder.select(builder.icmp_signed("<", column, count), column, last)
            address = cgutils.pointer_add(
                builder, source, builder.mul(inside, step), given.as_pointer()
            )
            block.append(builder.load(address, align=4))
        for _ in range(half.bit_length()):  # interleaving log₂(LANES) times is a transposition
            block = [
                e.shuffle(
                    block[i],
                    block[i + half],
                    [start + n // 2 + n % 2 * LANES for n in range(LANES)],
                )
                for i in range(half)
                for start in (0, half)
            ]
        for lane, values in enumerate(block):
            _store_shifted(e, values, e.plus(row, lane), first)


def _typed_shift_columns(
    _context: Any, source: Any, step: Any, count: Any, row: Any, shift: Any, tile: Any
) -> Any:
    signature = types.void(source, types.intp, types.intp, types.intp, shift, tile)
    return signature, _generator(_emit_shift_columns)


shift_columns = intrinsic(_typed_shift_columns)
"""`shift_row` for LANES rows at once, from columns that are `step` bytes apart."""


def _emit_scale_row(e: _Emitter) -> None:
    builder, (factor, count, row, _) = e.builder, e.args
    stored, wide = e.vector_of(-1, LANES), ir.VectorType(factor.type, LANES)
    absent = builder.fcmp_ordered("==", factor, factor.type(0))
    with cgutils.for_range_slice(builder, count.type(0), count, count.type(LANES)) as (column, _):
        address = e.address(-1, stored, row, column)
        values = builder.fpext(builder.load(address, align=4), wide)
        scaled = builder.fptrunc(builder.fmul(values, e.spread(factor, LANES)), stored)
        builder.store(builder.select(absent, stored(None), scaled), address, align=4)


def _typed_scale_row(_context: Any, factor: Any, count: Any, row: Any, tile: Any) -> Any:
    return types.void(types.float64, types.intp, types.intp, tile), _generator(_emit_scale_row)


scale_row = intrinsic(_typed_scale_row)
"""`scale_row(factor, count, row, tile)`. A factor of zero gives zeros, even from NaN."""


def _typed_pointer(_context: Any, array: Any, offset: Any) -> Any:
    def emit(e: _Emitter) -> Any:
        start = e.address(0, e.context.get_value_type(array.dtype), e.args[1].type(0))
        return cgutils.pointer_add(e.builder, start, e.args[1])

    return types.CPointer(array.dtype)(array, types.intp), _generator(emit)


pointer = intrinsic(_typed_pointer)
"""`pointer(array, bytes)`: that far from the array's first entry, without the cost of a view."""


def _typed_prefetch(_context: Any, array: Any, offset: Any) -> Any:
    def emit(e: _Emitter) -> None:
        address = e.builder.gep(e.address(0, ir.IntType(8), e.args[1].type(0)), [e.args[1]])
        read, second_level, data = _WORD(0), _WORD(2), _WORD(1)
        e.call("llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data)

    return types.void(array, types.intp), _generator(emit)


prefetch = intrinsic(_typed_prefetch)
"""`prefetch(array, bytes)` starts to load that cache line. Beyond the array it is harmless."""
