"""What every form of scaling law gives, and the checks that the forms share."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from analysis.fits.estimates import Estimate, Vector
from analysis.sources.tables.numbers import PFLOPS_DAY
from attnres_jax.base.errors import UserError

MIN_EXPONENT = 1e-3
MAX_EXPONENT = 3.0
_SAME_LOG = 0.01


class TooFewError(UserError):
    """The data have too few sizes for what was asked."""


@dataclasses.dataclass(frozen=True)
class Curve:
    """L = floor + exp(log_scale) C^-alpha, with C in PFLOP/s-days. Its methods take FLOPs."""

    floor: float
    log_scale: float
    alpha: float

    def loss(self, flops: Vector) -> Vector:
        """Returns the loss that each amount of compute reaches."""
        return self.floor + np.exp(self.log_scale - self.alpha * np.log(flops / PFLOPS_DAY))

    def gradient(self, flops: Float[np.ndarray, " points"]) -> Float[np.ndarray, "points 3"]:
        """Returns the derivatives of the log loss by `log_scale`, `alpha` and `floor`."""
        loss = self.loss(flops)
        reducible_share = 1 - self.floor / loss
        by_alpha = -reducible_share * np.log(flops / PFLOPS_DAY)
        return np.stack([reducible_share, by_alpha, 1 / loss], axis=-1)


class HeldOut(NamedTuple):
    """The loss of the largest size, as a fit to the other sizes predicts it and as it was measured."""

    size: str
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        """Above zero if the law expected a higher loss."""
        return self.predicted - self.measured


class PowerLaw(NamedTuple):
    """A quantity that is exp(intercept) FLOPs^exponent."""

    intercept: float
    exponent: float

    def at(self, flops: float) -> float:
        """Returns the quantity at this compute."""
        return float(np.exp(self.intercept + self.exponent * math.log(flops)))


@dataclasses.dataclass(frozen=True)
class Allocation:
    """How compute is best divided between parameters and tokens."""

    params: PowerLaw
    tokens: PowerLaw

    def at(self, flops: float) -> dict[str, float]:
        """Returns the best `params` and `tokens` for this compute."""
        return {"params": self.params.at(flops), "tokens": self.tokens.at(flops)}


@dataclasses.dataclass
class Fit:
    """One variant's scaling law."""

    parameters: dict[str, Estimate]
    """The law's parameters under the names that its formula uses. A pinned one has no interval."""

    curve: Curve
    """The loss against compute. For a grid it is the loss of the best allocation."""

    cells: pd.DataFrame
    """The fitted cells, with their `predicted` loss."""

    ladder: pd.DataFrame
    """The points that `curve` passes through: the cells, or the minimum of each isoFLOP budget."""

    held_out: HeldOut | None
    """How well the largest size is predicted, if the other sizes suffice for a fit."""

    warnings: list[str]
    """Clauses that say which parameters cannot be trusted."""

    allocation: Allocation | None = None
    """The compute-optimal sizes, for the forms that tell parameters from tokens."""


def cell_means(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns a row per cell with the geometric means over its seeds, in an order that ignores the rows' order."""
    measures = [name for name in ("flops", "params", "tokens", "loss", "seconds") if name in runs]
    values = runs[measures].astype(float)
    logs_by_cell = np.log(values.where(values > 0)).groupby(runs.cell)
    cells = np.exp(logs_by_cell.mean())
    cells["seeds"] = logs_by_cell.size()
    cells["size"] = runs.groupby("cell")["size"].first()
    return cells.sort_values(measures)


def last_checkpoints(runs: pd.DataFrame) -> pd.DataFrame:
    """Keeps the last row of each training run. Its earlier rows share its noise, so they are no further evidence."""
    if not runs.run.duplicated().any():
        return runs
    progress = [name for name in ("step", "tokens", "flops") if name in runs]
    numbered = runs.reset_index(drop=True)
    last = numbered.sort_values(progress, kind="stable").drop_duplicates("run", keep="last")
    return runs.iloc[last.index.sort_values()]


def count_distinct(values: pd.Series | Vector) -> int:
    """Counts the positive values, taking those within 1% of each other as one."""
    numbers = np.asarray(values, float)
    logs = np.sort(np.log(numbers[numbers > 0]))
    if len(logs) == 0:
        return 0
    return 1 + int((np.diff(logs) > _SAME_LOG).sum())


def require(count: int, least: int, form: str, what: str) -> None:
    """Refuses to fit `form` to fewer than `least` of `what`."""
    if count < least:
        raise TooFewError(f"too few sizes for the form {form}: it needs at least {least} {what}, and has {count}")


def exponent_warnings(name: str, exponent: Estimate) -> list[str]:
    """Warns of an exponent that has the wrong sign, or whose interval is wider than its value."""
    if exponent.value <= 0:
        return [f"{name} is {exponent.value:.3g}: the loss does not fall with scale"]
    if exponent.high - exponent.low > exponent.value:
        return [f"{name} is not identified: {exponent.show('.3g')}"]
    return []


def bound_warnings(name: str, exponent: float) -> list[str]:
    """Warns of an exponent that the search could not move any further."""
    if MIN_EXPONENT < exponent < 0.999 * MAX_EXPONENT:
        return []
    return [f"{name} sits on a bound of its range, 0 to {MAX_EXPONENT:g}"]


def floor_warnings(floor: Estimate, least_loss: float) -> list[str]:
    """Warns of a floor that is about zero, or whose interval is wider than half the least loss."""
    if floor.value < 0.01 * least_loss:
        return ["E sits on its bound, 0: the data show no floor"]
    is_identified = floor.high - floor.low < 0.5 * least_loss
    return [] if is_identified else [f"E is not identified: {floor.show('.3g')}"]
