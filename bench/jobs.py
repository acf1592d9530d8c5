"""Jobs other than a plain fit. Each has entrants, and a `pose` that gives it its own scorer."""

import math
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

import linreg
from linreg.bench.entrants import Answer, Call, Entrant, answer_of, own
from linreg.bench.problems import Arena
from linreg.bench.rivals import run_lsqr, standardised, with_ones
from linreg.bench.scoring import Scorer, as_columns

ACCURACY = 1e-6
ALPHAS = np.geomspace(1e-2, 1e4, 20)


def _weighting(arena: Arena) -> dict[str, Any]:
    return {} if arena.weights is None else {"sample_weight": arena.weights}


def fit(**options: Any) -> Entrant:
    return own("linreg", lambda a: answer_of(linreg.ols(a.X, a.y, **_weighting(a), **options)))


# Gradient descent: everyone takes the textbook's steps, and is scored on the last iterate.


def pose_descent(arena: Arena, steps: int) -> Arena:
    backend, xp = arena.backend, arena.backend.xp
    with backend.numerics():
        X, y = arena.X, arena.y
        shares = xp.ones_like(y) if arena.weights is None else arena.weights
        shares = 2 * shares / xp.sum(shares)
        parts = xp.sum(shares), shares @ X, (X.T * shares) @ X, shares @ y, (shares * y) @ X
        total, sums, moments, mean, cross = map(backend.to_host, parts)
    hessian = np.block([[total, sums], [sums[:, None], moments]])
    pull = np.append(mean, cross)
    rate = 1 / np.linalg.eigvalsh(hessian)[-1]
    iterate = np.zeros(len(pull))
    for _ in range(steps):
        iterate -= rate * (hessian @ iterate - pull)
    deviations = np.sqrt(np.diag(moments) - sums**2 / total)
    given = {"learning_rate": float(rate), "steps": steps}
    return replace(arena, score=Scorer(iterate[1:, None], deviations), given=given)


def descent(form: str, **options: Any) -> Entrant:
    def call(arena: Arena) -> Answer:
        rate, steps = arena.given["learning_rate"], arena.given["steps"]
        solver = linreg.solvers.GradientDescent(rate, standardize=False, form=form)
        settings = {**_weighting(arena), **options}
        found = linreg.ols(arena.X, arena.y, solver=solver, tol=0, max_iter=steps, **settings)
        return answer_of(found)._replace(converged=None)  # the job is the steps, not the optimum

    return own("linreg", call)


def _tidy_loop(arena: Arena) -> Call:
    X, y, weights = arena.X, arena.y, arena.weights
    rate = 2 * arena.given["learning_rate"] / (len(y) if weights is None else float(weights.sum()))

    def call(_: int | None) -> Answer:
        coef, intercept = arena.backend.xp.zeros_like(X[0]), 0.0
        for _ in range(arena.given["steps"]):
            residual = X @ coef + intercept - y
            if weights is not None:
                residual *= weights
            coef -= rate * (residual @ X)
            intercept -= rate * residual.sum()
        return Answer(coef)

    return call


TIDY_LOOP = Entrant("tidy-loop", _tidy_loop, ("numpy", "cupy"))


def pose_lsqr(arena: Arena) -> Arena:
    """Find about how many steps LSQR needs, on the p × p problem that has the same iterates."""
    Z, target, lengths = standardised(arena)
    factor: Any = np.linalg.qr(np.column_stack([Z, target]), mode="r")[:-1]
    steps = 1
    while steps < 1000 * len(lengths):
        if arena.score(run_lsqr(factor[:, :-1], factor[:, -1], steps)[0] / lengths) <= ACCURACY:
            break
        steps = math.ceil(1.03 * steps)
    return replace(arena, given={"lsqr_steps": steps})


# Cross-validation: each is scored against the exact fit at the alpha that it chose.


def _centred_moments(arena: Arena) -> tuple[Any, Any, float]:
    X, Y = arena.X, as_columns(arena.y, arena.X)
    weights = np.ones(len(X)) if arena.weights is None else arena.weights
    centred = X - np.average(X, axis=0, weights=weights)
    weighted = centred.T * weights
    return weighted @ centred, weighted @ Y, float(weights.sum())


def pose_ridge_cv(arena: Arena) -> Arena:
    gram, cross, _ = _centred_moments(arena)

    def score(found: tuple[Any, Any]) -> float:
        coef, alpha = found
        exact = np.linalg.solve(gram + alpha * np.eye(len(gram)), cross)
        return Scorer(exact, np.sqrt(np.diag(gram)))(coef)

    return replace(arena, score=score)


def pose_lasso_cv(arena: Arena) -> Arena:
    gram, cross, total = _centred_moments(arena)
    least, most = np.linalg.eigvalsh(gram)[[0, -1]]
    root = math.sqrt(most / least)

    def score(found: tuple[Any, Any]) -> float:
        coef, alpha = found
        exact = ahead = np.zeros_like(cross)
        # Accelerated proximal steps, enough for the error to fall to rounding.
        for _ in range(math.ceil(80 * root)):
            moved = ahead - (gram @ ahead - cross) / most
            shrunk = np.sign(moved) * np.maximum(np.abs(moved) - alpha * total / most, 0)
            exact, ahead = shrunk, shrunk + (root - 1) / (root + 1) * (shrunk - exact)
        return Scorer(exact, np.sqrt(np.diag(gram)))(coef)

    return replace(arena, score=score)


def our_cv(function: str, **settings: Any) -> Entrant:
    def call(arena: Arena) -> Answer:
        found = getattr(linreg, function)(arena.X, arena.y, **settings, **_weighting(arena))
        return Answer((found.coef, found.alpha))

    return own("linreg", call)


def _sklearn_cv(kind: str, **settings: Any) -> Entrant:
    def prepare(arena: Arena) -> Call:
        make = getattr(import_module("sklearn.linear_model"), kind)

        def call(_: int | None) -> Answer:
            found = make(**settings).fit(arena.X, arena.y, **_weighting(arena))
            return Answer((found.coef_.T, found.alpha_))

        return call

    return Entrant("sklearn", prepare, requires="sklearn")


# Leave-one-out is scikit-learn's fast route for ridge; its K-fold is a grid search.
RIDGE_CV = [our_cv("ridge_cv", alphas=ALPHAS, cv=5), _sklearn_cv("RidgeCV", alphas=ALPHAS)]
LASSO_CV = [our_cv("lasso_cv", cv=5), _sklearn_cv("LassoCV", cv=5)]


# Standard errors: the fit and then HC0, scored on the slopes' standard errors.


def pose_standard_errors(arena: Arena) -> Arena:
    Z, target, lengths = standardised(arena)
    influence = Z @ np.linalg.inv(Z.T @ Z)
    influence *= (target - Z @ (target @ influence))[:, None]
    errors = np.sqrt(np.einsum("ij,ij->j", influence, influence)) / lengths
    return replace(arena, score=Scorer(errors[:, None], lengths))


def _our_standard_errors(arena: Arena) -> Answer:
    found = linreg.ols(arena.X, arena.y, **_weighting(arena))
    return Answer(linreg.infer(found, arena.X, arena.y, cov="HC0", **_weighting(arena)).stderr[1:])


def statsmodels(attribute: str, cov_type: str = "nonrobust") -> Entrant:
    def prepare(arena: Arena) -> Call:
        from statsmodels.regression.linear_model import OLS, WLS

        design = with_ones(arena)

        def call(_: int | None) -> Answer:
            model = (
                OLS(arena.y, design)
                if arena.weights is None
                else WLS(arena.y, design, arena.weights)
            )
            return Answer(getattr(model.fit(cov_type=cov_type), attribute)[1:])

        return call

    return Entrant("statsmodels", prepare, requires="statsmodels")


STANDARD_ERRORS = [own("linreg", _our_standard_errors), statsmodels("bse", "HC0")]
