"""Figures of a study with several horizons. Each function returns None for any other study."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.fits.chinchilla import predict
from analysis.report.figures import intervals, ticks
from analysis.report.figures.comparison_plots import multiplier_label
from analysis.report.figures.intervals import MOST_OVERLAID
from analysis.report.figures.look import Look
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.figures.style import small_marker, thin_line

# Up to this many horizons each get a tick of their own.
_MOST_TICKS = 4


def multiplier_vs_length(findings: Findings, look: Look) -> Figure | None:
    """Draws each variant's multiplier at each horizon: all in one panel, or a panel each if they are many."""
    drawn = {}
    for variant, lengths in list(findings.lengths.items())[:MOST_SHOWN]:
        estimates = {horizon: multiplier.estimate for horizon, multiplier in lengths.multipliers.items()}
        estimates = {horizon: one for horizon, one in estimates.items() if intervals.can_draw_ratio(one)}
        if estimates:
            drawn[variant] = estimates
    if not drawn:
        return None
    is_overlaid = len(drawn) < MOST_OVERLAID
    sheet = Sheet(look, shape=0.6) if is_overlaid else Sheet(look, len(drawn), shape=0.62, share="xy")
    for index, (variant, estimates) in enumerate(drawn.items()):
        axes = sheet.panels[0 if is_overlaid else index]
        horizons = intervals.nudge(list(estimates), index, len(drawn)) if is_overlaid else list(estimates)
        intervals.draw_estimates(axes, horizons, list(estimates.values()), **look.marks(variant))
        if not is_overlaid:
            sheet.title(axes, look.names[variant], margin=1)
    for axes in sheet.panels:
        intervals.draw_level(axes, 1)
        axes.margins(x=0.12)

    # The panels share their scales, limits and ticks.
    first = sheet.panels[0]
    limits = intervals.ratio_limits(one for estimates in drawn.values() for one in estimates.values())
    first.set(xscale="log", yscale="log", ylim=limits)
    ticks.plain_numbers(first.xaxis)
    ticks.plain_numbers(first.yaxis)
    if len(findings.selection.horizons) <= _MOST_TICKS and is_overlaid:
        first.xaxis.set_major_locator(ticker.FixedLocator(findings.selection.horizons))
    sheet.label("Tokens per parameter", multiplier_label(findings, look))
    if is_overlaid:
        sheet.legend(list(drawn))
    return sheet.figure


def loss_vs_tokens(findings: Findings, look: Look) -> Figure | None:
    """Draws every branch's loss against its tokens, with L(N, D) as a line for each size."""
    branches = findings.selection.branches
    if branches.empty:
        return None
    variants = [variant for variant in findings.variants if variant in set(branches.variant)][:MOST_SHOWN]
    is_overlaid = len(variants) < MOST_OVERLAID
    sheet = Sheet(look, shape=0.65) if is_overlaid else Sheet(look, len(variants), shape=0.7, share="xy")
    for index, variant in enumerate(variants):
        axes = sheet.panels[0 if is_overlaid else index]
        runs = branches[branches.variant == variant]
        axes.plot(runs.tokens, runs.loss, linestyle="", markersize=small_marker(), alpha=0.75, **look.marks(variant))
        if variant in findings.surfaces:
            _draw_law(axes, findings, variant, runs, look)
        ticks.log_x(axes)
        if not is_overlaid:
            sheet.title(axes, look.names[variant], margin=1)
    sheet.label("Training tokens", f"Validation loss ({findings.source.loss_unit})")
    if is_overlaid and len(variants) > 1:
        sheet.legend(variants)
    return sheet.figure


def _draw_law(axes: Axes, findings: Findings, variant: str, runs: pd.DataFrame, look: Look) -> None:
    law = {name: estimate.value for name, estimate in findings.surfaces[variant].parameters.items()}
    for params, tokens in runs.groupby("params").tokens:
        line = pd.DataFrame({"params": params, "tokens": np.geomspace(tokens.min() / 1.1, tokens.max() * 1.1, 20)})
        axes.plot(line.tokens, predict(law, line), color=look.colour(variant), linewidth=thin_line())
