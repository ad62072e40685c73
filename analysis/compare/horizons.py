"""How a variant's multiplier changes with the length of training, in a study with horizons.

Each horizon has its own multiplier, from a ladder whose runs come from different trunks. The multipliers of two
horizons are not independent, since they share those trunks. So the trend is not a line through them as through
separate points. Each trunk gives one slope, from its own branches, and the trunks' slopes are pooled as gaps are.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from analysis.compare import verdict
from analysis.compare.comparison import Comparison
from analysis.compare.matched import margin_of_mean_gap
from analysis.compare.multiplier import LEAST_SIZES, Multiplier
from analysis.compare.pairs import VariantRuns, pair_up
from analysis.fits.estimates import Estimate, Line, Vector
from analysis.sources.rows.cells import model_of

_UNKNOWN = Estimate(math.nan)


@dataclasses.dataclass(frozen=True)
class LengthTrend:
    """How the multiplier changes with the horizon."""

    per_doubling: Estimate = _UNKNOWN
    """The factor by which it changes when training is twice as long."""

    sign: int = 0
    """+1 if it rises, -1 if it falls, and 0 if the data show neither. It is corrected for the number of variants."""


@dataclasses.dataclass(frozen=True)
class Lengths:
    """One variant against the baseline at each horizon."""

    by_horizon: dict[float, Comparison]
    """By tokens per parameter, from the shortest."""

    @property
    def multipliers(self) -> dict[float, Multiplier]:
        """The multiplier in FLOPs at each horizon that has one."""
        return {horizon: one.flops for horizon, one in self.by_horizon.items() if one.flops}

    @property
    def trend(self) -> LengthTrend:
        """How those change with the horizon."""
        return estimate_length_trend(self.multipliers)


def estimate_length_trend(multipliers: Mapping[float, Multiplier]) -> LengthTrend:
    """Estimates the trend from the trunks that reach every horizon. It needs two horizons, and three such sizes."""
    usable = {horizon: one for horizon, one in multipliers.items() if one.evidence.slopes}
    if len(usable) < 2:
        return LengthTrend()
    doublings = np.log2(list(usable))
    weights = Line(doublings, doublings).slope_weights
    ladders = list(usable.values())
    sizes = pair_up(_slopes_of_trunks(ladders, 0, weights), _slopes_of_trunks(ladders, 1, weights))
    if len(sizes) < LEAST_SIZES:
        return LengthTrend()

    rise = float(np.mean([size.baseline.loss.mean() - size.variant.loss.mean() for size in sizes]))
    # The horizons' curves err in the same direction, which partly cancels. To take them as independent is cautious.
    from_the_curves = np.linalg.norm(weights * [ladder.evidence.slope_margin for ladder in ladders])
    dof = len(sizes) - 1
    estimate = Estimate.within(rise, math.hypot(margin_of_mean_gap(sizes), from_the_curves), dof)
    return LengthTrend(estimate.exp(), verdict.corrected(estimate, dof, ladders[0].comparisons).sign)


def _slopes_of_trunks(ladders: Sequence[Multiplier], side: int, weights: Vector) -> VariantRuns:
    """Returns an entry for each whole trunk of one variant, with the slope of its handicap in place of a loss.

    A run's *handicap* is its log cost, plus the log cost that its loss is worth. The baseline's minus the variant's is
    the log multiplier of that pair.
    """
    handicaps: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
    for index, ladder in enumerate(ladders):
        slopes = ladder.evidence.slopes
        for size, seed, log_cost, loss in zip(*ladder.sides[side], strict=True):
            if size in slopes:
                handicaps[model_of(size), seed][index] = log_cost + math.log(loss) / slopes[size]
    whole = {trunk: list(of_trunk.values()) for trunk, of_trunk in handicaps.items() if len(of_trunk) == len(ladders)}
    return VariantRuns(
        size=[model for model, _ in whole],
        seed=[seed for _, seed in whole],
        log_cost=np.zeros(len(whole)),
        loss=np.array([weights @ of_trunk for of_trunk in whole.values()]),
    )
