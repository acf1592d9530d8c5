"""Iterators of chunks, memory maps, and host data that is fed to a device in slabs."""

import tracemalloc
import weakref

import cupy_standin
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import linreg
from linreg.backends import streamed

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6000, 4)) + np.array([0, 10, -300, 2])
Y = X @ [1.0, 2, 3, 4] + RNG.standard_normal(6000)
W = RNG.uniform(0, 2, 6000)
PLAIN, WEIGHTED = LinearRegression().fit(X, Y), LinearRegression().fit(X, Y, W)
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(target=Y, weight=W)


def cut(*arrays, height=700):
    return (tuple(a[top : top + height] for a in arrays) for top in range(0, 6000, height))


def assert_same(fit, peer):
    assert type(fit.coef) is np.ndarray
    np.testing.assert_allclose(fit.coef, peer.coef_, rtol=1e-11)
    assert fit.intercept == pytest.approx(peer.intercept_, abs=1e-9)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(streamed, "SLAB_BYTES", 24_000)


def test_tuples_lists_and_summaries_are_chunks():
    assert_same(linreg.ols(cut(X, Y)), PLAIN)
    assert_same(linreg.ols(list(cut(X, Y, W))), WEIGHTED)
    assert_same(linreg.ols(linreg.Moments.of(*chunk) for chunk in cut(X, Y)), PLAIN)
    lasso = linreg.lasso(cut(X, Y), alpha=1.5)
    np.testing.assert_allclose(lasso.coef, linreg.lasso(X, Y, 1.5).coef, rtol=1e-6)


def test_frames_and_files_with_named_targets(tmp_path):
    pq.write_table(pa.Table.from_pandas(TABLE), tmp_path / "rows.parquet")
    TABLE.to_csv(tmp_path / "rows.csv", index=False)
    with (
        pq.ParquetFile(tmp_path / "rows.parquet") as file,
        pd.read_csv(tmp_path / "rows.csv", chunksize=2500) as reader,
    ):
        for source in (
            file.iter_batches(900),
            pa.Table.from_pandas(TABLE).to_reader(900),
            reader,
            pl.from_pandas(TABLE).iter_slices(900),
            [TABLE[:3], TABLE[3:].iloc[:, ::-1]],
            TABLE,
        ):
            fit = linreg.ols(source, "target", sample_weight="weight")
            assert_same(fit, WEIGHTED)
            assert fit.feature_names == tuple("abcd")
    assert linreg.ols([TABLE], ["target", "weight"]).coef.shape == (4, 2)


def test_errors_name_the_chunk_and_the_row():
    bad = X.copy()
    bad[1405, 2] = np.nan
    with pytest.raises(ValueError, match=r"Chunk 2, which starts at row 1,400: .*row 5, column 2"):
        linreg.ols(cut(bad, Y))
    with pytest.raises(ValueError, match=r"Chunk 3, .*3 features cannot join rows with 4"):
        linreg.ols([(X, Y)] * 3 + [(X[:, :3], Y)])
    with pytest.raises(ValueError, match="'price', which names no column"):
        linreg.ols([TABLE], "price")
    with pytest.raises(TypeError, match=r"Chunk 0, .*DataFrame, and y names no column"):
        linreg.ols(iter([TABLE]))
    with pytest.raises(TypeError, match="can only be column names"):
        linreg.ols(iter([X]), Y)
    with pytest.raises(ValueError, match="only once"):
        linreg.ols(iter([]))
    with pytest.raises(TypeError, match="y is missing"):
        linreg.ols([[1.0, 2.0], [3.0, 4.0]])


def test_a_chunk_is_freed_before_the_next_is_made():
    def chunks():
        for rows, targets in cut(X, Y):
            box = [rows.copy()]
            watch = weakref.ref(box[0])
            yield box.pop(), targets
            assert watch() is None

    assert_same(linreg.ols(chunks()), PLAIN)


def test_progress_shows_a_bar(capsys, small_slabs):
    assert_same(linreg.ols(cut(X, Y), progress=True), PLAIN)
    assert "6.00k rows" in capsys.readouterr().err
    assert_same(linreg.ols(X, Y, progress=True), PLAIN)
    assert "10/10" in capsys.readouterr().err
    linreg.ols(X, Y, solver="cg", progress=True)
    assert "reading" not in capsys.readouterr().err


@pytest.mark.parametrize("unit", [1.0, 1e-200, 1e200])
def test_score_and_predict_take_chunks(unit):
    fit, expected = linreg.ols(X, Y * unit), r2_score(Y, PLAIN.predict(X), sample_weight=W)
    assert fit.score(cut(X, Y * unit, W)) == pytest.approx(expected, rel=1e-12)
    predicted = np.concat(list(fit.predict(rows for (rows,) in cut(X))))
    np.testing.assert_allclose(predicted / unit, PLAIN.predict(X))


def test_score_of_frames_and_of_odd_rows():
    fit = linreg.ols(TABLE, "target", sample_weight="weight")
    expected = WEIGHTED.score(X, Y)
    assert fit.score([TABLE[:9], TABLE[9:].iloc[:, ::-1]], "target") == pytest.approx(expected)
    ignored = (X[:2] * np.nan, Y[:2] * np.nan, np.zeros(2))
    assert fit.score([ignored, (X[:0], Y[:0]), (X, Y)]) == pytest.approx(expected)
    assert fit.score([(X, np.full(6000, 0.1))]) == 0
    with pytest.raises(ValueError, match="negative"):
        fit.score([(X, Y, W - 0.1)])


def test_a_memory_map_is_fitted_and_scored_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "SLAB_BYTES", 2**21)
    rows = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (1_500_000, 8))
    rows[:] = np.random.default_rng(1).standard_normal(rows.shape, np.float32)
    np.save(tmp_path / "y.npy", rows @ np.arange(8, dtype=np.float32) + 5)
    rows, targets = (np.load(tmp_path / name, mmap_mode="r") for name in ("X.npy", "y.npy"))
    linreg.ols(rows, targets).score(rows[:99], targets[:99])  # imports and compiles
    tracemalloc.start()
    try:
        fit = linreg.ols(rows, targets)
        fitting = tracemalloc.get_traced_memory()[1]
        score = fit.score(rows, targets)
        scoring = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose([*fit.coef, fit.intercept, score], [*range(8), 5, 1], atol=1e-5)
    assert fitting < 0.05 * rows.nbytes
    assert scoring < targets.nbytes


def test_more_than_two_to_the_31_entries():
    row = np.arange(2**10, dtype=np.int8)
    rows = linreg.backends.Rows(np.broadcast_to(row, (2**22 + 5, 2**10)))
    job = streamed.Pass(lambda _, slab: np.array([slab.n, slab.X.size]))
    total = streamed.StreamedBackend(linreg.backends.NUMPY).run(job, rows)
    assert total.tolist() == [2**22 + 5, 2**32 + 5 * 2**10]


@pytest.mark.parametrize(
    "layout",
    [
        np.asarray,
        np.asfortranarray,
        lambda a: a.astype(">f8"),
        lambda a: a[:, ::-1].copy()[:, ::-1],
    ],
)
def test_host_data_passes_through_the_gpu_once_in_slabs(standin, small_slabs, layout):
    with cupy_standin.counting() as counts:
        fit = linreg.ols(layout(X), Y, sample_weight=W, backend="cupy")
    assert_same(fit, WEIGHTED)
    sent = X.nbytes + Y.nbytes + W.nbytes
    assert sent <= counts.upload_bytes < 1.01 * sent
    assert counts.largest_upload <= streamed.SLAB_BYTES
    assert counts.peak_bytes < 0.7 * sent


def test_the_next_slab_is_sent_before_a_result_is_awaited(standin, small_slabs, monkeypatch):
    sent, finish = [], streamed.Pass.finish
    with cupy_standin.counting() as counts:
        monkeypatch.setattr(
            streamed.Pass, "finish", lambda *a: sent.append(counts.upload_bytes) or finish(*a)
        )
        linreg.ols(X, Y, backend="cupy")
    assert sent[0] >= 2 * streamed.SLAB_BYTES


def test_slabs_serve_the_whole_ladder(cupy, small_slabs):
    dependent = np.column_stack([X[:, :2], X[:, 0] + X[:, 1]])
    fit = linreg.ols(dependent, dependent[:, 2], fit_intercept=False, backend="cupy")
    np.testing.assert_allclose(fit.coef, [1 / 3, 1 / 3, 2 / 3], rtol=1e-12)
    chosen = linreg.ridge_cv(X, Y, [1.0, 1e3], backend="cupy")
    np.testing.assert_allclose(chosen.cv.mse, linreg.ridge_cv(X, Y, [1.0, 1e3]).cv.mse)
    bad = X.copy()
    bad[4321, 1] = np.inf
    with pytest.raises(ValueError, match="infinity in row 4321, column 1"):
        linreg.ols(bad, Y, backend="cupy")


@pytest.mark.parametrize("fits", [True, False])
def test_an_iterative_solver_uploads_once_if_the_data_fit(standin, small_slabs, monkeypatch, fits):
    if not fits:
        monkeypatch.setattr(cupy_standin.ledger, "DEVICE_BYTES", X.nbytes)
    solver = linreg.solvers.ConjugateGradient(form="data")
    with cupy_standin.counting() as counts:
        fit = linreg.ols(X, Y, solver=solver, backend="cupy")
    np.testing.assert_allclose(fit.coef, PLAIN.coef_, rtol=1e-6)
    assert (counts.upload_bytes < 2 * X.nbytes) == fits
    assert (counts.peak_bytes > X.nbytes) == fits


def test_jax_reads_slabs_in_float64(small_slabs, monkeypatch):
    backend, sizes = linreg.backends.get("jax"), []
    upload = backend.to_device
    monkeypatch.setattr(backend, "to_device", lambda a: sizes.append(a.nbytes) or upload(a))
    assert_same(linreg.ols(X, Y, backend="jax"), PLAIN)
    assert 0 < max(sizes) <= streamed.SLAB_BYTES
