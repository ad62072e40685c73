"""Timing calls against each other."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from experiments.bench import BASELINE

type Seconds = dict[str, list[float]]


def timed[T](call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def interleave(calls: Mapping[str, Callable[[], object]], rounds: int) -> Seconds:
    """Each round makes every call once, in a new order, so that drift hits all alike. The first warms up."""
    seconds: Seconds = {name: [] for name in calls}
    random = np.random.default_rng(0)
    for _ in range(rounds + 1):
        for name in random.permutation(list(calls)).tolist():
            seconds[name].append(timed(calls[name])[1])
    return {name: values[1:] for name, values in seconds.items()}


def compare(seconds: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    """A step ratio is the median over rounds of the ratio within a round."""
    ratios = {name: np.divide(values, seconds[BASELINE]) for name, values in seconds.items()}
    return {
        "step_ratio": {name: float(np.median(values)) for name, values in ratios.items()},
        "step_ratio_quartiles": {name: np.quantile(values, [0.25, 0.75]).tolist() for name, values in ratios.items()},
        "step_seconds": {name: float(np.median(values)) for name, values in seconds.items()},
    }


def relative(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value / values[BASELINE] for name, value in values.items()}
