"""What every fit gives."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from analysis.fits.stats import Estimate, Vector
from analysis.sources.tables.numbers import PFLOPS_DAY
from attnres_jax.records import UserError


class TooFewError(UserError):
    """The data have too few sizes for this form."""


@dataclasses.dataclass(frozen=True)
class Curve:
    """L = floor + exp(log_scale) C^-alpha, with C in PFLOP/s-days. Its methods take and give FLOPs."""

    floor: float
    log_scale: float
    alpha: float

    def loss(self, flops: Vector) -> Vector:
        return self.floor + np.exp(self.log_scale - self.alpha * np.log(flops / PFLOPS_DAY))

    def flops(self, loss: Vector) -> Vector:
        """NaN where no compute reaches the loss."""
        if self.alpha <= 0:
            return np.full_like(loss, math.nan)
        with np.errstate(all="ignore"):
            return PFLOPS_DAY * np.exp((self.log_scale - np.log(loss - self.floor)) / self.alpha)

    def gradient(self, flops: Vector) -> Float[np.ndarray, "points 3"]:
        """Of the log loss, by log_scale, alpha and floor."""
        loss = self.loss(flops)
        share = 1 - self.floor / loss
        return np.stack([share, -share * np.log(flops / PFLOPS_DAY), 1 / loss], axis=-1)


class HeldOut(NamedTuple):
    """The largest size, predicted by a fit to the others."""

    size: str
    predicted: float
    measured: float


@dataclasses.dataclass
class Fit:
    parameters: dict[str, Estimate]
    curve: Curve  # The loss against compute; for a grid, that of the best allocation.
    cells: pd.DataFrame  # The fitted cells, with their `predicted` loss.
    ladder: pd.DataFrame  # The points that `curve` passes through.
    held_out: HeldOut | None
    warnings: list[str]
    least_squares_terms: int = 0  # How many of the curve's terms were fitted to `ladder` in logs.
    allocation: "Allocation | None" = None


@dataclasses.dataclass(frozen=True)
class Allocation:
    """Compute-optimal parameters and tokens, each as exp(intercept) FLOPs^exponent."""

    params: tuple[float, float]
    tokens: tuple[float, float]

    def at(self, flops: float) -> dict[str, float]:
        laws = dataclasses.asdict(self).items()
        return {name: float(np.exp(intercept + exponent * math.log(flops))) for name, (intercept, exponent) in laws}


def cell_means(runs: pd.DataFrame) -> pd.DataFrame:
    """Geometric means over seeds, a row per cell, in an order that does not depend on the rows' order."""
    measures = [name for name in ("flops", "params", "tokens", "loss", "seconds") if name in runs]
    groups = np.log(runs[measures].where(runs[measures] > 0).astype(float)).groupby(runs.cell)
    cells = np.exp(groups.mean()).assign(seeds=groups.size(), size=runs.groupby("cell")["size"].first())
    return cells.sort_values(measures)


def require(count: int, least: int, form: str, what: str) -> None:
    if count < least:
        raise TooFewError(f"too few sizes for the form {form}: it needs at least {least} {what}, and has {count}")


def distinct(values: pd.Series) -> int:
    """Values within 1% of each other count once."""
    return int((np.diff(np.sort(np.log(values.to_numpy(float)))) > 0.01).sum()) + (len(values) > 0)


def exponent_warnings(name: str, exponent: Estimate) -> list[str]:
    if exponent.value <= 0:
        return [f"{name} is {exponent.value:.3g}: the loss does not fall with scale"]
    if exponent.high - exponent.low > exponent.value:
        return [f"{name} is not identified: {exponent.show('.3g')}"]
    return []


def floor_warnings(floor: Estimate, least_loss: float) -> list[str]:
    if floor.value < 0.01 * least_loss:
        return ["E sits on its bound, 0: the data show no floor"]
    if not floor.high - floor.low < 0.5 * least_loss:
        return [f"E is not identified: {floor.show('.3g')}"]
    return []
