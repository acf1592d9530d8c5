"""The programs that JAX would hand to a GPU. Their faults would not show in a CPU's numbers."""

import re

import jax
import numpy as np
import pytest

import linreg
from linreg import backends, solvers
from linreg.backends import Frame, Rows
from linreg.backends.jax import JaxBackend


def assert_highest_precision(program):
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


@pytest.fixture
def compiled_programs(tmp_path):
    """Call it for the text of each program that was compiled since the last call."""

    def collect():
        paths = sorted(tmp_path.glob("*.mlir"))
        programs = {path.name: path.read_text() for path in paths}
        for path in paths:
            path.unlink()
        return programs

    before = jax.config.values["jax_dump_ir_to"]
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield collect
    jax.config.update("jax_dump_ir_to", before)


def data(seed):
    """In a shape that no other test compiles."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((173, 3), dtype=np.float32)
    return jax.device_put(X), jax.device_put(X.sum(axis=1) + 1)


def test_direct_fits_compile_once_at_the_highest_precision(compiled_programs):
    def work(seed, alpha, tol):
        X, y = data(seed)
        with jax.default_matmul_precision("bfloat16"):
            return linreg.ridge(X, y, alpha, tol=tol).predict(X)

    work(0, 1.0, 1e-5)
    assert_highest_precision("".join(compiled_programs().values()))
    work(1, 3.0, np.float64(1e-4))
    assert list(compiled_programs()) == []


def test_an_iterative_solve_is_one_loop_that_is_compiled_once(compiled_programs, monkeypatch):
    calls, call = [], JaxBackend.call
    monkeypatch.setattr(JaxBackend, "call", lambda *a: calls.append(a[1]) or call(*a))

    def work(seed, rate, **options):
        calls.clear()
        fit = linreg.ols(*data(seed), solver=solvers.GradientDescent(rate, form="data"), **options)
        return fit.n_iter, len(calls)

    work(0, 0.1, tol=1e-3, max_iter=500)
    assert_highest_precision("".join(compiled_programs().values()))
    (few, calls_for_few), (many, calls_for_many) = work(1, 0.3), work(2, 0.005, max_iter=9000)
    assert list(compiled_programs()) == []
    assert many > 20 * few
    assert calls_for_few == calls_for_many


@pytest.mark.parametrize(
    ("solver", "shape"),
    [("auto", (300, 3)), ("auto", (2, 12, 14)), *((name, (300, 3)) for name in solvers.BY_NAME)],
)
def test_a_whole_fit_lowers_for_cuda(solver, shape):
    def predict(X, y):
        return linreg.ols(X, y, solver=solver).predict(X)

    arguments = (jax.ShapeDtypeStruct(each, np.float32) for each in (shape, shape[:-1]))
    program = jax.jit(predict).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert_highest_precision(program)
    library_calls = set(re.findall(r"custom_call @(\w+)", program))
    assert [name for name in library_calls if re.search("lapack|callback", name)] == []
    assert solver != "auto" or any(name.startswith("cusolver") for name in library_calls)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_passes_need_no_copy_of_x(dtype):
    backend, n, p = backends.get("jax"), 10_000_000, 100

    def passes(rows, theta):
        frame = Frame(*backend.anchor(rows), 1.0)
        return backend.gram(rows, frame), backend.gradient(rows, frame, theta)

    with backend.numerics():
        rows = Rows(*(jax.ShapeDtypeStruct((n, width), dtype) for width in (p, 1, 1)))
        theta = jax.ShapeDtypeStruct((1 + p, 1), np.float64)
        memory = jax.jit(passes).lower(rows, theta).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.2 * memory.argument_size_in_bytes
