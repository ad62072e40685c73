"""Finding the runs whose loss stands far from that of their peers, such as one that blew up and half recovered.

They are only named. Whether such a run is an accident or the variant's own instability is for the user to judge.
"""

import itertools
from collections.abc import Hashable

import numpy as np
import pandas as pd

from analysis.compare.pairs import Size, VariantRuns, pair_up, size_positions
from analysis.compare.record import Outlier
from analysis.fits.estimates import Vector
from analysis.sources.run_table import Runs

# An outlier lies this many standard deviations away. The deviation comes from a median, so that it hides no outlier.
_DEVIATIONS = 8
# That median rests on few runs and can be small by chance, so an outlier is also off by this share of its loss.
_LEAST_AMONG_SEEDS = 0.02
_LEAST_AMONG_SIZES = 0.03
_MEDIAN_OF_ABSOLUTE_NORMAL = 0.6745


def find_outliers(source: Runs, runs: pd.DataFrame, baseline: str | None) -> list[Outlier]:
    """Returns the outliers among `runs`, which have one row each.

    A run is judged by the other seeds of its size. If it has none, its gap to the baseline is judged by the gaps at
    the other sizes.
    """
    expected_losses = _among_seeds(runs)
    others = runs.drop(index=list(expected_losses))
    if baseline is not None:
        baseline_runs = others[others.variant == baseline]
        for _, variant_runs in others[others.variant != baseline].groupby("variant", sort=False):
            expected_losses = _among_sizes(baseline_runs, variant_runs) | expected_losses
    outliers = []
    for label, run in runs[runs.index.isin(expected_losses)].iterrows():
        name = {"variant": run.variant, "size": run.cell, "seed": run.seed, "place": source.place(run)}
        outliers.append(Outlier(**name, loss=run.loss, expected=expected_losses[label], label=label))
    return outliers


def _is_far(deviations: Vector, typical_deviation: float, least: float) -> np.ndarray:
    return np.abs(deviations) > max(_DEVIATIONS * typical_deviation, least)


def _among_seeds(runs: pd.DataFrame) -> dict[Hashable, float]:
    """Returns the expected loss of each run that stands out from the other seeds of its variant and size."""
    with_peers = runs[runs.duplicated(["variant", "cell"], keep=False)]
    groups = [np.log(losses) for _, losses in with_peers.groupby(["variant", "cell"]).loss]
    differences = []
    for log_losses in groups:
        # A few dozen seeds say enough about the scatter, and all pairs of thousands would take long.
        some = np.sort(log_losses.to_numpy())[:: 1 + len(log_losses) // 32]
        differences += [second - first for first, second in itertools.combinations(some, 2)]
    if len(differences) < 2:
        return {}
    typical = np.quantile(differences, 0.5, method="lower") / _MEDIAN_OF_ABSOLUTE_NORMAL / np.sqrt(2)

    expected_losses: dict[Hashable, float] = {}
    for log_losses in groups:
        # Of two seeds that disagree, the higher is taken to be the odd one: training fails upward.
        centre = np.quantile(log_losses, 0.5, method="lower")
        is_far = _is_far(log_losses.to_numpy() - centre, typical, _LEAST_AMONG_SEEDS)
        expected_losses |= dict.fromkeys(log_losses.index[is_far], float(np.exp(centre)))
    return expected_losses


def _among_sizes(baseline: pd.DataFrame, variant: pd.DataFrame) -> dict[Hashable, float]:
    """Returns the expected loss of each lone run whose gap stands out from the other sizes' gaps."""
    sizes = pair_up(VariantRuns.of(baseline, "flops"), VariantRuns.of(variant, "flops"))
    if len(sizes) < 3:
        return {}
    baseline_losses = np.array([np.log(size.baseline.loss).mean() for size in sizes])
    variant_losses = np.array([np.log(size.variant.loss).mean() for size in sizes])
    gaps = variant_losses - baseline_losses
    deviations = gaps - np.median(gaps)
    typical = float(np.median(np.abs(deviations))) / _MEDIAN_OF_ABSOLUTE_NORMAL
    is_far = _is_far(deviations, typical, _LEAST_AMONG_SIZES)

    expected_losses: dict[Hashable, float] = {}
    for index in np.flatnonzero(is_far):
        # The odd run is the one that lies farther from the line through its own variant's other sizes.
        baseline_miss = _misses(sizes, baseline_losses, ~is_far)[index]
        variant_miss = _misses(sizes, variant_losses, ~is_far)[index]
        if variant_miss >= baseline_miss:
            suspects = variant[variant.cell == sizes[index].name]
            expected = variant_losses[index] - deviations[index]
        else:
            suspects = baseline[baseline.cell == sizes[index].name]
            expected = baseline_losses[index] + deviations[index]
        if len(suspects) == 1:  # Seeds that agree with each other are a finding, and no accident.
            expected_losses[suspects.index[0]] = float(np.exp(expected))
    return expected_losses


def _misses(sizes: list[Size], log_losses: Vector, is_trusted: np.ndarray) -> Vector:
    """Returns how far each size lies from a line through the trusted ones."""
    positions = size_positions(sizes)
    design = np.vander(positions - positions.mean(), 2)
    line, *_ = np.linalg.lstsq(design[is_trusted], log_losses[is_trusted])
    return np.abs(log_losses - design @ line)
