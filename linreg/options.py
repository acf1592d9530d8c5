"""The keyword options that all fitting functions share."""

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from linreg import backends, inputs, streams
from linreg.backends import Backend
from linreg.problem import METHODS


@dataclass(slots=True)
class Options:
    fit_intercept: bool = True
    sample_weight: Any = None
    solver: Any = "auto"
    backend: str | Backend | None = None
    tol: Any = None
    max_iter: Any = None
    start: Any = None
    history: bool = False
    progress: bool = False
    positive: bool = False
    groups: Any = None

    def read(self, X: Any, y: Any) -> inputs.Data:
        rereads = self.solver not in ("auto", *METHODS)
        return streams.read(
            X,
            y,
            self.sample_weight,
            self.backend,
            self.fit_intercept,
            self.progress,
            rereads=rereads,
        )

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        try:
            options = cls(**given)
        except TypeError:
            known = [field.name for field in fields(cls)]
            unknown = next(name for name in given if name not in known)
            raise TypeError(f"Unknown option {unknown!r}. Known: {', '.join(known)}.") from None
        for name, value in given.items():
            _check(name, value)
        return options


def _check(name: str, value: Any) -> None:
    if name in ("fit_intercept", "history", "progress", "positive"):
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
    elif name in ("tol", "max_iter") and value is not None:
        owner = backends.of(value)
        if owner is not None and owner.is_traced(value):
            raise TypeError(f"{name} must be a plain number: make it a static argument of jit.")
        if name == "max_iter":
            require_count(value, name, least=0)
        elif not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"tol must be a finite number, zero or more, not {value!r}.")


def require_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def require_choice(value: Any, name: str, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={value!r} is unknown. Choose one of {listed}.")
