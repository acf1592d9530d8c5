"""The stand-in catches the mistakes that it exists to catch.

The tests that take `cupy` also run on the real library where there is a GPU, which keeps it honest.
"""

import subprocess
import sys
from pathlib import Path

import cupy_standin
import numpy as np
import pytest
import scipy.sparse
from cupy_standin import RaceError, counting

from linreg import backends

MISTAKES = {
    "host operand": (TypeError, lambda cupy, a: a + np.ones(3)),
    "host factor": (TypeError, lambda cupy, a: a @ np.ones(3)),
    "list operand": (TypeError, lambda cupy, a: cupy.sqrt([1.0])),
    "host part": (TypeError, lambda cupy, a: cupy.concatenate([a, np.eye(3)])),
    "implicit download": (TypeError, lambda cupy, a: np.asarray(a)),
    "array as an integer": (TypeError, lambda cupy, a: range(cupy.argmax(a))),
    "namespace": (AttributeError, lambda cupy, a: a.__array_namespace__()),
    "missing function": (AttributeError, lambda cupy, a: cupy.linalg.svdvals(a)),
    "named field": (AttributeError, lambda cupy, a: cupy.linalg.eigh(a).eigenvalues),
    "upper": (TypeError, lambda cupy, a: cupy.linalg.cholesky(a, upper=True)),
    "device": (TypeError, lambda cupy, a: cupy.zeros(3, device=a.device)),
    "broadcast": (ValueError, lambda cupy, a: cupy.linalg.solve(a[None], cupy.ones((2, 3, 1)))),
    "set with a cast": (TypeError, lambda cupy, a: a.set(np.eye(3, dtype="f4"))),
}


@pytest.mark.parametrize(("error", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_are_refused(cupy, error, mistake):
    with pytest.raises(error):
        mistake(cupy, cupy.eye(3))


def test_what_cupy_lets_pass(cupy):
    values = cupy.arange(6).reshape(2, 3)
    assert values[..., cupy.asarray([4, -4])].tolist() == [[1, 2], [4, 5]]
    assert cupy.take(values, cupy.asarray([2]), axis=0).tolist() == [[0, 1, 2]]
    assert cupy.linalg.cholesky(-cupy.eye(2)).shape == (2, 2)
    assert isinstance(values.sum(), cupy.ndarray)
    assert (values.T + 1).flags.c_contiguous


def test_sparse_products(cupy):
    from cupyx.scipy import sparse

    dense = np.array([[1.0, 0, 2], [0, 0, 3]])
    matrix = sparse.csr_matrix(scipy.sparse.csr_matrix(dense))
    assert (matrix.T @ (matrix @ cupy.ones(3))).tolist() == [3, 0, 15]
    assert matrix[1:].toarray().tolist() == [[0, 0, 3]]
    np.testing.assert_array_equal(matrix.tocsc().get().toarray(), dense)


def test_syncs_and_transfers_are_counted(standin):
    with counting() as counts:
        values = standin.asarray(np.ones(100))
        total = (values[::2] * 2).sum()
        assert (counts.syncs, counts.launches, counts.upload_bytes) == (0, 2, 800)
        assert float(total) == 100
        assert values[values > 0].shape == (100,)
    assert (counts.syncs, counts.downloads, counts.download_bytes) == (2, 1, 8)


def test_memory_is_counted_with_the_copies_that_matmul_hides(standin):
    X, r = standin.ones((2, 100, 10)), standin.ones((2, 100, 1))
    with counting() as counts:
        (r.mT @ X).mT, X[0].T @ r[0]
        assert (counts.hidden_copy_bytes, counts.live_bytes) == (0, 0)
        X.mT @ r
    assert counts.hidden_copy_bytes == X.nbytes
    assert counts.peak_bytes == X.nbytes + 160


def test_races_between_streams_are_caught(standin):
    import cupyx

    stream, host = standin.cuda.Stream(non_blocking=True), cupyx.empty_pinned(3)
    host[:], array = 1, standin.empty(3)
    array.set(host, stream=stream)
    with pytest.raises(RaceError, match="no event"):
        array.sum()
    standin.cuda.get_current_stream().wait_event(stream.record())
    total = array.sum()
    with pytest.raises(RaceError, match="no event"):
        array.set(host, stream=stream)
    assert float(total) == 3
    array.set(host, stream=stream)
    host[:] = 2
    with pytest.raises(RaceError, match="pinned"):
        stream.synchronize()


def test_kernel_mistakes_show_on_the_cpu(standin):
    source = """extern "C" __global__ void swap(double* out, long long barrier) {
        __shared__ double seen[2];
        seen[threadIdx.x] = out[threadIdx.x];
        if (barrier > threadIdx.x) __syncthreads();
        out[threadIdx.x] = seen[1 - threadIdx.x];
    }"""

    def swapped(barrier):
        values = standin.asarray([1.0, 2.0])
        standin.RawKernel(source, "swap")((1,), (2,), (values, barrier))
        return values.tolist()

    assert swapped(0) != [2, 1]
    assert swapped(2) == [2, 1]
    with pytest.raises(AssertionError, match="waited at a barrier"):
        swapped(1)
    with pytest.raises(AssertionError, match="do not match"):
        swapped(2.0)


def test_the_standin_leaves_no_trace():
    before = sys.modules.get("cupy")
    with cupy_standin.installed():
        inside = backends.get("cupy")
    assert sys.modules.get("cupy") is before
    try:
        assert backends.get("cupy") is not inside
    except backends.BackendUnavailableError:
        assert before is None or not before.is_available()


def test_libraries_that_look_for_cupy_are_not_confused():
    script = """
import cupy_standin, numpy
with cupy_standin.installed():
    import dask.array, narwhals, scipy.linalg, sklearn.linear_model
    assert dask.array.ones(4, chunks=2).sum().compute() == 4
    assert scipy.linalg.det(numpy.eye(2)) == 1
    assert sklearn.linear_model.Ridge().fit(numpy.eye(2), [1, 1]).intercept_ == 1
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
