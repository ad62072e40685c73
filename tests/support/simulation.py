"""Studies with a planted multiplier."""

import numpy as np
import pandas as pd

FLOPS = 6 * np.array([194e6, 241e6, 296e6, 436e6, 528e6]) * np.array([38.7e9, 45.4e9, 62.1e9, 87.9e9, 119e9])
ALPHA = 0.057


def simulate(random, multiplier=1.25, seeds=1, size_noise=0.007, run_noise=0.005, tuning_noise=0.0, flops=FLOPS):
    """On the paper's curve and sizes. Noise is in nats: shared by a size, per run, and per size and variant."""
    shared, rows = size_noise * random.normal(size=len(flops)), []
    for variant, gain in (("prenorm", 1.0), ("block", multiplier)):
        level = 1.891 * (gain * flops / 8.64e19) ** -ALPHA + shared + tuning_noise * random.normal(size=len(flops))
        for seed in range(seeds):
            losses = level + run_noise * random.normal(size=len(flops))
            rows += [(variant, f"s{i}", str(seed), flops[i], loss) for i, loss in enumerate(losses)]
    return pd.DataFrame(rows, columns=["variant", "size", "seed", "flops", "loss"])


def exact(multiplier=1.25, **settings):
    return simulate(np.random.default_rng(0), multiplier, size_noise=0, run_noise=0, **settings)
