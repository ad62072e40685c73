"""All that an analysis found. The report is made from this, and so is fit.json."""

import dataclasses

import numpy as np
import numpy.typing as npt
import pandas as pd

from analysis.compare.comparison import Comparison
from analysis.compare.horizons import Lengths
from analysis.compare.multiplier import Multiplier
from analysis.compare.record import Alternative, Depths, Outlier
from analysis.compare.scores import ScoreFindings
from analysis.compare.trial_summary import TrialSummary
from analysis.fits.base import Fit, last_checkpoints
from analysis.fits.forms import Form, Law
from analysis.sources.run_table import Runs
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

    wants_a_law: bool
    """Whether the user or the study asked for laws. An ablation, for one, does not."""

    refusals: dict[str, str]
    """For each variant that is not in `fits`, the cause."""

    outliers: list[Outlier] = dataclasses.field(default_factory=list)
    """The runs that stand out. They are part of every fit and comparison."""

    tuning: TrialSummary | None = None
    """The trials, if there are any."""

    lengths: dict[str, Lengths] = dataclasses.field(default_factory=dict)
    """For a study with several horizons, each variant but the baseline at each of them."""

    surfaces: dict[str, Fit] = dataclasses.field(default_factory=dict)
    """For such a study, each variant's law L(N, D) through all its branches, if they are enough for one."""

    surface_refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each variant whose branches are not, the cause."""

    alternatives: dict[str, list[Alternative]] = dataclasses.field(default_factory=dict)
    """For a tuned study, each comparison at the neighbours of the chosen values."""

    depths: Depths | None = None
    """For a study of depth, the comparisons across its shapes."""

    scores: ScoreFindings = dataclasses.field(default_factory=lambda: ScoreFindings([], []))
    """The comparisons on a study's further corpora and tasks."""

    @property
    def form(self) -> Form:
        """The form of the laws."""
        return self.law.form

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
