"""The report's tables in order, and those of multipliers, laws and diagnostics."""

from analysis.compare.findings import Findings
from analysis.compare.growth import growth_with_depth
from analysis.fits.base import Fit
from analysis.fits.estimates import Estimate
from analysis.fits.forms import FORMULAS, Form
from analysis.report.labels import DisplayNames, printable
from analysis.report.tables import losses, tuning
from analysis.report.tables.table import MOST_SIZES_LISTED, Table
from analysis.report.views import estimates_in, show_ratio
from analysis.sources.names import count_label

_GROWTH = {"hidden state": "hidden_rms", "outputs": "output_rms", "gradients": "sublayer_grad_norm"}


def tables(findings: Findings, names: DisplayNames) -> list[Table]:
    """Returns the tables that have rows, the most telling first."""
    makers = (
        *(_multipliers, _wall_clock, _by_horizon, _by_size),
        *(losses.gaps, losses.verdicts, losses.against_best_shape, losses.means, losses.costs),
        *(_fits, _surfaces, _allocation),
        *(tuning.choices, tuning.effort, tuning.sensitivity, tuning.neighbours),
        *(_growth, _scores),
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
    if len(sizes) > MOST_SIZES_LISTED:
        return None
    rows = []
    for size in sizes:
        cells = [show_ratio(column[size]) if size in column else "-" for column in columns.values()]
        rows.append([printable(size), *cells])
    title = "Compute multiplier by size (95% over seeds). Unlike a gap in loss, it charges for extra FLOPs"
    return Table(title, ["size", *(names[variant] for variant in columns)], rows)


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
