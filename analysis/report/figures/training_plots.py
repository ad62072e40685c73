"""Figures of how the runs were tuned and trained. Each function returns None when the data do not allow its figure."""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.compare.trial_summary import TrialSummary
from analysis.report.figures import ticks
from analysis.report.figures.sheet import MOST_SHOWN, Sheet
from analysis.report.figures.style import Look, small_marker, thin_line
from analysis.report.labels import printable
from analysis.sources.names import count_label
from analysis.sources.run_table import LossUnit

_CURVE_POINTS = 400
# In ems. Each panel has its own tick labels.
_PANEL_WIDTH = 12.5
_DYNAMICS = {
    "hidden_rms": "Hidden state (RMS)",
    "output_rms": "Output (RMS)",
    "sublayer_grad_norm": "Gradient norm",
    "depth_entropy": "Depth entropy (nats)",
}


# In ems. Each panel has its own tick labels.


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


def lr_grids(findings: Findings, look: Look) -> Figure | None:
    """Draws the trials of the learning rate, a panel for each size."""
    return along_setting(findings, look, "lr")


def along_setting(findings: Findings, look: Look, setting: str) -> Figure | None:
    """Draws the trials that differ from the chosen values only in `setting`, a panel for each size."""
    tuning = findings.tuning
    if tuning is None:
        return None
    points = tuning.points[tuning.points.variant.isin(findings.variants[:MOST_SHOWN]) & (tuning.points[setting] != "")]
    # A variant that lacks the setting, or takes it from another, has one value and nothing to show.
    points = points[points.groupby(["variant", "size"])[setting].transform("nunique") > 1]
    if points.empty:
        return None
    sizes = list(points.groupby("size", sort=False))[-MOST_SHOWN:]
    sheet = Sheet(look, len(sizes), narrowest=_PANEL_WIDTH)
    for axes, (size, of_size) in zip(sheet.panels, sizes, strict=True):
        places = _lay_out_values(sheet, axes, list(of_size[setting].unique()))
        for variant, of_variant in of_size.groupby("variant"):
            _draw_trials(axes, tuning, of_variant, setting, places, look.marks(variant))
        axes.margins(0.08, 0.18)
        sheet.title(axes, printable(size))
    label = "Peak learning rate" if setting == "lr" else printable(setting)
    unit = LossUnit.NATS if findings.source.is_ours else findings.source.loss_unit  # A study's trials have no scores.
    sheet.label(label, f"Validation loss ({unit})")
    sheet.legend([variant for variant in findings.variants if variant in set(points.variant)])
    return sheet.figure


def _lay_out_values(sheet: Sheet, axes: Axes, values: list[str]) -> dict[str, float]:
    """Returns each value's place. Positive numbers get a logarithmic axis, and all else stands at equal steps."""
    numbers = dict(zip(values, pd.to_numeric(values, errors="coerce").tolist(), strict=True))
    if all(0 < number < math.inf for number in numbers.values()):
        axes.set_xscale("log")
        ticks.plain_numbers(axes.xaxis)
        return numbers
    in_order = sorted(values, key=lambda value: math.inf if math.isnan(numbers[value]) else numbers[value])
    room = sheet.panel_width - 4
    widest = max(sheet.measure(sheet.wrap(value, room, "xtick.labelsize"), "xtick.labelsize") for value in values)
    # Numbers that would touch are thinned out. Words cannot be guessed from their neighbours, so they are broken.
    are_numbers = not any(map(math.isnan, numbers.values()))
    stride = math.ceil(len(values) * (widest + 0.5) / room) if are_numbers else 1
    room_of_one = room * stride / len(values)
    labels = [sheet.wrap(printable(value), room_of_one, "xtick.labelsize", most_lines=2) for value in in_order]
    axes.set_xticks(range(0, len(values), stride), labels[::stride])
    return {value: place for place, value in enumerate(in_order)}


def _draw_trials(
    axes: Axes,
    tuning: TrialSummary,
    points: pd.DataFrame,
    setting: str,
    places: dict[str, float],
    marks: dict[str, Any],
) -> None:
    colour = marks["color"]
    line = tuning.through_choice(points, setting)
    line = line.assign(place=line[setting].map(places)).sort_values("place")
    finished = line.dropna(subset="loss")
    axes.plot(finished.place, finished.loss, markersize=1.2 * small_marker(), **marks)
    chosen = line[line.is_chosen]
    ring: dict[str, Any] = {"markersize": 3.2 * small_marker(), "fillstyle": "none", "markeredgewidth": thin_line()}
    axes.plot(chosen.place, chosen.loss, marker="o", color=colour, **ring)
    failed = line.place[line.loss.isna()]
    axes.plot(failed, [0.95] * len(failed), "x", color=colour, transform=axes.get_xaxis_transform())
    for limit_of_ties in (chosen.loss + chosen.noise).dropna():
        axes.hlines(limit_of_ties, line.place.min(), line.place.max(), colour, ":", linewidth=thin_line())
