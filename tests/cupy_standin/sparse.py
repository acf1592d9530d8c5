"""`cupyx.scipy.sparse`: compressed matrices whose three arrays live on the device."""

import numpy as np
import scipy.sparse

from cupy_standin.array import launch, launch_and_wait, ndarray, require_arrays, upload


class spmatrix:
    __module__ = "cupyx.scipy.sparse"


class _Compressed(spmatrix):
    ndim = 2
    dtype = property(lambda self: self.data.dtype)
    nnz = property(lambda self: self.data.size)

    def __init__(self, arg1, shape=None, dtype=None):
        if scipy.sparse.issparse(arg1):
            host = arg1.asformat(self.format)
            parts, shape = map(upload, (host.data, host.indices, host.indptr)), host.shape
        elif issparse(arg1):
            parts, shape = arg1._converted(self.format), arg1.shape
        elif isinstance(arg1, ndarray):
            parts, shape = launch_and_wait(lambda a: _parts(a, self.format), arg1), arg1.shape
        else:
            require_arrays(*arg1)
            parts = arg1
        data, self.indices, self.indptr = parts
        self.data, self.shape = data.astype(dtype or data.dtype, copy=False), tuple(shape)
        if self.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    def _on_host(self, *parts):
        return getattr(scipy.sparse, f"{self.format}_matrix")(parts, shape=self.shape)

    def _run(self, function, *others, run=launch):
        def call(data, indices, indptr, *others):
            return function(self._on_host(data, indices, indptr), *others)

        return run(call, self.data, self.indices, self.indptr, *others)

    def _converted(self, form):
        if form == self.format:
            return self.data, self.indices, self.indptr
        return self._run(lambda matrix: _parts(matrix, form))

    def get(self):
        return self._on_host(self.data.get(), self.indices.get(), self.indptr.get())

    def toarray(self):
        return self._run(lambda matrix: matrix.toarray())

    def astype(self, dtype):
        return type(self)(self, dtype=dtype)

    def tocsr(self):
        return csr_matrix(self)

    def tocsc(self):
        return csc_matrix(self)

    @property
    def T(self):
        other = csc_matrix if self.format == "csr" else csr_matrix
        return other((self.data, self.indices, self.indptr), self.shape[::-1])

    def __matmul__(self, other):
        require_arrays(other)
        if other.ndim not in (1, 2):
            raise ValueError("could not interpret dimensions")
        return self._run(lambda matrix, dense: np.asarray(matrix @ dense), other)

    def __getitem__(self, key):
        """Slices of rows alone, whose number of entries the host must wait for."""
        assert isinstance(key, slice)
        parts = self._run(lambda matrix: _parts(matrix[key], self.format), run=launch_and_wait)
        return type(self)(parts, (len(range(self.shape[0])[key]), self.shape[1]))


def _parts(matrix, form):
    matrix = scipy.sparse.csr_matrix(matrix).asformat(form)
    return matrix.data, matrix.indices, matrix.indptr


class csr_matrix(_Compressed):
    format = "csr"


class csc_matrix(_Compressed):
    format = "csc"


def issparse(x):
    return isinstance(x, spmatrix)


MODULES = {
    "cupyx.scipy.sparse": {
        each.__name__: each for each in (csc_matrix, csr_matrix, issparse, spmatrix)
    }
}
