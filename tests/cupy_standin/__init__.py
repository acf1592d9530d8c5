"""A strict stand-in for CuPy, so that the CuPy backend is tested on a machine with no GPU.

Its arrays are opaque, it offers no more than CuPy does, and it keeps count of what would cost
time or memory on a GPU. It is blind to cuSOLVER's rounding and to speed.

    with cupy_standin.installed(), cupy_standin.counting() as counts:
        linreg.ols(X, y, backend="cupy")
    counts.syncs, counts.uploads, counts.peak_bytes
"""

import contextlib
import functools
import importlib.machinery
import sys
import types

from cupy_standin import cuda, functions, linalg, sparse
from cupy_standin.ledger import Counts, RaceError, counting
from linreg import backends

__all__ = ["MODULES", "Counts", "RaceError", "counting", "installed"]

_BOUND_TO_CUPY = (
    "cupy.",
    "cupyx.",
    "array_api_compat.cupy.",
    "linreg.backends.cupy.",
    "linreg.backends.gpu_",
)


def _build(contents):
    modules = {}
    for name, members in contents.items():
        module = modules[name] = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        vars(module).update(members, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


MODULES = _build(functions.MODULES | cuda.MODULES | linalg.MODULES | sparse.MODULES)
_absent = [dict(MODULES)]  # the modules of whichever CuPy is not in sys.modules


def _swap():
    names = [name for name in list(sys.modules) if f"{name}.".startswith(_BOUND_TO_CUPY)]
    leaving = {name: sys.modules.pop(name) for name in names}
    for name in leaving:
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
    sys.modules.update(_absent[0])
    for name, module in _absent[0].items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    _absent[0] = leaving


@contextlib.contextmanager
def installed():
    """Inside, `import cupy` gives the stand-in. Outside, the process is as it was."""
    if sys.modules.get("cupy") is MODULES["cupy"]:
        yield MODULES["cupy"]
        return
    load = backends._load
    _swap()
    # The loader's cache would hand out the stand-in's backend after it is gone.
    backends._load = functools.cache(
        lambda name: load.__wrapped__(name) if name == "cupy" else load(name)
    )
    try:
        yield MODULES["cupy"]
    finally:
        backends._load = load
        _swap()
