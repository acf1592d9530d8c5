"""The stand-in, and every CuPy name in the library, against the real wheel, which needs no GPU.

pip install --no-deps --target DIR "cupy-cuda13x==14.2.*" cuda-pathfinder
LINREG_CUPY_WHEEL=DIR pytest tests/test_cupy_wheel.py
"""

import importlib.util
import json
import os
import pkgutil
import re
import subprocess
import sys
import types
from pathlib import Path

import cupy_standin
import pytest
from cupy_standin import describe

import linreg

# array-api-compat chooses its implementation by the presence of these.
CHOICES = ["cupy.vecdot", "cupy.isdtype", "cupy.unstack", "cupy.linalg.vector_norm"]
PYTHON_GIVES = {*vars(type("Plain", (), {})), "__firstlineno__", "__static_attributes__"}


def offered():
    """Every public name of the stand-in, and every public or special member of its classes."""
    for prefix, module in cupy_standin.MODULES.items():
        for name, thing in vars(module).items():
            if name.startswith("_") or isinstance(thing, types.ModuleType):
                continue
            yield f"{prefix}.{name}", thing
            if isinstance(thing, type) and not thing.__module__.startswith("numpy"):
                members = {key for cls in thing.__mro__[:-1] for key in vars(cls)} - PYTHON_GIVES
                for member in members:
                    if issubclass(thing, Exception) or re.match(r"_[a-z]|__init__", member):
                        continue
                    value = getattr(thing, member)
                    if isinstance(value, types.FunctionType):
                        value = types.MethodType(value, thing)
                    yield f"{prefix}.{name}.{member}", value


def used():
    """The names that the library's source takes from CuPy or from an array namespace."""
    package = Path(linreg.__file__).parent
    backends = Path(linreg.backends.__file__).parent
    for path in {*package.glob("*.py"), *package.glob("*/*.py"), *backends.glob("*.py")}:
        text = path.read_text()
        for name in re.findall(r"\bxp\.((?:linalg\.)?[a-z]\w*)", text):
            yield f"array_api_compat.cupy.{name}"
        if re.search(r"^import cupy$", text, re.MULTILINE):
            yield from re.findall(r"(?<![\w.])cupyx?(?:\.\w+)+(?=\()", text)
        for module, name in re.findall(r"from (cupyx?[\w.]*) import (\w+)", text):
            yield f"{module}.{name}"


@pytest.fixture(scope="module")
def real():
    environment = dict(os.environ)
    if folder := os.environ.get("LINREG_CUPY_WHEEL"):
        environment["PYTHONPATH"] = folder
    elif not importlib.util.find_spec("cupy"):
        leave = pytest.fail if os.environ.get("CI") else pytest.skip
        leave("LINREG_CUPY_WHEEL does not name a folder that holds the CuPy wheel")
    names = " ".join({*dict(offered()), *used(), *CHOICES})
    command = [sys.executable, "-P", describe.__file__]
    done = subprocess.run(command, input=names, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_standin_offers_nothing_that_cupy_lacks(real):
    names = dict(offered()).keys()
    assert names - real.keys() == set()
    assert names & CHOICES == real.keys() & CHOICES


def accepts_more(ours, theirs):
    """Whether some call suits our parameters, but fails or means something else with theirs."""
    leading = theirs["positional"][: len(ours["positional"])]
    return (
        (ours["positional"] != leading and not theirs["open"])
        or not set(ours["keywords"]) <= {*theirs["positional"], *theirs["keywords"]}
        or not ours["defaults"].items() <= theirs["defaults"].items()
    )


def test_the_standin_accepts_no_call_that_cupy_refuses(real):
    pairs = {
        name: (describe.describe(thing), real.get(name))
        for name, thing in offered()
        if not name.endswith("__")
    }
    pairs = {name: pair for name, pair in pairs.items() if all(pair)}
    assert len(pairs) > 150
    assert {"cupy.cublas.syrk", "cupy.ndarray.astype", "cupy.linalg.qr"} <= pairs.keys()
    wrong = [f"{name}: {pair}" for name, pair in pairs.items() if accepts_more(*pair)]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "planted",
    [
        lambda a, *, upper=False: ...,
        lambda matrix: ...,
        lambda a, mode="r": ...,
        lambda a, mode="reduced", extra=None: ...,
    ],
)
def test_a_wrong_signature_would_be_noticed(real, planted):
    assert accepts_more(describe.describe(planted), real["cupy.linalg.qr"])


@pytest.mark.usefixtures("standin")
def test_every_name_that_the_library_uses_exists(real):
    names = set(used())
    assert {"cupy.add.at", "array_api_compat.cupy.where"} <= names
    assert names - real.keys() == set()
    for name in names:
        pkgutil.resolve_name(name)  # in the stand-in too, or some path would go untested
