"""Figures of the loss against compute and length. Each function returns None when the data do not allow its figure."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.fits.base import Curve
from analysis.fits.chinchilla import predict
from analysis.fits.estimates import Estimate
from analysis.report.figures import intervals, ticks
from analysis.report.figures.comparison_plots import compute_label, multiplier_label, ranked_multipliers
from analysis.report.figures.intervals import MOST_OVERLAID
from analysis.report.figures.sheet import MOST_SHOWN, Sheet, em
from analysis.report.figures.style import Look, font_points, ink, literal, small_marker, thin_line
from analysis.report.views import estimates_in
from analysis.sources.tables.numbers import PFLOPS_DAY
from attnres_jax.base.catalogue import BUILT_IN_SCHEMES

# In ems: a narrower figure stacks its two panels, and leaves out the formulas.
_SIDE_BY_SIDE = 48
# In a narrower panel the callout would cover the curves.
_ROOM_FOR_A_CALLOUT = 22
# More points than this are drawn small.
_CROWDED = 60
_TIMES = "\N{MULTIPLICATION SIGN}"


# Up to this many horizons each get a tick of their own.
_MOST_TICKS = 4


def loss_vs_compute(findings: Findings, look: Look) -> Figure | None:
    """Draws the main figure: the runs with their curves, and a second panel in which small gaps can be seen."""
    flops = findings.selection.runs.flops
    if not flops.max() >= 1.5 * flops.min():
        return None
    if len(findings.variants) > MOST_OVERLAID and ranked_multipliers(findings, look):
        return _curves_and_ranking(findings, look)
    return _curves_and_relative_losses(findings, look)


def residuals(findings: Findings, look: Look) -> Figure | None:
    """Draws what each variant's law misses."""
    variants = list(findings.fits)[:MOST_SHOWN]
    if not variants:
        return None
    sheet = Sheet(look, shape=0.5)
    axes = sheet.panels[0]
    intervals.draw_level(axes, 0)
    is_crowded = sum(len(findings.fits[variant].cells) for variant in variants) > _CROWDED
    for variant in variants:
        cells = findings.fits[variant].cells
        axes.plot(cells.flops, cells.loss - cells.predicted, **_points(look, variant, is_crowded))
    ticks.log_x(axes)
    sheet.label(compute_label(findings), f"Measured minus fitted loss ({findings.source.loss_unit})")
    _name_several(sheet, variants, linestyle="")
    return sheet.figure


def isoflop_profiles(findings: Findings, look: Look) -> Figure | None:
    """Draws the loss against the tokens at each compute budget, with the fitted parabolas and their minima."""
    variants = list(findings.fits)[:MOST_SHOWN]
    if findings.form != "isoflop" or not variants:
        return None
    is_overlaid = len(variants) <= MOST_OVERLAID
    sheet = Sheet(look, shape=0.75) if is_overlaid else Sheet(look, len(variants), shape=0.65, share="xy")
    for index, variant in enumerate(variants):
        axes = sheet.panels[0 if is_overlaid else index]
        fit = findings.fits[variant]
        colour = look.colour(variant)
        axes.plot(fit.cells.tokens, fit.cells.loss, **_points(look, variant, is_crowded=True))
        for _, profile in fit.cells.dropna(subset="predicted").groupby("budget"):
            parabola = np.polynomial.Polynomial.fit(np.log(profile.tokens), profile.predicted, 2)
            log_tokens, loss = parabola.linspace()
            axes.plot(np.exp(log_tokens), loss, color=colour, linewidth=thin_line())
        star: dict[str, Any] = {"markersize": 3 * small_marker(), "markeredgecolor": ink(), "markeredgewidth": 0.4}
        axes.plot(fit.ladder.tokens, fit.ladder.loss, marker="*", linestyle="", color=colour, **star)
        ticks.log_x(axes)
        if not is_overlaid:
            sheet.title(axes, look.names[variant], margin=1)
    sheet.label("Training tokens", _loss_label(findings))
    if is_overlaid:
        _name_several(sheet, variants)
    return sheet.figure


def _curves_and_relative_losses(findings: Findings, look: Look) -> Figure:
    relative = {variant: _relative_losses(findings, variant) for variant in findings.comparisons}
    relative = {variant: points for variant, points in relative.items() if points}
    width = look.width / em()
    is_wide = width >= _SIDE_BY_SIDE
    if not relative:
        sheet = Sheet(look)
    elif is_wide:
        sheet = Sheet(look, 2, columns=2, shape=0.68, share="x")
    else:
        sheet = Sheet(look, 2, columns=1, heights=(0.56 * width, 0.42 * width), share="x")
    _draw_curves(sheet, findings, look)
    _draw_callout(sheet, findings, look)
    if relative:
        _draw_relative_losses(sheet, findings, relative)
    for axes in sheet.panels if is_wide else sheet.panels[-1:]:
        sheet.label_x(axes, compute_label(findings))
    _add_legend(sheet, findings, with_formulas=is_wide)
    return sheet.figure


def _curves_and_ranking(findings: Findings, look: Look) -> Figure:
    """The ranked plot is the legend too: each of its rows has a variant's name, colour and marker."""
    sheet = Sheet(look, 2, columns=1, shape=0.65, aligned=False)
    upper, lower = sheet.panels
    _draw_curves(sheet, findings, look)
    rows = ranked_multipliers(findings, look)
    intervals.draw_ranking(sheet, lower, rows, multiplier_label(findings, look), is_ratio=True)
    sheet.label_x(upper, compute_label(findings))
    ranked = {row.variant for row in rows}
    sheet.legend([variant for variant in findings.variants if variant not in ranked][:MOST_SHOWN])
    return sheet.figure


def _draw_curves(sheet: Sheet, findings: Findings, look: Look) -> None:
    axes = sheet.panels[0]
    runs = findings.selection.runs
    flops = np.geomspace(runs.flops.min() / 1.15, runs.flops.max() * 1.15, 50)
    for variant in findings.variants:
        of_variant = runs[runs.variant == variant]
        # The baseline lies on top, as it is what the eye looks for among many curves.
        layer = 3 if variant == findings.baseline else 2
        axes.plot(of_variant.flops, of_variant.loss, zorder=layer, **_points(look, variant, len(runs) > _CROWDED))
        if variant in findings.fits:
            loss = findings.fits[variant].curve.loss(flops)
            axes.plot(flops, loss, color=look.colour(variant), linewidth=thin_line(), zorder=layer)
    axes.set_yscale("log")
    ticks.log_x(axes)
    ticks.plain_numbers(axes.yaxis)
    sheet.label_y(axes, _loss_label(findings))


def _draw_callout(sheet: Sheet, findings: Findings, look: Look) -> None:
    """Draws an arrow at equal loss from one variant to the baseline, as in the paper's Figure 4."""
    variant = _featured_variant([name for name in findings.multipliers if name not in findings.selection.unstable])
    if variant is None or variant not in findings.fits or sheet.panel_width < _ROOM_FOR_A_CALLOUT:
        return
    at = min(findings.at, findings.selection.runs.flops.max())
    (ratio,) = estimates_in(findings.along_compute(variant, at))
    if not (intervals.can_draw_ratio(ratio) and ratio.low > 0.1 and ratio.high < 10):
        return
    axes = sheet.panels[0]
    colour = look.colour(variant)
    (loss,) = findings.fits[variant].curve.loss(np.array([at]))
    arrow = {"arrowstyle": "|-|,widthA=0.25,widthB=0.25", "color": colour, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (at, loss), (at * ratio.value, loss), arrowprops=arrow, zorder=5, annotation_clip=False)
    axes.update_datalim([(at * ratio.value, loss)])
    axes.autoscale_view()
    name = sheet.wrap(look.names[variant], 0.45 * sheet.panel_width, "legend.fontsize", most_lines=1)
    axes.annotate(
        f"{name}\nat {ticks.power_label(at, digits=2)} FLOPs:\n{_ratio_text(ratio)}",
        (at * math.sqrt(ratio.value), loss),
        (0.97, 0.96),
        textcoords="axes fraction",
        horizontalalignment="right",
        verticalalignment="top",
        color=colour,
        fontsize=font_points("legend.fontsize"),
        arrowprops={"arrowstyle": "-", "color": colour, "linewidth": 0.4, "relpos": (0.8, 0)},
    )


def _featured_variant(variants: list[str]) -> str | None:
    """Returns the first variant that is not named after a built-in scheme, or else Block, or else the first."""
    own = [variant for variant in variants if not variant.startswith(tuple(BUILT_IN_SCHEMES))]
    if own:
        return own[0]
    return "block" if "block" in variants else next(iter(variants), None)


def _relative_losses(findings: Findings, variant: str) -> list[tuple[float, Estimate]]:
    """Returns FLOPs, each with the variant's loss there over the baseline's, less 1."""
    multiplier = findings.multipliers.get(variant)
    if multiplier and multiplier.relative_loss:
        points = [(multiplier.size_costs[size], relative) for size, relative in multiplier.relative_loss.items()]
        return [(flops, relative) for flops, relative in points if math.isfinite(relative.value)]
    if multiplier and variant in findings.fits and findings.baseline in findings.fits:
        # Without pairs, the baseline's curve stands in for its runs.
        ladder = findings.fits[variant].ladder
        ratios = ladder.loss / findings.fits[findings.baseline].curve.loss(ladder.flops.to_numpy())
        return [(flops, Estimate(ratio - 1)) for flops, ratio in zip(ladder.flops, ratios, strict=True)]
    return []


def _draw_relative_losses(sheet: Sheet, findings: Findings, relative: dict[str, list[tuple[float, Estimate]]]) -> None:
    axes = sheet.panels[1]
    intervals.draw_level(axes, 0)
    linestyle = "" if findings.form == "chinchilla" else "-"
    for index, (variant, points) in enumerate(relative.items()):
        flops = intervals.nudge([flops for flops, _ in points], index, len(relative))
        percents = [Estimate(100 * one.value, 100 * one.low, 100 * one.high) for _, one in points]
        intervals.draw_estimates(axes, flops, percents, linestyle=linestyle, **sheet.look.marks(variant))
    sheet.label_y(axes, f"Loss relative to {sheet.look.names[findings.baseline]} (%)")


def _add_legend(sheet: Sheet, findings: Findings, with_formulas: bool) -> None:
    variants = findings.variants[:MOST_SHOWN]
    ratios = {row.variant: row.estimate for row in ranked_multipliers(findings, sheet.look)}
    formulas = {variant: _formula(fit.curve) for variant, fit in findings.fits.items() if with_formulas}
    notes = {}
    for variant in variants:
        parts = [formulas.get(variant), _ratio_text(ratios[variant]) if variant in ratios else None]
        if variant in findings.selection.unstable:
            parts.append("unstable")
        notes[variant] = ",  ".join(part for part in parts if part)
    explained = []
    if any(formulas.values()):
        explained.append("fitted loss, with C in FLOPs, as on the axis")
    if ratios:
        explained.append("pooled multiplier (95% interval)")
    title = "; ".join(explained)
    if len(variants) > 1 or title:
        sheet.legend(variants, notes, title[:1].upper() + title[1:])


def _formula(curve: Curve) -> str:
    log_scale = curve.log_scale + curve.alpha * math.log(PFLOPS_DAY)  # For C in FLOPs.
    if not abs(log_scale) < 50:
        return ""
    floor = f"{curve.floor:.3f} + " if curve.floor else ""
    return rf"${floor}{_mathtext(math.exp(log_scale))}\,C^{{{-curve.alpha:.5f}}}$"


def _mathtext(number: float) -> str:
    digits, _, exponent = f"{number:#.4g}".partition("e")
    return rf"{digits} \cdot 10^{{{int(exponent)}}}" if exponent else digits.rstrip(".")


def _ratio_text(ratio: Estimate) -> str:
    return literal(f"{ratio.value:.2f}{_TIMES} ({ratio.low:.2f} to {ratio.high:.2f})")


def _loss_label(findings: Findings) -> str:
    return f"Validation loss ({findings.source.loss_unit})"


def _points(look: Look, variant: str, is_crowded: bool) -> dict[str, Any]:
    style = {"linestyle": "", "markeredgewidth": 0, **look.marks(variant)}
    return style | {"markersize": 1.2 * small_marker(), "alpha": 0.75} if is_crowded else style


def _name_several(sheet: Sheet, variants: list[str], **style: Any) -> None:
    """A single variant needs no legend."""
    if len(variants) > 1:
        sheet.legend(variants, **style)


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
