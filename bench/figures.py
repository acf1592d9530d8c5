"""One figure for each suite, sized for the width of a page."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from linreg.bench import analysis
from linreg.bench.layout import three_digits
from linreg.bench.results import Results
from linreg.bench.tables import work_label
from linreg.bench.trials import Row

STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "text.parse_math": False,  # a dollar sign in a name is only a dollar sign
}
# Colours that stay apart under colour blindness; markers tell entrants apart in grey.
_COLOURS = (
    "#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9", "#882255",
    "#999933", "#332288", "#8C6D46", "#777777", "#44AA99",
)  # fmt: skip
_MARKERS = "osD^vP<X>hp*"
_DASHES = {"numpy": "-", "jax": "--", "cupy": "-."}
_GUIDE: Any = {"color": "#555555", "linewidth": 0.8, "linestyle": ":"}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_WIDTH = 9.0
_MEASURES = {
    "seconds": "Seconds, set-up included",
    "passes": "Passes over the data",
    "steps": "Steps",
}
_SEGMENTS = 16


def draw(results: Results) -> Figure | None:
    """The suite's figure, or None if no entrant gave an answer."""
    if not any("seconds" in row for row in results.rows):
        return None
    with rc_context(STYLE):
        return _BY_SUITE.get(results.suite, _speed)(results)


def _tick(value: float, _: object = None) -> str:
    if 1e-3 <= value < 1e4:
        return f"{value:g}"
    return _power(value)


def _power(value: float, _: object = None) -> str:
    exponent = math.floor(math.log10(value) + 1e-9)
    lead = f"{value / 10.0**exponent:.2g}"
    return ("" if lead == "1" else f"{lead}×") + "10" + str(exponent).translate(_SUPERSCRIPTS)


def _logarithmic(axes: Any, which: str, label: Callable[..., str] = _tick) -> None:
    """Call after plotting: a short range gets ticks between the powers of ten."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    if high < 40 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    elif high > 1e5 * low:
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(label))
    axis.set_minor_formatter(NullFormatter())


def _styles(results: Results) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each entrant with an answer. Peers' markers are hollow."""
    answered = {row["entrant"]: row["peer"] for row in results.rows if row.get("error") is not None}
    return {
        name: {
            "color": _COLOURS[index % len(_COLOURS)],
            "marker": _MARKERS[index % len(_MARKERS)],
            **({"markerfacecolor": "white"} if peer else {}),
        }
        for index, (name, peer) in enumerate(answered.items())
    }


def _legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, list(styles), loc="outside right center")


def _describe(results: Results, varied: str = "") -> str:
    problem: dict[str, Any] = {**results.settings["problem"], varied: None}
    parts = [f"{problem[name]:,} {name}" for name in ("rows", "columns") if problem[name]]
    if problem.get("batch"):
        parts.insert(0, f"{problem['batch']:,} problems")
    if problem.get("correlation") is not None:
        parts.append(f"correlation {problem['correlation']:g}")
    elif problem.get("condition"):
        parts.append(f"condition number {_tick(problem['condition'])}")
    return ", ".join([*parts, *filter(None, [problem["dtype"]])])


def _convergence(results: Results) -> Figure:
    scored = [row for row in results.rows if "curve" in row]
    names, styles = list(dict.fromkeys(row["backend"] for row in scored)), _styles(results)
    accuracy = results.settings["accuracy"]
    floor = 10.0 ** (math.floor(math.log10(accuracy)) - 2)
    figure = Figure((_WIDTH, max(3.4, 0.6 + 2.6 * len(names))), layout="constrained")
    grid = figure.subplots(len(names), 3, sharex="col", sharey=True, squeeze=False)
    for row in scored:
        if row["entrant"] in styles:
            style = styles[row["entrant"]]
            style["linestyle"] = {"data": "-", "gram": "--", None: "none"}.get(row["form"], "-")
            _plot_curve(grid[names.index(row["backend"])], row, style, floor)
    for backend, panels in zip(names, grid, strict=True):
        panels[0].set(ylabel="Relative error", title=backend)
    for column, label in zip(grid.T, _MEASURES.values(), strict=True):
        column[-1].set_xlabel(label)
        if not any(axes.lines for axes in column):
            column[-1].set_xlim(1, 10)
        _logarithmic(column[-1], "x")
    for axes in grid.flat:
        axes.axhline(accuracy, **_GUIDE)
    _logarithmic(grid[0, 0], "y", lambda at, _: "≤ " * int(at < 1.01 * floor) + _power(at))
    top = max(0, math.ceil(math.log10(grid[0, 0].get_ylim()[1] / 3)))
    powers = range(round(math.log10(floor)), top + 1, 2 * (1 + top // 10))
    grid[0, 0].set(ylim=(floor / 3, 3 * 10.0**top), yticks=[10.0**power for power in powers])
    _legend(figure, styles)
    figure.suptitle(f"Convergence: {_describe(results)}")
    return figure


def _plot_curve(panels: Any, row: Row, style: dict[str, Any], floor: float) -> None:
    """Markers are measured. Between them the error is drawn falling geometrically."""
    for axes, measure in zip(panels, _MEASURES, strict=True):
        pairs = zip(row["curve"][measure], row["curve"]["error"], strict=True)
        points = [
            (at, min(max(error, floor), 1e12)) for at, error in pairs if at and error is not None
        ]
        if not points or (measure == "steps" and not row["form"]):
            continue
        costs, errors = np.transpose(points)
        between = np.arange(_SEGMENTS * (len(points) - 1) + 1) / _SEGMENTS
        x, log_y = (np.interp(between, range(len(points)), at) for at in (costs, np.log(errors)))
        axes.plot(x, np.exp(log_y), markevery=_SEGMENTS, **style)
        if measure == "seconds" and row["repeats"] > 1:
            spread = [row["seconds_low"], row["seconds_high"]]
            axes.plot(spread, [errors[-1]] * 2, color=style["color"], marker="|", linewidth=0.8)


def _series(results: Results) -> Iterable[tuple[str, str, list[Row]]]:
    over = results.settings["over"]
    for backend in results.distinct("backend"):
        for entrant in results.distinct("entrant"):
            rows = [
                r
                for r in results.where(backend=backend, entrant=entrant)
                if r.get("error") is not None
            ]
            if rows:
                yield backend, entrant, sorted(rows, key=lambda row: row[over])


def _flag(axes: Any, rows: list[Row], x: list[Any], y: list[Any], styles: dict[str, Any]) -> None:
    """Ring the fits that said they had not converged, and give the ring a place in the legend."""
    ring = {
        "color": "#B00020",
        "marker": "o",
        "markersize": 11,
        "fillstyle": "none",
        "linestyle": "",
    }
    for row, *point in zip(rows, x, y, strict=True):
        if row["status"] != "ok":
            axes.plot(*point, clip_on=False, **styles.setdefault("said it had not converged", ring))


def _sweep(results: Results) -> Figure:
    over, styles = results.settings["over"], _styles(results)
    measures: dict[str, Callable[[Row], float]] = {
        "Seconds": lambda row: row["seconds"],
        "Peak memory beyond the input, MB": lambda row: max(row["peak_bytes"] / 1e6, 1e-3),
        "GB/s read": lambda row: analysis.achieved_rates(row)[0],
        "GFLOP/s": lambda row: analysis.achieved_rates(row)[1],
    }
    figure = Figure((_WIDTH, 5.8), layout="constrained")
    panels = list(figure.subplots(2, 2, sharex=True).flat)
    for backend, entrant, rows in _series(results):
        sizes = [row[over] for row in rows]
        style = {**styles[entrant], "linestyle": _DASHES[backend]}
        for axes, measure in zip(panels, measures.values(), strict=True):
            axes.plot(sizes, [measure(row) for row in rows], **style)
        low, high = ([row[f"seconds_{end}"] for row in rows] for end in ("low", "high"))
        panels[0].fill_between(sizes, low, high, color=style["color"], alpha=0.15, linewidth=0)
        _flag(panels[0], rows, sizes, [row["seconds"] for row in rows], styles)
        tops = zip(*(analysis.ceilings(results, row) for row in rows), strict=True)
        for axes, top in zip(panels[2:], tops, strict=True):
            axes.plot(sizes, top, color="#AAAAAA", zorder=1)
    for axes, label in zip(panels, measures, strict=True):
        axes.set_ylabel(label)
        _logarithmic(axes, "y")
    for axes in panels[2:]:
        axes.set_xlabel(
            {"batch": "Problems in the batch", "condition": "Condition number"}.get(
                over, over.capitalize()
            )
        )
    if over != "dtype":
        _logarithmic(panels[0], "x", _power if over == "rows" else _tick)
    styles |= {
        name: {"color": "#444444", "linestyle": _DASHES[name], "linewidth": 1}
        for name in results.distinct("backend")
    }
    styles["measured ceiling"] = {"color": "#AAAAAA"}
    _legend(figure, styles)
    figure.suptitle(f"Scaling: {_describe(results, over)}")
    return figure


def _accuracy(results: Results) -> Figure:
    names, styles = results.distinct("backend"), _styles(results)
    figure = Figure((_WIDTH, 3.8), layout="constrained")
    grid = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    panels = dict(zip(names, grid, strict=True))
    # Accurate solvers lie on one another, so each is drawn a little thinner than the last.
    ours = [name for name, style in styles.items() if "markerfacecolor" not in style]
    for name, style in styles.items():
        above = min(3, len(ours) - 1 - ours.index(name)) if name in ours else 0
        style.update(linewidth=1 + 0.6 * above, markersize=4 + 1.6 * above)
    for backend, entrant, rows in _series(results):
        points = [row["condition"] for row in rows], [*map(analysis.digits, rows)]
        panels[backend].plot(*points, clip_on=False, **styles[entrant])
        _flag(panels[backend], rows, *points, styles)
    for backend, axes in panels.items():
        axes.set(title=backend, xlabel="Condition number", ylim=(0, analysis.MOST_DIGITS + 0.4))
        _logarithmic(axes, "x", _power)
    grid[0].set_ylabel("Correct digits")
    _legend(figure, styles)
    figure.suptitle(f"Accuracy: {_describe(results, 'condition')}")
    return figure


def _speed(results: Results) -> Figure | None:
    bars = [
        (standing, standing.rival or standing.fastest)
        for standing in analysis.standings(results)
        if standing.fastest is not None and "seconds" in standing.ours
    ]
    if not bars:
        return None
    figure = Figure((_WIDTH, 1.2 + 0.29 * len(bars)), layout="constrained")
    axes, reach = figure.subplots(), [1.0]
    for place, (standing, peer) in enumerate(bars):
        ratio, target = analysis.speedup(standing.ours, peer), standing.ours["target"]
        colour = _COLOURS[standing.met is False]
        axes.barh(place, ratio - 1, left=1, height=0.6, color=colour)
        if target:
            axes.plot(target, place, "|", color="black", markersize=14, markeredgewidth=1.4)
        end = max(ratio, target or 1, 1)
        label = f"{three_digits(ratio)}× {peer['entrant']}"
        axes.annotate(
            label, (end, place), (5, 0), textcoords="offset points", va="center", fontsize=8
        )
        reach += [ratio, end]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(bars)), [work_label(results, standing.ours) for standing, _ in bars])
    axes.set(xlim=(min(reach) / 1.3, max(reach) * 4), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("Times as fast as the peer")
    axes.grid(axis="y", visible=False)
    _logarithmic(axes, "x")
    keys = [Line2D([], [], color=colour, linewidth=6) for colour in _COLOURS[:2]]
    keys.append(Line2D([], [], color="black", marker="|", markersize=10, linestyle="none"))
    figure.legend(
        keys, ["speed-up", "short of its target", "target"], loc="outside upper right", ncols=3
    )
    return figure


_BY_SUITE: dict[str, Callable[[Results], Figure | None]] = {
    "convergence": _convergence,
    "sweep": _sweep,
    "accuracy": _accuracy,
}
