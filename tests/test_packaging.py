"""The direction of imports, the cost of importing, and the list of packages."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FRAMEWORKS = {"jax", "cupy", "cupyx", "numba"}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        if folder == "linreg" and path.relative_to(ROOT).parts[1] in ("backends", "bench"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        (
            "backends",
            lambda name: name.startswith("linreg.") and not name.startswith("linreg.backends"),
        ),
        ("linreg", lambda name: name.split(".")[0] in FRAMEWORKS),
        (
            "linreg/direct",
            lambda name: name.startswith(("linreg.solvers", "linreg.fit", "linreg.inputs")),
        ),
        ("linreg/solvers", lambda name: name.startswith(("linreg.fitting", "linreg.bench"))),
    ],
    ids=["backends", "core", "direct", "solvers"],
)
def test_imports_run_one_way(folder, forbidden):
    found = list(imports(folder))
    assert found
    assert [entry for entry in found if forbidden(entry[1])] == []


def test_importing_loads_no_extra_and_a_small_fit_no_compiler():
    script = (
        "import sys, linreg; print(*sys.modules, sep='\\n'); linreg.ols([1, 2, 4], [1, 2, 3]);"
        "assert 'numba' not in sys.modules and linreg.solvers.SGD and linreg.metrics.r2"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    heavy = FRAMEWORKS | {"scipy", "sklearn", "dask", "pandas", "matplotlib", "narwhals", "tqdm"}
    assert heavy.isdisjoint(run.stdout.split())


def test_every_source_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        ".".join(path.parent.relative_to(ROOT).parts).removeprefix("linreg.")
        for top in ("linreg", "backends", "bench")
        for path in (ROOT / top).rglob("*.py")
    }
    assert folders == {name.removeprefix("linreg.") for name in listed}
