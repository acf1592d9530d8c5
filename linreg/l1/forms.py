"""Three ways to hold ½‖y − Xw‖² for standardised X and y: by XᵀX, by X, or by passes over X.

Arrays lead with a batch axis. Coefficients are rows, (B, K, p).
"""

from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Rows
from linreg.direct.qr import QR_ROUNDOFF
from linreg.l1.faces import Face, Factored, Iterated, Layout, Noise, norm, pick, times
from linreg.problem import ROUNDOFF

BLUR = 8 * QR_ROUNDOFF
"""How far arithmetic may move a standardised column. Columns nearer than that count as equal."""
_KERNEL_DAMPING = 1e-8
"""Woodbury's identity divides by the ridge penalty, so a preconditioner takes at least this."""


def _cholesky_face(layout: Layout, gram: Array, ridge: Array, roundoff: Array) -> Face:
    """`gram` is (B, K, m, m), with zeros for the padding."""
    backend, xp, size = layout.backend, layout.backend.xp, layout.size
    # Enough to keep the rounded matrix definite. It slows the steps and leaves their goal alone.
    damping = 4 * roundoff * xp.sqrt(xp.sum(backend.double(layout.used), axis=-1, keepdims=True))
    diagonal = xp.where(layout.used, ridge + damping, 1.0)
    hessian = gram + backend.eye(size) * diagonal[..., None, :]
    root = backend.inverse_cholesky(xp.reshape(hessian, (-1, size, size)))

    def curvature(moves: Array) -> Array:
        return xp.sum((moves @ hessian) * moves, axis=-1)

    return Factored(layout, xp.reshape(root, hessian.shape), damping, curvature)


def _first_of_each(backend: Backend, matrices: Array) -> Array:
    """(B, 1, 1): where each member's rows begin, once the matrices are stacked."""
    return (backend.arange(matrices.shape[0]) * matrices.shape[1])[:, None, None]


def _noise_of_products(backend: Backend, roundoff: Array, coef: Array) -> Noise:
    level = roundoff * (1 + norm(backend, coef))
    return Noise(level, 0.0, level)


class GramForm(NamedTuple):
    """The targets are Xᵀy."""

    gram: Array  # (B, p, p)
    roundoff: Array  # (B, 1, 1)

    @property
    def factored_size(self) -> int:
        """Faces up to this size have a matrix of their own."""
        return int(self.gram.shape[-1])

    @property
    def most_rank(self) -> int:
        return self.factored_size

    def slope(self, backend: Backend, targets: Array, coef: Array) -> tuple[Array, Noise]:
        """Xᵀ(y − Xw)."""
        return targets - coef @ self.gram, _noise_of_products(backend, self.roundoff, coef)

    def face(self, layout: Layout, ridge: Array, thorough: Array) -> Face:
        backend, columns = layout.backend, layout.columns
        rows = (columns + _first_of_each(backend, self.gram)) * self.gram.shape[-1]
        used = backend.double(layout.used)
        gram = pick(backend, self.gram, rows[..., None] + columns[..., None, :])
        gram *= used[..., None]
        gram *= used[..., None, :]
        return _cholesky_face(layout, gram, ridge, self.roundoff)


class ColumnForm(NamedTuple):
    """For wide problems. The targets are y."""

    columns: Array  # (B, p, n)
    roundoff: Array
    blur: Array  # (B, 1, p): how far rounding, of the input too, may have moved each column

    @property
    def factored_size(self) -> int:
        return min(int(self.columns.shape[-2]), 2 * self.most_rank + 16)

    @property
    def most_rank(self) -> int:
        return int(self.columns.shape[-1])

    def slope(self, backend: Backend, targets: Array, coef: Array) -> tuple[Array, Noise]:
        residual = targets - coef @ self.columns
        fitted = self.roundoff * (1 + norm(backend, coef))
        noise = Noise(self.roundoff * norm(backend, residual), fitted, fitted)
        return residual @ self.columns.mT, noise

    def chosen(self, layout: Layout) -> Array:
        """(B, K, m, n): the columns of the face."""
        backend, xp, n = layout.backend, layout.backend.xp, self.most_rank
        index = xp.reshape(layout.columns + _first_of_each(backend, self.columns), (-1,))
        chosen = xp.take(xp.reshape(self.columns, (-1, n)), index, axis=0)
        return (
            xp.reshape(chosen, (*layout.columns.shape, n)) * backend.double(layout.used)[..., None]
        )

    def face(self, layout: Layout, ridge: Array, thorough: Array) -> Face:
        chosen = self.chosen(layout)
        if layout.size > self.factored_size:
            return _kernel_face(layout, chosen, ridge, thorough)
        return _cholesky_face(layout, chosen @ chosen.mT, ridge, self.roundoff)


def _kernel_face(layout: Layout, chosen: Array, ridge: Array, thorough: Array) -> Face:
    """A face with far more columns than rows, preconditioned by an n × n matrix."""
    backend, xp, n = layout.backend, layout.backend.xp, chosen.shape[-1]
    give = 1 / xp.sqrt(xp.maximum(ridge, _KERNEL_DAMPING))
    scaled = chosen * give[..., None]
    kernel = scaled.mT @ scaled + backend.eye(n)
    root = xp.reshape(backend.inverse_cholesky(xp.reshape(kernel, (-1, n, n))), kernel.shape)

    def precondition(slope: Array) -> Array:
        dual = times(times(times(slope * give, scaled), root), root.mT)
        return (slope * give - times(dual, scaled.mT)) * give

    def product(move: Array) -> Array:
        return times(times(move, chosen), chosen.mT) + (ridge + 64 * ROUNDOFF) * move

    return Iterated(layout, product, precondition, thorough)


class CarefulForm(ColumnForm):
    """Faces are factored by QR, which loses half as many digits as Cholesky does."""

    def face(self, layout: Layout, ridge: Array, thorough: Array) -> Face:
        if layout.size > self.factored_size:
            return super().face(layout, ridge, thorough)
        return self.factored(layout, ridge)

    def factored(self, layout: Layout, ridge: Array) -> Factored:
        backend, xp, size = layout.backend, layout.backend.xp, layout.size
        chosen, damping = self.chosen(layout), size * (16 * QR_ROUNDOFF) ** 2
        roots = xp.sqrt(xp.where(layout.used, ridge + damping, 1.0))[..., None, :]
        stacked = xp.concat([chosen.mT, backend.eye(size) * roots], axis=-2)
        upper = backend.qr_factor(xp.reshape(stacked, (-1, *stacked.shape[-2:])))
        root = backend.solve_triangular(upper, backend.eye(size) + xp.zeros_like(upper))
        shape = (*layout.columns.shape, size)

        def curvature(moves: Array) -> Array:
            return xp.sum((moves @ xp.reshape(upper, shape).mT) ** 2, axis=-1)

        return Factored(layout, xp.reshape(root, shape), damping, curvature)


class PassForm(NamedTuple):
    """For too many columns to hold densely. Each product is a pass. The targets are Xᵀy."""

    rows: Rows
    frame: Frame
    means: Array  # (B, 1, p)
    scales: Array  # (B, 1, p): one over each column's spread
    roundoff: Array

    @property
    def factored_size(self) -> int:
        return 0

    @property
    def most_rank(self) -> int:
        return self.rows.n

    def bend(self, backend: Backend, coef: Array) -> tuple[Array, Array]:
        """XᵀX·w, and ‖Xw‖²."""
        xp, coef = backend.xp, (coef * self.scales).mT
        theta = xp.concat([-self.means @ coef, coef], axis=-2)
        theta = theta if self.rows.batched else theta[0, ...]
        zr, rr = backend.gradient(self.rows, self.frame, theta)
        return (zr[..., :1, :].mT * self.means - zr[..., 1:, :].mT) * self.scales, rr.mT

    def product(self, backend: Backend, coef: Array) -> Array:
        return self.bend(backend, coef)[0]

    def slope(self, backend: Backend, targets: Array, coef: Array) -> tuple[Array, Noise]:
        noise = _noise_of_products(backend, self.roundoff, coef)
        return targets - self.product(backend, coef), noise

    def _within(self, layout: Layout) -> "PassForm":
        """The same for the columns of one face."""
        index = layout.columns[0, 0, :]
        frame = self.frame._replace(x_shift=self.frame.x_shift[:, index])
        if frame.units is not None:
            frame = frame._replace(units=frame.units._replace(x=frame.units.x[:, index]))
        rows = self.rows._replace(X=layout.backend.take_columns(self.rows.X, index))
        means, scales = layout.gather(self.means), layout.gather(self.scales)
        return PassForm(rows, frame, means, scales, self.roundoff)

    def face(self, layout: Layout, ridge: Array, thorough: Array) -> Iterated:
        backend, diagonal = layout.backend, ridge + 64 * self.roundoff
        # Selecting sparse columns costs about one product, but makes a GPU wait.
        selects = backend.is_sparse and not backend.on_gpu and layout.columns.shape[1] == 1
        within = self._within(layout) if selects else None

        def product(move: Array) -> Array:
            if within is not None:
                return within.product(backend, move) + diagonal * move
            return layout.gather(self.product(backend, layout.scatter(move))) + diagonal * move

        return Iterated(layout, product, lambda slope: slope / (1 + ridge), thorough)


Form = GramForm | ColumnForm | PassForm
