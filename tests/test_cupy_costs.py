"""What a fit would cost on a GPU, as the stand-in counts it, and which GPU it would run on."""

import numpy as np
import pytest
from cupy_standin import counting

import linreg
from linreg import backends, solvers

pytestmark = pytest.mark.usefixtures("standin")

random = np.random.default_rng(0)
X = 3 + random.standard_normal((20_000, 10))
COEF = np.arange(1.0, 11)
y = X @ COEF + 2
EXACT = {"rtol": 1e-4}


@pytest.fixture
def gpu(standin):
    """Blocks are scaled down with the data: to a sixtieth of X, as for 8 GB on a GPU."""
    backend = backends.get("cupy")
    backend.block_bytes = X.nbytes // 60
    return backend


def cost(gpu, X, y, fit=linreg.ols, **options):
    X, y = gpu.to_device(X), gpu.to_device(y)
    if "sample_weight" in options:
        options["sample_weight"] = gpu.to_device(options["sample_weight"])
    with counting() as counts:
        result = fit(X, y, **options)
    return counts, gpu.to_host(result.coef)


RESIDENT = {
    "plain": (X, y, {}),
    "by columns": (np.asfortranarray(X), y, {}),
    "float32": (X.astype("f4"), y.astype("f4"), {}),
    "weights": (X, y, {"sample_weight": random.random(len(X))}),
    "bootstrap": (X, y, {"sample_weight": random.random((4, len(X)))}),
    "ridge": (X, y, {"fit": linreg.ridge, "alpha": 1e-6}),
    "qr": (X, y, {"solver": "qr"}),
    "descent": (X, y, {"solver": solvers.GradientDescent(form="data")}),
    "cg": (X, y, {"solver": "cg"}),
}


@pytest.mark.parametrize(("X", "y", "options"), RESIDENT.values(), ids=RESIDENT)
def test_resident_data_is_neither_copied_nor_moved(gpu, X, y, options):
    counts, coef = cost(gpu, X, y, **options)
    np.testing.assert_allclose(*np.broadcast_arrays(coef, COEF), **EXACT)
    assert counts.peak_bytes < 0.12 * X.nbytes
    assert counts.upload_bytes + counts.download_bytes < 200
    assert counts.syncs <= (8 if "solver" in options else 3)


def test_a_batch_costs_no_more_launches_or_syncs_for_more_members(gpu):
    gpu.block_bytes = 2**27
    few, many = (
        cost(gpu, X[:n].reshape(-1, 50, 10), y[:n].reshape(-1, 50))[0] for n in (100, 5000)
    )
    assert (few.launches, few.syncs) == (many.launches, many.syncs)
    assert many.syncs <= 3
    assert many.launches < 200


def test_host_data_goes_up_once_in_blocks(gpu):
    with counting() as counts:
        fit = linreg.ols(X, y, backend="cupy")
    assert type(fit.coef) is np.ndarray
    np.testing.assert_allclose(fit.coef, COEF, **EXACT)
    assert 0 <= counts.upload_bytes - X.nbytes - y.nbytes < 1000
    assert counts.largest_upload <= gpu.block_bytes
    assert counts.download_bytes < 1000


STEPPERS = [
    kind(form=form) for kind in solvers.BY_NAME.values() for form in kind.forms if form != "auto"
]


@pytest.mark.parametrize("solver", STEPPERS, ids=lambda solver: f"{solver.name}-{solver.form}")
def test_a_step_never_waits_for_the_device(gpu, solver):
    short, long = (
        cost(gpu, X[:100], y[:100], solver=solver, tol=0, max_iter=steps)[0] for steps in (2, 8)
    )
    assert long.launches > short.launches
    assert (long.syncs, long.uploads) == (short.syncs, short.uploads)


@pytest.mark.parametrize("history", [False, True])
def test_convergence_is_read_once_in_ten_steps(gpu, history):
    options = {"solver": solvers.GradientDescent(1e-4), "history": history}
    with pytest.warns(linreg.ConvergenceWarning):
        short, long = (cost(gpu, X[:100], y[:100], max_iter=n, **options)[0] for n in (10, 110))
    assert long.syncs - short.syncs <= 10


@pytest.mark.parametrize("options", [{}, {"backend": "cupy"}, {"solver": "gd"}, {"solver": "svd"}])
def test_work_happens_on_the_gpu_that_holds_the_data(standin, options):
    with standin.cuda.Device(1):
        there, target = standin.asarray(X[:500]), standin.asarray(y[:500])
    before = standin.get_default_memory_pool().used_bytes()
    fit = linreg.ols(there, target, **options)
    results = fit.coef, fit.intercept, fit.predict(there)
    assert [result.device.id for result in results] == [1, 1, 1]
    assert float(fit.score(there, target)) == pytest.approx(1)
    assert float(linreg.metrics.mse(target, results[-1])) < 1e-6
    assert standin.cuda.runtime.getDevice() == 0
    assert standin.get_default_memory_pool().used_bytes() <= before


def test_host_data_goes_to_the_current_gpu(standin, gpu):
    with standin.cuda.Device(1):
        assert gpu.to_device(X[:2]).device.id == 1
    assert gpu.to_device(X[:2]).device.id == 0


def test_free_memory_respects_the_limit_of_the_pool(standin, gpu, monkeypatch):
    limit = standin.get_default_memory_pool().used_bytes() + 1000
    monkeypatch.setattr(standin.cuda.MemoryPool, "get_limit", lambda pool: limit)
    assert 1000 <= gpu.free_memory() <= limit


def test_cupy_without_a_gpu_is_an_error_with_a_remedy(standin, monkeypatch):
    monkeypatch.setattr(standin, "is_available", lambda: False)
    with pytest.raises(backends.BackendUnavailableError, match="nvidia-smi"):
        linreg.ols(X[:50], y[:50], backend="cupy")
