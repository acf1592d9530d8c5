"""`infer`: read the call, and refuse a fit that the formulas do not cover."""

import functools
import math
from typing import Any

import numpy as np

from linreg import backends, chunks, frames, inputs, labels, memory, report, streams
from linreg.arrays import option_array, result_dtype
from linreg.backends import NUMPY, Array, Backend
from linreg.backends.trees import tree_map
from linreg.fit import Fit
from linreg.groups import batches
from linreg.inference.analysis import Analysis, Claim, Request, analyse
from linreg.inference.result import Inference
from linreg.inference.sandwich import LEVERAGE_POWER, Clusters
from linreg.inference.statistics import summarise
from linreg.inputs import Data, Shape, flatten
from linreg.options import Options, require_choice
from linreg.posing import EPS, pose


def infer(
    fit: Fit,
    X: Any,
    y: Any,
    *,
    cov: str = "classical",
    cluster: Any = None,
    sample_weight: Any = None,
    weighting: str = "auto",
    groups: Any = None,
    backend: str | Backend | None = None,
) -> Inference:
    """Standard errors, tests and intervals for an `ols` fit, from the data that it was made on.

    Args:
        cov: "classical", or "HC0" to "HC3" for errors of unequal variance.
        cluster: one label for each row, of any type. Errors may correlate within a label.
            The usual small-sample factor applies, unless `cov` is "HC0".
        sample_weight: the weights that the fit was made with.
        weighting: "frequency" if a weight counts repeated rows, or "precision" if it is inversely
            proportional to the row's variance. "auto" counts rows if all weights are whole numbers.
        groups: the labels that a grouped fit was made with. The result is a batch, like the fit.
        backend: where to compute. By default, where X lives.
    """
    _require_least_squares(fit)
    require_choice(cov, "cov", ("classical", *LEVERAGE_POWER))
    require_choice(weighting, "weighting", ("auto", "frequency", "precision"))
    if (groups is None) != (fit.groups is None):
        raise ValueError(
            "Pass groups if, and only if, the fit was made with them. See also cluster."
        )
    frames.require_same_index(X=X, cluster=cluster, groups=groups)
    if cluster is not None:
        if groups is not None:
            raise ValueError("cluster cannot be combined with groups. Fit each group on its own.")
        if backends.is_dask(X):
            raise TypeError(
                "cluster reads rows out of order, which Dask cannot do. Use a memory map."
            )
        if LEVERAGE_POWER.get(cov):
            raise ValueError(f'cov={cov!r} has no clustered form. Use "HC1", or "HC0".')
        cov = "HC1" if cov == "classical" else cov
    streams.require_rows(X, y, "infer")
    if chunks.is_name(y):
        X, y, sample_weight = chunks.split(X, y, sample_weight)
    options = Options(fit.fit_intercept, sample_weight, backend=backend)
    data = options.read(frames.aligned(X, fit.feature_names), y)
    owner = backends.of(fit.coef) or NUMPY
    if owner.is_traced(fit.coef) or data.home.is_traced((data.X, data.Y, data.weights)):
        raise TypeError("infer cannot run while JAX is tracing. Return the fit, and infer outside.")
    clusters = (
        None if cluster is None else Clusters.of(labels.read(cluster, data.X.shape[-2], "cluster"))
    )
    request = Request(cov, clusters, weighting)

    with data.backend.numerics():
        claim = _read_claim(fit, data)
        batch = inputs.broadcast_batch(data=data.batch, fit=claim.theta.shape[:-2])
        if not batch and sample_weight is None:
            _require_spare_rows(data.X.shape[-2], fit.rank + fit.fit_intercept)
        if groups is None:
            analysis = _analyse(data, batch, options, request, claim)
        else:
            analysis = _analyse_groups(fit, data, groups, options, request, claim)
        theta = data.backend.to_host(claim.theta)
        _require_match(fit, data, analysis, theta)
    if not batch:
        _require_spare_rows(analysis.n.item(), analysis.rank.item() + fit.fit_intercept)
        if clusters is not None and analysis.clusters.item() < 2:
            raise ValueError("cluster puts all the rows in one cluster. It takes two at least.")
    with NUMPY.numerics():
        return summarise(fit, data, request, analysis, theta)


def _require_least_squares(fit: Fit) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"fit must be the result of linreg.ols, not {type(fit).__name__}. "
            "An estimator keeps one in its attribute `fit_`."
        )
    if fit.positive or (fit.alpha is not None and np.any(backends.to_host(fit.alpha) != 0)):
        kind = "constrained by positive=True" if fit.positive else "penalised"
        raise ValueError(
            f"This fit is {kind}, so its coefficients are biased and the usual standard errors "
            "would be wrong. Use a plain linreg.ols fit, or a bootstrap with batched weights."
        )


def _require_spare_rows(observations: float, parameters: float) -> None:
    if observations <= parameters:
        raise ValueError(
            f"{observations:g} observations and {parameters:g} parameters leave no degrees of "
            "freedom from which to estimate the noise. Add rows, or drop columns."
        )


def _read_claim(fit: Fit, data: Data) -> Claim:
    backend = data.backend
    coef, intercept = (option_array(part, "fit", backend) for part in (fit.coef, fit.intercept))
    if fit.one_target:
        coef, intercept = coef[..., None], intercept[..., None]
    found = data.X.shape[-1], data.Y.shape[-1]
    if tuple(coef.shape[-2:]) != found:
        raise ValueError(
            f"The data have {found[0]} features and {found[1]} targets, but the fit has "
            f"{coef.shape[-2]} and {coef.shape[-1]}. Pass the X and y that it was made on."
        )
    theta = backend.xp.concat([intercept[..., None, :], coef], axis=-2)
    error = option_array(fit.error, "fit", backend)[..., None, None]
    slack = backend.xp.where(error < 1e-3, 100 * error, 0.1)
    rounding = EPS[result_dtype(backends.of(fit.coef) or NUMPY, fit.coef)]
    return Claim(theta, slack, backend.zeros((1, 1)) + rounding, data.origin)


def _analyse(
    data: Data, batch: Shape, options: Options, request: Request, claim: Claim
) -> Analysis:
    """On the host, with the axes of `batch`."""
    backend, (q, k) = data.backend, claim.theta.shape[-2:]
    matrices = 2 + (0 if request.cov == "classical" else 2 * k)
    memory.require(
        backend,
        8 * q * q * (12 + math.prod(batch) * matrices),
        f"Inference on {q - 1:,} features",
        "Pass fewer problems or targets in one call.",
    )
    problem = pose(data, batch, options, 0.0)
    if not batch:
        return tree_map(backend.to_host, analyse(backend, request, problem, claim))
    arguments = problem, tree_map(lambda array: flatten(backend, array, batch), claim)
    size = backend.batch_bytes // (8 * q * (q + k))
    members = backend.map_members(functools.partial(analyse, backend, request), arguments, size)
    return tree_map(lambda a: report.reshape_members(NUMPY, backend.to_host(a), batch), members)


def _analyse_groups(
    fit: Fit, data: Data, groups: Any, options: Options, request: Request, claim: Claim
) -> Analysis:
    backend = data.backend
    names, order, starts = labels.sort_into_runs(labels.read(groups, data.X.shape[-2]))
    if data.batch or tuple(names.tolist()) != fit.groups:
        raise ValueError("These are not the rows and groups that the fit was made with.")
    places, analyses = [], []
    for members, part in batches(data, order, starts):
        theta, slack = (backend.xp.take(a, backend.to_device(members), axis=0) for a in claim[:2])
        places.append(members)
        analyses.append(
            _analyse(part, part.batch, options, request, claim._replace(theta=theta, slack=slack))
        )
    by_label = np.argsort(np.concat(places))
    return tree_map(lambda *arrays: np.concat(arrays)[by_label], *analyses)


def _require_match(fit: Fit, data: Data, analysis: Analysis, theta: Array) -> None:
    """A member of a batch whose fit failed has NaN coefficients, and keeps NaN throughout."""
    solved = NUMPY.all_finite(theta)
    wrong = (analysis.matches == 0) & (solved | (solved.ndim == 2))
    if not wrong.any():
        return
    if wrong.ndim == 2 and solved.all() and not np.isfinite(analysis.rss).all():
        raise ValueError(report.describe_invalid(data))
    place = f" in problem {np.argwhere(wrong)[0, :-2].tolist()}" if wrong.ndim > 2 else ""
    advice = "Pass the same X, y and sample_weight that the fit was made on."
    if not np.all(backends.to_host(fit.converged)):
        advice += " The fit did not converge, which may be the cause."
    elif fit.form is not None:
        advice += ' If they are the same, the columns are nearly dependent: use solver="auto".'
    raise ValueError(
        f"The coefficients are not the least-squares fit of these data{place}. {advice}"
    )
