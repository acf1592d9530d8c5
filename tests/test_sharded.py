"""JAX arrays whose rows are spread over several devices."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from sklearn.linear_model import LinearRegression

import linreg

RNG = np.random.default_rng(0)
X = (RNG.standard_normal((4000, 3)) + np.array([0, 10, -30])).astype(np.float32)
Y = (X @ [1.0, 2, 3] + RNG.standard_normal(4000)).astype(np.float32)
W = np.where(np.arange(4000) < 1500, 0, RNG.uniform(0, 2, 4000)).astype(np.float32)
PLAIN = LinearRegression().fit(X.astype(float), Y.astype(float))
_COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\S*\(")


def spreader(kind, shape=(4,), names=("rows",)):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices()[:4])
    return lambda array: jax.device_put(array, NamedSharding(mesh, PartitionSpec("rows")))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def spread(request):
    return spreader(request.param)


def largest_exchange(compiled):
    """The most entries in any array that crosses between devices."""
    results = " ".join(_COLLECTIVE.findall(compiled.as_text()))
    shapes = re.findall(r"\[([\d,]+)\]", results)
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def test_a_fit_and_its_predictions(spread):
    rows, targets = spread(X), spread(Y)
    fit = linreg.ols(rows, targets)
    np.testing.assert_allclose(fit.coef, PLAIN.coef_, rtol=1e-6)
    predicted = fit.predict(rows)
    assert predicted.sharding.is_equivalent_to(targets.sharding, 1)
    np.testing.assert_allclose(predicted, PLAIN.predict(X), atol=1e-4)
    assert fit.score(rows, targets) == pytest.approx(PLAIN.score(X, Y))


def test_only_small_matrices_cross_between_devices(spread):
    """The program holds every rung of the ladder, and dependent columns climb them all."""
    dependent = np.column_stack([X[:, :2], X[:, 0] + X[:, 1]])
    compiled = jax.jit(linreg.ols).lower(spread(X), spread(Y)).compile()
    assert largest_exchange(compiled) <= 4 * 5 * 5
    fit = compiled(spread(dependent), spread(dependent[:, 2]))
    np.testing.assert_allclose(fit.coef, [1 / 3, 1 / 3, 2 / 3], rtol=1e-5)
    assert fit.rank == 2


def test_weights_on_a_mesh_of_two_axes():
    spread = spreader(AxisType.Explicit, (2, 2), ("model", "rows"))
    rows = np.where(W[:, None] == 0, np.float32("nan"), X)
    fit = linreg.ols(spread(rows), jax.numpy.asarray(Y), sample_weight=spread(W))
    peer = LinearRegression().fit(X.astype(float), Y.astype(float), W.astype(float))
    np.testing.assert_allclose(fit.coef, peer.coef_, rtol=1e-6)


def test_folds_and_chosen_rows():
    spread = spreader(AxisType.Explicit)
    scores = linreg.cross_validate(spread(X), spread(Y), cv=3)
    np.testing.assert_allclose(scores.mse, linreg.cross_validate(X, Y, cv=3).mse, rtol=1e-5)
    bad = X.copy()
    bad[3210, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 3210, column 1"):
        linreg.ols(spread(bad), spread(Y))
