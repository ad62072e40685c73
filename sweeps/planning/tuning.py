"""Choosing learning rates from trials, which are runs on seeds of their own whose only purpose is that choice.

Nothing here trains or keeps state. `tune` looks at the results so far and says which trials they call for and which
rates they settle. The driver trains those trials and asks again, until no new trial comes up.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from attnres_jax.records.study import ChosenRate
from sweeps.planning.expansion import Cell
from sweeps.planning.runs import Run
from sweeps.planning.study import Study
from sweeps.planning.study_config import TuningConfig

# Gives a trial's validation loss: infinite if it diverged, and None if it has no result.
type LossOf = Callable[[Run], float | None]


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Where tuning stands."""

    trials: list[Run]
    """Every trial that the results so far call for, finished or not."""

    choices: dict[Cell, ChosenRate]
    """The rates that are settled, in the order of the study's cells."""


def tune(study: Study, loss_of: LossOf) -> Tuning:
    """Returns the trials that a study needs and the rates that it can choose, given the losses known so far."""
    config = study.config.tuning
    if config is None:
        return Tuning(trials=[], choices={})
    lenders = _lenders(study, config)
    tuned_variants = [variant for variant, lender in lenders.items() if variant == lender]
    tuned_sizes = [size for size in study.sizes if config.sizes is None or size in config.sizes]

    trials = []
    choices: dict[Cell, ChosenRate] = {}
    for size in tuned_sizes:
        grid, best = _search(study, config, size, tuned_variants, loss_of)
        for lr, variant, seed in itertools.product(grid, tuned_variants, config.seeds):
            trials.append(study.run(size, variant, seed, lr))
        for variant, lr in best.items():
            is_on_edge = lr in (grid[0], grid[-1])
            choices[size, variant] = ChosenRate(
                size=size, variant=variant, lr=lr, basis="edge" if is_on_edge else "tuned"
            )

    for variant in tuned_variants:
        if all((size, variant) in choices for size in tuned_sizes):
            best_by_size = {size: choices[size, variant].lr for size in tuned_sizes}
            choices |= _fit_other_sizes(study, variant, best_by_size)

    for size, variant in study.cells:
        lent = choices.get((size, lenders[variant]))
        if lent is not None and variant not in tuned_variants:
            choices[size, variant] = ChosenRate(size=size, variant=variant, lr=lent.lr, basis="borrowed")
    return Tuning(trials, choices={cell: choices[cell] for cell in study.cells if cell in choices})


def _lenders(study: Study, config: TuningConfig) -> dict[str, str]:
    """Maps each variant to the variant whose rate it takes. One that is tuned takes its own."""
    if config.protocol == "baseline":
        return dict.fromkeys(study.config.variants, study.config.baseline_name)
    return {variant: config.borrow.get(variant, variant) for variant in study.config.variants}


def _search(
    study: Study, config: TuningConfig, size: str, variants: Sequence[str], loss_of: LossOf
) -> tuple[list[float], dict[str, float]]:
    """Returns one size's sorted grid so far, and each variant's best rate once that is settled.

    All variants of a size share one grid, extensions included, so their budgets stay equal.
    """
    grid = sorted(config.lrs)
    extensions_left = config.max_extensions
    while True:
        losses = {}
        for variant, lr in itertools.product(variants, grid):
            mean_loss = _mean_loss([study.run(size, variant, seed, lr) for seed in config.seeds], loss_of)
            if mean_loss is None:
                return grid, {}
            losses[variant, lr] = mean_loss
        best = {variant: _best_rate(variant, grid, losses) for variant in variants}
        new_rates = _rates_beyond_edges(grid, list(best.values()))
        if not new_rates or extensions_left == 0:
            return grid, {variant: lr for variant, lr in best.items() if math.isfinite(losses[variant, lr])}
        grid = sorted({*grid, *new_rates})
        extensions_left -= 1


def _mean_loss(trials: Sequence[Run], loss_of: LossOf) -> float | None:
    """Returns the mean over the seeds of one rate, or None while any of them has no result."""
    losses = []
    for trial in trials:
        loss = loss_of(trial)
        if loss is None:
            return None
        losses.append(loss)
    return statistics.fmean(losses)


def _best_rate(variant: str, grid: Sequence[float], losses: Mapping[tuple[str, float], float]) -> float:
    """Ties go to the lower rate, so the grid grows downward when everything diverged."""
    return min(grid, key=lambda lr: losses[variant, lr])


def _rates_beyond_edges(grid: Sequence[float], best_rates: Sequence[float]) -> list[float]:
    """Returns the next rate beyond each edge on which a best rate lies, at the ratio of the grid's last step."""
    rates = []
    if grid[0] in best_rates:
        rates.append(_round(grid[0] ** 2 / grid[1]))
    if grid[-1] in best_rates:
        rates.append(_round(grid[-1] ** 2 / grid[-2]))
    return rates


def _fit_other_sizes(study: Study, variant: str, best_by_size: Mapping[str, float]) -> dict[Cell, ChosenRate]:
    """Fits the best rate as a power of the parameter count, and returns it for the sizes that were not tuned."""
    other_sizes = [size for size in study.sizes if size not in best_by_size]
    if not other_sizes:
        return {}
    log_params = {size: math.log(study.cells[size, variant].account.params) for size in study.sizes}
    tuned_log_params = np.array([log_params[size] for size in best_by_size])
    tuned_log_rates = np.log(list(best_by_size.values()))
    # Sizes that differ only in their length have one parameter count, and give no slope.
    slope = np.polyfit(tuned_log_params, tuned_log_rates, deg=1)[0] if np.ptp(tuned_log_params) > 0 else 0.0

    choices = {}
    for size in other_sizes:
        log_rate = tuned_log_rates.mean() + slope * (log_params[size] - tuned_log_params.mean())
        choices[size, variant] = ChosenRate(size=size, variant=variant, lr=_round(math.exp(log_rate)), basis="fitted")
    return choices


def _round(lr: float) -> float:
    """A rate is part of a run's identity, which must not hang on a last bit that differs by machine."""
    return float(f"{lr:.4g}")
