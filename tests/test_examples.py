"""The examples under docs/ run, and show what they say they show."""

import runpy
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

EXAMPLES = Path(__file__).resolve().parents[1] / "docs" / "examples"


@pytest.fixture
def run(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    return run


def test_advertising(run, capsys):
    found = run("advertising")
    for fit in found["exact"], found["descent"]:
        assert_allclose(fit.coef, [0.076566, 0.264870, -0.078233], atol=2e-6)
    assert "16.2577" in capsys.readouterr().out


def test_house_prices(run, capsys):
    assert run("house_prices")["ranked"][0] == "area"
    assert "(VIF above 5): area, rooms" in capsys.readouterr().out


def test_house_prices_in_california(run, capsys, data_dir):
    run("house_prices", data_dir / "california_housing.csv")
    assert "Test R² 0.575788" in capsys.readouterr().out


def test_salaries(run):
    found = run("salaries")
    result = found["result"]
    assert found["engineered"] > found["plain"] + 0.2
    assert (abs(result.coef - [10.6, 0.05, -0.0008, 0.12, 0.25, 0.008]) < 3 * result.stderr).all()


def test_choosing_a_model(run):
    many_rows, dense, sparse = run("choosing_a_model")["errors"].values()
    assert max(many_rows.values()) < 1.01 * min(many_rows.values())
    assert min(dense, key=dense.get) == "ridge"
    assert min(sparse, key=sparse.get) == "lasso"


def test_ridge_head(run):
    found = run("ridge_head")
    assert found["after"] < found["before"] / 5
