"""Setting a variant's runs against the baseline's, size by size and seed by seed, and the gap in loss at each size.

Two runs of one size and seed share their data order and most of their initial weights, so much of their noise cancels
in their difference. A seed that only one variant has is therefore left out: its noise would pass for an effect.

The multipliers by size take their intervals from the gaps here, so that the two agree on whether a size differs.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.fits.estimates import Estimate, Vector

NO_SEED = ""
_LEAST_SIZES_FOR_A_TREND = 4
# The candidates for the log of how much the variance changes from the smallest size to the largest.
_VARIANCE_TRENDS = np.linspace(-10, 10, 201)


class Pairing(enum.StrEnum):
    """How the runs of two variants were set against each other."""

    BY_SEED = "paired by size and seed"
    BY_SIZE = "paired by size"
    SEEDS_DIFFER = "unpaired seeds, matched by size"
    SIZES_DIFFER = "unpaired"


class VariantRuns(NamedTuple):
    """The runs of one variant, with an entry for each run."""

    size: Sequence[str]
    seed: Sequence[str]
    log_cost: Vector
    loss: Vector

    @classmethod
    def of(cls, runs: pd.DataFrame, cost: str) -> "VariantRuns":
        """Takes the runs from a frame. `cost` is its column `flops` or `seconds`."""
        log_cost = np.log(runs[cost].to_numpy(float))
        return cls(runs["cell"].tolist(), runs["seed"].tolist(), log_cost, runs["loss"].to_numpy(float))

    def rows_by_size(self) -> dict[str, list[int]]:
        """Returns the positions of each size's runs."""
        rows = collections.defaultdict(list)
        for row, size in enumerate(self.size):
            rows[size].append(row)
        return dict(rows)


class Sample(NamedTuple):
    """The runs of one variant at one size."""

    log_cost: Vector
    loss: Vector


class Scatter(NamedTuple):
    """How much the difference of two runs varies from seed to seed. The variance is NaN if `dof` is 0."""

    variance: float
    dof: int


@dataclasses.dataclass(frozen=True)
class Size:
    """Both variants at one size."""

    name: str
    baseline: Sample
    variant: Sample
    seeds: list[str]
    """The seeds that pair the two samples entry by entry. If there are none, each sample holds all of its runs."""

    pairing: Pairing
    """How the runs were set against each other."""

    @property
    def pairs(self) -> float:
        """The number of pairs. For unpaired runs it is the number of pairs that would be as precise."""
        return 2 / (1 / len(self.baseline.loss) + 1 / len(self.variant.loss))

    def scatter(self, loss_per_log_cost: float = 0.0) -> Scatter:
        """Returns the scatter of the gap in loss, with each run charged for its cost at the given rate."""
        baseline, variant = self.charged_losses(loss_per_log_cost)
        if self.seeds:
            dof = len(self.seeds) - 1
            squares = _sum_of_squares(variant - baseline)
        else:
            dof = len(baseline) + len(variant) - 2
            squares = 2 * (_sum_of_squares(baseline) + _sum_of_squares(variant))
        return Scatter(squares / dof if dof else math.nan, dof)

    def charged_losses(self, loss_per_log_cost: float) -> tuple[Vector, Vector]:
        """Returns both variants' losses plus a charge for each run's cost, since seconds vary between seeds too."""
        if loss_per_log_cost == 0:  # The cost may be unknown.
            return self.baseline.loss, self.variant.loss
        baseline = self.baseline.loss + loss_per_log_cost * self.baseline.log_cost
        variant = self.variant.loss + loss_per_log_cost * self.variant.log_cost
        return baseline, variant


def _sum_of_squares(values: Vector) -> float:
    deviations = values - values.mean()
    return float(deviations @ deviations)


def pair_up(baseline: VariantRuns, variant: VariantRuns) -> list[Size]:
    """Returns the sizes that both variants have, in the baseline's order, each with the seeds that both have."""
    variant_rows = variant.rows_by_size()
    sizes = []
    for name, baseline_rows in baseline.rows_by_size().items():
        if name in variant_rows:
            sizes.append(_pair_size(name, baseline, baseline_rows, variant, variant_rows[name]))
    return sizes


def _pair_size(
    name: str, baseline: VariantRuns, baseline_rows: list[int], variant: VariantRuns, variant_rows: list[int]
) -> Size:
    baseline_seeds = {baseline.seed[row] for row in baseline_rows}
    variant_seeds = {variant.seed[row] for row in variant_rows}
    shared = baseline_seeds & variant_seeds
    seeds = sorted(shared - {NO_SEED})
    if seeds:
        samples = [_by_seed(baseline, baseline_rows, seeds), _by_seed(variant, variant_rows, seeds)]
        return Size(name, samples[0], samples[1], seeds, Pairing.BY_SEED)
    all_of_baseline = Sample(baseline.log_cost[baseline_rows], baseline.loss[baseline_rows])
    all_of_variant = Sample(variant.log_cost[variant_rows], variant.loss[variant_rows])
    return Size(name, all_of_baseline, all_of_variant, [], Pairing.BY_SIZE if shared else Pairing.SEEDS_DIFFER)


def _by_seed(runs: VariantRuns, rows: list[int], seeds: list[str]) -> Sample:
    """Returns an entry for each of `seeds`. Repeats of one seed are averaged."""
    position = {seed: index for index, seed in enumerate(seeds)}
    used = [row for row in rows if runs.seed[row] in position]
    entries = [position[runs.seed[row]] for row in used]
    repeats = np.bincount(entries)
    return Sample(np.bincount(entries, runs.log_cost[used]) / repeats, np.bincount(entries, runs.loss[used]) / repeats)


def weakest_pairing(sizes: Sequence[Size]) -> Pairing:
    """Returns the pairing that describes a comparison: the loosest that any of its sizes needed."""
    used = {size.pairing for size in sizes}
    return max(used, key=list(Pairing).index)


def size_positions(sizes: Sequence[Size]) -> Vector:
    """Returns the log cost of each size, or its rank if the cost is unknown."""
    log_costs = np.array([size.baseline.log_cost.mean() for size in sizes], float)
    return log_costs if np.isfinite(log_costs).all() else np.arange(len(sizes), dtype=float)


class Gap(NamedTuple):
    """The variant's loss minus the baseline's at one size, and the degrees of freedom of its interval."""

    estimate: Estimate
    dof: float


def estimate_gaps(sizes: Sequence[Size], loss_per_log_cost: Vector | None = None) -> list[Gap]:
    """Returns each size's gap with an interval over its seeds. A size with one pair has no interval.

    Args:
        sizes: The paired runs.
        loss_per_log_cost: For each size, the rate at which the scatter of the runs' costs adds to that of their
            losses. By default it does not.
    """
    rates = np.zeros(len(sizes)) if loss_per_log_cost is None else loss_per_log_cost
    scatters = [size.scatter(rate) for size, rate in zip(sizes, rates, strict=True)]
    variances = np.array([scatter.variance for scatter in scatters], float)
    dofs = np.array([scatter.dof for scatter in scatters], float)

    has_seeds = dofs > 0
    positions = size_positions(sizes)[has_seeds]
    if len(np.unique(positions)) >= _LEAST_SIZES_FOR_A_TREND:
        variances[has_seeds], dofs[has_seeds] = _borrow_variance(positions, variances[has_seeds], dofs[has_seeds])

    gaps = []
    for size, variance, dof in zip(sizes, variances, dofs, strict=True):
        gap = size.variant.loss.mean() - size.baseline.loss.mean()
        gaps.append(Gap(Estimate.student(gap, np.sqrt(variance / size.pairs), dof), dof))
    return gaps


def _borrow_variance(positions: Vector, variances: Vector, dofs: Vector) -> tuple[Vector, Vector]:
    """Returns each size's variance and degrees of freedom, after it has learned from the other sizes.

    Three seeds say little about a variance, but one variance for all sizes is wrong too, as small models are noisier.
    So a power of the cost is fitted to the variances, by maximum likelihood. A size keeps its own if that is larger.
    """
    total_dof = dofs.sum()
    offsets = (positions - np.average(positions, weights=dofs)) / np.ptp(positions)
    shapes = np.exp(_VARIANCE_TRENDS[:, None] * offsets)
    levels = (variances / shapes) @ dofs / (total_dof - 2)  # The level and the trend each use a degree of freedom.
    likeliest = levels.argmin()
    fitted = levels[likeliest] * shapes[likeliest]

    # A fitted line is known best in the middle, so the sizes at its ends gain least.
    uncertainty = 1 / total_dof + offsets**2 / (dofs @ offsets**2)
    return np.maximum(fitted, variances), 1 / uncertainty
