"""The driver, which has workers train what a study's folder lacks: the trials, and the reported runs that they settle.

It never starts a JAX backend, which would hold the accelerator that its runs need. It starts no thread and sets no
signal handler, so it can be called from anywhere.

In a group of hosts, each host has a driver with one job. They stay in step by acting only on what the leader found and
on how runs ended. So no other clock than the leader's may decide anything.
"""

import contextlib
import time

import pydantic

from attnres_jax.base.messages import note, warn
from attnres_jax.parallel import hosts
from attnres_jax.records import leases, plugins
from attnres_jax.records.run import Outcome, Result
from attnres_jax.records.status import Status
from attnres_jax.records.study import read_outcomes
from sweeps.folders import run_files
from sweeps.folders.run_claim import GIVEN_UP, Claim, claim_run, launch_time, withdraw_attempt
from sweeps.folders.study_claim import put_in_order
from sweeps.folders.study_state import StudyState
from sweeps.placement.machine import Machine, Span
from sweeps.placement.queue import RunQueue
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Missing, Task, describe_run, find_missing
from sweeps.process import resource_errors
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running import protocol
from sweeps.running.group import Group
from sweeps.running.jobs import Attempt, Jobs
from sweeps.running.plugin_check import check_plugins
from sweeps.running.progress import SweepBars, counts_of
from sweeps.running.survey import Survey, ask_for_survey, divide_machine

# How long to wait before trying a busy run again.
_RETRY_SECONDS = 1
# A launched worker that has nothing to do outwaits the leases of dead holders, such as the worker that it replaces.
_IDLE_LEASES = 1.25
# Asking tuning takes time in proportion to the study. So while other trials are waiting anyway, it is asked again
# only when this share of all trials has ended, which in a small study is after each one.
_SHARE_OF_TRIALS_BETWEEN_PLANS = 1 / 32

# What a group's leader decides.
_OUTCOMES = pydantic.TypeAdapter(dict[str, Outcome | None])
_CLAIM = pydantic.TypeAdapter(Claim)
_RESULT: pydantic.TypeAdapter[Result | None] = pydantic.TypeAdapter(Result | None)
_YES_OR_NO = pydantic.TypeAdapter(bool)


class Driver:
    """Brings one study's folder up to date. Several drivers may share a folder, and never train the same run.

    Under a scheduler nobody is there to give the command again, and waiting is billed. So a *launched* driver retries
    a run that fails, and leaves once others have all that is left.
    """

    def __init__(self, state: StudyState, stop: StopRequest) -> None:
        self.state = state
        self.stop = stop
        self.has_left = False
        """Whether it has left the last runs, and the report, to other workers."""
        self._is_launched = launch_time() is not None
        self._asked_time = launch_time() or time.time()
        self._group = Group(stop)
        self._survey: Survey | None = None
        self._outcomes: dict[str, Outcome | None] = {}
        self._trials_since_plan = 0
        self._may_retreat = False
        self._awaited_identities: set[str] = set()
        self._retry_time = 0.0
        self._busy_time = 0.0

    @property
    def is_leader(self) -> bool:
        return self._group.is_leader

    def sweep(self) -> None:
        """Tries each trial and each reported run that is not done. Afterwards the state has all outcomes.

        However it ends, the workers have first saved their runs and exited, or have been killed.

        Raises:
            StoppedError: A stop was asked for. It says whether every run was saved.
            DiskFullError: There is no room for a record or a checkpoint.
            UserError: A run does not fit its share, or a plugin's scheme fails its check. Nothing has been trained.
        """
        with resource_errors.naming_full_disk(self.state.folder), contextlib.closing(self._group):
            self.state.prepare_folder()
            if hosts.in_group():
                self._take_survey()
            self._read_folder()
            shares = self._divide_machine()
            self._queue = RunQueue(shares)
            self._jobs = Jobs(shares)
            self._bars = SweepBars(self._queue, self.is_leader)
            if self.is_leader:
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

    def _read_folder(self) -> None:
        self._outcomes = self._group.agree(_OUTCOMES, lambda: read_outcomes(self.state.folder))
        self.state.update(self._outcomes)

    def _take_survey(self) -> Survey:
        self._survey = ask_for_survey(self.stop)
        self._group.is_leader = self._survey.is_leader
        return self._survey

    def _find_missing(self) -> Missing:
        return find_missing(self.state.study, self.state.tuning, self.state.is_done)

    def _divide_machine(self) -> Shares:
        """Refuses what cannot work before the first run trains."""
        missing = self._find_missing()
        runs = [*(task.run for task in missing.tasks), *missing.unsettled]
        if not runs:
            # There is nothing to train, which spares a look at the devices.
            return Shares(Machine(platform="cpu", devices=1), units={}, most_jobs=1)
        check_plugins(runs, self.stop)
        return divide_machine(self.state.study, self._survey or self._take_survey(), self.stop)

    def _train_all(self) -> None:
        self._plan()
        for noun, (done, total) in counts_of(self._queue).items():
            if done:
                note(f"{done} of {total} {noun}s are already done.")
        self._busy_time = time.monotonic()
        with self._bars:
            while not self._queue.is_empty and not self.has_left:
                if self.stop():
                    raise StoppedError
                if self._jobs.attempts or self._queue.may_grow:
                    self._busy_time = time.monotonic()
                self._collect_endings()
                self._fill_machine()
                if self._queue.is_empty:
                    # Another driver may have finished a trial that failed here, which calls for more.
                    self._read_folder()
                    self._plan()
                else:
                    self._bars.show(list(self._jobs.attempts.values()))
                    self._jobs.wait()

    def _plan(self) -> None:
        """Gives the queue what the state now calls for, and keeps the manifest up to date."""
        self._trials_since_plan = 0
        self._may_retreat = False
        if self.is_leader:
            self.state.write_manifest()
        self._queue.update(self._find_missing())

    def _plan_if_due(self) -> None:
        """Asks tuning again after trials, and when a reported run has collapsed or diverged, which lowers its rate."""
        enough = _SHARE_OF_TRIALS_BETWEEN_PLANS * len(self.state.tuning.trials)
        trials = self._trials_since_plan
        if self._may_retreat or (trials and (trials >= enough or not self._queue.has_waiting_trial)):
            self.state.update(self._outcomes)
            self._plan()

    def _fill_machine(self) -> None:
        """Starts runs for as long as one finds room."""
        while self._jobs.pool.has_room:
            if self.stop():
                raise StoppedError
            self._plan_if_due()
            placed = self._queue.take(self._jobs.pool)
            if placed is not None:
                self._start(*placed)
            elif not self._retry_deferred():
                return

    def _start(self, task: Task, span: Span) -> None:
        """Has a run trained on a free span, unless another process holds it, or it is done or given up."""
        folder = self.state.folder_of(task.run)
        claim = self._group.agree(_CLAIM, lambda: self._claim(task))
        if claim.outcome is not None:
            if not claim.outcome.is_done and self.is_leader:
                warn(f"{describe_run(task.run)} is {GIVEN_UP}. To try again, launch or sweep again.")
            self._finish(task, claim.outcome)
        elif claim.reservation is None:
            self._defer(task)
        else:
            # Only the leader announces, but every host's worker needs to know that this user asked for the plugins.
            plugins.leave_receipt(folder, task.run.config.model_dump(mode="json"), task.run.defining_settings)
            others = [str(other) for other in self.state.trunk_folders(task.run)]
            order = protocol.Order(
                kind="train", folder=str(folder), trunk_folders=others, reservation=claim.reservation
            )
            self._jobs.start(task, span, order, self._group.hand_over())

    def _claim(self, task: Task) -> Claim:
        folder = self.state.folder_of(task.run)
        claim = claim_run(task.run, folder, self._asked_time)
        if claim.reservation is not None:
            run_files.announce(task.run, folder)
        return claim

    def _defer(self, task: Task) -> None:
        self._queue.defer(task)
        self._retry_time = time.monotonic() + _RETRY_SECONDS

    def _retry_deferred(self) -> bool:
        """Makes the runs that other processes held ready again, if it is time. Tells whether it did."""
        identities = set(self._queue.deferred)
        if not identities <= self._awaited_identities and not self._jobs.attempts:
            self._awaited_identities = identities
            note(f"Waiting for {len(identities)} run(s) that another process is training.")
        if not identities or time.monotonic() < self._retry_time:
            return False
        idle_seconds = self._retry_time - self._busy_time
        if self._is_launched and not self._jobs.attempts:
            self.has_left = self._group.agree(_YES_OR_NO, lambda: idle_seconds > _IDLE_LEASES * leases.LEASE_SECONDS)
        self._queue.retry_deferred()
        return not self.has_left

    def _collect_endings(self) -> None:
        for attempt in self._jobs.ended():
            if attempt.ending is None:
                if attempt.status in protocol.STOPPED or self.stop():
                    raise StoppedError
                if attempt.status == protocol.DISK_FULL:
                    raise resource_errors.DiskFullError.under(self.state.folder)
            self._jobs.release(attempt)
            self._cancel_reservation(attempt)
            if attempt.ending is not None:
                self._record(attempt, attempt.ending)
            elif attempt.status == protocol.BUSY:
                self._defer(attempt.task)
            else:
                self._handle_death(attempt)

    def _cancel_reservation(self, attempt: Attempt) -> None:
        """A worker may end before it has taken the lease over. On a full disk, the lease runs out by itself."""
        if self.is_leader:
            with contextlib.suppress(OSError):
                leases.cancel(attempt.folder, attempt.reservation)

    def _handle_death(self, attempt: Attempt) -> None:
        """Deals with a worker that gave no answer. Its run has failed or, if it hung, goes to another worker."""
        # In a group this waits for every host's worker to end, and finds out if a host is gone.
        result = self._group.agree(_RESULT, lambda: self._result_after_death(attempt))
        if result is None:
            self._queue.put_back(attempt.task)
        else:
            self._record(attempt, protocol.Ending(result=result, was_already_done=False))

    def _result_after_death(self, attempt: Attempt) -> Result | None:
        has_hung = attempt.status == protocol.HUNG
        result = Result.read_if_intact(attempt.folder)
        if result is not None and (result.is_done or not has_hung):
            return result
        result = run_files.write_failure(attempt.task.run, attempt.folder, attempt.describe_death())
        if has_hung:
            warn(str(attempt.describe_loss()))
        return None if has_hung else result

    def _record(self, attempt: Attempt, ending: protocol.Ending) -> None:
        if self._is_launched and not ending.result.is_done:
            self._queue.put_back(attempt.task)
        else:
            self._finish(attempt.task, _outcome_of(ending.result), attempt)
        if self.is_leader and not ending.was_already_done:
            self._say_ended(attempt.task, ending.result)

    def _finish(self, task: Task, outcome: Outcome, attempt: Attempt | None = None) -> None:
        self._outcomes[self.state.folder_of(task.run).name] = outcome
        self._queue.finish(task)
        self._bars.finish(task, attempt, time.monotonic())
        self._trials_since_plan += task.is_trial
        self._may_retreat |= not task.is_trial and outcome.status in (Status.COLLAPSED, Status.DIVERGED)

    def _say_ended(self, task: Task, result: Result) -> None:
        ended, total = self._queue.count(task.is_trial)
        noun = "trial" if task.is_trial else "run"
        note(f"[{noun} {ended}/{total}] {describe_run(task.run)}: {run_files.describe_ending(result)}")

    def _stop_jobs(self) -> list[str]:
        """Has every worker save and exit, and returns a sentence about each run that did not save."""
        try:
            # This comes first, as a preempted machine may be gone before its runs have saved.
            for attempt in self._jobs.attempts.values() if self.is_leader else []:
                withdraw_attempt(attempt.folder)
        finally:
            self._jobs.stop()
        unsaved = []
        for attempt in self._jobs.ended():
            self._cancel_reservation(attempt)
            if attempt.ending is not None:
                self._record(attempt, attempt.ending)
            elif sentence := attempt.describe_loss():
                unsaved.append(sentence)
        return unsaved


def _outcome_of(result: Result) -> Outcome:
    return Outcome(status=result.status, val_loss=result.val_loss)
