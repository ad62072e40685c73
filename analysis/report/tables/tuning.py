"""Tables of a tuned study's trials."""

import math

from analysis.compare.findings import Findings
from analysis.compare.record import Alternative
from analysis.compare.sensitivity import rate_sensitivity
from analysis.fits.estimates import Estimate
from analysis.report.labels import DisplayNames, printable
from analysis.report.tables.table import MOST_ROWS_LISTED, Table
from analysis.report.views import counted
from analysis.sources.names import listing
from analysis.sources.rows.trials import keys_in
from attnres_jax.records.status import UNSTABLE

_SOURCE_OF_RATE = {
    "tuned": "trials",
    "edge": "trials, on the grid's edge",
    "fitted": "other sizes",
    "borrowed": "another variant",
}


def choices(findings: Findings, names: DisplayNames) -> Table | None:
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


def effort(findings: Findings, names: DisplayNames) -> Table | None:
    """Lists what was spent on tuning each variant."""
    if findings.tuning is None:
        return None
    rows = []
    for variant, spent in findings.tuning.efforts.items():
        settings = listing(map(printable, spent.settings), 20) or "-"
        seconds = Estimate(spent.seconds).show(",.0f")
        rows.append([names[variant], settings, str(spent.trials), f"{spent.flops:.3g}", seconds])
    return Table("Tuning effort", ["variant", "settings searched", "trials", "FLOPs", "device-seconds"], rows, keys=2)


def sensitivity(findings: Findings, names: DisplayNames) -> Table | None:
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


def neighbours(findings: Findings, names: DisplayNames) -> Table | None:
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
