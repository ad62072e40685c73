"""What a study of depth adds: from which depth a variant helps, and whether it beats the baseline's best shape.

Its sizes are *shapes*, which have the same parameters and tokens and differ in depth. The runs of one seed see the
same batches at every shape, so they form pairs across shapes too.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from analysis.compare.comparison import Comparison
from analysis.compare.gaps import Gap, estimate_gaps
from analysis.compare.pairs import Arm, pair_up
from analysis.compare.verdict import Survivors, Verdict, decide_on_loss
from analysis.fits.stats import Estimate


class AgainstBest(NamedTuple):
    """A variant at one shape, against the baseline at the baseline's best shape."""

    gap: Estimate
    verdict: Verdict


@dataclasses.dataclass(frozen=True)
class Depths:
    """The findings along the depth."""

    blocks: dict[str, int]
    """The transformer blocks of each shape, from the shallowest."""

    best_shape: str
    """The shape at which the baseline's mean loss is lowest."""

    helps_from: dict[str, str | None]
    """For each variant, the shallowest shape from which on its loss is lower than the baseline's, if there is one."""

    against_best: dict[str, dict[str, AgainstBest]]
    """By variant and shape."""


def compare_depths(runs: pd.DataFrame, baseline: str, comparisons: Mapping[str, Comparison]) -> Depths | None:
    """Compares the shapes of `runs`, which start from the shallowest. It is None while the baseline has no run."""
    of_baseline = _by_shape(runs, baseline)
    if not of_baseline:
        return None
    blocks = {shape: int(of_shape.blocks.iloc[0]) for shape, of_shape in runs.groupby("cell", sort=False)}
    best_shape = min(of_baseline, key=lambda shape: of_baseline[shape].loss.mean())
    candidates = len(comparisons) * len(blocks)
    against_best = {}
    for variant, comparison in comparisons.items():
        against_best[variant] = {
            shape: _against_best(of_shape, of_baseline, best_shape, candidates, comparison.survivors)
            for shape, of_shape in _by_shape(runs, variant).items()
        }
    helps_from = {variant: _helps_from(comparison.gaps, list(blocks)) for variant, comparison in comparisons.items()}
    return Depths(blocks, best_shape, helps_from, against_best)


def _by_shape(runs: pd.DataFrame, variant: str) -> dict[str, pd.DataFrame]:
    return dict(iter(runs[runs.variant == variant].groupby("cell", sort=False)))


def _helps_from(gaps: pd.DataFrame, shapes: list[str]) -> str | None:
    """Tests from the deepest shape and stops at the first failure, which needs no correction for their number."""
    shallowest = None
    for shape in reversed(shapes):
        if gaps.verdict.get(shape) != Verdict.BETTER:
            break
        shallowest = shape
    return shallowest


def _against_best(
    runs: pd.DataFrame, of_baseline: Mapping[str, pd.DataFrame], best_shape: str, candidates: int, survivors: Survivors
) -> AgainstBest:
    """The best shape was picked on these same seeds, and may be best by luck. Both verdicts allow for that."""
    gaps = {shape: _gap(of_shape, runs) for shape, of_shape in of_baseline.items()}
    verdict = Verdict.INCONCLUSIVE
    if all(decide_on_loss(*gap, candidates) == Verdict.BETTER for gap in gaps.values()):
        verdict = Verdict.BETTER
    elif decide_on_loss(*gaps[best_shape], candidates * len(gaps)) == Verdict.WORSE:
        verdict = Verdict.WORSE
    return AgainstBest(gaps[best_shape].estimate, survivors.allow(verdict))


def _gap(baseline: pd.DataFrame, variant: pd.DataFrame) -> Gap:
    """Pairs the runs of two shapes by seed, as if they were of one."""
    baseline_arm = Arm.of(baseline.assign(cell=""), "flops")
    variant_arm = Arm.of(variant.assign(cell=""), "flops")
    (gap,) = estimate_gaps(pair_up(baseline_arm, variant_arm))
    return gap
