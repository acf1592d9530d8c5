"""JAX arrays sharded by rows. Each device reads its own shard, and only the results are shared."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from linreg import backends
from linreg.backends.base import Backend, compiled
from linreg.backends.jax import JaxBackend
from linreg.backends.partitioned import first_invalid_row
from linreg.backends.rows import Frame, Gram, Rows
from linreg.backends.trees import Array, T, add, merge_pairwise, tree_map

# These have no annotations.
_Spec: Any = jax.sharding.PartitionSpec
_reshard: Any = jax.sharding.reshard


def backend_for(X: Array, plain: Backend) -> Backend:
    """The backend that suits the way in which X, of shape (..., n, p), is laid out."""
    layout = _layout(X)
    if layout.mesh.size <= 1 or layout.mesh.manual_axes:
        return plain
    if plain.is_traced(X) and layout.mesh.auto_axes:
        # Here the compiler chooses the layout later. Rows on every device suit one tall problem.
        tall = X.ndim == 2 and X.shape[0] % layout.mesh.size == 0
        return _sharded(layout.mesh, layout.mesh.axis_names, plain) if tall else plain
    axes = (*layout.spec, *[None] * X.ndim)[X.ndim - 2]
    if axes is None:
        return plain
    return _sharded(layout.mesh, (axes,) if isinstance(axes, str) else axes, plain)


def gathered(array: Array) -> Array:
    """On an explicit mesh, a copy on every device, for algorithms that need whole columns."""
    if backends.of(array) is None or not (mesh := _layout(array).mesh).explicit_axes:
        return array
    return _reshard(array, NamedSharding(mesh, _Spec()))


def _layout(array: Array) -> Any:
    """A tracer's type has an abstract mesh, and names only the explicit axes."""
    concrete = isinstance(getattr(array, "sharding", None), NamedSharding)
    return array.sharding if concrete else jax.typeof(array).sharding


class ShardedBackend(JaxBackend):
    def __init__(self, mesh: Any, axes: tuple[str, ...], local: Backend) -> None:
        super().__init__()
        self.mesh, self.axes, self.local = mesh, axes, local
        self.shards = math.prod(mesh.shape[axis] for axis in axes)

    def __repr__(self) -> str:
        return f"<linreg backend jax, over {self.shards} shards>"

    def _by_row(self, array: Array) -> Array:
        """Explicit axes must be told of a change of layout. The compiler sees to the others."""
        explicit = tuple(axis for axis in self.axes if axis in self.mesh.explicit_axes)
        spec = _Spec(*[None] * (array.ndim - 2), explicit)
        return _reshard(array, NamedSharding(self.mesh, spec)) if explicit else array

    def _on_shards(self, function: Callable[..., T], rows: Rows, *arguments: Any) -> T:
        """`function(shard, *arguments)`, whose result must be the same on every device."""
        by_row = _Spec(*[None] * rows.batched, self.axes)
        spread = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=(by_row, *[_Spec()] * len(arguments)),
            out_specs=_Spec(),
            check_vma=False,
        )
        result: T = jax.jit(spread)(tree_map(self._by_row, rows), *arguments)
        return result

    def _merged(self, part: T, merge: Callable[[T, T], T]) -> T:
        if merge is add:
            return lax.psum(part, self.axes)  # type: ignore[no-any-return,no-untyped-call]
        parts = lax.all_gather(part, self.axes)
        each = (tree_map(lambda a, shard=shard: a[shard], parts) for shard in range(self.shards))
        return merge_pairwise(merge, each)  # type: ignore[no-any-return]

    def fold(
        self,
        function: Callable[..., T],
        rows: Rows,
        *arguments: Any,
        merge: Callable[[T, T], T] = add,
        least_rows: int = 1,
    ) -> T:
        def read(shard: Rows, *arguments: Any) -> T:
            return self.local.fold(function, shard, *arguments, merge=merge, least_rows=least_rows)

        if rows.n % self.shards:
            return read(rows, *arguments)  # a slice of the rows, which the compiler lays out
        return self._on_shards(lambda *a: self._merged(read(*a), merge), rows, *arguments)

    def gram(self, rows: Rows, frame: Frame, *, single: bool = False) -> Gram:
        """Always by `fold`, which knows where the rows are."""
        return Backend.gram(self, rows, frame, single=single)

    def anchor(self, rows: Rows) -> tuple[Array, Array]:
        """That of the shard with the heaviest row, or else of the middle one."""

        def choose(shard: Rows) -> tuple[Array, Array]:
            gather = functools.partial(lax.all_gather, axis_name=self.axes, axis=-2, tiled=True)
            x, y = map(gather, self.local.anchor(shard))
            if shard.weights is None:
                middle = slice(self.shards // 2, self.shards // 2 + 1)
                return x[..., middle, :], y[..., middle, :]
            return self.local.anchor(Rows(x, y, gather(self.column_maxima(shard.weights))))

        return self.local.anchor(rows) if rows.n % self.shards else self._on_shards(choose, rows)

    def cross(self, left: Array, right: Array) -> Array:
        if not jax.typeof(right).sharding.mesh.explicit_axes:
            return super().cross(left, right)
        everywhere = NamedSharding(self.mesh, _Spec())
        return jnp.einsum("...ni,...nj->...ij", left, right, out_sharding=everywhere)

    def invalid_rows_start(self, rows: Rows) -> int:
        return first_invalid_row(self, rows)

    def window(self, rows: Rows, start: int, stop: int) -> Rows:
        """The other rows get a weight of zero, since a slice would move rows between devices."""
        place = jnp.arange(rows.n)[:, None]
        inside = self._by_row((place >= start) & (place < stop))
        weights = 1.0 if rows.weights is None else rows.weights
        return rows._replace(weights=jnp.where(inside, weights, 0.0))

    @compiled
    def take_rows(self, rows: Rows, index: Array) -> Rows:
        def take(shard: Rows, index: Array) -> Rows:
            place = index - lax.axis_index(self.axes) * shard.n
            mine = (place >= 0) & (place < shard.n)
            taken = self.local.take_rows(shard, jnp.where(mine, place, 0))
            return self._merged(tree_map(lambda a: jnp.where(mine[:, None], a, 0), taken), add)

        return self._on_shards(take, rows, index)


_sharded = functools.cache(ShardedBackend)
"""A backend is a static argument of compiled programs, so each layout has just one."""
