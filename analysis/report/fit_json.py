"""The findings as the record that fit.json stores."""

import numpy as np

from analysis.compare import record
from analysis.compare.comparison import Comparison
from analysis.compare.findings import Findings
from analysis.compare.horizons import Lengths
from analysis.compare.multiplier import Multiplier
from analysis.compare.record import Interval
from analysis.compare.trial_summary import rate_sensitivity
from analysis.fits.base import Fit
from analysis.report.warnings import notes_of, on_missing_law, warnings_of
from analysis.sources.scores import one_row_each


def fit_record(findings: Findings) -> record.FitRecord:
    lost_runs = findings.selection.lost.reindex(columns=list(record.LostRunRecord.model_fields))
    gaps_without_outliers = {}
    for name, comparison in findings.comparisons.items():
        if comparison.without_outliers:
            gaps_without_outliers[name] = _gap_records(comparison.without_outliers)
    return record.FitRecord(
        form=findings.form,
        flop_convention=findings.selection.convention,
        baseline=findings.baseline,
        fits={name: _law_record(fit, findings.at) for name, fit in findings.fits.items()},
        multipliers={name: _compute_record(findings.comparisons[name], findings.at) for name in findings.multipliers},
        gaps={name: _gap_records(comparison) for name, comparison in findings.comparisons.items()},
        scores=[record.ScoreRecord(**row) for row in one_row_each(findings.source.frame).to_dict("records")],
        score_comparisons=findings.scores.comparisons,
        lost_runs=[record.LostRunRecord(**row) for row in lost_runs.to_dict("records")],
        unstable=findings.selection.unstable,
        warnings=warnings_of(findings),
        notes=notes_of(findings),
        no_law=on_missing_law(findings),
        differences={name: comparison.differences for name, comparison in findings.comparisons.items()},
        outliers=findings.outliers,
        gaps_without_outliers=gaps_without_outliers,
        loss_unit=findings.source.loss_unit,
        higher_is_better=findings.source.higher_is_better,
        validation_set=findings.source.validation_set,
        is_earlier=findings.source.is_earlier,
        horizons=_horizons_record(findings),
        tuning=_tuning_record(findings),
        depths=findings.depths,
    )


def _horizons_record(findings: Findings) -> record.HorizonsRecord | None:
    if findings.selection.horizon is None:
        return None
    return record.HorizonsRecord(
        main=findings.selection.horizon,
        laws={name: _law_record(fit, findings.at) for name, fit in findings.surfaces.items()},
        variants={name: _lengths_record(lengths) for name, lengths in findings.lengths.items()},
    )


def _tuning_record(findings: Findings) -> record.TuningRecord | None:
    if findings.tuning is None or not findings.tuning.efforts:
        return None
    return record.TuningRecord(
        effort=findings.tuning.efforts,
        neighbours=findings.alternatives,
        rate_sensitivity={name: Interval.of(rate_sensitivity(findings.tuning, name)) for name in findings.variants},
    )


def _law_record(fit: Fit, at: float) -> record.LawRecord:
    held_out = record.HeldOutRecord(**fit.held_out._asdict(), error=fit.held_out.error) if fit.held_out else None
    cells = fit.cells.assign(size=fit.cells.index, residual=fit.cells.loss - fit.cells.predicted)
    return record.LawRecord(
        **{name: estimate.value for name, estimate in fit.parameters.items()},
        intervals={name: (estimate.low, estimate.high) for name, estimate in fit.parameters.items()},
        errors={name: estimate.error for name, estimate in fit.parameters.items()},
        held_out=held_out,
        optimal=record.OptimalRecord(flops=at, **fit.allocation.at(at)) if fit.allocation else None,
        residuals=[record.ResidualRecord(**cell) for cell in cells.to_dict("records")],
    )


def _lengths_record(lengths: Lengths) -> record.LengthsRecord:
    by_horizon = [
        record.HorizonRecord(
            horizon=horizon,
            multiplier=_multiplier_record(comparison.flops) if comparison.flops else None,
            gaps=_gap_records(comparison),
            lost_pairs=comparison.lost_pairs,
        )
        for horizon, comparison in lengths.by_horizon.items()
    ]
    trend = lengths.trend
    return record.LengthsRecord(by_horizon=by_horizon, per_doubling=Interval.of(trend.per_doubling), sign=trend.sign)


def _multiplier_record(multiplier: Multiplier) -> record.MultiplierRecord:
    smallest, largest = multiplier.ends
    trend = record.TrendRecord.of(
        multiplier.trend,
        sign=multiplier.trend_sign,
        smallest=Interval.of(smallest),
        largest=Interval.of(largest),
    )
    return record.MultiplierRecord.of(
        multiplier.estimate,
        verdict=multiplier.verdict,
        method=multiplier.method,
        seeds_needed=multiplier.seeds_needed,
        per_size=[record.SizeRecord.of(one, size=size) for size, one in multiplier.per_size.items()],
        comparisons=multiplier.comparisons,
        corrected=Interval.of(multiplier.corrected),
        trend=trend,
        local_slope=multiplier.local_slope,
    )


def _compute_record(comparison: Comparison, at: float) -> record.ComputeMultiplierRecord:
    assert comparison.flops is not None
    (at_compute,) = comparison.flops.along(np.array([at], float)).to_dict("records")
    cleaned = comparison.without_outliers
    return record.ComputeMultiplierRecord(
        **dict(_multiplier_record(comparison.flops)),
        at=record.AtRecord(flops=at, **at_compute),
        wall_clock=_multiplier_record(comparison.seconds) if comparison.seconds else None,
        lost_pairs=comparison.lost_pairs,
        without_outliers=_compute_record(cleaned, at) if cleaned and cleaned.flops else None,
    )


def _gap_records(comparison: Comparison) -> list[record.GapRecord]:
    return [record.GapRecord(size=size, **gap) for size, gap in comparison.gaps.to_dict("index").items()]
