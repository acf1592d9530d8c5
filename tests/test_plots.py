"""The plots draw the fit's own numbers, and keep names as text."""

import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import linreg
from linreg import plots

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
y = X @ [1.0, -3.0, 2.0] + rng.normal(size=60)
Y = np.column_stack([y, rng.normal(size=60)])


@pytest.fixture
def ax():
    """Axes that must still render when the test is done."""
    axes = Figure(layout="constrained").subplots()
    yield axes
    axes.figure.savefig(io.BytesIO(), format="png", dpi=30)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_one_call_makes_its_own_figure():
    matplotlib.use("agg")
    from matplotlib import pyplot

    fit = linreg.ols(X, y, solver="gd", history=True)
    ax = plots.loss_history(fit)
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)
    assert_array_equal(ax.lines[0].get_ydata(), fit.history.loss)


def test_a_diverging_member_does_not_flatten_a_sweep(ax):
    rates = [0.01, 0.2, 5.0]
    with pytest.warns(linreg.ConvergenceWarning):
        fit = linreg.ols(
            X, y, solver=linreg.solvers.GradientDescent(rates), history=True, max_iter=50
        )
    plots.loss_history(fit, labels=rates, ax=ax)
    assert legend(ax) == ["0.01", "0.2", "5.0"]
    assert ax.get_ylim()[1] < 1e5 < np.nanmax(fit.history.loss)


def test_residuals_from_any_backend(backend, ax):
    arrays = backend.to_device(X), backend.to_device(Y)
    plots.residuals(linreg.ols(*arrays), *arrays, target=1, ax=ax)
    fitted = linreg.ols(X, Y[:, 1]).predict(X)
    assert_allclose(ax.lines[1].get_xydata(), np.column_stack([fitted, Y[:, 1] - fitted]))


def test_residuals_of_groups_with_y_as_a_column(ax):
    groups = np.arange(60) % 2
    fit = linreg.ols(X, y, groups=groups)
    plots.residuals(fit, X, y[:, None], groups=groups, ax=ax)
    assert_allclose(ax.lines[1].get_ydata(), y - fit.predict(X, groups))


def test_a_path_names_its_largest_features_as_plain_text(ax):
    frame = pd.DataFrame(X, columns=["_hidden", r"$\nonsense$", "50% & more"])
    path = linreg.lasso_path(frame, y, [1.0, 0.0, 0.1])
    plots.regularization_path(path, ax=ax)
    assert legend(ax) == [r"$\nonsense$", "50% & more", "_hidden"]
    assert_array_equal(ax.lines[1].get_xdata(), [0.0, 0.1, 1.0])
    assert_array_equal(ax.lines[1].get_ydata(), path.coef[[1, 2, 0], 1])


def test_a_path_of_many_features_draws_them_all(ax):
    path = linreg.ridge_path(np.random.default_rng(1).normal(size=(60, 40)), y, 4)
    plots.regularization_path(path, ax=ax)
    drawn = np.concat([line.get_ydata() for line in ax.lines[1:]])
    assert_array_equal(np.sort(drawn[~np.isnan(drawn)]), np.sort(path.coef, axis=None))
    assert len(legend(ax)) == 10


@pytest.mark.parametrize("cv", [None, 4])
def test_cv_curve_marks_its_least_error(ax, cv):
    fit = linreg.ridge_cv(X, Y, cv=cv, alpha_per_target=True)
    curve, chosen = plots.cv_curve(fit, target=1, ax=ax).lines
    assert_array_equal(curve.get_ydata(), fit.cv.mse[:, 1])
    assert chosen.get_xdata()[0] == curve.get_xdata()[curve.get_ydata().argmin()]
    assert len(ax.collections) == (cv is not None)


def test_what_cannot_be_drawn_is_refused_with_the_remedy(ax):
    fit = linreg.ols(X, Y)
    for message, call in {
        "history=True": lambda: plots.loss_history(fit, ax=ax),
        "ridge_cv or lasso_cv": lambda: plots.cv_curve(fit, ax=ax),
        "ridge_path or lasso_path": lambda: plots.regularization_path(fit, ax=ax),
        "target=0": lambda: plots.residuals(fit, X, Y, ax=ax),
        "y has shape": lambda: plots.residuals(fit, X, y, ax=ax),
        "not a batch": lambda: plots.residuals(fit, np.stack([X, X]), Y, ax=ax),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
