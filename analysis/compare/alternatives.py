"""How a verdict would move if tuning had chosen a neighbouring value, for the variant or for the baseline.

No reported run was trained there. What the neighbour lost in the trials is turned into compute, at the slope of the
baseline's curve. The variant is charged the mean of that at every size, and the variants are compared again.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from analysis.compare.comparison import Comparison
from analysis.compare.multiplier import Multiplier, estimate_multiplier
from analysis.compare.pairs import VariantRuns, estimate_gaps, pair_up
from analysis.compare.record import Alternative, Interval
from analysis.compare.trial_summary import Neighbour
from analysis.compare.verdict import Verdict, decide_on_loss
from analysis.fits.estimates import Estimate
from analysis.sources.rows.cells import model_of


def verdict_of(comparison: Comparison) -> Verdict | None:
    """Returns the verdict that the alternatives of this comparison are to be set against."""
    return comparison.flops.verdict if comparison.flops else _shared(comparison.gaps.verdict.tolist())


def alternatives(
    comparison: Comparison,
    sides: tuple[VariantRuns, VariantRuns],
    neighbours: Mapping[str, Sequence[Neighbour]],
    comparisons: int,
) -> list[Alternative]:
    """Compares the variants again at each neighbour.

    Args:
        comparison: What was found at the chosen values.
        variants: The baseline's runs and the variant's.
        neighbours: Those of the baseline and those of the variant, by name and in that order.
        comparisons: The number of variants that verdicts are corrected for.
    """
    (baseline, of_baseline), (variant, of_variant) = neighbours.items()
    found = []
    # What the baseline loses, the variant gains.
    for name, of_side, sign in ((variant, of_variant, 1), (baseline, of_baseline, -1)):
        for neighbour in of_side:
            if neighbour.diverged:
                found.append(_alternative(name, neighbour, Estimate(math.nan), math.nan, None))
                continue
            gap, verdict = _gaps_with(sides, sign * neighbour.loss_change, comparisons)
            estimate = Estimate(math.nan)
            if comparison.flops and comparison.flops.evidence.slopes:
                moved = _charged(comparison.flops, sign * _worth(neighbour, comparison.flops))
                estimate = moved.estimate
                verdict = moved.verdict
            found.append(_alternative(name, neighbour, estimate, gap, verdict and comparison.bias.allow(verdict)))
    return found


def _alternative(
    name: str, neighbour: Neighbour, multiplier: Estimate, gap: float, verdict: Verdict | None
) -> Alternative:
    return Alternative(
        arm=name,
        setting=neighbour.setting,
        step=neighbour.step,
        values=neighbour.values,
        loss_change=neighbour.loss_change,
        sizes=neighbour.sizes,
        diverged=neighbour.diverged,
        ties=neighbour.ties,
        multiplier=Interval.of(multiplier),
        gap=gap,
        verdict=verdict,
    )


def _gaps_with(
    sides: tuple[VariantRuns, VariantRuns], loss_change: float, comparisons: int
) -> tuple[float, Verdict | None]:
    baseline, variant = sides
    gaps = estimate_gaps(pair_up(baseline, variant._replace(loss=variant.loss + loss_change)))
    mean_gap = float(np.mean([gap.estimate.value for gap in gaps])) if gaps else math.nan
    return mean_gap, _shared([decide_on_loss(gap.estimate, gap.dof, comparisons) for gap in gaps])


def _worth(neighbour: Neighbour, multiplier: Multiplier) -> float:
    """Returns the log compute that the neighbour's loss is worth on the baseline's curve, as a mean over its sizes."""
    rates = {}
    for size in pair_up(*multiplier.sides):
        rates[model_of(size.name)] = multiplier.evidence.slopes[size.name] * size.baseline.loss.mean()
    mean_rate = np.mean(list(rates.values()))
    worths = [change / rates.get(model_of(size), mean_rate) for size, change in neighbour.loss_changes.items()]
    return float(np.mean(worths))


def _charged(multiplier: Multiplier, log_cost: float) -> Multiplier:
    """Returns the multiplier of a variant that spent more by `log_cost` for the same losses."""
    baseline, variant = multiplier.sides
    charged = variant._replace(log_cost=variant.log_cost + log_cost)
    moved = estimate_multiplier(baseline, charged, multiplier.comparisons, multiplier.grid)
    assert moved is not None  # It has the same sizes.
    return moved


def _shared(verdicts: Sequence[Verdict]) -> Verdict | None:
    return verdicts[0] if len(set(verdicts)) == 1 else None
