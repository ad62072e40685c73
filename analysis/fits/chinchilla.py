"""L = E + A / N^alpha + B / D^beta (Hoffmann et al., 2022), as corrected by Besiroglu et al. (2024).

It minimises the *sum* of Huber losses. With the mean, an optimiser's default tolerances stop it far too early.
"""

import itertools
import math

import numpy as np
import pandas as pd
from jaxtyping import Float

from analysis.fits import base
from analysis.fits.base import Allocation, Curve, Fit, HeldOut, TooFewError
from analysis.fits.curves import MAX_EXPONENT
from analysis.fits.stats import CONFIDENCE, Estimate, Vector
from analysis.sources.tables.numbers import PFLOPS_DAY

HUBER_DELTA = 1e-3
RESAMPLES = 1000
_PREFACTOR_SPAN = 100.0

# The logs of the three terms at the middle of the data, then alpha and beta.
type Terms = Float[np.ndarray, "5"]


class _Problem:
    def __init__(self, runs: pd.DataFrame) -> None:
        runs = runs.sort_values(["flops", "params", "loss"])  # The resamples must not depend on row order.
        self.cell_of_run = pd.factorize(runs.cell)[0]
        logs = np.log(runs[["params", "tokens"]].to_numpy(float)).T
        self.middle = logs.mean(axis=1)
        self.logs = logs - self.middle[:, None]
        self.log_loss = np.log(runs.loss.to_numpy(float))

    def search(self) -> Terms:
        shares = [(0.9, 0.05, 0.05), (0.6, 0.2, 0.2), (0.5, 0.45, 0.05), (0.5, 0.05, 0.45), (0.1, 0.45, 0.45)]
        exponents = (0.05, 0.2, 0.5, 1.0)
        starts = [
            np.array([*(np.log(share) + self.log_loss.mean()), alpha, beta])
            for share, alpha, beta in itertools.product(shares, exponents, exponents)
        ]
        weights = np.ones(len(self.log_loss))
        return min((self.descend(start, weights) for start in starts), key=lambda found: found[0])[1]

    def descend(self, start: Terms, weights: Vector) -> tuple[float, Terms]:
        from scipy import optimize  # Slow to import, and the other forms need none of it.

        used = weights > 0
        level = self.log_loss.mean()
        result = optimize.minimize(
            _objective,
            start,
            args=(self.logs[:, used], self.log_loss[used], weights[used]),
            jac=True,
            method="L-BFGS-B",
            bounds=[(level - 20, level + 5)] * 3 + [(0, MAX_EXPONENT)] * 2,
            options={"ftol": 1e-13, "gtol": 1e-9, "maxiter": 1000, "maxcor": 20},
        )
        return result.fun, result.x

    def parameters(self, terms: Terms) -> dict[str, float]:
        log_a, log_b = terms[1:3] + terms[3:] * self.middle
        values = (math.exp(terms[0]), math.exp(log_a), math.exp(log_b), terms[3], terms[4])
        return dict(zip(("E", "A", "B", "alpha", "beta"), map(float, values), strict=True))


def _objective(
    terms: Terms, logs: Float[np.ndarray, "2 runs"], log_loss: Vector, weights: Vector
) -> tuple[float, Terms]:
    """Divided by delta, which leaves the minimum in place and brings the gradient near 1."""
    floor, parts = math.exp(terms[0]), np.exp(terms[1:3, None] - terms[3:, None] * logs)
    loss = floor + parts[0] + parts[1]
    errors = np.log(loss) - log_loss
    clipped = np.minimum(np.maximum(errors, -HUBER_DELTA), HUBER_DELTA)
    slopes = weights * clipped / HUBER_DELTA
    pull = slopes / loss
    gradient = np.concatenate([[floor * pull.sum()], parts @ pull, -(parts * logs) @ pull])
    return float(slopes @ (errors - clipped / 2)), gradient


def _predict(p: dict[str, float], cells: pd.DataFrame) -> pd.Series:
    return p["E"] + p["A"] / cells.params ** p["alpha"] + p["B"] / cells.tokens ** p["beta"]


def fit_chinchilla(runs: pd.DataFrame) -> Fit:
    cells = base.cell_means(runs)
    if "params" not in cells:
        raise TooFewError("the form chinchilla needs two of params, tokens and flops")
    base.require(len(cells), 6, "chinchilla", "pairs of params and tokens")
    base.require(base.distinct(cells.params), 3, "chinchilla", "parameter counts")
    base.require(base.distinct(cells.tokens), 3, "chinchilla", "token counts")
    problem = _Problem(runs)
    terms = problem.search()
    best = problem.parameters(terms)
    parameters = _bootstrap(problem, terms)
    curve, allocation = _frontier(best)
    cells = cells.assign(predicted=_predict(best, cells))
    return Fit(parameters, curve, cells, cells, _hold_out(runs), _warnings(parameters, cells), allocation=allocation)


def _bootstrap(problem: _Problem, terms: Terms) -> dict[str, Estimate]:
    """Resamples whole cells, so that seeds do not pass for more sizes."""
    random, count = np.random.default_rng(0), problem.cell_of_run.max() + 1
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    refits = (problem.descend(terms, draw[problem.cell_of_run])[1] for draw in draws)
    samples = pd.DataFrame(map(problem.parameters, refits))
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return {
        name: Estimate._make([value, *samples[name].quantile(tails).tolist(), float(samples[name].std())])
        for name, value in problem.parameters(terms).items()
    }


def _hold_out(runs: pd.DataFrame) -> HeldOut | None:
    is_largest = runs.params > 0.99 * runs.params.max()
    rest, largest = runs[~is_largest], runs[is_largest]
    if rest.cell.nunique() < 5 or base.distinct(rest.params) < 3:
        return None
    problem = _Problem(rest)
    predicted = _predict(problem.parameters(problem.search()), largest)
    return HeldOut(largest["size"].iloc[0], float(predicted.mean()), float(largest.loss.mean()))


def _frontier(p: dict[str, float]) -> tuple[Curve, Allocation | None]:
    """The least loss at each C = 6ND."""
    alpha, beta = p["alpha"], p["beta"]
    if min(alpha, beta) < 1e-3:
        return Curve(p["E"], math.nan, math.nan), None
    share = beta / (alpha + beta)
    log_g = math.log(alpha * p["A"] / (beta * p["B"])) / (alpha + beta)
    params, tokens = (log_g - share * math.log(6), share), (-log_g - (1 - share) * math.log(6), 1 - share)
    log_params = params[0] + share * math.log(PFLOPS_DAY)
    log_scale = math.log(p["A"] * (1 + alpha / beta)) - alpha * log_params
    return Curve(p["E"], log_scale, alpha * share), Allocation(params, tokens)


def _warnings(parameters: dict[str, Estimate], cells: pd.DataFrame) -> list[str]:
    warnings = base.floor_warnings(parameters["E"], cells.loss.min())
    for name in ("alpha", "beta"):
        if 1e-3 < parameters[name].value < 0.999 * MAX_EXPONENT:
            warnings += base.exponent_warnings(name, parameters[name])
        else:
            warnings.append(f"{name} sits on a bound of its range, 0 to {MAX_EXPONENT:g}")
    for name in ("A", "B"):
        if parameters[name].high > _PREFACTOR_SPAN * parameters[name].low:
            warnings.append(f"{name} is not identified: {parameters[name].show('.3g')}")
    if np.corrcoef(np.log(cells.params), np.log(cells.tokens))[0, 1] > 0.98:
        warnings.append("params and tokens grow together, so alpha and beta are not identified apart")
    return warnings
