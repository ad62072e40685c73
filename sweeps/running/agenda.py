"""Which of the runs that the state calls for a driver has taken on, and how many of them have ended."""

import collections
from collections.abc import Collection, Sequence

from attnres_jax.base.messages import note
from sweeps.folders.study_state import StudyState
from sweeps.placement.tasks import Task, describe_run, model_of, reported_tasks, trial_tasks
from sweeps.planning.runs import Run


class Agenda:
    """Each run is taken on once, even if it fails, and even if the study calls for it under two names."""

    def __init__(self, state: StudyState, too_large: Collection[str]) -> None:
        self._state = state
        self._too_large = too_large  # The models that are left to a larger machine.
        self.open_tasks: dict[str, Task] = {}
        """The tasks that have not ended, by identity."""
        self._identities: set[str] = set()
        self._unsettled: list[Run] = []
        # These two are keyed by whether the runs are trials.
        self._called_for: collections.Counter[bool] = collections.Counter()
        self._ended: collections.Counter[bool] = collections.Counter()

    @property
    def may_grow(self) -> bool:
        """Whether tuning is not over, and so may call for more trials."""
        return bool(self._unsettled) and self._ended[True] < self._called_for[True]

    def new_tasks(self) -> list[Task]:
        """Returns a task for each run that the state has come to call for since the last call, unless it is done."""
        reported = self._state.reported()
        self._unsettled = [run for run, is_settled in reported if not is_settled]
        all_trials = self._state.tuning.trials
        tuned_sizes = {trial.config.size_name for trial in all_trials}

        trials = self._take_on(all_trials, is_trial=True)
        runs = self._take_on([run for run, is_settled in reported if is_settled], is_trial=False)
        tasks = trial_tasks(trials, tuned_sizes, self._unsettled) + reported_tasks(runs)
        self.open_tasks |= {task.run.identity: task for task in tasks}
        return tasks

    def expected_tasks(self) -> list[Task]:
        """Returns the open tasks, and one like each that tuning has still to settle."""
        unsettled = [run for run in self._unsettled if model_of(run) not in self._too_large]
        return [*self.open_tasks.values(), *reported_tasks(unsettled)]

    def close(self, task: Task) -> None:
        """Takes note that a task has ended in some way."""
        del self.open_tasks[task.run.identity]
        self._ended[task.is_trial] += 1

    def say_what_is_done(self) -> None:
        """Says how much an earlier sweep has done. Call it before any task has ended."""
        for is_trial in (True, False):
            if self._ended[is_trial]:
                note(f"{self._ended[is_trial]} of {self._total(is_trial)} {self._noun(is_trial)}s are already done.")

    def describe_counts(self) -> str:
        """Returns a text such as `9/12 trials, 0/6 runs`."""
        kinds = [is_trial for is_trial in (True, False) if self._total(is_trial)]
        return ", ".join(f"{self._fraction(is_trial)} {self._noun(is_trial)}s" for is_trial in kinds)

    def describe_ended(self, task: Task) -> str:
        """Names a task that has just been closed, with its count."""
        return f"[{self._noun(task.is_trial)} {self._fraction(task.is_trial)}] {describe_run(task.run)}"

    def _take_on(self, runs: Sequence[Run], is_trial: bool) -> list[Run]:
        """Counts those of `runs` that are new, and returns the ones among them that are not done."""
        to_train = []
        for run in runs:
            if run.identity in self._identities:
                continue
            self._identities.add(run.identity)
            self._called_for[is_trial] += 1
            if self._state.is_done(run):
                self._ended[is_trial] += 1
            elif model_of(run) not in self._too_large:
                to_train.append(run)
        return to_train

    def _total(self, is_trial: bool) -> int:
        return self._called_for[is_trial] + (0 if is_trial else len(self._unsettled))

    def _fraction(self, is_trial: bool) -> str:
        return f"{self._ended[is_trial]}/{self._total(is_trial)}"

    def _noun(self, is_trial: bool) -> str:
        return "trial" if is_trial else "run"
