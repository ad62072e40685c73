"""The runs that a study lacks, with what the queue needs to know to put them in order."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from attnres_jax.training.program import program_settings
from sweeps.planning.runs import Run
from sweeps.planning.study import Study
from sweeps.planning.tuning import Tuning, reported_runs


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

    @property
    def model(self) -> str:
        return model_of(self.run)

    @functools.cached_property
    def program(self) -> str:
        """Runs that agree in this share a compiled program."""
        return program_settings(self.run.config)


class Stage(NamedTuple):
    """The tasks of one model that are called for together."""

    tasks: list[Task]

    waits_for: frozenset[str] = frozenset()
    """The identities of the trials that must end first."""


class Missing(NamedTuple):
    """What a study lacks, as far as its results so far tell."""

    tasks: Sequence[Task]
    """What can be trained now."""

    unsettled: Sequence[Run] = ()
    """The reported runs that wait for tuning."""

    done_trials: int = 0
    done_runs: int = 0


def find_missing(study: Study, tuning: Tuning, is_done: Callable[[Run], bool]) -> Missing:
    """Returns the work that `tuning` calls for. A run that the study has under two names counts once."""
    reported = reported_runs(study, tuning)
    unsettled = [run for run, is_settled in reported if not is_settled]
    trials = _by_identity(tuning.trials)
    runs = _by_identity([run for run, is_settled in reported if is_settled and run.identity not in trials])
    missing_trials = [trial for trial in trials.values() if not is_done(trial)]
    missing_runs = [run for run in runs.values() if not is_done(run)]

    tuned_sizes = {trial.config.size_name for trial in tuning.trials}
    tasks = _trial_tasks(missing_trials, tuned_sizes, unsettled) + reported_tasks(missing_runs)
    return Missing(tasks, unsettled, len(trials) - len(missing_trials), len(runs) - len(missing_runs))


def reported_tasks(runs: Sequence[Run]) -> list[Task]:
    return _tasks(runs, is_trial=False, flops_after=collections.defaultdict(float))


def _trial_tasks(trials: Sequence[Run], tuned_sizes: Collection[str], unsettled: Sequence[Run]) -> list[Task]:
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


def _by_identity(runs: Sequence[Run]) -> dict[str, Run]:
    first: dict[str, Run] = {}
    for run in runs:
        first.setdefault(run.identity, run)
    return first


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
