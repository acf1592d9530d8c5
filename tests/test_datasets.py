import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from linreg import datasets
from linreg.datasets import SPECTRA, make_problem


def singular_values(X):
    return np.linalg.svd((X - X.mean(axis=0)) / X.std(axis=0), compute_uv=False)


def lstsq(X, y):
    return np.linalg.lstsq(np.column_stack([np.ones(len(X)), X]), y)[0]


@settings(max_examples=40)
@given(
    columns=st.integers(2, 12),
    power=st.floats(0, 10),
    spectrum=st.sampled_from(list(SPECTRA)),
    tails=st.sampled_from([None, 2.5]),
    seed=st.integers(0, 1000),
)
def test_condition_number_is_that_of_the_standardised_columns(
    columns, power, spectrum, tails, seed
):
    options = {"spectrum": spectrum, "tails": tails, "seed": seed, "scales": 1e3, "offset": 2}
    X = make_problem(200, columns, condition=10**power, **options).X
    values = singular_values(X)
    assert values[0] / values[-1] == pytest.approx(10**power, rel=1e-4)
    np.testing.assert_allclose(X.std(axis=0), np.geomspace(1, 1e3, columns))
    np.testing.assert_allclose(X.mean(axis=0), 2 * X.std(axis=0))


@pytest.mark.parametrize(
    ("spectrum", "expected"),
    [
        ("geometric", [27, 9, 3, 1]),
        ("linear", [27, 55 / 3, 29 / 3, 1]),
        ("clustered", [27, 27, 1, 1]),
        ("one-large", [27, 1, 1, 1]),
        ("one-small", [27, 27, 27, 1]),
    ],
)
def test_spectrum_shapes(spectrum, expected):
    values = singular_values(make_problem(50, 4, condition=27, spectrum=spectrum).X)
    np.testing.assert_allclose(values / values[-1], expected)


@pytest.mark.parametrize("block_entries", [64, 700, 1 << 21])
def test_noisy_optimum_is_exact_however_the_blocks_fall(monkeypatch, block_entries):
    monkeypatch.setattr(datasets, "_BLOCK_ENTRIES", block_entries)
    X, y, coef, intercept = make_problem(37, 3, batch=5, targets=2, noise=3, offset=4)
    assert [a.shape for a in (X, y, coef, intercept)] == [(5, 37, 3), (5, 37, 2), (5, 3, 2), (5, 2)]
    assert len(np.unique(X[..., 0])) == 5 * 37
    for member in range(5):
        expected = np.vstack([intercept[member], coef[member]])
        np.testing.assert_allclose(lstsq(X[member], y[member]), expected, atol=1e-10)
    assert np.std(y - X @ coef - intercept[:, None]) == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-4)])
def test_made_on_each_device(backend, dtype, tolerance):
    if backend.name not in datasets.backends.NAMES:
        pytest.skip("not a backend that has a name")
    problem = make_problem(60, 3, dtype=dtype, tails=5, backend=backend.name)
    assert datasets.backends.of(problem.X).name == backend.name
    X, y, coef, intercept = map(backend.to_host, problem)
    assert X.dtype == y.dtype == dtype
    np.testing.assert_array_equal(coef, make_problem(60, 3).coef)
    np.testing.assert_allclose(lstsq(X, y), [intercept, *coef], atol=tolerance)


def test_correlation_falls_with_distance():
    X = make_problem(100, 4, correlation=-0.8).X
    np.testing.assert_allclose(np.corrcoef(X.T)[0], [1, -0.8, 0.64, -0.512])


def test_tails_make_some_rows_far_longer():
    light, heavy = (np.abs(make_problem(5000, 2, tails=tails).X).max() for tails in (None, 2))
    assert light < 5 < 15 < heavy


def test_seed_fixes_the_problem():
    first, again, other = (make_problem(20, 1, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.y, again.y)
    assert not np.array_equal(first.X, other.X)


@pytest.mark.parametrize(
    "bad",
    [
        {"rows": 3},
        {"columns": 0},
        {"batch": 0},
        {"dtype": "int32"},
        {"condition": 0.5},
        {"condition": np.nan},
        {"spectrum": "flat"},
        {"correlation": 1.0},
        {"tails": 0},
        {"scales": 0},
        {"noise": np.inf},
        {"backend": "torch"},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        make_problem(**{"rows": 10, "columns": 3, **bad})


def test_oversize_problem_is_refused_with_its_size():
    with pytest.raises(MemoryError, match="needs 808,000,000,000,000 bytes"):
        make_problem(10**12, 100)
