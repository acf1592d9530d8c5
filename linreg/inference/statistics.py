"""From the analysis to the statistics. The arrays are small and on the host, where SciPy is."""

import dataclasses
from typing import Any

import numpy as np

from linreg.backends import NUMPY, Array
from linreg.fit import Fit
from linreg.inference.analysis import Analysis, Request
from linreg.inference.covariance import Covariance, coefficient_deviations
from linreg.inference.result import Inference, Layout
from linreg.inputs import Data


def summarise(
    fit: Fit, data: Data, request: Request, analysis: Analysis, theta: Array
) -> Inference:
    from scipy.special import fdtrc, stdtr  # takes longer to import than NumPy does

    units, constant = analysis.frame.units, int(fit.fit_intercept)
    assert units is not None
    layout = Layout(data.home, data.dtype, fit.one_target)
    solved = NUMPY.all_finite(theta)
    if fit.form is not None:  # an iterative solver may stop a standard error short of the optimum
        theta = np.where(solved, analysis.theta, np.nan)
        fit = dataclasses.replace(
            fit,
            coef=layout.per_target(theta[..., 1:, :]),
            intercept=layout.per_fit(theta[..., :1, :]),
        )
    n, rank = analysis.n, analysis.rank
    df_resid = n - rank - constant
    spare = np.where(solved & (df_resid > 0), df_resid, np.nan)
    df = spare if request.clusters is None else _positive(analysis.clusters - 1)
    variance = analysis.rss / spare
    middle = analysis.middle
    if middle is not None:
        middle = middle * _small_sample_factor(request, n, spare, analysis.clusters)[..., None]
    sigma = np.sqrt(variance) / units.y
    covariance = Covariance(analysis.frame, analysis.root, analysis.null, middle, sigma)

    stderr = coefficient_deviations(covariance)
    t = theta / stderr
    total = np.maximum(analysis.yy - analysis.effects[..., :1, :] ** 2, 0)
    r2 = np.where(total > 0, 1 - analysis.rss / total, 1.0) + 0 * spare
    f = _wald(analysis, middle) / variance / _positive(rank)

    spreads = analysis.spreads[..., 1:, :]
    unit_stderr = coefficient_deviations(covariance._replace(middle=None, sigma=1.0))[..., 1:, :]
    vif = np.where(np.isnan(unit_stderr), np.inf, (unit_stderr / units.x.mT * spreads) ** 2)
    standardized = theta[..., 1:, :] / units.x.mT * units.y * spreads / np.sqrt(total)

    def terms(values: Array) -> Array:
        return layout.per_target(values[..., 1 - constant :, :])

    features = fit.feature_names or tuple(f"x{j}" for j in range(spreads.shape[-2]))
    return Inference(
        names=("intercept",) * constant + features,
        coef=terms(theta),
        stderr=terms(stderr),
        t=terms(t),
        p_value=terms(2 * stdtr(df, -np.abs(t))),
        standardized=layout.per_target(standardized),
        vif=layout.array(np.where(solved, vif, np.nan)[..., 0]),
        r2=layout.per_fit(r2),
        adjusted_r2=layout.per_fit(1 - (1 - r2) * (n - constant) / spare),
        f=layout.per_fit(f),
        f_p_value=layout.per_fit(fdtrc(rank, df, f)),
        residual_std=layout.per_fit(covariance.noise),
        n=layout.per_problem(n),
        df_model=layout.per_problem(rank),
        df_resid=layout.per_problem(df_resid),
        df=layout.per_problem(df),
        cov=request.cov,
        clusters=None if request.clusters is None else layout.per_problem(analysis.clusters),
        weighting=None if data.weights is None else _weighting(analysis.counted),
        fit=fit,
        factors=covariance,
    )


def _positive(values: Array) -> Array:
    return np.where(values > 0, values, np.nan)


def _weighting(counted: Array) -> str:
    return "frequency" if counted.all() else "mixed" if counted.any() else "precision"


def _small_sample_factor(request: Request, n: Array, df_resid: Array, clusters: Array) -> Any:
    if request.cov != "HC1":
        return np.ones_like(n)
    if request.clusters is None:
        return n / df_resid
    return clusters / _positive(clusters - 1) * (n - 1) / df_resid


def _wald(analysis: Analysis, middle: Array) -> Array:
    """(..., 1, k): σ² times the Wald statistic of all slopes, which the basis keeps together."""
    effects = analysis.effects[..., 1:, :]
    if middle is None:
        return NUMPY.column_sums(effects * effects)
    p = effects.shape[-2]
    unused = np.eye(p) * ~analysis.root[..., None, :, 1:].any(axis=-2, keepdims=True)
    slopes = middle[..., 1:, 1:] + unused
    root = NUMPY.inverse_cholesky(slopes.reshape(-1, p, p)).reshape(slopes.shape)
    wald = np.sum((effects.mT[..., None, :] @ root) ** 2, axis=-1).mT
    # A singular middle, as from fewer clusters than slopes, may still factor thanks to rounding.
    regular = np.sum(root * root, axis=(-2, -1))[..., None, :] < 1e12
    return np.where(regular, wald, np.nan)
