"""The figure of a study of depth."""

from matplotlib import ticker
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.report.figures import intervals, ticks
from analysis.report.figures.comparison_plots import gap_label
from analysis.report.figures.look import Look
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.views import estimates_in, paired_gaps_of


def loss_vs_depth(findings: Findings, look: Look) -> Figure | None:
    """Draws the loss against the depth, and beside it the gaps to the baseline. It is None for other kinds of study."""
    if findings.depths is None:
        return None
    blocks = findings.depths.blocks
    variants = [variant for variant in findings.variants if variant in findings.losses][:MOST_SHOWN]
    gaps = {variant: by_shape for variant, by_shape in paired_gaps_of(findings).items() if variant in variants}
    sheet = Sheet(look, 2 if gaps else 1, narrowest=17, shape=0.72, share="x")

    for variant in variants:
        losses = findings.losses[variant].dropna()
        sheet.panels[0].plot(losses.index.map(blocks), losses, **look.marks(variant))
    sheet.label_y(sheet.panels[0], f"Validation loss ({findings.source.loss_unit})")

    for index, (variant, by_shape) in enumerate(gaps.items()):
        positions = intervals.nudge(by_shape.index.map(blocks), index, len(gaps))
        intervals.draw_estimates(sheet.panels[1], positions, estimates_in(by_shape), **look.marks(variant))
    if gaps:
        intervals.draw_level(sheet.panels[1], 0)
        sheet.label_y(sheet.panels[1], gap_label(findings, look))

    # The panels share their horizontal scale and ticks.
    sheet.panels[0].set_xscale("log")
    ticks.plain_numbers(sheet.panels[0].xaxis)
    sheet.panels[0].xaxis.set_major_locator(ticker.FixedLocator(list(blocks.values()), nbins=8))
    sheet.label("Transformer blocks, at equal parameters and tokens")
    sheet.legend(variants)
    return sheet.figure
