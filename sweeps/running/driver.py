"""The driver, which has its jobs train what a study's folder lacks: the trials, and the reported runs that they settle.

It never starts a JAX backend, which would hold the accelerator that its runs need. It starts no thread and sets no
signal handler, so it can be called from anywhere.

In a group of hosts, each host has a driver with one job. They stay in step by acting only on what their workers agreed
on, which is surveys and exit statuses. So no clock may decide the order in which runs are tried.
"""

import signal
import time

from attnres_jax.base.messages import note, warn
from attnres_jax.parallel import hosts
from attnres_jax.records import plugins
from attnres_jax.records.outcomes import read_outcome, read_outcomes
from attnres_jax.records.run import Outcome, Result
from sweeps.folders import locks, run_files
from sweeps.folders.departures import runs_awaiting_tuning, warn_of_new_choices
from sweeps.folders.study_state import StudyState
from sweeps.folders.tidying import put_in_order
from sweeps.placement.device_pool import Block
from sweeps.placement.machine import Machine
from sweeps.placement.queue import Backlog
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Task
from sweeps.process import resource_errors
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running import worker
from sweeps.running.agenda import Agenda
from sweeps.running.job import STOPPED_STATUSES, Attempt, Job, stop_all, wait_for_news
from sweeps.running.plugin_check import check_plugins
from sweeps.running.preflight import divide_machine
from sweeps.running.progress import Board, Forecast
from sweeps.running.survey import Survey, ask_for_survey

# How long to wait before trying a busy run again. A group has to start a worker on every host to find out.
_RETRY_SECONDS = 1
_RETRY_SECONDS_IN_GROUP = 30
# Asking the state takes time in proportion to the study. So while other trials are waiting anyway, it is asked again
# only when this share of all trials has ended, which in a small study is after each one.
_SHARE_OF_TRIALS_BETWEEN_PLANS = 1 / 32


class Driver:
    """Brings one study's folder up to date. Several drivers may share a folder, and never train the same run."""

    def __init__(self, state: StudyState, stop: StopRequest) -> None:
        self.state = state
        self.stop = stop
        self.is_leader = True
        self._survey: Survey | None = None
        self._outcomes: dict[str, Outcome | None] = {}
        self._jobs: dict[Block, Job] = {}
        self._trials_since_plan = 0
        self._busy: list[Task] = []
        self._awaited_identities: set[str] = set()
        self._retry_time = 0.0

    def sweep(self) -> None:
        """Gives one try to each trial and each reported run that is not done. Afterwards the state has all outcomes.

        However it ends, the workers have first saved their runs and exited, or have been killed.

        Raises:
            StoppedError: A stop was asked for. It says whether every run was saved.
            DiskFullError: There is no room for a record or a checkpoint.
            UserError: A run does not fit its share, or a plugin's scheme fails its check. Nothing has been trained.
        """
        with resource_errors.naming_full_disk(self.state.folder):
            self.state.claim()
            self._read_folder()
            self._set_up_jobs()
            awaiting = []
            if self.is_leader:
                awaiting = runs_awaiting_tuning(self.state)
                put_in_order(self.state)
            try:
                self._train_all()
            except StoppedError:
                raise StoppedError(self._stop_jobs()) from None
            except BaseException as error:
                unsaved = self._stop_jobs()
                if not resource_errors.is_full_disk(error):
                    for sentence in unsaved:
                        warn(sentence)
                raise
            self._stop_jobs()
            warn_of_new_choices(awaiting, self.state)

    @property
    def _attempts(self) -> list[Attempt]:
        return [job.attempt for job in self._jobs.values() if job.attempt is not None]

    def _read_folder(self) -> None:
        self._outcomes = dict(self._take_survey().results) if hosts.in_group() else read_outcomes(self.state.folder)
        self.state.update(self._outcomes)

    def _take_survey(self) -> Survey:
        self._survey = ask_for_survey(self.state.folder, self.stop)
        self.is_leader = self._survey.is_leader
        return self._survey

    def _set_up_jobs(self) -> None:
        """Divides the machine, and refuses what cannot work before the first run trains."""
        state = self.state
        missing = [run for run, is_settled in state.reported() if not (is_settled and state.is_done(run))]
        missing += [trial for trial in state.tuning.trials if not state.is_done(trial)]
        if missing:
            check_plugins(missing, self.stop)
            shares = divide_machine(state.study, self._survey or self._take_survey())
        else:
            # There is nothing to train, which spares a look at the devices.
            shares = Shares(Machine(platform="cpu", devices=1), units={}, most_jobs=1)
        self._machine = shares.machine
        self._floor = shares.new_floor()
        self._agenda = Agenda(state, shares.too_large)
        self._backlog = Backlog(shares)
        self._forecast = Forecast(shares)

    def _train_all(self) -> None:
        self._plan()
        self._agenda.say_what_is_done()
        with Board(self._forecast, self.is_leader) as board:
            while self._agenda.open_tasks:
                if self.stop():
                    raise StoppedError
                self._collect_endings()
                self._fill_machine()
                if self._agenda.open_tasks:
                    board.show(self._attempts, self._agenda.describe_counts(), self._agenda.may_grow)
                    wait_for_news(self._jobs.values())
                else:
                    # Another driver may have finished a trial that failed here, which calls for more.
                    self._read_folder()
                    self._plan()

    def _plan(self) -> None:
        """Takes on what the state now calls for, and keeps the manifest up to date."""
        self._trials_since_plan = 0
        if self.is_leader:
            self.state.write_manifest()
        self._backlog.add(self._agenda.new_tasks())
        self._forecast.expect(self._agenda.expected_tasks())

    def _plan_if_due(self) -> None:
        if not self._trials_since_plan:
            return
        if hosts.in_group():
            if not self._backlog.has_waiting_trial:
                self._read_folder()
                self._plan()
            return
        enough = _SHARE_OF_TRIALS_BETWEEN_PLANS * len(self.state.tuning.trials)
        if not self._backlog.has_waiting_trial or self._trials_since_plan >= enough:
            self.state.update(self._outcomes)
            self._plan()

    def _fill_machine(self) -> None:
        """Starts runs for as long as one finds room."""
        while self._floor.has_room:
            if self.stop():
                raise StoppedError
            self._plan_if_due()
            placed = self._backlog.take(self._floor)
            if placed is not None:
                self._start(*placed)
            elif not self._retry_busy():
                return

    def _start(self, task: Task, block: Block) -> None:
        """Has a run trained on a free block, unless another process holds it or has done it."""
        folder = self.state.folder_of(task.run)
        if self.is_leader:
            # The lock is looked at first: a run that ends in between is then seen as done, and never as free.
            is_locked = locks.is_locked(folder)
            outcome = read_outcome(folder)
            is_done = outcome is not None and outcome.is_done
            if not is_locked and not is_done:
                run_files.announce(task.run, folder)
            elif not hosts.in_group():
                # In a group even this goes through the workers, since the other drivers have not seen it.
                self._outcomes[folder.name] = outcome
                if is_done:
                    self._finish(task, attempt=None)
                else:
                    self._leave_for_later(task)
                return
        # Only the leader announces, but every host's worker needs to know that this user asked for the run's plugins.
        plugins.leave_receipt(folder, task.run.config.model_dump(mode="json"), task.run.defining_settings)
        self._floor.occupy(block, task.program)
        self._job_on(block).start(task, folder, self.state.trunk_folders(task.run))

    def _job_on(self, block: Block) -> Job:
        """Returns a block's job. The idle workers of blocks that overlap it are ended, which frees their memory."""
        for other_block, other in self._jobs.items():
            if other_block != block and not set(other_block).isdisjoint(block):
                other.kill()
        if block not in self._jobs:
            self._jobs[block] = Job(self._machine.share(block))
        return self._jobs[block]

    def _leave_for_later(self, task: Task) -> None:
        self._busy.append(task)
        self._retry_time = time.monotonic() + (_RETRY_SECONDS_IN_GROUP if hosts.in_group() else _RETRY_SECONDS)

    def _retry_busy(self) -> bool:
        """Puts the runs that other processes held back into the backlog, if it is time. Tells whether it did."""
        identities = {task.run.identity for task in self._busy}
        if not identities <= self._awaited_identities and not self._attempts:
            self._awaited_identities = identities
            note(f"Waiting for {len(identities)} run(s) that another process is training.")
        if not self._busy or time.monotonic() < self._retry_time:
            return False
        for task in self._busy:
            self._backlog.put_back(task)
        self._busy = []
        return True

    def _collect_endings(self) -> None:
        """Deals with each run that has ended, and frees its job."""
        for block, job in self._jobs.items():
            attempt = job.attempt
            if attempt is None or attempt.status is None:
                continue
            has_failed = attempt.status not in (worker.DONE, worker.BUSY)
            if attempt.status in (*STOPPED_STATUSES, worker.HUNG) or (has_failed and self.stop()):
                raise StoppedError
            if attempt.status == worker.DISK_FULL:
                raise resource_errors.DiskFullError.under(self.state.folder)
            job.attempt = None
            self._floor.release(block)
            if attempt.status == worker.BUSY:
                self._leave_for_later(attempt.task)
                continue
            self._record_ending(attempt)
            if has_failed and hosts.in_group():
                self._take_survey()  # This waits until every host's worker has ended, and finds out if a host is gone.

    def _record_ending(self, attempt: Attempt) -> None:
        """Says how a run ended. If its worker died without a result, the driver writes the failure."""
        task = attempt.task
        self._finish(task, attempt)
        if not self.is_leader:
            return
        result = Result.read_if_intact(attempt.folder)
        if result is None:
            result = run_files.write_failure(task.run, attempt.folder, _describe_failure(attempt))
        self._outcomes[attempt.folder.name] = Outcome(status=result.status, val_loss=result.val_loss)
        if not attempt.was_already_done:
            note(f"{self._agenda.describe_ended(task)}: {run_files.describe_ending(result)}")

    def _finish(self, task: Task, attempt: Attempt | None) -> None:
        self._backlog.finish(task)
        self._agenda.close(task)
        self._forecast.finish(task, attempt, time.monotonic())
        self._trials_since_plan += task.is_trial

    def _stop_jobs(self) -> list[str]:
        """Has every worker save and exit, and returns a sentence about each run that did not save."""
        stop_all(self._jobs.values())
        unsaved = []
        for attempt in self._attempts:
            if attempt.status == worker.DONE:
                self._record_ending(attempt)
            elif sentence := attempt.describe_loss():
                unsaved.append(sentence)
        return unsaved


def _describe_failure(attempt: Attempt) -> str:
    cause = attempt.describe_death()
    if attempt.status != -signal.SIGKILL:
        return cause
    advice = resource_errors.memory_advice(attempt.task.run.config)
    return f"{cause}, as the system does when memory runs out. If that was why: {advice}"
