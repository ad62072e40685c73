"""Draws estimates with their intervals: along a ladder of sizes, or as the rows of a ranked plot."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from analysis.fits.estimates import Estimate
from analysis.report.figures import ticks
from analysis.report.figures.sheet import Sheet
from analysis.report.figures.style import ink, literal, thin_line

# More variants than this hide one another in one panel.
MOST_OVERLAID = 6
# A multiplier beyond this factor either way says only that something went wrong. The tables show it.
_LARGEST_RATIO = 1e3
# An interval that reaches further than this factor past all estimates runs off the axes.
_FURTHEST_END = 3.0
_LEAST_ROWS_FOR_A_MAJORITY = 5
# The share of the figure's width that the names of a ranked plot may take.
_NAME_SHARE = 0.42
# The other measures of a ranked plot are in ems.
_WIDEST_NAME = 18
_ROW_HEIGHT = 1.45
_EXTRA_LINE = 1.3
_LEAST_HEIGHT = 4.5
_WIDE_ENOUGH_FOR_NUMBERS = 45


class IntervalRow(NamedTuple):
    """One row of a ranked plot."""

    variant: str
    label: str
    estimate: Estimate


def can_draw_ratio(estimate: Estimate) -> bool:
    """Tells whether a multiplier has an interval and a sensible size. No other multiplier is ever drawn."""
    return not math.isnan(estimate.low) and 1 / _LARGEST_RATIO < estimate.value < _LARGEST_RATIO


def draw_estimates(axes: Axes, x: ArrayLike, estimates: Sequence[Estimate], **style: Any) -> None:
    """Draws a marker for each estimate, and a vertical bar for each that has an interval."""
    values = [estimate.value for estimate in estimates]
    axes.errorbar(x, values, yerr=_distances_to_ends(estimates), elinewidth=thin_line(), **style)


def draw_level(axes: Axes, level: float) -> None:
    """Draws the horizontal line on which a variant is as good as the baseline."""
    axes.axhline(level, color=ink(), linewidth=thin_line(), zorder=1)


def nudge(x: ArrayLike, index: int, count: int) -> np.ndarray:
    """Moves the points of one of `count` variants a little along a logarithmic axis, to keep their bars apart."""
    positions = np.asarray(x, float)
    span = max(positions.max() / positions.min(), 1.5)
    return positions * span ** (0.014 * (index - (count - 1) / 2))


def draw_ranking(sheet: Sheet, axes: Axes, rows: Sequence[IntervalRow], label: str, *, is_ratio: bool) -> None:
    """Draws a row for each estimate, the first on top, and makes the panel as tall as they need.

    Args:
        sheet: It must have one column.
        axes: Where to draw.
        rows: In the order in which they are to stand.
        label: That of the horizontal axis.
        is_ratio: Whether the estimates are multipliers, which lie around 1, or gaps in loss, which lie around 0.
    """
    name_room = min(_NAME_SHARE * sheet.width, _WIDEST_NAME)
    names = [sheet.wrap(row.label, name_room, "ytick.labelsize", most_lines=2) for row in rows]
    # The vertical axis is in ems, and a name of two lines gets a taller row.
    heights = np.array([_ROW_HEIGHT + _EXTRA_LINE * name.count("\n") for name in names])
    positions = heights.cumsum() - heights / 2
    margin = max(0.3, (_LEAST_HEIGHT - heights.sum()) / 2)
    axes.axvline(1 if is_ratio else 0, color=ink(), linewidth=thin_line(), zorder=1)
    axes.hlines(positions, 0, 1, transform=axes.get_yaxis_transform(), color=ink(), alpha=0.1, linewidth=0.4)
    for position, row in zip(positions, rows, strict=True):
        bar = _distances_to_ends([row.estimate])
        axes.errorbar(row.estimate.value, position, xerr=bar, **sheet.look.marks(row.variant))
    axes.set_yticks(positions, names)
    axes.set_ylim(heights.sum() + margin, -margin)
    axes.tick_params(axis="y", which="both", length=0)
    if is_ratio:
        axes.set_xscale("log")
        axes.set_xlim(ratio_limits(row.estimate for row in rows))
        ticks.plain_numbers(axes.xaxis)
    elif linear_range := _linear_range([row.estimate.value for row in rows]):
        ticks.linear_then_log_x(axes, linear_range)
        label = f"{label}, logarithmic beyond \N{PLUS-MINUS SIGN}{linear_range:g}"
    else:
        ticks.linear_numbers(axes.xaxis)
    room = sheet.panel_width - max(sheet.measure(name, "ytick.labelsize") for name in names)
    if sheet.width >= _WIDE_ENOUGH_FOR_NUMBERS:
        room -= _write_numbers(sheet, axes, [row.estimate.show(".2f" if is_ratio else "+z.4f") for row in rows])
    sheet.label_x(axes, label, room)
    extra_for_label = _EXTRA_LINE * axes.get_xlabel().count("\n")
    sheet.set_row_height(sheet.panels.index(axes), heights.sum() + 2 * margin + 1 + extra_for_label)


def ratio_limits(estimates: Iterable[Estimate]) -> tuple[float, float]:
    """Returns limits for a logarithmic axis of multipliers. They include 1, and no one interval sets the scale."""
    values, lows, highs = np.array([[one.value, one.low, one.high] for one in (*estimates, Estimate(1, 1, 1))]).T
    low = max(lows.min(), values.min() / _FURTHEST_END)
    high = min(highs.max(), values.max() * _FURTHEST_END)
    margin = max((high / low) ** 0.06, 1.005)
    return low / margin, high * margin


def _linear_range(gaps: Sequence[float]) -> float | None:
    """Returns a power of ten that holds most of the gaps, if a few others would squeeze those into a dot."""
    distances = np.abs(gaps)
    typical = np.median(distances)
    if len(gaps) < _LEAST_ROWS_FOR_A_MAJORITY or not typical > 0:
        return None
    linear_range = 10.0 ** math.ceil(math.log10(2 * typical))
    return linear_range if distances.max() > _FURTHEST_END * linear_range else None


def _write_numbers(sheet: Sheet, axes: Axes, numbers: Sequence[str]) -> float:
    """Writes each row's numbers to the right of the panel, and returns the width that they take."""
    texts = [literal(text.replace("-", "\N{MINUS SIGN}")) for text in numbers]
    right = axes.secondary_yaxis("right")
    right.set_yticks(axes.get_yticks(), texts)
    right.tick_params(which="both", length=0)
    return max(sheet.measure(text, "ytick.labelsize") for text in texts)


def _distances_to_ends(estimates: Sequence[Estimate]) -> np.ndarray:
    below = [estimate.value - estimate.low for estimate in estimates]
    above = [estimate.high - estimate.value for estimate in estimates]
    # An end at infinity is drawn far outside the axes. Rounding can put an end a hair on the wrong side.
    return np.clip([below, above], 0, 100 * _LARGEST_RATIO)
