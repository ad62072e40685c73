"""Figures of studies that vary a design at one compute, after the paper's Table 4 and Figures 6 and 7."""

import matplotlib.ticker
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from analysis.compare.findings import Findings
from analysis.report.figures.style import Palette, one_panel, panels, plain
from attnres_jax.records import GRID_SIZE


def _kind(findings: Findings) -> str | None:
    return (findings.source.study or {}).get("report")


def ablation(findings: Findings, palette: Palette) -> Figure | None:
    gaps = {name: one.gaps for name, one in findings.comparisons.items() if len(one.gaps)}
    if _kind(findings) != "ablation" or not gaps:
        return None
    rows = [(name, size, gap) for name, frame in gaps.items() for size, gap in frame.iterrows()]
    figure, axes = one_panel(1.0 + 0.3 * len(rows))
    axes.axvline(0, color=palette.colour(findings.baseline or ""), linewidth=1)
    for position, (name, _, gap) in enumerate(rows):
        axes.errorbar(gap.value, position, xerr=np.nan_to_num(gap.high - gap.value), **palette.marks(name))
    labels = [plain(name if len(rows) == len(gaps) else f"{name}, {size}") for name, size, _ in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel=f"Loss minus {plain(findings.baseline)}'s (nats)", ylim=(len(rows) - 0.4, -0.6))
    return figure


def block_size(findings: Findings, palette: Palette) -> Figure | None:
    runs = findings.selection.runs
    if _kind(findings) != "block_size" or runs.sublayers_per_block.isna().all():
        return None
    sizes = list(runs.groupby("size", sort=False))
    figure, all_axes = panels(len(sizes))
    for axes, (size, cell) in zip(all_axes, sizes, strict=True):
        blocked = cell.dropna(subset="sublayers_per_block").sort_values("sublayers_per_block")
        means = blocked.groupby("variant", sort=False)[["sublayers_per_block", "loss"]].mean()
        axes.plot(means.sublayers_per_block, means.loss, color="grey", linewidth=1)
        for variant, mean in means.iterrows():
            seeds = blocked[blocked.variant == variant]
            axes.plot(seeds.sublayers_per_block, seeds.loss, ".", color=palette.colour(variant), alpha=0.4)
            axes.plot(mean.sublayers_per_block, mean.loss, markersize=7, **palette.marks(variant))
        for variant, loss in cell[cell.sublayers_per_block.isna()].groupby("variant").loss.mean().items():
            axes.axhline(loss, linestyle="--", color=palette.colour(variant))
        axes.set_xscale("log", base=2)
        axes.set_xticks(means.sublayers_per_block, [f"{s:g}" for s in means.sublayers_per_block])
        axes.xaxis.set_minor_locator(matplotlib.ticker.NullLocator())
        axes.set(title=plain(size), xlabel="Sublayers per block, S (1 is Full)", ylabel="Validation loss")
    palette.legend(figure, findings.variants)
    return figure


def architecture_grid(findings: Findings, palette: Palette) -> Figure | None:
    runs = findings.selection.runs
    if _kind(findings) != "grid":
        return None
    places = findings.source.frame["size"].str.extract(GRID_SIZE).astype(float)
    columns, rows = places[0], places[1]
    runs = runs.assign(column=columns, line=rows)
    variants = [name for name in findings.variants if name in set(runs.variant)]
    figure, all_axes = panels(len(variants), columns=2)
    figure.set_size_inches(4.6 * min(len(variants), 2) + 0.8, 3.9 * -(-len(variants) // 2))
    low, high = runs.loss.min(), runs.loss.max()
    for axes, variant in zip(all_axes, variants, strict=True):
        table = runs[runs.variant == variant].pivot_table("loss", "line", "column")
        table = table.reindex(index=sorted(set(rows)), columns=sorted(set(columns)))
        image = axes.imshow(table, origin="lower", cmap="cividis", vmin=low, vmax=high, aspect="auto")
        for (y, x), loss in np.ndenumerate(table.to_numpy()):
            if np.isfinite(loss):
                ink = "white" if loss < (low + high) / 2 else "black"
                axes.text(x, y, f"{loss:.3f}", ha="center", va="center", color=ink, fontsize="small")
        y, x = np.unravel_index(np.nanargmin(table.to_numpy()), table.shape)
        axes.add_patch(Rectangle((x - 0.47, y - 0.47), 0.94, 0.94, fill=False, color="white", linewidth=2))
        axes.set_xticks(range(table.shape[1]), [f"{value:g}" for value in table.columns])
        axes.set_yticks(range(table.shape[0]), [f"{value:g}" for value in table.index])
        axes.set(xlabel="Width / blocks", ylabel="Heads / blocks")
        axes.set_title(plain(variant), color=palette.colour(variant), fontweight="bold")
        axes.grid(False)
    figure.colorbar(image, ax=all_axes, label="Validation loss")
    return figure
