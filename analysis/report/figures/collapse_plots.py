"""Figures of `attnres collapse`, drawn from its JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from analysis.report.figures import ticks
from analysis.report.figures.look import Look, ink, marks_by_place
from analysis.report.figures.sheet import Sheet
from analysis.report.figures.style import literal, print_style, small_marker
from analysis.report.views import PAGE_WIDTH

# A list with an entry per layer, for each key of `MEASURES`.
type Measures = Mapping[str, list[float | None]]

MEASURES = {
    "relative_residual": "Relative residual $r$",
    "mean_cosine": "Mean cosine",
    "singular_ratio": r"$\sigma_2 / \sigma_1$",
    "exponent": r"$\log r_{l+1} / \log r_l$",
}
_SPAN_DECADES = ("relative_residual", "singular_ratio")
_MODE_NAMES = {
    "san": "Attention alone",
    "mlp": "With MLPs",
    "norm": "With norms",
    "skip": "With skips",
    "full": "With all three",
}
_RANDOM_QUERIES = ", random queries"


def of_collapse(
    found: Mapping[str, Any],
    *,
    width: float = PAGE_WIDTH,
    names: Mapping[str, str] | None = None,
    colours: Mapping[str, str] | None = None,
) -> dict[str, Figure]:
    """Draws the rank-collapse experiment.

    Args:
        found: The content of `collapse.json`.
        width: The width of each figure in inches.
        names: What to call the residual schemes.
        colours: Matplotlib colours for the residual schemes.
    """
    look = Look(list(found["schemes"]), width, names, colours)
    modes = {mode: {key: found[key][mode] for key in MEASURES} for mode in found["relative_residual"]}
    with print_style():
        return {
            "collapse_modes": _modes(modes, look),
            "collapse_schemes": _schemes(found["schemes"], look),
            "cosine_maps": _cosine_maps(found["cosine_maps"], look),
            "path_lengths": _path_lengths(found["paths"], look),
        }


def measure_panels(look: Look, x_label: str) -> Sheet:
    """Returns a sheet with a titled panel for each of `MEASURES`."""
    sheet = Sheet(look, len(MEASURES), shape=0.8, share="x")
    for axes, title in zip(sheet.panels, MEASURES.values(), strict=True):
        sheet.formula_title(axes, title)
        ticks.whole_numbers(axes.xaxis)
    sheet.label(x_label)
    return sheet


def _modes(modes: Mapping[str, Measures], look: Look) -> Figure:
    sheet = measure_panels(look, "Layer")
    handles = [_draw_measures(sheet, measures, marks_by_place(place)) for place, measures in enumerate(modes.values())]
    for axes, key in zip(sheet.panels, MEASURES, strict=True):
        if key in _SPAN_DECADES:
            axes.set_yscale("log")
            ticks.powers_of_ten(axes.yaxis)
    sheet.key(handles, [_MODE_NAMES.get(mode, mode) for mode in modes])
    return sheet.figure


def _schemes(schemes: Mapping[str, Measures], look: Look) -> Figure:
    sheet = measure_panels(look, "Layer")
    handles = []
    labels = []
    for name, measures in schemes.items():
        scheme = name.removesuffix(_RANDOM_QUERIES)
        style = look.marks(scheme)
        label = look.names[scheme]
        if name != scheme:
            style |= {"linestyle": "--", "fillstyle": "none", "markeredgewidth": 0.6}
            label += _RANDOM_QUERIES
        handles.append(_draw_measures(sheet, measures, style))
        labels.append(label)
    sheet.key(handles, labels)
    return sheet.figure


def _draw_measures(sheet: Sheet, measures: Measures, style: Mapping[str, Any]) -> Line2D:
    """Draws a line in each panel, and returns one of them for the legend."""
    for axes, key in zip(sheet.panels, MEASURES, strict=True):
        (line,) = axes.plot(np.array(measures[key], float), markersize=small_marker(), **style)
    return line


def _cosine_maps(maps: Mapping[str, Mapping[str, Any]], look: Look) -> Figure:
    layers = list(next(iter(maps.values())))
    sheet = Sheet(look, len(layers) * len(maps), columns=len(maps), shape=1)
    panels = iter(sheet.panels)
    for layer in layers:
        for mode, by_layer in maps.items():
            axes = next(panels)
            image = axes.imshow(by_layer[layer], cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto", interpolation="none")
            axes.set(xticks=[], yticks=[])
            if layer == layers[0]:
                sheet.title(axes, _MODE_NAMES.get(mode, mode), margin=0.2)
    for axes, layer in zip(sheet.panels[:: len(maps)], layers, strict=True):
        axes.set_ylabel(literal(f"Layer {layer}"))
    sheet.colour_bar(image, "Cosine between tokens")
    return sheet.figure


def _path_lengths(paths: Mapping[str, Any], look: Look) -> Figure:
    titles = {"relative_residual": "Relative residual", "norm": "Norm over the output's"}
    sheet = Sheet(look, len(titles), shape=0.8)
    for axes, (key, title) in zip(sheet.panels, titles.items(), strict=True):
        axes.semilogy(np.array(paths[key], float), marker="o", color=ink())
        ticks.whole_numbers(axes.xaxis)
        ticks.powers_of_ten(axes.yaxis)
        sheet.title(axes, title)
    sheet.label("Path length (heads on the path)")
    return sheet.figure
