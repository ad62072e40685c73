"""The report's figures, in order, with their captions."""

import functools
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.report.figures import (
    comparison_plots,
    design_plots,
    scaling_plots,
    score_plots,
    training_plots,
)
from analysis.report.figures.sheet import MOST_SHOWN
from analysis.report.figures.style import Look, print_style


class Entry(NamedTuple):
    """How to draw one figure, and how to read it."""

    draw: Callable[[Findings, Look], Figure | None]
    caption: str


# The name of a tuned setting's figure starts with this.
OF_A_SETTING = "trials_of_"
_LONGEST_KEY = 100
_OF_ANY_SCORE = ("ablation", "paired_gaps")
_ON_TRIALS = (
    "A point is a mean over its seeds, less what each seed added to the chosen point's loss. "
    "Any other tuned setting is at its chosen value. Rings mark the choice, and crosses the trials without a loss. "
    "A trial below the dotted line, if there is one, lost by less than the seeds' noise: a tie."
)

FIGURES = {
    "ablation": Entry(
        comparison_plots.ablation,
        "Each variant's gap to the baseline, the best first. Bars are 95% intervals over paired seeds, "
        "where there are several.",
    ),
    "block_size": Entry(
        design_plots.block_size,
        "Loss against block size. Dots are single seeds; dashed lines are schemes without blocks.",
    ),
    "architecture_grid": Entry(
        design_plots.architecture_grid, "Loss by depth, width and heads. The best cell of each variant is boxed."
    ),
    "loss_vs_depth": Entry(
        comparison_plots.loss_vs_depth,
        "The mean loss of each shape, and each variant's loss minus the baseline's at the same shape. Bars are 95% "
        "intervals over paired seeds.",
    ),
    "loss_vs_compute": Entry(
        scaling_plots.loss_vs_compute,
        "A point for each run, and the fitted curves. A second panel compares the variants with the baseline at "
        "equal compute: by their loss, where below zero is better, or for many variants by their multiplier. "
        "Bars are 95% intervals. A bracket at equal loss spans the multiplier at that compute.",
    ),
    "ranking": Entry(
        comparison_plots.ranking,
        "The pooled multipliers with their 95% intervals. Above 1 is better than the baseline.",
    ),
    "isoflop_profiles": Entry(
        scaling_plots.isoflop_profiles, "A parabola for each compute budget. Stars are the fitted minima."
    ),
    "paired_gaps": Entry(
        comparison_plots.paired_gaps,
        "Differences between runs of one size and seed; a loss below zero is better than the baseline's. Bars are 95% "
        "intervals over seeds, where there are several. A gap does not charge a variant for its extra FLOPs and a "
        "multiplier does, so the two can disagree about a size.",
    ),
    "multiplier_vs_compute": Entry(
        comparison_plots.multiplier_vs_compute,
        "The multiplier along compute, with its pointwise 95% band. The dashed, paler part is extrapolated. "
        "Points are the multipliers by size, where they have an interval.",
    ),
    "scores": Entry(
        score_plots.scores,
        "Where each variant gains, score by score. bpb is the bits per byte of a corpus, or of a task's right answers. "
        "Gaps are means over the sizes. Bars are 95% intervals that hold for all scores and variants at once.",
    ),
    "loss_by_position": Entry(
        score_plots.loss_by_position,
        "The validation loss along the context, at the largest size. A point is the mean over the positions since the "
        "point before. Bars are 95% intervals over paired seeds, each by itself.",
    ),
    "multiplier_vs_length": Entry(
        scaling_plots.multiplier_vs_length,
        "The pooled multiplier at each horizon, with its 95% interval. The horizons share their trunks, so their "
        "errors go together, and the trend is known better than these bars suggest.",
    ),
    "loss_vs_tokens": Entry(
        scaling_plots.loss_vs_tokens, "A point for each branch, and the fitted L(N, D) as a line for each size."
    ),
    "residuals": Entry(
        scaling_plots.residuals,
        "What the fit misses at each size. A bend that all variants share means that the form is off.",
    ),
    "training_curves": Entry(
        training_plots.training_curves, "Training loss by size, a line for each run, lightly smoothed."
    ),
    "dynamics": Entry(
        training_plots.dynamics,
        "Magnitudes by sublayer at the end of training the largest size, as means over seeds. The gradient is that of "
        "the sublayer's own weights, and the entropy is that of its weights over depth.",
    ),
    "lr_grids": Entry(training_plots.lr_grids, f"Learning-rate trials. {_ON_TRIALS}"),
}


def figures_of(findings: Findings) -> dict[str, Entry]:
    """Returns `FIGURES`, and after them one for each setting that a study tuned besides the rate."""
    entries = dict(FIGURES)
    if findings.tuning and findings.tuning.efforts:
        for setting in findings.tuning.settings[1:]:
            draw = functools.partial(training_plots.along_setting, setting=setting)
            name = OF_A_SETTING + re.sub(r"\W", "_", setting, flags=re.ASCII)[:_LONGEST_KEY]
            entries[name] = Entry(draw, f"Trials of {setting}. {_ON_TRIALS}")
    return entries


def draw_figures(findings: Findings, look: Look, wanted: Collection[str] | None = None) -> dict[str, Figure]:
    """Returns the figures that the data allow, or those of them that are `wanted`, by name."""
    entries = {name: entry for name, entry in figures_of(findings).items() if wanted is None or name in wanted}
    if findings.source.is_score:
        entries = {name: entry for name, entry in entries.items() if name in _OF_ANY_SCORE}
    with print_style():
        drawn = {name: entry.draw(findings, look) for name, entry in entries.items()}
    return {name: figure for name, figure in drawn.items() if figure is not None}


def caption(findings: Findings, name: str) -> str:
    """Returns a figure's caption, which says so if variants had to be left out."""
    shows_all = name in ("ablation", "loss_vs_compute", "ranking") or len(findings.variants) <= MOST_SHOWN
    text = figures_of(findings)[name].caption
    if shows_all:
        return text
    return f"{text} Only the first {MOST_SHOWN} variants are drawn; --where picks others."
