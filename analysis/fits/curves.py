"""Loss against compute, by least squares in logs: `power` and `floor`."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from analysis.fits.base import Curve, Fit, HeldOut, cell_means, distinct, exponent_warnings, floor_warnings, require
from analysis.fits.stats import Estimate, Line, Vector
from analysis.sources.tables.numbers import PFLOPS_DAY

MAX_EXPONENT = 3.0
_LEAST_EXPLAINED = 0.9


def fit_power(runs: pd.DataFrame) -> Fit:
    return _fit(cell_means(runs), "power", _solve_power, terms=2)


def fit_floor(runs: pd.DataFrame) -> Fit:
    fit = _fit(cell_means(runs), "floor", _solve_floor, terms=3)
    fit.warnings += floor_warnings(fit.parameters["E"], fit.cells.loss.min())
    if not 1e-3 < fit.curve.alpha < 0.999 * MAX_EXPONENT:
        fit.warnings.append(f"alpha sits on a bound of its range, 0 to {MAX_EXPONENT:g}")
    return fit


def _fit(cells: pd.DataFrame, form: str, solve: Callable[[Vector, Vector], Curve], terms: int) -> Fit:
    require(distinct(cells.flops), terms + 1, form, "amounts of compute")
    flops, loss = cells.flops.to_numpy(), cells.loss.to_numpy()
    curve = solve(flops, loss)
    residuals, dof = np.log(loss / curve.loss(flops)), len(cells) - terms
    influence = np.linalg.pinv(curve.gradient(flops)[:, :terms], rcond=0)
    errors = np.sqrt(residuals @ residuals / dof * np.square(influence).sum(axis=1))
    parameters = {
        "A": Estimate.student(curve.log_scale, errors[0], dof).exp(),
        "alpha": Estimate.student(curve.alpha, errors[1], dof),
    }
    if terms == 3:
        parameters = {"E": Estimate.student(curve.floor, errors[2], dof), **parameters}
    warnings = exponent_warnings("alpha", parameters["alpha"])
    if residuals.var() > (1 - _LEAST_EXPLAINED) * np.log(loss).var() > 0:
        warnings.append("the runs do not lie on one curve in compute; for a grid, use chinchilla or isoflop")
    rest = flops < 0.99 * flops.max()
    predicted = solve(flops[rest], loss[rest]).loss(flops[~rest])
    held_out = HeldOut(cells.index[-1], float(predicted.mean()), float(loss[~rest].mean()))
    cells = cells.assign(predicted=curve.loss(flops))
    return Fit(parameters, curve, cells, cells, held_out, warnings, least_squares_terms=terms)


def _solve_power(flops: Vector, loss: Vector) -> Curve:
    line = Line(np.log(flops / PFLOPS_DAY), np.log(loss))
    return Curve(0.0, line.at(0).value, -line.slope.value)


def _solve_floor(flops: Vector, loss: Vector) -> Curve:
    from scipy import optimize  # Slow to import, and `power` needs none of it.

    # Measured from the middle of the data, the scale and the exponent are nearly independent.
    shift = math.log(PFLOPS_DAY) - np.log(flops).mean()
    centred = flops * math.exp(shift)

    def solve_from(floor: float) -> optimize.OptimizeResult:
        start = _solve_power(centred, loss - floor)
        return optimize.least_squares(
            lambda terms: np.log(Curve(terms[2], terms[0], terms[1]).loss(centred) / loss),
            [start.log_scale, np.clip(start.alpha, 1e-3, MAX_EXPONENT), floor],
            lambda terms: Curve(terms[2], terms[0], terms[1]).gradient(centred),
            bounds=([-np.inf, 0, 0], [np.inf, MAX_EXPONENT, loss.max()]),
            **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-14),
        )

    solutions = [solve_from(share * loss.min()) for share in (0.01, 0.3, 0.6, 0.9, 0.99)]
    log_scale, alpha, floor = min(solutions, key=lambda solution: solution.cost).x
    return Curve(float(floor), float(log_scale - alpha * shift), float(alpha))
