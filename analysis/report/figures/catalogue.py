"""The report's figures, in order, with their captions."""

from collections.abc import Callable

import matplotlib
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.report.figures import design, scaling, training
from analysis.report.figures.style import RC, Palette

CAPTIONS: dict[Callable[[Findings, Palette], Figure | None], str] = {
    design.ablation: "Each variant's loss against the baseline's. Bars are 95% intervals over paired seeds.",
    design.block_size: "Loss against block size. Dots are single seeds; dashed lines have no blocks.",
    design.architecture_grid: "Loss by depth, width and heads. The best cell of each variant is boxed.",
    scaling.loss_vs_compute: (
        "A point per run and the fitted curves. The arrow joins two curves at equal loss; "
        "its length is the multiplier at that compute."
    ),
    scaling.isoflop_profiles: "A parabola per compute budget. Stars are the fitted minima.",
    scaling.paired_gaps: (
        "Differences between runs of one size and seed; below zero is better than the baseline. "
        "Bars are 95% intervals over seeds, where there are several."
    ),
    scaling.multiplier_vs_compute: (
        "The multiplier from the two fitted curves, with its pointwise 95% band. "
        "The dashed, paler part is extrapolated. Points are the multipliers by size."
    ),
    scaling.residuals: "What the fit misses at each size. A shared bend means that the form is off.",
    training.training_curves: "Training loss by size, a line per run, lightly smoothed.",
    training.dynamics: "By sublayer, at the end of training the largest size; means over seeds.",
    training.lr_grids: "Learning-rate trials. Rings mark the best rate; crosses mark trials without a loss.",
}


def draw_all(findings: Findings) -> dict[str, Figure]:
    palette = Palette(findings.variants, findings.baseline)
    with matplotlib.rc_context(RC):
        return {draw.__name__: figure for draw in CAPTIONS if (figure := draw(findings, palette))}
