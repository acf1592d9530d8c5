"""A call that keeps its float64 inside a caller's `jit`, `vmap` and `grad`.

`jax.enable_x64` covers tracing alone. JAX batches, transposes and lowers a traced program later,
when the context has ended, and those steps then cut float64 products to float32. A sealed call is
one primitive, each of whose rules enters the context again.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

core: Any = jax.extend.core  # JAX gives it no annotations
_sealed = core.Primitive("linreg_call")
_sealed.multiple_results = True
_this_thread = threading.local()


class _Program:
    """A traced function, in a wrapper so that JAX's own passes do not look inside."""

    def __init__(self, jaxpr: Any) -> None:
        self.run, self.types = jax.jit(core.jaxpr_as_fun(jaxpr)), jaxpr.out_avals


_program = functools.lru_cache(maxsize=256)(_Program)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def _inside() -> Iterator[None]:
    before, _this_thread.inside = getattr(_this_thread, "inside", False), True
    try:
        with full_precision():
            yield
    finally:
        _this_thread.inside = before


@functools.cache
def _top_level() -> Any:
    with jax.core.eval_context():
        return core.get_opaque_trace_state()


def under_transformation() -> bool:
    """Whether a caller's `jit`, `vmap` or `grad` is at work, even on concrete arguments."""
    return bool(core.get_opaque_trace_state() != _top_level())


def call(jitted: Any, first: Any, arrays: Sequence[Any], constants: Any) -> Any:
    """`jitted(first, *arrays, **constants)`, where `first` and `constants` are static."""
    if getattr(_this_thread, "inside", False) or not under_transformation():
        with _inside():
            return jitted(first, *arrays, **constants)
    with _inside():
        traced = jitted.trace(first, *arrays, **constants)
        results = _sealed.bind(
            *map(jnp.asarray, jax.tree.leaves(arrays)), program=_program(traced.jaxpr)
        )
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)


@functools.lru_cache(maxsize=256)
def _derived(transform: Callable[..., Any], program: Any, which: Any, types: Any) -> Any:
    return _Program(jax.make_jaxpr(transform(program.run, which))(*types))


def _apply(transform: Callable[..., Any], program: Any, which: Any, arguments: Any) -> Any:
    """Bind a transformed program. The cache spares a repeated `grad` or `vmap` a compilation."""
    with _inside():
        types = tuple(map(jax.typeof, arguments))
        return _sealed.bind(*arguments, program=_derived(transform, program, which, types))


def _run(*arguments: Any, program: Any) -> Any:
    with _inside():
        return program.run(*arguments)


def _lower(context: Any, *arguments: Any, program: Any) -> Any:
    with _inside():
        return mlir.lower_fun(program.run)(context, *arguments)


def _batch(arguments: Any, axes: Any, *, program: Any) -> Any:
    results = _apply(jax.vmap, program, tuple(axes), arguments)
    return results, [0] * len(results)


def _fill(chosen: Sequence[bool], values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    sources = iter(others), iter(values)
    return [next(sources[flag]) for flag in chosen]


def _select(chosen: Sequence[bool], values: Sequence[Any], flag: bool = True) -> list[Any]:
    return [value for value, it in zip(values, chosen, strict=True) if it == flag]


def _is_real(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def _tangents(function: Callable[..., Any], moving: tuple[bool, ...]) -> Callable[..., Any]:
    def tangents(*arguments: Any) -> Any:
        primals, still = arguments[: len(moving)], _select(moving, arguments[: len(moving)], False)

        def partial(*values: Any) -> Any:
            return list(filter(_is_real, function(*_fill(moving, values, still))))

        return jax.jvp(partial, _select(moving, primals), list(arguments[len(moving) :]))[1]

    return tangents


def _differentiate(primals: Any, tangents: Any, *, program: Any) -> Any:
    moving = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    results = _sealed.bind(*primals, program=program)
    changes = _apply(_tangents, program, moving, [*primals, *_select(moving, tangents)])
    real = [_is_real(result) for result in results]
    zeros = [ad.Zero(jax.typeof(r).to_tangent_aval()) for r in _select(real, results, False)]
    return results, _fill(real, changes, zeros)


def _transposed(function: Callable[..., Any], which: Any) -> Callable[..., Any]:
    linear, types = which

    def transposed(*arguments: Any) -> Any:
        count = linear.count(False)

        def partial(*values: Any) -> Any:
            return list(function(*_fill(linear, values, arguments[:count])))

        return jax.linear_transpose(partial, *types)(list(arguments[count:]))

    return transposed


def _transpose(cotangents: Any, *arguments: Any, program: Any) -> Any:
    linear = tuple(map(ad.is_undefined_primal, arguments))
    types = tuple(argument.aval for argument in _select(linear, arguments))
    with _inside():
        known = [*_select(linear, arguments, False), *map(ad.instantiate_zeros, cotangents)]
    results = _apply(_transposed, program, (linear, types), known)
    return _fill(linear, results, [None] * len(linear))


_sealed.def_impl(_run)
_sealed.def_abstract_eval(lambda *_, program: program.types)
mlir.register_lowering(_sealed, _lower)
batching.primitive_batchers[_sealed] = _batch
ad.primitive_jvps[_sealed] = _differentiate
ad.primitive_transposes[_sealed] = _transpose
