"""Figures of `attnres inspect` and `attnres collapse`, drawn from their JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from analysis.report.figures import ticks
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.figures.style import Look, ink, literal, marks_by_place, print_style, small_marker
from analysis.report.labels import printable
from analysis.report.views import PAGE_WIDTH

# What `attnres inspect` found in one run. Its typed form needs JAX, which the analysis never loads.
type Inspection = Mapping[str, Any]

OF_RUNS = ("depth_weights", "mixing_matrix", "hidden_state", "dropped_sublayers", "collapse_by_depth")
_SOURCE_AXIS = "Source (0 is the embedding)"
_HEAT_MAP_WIDTH = 16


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


def of_runs(
    runs: Sequence[Inspection],
    *,
    width: float = PAGE_WIDTH,
    names: Mapping[str, str] | None = None,
    colours: Mapping[str, str] | None = None,
) -> dict[str, Figure]:
    """Draws those of `OF_RUNS` that the runs' schemes allow.

    Args:
        runs: The entries of `runs` in `inspection.json`.
        width: The width of each figure in inches.
        names: What to call variants.
        colours: Matplotlib colours for variants.
    """
    look = Look(_variants(runs), width, names, colours)
    with_weights = [run for run in runs if run.get("depth_weights")]
    with_matrix = [run for run in runs if run.get("mixing")]
    figures = {}
    with print_style():
        if with_weights:
            figures["depth_weights"] = _depth_weights(with_weights[:MOST_SHOWN], look)
        if with_matrix:
            figures["mixing_matrix"] = _mixing_matrices(with_matrix[:MOST_SHOWN], look)
        figures["hidden_state"] = _hidden_state(runs, look)
        figures["dropped_sublayers"] = _dropped_sublayers(runs, look)
        figures["collapse_by_depth"] = _collapse_by_depth(runs, look)
    return figures


def _depth_weights(runs: Sequence[Inspection], look: Look) -> Figure:
    """After the paper's Figure 8. A run's two panels stand side by side."""
    pairs_in_a_row = 2 if len(runs) > 1 and look.width > 6 else 1
    sheet = Sheet(look, 2 * len(runs), columns=2 * pairs_in_a_row, shape=0.8)
    panels = iter(sheet.panels)
    for run in runs:
        for key, place in (("pre_attention", "before attention"), ("pre_mlp", "before the MLP")):
            axes = next(panels)
            image = _heat_map(axes, run["depth_weights"][key], first_row=1, vmin=0, vmax=1)
            sheet.title(axes, *_title(run, runs, look), place)
    sheet.label(_SOURCE_AXIS, "Transformer block")
    sheet.colour_bar(image, "Mean weight")
    return sheet.figure


def _mixing_matrices(runs: Sequence[Inspection], look: Look) -> Figure:
    """After the paper's Figure 9. Each has its own scale, as only some schemes' weights sum to one."""
    sheet = Sheet(look, len(runs), narrowest=_HEAT_MAP_WIDTH if len(runs) <= 3 else 12.5, shape=0.65)
    for axes, run in zip(sheet.panels, runs, strict=True):
        matrix = np.array(run["mixing"]["matrix"])
        image = _heat_map(axes, matrix, first_row=0, vmin=min(matrix.min(), 0))
        sheet.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 0.88)))
        sheet.title(
            axes, *_title(run, runs, look), f"semiseparable rank {run['mixing']['semiseparable_rank']}", margin=1.5
        )
    sheet.label(_SOURCE_AXIS, "Site")
    return sheet.figure


def _hidden_state(runs: Sequence[Inspection], look: Look) -> Figure:
    sheet = Sheet(look, shape=0.45)
    (axes,) = sheet.panels
    for run in runs:
        sublayers = range(1, len(run["hidden_rms"]) + 1)
        axes.plot(sublayers, run["median_hidden_rms"], markersize=small_marker(), **look.marks(run["variant"]))
        axes.plot(sublayers, run["hidden_rms"], linestyle=":", color=look.colour(run["variant"]))
    axes.set_yscale("log")
    ticks.plain_numbers(axes.yaxis)
    ticks.whole_numbers(axes.xaxis)
    sheet.label("Sublayer", "RMS of the hidden state")
    sheet.legend(_variants(runs)[:MOST_SHOWN], title="The median token (solid) and all tokens (dotted)")
    return sheet.figure


def _dropped_sublayers(runs: Sequence[Inspection], look: Look) -> Figure:
    sheet = Sheet(look, 2, shape=0.8, share="y")
    for first, title in enumerate(("Without one attention", "Without one MLP")):
        axes = sheet.panels[first]
        for run in runs:
            rise = np.array(run["loss_without_sublayer"][first::2], float) - run["loss"]
            axes.plot(range(1, len(rise) + 1), rise, **look.marks(run["variant"]))
        ticks.whole_numbers(axes.xaxis)
        sheet.title(axes, title)
    sheet.label("Transformer block", "Rise in loss (nats)")
    sheet.legend(_variants(runs)[:MOST_SHOWN])
    return sheet.figure


def _collapse_by_depth(runs: Sequence[Inspection], look: Look) -> Figure:
    sheet = measure_panels(look, "Site")
    for axes, key in zip(sheet.panels, MEASURES, strict=True):
        for run in runs:
            initial = np.array(run["collapse"]["initial"][key], float)
            trained = np.array(run["collapse"]["trained"][key], float)
            axes.plot(initial, linestyle=":", color=look.colour(run["variant"]))
            axes.plot(trained, markersize=small_marker(), **look.marks(run["variant"]))
            if without_skips := run["collapse"].get("without_skips"):
                axes.plot(np.array(without_skips[key], float), linestyle="--", color=look.colour(run["variant"]))
    dashed = "; trained, with the skips removed (dashed)" * any(run["collapse"].get("without_skips") for run in runs)
    sheet.legend(_variants(runs)[:MOST_SHOWN], title=f"Trained (solid) and at initialisation (dotted){dashed}")
    return sheet.figure


def _variants(runs: Sequence[Inspection]) -> list[str]:
    return list(dict.fromkeys(run["variant"] for run in runs))


def _title(run: Inspection, runs: Sequence[Inspection], look: Look) -> list[str]:
    """Names the run's variant, and its size and seed unless all runs share them."""
    details = []
    if any(other["size"] != run["size"] for other in runs):
        details.append(printable(run["size"]))
    if any(other["seed"] != run["seed"] for other in runs):
        details.append(f"seed {run['seed']}")
    name = look.names[run["variant"]]
    return [name, ", ".join(details)] if details else [name]


def _heat_map(axes: Axes, values: Any, first_row: int, **limits: float) -> AxesImage:
    """Draws a matrix with its zeros left blank: they stand for sources that do not exist yet."""
    rows, columns = np.shape(values)
    axes.grid(False)
    ticks.whole_numbers(axes.xaxis)
    ticks.whole_numbers(axes.yaxis)
    extent = (-0.5, columns - 0.5, rows + first_row - 0.5, first_row - 0.5)
    options: dict[str, Any] = {"cmap": "cividis", "aspect": "auto", "interpolation": "none", **limits}
    return axes.imshow(np.ma.masked_equal(values, 0), extent=extent, **options)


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
