"""The baseline's loss against its cost, which says how much compute a gap in loss is worth.

A gap is worth more where the curve is flat. Curves flatten as they near their floor, so one slope for all sizes
overrates the gaps of small models and underrates those of large ones. That alone can make two variants on one curve
seem to cross. So the curve here is L = E + A C^-alpha, with E of either sign, and each size is read at its own slope.

It is written by three terms that stay well behaved when there is no floor: the loss in the middle of the data, its
fall per unit of log cost there, and the rate at which that fall decays, which is alpha.

The cells of a grid of parameters and tokens lie on no one curve. Each is read at the slope of a surface through them,
in the direction in which a ladder grows: that of equal tokens per parameter.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from analysis.fits.base import count_distinct
from analysis.fits.estimates import ROUNDING, Line, Vector, t_quantile

type Terms = Float[np.ndarray, "3"]

LEAST_SIZES_TO_BEND = 4
_LARGEST_RELATIVE_ERROR = 0.5  # A local slope that is less certain than this is not used.
_LEAST_SPREAD = 0.05  # In logs. A term of a surface that varies by less is not determined.
_NUDGE = 1e-4  # In standard errors, for numerical derivatives.


class Distances(NamedTuple):
    """How far along the curve, in log cost, the baseline must go to close each size's gap."""

    values: Vector
    slopes: Vector
    """The mean fall of the log loss per unit of log cost, over that distance."""

    slope_errors: Float[np.ndarray, "_sources _points"]
    """For each independent source of error in the curve, the share by which one standard error changes each slope."""

    is_local: bool
    """Whether each size has its own slope. If not, they share that of a straight line."""


def measure_distances(
    baseline_cost: Vector, baseline_loss: Vector, variant_cost: Vector, variant_loss: Vector
) -> Distances | None:
    """Turns each size's gap into a distance along the baseline's curve. All arguments are logs.

    Three sizes cannot tell a bend from noise, and more sizes may fail to. A straight line through the mean of both
    variants is used then. The result is None if even that does not fall.
    """
    gaps = baseline_loss - variant_loss
    if count_distinct(np.exp(baseline_cost)) >= LEAST_SIZES_TO_BEND:
        local = _along_a_bend(baseline_cost - baseline_cost.mean(), baseline_loss, gaps)
        if local is not None:
            return local
    line = Line((baseline_cost + variant_cost) / 2, (baseline_loss + variant_loss) / 2).slope
    if not -line.value > ROUNDING:
        return None
    slopes = np.full(len(gaps), -line.value)
    return Distances(gaps / slopes, slopes, line.error / slopes[None, :], is_local=False)


def distances_on_a_grid(log_cost: Vector, log_ratio: Vector, log_loss: Vector, gaps: Vector) -> Distances | None:
    """Turns each cell's gap into a distance. It is None if the loss does not fall with the cost.

    Args:
        log_cost: Each cell's cost, as a mean of both variants.
        log_ratio: Its tokens per parameter.
        log_loss: Its loss, as a mean of both variants. The slope there is the mean one between the two.
        gaps: The baseline's log loss minus the variant's.
    """
    cost = log_cost - log_cost.mean()
    ratio = log_ratio - log_ratio.mean()
    ones, zeros = np.ones_like(cost), np.zeros_like(cost)
    quadratic = np.stack([ones, cost, ratio, cost**2, cost * ratio, ratio**2], axis=1)
    by_cost = np.stack([zeros, ones, zeros, 2 * cost, ratio, zeros], axis=1)
    for terms in (6, 3):  # A plane serves where the cells do not determine a bend.
        design = quadratic[:, :terms]
        dof = len(cost) - terms
        if dof < 1 or np.linalg.matrix_rank(design, tol=_LEAST_SPREAD) < terms:
            continue
        weights = np.linalg.pinv(design)
        surface = weights @ log_loss
        slopes = -by_cost[:, :terms] @ surface
        deviation = np.linalg.norm(log_loss - design @ surface) / math.sqrt(dof)
        # The slopes' margins count on more degrees of freedom than a surface leaves.
        deviation *= t_quantile(dof) / t_quantile(len(cost) - 1)
        # QR gives as many independent sources of error as there are terms, however many the cells.
        errors = deviation * np.linalg.qr(weights.T, mode="r") @ -by_cost[:, :terms].T
        is_clear = terms == 3 or (np.linalg.norm(errors, axis=0) < _LARGEST_RELATIVE_ERROR * slopes).all()
        if is_clear and (slopes > ROUNDING).all():
            return Distances(gaps / slopes, slopes, errors / slopes, is_local=terms > 3)
    return None


def loss_on_curve(terms: Terms, offsets: Vector) -> Vector:
    """Returns the loss at each offset in log cost from the middle of the data."""
    loss, fall, decay = terms
    return loss - fall * offsets * special.exprel(-decay * offsets)


def power_law_terms(log_loss: float, alpha: float) -> Terms:
    """Returns the terms of a curve without a floor, from its log loss in the middle and its exponent."""
    loss = np.exp(log_loss)
    return np.array([loss, alpha * loss, alpha])


def _along_a_bend(offsets: Vector, log_loss: Vector, gaps: Vector) -> Distances | None:
    """Returns None unless the data give a curve that clearly falls at every size and reaches every loss."""
    line = Line(offsets, log_loss)
    start = power_law_terms(log_loss.mean(), -line.slope.value)
    solution = solve(lambda terms: np.log(loss_on_curve(terms, offsets)) - log_loss, start)
    if solution is None:
        return None

    variances, directions = np.linalg.eigh(solution.variance * solution.unscaled_covariance)
    standard_errors = (directions * np.sqrt(np.maximum(variances, 0))).T
    with np.errstate(all="ignore"):
        slopes = _mean_slopes(solution.values, offsets, gaps)
        nudged = [_mean_slopes(solution.values + _NUDGE * error, offsets, gaps) for error in standard_errors]
        slope_errors = (np.array(nudged) / slopes - 1) / _NUDGE
        is_usable = (slopes > ROUNDING) & (np.linalg.norm(slope_errors, axis=0) < _LARGEST_RELATIVE_ERROR)
    return Distances(gaps / slopes, slopes, slope_errors, is_local=True) if is_usable.all() else None


def _mean_slopes(terms: Terms, offsets: Vector, gaps: Vector) -> Vector:
    """Returns each gap in log loss, divided by the distance over which the curve falls by that gap.

    It is NaN for a gap that leads below the floor. The form avoids 0 / 0 for a gap or a decay of zero.
    """
    _, fall, decay = terms
    slopes_at_start = fall * np.exp(-decay * offsets) / loss_on_curve(terms, offsets)
    loss_shares_per_gap = special.exprel(-gaps)
    distances_without_decay = gaps * loss_shares_per_gap / slopes_at_start
    slowing = special.exprel(np.log1p(-decay * distances_without_decay))
    return slopes_at_start * slowing / loss_shares_per_gap


@dataclasses.dataclass(frozen=True)
class Solution:
    """A least-squares fit. The covariance of its `values` is `variance` times `unscaled_covariance`."""

    values: Vector
    unscaled_covariance: Float[np.ndarray, "_values _values"]
    variance: float
    dof: int


def solve(residuals: Callable[[Vector], Vector], start: Vector) -> Solution | None:
    """Minimises the sum of the squared residuals. Returns None if they do not determine a minimum."""
    from scipy import optimize  # Slow to import, and three sizes need none of it.

    with np.errstate(all="ignore"):
        values, covariance, details, _, status = optimize.leastsq(residuals, start, full_output=True, ftol=1e-12)
    dof = len(details["fvec"]) - len(start)
    variance = float(details["fvec"] @ details["fvec"]) / dof
    has_converged = status in (1, 2, 3, 4)
    if not has_converged or covariance is None or not math.isfinite(variance + covariance.sum()):
        return None
    return Solution(values, covariance, variance, dof)
