"""The runs that a study will call for, and what each of them has to wait for.

Which trials tuning asks for depends on their losses. So it is played through with imagined ones, at which it ends as
soon as it can. Real tuning takes at least that many trials, and often a few more.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attnres_jax.records.run import Outcome
from sweeps.placement.tasks import Task, model_of, reported_tasks, trial_tasks
from sweeps.planning.expansion import Cell
from sweeps.planning.runs import Run
from sweeps.planning.study import Study
from sweeps.planning.tuning import loss_of_outcome, reported_runs, tune

# An imagined trial never beats a real one, nor the best of an earlier round, and is no close rival of either.
_IMAGINED_LOSS_PER_ROUND = 1000.0


class Stage(NamedTuple):
    """Tasks that are called for together."""

    tasks: list[Task]

    waits_for: frozenset[str] = frozenset()
    """The identities of the trials that must end first."""


def foresee(study: Study, outcomes: Mapping[str, Outcome]) -> list[Stage]:
    """Returns the work that is left of a study, given how some of its runs have ended, by identity."""
    done = {identity for identity, outcome in outcomes.items() if outcome.is_done}
    losses = {identity: loss_of_outcome(outcomes[identity]) for identity in done}
    called_for = set(done)
    earlier_trials: list[Run] = []
    best_rates: dict[Cell, float] = {}
    stages = []

    def take_new(runs: Sequence[Run]) -> list[Run]:
        new = []
        for run in runs:
            if run.identity not in called_for:
                called_for.add(run.identity)
                new.append(run)
        return new

    for round_number in itertools.count(1):
        tuning = tune(study, lambda trial: losses.get(trial.identity))
        reported = reported_runs(study, tuning)
        trials = take_new(tuning.trials)
        runs = take_new([run for run, is_settled in reported if is_settled])
        unsettled = [run for run, is_settled in reported if not is_settled]
        tuned_sizes = {trial.config.size_name for trial in tuning.trials}
        tasks = trial_tasks(trials, tuned_sizes, unsettled) + reported_tasks(runs)
        stages += _stages_by_model(study, tasks, earlier_trials)
        if not trials:
            break

        best_rates = _middle_rates(trials) | best_rates
        for trial in trials:
            distance = abs(math.log(trial.config.optimizer.lr / best_rates[_cell_of(trial)]))
            losses[trial.identity] = (round_number + distance) * _IMAGINED_LOSS_PER_ROUND
        earlier_trials += trials
    return stages


def _stages_by_model(study: Study, tasks: Sequence[Task], earlier_trials: Sequence[Run]) -> list[Stage]:
    """A size that is tuned waits for its own trials, and any other for all of them."""
    tasks_by_model: dict[str, list[Task]] = {}
    for task in tasks:
        tasks_by_model.setdefault(model_of(task.run), []).append(task)
    tuned_models = study.config.tuning.sizes if study.config.tuning else None
    stages = []
    for model, its_tasks in tasks_by_model.items():
        is_tuned = tuned_models is None or model in tuned_models
        awaited = [trial for trial in earlier_trials if not is_tuned or model_of(trial) == model]
        stages.append(Stage(its_tasks, frozenset(trial.identity for trial in awaited)))
    return stages


def _middle_rates(trials: Sequence[Run]) -> dict[Cell, float]:
    rates: dict[Cell, list[float]] = {}
    for trial in trials:
        rates.setdefault(_cell_of(trial), []).append(trial.config.optimizer.lr)
    return {cell: statistics.median_low(tried) for cell, tried in rates.items()}


def _cell_of(run: Run) -> Cell:
    return run.config.size_name, run.config.variant
