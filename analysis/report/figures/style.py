"""How figures look: what the user chooses, and Matplotlib's settings for print, which give way to the user's own."""

import colorsys
import contextlib
import copy
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import matplotlib
import matplotlib.colors
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from analysis.report.labels import DisplayNames, check_variants, escape_latex
from analysis.report.views import PAGE_WIDTH, check_width
from analysis.sources.names import BASELINES
from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.base.errors import UserError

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


# For the built-in schemes after PreNorm, in the catalogue's order. The first six are Okabe and Ito's, which
# colour-blind readers can tell apart. Markers tell variants apart in grey too.
_SCHEME_COLOURS = (
    *("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#332288", "#999933", "#44AA99"),
    *("#AA4499", "#117733", "#8C564B", "#777777", "#CC6677", "#6699CC", "#997700", "#EE3377", "#004488", "#661100"),
)
_MARKERS = "sD^vPX<>*ph"
_GOLDEN_TURN = 0.618034
# Two arcs of the colour wheel, which leave out Block's orange and Full's blue: most figures have those.
_FREE_HUES = (0.16, 0.66)
_ARC = 0.3
# Yellows and greens that are brighter than this are hard to see on white.
_BRIGHTEST = 0.52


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


class Look:
    """The width of a set of figures, and how each variant appears in them.

    A variant's colour and marker follow from its name alone, so that it looks the same in every report.
    """

    def __init__(
        self,
        variants: Collection[str],
        width: float = PAGE_WIDTH,
        names: Mapping[str, str] | None = None,
        colours: Mapping[str, str] | None = None,
    ) -> None:
        check_width(width)
        self.width = width
        self.names = DisplayNames(variants, names)
        self._colours = dict(colours or {})
        check_variants("--colour", self._colours, variants)
        for variant, colour in self._colours.items():
            if not matplotlib.colors.is_color_like(colour):
                raise UserError(f"--colour: '{colour}' for {variant} is no colour. Give one such as teal or #0072B2.")

    def at_width(self, width: float) -> "Look":
        """Returns the same look for figures of another width."""
        other = copy.copy(self)
        other.width = width
        return other

    def marks(self, variant: str) -> dict[str, Any]:
        """Returns the variant's colour and marker, as arguments for `Axes.plot`."""
        place = _place_in_catalogue(variant)
        marks = _marks_from_name(variant) if place is None else marks_by_place(place)
        if variant in self._colours:
            marks["color"] = self._colours[variant]
        return marks

    def colour(self, variant: str) -> Any:
        """Returns the colour that the user chose for the variant, or else its own."""
        return self.marks(variant)["color"]


def marks_by_place(place: int) -> dict[str, Any]:
    """Returns the colour and marker for a place in a fixed list. The user's `axes.prop_cycle` comes before ours."""
    colours = [ink(), *_SCHEME_COLOURS]
    users_colours = _users_colour_cycle()
    colours[: len(users_colours)] = users_colours
    marker = _MARKERS[(place - 1) % len(_MARKERS)] if place else "o"
    return {"color": colours[place % len(colours)], "marker": marker}


def ink() -> str:
    """Returns the colour of text, which is black unless the user's style has a dark background."""
    return matplotlib.rcParams["text.color"]


def _place_in_catalogue(variant: str) -> int | None:
    if variant in BASELINES:
        return 0
    if variant in BUILT_IN_SCHEMES:
        return list(BUILT_IN_SCHEMES).index(variant)
    return None


def _users_colour_cycle() -> list[Any]:
    cycle = matplotlib.rcParams["axes.prop_cycle"]
    if cycle == matplotlib.rcParamsDefault["axes.prop_cycle"]:
        return []
    return cycle.by_key().get("color", [])


def _marks_from_name(variant: str) -> dict[str, Any]:
    # Names that differ only in their last character, such as `gate_a` and `gate_b`, get neighbouring numbers, and
    # steps of the golden ratio keep the hues of those far apart.
    number = zlib.crc32(variant[:-1].encode()) + sum(variant[-1:].encode())
    arc, along = divmod(number * _GOLDEN_TURN % 1 * len(_FREE_HUES), 1)
    hue = _FREE_HUES[int(arc)] + along * _ARC
    lightness = 0.33 if number % 2 else 0.47
    rgb = colorsys.hls_to_rgb(hue, lightness, 0.65)
    brightness, _, _ = colorsys.rgb_to_yiq(*rgb)
    dimming = min(1, _BRIGHTEST / brightness)
    colour = matplotlib.colors.to_hex((dimming * rgb[0], dimming * rgb[1], dimming * rgb[2]))
    return {"color": colour, "marker": _MARKERS[number % len(_MARKERS)]}
