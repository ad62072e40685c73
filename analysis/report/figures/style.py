"""One look for every figure, and one colour per variant throughout."""

import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib.ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

RC: dict[Any, Any] = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 5.5,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "text.usetex": False,
}
# Okabe and Ito's colour-blind safe palette, less its yellow. Markers tell variants apart in grey too.
_COLOURS = ("#222222", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "osD^vPX<>*h"
_RESERVED = {"block": 1, "full": 2, "mhc_lite": 3}
_LONGEST_LABEL = 40


def plain(name: object) -> str:
    """A user's name as Matplotlib text: `$` would start mathematics, and a leading `_` hides a label."""
    text = str(name)
    text = text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 16]}\u2026{text[-15:]}"
    return ("\u200a" if text.startswith("_") else "") + text.replace("$", r"\$")


class Palette:
    def __init__(self, variants: Sequence[str], baseline: str | None) -> None:
        slots = {name: 0 if name == baseline else _RESERVED.get(name) for name in variants}
        taken = set(slots.values())
        free = (slot for slot in itertools.count(1) if slot not in taken)
        self._slots = {name: next(free) if slot is None else slot for name, slot in slots.items()}

    def colour(self, variant: str) -> str:
        slot = self._slots[variant]
        return _COLOURS[slot and (slot - 1) % (len(_COLOURS) - 1) + 1]

    def marks(self, variant: str) -> dict[str, Any]:
        return {"color": self.colour(variant), "marker": _MARKERS[self._slots[variant] % len(_MARKERS)]}

    def legend(self, figure: Figure, labels: dict[str, str] | Sequence[str], columns: int = 4) -> None:
        """Below the axes, where it hides no data. A dict gives each variant a note after its name."""
        notes = labels if isinstance(labels, dict) else dict.fromkeys(labels, "")
        handles = [Line2D([], [], **self.marks(name), label=plain(name) + note) for name, note in notes.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(handles) // columns))


def one_panel(height: float = 4.0) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.6, height), layout="constrained")
    return figure, figure.add_subplot()


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(6.6, 3.2 * columns), 2.7 * rows + 0.8), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def log_y_in_plain_numbers(axes: Axes) -> None:
    """Losses span far less than a decade, where the default log ticks are unreadable."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(matplotlib.ticker.MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(matplotlib.ticker.NullLocator())


def log_x(axes: Any, label: str, like: Axes | None = None) -> None:
    """A secondary axis has no limits until it is drawn, so it goes by the axes that it is `like`."""
    axes.set_xscale("log")
    axes.set_xlabel(label)
    low, high = (like or axes).get_xlim()
    if high / low < 40:
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(matplotlib.ticker.LogFormatterSciNotation(minor_thresholds=(9, 9)))
    axes.xaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
