"""Measuring the noise in the runs of a small study, so that a larger one can be planned."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from analysis.compare.baseline_curve import measure_distances
from analysis.compare.detection import PAPERS_EXPONENT, PAPERS_MISFIT, Noise
from analysis.compare.pairs import VariantRuns, pair_up
from analysis.compare.unmatched import Ladder
from analysis.fits.estimates import ROUNDING, SIGNIFICANCE, Line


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
