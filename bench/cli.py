"""The `linreg-bench` command."""

import dataclasses
import sys
from collections.abc import Sequence
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from linreg import bench
from linreg.backends import BackendUnavailableError
from linreg.bench import races
from linreg.bench.arguments import count, parse
from linreg.bench.layout import Table, as_markdown
from linreg.bench.tables import remarks, tables

_NEEDS = ("matplotlib", "rich", "cloudpickle")
_BAD_REQUESTS = (ValueError, TypeError, OSError, MemoryError, ImportError, BackendUnavailableError)
_QUICK: dict[str, Any] = {"solvers": ("cholesky", "gd", "cg", "sketch"), "budget": 0.5}
_QUICK_PROBLEM = bench.Synthetic(rows=20_000, columns=20, condition=3.0)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    missing = [name for name in _NEEDS if find_spec(name) is None]
    if missing:
        print(
            f"linreg-bench needs more libraries: pip install {' '.join(missing)}", file=sys.stderr
        )
        return 2
    try:
        return _perform(options.pop("command"), options)
    except _BAD_REQUESTS as error:
        print(f"linreg-bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        if "out" in options:
            print(f"Interrupted. To go on, add: --resume --out {options['out']}", file=sys.stderr)
        return 130


def _perform(command: str, options: dict[str, Any]) -> int:
    markdown = options.pop("markdown", False)
    if command == "compare":
        _show([bench.compare(**options)], [], markdown)
        return 0
    if command == "report":
        results = bench.load(options["results"])
    else:
        if options.get("resume") and "out" not in options:
            raise ValueError("--resume needs --out, the folder of the run to go on with")
        options.setdefault(
            "out", Path("linreg-results", f"{command}-{datetime.now():%Y%m%d-%H%M%S}")
        )
        results = getattr(bench, command)(**_as_keywords(command, dict(options)), progress=True)
    _show([table for table in tables(results) if not table.page_only], remarks(results), markdown)
    print(f"Results, figures and the report: {bench.report(results)}", file=sys.stderr)
    answered = any("seconds" in row for row in results.rows)
    tests_pass = results.tests is None or results.tests["status"] == "passed"
    return 0 if answered and tests_pass else 1


def _as_keywords(command: str, options: dict[str, Any]) -> dict[str, Any]:
    """Gather the options that describe the problem into the suite's own argument."""
    fields = [field.name for field in dataclasses.fields(bench.Synthetic)]
    changes = {name: options.pop(name) for name in fields if name in options}
    if options.get("peers") == []:
        options["peers"] = True
    if command in ("scale", "features", "gpu"):
        return options
    if command == "peers":
        return {**options, "changes": changes}
    problem = races.ACCURACY_PROBLEM if command == "accuracy" else races.CONVERGENCE_PROBLEM
    if command == "sweep":
        problem = races.SWEEPS[options["over"]][0]
        options["values"] = _sweep_values(options["over"], options.get("values"))
    if options.pop("quick", False):
        problem, options = _QUICK_PROBLEM, {**_QUICK, **options}
    if "data" not in options:
        return {**options, "problem": dataclasses.replace(problem, **changes)}
    if changes:
        raise ValueError(f"--data gives the problem; leave out --{', --'.join(changes)}")
    return {"problem": bench.Arrays.load(options.pop("data")), **options}


def _sweep_values(over: str, texts: list[str] | None) -> list[Any] | None:
    read: Any = {"dtype": str, "condition": float}.get(over, count)
    try:
        return [read(text) for text in texts] if texts else None
    except ValueError as error:
        raise ValueError(f"cannot read the values of {over}: {error}") from error


def _show(made: list[Table], lines: list[str], markdown: bool) -> None:
    for table in made:
        if markdown:
            print(table.to_markdown(), end="\n\n")
        else:
            table.print()
    print("", *(f"- {as_markdown(line)}" if markdown else line for line in lines), sep="\n")
