"""Figures of `attnres inspect` and `attnres collapse`, from their JSON."""

from typing import Any

import matplotlib.ticker
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.report.figures.style import Palette, panels, plain
from attnres_jax.records import Record

OF_RUNS = ("depth_weights", "mixing_matrix", "dropped_sublayers", "collapse_by_depth")
_MEASURES = {
    "relative_residual": "Relative residual",
    "mean_cosine": "Mean cosine between tokens",
    "singular_ratio": r"$\sigma_2 / \sigma_1$",
    "exponent": r"$\log r_{l+1} / \log r_l$",
}


def of_runs(runs: list[Record]) -> dict[str, Figure]:
    variants = list(dict.fromkeys(run["variant"] for run in runs))
    palette = Palette(variants, "prenorm")
    figures = {}
    if weighted := [run for run in runs if run["depth_weights"]]:
        figures["depth_weights"] = _depth_weights(weighted)
    if linear := [run for run in runs if run["mixing"]]:
        figures["mixing_matrix"] = _mixing_matrices(linear)

    figure, pair = panels(2)
    for first, (axes, title) in enumerate(zip(pair, ("Without one attention", "Without one MLP"), strict=True)):
        for run in runs:
            rise = np.array(run["loss_without_sublayer"][first::2]) - run["loss"]
            axes.plot(range(1, len(rise) + 1), rise, **palette.marks(run["variant"]))
        _label(axes, title, "Transformer block")
    pair[0].set_ylabel("Rise in loss (nats)")
    palette.legend(figure, variants)
    figures["dropped_sublayers"] = figure

    figure, all_axes = panels(len(_MEASURES), columns=2)
    for axes, (key, title) in zip(all_axes, _MEASURES.items(), strict=True):
        for run in runs:
            axes.plot(_numbers(run["collapse"]["initial"][key]), ":", color=palette.colour(run["variant"]))
            axes.plot(_numbers(run["collapse"]["trained"][key]), markersize=3.5, **palette.marks(run["variant"]))
        _label(axes, title, "Site")
    figure.suptitle("Trained (solid) and at initialisation (dotted)", fontsize="medium")
    palette.legend(figure, variants)
    return figures | {"collapse_by_depth": figure}


def of_collapse(found: Record) -> dict[str, Figure]:
    modes = {mode: {key: found[key][mode] for key in _MEASURES} for mode in found["relative_residual"]}
    figure, pair = panels(2)
    for axes, key, title in zip(
        pair, ("relative_residual", "norm"), ("Relative residual", "Norm, relative to the output"), strict=True
    ):
        axes.semilogy(found["paths"][key], "o-", color="#222222")
        _label(axes, title, "Path length (heads on the path)")
    return {
        "collapse_modes": _measures(modes, "log"),
        "collapse_schemes": _measures(found["schemes"], "linear"),
        "cosine_maps": _cosine_maps(found["cosine_maps"]),
        "path_lengths": figure,
    }


def _numbers(values: list[float | None]) -> np.ndarray:
    return np.array(values, float)


def _label(axes: Axes, title: str, x: str, y: str = "") -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(8, integer=True))


def _name(run: Record) -> str:
    return plain(f"{run['size']} {run['variant']} seed {run['seed']}")


def _heat(axes: Axes, values: Any, first_row: int, **options: Any) -> Any:
    rows, columns = np.shape(values)
    axes.grid(False)
    axes.yaxis.set_major_locator(matplotlib.ticker.MaxNLocator(8, integer=True))
    extent = (-0.5, columns - 0.5, rows + first_row - 0.5, first_row - 0.5)
    return axes.imshow(np.ma.masked_equal(values, 0), aspect="auto", extent=extent, **options)


def _depth_weights(runs: list[Record]) -> Figure:
    figure, all_axes = panels(2 * len(runs), columns=2)
    for run, *pair in zip(runs, all_axes[::2], all_axes[1::2], strict=True):
        for axes, key, title in zip(
            pair, ("pre_attention", "pre_mlp"), ("before attention", "before the MLP"), strict=True
        ):
            image = _heat(axes, run["depth_weights"][key], 1, cmap="cividis", vmin=0, vmax=1)
            _label(axes, f"{_name(run)}\n{title}", "Source (0 is the embedding)", "Transformer block")
    figure.colorbar(image, ax=all_axes, label="Mean weight")
    return figure


def _mixing_matrices(runs: list[Record]) -> Figure:
    figure, all_axes = panels(len(runs))
    for axes, run in zip(all_axes, runs, strict=True):
        matrix = np.array(run["mixing"]["matrix"])
        figure.colorbar(_heat(axes, matrix, 0, cmap="cividis", vmin=min(matrix.min(), 0)), ax=axes)
        title = f"{_name(run)}\nsemiseparable rank {run['mixing']['semiseparable_rank']}"
        _label(axes, title, "Source (0 is the embedding)", "Site")
    return figure


def _measures(groups: dict[str, Record], scale: str) -> Figure:
    palette = Palette(list(groups), next(iter(groups)))
    figure, all_axes = panels(len(_MEASURES), columns=2)
    for axes, (key, title) in zip(all_axes, _MEASURES.items(), strict=True):
        for name, measured in groups.items():
            axes.plot(_numbers(measured[key]), markersize=3.5, **palette.marks(name))
        _label(axes, title, "Layer")
        axes.set_yscale(scale if key in ("relative_residual", "singular_ratio") else "linear")
    palette.legend(figure, list(groups), columns=3)
    return figure


def _cosine_maps(maps: dict[str, dict[str, Any]]) -> Figure:
    layers = list(next(iter(maps.values())))
    figure = Figure(figsize=(1.4 * len(maps) + 1.2, 1.4 * len(layers) + 0.3), layout="constrained")
    grid = figure.subplots(len(layers), len(maps), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, (mode, by_layer) in zip(grid.T, maps.items(), strict=True):
        column[0].set_title(mode)
        for axes, cosines in zip(column, by_layer.values(), strict=True):
            image = axes.imshow(cosines, cmap="RdBu_r", vmin=-1, vmax=1)
    for axes, layer in zip(grid[:, 0], layers, strict=True):
        axes.set_ylabel(f"Layer {layer}")
    figure.colorbar(image, ax=grid, label="Cosine between tokens")
    return figure
