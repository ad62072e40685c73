"""The one view of a sweep's progress: a row for each job, and one for the study with the time that is left."""

import collections
import dataclasses
import time
from collections.abc import Sequence

from attnres_jax.base.progress import Bars, Row, as_duration
from sweeps.placement.queue import RunQueue
from sweeps.placement.tasks import Task, describe_run
from sweeps.running.jobs import Attempt

_SECONDS_BETWEEN_DRAWS = 0.25
# A row says for how long its run has taken no step, from this many seconds on.
_NOTABLE_SILENCE = 60


@dataclasses.dataclass(frozen=True)
class _Work:
    """Some FLOPs, and the seconds that they took, summed over the units that they ran on."""

    flops: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "_Work") -> "_Work":
        return _Work(self.flops + other.flops, self.seconds + other.seconds)


class SweepBars(Bars):
    """Shows a sweep's progress while its `with` block lasts.

    The time that is left comes from the speed of this sweep so far, which differs from size to size.
    """

    def __init__(self, queue: RunQueue, visible: bool) -> None:
        super().__init__(visible)
        self._queue = queue
        self._timed: dict[str, _Work] = collections.defaultdict(_Work)
        self._ended_flops = 0.0
        self._next_draw_time = 0.0

    def finish(self, task: Task, attempt: Attempt | None, now: float) -> None:
        """Takes note that a task has ended. Its time, with starting and saving, counts if it was trained here."""
        self._ended_flops += task.flops
        if attempt is not None and attempt.first_step is not None:
            flops = _flops_of(task, steps=attempt.step - attempt.first_step + 1)
            self._timed[task.run.config.size_name] += self._work(task, flops, now - attempt.start_time)

    def show(self, running: Sequence[Attempt]) -> None:
        """Draws the view, unless it has just been drawn."""
        now = time.monotonic()
        if now < self._next_draw_time:
            return
        self._next_draw_time = now + _SECONDS_BETWEEN_DRAWS
        # A log is spared the lines of runs that have only just started.
        shown = [attempt for attempt in running if self.is_live or attempt.text or _is_silent(attempt, now)]
        if shown or self.is_live:
            rows = [_row_of(attempt, now) for attempt in shown]
            self.draw([*rows, self._study_row(running)])

    def seconds_left(self, running: Sequence[Attempt]) -> float | None:
        """Returns the time until all tasks have ended, or None while nothing has been timed."""
        timed = collections.defaultdict(_Work, self._timed)
        for attempt in running:
            if attempt.first_step is not None:
                flops = _flops_of(attempt.task, steps=attempt.step - attempt.first_step)
                seconds = attempt.step_time - attempt.first_step_time
                timed[attempt.task.run.config.size_name] += self._work(attempt.task, flops, seconds)
        overall = sum(timed.values(), _Work())
        if not overall.flops:
            return None

        def seconds_for(size: str, flops: float) -> float:
            work = timed[size] if timed[size].flops else overall
            return flops * work.seconds / work.flops

        total = sum(seconds_for(task.run.config.size_name, task.flops) for task in self._queue.tasks_to_come())
        longest = 0.0
        for attempt in running:
            size = attempt.task.run.config.size_name
            flops_left = _flops_left(attempt)
            total -= seconds_for(size, attempt.task.flops - flops_left)
            longest = max(longest, seconds_for(size, flops_left) / self._queue.shares.units_of(attempt.task))
        return max(total / self._queue.shares.usable_units, longest)

    def _study_row(self, running: Sequence[Attempt]) -> Row:
        total = self._ended_flops + sum(task.flops for task in self._queue.tasks_to_come())
        done = self._ended_flops + sum(attempt.task.flops - _flops_left(attempt) for attempt in running)
        counts = ", ".join(
            f"{ended}/{number} {noun}s" for noun, (ended, number) in counts_of(self._queue).items() if number
        )
        seconds = self.seconds_left(running)
        if seconds is None:
            return Row("study", done, total, counts)
        proviso = ", and any further trials" if self._queue.may_grow else ""
        return Row("study", done, total, f"{counts}  about {as_duration(seconds)} left{proviso}")

    def _work(self, task: Task, flops: float, seconds: float) -> _Work:
        return _Work(flops, seconds * self._queue.shares.units_of(task))


def counts_of(queue: RunQueue) -> dict[str, tuple[int, int]]:
    """Returns `RunQueue.count` by the word for what it counts."""
    return {"trial": queue.count(is_trial=True), "run": queue.count(is_trial=False)}


def _row_of(attempt: Attempt, now: float) -> Row:
    run = attempt.task.run
    text = attempt.text or "starting"
    if _is_silent(attempt, now):
        text += f"  (no step for {as_duration(now - attempt.last_sign_time)})"
    name = describe_run(run) if attempt.task.is_trial else run.name
    return Row(name, attempt.step, run.account.steps, text)


def _is_silent(attempt: Attempt, now: float) -> bool:
    return now - attempt.last_sign_time > _NOTABLE_SILENCE


def _flops_of(task: Task, steps: int) -> float:
    return task.run.account.flops * steps / task.run.account.steps


def _flops_left(attempt: Attempt) -> float:
    task = attempt.task
    return min(task.flops, _flops_of(task, steps=task.run.account.steps - attempt.step))
