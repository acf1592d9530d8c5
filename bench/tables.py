"""What each suite's results say, as tables and remarks."""

import math
from typing import Any

from linreg.bench import analysis
from linreg.bench.layout import Table, duration, three_digits
from linreg.bench.results import Location, Results, load
from linreg.bench.trials import Row

_RACE = ("Entrant", "Form", "Time", "Spread", "Steps", "Passes", "Error", "Compile", "Result")
_ENTRANT = ("Work", "Backend", "Entrant", "Time", "Spread", "Compile", "Memory", "Error", "Result")
_STANDING = (
    "Work", "Ours", "Fastest peer", "Peer's", "Ratio", "Ceiling", "Memory", "Error", "Peer's error",
    "Target",
)  # fmt: skip


def tables(results: Results) -> list[Table]:
    return _BY_SUITE.get(results.suite, _speed)(results) if results.rows else []


def _cells(row: Row) -> dict[str, str]:
    """Everything that a row has to show, by heading."""
    cells = {"Work": row["case"], "Backend": row["backend"], "Entrant": row["entrant"]}
    cells["Result"] = row["status"]
    if "seconds" not in row:
        return cells
    spread = (row["seconds_high"] - row["seconds_low"]) / 2 / row["seconds"]
    cells["Time"] = duration(row["seconds"])
    cells["Spread"] = f"±{spread:.0%} ({row['repeats']})" if row["repeats"] > 1 else "once"
    if row["form"]:
        cells |= {"Form": row["form"], "Steps": f"{row['steps']:,}"}
    if "peak_bytes" in row:
        cells["Memory"] = f"{three_digits(row['peak_bytes'] / 1e6)} MB"
    for heading, name, pattern in (
        ("Passes", "passes", "{:,.0f}"),
        ("Error", "error", "{:.0e}"),
        ("Compile", "compile_seconds", "{:.1f} s"),
    ):
        if row[name] is not None:
            cells[heading] = pattern.format(row[name])
    return cells


def _convergence(results: Results) -> list[Table]:
    def rank(row: Row) -> tuple[bool, float]:
        reached = row["status"] == "ok"
        return not reached, row["seconds"] if reached else row.get("error") or math.inf

    accuracy, budget = results.settings["accuracy"], results.settings["budget"]
    made = []
    for backend in results.distinct("backend"):
        rows = sorted(results.where(backend=backend), key=rank)
        transfer = max(row.get("transfer_seconds", 0.0) for row in rows)
        note = f"Times count all set-up, but not compilation or transfer ({duration(transfer)})."
        if any(row["status"] == "not reached" for row in rows):
            note += f" Not reached: shown at the longest fit that {budget:g} s allowed."
        title = f"{backend}: time to an error of {accuracy:.2g} on {rows[0]['case']}"
        made.append(Table(title, [*map(_cells, rows)], _RACE, note))
    return made


def _sweep(results: Results) -> list[Table]:
    over = results.settings["over"]

    def cells(row: Row) -> dict[str, str]:
        found = {**_cells(row), over.capitalize(): row["case"].partition(" ")[2]}
        if "seconds" in row:
            found["GB/s"], found["GFLOP/s"] = map(three_digits, analysis.achieved_rates(row))
        return found

    headings: tuple[str, ...] = ("Entrant", "Form", over.capitalize(), "Time", "Spread", "Memory")
    headings += ("GB/s", "GFLOP/s", "Error", "Result")
    made, order = [], results.distinct("entrant")
    for backend in results.distinct("backend"):
        rows = sorted(results.where(backend=backend), key=lambda row: order.index(row["entrant"]))
        made.append(Table(f"{backend}: scaling with {over}", [*map(cells, rows)], headings))
    crossings = [
        {
            "Entrant": found.entrant,
            "Change": f"{found.faster} overtakes {found.slower}",
            "At about": f"{float(f'{found.at:.2g}'):,.0f}",
            "Between": "{:,.0f} and {:,.0f}".format(*found.between),
        }
        for found in analysis.crossovers(results)
    ]
    if crossings:
        made.append(Table(f"Crossovers, as {over} grows", crossings, tuple(crossings[0])))
    return made


def _accuracy(results: Results) -> list[Table]:
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in results.rows:
        digits = analysis.digits(row)
        line = lines.setdefault((row["backend"], row["entrant"]), _cells(row))
        flag = "!" if row["status"] != "ok" else ""
        line[f"{row['condition']:.3g}"] = "–" if digits is None else f"{flag}{digits:.1f}"
    conditions = (f"{value:.3g}" for value in sorted(results.distinct("condition")))
    title = f"Correct digits by condition number, {results.settings['problem']['dtype']}"
    note = "! marks a fit that said it had not converged, and – one that gave no answer."
    return [Table(title, [*lines.values()], ("Entrant", "Backend", *conditions), note)]


def _target(standing: analysis.Standing) -> str:
    ours, aims = standing.ours, []
    if ours["target"]:
        aims.append(f"{ours['target']:.2g}× {ours.get('rival') or ''}".strip())
    if ours.get("target_seconds"):
        aims.append(duration(ours["target_seconds"]))
    verdict = {True: "met", False: "missed", None: "not judged"}[standing.met]
    if "seconds" in ours and standing.rival is not None and standing.rival is not standing.fastest:
        verdict += f" ({three_digits(analysis.speedup(ours, standing.rival))}×)"
    return f"{', '.join(aims)}: {verdict}" if aims else ""


def work_label(results: Results, row: Row) -> str:
    """The case, with the backend and the variant where those tell rows apart."""
    several = len({other["backend"] for other in results.where(case=row["case"], peer=False)}) > 1
    extras = [row["backend"]] * several + [row["entrant"]] * (row["entrant"] != "linreg")
    return ", ".join([row["case"], *extras])


def _speed(results: Results) -> list[Table]:
    def cells(standing: analysis.Standing) -> dict[str, str]:
        ours, peer, _ = standing
        found = {**_cells(ours), "Work": work_label(results, ours), "Target": _target(standing)}
        found["Ours"] = found.get("Time", found["Result"])
        if "seconds" in ours and "rows" in ours:
            found["Ceiling"] = f"{analysis.share_of_ceiling(results, ours):.0%}"
        if peer is not None:
            found |= {"Fastest peer": peer["entrant"], "Peer's": duration(peer["seconds"])}
            found["Peer's error"] = _cells(peer).get("Error", "")
            if "seconds" in ours:
                found["Ratio"] = f"{three_digits(analysis.speedup(ours, peer))}×"
        return found

    note = (
        "Ceiling is the time that the least reading or arithmetic would take at this machine's "
        "measured rates, as a share of ours. Memory is the peak beyond the input."
    )
    if any(row["work"] != 1 for row in results.rows):
        note += " Where the peer is this library on fewer rows, the ratio compares time per row."
    lines = [*map(cells, analysis.standings(results))]
    return [Table("Against the fastest peer", lines, _STANDING, note), _every_entrant(results)]


def _every_entrant(results: Results) -> Table:
    return Table("Every entrant", [*map(_cells, results.rows)], _ENTRANT, page_only=True)


def _features(results: Results) -> list[Table]:
    lines: dict[str, dict[str, str]] = {}
    for ours, peer, _ in analysis.standings(results):
        cell = duration(ours["seconds"]) if ours["status"] == "ok" else ours["status"]
        if ours["status"] == "ok" and peer is not None:
            cell += f", {three_digits(analysis.speedup(ours, peer))}×"
        line = lines.setdefault(ours["feature"], {"Work": ours["feature"]})
        line[f"{ours['rows']:,} × {ours['columns']:,}"] = cell
    for feature, line in lines.items():
        rows = results.where(feature=feature, peer=False, status="ok")
        line["Worst error"] = f"{max(row['error'] for row in rows):.0e}" if rows else ""
    shapes = (f"{rows:,} × {columns:,}" for rows, columns in results.settings["shapes"])
    title = "Our time, and its ratio to the fastest peer"
    headings = ("Work", *shapes, "Worst error")
    return [Table(title, [*lines.values()], headings), _every_entrant(results)]


_BY_SUITE = {
    "convergence": _convergence,
    "sweep": _sweep,
    "accuracy": _accuracy,
    "features": _features,
}


def remarks(results: Results) -> list[str]:
    """What ran where, what was left out or failed, and why."""
    lines = ["A rehearsal: nothing ran on a GPU."] if results.settings.get("rehearsal") else []
    for name, found in results.backends.items():
        device = found["device"] if found["on_gpu"] else results.environment["processor"]
        line = f"{name} ran on {device}"
        if "gb_per_s" in found:
            line += (
                f"; measured ceilings {three_digits(found['gb_per_s'])} GB/s, "
                f"{three_digits(found['gflop_per_s_float64'])} GFLOP/s in float64 and "
                f"{three_digits(found['gflop_per_s_float32'])} in float32"
            )
        lines.append(line + ".")
    by_size = results.suite == "sweep" and results.settings["over"] != "dtype"
    if by_size and len(results.backends) > 1 and not analysis.crossovers(results):
        lines.append("No backend overtakes another within this sweep.")
    skipped = {row["entrant"]: row["detail"] for row in results.where(status="skipped")}
    lines += [f"Skipped {name}: {reason}" for name, reason in (results.skipped | skipped).items()]
    lines += [
        f"{row['entrant']} on {row['backend']}, {row['case']}: {row['status']} ({row['detail']})"
        for row in results.rows
        if "detail" in row and row["status"] != "skipped"
    ]
    if results.tests is not None:
        lines.append("Tests {status}: {summary}".format(**results.tests))
    return lines


def compare(before: Results | Location, after: Results | Location) -> Table:
    """Two runs side by side, entrant by entrant."""
    runs = [run if isinstance(run, Results) else load(run) for run in (before, after)]
    old, new = ({(r["case"], r["backend"], r["entrant"]): r for r in run.rows} for run in runs)
    if runs[0].suite != runs[1].suite or not old.keys() & new.keys():
        raise ValueError("these runs have no suite, case, backend and entrant in common")
    lines = []
    for key, either in (old | new).items():
        line = _cells(either)
        for side, row in (("Before", old.get(key)), ("After", new.get(key))):
            cells = {"Result": "absent"} if row is None else _cells(row)
            line[side] = cells["Time" if cells["Result"] == "ok" else "Result"]
            line[f"Error {side.lower()}"] = cells.get("Error", "")
        if all(key in rows and rows[key]["status"] == "ok" for rows in (old, new)):
            line["Speed-up"] = f"{three_digits(analysis.speedup(new[key], old[key]))}×"
        lines.append(line)
    first, second = ({**run.settings, **run.environment, "started": None} for run in runs)
    differing = "; ".join(_differences(first, second))
    headings: tuple[str, ...] = ("Work", "Backend", "Entrant", "Before", "After", "Speed-up")
    headings += ("Error before", "Error after")
    return Table("Comparison", lines, headings, differing and f"The runs differ in {differing}.")


def _differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    found = []
    for name in first | second:
        one, other = first.get(name), second.get(name)
        if isinstance(one, dict) and isinstance(other, dict):
            found += _differences(one, other)
        elif one != other:
            found.append(f"{name} ({one}, then {other})")
    return found
