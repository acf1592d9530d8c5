"""How a solve ended. A code inside the library, a warning or an error at its boundary."""

import enum


class Status(enum.IntEnum):
    """Ordered by gravity: a problem with several targets reports its worst."""

    CONVERGED = 0
    STEP_LIMIT = 1
    INACCURATE = 2
    DIVERGED = 3
    INVALID_DATA = 4

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class ConvergenceWarning(UserWarning):
    """A fit, or a member of a batch, did not reach the accuracy that was asked for."""
