"""Vector instructions for the numba kernels, which LLVM does not find in a plain loop."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
STRIP = 4
"""Rows of a register block. With three vectors across, its sums fit in 16 registers."""


def outer_products(vectors: int) -> Any:
    """Make `f(tile, count, i, j, out)`, which adds one register block of tileᵀ·tile to `out`.

    The block is STRIP rows from i by `vectors` vectors from j, summed over `count` rows of the
    tile in the tile's precision. `out` is float64.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tile_type, out_type = signature.args[0], signature.args[4]
        tile = context.make_array(tile_type)(context, builder, args[0])
        out = context.make_array(out_type)(context, builder, args[4])
        count, i, j = args[1:4]
        bits = tile_type.dtype.bitwidth
        lanes = VECTOR_BYTES * 8 // bits
        vector = ir.VectorType(context.get_value_type(tile_type.dtype), lanes)
        wide_vector = ir.VectorType(ir.DoubleType(), lanes)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f{bits}"
        )
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

        def plus(index: Any, offset: int) -> Any:
            return builder.add(index, index.type(offset))

        def address(array: Any, row: Any, column: Any, kind: Any) -> Any:
            width = builder.extract_value(array.shape, 1)
            element = builder.gep(array.data, [builder.add(builder.mul(row, width), column)])
            return builder.bitcast(element, kind.as_pointer())

        sums = {
            (a, b): cgutils.alloca_once_value(builder, vector(None))
            for a in range(STRIP)
            for b in range(vectors)
        }
        with cgutils.for_range(builder, count) as loop:
            right = [
                builder.load(address(tile, loop.index, plus(j, b * lanes), vector), align=4)
                for b in range(vectors)
            ]
            for a in range(STRIP):
                value = builder.load(address(tile, loop.index, plus(i, a), vector.element))
                single = builder.insert_element(vector(None), value, ir.IntType(32)(0))
                left = builder.shuffle_vector(single, single, first_lane)
                for b in range(vectors):
                    total = builder.call(multiply_add, [left, right[b], builder.load(sums[a, b])])
                    builder.store(total, sums[a, b])
        for (a, b), slot in sums.items():
            target = address(out, plus(i, a), plus(j, b * lanes), wide_vector)
            total = builder.fpext(builder.load(slot), wide_vector)
            builder.store(builder.fadd(builder.load(target, align=8), total), target, align=8)

    def typed(_context: Any, tile: Any, count: Any, i: Any, j: Any, out: Any) -> Any:
        return types.void(tile, types.intp, types.intp, types.intp, out), generate

    return intrinsic(typed)


def _typed_prefetch(_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, second_level, data = word(0), word(2), word(1)
        builder.call(function, [builder.inttoptr(args[0], pointer), read, second_level, data])

    return types.void(types.intp), generate


prefetch = intrinsic(_typed_prefetch)
"""Start loading the cache line at an address. An address outside any array is harmless."""
