"""The gap in loss at each size, and how far the seeds let it be trusted.

The multipliers by size take their intervals from here too, so that the two agree on whether a size differs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from analysis.compare.pairs import Size, size_positions
from analysis.fits.estimates import Estimate, Vector

_LEAST_SIZES_FOR_A_TREND = 4
# The candidates for the log of how much the variance changes from the smallest size to the largest.
_VARIANCE_TRENDS = np.linspace(-10, 10, 201)


class Gap(NamedTuple):
    """The variant's loss minus the baseline's at one size, and the degrees of freedom of its interval."""

    estimate: Estimate
    dof: float


def estimate_gaps(sizes: Sequence[Size], loss_per_log_cost: Vector | None = None) -> list[Gap]:
    """Returns each size's gap with an interval over its seeds. A size with one pair has no interval.

    Args:
        sizes: The paired runs.
        loss_per_log_cost: For each size, the rate at which the scatter of the runs' costs adds to that of their
            losses. By default it does not.
    """
    rates = np.zeros(len(sizes)) if loss_per_log_cost is None else loss_per_log_cost
    scatters = [size.scatter(rate) for size, rate in zip(sizes, rates, strict=True)]
    variances = np.array([scatter.variance for scatter in scatters], float)
    dofs = np.array([scatter.dof for scatter in scatters], float)

    has_seeds = dofs > 0
    positions = size_positions(sizes)[has_seeds]
    if len(np.unique(positions)) >= _LEAST_SIZES_FOR_A_TREND:
        variances[has_seeds], dofs[has_seeds] = _borrow_variance(positions, variances[has_seeds], dofs[has_seeds])

    gaps = []
    for size, variance, dof in zip(sizes, variances, dofs, strict=True):
        gap = size.variant.loss.mean() - size.baseline.loss.mean()
        gaps.append(Gap(Estimate.student(gap, np.sqrt(variance / size.pairs), dof), dof))
    return gaps


def _borrow_variance(positions: Vector, variances: Vector, dofs: Vector) -> tuple[Vector, Vector]:
    """Returns each size's variance and degrees of freedom, after it has learned from the other sizes.

    Three seeds say little about a variance, but one variance for all sizes is wrong too, as small models are noisier.
    So a power of the cost is fitted to the variances, by maximum likelihood. A size keeps its own if that is larger.
    """
    total_dof = dofs.sum()
    offsets = (positions - np.average(positions, weights=dofs)) / np.ptp(positions)
    shapes = np.exp(_VARIANCE_TRENDS[:, None] * offsets)
    levels = (variances / shapes) @ dofs / (total_dof - 2)  # The level and the trend each use a degree of freedom.
    likeliest = levels.argmin()
    fitted = levels[likeliest] * shapes[likeliest]

    # A fitted line is known best in the middle, so the sizes at its ends gain least.
    uncertainty = 1 / total_dof + offsets**2 / (dofs @ offsets**2)
    return np.maximum(fitted, variances), 1 / uncertainty
