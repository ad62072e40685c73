"""The pooled compute multiplier, on plain arrays. docs/statistics.md derives it.

The unit of evidence is a size. Its seeds are averaged first: they share whatever is peculiar to that size,
such as a slightly wrong learning rate, so they tell nothing new about the curve.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from analysis.fits.stats import Estimate, Line, Vector, t_quantile

POWER = 0.8  # The chance of a verdict that `seeds_needed` aims at.
MAX_SEEDS = 1000


class Arm(NamedTuple):
    """Logs of cost and loss, an entry per size."""

    cost: Vector
    loss: Vector


@dataclasses.dataclass(frozen=True)
class Pooled:
    log_multiplier: Estimate
    alpha: Estimate
    verdict: str
    by_size: Vector  # Each size's own log multiplier; empty when the sizes do not match.


_UNDEFINED = Estimate(math.nan)


def pool_matched(base: Arm, variant: Arm) -> Pooled:
    """For arms with the same sizes in the same order."""
    sizes = len(base.cost)
    cost = (base.cost + variant.cost) / 2
    slope = Line(cost, (base.loss + variant.loss) / 2).slope
    alpha = Estimate.student(-slope.value, slope.error, sizes - 2)
    if not alpha.value > 1e-9:
        return Pooled(_UNDEFINED, alpha, "inconclusive", np.full(sizes, math.nan))
    gaps = base.loss - variant.loss
    by_size = gaps / alpha.value - (variant.cost - base.cost)
    variance = by_size.var(ddof=1) / sizes + (gaps.mean() * alpha.error / alpha.value**2) ** 2
    pooled = Estimate.student(by_size.mean(), math.sqrt(variance), sizes - 1)
    trend = Line(cost, by_size)
    crosses = trend.at(cost.min()).sign * trend.at(cost.max()).sign < 0
    return Pooled(pooled, alpha, "curves_cross" if crosses else _verdict(pooled), by_size)


def pool_unmatched(base: Arm, variant: Arm) -> Pooled:
    """For arms at different sizes: two parallel lines, and the distance between them."""
    cost, loss = np.concatenate([base.cost, variant.cost]), np.concatenate([base.loss, variant.loss])
    is_variant = np.arange(len(cost)) >= len(base.cost)
    design = np.stack([np.ones(len(cost)), cost.mean() - cost, -1.0 * is_variant], axis=1)
    influence, dof = np.linalg.pinv(design), len(cost) - 3
    _, slope, gap = terms = influence @ loss
    covariance = np.sum(np.square(loss - design @ terms)) / dof * influence @ influence.T
    alpha = Estimate.student(slope, math.sqrt(covariance[1, 1]), dof)
    if not slope > 1e-9:
        return Pooled(_UNDEFINED, alpha, "inconclusive", np.empty(0))
    gradient = np.array([0, -gap / slope**2, 1 / slope])
    pooled = Estimate.student(gap / slope, math.sqrt(gradient @ covariance @ gradient), dof)

    def gap_sign(at: float) -> int:
        one, other = Line(*base).at(at), Line(*variant).at(at)
        return Estimate.student(one.value - other.value, math.hypot(one.error, other.error), dof - 1).sign

    shared = max(base.cost.min(), variant.cost.min()), min(base.cost.max(), variant.cost.max())
    crosses = shared[0] < shared[1] and gap_sign(shared[0]) * gap_sign(shared[1]) < 0
    return Pooled(pooled, alpha, "curves_cross" if crosses else _verdict(pooled), np.empty(0))


def seeds_needed(pooled: Pooled, sizes: int, seeds: float, seed_variance: float) -> int | None:
    """Seeds per size that would settle the case if the effect is as measured. None if no number would.

    Args:
        seed_variance: Of one pair's log multiplier within a size. NaN with one seed: all scatter between
            sizes is then put down to seeds, which makes the answer a lower bound.
    """
    effect, error = pooled.log_multiplier.value, pooled.log_multiplier.error
    if math.isnan(effect):
        return None
    scatter = pooled.by_size.var(ddof=1) / sizes if len(pooled.by_size) else error**2
    reducible = scatter if math.isnan(seed_variance) else min(seed_variance / seeds / sizes, scatter)
    allowed = (effect / (t_quantile(sizes - 1) + t_quantile(sizes - 1, POWER))) ** 2 - (error**2 - reducible)
    if allowed <= 0 or (needed := math.ceil(seeds * reducible / allowed)) > MAX_SEEDS:
        return None
    return max(needed, math.floor(seeds) + 1)


def _verdict(log_multiplier: Estimate) -> str:
    return {1: "better", -1: "worse", 0: "inconclusive"}[log_multiplier.sign]
