"""Carrying a learning rate from the sizes that were tuned to one that was not."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from sweeps.planning.grids import round_value
from sweeps.planning.study import Study


def nearest_size(study: Study, size: str, among: Iterable[str]) -> str:
    """Returns the size that is nearest in the ratio of FLOPs. It goes by the baseline, so that all variants agree."""
    baseline = study.config.baseline_name
    flops = study.cells[size, baseline].account.flops
    return min(among, key=lambda other: abs(math.log(study.cells[other, baseline].account.flops / flops)))


def transfer_rate(
    study: Study, size: str, variant: str, best_by_size: Mapping[str, float], length_exponent: float | None
) -> float:
    """Returns the rate of a variant at `size`, given its best rates at other sizes.

    With `length_exponent`, the rate falls as that power of the tokens. What remains is fitted as a power of the
    parameter count, unless `optimizer.base_width` already makes up for the width: then the nearest size is followed.
    """
    target = study.cells[size, variant]
    if length_exponent is not None and target.config.optimizer.base_width is not None:
        nearest = nearest_size(study, size, among=best_by_size)
        best_by_size = {nearest: best_by_size[nearest]}

    accounts = [study.cells[tuned_size, variant].account for tuned_size in best_by_size]
    log_params = np.array([math.log(account.params) for account in accounts])
    log_lengths = np.array([math.log(target.account.tokens / account.tokens) for account in accounts])
    # The rates that the tuned models would want if they trained as long as the target does.
    log_rates = np.log(list(best_by_size.values())) - (length_exponent or 0.0) * log_lengths
    # One size, or sizes that differ only in their length, give no slope.
    slope = np.polyfit(log_params, log_rates, deg=1)[0] if np.ptp(log_params) > 0 else 0.0
    log_rate = log_rates.mean() + slope * (math.log(target.account.params) - log_params.mean())
    return round_value(math.exp(log_rate))
