"""What the runs say about the log of the multiplier. Both estimators give this, and the verdict is read from it."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float

from analysis.fits.estimates import Estimate


@dataclasses.dataclass(frozen=True)
class Trend:
    """A straight line through the log multiplier against the variant's log cost, with its 95% band."""

    centre: float
    """The log cost at which the line has the height `level`."""

    level: float
    """The log multiplier at `centre`."""

    rise: float
    """How much the log multiplier grows per unit of log cost."""

    squared_margins: Float[np.ndarray, "2 2"]
    """The covariance of `level` and `rise`, scaled so that its roots are half-widths of 95% intervals."""

    dof: int
    """The degrees of freedom of the points about the line."""

    span: tuple[float, float]
    """The least and the greatest log cost at which the arms were compared."""

    def at(self, log_cost: float) -> Estimate:
        """Returns the log multiplier at this cost."""
        weights = np.array([1, log_cost - self.centre])
        margin = math.sqrt(max(weights @ self.squared_margins @ weights, 0))
        return Estimate.within(self.level + self.rise * (log_cost - self.centre), margin, self.dof)

    @property
    def slope(self) -> Estimate:
        """`rise` with its interval."""
        return Estimate.within(self.rise, math.sqrt(self.squared_margins[1, 1]), self.dof)

    @property
    def ends(self) -> tuple[Estimate, Estimate]:
        """The log multiplier at the smallest size and at the largest."""
        return self.at(self.span[0]), self.at(self.span[1])


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The log multiplier: pooled, along the cost, and by size. Its defaults stand for a loss that does not fall."""

    pooled: Estimate = Estimate(math.nan)  # noqa: RUF009 (an Estimate is immutable)
    """Its mean over the measured sizes."""

    dof: int = 1
    """The degrees of freedom of `pooled`."""

    trend: Trend | None = None
    """How it changes with the cost."""

    by_size: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    """Its value at each size that the arms share."""

    slopes: dict[str, float] = dataclasses.field(default_factory=dict)
    """The fall of the baseline's log loss per unit of log cost, at those sizes."""

    local_slope: bool = False
    """Whether the curve was allowed to bend."""

    variance_from_seeds: float = math.nan
    """The part of the variance of `pooled` that shrinks with more seeds."""

    slope_margin: float = 0.0
    """The part of the margin of `pooled` that is due to the baseline's slope. The parts add as squares."""

    shared_seed_effect: bool = False
    """Whether a seed that favours one arm at one size clearly does so at the others too."""
