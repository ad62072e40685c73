"""Figures of the fits and the multipliers. Each returns None when the data do not allow it."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.fits.base import Curve
from analysis.report.figures.style import Palette, log_x, log_y_in_plain_numbers, one_panel, panels, plain
from analysis.sources.tables.numbers import PFLOPS_DAY


def _compute_axis(findings: Findings) -> str:
    return f"Training compute (FLOPs, {findings.selection.convention})"


def loss_vs_compute(findings: Findings, palette: Palette) -> Figure | None:
    runs = findings.selection.runs
    if runs.flops.max() < 1.5 * runs.flops.min():
        return None
    figure, axes = one_panel(4.4)
    flops = np.geomspace(runs.flops.min() / 1.15, runs.flops.max() * 1.15, 100)
    notes = {}
    for variant in findings.variants:
        arm, crowded = runs[runs.variant == variant], len(runs) > 60
        look: dict[str, Any] = {"markersize": 3, "alpha": 0.5} if crowded else {}
        axes.plot(arm.flops, arm.loss, linestyle="", **palette.marks(variant), **look)
        notes[variant] = ""
        if fit := findings.fits.get(variant):
            axes.plot(flops, fit.curve.loss(flops), color=palette.colour(variant), linewidth=1.1)
            notes[variant] = _formula(fit.curve)
        if (multiplier := findings.multipliers.get(variant)) and math.isfinite(multiplier.estimate.value):
            notes[variant] += f"    pooled multiplier {multiplier.estimate.show('.2f')}"
    log_x(axes, _compute_axis(findings))
    log_y_in_plain_numbers(axes)
    axes.set_ylabel("Validation loss")
    top = axes.secondary_xaxis(
        "top", functions=(lambda c: np.divide(c, PFLOPS_DAY), lambda c: np.multiply(c, PFLOPS_DAY))
    )
    log_x(top, "C (PFLOP/s-days)", like=axes)
    _draw_multiplier(axes, findings, palette)
    palette.legend(figure, notes, columns=1)
    return figure


def _formula(curve: Curve) -> str:
    if not curve.log_scale < 50:
        return ""
    floor = f"{curve.floor:.3f} + " if curve.floor else ""
    return f":  ${floor}{math.exp(curve.log_scale):.4g}\\,C^{{{-curve.alpha:.3f}}}$"


def _draw_multiplier(axes: Axes, findings: Findings, palette: Palette) -> None:
    """An arrow at equal loss, from the variant's curve to the baseline's, as in the paper's Figure 4."""
    variant = "block" if "block" in findings.multipliers else next(iter(findings.multipliers), None)
    if variant is None:
        return
    at = min(findings.at, findings.selection.runs.flops.max())
    ratio = findings.along_compute(variant, at).value.iloc[0]
    if not 0.1 < ratio < 10:
        return
    loss = findings.fits[variant].curve.loss(np.array([at]))[0]
    base, reach = findings.baseline or "", np.geomspace(at, at * max(ratio, 1) * 1.05, 10)
    axes.plot(reach, findings.fits[base].curve.loss(reach), ":", color=palette.colour(base), linewidth=1.1)
    colour = palette.colour(variant)
    arrow = {"arrowstyle": "<|-|>", "color": colour, "shrinkA": 0, "shrinkB": 0, "mutation_scale": 7}
    axes.annotate("", (at, loss), (at * ratio, loss), arrowprops=arrow, zorder=5)
    axes.annotate(
        f"{ratio:.2f}\u00d7\n{plain(variant)}",
        (at * math.sqrt(ratio), loss),
        (0, 42),
        textcoords="offset points",
        ha="center",
        color=colour,
        fontweight="bold",
        arrowprops={"arrowstyle": "-", "color": colour, "linewidth": 0.5},
    )


def paired_gaps(findings: Findings, palette: Palette) -> Figure | None:
    gaps = {name: one.gaps for name, one in findings.comparisons.items() if len(one.gaps) > 1}
    if not gaps or not findings.fits:
        return None
    figure, axes = one_panel()
    axes.axhline(0, color=palette.colour(findings.baseline or ""), linewidth=1)
    for index, (variant, gap) in enumerate(gaps.items()):
        nudged = gap.flops * 1.02 ** (index - (len(gaps) - 1) / 2)  # Keeps the bars apart.
        bars = (gap.high - gap.value).fillna(0)
        style = "-" if findings.form in ("power", "floor") else ""
        axes.errorbar(nudged, gap.value, bars, linestyle=style, elinewidth=0.9, **palette.marks(variant))
    log_x(axes, _compute_axis(findings))
    axes.set_ylabel(f"Loss minus {plain(findings.baseline)}'s (nats)")
    palette.legend(figure, list(gaps))
    return figure


def multiplier_vs_compute(findings: Findings, palette: Palette) -> Figure | None:
    shown = {name: one for name, one in findings.multipliers.items() if 1e-3 < one.estimate.value < 1e3}
    if not shown:
        return None
    measured = findings.selection.runs.flops
    low, high = min(measured.min() / 3, findings.at), max(measured.max() * 10, findings.at)
    flops = np.unique([*np.geomspace(low, high, 200), measured.min(), measured.max()])
    figure, all_axes = panels(len(shown))
    for axes, (variant, multiplier) in zip(all_axes, shown.items(), strict=True):
        band, colour = findings.along_compute(variant, flops), palette.colour(variant)
        inside = band[~band.extrapolated]
        axes.axhline(1, color=palette.colour(findings.baseline or ""), linewidth=1)
        axes.fill_between(band.flops, band.low, band.high, color=colour, alpha=0.08, linewidth=0)
        axes.fill_between(inside.flops, inside.low, inside.high, color=colour, alpha=0.18, linewidth=0)
        axes.plot(band.flops, band.value, "--", color=colour, linewidth=1)
        axes.plot(inside.flops, inside.value, color=colour)
        sizes = findings.fits[variant].ladder.flops.reindex(list(multiplier.per_size))
        axes.plot(sizes, [one.value for one in multiplier.per_size.values()], linestyle="", **palette.marks(variant))
        axes.set_title(plain(variant))
        log_x(axes, "FLOPs")
    limits = [axes.get_ylim() for axes in all_axes]
    largest = max(one.estimate.value for one in shown.values())
    for axes in all_axes:
        axes.set_ylim(
            max(min(limit[0] for limit in limits), 0), min(max(limit[1] for limit in limits), 3 * largest + 1)
        )
    figure.supylabel("Compute multiplier", fontsize="medium")
    return figure


def residuals(findings: Findings, palette: Palette) -> Figure | None:
    if not findings.fits:
        return None
    figure, axes = one_panel(3.4)
    axes.axhline(0, color="grey", linewidth=1)
    for variant, fit in findings.fits.items():
        size = 3 if len(fit.cells) > 40 else None
        axes.plot(
            fit.cells.flops,
            fit.cells.loss - fit.cells.predicted,
            linestyle="",
            markersize=size,
            **palette.marks(variant),
        )
    log_x(axes, _compute_axis(findings))
    axes.set_ylabel("Measured minus fitted loss (nats)")
    palette.legend(figure, list(findings.fits))
    return figure


def isoflop_profiles(findings: Findings, palette: Palette) -> Figure | None:
    if findings.form != "isoflop" or not findings.fits:
        return None
    figure, axes = one_panel(4.4)
    for variant, fit in findings.fits.items():
        colour = palette.colour(variant)
        axes.plot(fit.cells.tokens, fit.cells.loss, linestyle="", markersize=3, **palette.marks(variant))
        for _, profile in fit.cells.dropna(subset="predicted").groupby("budget"):
            parabola = np.polynomial.Polynomial.fit(np.log(profile.tokens), profile.predicted, 2)
            log_tokens, loss = parabola.linspace()
            axes.plot(np.exp(log_tokens), loss, color=colour, linewidth=0.9)
        axes.plot(
            fit.ladder.tokens,
            fit.ladder.loss,
            "*",
            color=colour,
            markersize=11,
            markeredgecolor="black",
            markeredgewidth=0.6,
        )
    log_x(axes, "Training tokens")
    axes.set_ylabel("Validation loss")
    palette.legend(figure, list(findings.fits))
    return figure
