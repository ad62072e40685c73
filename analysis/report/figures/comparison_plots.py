"""Figures of each variant against the baseline. Each function returns None when the data do not allow its figure."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.fits.estimates import Estimate
from analysis.report.figures import intervals, ticks
from analysis.report.figures.intervals import MOST_OVERLAID, IntervalRow
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.figures.style import Look, thin_line
from analysis.report.labels import printable
from analysis.report.views import best_first, estimates_in, paired_gaps_of, report_kind

_MOST_ROWS = 200


def compute_label(findings: Findings) -> str:
    """Returns the label of an axis of FLOPs, which says how they were counted."""
    return f"Training compute (FLOPs, {findings.selection.convention})"


def multiplier_label(findings: Findings, look: Look) -> str:
    """Returns the label of an axis of multipliers."""
    return f"Compute multiplier over {look.names[findings.baseline]}"


def flagged_name(findings: Findings, look: Look, variant: str) -> str:
    """Returns a variant's name beside a result, which says so if only its surviving runs are drawn."""
    return look.names[variant] + (" (unstable)" if variant in findings.selection.unstable else "")


def ranked_multipliers(findings: Findings, look: Look) -> list[IntervalRow]:
    """Returns a row for each pooled multiplier that can be drawn, the largest first."""
    rows = [
        IntervalRow(variant, flagged_name(findings, look, variant), multiplier.estimate)
        for variant, multiplier in findings.multipliers.items()
        if intervals.can_draw_ratio(multiplier.estimate)
    ]
    return sorted(rows, key=lambda row: row.estimate.value, reverse=True)


def ranking(findings: Findings, look: Look) -> Figure | None:
    """Draws the pooled multipliers of two or more variants, in order."""
    rows = ranked_multipliers(findings, look)
    if len(rows) < 2:
        return None
    sheet = Sheet(look)
    intervals.draw_ranking(sheet, sheet.panels[0], rows, multiplier_label(findings, look), is_ratio=True)
    return sheet.figure


def ablation(findings: Findings, look: Look) -> Figure | None:
    """Draws the gaps in loss, in order, for an ablation study or any comparison at one size."""
    gaps = paired_gaps_of(findings)
    at_one_size = all(len(by_size) == 1 for by_size in gaps.values())
    kind = report_kind(findings)
    if gaps and (kind == "ablation" or (kind == "scaling" and at_one_size)):
        return _gaps_as_rows(findings, look, gaps)
    return None


def paired_gaps(findings: Findings, look: Look) -> Figure | None:
    """Draws the gaps in loss along the ladder: all in one panel, or a panel each if there are many variants."""
    gaps = {variant: by_size for variant, by_size in paired_gaps_of(findings).items() if len(by_size) > 1}
    if not gaps or (report_kind(findings) != "scaling" and not findings.source.is_score):
        return None
    if not findings.selection.has_compute:
        return _gaps_as_rows(findings, look, gaps)
    variants = list(gaps)[:MOST_SHOWN]
    is_overlaid = len(variants) < MOST_OVERLAID
    sheet = Sheet(look, shape=0.55) if is_overlaid else Sheet(look, len(variants), shape=0.62, share="xy")
    # In a grid of sizes and budgets, neighbours in compute are not neighbours in anything else.
    linestyle = "-" if findings.form in ("power", "floor") else ""
    for index, variant in enumerate(variants):
        flops = gaps[variant].flops.to_numpy()
        if is_overlaid:
            axes = sheet.panels[0]
            flops = intervals.nudge(flops, index, len(variants))
        else:
            axes = sheet.panels[index]
            sheet.title(axes, flagged_name(findings, look, variant), margin=1)
        intervals.draw_estimates(axes, flops, estimates_in(gaps[variant]), linestyle=linestyle, **look.marks(variant))
    for axes in sheet.panels:
        intervals.draw_level(axes, 0)
        ticks.log_x(axes)
    sheet.label(compute_label(findings), gap_label(findings, look))
    if is_overlaid:
        sheet.legend(variants)
    return sheet.figure


def multiplier_vs_compute(findings: Findings, look: Look) -> Figure | None:
    """Draws how each variant's multiplier changes with compute, a panel each."""
    can_be_drawn = {row.variant for row in ranked_multipliers(findings, look)}
    variants = [variant for variant in findings.multipliers if variant in can_be_drawn][:MOST_SHOWN]
    if not variants:
        return None
    measured = findings.selection.runs.flops
    start = min(measured.min() / 3, findings.at)
    end = max(measured.max() * 10, findings.at)
    flops = np.unique([*np.geomspace(start, end, 100), measured.min(), measured.max()])
    bands = {variant: findings.along_compute(variant, flops).dropna(subset=["value", "low"]) for variant in variants}
    bands = {variant: band for variant, band in bands.items() if len(band)}
    if not bands:
        return None
    sheet = Sheet(look, len(bands), shape=0.75 if len(bands) < MOST_OVERLAID else 0.62, share="xy")
    in_view = [findings.multipliers[variant].estimate for variant in bands]
    for axes, (variant, band) in zip(sheet.panels, bands.items(), strict=True):
        intervals.draw_level(axes, 1)
        in_view += _draw_band(axes, band, look.colour(variant))
        in_view += _draw_by_size(axes, findings, variant, look)
        sheet.title(axes, flagged_name(findings, look, variant), margin=1)
    # The panels share their scales, limits and ticks.
    first = sheet.panels[0]
    first.set(yscale="log", ylim=intervals.ratio_limits(filter(intervals.can_draw_ratio, in_view)))
    ticks.plain_numbers(first.yaxis)
    ticks.log_x(first)
    first.set_xlim(start, end)
    sheet.label(compute_label(findings), multiplier_label(findings, look))
    return sheet.figure


def _draw_band(axes: Axes, band: pd.DataFrame, colour: str) -> list[Estimate]:
    """Draws a line with its band, paler where it is extrapolated. Returns the estimates within the measured range."""
    measured = band[~band.extrapolated]
    axes.fill_between(band.flops, band.low, band.high, color=colour, alpha=0.1, linewidth=0)
    axes.fill_between(measured.flops, measured.low, measured.high, color=colour, alpha=0.18, linewidth=0)
    axes.plot(band.flops, band.value, linestyle="--", color=colour, linewidth=thin_line())
    axes.plot(measured.flops, measured.value, color=colour)
    return estimates_in(measured)


def _draw_by_size(axes: Axes, findings: Findings, variant: str, look: Look) -> list[Estimate]:
    """Draws the sizes' own multipliers that have an interval, and returns them."""
    multiplier = findings.multipliers[variant]
    by_size = {size: one for size, one in multiplier.per_size.items() if intervals.can_draw_ratio(one)}
    if by_size:
        flops = [multiplier.size_costs[size] for size in by_size]
        intervals.draw_estimates(axes, flops, list(by_size.values()), linestyle="", **look.marks(variant))
    return list(by_size.values())


def _gaps_as_rows(findings: Findings, look: Look, gaps: dict[str, pd.DataFrame]) -> Figure:
    name_sizes = any(len(by_size) > 1 for by_size in gaps.values())
    rows = []
    for variant in best_first(findings, gaps):
        for size, gap in zip(gaps[variant].index, estimates_in(gaps[variant]), strict=True):
            label = flagged_name(findings, look, variant) + (f", {printable(size)}" if name_sizes else "")
            rows.append(IntervalRow(variant, label, gap))
    sheet = Sheet(look)
    intervals.draw_ranking(sheet, sheet.panels[0], rows[:_MOST_ROWS], gap_label(findings, look), is_ratio=False)
    return sheet.figure


def gap_label(findings: Findings, look: Look) -> str:
    """Returns the label of an axis of gaps in loss."""
    source = findings.source
    baseline = look.names[findings.baseline]
    if source.is_score:
        return f"Score minus {baseline}'s; {'above' if source.higher_is_better else 'below'} 0 is better"
    return f"Loss minus {baseline}'s ({source.loss_unit})"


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
