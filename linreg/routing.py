"""The cost model behind solver="auto", and the memory that a direct solve needs."""

import math

from linreg import memory
from linreg.inputs import Data, Shape

LARGEST_ORDER = 10_000
"""The largest min(rows, features) that is factored: the work is cubic in it, the memory square."""
_SPARSE_FLOPS = 200
"""A stored entry's share of one CG step takes as long as about this many flops of dense algebra."""
_FEWEST_STEPS = 200


def iteration_budget(data: Data) -> float:
    """How many CG steps to try before factoring: 0 to factor at once, infinity never to factor."""
    n, p = data.X.shape[-2:]
    if min(n, p) > LARGEST_ORDER or (data.backend.is_sparse and p >= n):
        return math.inf
    if not data.backend.is_sparse:
        return 0
    steps = 2 * p**3 // (_SPARSE_FLOPS * data.Y.shape[-1] * (data.X.nnz + n + p))
    return int(steps) if steps >= _FEWEST_STEPS else 0


def require_direct_memory(data: Data, batch: Shape) -> None:
    backend, (n, p), k = data.backend, data.X.shape[-2:], data.Y.shape[-1]
    members = math.prod(batch)
    at_once = members if backend.is_traced(data.X) else 1
    needed = 8 * (at_once * (8 * min(n, p) + 4 * k) + 2 * members * k) * p
    if needed > memory.UNCHECKED:
        memory.require(
            backend,
            needed,
            f"A direct solve with {n:,} rows and {p:,} features",
            'Use solver="cg", which forms no matrix, or solve fewer problems in one call.',
        )
