"""The findings as tables of text, for the terminal, the page and notebooks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from analysis.compare.depths import growth_with_depth
from analysis.compare.findings import Findings
from analysis.compare.record import Alternative
from analysis.compare.trial_summary import rate_sensitivity
from analysis.compare.wall_clock import at_equal_load
from analysis.fits.base import Fit
from analysis.fits.estimates import Estimate
from analysis.fits.forms import FORMULAS, Form
from analysis.report.labels import DisplayNames, printable
from analysis.report.views import best_first, counted, estimates_in, gaps_at_all_horizons, paired_gaps_of, show_ratio
from analysis.sources.names import count_label, listing
from analysis.sources.rows.trials import keys_in
from analysis.sources.scores import one_row_each, scores_among
from attnres_jax.records.status import UNSTABLE

# A table is left out beyond these. The report's CSV files hold every row.
MOST_SIZES_LISTED = 30
MOST_ROWS_LISTED = 200
_GROWTH = {"hidden state": "hidden_rms", "outputs": "output_rms", "gradients": "sublayer_grad_norm"}
_COUNTS: dict[str, Callable[[float], str]] = {"params": count_label, "flops": "{:.3g}".format}
_SOURCE_OF_RATE = {
    "tuned": "trials",
    "edge": "trials, on the grid's edge",
    "fitted": "other sizes",
    "borrowed": "another variant",
}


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
        *(_multipliers, _wall_clock, _by_horizon, _by_size),
        *(_gaps, _verdicts, _against_best_shape, _means, _costs),
        *(_fits, _surfaces, _allocation),
        *(_choices, _effort, _sensitivity, _neighbours),
        *(_growth, scores_table, _score_means),
    )
    every = [make(findings, names) for make in makers]
    return [table for table in every if table and table.rows]


def main_table(findings: Findings, names: DisplayNames) -> Table | None:
    """Returns the one that a brief answer ends with."""
    candidates = (make(findings, names) for make in (_multipliers, _verdicts, _gaps, _fits, _means))
    return next((table for table in candidates if table and table.rows), None)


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
    if len(sizes) > MOST_SIZES_LISTED:
        return None
    rows = []
    for size in sizes:
        cells = [show_ratio(column[size]) if size in column else "-" for column in columns.values()]
        rows.append([printable(size), *cells])
    title = "Compute multiplier by size (95% over seeds). Unlike a gap in loss, it charges for extra FLOPs"
    return Table(title, ["size", *(names[variant] for variant in columns)], rows)


def _fits(findings: Findings, names: DisplayNames) -> Table | None:
    title = f"{findings.law.formula} (FLOPs: {findings.selection.convention}; 95% intervals)"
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
        held_out = f"{fit.held_out.error:+.4f}" if fit.held_out else "-"
        rows.append([names[variant], *estimates, held_out])
    return Table(title, ["variant", *parameters, "held-out error"], rows)


def _allocation(findings: Findings, names: DisplayNames) -> Table:
    rows = [
        [names[variant], *(count_label(count) for count in fit.allocation.at(findings.at).values())]
        for variant, fit in findings.fits.items()
        if fit.allocation
    ]
    return Table(f"Compute-optimal allocation at {findings.at:.3g} FLOPs", ["variant", "params", "tokens"], rows)


def _growth(findings: Findings, names: DisplayNames) -> Table | None:
    lines = findings.dynamics
    if lines.empty or lines.sublayer.max() < 4:
        return None
    rows = [
        [names[variant], *(growth_with_depth(of_variant, magnitude).show(".2f") for magnitude in _GROWTH.values())]
        for variant, of_variant in lines.groupby("variant", sort=False)
    ]
    size = printable(lines["size"].iloc[0])
    title = f"Magnitudes: the last transformer block over the first, at size {size} (95% over seeds)"
    return Table(title, ["variant", *_GROWTH], rows)


def scores_table(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists each further score and variant, with the intervals that the verdicts rest on."""
    rows = []
    for one in findings.scores.comparisons:
        multiplier = one.corrected_multiplier.estimate.show(".2f") if one.corrected_multiplier else "-"
        verdict = "at chance" if one.at_chance else one.verdict or "-"
        gap = one.corrected_gap.estimate.show("+z.3f")
        rows.append([printable(one.label), names[one.variant], verdict, f"{one.baseline_value:.3f}", gap, multiplier])
    if not rows or len(rows) > MOST_ROWS_LISTED:
        return None
    title = f"Further scores against {names[findings.baseline]} (95% intervals that hold for all rows at once)"
    return Table(title, ["score", "variant", "verdict", "baseline", "mean gap", "multiplier"], rows, keys=2)


def _score_means(findings: Findings, names: DisplayNames) -> Table | None:
    """A mean is given only where all finished seeds have the score, and took it as most runs did."""
    runs = findings.selection.runs.copy()
    for score in scores_among(runs):
        settings = score.settings(runs)[runs[score.header].notna()]
        runs[score.header] = runs[score.header].where(score.settings(runs).isin(settings.mode().iloc[:1]))
    scores = one_row_each(runs)
    if scores.empty:
        return None
    by_cell = scores.groupby(["score", "size", "variant"], sort=False).value.agg(["mean", "count"]).reset_index()
    finished = by_cell.join(runs.groupby(["size", "variant"]).size().rename("runs"), on=["size", "variant"]).runs
    means = by_cell[by_cell["count"] == finished].pivot_table("mean", ["score", "size"], "variant", sort=False)
    rows = [
        [printable(score), printable(size), *(Estimate(value).show(".4f") for value in values)]
        for (score, size), values in means.iterrows()
    ]
    if len(rows) > MOST_ROWS_LISTED:
        return None
    return Table("Further scores, averaged over seeds", ["score", "size", *(names[one] for one in means)], rows, keys=2)


def _gaps(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists each variant's loss beside the baseline's, size by size."""
    rows = []
    for variant, by_size in gaps_at_all_horizons(findings).items():
        for row, gap in zip(by_size.itertuples(), estimates_in(by_size), strict=True):
            losses = [f"{row.loss:.4f}", f"{row.baseline_loss:.4f}"]
            rows.append([names[variant], printable(row.Index), str(row.pairs), *losses, gap.show("+.4f")])
    if len(rows) > MOST_ROWS_LISTED:
        return None
    source = findings.source
    baseline = names[findings.baseline]
    title = f"{source.measure.title()} against {baseline}, in {source.loss_unit}, on the seeds that both have"
    return Table(title, ["variant", "size", "pairs", source.measure, "baseline", "gap (95% over seeds)"], rows, keys=2)


def _verdicts(findings: Findings, names: DisplayNames) -> Table | None:
    """Where there is no multiplier, ranks the variants by their gaps, with the intervals that the verdicts rest on."""
    if findings.multipliers or len(findings.comparisons) < 2:
        return None
    by_variant = paired_gaps_of(findings)
    rows = []
    for variant in best_first(findings, by_variant):
        for row in by_variant[variant].dropna(subset="low").itertuples():
            gap = Estimate(row.value, row.corrected_low, row.corrected_high)
            rows.append([names[variant], printable(row.Index), gap.show("+.4f"), str(row.verdict)])
    if len(rows) > MOST_ROWS_LISTED:
        return None
    title = f"Ranking by the gap (95% intervals that hold for all {len(findings.comparisons)} variants at once)"
    return Table(title, ["variant", "size", "corrected gap", "verdict"], rows, keys=2)


def _against_best_shape(findings: Findings, names: DisplayNames) -> Table | None:
    """For a study of depth, sets each variant and shape against the baseline's best shape."""
    if findings.depths is None:
        return None
    rows = []
    for variant, by_shape in findings.depths.against_best.items():
        for gap in by_shape:
            verdict = "-" if math.isnan(gap.low) else gap.verdict
            rows.append([names[variant], printable(gap.size), gap.estimate.show("+.4f"), verdict])
    if len(rows) > MOST_ROWS_LISTED:
        return None
    title = f"Against {names[findings.baseline]} at its best shape, {printable(findings.depths.best_shape)}"
    return Table(title, ["variant", "size", "gap (95% over seeds)", "verdict"], rows, keys=2)


def _means(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists the losses at the sizes that have no gap. The table of gaps has the others."""
    runs = findings.selection.runs
    with_gaps = {size for by_size in paired_gaps_of(findings).values() for size in by_size.index}
    losses = findings.losses.drop(index=list(with_gaps), errors="ignore").dropna(axis="columns", how="all")
    if runs.cell.nunique() > MOST_SIZES_LISTED:
        return None
    rows = [[printable(size), *(Estimate(loss).show(".4f") for loss in row)] for size, row in losses.iterrows()]
    title = f"{findings.source.measure.title()} in {findings.source.loss_unit}, averaged over seeds"
    return Table(title, ["size", *(names[variant] for variant in losses)], rows)


def _costs(findings: Findings, names: DisplayNames) -> Table | None:
    """At one size or at equal sizes there is no multiplier to weigh what a variant costs, so this lists the costs."""
    runs = findings.selection.runs
    counts = [column for column in _COUNTS if column in runs and (runs[column] > 0).all()]
    if runs.cell.nunique() > 1 and findings.depths is None:
        return None
    medians = runs.groupby(["variant", "cell"], sort=False)[counts].median()
    ratios = {}
    if "flops" in counts and findings.baseline is not None:
        ratios["FLOPs ratio"] = _over_baseline(runs, "flops", findings.baseline)
    if in_time := _time_ratios(findings):
        ratios["time ratio"] = in_time
    rows = []
    for variant in findings.variants:
        for size in runs.cell[runs.variant == variant].unique():
            cells = [_COUNTS[column](medians.loc[(variant, size), column]) for column in counts]
            cells += [Estimate(by_run.get((variant, size), math.nan)).show(".2f") for by_run in ratios.values()]
            rows.append([names[variant], printable(size), *cells])
    if len(rows) > MOST_ROWS_LISTED or not (counts or ratios):
        return None
    title = "Cost of a run" + (f", and its ratios to {names[findings.baseline]}'s at that size" if ratios else "")
    return Table(title, ["variant", "size", *counts, *ratios], rows, keys=2)


def _time_ratios(findings: Findings) -> dict[tuple[str, str], float]:
    runs = findings.selection.runs
    ratios: dict[tuple[str, str], float] = {}
    for variant, comparison in findings.comparisons.items():
        if comparison.untimed is None:
            both = at_equal_load(runs[runs.variant == findings.baseline], runs[runs.variant == variant])
            ratios |= _over_baseline(pd.concat(both), "seconds", findings.baseline)
    return ratios


def _over_baseline(runs: pd.DataFrame, cost: str, baseline: str | None) -> dict[tuple[str, str], float]:
    """Returns the median cost over the baseline's, by variant and size. One disturbed run does not move it."""
    of_baseline = runs[runs.variant == baseline].groupby("cell")[cost].median()
    return (runs[cost] / runs.cell.map(of_baseline)).groupby([runs.variant, runs.cell]).median().to_dict()


def _choices(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists the values at which the reported runs were trained, and where each rate comes from."""
    runs = findings.selection.runs
    if findings.tuning is None or not findings.tuning.efforts or "lr_basis" not in runs:
        return None
    settings = [setting for setting in keys_in(runs, "tuned") if setting in runs]
    rows = []
    for variant in findings.variants:
        for size, of_size in runs[runs.variant == variant].groupby("cell", sort=False):
            run = of_size.iloc[0]
            source = _SOURCE_OF_RATE.get(run.lr_basis, "-")
            own = keys_in(of_size, "tuned")
            values = [printable(run[setting]) if setting in own else "-" for setting in settings]
            rows.append([names[variant], printable(size), f"{run.lr:.3g}", source, *values])
    if len(rows) > MOST_ROWS_LISTED:
        return None
    header = ["variant", "size", "lr", "lr from", *map(printable, settings)]
    return Table("Values that tuning chose", header, rows, keys=2)


def _effort(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists what was spent on tuning each variant."""
    if findings.tuning is None:
        return None
    rows = []
    for variant, spent in findings.tuning.efforts.items():
        settings = listing(map(printable, spent.settings), 20) or "-"
        seconds = Estimate(spent.seconds).show(",.0f")
        rows.append([names[variant], settings, str(spent.trials), f"{spent.flops:.3g}", seconds])
    return Table("Tuning effort", ["variant", "settings searched", "trials", "FLOPs", "device-seconds"], rows, keys=2)


def _sensitivity(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists what a wrong rate costs each variant, and how many of its trials collapsed or diverged."""
    if findings.tuning is None or not findings.tuning.efforts:
        return None
    trials = findings.selection.trials
    rows = []
    for variant in findings.variants:
        cost = rate_sensitivity(findings.tuning, variant)
        diverged = ((trials.variant == variant) & trials.status.isin(UNSTABLE)).sum()
        rows.append([names[variant], "unstable" if math.isinf(cost.value) else cost.show("+.3f"), str(diverged)])
    title = "Sensitivity to the rate: the loss that it costs to be off by a factor of 2 (rough 95% intervals)"
    return Table(title, ["variant", "loss", "collapsed or diverged trials"], rows)


def _neighbours(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists each comparison as it would be at the next value of each tuned setting."""
    rows = []
    for variant, alternatives in findings.alternatives.items():
        for alternative in alternatives:
            whose = "" if alternative.arm == variant else "baseline's "
            change = f"{whose}{printable(alternative.setting)} {printable(alternative.step)}"
            rows.append([names[variant], change, *_outcome_of(alternative)])
    if len(rows) > MOST_ROWS_LISTED:
        return None
    title = "If tuning had chosen the next value: the change in loss, and the multiplier or else the mean gap"
    return Table(title, ["variant", "change", "loss", "within noise", "result"], rows, keys=2)


def _outcome_of(alternative: Alternative) -> list[str]:
    ties = "unknown" if alternative.ties is None else f"at {alternative.ties} of {counted(alternative.sizes, 'size')}"
    if math.isnan(alternative.loss_change):
        return ["-", ties, f"unstable at {counted(alternative.diverged, 'size')}"]
    multiplier = alternative.multiplier.estimate
    result = Estimate(alternative.gap).show("+.4f") if math.isnan(multiplier.value) else multiplier.show(".2f")
    return [f"{alternative.loss_change:+.4f}", ties, f"{result}, {alternative.verdict or 'no one verdict'}"]
