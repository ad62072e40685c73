"""Figures of how the runs were trained. Each function returns None when the data do not allow its figure."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.report.figures import ticks
from analysis.report.figures.look import Look
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.figures.style import small_marker, thin_line
from analysis.report.labels import printable
from analysis.sources.names import count_label

_CURVE_POINTS = 400
# In ems. Each panel has its own tick labels.
_PANEL_WIDTH = 12.5
_DYNAMICS = {
    "hidden_rms": "Hidden state (RMS)",
    "output_rms": "Output (RMS)",
    "sublayer_grad_norm": "Gradient norm",
    "depth_entropy": "Depth entropy (nats)",
}


def training_curves(findings: Findings, look: Look) -> Figure | None:
    """Draws each run's training loss, a panel for each size."""
    curves = _of_shown_variants(findings, findings.source.curves)
    if curves.empty:
        return None
    curves = curves[curves["size"].isin(findings.selection.runs["size"])].dropna(subset="loss")
    sizes = list(curves.groupby("size", sort=False))[-MOST_SHOWN:]
    if not sizes:
        return None
    sheet = Sheet(look, len(sizes), narrowest=_PANEL_WIDTH)
    for axes, (size, of_size) in zip(sheet.panels, sizes, strict=True):
        for (variant, _), run in of_size.groupby(["variant", "seed"]):
            smooth = run.loss.rolling(len(run) // 40 + 1, min_periods=1, center=True).mean()
            stride = len(run) // _CURVE_POINTS + 1
            axes.plot(run.tokens[::stride], smooth[::stride], color=look.colour(variant), linewidth=thin_line())
        _leave_out_the_first_losses(axes, of_size)
        ticks.linear_numbers(axes.xaxis)
        axes.xaxis.set_major_formatter(lambda tokens, _: count_label(tokens))
        sheet.title(axes, printable(size))
    sheet.label("Tokens", "Training loss (nats)")
    sheet.legend(_variants_in(findings, curves), marker="")
    return sheet.figure


def dynamics(findings: Findings, look: Look) -> Figure | None:
    """Draws the magnitudes by sublayer at the largest size, after the paper's Figure 5."""
    lines = _of_shown_variants(findings, findings.dynamics)
    titles = {key: title for key, title in _DYNAMICS.items() if key in lines}
    if lines.empty or not titles:
        return None
    sheet = Sheet(look, len(titles), shape=0.8, share="x")
    for axes, (key, title) in zip(sheet.panels, titles.items(), strict=True):
        for variant, of_variant in lines.dropna(subset=key).groupby("variant"):
            means = of_variant.groupby("sublayer")[key].mean()
            axes.plot(means.index, means, markersize=small_marker(), **look.marks(variant))
        axes.margins(y=0.1)
        axes.set_ylim(bottom=0)
        ticks.whole_numbers(axes.xaxis)
        sheet.title(axes, title, margin=1.5)
    sheet.label(f"Sublayer, at size {printable(lines['size'].iloc[0])}")
    sheet.legend(_variants_in(findings, lines))
    return sheet.figure


def _leave_out_the_first_losses(axes: Axes, curves: pd.DataFrame) -> None:
    """They are so high that they would flatten everything else."""
    late = curves.loss[curves.tokens > 0.15 * curves.tokens.max()]
    low = late.min()
    high = late.quantile(0.98)
    margin = 0.05 * (high - low) + 1e-3
    axes.set_ylim(low - margin, high + 3 * margin)


def _of_shown_variants(findings: Findings, frame: pd.DataFrame) -> pd.DataFrame:
    return frame if frame.empty else frame[frame.variant.isin(findings.variants[:MOST_SHOWN])]


def _variants_in(findings: Findings, frame: pd.DataFrame) -> list[str]:
    present = set(frame.variant)
    return [variant for variant in findings.variants if variant in present]
