"""Tables that compare losses size by size, and need no law."""

import math
from collections.abc import Callable

import pandas as pd

from analysis.compare.findings import Findings
from analysis.compare.wall_clock import at_equal_load
from analysis.fits.estimates import Estimate
from analysis.report.labels import DisplayNames, printable
from analysis.report.tables.table import MOST_ROWS_LISTED, MOST_SIZES_LISTED, Table
from analysis.report.views import estimates_in, gaps_at_all_horizons, paired_gaps_of
from analysis.sources.names import count_label

_COUNTS: dict[str, Callable[[float], str]] = {"params": count_label, "flops": "{:.3g}".format}


def gaps(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists each variant's loss beside the baseline's, size by size."""
    rows = []
    for variant, by_size in gaps_at_all_horizons(findings).items():
        for row, gap in zip(by_size.itertuples(), estimates_in(by_size), strict=True):
            losses = [f"{row.loss:.4f}", f"{row.baseline_loss:.4f}"]
            rows.append([names[variant], printable(row.Index), str(row.pairs), *losses, gap.show("+.4f")])
    if len(rows) > MOST_ROWS_LISTED:
        return None
    title = f"Loss against {names[findings.baseline]}, in {findings.source.loss_unit}, on the seeds that both have"
    return Table(title, ["variant", "size", "pairs", "loss", "baseline", "gap (95% over seeds)"], rows, keys=2)


def verdicts(findings: Findings, names: DisplayNames) -> Table | None:
    """Where there is no multiplier, ranks the variants by their gaps, with the intervals that the verdicts rest on."""
    if findings.multipliers or len(findings.comparisons) < 2:
        return None
    by_variant = paired_gaps_of(findings)
    rows = []
    for variant in sorted(by_variant, key=lambda variant: by_variant[variant].value.mean()):
        for row in by_variant[variant].dropna(subset="low").itertuples():
            gap = Estimate(row.value, row.corrected_low, row.corrected_high)
            rows.append([names[variant], printable(row.Index), gap.show("+.4f"), str(row.verdict)])
    if len(rows) > MOST_ROWS_LISTED:
        return None
    title = f"Ranking by the gap in loss (95% intervals that hold for all {len(findings.comparisons)} variants at once)"
    return Table(title, ["variant", "size", "corrected gap", "verdict"], rows, keys=2)


def against_best_shape(findings: Findings, names: DisplayNames) -> Table | None:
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


def means(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists the losses at the sizes that have no gap. The table of gaps has the others."""
    runs = findings.selection.runs
    with_gaps = {size for by_size in paired_gaps_of(findings).values() for size in by_size.index}
    losses = findings.losses.drop(index=list(with_gaps), errors="ignore").dropna(axis="columns", how="all")
    if runs.cell.nunique() > MOST_SIZES_LISTED:
        return None
    rows = [[printable(size), *(Estimate(loss).show(".4f") for loss in row)] for size, row in losses.iterrows()]
    title = f"Loss in {findings.source.loss_unit}, averaged over seeds"
    return Table(title, ["size", *(names[variant] for variant in losses)], rows)


def costs(findings: Findings, names: DisplayNames) -> Table | None:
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
