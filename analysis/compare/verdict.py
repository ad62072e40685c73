"""The verdict on a variant, and how many seeds would settle a case that has none."""

import enum
import math
from typing import NamedTuple

from analysis.compare.evidence import Evidence
from analysis.fits.estimates import SIGNIFICANCE, Estimate, t_quantile

POWER = 0.8  # The chance of a verdict that `seeds_needed` aims at.
MAX_SEEDS = 1000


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


class Survivors(NamedTuple):
    """Which side of a comparison lost runs to instability. Those that are left flatter that side."""

    of_baseline: bool = False
    of_variant: bool = False

    def allow(self, verdict: Verdict) -> Verdict:
        """Returns what can be said of the variant, given the verdict on the runs that are left."""
        if self.of_baseline and verdict != Verdict.BETTER:
            verdict = Verdict.INCONCLUSIVE
        if self.of_variant and verdict != Verdict.WORSE:
            return Verdict.UNSTABLE
        return verdict


ALL_STABLE = Survivors()
_BY_SIGN_OF_GAIN = {1: Verdict.BETTER, -1: Verdict.WORSE, 0: Verdict.INCONCLUSIVE}


def decide(evidence: Evidence, comparisons: int) -> Verdict:
    """Returns the verdict on one of `comparisons` variants that are all compared with one baseline."""
    # This needs no correction for several variants: by chance, three sizes all show one sign far less often than 5%.
    sign = sign_at_every_size(evidence)
    if sign != 0:
        return _BY_SIGN_OF_GAIN[sign]
    if _curves_cross(evidence, comparisons):
        return Verdict.CURVES_CROSS
    return _BY_SIGN_OF_GAIN[corrected(evidence.pooled, evidence.dof, comparisons).sign]


def decide_on_loss(gap: Estimate, dof: float, comparisons: int) -> Verdict:
    """Returns the verdict on the loss at one size, whatever it cost. `gap` is the variant's minus the baseline's."""
    return _BY_SIGN_OF_GAIN[-corrected(gap, dof, comparisons).sign]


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

    It is None if no number would, because the sizes disagree by more than their seeds explain.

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
