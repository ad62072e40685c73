"""Lays out a figure of a given width: its panels, their labels and its legend.

The width is fixed and text keeps its size, so everything else gives way: panels move into more rows, the legend
into fewer columns, and long names onto more lines. Lengths are in ems, the size of the font, unless they say otherwise.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.text import Text

from analysis.report.figures.style import POINTS_PER_INCH, Look, PrintFigure, font_points, literal
from attnres_jax.base.arithmetic import ceil_div

# No figure has more panels than this, or more variants in its legend.
MOST_SHOWN = 24
_AXIS_LABELS = 3.2  # The tick labels and the label of one axis.
_SMALL_PANEL = 11.0
_TALLEST_PANEL = 19.0
# Many rows of panels shrink toward the lowest height, so that with their titles they fit a page.
_PAGE_HEIGHT = 60.0
_LOWEST_PANEL = 6.0
_COLOUR_BAR_LENGTH = 22.0
_SHORT_LEGEND = 6
_NAME_IN_A_LIST = 11.5
_LINE_HEIGHT = 1.2
# A line may end after any of these.
_BREAK = re.compile(r"(?<=[ _/-])")


class Sheet:
    """A figure under construction, with `panels` in reading order.

    Args:
        look: The width, and the variants' names and marks.
        count: The number of panels.
        narrowest: The least width of a panel, with its tick labels. It decides how many stand in a row.
        columns: The number in a row, where their arrangement has a meaning.
        shape: A panel's height over its width.
        lowest: The least height of a panel.
        heights: Each row's height, in place of `shape`.
        share: Which axes all panels share: `x`, `y` or `xy`.
        aligned: Whether the panels' edges line up. If not, each takes the room that its own labels leave.
    """

    def __init__(
        self,
        look: Look,
        count: int = 1,
        *,
        narrowest: float = _SMALL_PANEL,
        columns: int | None = None,
        shape: float = 0.7,
        lowest: float = _LOWEST_PANEL,
        heights: Sequence[float] | None = None,
        share: str = "",
        aligned: bool = True,
    ) -> None:
        self.look = look
        self.width = look.width / em()
        self.columns = columns or _balanced_columns(count, int((self.width - _AXIS_LABELS) / narrowest))
        self.rows = ceil_div(count, self.columns)
        self.panel_width = (self.width - _AXIS_LABELS) / self.columns
        tallest = min(_TALLEST_PANEL, _PAGE_HEIGHT / self.rows)
        height = max(min(shape * self.panel_width, tallest), lowest)
        self._heights = list(heights or [height] * self.rows)
        self._title_lines = [0] * self.rows
        self.figure = PrintFigure(
            figsize=(look.width, (sum(self._heights) + _AXIS_LABELS) * em()), layout="constrained"
        )
        self._grid: Any = self.figure.add_gridspec(self.rows, self.columns, height_ratios=self._heights)
        self.panels: list[Axes]
        if aligned:
            self.panels = self._add_panels(count, share)
        else:
            places = [self._grid[index].subgridspec(1, 1)[0] for index in range(count)]
            self.panels = [self.figure.add_subplot(place) for place in places]

    def title(self, axes: Axes, *lines: str, margin: float = 2.5) -> None:
        """Gives a panel a title, and breaks its `lines` where they would reach into the `margin` of tick labels."""
        room = self.panel_width - margin
        self.formula_title(axes, "\n".join(self.wrap(line, room, "axes.titlesize") for line in lines))

    def formula_title(self, axes: Axes, title: str) -> None:
        """Gives a panel a title in Matplotlib's text, which may hold mathematics."""
        axes.set_title(title)
        row = self.panels.index(axes) // self.columns
        added_lines = max(title.count("\n") + 1 - self._title_lines[row], 0)
        self._title_lines[row] += added_lines
        self.grow(added_lines * _LINE_HEIGHT * _in_ems("axes.titlesize"))

    def label(self, x: str, y: str | None = None) -> None:
        """Labels the axes once for all panels."""
        size = matplotlib.rcParams["axes.labelsize"]
        if self.columns == 1:
            # The vertical axis may have long numbers and a label of two lines.
            self.label_x(self.panels[-1], x, self.panel_width - 4)
        else:
            self.figure.supxlabel(self.wrap(x, self.width - 2, "axes.labelsize"), fontsize=size)
        if y is None:
            return
        if self.rows == 1:
            self.label_y(self.panels[0], y)
        else:
            self.figure.supylabel(self.wrap(y, sum(self._heights), "axes.labelsize"), fontsize=size, ma="center")

    def label_x(self, axes: Axes, text: str, room: float | None = None) -> None:
        """Labels one panel's horizontal axis, within the panel's width or within `room`."""
        axes.set_xlabel(self.wrap(text, room or self.panel_width - 2, "axes.labelsize", most_lines=4))

    def label_y(self, axes: Axes, text: str) -> None:
        """Labels one panel's vertical axis, within the panel's height."""
        height = self._heights[self.panels.index(axes) // self.columns]
        axes.set_ylabel(self.wrap(text, height - 0.5, "axes.labelsize", most_lines=4))

    def legend(
        self, variants: Sequence[str], notes: Mapping[str, str] | None = None, title: str | None = None, **style: Any
    ) -> None:
        """Names the variants above the panels, where that hides no data.

        Args:
            variants: Those to name.
            notes: What follows a variant's name. It is Matplotlib's text, and may hold mathematics.
            title: What the notes mean.
            style: Arguments of `Line2D` that hold for all entries.
        """
        handles = [Line2D([], [], **(self.look.marks(variant) | style)) for variant in variants]
        names = [self.look.names[variant] for variant in variants]
        self.key(handles, names, [(notes or {}).get(variant, "") for variant in variants], title)

    def key(
        self, handles: Sequence[Artist], names: Sequence[str], notes: Sequence[str] = (), title: str | None = None
    ) -> None:
        """Adds a legend of any entries, in as many columns as fit."""
        settings = matplotlib.rcParams
        scale = _in_ems("legend.fontsize")
        handle_width = (settings["legend.handlelength"] + settings["legend.handletextpad"]) * scale
        gap = settings["legend.columnspacing"] * scale
        room = self.width - 2 * scale
        # In a long legend, one long name must not push all entries into a single column.
        name_room = room - handle_width if len(names) <= _SHORT_LEGEND else min(room - handle_width, _NAME_IN_A_LIST)
        labels = [
            self._legend_label(name, note, name_room, room - handle_width)
            for name, note in zip(names, notes or [""] * len(names), strict=True)
        ]
        widths = [self.measure(label, "legend.fontsize") + handle_width + gap for label in labels]
        columns = _columns_that_fit(widths, room + gap)
        heading = self.wrap(title, room, "legend.fontsize") if title else None
        legend = self.figure.legend(handles, labels, loc="outside upper center", ncols=columns, title=heading)
        self.grow(legend.get_window_extent().height / self.figure.dpi / em() + 0.5)

    def colour_bar(self, image: AxesImage, label: str) -> None:
        """Adds one scale of colours for all panels, above them."""
        length = min(self.width - 2 * _AXIS_LABELS, _COLOUR_BAR_LENGTH)
        self.figure.colorbar(
            image,
            ax=self.panels,
            label=literal(label),
            location="top",
            shrink=length / (self.width - _AXIS_LABELS),
            aspect=length / 0.7,
            pad=1 / sum(self._heights),
        )
        self.grow(_AXIS_LABELS + 1)

    def wrap(self, text: str, room: float, size: str, most_lines: int = 3) -> str:
        """Breaks `text` into lines no wider than `room`, and returns it as Matplotlib's text.

        What needs more than `most_lines` loses its middle, as long names tend to differ at one of their ends.
        """
        whole_width = self.measure(literal(text), size)
        if whole_width <= room:
            return literal(text)
        for length in range(int(len(text) * room / whole_width) + 1, 1, -1):
            lines = _break_lines(text, length)
            if len(lines) > most_lines:
                lines = [*lines[: most_lines - 1], "\N{HORIZONTAL ELLIPSIS}" + text[1 - length :]]
            wrapped = "\n".join(literal(line) for line in lines)
            if self.measure(wrapped, size) <= room:
                return wrapped
        return "\N{HORIZONTAL ELLIPSIS}"

    def measure(self, text: str, size: str) -> float:
        """Returns the width of Matplotlib's `text` at the size that the setting `size` names."""
        artist = Text(text=text, fontsize=font_points(size))
        artist.set_figure(self.figure)
        return artist.get_window_extent().width / self.figure.dpi / em()

    def set_row_height(self, row: int, height: float) -> None:
        """Changes a row's height, and the figure's with it."""
        self.grow(height - self._heights[row])
        self._heights[row] = height
        self._grid.set_height_ratios(self._heights)

    def _add_panels(self, count: int, share: str) -> list[Axes]:
        panels = list(self._grid.subplots(sharex="x" in share, sharey="y" in share, squeeze=False).flat)
        for index in range(count, len(panels)):
            panels[index].remove()
            # The panel above an empty place is the lowest of its column.
            panels[index - self.columns].tick_params(labelbottom=True)
        return panels[:count]

    def _legend_label(self, name: str, note: str, name_room: float, room: float) -> str:
        label = self.wrap(name, name_room, "legend.fontsize")
        if not note:
            return label
        on_one_line = f"{label}:  {note}"
        return on_one_line if self.measure(on_one_line, "legend.fontsize") <= room else f"{label}\n{note}"

    def grow(self, height: float) -> None:
        """Makes the figure taller."""
        self.figure.set_figheight(self.figure.get_figheight() + height * em())


def em() -> float:
    """Returns the size of the largest font that labels a figure, in inches."""
    settings = ("axes.labelsize", "xtick.labelsize", "ytick.labelsize")
    return max(font_points(setting) for setting in settings) / POINTS_PER_INCH


def _in_ems(setting: str) -> float:
    return font_points(setting) / POINTS_PER_INCH / em()


def _balanced_columns(count: int, most: int) -> int:
    """Returns the fewest columns that need no more rows than `most` columns do: four items go two by two."""
    rows = ceil_div(count, max(most, 1))
    return ceil_div(count, rows)


def _columns_that_fit(widths: Sequence[float], room: float) -> int:
    """Returns how many columns a legend can have. Matplotlib makes each as wide as its own widest entry."""
    balanced = {_balanced_columns(len(widths), most) for most in range(1, len(widths) + 1)}
    for columns in sorted(balanced, reverse=True):
        if sum(column.max() for column in np.array_split(widths, columns)) <= room:
            return columns
    return 1


def _break_lines(text: str, length: int) -> list[str]:
    """Breaks between words where it can. Unlike `textwrap`, it takes an underscore for the end of a word."""
    lines = [""]
    for word in _BREAK.split(text):
        for start in range(0, len(word), length):
            piece = word[start : start + length]
            if len((lines[-1] + piece).rstrip()) > length:
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines if line.strip()]
