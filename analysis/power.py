"""Seeds before compute: what a planned study could detect, from a pilot's runs or a stated noise."""

import bisect
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from analysis.compare.assemble import choose_baseline
from analysis.compare.detection import Noise, detectable_log_multiplier
from analysis.compare.multiplier import LEAST_SIZES
from analysis.compare.pilot import measure_noise
from analysis.compare.verdict import MAX_SEEDS, POWER
from analysis.fits.base import count_distinct, last_checkpoints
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
