"""The values that tuning may try for one setting, and how they grow at an edge."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, Literal

from attnres_jax.records.study import SettingValue

type Side = Literal["low", "high"]

SIDES: tuple[Side, ...] = ("low", "high")


def round_value(value: float) -> float:
    """Keeps four digits. A tuned value is part of a run's identity, which must not hang on a machine's last bit."""
    return float(f"{value:.4g}")


def is_numeric(values: Sequence[SettingValue]) -> bool:
    """Tells whether the values are all numbers, and so have an order. True and false are not."""
    return all(type(value) in (int, float) for value in values)


def middle_of(values: Sequence[SettingValue]) -> SettingValue:
    """Returns the median of numbers, or the lower of two medians. Of other values it returns the first."""
    grid = Grid(values, extensions=0)
    return grid.values[(len(values) - 1) // 2] if grid.is_numeric else values[0]


def log_step(values: Sequence[Any]) -> float:
    """Returns the log of the mean ratio between neighbouring positive numbers, or NaN if there are not two."""
    positive = [value for value in values if value > 0] if is_numeric(values) else []
    if len(positive) < 2:
        return math.nan
    return (math.log(max(positive)) - math.log(min(positive))) / (len(positive) - 1)


class Grid:
    """Two or more values of a setting. Numbers are kept in order; other values have no order and no edges."""

    def __init__(self, values: Sequence[SettingValue], extensions: int) -> None:
        self.is_numeric = is_numeric(values)
        self.values: list[Any] = list(values)
        self.extensions_left = extensions
        self.log_step = log_step(values)
        if self.is_numeric:
            self.values.sort()

    def beyond(self, value: Any, side: Side) -> list[Any]:
        """Returns the numbers on one side of `value`, the nearest first."""
        if side == "low":
            return [other for other in reversed(self.values) if other < value]
        return [other for other in self.values if other > value]

    def open_edges(self, value: SettingValue) -> list[Side]:
        """Returns the sides on which `value` is the grid's last, although a further value can be thought of."""
        if not self.is_numeric:
            return []
        return [side for side in SIDES if not self.beyond(value, side) and self._next_value(side) is not None]

    def grow(self, sides: Sequence[Side]) -> None:
        """Adds one step on each of `sides`. Together they use up one extension."""
        for value in [self._next_value(side) for side in sides]:
            if value is not None:
                self.insert(value)
        self.extensions_left -= 1

    def insert(self, value: float) -> None:
        """Adds a number, unless it is there already."""
        if value not in self.values:
            bisect.insort(self.values, value)

    def _next_value(self, side: Side) -> float | None:
        """Repeats the grid's last step. Returns None below 0, and below a whole number of 1."""
        edge, inner = self.values[:2] if side == "low" else self.values[:-3:-1]
        has_negatives = self.values[0] < 0
        if has_negatives:
            value = edge + (edge - inner)
        elif inner == 0:
            value = 2 * edge
        else:
            value = float(edge) * edge / inner
        if not math.isfinite(value):
            return None
        is_whole = all(type(known) is int for known in self.values)
        value = round(value) if is_whole else round_value(value)
        if is_whole and not has_negatives and edge > 1:
            value = max(value, 1)
        return value if has_negatives or value > 0 else None
