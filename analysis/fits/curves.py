"""Loss against compute, by least squares in logs: the forms `power` and `floor`."""

import functools
import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from analysis.fits import base
from analysis.fits.base import MAX_EXPONENT, MIN_EXPONENT, Curve, Fit, HeldOut
from analysis.fits.estimates import Estimate, Line, Vector
from analysis.sources.tables.numbers import PFLOPS_DAY

type _Solver = Callable[[Vector, Vector], Curve]

_LEAST_EXPLAINED = 0.9
_STARTING_FLOORS = (0.01, 0.3, 0.6, 0.9, 0.99)  # As shares of the least loss.
_TOLERANCE = 1e-14


def fit_power(runs: pd.DataFrame) -> Fit:
    """Fits L = A C^-alpha to the mean loss of each cell."""
    return _fit(base.cell_means(runs), "power", _solve_power, terms=2)


def fit_floor(runs: pd.DataFrame, floor: float | None = None) -> Fit:
    """Fits L = E + A C^-alpha to the mean loss of each cell. E is `floor`, or is fitted too if that is None."""
    cells = base.cell_means(runs)
    if floor is None:
        fit = _fit(cells, "floor", _solve_free_floor, terms=3)
        fit.warnings += base.floor_warnings(fit.parameters["E"], cells.loss.min())
    else:
        fit = _fit(cells, "floor", functools.partial(_solve_pinned_floor, floor=floor), terms=2)
        fit.parameters = {"E": Estimate(floor), **fit.parameters}
    fit.warnings += base.bound_warnings("alpha", fit.curve.alpha)
    return fit


def _fit(cells: pd.DataFrame, form: str, solve: _Solver, terms: int) -> Fit:
    """`terms` says how many of the curve's scale, exponent and floor `solve` fits, in that order."""
    base.require(base.count_distinct(cells.flops), terms + 1, form, "amounts of compute")
    flops = cells.flops.to_numpy()
    loss = cells.loss.to_numpy()
    curve = solve(flops, loss)
    residuals = np.log(loss / curve.loss(flops))
    parameters = _parameters(curve, flops, residuals, terms)

    warnings = base.exponent_warnings("alpha", parameters["alpha"])
    if residuals.var() > (1 - _LEAST_EXPLAINED) * np.log(loss).var() > 0:
        warnings.append(
            "the runs do not lie on one curve in compute: they are noisy, or they form a grid, for which "
            "use chinchilla or isoflop"
        )

    is_largest = flops >= 0.99 * flops.max()
    predicted = solve(flops[~is_largest], loss[~is_largest]).loss(flops[is_largest])
    held_out = HeldOut(cells.index[-1], float(predicted.mean()), float(loss[is_largest].mean()))

    cells = cells.assign(predicted=curve.loss(flops))
    return Fit(parameters, curve, cells, ladder=cells, held_out=held_out, warnings=warnings)


def _parameters(curve: Curve, flops: Vector, residuals: Vector, terms: int) -> dict[str, Estimate]:
    """The intervals are those of the problem made linear at its solution, which is exact for a power law."""
    dof = len(flops) - terms
    influence = np.linalg.pinv(curve.gradient(flops)[:, :terms], rcond=0)
    errors = np.sqrt(residuals @ residuals / dof * np.square(influence).sum(axis=1))
    parameters = {}
    if terms == 3:
        parameters["E"] = Estimate.student(curve.floor, errors[2], dof)
    parameters["A"] = Estimate.student(curve.log_scale, errors[0], dof).exp()
    parameters["alpha"] = Estimate.student(curve.alpha, errors[1], dof)
    return parameters


def _solve_power(flops: Vector, loss: Vector) -> Curve:
    line = Line(np.log(flops / PFLOPS_DAY), np.log(loss))
    return Curve(floor=0.0, log_scale=line.at(0.0).value, alpha=-line.slope.value)


def _solve_pinned_floor(flops: Vector, loss: Vector, floor: float) -> Curve:
    return _descend(flops, loss, floor, terms=2)


def _solve_free_floor(flops: Vector, loss: Vector) -> Curve:
    def squared_error(curve: Curve) -> float:
        return float(np.square(np.log(curve.loss(flops) / loss)).sum())

    curves = [_descend(flops, loss, share * float(loss.min()), terms=3) for share in _STARTING_FLOORS]
    return min(curves, key=squared_error)


def _descend(flops: Vector, loss: Vector, floor: float, terms: int) -> Curve:
    """Starts from the power law above `floor`. With three terms the floor moves too."""
    from scipy import optimize  # Slow to import, and the form `power` needs none of it.

    # Measured from the middle of the data, the scale and the exponent are nearly independent.
    shift = math.log(PFLOPS_DAY) - np.log(flops).mean()
    centred = flops * math.exp(shift)

    def curve_of(values: Vector) -> Curve:
        return Curve(float(values[2]) if terms == 3 else floor, float(values[0]), float(values[1]))

    power_law = _solve_power(centred, loss - floor)
    start = [power_law.log_scale, np.clip(power_law.alpha, MIN_EXPONENT, MAX_EXPONENT), floor]
    lower = [-np.inf, 0, 0]
    upper = [np.inf, MAX_EXPONENT, loss.max()]
    solution = optimize.least_squares(
        lambda values: np.log(curve_of(values).loss(centred) / loss),
        start[:terms],
        jac=lambda values: curve_of(values).gradient(centred)[:, :terms],
        bounds=(lower[:terms], upper[:terms]),
        ftol=_TOLERANCE,
        xtol=_TOLERANCE,
        gtol=_TOLERANCE,
    )
    found = curve_of(solution.x)
    return Curve(found.floor, float(found.log_scale - found.alpha * shift), found.alpha)
