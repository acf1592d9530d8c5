"""Cross-validation against fits that really leave the rows out."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import linear_model, model_selection

import linreg

ALPHAS = np.geomspace(1e-3, 1e3, 5)


def problem(n=48, p=6, k=None, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) + 3
    Y = X[:, :3] @ rng.normal(size=(3, k or 1)) + rng.normal(size=(n, k or 1)) + 2
    return X, Y if k else Y[:, 0]


def refitted(fit, X, y, pairs, alphas, weights=None, **options):
    """(folds, alphas, targets): the held-out errors of one separate fit each."""
    Y, weights = y.reshape(len(y), -1), np.ones(len(y)) if weights is None else weights
    errors = []
    for train, test in pairs:
        test = test[weights[test] > 0]
        fits = [fit(X[train], Y[train], a, sample_weight=weights[train], **options) for a in alphas]
        squares = np.array([(each.predict(X[test]) - Y[test]) ** 2 for each in fits])
        errors.append(np.average(squares, axis=1, weights=weights[test]))
    return np.array(errors)


def folds(n, count=4):
    return list(model_selection.KFold(count).split(np.arange(n)))


def left_out(X, y, alphas, weights=None, **options):
    """(alphas, targets)."""
    shares = np.ones(len(y)) if weights is None else weights
    pairs = [pair for pair in folds(len(y), len(y)) if shares[pair[1]] > 0]
    errors = refitted(linreg.ridge, X, y, pairs, alphas, weights, **options)
    return np.average(errors, axis=0, weights=shares[shares > 0])


def test_cross_validate_matches_scikit_learn(backend):
    X, y = problem()
    scores = linreg.cross_validate(backend.to_device(X), backend.to_device(y), cv=4)
    scoring = {"mse": "neg_mean_squared_error", "r2": "r2"}
    peer = model_selection.cross_validate(linear_model.Ridge(1e-14), X, y, cv=4, scoring=scoring)
    np.testing.assert_allclose(backend.to_host(scores.mse), -peer["test_mse"], rtol=1e-10)
    np.testing.assert_allclose(backend.to_host(scores.r2), peer["test_r2"], rtol=1e-10)


@pytest.mark.parametrize("shape", [(48, 6), (16, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("cv", [None, 4])
def test_ridge_cv_on_every_backend(backend, shape, cv):
    X, y = problem(*shape)
    fit = linreg.ridge_cv(backend.to_device(X), backend.to_device(y), ALPHAS, cv=cv)
    if cv is None:
        expected = left_out(X, y, ALPHAS)[:, 0]
    else:
        expected = refitted(linreg.ridge, X, y, folds(len(y)), ALPHAS).mean(axis=(0, 2))
    np.testing.assert_allclose(backend.to_host(fit.cv.mse), expected, rtol=1e-8)
    assert fit.alpha == ALPHAS[expected.argmin()]
    peer = linear_model.Ridge(fit.alpha).fit(X, y)
    np.testing.assert_allclose(backend.to_host(fit.coef), peer.coef_, rtol=1e-8)


def test_lasso_cv_matches_scikit_learn(backend):
    X, y = problem()
    fit = linreg.lasso_cv(backend.to_device(X), backend.to_device(y), 20, cv=4)
    peer = linear_model.LassoCV(alphas=20, cv=4, tol=1e-13, max_iter=10**5).fit(X, y)
    np.testing.assert_allclose(backend.to_host(fit.cv.alphas), peer.alphas_, rtol=1e-12)
    np.testing.assert_allclose(backend.to_host(fit.cv.fold_mse), peer.mse_path_.T, rtol=1e-5)
    assert fit.alpha == pytest.approx(peer.alpha_, rel=1e-12)
    np.testing.assert_allclose(backend.to_host(fit.coef), peer.coef_, atol=1e-8)


def awkward(kind, n, p):
    X, y = problem(n, p, k=2)
    if kind == "units":
        X = X * np.geomspace(1e-6, 1e6, p)
    elif kind == "offset":
        X, y = np.round(X * 64) / 64 + 2.0**16, y + 1e4
    elif kind == "collinear":
        X = X[:, :1] + 1e-6 * X
    elif kind == "dummies":
        X[:, :3] = np.eye(3)[np.arange(n) % 3]
    elif kind == "lone level":
        X[:, -1] = np.arange(n) == 5
    elif kind == "exact":
        y = X[:, :2] + 1e-5 * y
    elif kind == "tiny":
        X = X * 1e-120
    return X, y


KINDS = ["plain", "units", "offset", "collinear", "dummies", "lone level", "exact", "tiny"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(24, 5), (12, 11), (10, 30)], ids=str)
@pytest.mark.parametrize("alphas", [[1e-9, 1e-4, 0.1, 10, 1e9], [0, 1]], ids=["broad", "zero"])
def test_ridge_curves_equal_separate_fits(kind, shape, alphas):
    X, Y = awkward(kind, *shape)
    by_folds = linreg.ridge_cv(X, Y, alphas, cv=4, alpha_per_target=True)
    expected = refitted(linreg.ridge, X, Y, folds(len(Y)), alphas)
    np.testing.assert_allclose(by_folds.cv.fold_mse, expected, rtol=1e-6)
    by_rows = linreg.ridge_cv(X, Y, alphas, alpha_per_target=True)
    np.testing.assert_allclose(by_rows.cv.mse, left_out(X, Y, alphas), rtol=1e-6)
    np.testing.assert_allclose(
        by_folds.predict(X), linreg.ridge(X, Y, by_folds.alpha).predict(X), 1e-6
    )


@pytest.mark.parametrize("shape", [(24, 5), (12, 30)], ids=["tall", "wide"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_weights_and_free_columns(shape, fit_intercept):
    X, Y = problem(*shape, k=2)
    weights = np.arange(len(Y)) % 4 * 1.5
    X[weights == 0] = np.nan
    options = {"fit_intercept": fit_intercept, "penalty_factor": np.arange(shape[1]) % 30 / 2}
    shared = {"sample_weight": weights, "alpha_per_target": True, **options}
    pairs = folds(len(Y))
    np.testing.assert_allclose(
        linreg.ridge_cv(X, Y, ALPHAS, **shared).cv.mse, left_out(X, Y, ALPHAS, weights, **options)
    )
    for choose, fit in (linreg.ridge_cv, linreg.ridge), (linreg.lasso_cv, linreg.lasso):
        expected = refitted(fit, X, Y, pairs, ALPHAS, weights, **options)
        np.testing.assert_allclose(choose(X, Y, ALPHAS, cv=4, **shared).cv.fold_mse, expected, 1e-5)
    scores = linreg.cross_validate(X, Y, cv=4, alpha=[1, 2], sample_weight=weights, **options)
    train, test = pairs[1]
    fit = linreg.ridge(X[train], Y[train], [1, 2], sample_weight=weights[train], **options)
    assert scores.r2[1] == pytest.approx(fit.score(X[test], Y[test], weights[test]))


@pytest.mark.parametrize("shape", [(48, 6), (16, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("place", ["entry", "row", "target"])
@pytest.mark.parametrize("row", [0, 6])
def test_a_wild_value_does_not_reach_the_fit_that_leaves_it_out(shape, place, row):
    X, y = problem(*shape)
    # The wild row is tested in the first split, left out of the second, and trained on in the last.
    n, others = len(y), np.setdiff1d(np.arange(len(y)), [row])
    pairs = [(others, [row]), (others[4:], others[:4]), (np.r_[row, others[4:]], others[:4])]
    X[row, : {"entry": 1, "row": None, "target": 0}[place]] *= 1e9
    y[row] *= 1e9 if place == "target" else 1
    for cv in [tuple(map(np.asarray, pair)) for pair in pairs], folds(n):
        expected = refitted(linreg.ridge, X, y, cv, ALPHAS)[..., 0]
        np.testing.assert_allclose(linreg.ridge_cv(X, y, ALPHAS, cv=cv).cv.fold_mse, expected, 1e-5)
        np.testing.assert_allclose(
            linreg.cross_validate(X, y, cv=cv, alpha=1).mse, expected[:, 2], 1e-5
        )
    with warnings.catch_warnings():
        if place == "row" and shape[1] > n:  # trained on, it makes all the columns nearly equal
            warnings.simplefilter("ignore", linreg.ConvergenceWarning)
        expected = refitted(linreg.lasso, X, y, cv, [0.1])[..., 0]
        np.testing.assert_allclose(linreg.lasso_cv(X, y, [0.1], cv=cv).cv.fold_mse, expected, 1e-4)
    np.testing.assert_allclose(
        linreg.ridge_cv(X, y, ALPHAS).cv.mse, left_out(X, y, ALPHAS)[:, 0], 1e-5
    )


def test_ill_conditioned_folds_on_every_backend(backend):
    X, y = problem()
    X = X[:, :1] + 1e-7 * X
    scores = linreg.cross_validate(backend.to_device(X), backend.to_device(y), cv=4)
    expected = refitted(linreg.ridge, X, y, folds(48), [0])[:, 0, 0]
    np.testing.assert_allclose(backend.to_host(scores.mse), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.KFold(5, shuffle=True, random_state=0),
        model_selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
        model_selection.ShuffleSplit(4, train_size=30, test_size=10, random_state=0),
        model_selection.TimeSeriesSplit(3, gap=2),
        model_selection.LeaveOneOut(),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_splitters(splitter, monkeypatch):
    X, y = problem()
    monkeypatch.setattr("linreg.selection.splits._PIECE_ENTRIES", 1)
    monkeypatch.setattr(linreg.backends.NUMPY, "block_bytes", 1)
    expected = refitted(linreg.ridge, X, y, splitter.split(X), [2.0])[:, 0, 0]
    for cv in splitter, splitter.split(X):
        np.testing.assert_allclose(linreg.cross_validate(X, y, cv=cv, alpha=2).mse, expected)
    fit = linreg.ridge_cv(X, y, ALPHAS, cv=splitter)
    np.testing.assert_allclose(fit.coef, linreg.ridge(X, y, fit.alpha).coef)


def test_repeated_rows_masks_and_uneven_folds():
    X, y = problem(47)
    train, test = np.random.default_rng(0).integers(47, size=(2, 30))
    mask = np.arange(47) % 3 == 0
    pairs = [(train, test), (np.flatnonzero(~mask), np.flatnonzero(mask))]
    scores = linreg.cross_validate(X, y, cv=[(train.tolist(), test - 47), (~mask, mask)])
    np.testing.assert_allclose(scores.mse, refitted(linreg.ridge, X, y, pairs, [0])[:, 0, 0])
    expected = refitted(linreg.ridge, X, y, folds(47, 5), [0])[:, 0, 0]
    np.testing.assert_allclose(linreg.cross_validate(X, y).mse, expected)


@pytest.mark.parametrize("call", [linreg.cross_validate, linreg.ridge_cv, linreg.lasso_cv])
def test_ten_folds_and_the_refit_read_each_row_once(call):
    class Counting(type(linreg.backends.NUMPY)):
        read_rows = 0

        def gram(self, rows, frame, **options):
            self.read_rows += rows.n
            return linreg.backends.NUMPY.gram(rows, frame, **options)

        def fold(self, function, rows, *arguments, **options):
            self.read_rows += rows.n
            return super().fold(function, rows, *arguments, **options)

    backend = Counting()
    call(*problem(500), cv=10, backend=backend)
    assert backend.read_rows == 500


@pytest.mark.parametrize(
    ("choose", "cv"), [(linreg.ridge_cv, None), (linreg.ridge_cv, 4), (linreg.lasso_cv, 4)]
)
def test_many_targets_are_scored_in_blocks(choose, cv, monkeypatch):
    X, Y = problem(k=7)
    Y[:, ::2] += 20 * np.random.default_rng(0).normal(size=(48, 4))
    monkeypatch.setattr("linreg.selection.validation._TARGET_BLOCK", 3)
    monkeypatch.setattr("linreg.selection.validation._PATH_ENTRIES", 60)
    fit = choose(X, Y, ALPHAS, cv=cv, alpha_per_target=True)
    assert len(set(fit.alpha)) > 1
    for target in range(7):
        alone = choose(X, Y[:, target], ALPHAS, cv=cv)
        assert fit.alpha[target] == alone.alpha
        np.testing.assert_allclose(fit.coef[:, target], alone.coef)
        assert fit.intercept[target] == pytest.approx(alone.intercept)


def test_leave_one_out_matches_scikit_learn():
    X, Y = problem(k=3)
    peer = linear_model.RidgeCV(ALPHAS, gcv_mode="svd", store_cv_results=True).fit(X, Y)
    fit = linreg.ridge_cv(X, Y, ALPHAS)
    np.testing.assert_allclose(fit.cv.mse, peer.cv_results_.mean(axis=(0, 1)))
    assert (fit.alpha, fit.cv.fold_mse) == (peer.alpha_, None)


@pytest.mark.parametrize("choose", [linreg.ridge_cv, linreg.lasso_cv])
def test_the_default_grid_follows_the_units(choose):
    X, y = problem()
    fit, scaled = choose(X, y), choose(X * 1e8, y * 1e-3)
    assert fit.cv.alphas.min() < fit.alpha < fit.cv.alphas.max()
    np.testing.assert_allclose(scaled.coef * 1e11, fit.coef, atol=1e-6)


@pytest.mark.parametrize("shape", [(48, 6), (16, 40)], ids=["tall", "wide"])
def test_sparse_float32_frames_and_positive(shape):
    X, y = problem(*shape)
    X = np.where(X > 3, X, 0).astype(np.float32).astype(float)
    for choose, fit in (linreg.ridge_cv, linreg.ridge), (linreg.lasso_cv, linreg.lasso):
        expected = choose(X, y, ALPHAS[1:], cv=4).cv.mse
        for other in scipy.sparse.csr_array(X), X.astype(np.float32), pd.DataFrame(X):
            np.testing.assert_allclose(choose(other, y, ALPHAS[1:], cv=4).cv.mse, expected, 1e-4)
        expected = refitted(fit, X, y, folds(len(y)), ALPHAS, positive=True)[..., 0]
        np.testing.assert_allclose(
            choose(X, y, ALPHAS, cv=4, positive=True).cv.fold_mse, expected, 1e-5
        )


def test_folds_that_run_out_of_steps_are_reported():
    X, y = problem(100, 60)
    with pytest.warns(linreg.ConvergenceWarning) as caught:
        linreg.lasso_cv(X, y, [1e-3], max_iter=1)
    assert "folds' scores" in str(caught[0].message)


@pytest.mark.parametrize("call", [linreg.cross_validate, linreg.ridge_cv, linreg.lasso_cv])
@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"cv": 1}, ValueError, "from 2 to 48"),
        ({"cv": "five"}, TypeError, "number of folds"),
        ({"cv": []}, ValueError, "no splits"),
        ({"cv": [([0, 1], [])]}, ValueError, "test rows of split 0"),
        ({"cv": [([0, 48], [3])]}, ValueError, "row 48"),
        ({"cv": [([0.5], [3])]}, TypeError, "whole numbers"),
        ({"cv": 4, "sample_weight": np.arange(48) > 11}, ValueError, "test row of fold 0"),
        ({"sample_weight": np.r_[-1, np.ones(47)]}, ValueError, "negative"),
        ({"sample_weight": np.ones((2, 48))}, ValueError, "one problem"),
        ({"groups": np.arange(48) % 2}, TypeError, "GroupKFold"),
    ],
)
def test_bad_settings_are_named(call, settings, kind, message):
    with pytest.raises(kind, match=message):
        call(*problem(), **settings)


@pytest.mark.parametrize("call", [linreg.cross_validate, linreg.ridge_cv, linreg.lasso_cv])
@pytest.mark.parametrize("shape", [(48, 6), (16, 40)], ids=["tall", "wide"])
def test_bad_data_are_named(call, shape):
    X, y = problem(*shape)
    with pytest.raises(TypeError, match="rows themselves"):
        call(linreg.Moments.of(X, y))
    X[13, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in row 13, column 2"):
        call(X, y)


@pytest.mark.parametrize("search", [linreg.ridge_cv, linreg.lasso_cv])
def test_errors_too_small_to_square_choose_no_alpha(search):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 2)), rng.normal(size=20)
    with pytest.raises(ValueError, match="Rescale y"):
        search(X, 1e-170 * y, 3)
    assert search(X, np.ones(20), 3).intercept == 1


def test_a_traced_alpha_is_refused():
    jax = pytest.importorskip("jax")
    X, y = map(jax.numpy.asarray, problem())
    with pytest.raises(TypeError, match="JAX cannot trace it"):
        jax.grad(lambda alpha: linreg.cross_validate(X, y, alpha=alpha).mse.sum())(1.0)
