"""Dask arrays, on the local scheduler and on a cluster of worker processes."""

import contextlib
import os
import pickle

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold

import linreg

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6000, 4)) + np.array([0, 10, -300, 2])
Y = X @ [1.0, 2, 0, 4] + RNG.standard_normal(6000)
W = RNG.uniform(0, 2, 6000)
PLAIN, WEIGHTED = LinearRegression().fit(X, Y), LinearRegression().fit(X, Y, W)
LOOPBACK = "127.0.0.1"


def spread(array, height=1500):
    return da.from_array(array, (height, -1)[: array.ndim])


def assert_same(fit, peer):
    assert type(fit.coef) is np.ndarray
    np.testing.assert_allclose(fit.coef, peer.coef_, atol=1e-11)
    assert fit.intercept == pytest.approx(peer.intercept_, abs=1e-8)


@contextlib.contextmanager
def received(get=dask.get):
    """The size in bytes of each answer that the scheduler sends back."""
    sizes = []

    def spy(*arguments, **options):
        answer = get(*arguments, **options)
        sizes.append(len(pickle.dumps(answer)))
        return answer

    with dask.config.set(scheduler=spy):
        yield sizes


@pytest.mark.parametrize(
    "chunks", [-1, (170, -1), (2500, 3), ((0, 1, 2, 0, 5997, 0), (4,)), (-1, 1)], ids=str
)
def test_any_chunking(chunks):
    rows = da.from_array(X, chunks)
    assert_same(linreg.ols(rows, spread(Y, 1234)), PLAIN)
    assert_same(linreg.ols(rows, Y, sample_weight=spread(W, 4000)), WEIGHTED)


def test_dask_targets_beside_an_array_in_memory():
    assert_same(linreg.ols(X, spread(Y), sample_weight=spread(W)), WEIGHTED)


def test_unknown_chunk_sizes():
    kept = spread(W) > 0.5
    rows, targets = spread(X)[kept], spread(Y)[kept]
    peer = LinearRegression().fit(X[W > 0.5], Y[W > 0.5])
    fit = linreg.ols(rows, targets)
    assert_same(fit, peer)
    assert np.isnan(rows.shape[0])
    np.testing.assert_allclose(fit.predict(rows).compute(), peer.predict(X[W > 0.5]))
    assert fit.score(rows, targets) == pytest.approx(peer.score(X[W > 0.5], Y[W > 0.5]))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (linreg.ols, {"tol": 0}),
        (linreg.ols, {"solver": "svd", "fit_intercept": False}),
        (linreg.ols, {"solver": "sketch"}),
        (linreg.ols, {"sample_weight": np.stack([W, W[::-1]])}),
        (linreg.ridge, {"alpha": 500.0}),
        (linreg.lasso, {"alpha": 0.5, "sample_weight": W}),
        (linreg.ols, {"positive": True}),
        (linreg.lasso, {"alpha": 0.5, "l1_ratio": 0.5, "positive": True}),
        (linreg.lasso_path, {"alphas": 4}),
        (linreg.ridge_path, {"alphas": 3}),
        (linreg.ridge_cv, {}),
        (linreg.ridge_cv, {"cv": 3}),
        (linreg.lasso_cv, {"alphas": 8, "cv": 3}),
    ],
)
def test_the_answer_in_memory_comes_back_without_the_rows(function, options):
    with received() as sizes:
        fit = function(spread(X), spread(Y), **options)
    expected = function(X, Y, **options)
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-9)
    if expected.cv:
        np.testing.assert_allclose(fit.cv.mse, expected.cv.mse, rtol=1e-9)
    assert max(sizes) < X.nbytes / 15


def test_shuffled_folds_and_many_targets():
    targets, folds = np.column_stack([Y, W]), KFold(3, shuffle=True, random_state=0)
    scores = linreg.cross_validate(spread(X), spread(targets), cv=folds)
    np.testing.assert_allclose(scores.mse, linreg.cross_validate(X, targets, cv=folds).mse)
    fit = linreg.ridge(spread(X), spread(targets), [1.0, 900.0])
    np.testing.assert_allclose(fit.coef, linreg.ridge(X, targets, [1.0, 900.0]).coef, atol=1e-11)


def test_dependent_and_wide_problems():
    dependent = np.column_stack([X[:, :2], X[:, 0] + X[:, 1]])
    fit = linreg.ols(spread(dependent), spread(dependent[:, 2]), fit_intercept=False)
    np.testing.assert_allclose(fit.coef, [1 / 3, 1 / 3, 2 / 3], rtol=1e-12)
    assert_same(linreg.ols(spread(X[:3], 2), spread(Y[:3])), LinearRegression().fit(X[:3], Y[:3]))


def test_integers_beyond_float64_keep_their_digits():
    elapsed = 7 * np.arange(6000)
    fit = linreg.ols(spread(1_700_000_000_000_000_001 + elapsed), spread(2.0 * elapsed))
    assert fit.coef[0] == pytest.approx(2, rel=1e-13)


def test_rows_of_weight_zero_may_fill_whole_chunks():
    rows, weights = X.copy(), W.copy()
    rows[:3000], weights[:3000] = np.nan, 0
    fit = linreg.ols(spread(rows), spread(Y), sample_weight=spread(weights))
    assert_same(fit, LinearRegression().fit(X[3000:], Y[3000:], W[3000:]))


def test_predictions_are_lazy():
    fit, path = linreg.ols(X, Y), linreg.ridge_path(X, Y, [1.0, 1e4])
    with received() as sizes:
        predicted, along = fit.predict(da.from_array(X, (1000, 3))), path.predict(spread(X))
    assert not sizes
    assert predicted.chunks == ((1000,) * 6,)
    np.testing.assert_allclose(predicted.compute(), PLAIN.predict(X))
    np.testing.assert_allclose(along.compute(), path.predict(X))
    np.testing.assert_allclose(path.score(spread(X), spread(Y)), path.score(X, Y))


def test_cupy_chunks(cupy):
    def on_gpu(array):
        return spread(array).map_blocks(cupy.asarray, meta=np.empty((0,) * array.ndim))

    with dask.config.set(scheduler="synchronous"):
        assert_same(linreg.ols(spread(X), spread(Y), backend="cupy"), PLAIN)
        assert_same(linreg.ols(on_gpu(X), Y, solver="qr", sample_weight=W), WEIGHTED)
        fit = linreg.ols(on_gpu(X), spread(Y))
        assert fit.score(on_gpu(X), spread(Y)) == pytest.approx(PLAIN.score(X, Y))
        first = fit.predict(on_gpu(X)).to_delayed()[0].compute()
    assert isinstance(first, cupy.ndarray)
    np.testing.assert_allclose(cupy.asnumpy(first), PLAIN.predict(X[:1500]))


def test_bad_input_is_named():
    bad = X.copy()
    bad[4321, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 4321, column 1"):
        linreg.ols(spread(bad, 300), spread(Y))
    with pytest.raises(ValueError, match="masked"):
        linreg.ols(da.ma.masked_invalid(spread(bad)), spread(Y))
    with pytest.raises(ValueError, match="only rows may be spread"):
        linreg.ols(spread(X)[None], spread(Y)[None])
    with pytest.raises(TypeError, match="to_dask_array"):
        linreg.ols(spread(X).to_dask_dataframe(), spread(Y))
    with pytest.raises((TypeError, ValueError), match="groups"):
        linreg.ols(spread(X), spread(Y), groups=np.arange(6000) % 2)


def test_progress(capsys):
    assert_same(linreg.ols(spread(X), spread(Y), progress=True), PLAIN)
    assert "reading" in capsys.readouterr().err


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=None,
            # Even without a dashboard, the scheduler opens a port for HTTP.
            scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        workers = map(psutil.Process, client.run(os.getpid).values())
        sockets = [each for p in (psutil.Process(), *workers) for each in p.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {LOOPBACK}
        yield client


def test_a_cluster_fits_in_two_round_trips(client):
    rows, targets = client.persist([spread(X, 300), spread(Y, 300)])
    with received(client.get) as sizes:
        fit = linreg.ols(rows, targets)
        assert len(sizes) == 2
        score, chosen = fit.score(rows, targets), linreg.ridge_cv(rows, targets)
        careful = linreg.ols(rows, targets, solver="svd")
    assert max(sizes) < 2000
    assert_same(fit, PLAIN)
    assert_same(careful, PLAIN)
    assert score == pytest.approx(PLAIN.score(X, Y))
    assert chosen.alpha == pytest.approx(linreg.ridge_cv(X, Y).alpha)


def test_progress_on_a_cluster(client, capsys):
    with client.as_current(), dask.config.set(scheduler=client):
        assert_same(linreg.ols(spread(X), spread(Y), progress=True), PLAIN)
    assert "100%" in capsys.readouterr().out


def test_a_worker_that_dies_during_a_fit_changes_nothing(client, tmp_path):
    marker = tmp_path / "died"

    def die_once(chunk, block_id=None):
        if block_id[0] == 12 and not marker.exists():
            marker.touch()
            os._exit(1)
        return chunk

    rows, targets = spread(X, 300), spread(Y, 300)
    with received(client.get):
        undisturbed = linreg.ols(rows, targets)
        fit = linreg.ols(rows.map_blocks(die_once, meta=rows._meta), targets)
    assert marker.exists()
    assert np.array_equal(fit.coef, undisturbed.coef)
    assert_same(fit, PLAIN)
