"""The command line's grammar. An option that is not given is absent, so Python's default holds."""

import argparse
from collections.abc import Sequence
from typing import Any

from linreg.backends import NAMES
from linreg.bench.interfaces import FEATURES
from linreg.bench.large import LARGE
from linreg.bench.races import SWEEPS
from linreg.bench.rivals import RIVALS
from linreg.bench.workloads import WORKLOADS
from linreg.datasets import SPECTRA

_COMMANDS = {
    "convergence": "race the solvers on every backend (the default)",
    "sweep": "time and memory against rows, columns, batch size, condition number or dtype",
    "accuracy": "correct digits against condition number, beside the installed peers",
    "peers": "each job beside the fastest installed peer",
    "features": "each way of calling the library, on tiny, tall, squarish and wide data",
    "scale": "streams, memory maps, Dask and sparse matrices",
    "gpu": "the GPU tests and speed rows, in under eight minutes",
    "report": "print a saved run, and draw its figure and page again",
    "compare": "two saved runs side by side",
}


def count(text: str) -> int:
    """A positive whole number, which may be written as 1e6."""
    value = float(text)
    if not (value >= 1 and value.is_integer()):
        raise ValueError(text)
    return int(value)


def shape(text: str) -> tuple[int, int]:
    rows, columns = map(count, text.split("x"))
    return rows, columns


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        prog="linreg-bench",
        description="Benchmarks of linreg and its peers.",
        epilog="With no command, runs `convergence`. For a first look: linreg-bench --quick",
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(
            name, help=text, description=text, argument_default=argparse.SUPPRESS
        )
        for name, text in _COMMANDS.items()
    }
    add = commands["convergence"].add_argument
    add("--quick", action="store_true", help="a small problem and four solvers")
    add("--data", metavar="FILE", help="an .npz file with X, y and perhaps sample_weight")
    add("--accuracy", type=float, help="the error to reach (1e-6; 1e-4 in float32)")
    add("--budget", type=float, metavar="SECONDS", help="the longest single fit (1.5)")
    commands["sweep"].add_argument("over", choices=SWEEPS, help="what to vary")
    commands["sweep"].add_argument("values", nargs="*", help="its values; each has defaults")
    commands["accuracy"].add_argument("--conditions", type=float, nargs="+", metavar="NUMBER")
    for name in ("convergence", "sweep"):
        commands[name].add_argument("--repeats", type=count, help="timed runs (as time allows)")
    for name in ("convergence", "sweep", "accuracy"):
        _add_entrants(commands[name])
        _add_problem(commands[name], whole=True)
    for name, rows in (("peers", WORKLOADS), ("scale", LARGE), ("features", FEATURES)):
        add = commands[name].add_argument
        add("--only", nargs="+", choices=rows, metavar="ROW", help=f"of {', '.join(rows)}")
        if name == "features":
            add("--shapes", type=shape, nargs="+", metavar="ROWSxCOLUMNS", help="such as 1e5x20")
        else:
            add("--scale", type=float, help="multiply the amount of data by this")
    _add_problem(commands["peers"], whole=False)
    add = commands["gpu"].add_argument
    add("--rehearse", action="store_true", help="take the same path on the CPU, with little data")
    add("--checkout", metavar="FOLDER", help="where tests/ is (the current folder)")
    add("--seconds", type=float, help="the time limit of the whole run (450)")
    commands["report"].add_argument("results", help="a run's folder")
    for name in ("before", "after"):
        commands["compare"].add_argument(name, help="a run's folder")
    for name, command in commands.items():
        command.add_argument("--markdown", action="store_true", help="print tables as Markdown")
        if name not in ("report", "compare"):
            _add_output(command)
    bare = not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help"))
    return vars(parser.parse_args(["convergence"] * bare + list(arguments)))


def _add_entrants(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("entrants").add_argument
    add("--solvers", nargs="+", metavar="NAME", help="such as qr, cg, gd:gram or mine.py:MySolver")
    add(
        "--peers",
        nargs="*",
        metavar="NAME",
        help=f"all that are installed, or of {', '.join(RIVALS)}",
    )
    add("--backends", nargs="+", choices=NAMES, help="by default, all that are usable")


def _add_problem(command: argparse.ArgumentParser, *, whole: bool) -> None:
    add = command.add_argument_group("the synthetic problem").add_argument
    add("--rows", type=count)
    add("--columns", type=count)
    if whole:
        add("--batch", type=count, help="the number of independent problems")
        add("--targets", type=count, help="the number of columns of y")
        add("--dtype", choices=("float32", "float64"))
    add("--condition", type=float, help="of the standardised columns")
    add("--spectrum", choices=SPECTRA, help="how the singular values are spread")
    add("--correlation", type=float, help="of neighbouring columns, in place of a spectrum")
    add("--tails", type=float, help="draw rows from Student's t with these degrees of freedom")
    add("--scales", type=float, help="the ratio of the largest column's scale to the smallest")
    add("--offset", type=float, help="column means, in standard deviations")
    add("--noise", type=float, help="the residual's standard deviation")
    add("--order", choices=("C", "F"), help="X's memory order")
    add("--weighted", action="store_true", help="give the rows weights")
    add("--seed", type=int)


def _add_output(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the run")
    group.add_argument("--out", metavar="FOLDER", help="by default, a new one in linreg-results/")
    group.add_argument("--timeout", type=float, metavar="SECONDS", help="for each entrant")
    earlier = group.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="run what --out still lacks")
    earlier.add_argument("--overwrite", action="store_true", help="replace the results in --out")
