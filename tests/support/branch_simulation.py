"""Studies with horizons and a planted multiplier. Prints a table of docs/explanations/statistics.md."""

import dataclasses
import sys

import numpy as np
import pandas as pd

from analysis.compare.horizons import estimate_length_trend
from analysis.compare.multiplier import estimate_multiplier
from analysis.compare.pairs import VariantRuns
from analysis.fits.chinchilla import fit_chinchilla
from analysis.sources.rows.cells import as_branches
from tests.support.simulation import SEED, STUDIES

HORIZONS = np.array([10.0, 20.0, 40.0])
# The refit of Besiroglu et al. (2024).
LAW = {"E": 1.8172, "A": 482.01, "B": 2085.43, "alpha": 0.3478, "beta": 0.3658}
LAW_STUDIES = 400


def law(params, tokens):
    return LAW["E"] + LAW["A"] / params ** LAW["alpha"] + LAW["B"] / tokens ** LAW["beta"]


@dataclasses.dataclass(frozen=True)
class Branching:
    """A kind of study with horizons. Noise is a deviation in nats. The multiplier may have an entry per horizon."""

    multiplier: object = 1.25
    sizes: int = 5
    seeds: int = 3
    size_noise: float = 0.007  # Shared by all runs of a size.
    trunk_noise: float = 0.005  # Shared by the branches of a trunk.
    drift: float = 0.0  # What a trunk adds to that between one fork and the next.
    branch_noise: float = 0.002

    @property
    def params(self):
        return np.geomspace(5e7, 8e8, self.sizes)[:, None, None]

    def draw(self, random):
        """Returns the baseline's losses and the variant's, each by size, seed and horizon."""
        shared = self.size_noise * random.normal(size=(self.sizes, 1, 1))
        return [self._runs(random, gain) + shared for gain in (1.0, self.multiplier)]

    def _runs(self, random, gain):
        # At fixed tokens per parameter, a factor in compute is its root in both.
        params = self.params * np.sqrt(gain)
        shape = (self.sizes, self.seeds, len(HORIZONS))
        noise = self.trunk_noise * random.normal(size=(self.sizes, self.seeds, 1))
        noise = noise + self.drift * random.normal(size=shape).cumsum(axis=-1)
        return law(params, params * HORIZONS) + noise + self.branch_noise * random.normal(size=shape)

    def runs_of(self, losses, horizons):
        """Returns the runs at the horizons with these indices."""
        places = [(size, seed, at) for size in range(self.sizes) for seed in range(self.seeds) for at in horizons]
        sizes, seeds, ats = np.array(places).T
        labels = [f"s{size}@{HORIZONS[at]:g}" for size, _, at in places]
        flops = 6 * self.params.ravel()[sizes] ** 2 * HORIZONS[ats]
        return VariantRuns(labels, list(map(str, seeds)), np.log(flops), losses[sizes, seeds, ats])

    def table(self, losses, variant):
        """Returns one variant as the rows of a study's results.csv."""
        runs = self.runs_of(losses, range(len(HORIZONS)))
        horizons = np.array([float(size.partition("@")[2]) for size in runs.size])
        params = np.sqrt(np.exp(runs.log_cost) / 6 / horizons)
        rows = pd.DataFrame({"variant": variant, "size": runs.size, "seed": runs.seed, "params": params})
        rows = rows.assign(tokens=params * horizons, flops=np.exp(runs.log_cost), loss=runs.loss, horizon=horizons)
        return rows.assign(folder=rows.variant + rows["size"] + rows.seed, attnres_format=1)


def measure(situation, studies, seed=SEED):
    """Returns how often each thing happens over `studies` draws."""
    random = np.random.default_rng(seed)
    planted = np.broadcast_to(situation.multiplier, len(HORIZONS))
    per_doubling = np.exp(np.polyfit(np.log2(HORIZONS), np.log(planted), 1)[0])
    rows = []
    for _ in range(studies):
        sides = situation.draw(random)
        found = {
            horizon: estimate_multiplier(*(situation.runs_of(losses, [index]) for losses in sides))
            for index, horizon in enumerate(HORIZONS)
        }
        trend = estimate_length_trend(found)
        row = {
            "trend_covers": trend.per_doubling.low <= per_doubling <= trend.per_doubling.high,
            "trend_named": trend.sign != 0,
            "verdict": found[HORIZONS[-1]].verdict != "inconclusive",
        }
        for (horizon, multiplier), truth in zip(found.items(), planted, strict=True):
            row[f"at {horizon:g}"] = multiplier.estimate.low <= truth <= multiplier.estimate.high
        rows.append(row)
    shares = pd.DataFrame(rows, dtype=float).mean()
    shares["worst_horizon"] = shares.filter(like="at ").min()
    return shares


def coverage_if_independent(situation, studies, seed=SEED):
    """Returns how often one interval through all branches would cover, as if each had been a size of its own."""
    random = np.random.default_rng(seed)
    covered = []
    for _ in range(studies):
        sides = [situation.runs_of(losses, range(len(HORIZONS))) for losses in situation.draw(random)]
        estimate = estimate_multiplier(*sides).estimate
        covered.append(estimate.low <= situation.multiplier <= estimate.high)
    return np.mean(covered)


def coverage_of_law(situation, studies, seed=SEED):
    """Returns how often the interval of each parameter of the baseline's L(N, D) covers."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(studies):
        table = situation.table(situation.draw(random)[0], "prenorm")
        parameters = fit_chinchilla(as_branches(table.assign(cell=table["size"], run=""))).parameters
        rows.append({name: one.low <= LAW[name] <= one.high for name, one in parameters.items()})
    return pd.DataFrame(rows).mean()


SITUATIONS = {
    "No effect": Branching(1.0),
    "No effect, one seed": Branching(1.0, seeds=1),
    "1.25, three sizes, two seeds": Branching(sizes=3, seeds=2),
    "1.25, noise that drifts, one seed": Branching(seeds=1, drift=0.004),
    "Falling from 1.4 to 1.1": Branching(np.geomspace(1.4, 1.1, 3)),
}


def main(names):
    """Prints a row of Markdown for each of the named situations, or for all and then the other figures."""
    for name in names or SITUATIONS:
        shares = measure(SITUATIONS[name], STUDIES)[["worst_horizon", "trend_covers", "verdict", "trend_named"]]
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)
    if not names:
        print(f"As if independent: {coverage_if_independent(SITUATIONS['No effect, one seed'], STUDIES):.1%}")
        print("L(N, D):", coverage_of_law(Branching(), LAW_STUDIES).round(3).to_dict())


if __name__ == "__main__":
    main(sys.argv[1:])
