"""What the runs say about the multiplier, the verdict that follows, and how many seeds would settle an open case."""

import dataclasses
import enum
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from analysis.fits.estimates import SIGNIFICANCE, Estimate, t_quantile

POWER = 0.8  # The chance of a verdict that `seeds_needed` aims at.
MAX_SEEDS = 1000


@dataclasses.dataclass(frozen=True)
class Trend:
    """A straight line through the log multiplier against the variant's log cost, with its 95% band."""

    centre: float
    """The log cost at which the line has the height `level`."""

    level: float
    """The log multiplier at `centre`."""

    rise: float
    """How much the log multiplier grows per unit of log cost."""

    squared_margins: Float[np.ndarray, "2 2"]
    """The covariance of `level` and `rise`, scaled so that its roots are half-widths of 95% intervals."""

    dof: int
    """The degrees of freedom of the points about the line."""

    span: tuple[float, float]
    """The least and the greatest log cost at which the variants were compared."""

    def at(self, log_cost: float) -> Estimate:
        """Returns the log multiplier at this cost."""
        weights = np.array([1, log_cost - self.centre])
        margin = math.sqrt(max(weights @ self.squared_margins @ weights, 0))
        return Estimate.within(self.level + self.rise * (log_cost - self.centre), margin, self.dof)

    @property
    def slope(self) -> Estimate:
        """`rise` with its interval."""
        return Estimate.within(self.rise, math.sqrt(self.squared_margins[1, 1]), self.dof)

    @property
    def ends(self) -> tuple[Estimate, Estimate]:
        """The log multiplier at the smallest size and at the largest."""
        return self.at(self.span[0]), self.at(self.span[1])


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The log multiplier: pooled, along the cost, and by size. Its defaults stand for a loss that does not fall."""

    pooled: Estimate = Estimate(math.nan)  # noqa: RUF009 (an Estimate is immutable)
    """Its mean over the measured sizes."""

    dof: int = 1
    """The degrees of freedom of `pooled`."""

    trend: Trend | None = None
    """How it changes with the cost."""

    by_size: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    """Its value at each size that the variants share."""

    slopes: dict[str, float] = dataclasses.field(default_factory=dict)
    """The fall of the baseline's log loss per unit of log cost, at those sizes."""

    local_slope: bool = False
    """Whether the curve was allowed to bend."""

    variance_from_seeds: float = math.nan
    """The part of the variance of `pooled` that shrinks with more seeds."""

    slope_margin: float = 0.0
    """The part of the margin of `pooled` that is due to the baseline's slope. The parts add as squares."""

    shared_seed_effect: bool = False
    """Whether a seed that favours one variant at one size clearly does so at the others too."""


class Verdict(enum.StrEnum):
    """How a variant compares with the baseline."""

    BETTER = "better"
    """It reaches the baseline's loss at less cost."""

    WORSE = "worse"
    """It needs more."""

    CURVES_CROSS = "curves_cross"
    """It is better at one end of the measured range and worse at the other."""

    INCONCLUSIVE = "inconclusive"
    """The data do not tell. This does not mean that the two are equal."""

    UNSTABLE = "unstable"
    """Some of its runs collapsed or diverged, and the others do not show it to be worse."""


class Bias(NamedTuple):
    """What makes a side of a comparison look better or worse than it is.

    A side that lost runs to instability is flattered by those that are left. One whose reported runs fell far short
    of its winning trial is held back by a bad choice of tuning.
    """

    unstable_baseline: bool = False
    unstable_variant: bool = False
    mistuned_baseline: bool = False
    mistuned_variant: bool = False

    def allow(self, verdict: Verdict) -> Verdict:
        """Returns what can be said of the variant, given the verdict on the runs as they are."""
        if (self.unstable_baseline or self.mistuned_variant) and verdict != Verdict.BETTER:
            verdict = Verdict.INCONCLUSIVE
        if self.mistuned_baseline and verdict != Verdict.WORSE:
            verdict = Verdict.INCONCLUSIVE
        if self.unstable_variant and verdict != Verdict.WORSE:
            return Verdict.UNSTABLE
        return verdict


NO_BIAS = Bias()
BY_SIGN_OF_GAIN = {1: Verdict.BETTER, -1: Verdict.WORSE, 0: Verdict.INCONCLUSIVE}


def decide(evidence: Evidence, comparisons: int) -> Verdict:
    """Returns the verdict on one of `comparisons` variants that are all compared with one baseline."""
    # This needs no correction for several variants: by chance, three sizes all show one sign far less often than 5%.
    sign = sign_at_every_size(evidence)
    if sign != 0:
        return BY_SIGN_OF_GAIN[sign]
    if _curves_cross(evidence, comparisons):
        return Verdict.CURVES_CROSS
    return BY_SIGN_OF_GAIN[corrected(evidence.pooled, evidence.dof, comparisons).sign]


def decide_on_loss(gap: Estimate, dof: float, comparisons: int, higher_is_better: bool = False) -> Verdict:
    """Returns the verdict on the loss at one size, whatever it cost. `gap` is the variant's minus the baseline's."""
    sign = corrected(gap, dof, comparisons).sign
    return BY_SIGN_OF_GAIN[sign if higher_is_better else -sign]


def corrected(estimate: Estimate, dof: float, comparisons: int) -> Estimate:
    """Widens a 95% interval so that it holds for all of `comparisons` variants at once, as Bonferroni does.

    Without this, one of ten variants that do nothing would get a verdict in two studies of five.
    """
    return estimate.widened(t_quantile(dof, SIGNIFICANCE / comparisons) / t_quantile(dof))


def sign_at_every_size(evidence: Evidence) -> int:
    """Returns +1 if each size by itself shows a gain, -1 if each shows a loss, and otherwise 0."""
    signs = {estimate.sign for estimate in evidence.by_size.values()}
    return signs.pop() if len(signs) == 1 else 0


def sign_of_trend(evidence: Evidence, comparisons: int) -> int:
    """Returns +1 if the multiplier rises with size, -1 if it falls, and 0 if the data show neither."""
    if evidence.trend is None:
        return 0
    return corrected(evidence.trend.slope, evidence.trend.dof, comparisons).sign


def _curves_cross(evidence: Evidence, comparisons: int) -> bool:
    if evidence.trend is None:
        return False
    signs = {corrected(end, evidence.trend.dof, comparisons).sign for end in evidence.trend.ends}
    return signs == {1, -1}


def seeds_needed(evidence: Evidence, seeds: float, comparisons: int) -> int | None:
    """Returns the seeds per size that would give a verdict four times in five, if the effect is as measured.

    It is None if no number up to `MAX_SEEDS` would, as when the sizes disagree by more than their seeds explain.

    Args:
        evidence: What the study found.
        seeds: The seeds per size that it had.
        comparisons: The number of variants that the verdict is corrected for.
    """
    errors_to_a_verdict = t_quantile(evidence.dof, SIGNIFICANCE / comparisons)
    errors_to_spare = t_quantile(evidence.dof, 2 * (1 - POWER))
    variance_allowed = (evidence.pooled.value / (errors_to_a_verdict + errors_to_spare)) ** 2
    lasting_variance = evidence.pooled.error**2 - evidence.variance_from_seeds
    if not variance_allowed > max(lasting_variance, 0):
        return None
    needed = seeds * evidence.variance_from_seeds / (variance_allowed - lasting_variance)
    if needed > MAX_SEEDS or evidence.variance_from_seeds == 0:
        return None
    return max(math.ceil(needed), math.floor(seeds) + 1)
