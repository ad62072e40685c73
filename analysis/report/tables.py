"""The findings as tables of text, for the terminal, the page and notebooks."""

import math
from typing import NamedTuple

from analysis.compare.alternatives import Alternative
from analysis.compare.findings import Findings
from analysis.compare.growth import growth_with_depth
from analysis.fits.base import Fit
from analysis.fits.forms import FORMULAS, Form
from analysis.fits.stats import Estimate
from analysis.report.labels import DisplayNames, printable
from analysis.report.views import counted, estimates_in, gaps_at_all_horizons, paired_gaps_of, show_ratio
from analysis.sources.names import count_label, listing

# A table by size is left out beyond these. The report's CSV files hold every row.
_MOST_SIZES_LISTED = 30
_MOST_GAPS_LISTED = 200
_GROWTH = {"hidden state": "hidden_rms", "outputs": "output_rms", "gradients": "sublayer_grad_norm"}


class Table(NamedTuple):
    """A table whose cells are plain text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    keys: int = 1
    """How many of the first columns say what a row is about."""


def tables(findings: Findings, names: DisplayNames) -> list[Table]:
    """Returns the tables that have rows, the most telling first."""
    makers = (
        *(_multipliers, _wall_clock, _by_horizon, _by_size, _gaps, _losses, _costs),
        *(_fits, _surfaces, _allocation, _effort, _neighbours, _growth, _scores),
    )
    every = [make(findings, names) for make in makers]
    return [table for table in every if table and table.rows]


def _multipliers(findings: Findings, names: DisplayNames) -> Table:
    rows = []
    for variant, multiplier in findings.multipliers.items():
        band = findings.along_compute(variant, findings.at)
        (at,) = estimates_in(band)
        at_text = show_ratio(at) + (", extrapolated" if band.extrapolated.iloc[0] else "")
        rows.append([names[variant], show_ratio(multiplier.estimate), multiplier.verdict, at_text])
    title = f"Compute multiplier over {names[findings.baseline]}, in FLOPs (95% intervals)"
    return Table(title, ["variant", "pooled", "verdict", f"at {findings.at:.3g} FLOPs"], rows)


def _wall_clock(findings: Findings, names: DisplayNames) -> Table:
    rows = [
        [names[variant], show_ratio(comparison.seconds.estimate), comparison.seconds.verdict]
        for variant, comparison in findings.comparisons.items()
        if comparison.seconds
    ]
    title = f"Compute multiplier over {names[findings.baseline]}, in wall-clock time (95% intervals)"
    return Table(title, ["variant", "pooled", "verdict"], rows)


def _by_horizon(findings: Findings, names: DisplayNames) -> Table:
    horizons = findings.selection.horizons
    rows = []
    for variant, lengths in findings.lengths.items():
        by_horizon = lengths.multipliers
        if by_horizon:
            cells = [show_ratio(by_horizon[one].estimate) if one in by_horizon else "-" for one in horizons]
            rows.append([names[variant], *cells, show_ratio(lengths.trend.per_doubling)])
    title = "Compute multiplier by tokens per parameter, and its change when they double (95% intervals)"
    return Table(title, ["variant", *(f"{horizon:g}" for horizon in horizons), "per doubling"], rows)


def _by_size(findings: Findings, names: DisplayNames) -> Table | None:
    columns = {variant: one.per_size for variant, one in findings.multipliers.items() if one.per_size}
    sizes = list(dict.fromkeys(size for column in columns.values() for size in column))
    if len(sizes) > _MOST_SIZES_LISTED:
        return None
    rows = []
    for size in sizes:
        cells = [show_ratio(column[size]) if size in column else "-" for column in columns.values()]
        rows.append([printable(size), *cells])
    title = "Compute multiplier by size (95% over seeds). Unlike a gap in loss, it charges for extra FLOPs"
    return Table(title, ["size", *(names[variant] for variant in columns)], rows)


def _gaps(findings: Findings, names: DisplayNames) -> Table | None:
    rows = []
    for variant, gaps in gaps_at_all_horizons(findings).items():
        for row, gap in zip(gaps.itertuples(), estimates_in(gaps), strict=True):
            losses = [f"{row.loss:.4f}", f"{row.baseline_loss:.4f}"]
            rows.append([names[variant], printable(row.Index), str(row.pairs), *losses, gap.show("+.4f")])
    if len(rows) > _MOST_GAPS_LISTED:
        return None
    title = f"Loss against {names[findings.baseline]}, in {findings.source.loss_unit}, on the seeds that both have"
    return Table(title, ["variant", "size", "pairs", "loss", "baseline", "gap (95% over seeds)"], rows, keys=2)


def _losses(findings: Findings, names: DisplayNames) -> Table | None:
    """The table of gaps has the losses too, so this one is needed only for sizes that have no gap."""
    runs = findings.selection.runs
    with_gaps = {size for gaps in paired_gaps_of(findings).values() for size in gaps.index}
    losses = findings.losses.drop(index=list(with_gaps), errors="ignore").dropna(axis="columns", how="all")
    if runs.cell.nunique() > _MOST_SIZES_LISTED:
        return None
    rows = [[printable(size), *(Estimate(loss).show(".4f") for loss in row)] for size, row in losses.iterrows()]
    title = f"Loss in {findings.source.loss_unit}, averaged over seeds"
    return Table(title, ["size", *(names[variant] for variant in losses)], rows)


def _costs(findings: Findings, names: DisplayNames) -> Table | None:
    """At one size there is no multiplier to weigh what a variant costs, so the costs are shown."""
    runs = findings.selection.runs
    known = [column for column in ("params", "flops") if column in runs and runs[column].notna().all()]
    if runs.cell.nunique() > 1 or not known:
        return None
    means = runs.groupby("variant")[known].mean()
    shown = {"params": count_label, "flops": "{:.3g}".format}
    rows = [
        [names[variant], *(shown[column](means[column][variant]) for column in known)]
        for variant in findings.variants
        if variant in means.index
    ]
    return Table(f"Cost at size {printable(runs.cell.iloc[0])}", ["variant", *known], rows)


def _fits(findings: Findings, names: DisplayNames) -> Table | None:
    title = f"{findings.formula} (FLOPs: {findings.selection.convention}; 95% intervals)"
    return _laws(title, findings.fits, names)


def _surfaces(findings: Findings, names: DisplayNames) -> Table | None:
    if findings.form == Form.CHINCHILLA:  # They are the fits.
        return None
    return _laws(f"{FORMULAS[Form.CHINCHILLA]}, through all horizons (95% intervals)", findings.surfaces, names)


def _laws(title: str, fits: dict[str, Fit], names: DisplayNames) -> Table | None:
    if not fits:
        return None
    parameters = list(next(iter(fits.values())).parameters)
    rows = []
    for variant, fit in fits.items():
        estimates = [fit.parameters[name].show("#.5g" if name == "A" else "#.4g") for name in parameters]
        held_out = f"{fit.held_out.predicted - fit.held_out.measured:+.4f}" if fit.held_out else "-"
        rows.append([names[variant], *estimates, held_out])
    return Table(title, ["variant", *parameters, "held-out error"], rows)


def _allocation(findings: Findings, names: DisplayNames) -> Table:
    rows = [
        [names[variant], *(count_label(count) for count in fit.allocation.at(findings.at).values())]
        for variant, fit in findings.fits.items()
        if fit.allocation
    ]
    return Table(f"Compute-optimal allocation at {findings.at:.3g} FLOPs", ["variant", "params", "tokens"], rows)


def _effort(findings: Findings, names: DisplayNames) -> Table | None:
    if findings.tuning is None:
        return None
    rows = []
    for variant, effort in findings.tuning.efforts.items():
        settings = listing(map(printable, effort.settings), 20) or "-"
        seconds = Estimate(effort.seconds).show(",.0f")
        rows.append([names[variant], settings, str(effort.trials), f"{effort.flops:.3g}", seconds])
    return Table("Tuning effort", ["variant", "settings searched", "trials", "FLOPs", "device-seconds"], rows, keys=2)


def _neighbours(findings: Findings, names: DisplayNames) -> Table | None:
    rows = []
    for variant, alternatives in findings.alternatives.items():
        for alternative in alternatives:
            neighbour = alternative.neighbour
            whose = "" if alternative.arm == variant else "baseline's "
            change = f"{whose}{printable(neighbour.setting)} {printable(neighbour.step)}"
            rows.append([names[variant], change, *_outcome_of(alternative)])
    if len(rows) > _MOST_GAPS_LISTED:
        return None
    title = (
        "If tuning had chosen the next value: the change in that arm's loss, the sizes at which it is a tie, and the "
        "multiplier or else the mean gap"
    )
    return Table(title, ["variant", "change", "loss", "ties", "result"], rows, keys=2)


def _outcome_of(alternative: Alternative) -> list[str]:
    neighbour = alternative.neighbour
    ties = "?" if neighbour.ties is None else f"{neighbour.ties}/{neighbour.sizes}"
    if math.isnan(neighbour.loss_change):
        return ["-", ties, f"diverged at {counted(neighbour.diverged, 'size')}"]
    multiplier = alternative.multiplier
    result = Estimate(alternative.gap).show("+.4f") if math.isnan(multiplier.value) else multiplier.show(".2f")
    return [f"{neighbour.loss_change:+.4f}", ties, f"{result}, {alternative.verdict or 'no one verdict'}"]


def _growth(findings: Findings, names: DisplayNames) -> Table | None:
    lines = findings.dynamics
    if lines.empty or lines.sublayer.max() < 4:
        return None
    rows = [
        [names[variant], *(growth_with_depth(arm, magnitude).show(".2f") for magnitude in _GROWTH.values())]
        for variant, arm in lines.groupby("variant", sort=False)
    ]
    title = f"Last transformer block over the first, at size {printable(lines['size'].iloc[0])} (95% over seeds)"
    return Table(title, ["variant", *_GROWTH], rows)


def _scores(findings: Findings, names: DisplayNames) -> Table | None:
    if findings.source.scores.empty:
        return None
    means = findings.source.scores.pivot_table("value", ["size", "score"], "variant", sort=False)
    rows = [
        [printable(size), printable(score), *(Estimate(value).show(".4f") for value in values)]
        for (size, score), values in means.iterrows()
    ]
    title = "Downstream scores, averaged over the seeds that were evaluated"
    return Table(title, ["size", "score", *(names[variant] for variant in means)], rows, keys=2)
