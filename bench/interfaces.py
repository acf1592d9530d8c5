"""Each way of calling the library, on tiny, tall, squarish and wide data, beside its peers."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

import linreg
from linreg import backends
from linreg.bench import jobs
from linreg.bench.entrants import Answer, Call, Entrant, own
from linreg.bench.problems import Arena, Synthetic
from linreg.bench.results import Results
from linreg.bench.runner import Heat, RunOptions, run
from linreg.bench.scoring import Scorer, least_squares_scorer
from linreg.bench.workloads import choose, whole_fit

SHAPES = ((300, 6), (230_000, 37), (3_000, 800), (400, 3_000))
_ALPHA, _LASSO_ALPHA = 1.0, 0.1


class Feature(NamedTuple):
    title: str
    entrants: Sequence[Entrant]
    pose: Callable[[Arena], Arena]
    least_height: int = 0  # rows for each column


def _ours(call: Callable[[Any, Any], Any], requires: str | None = None) -> Entrant:
    return replace(own("linreg", lambda a: Answer(call(a.X, a.y))), requires=requires)


def _peer(call: Callable[[Any, Any, Any], Any], package: str = "sklearn") -> Entrant:
    """`call` is given the package's `linear_model`, X and y."""

    def prepare(arena: Arena) -> Call:
        models = import_module(f"{package}.linear_model")
        return lambda _: Answer(call(models, arena.X, arena.y))

    return Entrant("intelex" if package == "sklearnex" else package, prepare, requires=package)


def _at(alpha: float, pose: Callable[[Arena], Arena]) -> Callable[[Arena], Arena]:
    """A cross-validation's pose, for an alpha that is given."""

    def posed(arena: Arena) -> Arena:
        score = pose(arena).score
        return replace(arena, score=lambda coef: score((coef, alpha)))

    return posed


def _ridge_solver(arena: Arena) -> Callable[[float], Any]:
    """By the SVD, which is as good on wide data as on tall."""
    U, values, Vt = np.linalg.svd(arena.X - arena.X.mean(axis=0), full_matrices=False)
    pull = (arena.y - arena.y.mean()) @ U * values
    return lambda alpha: pull / (values**2 + alpha) @ Vt


def _pose_any_ridge(arena: Arena) -> Arena:
    solve, deviations = _ridge_solver(arena), arena.X.std(axis=0)

    def score(found: tuple[Any, float]) -> float:
        coef, alpha = found
        return Scorer(solve(alpha)[:, None], deviations)(coef)

    return replace(arena, score=score)


_pose_ridge = _at(_ALPHA, _pose_any_ridge)
_RIDGES = [
    _peer(lambda models, X, y: models.Ridge(_ALPHA).fit(X, y).coef_, package)
    for package in ("sklearn", "sklearnex")
]


def _ridge(X: Any, y: Any = None, **options: Any) -> Any:
    return linreg.ridge(X, y, _ALPHA, **options).coef


def _estimator(X: Any, y: Any) -> Any:
    return import_module("linreg.estimators").Ridge(_ALPHA).fit(X, y).coef_


def _pose_frame(arena: Arena) -> Arena:
    import pandas as pd

    X, y = pd.DataFrame(arena.X).add_prefix("x"), pd.Series(arena.y)
    return replace(_pose_ridge(arena), X=X, y=y)


def _pose_integers(arena: Arena) -> Arena:
    return _pose_ridge(replace(arena, X=np.rint(100 * arena.X).astype(np.int64)))


def _in_a_new_process(name: str, module: str, fit: str) -> Entrant:
    """Start Python, import, read the data and fit once."""
    script = f"import numpy as np, {module}\n"
    script += f"X, y = np.load('in.npz').values()\nnp.save('out', {fit})"

    def call(arena: Arena) -> Answer:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "in"), arena.X, arena.y)
            writing = time.perf_counter() - start
            subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
            return Answer(np.load(Path(folder, "out.npy")), off_clock=writing)

    return replace(own(name, call), peer=name != "linreg", requires=name)


def _predicting(fit: Callable[[Any, Any], Any]) -> Callable[[Arena], Call]:
    def prepare(arena: Arena) -> Call:
        model = fit(arena.X, arena.y)
        return lambda _: Answer(model.predict(arena.X))

    return prepare


def _pose_predictions(arena: Arena) -> Arena:
    fitted = arena.y.mean() + (arena.X - arena.X.mean(axis=0)) @ _ridge_solver(arena)(_ALPHA)
    return replace(arena, score=Scorer(fitted[:, None], np.ones(len(fitted))))


def _labels(X: Any) -> Any:
    """Shuffled groups, with about four rows for each column."""
    return np.random.default_rng(0).permutation(len(X)) % (len(X) // (4 * X.shape[1]))


def _pose_groups(arena: Arena) -> Arena:
    labels = _labels(arena.X)
    members = (np.flatnonzero(labels == label) for label in np.unique(labels))
    scorers = [astuple(least_squares_scorer(arena.X[rows], arena.y[rows])) for rows in members]
    score = Scorer(*map(np.stack, zip(*scorers, strict=True)))
    return replace(arena, score=score, given={"groups": labels})


def _loop_over_groups(arena: Arena) -> Call:
    def call(_: int | None) -> Answer:
        labels, found = arena.given["groups"], []
        for rows in np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1]):
            centred = arena.X[rows] - arena.X[rows].mean(axis=0)
            found.append(np.linalg.solve(centred.T @ centred, arena.y[rows] @ centred))
        return Answer(np.stack(found))

    return call


def _by_group(arena: Arena) -> Answer:
    return Answer(linreg.ols(arena.X, arena.y, groups=arena.given["groups"]).coef)


def _sklearn_path(models: Any, X: Any, y: Any) -> Any:
    """A target for each alpha lets scikit-learn share XᵀX between them."""
    return models.Ridge(jobs.ALPHAS).fit(X, np.tile(y[:, None], len(jobs.ALPHAS))).coef_[0]


def _sklearn_ridge(X: Any, y: Any) -> Any:
    return import_module("sklearn.linear_model").Ridge(_ALPHA).fit(X, y)


_COLD = [
    _in_a_new_process("linreg", "linreg", "linreg.ridge(X, y).coef"),
    _in_a_new_process("sklearn", "sklearn.linear_model as m", "m.Ridge().fit(X, y).coef_"),
]
_PREDICT = [
    Entrant("linreg", _predicting(linreg.ridge), peer=False),
    Entrant("sklearn", _predicting(_sklearn_ridge), requires="sklearn"),
]
_MOMENTS = _ours(lambda X, y: linreg.ridge(linreg.Moments.of(X, y)).coef)
_PATH = [_ours(lambda X, y: linreg.ridge_path(X, y, jobs.ALPHAS).coef[0]), _peer(_sklearn_path)]
_LEAVE_ONE_OUT = [jobs.our_cv("ridge_cv", alphas=jobs.ALPHAS), *jobs.RIDGE_CV[1:]]
_LASSO = [
    _ours(lambda X, y: linreg.lasso(X, y, _LASSO_ALPHA).coef),
    _peer(lambda models, X, y: models.Lasso(_LASSO_ALPHA).fit(X, y).coef_),
]
_GROUPS = [own("linreg", _by_group), Entrant("numpy-loop", _loop_over_groups)]

FEATURES = {
    "function": Feature("Ridge", [_ours(_ridge), *_RIDGES], _pose_ridge),
    "estimator": Feature("Estimator", [_ours(_estimator, "sklearn"), *_RIDGES], _pose_ridge),
    "frame": Feature("pandas frame", [_ours(_ridge, "pandas"), *_RIDGES], _pose_frame),
    "integers": Feature("Integers", [_ours(_ridge), *_RIDGES], _pose_integers),
    "jax": Feature(
        "NumPy data on JAX", [_ours(partial(_ridge, backend="jax"), "jax"), *_RIDGES], _pose_ridge
    ),
    "cold": Feature("New process", _COLD, _pose_ridge),
    "predict": Feature("Predict", _PREDICT, _pose_predictions),
    "moments": Feature("Moments", [_MOMENTS, *_RIDGES], _pose_ridge, 2),
    "groups": Feature("Groups", _GROUPS, _pose_groups, 8),
    "path": Feature("Ridge path", _PATH, _at(jobs.ALPHAS[0], _pose_any_ridge)),
    "leave-one-out": Feature("Leave-one-out", _LEAVE_ONE_OUT, _pose_any_ridge),
    "lasso": Feature("Lasso", _LASSO, _at(_LASSO_ALPHA, jobs.pose_lasso_cv), 2),
    "lasso-cv": Feature("Lasso CV", jobs.LASSO_CV, jobs.pose_lasso_cv, 2),
    "infer": Feature("Standard errors", jobs.STANDARD_ERRORS, jobs.pose_standard_errors, 2),
}


@contextmanager
def _open(feature: Feature, rows: int, columns: int, backend: str) -> Iterator[Arena]:
    """A wide problem is the first rows of a tall one."""
    problem = Synthetic(max(rows, columns + 10), columns)
    X, y, coef, _ = problem.make()
    yield feature.pose(Arena(backends.get(backend), X[:rows], y[:rows], problem.known_scorer(coef)))


def heat(feature: Feature, rows: int, columns: int) -> Heat:
    shape = Synthetic(rows, columns)
    facts = {**shape.facts(), "feature": feature.title, "target": None}
    needed = 8 * replace(shape, rows=max(rows, columns)).nbytes
    opener = partial(_open, feature, rows, columns)
    return Heat(f"{feature.title}, {shape.label}", "numpy", opener, feature.entrants, needed, facts)


def features(
    only: Sequence[str] | None = None,
    *,
    shapes: Sequence[tuple[int, int]] = SHAPES,
    **options: Unpack[RunOptions],
) -> Results:
    """Run the rows of `FEATURES` named in `only`, on each (rows, columns) that suits them."""
    shapes = list(dict.fromkeys((rows, columns) for rows, columns in shapes))
    for rows, columns in shapes:
        if rows < 10 or columns < 1:
            raise ValueError(f"a shape needs ten rows and a column: {rows} × {columns}")
    heats = [
        heat(feature, rows, columns)
        for feature in choose(FEATURES, only, 1)
        for rows, columns in shapes
        if rows >= feature.least_height * columns
    ]
    if not heats:
        raise ValueError("these features need more rows for each column")
    return run("features", {"shapes": shapes}, heats, whole_fit(1), **options)
