"""Timing the variants of a model against the baseline, on a machine whose speed drifts."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from attnres_jax.records.files import Record

# Every ratio of the benchmarks is to this variant.
BASELINE = "prenorm"

# Returns seconds since some fixed moment.
type Timer = Callable[[], float]


class StepTimes(Record):
    """How long one call takes with each variant. All fields are keyed by the variant's name."""

    step_ratio: dict[str, float]
    """The median over the rounds of its time divided by the baseline's time in the same round."""

    step_ratio_quartiles: dict[str, tuple[float, float]]
    """The lower and the upper quartile of those ratios."""

    step_seconds: dict[str, float]
    """The median of its time."""


def timed[T](call: Callable[[], T], clock: Timer = time.perf_counter) -> tuple[T, float]:
    """Returns what `call` returns, and the seconds until the devices had computed it."""
    start = clock()
    result = jax.block_until_ready(call())
    return result, clock() - start


def interleave(
    calls: Mapping[str, Callable[[], object]], rounds: int, clock: Timer = time.perf_counter
) -> dict[str, list[float]]:
    """Returns the seconds of each call in each round.

    A round makes every call once, in a new order, so that drift hits all alike. One more round comes first, to warm up.
    """
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    random = np.random.default_rng(0)
    for _ in range(1 + rounds):
        for name in random.permutation(list(calls)).tolist():
            _, elapsed = timed(calls[name], clock)
            seconds[name].append(elapsed)
    return {name: values[1:] for name, values in seconds.items()}


def compare(seconds: Mapping[str, Sequence[float]]) -> StepTimes:
    """Sums up the rounds of `interleave`. Ratios are taken within a round, where drift has little time to act."""
    medians = {}
    quartiles = {}
    for name, values in seconds.items():
        ratios = np.divide(values, seconds[BASELINE])
        lower, upper = np.quantile(ratios, [0.25, 0.75]).tolist()
        medians[name] = float(np.median(ratios))
        quartiles[name] = (lower, upper)
    return StepTimes(
        step_ratio=medians,
        step_ratio_quartiles=quartiles,
        step_seconds={name: float(np.median(values)) for name, values in seconds.items()},
    )


def relative(values: Mapping[str, float]) -> dict[str, float]:
    """Returns each variant's value divided by the baseline's."""
    return {name: value / values[BASELINE] for name, value in values.items()}


@contextlib.contextmanager
def without_compilation_cache() -> Iterator[None]:
    """Switches JAX's persistent cache off for the length of a `with` block, so that compile times are real."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX reads the setting only when it opens the cache.
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()
