"""JAX: compiled passes and loops, in true float64 whatever the caller's flags say."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from linreg.backends import jax_sealed, jax_tiny, threads
from linreg.backends.base import Backend
from linreg.backends.buffers import aligned_zeros
from linreg.backends.device import Function
from linreg.backends.rows import Frame, Gram, Rows
from linreg.backends.trees import Array, T, add, leaves, map_unshared, member_count, tree_map

_LARGE = 2**16


@functools.cache
def _jitted(function: Callable[..., T], constants: tuple[str, ...]) -> Callable[..., T]:
    return jax.jit(function, static_argnums=0, static_argnames=constants)


@jax.custom_batching.custom_vmap
def _any_member(mask: Array) -> Array:
    """`any`, over a caller's `vmap` too. A batched predicate makes `cond` run both branches."""
    return jnp.any(mask)


_any_member.def_vmap(lambda _size, _batched, mask: (_any_member(mask), False))


def _is_sharded(array: Array) -> bool:
    return len(array.sharding.device_set) > 1


def _view(array: Array, index: Any) -> Array:
    """`array[index]` on the CPU. Where it starts on a cache line, it shares the memory."""
    place = array.sharding if array.committed else None
    with jax.enable_x64(True):
        return jax.device_put(np.asarray(array)[index], place, may_alias=True)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(parts: list[Any], overlap: int) -> Any:
    return tree_map(lambda *arrays: jnp.concat([*arrays[:-1], arrays[-1][overlap:]]), *parts)


def _cholesky_root(matrix: Array) -> Array:
    return _solve_upper(jnp.linalg.cholesky(matrix).mT, jnp.eye(len(matrix), dtype=matrix.dtype))


def _solve_upper(upper: Array, right: Array) -> Array:
    return lax.linalg.triangular_solve(upper, right, left_side=True)


class JaxBackend(Backend):
    def __init__(self) -> None:
        super().__init__("jax", jnp)
        self.on_gpu = jax.default_backend() != "cpu"
        self.block_bytes = 2**27 if self.on_gpu else 2**21
        self.batch_bytes = 2**29 if self.on_gpu else 2**19

    def to_device(self, array: Any) -> Array:
        if not isinstance(array, jax.Array):
            array = np.asarray(array)
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
            if array.size >= _LARGE and array.dtype.kind == "f" and self._shares_memory():
                # JAX takes over an aligned buffer, and its own copy is several times slower.
                given, array = array, aligned_zeros(array.shape, array.dtype)
                array[...] = given
                with jax.enable_x64(True):
                    return jax.device_put(array, may_alias=True)
        with jax.enable_x64(True):
            return jnp.asarray(array)

    def _shares_memory(self) -> bool:
        """Whether an array can be a view of the host's memory, and not a part of a program."""
        return not self.on_gpu and not jax_sealed.under_transformation()

    def to_host(self, array: Array) -> Any:
        return np.asarray(array)

    def read(self, values: Sequence[Any]) -> list[float]:
        return [np.asarray(value).item() for value in jax.device_get(list(values))]

    def synchronize(self, results: T) -> T:
        jax.block_until_ready(results)  # type: ignore[no-untyped-call]
        return results

    def numerics(self) -> contextlib.AbstractContextManager[Any]:
        return jax_sealed.full_precision()

    def small_algebra(self) -> contextlib.AbstractContextManager[Any]:
        # On the CPU, JAX factors with SciPy's LAPACK.
        return contextlib.nullcontext() if self.on_gpu else threads.serial_blas()

    def is_traced(self, tree: Any) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves(tree))

    def free_memory(self) -> int:
        if not self.on_gpu:
            return super().free_memory()
        usage = jax.devices()[0].memory_stats()
        return int(usage["bytes_limit"] - usage["bytes_in_use"])

    def device_name(self) -> str:
        return str(jax.devices()[0].device_kind)

    def random_normal(self, seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
        with self.numerics():
            return jax.random.normal(jax.random.key(seed), shape, dtype)

    def jit(self, function: Function) -> Function:
        return jax.jit(function)  # type: ignore[return-value]

    def call(self, function: Callable[..., T], arrays: Sequence[Any], constants: Any) -> T:
        return jax_sealed.call(_jitted(function, tuple(constants)), self, arrays, constants)  # type: ignore[no-any-return]

    def while_loop(self, proceed: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
        return lax.while_loop(proceed, body, _settled(body, state))

    def repeat(self, count: Any, body: Callable[[Any, T], T], state: T) -> T:
        state = _settled(functools.partial(body, jnp.zeros((), int)), state)
        return lax.fori_loop(0, count, body, state)  # type: ignore[no-any-return]

    def cond(self, predicate: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        if self.is_traced(predicate):
            return lax.cond(predicate, if_true, if_false)  # type: ignore[no-any-return]
        return super().cond(predicate, if_true, if_false)

    def map_members(self, function: Callable[..., T], arguments: Any, size: int) -> T:
        """Parts have one shape, and so one compiled program: the last overlaps the one before."""
        count, size = member_count(arguments), size - size % 16 or max(1, size)
        arrays = [leaf for leaf in leaves(arguments) if isinstance(leaf, jax.Array)]
        if count <= 2 * size or jax_sealed.under_transformation() or any(map(_is_sharded, arrays)):
            return function(*arguments)

        def run(first: int) -> T:
            def part(array: Array) -> Array:
                if self.on_gpu or not isinstance(array, jax.Array):
                    return lax.dynamic_slice_in_dim(array, first, size)
                return _view(array, slice(first, first + size))

            return function(*map_unshared(part, arguments))

        parts = [run(min(first, count - size)) for first in range(0, count, size)]
        return _concatenate(parts, -count % size)  # type: ignore[no-any-return]

    def revise(self, needed: Array, current: T, function: Callable[..., T], *arguments: Any) -> T:
        """All members are computed if any is needed, since a subset's shape would recompile."""

        def revised() -> T:
            return tree_map(functools.partial(jnp.where, needed), function(*arguments), current)

        def unchanged() -> T:
            return tree_map(lambda old: jnp.where(needed, old, old), current)

        if self.is_traced(needed):
            return self.cond(_any_member(needed), revised, unchanged)
        return revised() if np.asarray(needed).any() else current

    def detach(self, tree: T) -> T:
        return tree_map(lambda a: lax.stop_gradient(a) if self.is_traced(a) else a, tree)

    def fixed_point(self, correction: Callable[[Array], Array], point: Array) -> Array:
        def solve(jacobian: Callable[[Array], Array], change: Array) -> Array:
            return lax.custom_linear_solve(jacobian, change, lambda _, b: -b, lambda _, b: -b)

        return lax.custom_root(correction, point, lambda _, start: start, solve)

    def put(self, buffer: Array, index: Any, value: Array) -> Array:
        return buffer.at[index].set(value)

    def any_of(self, mask: Array) -> bool:
        return bool(np.asarray(mask).any())

    def as_column(self, values: Array) -> Array:
        if values.size < _LARGE or not self._shares_memory() or _is_sharded(values):
            return super().as_column(values)
        return _view(values, (..., None))  # outside a program, a reshape would copy

    def column_sums(self, matrix: Array) -> Array:
        if jax_tiny.has_few_rows(matrix):
            return jax_tiny.over_rows(jnp.add, matrix)
        return super().column_sums(matrix)

    def column_maxima(self, matrix: Array) -> Array:
        if jax_tiny.has_few_rows(matrix):
            return jax_tiny.over_rows(jnp.maximum, matrix)
        return super().column_maxima(matrix)

    def matmul(self, left: Array, right: Array) -> Array:
        return jax_tiny.matmul(left, right) if jax_tiny.has_few_rows(left.mT) else left @ right

    def cross(self, left: Array, right: Array) -> Array:
        return jnp.einsum("...ni,...nj->...ij", left, right)

    def each_matrix(self, function: Callable[..., T], *matrices: Array) -> T:
        """On the CPU LAPACK gets one matrix at a time, under a caller's `vmap` too.

        A batched call waits for XLA's thread pool from inside it, so two at once can deadlock.
        """

        def single(*matrices: Array) -> T:  # JAX would pass on the defaults of `function` as arrays
            return function(*matrices)

        mapped: Callable[..., T] = single
        if not self.on_gpu:
            mapped = jax.custom_batching.sequential_vmap(single)  # type: ignore[no-untyped-call]
        for _ in matrices[0].shape[:-2]:
            mapped = jax.vmap(mapped)
        return mapped(*matrices)

    def inverse_cholesky(self, matrix: Array) -> Array:
        if matrix.ndim == 3 and matrix.shape[-1] <= jax_tiny.ORDER:
            return super().inverse_cholesky(matrix)
        return self.each_matrix(_cholesky_root, matrix)

    def solve_triangular(self, upper: Array, right: Array) -> Array:
        batch = jnp.broadcast_shapes(upper.shape[:-2], right.shape[:-2])
        upper, right = (jnp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in (upper, right))
        return self.each_matrix(_solve_upper, upper, right)

    def qr_factor(self, matrix: Array) -> Array:
        return self.each_matrix(functools.partial(jnp.linalg.qr, mode="r"), matrix)

    def fold(
        self,
        function: Callable[..., T],
        rows: Rows,
        *arguments: Any,
        merge: Callable[[T, T], T] = add,
        least_rows: int = 1,
    ) -> T:
        members = member_count((rows, arguments)) if rows.batched else 1
        height = max(
            self.block_rows(rows) * min(members, 8) // members,
            min(4 * rows.width, 2048),
            least_rows,
        )
        return _fold(lambda block: function(self, block, *arguments), rows, height, merge)

    def gram(self, rows: Rows, frame: Frame, *, single: bool = False) -> Gram:
        if self.on_gpu or not jax_tiny.suits_gram(rows, frame):
            return super().gram(rows, frame, single=single)
        sums = functools.partial(jax_tiny.block_sums, self, frame)
        return jax_tiny.as_gram(self, frame, _fold(sums, rows, jax_tiny.block_height(rows), add))

    def apply(self, X: Array, coef: Array) -> Array:
        return X.astype(coef.dtype) @ coef

    def gram_chain(self, rows: Rows) -> int:
        return min(rows.n, self.block_rows(rows)) if self.on_gpu else super().gram_chain(rows)

    def scatter_rows(self, values: Array, targets: Array, factors: Array, size: int) -> Array:
        total = self.zeros((*values.shape[:-2], size, values.shape[-1]))
        for column in range(targets.shape[1]):
            total = total.at[..., targets[:, column], :].add(values * factors[:, column, None])
        return total


def _fold(function: Callable[[Rows], T], rows: Rows, height: int, merge: Callable[[T, T], T]) -> T:
    count = (rows.n - 1) // height
    if count == 0:
        return function(rows)
    # The odd rows go first, since dynamic_slice would move an overrunning window back.
    odd = rows.n - count * height

    def step(index: Array, total: T) -> T:
        start = odd + index * height
        block = tree_map(lambda a: lax.dynamic_slice_in_dim(a, start, height, a.ndim - 2), rows)
        return merge(total, function(block))

    return lax.fori_loop(0, count, step, function(rows.between(0, odd)))  # type: ignore[no-any-return]


def _settled(body: Callable[[T], T], state: T) -> T:
    """`state` in the shapes that `body` broadcasts it to, which a compiled loop must start with."""
    for _ in range(sum(1 for _ in leaves(state))):
        after = jax.eval_shape(body, state)
        if all(jnp.shape(a) == b.shape for a, b in zip(leaves(state), leaves(after), strict=True)):
            break
        state = tree_map(lambda leaf, like: jnp.broadcast_to(leaf, like.shape), state, after)
    return state
