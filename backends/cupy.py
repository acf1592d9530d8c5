"""CuPy: large blocks, few launches, and checks on factorisations that fail without a word."""

import contextlib
from collections.abc import Iterator
from typing import Any

import array_api_compat.cupy as xp
import cupy
import numpy as np

from linreg.backends.base import Backend
from linreg.backends.device import BackendUnavailableError
from linreg.backends.rows import Rows
from linreg.backends.trees import Array, T


class CupyBackend(Backend):
    on_gpu = True
    block_bytes = 2**27
    batch_bytes = 2**29

    def __init__(self, gpu: int | None = None) -> None:
        """Computes on the GPU of this number, or else on whichever is current at each call."""
        if not cupy.is_available():
            raise BackendUnavailableError(
                "CuPy is installed but finds no GPU. Check the driver with nvidia-smi, "
                'or use backend="numpy".'
            )
        super().__init__("cupy", xp)
        self.gpu = gpu
        self._siblings: dict[int, CupyBackend] = {}

    def beside(self, array: Array) -> "CupyBackend":
        gpu = array.device.id
        if gpu == cupy.cuda.Device(self.gpu).id:
            return self
        return self._siblings.setdefault(gpu, type(self)(gpu))

    @contextlib.contextmanager
    def numerics(self) -> Iterator[None]:
        # CuPy allocates and launches on the current device, wherever the operands are.
        with cupy.cuda.Device(self.gpu), super().numerics():
            yield

    def to_device(self, array: Any) -> Array:
        with self.numerics():
            if isinstance(array, cupy.ndarray):
                return cupy.asarray(array)
            host = np.asarray(array)
            if host.flags.f_contiguous and not host.flags.c_contiguous:
                return self.to_device(host.T).T
            target = cupy.empty(host.shape, host.dtype.newbyteorder("="))
            self._upload(host, target)
            return target

    def _upload(self, host: Any, target: Array) -> None:
        """In blocks, since `cupy.asarray` stages a whole array in pinned memory and keeps that."""
        if host.nbytes <= self.block_bytes:
            target.set(np.asarray(host, target.dtype, order="C"))
        elif len(host) == 1:
            self._upload(host[0], target[0])
        else:
            height = max(1, self.block_bytes * len(host) // host.nbytes)
            for top in range(0, len(host), height):
                self._upload(host[top : top + height], target[top : top + height])

    def to_host(self, array: Array) -> Any:
        return cupy.asnumpy(array)

    def synchronize(self, results: T) -> T:
        with self.numerics():
            cupy.cuda.get_current_stream().synchronize()
        return results

    def free_memory(self) -> int:
        with self.numerics():
            pool = cupy.get_default_memory_pool()
            free = int(cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes())
            limit = pool.get_limit()  # zero unless the user has set one
            return min(free, int(limit - pool.used_bytes())) if limit else free

    def device_name(self) -> str:
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device(self.gpu).id)
        return str(properties["name"].decode())

    def random_normal(self, seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
        with self.numerics():
            return cupy.random.default_rng(seed).standard_normal(shape, dtype=dtype)

    def inverse_cholesky(self, matrix: Array) -> Array:
        identity = self.eye(matrix.shape[-1])
        root = self.solve_triangular(cupy.linalg.cholesky(matrix).mT, identity)
        # A failed factorisation leaves whatever cuSOLVER had reached, which may well be finite.
        # By Gershgorin's theorem, only a positive definite matrix can pass this check.
        misfit = self.column_sums(xp.abs(root.mT @ (matrix @ root) - identity))
        return xp.where(xp.all(misfit < 0.75, axis=-1, keepdims=True), root, xp.nan)

    def solve_triangular(self, upper: Array, right: Array) -> Array:
        from cupyx.scipy.linalg import solve_triangular  # needs cuBLAS just to be imported

        batch = np.broadcast_shapes(upper.shape[:-2], right.shape[:-2])
        upper, right = (xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in (upper, right))
        return solve_triangular(upper, right)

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
