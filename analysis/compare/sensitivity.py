"""How much a variant's loss depends on its learning rate.

The next rate that was tried lies nearer for a variant that spent spare trials on finer rates, so its loss cannot be
compared between variants. The bend of a parabola in the log of the rate can.
"""

import math

import numpy as np
import pandas as pd

from analysis.compare.trial_summary import Tuning
from analysis.fits.estimates import Estimate

# Further from the chosen rate, in factors of 2, the loss is no longer close to a parabola.
_REACH = 1.5


def rate_sensitivity(tuning: Tuning, variant: str) -> Estimate:
    """Returns the loss that a rate costs which is off the best by a factor of 2, as a mean over the tuned sizes.

    It is infinite if a rate next to a chosen one diverged, and NaN if no choice has a trial on both sides.
    """
    bends = []
    for _, points in tuning.points[tuning.points.variant == variant].groupby("size", sort=False):
        near = _near_the_choice(tuning.through_choice(points, "lr"))
        if near.diverged.any():
            return Estimate(math.inf)
        if len(near):
            bends.append(_bend(near))
    if not bends:
        return Estimate(math.nan)
    value = np.mean([bend.value for bend in bends])
    error = math.hypot(*(bend.error for bend in bends)) / len(bends)
    return Estimate.student(float(value), error, dof=math.inf)


def _near_the_choice(line: pd.DataFrame) -> pd.DataFrame:
    """Returns the points that the parabola goes through, with their `doublings` of the chosen rate, or none."""
    line = line.assign(lr=pd.to_numeric(line.lr, errors="coerce"))
    line = line[(line.lr > 0) & (line.diverged | line.loss.notna())]
    if not line.is_chosen.any():
        return line.iloc[:0]
    doublings = np.log2(line.lr / line.lr[line.is_chosen].iloc[0])
    below = doublings[doublings < 0]
    above = doublings[doublings > 0]
    if below.empty or above.empty:
        return line.iloc[:0]
    is_near = doublings.between(min(below.max(), -_REACH), max(above.min(), _REACH))
    return line.assign(doublings=doublings)[is_near]


def _bend(points: pd.DataFrame) -> Estimate:
    """Returns the factor of the square in a least-squares parabola, with the error that the seeds' noise gives it."""
    weights = np.linalg.pinv(np.vander(points.doublings.to_numpy(), 3))[0]
    error = np.linalg.norm(weights * points.noise.to_numpy())
    return Estimate(float(weights @ points.loss.to_numpy()), error=float(error))
