"""Patterns of LLVM vector instructions, from which `simd.py` builds numba intrinsics."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
LANES = VECTOR_BYTES // 8
"""float64 values in a vector."""
DOUBLES = ir.VectorType(ir.DoubleType(), LANES)

_WORD = ir.IntType(32)


def generator(emit: Callable[["Emitter"], Any]) -> Callable[..., Any]:
    """`emit` in the form that an intrinsic returns beside its signature."""
    return lambda *parts: emit(Emitter(*parts))


class Emitter:
    """Writes the body of one intrinsic. An array is named by its place among the arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context, self.builder, self.kinds, self.args = context, builder, signature.args, args

    def vector_of(self, argument: int, lanes: int) -> Any:
        return ir.VectorType(self.context.get_value_type(self.kinds[argument].dtype), lanes)

    def plus(self, index: Any, offset: int) -> Any:
        return self.builder.add(index, index.type(offset))

    def _array(self, argument: int) -> Any:
        kind, value = self.kinds[argument], self.args[argument]
        return self.context.make_array(kind)(self.context, self.builder, value)

    def start(self, argument: int) -> Any:
        """A pointer to the first entry of an array argument."""
        return self._array(argument).data

    def length(self, argument: int) -> Any:
        return self._array(argument).nitems

    def address(self, argument: int, kind: Any, *index: Any) -> Any:
        """Of an entry of a C-contiguous array argument, as a pointer to `kind`."""
        builder, array, place = self.builder, self._array(argument), index[0]
        for axis, along in enumerate(index[1:], 1):
            place = builder.add(builder.mul(place, builder.extract_value(array.shape, axis)), along)
        return builder.bitcast(builder.gep(array.data, [place]), kind.as_pointer())

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_WORD, len(lanes))(lanes))

    def spread(self, value: Any, lanes: int) -> Any:
        single = self.builder.insert_element(
            ir.VectorType(value.type, lanes)(None), value, _WORD(0)
        )
        return self.shuffle(single, single, [0] * lanes)

    def each_vector(self, count: Any, body: Callable[[Any, Any], None]) -> None:
        """`body(first, mask)` for every LANES of `count` values. Only an odd end has a mask."""
        builder, number = self.builder, count.type
        whole = builder.and_(count, number(-LANES))
        with cgutils.for_range_slice(builder, number(0), whole, number(LANES)) as (first, _):
            body(first, None)
        with builder.if_then(builder.icmp_signed("<", whole, count)):
            places = ir.VectorType(number, LANES)(list(range(LANES)))
            left = self.spread(builder.sub(count, whole), LANES)
            body(whole, builder.icmp_signed("<", places, left))

    def load(self, start: Any, first: Any, mask: Any) -> Any:
        """A float64 vector from `first` entries past a pointer, with zeros outside the mask."""
        builder, kind = self.builder, ir.VectorType(start.type.pointee, LANES)
        address = builder.bitcast(builder.gep(start, [first]), kind.as_pointer())
        if mask is None:
            return builder.fpext(builder.load(address, align=4), DOUBLES)
        name = f"llvm.masked.load.v{LANES}{kind.element.intrinsic_name}.p0"
        return builder.fpext(self.call(name, kind, address, _WORD(4), mask, kind(None)), DOUBLES)

    def store(self, values: Any, start: Any, first: Any, mask: Any) -> None:
        address = self.builder.bitcast(self.builder.gep(start, [first]), DOUBLES.as_pointer())
        if mask is None:
            self.builder.store(values, address, align=8)
        else:
            name = f"llvm.masked.store.v{LANES}f64.p0"
            self.call(name, ir.VoidType(), values, address, _WORD(8), mask)

    def total(self, vector: Any) -> Any:
        while (half := vector.type.count // 2) > 0:
            low, high = (self.shuffle(vector, vector, [*range(at, at + half)]) for at in (0, half))
            vector = self.builder.fadd(low, high)
        return self.builder.extract_element(vector, _WORD(0))

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        name = f"llvm.fmuladd.v{total.type.count}{total.type.element.intrinsic_name}"
        return self.call(name, total.type, left, right, total)

    def prefetch(self, start: Any, offset: Any, *, cache_level: int) -> None:
        address = cgutils.pointer_add(self.builder, start, offset, ir.IntType(8).as_pointer())
        read, locality, data = _WORD(0), _WORD(4 - cache_level), _WORD(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, read, locality, data)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), args
        )
