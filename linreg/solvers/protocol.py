"""What an iterative solver is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from linreg.arrays import option_array, real_array, require_non_negative
from linreg.backends import Array, Backend, Frame
from linreg.direct.factor import Factor
from linreg.options import require_choice
from linreg.problem import Problem
from linreg.solvers.objective import Objective


@dataclass(frozen=True)
class Solver(ABC):
    """A rule for one step. The driver owns the loop, the stopping rule, history and status.

    A subclass is a frozen dataclass. Its state is a NamedTuple of arrays and numbers with a field
    `theta`. `init` and `step` must be pure and must not branch on the values of arrays, so that
    JAX can compile them and a GPU need not wait.
    """

    learning_rate: Any = None
    """None takes it from the data. An array is broadcast against the batch, as a sweep."""
    standardize: bool = True
    """Work on centred columns of unit variance. Results are in the user's units either way."""
    form: str = "auto"
    """"data" reads X at every step, "gram" takes the same steps on XᵀX, "auto" the cheaper."""

    name: ClassVar[str]
    max_iter: ClassVar[int] = 100_000
    check_every: ClassVar[int] = 10
    default_tol: ClassVar[float] = 1e-6
    forms: ClassVar[tuple[str, ...]] = ("auto", "data", "gram")
    needs_smoothness: ClassVar[bool] = True
    """False saves the search for `objective.smoothness`, and with it `objective.step_size`."""
    preconditioned: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in cls.__dict__:
            cls.name = cls.__name__

    def __post_init__(self) -> None:
        require_choice(self.form, "form", self.forms)
        if not isinstance(self.standardize, bool):
            raise TypeError(f"standardize must be True or False, not {self.standardize!r}.")
        if self.learning_rate is not None:
            require_non_negative(self.learning_rate, "learning_rate", strictly=True)
            if 0 in real_array(self.learning_rate, "learning_rate")[0].shape:
                raise ValueError("learning_rate is empty. Give at least one rate.")

    @abstractmethod
    def init(self, objective: Objective, theta: Array) -> Any:
        """The state at `theta`, of shape (..., 1 + p, k)."""

    @abstractmethod
    def step(self, objective: Objective, state: Any) -> Any:
        """The next state."""

    def tolerance(self, dtype: str) -> float:
        return max(self.default_tol, 1e-4) if dtype == "float32" else self.default_tol

    def step_limit(self, n: int) -> int:
        """The default `max_iter` for this many rows."""
        return self.max_iter

    def passes(self, state: Any, steps: int) -> float:
        """How often `init` and these steps have read all of X, in data form."""
        return steps

    def factor(self, backend: Backend, problem: Problem, frame: Frame) -> Factor:
        """For a `preconditioned` solver: the factor behind `objective.precondition`."""
        raise NotImplementedError

    def read_learning_rate(self, backend: Backend) -> Array:
        """(..., 1, 1), or None."""
        if self.learning_rate is None:
            return None
        return option_array(self.learning_rate, "learning_rate", backend)[..., None, None]
