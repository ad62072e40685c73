"""The compute multiplier for variants at different sizes: one curve through both, with the variant's costs multiplied.

Nothing cancels between such variants, so the interval is wider than that of matched ones.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from analysis.compare.baseline_curve import LEAST_SIZES_TO_BEND, Solution, loss_on_curve, power_law_terms, solve
from analysis.compare.pairs import VariantRuns
from analysis.compare.verdict import Evidence, Trend
from analysis.fits.base import count_distinct
from analysis.fits.estimates import ROUNDING, SIGNIFICANCE, Estimate, Line, Vector, t_quantile


class Ladder(NamedTuple):
    """One variant with its seeds averaged. Costs and losses are logs, with an entry for each size."""

    cost: Vector
    loss: Vector
    seeds: Vector

    squares: float
    """The sum of the squared deviations of the runs' log losses from the mean of their size."""

    @classmethod
    def of(cls, side: VariantRuns) -> "Ladder":
        """Averages the runs of each size."""
        _, size_of_run = np.unique(np.array(side.size, str), return_inverse=True)
        seeds = np.bincount(size_of_run).astype(float)
        log_loss = np.log(side.loss)
        means = np.bincount(size_of_run, log_loss) / seeds
        squares = float(np.square(log_loss - means[size_of_run]).sum())
        return cls(np.bincount(size_of_run, side.log_cost) / seeds, means, seeds, squares)

    @property
    def sizes(self) -> int:
        """The number of distinct costs."""
        return count_distinct(np.exp(self.cost))


def estimate_unmatched(baseline: Ladder, variant: Ladder) -> Evidence:
    """Estimates the log multiplier from two variants of three or more sizes each."""
    problem = _Problem(baseline, variant)
    if not problem.alpha > ROUNDING:
        return Evidence()
    bends = problem.bends()
    constant = problem.fit(bends, multiplier_terms=1)
    sloped = problem.fit(bends, multiplier_terms=2)
    if constant is None or sloped is None:
        return Evidence()

    margin = math.sqrt(problem.squared_margins(constant)[0, 0])
    pooled = Estimate.within(float(constant.values[0] - 1), margin, constant.dof)
    overlap = sorted([max(baseline.cost.min(), variant.cost.min()), min(baseline.cost.max(), variant.cost.max())])
    trend = Trend(
        centre=problem.centre,
        level=float(sloped.values[0] - 1),
        rise=float(sloped.values[1] - 1),
        squared_margins=problem.squared_margins(sloped)[:2, :2],
        dof=sloped.dof,
        span=(float(overlap[0]), float(overlap[1])),
    )
    return Evidence(pooled, constant.dof, trend, local_slope=bends, variance_from_seeds=pooled.error**2)


class _Problem:
    """The sizes of both variants, and the curves that can be laid through them."""

    def __init__(self, baseline: Ladder, variant: Ladder) -> None:
        self.ladders = (baseline, variant)
        self.centre = float(variant.cost.mean())
        self.offsets = np.concatenate([baseline.cost, variant.cost]) - self.centre
        self.log_loss = np.concatenate([baseline.loss, variant.loss])
        self.is_variant = np.arange(len(self.offsets)) >= len(baseline.cost)
        self.alpha = -float(np.mean([Line(side.cost, side.loss).slope.value for side in self.ladders]))

    def fit(self, bends: bool, multiplier_terms: int) -> Solution | None:
        """The values are the log multiplier, its rise if there are two terms, and then the curve's own.

        The multiplier's terms are held as 1 plus themselves, as the solver's derivatives are poor near zero.
        """
        powers = np.vander(self.offsets, multiplier_terms, increasing=True) * self.is_variant[:, None]

        def residuals(values: Vector) -> Vector:
            effective_offsets = self.offsets + powers @ (values[:multiplier_terms] - 1)
            curve = values[multiplier_terms:]
            terms = curve if bends else power_law_terms(np.log(curve[0]), curve[1])
            return np.log(loss_on_curve(terms, effective_offsets)) - self.log_loss

        power_law = power_law_terms(self.log_loss.mean() + self.alpha * self.offsets.mean(), self.alpha)
        curve_start = power_law if bends else power_law[[0, 2]]
        return solve(residuals, np.concatenate([np.ones(multiplier_terms), curve_start]))

    def bends(self) -> bool:
        """Says whether a bent curve fits significantly better than a straight line.

        A bend that is too slight to show does no harm here, since it widens the interval as noise would.
        """
        if max(side.sizes for side in self.ladders) < LEAST_SIZES_TO_BEND:
            return False
        straight = self.fit(bends=False, multiplier_terms=2)
        bent = self.fit(bends=True, multiplier_terms=2)
        if straight is None or bent is None:
            return False
        gain = straight.variance * straight.dof - bent.variance * bent.dof
        return bool(special.fdtrc(1, bent.dof, max(gain, 0) / (bent.variance + ROUNDING**2)) < SIGNIFICANCE)

    def squared_margins(self, solution: Solution) -> np.ndarray:
        """Scales the covariance by the sizes' scatter about the curve, or by the seeds' if that allows less."""
        scale = t_quantile(solution.dof) ** 2 * solution.variance
        seeds = np.concatenate([side.seeds for side in self.ladders])
        seed_dof = float((seeds - 1).sum())
        if seed_dof > 0:
            variance_of_a_run = sum(side.squares for side in self.ladders) / seed_dof
            scale = max(scale, t_quantile(seed_dof) ** 2 * variance_of_a_run * float(np.mean(1 / seeds)))
        return scale * solution.unscaled_covariance
