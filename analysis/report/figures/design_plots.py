"""Figures of studies that vary a design at one compute, after the paper's Figures 6 and 7."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from analysis.compare.findings import Findings
from analysis.report.figures.intervals import MOST_OVERLAID
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.figures.style import Look, font_points, small_marker, thin_line
from analysis.report.labels import printable
from analysis.report.views import report_kind
from attnres_jax.records.study import GRID_SIZE

_BLOCK_SIZE = "sublayers_per_block"
# In ems: the width of a loss with three decimals in small type, with a margin; a line's height; a tick label's width.
_CELL_WIDTH = 3.1
_CELL_HEIGHT = 1.3
_TICK_WIDTH = 2.2


def block_size(findings: Findings, look: Look) -> Figure | None:
    """Draws the loss against the block size, a panel for each model size. It is None for other kinds of study."""
    runs = findings.selection.runs
    if report_kind(findings) != "block_size" or _BLOCK_SIZE not in runs or runs[_BLOCK_SIZE].isna().all():
        return None
    sizes = list(runs.groupby("size", sort=False))[-MOST_SHOWN:]
    sheet = Sheet(look, len(sizes), narrowest=17, shape=0.6)
    for axes, (size, of_size) in zip(sheet.panels, sizes, strict=True):
        _draw_block_sizes(axes, of_size, look)
        sheet.title(axes, printable(size))
    sheet.label("Sublayers per block, S (1 is Full)", f"Validation loss ({findings.source.loss_unit})")
    sheet.legend(findings.variants[:MOST_SHOWN])
    return sheet.figure


def architecture_grid(findings: Findings, look: Look) -> Figure | None:
    """Draws the loss by the model's shape, a panel for each variant. It is None for other kinds of study."""
    if report_kind(findings) != "grid":
        return None
    runs = findings.selection.runs
    # A shape whose runs all diverged keeps its empty cell.
    planned = _shapes(findings.source.frame)
    runs = runs[["variant", "loss"]].join(_shapes(runs))
    widths = sorted(set(planned.width))
    heads = sorted(set(planned.heads))
    variants = [variant for variant in findings.variants if variant in set(runs.variant)][:MOST_SHOWN]
    # Many panels are too small for the losses to be written in, and need room only for their tick labels.
    cell_width = _CELL_WIDTH if len(variants) <= MOST_OVERLAID else _TICK_WIDTH
    narrowest = max(cell_width * len(widths), 11)
    sheet = Sheet(look, len(variants), narrowest=narrowest, lowest=_CELL_HEIGHT * len(heads), shape=0.55, share="xy")
    has_room = sheet.panel_width >= _CELL_WIDTH * len(widths)
    for axes, variant in zip(sheet.panels, variants, strict=True):
        losses = runs[runs.variant == variant].pivot_table("loss", "heads", "width")
        losses = losses.reindex(index=heads, columns=widths)
        image = _draw_grid(axes, losses, runs.loss.min(), runs.loss.max(), with_numbers=has_room)
        sheet.title(axes, look.names[variant], margin=1)
    sheet.label("Width / blocks", "Heads / blocks")
    sheet.colour_bar(image, f"Validation loss ({findings.source.loss_unit})")
    return sheet.figure


def _draw_block_sizes(axes: Axes, runs: pd.DataFrame, look: Look) -> None:
    runs = runs.astype({_BLOCK_SIZE: float})
    with_blocks = runs.dropna(subset=_BLOCK_SIZE).sort_values(_BLOCK_SIZE)
    means = with_blocks.groupby("variant", sort=False)[[_BLOCK_SIZE, "loss"]].mean()
    axes.plot(means[_BLOCK_SIZE], means.loss, color="grey", linewidth=thin_line())
    for variant, mean in means.iterrows():
        seeds = with_blocks[with_blocks.variant == variant]
        axes.plot(seeds[_BLOCK_SIZE], seeds.loss, ".", color=look.colour(variant), alpha=0.45, markeredgewidth=0)
        axes.plot(mean[_BLOCK_SIZE], mean.loss, markersize=2 * small_marker(), **look.marks(variant))
    without_blocks = runs[runs[_BLOCK_SIZE].isna()]
    for variant, loss in without_blocks.groupby("variant").loss.mean().items():
        axes.axhline(loss, linestyle="--", color=look.colour(variant))
    axes.set_xscale("log", base=2)
    if len(means):
        axes.set_xlim(means[_BLOCK_SIZE].min() / 1.3, means[_BLOCK_SIZE].max() * 1.3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _shapes(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns each run's width and heads per block, which the name of its size gives."""
    return runs["size"].str.extract(GRID_SIZE).astype(float).set_axis(["width", "heads"], axis="columns")


def _draw_grid(axes: Axes, losses: pd.DataFrame, least: float, most: float, with_numbers: bool) -> AxesImage:
    values = losses.to_numpy()
    image = axes.imshow(values, origin="lower", cmap="cividis", vmin=least, vmax=most, aspect="auto")

    def contrasting(loss: float) -> str:
        return "white" if loss < (least + most) / 2 else "black"

    size = 0.85 * font_points("xtick.labelsize")
    for (row, column), loss in np.ndenumerate(values):
        if with_numbers and np.isfinite(loss):
            axes.text(
                column,
                row,
                f"{loss:.3f}",
                ha="center",
                va="center",
                color=contrasting(loss),
                size=size,
                in_layout=False,
            )
    best_row, best_column = np.unravel_index(np.nanargmin(values), values.shape)
    corner = (float(best_column) - 0.47, float(best_row) - 0.45)
    axes.add_patch(Rectangle(corner, 0.94, 0.9, fill=False, color=contrasting(np.nanmin(values))))
    axes.set_xticks(range(len(losses.columns)), [f"{width:g}" for width in losses.columns])
    axes.set_yticks(range(len(losses.index)), [f"{heads:g}" for heads in losses.index])
    axes.grid(False)
    return image
