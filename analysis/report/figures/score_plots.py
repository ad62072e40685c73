"""Figures of what `attnres evaluate` found. Each function returns None when the data do not allow its figure."""

import pandas as pd
from matplotlib.figure import Figure

from analysis.compare.comparison import paired_gaps
from analysis.compare.findings import Findings
from analysis.compare.record import ScoreComparison
from analysis.fits.estimates import Estimate
from analysis.report.figures import intervals, ticks
from analysis.report.figures.comparison_plots import flagged_name, gap_label, multiplier_label
from analysis.report.figures.intervals import IntervalRow
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.figures.style import Look
from analysis.report.labels import printable
from analysis.report.views import estimates_in
from analysis.sources.run_table import LossUnit
from analysis.sources.scores import POSITION

_MOST_ROWS = 120
# In ems: the numbers and the label under each further panel.
_AXIS_HEIGHT = 4.0


def scores(findings: Findings, look: Look) -> Figure | None:
    """Draws where each variant gains, score by score. Each unit has a panel of its own."""
    panels: dict[str, list[IntervalRow]] = {}
    for found in findings.scores.comparisons[:_MOST_ROWS]:
        if drawn := _axis_and_estimate(findings, look, found):
            label = printable(found.label) + (" (at chance)" if found.at_chance else "")
            if len(findings.comparisons) > 1:
                label += f": {flagged_name(findings, look, found.variant)}"
            panels.setdefault(drawn[0], []).append(IntervalRow(found.variant, label, drawn[1]))
    if not panels:
        return None
    sheet = Sheet(look, len(panels), columns=1)
    for axes, (label, rows) in zip(sheet.panels, panels.items(), strict=True):
        intervals.draw_ranking(sheet, axes, rows, label, is_ratio=label.startswith(multiplier_label(findings, look)))
    sheet.grow(_AXIS_HEIGHT * (len(panels) - 1))
    sheet.legend(list(findings.comparisons)[:MOST_SHOWN], linestyle="")
    return sheet.figure


def _axis_and_estimate(findings: Findings, look: Look, found: ScoreComparison) -> tuple[str, Estimate] | None:
    baseline = look.names[findings.baseline]
    if found.corrected_multiplier and intervals.can_draw_ratio(found.corrected_multiplier.estimate):
        return f"{multiplier_label(findings, look)}; above 1 is better", found.corrected_multiplier.estimate
    if found.unit != LossUnit.SCORE:
        return f"Loss minus {baseline}'s ({found.unit}); below 0 is better", found.corrected_gap.estimate
    if found.higher_is_better and 0 <= found.baseline_value <= 1:
        return f"Score minus {baseline}'s; above 0 is better", found.corrected_gap.estimate
    return None  # A perplexity, for one, would dwarf the shares of right answers.


def loss_by_position(findings: Findings, look: Look) -> Figure | None:
    """Draws the loss along the context at the largest size, and beside it the gaps to the baseline."""
    runs = findings.selection.runs
    runs = runs[(runs.cell == runs.cell.iloc[-1]) & runs.variant.isin(findings.variants[:MOST_SHOWN])]
    ends = {int(column.removeprefix(POSITION)): column for column in runs if column.startswith(POSITION)}
    columns = [ends[end] for end in sorted(ends) if runs[ends[end]].notna().any()]
    if not columns or runs[columns].isna().any(axis=None) or findings.source.validation_set:
        return None
    positions = [int(column.removeprefix(POSITION)) for column in columns]
    by_variant = {
        variant: runs[runs.variant == variant] for variant in findings.variants if variant in set(runs.variant)
    }
    others = [variant for variant in by_variant if variant in findings.comparisons and findings.baseline in by_variant]

    sheet = Sheet(look, 2 if others else 1, narrowest=17, shape=0.72, share="x")
    for variant, of_variant in by_variant.items():
        sheet.panels[0].plot(positions, of_variant[columns].mean(), **look.marks(variant))
    sheet.label_y(sheet.panels[0], f"Validation loss at {printable(runs.cell.iloc[0])} (nats)")
    for index, variant in enumerate(others):
        baseline, own = runs[runs.variant == findings.baseline], by_variant[variant]
        gaps = [paired_gaps(baseline.assign(loss=baseline[at]), own.assign(loss=own[at]), 1, "flops") for at in columns]
        nudged = intervals.nudge(positions, index, len(others))
        intervals.draw_estimates(sheet.panels[1], nudged, estimates_in(pd.concat(gaps)), **look.marks(variant))
    if others:
        intervals.draw_level(sheet.panels[1], 0)
        sheet.label_y(sheet.panels[1], gap_label(findings, look))
    sheet.panels[0].set_xscale("log")
    ticks.plain_numbers(sheet.panels[0].xaxis)
    sheet.label("Position in the context")
    sheet.legend(list(by_variant))
    return sheet.figure
