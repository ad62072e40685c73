"""Matplotlib's settings for print, which give way to the user's own, and a figure that keeps them."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from analysis.report.labels import escape_latex

POINTS_PER_INCH = 72

# None of these is a switch, as a switch that the user has set to its default cannot be told from one left alone.
_FOR_PRINT = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "axes.titlepad": 4,
    "axes.linewidth": 0.6,
    "legend.edgecolor": "none",
    "legend.columnspacing": 1.4,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.35,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "xtick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "xtick.minor.size": 1.4,
    "xtick.minor.width": 0.4,
    "ytick.major.size": 2.5,
    "ytick.major.width": 0.6,
    "ytick.minor.size": 1.4,
    "ytick.minor.width": 0.4,
}
# Publishers refuse Type 3 fonts, which are Matplotlib's default.
_TRUETYPE: dict[Any, Any] = {"pdf.fonttype": 42, "ps.fonttype": 42}
# Matplotlib reads these again whenever it draws: it makes ticks and looks up fonts late.
_READ_WHILE_DRAWING = ("font.", "mathtext.", "text.", "axes.", "xtick.", "ytick.", "grid.", "lines.", "legend.")


@contextlib.contextmanager
def print_style() -> Iterator[None]:
    """Applies our settings where the user's `rcParams` still hold Matplotlib's defaults."""
    current: Any = matplotlib.rcParams
    defaults: Any = matplotlib.rcParamsDefault
    ours: dict[Any, Any] = {key: value for key, value in _FOR_PRINT.items() if current[key] == defaults[key]}
    with matplotlib.rc_context(ours), ignoring_missing_glyphs():
        yield


@contextlib.contextmanager
def ignoring_missing_glyphs() -> Iterator[None]:
    """Silences Matplotlib's warning for each letter that the font lacks. The tables still show such a name."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class PrintFigure(Figure):
    """A figure that is always drawn with the settings it was made with, and is saved with TrueType fonts."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        current: Any = matplotlib.rcParams
        self._settings = {key: current[key] for key in current if key.startswith(_READ_WHILE_DRAWING)}

    def draw(self, renderer: RendererBase) -> None:
        """Draws the figure under its own settings."""
        with matplotlib.rc_context(self._settings):
            super().draw(renderer)

    def savefig(self, fname: Any, **options: Any) -> None:
        """Saves the figure as `Figure.savefig` does."""
        # A PDF of many pages embeds its fonts when it is closed, and they must be of the type that its pages used.
        fonts = {} if isinstance(fname, PdfPages) else _TRUETYPE
        with matplotlib.rc_context(self._settings | fonts):
            super().savefig(fname, **options)


def font_points(setting: Any) -> float:
    """Returns the size in points that a setting such as `legend.fontsize` stands for."""
    return FontProperties(size=matplotlib.rcParams[setting]).get_size_in_points()


def literal(text: str) -> str:
    """Returns a string that Matplotlib draws as `text`, rather than as mathematics or LaTeX."""
    if matplotlib.rcParams["text.usetex"]:
        return escape_latex(text)
    if matplotlib.rcParams["text.parse_math"]:
        return text.replace("$", r"\$")
    return text


def small_marker() -> float:
    """Returns the size of the markers on a crowded line."""
    return 0.65 * matplotlib.rcParams["lines.markersize"]


def thin_line() -> float:
    """Returns the width of error bars, and of lines that only guide the eye."""
    return 0.65 * matplotlib.rcParams["lines.linewidth"]
