"""Carrying what tuning found to the sizes that were not tuned.

A line through two winners magnifies their noise: one grid step at a small size becomes several at the largest. So what
is carried is the minimum of a surface through all trials near a winner, and all variants follow one slope.
"""

import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from sweeps.planning.grids import round_value
from sweeps.planning.search import Point, Search
from sweeps.planning.study import Study

# In steps of the listed grid: which trials the surface goes through, and how far from the winner its minimum may lie.
_REACH = 1.5
_MOST_SHIFT = 0.75
# Roughly how well the log of a best rate is known, and how steeply it usually goes with that of the parameter count.
_ERROR_OF_LOG_RATE = 0.1
_USUAL_SLOPE = 0.5


def fitted_optimum(search: Search) -> Point:
    """Returns the minimum of a quadratic in the logs of the settings, fitted to the trials around the winner.

    A setting keeps the winner's value unless it is a positive real number with a finished trial on either side.
    """
    best = search.best
    finished = [point for point in search.tried if math.inf not in search.losses(point)]
    keys = [key for key in search.grids if _is_bracketed(search, key, finished)]
    if not keys:
        return best
    steps = np.array([search.grids[key].log_step for key in keys])
    pairs = list(itertools.combinations_with_replacement(range(len(keys)), 2))

    def terms(offsets: np.ndarray) -> list[float]:
        return [*offsets, *(offsets[first] * offsets[second] for first, second in pairs)]

    # Each seed has a level of its own, as only some points were trained on the further ones.
    levels = np.eye(max(len(search.losses(point)) for point in finished))
    rows = []
    losses = []
    for point in finished:
        if not all(point[key] > 0 if key in keys else point[key] == best[key] for key in best):
            continue
        offsets = np.log([point[key] / best[key] for key in keys]) / steps
        if np.abs(offsets).max() <= _REACH:
            rows += [[*terms(offsets), *level] for level in levels[: len(search.losses(point))]]
            losses += search.losses(point)
    if not rows:
        return best
    # The minimiser's tolerances suit values near 1.
    scaled = (np.array(losses) - min(losses)) / (np.ptp(losses) or 1)
    weights = np.linalg.lstsq(np.array(rows), scaled)[0][: -len(levels)]

    from scipy.optimize import minimize  # It is slow to import, and every worker loads this module.

    bounds = [(-_MOST_SHIFT, _MOST_SHIFT)] * len(keys)
    shifts = minimize(lambda offsets: weights @ terms(offsets), np.zeros(len(keys)), bounds=bounds).x
    # A value is part of a run's identity, which must not hang on where the minimiser stopped.
    factors = np.exp(shifts.round(2) * steps)
    optimum = best | {key: round_value(best[key] * factor) for key, factor in zip(keys, factors, strict=True)}
    return optimum if search.allows(optimum) else best


def _is_bracketed(search: Search, key: str, finished: list[Point]) -> bool:
    grid = search.grids[key]
    if not all(type(value) is float for value in grid.values) or math.isnan(grid.log_step):
        return False
    value = search.best[key]
    nearest = [*grid.beyond(value, "low")[:1], *grid.beyond(value, "high")[:1]]
    return len(nearest) == 2 and all(other > 0 and search.best | {key: other} in finished for other in nearest)


def nearest_size(study: Study, size: str, among: Iterable[str]) -> str:
    """Returns the size that is nearest in the ratio of FLOPs. It goes by the baseline, so that all variants agree."""
    baseline = study.config.baseline_name
    flops = study.cells[size, baseline].account.flops
    return min(among, key=lambda other: abs(math.log(study.cells[other, baseline].account.flops / flops)))


def transfer_rate(study: Study, size: str, own: Mapping[str, float], guide: Mapping[str, float]) -> float:
    """Returns the rate of a variant at `size`.

    With `length_exponent`, the rate falls as that power of the tokens. What remains is fitted as a power of the
    parameter count, unless `optimizer.base_width` already makes up for the width: then the nearest size is followed.

    Args:
        study: The study, whose baseline gives each size's parameters and tokens.
        size: The size that is not tuned.
        own: The variant's best rate at each known size. They give the level.
        guide: The baseline's at the same sizes. They give the slope, so that noise cannot fan the variants out.
    """
    assert study.config.tuning is not None
    length_exponent = study.config.tuning.length_exponent
    baseline = study.config.baseline_name
    target = study.cells[size, baseline]
    sizes = list(own)
    if length_exponent is not None and target.config.optimizer.base_width is not None:
        sizes = [nearest_size(study, size, among=sizes)]

    accounts = [study.cells[known, baseline].account for known in sizes]
    log_params = np.log([account.params / target.account.params for account in accounts])
    # This gives the rates that the known models would want if they trained as long as the target does.
    for_length = (length_exponent or 0.0) * np.log([account.tokens / target.account.tokens for account in accounts])
    own_log_rates = np.log([own[known] for known in sizes]) + for_length
    guide_log_rates = np.log([guide[known] for known in sizes]) + for_length

    # Ridge regression: sizes that lie close together say little about the slope, which then stays near 0.
    spread = log_params - log_params.mean()
    slope = spread @ guide_log_rates / (spread @ spread + (_ERROR_OF_LOG_RATE / _USUAL_SLOPE) ** 2)
    return round_value(math.exp(own_log_rates.mean() - slope * log_params.mean()))
