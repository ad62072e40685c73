"""Comparisons along the depth: from which depth a variant helps, and whether it beats the baseline's best shape.

The sizes of a study of depth are *shapes*, which have the same parameters and tokens and differ in depth. The
runs of one seed see the same batches at every shape, so they form pairs across shapes too.

Within one model, `growth_with_depth` tests the paper's claim that PreNorm's states grow and its gradients fall.
"""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from analysis.compare.comparison import Comparison
from analysis.compare.pairs import Gap, VariantRuns, estimate_gaps, pair_up
from analysis.compare.record import AgainstBest, Depths
from analysis.compare.verdict import Bias, Verdict, decide_on_loss
from analysis.fits.estimates import Estimate

_SUBLAYERS_PER_BLOCK = 2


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
        against_best[variant] = [
            _against_best(of_shape, of_baseline, best_shape, candidates, comparison.bias)
            for of_shape in _by_shape(runs, variant).values()
        ]
    helps_from = {variant: _helps_from(comparison.gaps, list(blocks)) for variant, comparison in comparisons.items()}
    return Depths(blocks=blocks, best_shape=best_shape, helps_from=helps_from, against_best=against_best)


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
    runs: pd.DataFrame, of_baseline: Mapping[str, pd.DataFrame], best_shape: str, candidates: int, bias: Bias
) -> AgainstBest:
    """The best shape was picked on these same seeds, and may be best by chance. Both verdicts allow for that."""
    gaps = {shape: _gap(of_shape, runs) for shape, of_shape in of_baseline.items()}
    verdict = Verdict.INCONCLUSIVE
    if all(decide_on_loss(*gap, candidates) == Verdict.BETTER for gap in gaps.values()):
        verdict = Verdict.BETTER
    elif decide_on_loss(*gaps[best_shape], candidates * len(gaps)) == Verdict.WORSE:
        verdict = Verdict.WORSE
    return AgainstBest.of(gaps[best_shape].estimate, size=runs.cell.iloc[0], verdict=bias.allow(verdict))


def _gap(baseline: pd.DataFrame, variant: pd.DataFrame) -> Gap:
    """Pairs the runs of two shapes by seed, as if they were of one."""
    baseline_runs = VariantRuns.of(baseline.assign(cell=""), "flops")
    variant_runs = VariantRuns.of(variant.assign(cell=""), "flops")
    (gap,) = estimate_gaps(pair_up(baseline_runs, variant_runs))
    return gap


def growth_with_depth(magnitudes: pd.DataFrame, magnitude: str) -> Estimate:
    """Returns a magnitude in the last transformer block over that in the first, as a geometric mean over seeds.

    Args:
        magnitudes: One variant's magnitudes at one size, a row for each seed and sublayer.
        magnitude: The column to compare. The estimate is NaN if there is none.
    """
    if magnitude not in magnitudes:
        return Estimate(math.nan)
    first_block = magnitudes[magnitudes.sublayer <= _SUBLAYERS_PER_BLOCK]
    last_block = magnitudes[magnitudes.sublayer > magnitudes.sublayer.max() - _SUBLAYERS_PER_BLOCK]
    first = first_block.groupby("seed")[magnitude].mean()
    last = last_block.groupby("seed")[magnitude].mean()
    log_ratios = np.log((last / first).where((last > 0) & (first > 0)))
    return Estimate.student(log_ratios.mean(), log_ratios.sem(), log_ratios.count() - 1).exp()
