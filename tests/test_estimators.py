"""The estimators against scikit-learn's checks, and against its own estimators."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import linreg
from linreg import estimators

INCREMENTAL = ["LinearRegression", "Ridge", "Lasso", "ElasticNet"]
TIGHT = {"tol": 1e-13, "max_iter": 100_000}
ALPHAS = np.geomspace(0.01, 100, 12)


def sample(targets=None):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 5)) @ (np.eye(5) + 0.2) + 2
    coef = np.array([[3, -2, 0, 0, 1], [0.1, 0, 0, 0.2, 0]]).T
    Y = X @ coef + rng.normal(size=(60, 2)) * np.linspace(0.3, 4, 60)[:, None]
    return X, Y[:, 0] if targets is None else Y[:, :targets], rng.uniform(0.5, 2, 60)


def pair(name, **parameters):
    return getattr(estimators, name)(**parameters), getattr(linear_model, name)(**parameters)


def assert_same(ours, theirs, X, *attributes):
    for name in ("coef_", "intercept_", "n_features_in_", *attributes):
        found, expected = getattr(ours, name), getattr(theirs, name)
        assert np.shape(found) == np.shape(expected), name
        assert_allclose(found, expected, rtol=1e-5, atol=1e-7, err_msg=name)
    assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.filterwarnings("ignore:fit keeps no summary")  # some checks call both in turn
@pytest.mark.parametrize("name", estimators.__all__)
def test_passes_scikit_learns_checks(name, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    estimator = getattr(estimators, name)()
    assert {result["status"] for result in check_estimator(estimator)} == {"passed"}
    check_dataframe_column_names_consistency(name, estimator)


@pytest.mark.parametrize("name", estimators.__all__)
def test_has_scikit_learns_parameters_and_defaults(name):
    ours, theirs = pair(name)
    assert ours.get_params() == theirs.get_params() | {"backend": None}


@pytest.mark.parametrize("targets", [None, 1, 2])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("LinearRegression", {}),
        ("LinearRegression", {"positive": True, "n_jobs": 1}),
        ("LinearRegression", {"fit_intercept": False, "copy_X": False}),
        ("Ridge", {"alpha": 7.0}),
        ("Lasso", {"alpha": 0.1, **TIGHT}),
        (
            "Lasso",
            {"alpha": 0.1, "positive": True, "selection": "random", "random_state": 0, **TIGHT},
        ),
        ("ElasticNet", {"alpha": 0.1, "l1_ratio": 0.3, **TIGHT}),
    ],
)
def test_agrees_with_scikit_learn(name, parameters, targets):
    X, y, weights = sample(targets)
    ours, theirs = (each.fit(X.copy(), y, weights) for each in pair(name, **parameters))
    assert_same(ours, theirs, X)
    assert ours.score(X, y, weights) == pytest.approx(theirs.score(X, y, weights))


@pytest.mark.parametrize("solver", ["svd", "cholesky", "lsqr", "sparse_cg", "saga", "qr", "cg"])
def test_ridge_takes_either_librarys_solver_names(solver):
    X, Y, _ = sample(2)
    ours = estimators.Ridge([1.0, 50.0], solver=solver, tol=1e-8).fit(X, Y)
    assert_same(ours, linear_model.Ridge(np.array([1.0, 50.0])).fit(X, Y), X)
    assert ours.solver_ == (solver if solver in ("qr", "cg") else "cholesky")


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("parameters", "targets"),
    [
        ({}, None),
        ({"alphas": 3}, None),
        ({}, 2),
        ({"alpha_per_target": True}, 2),
        ({"cv": 5}, None),
        ({"cv": 5}, 2),
        ({"cv": KFold(3, shuffle=True, random_state=0), "scoring": "neg_mean_squared_error"}, None),
        ({"scoring": "neg_mean_absolute_error"}, None),
        ({"store_cv_results": True}, None),
    ],
)
def test_ridge_cv_chooses_as_scikit_learn_does(parameters, targets, weighted):
    X, y, weights = sample(targets)
    both = pair("RidgeCV", **{"alphas": ALPHAS} | parameters)
    ours, theirs = (each.fit(X, y, weights if weighted else None) for each in both)
    stored = ["cv_results_"] * ours.store_cv_results
    assert_same(ours, theirs, X, "alpha_", "best_score_", *stored)


@pytest.mark.parametrize("parameters", [{"alphas": 15, "eps": 0.01}, {"alphas": ALPHAS, "cv": 3}])
def test_lasso_cv_chooses_as_scikit_learn_does(parameters):
    X, y, weights = sample()
    ours, theirs = (each.fit(X, y, weights) for each in pair("LassoCV", **parameters, **TIGHT))
    assert_same(ours, theirs, X, "alpha_", "alphas_", "mse_path_")


@pytest.mark.parametrize("name", ["RidgeCV", "LassoCV"])
def test_groups_reach_the_splitter(name):
    (X, y, _), groups = sample(), np.arange(60) % 6
    ours, _ = pair(name, alphas=ALPHAS, cv=GroupKFold(3))
    expected = clone(ours).set_params(cv=list(GroupKFold(3).split(X, y, groups))).fit(X, y)
    assert_array_equal(ours.fit(X, y, groups=groups).fit_.cv.mse, expected.fit_.cv.mse)


@pytest.mark.parametrize("cv", [None, 3])
def test_groups_that_no_splitter_would_see_are_refused(cv):
    X, y, _ = sample()
    with pytest.raises(ValueError, match="no use of groups"):
        estimators.RidgeCV(cv=cv).fit(X, y, groups=np.arange(60) % 6)


def test_folds_of_one_row_choose_by_squared_error():
    X, y, _ = sample()
    expected = linear_model.RidgeCV(ALPHAS).fit(X, y).alpha_
    assert estimators.RidgeCV(ALPHAS, cv=KFold(60)).fit(X, y).alpha_ == expected > ALPHAS[0]


def test_one_target_in_a_column_has_one_alpha():
    X, y, _ = sample(1)
    ours, theirs = (each.fit(X, y) for each in pair("RidgeCV", alpha_per_target=True))
    assert_array_equal(ours.alpha_, theirs.alpha_, strict=True)


@pytest.mark.parametrize("tol", [-1, "tight"])
def test_a_bad_tolerance_is_refused(tol):
    with pytest.raises(ValueError, match="tol must be"):
        estimators.Lasso(tol=tol).fit(*sample())


@pytest.mark.parametrize("name", ["Ridge", "Lasso", "ElasticNet"])
def test_works_in_a_searched_pipeline_that_is_pickled(name):
    X, y, _ = sample()
    grid = {f"{name.lower()}__alpha": [0.01, 0.3, 10.0]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), each), grid).fit(X, y)
        for each in pair(name, **TIGHT)
    )
    assert ours.best_params_ == theirs.best_params_
    assert_allclose(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X), rtol=1e-6)


def test_takes_routed_weights():
    X, y, weights = sample()
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(estimators.Lasso(0.1).set_fit_request(sample_weight=True))
        pipeline.fit(X, y, sample_weight=weights)
    assert_array_equal(pipeline[-1].coef_, linreg.lasso(X, y, 0.1, sample_weight=weights).coef)


@pytest.mark.parametrize("name", INCREMENTAL)
def test_partial_fit_ends_at_the_fit_of_all_rows(name):
    X, y, weights = sample()
    X = pd.DataFrame(X, columns=list("abcde"))
    ours, _ = pair(name)
    for rows in np.split(np.arange(60), [1, 3, 30]):
        ours.partial_fit(X.iloc[rows], y[rows], weights[rows])
        ours = pickle.loads(pickle.dumps(ours))
        for bad in (X * np.nan, X.iloc[:, 1:]):
            with pytest.raises(ValueError, match=r"NaN|feature names"):
                ours.partial_fit(bad, y)
    assert ours.moments_.n_rows == 60
    assert_same(ours, clone(ours).fit(X, y, weights), X)


def test_fit_forgets_chunks_and_partial_fit_warns_that_it_starts_again():
    X, y, _ = sample()
    ours = estimators.Ridge().partial_fit(X, y).fit(X, y)
    with pytest.warns(UserWarning, match="starts again"):
        ours.partial_fit(X[:20], y[:20])
    assert_same(ours, linear_model.Ridge().fit(X[:20], y[:20]), X)


def test_a_failed_fit_changes_nothing():
    X, y, _ = sample()
    ours = estimators.LinearRegression()
    with pytest.raises(ValueError, match="NaN in row 0"):
        ours.fit(X * np.nan, y)
    with pytest.raises(NotFittedError):
        ours.predict(X)
    expected = ours.fit(X, y).predict(X)
    with pytest.raises(ValueError, match="one weight a row"):
        ours.fit(X[:, :2], y, np.ones((3, 60)))
    with pytest.raises(ValueError, match="masked"):
        ours.fit(np.ma.masked_greater(X[:, :2], 3), y)
    assert_array_equal(ours.predict(X), expected)


def test_a_warm_start_saves_steps_and_follows_a_change_of_shape():
    X, y, _ = sample()
    ours = estimators.Lasso(0.1, warm_start=True)
    cold = ours.fit(X, y).n_iter_
    assert ours.fit(X, y).n_iter_ < cold
    assert_array_equal(ours.sparse_coef_.toarray(), [ours.coef_])
    assert_same(ours.fit(X[:, :3], y), estimators.Lasso(0.1).fit(X[:, :3], y), X[:, :3])
    X, Y = X[:, :3], sample(2)[1]
    assert_same(ours.fit(X, Y), estimators.Lasso(0.1).fit(X, Y), X)


def test_predict_follows_edited_coefficients():
    X, y, _ = sample()
    ours = estimators.LinearRegression().fit(X, y)
    ours.coef_, ours.intercept_ = np.arange(5), 0.5
    assert_allclose(ours.predict(X), X @ np.arange(5) + 0.5)


@pytest.mark.parametrize("name", estimators.__all__)
def test_sparse_input_gives_the_dense_answer(name):
    X, y, _ = sample()
    X, ours = X * (X > 2), getattr(estimators, name)()
    if name == "LassoCV":
        ours.set_params(alphas=5)
    assert_same(clone(ours).fit(sparse.coo_array(X), y), ours.fit(X, y), sparse.csc_matrix(X))


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_arrays_stay_on_their_device(backend, name):
    X, Y, _ = sample(2)
    ours, theirs = pair(name)
    on_device = backend.to_device(X), backend.to_device(Y)
    predicted = ours.fit(*on_device).predict(on_device[0])
    assert type(predicted) is type(ours.coef_) is type(on_device[0])
    assert_allclose(backend.to_host(predicted), theirs.fit(X, Y).predict(X), rtol=1e-10)
    assert ours.score(*on_device) == pytest.approx(theirs.score(X, Y))


def test_the_kept_fit_has_the_frames_names_and_serves_infer():
    X, y, _ = sample()
    frame = pd.DataFrame(X, columns=list("abcde"))
    ours = estimators.LinearRegression(backend="jax").fit(frame, y)
    assert linreg.infer(ours.fit_, frame, y).names == ("intercept", *"abcde")


@pytest.mark.parametrize("hold", [np.asarray, np.asfortranarray, pd.DataFrame])
def test_makes_no_copy_of_x(hold):
    rng = np.random.default_rng(0)
    X, y = hold(rng.normal(size=(50_000, 60))), rng.normal(size=50_000)
    ours = estimators.LinearRegression().fit(X, y)
    tracemalloc.start()
    try:
        ours.fit(X, y).predict(X)
        assert tracemalloc.get_traced_memory()[1] < 8 * X.size / 4
    finally:
        tracemalloc.stop()
