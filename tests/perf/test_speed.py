"""Timings to compare between commits: pytest -o addopts="" tests/perf --benchmark-autosave"""

import pytest

import linreg
from linreg import backends
from linreg.datasets import make_problem

SHAPES = {
    "small": {"rows": 200, "columns": 3},
    "narrow": {"rows": 1_000_000, "columns": 10},
    "tall": {"rows": 200_000, "columns": 100},
    "float32": {"rows": 200_000, "columns": 100, "dtype": "float32"},
    "wide": {"rows": 10_000, "columns": 1_000},
    "batch": {"rows": 50, "columns": 4, "batch": 20_000},
    "ill-conditioned": {"rows": 100_000, "columns": 50, "condition": 1e5},
}


@pytest.fixture(params=backends.NAMES)
def device(request):
    try:
        return backends.get(request.param)
    except backends.BackendUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def timed(benchmark, device):
    """Time a call once it is compiled, to the moment that the device has its result."""

    def run(function, *arguments, **options):
        def call():
            return device.synchronize(function(*arguments, **options))

        call()
        return benchmark(call)

    return run


def relative_error(device, found, exact):
    found, exact = device.to_host(found), device.to_host(exact)
    return abs(found - exact).max() / abs(exact).max()


@pytest.mark.parametrize("shape", SHAPES)
def test_ols(timed, device, shape):
    X, y, coef, _ = make_problem(**SHAPES[shape], offset=1, backend=device.name)
    assert relative_error(device, timed(linreg.ols, X, y).coef, coef) < 1e-4


@pytest.mark.parametrize("solver", ["gd", "nesterov", "svrg", "cg", "sketch"])
def test_iterative_solver(timed, device, solver):
    X, y, coef, _ = make_problem(50_000, 50, condition=3, backend=device.name)
    assert relative_error(device, timed(linreg.ols, X, y, solver=solver).coef, coef) < 1e-4


@pytest.mark.parametrize("form", ["data", "gram"])
def test_fifty_descent_steps(timed, device, form):
    X, y, _, _ = make_problem(**SHAPES["tall"], backend=device.name)
    solver = linreg.solvers.GradientDescent(form=form)
    assert timed(linreg.ols, X, y, solver=solver, tol=0, max_iter=50).n_iter == 50


@pytest.mark.parametrize("function", ["ridge_cv", "lasso_cv"])
def test_cross_validation(timed, device, function):
    X, y, coef, _ = make_problem(50_000, 50, condition=3, backend=device.name)
    assert relative_error(device, timed(getattr(linreg, function), X, y, cv=5).coef, coef) < 0.05
