"""pandas, polars and Arrow."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import linreg

COLUMNS = {"a": [1.5, 2, 4, 3, 9, 5], "b": [3, 1, 4, 1, 5, 9], "c": [True, False] * 3}
X = np.array(list(COLUMNS.values()), float).T
Y = X @ [1, -2, 3] + 4
libraries = pytest.mark.parametrize(
    "frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
)


@libraries
def test_names_reach_the_fit_and_align_predictions(frame):
    fit = linreg.ols(frame(COLUMNS), frame({"y": Y})["y"])
    assert fit.feature_names == ("a", "b", "c")
    assert_allclose(fit.coef, [1, -2, 3])
    shuffled = frame({"note": list("uvwxyz"), **dict(reversed(COLUMNS.items()))})
    assert_allclose(fit.predict(shuffled), Y, atol=1e-12)
    assert fit.score(shuffled, Y) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"lacks columns.*\['b', 'c'\]"):
        fit.predict(frame({"a": [1.0]}))


@libraries
def test_text_and_gaps_name_their_column(frame):
    with pytest.raises(TypeError, match=r"Column 'town' of X is not numeric.*indicator"):
        linreg.ols(frame({**COLUMNS, "town": list("uvwxyz")}), Y)
    for name, values in (
        ("b", [3, 1, None, 1, 5, 9]),
        ("c", [True, False, None, False, True, False]),
    ):
        gappy = frame({**COLUMNS, name: values})
        with pytest.raises(ValueError, match=rf"row 2, column \d \('{name}'\)"):
            linreg.ols(gappy, Y)
        assert_allclose(linreg.ols(gappy, Y, sample_weight=[1, 1, 0, 1, 1, 1]).coef, [1, -2, 3])


def test_pandas_extension_types_and_unnamed_columns():
    for backend in ("numpy_nullable", "pyarrow"):
        table = pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend=backend)
        assert_allclose(linreg.ols(table, Y).coef, [1, -2, 3])
    assert linreg.ols(pd.DataFrame(X, dtype="float32"), Y).coef.dtype == np.float32
    numbered = pd.DataFrame(X)
    assert_allclose(linreg.ols(numbered, Y).predict(numbered[[2, 0, 1]]), Y, atol=1e-12)
    assert_allclose(linreg.ols(pd.Series(X[:, 0]), Y).predict(pd.Series([0.0], name="x")).shape, 1)


def test_nanosecond_integers_keep_their_digits_or_are_refused():
    table = pd.DataFrame({"t": 1_700_000_000_000_000_000 + 7 * X[:, 1].astype(int), "a": X[:, 0]})
    assert_allclose(linreg.ols(table[["t"]], 14 * X[:, 1]).coef, [2], rtol=1e-12)
    with pytest.raises(ValueError, match=r"'t'.*Subtract its first value"):
        linreg.ols(table, Y)


def test_rows_in_another_order_are_not_matched_silently():
    with pytest.raises(ValueError, match="different orders"):
        linreg.ols(pd.DataFrame(COLUMNS), pd.Series(Y).sort_values())


def test_repeated_names_and_dates_are_refused():
    with pytest.raises(ValueError, match="same name"):
        linreg.ols(pd.DataFrame(X, columns=list("aab")), Y)
    with pytest.raises(TypeError, match=r"'day'.*unit of your choice"):
        linreg.ols(pd.DataFrame({"day": pd.date_range("2020", periods=6)}), Y)


def test_real_tables_as_they_come(data_dir):
    houses = pd.read_csv(data_dir / "california_raw.csv")
    value = houses.pop("median_house_value")
    with pytest.raises(TypeError, match="ocean_proximity"):
        linreg.ols(houses, value)
    with pytest.raises(ValueError, match="total_bedrooms"):
        linreg.ols(houses.drop(columns="ocean_proximity"), value)
    players = pd.read_csv(data_dir / "Hitters.csv")
    with pytest.raises(ValueError, match=r"y holds NaN in row 0"):
        linreg.ols(players[["Hits", "Years"]], players["Salary"])


def test_a_series_of_penalty_factors_is_matched_by_name():
    table, factors = pd.DataFrame(COLUMNS), pd.Series({"c": 9.0, "a": 0.0, "b": 2.0})
    by_position = linreg.ridge(X, Y, penalty_factor=[0, 2, 9])
    assert_allclose(linreg.ridge(table, Y, penalty_factor=factors).coef, by_position.coef)
    with pytest.raises(ValueError, match="labelled"):
        linreg.ridge(table, Y, penalty_factor=factors.rename({"a": "z"}))
