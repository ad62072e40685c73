"""The study key `horizons`: one model trained to several lengths, which share the steps before their cooldowns.

Each horizon is an ordinary run, with the identity and the result that it would have alone. The runs of one size,
variant and seed have the same *trunk*, and each starts where the cooldown of the next shorter one began.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from attnres_jax.base.errors import UserError
from attnres_jax.config import BUDGET_KEYS
from sweeps.planning.layering import Tree, flatten, merge
from sweeps.planning.runs import Run


def branch_name(size: str, horizon: float) -> str:
    """Returns the name under which one horizon of a size counts as a size of its own."""
    return f"{size}@{horizon:g}"


def with_horizon(values: Tree, horizon: float, has_length: bool = False) -> Tree:
    """Returns a run's merged settings with the horizon as their length, if they can share a trunk.

    A cell that `has_length` of its own keeps that, as in a publication whose lengths were rounded to its batches.
    """
    stated = flatten(values)
    for key in () if has_length else BUDGET_KEYS:
        if stated.get(f"train.{key}") is not None:
            raise UserError(f"`horizons` gives the length of every run, so train.{key} must go.")
    if stated.get("optimizer.schedule") != "wsd" or stated.get("optimizer.warmup_steps") is None:
        raise UserError(
            "`horizons` needs `optimizer: {schedule: wsd, warmup_steps: N}`. Under a cosine schedule, or with a "
            "warm-up that is a share of the length, runs of different lengths have no steps in common."
        )
    length = {} if has_length else {"train": {"tokens_per_param": horizon}}
    return merge(values, length, {"checkpoint": {"share_trunk": True}})


def check_branches(branches: Sequence[Run]) -> None:
    """Refuses the horizons of one model, shortest first, if two of them would be the same run."""
    for shorter, longer in itertools.pairwise(branches):
        if shorter.account.steps == longer.account.steps:
            raise UserError(
                f"horizons: {shorter.config.size} and {longer.config.size} are both {longer.account.steps} steps "
                "long. Choose horizons that lie further apart."
            )


def group_by_trunk(runs: Iterable[Run]) -> Mapping[str, list[Run]]:
    """Returns the runs of each trunk, shortest first and each identity once. Runs without a trunk are left out."""
    by_trunk: dict[str, dict[int, Run]] = {}
    for run in runs:
        if run.trunk is not None:
            by_trunk.setdefault(run.trunk, {}).setdefault(run.account.steps, run)
    return {trunk: [by_steps[steps] for steps in sorted(by_steps)] for trunk, by_steps in by_trunk.items()}


def shared_flops(runs: Iterable[Run]) -> float:
    """Returns how many of the runs' FLOPs are not spent, because a shorter run of the same trunk has spent them."""
    saved = 0.0
    for branches in group_by_trunk(runs).values():
        for shorter in branches[:-1]:
            steps = shorter.account.steps
            saved += shorter.account.flops * shorter.config.optimizer.fork_step(steps) / steps
    return saved
