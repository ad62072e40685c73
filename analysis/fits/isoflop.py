"""IsoFLOP profiles: a parabola in ln D for each budget, then power laws through the minima."""

import dataclasses
import math

import numpy as np
import pandas as pd
from numpy.polynomial import Polynomial

from analysis.fits import base
from analysis.fits.base import Allocation, Fit, PowerLaw, TooFewError
from analysis.fits.curves import fit_power
from analysis.fits.estimates import Line
from analysis.sources.names import listing

SAME_BUDGET = 0.1  # A step in ln C below this does not start a new budget.
_PAIRED_BUDGET = 0.25  # Two variants' budgets are one if their ln C differ by less.
_WIDEST_BUDGET = 1.5  # The most FLOPs of a budget's runs, over the least.


def fit_isoflop(runs: pd.DataFrame) -> Fit:
    """Finds the best size at each budget, and fits power laws in compute to its loss, parameters and tokens."""
    cells = base.cell_means(runs)
    if "params" not in cells or "tokens" not in cells:
        raise TooFewError("the form isoflop needs two of params, tokens and flops")
    starts_a_budget = np.log(cells.flops).diff() > SAME_BUDGET
    cells = cells.assign(budget=starts_a_budget.cumsum(), predicted=math.nan)

    minima = []
    unusable = []
    by_winner: dict[str, list[str]] = {"smallest": [], "largest": []}
    for _, profile in cells.groupby("budget"):
        flops = profile.flops.median()
        label = f"{flops:.2g}"
        if not _is_profile(profile):
            unusable.append(label)
            continue
        winner = profile.tokens[profile.loss.idxmin()]
        if winner in (profile.tokens.min(), profile.tokens.max()):
            by_winner["smallest" if winner == profile.tokens.max() else "largest"].append(label)
            continue
        log_tokens = np.log(profile.tokens.to_numpy())
        parabola = Polynomial.fit(log_tokens, profile.loss, 2)
        best = float(parabola.deriv().roots()[0]) if parabola.coef[2] > 0 else math.nan
        if not (log_tokens.min() <= best <= log_tokens.max() and parabola(best) > 0):
            unusable.append(label)
            continue
        cells.loc[profile.index, "predicted"] = parabola(log_tokens)
        log_params = Line(log_tokens, np.log(profile.params.to_numpy())).at(best).value
        sizes = {"flops": flops, "params": math.exp(log_params), "tokens": math.exp(best)}
        minima.append({**sizes, "loss": parabola(best), "size": label, "cell": label})
    edges = [f"the {end} model wins at {listing(budgets)} FLOPs" for end, budgets in by_winner.items() if budgets]
    outside = f"the optimum lies outside the grid, as {' and '.join(edges)}"
    if edges and len(minima) < 3:
        raise TooFewError(f"{outside}; add sizes beyond that end, until 3 budgets have their best size inside")
    base.require(len(minima), 3, "isoflop", "budgets, each with a minimum among 3 or more sizes")

    fit = fit_power(pd.DataFrame(minima))
    laws = {}
    for name in ("params", "tokens"):
        line = Line(np.log(fit.ladder.flops.to_numpy()), np.log(fit.ladder[name].to_numpy()))
        laws[name] = PowerLaw(line.at(0.0).value, line.slope.value)
        fit.parameters[f"{name}_exponent"] = line.slope
        if line.slope.high - line.slope.low > line.slope.value:
            fit.warnings.append(f"{name}_exponent is not identified: {line.slope.show('.3g')}")
    if unusable:
        fit.warnings.append(f"left out the budgets without 3 sizes or without a minimum: {listing(unusable)}")
    if edges:
        fit.warnings.append(f"left out the budgets at which {outside}")
    return dataclasses.replace(fit, cells=cells, allocation=Allocation(**laws))


def _is_profile(cells: pd.DataFrame) -> bool:
    return base.count_distinct(cells.tokens) >= 3 and cells.flops.max() < _WIDEST_BUDGET * cells.flops.min()


def name_budgets_like(fit: Fit, baseline: Fit) -> None:
    """Gives each budget of `fit` the name of the baseline's nearest one, which pairs the two.

    A costlier scheme spends a little more on what is meant as the same budget, so its own names may differ.
    """
    names = []
    for own_name, flops in fit.ladder.flops.items():
        distances = np.abs(np.log(baseline.ladder.flops / flops))
        names.append(distances.idxmin() if distances.min() < _PAIRED_BUDGET else own_name)
    if len(set(names)) == len(names):
        fit.ladder = fit.ladder.set_axis(pd.Index(names, name="cell"))
