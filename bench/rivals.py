"""Other libraries' least squares, each at its best settings.

Those with no intercept of their own are handed X with a column of ones, made off the clock.
Row weights are applied on the clock, as the caller would have to.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from linreg import backends
from linreg.bench.entrants import Answer, Call, Entrant
from linreg.bench.problems import Arena
from linreg.bench.scoring import as_columns

Solve = Callable[[Any, Any], Any]


class NotApplicableError(Exception):
    """The entrant has no way to pose this problem."""


def _require_single(arena: Arena) -> None:
    if arena.X.ndim > 2:
        raise NotApplicableError("takes no batch of problems")


def estimator(
    name: str, module: str, kind: str, *, backend: str = "numpy", **settings: Any
) -> Entrant:
    """An estimator with scikit-learn's interface, scored on its `coef_`."""

    def prepare(arena: Arena) -> Call:
        _require_single(arena)
        make = getattr(import_module(module), kind)
        weights = {} if arena.weights is None else {"sample_weight": arena.weights}
        if module.startswith("sklearn.") and backend != "numpy":
            import_module("sklearn").set_config(array_api_dispatch=True)
        return lambda _: Answer(make(**settings).fit(arena.X, arena.y, **weights).coef_.T)

    return Entrant(name, prepare, (backend,), requires=module.partition(".")[0])


def with_ones(arena: Arena) -> Any:
    xp = arena.backend.xp
    with arena.backend.numerics():
        return xp.concat([xp.ones_like(arena.X[..., :1]), arena.X], axis=-1)


def _on_design(make_solve: Callable[[Arena], Solve]) -> Callable[[Arena], Call]:
    """Adapt a function of the design (..., n, 1 + p) and the targets (..., n, k)."""

    def prepare(arena: Arena) -> Call:
        solve = make_solve(arena)
        design, targets = with_ones(arena), as_columns(arena.y, arena.X)

        def call(_: int | None) -> Answer:
            with arena.backend.numerics():
                if arena.weights is None:
                    return Answer(solve(design, targets)[..., 1:, :])
                roots = arena.weights[:, None] ** 0.5
                return Answer(solve(design * roots, targets * roots)[..., 1:, :])

        return call

    return prepare


def _normal_equations(arena: Arena) -> Solve:
    return lambda A, B: arena.backend.xp.linalg.solve(A.mT @ A, A.mT @ B)


def _lstsq(arena: Arena) -> Solve:
    _require_single(arena)
    lstsq = import_module(arena.backend.name).linalg.lstsq
    return lambda A, B: lstsq(A, B, rcond=None)[0]


def _torch(arena: Arena) -> Solve:
    import torch

    def solve(A: Any, B: Any) -> Any:
        # QR without pivoting is torch's fastest driver, and its only one on a GPU.
        found = torch.linalg.lstsq(torch.from_dlpack(A), torch.from_dlpack(B), driver="gels")
        return arena.backend.xp.from_dlpack(found.solution)

    return solve


def _jax_lstsq(arena: Arena) -> Solve:
    import jax

    return _compiled(lambda A, B: jax.numpy.linalg.lstsq(A, B)[0], arena)


def _lineax(choose: Callable[[Any], Any]) -> Callable[[Arena], Solve]:
    def make_solve(arena: Arena) -> Solve:
        import jax
        import lineax

        def one_target(A: Any, b: Any) -> Any:
            operator = lineax.MatrixLinearOperator(A)
            return lineax.linear_solve(operator, b, choose(lineax), throw=False).value

        return _compiled(jax.vmap(one_target, in_axes=(None, 1), out_axes=1), arena)

    return make_solve


def _compiled(solve: Solve, arena: Arena) -> Solve:
    import jax

    for _ in arena.X.shape[:-2]:
        solve = jax.vmap(solve)
    return jax.jit(solve)


def standardised(arena: Arena) -> tuple[Any, Any, Any]:
    """The weighted, centred, unit columns and targets, and the columns' former lengths."""
    X, y, weights = arena.X, arena.y, arena.weights
    Z = X - np.average(X, axis=0, weights=weights)
    target = y - np.average(y, weights=weights)
    if weights is not None:
        Z *= np.sqrt(weights)[:, None]
        target *= np.sqrt(weights)
    lengths = np.sqrt(np.einsum("ij,ij->j", Z, Z))
    Z /= lengths
    return Z, target, lengths


def run_lsqr(Z: Any, target: Any, steps: int | None) -> tuple[Any, int]:
    from scipy.sparse.linalg import lsqr

    tol = 1e-10 if steps is None else 0
    found = lsqr(Z, target, atol=tol, btol=tol, conlim=0, iter_lim=steps or 100 * Z.shape[1])
    return found[0], found[2]


def prepare_lsqr(arena: Arena) -> Call:
    _require_single(arena)
    if arena.y.ndim > 1:
        raise NotApplicableError("takes one target")
    import_module("scipy.sparse.linalg")

    def call(steps: int | None) -> Answer:
        Z, target, lengths = standardised(arena)
        solution, taken = run_lsqr(Z, target, steps or arena.given.get("lsqr_steps"))
        return Answer(solution / lengths, taken, 5 + 2 * taken, "data")

    return call


def _on_jax(name: str, make_solve: Callable[[Arena], Solve], requires: str) -> Entrant:
    return Entrant(name, _on_design(make_solve), ("jax",), compiles=True, requires=requires)


_SKLEARN, _INTELEX = "sklearn.linear_model", "sklearnex.linear_model"
_RIDGE: dict[str, Any] = {"alpha": 0.0, "solver": "cholesky"}
RIVALS = {
    entrant.name: entrant
    for entrant in [
        estimator("sklearn", _SKLEARN, "LinearRegression"),
        estimator("sklearn-ridge", _SKLEARN, "Ridge", **_RIDGE),
        # On device arrays, scikit-learn's Ridge has this solver only.
        estimator("sklearn-ridge-gpu", _SKLEARN, "Ridge", backend="cupy", alpha=0.0, solver="svd"),
        estimator("intelex", _INTELEX, "LinearRegression"),
        estimator("cuml", "cuml.linear_model", "LinearRegression", backend="cupy"),
        Entrant("normal-equations", _on_design(_normal_equations), ("numpy",)),
        Entrant("numpy-lstsq", _on_design(_lstsq), ("numpy",)),
        Entrant("cupy-lstsq", _on_design(_lstsq), ("cupy",), requires="cupy"),
        Entrant("torch", _on_design(_torch), ("numpy", "cupy"), requires="torch"),
        Entrant("scipy-lsqr", prepare_lsqr, ("numpy",), iterative=True),
        _on_jax("jax-lstsq", _jax_lstsq, "jax"),
        _on_jax("lineax-qr", _lineax(lambda lineax: lineax.QR()), "lineax"),
        _on_jax(
            "lineax-cholesky", _lineax(lambda lineax: lineax.Normal(lineax.Cholesky())), "lineax"
        ),
    ]
}


def beside_numpy(entrant: Entrant) -> Entrant:
    """A JAX entrant for a NumPy heat. The data move to JAX's CPU device off the clock."""

    def prepare(arena: Arena) -> Call:
        import jax

        backend = backends.get("jax")
        with backend.numerics():
            X, y, weights = jax.device_put((arena.X, arena.y, arena.weights), jax.devices("cpu")[0])
        call = entrant.prepare(replace(arena, backend=backend, X=X, y=y, weights=weights))
        return lambda steps: backend.synchronize(call(steps))

    return replace(entrant, prepare=prepare, backends=("numpy",))


def rivals(*names: str) -> list[Entrant]:
    for name in names:
        if name not in RIVALS:
            raise ValueError(f"unknown peer {name!r}; choose from {', '.join(RIVALS)}")
    return [RIVALS[name] for name in names]
