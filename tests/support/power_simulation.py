"""Do the seeds that `plan` states reach their power? Prints a table of docs/explanations/statistics.md."""

import dataclasses
import sys

import numpy as np
import pandas as pd

from analysis.compare.multiplier import estimate_multiplier
from analysis.power import Noise, forecast, measure_noise
from tests.support.simulation import FLOPS, SEED, Situation, as_table

STUDIES = 1000
PILOTS = 300
DESIGNS = {
    "5 sizes, 0.005 nats": Situation(),
    "5 sizes, 0.015 nats": Situation(run_noise=0.015),
    "3 sizes, 0.01 nats": Situation(run_noise=0.01, flops=FLOPS[::2]),
    "4 sizes, 0.01 nats, 5 variants": Situation(run_noise=0.01, flops=FLOPS[[0, 2, 3, 4]], variants=5),
}


def stated(design):
    """Returns the forecast for a design whose noise is known."""
    return forecast(Noise.stated(design.run_noise), design.flops, design.seeds, design.variants)


def is_detected(design, multiplier, seeds, random):
    """Draws a study, and tells whether the estimator of `fit` calls its first variant better."""
    sides = dataclasses.replace(design, multiplier=multiplier, seeds=seeds, variants=1).draw(random)
    return estimate_multiplier(*sides, design.variants).verdict == "better"


def power(design, multiplier, seeds, studies, seed=SEED):
    random = np.random.default_rng(seed)
    return np.mean([is_detected(design, multiplier, seeds, random) for _ in range(studies)])


def noise_of(sides):
    """Measures the noise in a simulated pilot."""
    table = as_table(*sides).rename(columns={"size": "cell"})
    return measure_noise(table[table.variant == "prenorm"], [table[table.variant == "block"]])


def power_after_pilots(design, pilot, pilots, seed=SEED):
    """Draws pilots, and for each some studies with the seeds that it calls for. Returns a row for each multiplier."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(pilots):
        found = forecast(noise_of(pilot.draw(random)), design.flops, design.seeds, design.variants)
        for multiplier, seeds in found.seeds_needed.items():
            draws = [is_detected(design, float(multiplier), seeds, random) for _ in range(3)] if seeds else [np.nan]
            rows.append({"multiplier": multiplier, "seeds": seeds, "power": np.mean(draws), "refused": not seeds})
    return pd.DataFrame(rows).groupby("multiplier").agg({"seeds": "median", "power": "mean", "refused": "mean"})


def main(names):
    """Prints a row of Markdown for each of the named designs, or for all and then the outcome of pilots."""
    for name in names or DESIGNS:
        design = DESIGNS[name]
        found = stated(design)
        cells = [f"{found.detectable:.3f}: {power(design, found.detectable, design.seeds, STUDIES):.1%}"]
        for multiplier, seeds in found.seeds_needed.items():
            cells.append(f"{seeds}: {power(design, float(multiplier), seeds, STUDIES):.1%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if not names:
        design = DESIGNS["5 sizes, 0.015 nats"]
        print(power_after_pilots(design, dataclasses.replace(design, flops=FLOPS[::2], seeds=2), PILOTS))


if __name__ == "__main__":
    main(sys.argv[1:])
