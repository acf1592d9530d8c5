"""Fixtures that run one test suite over every backend."""

import os
from pathlib import Path

import cupy_standin
import pytest
from hypothesis import HealthCheck, settings

from linreg import backends

# JAX reads these when it first uses a device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "xla_force_host_platform_device_count" not in os.environ.setdefault("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] += " --xla_force_host_platform_device_count=4"

# The fixtures below hold no state that one example could leave for the next.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def _finds_gpu():
    try:
        backends.get("cupy")
    except backends.BackendUnavailableError:
        return False
    return True


HAS_GPU = _finds_gpu()


def pytest_report_header():
    return f"cupy: {backends.get('cupy').device_name() if HAS_GPU else 'the stand-in (no GPU)'}"


@pytest.fixture
def standin():
    """The stand-in as `cupy`, even beside a GPU, for tests that count what the device does."""
    with cupy_standin.installed() as module:
        yield module


@pytest.fixture
def cupy(request):
    """The real CuPy where there is a GPU, else the stand-in. Other tests see neither installed."""
    if not HAS_GPU:
        return request.getfixturevalue("standin")
    import cupy

    return cupy


@pytest.fixture(params=["numpy", "jax", "strict", "cupy"])
def backend(request):
    if request.param == "strict":
        import array_api_strict as xp

        return backends.of(xp.zeros(1, device=xp.Device("device1")))
    if request.param == "cupy":
        request.getfixturevalue("cupy")
    return backends.get(request.param)


@pytest.fixture(scope="session")
def data_dir():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data sets are not in ../shared/data, beside the checkout")
    return folder
