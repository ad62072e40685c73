"""A driver's jobs: the workers on its machine's shares, and the run that each is training."""

import dataclasses
import signal
import time
from pathlib import Path

from attnres_jax.base.paths import locate
from sweeps.placement.machine import Span
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Task
from sweeps.running import protocol, watchdog
from sweeps.running.protocol import Ending, Order, Reply
from sweeps.running.watchdog import Watchdog
from sweeps.running.worker_process import WorkerProcess

# A worker that has had no run for so long is ended, which frees its memory.
_IDLE_SECONDS = 60.0


@dataclasses.dataclass
class Attempt:
    """What is known of the run that a job is training. Times are those of `time.monotonic`."""

    task: Task
    span: Span
    folder: Path
    reservation: str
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

    ending: Ending | None = None
    """The worker's answer."""

    status: int | None = None
    """Once the worker is free or gone, one of the statuses in `protocol.py`, or minus the signal that killed it."""

    @property
    def last_sign_time(self) -> float:
        """When it last took a step or, before the first, when it started."""
        return max(self.start_time, self.step_time)

    def hear(self, reply: Reply) -> None:
        if reply.step is not None:
            self.watchdog.saw_step()
            self.step = reply.step
            self.step_time = time.monotonic()
            if self.first_step is None:
                self.first_step = self.step
                self.first_step_time = self.step_time
        if reply.text is not None:
            self.text = reply.text
        if reply.answer is not None:
            self.ending = Ending.model_validate(reply.answer)
        if reply.is_ready:
            self.status = protocol.DONE

    def describe_death(self) -> str:
        """Says why its worker ended without an answer."""
        assert self.status is not None
        if self.status == protocol.HUNG:
            return self.watchdog.describe_hang()
        if self.status == protocol.DISK_FULL:
            return "the disk is full"
        if self.status >= 0:
            return "its process ended with an error"
        cause = f"its process was killed by signal {-self.status}"
        if self.status != -signal.SIGKILL:
            return cause
        return (
            f"{cause}, as the system does when the host's memory runs out. If that was why, give the job more memory "
            "or use fewer --jobs; on a CPU, a higher train.accumulate helps too"
        )

    def describe_loss(self) -> str | None:
        """Says that the run did not save, or returns None if it did or had nothing to save."""
        if self.status in protocol.STOPPED or (self.first_step is None and self.status != protocol.HUNG):
            return None
        return watchdog.describe_unsaved(self.task.run, self.folder, self.describe_death())


@dataclasses.dataclass
class _Worker:
    process: WorkerProcess
    plugins: list[str]
    idle_since: float = 0.0


class Jobs:
    """Starts, watches and ends the workers of one machine. Only `wait` and `stop` wait for them."""

    def __init__(self, shares: Shares) -> None:
        self._machine = shares.machine
        self.pool = shares.new_pool()
        self._workers: dict[Span, _Worker] = {}
        self.attempts: dict[Span, Attempt] = {}
        """The runs that have started, until they are released."""

    def start(self, task: Task, span: Span, order: Order, unused: WorkerProcess | None = None) -> None:
        """Has a run trained on a free span. If that has no worker, `unused` becomes it, or else a new one starts."""
        assert order.reservation is not None
        self._listen()
        plugins = task.run.config.active_plugins
        for other_span, other in list(self._workers.items()):
            # Nothing could take back all that a plugin may have done to a process.
            is_reusable = other_span == span and other.plugins == plugins
            if not is_reusable and not set(other_span).isdisjoint(span):
                self._kill(other_span)
        if span not in self._workers:
            self._workers[span] = _Worker(unused or WorkerProcess(self._machine.share(span)), plugins)
        process = self._workers[span].process
        self.pool.occupy(span, task.program)
        folder = locate(order.folder)
        watched = Watchdog(task.run, folder, process.pid)
        self.attempts[span] = Attempt(task, span, folder, order.reservation, watched, time.monotonic())
        process.send(order)

    def wait(self, is_stopping: bool = False) -> None:
        """Waits for a moment, or until a worker says something. Then it ends those that hang or have long been idle."""
        WorkerProcess.wait_for_any(worker.process for worker in self._workers.values())
        self._listen()
        for span, worker in list(self._workers.items()):
            attempt = self.attempts.get(span)
            if attempt is None:
                has_run_out = time.monotonic() > worker.idle_since + _IDLE_SECONDS
            else:
                has_run_out = attempt.watchdog.has_run_out(is_stopping)
            if has_run_out:
                self._kill(span)

    def ended(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.status is not None]

    def release(self, attempt: Attempt) -> None:
        """Forgets an attempt that has ended, and frees its span."""
        del self.attempts[attempt.span]
        self.pool.release(attempt.span)
        if attempt.span in self._workers:
            self._workers[attempt.span].idle_since = time.monotonic()

    def stop(self) -> None:
        """Asks all workers to save and exit, and waits for that. On an exception they are killed."""
        try:
            for worker in self._workers.values():
                worker.process.ask_to_stop()
            while self._workers:
                self.wait(is_stopping=True)
        finally:
            for span in list(self._workers):
                self._kill(span)

    def _listen(self) -> None:
        for span, worker in list(self._workers.items()):
            for reply in worker.process.listen():
                self.attempts[span].hear(reply)
            if worker.process.exit_status is not None:
                self._forget(span, worker.process.exit_status)

    def _kill(self, span: Span) -> None:
        self._workers[span].process.kill()
        self._forget(span, protocol.HUNG)

    def _forget(self, span: Span, status: int) -> None:
        del self._workers[span]
        attempt = self.attempts.get(span)
        if attempt is not None and attempt.status is None:
            attempt.status = status
