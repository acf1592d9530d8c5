"""CuPy: large blocks, few launches, and checks on factorisations that fail without a word."""

from typing import Any

import array_api_compat.cupy as xp
import cupy
import numpy as np

from linreg.backends.base import Backend, BackendUnavailableError
from linreg.backends.rows import Rows
from linreg.backends.trees import Array, T


class CupyBackend(Backend):
    on_gpu = True
    block_bytes = 2**27
    batch_bytes = 2**29

    def __init__(self) -> None:
        if not cupy.is_available():
            raise BackendUnavailableError(
                "CuPy is installed but finds no GPU. Check the driver with nvidia-smi, "
                'or use backend="numpy".'
            )
        super().__init__("cupy", xp)

    def to_device(self, array: Any) -> Array:
        if not isinstance(array, cupy.ndarray):
            array = np.asarray(array)
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
        return cupy.asarray(array)

    def to_host(self, array: Array) -> Any:
        return cupy.asnumpy(array)

    def synchronize(self, results: T) -> T:
        cupy.cuda.get_current_stream().synchronize()
        return results

    def free_memory(self) -> int:
        cached = cupy.get_default_memory_pool().free_bytes()
        return int(cupy.cuda.runtime.memGetInfo()[0] + cached)

    def device_name(self) -> str:
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        return str(properties["name"].decode())

    def random_normal(self, seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
        return cupy.random.default_rng(seed).standard_normal(shape, dtype=dtype)

    def inverse_cholesky(self, matrix: Array) -> Array:
        root = self.solve_triangular(cupy.linalg.cholesky(matrix).mT, self.eye(matrix.shape[-1]))
        # A failed factorisation leaves whatever cuSOLVER had reached, which may well be finite.
        ones = self.column_sums(root * (matrix @ root))
        return xp.where(xp.all(xp.abs(ones - 1) < 0.25, axis=-1, keepdims=True), root, xp.nan)

    def solve_triangular(self, upper: Array, right: Array) -> Array:
        from cupyx.scipy.linalg import solve_triangular  # needs cuBLAS just to be imported

        batch = np.broadcast_shapes(upper.shape[:-2], right.shape[:-2])
        upper, right = (xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in (upper, right))
        return solve_triangular(cupy.ascontiguousarray(upper), cupy.ascontiguousarray(right))

    def qr_factor(self, matrix: Array) -> Array:
        return cupy.linalg.qr(matrix, mode="r")

    def gram_chain(self, rows: Rows) -> int:
        return min(rows.n, self.block_rows(rows))

    def scatter_rows(self, values: Array, targets: Array, factors: Array, size: int) -> Array:
        by_row = xp.moveaxis(values, -2, 0)
        total = self.zeros((size, *by_row.shape[1:]))
        for column in range(targets.shape[1]):
            factor = xp.reshape(factors[:, column], (-1,) + (1,) * (values.ndim - 1))
            cupy.add.at(total, targets[:, column], by_row * factor)
        return xp.moveaxis(total, 0, -2)
