"""How magnitudes grow with depth. The paper claims that PreNorm's states grow and that its gradients fall."""

import math

import numpy as np
import pandas as pd

from analysis.fits.estimates import Estimate

_SUBLAYERS_PER_BLOCK = 2


def growth_with_depth(arm: pd.DataFrame, magnitude: str) -> Estimate:
    """Returns a magnitude in the last transformer block over that in the first, as a geometric mean over seeds.

    Args:
        arm: One variant's magnitudes at one size, a row for each seed and sublayer.
        magnitude: The column to compare. The estimate is NaN if there is none.
    """
    if magnitude not in arm:
        return Estimate(math.nan)
    first_block = arm[arm.sublayer <= _SUBLAYERS_PER_BLOCK]
    last_block = arm[arm.sublayer > arm.sublayer.max() - _SUBLAYERS_PER_BLOCK]
    first = first_block.groupby("seed")[magnitude].mean()
    last = last_block.groupby("seed")[magnitude].mean()
    log_ratios = np.log((last / first).where((last > 0) & (first > 0)))
    return Estimate.student(log_ratios.mean(), log_ratios.sem(), log_ratios.count() - 1).exp()
