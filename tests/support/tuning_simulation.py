"""Tuned studies on planted surfaces. Running this module prints a table of docs/guides/tuning.md.

A formula stands in for training. The search, the carrying of rates and the verdict are the real ones.
"""

import dataclasses
import functools
import math
import random
import sys

import numpy as np
import pandas as pd

from analysis.compare.multiplier import estimate_multiplier
from analysis.compare.pairs import VariantRuns
from sweeps.planning.tuning import reported_runs, tune
from tests.support.simulation import FLOPS, papers_curve
from tests.sweeps.planning.support import make_study

STUDIES = 400
SEED = 77001  # The rules were chosen on seeds below 100.
# The loss rises by this much one grid step from the optimum, and a run's noise is a quarter of it.
RISE = 0.02
NOISE = 0.005
SIZE_NOISE = 0.007
COUPLING = 0.5
GRID = [0.01 * 2**step for step in range(5)]
VARIANTS = ("prenorm", "other")
# Their parameter counts stand to each other about as the paper's five do.
WIDTHS = (54, 60, 66, 80, 88)
SIZES = [f"w{width}" for width in WIDTHS]
TUNED = SIZES[:2]


@functools.cache
def _study(with_decay):
    settings = {"optimizer.weight_decay": GRID} if with_decay else {}
    return make_study(
        sizes={size: {"model": {"width": width}} for size, width in zip(SIZES, WIDTHS, strict=True)},
        variants={variant: {"residual.scheme": "prenorm"} for variant in VARIANTS},
        seeds=[0, 1, 2],
        tuning={"protocol": "equal", "lrs": GRID, "sizes": TUNED, "settings": settings},
    )


def _in_steps(value):
    return math.log2(value / GRID[0])


@dataclasses.dataclass(frozen=True)
class Situation:
    """Two variants with one surface and independent noise, tuned on the two smallest of five sizes."""

    multiplier: float = 1.0
    with_decay: bool = False  # The weight decay is tuned too.
    # Half of the seeds collapse from the grid's best rate up, and all from this many steps above it.
    collapse_steps: float | None = None

    def play(self, seed):
        """Tunes and trains one study, and returns what happened in it."""
        study = _study(self.with_decay)
        draw = random.Random(seed)
        params = np.array([study.cells[size, "prenorm"].account.params for size in SIZES])
        # The best rate lies anywhere in the grid, and falls as a power of the parameter count between 0 and 1.
        best_rates = dict(zip(SIZES, draw.uniform(0, 4) - draw.random() * np.log2(params / params[0]), strict=True))
        best_decay = draw.uniform(0, 4)
        levels = {size: draw.gauss(0, SIZE_NOISE) for size in SIZES}

        def risk(config):
            above = _in_steps(config.optimizer.lr) - round(best_rates[config.size]) + 1e-3
            if self.collapse_steps is None or above < 0:
                return 0
            return 0.5 if above < self.collapse_steps else 1

        def loss_of(run):
            config = run.config
            optimizer = config.optimizer
            noise = random.Random(repr((seed, config.name, optimizer.lr, optimizer.weight_decay)))
            if noise.random() < risk(config):
                return math.inf
            rate = _in_steps(optimizer.lr) - best_rates[config.size]
            decay = _in_steps(optimizer.weight_decay) - best_decay if self.with_decay else 0
            gain = 1 if config.variant == "prenorm" else self.multiplier
            level = papers_curve(FLOPS[SIZES.index(config.size)] * gain) + levels[config.size]
            return level + RISE * (rate**2 + decay**2 + 2 * COUPLING * rate * decay) + noise.gauss(0, NOISE)

        tuning = tune(study, loss_of)
        runs = [run for run, is_settled in reported_runs(study, tuning) if is_settled]
        rates = {cell: _in_steps(choice.lr) for cell, choice in tuning.choices.items()}
        others = [size for size in SIZES[2:] if all((size, variant) in rates for variant in VARIANTS)]
        apart = [abs(rates[size, "prenorm"] - rates[size, "other"]) for size in others]
        found = estimate_multiplier(*(_runs(runs, variant, loss_of) for variant in VARIANTS))
        return {
            "verdict": found is not None and found.verdict != "inconclusive",
            "better": found is not None and found.verdict == "better",
            "rates_agree": len(apart) == 3 and max(apart) <= 1 + 1e-3,
            "risky_tuned": np.mean([risk(run.config) > 0 for run in runs if run.config.size in TUNED]),
            "risky_others": np.mean([risk(run.config) > 0 for run in runs if run.config.size not in TUNED] or np.nan),
            "trials": len(tuning.trials) / (len(TUNED) * len(VARIANTS)),
        }


def _runs(runs, variant, loss_of):
    finished = [run for run in runs if run.config.variant == variant and math.isfinite(loss_of(run))]
    sizes = [run.config.size for run in finished]
    log_flops = np.log([FLOPS[SIZES.index(size)] for size in sizes])
    return VariantRuns(
        sizes, [str(run.config.seed) for run in finished], log_flops, np.array(list(map(loss_of, finished)))
    )


def measure(situation, studies, seed=SEED):
    """Returns the mean of each outcome over `studies` draws."""
    return pd.DataFrame([situation.play(f"{seed} {number}") for number in range(studies)], dtype=float).mean()


SITUATIONS = {
    "Identical": Situation(),
    "Identical, two settings": Situation(with_decay=True),
    "1.25": Situation(1.25),
    "1.25, two settings": Situation(1.25, with_decay=True),
    "A cliff": Situation(collapse_steps=1),
    "A plateau": Situation(collapse_steps=math.inf),
}


def main(names):
    """Prints a row of Markdown for each of the named situations, or for all."""
    for name in names or SITUATIONS:
        means = measure(SITUATIONS[name], STUDIES)
        shares = [f"{share:.1%}" for share in means.drop("trials")]
        print(f"| {name} | {' | '.join(shares)} | {means.trials:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
