"""Describe CuPy's names. As a script it reads dotted names, and prints JSON about the real ones."""

import ast
import importlib.util
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

# These need cuBLAS to be imported, so their source is read instead.
_SOURCES = {
    "cupy.cublas": "cupy/cublas.py",
    "cupyx.scipy.linalg": "cupyx/scipy/linalg/_solve_triangular.py",
}
_C_TYPE = re.compile(r"(?<=[(,]) ?(?:unsigned )?[\w.]+ (?=\w+[,=)])")


def _parameters(arguments):
    """From a syntax tree: positional names, keyword names, and the defaults that are literals."""
    if arguments.vararg and arguments.kwarg:
        return None
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    keywords = [each.arg for each in arguments.kwonlyargs]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {k: v for k, v in zip(keywords, arguments.kw_defaults, strict=True) if v}
    return {
        "positional": [name for name in positional if name != "self"],
        "keywords": keywords,
        "defaults": {k: ast.unparse(v) for k, v in defaults.items()},
        "open": arguments.vararg is not None,
    }


def _parse(text):
    text = re.sub(r"<class '(?:numpy\.)?(\w+)'>|numpy\.(\w+)", r"\1\2", text)
    return _parameters(ast.parse(f"def f{text}: ...").body[0].args)


def describe(thing):
    """Its parameters, or None where they are not published. Cython puts them in the docstring."""
    if not callable(thing) or type(thing).__name__ == "ufunc":
        return None
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        thing = thing.__init__
    headline = re.match(r"[\w.]+(\(.*\))", thing.__doc__ or "")
    try:
        return _parse(_C_TYPE.sub("", headline[1]) if headline else str(inspect.signature(thing)))
    except (ValueError, SyntaxError):
        return None


def _describe_real(name):
    module, _, last = name.rpartition(".")
    if module not in _SOURCES:
        return describe(pkgutil.resolve_name(name))
    root = Path(importlib.util.find_spec("cupy").origin).parents[1]
    for node in ast.parse((root / _SOURCES[module]).read_text()).body:
        if getattr(node, "name", None) == last:
            return _parameters(node.args)
    raise AttributeError(name)


if __name__ == "__main__":
    import cupy  # noqa: F401  a wheel that does not import is an error, not a list of absences

    found = {}
    for name in sys.stdin.read().split():
        try:
            found[name] = _describe_real(name)
        except AttributeError:
            continue
    json.dump(found, sys.stdout)
