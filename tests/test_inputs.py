"""Input as people hold it gives the same answer, and bad input an error that names the cause."""

import dataclasses
import pickle
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import linreg

RNG = np.random.default_rng(0)
X = RNG.integers(0, 100, (30, 3)).astype(float)
Y = RNG.integers(0, 100, 30).astype(float)
EXPECTED = np.linalg.lstsq(np.c_[X, np.ones(30)], Y)[0]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "list": np.ndarray.tolist,
    "objects": lambda a: np.vectorize(Decimal)(a),
    "read-only": read_only,
    "strided": lambda a: a.repeat(2, axis=0)[::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "unmasked": np.ma.masked_invalid,
    **{
        dtype: lambda a, dtype=dtype: a.astype(dtype)
        for dtype in ("uint8", "int64", "float16", ">f8", ">f4", ">i4", "longdouble")
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("solver", ["auto", "svd", "cg"])
def test_every_form_gives_the_same_fit(form, solver):
    held = FORMS[form]
    fit = linreg.ols(held(X), held(Y), sample_weight=held(np.ones(30)), solver=solver)
    single = form in ("float16", ">f4")
    assert fit.coef.dtype == (np.float32 if single else np.float64)
    assert_allclose(fit.coef, EXPECTED[:3], rtol=1e-6 if single else 1e-10)
    assert_allclose(fit.predict(held(X)), X @ EXPECTED[:3] + EXPECTED[3], rtol=1e-6)


def test_booleans_one_feature_and_a_column_for_y():
    assert_allclose(linreg.ols(X > 50, Y).coef, linreg.ols((X > 50) * 1.0, Y).coef)
    assert linreg.ols(X[:, 0], Y).coef.shape == (1,)
    column = linreg.ols(X, Y[:, None])
    assert (column.coef.shape, column.intercept.shape) == ((3, 1), (1,))
    assert column.score(X, Y) == pytest.approx(linreg.ols(X, Y).score(X, Y[:, None]))


def with_value(array, index, value):
    array = array.astype(object if isinstance(value, str | None) else float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((with_value(X, (7, 2), np.nan), Y), {}, ValueError, "X holds NaN in row 7, column 2"),
        ((with_value(X, (0, 1), np.inf), Y), {"solver": "gd"}, ValueError, "infinity in row 0"),
        ((with_value(X, (1, 2), np.nan)[:2], Y[:2]), {}, ValueError, "row 1, column 2"),
        ((with_value(X, (4, 0), np.nan), Y), {"solver": "cholesky"}, ValueError, "row 4"),
        ((X, with_value(Y, 3, -np.inf)), {}, ValueError, "y holds infinity in row 3"),
        ((X, Y), {"sample_weight": with_value(Y, 5, -1)}, ValueError, "negative.*row 5"),
        ((X, Y), {"sample_weight": with_value(Y, 5, np.nan)}, ValueError, "NaN in row 5"),
        ((X, Y), {"sample_weight": 0 * Y}, ValueError, "Every sample_weight is zero"),
        ((X, Y), {"sample_weight": Y[1:]}, ValueError, r"shape \(29,\).*30 rows"),
        ((X + 0j, Y), {}, TypeError, "complex"),
        ((X.astype(str), Y), {}, TypeError, "text"),
        ((with_value(X, (2, 1), "3.5"), Y), {}, TypeError, r"X\[2, 1\] is '3.5'"),
        ((with_value(X, (2, 1), None), Y), {}, TypeError, "None"),
        ((X.astype("datetime64[D]"), Y), {}, TypeError, "dates"),
        ((np.ma.masked_greater(X, 90), Y), {}, ValueError, "masked"),
        (([[1, 2], [3]], [1, 2]), {}, ValueError, "not rectangular"),
        (({"a": 1}, Y), {}, TypeError, "not dict"),
        ((X, Y[1:]), {}, ValueError, "30 rows"),
        ((X[:0], Y[:0]), {}, ValueError, "no rows"),
        ((X[:, :0], Y), {}, ValueError, "no columns"),
        ((X,), {}, TypeError, "y is missing"),
        ((np.stack([X] * 3), np.stack([Y] * 2)), {}, ValueError, "leading axes"),
        ((X, Y), {"solver": "newton"}, ValueError, "'newton'.*'cholesky'"),
        ((X, Y), {"solver": linreg.solvers.SGD}, TypeError, "instance"),
        ((X, Y), {"backend": "torch"}, ValueError, "'torch'.*numpy"),
        ((X, Y), {"tol": -1}, ValueError, "tol.*-1"),
        ((X, Y), {"max_iter": 2.5}, ValueError, "max_iter.*2.5"),
        ((X, Y), {"fit_intercept": "no"}, TypeError, "'no'"),
        ((X, Y), {"weights": Y}, TypeError, "'weights'.*sample_weight"),
        ((X, Y), {"alpha": -1}, ValueError, "alpha.*-1"),
        ((X, Y), {"alpha": np.nan}, ValueError, "alpha.*nan"),
        ((X, Y), {"alpha": [1, 2]}, ValueError, "path"),
        ((X, Y), {"penalty_factor": [1, 2]}, ValueError, "3 features"),
        ((X, Y), {"solver": "gd", "start": [1, 2]}, ValueError, r"needs \(3,\)"),
        (([10**20 + 1, 10**20], [1, 2]), {}, ValueError, "would round"),
        ((X, Y), {"solver": linreg.solvers.SGD([0.1, 0.2]), "groups": Y}, ValueError, "one learn"),
        ((X, Y), {"solver": "gd", "positive": True}, ValueError, "positive"),
    ],
)
def test_bad_input_is_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        linreg.ridge(*arguments, **options)


def test_two_frameworks_are_refused_but_lists_go_with_any():
    with pytest.raises(TypeError, match="X is a jax array and y is a numpy array"):
        linreg.ols(jnp.asarray(X), Y)
    assert isinstance(linreg.ols(jnp.asarray(X), Y.tolist()).coef, jnp.ndarray)


@pytest.mark.parametrize("backend", ["jax", "cupy"], indirect=True)
def test_results_return_in_the_callers_array_type(backend):
    hosted = linreg.ols(X.astype(">f8"), Y, backend=backend.name)
    assert type(hosted.coef) is np.ndarray
    assert_allclose(hosted.coef, EXPECTED[:3], rtol=1e-11)
    device_X = backend.to_device(X)
    resident = linreg.ols(device_X, backend.to_device(Y), backend="numpy")
    assert type(resident.coef) is type(hosted.predict(device_X)) is type(device_X)
    assert_allclose(backend.to_host(hosted.predict(device_X)), hosted.predict(X), rtol=1e-13)


def test_a_fit_is_immutable_readable_and_picklable():
    held = X.copy()
    fit = linreg.ols(held, Y)
    assert_array_equal(held, X)
    assert fit.coef.base is None or fit.coef.base.size < 10
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.rank = 0
    assert repr(fit).startswith("Fit by cholesky: converged, rank 3")
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))
    with pytest.raises(ValueError, match="2 features, but the fit has 3"):
        fit.predict(X[:, :2])


def test_a_solve_that_cannot_fit_is_refused_at_once():
    endless = np.broadcast_to(1.0, (400_000, 300_000))
    with pytest.raises(MemoryError, match=r"needs about .* bytes .* free.*cg"):
        linreg.ols(endless, endless[:, 0], solver="cholesky")
