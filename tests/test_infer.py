"""`infer` against statsmodels, on every backend."""

import pickle

import dask.array as da
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.stats.outliers_influence import variance_inflation_factor

import linreg
from linreg import backends, infer
from linreg.backends import to_host as host

N, P = 60, 3
KINDS = ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"]
STATISTICS = ["coef", "stderr", "t", "p_value", "r2", "adjusted_r2", "f", "f_p_value"]
STATISTICS += ["residual_std", "df_resid", "df_model", "n", "vif", "standardized"]


def sample(seed=0, n=N, p=P):
    """Correlated columns with offsets, noise of uneven size, and unsorted cluster labels."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) @ (np.eye(p) + 0.3 / p) + 3
    y = X @ rng.normal(size=p) / 3 + 2 + rng.normal(size=n) * (0.5 + np.abs(X[:, 0] - 3))
    return X, y, rng.integers(0, 9, n)


def options(kind, labels):
    return {"cluster": labels} if kind == "cluster" else {"cov": kind}


def ours(X, y, kind="classical", labels=None, weights=None, intercept=True, **more):
    fit = linreg.ols(X, y, sample_weight=weights, fit_intercept=intercept)
    return infer(fit, X, y, sample_weight=weights, **options(kind, labels), **more)


def theirs(X, y, kind="classical", labels=None, weights=1.0, intercept=True):
    model = sm.WLS(y, sm.add_constant(X) if intercept else X, weights)
    keywords = {"groups": labels} if kind == "cluster" else None
    return model.fit(cov_type=kind.replace("classical", "nonrobust"), cov_kwds=keywords, use_t=True)


def prediction(reference, *rows, **weights):
    """statsmodels counts clusters in the degrees of freedom of its tests, but not here."""
    predicted = reference.get_prediction(*rows, **weights)
    predicted.dist_args = (getattr(reference, "df_resid_inference", reference.df_resid),)
    return predicted


def assert_agrees(result, reference, rtol=1e-9):
    pairs = {
        "coef": reference.params,
        "stderr": reference.bse,
        "t": reference.tvalues,
        "p_value": reference.pvalues,
        "covariance": reference.cov_params(),
        "r2": reference.rsquared,
        "adjusted_r2": reference.rsquared_adj,
        "f": reference.fvalue,
        "f_p_value": reference.f_pvalue,
        "residual_std": reference.scale**0.5,
        "df_resid": reference.df_resid,
        "df_model": reference.df_model,
    }
    for name, expected in pairs.items():
        assert_allclose(host(getattr(result, name)), expected, rtol=rtol, atol=1e-200, err_msg=name)
    assert_allclose(host(result.confidence_interval(0.9)), reference.conf_int(0.1), rtol=100 * rtol)


def assert_same(result, expected, pick=lambda name, values: values, rtol=1e-9):
    for name in STATISTICS:
        values = pick(name, host(getattr(result, name)))
        assert_allclose(values, host(getattr(expected, name)), rtol=rtol, err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_matches_statsmodels_in_the_callers_array_type(backend, kind):
    X, y, labels = sample()
    arrays = [backend.to_device(array) for array in (X, y)]
    result, reference = ours(*arrays, kind, backend.to_device(labels)), theirs(X, y, kind, labels)
    assert_agrees(result, reference)

    new = X[:5] * 1.5
    predicted = prediction(reference, sm.add_constant(new))
    mean = result.mean_interval(backend.to_device(new))
    single = result.prediction_interval(backend.to_device(new), 0.8)
    assert_allclose(host(mean), predicted.conf_int(), rtol=1e-9)
    assert_allclose(host(single), predicted.conf_int(obs=True, alpha=0.2), rtol=1e-9)
    for array in (result.stderr, result.p_value, result.vif, result.covariance, mean, single):
        assert type(array) is type(arrays[0])


@pytest.mark.parametrize("name", ["jax", "cupy"])
def test_a_named_backend_returns_host_arrays(cupy, name):
    X, y, labels = sample()
    result = ours(X, y, "cluster", labels, backend=name)
    assert type(result.stderr) is np.ndarray
    assert_agrees(result, theirs(X, y, "cluster", labels))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n", [N, 40_000])
def test_fractional_weights_are_precisions_as_in_wls(kind, intercept, n):
    X, y, labels = sample(1, n)
    weights = np.random.default_rng(1).uniform(0.1, 3, n)
    result = ours(np.asfortranarray(X), y, kind, labels, weights, intercept)
    reference = theirs(X, y, kind, labels, weights, intercept)
    assert result.weighting == "precision"
    assert_agrees(result, reference, rtol=1e-8)
    design = reference.model.exog[:5]
    expected = prediction(reference, design, weights=weights[:5]).conf_int(obs=True)
    assert_allclose(result.prediction_interval(X[:5], sample_weight=weights[:5]), expected)


@pytest.mark.parametrize("kind", ["classical", "HC1", "HC3", "cluster"])
def test_a_whole_weight_repeats_the_row_and_zero_removes_it(backend, kind):
    X, y, labels = sample(2)
    counts = np.random.default_rng(2).integers(0, 4, N) * (labels != 4)
    expected = ours(
        *(np.repeat(a, counts, axis=0) for a in (X, y)), kind, np.repeat(labels, counts)
    )
    X[counts == 0], y[counts == 0] = np.nan, np.inf
    X, y, counts = map(backend.to_device, (X, y, counts))
    result = ours(X, y, kind, labels, counts)
    assert result.weighting == "frequency"
    assert_same(result, expected)


def test_the_meaning_of_weights_can_be_named():
    X, y, _ = sample()
    counts = np.arange(N) % 3
    kept = counts > 0
    precise = ours(X, y, "HC2", None, counts, weighting="precision")
    assert_agrees(precise, theirs(X[kept], y[kept], "HC2", None, counts[kept]))
    assert ours(X, y, weights=counts + 0.5, weighting="frequency").n == np.sum(counts + 0.5)


@pytest.mark.parametrize("kind", ["classical", "HC1", "cluster"])
def test_batches_and_targets_equal_their_single_fits(backend, kind):
    X, y, labels = sample(3)
    rng = np.random.default_rng(3)
    Y = np.stack([y, rng.normal(size=N)], axis=-1)
    weights = np.stack([rng.integers(0, 3, N), rng.uniform(1, 2, N)])
    result = ours(*map(backend.to_device, (X, Y)), kind, labels, backend.to_device(weights))
    interval = host(result.prediction_interval(backend.to_device(X[:5])))
    assert result.stderr.shape == (2, 1 + P, 2)
    for member, target in np.ndindex(2, 2):

        def pick(name, values, member=member, target=target):
            shared = name in ("df_resid", "df_model", "n", "vif")
            return values[member] if shared else values[member, ..., target]

        single = ours(X, Y[:, target], kind, labels, weights[member])
        assert_same(result, single, pick)
        assert_allclose(interval[member, :, target], single.prediction_interval(X[:5]))
        assert_allclose(pick("", host(result.covariance)), single.covariance)
        assert result.table(member, target=target).splitlines()[1:] == str(single).splitlines()[1:]


@pytest.mark.parametrize("kind", ["classical", "HC0", "cluster"])
def test_a_bad_member_of_a_large_batch_spoils_only_itself(kind):
    rng = np.random.default_rng(4)
    X, y, labels = (
        rng.normal(size=(3, 3000, 12, P)),
        rng.normal(size=(3, 3000, 12)),
        np.arange(12) // 2,
    )
    X[0, 1, 0, 0], X[0, 2, :, 1] = np.nan, 7.0
    with pytest.warns(linreg.ConvergenceWarning):
        result = ours(X, y, kind, labels)
    assert np.isnan(result.stderr[0, 1]).all()
    assert result.dependent == ("x1",)
    for member in [(0, 0), (0, 2), (2, 2999)]:
        single = ours(X[member], y[member], kind, labels)
        assert_same(result, single, lambda name, values, member=member: values[member])
    assert ".table(0, 0)" in repr(result)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_each_group_of_a_grouped_fit_gets_its_own_errors(cov):
    X, y, _ = sample()
    firms = np.random.default_rng(0).permutation(np.repeat(["c", "a", "d", "b"], [9, 30, 4, 17]))
    fit = linreg.ols(X, y, groups=firms)
    result = infer(fit, X, y, cov=cov, groups=firms)
    for place, firm in enumerate("abc"):
        single = ours(X[firms == firm], y[firms == firm], cov)
        assert_same(result, single, lambda name, values, place=place: values[place])
    assert np.isnan(result.stderr[3]).all()  # as many rows as parameters
    with pytest.raises(ValueError, match="Pass groups"):
        infer(fit, X, y)
    with pytest.raises(ValueError, match="same X, y"):
        infer(fit, X, y, groups=firms[::-1])


@pytest.mark.parametrize("count", [2, 300, 9000, 40_000])
def test_clusters_of_any_size_may_straddle_blocks(count):
    X, y, _ = sample(5, 40_000)
    labels = np.random.default_rng(5).permutation(40_000) % count
    result = ours(X, y, "cluster", labels)
    assert result.clusters == count
    assert_allclose(result.stderr, theirs(X, y, "cluster", labels).bse, rtol=1e-8)
    assert np.isnan(result.f) == (count <= P)


def test_clustered_hc0_has_no_small_sample_factor():
    X, y, labels = sample()
    keywords = {"groups": labels, "use_correction": False}
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds=keywords).bse
    assert_allclose(infer(linreg.ols(X, y), X, y, cov="HC0", cluster=labels).stderr, expected)


@pytest.mark.parametrize(
    "relabel",
    [
        lambda codes: [f"firm {code}" for code in codes],
        lambda codes: pd.Series([(code // 3, code % 3) for code in codes.tolist()]),
        lambda codes: codes + 2**62,
        lambda codes: codes[:, None] / 7,
        lambda codes: codes.astype("datetime64[D]"),
        lambda codes: pd.Series(codes.astype(str), dtype="category"),
        lambda codes: pl.Series(codes.astype(str)),
    ],
)
def test_labels_of_any_type(relabel):
    X, y, labels = sample()
    assert_same(ours(X, y, "cluster", relabel(labels)), ours(X, y, "cluster", labels))


def test_vif_and_standardised_coefficients():
    X, y, _ = sample()
    result, design = ours(X, y), sm.add_constant(X)
    assert_allclose(result.vif, [variance_inflation_factor(design, j) for j in range(1, 1 + P)])
    scores = (X - X.mean(axis=0)) / X.std(axis=0)
    assert_allclose(result.standardized, theirs(scores, y / y.std()).params[1:])


@pytest.mark.parametrize("kind", ["classical", "HC3", "cluster"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dependent_columns_are_named_and_the_others_keep_their_errors(kind, dtype):
    X, y, labels = sample(6)
    levels = np.eye(3)[np.arange(N) % 3]
    columns = np.column_stack([X, X[:, 0] + 1e-3 * X[:, 1], levels, np.full(N, 0.1)]).astype(dtype)
    frame = pd.DataFrame(columns, columns=["a", "b", "c", "sum", "u", "v", "w", "flat"])
    result = ours(frame, y, kind, labels)
    reference = theirs(np.column_stack([X, levels[:, 1:]]), y, kind, labels)
    rtol = 1e-9 if dtype is np.float64 else 1e-4
    assert result.dependent == ("a", "b", "sum", "u", "v", "w", "flat")
    assert "Dependent columns: a, b, sum, u, v, w, flat." in str(result)
    assert np.flatnonzero(np.isfinite(result.stderr)).tolist() == [3]
    assert_allclose(result.stderr[3], reference.bse[3], rtol=rtol)
    assert_allclose([result.f, result.df_resid], [reference.fvalue, reference.df_resid], rtol=rtol)
    expected = prediction(reference).conf_int()
    assert_allclose(result.mean_interval(frame), expected, rtol=rtol, atol=rtol)
    assert np.isnan(result.mean_interval(frame.assign(u=0.5))).all()


def test_dependent_columns_on_every_backend(backend):
    X, y, _ = sample(6)
    X[:, 2] = 2 * X[:, 1]
    result = ours(backend.to_device(X), backend.to_device(y), "HC1")
    assert result.dependent == ("x1", "x2")
    assert_allclose(host(result.stderr)[:2], theirs(X[:, :2], y, "HC1").bse[:2])


def test_a_column_of_ones_beside_the_intercept_is_as_if_dropped():
    X, y, _ = sample()
    result = ours(sm.add_constant(X), y, "HC1")
    assert result.dependent == ("x0",)
    assert_allclose(np.delete(result.stderr, 1), theirs(X, y, "HC1").bse)


def test_a_row_of_full_leverage_adds_nothing():
    X, y, _ = sample()
    result = ours(np.column_stack([X, np.arange(N) == 0]), y, "HC3")
    assert_allclose(result.stderr[:-1], theirs(X[1:], y[1:], "HC3").bse)


@pytest.mark.parametrize("solver", ["sgd", "gd", "cg"])
def test_an_iterative_fit_gives_the_statistics_of_the_optimum(solver):
    X, y, _ = sample()
    result = infer(linreg.ols(X, y, solver=solver, tol=1e-2), X, y, cov="HC1")
    assert_agrees(result, theirs(X, y, "HC1"))


@pytest.mark.parametrize("kind", ["classical", "HC0", "HC3", "cluster"])
@pytest.mark.parametrize("holder", ["sparse", "memmap", "dask", "sharded"])
def test_rows_that_are_not_one_dense_array(holder, kind, tmp_path):
    X, y, labels = sample()
    X = X * (X > 3)
    if holder == "sparse":
        held = sparse.coo_array(X)
    elif holder == "memmap":
        np.save(tmp_path / "X.npy", X)
        held = np.load(tmp_path / "X.npy", mmap_mode="r")
    elif holder == "dask":
        held = da.from_array(X, chunks=(25, P))
    else:
        mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
        with jax.enable_x64(True):
            held = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    if (holder, kind) == ("dask", "cluster"):
        with pytest.raises(TypeError, match="Dask cannot"):
            ours(held, y, kind, labels)
        return
    y_held = backends.get("jax").to_device(y) if holder == "sharded" else y
    result = infer(linreg.ols(X, y), held, y_held, **options(kind, labels))
    assert_agrees(result, theirs(X, y, kind, labels))
    if holder != "dask":
        assert_allclose(host(result.mean_interval(held)), result.mean_interval(X))


def test_frames_give_names_and_are_aligned_by_them():
    X, y, _ = sample()
    frame = pd.DataFrame(X, columns=["tv", "radio\nspots", "{press}"])
    result = infer(linreg.ols(frame, y), frame.iloc[:, ::-1], y)
    assert result.names == ("intercept", "tv", "radio\nspots", "{press}")
    assert_agrees(result, theirs(X, y))
    assert_allclose(result.mean_interval(frame.iloc[:, ::-1]), result.mean_interval(X))
    rows = str(result).splitlines()[-4:]
    assert [row.split()[0] for row in rows] == ["intercept", "tv", r"'radio\nspots'", "{press}"]
    shown = [float(cell) for cell in rows[1].split()[1:]]
    expected = [getattr(result, name)[1] for name in ("coef", "stderr", "t", "p_value")]
    expected += [*result.confidence_interval()[1], result.standardized[0], result.vif[0]]
    assert_allclose(shown, expected, rtol=0.02)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize(
    "make",
    [
        lambda X, y: linreg.ridge(X, y, 1e-6),
        lambda X, y: linreg.lasso(X, y, 0.01),
        lambda X, y: linreg.ols(X, y, positive=True),
    ],
)
def test_refuses_a_biased_fit(make):
    X, y, _ = sample()
    with pytest.raises(ValueError, match=r"penalised|constrained"):
        infer(make(X, y), X, y)


def test_takes_a_ridge_fit_without_a_penalty():
    X, y, _ = sample()
    assert_agrees(infer(linreg.ridge(X, y, 0.0), X, y), theirs(X, y))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_notices_other_data_or_weights(dtype):
    X, y = (array.astype(dtype) for array in sample()[:2])
    weights = np.linspace(1, 2, N)
    plain, weighted = linreg.ols(X, y), linreg.ols(X, y, sample_weight=weights)
    for call in (
        lambda: infer(plain, X[1:], y[1:]),
        lambda: infer(plain, X, y[::-1]),
        lambda: infer(plain, X[:, ::-1], y),
        lambda: infer(plain, X, y, sample_weight=weights),
        lambda: infer(weighted, X, y),
    ):
        with pytest.raises(ValueError, match="same X, y and sample_weight"):
            call()
    with pytest.raises(ValueError, match=r"in problem \[1\]"):
        infer(plain, np.stack([X, X + 1]), y)


def test_bad_calls_name_their_cause():
    X, y, labels = sample()
    fit, spoilt = linreg.ols(X, y), np.where(np.arange(N)[:, None] == 7, np.nan, X)
    gap = pd.Series(labels.astype(str), dtype="string").where(np.arange(N) != 5)
    for message, call in {
        "cov='HC9' is unknown": lambda: infer(fit, X, y, cov="HC9"),
        "no clustered form": lambda: infer(fit, X, y, cov="HC3", cluster=labels),
        "a label a row": lambda: infer(fit, X, y, cluster=labels[1:]),
        "no label in row 5": lambda: infer(fit, X, y, cluster=gap),
        "no label in row 7": lambda: infer(fit, X, y, cluster=spoilt[:, 0]),
        "one cluster": lambda: infer(fit, X, y, cluster=0 * labels),
        "2 features": lambda: infer(fit, X[:, :2], y),
        "NaN in row 7": lambda: infer(fit, spoilt, y),
        "negative": lambda: infer(fit, X, y, sample_weight=-np.ones(N)),
        "no degrees of freedom": lambda: ours(X[:4], y[:4]),
        "4 observations": lambda: ours(X, y, weights=np.arange(N) < 4),
        "between 0 and 1": lambda: infer(fit, X, y).confidence_interval(95),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="result of linreg"):
        infer(fit.coef, X, y)
    with pytest.raises(TypeError, match="rows themselves"):
        infer(fit, linreg.Moments.of(X, y), None)


def test_a_frame_that_holds_its_target_is_aligned_by_name():
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (20, 4)), columns=list("abwy"))
    fit, shuffled = linreg.ols(table, "y", sample_weight="w"), table[list("ybwa")].assign(c=1)
    expected = linreg.infer(fit, table[["a", "b"]], table["y"], sample_weight=table["w"])
    found = linreg.infer(fit, shuffled, "y", sample_weight="w")
    np.testing.assert_allclose(found.stderr, expected.stderr)
