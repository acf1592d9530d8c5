"""Whole runs, through real worker processes."""

import json
import os
import time
from dataclasses import replace

import numpy as np
import pytest

from linreg import bench, solvers
from linreg.bench import Answer, Entrant, Synthetic

SMALL = Synthetic(rows=300, columns=3, condition=2)
ON_NUMPY = {"backends": ["numpy"], "repeats": 1}


def doing(name, action):
    return Entrant(name, lambda arena: lambda _: Answer(action(arena)))


def test_failures_become_rows_and_the_run_goes_on():
    def noisy(arena):
        os.write(1, b"chatter")
        return np.zeros(3)

    entrants = [
        doing("raises", lambda _: 1 / 0),
        doing("too big", lambda _: np.empty(2**50)),
        doing("crashes", lambda _: os._exit(7)),
        doing("hangs", lambda _: time.sleep(60)),
        doing("prints", noisy),
        replace(doing("absent", noisy), requires="a_library_that_nobody_has"),
        "cholesky",
    ]
    results = bench.convergence(SMALL, solvers=entrants, timeout=4, **ON_NUMPY)
    assert {row["entrant"]: row["status"] for row in results.rows} == {
        "raises": "failed",
        "too big": "out of memory",
        "crashes": "crashed",
        "hangs": "timed out",
        "prints": "not reached",
        "cholesky": "ok",
    }
    assert "ZeroDivisionError" in results.rows[0]["detail"]
    assert "exit status 7" in results.rows[2]["detail"]
    assert results.skipped == {"absent": "a_library_that_nobody_has is not installed"}


def test_interrupted_sweep_resumes_and_is_never_overwritten_unasked(tmp_path, monkeypatch):
    def sweep(problem=SMALL, **options):
        return bench.sweep(
            "rows", [100, 200], problem, solvers=["qr"], out=tmp_path, **ON_NUMPY, **options
        )

    save = bench.Results.save

    def save_and_interrupt(results):
        save(results)
        if results.rows:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(bench.Results, "save", save_and_interrupt)
        sweep()
    (first,) = bench.load(tmp_path).rows
    with pytest.raises(FileExistsError, match="already holds results"):
        sweep()
    with pytest.raises(ValueError, match="other problem"):
        sweep(replace(SMALL, seed=1), resume=True)
    resumed = sweep(resume=True)
    assert resumed.rows[0] == first
    assert resumed == bench.load(tmp_path)
    frame = resumed.to_frame()
    assert list(frame["rows"]) == [100, 200]
    assert frame["error"].max() < 1e-11
    record = json.loads((tmp_path / "results.json").read_text())
    assert record["format_version"] == 1
    assert record["environment"]["versions"]["numpy"] == np.__version__
    assert record["backends"]["numpy"]["gb_per_s"] > 0


def test_every_solver_races_on_the_users_arrays():
    X, y, _, _ = SMALL.make()
    problem = bench.Arrays(X.tolist(), y, sample_weight=np.arange(300) % 3)
    results = bench.convergence(problem, peers=["scipy-lsqr"], accuracy=0.05, **ON_NUMPY)
    assert {row["status"] for row in results.rows} == {"ok"}
    forms = {row["entrant"]: row["form"] for row in results.rows}
    assert set(solvers.BY_NAME) < set(forms)
    assert (forms["gd"], forms["gd:gram"], forms["qr"]) == ("data", "gram", None)


def test_accuracy_tells_normal_equations_from_the_default():
    results = bench.accuracy(
        [1, 1e7], solvers=["auto"], peers=["normal-equations"], backends=["numpy"]
    )
    errors = {(row["entrant"], row["condition"]): row["error"] for row in results.rows}
    assert errors["auto", 1e7] < 1e-9 < 1e-4 < errors["normal-equations", 1e7]
    assert errors["normal-equations", 1] < 1e-13


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"problem": Synthetic(rows=10**12)}, MemoryError, "needs 1,616,000.0 GB"),
        ({"problem": Synthetic(rows=5)}, ValueError, "more rows than columns"),
        ({"problem": Synthetic(condition=0)}, ValueError, "condition"),
        ({"solvers": ["gd", solvers.GradientDescent(0.1)]}, ValueError, "two entrants"),
        ({"solvers": ["newton"]}, ValueError, "unknown solver 'newton'"),
        ({"solvers": ["qr:gram"]}, ValueError, "one form only"),
        ({"solvers": [3]}, TypeError, "not 3"),
        ({"peers": ["matlab"]}, ValueError, "unknown peer"),
        ({"backends": ["torch"]}, ValueError, "unknown backend"),
        ({"budget": 0}, ValueError, "budget"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        bench.convergence(**{"problem": SMALL, **options}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
