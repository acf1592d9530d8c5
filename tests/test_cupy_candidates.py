"""The candidate CuPy primitives: on a GPU as they are, and elsewhere compiled for the CPU."""

import importlib
import shutil
import subprocess

import cupy_standin
import numpy as np
import pytest
from backend_checks import assert_agree, check_gradient, check_gram, problem, run

import linreg
from linreg import backends
from linreg.backends.trees import tree_map
from linreg.solvers import GradientDescent

with cupy_standin.installed():
    NAMES = list(importlib.import_module("linreg.backends.gpu_candidates").CANDIDATES)


def make(name):
    from linreg.backends.gpu_candidates import CANDIDATES

    return CANDIDATES[name]()


def fused(name):
    """A candidate that fails if it falls back on the default's pass."""
    backend = make(name)
    backend.fold = None
    return backend


# Each distinct width, dtype and weighting is compiled anew.
SHAPES = {
    "narrow": (1100, 3, {"k": 2, "weighted": True}),
    "one row": (1, 3, {"k": 2, "weighted": True}),
    "tiny batch": (21, 3, {"k": 2, "weighted": True, "members": 50}),
    "shared X": (600, 3, {"k": 2, "weighted": True, "members": 3, "shared": "XY"}),
    "shared tiny X": (9, 3, {"k": 2, "weighted": True, "members": 3, "shared": "XY"}),
    "own Y": (9, 3, {"k": 2, "weighted": True, "members": 3, "shared": "X"}),
    "float32 by columns": (300, 18, {"dtype": "f4", "layout": "F", "constant": 0.0}),
    "widest": (70, 122, {"offset": 1e12}),
}


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize(("n", "p", "case"), SHAPES.values(), ids=SHAPES)
def test_fused_passes(n, p, case):
    rows, frame, theta = problem(n, p, **case)
    check_gram(fused("fused-gram"), rows, frame)
    check_gradient(fused("fused-gradient"), rows, frame, theta)


@pytest.mark.usefixtures("cupy")
def test_fused_passes_read_views_in_place():
    backend = fused("all-kernels")
    rows, frame, theta = problem(200, 3, k=2, weighted=True)
    reverse = np.s_[::-1, :]

    def passes(rows, frame, theta):
        rows = tree_map(lambda array: array[reverse], rows)
        return (*backend.gram(rows, frame), *backend.gradient(rows, frame, theta.T.copy().T))

    default = backends.get("cupy")
    expected = run(
        default, lambda *a: (*default.gram(*a[:2]), *default.gradient(*a)), rows, frame, theta
    )
    assert_agree(run(backend, passes, rows, frame, theta), expected)
    check_gradient(backend, rows._replace(Y=None), frame, theta)


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("n", [21, 600])
def test_fused_passes_report_nan_in_its_member_alone(n):
    backend = fused("all-kernels")
    rows, frame, theta = problem(n, 3, k=2, weighted=True, members=3)
    rows.X[1, 1, 2] = np.nan
    for result in (
        run(backend, backend.gram, rows, frame).zz,
        run(backend, backend.gradient, rows, frame, theta).zr,
    ):
        assert list(np.isnan(result).any(axis=(1, 2))) == [False, True, False]


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("order", [4, 10])
def test_tiny_cholesky(order):
    factors = np.random.default_rng(order).standard_normal((300, 3 * order, order))
    matrices = factors.mT @ factors
    bad = [1, 2, 3, 4]
    matrices[bad] = np.eye(order)
    matrices[bad, -1, -1] = -1, 0, np.nan, np.inf
    backend = make("tiny-cholesky")
    backend.solve_triangular = None
    roots = run(backend, backend.inverse_cholesky, np.asfortranarray(matrices))
    assert np.isnan(roots[bad]).all()
    expected = np.linalg.inv(np.linalg.cholesky(np.delete(matrices, bad, 0), upper=True))
    assert_agree([np.delete(roots, bad, 0)], [expected])


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("n", "p", "case"),
    [SHAPES["narrow"], SHAPES["shared X"], (1024, 2, {"k": 5, "dtype": "i4"}), (9, 600, {})],
    ids=["narrow", "shared X", "integers", "wide"],
)
def test_candidates_agree_with_the_default(name, n, p, case):
    def results(backend):
        def passes(rows, frame, theta):
            gram = backend.gram(rows, frame)
            root = backend.inverse_cholesky(gram.zz[..., :3, :3])
            return (*gram, *backend.gradient(rows, frame, theta), root)

        return run(backend, passes, *problem(n, p, **case))

    assert_agree(results(make(name)), results(backends.get("cupy")), 1e-12)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "solver", ["auto", GradientDescent(form="data")], ids=["direct", "descent"]
)
@pytest.mark.parametrize("case", ["narrow", "tiny batch"])
def test_candidates_fit_as_the_default_does(cupy, name, solver, case):
    n, p, options = SHAPES[case]
    (X, Y, weights, _), _, _ = problem(n, p, **options)
    X, Y, weights = map(cupy.asarray, (X, Y, weights[..., 0]))
    limits = {} if solver == "auto" else {"tol": 0, "max_iter": 3}
    actual, expected = (
        linreg.ols(X, Y, sample_weight=weights, solver=solver, backend=backend, **limits).coef.get()
        for backend in (make(name), None)
    )
    assert_agree([actual], [expected], 1e-11)


@pytest.mark.usefixtures("standin")
def test_fused_passes_need_next_to_no_memory():
    backend = make("all-kernels")
    rows, frame, theta = problem(6000, 18, dtype="f4", layout="F")
    rows = tree_map(backend.to_device, rows)
    with cupy_standin.counting() as counts:
        run(
            backend, lambda *a: (backend.gram(rows, a[0]), backend.gradient(rows, *a)), frame, theta
        )
    assert counts.peak_bytes < 0.1 * rows.X.nbytes


@pytest.mark.usefixtures("standin")
def test_syrk_is_given_the_layout_that_it_does_not_copy():
    backend = make("syrk-gram")
    with cupy_standin.counting() as counts:
        check_gram(backend, *problem(200, 3)[:2])
    assert counts.hidden_copy_bytes == 0


@pytest.mark.skipif(not shutil.which("nvcc"), reason="compiling for a GPU needs nvcc")
@pytest.mark.usefixtures("standin")
def test_kernels_compile_for_a_gpu_at_their_limits(monkeypatch, tmp_path):
    from linreg.backends import gpu_launch

    sources = []

    def record(name, definitions):
        sources.append(tmp_path / f"{name}_{len(sources)}.cu")
        sources[-1].write_text(definitions + gpu_launch.SOURCES[name])
        return lambda *launch: None

    monkeypatch.setattr(gpu_launch, "_kernel", record)
    backend = make("all-kernels")
    case = {"members": 2, "weighted": True, "dtype": "f4"}
    for width in (3, gpu_launch.TINY_WIDTH, gpu_launch.TILED_WIDTH):
        n = gpu_launch.TINY_ROWS + (width == 3)
        run(backend, backend.gram, *problem(n, width - 2, **case)[:2])
    for p in (1, gpu_launch.GRADIENT_COLUMNS):
        run(backend, backend.gradient, *problem(2, p))
    run(backend, backend.inverse_cholesky, np.eye(gpu_launch.CHOLESKY_ORDER)[None])
    assert len(sources) == 6

    command = ["nvcc", "-arch=sm_90", "-cubin", "-Xptxas=-v", *sources]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(" 0 bytes stack frame, 0 bytes spill stores") == 6, done.stderr
