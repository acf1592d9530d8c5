"""The two ways to measure an entrant: one whole fit, or a curve of ever longer ones."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linreg.bench.entrants import Answer, Entrant
from linreg.bench.measuring import clock, peak_memory, to_host
from linreg.bench.problems import Arena

Row = dict[str, Any]
PAUSE = 0.2  # between libraries, for the last one's idle threads to stop spinning
_SLOW_SECONDS = 5.0
_MOST_REPEATS = 1000
_MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class WholeFit:
    """Time the entrant's default call, and watch its memory.

    The first call is a warm-up, unless it is so slow that starting cold cannot matter. Without
    `repeats`, calls then repeat for a third of `seconds`, and thrice if each takes under `seconds`.
    """

    repeats: int | None = None
    seconds: float = 1.0
    pause: float = 0.0

    def __call__(self, arena: Arena, entrant: Entrant) -> Row:
        call, backend = entrant.prepare(arena), arena.backend
        time.sleep(self.pause)
        with peak_memory(backend, trace=False) as peak:
            first, answer = clock(call, None, backend)
        times, compiling = [first], None
        if self.repeats or entrant.compiles or backend.on_gpu or first < _SLOW_SECONDS:
            warm, answer = clock(call, None, backend)
            quick = warm < self.seconds
            fitting = min(int(self.seconds / 3 / warm), _MOST_REPEATS)
            count = self.repeats or max(fitting, 3 if quick else 1)
            times = [warm, *(clock(call, None, backend)[0] for _ in range(count - 1))]
            compiling = max(0.0, first - statistics.median(times))
            if quick or entrant.compiles:
                with peak_memory(backend, trace=True) as peak:
                    clock(call, None, backend)
        row = _summary(arena, answer, times, compiling)
        status = "not converged" if row["converged"] is False else "ok"
        status = "diverged" if row["error"] is None and answer.value is not None else status
        return {**row, "status": status, "peak_bytes": peak()}


class Point(NamedTuple):
    steps: int
    seconds: float
    error: float


@dataclass(frozen=True)
class Curve:
    """Time fits of more and more steps, each from scratch, to find the first that is accurate.

    No fit is started that is expected to take over `budget` seconds. Without `repeats`, the
    deciding fit is timed up to three times, as far as another `budget` allows.
    """

    accuracy: float
    budget: float
    repeats: int | None = None
    pause: float = 0.0

    def __call__(self, arena: Arena, entrant: Entrant) -> Row:
        call, backend = entrant.prepare(arena), arena.backend
        time.sleep(self.pause)
        steps = 1 if entrant.iterative else None
        first = clock(call, steps, backend)[0]
        answers: dict[Point, Answer] = {}
        while not answers or steps is not None:
            seconds, answer = clock(call, steps, backend)
            error = _score(arena, answer)
            answers[Point(steps or 1, seconds, math.inf if error is None else error)] = answer
            steps = self.next_steps(sorted(answers)) if entrant.iterative else None

        points = sorted(answers)
        last = next((point for point in points if point.error <= self.accuracy), points[-1])
        reached = last.error <= self.accuracy
        count = self.repeats or min(3, int(self.budget / last.seconds))
        steps = last.steps if entrant.iterative else None
        again = [clock(call, steps, backend)[0] for _ in range(count - 1 if reached else 0)]
        compiling = max(0.0, first - points[0].seconds)
        row = _summary(arena, answers[last], [last.seconds, *again], compiling)
        curve = [_summary(arena, answers[point], [point.seconds]) for point in points]
        curve = [*curve[: points.index(last)], row]
        status = "ok" if reached else "diverged" if row["error"] is None else "not reached"
        fields = ("steps", "passes", "seconds", "error")
        return {**row, "status": status, "curve": {f: [at[f] for at in curve] for f in fields}}

    def next_steps(self, points: list[Point]) -> int | None:
        """The step count to try next, given the fits so far in order of steps; None to stop."""
        short = [point for point in points if point.error > self.accuracy]
        if len(short) < len(points):
            enough = next(point for point in points if point.error <= self.accuracy)
            return self._narrow([point for point in short if point < enough], enough, points)
        last, first = points[-1], points[0]
        if math.isinf(last.error) or last.steps >= _MOST_STEPS:
            return None
        if last.seconds < self.budget / 20:  # cheap enough to draw the curve finely
            return 2 * last.steps
        if len(points) == 1:
            return (
                None if last.seconds > self.budget else 2 if last.seconds > self.budget / 3 else 4
            )
        stepping = max(last.seconds - first.seconds, last.seconds / 100)
        affordable = 1 + (self.budget - first.seconds) * (last.steps - 1) / stepping
        # Where set-up is most of the time, long strides save repeating it.
        stride = min(max(first.seconds / stepping, 4), 12)
        needed = 1.05 * self._crossing(points[-2], last)
        wanted = min(max(needed, 1.2 * last.steps), stride * last.steps, _MOST_STEPS)
        if wanted <= affordable:
            return math.ceil(wanted)
        return int(affordable) if affordable > 1.5 * last.steps else None

    def _narrow(self, short: list[Point], enough: Point, points: list[Point]) -> int | None:
        """Look between the last miss and the first hit, unless that could save little time."""
        if not short or sum(point.seconds for point in points) > 3 * self.budget:
            return None
        miss = short[-1]
        guess = max(math.ceil(self._crossing(miss, enough)), miss.steps + 1)
        saving = (enough.seconds - points[0].seconds) * (1 - guess / enough.steps)
        worthwhile = saving > enough.seconds / 10 or enough.seconds < self.budget / 4
        return guess if guess < 0.9 * enough.steps and worthwhile else None

    def _crossing(self, earlier: Point, later: Point) -> float:
        """Where the accuracy is met, if the error falls geometrically through these two."""
        fall = math.log(max(earlier.error, 1e-17) / max(later.error, 1e-17))
        if fall <= 0:
            return math.inf
        share = math.log(earlier.error / self.accuracy) / fall
        return earlier.steps + share * (later.steps - earlier.steps)


def _score(arena: Arena, answer: Answer) -> float | None:
    if answer.value is None:
        return None
    error = arena.score(to_host(answer.value, arena.backend))
    return error if math.isfinite(error) else None


def _summary(
    arena: Arena, answer: Answer, times: list[float], compiling: float | None = None
) -> Row:
    def worst(value: Any, pick: Any) -> Any:
        return None if value is None else pick(to_host(value, arena.backend)).item()

    return {
        "seconds": statistics.median(times),
        "seconds_low": float(np.percentile(times, 25)),
        "seconds_high": float(np.percentile(times, 75)),
        "repeats": len(times),
        "compile_seconds": compiling,
        "transfer_seconds": arena.transfer_seconds,
        "error": _score(arena, answer),
        "steps": worst(answer.steps, np.max),
        "passes": worst(answer.passes, np.max),
        "converged": worst(answer.converged, np.all),
        "form": answer.form,
        "ran": answer.ran,
    }
