"""Figures of how the runs were trained."""

from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.report.figures.style import Palette, log_x, panels, plain
from analysis.sources.names import count_label

_MOST_PANELS = 30
_DYNAMICS = {
    "hidden_rms": "Hidden state (RMS)",
    "output_rms": "Sublayer output (RMS)",
    "sublayer_grad_norm": "Norm of the weights' gradient",
    "depth_entropy": "Entropy of depth weights (nats)",
}


def training_curves(findings: Findings, palette: Palette) -> Figure | None:
    metrics = findings.source.metrics
    if metrics.empty:
        return None
    metrics = metrics[metrics.variant.isin(findings.variants) & metrics["size"].isin(findings.selection.runs["size"])]
    sizes = list(metrics.groupby("size", sort=False))[:_MOST_PANELS]
    if not sizes:
        return None
    figure, all_axes = panels(len(sizes), columns=3 if len(sizes) <= 9 else 5)
    for axes, (size, lines) in zip(all_axes, sizes, strict=True):
        for (variant, _), run in lines.groupby(["variant", "seed"]):
            smooth = run.loss.rolling(len(run) // 40 + 1, min_periods=1).mean()
            axes.plot(run.tokens, smooth, color=palette.colour(variant), linewidth=0.9)
        # The first steps' losses would flatten everything else.
        late = lines.loss[lines.tokens > 0.15 * lines.tokens.max()]
        low, high = late.min(), late.quantile(0.98)
        axes.set_ylim(low - 0.05 * (high - low) - 1e-3, high + 0.15 * (high - low) + 1e-3)
        axes.xaxis.set_major_formatter(lambda tokens, _: count_label(tokens))
        axes.locator_params(axis="x", nbins=4)
        axes.set(title=plain(size), xlabel="Tokens")
    figure.supylabel("Training loss", fontsize="medium")
    palette.legend(figure, [name for name in findings.variants if name in set(metrics.variant)])
    return figure


def dynamics(findings: Findings, palette: Palette) -> Figure | None:
    """After the paper's Figure 5."""
    lines = findings.dynamics
    if lines.empty:
        return None
    shown = {key: title for key, title in _DYNAMICS.items() if key in lines}
    figure, all_axes = panels(len(shown), columns=2)
    for axes, (key, title) in zip(all_axes, shown.items(), strict=True):
        for variant, arm in lines.dropna(subset=key).groupby("variant"):
            means = arm.groupby("sublayer")[key].mean()
            axes.plot(means.index, means, markersize=3.5, **palette.marks(variant))
        axes.set(title=title, xlabel="Sublayer", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
    figure.suptitle(plain(lines["size"].iloc[0]), fontsize="medium")
    palette.legend(figure, [name for name in findings.variants if name in set(lines.variant)])
    return figure


def lr_grids(findings: Findings, palette: Palette) -> Figure | None:
    trials = findings.selection.trials
    if trials.empty or (trials := trials[trials.variant.isin(findings.variants)]).empty:
        return None
    sizes = list(trials.sort_values("flops", kind="stable").groupby("size", sort=False))[-_MOST_PANELS:]
    figure, all_axes = panels(len(sizes), columns=3 if len(sizes) <= 9 else 5)
    for axes, (size, cell) in zip(all_axes, sizes, strict=True):
        for variant, arm in cell.groupby("variant"):
            failed = arm.lr[arm.status != "finished"]
            means = arm[~arm.lr.isin(failed)].groupby("lr").loss.mean()
            colour = palette.colour(variant)
            axes.plot(means.index, means, **palette.marks(variant))
            if len(means):
                axes.plot(means.idxmin(), means.min(), "o", color=colour, markersize=12, fillstyle="none")
            axes.plot(failed, [0.97] * len(failed), "x", color=colour, transform=axes.get_xaxis_transform())
        log_x(axes, "Peak learning rate")
        rates = sorted(cell.lr.dropna().unique())
        axes.set_xticks(rates[:: len(rates) // 6 + 1], [f"{lr:.2g}" for lr in rates[:: len(rates) // 6 + 1]])
        axes.set_title(plain(size))
    figure.supylabel("Validation loss", fontsize="medium")
    palette.legend(figure, [name for name in findings.variants if name in set(trials.variant)])
    return figure
