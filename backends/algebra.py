"""The second layer of a backend: operations on small matrices, and on batches of them."""

import functools
from collections.abc import Callable, Sequence

from linreg.backends.device import Device
from linreg.backends.trees import Array, T


class Algebra(Device):
    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def double(self, array: Array) -> Array:
        return self.xp.astype(array, self.xp.float64, copy=False)

    def number(self, array: Array) -> Array:
        """`array`, for arithmetic alone: a (1, 1) may become a scalar, where those are quicker."""
        return array

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        """`xp.where`, but a `number` stays one."""
        return self.xp.where(condition, chosen, otherwise)

    def eye(self, rows: int, columns: int | None = None) -> Array:
        return self.xp.eye(rows, columns or rows, dtype=self.xp.float64, device=self.device)

    def arange(self, count: int) -> Array:
        return self.xp.arange(count, device=self.device)

    def join(self, parts: Sequence[Array], axis: int) -> Array:
        """Concatenate matrices, of which some may be shared by a batch."""
        xp = self.xp
        if parts[0].ndim == 3:
            count = max(part.shape[0] for part in parts)
            parts = [xp.broadcast_to(part, (count, *part.shape[1:])) for part in parts]
        return xp.concat(parts, axis=axis)

    def diagonal(self, matrix: Array) -> Array:
        """The diagonal, as a column."""
        return self.xp.linalg.diagonal(matrix)[..., None]

    def as_column(self, values: Array) -> Array:
        return values[..., None]

    def column_sums(self, matrix: Array) -> Array:
        return self.xp.sum(matrix, axis=-2, keepdims=True)

    def column_maxima(self, matrix: Array) -> Array:
        return self.xp.max(matrix, axis=-2, keepdims=True)

    def column_squares(self, matrix: Array) -> Array:
        return self.column_sums(matrix * matrix)

    def inner(self, first: Array, second: Array) -> Array:
        """(..., 1, k): the inner products of corresponding columns."""
        return self.column_sums(first * second)

    def all_of(self, mask: Array) -> Array:
        """(..., 1, 1): whether a matrix is true throughout."""
        return self.xp.all(mask, axis=(-2, -1), keepdims=True)

    def holds(self, mask: Array) -> Array:
        """`all_of`, as a `number`."""
        return self.all_of(mask)

    def any_of(self, mask: Array) -> bool:
        """Whether it is true anywhere, in any member. This waits for the device."""
        return bool(self.xp.any(mask) if mask.ndim else mask)

    def matmul(self, left: Array, right: Array) -> Array:
        """`left @ right`, for what may be a large batch of tiny matrices."""
        return left @ right

    def cross(self, left: Array, right: Array) -> Array:
        """leftᵀ·right, for tall matrices."""
        return left.mT @ right

    # Factorisations. None raises: a member that fails is not finite, and the others are unharmed.

    def each_matrix(self, function: Callable[..., T], *matrices: Array) -> T:
        """Apply one of `xp.linalg`'s factorisations to stacks of the same shape."""
        return function(*matrices)

    def inverse_cholesky(self, matrix: Array) -> Array:
        """The upper triangular P with P·Pᵀ = matrix⁻¹."""
        order, columns = matrix.shape[-1], []
        basis = self.xp.zeros_like(matrix) + self.eye(order)
        for _ in range(order):
            pivot = self.xp.sqrt(matrix[..., :1, :1])
            columns.append(basis[..., :1] / pivot)
            if len(columns) < order:
                row = matrix[..., :1, 1:] / pivot
                matrix = matrix[..., 1:, 1:] - row.mT * row
                basis = basis[..., 1:] - columns[-1] * row
        return self.xp.concat(columns, axis=-1)

    def inverse_root(self, matrix: Array) -> Array:
        """`inverse_cholesky`, but a row and column of zeros stay zeros and do not make it fail."""
        live = self.double(self.diagonal(matrix) != 0)
        return self.inverse_cholesky(matrix + self.eye(matrix.shape[-1]) * (1 - live)) * live

    def solve_triangular(self, upper: Array, right: Array) -> Array:
        """upper⁻¹·right."""
        xp = self.xp
        singular = xp.any(self.diagonal(upper) == 0, axis=-2, keepdims=True)
        usable = self.all_finite(upper) & ~singular
        solved = xp.linalg.solve(xp.where(usable, upper, self.eye(upper.shape[-1])), right)
        return xp.where(usable, solved, xp.nan)

    def qr_factor(self, matrix: Array) -> Array:
        """R of the thin QR factorisation."""
        return self.xp.linalg.qr(matrix)[1]

    def svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        """The thin U, singular values as a row, and V."""
        xp, usable = self.xp, self.all_finite(matrix)
        thin = functools.partial(xp.linalg.svd, full_matrices=False)
        U, values, Vt = self.each_matrix(thin, xp.where(usable, matrix, 0.0))
        return U, xp.where(usable, values[..., None, :], xp.nan), Vt.mT

    def all_finite(self, matrix: Array) -> Array:
        return self.all_of(self.xp.isfinite(matrix))
