"""The command line, and the speed tables at a small scale."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from linreg import bench
from linreg.bench import cli, device, interfaces
from linreg.bench.large import LARGE
from linreg.bench.trials import WholeFit
from linreg.bench.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
HEAVY_BALL = """
from typing import Any, NamedTuple
from linreg.solvers import Solver

class State(NamedTuple):
    theta: Any
    velocity: Any

class HeavyBall(Solver):
    def init(self, objective, theta):
        return State(theta, 0 * theta)

    def step(self, objective, state):
        velocity = 0.3 * state.velocity - objective.step_size * objective.gradient(state.theta)
        return State(state.theta + velocity, velocity)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def errors_in_process(heat, *, peers=("sklearn", "statsmodels", "tidy-loop", "scipy-lsqr")):
    """Run the library and the peers that are quick to import, with no worker."""
    entrants = [each for each in heat.entrants if not each.peer or each.name in peers]
    with heat.open(heat.backend) as arena:
        rows = {
            each.name: WholeFit(seconds=0)(arena, each)
            for each in entrants
            if heat.backend in each.backends
        }
    assert {row["status"] for row in rows.values()} == {"ok"}
    return {name: row["error"] for name, row in rows.items()}


def test_a_users_solver_and_data_enter_from_the_command_line(capsys):
    X, y, _, _ = bench.Synthetic(200, 3, condition=2).make()
    np.savez("mine.npz", X=X, y=y)
    Path("heavy_ball.py").write_text(HEAVY_BALL)
    assert cli.main(["--data", "mine.npz", "--solvers", "heavy_ball.py:HeavyBall"]) == 0
    (folder,) = Path("linreg-results").iterdir()
    names = {"results.json", "report.html", "convergence.png", "convergence.svg"}
    assert {path.name for path in folder.iterdir()} == names
    results = bench.load(folder)
    ran = {row["backend"] for row in results.rows if row["status"] == "ok"}
    assert ran >= {"numpy", "jax"}
    assert "cupy" in ran or "Skipped cupy: The cupy backend" in capsys.readouterr().out
    assert cli.main(["compare", str(folder), str(folder), "--markdown"]) == 0
    assert "| 1.00× |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rows 1e12", "needs 1,616,000.0 GB"),
        ("--data absent.npz", "absent.npz"),
        ("--data pyproject.toml", "not an .npz file"),
        ("--data absent.npz --rows 9", "leave out --rows"),
        ("--solvers absent.py:Mine", "absent.py"),
        ("--solvers json:Mine", "cannot load the solver"),
        ("--resume", "needs --out"),
        ("sweep rows 1.5", "values of rows"),
        ("sweep dtype int8", "float32 or float64"),
        ("peers --scale 0", "scale must be positive"),
        ("features --shapes 3x2", "ten rows"),
        ("features --only groups --shapes 20x9", "more rows for each column"),
        ("report .", "results.json"),
        ("gpu", "no tests folder"),
    ],
)
def test_bad_requests_get_one_line(capsys, arguments, message):
    Path("pyproject.toml").write_text("")
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("linreg-results").exists()


def test_missing_libraries_are_named():
    program = (
        "import runpy, sys; sys.modules.update(matplotlib=None, rich=None, cloudpickle=None);"
        "runpy.run_module('linreg.bench', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("pip install matplotlib rich cloudpickle\n")


def test_documented_commands_parse_and_the_example_runs():
    text = (ROOT / "docs" / "benchmarking.md").read_text(encoding="utf-8")
    commands = re.findall(r"^(?:linreg-bench|python -m linreg.bench) ([^#\n]*)", text, re.M)
    assert {cli.parse(line.split())["command"] for line in commands} >= {"peers", "gpu", "sweep"}
    (example,) = re.findall(r"```python\n(from linreg import bench.*?)```", text, re.S)
    exec(example, {})
    assert [row["status"] for row in bench.load("my-run").rows] == ["ok", "ok"]


@pytest.mark.parametrize(
    "key",
    ["ols-10", "descent-data", "descent-gram", "sketch", "ridge-cv", "lasso-cv", "standard-errors"],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_library_and_peers_solve_the_same_job(key, weighted):
    load = WORKLOADS[key]
    problem = replace(load.problem, rows=300, columns=5, weighted=weighted, condition=3)
    errors = errors_in_process(replace(load, problem=problem).heat())
    assert len(errors) == 2
    assert errors["linreg"] < 1e-5
    assert max(errors.values()) < (1e-2 if key == "lasso-cv" else 1e-5)


@pytest.mark.parametrize("key", [key for key in interfaces.FEATURES if key != "cold"])
def test_each_feature_and_its_peers_give_the_same_answer(key):
    feature = interfaces.FEATURES[key]
    for shape in [(90, 4)] if feature.least_height else [(90, 4), (12, 30)]:
        peers = ("sklearn", "statsmodels", "numpy-loop")
        errors = errors_in_process(interfaces.heat(feature, *shape), peers=peers)
        assert len(errors) == 2
        assert errors["linreg"] < 1e-6
        assert max(errors.values()) < (0.1 if "lasso" in key else 1e-6)


def test_features_print_a_cell_for_each_shape(capsys):
    assert cli.main(["features", "--only", "cold", "groups", "--shapes", "60x3", "--markdown"]) == 0
    table = capsys.readouterr().out
    cells = re.findall(r"\| (New process|Groups) \| [\d.]+ \w+, [\d.]+× \| \de-1\d", table)
    assert cells == ["New process", "Groups"]


@pytest.mark.parametrize("key", LARGE)
def test_large_rows_reach_the_known_optimum(key):
    errors = errors_in_process(LARGE[key](0.001), peers=("sklearn", "in memory"))
    assert max(errors.values()) < (1e-5 if key == "sparse" else 1e-11)


def test_cupy_rows_and_their_variants(cupy, monkeypatch):
    monkeypatch.setattr(device, "_STEPS", 3)
    for heat in device.gpu_heats("cupy", 1e-5):
        errors = errors_in_process(heat, peers=("tidy-loop", "pinned-copy"))
        assert errors.pop("pinned-copy", None) is None
        assert max(errors.values()) < 1e-10


@pytest.mark.parametrize(
    ("body", "seconds", "status"), [("pass", 60, "passed"), ("time.sleep(60)", 11, "timed out")]
)
def test_gpu_command_runs_the_checkouts_tests(monkeypatch, capsys, body, seconds, status):
    Path("tests").mkdir()
    source = f"import time\ndef test_on_cupy(): {body}\ndef test_other(): assert False\n"
    Path("tests", "test_it.py").write_text(source)
    rows = device.gpu_heats("numpy", 1e-5)[3:4]
    monkeypatch.setattr(device, "gpu_heats", lambda name, _: rows if name == "numpy" else [])
    code = cli.main(["gpu", "--rehearse", "--out", "run", "--seconds", str(seconds)])
    assert code == (status != "passed")
    assert f"Tests {status}" in capsys.readouterr().out
    assert bench.load("run").tests["summary"] in Path("run", "tests.log").read_text()
