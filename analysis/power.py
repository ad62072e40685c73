"""Seeds before compute: what a planned study could detect, from a pilot's runs or a stated noise."""

import bisect
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from analysis.compare.assemble import choose_baseline
from analysis.compare.baseline_curve import measure_distances
from analysis.compare.detection import PAPERS_EXPONENT, PAPERS_MISFIT, Noise, detectable_log_multiplier
from analysis.compare.multiplier import LEAST_SIZES
from analysis.compare.pairs import VariantRuns, pair_up
from analysis.compare.unmatched import Ladder
from analysis.compare.verdict import MAX_SEEDS, POWER
from analysis.fits.base import count_distinct, last_checkpoints
from analysis.fits.estimates import ROUNDING, SIGNIFICANCE, Line
from analysis.report.views import counted
from analysis.sources.names import listing
from analysis.sources.reading import read_source
from analysis.sources.selection import select
from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.records.files import Record

__all__ = ["Forecast", "Noise", "forecast", "pilot_noise"]

MULTIPLIERS = (1.1, 1.25)
# To detect only a multiplier beyond this is to detect nothing.
_LARGEST_MULTIPLIER = 100


class Forecast(Record):
    """What a planned study could detect. To detect a multiplier is to give it the verdict `better`."""

    power: float
    """The chance of detection that the other fields aim at."""

    noise: float
    """The standard deviation in nats of the gap between the two runs of a pair."""

    slope: float
    """The fall of the loss in nats when compute grows by a factor of e."""

    is_papers_slope: bool
    """Whether that slope is assumed from the paper's curve, and was not measured in a pilot."""

    seeds: int
    """The planned seeds at each size."""

    comparisons: int
    """The number of variants that the verdict is corrected for."""

    is_ladder: bool
    """Whether there are sizes enough for a multiplier. If not, one stands for the gap in loss that it is worth."""

    detectable: float | None
    """The least multiplier that the planned seeds detect, if there is any."""

    seeds_needed: dict[str, int | None]
    """The seeds at each size that detect 1.1 and 1.25. It is None where no number would."""

    def describe(self) -> str:
        """Returns the forecast as a paragraph."""
        subject = f"With {counted(self.seeds, 'seed')}, the study"
        if self.detectable is None:
            sentences = [f"{subject} cannot be expected to give a verdict."]
        else:
            sentences = [f"{subject} has a chance of {self.power:.0%} to detect a multiplier of {self.detectable:.2f}."]
        for multiplier, seeds in self.seeds_needed.items():
            needs = "more sizes or less noise, as no number of seeds would do"
            sentences.append(f"A multiplier of {multiplier} needs {counted(seeds, 'seed') if seeds else needs}.")
        if not self.is_ladder:
            sentences.append("With fewer than three sizes, what is detected is the gap in loss that it is worth.")
        if self.comparisons > 1:
            sentences.append(f"This allows for {self.comparisons} variants.")
        curve = "on the paper's curve" if self.is_papers_slope else "in the pilot"
        sentences.append(
            f"It assumes that the gap between paired runs deviates by {self.noise:.2g} nats, and that twice the "
            f"compute lowers the loss by {math.log(2) * self.slope:.2g}, as {curve}."
        )
        return " ".join(sentences)


def forecast(noise: Noise, flops: Sequence[float], seeds: int, comparisons: int) -> Forecast:
    """Says which multiplier a planned study could detect, and how many seeds 1.1 and 1.25 need.

    Args:
        noise: From `pilot_noise` or `Noise.stated`.
        flops: The baseline's compute at each size. Of several horizons, give the longest.
        seeds: The planned seeds at each size.
        comparisons: The number of variants besides the baseline, which is 1 or more.
    """
    costs = np.array(flops, float)

    @functools.cache
    def detectable_with(count: int) -> float:
        return detectable_log_multiplier(noise, costs, count, comparisons)

    def seeds_for(multiplier: float) -> int | None:
        counts = range(1, MAX_SEEDS + 1)
        first = bisect.bisect_left(counts, True, key=lambda count: detectable_with(count) <= math.log(multiplier))
        return counts[first] if first < len(counts) else None

    can_detect = detectable_with(seeds) < math.log(_LARGEST_MULTIPLIER)
    return Forecast(
        power=POWER,
        noise=math.hypot(noise.pair, noise.of_size, noise.of_seed),
        slope=noise.slope,
        is_papers_slope=noise.is_papers_slope,
        seeds=seeds,
        comparisons=comparisons,
        is_ladder=count_distinct(costs) >= LEAST_SIZES,
        detectable=math.exp(detectable_with(seeds)) if can_detect else None,
        seeds_needed={f"{multiplier:g}": seeds_for(multiplier) for multiplier in MULTIPLIERS},
    )


def pilot_noise(source: str | Path) -> Noise:
    """Measures the noise in a pilot, which is a study's folder or any table that `fit` reads without options.

    Raises:
        UserError: The source cannot be read, or has too few runs to show any noise.
    """
    pilot, _ = read_source(source, {}, {}, [], False)
    for notice in pilot.notices:
        warn(notice)
    selection = select(pilot, [], "full", ())
    if selection.unstable:
        warn(f"The noise leaves out {listing(selection.unstable)}, of which some runs collapsed or diverged.")
    runs = last_checkpoints(selection.runs[~selection.runs.variant.isin(list(selection.unstable))])
    by_variant = dict(list(runs.groupby("variant", sort=False)))
    noise = None
    if by_variant:
        baseline = by_variant.pop(choose_baseline(pilot, list(by_variant), None) or next(iter(by_variant)))
        noise = measure_noise(baseline, list(by_variant.values()))
    if noise is None:
        raise UserError(
            f"{source} is too small a pilot to show any noise. It needs finished runs of two seeds, "
            "or of two variants at three sizes. An unstable variant does not count."
        )
    return noise


class _Squares(NamedTuple):
    """A sum of squared deviations, and its degrees of freedom."""

    total: float = 0.0
    dof: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.dof


class _Scatter(NamedTuple):
    """An analysis of variance of one variant's gaps, of sizes by seeds."""

    of_sizes: _Squares
    of_seeds: _Squares
    residual: _Squares
    sizes: int
    seeds: float


def measure_noise(baseline: pd.DataFrame, variants: Sequence[pd.DataFrame]) -> Noise | None:
    """Returns the noise that a pilot shows, or None if it has neither two seeds nor three sizes of paired runs.

    Args:
        baseline: The baseline's finished runs, a row each.
        variants: Those of each other variant. Without any, two runs of a pair are taken to be independent.
    """
    ladder = Ladder.of(VariantRuns.of(baseline, "flops"))
    slope = _slope(ladder)
    of_variants = [_scatter_of_gaps(baseline, variant) for variant in variants]
    scatters = [scatter for scatter in of_variants if scatter is not None]
    parts = _parts_of_gaps(scatters) if scatters else _parts_of_lone_runs(baseline)
    if parts is None or not parts["pair"] > ROUNDING:
        return None
    assumed_slope = PAPERS_EXPONENT * float(baseline.loss.mean())
    return Noise(**parts, slope=slope or assumed_slope, misfit=_misfit(ladder), is_papers_slope=slope is None)


def _slope(ladder: Ladder) -> float | None:
    """Returns the one slope at which the noise is worth as much compute as it is at the sizes' own slopes."""
    if ladder.sizes < 2:
        return None
    distances = measure_distances(ladder.cost, ladder.loss, ladder.cost, ladder.loss)
    if distances is None:
        return None
    slopes = distances.slopes * np.exp(ladder.loss)
    return float(np.mean(slopes**-2) ** -0.5)


def _misfit(ladder: Ladder) -> float:
    if ladder.sizes < 3:
        return PAPERS_MISFIT
    return math.sqrt(Line(ladder.cost, ladder.loss).residual_variance) * math.exp(ladder.loss.mean())


def _scatter_of_gaps(baseline: pd.DataFrame, variant: pd.DataFrame) -> _Scatter | None:
    rows = []
    for size in pair_up(VariantRuns.of(baseline, "flops"), VariantRuns.of(variant, "flops")):
        if size.seeds or size.pairs == 1:
            gaps = size.variant.loss - size.baseline.loss
            rows += [(size.name, seed, gap) for seed, gap in zip(size.seeds or [""], gaps, strict=True)]
    pairs = pd.DataFrame(rows, columns=["size", "seed", "gap"])
    sizes = pairs["size"].nunique()
    dof_within = len(pairs) - sizes
    if dof_within == 0 and sizes < 3:
        return None

    size_means = pairs.groupby("size").gap.transform("mean")
    deviations = pairs.gap - size_means
    of_sizes = _Squares(float(np.square(size_means - pairs.gap.mean()).sum()), sizes - 1)
    seed_means = deviations.groupby(pairs.seed).transform("mean")
    of_seeds = _Squares(float(np.square(seed_means).sum()), pairs.seed.nunique() - 1)
    if of_seeds.dof >= dof_within:  # No seed stands at several sizes.
        of_seeds = _Squares()
    residual = _Squares(float(np.square(deviations).sum()) - of_seeds.total, dof_within - of_seeds.dof)
    return _Scatter(of_sizes, of_seeds, residual, sizes, len(pairs) / sizes)


def _parts_of_gaps(scatters: Sequence[_Scatter]) -> dict[str, float]:
    """Sizes and seeds get a part of their own only where it is significant. Otherwise it counts as that of pairs."""
    of_sizes = _joined([scatter.of_sizes for scatter in scatters])
    of_seeds = _joined([scatter.of_seeds for scatter in scatters])
    residual = _joined([scatter.residual for scatter in scatters])
    # All variants share the baseline's noise, so m of them are worth as much as 4m / (m + 3) independent ones.
    worth = 4 / (len(scatters) + 3)

    parts = {}
    of_pairs = [residual]
    repeats = {"of_size": np.mean([one.seeds for one in scatters]), "of_seed": np.mean([one.sizes for one in scatters])}
    for name, squares in (("of_size", of_sizes), ("of_seed", of_seeds)):
        if _stands_out(squares, residual, worth):
            parts[name] = math.sqrt((squares.mean - residual.mean) / repeats[name])
        else:
            of_pairs.append(squares)
    pooled = _joined(of_pairs)
    return {"pair": math.sqrt(max(pooled.mean, 0)), "dof": worth * pooled.dof, **parts}


def _stands_out(squares: _Squares, residual: _Squares, worth: float) -> bool:
    if squares.dof == 0 or residual.dof == 0:
        return False
    ratio = squares.mean / max(residual.mean, ROUNDING**2)
    return bool(special.fdtrc(worth * squares.dof, worth * residual.dof, ratio) < SIGNIFICANCE)


def _parts_of_lone_runs(runs: pd.DataFrame) -> dict[str, float] | None:
    deviations = runs.loss - runs.groupby("cell").loss.transform("mean")
    squares = _Squares(float(np.square(deviations).sum()), len(runs) - runs.cell.nunique())
    if squares.dof == 0:
        return None
    return {"pair": math.sqrt(2 * squares.mean), "dof": squares.dof}


def _joined(parts: Sequence[_Squares]) -> _Squares:
    return _Squares(sum(part.total for part in parts), sum(part.dof for part in parts))
