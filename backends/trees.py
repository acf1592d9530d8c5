"""Nested tuples of arrays, which is how records travel through loops, folds and `jit`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any
"""An array of any supported framework. They share no nominal type."""

T = TypeVar("T")


def tree_map(function: Callable[..., Any], tree: T, *others: Any) -> T:
    """Apply `function` to corresponding leaves. None is an empty branch."""
    if tree is None:
        return tree
    if not isinstance(tree, tuple):
        return function(tree, *others)  # type: ignore[no-any-return]
    mapped = [tree_map(function, *branches) for branches in zip(tree, *others, strict=True)]
    return tree._make(mapped) if hasattr(tree, "_make") else tuple(mapped)  # type: ignore[return-value]


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for branch in tree:
            yield from leaves(branch)
    elif tree is not None:
        yield tree


def add(first: T, second: T) -> T:
    return tree_map(lambda a, b: a + b, first, second)


def member_count(tree: Any) -> int:
    """The length of the batch axis, which leads every array of a batched tree."""
    return max(int(leaf.shape[0]) for leaf in leaves(tree) if getattr(leaf, "ndim", 0))


def batched(tree: T) -> T:
    """Give each matrix a batch axis, if it has none."""
    return tree_map(lambda a: a[None, ...] if getattr(a, "ndim", 0) == 2 else a, tree)


def map_unshared(function: Callable[[Array], Array], tree: T) -> T:
    """Apply `function` to the arrays of a batched tree that differ between members."""

    def visit(leaf: Any) -> Any:
        return function(leaf) if getattr(leaf, "ndim", 0) and leaf.shape[0] != 1 else leaf

    return tree_map(visit, tree)


def merge_pairwise(merge: Callable[[T, T], T], parts: Iterable[T]) -> T:
    """Merge as a balanced tree, so that rounding error and memory grow with log(parts)."""
    pending: list[T] = []
    for count, part in enumerate(parts, start=1):
        pending.append(part)
        while count % 2 == 0:
            count //= 2
            pending[-2:] = [merge(*pending[-2:])]
    while len(pending) > 1:
        pending[-2:] = [merge(*pending[-2:])]
    return pending[0]
