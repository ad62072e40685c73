"""The effective compute multiplier: the baseline's cost of reaching the variant's loss, over the variant's cost.

A multiplier of 1.25 says that the baseline needs a quarter more compute to do as well. It is found in three steps:

1. The runs are paired by size and seed (pairs.py).
2. Each size's gap in loss becomes a ratio of costs, and the sizes are pooled (matched.py, or unmatched.py).
3. The verdict is read from the result (verdict.py).

The pooled value, the values by size and the value at any compute all come from that one estimate.
"""

import dataclasses
import math

import numpy as np
import pandas as pd

from analysis.compare import verdict
from analysis.compare.matched import estimate_matched
from analysis.compare.pairs import Pairing, VariantRuns, pair_up, weakest_pairing
from analysis.compare.unmatched import Ladder, estimate_unmatched
from analysis.compare.verdict import NO_BIAS, Bias, Evidence, Verdict
from analysis.fits.base import count_distinct
from analysis.fits.estimates import ROUNDING, Estimate, Vector

LEAST_SIZES = 3
_UNKNOWN = Estimate(math.nan)


@dataclasses.dataclass(frozen=True)
class Multiplier:
    """One variant's multiplier in one kind of cost. Its values are NaN if the loss does not fall with the cost."""

    evidence: Evidence
    """The estimate in logs, from which the properties below are read."""

    method: Pairing
    comparisons: int
    """The number of variants that the verdict is corrected for."""

    sizes: int
    """The number of sizes that it rests on. For unmatched variants, that of the variant with fewer."""

    seeds: float
    """The mean number of seeds at a size."""

    size_costs: dict[str, float]
    """The variant's cost at each size that the variants share."""

    measured: tuple[float, float]
    """The least and the greatest log cost at which the multiplier is no extrapolation."""

    sides: tuple[VariantRuns, VariantRuns]
    """The baseline's runs and the variant's, from which it was estimated."""

    grid: dict[str, float] | None = None
    """The log tokens per parameter of each size, if the sizes form a grid."""

    bias: Bias = NO_BIAS
    """What flatters either variant or holds it back."""

    @property
    def estimate(self) -> Estimate:
        """The headline: the geometric mean over the sizes, with its 95% interval."""
        return self.evidence.pooled.exp()

    @property
    def corrected(self) -> Estimate:
        """The headline with the wider interval that holds for all variants at once. The verdict rests on it."""
        return verdict.corrected(self.evidence.pooled, self.evidence.dof, self.comparisons).exp()

    @property
    def verdict(self) -> Verdict:
        """Whether the variant is better."""
        return self.bias.allow(verdict.decide(self.evidence, self.comparisons))

    @property
    def seeds_needed(self) -> int | None:
        """The seeds per size that would settle an inconclusive case. None if it is settled, or no number would."""
        if self.verdict != Verdict.INCONCLUSIVE or any(self.bias):
            return None
        if self.trend_sign != 0:  # The answer depends on the size, and more seeds would not change that.
            return None
        return verdict.seeds_needed(self.evidence, self.seeds, self.comparisons)

    @property
    def per_size(self) -> dict[str, Estimate]:
        """The multiplier at each shared size, with an interval where the size has several seeds."""
        return {size: estimate.exp() for size, estimate in self.evidence.by_size.items()}

    @property
    def at_every_size(self) -> bool:
        """Whether each size by itself supports the verdict."""
        return verdict.sign_at_every_size(self.evidence) != 0 and not any(self.bias)

    @property
    def relative_loss(self) -> dict[str, Estimate]:
        """At each shared size, the variant's loss over the baseline's at the same cost, minus 1."""
        relative = {}
        for size, slope in self.evidence.slopes.items():
            gain = self.evidence.by_size[size]
            value, low, high = np.expm1(-slope * np.array([gain.value, gain.high, gain.low])).tolist()
            relative[size] = Estimate(value, low, high, slope * gain.error)
        return relative

    @property
    def trend(self) -> Estimate:
        """The factor by which the multiplier changes when the cost grows tenfold."""
        if self.evidence.trend is None:
            return _UNKNOWN
        return Estimate(*(math.log(10) * number for number in self.evidence.trend.slope)).exp()

    @property
    def trend_sign(self) -> int:
        """+1 if the multiplier rises with size, -1 if it falls, and 0 if the data show neither."""
        return verdict.sign_of_trend(self.evidence, self.comparisons)

    @property
    def ends(self) -> tuple[Estimate, Estimate]:
        """The multiplier on its trend line at the smallest size and at the largest."""
        if self.evidence.trend is None:
            return _UNKNOWN, _UNKNOWN
        smallest, largest = self.evidence.trend.ends
        return smallest.exp(), largest.exp()

    @property
    def local_slope(self) -> bool:
        """Whether each size was read at its own slope, and not at that of one straight line."""
        return self.evidence.local_slope

    @property
    def shared_seed_effect(self) -> bool:
        """Whether a seed's effect clearly carries over from size to size."""
        return self.evidence.shared_seed_effect

    def along(self, costs: Vector) -> pd.DataFrame:
        """Returns the trend line at each of the variant's `costs`: `value`, `low`, `high` and `extrapolated`."""
        trend = self.evidence.trend
        log_costs = np.log(costs)
        estimates = [trend.at(log_cost).exp() if trend else _UNKNOWN for log_cost in log_costs]
        band = pd.DataFrame(estimates, columns=Estimate._fields).drop(columns="error")
        least, greatest = self.measured
        return band.assign(extrapolated=(log_costs < least - ROUNDING) | (log_costs > greatest + ROUNDING))


def estimate_multiplier(
    baseline: VariantRuns, variant: VariantRuns, comparisons: int = 1, grid: dict[str, float] | None = None
) -> Multiplier | None:
    """Estimates how much more the baseline must spend to reach the variant's loss.

    Args:
        baseline: The baseline's runs, each with a known cost.
        variant: The variant's runs, likewise.
        comparisons: How many variants the study compares with this baseline.
        grid: If the sizes form a grid of parameters and tokens, the log of each one's tokens per parameter.

    Returns:
        The multiplier, or None if either variant has fewer than three sizes.
    """
    shared = pair_up(baseline, variant)
    baseline_costs = np.array([size.baseline.log_cost.mean() for size in shared], float)
    variant_costs = np.array([size.variant.log_cost.mean() for size in shared], float)
    if count_distinct(np.exp(variant_costs)) < LEAST_SIZES:
        return _for_different_sizes((baseline, variant), comparisons)
    all_costs = np.concatenate([baseline_costs, variant_costs])
    return Multiplier(
        evidence=estimate_matched(shared, grid),
        method=weakest_pairing(shared),
        comparisons=comparisons,
        sizes=len(shared),
        seeds=float(np.mean([size.pairs for size in shared])),
        size_costs={size.name: math.exp(cost) for size, cost in zip(shared, variant_costs, strict=True)},
        measured=(float(all_costs.min()), float(all_costs.max())),
        sides=(baseline, variant),
        grid=grid,
    )


def _for_different_sizes(sides: tuple[VariantRuns, VariantRuns], comparisons: int) -> Multiplier | None:
    baseline, variant = map(Ladder.of, sides)
    if min(baseline.sizes, variant.sizes) < LEAST_SIZES:
        return None
    both_have_begun = max(baseline.cost.min(), variant.cost.min())
    first_has_ended = min(baseline.cost.max(), variant.cost.max())
    return Multiplier(
        evidence=estimate_unmatched(baseline, variant),
        method=Pairing.SIZES_DIFFER,
        comparisons=comparisons,
        sizes=min(len(baseline.cost), len(variant.cost)),
        seeds=float(np.concatenate([baseline.seeds, variant.seeds]).mean()),
        size_costs={},
        measured=(float(both_have_begun), float(first_has_ended)),
        sides=sides,
    )
