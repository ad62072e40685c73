"""Estimates with intervals, and the straight line that most of them come from."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special  # scipy.stats takes half a second longer to import.

type Vector = Float[np.ndarray, " points"]

CONFIDENCE = 0.95
# Rounding must not pass for evidence when the data have no noise at all.
_ROUNDING = 1e-12


def t_quantile(dof: float, probability: float = (1 + CONFIDENCE) / 2) -> float:
    return float(special.stdtrit(dof, probability)) if dof > 0 else math.nan


def exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


class Estimate(NamedTuple):
    """A value with its 95% interval. NaN stands for what the data cannot give."""

    value: float
    low: float = math.nan
    high: float = math.nan
    error: float = math.nan  # The standard error.

    @classmethod
    def student(cls, value: float, error: float, dof: float) -> "Estimate":
        margin = t_quantile(dof) * error + _ROUNDING
        return cls(float(value), float(value - margin), float(value + margin), float(error))

    def exp(self) -> "Estimate":
        return Estimate(exp(self.value), exp(self.low), exp(self.high), exp(self.value) * self.error)

    @property
    def sign(self) -> int:
        """+1 or -1 if the interval excludes zero, else 0."""
        return (self.low > 0) - (self.high < 0)

    def show(self, spec: str = ".4g") -> str:
        if math.isnan(self.value):
            return "-"
        interval = "" if math.isnan(self.low) else f" ({self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{interval}"


@dataclasses.dataclass(frozen=True)
class Line:
    """Ordinary least squares of y on x."""

    x: Vector
    y: Vector

    @property
    def dof(self) -> int:
        return len(self.x) - 2

    @property
    def slope(self) -> Estimate:
        return self._estimate(self._slope_weights)

    def at(self, x: float) -> Estimate:
        return self._estimate(1 / len(self.x) + (x - self.x.mean()) * self._slope_weights)

    @property
    def residuals(self) -> Vector:
        return self.y - self.y.mean() - (self._slope_weights @ self.y) * (self.x - self.x.mean())

    @property
    def _slope_weights(self) -> Vector:
        centred = self.x - self.x.mean()
        return centred / (centred @ centred)

    def _estimate(self, weights: Vector) -> Estimate:
        variance = self.residuals @ self.residuals / self.dof if self.dof > 0 else math.nan
        return Estimate.student(weights @ self.y, math.sqrt(variance * (weights @ weights)), self.dof)
