"""`cupyx.scipy.sparse`: compressed matrices, which wait for the device where CuPy's do."""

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
        self._canonical = None
        if scipy.sparse.issparse(arg1):
            parts, shape = map(upload, _parts(arg1, self.format)), arg1.shape
        elif isinstance(arg1, ndarray):
            parts, shape = launch_and_wait(lambda a: _parts(a, self.format), arg1), arg1.shape
        else:
            require_arrays(*arg1)
            parts = arg1
            parts[2][-1:].get()  # CuPy checks the ends of the index pointer on the host
        data, self.indices, self.indptr = parts
        self.data, self.shape = data.astype(dtype or data.dtype, copy=False), tuple(shape)
        if self.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    def _derived(self, parts, shape=None, form=None):
        other = object.__new__(_FORMATS[form or self.format])
        other.data, other.indices, other.indptr = parts
        other.shape, other._canonical = shape or self.shape, self._canonical
        return other

    @property
    def _arrays(self):
        return self.data, self.indices, self.indptr

    def _on_host(self, parts):
        return getattr(scipy.sparse, f"{self.format}_matrix")(parts, shape=self.shape, copy=True)

    def _run(self, function, *others, run=launch):
        return run(lambda own, *rest: function(self._on_host(own), *rest), self._arrays, *others)

    @property
    def has_canonical_format(self):
        if self._canonical is None:
            self._canonical = bool(self._run(lambda matrix: matrix.has_canonical_format))
        return self._canonical

    def sum_duplicates(self):
        def summed(matrix):
            matrix.sum_duplicates()
            return _parts(matrix, self.format)

        if not self.has_canonical_format:
            self.data, self.indices, self.indptr = self._run(summed, run=launch_and_wait)
            self._canonical = True

    def get(self):
        return self._on_host(tuple(part.get() for part in self._arrays))

    def toarray(self):
        return self._run(lambda matrix: matrix.toarray(), run=launch_and_wait)

    def copy(self):
        return self._derived(part.copy() for part in self._arrays)

    def astype(self, dtype):
        return self._derived((self.data.astype(dtype), self.indices.copy(), self.indptr.copy()))

    def _converted(self, form):
        if form == self.format:
            return self
        return self._derived(self._run(lambda matrix: _parts(matrix, form)), form=form)

    def tocsr(self):
        return self._converted("csr")

    def tocsc(self):
        return self._converted("csc")

    @property
    def T(self):
        return self._derived(
            self._arrays, self.shape[::-1], {"csr": "csc", "csc": "csr"}[self.format]
        )

    def __matmul__(self, other):
        self.sum_duplicates()
        if issparse(other):
            other.sum_duplicates()
            parts = self._run(
                lambda matrix, theirs: _parts(matrix @ other._on_host(theirs), "csr"),
                other._arrays,
                run=launch_and_wait,
            )
            return self._derived(parts, (self.shape[0], other.shape[1]), "csr")
        require_arrays(other)
        if other.ndim not in (1, 2):
            raise ValueError("could not interpret dimensions")
        return self._run(lambda matrix, dense: np.asarray(matrix @ dense), other, run=_by_columns)

    def __getitem__(self, key):
        """Whole rows alone. The host must wait for their number of entries."""
        rows, *columns = [p for p in (key if isinstance(key, tuple) else (key,)) if p is not ...]
        assert columns in ([], [slice(None)])
        count = len(range(self.shape[0])[rows] if isinstance(rows, slice) else rows)
        parts = self._run(
            lambda matrix, r: _parts(matrix[r], self.format), rows, run=launch_and_wait
        )
        return self._derived(parts, (count, self.shape[1]))


def _by_columns(function, *arguments):
    return launch(function, *arguments, layout="F")


def _parts(matrix, form):
    matrix = getattr(scipy.sparse, f"{form}_matrix")(matrix)
    return matrix.data, matrix.indices, matrix.indptr


class csr_matrix(_Compressed):
    format = "csr"


class csc_matrix(_Compressed):
    format = "csc"


def issparse(x):
    return isinstance(x, spmatrix)


_FORMATS = {"csr": csr_matrix, "csc": csc_matrix}
MODULES = {
    "cupyx.scipy.sparse": {
        each.__name__: each for each in (csc_matrix, csr_matrix, issparse, spmatrix)
    }
}
