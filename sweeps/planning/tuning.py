"""Choosing learning rates from trials. These functions train nothing; the driver repeats what they ask."""

import dataclasses
import math
import statistics
from collections.abc import Callable

import numpy as np

from attnres_jax import records
from sweeps.planning.runs import Run
from sweeps.planning.study import Study
from sweeps.planning.study_config import TuningConfig

# A trial's validation loss: infinite if it diverged, None if it has no result.
type LossOf = Callable[[Run], float | None]


@dataclasses.dataclass(frozen=True)
class Choice:
    lr: float
    basis: str  # tuned, edge (tuned, but the best lies on the grid's edge), fitted or borrowed


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The trials that the results so far call for, and the rates that they settle, by size and variant."""

    trials: list[Run]
    choices: dict[tuple[str, str], Choice]

    def describe(self) -> list[records.Record]:
        return [
            {"size": size, "variant": variant, **dataclasses.asdict(choice)}
            for (size, variant), choice in self.choices.items()
        ]


def tune(study: Study, loss_of: LossOf) -> Tuning:
    config = study.config.tuning
    if config is None:
        return Tuning([], {})
    lenders = _lenders(study, config)
    tuned = [variant for variant, lender in lenders.items() if variant == lender]
    tuned_sizes = [size for size in study.sizes if config.sizes is None or size in config.sizes]
    trials: list[Run] = []
    choices: dict[tuple[str, str], Choice] = {}
    for size in tuned_sizes:
        grid, best = _search(study, config, size, tuned, loss_of)
        trials += [study.run(size, variant, seed, lr) for lr in grid for variant in tuned for seed in config.seeds]
        for variant, lr in best.items():
            choices[size, variant] = Choice(lr, "edge" if lr in (min(grid), max(grid)) else "tuned")
    for variant in tuned:
        if all((size, variant) in choices for size in tuned_sizes):
            choices |= _carry_over(study, variant, {size: choices[size, variant].lr for size in tuned_sizes})
    for size, variant in study.cells.keys() - choices.keys():
        if (size, lenders[variant]) in choices:
            choices[size, variant] = Choice(choices[size, lenders[variant]].lr, "borrowed")
    return Tuning(trials, {cell: choices[cell] for cell in study.cells if cell in choices})


def _lenders(study: Study, config: TuningConfig) -> dict[str, str]:
    if config.protocol == "baseline":
        return dict.fromkeys(study.config.variants, study.config.baseline_name)
    return {variant: config.borrow.get(variant, variant) for variant in study.config.variants}


def _search(
    study: Study, config: TuningConfig, size: str, variants: list[str], loss_of: LossOf
) -> tuple[list[float], dict[str, float]]:
    """The grid so far, and each variant's best rate once that is settled.

    All variants of a size share one grid, extensions included, so their budgets stay equal.
    """
    grid = sorted(config.lrs)
    for extensions in range(config.max_extensions + 1):
        losses: dict[str, dict[float, float]] = {variant: {} for variant in variants}
        for variant in variants:
            for lr in grid:
                results = [loss_of(study.run(size, variant, seed, lr)) for seed in config.seeds]
                if None in results:
                    return grid, {}
                losses[variant][lr] = statistics.fmean(loss for loss in results if loss is not None)
        # Ties go to the lower rate, so the grid grows downward when everything diverged.
        best = {variant: min(grid, key=losses[variant].__getitem__) for variant in variants}
        lower = [_round(grid[0] ** 2 / grid[1])] if grid[0] in best.values() else []
        upper = [_round(grid[-1] ** 2 / grid[-2])] if grid[-1] in best.values() else []
        if not (lower or upper) or extensions == config.max_extensions:
            break
        grid = sorted({*lower, *grid, *upper})
    return grid, {variant: lr for variant, lr in best.items() if math.isfinite(losses[variant][lr])}


def _carry_over(study: Study, variant: str, best: dict[str, float]) -> dict[tuple[str, str], Choice]:
    """Fits the best rate as a power of the parameter count, for the sizes that were not tuned."""
    log_params = {size: math.log(study.cells[size, variant].account.params) for size in study.sizes}
    if len(best) == len(log_params):
        return {}
    x, y = np.array([log_params[size] for size in best]), np.log(list(best.values()))
    slope = np.polyfit(x, y, 1)[0] if np.ptp(x) > 0 else 0.0
    return {
        (size, variant): Choice(_round(math.exp(y.mean() + slope * (at - x.mean()))), "fitted")
        for size, at in log_params.items()
        if size not in best
    }


def _round(lr: float) -> float:
    """A rate is part of a run's identity, which must not hang on a last bit that differs by machine."""
    return float(f"{lr:.4g}")
