"""Plots of a fit, one call each. They need matplotlib.

Each draws on `ax`, or on a new pyplot figure, and returns the axes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from linreg import frames
from linreg.arrays import real_array
from linreg.backends import Array, to_host
from linreg.fit import Fit
from linreg.selection.paths import Path

__all__ = ["cv_curve", "loss_history", "regularization_path", "residuals"]

_NAMED_LINES = 10
"""matplotlib's default colours repeat after this many. Further lines are grey."""
_BINS = 20


def loss_history(fit: Fit, *, labels: Sequence[Any] | None = None, ax: Any = None) -> Any:
    """The loss after each step of a fit made with `history=True`.

    A batch gets a line for each member, which `labels` may name, as with a sweep's learning rates.
    """
    if fit.history is None:
        raise ValueError('This fit has no history. Pass history=True and a solver such as "gd".')
    loss = to_host(fit.history.loss)
    members = list(np.ndindex(loss.shape[1:]))
    if labels is None:
        labels = fit.groups or [", ".join(map(str, index)) or fit.solver for index in members]
    if len(labels) != len(members):
        raise ValueError(f"There are {len(labels)} labels for {len(members)} problems.")
    ax = _axes(ax, "step", "loss")
    loss = loss.reshape(len(loss), len(members))
    _draw_lines(ax, np.arange(1, len(loss) + 1), loss, labels)
    ax.locator_params(axis="x", integer=True)
    shown = loss[np.isfinite(loss) & (loss > 0)]
    if shown.size and shown.max() > 20 * shown.min():
        ax.set_yscale("log")
        # A member that diverges would flatten all the others.
        if shown.max() > (ceiling := 30 * np.nanmax(loss[0])) > shown.min():
            ax.set_ylim(shown.min() / 2, ceiling)
    return ax


def residuals(
    fit: Fit, X: Any, y: Any, *, target: int | None = None, groups: Any = None, ax: Any = None
) -> Any:
    """Residuals against fitted values, with a line through their local means.

    A curved line points to a missing term, and a funnel to errors of unequal variance.
    """
    frames.require_same_index(X=X, y=y)
    fitted, truth = to_host(fit.predict(X, groups)), to_host(real_array(y, "y")[0])
    if fitted.ndim > 2 - fit.one_target:
        raise ValueError("This plot shows one problem, not a batch. A grouped fit needs groups.")
    if truth.shape not in (fitted.shape, (*fitted.shape, 1)):
        raise ValueError(f"y has shape {truth.shape}, but the predictions have {fitted.shape}.")
    fitted, left = (
        _one_target(fit, a, target) for a in (fitted, truth.reshape(fitted.shape) - fitted)
    )
    known = np.isfinite(left)
    fitted, left = fitted[known], left[known]

    ax = _axes(ax, "fitted value", "residual")
    ax.axhline(0, color="0.3", linewidth=0.8)
    crowding = max(len(left) / 300, 1)
    ax.plot(
        fitted, left, "o", markersize=max(5 / crowding**0.2, 1.5), markeredgewidth=0,
        alpha=max(0.7 / crowding**0.25, 0.15), rasterized=len(left) > 10_000,
    )  # fmt: skip
    if (count := min(_BINS, len(left) // 15)) > 1:
        bins = np.array_split(np.argsort(fitted), count)
        means = ([values[rows].mean() for rows in bins] for values in (fitted, left))
        ax.plot(*means, color="C1", linewidth=2)
    return ax


def regularization_path(path: Path, *, target: int | None = None, ax: Any = None) -> Any:
    """Each coefficient against alpha, from `ridge_path` or `lasso_path`. The largest are named."""
    if not isinstance(path, Path):
        raise TypeError("This plot takes the result of ridge_path or lasso_path.")
    alphas, coef = to_host(path.alphas), _one_target(path, to_host(path.coef), target)
    if coef.ndim > 2:
        raise ValueError("This plot shows the path of one problem, not of a batch.")
    names = path.feature_names or [f"x{j}" for j in range(coef.shape[1])]
    rising, largest = np.argsort(alphas), np.argsort(-np.abs(coef).max(axis=0), kind="stable")
    ax = _alpha_axes(ax, alphas, "coefficient")
    ax.axhline(0, color="0.3", linewidth=0.8)
    _draw_lines(ax, alphas[rising], coef[rising][:, largest], [names[j] for j in largest])
    return ax


def cv_curve(fit: Fit, *, target: int | None = None, ax: Any = None) -> Any:
    """The held-out error against alpha, from `ridge_cv` or `lasso_cv`, with the chosen alpha.

    The band is one standard error of the mean over folds. `target` is for `alpha_per_target`.
    """
    if fit.cv is None:
        raise ValueError("This fit has no score curve. Make it with ridge_cv or lasso_cv.")
    alphas, mse, chosen = map(to_host, (fit.cv.alphas, fit.cv.mse, fit.alpha))
    folds = mse[None] if fit.cv.fold_mse is None else to_host(fit.cv.fold_mse)
    if mse.ndim > 1:
        mse, folds, chosen = (_one_target(fit, a, target) for a in (mse, folds, chosen))
    elif target is not None:
        raise ValueError("This curve covers all targets. Fit with alpha_per_target=True.")
    rising = np.argsort(alphas)
    alphas, mse, folds = alphas[rising], mse[rising], folds[:, rising]

    ax = _alpha_axes(ax, alphas, "held-out mean squared error")
    label = "leave-one-out" if fit.cv.fold_mse is None else f"mean of {len(folds)} folds"
    ax.plot(alphas, mse, marker=".", markersize=4, label=label)
    if len(folds) > 1:
        reach = folds.std(axis=0, ddof=1) / len(folds) ** 0.5
        ax.fill_between(alphas, mse - reach, mse + reach, alpha=0.2, label="± standard error")
    ax.axvline(chosen, color="0.3", linestyle="--", linewidth=1, label=f"alpha = {chosen:.3g}")
    ax.legend(frameon=False)
    return ax


def _one_target(fit: Fit, values: Array, target: int | None) -> Array:
    if fit.one_target:
        return values
    if target is None and values.shape[-1] > 1:
        raise ValueError(f"The fit has {values.shape[-1]} targets. Choose one, as in target=0.")
    return values[..., target or 0]


def _axes(ax: Any, xlabel: str, ylabel: str) -> Any:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _alpha_axes(ax: Any, alphas: Array, ylabel: str) -> Any:
    ax = _axes(ax, "alpha", ylabel)
    if alphas.all():
        ax.set_xscale("log")
    elif alphas.any():
        ax.set_xscale("symlog", linthresh=alphas[alphas > 0].min())
    return ax


def _draw_lines(ax: Any, x: Array, columns: Array, names: Sequence[Any]) -> None:
    if columns.shape[1] > _NAMED_LINES:
        # One line with gaps, since thousands of separate ones are slow to draw.
        rest = np.vstack(
            [columns[:, _NAMED_LINES:], np.full_like(columns[:1, _NAMED_LINES:], np.nan)]
        )
        ax.plot(
            np.tile(np.append(x, np.nan), rest.shape[1]), rest.T.ravel(), color="0.8", linewidth=0.7
        )
    lines = ax.plot(x, columns[:, :_NAMED_LINES], marker="." if len(x) <= 12 else None)
    legend = ax.legend(
        lines, [""] * len(lines), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    # Set afterwards, since matplotlib reads "$" as mathematics, and a leading "_" as "hide me".
    for text, name in zip(legend.get_texts(), names, strict=False):
        text.set(text=str(name), parse_math=False, usetex=False)
