"""All that an analysis found. The report is made from this, and so is fit.json."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from analysis.compare import record
from analysis.compare.alternatives import Alternative
from analysis.compare.comparison import Comparison
from analysis.compare.depths import Depths
from analysis.compare.lengths import Lengths
from analysis.compare.method import ON_DEPTHS, describe_horizons, describe_method
from analysis.compare.multiplier import Multiplier
from analysis.compare.outliers import Outlier
from analysis.compare.sensitivity import rate_sensitivity
from analysis.compare.tuning import Tuning
from analysis.fits.base import Fit, last_checkpoints
from analysis.fits.forms import Form, Law
from analysis.fits.stats import Estimate
from analysis.sources.runs import Runs
from analysis.sources.selection import Selection


@dataclasses.dataclass(repr=False)
class Findings:
    """The laws of all variants, and each variant's comparison with the baseline."""

    source: Runs
    """Everything that was read."""

    selection: Selection
    """The part of it that was analysed."""

    law: Law
    """The law that was fitted, or that would have been."""

    variants: list[str]
    """Their names, the baseline's first."""

    baseline: str | None
    """The variant that the others are compared with, if there is one."""

    fits: dict[str, Fit]
    """The law of each variant that has enough sizes for one."""

    comparisons: dict[str, Comparison]
    """Each variant but the baseline."""

    at: float
    """The FLOPs at which multipliers and allocations are read. It is NaN if the source gives no compute."""

    warnings: list[str]
    """Whole sentences on everything that a reader of the numbers should know."""

    no_law: str | None = None
    """A sentence on why `fits` is empty, if it is."""

    outliers: list[Outlier] = dataclasses.field(default_factory=list)
    """The runs that stand out. They are part of every fit and comparison."""

    lengths: dict[str, Lengths] = dataclasses.field(default_factory=dict)
    """For a study with several horizons, each variant but the baseline at each of them."""

    surfaces: dict[str, Fit] = dataclasses.field(default_factory=dict)
    """For such a study, each variant's law L(N, D) through all its branches, if they are enough for one."""

    tuning: Tuning | None = None
    """The trials, if there are any."""

    alternatives: dict[str, list[Alternative]] = dataclasses.field(default_factory=dict)
    """For a tuned study, each comparison at the neighbours of the chosen values."""

    depths: Depths | None = None
    """For a study of depth, the comparisons across its shapes."""

    @property
    def form(self) -> Form:
        """The form of the laws."""
        return self.law.form

    @property
    def formula(self) -> str:
        """The law in one line of plain text."""
        return self.law.formula

    @property
    def floor(self) -> float | None:
        """The value at which the user pinned E, if any."""
        return self.law.floor

    @property
    def tie_exponents(self) -> bool:
        """Whether the user held beta equal to alpha."""
        return self.law.tie_exponents

    @property
    def method(self) -> str:
        """A paragraph on how the numbers of this analysis were computed."""
        method = describe_method(self.law if self.fits else None, self.comparisons)
        if self.depths and self.comparisons:
            return f"{method} {ON_DEPTHS}"
        if self.selection.horizon is None:
            return method
        return f"{method} {describe_horizons(self.selection.horizon, bool(self.surfaces), self.lengths)}"

    @property
    def multipliers(self) -> dict[str, Multiplier]:
        """The multiplier in FLOPs of each variant that has one."""
        return {name: comparison.flops for name, comparison in self.comparisons.items() if comparison.flops}

    @property
    def losses(self) -> pd.DataFrame:
        """The mean loss, with a row for each size and a column for each variant.

        Seeds differ by as much as variants do, so a size is averaged over the seeds that all its variants have. Only
        if there is no such seed does each variant keep its own.
        """
        runs = last_checkpoints(self.selection.runs)
        variants_at_size = runs.groupby("cell").variant.transform("nunique")
        is_shared = runs.groupby(["cell", "seed"]).variant.transform("nunique") == variants_at_size
        size_has_a_shared_seed = is_shared.groupby(runs.cell).transform("any")
        compared = runs[is_shared | ~size_has_a_shared_seed]
        means = compared.pivot_table("loss", index="cell", columns="variant", aggfunc="mean")
        return means.loc[runs.cell.unique(), [name for name in self.variants if name in means]]

    @property
    def dynamics(self) -> pd.DataFrame:
        """The magnitudes by sublayer, at the largest size that has them."""
        lines = self.source.dynamics
        if lines.empty:
            return lines
        measured = set(lines["size"])
        sizes = [size for size in self.selection.runs["size"].unique() if size in measured]
        is_shown = lines["size"].isin(sizes[-1:]) & lines.variant.isin(self.variants)
        return lines[is_shown].dropna(axis=1, how="all")

    def along_compute(self, variant: str, flops: npt.ArrayLike) -> pd.DataFrame:
        """Returns the multiplier at each of `flops`, with `value`, `low`, `high`, `extrapolated` and `flops`."""
        costs = np.atleast_1d(np.asarray(flops, float))
        return self.multipliers[variant].along(costs).assign(flops=costs)

    def to_record(self) -> record.FitRecord:
        """Returns the content of fit.json."""
        lost_runs = self.selection.lost.reindex(columns=list(record.LostRunRecord.model_fields))
        gaps_without_outliers = {}
        for name, comparison in self.comparisons.items():
            if comparison.without_outliers:
                gaps_without_outliers[name] = _gap_records(comparison.without_outliers)
        return record.FitRecord(
            form=self.form,
            flop_convention=self.selection.convention,
            baseline=self.baseline,
            fits={name: _law_record(fit, self.at) for name, fit in self.fits.items()},
            multipliers={name: _compute_record(self.comparisons[name], self.at) for name in self.multipliers},
            gaps={name: _gap_records(comparison) for name, comparison in self.comparisons.items()},
            scores=[record.ScoreRecord(**row) for row in self.source.scores.to_dict("records")],
            lost_runs=[record.LostRunRecord(**row) for row in lost_runs.to_dict("records")],
            unstable={name: record.InstabilityRecord(**one._asdict()) for name, one in self.selection.unstable.items()},
            warnings=self.warnings,
            no_law=self.no_law,
            differences={name: comparison.differences for name, comparison in self.comparisons.items()},
            outliers=[record.OutlierRecord(**dataclasses.asdict(outlier)) for outlier in self.outliers],
            gaps_without_outliers=gaps_without_outliers,
            loss_unit=self.source.loss_unit,
            validation_set=self.source.validation_set,
            is_earlier=self.source.is_earlier,
            horizons=self._horizons_record(),
            tuning=self._tuning_record(),
            depths=_depths_record(self.depths) if self.depths else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of fit.json as plain values."""
        return self.to_record().to_stored_json()

    def _horizons_record(self) -> record.HorizonsRecord | None:
        if self.selection.horizon is None:
            return None
        return record.HorizonsRecord(
            main=self.selection.horizon,
            laws={name: _law_record(fit, self.at) for name, fit in self.surfaces.items()},
            variants={name: _lengths_record(lengths) for name, lengths in self.lengths.items()},
        )

    def _tuning_record(self) -> record.TuningRecord | None:
        if self.tuning is None or not self.tuning.efforts:
            return None
        return record.TuningRecord(
            effort={name: record.EffortRecord(**effort._asdict()) for name, effort in self.tuning.efforts.items()},
            neighbours={name: list(map(_neighbour_record, found)) for name, found in self.alternatives.items()},
            rate_sensitivity={name: _interval(rate_sensitivity(self.tuning, name)) for name in self.variants},
        )


def _depths_record(depths: Depths) -> record.DepthsRecord:
    against_best = {}
    for variant, by_shape in depths.against_best.items():
        against_best[variant] = [
            record.AgainstBestRecord(size=shape, verdict=verdict, **dict(_interval(gap)))
            for shape, (gap, verdict) in by_shape.items()
        ]
    return record.DepthsRecord(
        blocks=depths.blocks, best_shape=depths.best_shape, helps_from=depths.helps_from, against_best=against_best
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
    return record.LengthsRecord(by_horizon=by_horizon, per_doubling=_interval(trend.per_doubling), sign=trend.sign)


def _neighbour_record(alternative: Alternative) -> record.NeighbourRecord:
    neighbour = alternative.neighbour
    return record.NeighbourRecord(
        arm=alternative.arm,
        setting=neighbour.setting,
        step=neighbour.step,
        values=neighbour.values,
        loss_change=neighbour.loss_change,
        sizes=neighbour.sizes,
        diverged=neighbour.diverged,
        ties=neighbour.ties,
        multiplier=_interval(alternative.multiplier),
        gap=alternative.gap,
        verdict=alternative.verdict,
    )


def _law_record(fit: Fit, at: float) -> record.LawRecord:
    held_out = None
    if fit.held_out:
        size, predicted, measured = fit.held_out
        held_out = record.HeldOutRecord(size=size, predicted=predicted, measured=measured, error=predicted - measured)
    cells = fit.cells.assign(size=fit.cells.index, residual=fit.cells.loss - fit.cells.predicted)
    return record.LawRecord(
        **{name: estimate.value for name, estimate in fit.parameters.items()},
        intervals={name: (estimate.low, estimate.high) for name, estimate in fit.parameters.items()},
        errors={name: estimate.error for name, estimate in fit.parameters.items()},
        held_out=held_out,
        optimal=record.OptimalRecord(flops=at, **fit.allocation.at(at)) if fit.allocation else None,
        residuals=[record.ResidualRecord(**cell) for cell in cells.to_dict("records")],
    )


def _interval(estimate: Estimate) -> record.Interval:
    return record.Interval(value=estimate.value, low=estimate.low, high=estimate.high)


def _multiplier_record(multiplier: Multiplier) -> record.MultiplierRecord:
    smallest, largest = multiplier.ends
    trend = record.TrendRecord(
        **dict(_interval(multiplier.trend)),
        sign=multiplier.trend_sign,
        smallest=_interval(smallest),
        largest=_interval(largest),
    )
    return record.MultiplierRecord(
        **dict(_interval(multiplier.estimate)),
        verdict=multiplier.verdict,
        method=multiplier.method,
        seeds_needed=multiplier.seeds_needed,
        per_size=[record.SizeRecord(size=size, **dict(_interval(one))) for size, one in multiplier.per_size.items()],
        comparisons=multiplier.comparisons,
        corrected=_interval(multiplier.corrected),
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
