"""The function that an iterative solver minimises, in the coordinates that it works in."""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Gradient, Gram, Rows
from linreg.direct.factor import Factor, newton_step
from linreg.problem import ROUNDOFF, TINY, Problem, framed_penalty


class Coordinates(NamedTuple):
    """A solver's θ gives the frame's coefficients as y_scale · T·θ, plus y_centre on the first.

    T scales each coefficient, then takes centres · coefficients off the first.
    """

    scales: Array  # (..., q, 1); 0 pins a coefficient
    centres: Array  # (..., q, 1), with 0 first
    y_scale: Array  # (..., 1, k)
    y_centre: Array  # (..., 1, k)


class Setup(NamedTuple):
    """All that the steps need, found once from the data."""

    problem: Problem
    frame: Frame
    coordinates: Coordinates
    weight: Array  # (..., 1, 1), in all
    gram: Gram | None = None  # in Gram form
    factor: Factor | None = None
    smoothness: Array = None
    learning_rate: Array = None


class Objective:
    """The weighted mean of (Z·θ − y)², plus the penalty over the total weight.

    Z is a column of ones beside X, both standardised if the solver asks for it. θ is
    (..., 1 + p, k), and each of its columns is a problem of its own.
    """

    def __init__(self, backend: Backend, setup: Setup) -> None:
        self.backend, self.xp, self.setup = backend, backend.xp, setup
        self.n = setup.problem.rows.n
        self.smoothness = setup.smoothness
        """(..., 1, 1): the largest eigenvalue of the Hessian, or slightly more."""
        self.learning_rate = setup.learning_rate
        """(..., 1, 1) if the user gave one, else None."""
        self.step_size = self.learning_rate
        """The user's learning rate, or else 1 / smoothness."""
        if self.step_size is None and self.smoothness is not None:
            self.step_size = 1 / (self.smoothness + TINY)

        self._penalty = framed_penalty(backend, setup.problem, setup.frame)
        self._first = backend.eye(1 + setup.problem.rows.p, 1)
        self._hessian = None
        if setup.gram is not None:
            self._hessian = self.hessian(setup.gram.zz)
            self._slope = self._from_sums(self.evaluate(0 * self._first).zr, None)

    def gradient(self, theta: Array) -> Array:
        if self._hessian is not None:
            return self.backend.matmul(self._hessian, theta) + self._slope
        return self.batch_gradient(theta, self.setup.problem.rows)

    def curvature(self, direction: Array) -> Array:
        """The Hessian times `direction`."""
        if self._hessian is not None:
            return self.backend.matmul(self._hessian, direction)
        return self.batch_curvature(direction, self.setup.problem.rows)

    def loss(self, theta: Array) -> Array:
        """(..., 1, k)."""
        return self.evaluate(theta).rr / self.setup.weight / self.setup.coordinates.y_scale**2

    def dot(self, first: Array, second: Array) -> Array:
        """(..., 1, k): the inner product for each target."""
        return self.backend.inner(first, second)

    def ratio(self, above: Array, below: Array) -> Array:
        """above / below, or 0 where `below` is not positive, as it is once a problem is solved."""
        return self.xp.where(below > 0, above / below, 0.0)

    def batch_gradient(self, theta: Array, rows: Rows, share: float = 1.0) -> Array:
        """The part of the gradient that is due to `rows`, over `share`, a batch's share of all."""
        coefficients = self.to_frame(theta)
        zr, _ = self.backend.gradient(rows, self.setup.frame, coefficients)
        return self._from_sums(zr / share, coefficients * (rows.n / (share * self.n)))

    def batch_curvature(self, direction: Array, rows: Rows, share: float = 1.0) -> Array:
        change = self.forward(direction)
        zr, _ = self.backend.gradient(rows._replace(Y=None), self.setup.frame, change)
        return self.backward(self._penalised(zr / share, change * (rows.n / (share * self.n)))) * (
            -2 / self.setup.weight
        )

    def precondition(self, gradient: Array) -> Array:
        """About the inverse Hessian times `gradient`, for a `preconditioned` solver."""
        scales, centres, _, _ = self.setup.coordinates
        assert self.setup.factor is not None
        unscaled = self.ratio(gradient, scales)
        sums = unscaled + centres * unscaled[..., :1, :]
        step = newton_step(self.backend, self.setup.factor, sums)
        return self._inverse(step) * (self.setup.weight / 2)

    # What follows is for the driver.

    def evaluate(self, theta: Array) -> Gradient:
        """Zᵀr − penalty · coefficients, and rᵀr with the penalty added, in the frame."""
        backend, gram, coefficients = self.backend, self.setup.gram, self.to_frame(theta)
        if gram is None:
            zr, rr = backend.gradient(self.setup.problem.rows, self.setup.frame, coefficients)
        else:
            zr = gram.zy - backend.matmul(gram.zz, coefficients)
            rr = self.xp.maximum(gram.yy - self.dot(coefficients, gram.zy + zr), ROUNDOFF * gram.yy)
        if self._penalty is not None:
            rr = rr + self.dot(coefficients, self._penalty * coefficients)
        return Gradient(self._penalised(zr, coefficients), rr)

    def hessian(self, zz: Array) -> Array:
        if self._penalty is not None:
            zz = zz + self.backend.eye(zz.shape[-1]) * self._penalty
        return self.backward(self.backward(zz).mT) * (2 / self.setup.weight)

    def forward(self, theta: Array) -> Array:
        """T·θ."""
        scaled = theta * self.setup.coordinates.scales
        return scaled - self._first * self.dot(self.setup.coordinates.centres, scaled)

    def backward(self, sums: Array) -> Array:
        """Tᵀ·sums."""
        scales, centres, _, _ = self.setup.coordinates
        return (sums - centres * sums[..., :1, :]) * scales

    def to_frame(self, theta: Array) -> Array:
        _, _, y_scale, y_centre = self.setup.coordinates
        return self.forward(theta) * y_scale + self._first * y_centre

    def from_frame(self, coefficients: Array) -> Array:
        _, _, y_scale, y_centre = self.setup.coordinates
        return self._inverse((coefficients - self._first * y_centre) / y_scale)

    def _inverse(self, change: Array) -> Array:
        scales, centres, _, _ = self.setup.coordinates
        return self.ratio(change + self._first * self.dot(centres, change), scales)

    def _penalised(self, zr: Array, coefficients: Array) -> Array:
        if self._penalty is None or coefficients is None:
            return zr
        return zr - self._penalty * coefficients

    def _from_sums(self, zr: Array, coefficients: Array) -> Array:
        scale = -2 / (self.setup.weight * self.setup.coordinates.y_scale)
        return self.backward(self._penalised(zr, coefficients)) * scale
