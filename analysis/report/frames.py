"""The findings as data frames of numbers, for Python and for the report's CSV files."""

import math

import pandas as pd

from analysis.compare.findings import Findings
from analysis.compare.multiplier import Multiplier
from analysis.compare.record import Interval
from analysis.report.views import gaps_at_all_horizons

_RUN = ["variant", "size", "seed"]


def fits_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each fitted variant: each parameter, the ends of its interval, and the held-out error."""
    rows = {}
    for variant, fit in findings.fits.items():
        row: dict[str, float | None] = {}
        for name, estimate in fit.parameters.items():
            row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        row["held_out_error"] = fit.held_out.error if fit.held_out else None
        rows[variant] = row
    return _by_variant(rows)


def multipliers_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each variant that has a multiplier: pooled, at one compute, and in wall-clock time."""
    rows = {}
    for variant, multiplier in findings.multipliers.items():
        comparison = findings.comparisons[variant]
        at = findings.along_compute(variant, findings.at).iloc[0]
        rows[variant] = {
            **_headline(multiplier),
            "method": str(multiplier.method),
            "seeds_needed": multiplier.seeds_needed,
            "lost_pairs": comparison.lost_pairs,
            **{f"at_{key}": at[key] for key in ("flops", "value", "low", "high", "extrapolated")},
        }
        if comparison.seconds:
            rows[variant] |= _headline(comparison.seconds, prefix="wall_clock_")
    return _by_variant(rows)


def gaps_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each variant and each size that it shares with the baseline."""
    gaps = {variant: one.drop(columns="error") for variant, one in gaps_at_all_horizons(findings).items()}
    return _stack(gaps)


def horizons_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each variant and each horizon at which it has a multiplier."""
    rows = []
    for variant, lengths in findings.lengths.items():
        for horizon, multiplier in lengths.multipliers.items():
            rows.append({"variant": variant, "horizon": horizon, **_headline(multiplier)})
    return pd.DataFrame(rows)


def effort_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each variant of a tuned study: its trials, and what they cost."""
    efforts = findings.tuning.efforts if findings.tuning else {}
    rows = [{"variant": name, **dict(one), "settings": " ".join(one.settings)} for name, one in efforts.items()]
    return pd.DataFrame(rows)


def neighbours_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each comparison at each neighbour of the values that tuning chose."""
    rows = []
    for variant, alternatives in findings.alternatives.items():
        for one in alternatives:
            row = {"variant": variant, **one.model_dump(exclude={"multiplier", "gap", "verdict"})}
            row["values"] = " ".join(one.values)
            rows.append(row | dict(one.multiplier) | {"gap": one.gap, "verdict": one.verdict})
    return pd.DataFrame(rows)


def scores_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each further score and each variant but the baseline."""
    rows = [one.model_dump(mode="json") for one in findings.scores.comparisons]
    # A multiplier that is not there still has its columns.
    lacking = dict.fromkeys(Interval.model_fields, math.nan)
    filled = [row | {key: row[key] or lacking for key in ("multiplier", "corrected_multiplier")} for row in rows]
    return pd.json_normalize(filled, sep="_")


def residuals_frame(findings: Findings) -> pd.DataFrame:
    """Returns a row for each fitted point: its loss, the law's, and their difference."""
    cells = {variant: fit.cells[["flops", "loss", "predicted"]] for variant, fit in findings.fits.items()}
    return _stack({variant: one.assign(residual=one.loss - one.predicted) for variant, one in cells.items()})


def runs_frame(findings: Findings) -> pd.DataFrame:
    """Returns the finished runs, at every horizon."""
    return _with_whole_seeds(findings.selection.all_runs).reset_index(drop=True)


def curves_frame(findings: Findings) -> pd.DataFrame:
    """Returns the logged steps of the runs that were selected, those that diverged included."""
    curves = findings.source.curves
    if curves.empty:
        return pd.DataFrame(columns=[*_RUN, "step", "tokens", "flops", "loss", "val_loss"])
    selected = pd.concat([findings.selection.all_runs[_RUN], findings.selection.lost[_RUN]])
    is_selected = pd.MultiIndex.from_frame(curves[_RUN].astype(str)).isin(
        pd.MultiIndex.from_frame(selected.astype(str))
    )
    return _with_whole_seeds(curves[is_selected]).reset_index(drop=True)


def _with_whole_seeds(frame: pd.DataFrame) -> pd.DataFrame:
    """The analysis holds seeds as text, since a table may label its repeats in any way. Users expect numbers."""
    seeds = [int(seed) if seed.removeprefix("-").isdecimal() else seed for seed in frame.seed.astype(str)]
    return frame.assign(seed=seeds)


def _headline(multiplier: Multiplier, prefix: str = "") -> dict[str, object]:
    estimate = multiplier.estimate
    values = {"value": estimate.value, "low": estimate.low, "high": estimate.high, "verdict": str(multiplier.verdict)}
    return {prefix + key: value for key, value in values.items()}


def _by_variant(rows: dict) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variant")


def _stack(by_variant: dict[str, pd.DataFrame]) -> pd.DataFrame:
    filled = {variant: frame for variant, frame in by_variant.items() if len(frame)}
    return pd.concat(filled, names=["variant", "size"]).reset_index() if filled else pd.DataFrame()
