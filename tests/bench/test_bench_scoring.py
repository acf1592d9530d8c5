import mpmath
import numpy as np
import pytest

from linreg.bench import Arrays, Synthetic, scoring
from linreg.bench.scoring import Scorer, least_squares_scorer
from linreg.datasets import make_problem


def test_error_is_on_standardised_columns_and_of_the_worst_member():
    scorer = Scorer(np.array([[[2.0], [0.01]], [[1.0], [0.0]]]), np.array([1.0, 100.0]))
    assert scorer([[2, 0.012], [1, 0]]) == pytest.approx(0.1)
    assert scorer([[2, 0.012], [1.5, 0]]) == pytest.approx(0.5)
    assert np.isnan(scorer([[2, 0.01], [np.nan, 0]]))


def test_small_problems_are_solved_exactly():
    X, y, _, _ = make_problem(30, 4, condition=1e12, offset=3)
    with mpmath.workdps(80):
        design = mpmath.matrix(np.column_stack([np.ones(30), X]).tolist())
        exact = [float(value) for value in mpmath.qr_solve(design, y.tolist())[0]][1:]
    assert least_squares_scorer(X, y)(exact) < 1e-15


def test_blocked_reference_counts_a_weight_as_repeated_rows(monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK_ENTRIES", 100)
    X, y, _, _ = make_problem(300, 3, batch=2, targets=2, offset=1e6, noise=1)
    counts = np.random.default_rng(0).integers(0, 4, 300)
    repeated = (np.repeat(array, counts, axis=1) for array in (X, y))
    exact = [least_squares_scorer(*member).truth for member in zip(*repeated, strict=True)]
    assert least_squares_scorer(X, y, counts)(exact) < 1e-12


def test_known_optimum_agrees_with_the_computed_one():
    with Synthetic(6000, 20, condition=1e3, scales=50).open("numpy") as arena:
        assert arena.score(least_squares_scorer(arena.X, arena.y).truth) < 1e-11


def test_dependent_columns_cannot_be_scored():
    X = np.random.default_rng(0).standard_normal((20, 2))
    for extra in (X[:, 0] + X[:, 1], np.full(20, 0.1)):
        with pytest.raises(ValueError, match="constant or dependent"):
            least_squares_scorer(np.column_stack([X, extra]), X[:, 0])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([[1], [2], [3]], [1, 2]), "does not match"),
        (([1, 2, np.nan], [1, 2, 3]), "X holds NaN"),
        (([1, 2, 3], ["a", "b", "c"]), "y must be an array of real numbers"),
        (([1, 2, 3], [1, 2, 3], [1, -1, 1]), "none of them negative"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    with pytest.raises(ValueError, match=message):
        Arrays(*arrays)
