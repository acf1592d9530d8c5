"""SciPy and CuPy sparse matrices. The tuned passes cost O(stored entries), and centre implicitly.

Any other pass, such as QR's, sees one dense block of rows at a time.
"""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from linreg.backends import blocks, cpu_launch
from linreg.backends.base import Backend
from linreg.backends.rows import Extents, Frame, Gradient, Gram, Rows
from linreg.backends.trees import Array, T


@functools.cache
def backend_for(name: str) -> "SparsePasses":
    """The dense backend of this name, with the passes below in place of its own."""
    dense = getattr(importlib.import_module(f"linreg.backends.{name}"), f"{name.title()}Backend")
    return type(f"Sparse{dense.__name__}", (SparsePasses, dense), {})()  # type: ignore[no-any-return]


class SparsePasses(Backend):
    is_sparse = True

    @property
    def _library(self) -> Any:
        return importlib.import_module("cupyx.scipy.sparse" if self.on_gpu else "scipy.sparse")

    def __reduce__(self) -> tuple[Any, ...]:
        return backend_for, (self.name,)

    def to_device(self, array: Any) -> Array:
        """A sparse matrix becomes CSR without duplicates. The caller's is left as it is."""
        if not hasattr(array, "tocsr"):
            return super().to_device(array)
        matrix = array.reshape(-1, 1).tocsr() if array.ndim == 1 else array.tocsr()
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(np.float64)
        if not self._library.issparse(matrix):
            matrix = self._library.csr_matrix(matrix)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix

    def to_host(self, array: Array) -> Any:
        if not hasattr(array, "tocsr"):
            return super().to_host(array)
        return array.get() if self.on_gpu else array

    def fold(self, function: Callable[..., T], rows: Rows, *arguments: Any, **options: Any) -> T:
        def densely(backend: Backend, block: Rows, *arguments: Any) -> T:
            X = block.X.toarray() if hasattr(block.X, "toarray") else block.X
            return function(self._dense, block._replace(X=X), *arguments)

        return super().fold(densely, rows, *arguments, **options)

    @functools.cached_property
    def _dense(self) -> Backend:
        return type(self).__bases__[1]()  # type: ignore[no-any-return]

    def _with_values(self, X: Array, values: Array) -> Array:
        other = copy.copy(X)  # the constructor would check the structure, and wait for a GPU
        other.data = values
        return other

    def _full_columns(self, X: Array) -> Array:
        xp = self.xp
        if not self.on_gpu:  # a look at the first rows usually shows that there is none
            head = min(8, X.shape[0])
            if np.bincount(X.indices[: X.indptr[head]], minlength=1).max() < head:
                return np.zeros(X.shape[1], bool)
        return self._with_values(X, xp.ones(X.nnz)).T @ xp.ones(X.shape[0]) == X.shape[0]

    def _row_of_entries(self, X: Array) -> Array:
        return self.xp.searchsorted(X.indptr, self.arange(X.nnz), side="right") - 1

    def anchor(self, rows: Rows) -> tuple[Array, Array]:
        """Only a column without gaps can be far from zero for its spread, and can be shifted."""
        row = 0 if rows.weights is None else int(self.xp.argmax(rows.weights))
        one = rows.between(row, row + 1)
        x = self.double(one.X.toarray())
        return self.xp.where(self._full_columns(rows.X), x, 0.0), self.double(one.Y)

    def _framed(self, rows: Rows, frame: Frame) -> tuple[Rows, Array]:
        """The rows in the frame, but for a shift (1, p) that would have filled the gaps."""
        xp, X = self.xp, rows.X
        values, rest = self.double(X.data), frame.x_shift
        if frame.units is not None:
            values, rest = values * frame.units.x[0][X.indices], rest * frame.units.x
        if self.on_gpu or rest.any():
            applied = xp.where(self._full_columns(X), rest, 0.0)
            values, rest = values - applied[0][X.indices], rest - applied
        # Without columns, the dense helper frames Y and the weights alone.
        units = frame.units and frame.units._replace(x=1.0)
        empty = rows._replace(X=self.zeros((rows.n, 0)))
        others = blocks.framed(self, empty, frame._replace(x_shift=0.0, units=units))
        if others.weights is not None and (self.on_gpu or not others.weights.all()):
            values = xp.where(others.weights[:, 0][self._row_of_entries(X)] == 0, 0.0, values)
        return others._replace(X=X if values is X.data else self._with_values(X, values)), rest

    def _weighted(self, rows: Rows, frame: Frame) -> tuple[Array, Array, Array]:
        """√weights · X, √weights · [1, Y], and the shift that is still to be taken from X."""
        (X, Y, weights, _), rest = self._framed(rows, frame)
        ones = self.zeros((rows.n, 1)) + 1
        dense = ones if Y is None else self.xp.concat([ones, Y], axis=-1)
        if weights is None:
            return X, dense, rest
        roots = self.xp.sqrt(weights)
        return (
            self._with_values(X, X.data * roots[:, 0][self._row_of_entries(X)]),
            dense * roots,
            rest,
        )

    def gram(self, rows: Rows, frame: Frame, *, single: bool = False) -> Gram:
        X, dense, rest = self._weighted(rows, frame)
        top = dense[:, :1].mT @ dense
        sums = X.T @ dense
        below = sums - rest.mT * top
        xx = (X.T @ X).toarray() - sums[:, :1] * rest - rest.mT * below[:, :1].mT
        first = frame.constant * self.xp.concat([frame.constant * top[:, :1], below[:, :1]])
        zz = self.xp.concat([first, self.xp.concat([first[1:].mT, xx])], axis=-1)
        zy = self.xp.concat([frame.constant * top[:, 1:], below[:, 1:]])
        return Gram(zz, zy, self.column_sums(dense[:, 1:] ** 2))

    def prefers_single(self, rows: Rows) -> bool:
        return False

    def gram_chain(self, rows: Rows) -> int:
        # A sparse product adds its terms one after another, and equal terms round alike.
        return max(rows.n, (rows.n // 16) ** 2)

    def column_moments(self, rows: Rows, frame: Frame) -> tuple[Array, Array]:
        X, dense, rest = self._weighted(rows, frame)
        top, own = dense.mT @ dense[:, :1], self.column_sums(dense * dense).mT
        sums = X.T @ dense[:, :1]
        shifted = sums - rest.mT * top[:1]
        squares = self._with_values(X, X.data**2).T @ (self.zeros((rows.n, 1)) + 1)
        squares = squares - rest.mT * (sums + shifted)
        return (
            frame.constant * self.xp.concat([top[:1], shifted, top[1:]]),
            self.xp.concat([frame.constant * own[:1], squares, own[1:]]),
        )

    def gradient(self, rows: Rows, frame: Frame, theta: Array) -> Gradient:
        (X, Y, weights, _), rest = self._framed(rows, frame)
        level = rest @ theta[1:] - frame.constant * theta[:1]
        residual = level + (self.zeros((rows.n, 1)) if Y is None else Y)
        slopes = (
            None if self.on_gpu else cpu_launch.sparse_gradient(X, theta[1:], residual, weights)
        )
        if slopes is None:
            residual = residual - X @ theta[1:]
        weighted = residual if weights is None else residual * weights
        total = self.column_sums(weighted)
        slopes = X.T @ weighted if slopes is None else slopes
        zr = self.xp.concat([frame.constant * total, slopes - rest.mT * total])
        return Gradient(zr, self.column_sums(weighted * residual))

    def extents(self, rows: Rows, frame: Frame) -> Extents:
        """For X these are bounds, within a factor of the number of rows."""
        no_columns = rows._replace(X=self.zeros((rows.n, 1)))
        _, y, weight = self._dense.extents(no_columns, frame._replace(x_shift=self.zeros((1, 1))))
        (X, *_), rest = self._framed(rows, frame)
        sizes = self._with_values(X, self.xp.abs(X.data) / rows.n).T @ self.xp.ones(rows.n)
        return Extents(sizes + self.xp.abs(rest), y, weight)

    def invalid_rows_start(self, rows: Rows) -> int:
        xp = self.xp
        bad = ~xp.isfinite(self._with_values(rows.X, rows.X.data * 0) @ xp.ones(rows.p))
        bad = bad | ~xp.all(xp.isfinite(rows.Y), axis=-1)
        if rows.weights is not None:
            weights = rows.weights[:, 0]
            bad = (bad & (weights != 0)) | ~(xp.isfinite(weights) & (weights >= 0))
        return int(xp.argmax(bad)) if xp.any(bad) else rows.n

    def take_rows(self, rows: Rows, index: Array) -> Rows:
        return super().take_rows(rows._replace(X=None), index)._replace(X=rows.X[index])

    def take_columns(self, X: Array, index: Array) -> Array:
        return X[:, index]

    def apply(self, X: Array, coef: Array) -> Array:
        matrix = self.to_device(X)
        if coef.ndim == 2:
            return matrix @ coef
        members = self.xp.reshape(coef, (-1, *coef.shape[-2:]))
        products = self.xp.stack([matrix @ member for member in members])
        return self.xp.reshape(products, (*coef.shape[:-2], *products.shape[1:]))
