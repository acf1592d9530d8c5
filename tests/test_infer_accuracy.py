"""`infer` against certified values, mpmath and a published table."""

import json
import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import linreg
from linreg import infer

NIST_DIGITS = {"Norris": 13, "Pontius": 12, "NoInt1": 14, "NoInt2": 14, "Filip": 7, "Longley": 12}
NIST_DIGITS |= {"Wampler1": 12, "Wampler2": 12, "Wampler3": 12, "Wampler4": 12, "Wampler5": 12}


def check_nist(data_dir, name, backend):
    certified = json.loads((data_dir / "nist" / "certified.json").read_text())[name]
    X, y = np.array(certified["x"], float), np.array(certified["y"], float)
    if certified["degree"]:
        X = X ** np.arange(1, certified["degree"] + 1)
    fit = linreg.ols(X, y, fit_intercept=certified["intercept"])
    result = infer(fit, X, y, backend=backend)
    bound = 10.0 ** -NIST_DIGITS[name]
    for field in ("stderr", "residual_std", "r2"):
        expected = np.array(certified[field], float)
        assert_allclose(
            getattr(result, field), expected, rtol=bound, atol=bound * (not expected.any())
        )
    assert result.dependent == ()


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist_certified_standard_errors(data_dir, name):
    check_nist(data_dir, name, "numpy")


def test_filip_on_every_backend(data_dir, backend):
    check_nist(data_dir, "Filip", backend)


def test_prostate_table(data_dir):
    men, table = (pd.read_csv(data_dir / f"prostate{part}.csv") for part in ("", "_table_3_2"))
    X, train = men[table.term[1:]], men.train == "T"
    X, y = ((X - X.mean()) / X.std(ddof=0))[train], men.lpsa[train]
    result = infer(linreg.ols(X, y), X, y)
    found = np.column_stack([result.coef, result.stderr, result.t])
    assert_allclose(found, table[["coef", "stderr", "z"]], atol=0.005)


def exact_stderr(X, y, cov):
    with mpmath.workdps(80):
        Z = mpmath.matrix(np.column_stack([np.ones(len(y)), X]).tolist())
        inverse = (Z.T * Z) ** -1
        influence = inverse * Z.T
        residual = mpmath.matrix(y.tolist()) - Z * (influence * mpmath.matrix(y.tolist()))
        squares = [r**2 for r in residual]
        if cov == "classical":
            squares = [sum(squares) / (Z.rows - Z.cols)] * Z.rows
        elif cov == "HC3":
            squares = [s / (1 - (Z[i, :] * influence[:, i])[0]) ** 2 for i, s in enumerate(squares)]
        rows = influence.tolist()
        return [float(mpmath.sqrt(mpmath.fdot([a * a for a in row], squares))) for row in rows]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    digits=st.integers(0, 7),
    offset=st.sampled_from([0, 1, 1e3]),
    dtype=st.sampled_from([np.float64, np.float32]),
    cov=st.sampled_from(["classical", "HC0", "HC3"]),
)
def test_error_grows_with_the_condition_number_and_not_its_square(seed, digits, offset, dtype, cov):
    rng = np.random.default_rng(seed)
    if dtype is np.float32:
        digits = min(digits, 2)
    mixing = np.logspace(0, -digits, 4)[:, None] * np.linalg.qr(rng.normal(size=(4, 4)))[0]
    columns = rng.normal(size=(25, 4)) @ mixing
    X = ((columns + offset) * 10.0 ** rng.integers(-6, 7, 4)).astype(dtype)
    y = (columns.sum(axis=1) + rng.normal(size=25) + offset).astype(dtype)
    result = infer(linreg.ols(X, y), X, y, cov=cov)
    assert result.stderr.dtype == dtype
    rtol = max(10.0 ** (digits - 13), np.finfo(dtype).eps)
    assert_allclose(result.stderr, exact_stderr(X, y, cov), rtol=rtol)


@pytest.mark.parametrize(
    "options", [{}, {"cov": "HC0"}, {"cov": "HC3"}, {"cluster": np.arange(40) % 7}]
)
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "weight_unit"),
    [(1e-170, 1e-20, 1), (1e170, 1e200, 1), (1e90, 1e90, 1), (1, 1e-200, 1), (1, 1, 1e-250)],
)
def test_units_of_any_size(options, x_unit, y_unit, weight_unit):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(40, 2)), rng.normal(size=40), rng.uniform(1, 2, 40)

    def run(X, y, weights):
        fit = linreg.ols(X, y, sample_weight=weights)
        return infer(fit, X, y, sample_weight=weights, **options)

    plain, scaled = run(X, y, weights), run(X * x_unit, y * y_unit, weights * weight_unit)
    for name in ("t", "f", "r2", "vif", "standardized"):
        assert_allclose(getattr(scaled, name), getattr(plain, name), rtol=1e-10)
    assert_allclose(scaled.residual_std / y_unit / weight_unit**0.5, plain.residual_std)
    assert_allclose(scaled.mean_interval(X * x_unit) / y_unit, plain.mean_interval(X))


def test_nanosecond_times_keep_their_last_digits():
    rng = np.random.default_rng(0)
    ticks = rng.integers(0, 5000, (30, 1))
    X, y = ticks + 1_700_000_000_000_000_000, ticks[:, 0] / 100 + rng.normal(size=30)
    assert_allclose(infer(linreg.ols(X, y), X, y).stderr[1], exact_stderr(ticks, y, "classical")[1])


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_a_constant_target_has_no_error_and_no_test(cov):
    X, y = np.random.default_rng(0).normal(size=(20, 2)), np.full(20, 0.1)
    result = infer(linreg.ols(X, y), X, y, cov=cov)
    assert result.stderr.tolist() == [0, 0, 0]
    assert np.isnan([*result.p_value[1:], result.f]).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_makes_no_copy_of_x(order):
    rng = np.random.default_rng(0)
    X, y = np.asarray(rng.normal(size=(100_000, 80)), order=order), rng.normal(size=100_000)
    fit, pairs = linreg.ols(X, y), np.arange(100_000) % 50_000
    for options in ({}, {"cov": "HC1"}, {"cov": "HC3"}, {"cluster": pairs}):
        infer(fit, X, y, **options)  # loads the kernels
        tracemalloc.start()
        try:
            infer(fit, X, y, **options)
            assert tracemalloc.get_traced_memory()[1] < X.nbytes / 4
        finally:
            tracemalloc.stop()
