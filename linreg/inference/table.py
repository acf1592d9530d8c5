"""One fit's statistics as plain text."""

from typing import Any

import numpy as np

BY_TARGET = (
    "coef", "stderr", "t", "p_value", "standardized",
    "r2", "adjusted_r2", "f", "f_p_value", "residual_std",
)  # fmt: skip
BY_PROBLEM = ("vif", "n", "df_model", "df_resid", "df")


def render(
    names: tuple[str, ...],
    fields: dict[str, Any],
    interval: Any,
    level: float,
    method: str,
) -> str:
    """`fields` holds the host values of `BY_TARGET` and `BY_PROBLEM`."""
    names = tuple(name if name.isprintable() else repr(name) for name in names)
    blank = [""] * (len(names) - len(fields["vif"]))  # beside the intercept
    columns = {
        "coef": _cells(fields["coef"], ".6g"),
        "stderr": _cells(fields["stderr"], ".6g"),
        "t": _cells(fields["t"], ".2f"),
        "p": _cells(fields["p_value"], ".3g"),
        f"{50 - 50 * level:g}%": _cells(interval[:, 0], ".5g"),
        f"{50 + 50 * level:g}%": _cells(interval[:, 1], ".5g"),
        "std coef": blank + _cells(fields["standardized"], ".3f"),
        "VIF": blank + _cells(fields["vif"], ".2f"),
    }
    width = max(map(len, names))
    lines = [name.ljust(width) for name in ("", *names)]
    for title, cells in columns.items():
        width = max(map(len, (title, *cells)))
        lines = [
            f"{line}  {cell:>{width}}" for line, cell in zip(lines, (title, *cells), strict=True)
        ]
    lines = [*_heading(fields, method), "", *map(str.rstrip, lines)]
    dependent = np.array(names[len(blank) :])[np.isinf(fields["vif"])]
    if dependent.size:
        lines += [
            "",
            f"Dependent columns: {', '.join(dependent)}.",
            "Each is constant or a combination of others, so the data do not determine its own "
            "coefficient.",
        ]
    return "\n".join(lines)


def _cells(values: Any, form: str) -> list[str]:
    """A value too long for a fixed point gets an exponent, and one that is NaN a dash."""
    return [
        "-"
        if np.isnan(value)
        else format(value, ".3g" if "f" in form and abs(value) >= 1e6 else form)
        for value in values
    ]


def _heading(fields: dict[str, Any], method: str) -> list[str]:
    return [
        f"Least squares on {fields['n']:,.12g} observations, {method}",
        "R² {r2:.6g}, adjusted {adjusted_r2:.6g}; residual standard deviation {residual_std:.6g} "
        "on {df_resid:,.12g} degrees of freedom".format(**fields),
        "F({df_model:.0f}, {df:.12g}) = {f:.6g}, p = {f_p_value:.3g}".format(**fields),
    ]
