"""L = E + A / N^alpha + B / D^beta (Hoffmann et al., 2022), fitted as Besiroglu et al. (2024) do.

The fit minimises the sum of Huber losses of the errors in log loss, from many starts. The intervals come from a
bootstrap that draws whole training runs, so that neither seeds nor checkpoints pass for more evidence than they are.
A study with horizons has only as many independent groups as it has sizes, and gets a jackknife over those.
"""

import itertools
import math

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from analysis.fits import base, huber
from analysis.fits.base import MAX_EXPONENT, MIN_EXPONENT, Allocation, Curve, Fit, HeldOut, PowerLaw, TooFewError
from analysis.fits.estimates import SIGNIFICANCE, Estimate, Vector
from analysis.sources.rows.cells import has_branches
from analysis.sources.tables.numbers import PFLOPS_DAY

RESAMPLES = 1000
_LEAST_GROUPS = 5  # Resamples of fewer groups are too much alike to give an interval.
_LEAST_SIZES_TO_LEAVE_OUT = 4  # Three must remain to give E, A and alpha.
_PREFACTOR_SPAN = 100.0
_STARTING_SHARES = ((0.9, 0.05, 0.05), (0.6, 0.2, 0.2), (0.5, 0.45, 0.05), (0.5, 0.05, 0.45), (0.1, 0.45, 0.45))
_STARTING_EXPONENTS = (0.05, 0.2, 0.5, 1.0)

# The search works on five terms: the logs of the law's three summands at the middle of the data, then the exponents.
_FLOOR, _BY_PARAMS, _BY_TOKENS, _ALPHA, _BETA = range(5)


def fit_chinchilla(runs: pd.DataFrame, floor: float | None = None, tie_exponents: bool = False) -> Fit:
    """Fits the law to every row of `runs`, checkpoints included.

    Args:
        runs: One variant's rows, with `params` and `tokens`.
        floor: The value at which E is pinned, or None to fit it.
        tie_exponents: Whether beta is held equal to alpha, as in Gadre et al. (2024).
    """
    cells = base.cell_means(runs)
    if "params" not in cells or "tokens" not in cells:
        raise TooFewError("the form chinchilla needs two of params, tokens and flops")
    problem = _Problem(runs, floor, tie_exponents)
    base.require(len(cells), problem.unknowns + 1, "chinchilla", "pairs of params and tokens")
    base.require(base.count_distinct(cells.params), 3, "chinchilla", "parameter counts")
    base.require(base.count_distinct(cells.tokens), 3, "chinchilla", "token counts")

    best = problem.search()
    law = problem.law(best)
    parameters = {name: Estimate(value) for name, value in law.items()}
    groups = _independent_groups(problem.runs)
    group_count = groups.max() + 1
    is_branched = has_branches(runs)
    if group_count >= (_LEAST_SIZES_TO_LEAVE_OUT if is_branched else _LEAST_GROUPS):
        parameters = _jackknife(problem, best, groups) if is_branched else _bootstrap(problem, best, groups)
        warnings = _warnings(parameters, cells, problem)
    else:
        units = "sizes" if is_branched else "independent runs"
        warnings = [f"{group_count} {units} are too few to resample, so the parameters have no intervals"]
    if floor is not None:
        parameters["E"] = Estimate(floor)

    curve, allocation = _frontier(law)
    cells = cells.assign(predicted=predict(law, cells))
    return Fit(parameters, curve, cells, cells, _hold_out(problem), warnings, allocation)


class _Problem:
    """The rows to fit, and the terms that are free to move."""

    def __init__(self, runs: pd.DataFrame, floor: float | None, tie_exponents: bool) -> None:
        self.runs = runs.sort_values(["flops", "params", "loss"])  # The resamples must not depend on the rows' order.
        self.floor = floor
        self.tie_exponents = tie_exponents
        log_sizes = np.log(self.runs[["params", "tokens"]].to_numpy(float))
        self.middle = log_sizes.mean(axis=0)
        self.log_params, self.log_tokens = (log_sizes - self.middle).T
        self.log_loss = np.log(self.runs.loss.to_numpy(float))

        self.free_terms = [_FLOOR, _BY_PARAMS, _BY_TOKENS, _ALPHA, _BETA]
        self.terms_per_unknown = np.eye(5)
        if floor is not None:
            self.free_terms.remove(_FLOOR)
        if tie_exponents:
            self.free_terms.remove(_BETA)
            self.terms_per_unknown[_ALPHA, _BETA] = 1
        self.terms_per_unknown = self.terms_per_unknown[self.free_terms]
        self.unknowns = len(self.free_terms)

    def search(self) -> Vector:
        """Returns the unknowns at the best of the minima that a grid of starts leads to."""
        starts = []
        for shares, alpha, beta in itertools.product(_STARTING_SHARES, _STARTING_EXPONENTS, _STARTING_EXPONENTS):
            starts.append([*(np.log(shares) + self.log_loss.mean()), alpha, beta])
        distinct_starts = np.unique(np.array(starts)[:, self.free_terms], axis=0)
        minima, costs = self.descend(distinct_starts, np.ones((len(distinct_starts), len(self.runs))))
        return minima[costs.argmin()]

    def descend(self, starts: huber.Points, weights: huber.PerRow) -> tuple[huber.Points, Vector]:
        """Returns the minimum that each start leads to under its own weights, and the cost there."""
        level = self.log_loss.mean()
        lower = np.array([level - 20, level - 20, level - 20, 0, 0])
        upper = np.array([level + 5, level + 5, level + 5, MAX_EXPONENT, MAX_EXPONENT])
        return huber.minimise(self._errors, starts, weights, lower[self.free_terms], upper[self.free_terms])

    def law(self, unknowns: Vector) -> dict[str, float]:
        """Returns the parameters as the formula names them."""
        terms = unknowns @ self.terms_per_unknown
        return {
            "E": math.exp(terms[_FLOOR]) if self.floor is None else self.floor,
            "A": math.exp(terms[_BY_PARAMS] + terms[_ALPHA] * self.middle[0]),
            "B": math.exp(terms[_BY_TOKENS] + terms[_BETA] * self.middle[1]),
            "alpha": float(terms[_ALPHA]),
            "beta": float(terms[_BETA]),
        }

    def _errors(self, unknowns: huber.Points) -> tuple[huber.PerRow, huber.Jacobians]:
        terms = (unknowns @ self.terms_per_unknown).T[:, :, None]
        floor = np.exp(terms[_FLOOR]) if self.floor is None else self.floor
        by_params = np.exp(terms[_BY_PARAMS] - terms[_ALPHA] * self.log_params)
        by_tokens = np.exp(terms[_BY_TOKENS] - terms[_BETA] * self.log_tokens)
        loss = floor + by_params + by_tokens
        params_share = by_params / loss
        tokens_share = by_tokens / loss
        by_alpha = -params_share * self.log_params
        by_beta = -tokens_share * self.log_tokens
        by_term = np.stack([floor / loss, params_share, tokens_share, by_alpha, by_beta], axis=-1)
        return np.log(loss) - self.log_loss, by_term @ self.terms_per_unknown.T


def _independent_groups(runs: pd.DataFrame) -> Int[np.ndarray, " rows"]:
    """Numbers the rows so that the seeds of a cell, and the checkpoints of a run, have one number."""
    from scipy import sparse  # Slow to import, and the other forms need none of it.

    cell_of_row, cells = pd.factorize(runs.cell)
    run_of_row, _ = pd.factorize(runs.run)
    cells_by_run = sparse.coo_array((np.ones(len(runs)), (run_of_row, cell_of_row)), (len(runs), len(cells))).tocsr()
    share_a_run = cells_by_run.T @ cells_by_run
    _, group_of_cell = sparse.csgraph.connected_components(share_a_run, directed=False)
    return group_of_cell[cell_of_row]


def _bootstrap(problem: _Problem, best: Vector, groups: Int[np.ndarray, " rows"]) -> dict[str, Estimate]:
    random = np.random.default_rng(0)
    count = groups.max() + 1
    times_drawn = np.array([np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES)])
    weights: Float[np.ndarray, "resamples rows"] = times_drawn.astype(np.float32)[:, groups]
    refits, _ = problem.descend(np.tile(best, (RESAMPLES, 1)), weights)
    samples = pd.DataFrame([problem.law(refit) for refit in refits])
    estimates = {}
    for name, value in problem.law(best).items():
        low, high = samples[name].quantile([SIGNIFICANCE / 2, 1 - SIGNIFICANCE / 2])
        estimates[name] = Estimate(value, low, high, float(samples[name].std()))
    return estimates


def _jackknife(problem: _Problem, best: Vector, groups: Int[np.ndarray, " rows"]) -> dict[str, Estimate]:
    """Leaves out one group at a time. Unlike a bootstrap's percentiles, Student's t allows for how few they are."""
    count = groups.max() + 1
    weights: Float[np.ndarray, "groups rows"] = (groups != np.arange(count)[:, None]).astype(float)
    refits, _ = problem.descend(np.tile(best, (count, 1)), weights)
    samples = pd.DataFrame([problem.law(refit) for refit in refits])
    estimates = {}
    for name, value in problem.law(best).items():
        if name in ("A", "B"):
            error = math.sqrt((count - 1) * np.log(samples[name]).var(ddof=0))
            estimates[name] = Estimate.student(math.log(value), error, count - 1).exp()
        else:
            estimate = Estimate.student(value, math.sqrt((count - 1) * samples[name].var(ddof=0)), count - 1)
            estimates[name] = estimate._replace(low=max(estimate.low, 0.0))
    return estimates


def predict(law: dict[str, float], cells: pd.DataFrame) -> pd.Series:
    """Returns the law's loss for each row's `params` and `tokens`."""
    return law["E"] + law["A"] / cells.params ** law["alpha"] + law["B"] / cells.tokens ** law["beta"]


def _hold_out(problem: _Problem) -> HeldOut | None:
    is_largest = problem.runs.params > 0.99 * problem.runs.params.max()
    largest = problem.runs[is_largest]
    others = problem.runs[~is_largest]
    if others.cell.nunique() < problem.unknowns or base.count_distinct(others.params) < 3:
        return None
    smaller = _Problem(others, problem.floor, problem.tie_exponents)
    predicted = predict(smaller.law(smaller.search()), largest)
    return HeldOut(largest["size"].iloc[0], float(predicted.mean()), float(largest.loss.mean()))


def _frontier(law: dict[str, float]) -> tuple[Curve, Allocation | None]:
    """Returns the least loss at each C = 6ND, and the sizes that reach it: equation 4 of Hoffmann et al."""
    alpha = law["alpha"]
    beta = law["beta"]
    if min(alpha, beta) < MIN_EXPONENT:
        return Curve(law["E"], math.nan, math.nan), None
    params_exponent = beta / (alpha + beta)
    tokens_exponent = 1 - params_exponent
    log_balance = math.log(alpha * law["A"] / (beta * law["B"])) / (alpha + beta)
    params = PowerLaw(log_balance - params_exponent * math.log(6), params_exponent)
    tokens = PowerLaw(-log_balance - tokens_exponent * math.log(6), tokens_exponent)
    log_params_for_a_day = params.intercept + params.exponent * math.log(PFLOPS_DAY)
    log_scale = math.log(law["A"] * (1 + alpha / beta)) - alpha * log_params_for_a_day
    return Curve(law["E"], log_scale, alpha * params_exponent), Allocation(params, tokens)


def _warnings(parameters: dict[str, Estimate], cells: pd.DataFrame, problem: _Problem) -> list[str]:
    warnings = []
    if problem.floor is None:
        warnings += base.floor_warnings(parameters["E"], cells.loss.min())
    for name in ["alpha"] if problem.tie_exponents else ["alpha", "beta"]:
        exponent = parameters[name]
        warnings += base.bound_warnings(name, exponent.value) or base.exponent_warnings(name, exponent)
    for name in ("A", "B"):
        if parameters[name].high > _PREFACTOR_SPAN * parameters[name].low:
            warnings.append(f"{name} is not identified: {parameters[name].show('.3g')}")
    grow_together = np.corrcoef(np.log(cells.params), np.log(cells.tokens))[0, 1] > 0.98
    if grow_together:
        confounded = "A and B" if problem.tie_exponents else "alpha and beta"
        warnings.append(f"params and tokens grow together, so {confounded} are not identified apart")
    return warnings
