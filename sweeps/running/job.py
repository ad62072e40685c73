"""A job: one share of the machine, on which runs train one after another."""

import dataclasses
import signal
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from sweeps.placement.machine import Share
from sweeps.placement.tasks import Task
from sweeps.process.stop_request import exit_status_for
from sweeps.running import watchdog, worker
from sweeps.running.child import Child
from sweeps.running.protocol import Order, Reply
from sweeps.running.watchdog import Watchdog

STOPPED_STATUSES = (exit_status_for(signal.SIGINT), exit_status_for(signal.SIGTERM))


@dataclasses.dataclass
class Attempt:
    """What is known of the run that a job is training. Times are those of `time.monotonic`."""

    task: Task
    folder: Path
    watchdog: Watchdog
    start_time: float

    first_step: int | None = None
    """The first step that it took in this attempt."""

    first_step_time: float = 0.0

    step: int = 0
    """The last step that it has reported."""

    step_time: float = 0.0

    text: str | None = None
    """What its progress bar last said."""

    was_already_done: bool = False
    """Whether another process turned out to have trained it."""

    status: int | None = None
    """Once it has ended, one of the statuses in `worker.py`, or minus the signal that killed its worker."""

    @property
    def last_sign_time(self) -> float:
        """When it last took a step or, before the first, when it started."""
        return max(self.start_time, self.step_time)

    def hear(self, reply: Reply) -> None:
        """Takes in what the worker says."""
        if reply.step is not None:
            self.watchdog.saw_step()
            self.step = reply.step
            self.step_time = time.monotonic()
            if self.first_step is None:
                self.first_step = self.step
                self.first_step_time = self.step_time
        if reply.text is not None:
            self.text = reply.text
        self.was_already_done |= reply.was_already_done
        if reply.is_ready:
            self.status = worker.DONE

    def describe_death(self) -> str:
        """Says how its worker ended, if that was not in good order."""
        assert self.status is not None
        how = f"was killed by signal {-self.status}" if self.status < 0 else "ended with an error"
        return f"its process {how}"

    def describe_loss(self) -> str | None:
        """After a stop, says that the run did not save, or returns None if it did or had nothing to save."""
        if self.status == worker.HUNG:
            return self.watchdog.describe_hang()
        if self.status in (worker.DONE, *STOPPED_STATUSES) or self.first_step is None:
            return None
        cause = "the disk is full" if self.status == worker.DISK_FULL else self.describe_death()
        return watchdog.describe_unsaved(self.task.run, self.folder, cause)


class Job:
    """Has runs trained on one share by a worker, which it starts when there is none."""

    def __init__(self, share: Share) -> None:
        self.share = share
        self.child: Child | None = None
        self._plugins: list[str] = []
        self.attempt: Attempt | None = None
        """The run that it has. The driver takes this away once it has dealt with the run's end."""

    def start(self, task: Task, folder: Path, trunk_folders: Sequence[Path]) -> None:
        """Starts the run that `folder` announces."""
        self.listen()
        # Nothing could take back all that a plugin may have done to a process.
        if task.run.config.active_plugins != self._plugins:
            self.kill()
            self._plugins = task.run.config.active_plugins
        if self.child is None:
            self.child = Child(self.share)
        self.attempt = Attempt(task, folder, Watchdog(task.run, folder), start_time=time.monotonic())
        self.child.send(Order(folder=str(folder), trunk_folders=[str(other) for other in trunk_folders]))

    def listen(self) -> None:
        """Brings `attempt` up to date, without waiting."""
        if self.child is None:
            return
        for reply in self.child.listen():
            if self.attempt is not None:
                self.attempt.hear(reply)
        if self.child.exit_status is not None:
            self._lose_child(self.child.exit_status)

    def kill(self) -> None:
        """Ends the worker, if there is one, without letting it save."""
        if self.child is not None:
            self.child.kill()
            self._lose_child(worker.HUNG)

    def _lose_child(self, status: int) -> None:
        self.child = None
        if self.attempt is not None and self.attempt.status is None:
            self.attempt.status = status


def wait_for_news(jobs: Collection[Job]) -> None:
    """Waits for a moment, or until a worker says something, and brings all jobs up to date."""
    Child.wait_for_any(job.child for job in jobs if job.child is not None)
    for job in jobs:
        job.listen()


def stop_all(jobs: Collection[Job]) -> None:
    """Asks all workers to save and exit, and waits for that. One that hangs is killed, as all are on an exception."""
    idle_deadline = time.monotonic() + watchdog.SECONDS_OF_SILENCE
    try:
        for job in jobs:
            if job.child is not None:
                job.child.ask_to_stop()
        while any(job.child is not None for job in jobs):
            wait_for_news(jobs)
            for job in jobs:
                if job.child is None:
                    continue
                hangs = job.attempt.watchdog.has_run_out() if job.attempt else time.monotonic() > idle_deadline
                if hangs:
                    job.kill()
    finally:
        for job in jobs:
            job.kill()
