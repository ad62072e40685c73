"""IsoFLOP profiles: a parabola in ln D per budget, then power laws through the minima."""

import dataclasses
import math

import numpy as np
import pandas as pd

from analysis.fits.base import Allocation, Fit, TooFewError, cell_means, distinct, exponent_warnings, require
from analysis.fits.curves import fit_power
from analysis.fits.stats import Line
from analysis.sources.names import listing

SAME_BUDGET = 0.1  # A step in ln C below this does not start a new budget.
_PAIRED_BUDGET = 0.25


def fit_isoflop(runs: pd.DataFrame) -> Fit:
    cells = cell_means(runs)
    if "params" not in cells:
        raise TooFewError("the form isoflop needs two of params, tokens and flops")
    cells = cells.assign(budget=(np.log(cells.flops).diff() > SAME_BUDGET).cumsum(), predicted=math.nan)
    minima, unusable, unbracketed = [], [], []
    for _, profile in cells.groupby("budget"):
        label = f"{profile.flops.median():.2g}"
        log_tokens = np.log(profile.tokens.to_numpy())
        is_profile = distinct(profile.tokens) >= 3 and profile.flops.max() < 1.5 * profile.flops.min()
        parabola = np.polynomial.Polynomial.fit(log_tokens, profile.loss, 2) if is_profile else None
        if parabola is None or parabola.coef[2] <= 0:
            unusable.append(label)
            continue
        best = float(parabola.deriv().roots()[0])
        if not log_tokens.min() <= best <= log_tokens.max():
            unbracketed.append(label)
        if abs(best - log_tokens.mean()) > 10 or parabola(best) <= 0:
            continue
        cells.loc[profile.index, "predicted"] = parabola(log_tokens)
        params = math.exp(Line(log_tokens, np.log(profile.params.to_numpy())).at(best).value)
        minimum = {"flops": profile.flops.median(), "params": params, "tokens": math.exp(best)}
        minima.append({**minimum, "loss": parabola(best), "size": label, "cell": label})
    require(len(minima), 3, "isoflop", "budgets, each with a minimum among 3 or more sizes")
    fit = fit_power(pd.DataFrame(minima))
    ladder = fit.ladder
    laws = {
        name: Line(np.log(ladder.flops.to_numpy()), np.log(ladder[name].to_numpy())) for name in ("params", "tokens")
    }
    for name, law in laws.items():
        fit.parameters[f"{name}_exponent"] = law.slope
        fit.warnings += exponent_warnings(f"{name}_exponent", law.slope)
    if unusable:
        fit.warnings.append(f"left out the budgets without 3 sizes or without a minimum: {listing(unusable)}")
    if unbracketed:
        fit.warnings.append(f"the minimum lies outside the measured sizes at the budgets {listing(unbracketed)}")
    allocation = Allocation(**{name: (law.at(0).value, law.slope.value) for name, law in laws.items()})
    return dataclasses.replace(fit, cells=cells, allocation=allocation)


def name_budgets_like(fit: Fit, baseline: Fit) -> None:
    """A costlier scheme spends a little more on the same budget. Giving it the baseline's name pairs the two."""
    distances = np.abs(np.log(fit.ladder.flops.to_numpy()[:, None] / baseline.ladder.flops.to_numpy()))
    names = [
        baseline.ladder.index[row.argmin()] if row.min() < _PAIRED_BUDGET else own
        for own, row in zip(fit.ladder.index, distances, strict=True)
    ]
    if len(set(names)) == len(names):
        fit.ladder = fit.ladder.set_axis(pd.Index(names, name="cell"))
