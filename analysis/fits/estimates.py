"""Estimates with intervals, and the straight line that most of them come from."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special  # scipy.stats takes half a second longer to import.

type Vector = Float[np.ndarray, " _points"]

SIGNIFICANCE = 0.05
# Rounding must not pass for evidence when the data have no noise at all.
ROUNDING = 1e-9
_LARGEST_EXPONENT = 700


def t_quantile(dof: float, significance: float = SIGNIFICANCE) -> float:
    """Returns how many standard errors a two-sided interval reaches, or NaN without a degree of freedom."""
    if not dof > 0:
        return math.nan
    return float(special.stdtrit(dof, 1 - significance / 2))


def _exp(value: float) -> float:
    return math.inf if value > _LARGEST_EXPONENT else math.exp(value)


class Estimate(NamedTuple):
    """A value with its 95% interval and its standard error. NaN stands for what the data cannot give."""

    value: float
    low: float = math.nan
    high: float = math.nan
    error: float = math.nan

    @classmethod
    def student(cls, value: float, error: float, dof: float) -> "Estimate":
        """Returns Student's interval for a standard error that rests on `dof` degrees of freedom."""
        margin = t_quantile(dof) * error + ROUNDING
        return cls(float(value), float(value - margin), float(value + margin), float(error))

    @classmethod
    def within(cls, value: float, margin: float, dof: float) -> "Estimate":
        """Returns `value` plus or minus `margin`, with the standard error that this implies at `dof`."""
        return cls.student(value, margin / t_quantile(dof), dof)

    def exp(self) -> "Estimate":
        """Turns the estimate of a logarithm into that of the quantity itself."""
        value = _exp(self.value)
        return Estimate(value, _exp(self.low), _exp(self.high), value * self.error)

    def widened(self, factor: float) -> "Estimate":
        """Returns the estimate with both ends `factor` times as far from the value."""
        low = self.value - factor * (self.value - self.low)
        high = self.value + factor * (self.high - self.value)
        return self._replace(low=low, high=high)

    @property
    def sign(self) -> int:
        """+1 if the whole interval lies above zero, -1 if it lies below, and otherwise 0."""
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0

    def show(self, spec: str = ".4g") -> str:
        """Returns text such as `1.25 (1.18 to 1.30)`, with each number in the format `spec`."""
        if math.isnan(self.value):
            return "-"
        if math.isnan(self.low):
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclasses.dataclass(frozen=True)
class Line:
    """Ordinary least squares of y on x."""

    x: Vector
    y: Vector

    @property
    def dof(self) -> int:
        """The degrees of freedom of the residuals."""
        return len(self.x) - 2

    @property
    def slope(self) -> Estimate:
        """How much y rises per unit of x."""
        return self._estimate(self.slope_weights)

    def at(self, x: float) -> Estimate:
        """Returns the height of the line at `x`."""
        return self._estimate(1 / len(self.x) + (x - self.x.mean()) * self.slope_weights)

    @property
    def slope_weights(self) -> Vector:
        """The weights whose product with y is the slope."""
        centred = self.x - self.x.mean()
        return centred / (centred @ centred)

    @property
    def residual_variance(self) -> float:
        """The variance of one point about the line, or NaN for two points."""
        if self.dof < 1:
            return math.nan
        fitted = self.y.mean() + (self.slope_weights @ self.y) * (self.x - self.x.mean())
        return float(np.square(self.y - fitted).sum() / self.dof)

    def _estimate(self, weights: Vector) -> Estimate:
        error = math.sqrt(self.residual_variance * (weights @ weights))
        return Estimate.student(float(weights @ self.y), error, self.dof)
