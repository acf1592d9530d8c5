"""Quantities worked out from rows: rates, shares of a ceiling, ratios to peers, crossovers."""

import math
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from linreg.bench.results import Results
from linreg.bench.trials import Row

MOST_DIGITS = 16.0


def digits(row: Row) -> float | None:
    error = row.get("error")
    return None if error is None else max(0.0, -math.log10(max(error, 10**-MOST_DIGITS)))


def rates(row: Row, passes: float) -> tuple[float, float]:
    """GB/s for `passes` over X, and GFLOP/s for the least arithmetic that the method needs."""
    entries = (row.get("batch") or 1) * row["rows"] * row["columns"]
    targets = row.get("targets") or 1
    by_steps = row.get("form") == "data"
    flops = entries * (4 * targets * passes if by_steps else row["columns"] + 1 + 2 * targets)
    read = entries * np.dtype(row["dtype"]).itemsize * passes
    return read / row["seconds"] / 1e9, flops / row["seconds"] / 1e9


def achieved_rates(row: Row) -> tuple[float, float]:
    """A peer that reports no passes is credited with one."""
    return rates(row, row.get("passes") or 1)


def ceilings(results: Results, row: Row) -> tuple[float, float]:
    """The best rates that any backend of this run measured on the row's processor."""
    on_gpu = results.backends[row["backend"]]["on_gpu"]
    peers = [found for found in results.backends.values() if found["on_gpu"] == on_gpu]
    names = ("gb_per_s", f"gflop_per_s_{row['dtype']}")
    reading, arithmetic = (max(found[name] for found in peers) for name in names)
    return reading, arithmetic


def share_of_ceiling(results: Results, row: Row) -> float:
    """The time of the least reading or arithmetic at the ceiling, over the time taken."""
    reads = row.get("reads", 1)
    least = rates({**row, "form": "data" if reads > 1 else None}, reads)
    return max(rate / top for rate, top in zip(least, ceilings(results, row), strict=True))


def speedup(ours: Row, peer: Row) -> float:
    return float(peer["seconds"] / peer["work"] / (ours["seconds"] / ours["work"]))


class Standing(NamedTuple):
    """One of our rows beside the fastest peer on its case, and the peer its target names."""

    ours: Row
    fastest: Row | None
    rival: Row | None

    @property
    def met(self) -> bool | None:
        """Whether every target holds; None where one cannot be judged."""
        ours = self.ours
        if ours["status"] != "ok":
            return False
        checks = []
        if ours.get("target_seconds"):
            checks.append(ours["seconds"] <= ours["target_seconds"])
        if ours["target"]:
            if self.rival is None:
                return None
            checks.append(speedup(ours, self.rival) >= ours["target"])
        return all(checks) if checks else None


def standings(results: Results) -> list[Standing]:
    found = []
    for case in results.distinct("case"):
        timed = [row for row in results.where(case=case, peer=True) if "seconds" in row]
        timed.sort(key=lambda row: row["seconds"] / row["work"])
        for ours in results.where(case=case, peer=False):
            named = (row for row in timed if ours.get("rival") in (None, row["entrant"]))
            found.append(Standing(ours, next(iter(timed), None), next(named, None)))
    return found


class Crossover(NamedTuple):
    entrant: str
    faster: str
    slower: str
    between: tuple[float, float]
    at: float


def crossovers(results: Results) -> list[Crossover]:
    """Where one backend overtakes another, by interpolating log time against log size."""
    over, found = results.settings["over"], []
    if over == "dtype":
        return []
    for entrant in results.distinct("entrant"):
        times = {
            backend: {
                row[over]: row["seconds"]
                for row in results.where(entrant=entrant, backend=backend, status="ok")
            }
            for backend in results.distinct("backend")
        }
        for one, other in combinations(times, 2):
            sizes = sorted(times[one].keys() & times[other].keys())
            leads = [(size, math.log(times[other][size] / times[one][size])) for size in sizes]
            for (small, before), (large, after) in pairwise(leads):
                if (before > 0) != (after > 0):
                    at = small * (large / small) ** (before / (before - after))
                    faster, slower = (one, other) if after > 0 else (other, one)
                    found.append(Crossover(entrant, faster, slower, (small, large), at))
    return found
