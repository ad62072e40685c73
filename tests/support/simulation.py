"""Studies with a planted multiplier. Running this module prints a table of docs/explanations/statistics.md."""

import dataclasses
import sys

import numpy as np
import pandas as pd

from analysis.compare.comparison import comparable_runs
from analysis.compare.multiplier import estimate_multiplier
from analysis.compare.pairs import VariantRuns

FLOPS = 6 * np.array([194e6, 241e6, 296e6, 436e6, 528e6]) * np.array([38.7e9, 45.4e9, 62.1e9, 87.9e9, 119e9])
FOUR_DECADES = np.geomspace(1e17, 1e21, 5)
ALPHA = 0.057
STUDIES = 2000
SEED = 20260  # The estimator was chosen on other seeds.


def papers_curve(flops):
    return 1.891 * (flops / 8.64e19) ** -ALPHA


def curve_with_a_floor(flops):
    return 1.8 + 2 * (flops / 1e17) ** -0.17


@dataclasses.dataclass(frozen=True)
class Situation:
    """A kind of study. Noise is a deviation in nats. The multiplier and `run_noise` may have an entry per size."""

    multiplier: object = 1.25
    seeds: int = 3
    size_noise: float = 0.007  # Shared by all runs of a size.
    run_noise: object = 0.005
    tuning_noise: float = 0.0  # Shared by the seeds of one size and variant.
    seed_noise: float = 0.0  # Shared by the sizes of one seed and variant.
    flops: object = dataclasses.field(default_factory=FLOPS.copy)
    curve: object = papers_curve
    overhead: float = 1.0  # The variant's FLOPs over the baseline's.
    variants: int = 1
    only_agreeing: bool = False  # Keeps the studies whose size means agree, with F below 0.25.
    checkpoints: bool = False  # The sizes are checkpoints of one run per variant and seed.

    def draw(self, random):
        """Returns the baseline's runs and then each variant's."""
        while True:
            shared = self.size_noise * random.normal(size=len(self.flops))
            sides = [self._runs(random, shared, 1.0, 1.0)]
            sides += [self._runs(random, shared, self.multiplier, self.overhead) for _ in range(self.variants)]
            if not self.only_agreeing or self._f_statistic(*sides) < 0.25:
                return sides

    def _runs(self, random, shared, gain, overhead):
        sizes = len(self.flops)
        level = self.curve(self.flops * overhead * gain) + shared + self.tuning_noise * random.normal(size=sizes)
        losses = level + np.multiply(self.run_noise, random.normal(size=(self.seeds, sizes)))
        losses += self.seed_noise * random.normal(size=(self.seeds, 1))
        labels = [f"s{size}" for size in range(sizes)] * self.seeds
        seeds = [str(seed) for seed in range(self.seeds) for _ in range(sizes)]
        return VariantRuns(labels, seeds, np.tile(np.log(self.flops * overhead), self.seeds), losses.ravel())

    def _f_statistic(self, baseline, variant):
        gaps = (variant.loss - baseline.loss).reshape(self.seeds, -1)
        return self.seeds * gaps.mean(axis=0).var(ddof=1) / gaps.var(axis=0, ddof=1).mean()


def as_table(baseline, variant):
    """Returns two variants as a table that `analysis.fit` reads."""
    tables = []
    for name, runs in (("prenorm", baseline), ("block", variant)):
        columns = {"size": runs.size, "seed": runs.seed, "flops": np.exp(runs.log_cost), "loss": runs.loss}
        tables.append(pd.DataFrame({"variant": name, **columns}))
    return pd.concat(tables, ignore_index=True)


def simulate(random, multiplier=1.25, seeds=1, size_noise=0.007, run_noise=0.005, tuning_noise=0.0, flops=FLOPS):
    """Returns the table of one study on the paper's curve."""
    situation = Situation(multiplier, seeds, size_noise, run_noise, tuning_noise, flops=flops)
    return as_table(*situation.draw(random))


def exact(multiplier=1.25, **settings):
    """Returns the table of a study without noise."""
    return simulate(np.random.default_rng(0), multiplier, size_noise=0, run_noise=0, **settings)


def _without_early_checkpoints(baseline, variant):
    def rows(runs):
        return pd.DataFrame(
            {"cell": runs.size, "seed": runs.seed, "run": runs.seed, "flops": np.exp(runs.log_cost), "loss": runs.loss}
        )

    return [VariantRuns.of(runs, "flops") for runs in comparable_runs(rows(baseline), rows(variant))]


def measure(situation, studies, seed=SEED):
    """Returns how often each thing happens over `studies` draws. An interval that is not given counts nowhere."""
    random = np.random.default_rng(seed)
    planted = np.broadcast_to(situation.multiplier, len(situation.flops))
    pooled = np.exp(np.log(planted).mean())
    rows = []
    for _ in range(studies):
        sides = situation.draw(random)
        baseline, *variants = _without_early_checkpoints(*sides) if situation.checkpoints else sides
        found = [estimate_multiplier(baseline, variant, len(variants)) for variant in variants]
        first = found[0]
        if first is None:
            rows.append({"verdict": False})
            continue
        row = {
            "covers": first.estimate.low <= pooled <= first.estimate.high,
            "at_largest": first.ends[1].low <= planted[-1] <= first.ends[1].high,
            "verdict": any(one.verdict != "inconclusive" for one in found),
            "crosses": first.verdict == "curves_cross",
            "trend": first.trend_sign != 0,
            "seed_warning": first.shared_seed_effect,
            "width": np.log(first.estimate.high / first.estimate.low),
        }
        for (size, estimate), truth in zip(first.per_size.items(), planted, strict=True):
            row[size] = np.nan if np.isnan(estimate.low) else estimate.low <= truth <= estimate.high
        rows.append(row)
    shares = pd.DataFrame(rows, dtype=float).mean()
    # Bad tuning is part of what a size truly has, so the planted value is not what its interval is about.
    shares["worst_size"] = np.nan if situation.tuning_noise else shares.filter(regex=r"^s\d").min()
    return shares


_FLOOR = {"flops": FOUR_DECADES, "curve": curve_with_a_floor}
_SHRINKING = np.geomspace(0.015, 0.003, 5)
SITUATIONS = {
    "No effect, one seed": Situation(1.0, seeds=1),
    "No effect": Situation(1.0),
    "1.25, one seed": Situation(seeds=1),
    "1.25": Situation(),
    "A floor, no effect, 1.25 times the FLOPs": Situation(1.0, overhead=1.25, **_FLOOR),
    "A floor, 1.25": Situation(**_FLOOR),
    "Size means that agree, no effect": Situation(1.0, only_agreeing=True),
    "12 checkpoints of one run, no effect": Situation(
        1.0, seeds=1, seed_noise=0.005, flops=FLOPS[-1] * np.arange(1, 13) / 12, checkpoints=True
    ),
    "A shared seed effect, no effect": Situation(1.0, seed_noise=0.005),
    "Shrinking noise, no effect": Situation(1.0, run_noise=_SHRINKING),
    "Bad tuning, no effect": Situation(1.0, run_noise=0.001, tuning_noise=0.005),
    "Falling from 1.5 to 1.0": Situation(1.5 ** (np.log(FLOPS[-1] / FLOPS) / np.log(FLOPS[-1] / FLOPS[0]))),
    "10 variants, no effect": Situation(1.0, variants=10),
}


def main(names):
    """Prints a row of Markdown for each of the named situations, or for all."""
    columns = ["covers", "worst_size", "at_largest", "verdict", "crosses", "trend", "seed_warning"]
    for name in names or SITUATIONS:
        shares = measure(SITUATIONS[name], STUDIES).reindex([*columns, "width"])
        cells = ["-" if np.isnan(share) else f"{share:.1%}" for share in shares[columns]]
        width = "-" if np.isnan(shares.width) else f"{shares.width:.3f}"
        print(f"| {name} | {' | '.join(cells)} | {width} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
