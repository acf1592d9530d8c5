"""The trials, on entrants whose time and error are given by formulas."""

import numpy as np
import pytest

from linreg import backends
from linreg.bench import Answer, Arena, Entrant, measuring, trials
from linreg.bench.trials import Curve, WholeFit


class Simulation:
    """A solver that costs `setup` and `step` seconds on a clock of its own."""

    def __init__(self, monkeypatch, error, setup=0.0, step=0.001, compiling=0.0):
        self.now, self.calls = 0.0, []
        self.error, self.setup, self.step, self.compiling = error, setup, step, compiling
        monkeypatch.setattr(measuring, "time", self)

    def perf_counter(self):
        return self.now

    def call(self, steps):
        self.now += self.setup + self.step * (steps or 0) + self.compiling * (not self.calls)
        self.calls.append(steps)
        return Answer(np.float64(self.error(steps)), steps, steps, "data")

    def run(self, trial, **traits):
        arena = Arena(backends.get("numpy"), None, None, float)
        return trial(arena, Entrant("simulated", lambda _: self.call, **traits))


@pytest.mark.parametrize("needed", [1, 3, 17, 140, 1500])
@pytest.mark.parametrize("bend", [0.5, 1, 2])
def test_curve_finds_the_time_to_accuracy(monkeypatch, needed, bend):
    def error(steps):
        return max(0.999e-6 ** ((steps / needed) ** bend), 1e-16)

    row = Simulation(monkeypatch, error, compiling=5).run(Curve(1e-6, 10), iterative=True)
    assert row["status"] == "ok"
    assert needed <= row["steps"] <= 1.25 * needed + 1
    assert row["seconds"] == pytest.approx(0.001 * row["steps"])
    assert row["compile_seconds"] == pytest.approx(5)
    assert row["curve"]["steps"] == sorted(set(row["curve"]["steps"]))
    assert row["curve"]["error"][-1] == row["error"] <= 1e-6


@pytest.mark.parametrize("setup", [0, 1.5])
def test_slow_solver_is_stopped_by_the_budget(monkeypatch, setup):
    solver = Simulation(monkeypatch, lambda steps: 1 / steps, setup=setup)
    row = solver.run(Curve(1e-6, 2), iterative=True)
    assert row["status"] == "not reached"
    assert 1.3 < row["seconds"] <= 2.001
    assert row["steps"] > 300
    assert solver.now < 4 * 2 + 4 * setup


def test_divergence_ends_the_curve(monkeypatch):
    solver = Simulation(monkeypatch, lambda steps: 1.0 if steps < 10 else np.nan)
    row = solver.run(Curve(1e-6, 2), iterative=True)
    assert (row["status"], row["error"]) == ("diverged", None)


def test_repeats_that_are_asked_for_are_made_whatever_they_cost(monkeypatch):
    row = Simulation(monkeypatch, lambda _: 0.0, setup=9).run(Curve(1e-6, 2, repeats=5))
    assert (row["repeats"], row["seconds"]) == (5, 9)


def test_slow_peer_runs_once_unless_it_compiles(monkeypatch):
    peer = Simulation(monkeypatch, lambda _: 0.0, setup=6)
    assert (peer.run(WholeFit())["repeats"], len(peer.calls)) == (1, 1)
    row = Simulation(monkeypatch, lambda _: 0.0, setup=0.5, compiling=4).run(
        WholeFit(), compiles=True
    )
    assert (row["seconds"], row["compile_seconds"], row["repeats"]) == (0.5, 4, 3)


def test_a_peers_cold_start_is_not_held_against_it(monkeypatch):
    row = Simulation(monkeypatch, lambda _: 0.0, setup=1.5, compiling=2).run(WholeFit())
    assert (row["seconds"], row["repeats"]) == (1.5, 1)


def test_peak_memory_sees_a_passing_array():
    entrant = Entrant("copier", lambda _: lambda _: Answer(np.ones(2_000_000).sum()))
    row = trials.WholeFit(repeats=1)(Arena(backends.get("numpy"), None, None, float), entrant)
    assert 16e6 <= row["peak_bytes"] < 24e6
