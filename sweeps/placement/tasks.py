"""The runs that a study calls for, with what the driver needs to know to put them in order."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from attnres_jax.training.program import program_settings
from sweeps.planning.runs import Run


class Group(NamedTuple):
    """The runs that get equal shares of a machine. Trials are not timed, so their share may be another."""

    model: str
    is_trial: bool

    @property
    def name(self) -> str:
        """How messages refer to the group."""
        return f"{self.model} (trials)" if self.is_trial else self.model


@dataclasses.dataclass(frozen=True)
class Task:
    """A run that is to be trained."""

    run: Run

    is_trial: bool
    """Whether tuning waits for its result."""

    flops: float
    """Its own work. On a trunk, that is what it adds to the run before it."""

    length: float
    """The FLOPs from its start to the end of the last run that is known to wait for it."""

    @property
    def lane(self) -> str:
        """Its trunk, or else its identity. The runs of a lane train one after another."""
        return _lane_of(self.run)

    @functools.cached_property
    def group(self) -> Group:
        """The runs whose share it gets."""
        return Group(model_of(self.run), self.is_trial)

    @functools.cached_property
    def program(self) -> str:
        """Runs that agree in this share a compiled program."""
        return program_settings(self.run.config)


def reported_tasks(runs: Sequence[Run]) -> list[Task]:
    """Returns a task for each of these reported runs."""
    return _tasks(runs, is_trial=False, flops_after=collections.defaultdict(float))


def trial_tasks(trials: Sequence[Run], tuned_sizes: Collection[str], unsettled: Sequence[Run]) -> list[Task]:
    """Returns a task for each of these trials.

    Args:
        trials: The trials that are to be trained.
        tuned_sizes: The sizes that have trials. Any other size has to wait for all of them.
        unsettled: The reported runs that wait for tuning.
    """
    flops_after: dict[str, float] = collections.defaultdict(float)
    for run in unsettled:
        size = run.config.size_name
        for awaited in [size] if size in tuned_sizes else tuned_sizes:
            flops_after[awaited] = max(flops_after[awaited], run.account.flops)
    return _tasks(trials, is_trial=True, flops_after=flops_after)


def model_of(run: Run) -> str:
    """Returns the name of a run's size, less its horizon, since the runs of a trunk are timed together."""
    size = run.config.size_name
    return size if run.horizon is None else size.rpartition("@")[0]


def describe_run(run: Run) -> str:
    """Names a run together with the values that tuning may have given it."""
    tuned = "".join(f", {key} {value}" for key, value in run.tuned.items())
    return f"{run.name}, lr {run.config.optimizer.lr:g}{tuned}"


def _lane_of(run: Run) -> str:
    return run.trunk or run.identity


def _tasks(runs: Sequence[Run], is_trial: bool, flops_after: Mapping[str, float]) -> list[Task]:
    """The tasks keep the order of the runs' lanes, and each lane has its shortest run first."""
    lanes: dict[str, dict[str, Run]] = {}
    for run in runs:
        lanes.setdefault(_lane_of(run), {}).setdefault(run.identity, run)

    tasks = []
    for lane in lanes.values():
        in_order = sorted(lane.values(), key=lambda run: run.account.steps)
        added = _added_flops(in_order)
        for index, run in enumerate(in_order):
            length = sum(added[index:]) + flops_after[run.config.size_name]
            tasks.append(Task(run, is_trial, added[index], length))
    return tasks


def _added_flops(lane: Sequence[Run]) -> list[float]:
    """Each run of a trunk starts where the cooldown of the one before it does."""
    added = []
    first_step = 0
    for run in lane:
        steps = run.account.steps
        added.append(run.account.flops * (steps - first_step) / steps)
        first_step = run.config.optimizer.fork_step(steps)
    return added
