"""Axes whose labels never touch, whether they span a few percent or many decades."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from analysis.report.figures.style import POINTS_PER_INCH, font_points

# In units of the font's size: the width of a character, the room between two labels, and a label's height with it.
_CHARACTER_WIDTH = 0.62
_LABEL_GAP = 1.0
_LINE_HEIGHT = 1.7
_MOST_TICKS = 7


def log_x(axes: Axes) -> None:
    """Makes the horizontal axis one of FLOPs or tokens."""
    axes.set_xscale("log")
    powers_of_ten(axes.xaxis)
    # In small panels the minor ticks run together, and they take most of the time to draw.
    if len(axes.figure.axes) > 2:
        axes.xaxis.set_minor_locator(ticker.NullLocator())


def powers_of_ten(axis: Axis) -> None:
    """Labels a logarithmic axis in the manner of 2 x 10^19."""
    axis.set_major_locator(_RoomyLocator(_power_characters))
    axis.set_major_formatter(lambda value, _: power_label(value))
    axis.set_minor_formatter(ticker.NullFormatter())


def power_label(value: float, digits: int = 6) -> str:
    """Returns Matplotlib's text for a number in the manner of 2 x 10^19."""
    mantissa, exponent = _split_power(float(f"{value:.{digits}g}"))
    factor = "" if mantissa == "1" else mantissa + r"{\times}"
    return rf"$\mathdefault{{{factor}10^{{{exponent}}}}}$"


def plain_numbers(axis: Axis) -> None:
    """Labels a logarithmic axis in the manner of 1.75, for losses, ratios and learning rates."""
    axis.set_major_locator(_RoomyLocator(lambda value: len(f"{value:g}")))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def linear_numbers(axis: Axis) -> None:
    """Labels a horizontal linear axis whose numbers are long, such as -0.015. Matplotlib allows only for short ones."""
    axis.set_major_locator(_SparseLocator(steps=[1, 2, 2.5, 5, 10]))


def linear_then_log_x(axes: Axes, linear_range: float) -> None:
    """Makes the horizontal axis linear within `linear_range` of 0, which is a power of ten, and logarithmic beyond."""
    axes.set_xscale("symlog", linthresh=linear_range, subs=list(range(2, 10)))
    axes.xaxis.set_major_formatter(lambda value, _: ticker.Formatter.fix_minus(f"{value:g}"))
    axes.update_datalim([(-linear_range, 0), (linear_range, 0)], updatey=False)
    axes.autoscale_view(scaley=False)


def whole_numbers(axis: Axis) -> None:
    """Labels a linear axis that counts layers or sources."""
    axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10], min_n_ticks=1))


class _SparseLocator(ticker.MaxNLocator):
    def __call__(self) -> Any:
        axis: Any = self.axis
        # The space is counted in labels that are three times as wide as they are high.
        self.set_params(nbins=min(max(int(0.62 * axis.get_tick_space()), 2), _MOST_TICKS))
        return super().__call__()


class _RoomyLocator(ticker.Locator):
    """Takes the largest set of round numbers whose labels have room at the size at which the axes are drawn."""

    def __init__(self, count_characters: Callable[[float], float]) -> None:
        self._count_characters = count_characters

    def __call__(self) -> Any:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        fitting = [ticks for ticks in _choices(low, high) if self._have_room(ticks, math.log(high / low))]
        return max(fitting, key=len, default=[])

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        """Widens the limits of an axis whose data are a single value."""
        if not 0 < min(v0, v1) <= max(v0, v1) < math.inf:
            return 1, 10
        if math.isclose(v0, v1):
            return v0 / 1.1, v1 * 1.1
        return v0, v1

    def _have_room(self, ticks: np.ndarray, log_span: float) -> bool:
        if len(ticks) < 2:
            return True
        axis: Any = self.axis
        if axis.axis_name == "x":
            pixels = axis.axes.bbox.width
            characters = max(self._count_characters(tick) for tick in ticks)
            needed = font_points("xtick.labelsize") * (characters * _CHARACTER_WIDTH + _LABEL_GAP)
        else:
            pixels = axis.axes.bbox.height
            needed = font_points("ytick.labelsize") * _LINE_HEIGHT
        points = pixels / axis.figure.dpi * POINTS_PER_INCH
        return np.diff(np.log(ticks)).min() / log_span * points >= needed


@functools.lru_cache
def _choices(low: float, high: float) -> list[np.ndarray]:
    """Returns the sets of ticks that a range could have. Matplotlib asks for them many times in one drawing."""
    within = [numbers[(numbers >= low) & (numbers <= high)] for numbers in _round_numbers(low, high)]
    # Where every set is too crowded or has one number, the two ends of one still give the scale.
    ends = [ticks[[0, -1]] for ticks in reversed(within) if len(ticks) > 2]
    return [ticks for ticks in (*within, *ends) if len(ticks) <= _MOST_TICKS]


def _round_numbers(low: float, high: float) -> Iterator[np.ndarray]:
    """Yields sets of round numbers around a range, from fine to coarse."""
    if high / low < 5:
        for steps in range(_MOST_TICKS, 1, -1):
            yield np.asarray(ticker.MaxNLocator(steps, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high))
    exponents = np.arange(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    if high / low < 5:  # Even steps crowd at the low end, so alone they can leave a ratio without a label below 1.
        yield np.outer(10.0**exponents, (1, 1.5, 2, 3, 5, 7)).ravel()
    if high / low < 50:
        for leading_digits in ((1, 2, 5), (1, 3)):
            yield np.outer(10.0**exponents, leading_digits).ravel()
    for stride in range(1, len(exponents) + 1):
        yield 10.0 ** exponents[exponents % stride == 0]


def _split_power(value: float) -> tuple[str, int]:
    mantissa, exponent = f"{value:.5e}".split("e")
    return f"{float(mantissa):g}", int(exponent)


def _power_characters(value: float) -> float:
    mantissa, exponent = _split_power(value)
    factor = 0 if mantissa == "1" else len(mantissa) + 1.4
    return factor + len("10") + 0.7 * len(str(exponent))
