"""The one view of a sweep's progress: a row for each job, and one for the study with the time that is left."""

import collections
import dataclasses
import time
from collections.abc import Iterable, Sequence

from attnres_jax.base.progress import Bars, Row, as_duration
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Task, describe_run
from sweeps.running.job import Attempt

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


class Forecast:
    """Estimates the time that is left from the speed of this sweep so far, which differs from size to size."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._waiting_flops: dict[str, float] = collections.defaultdict(float)
        self._ended: dict[str, _Work] = collections.defaultdict(_Work)
        self.ended_flops = 0.0
        """The work of the tasks that have ended in this sweep."""

    @property
    def flops_to_come(self) -> float:
        """The work of the tasks that have not ended."""
        return sum(self._waiting_flops.values())

    def expect(self, tasks: Iterable[Task]) -> None:
        """Takes all the tasks that have not ended, in place of those that it had."""
        self._waiting_flops.clear()
        for task in tasks:
            self._waiting_flops[task.run.config.size_name] += task.flops

    def finish(self, task: Task, attempt: Attempt | None, now: float) -> None:
        """Takes note that a task has ended. Its time, with starting and saving, counts if it was trained here."""
        size = task.run.config.size_name
        self._waiting_flops[size] -= task.flops
        self.ended_flops += task.flops
        if attempt is not None and attempt.first_step is not None:
            flops = _flops_of(task, steps=attempt.step - attempt.first_step + 1)
            self._ended[size] += self._work(task, flops, now - attempt.start_time)

    def seconds_left(self, running: Sequence[Attempt]) -> float | None:
        """Returns the time until all tasks have ended, or None while nothing has been timed."""
        timed = collections.defaultdict(_Work, self._ended)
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

        total = sum(seconds_for(size, flops) for size, flops in self._waiting_flops.items())
        longest = 0.0
        for attempt in running:
            size = attempt.task.run.config.size_name
            flops_left = _flops_left(attempt)
            total -= seconds_for(size, attempt.task.flops - flops_left)
            longest = max(longest, seconds_for(size, flops_left) / self._shares.units_of(attempt.task))
        return max(total / self._shares.usable_units, longest)

    def _work(self, task: Task, flops: float, seconds: float) -> _Work:
        return _Work(flops, seconds * self._shares.units_of(task))


class Board(Bars):
    """Shows a sweep's progress while its `with` block lasts."""

    def __init__(self, forecast: Forecast, visible: bool) -> None:
        super().__init__(visible)
        self._forecast = forecast
        self._next_draw_time = 0.0

    def show(self, running: Sequence[Attempt], counts: str, may_grow: bool) -> None:
        """Draws the view, unless it has just been drawn.

        Args:
            running: What the jobs are training.
            counts: How many runs are done, in words.
            may_grow: Whether tuning may still call for more trials, which the time does not include.
        """
        now = time.monotonic()
        if now < self._next_draw_time:
            return
        self._next_draw_time = now + _SECONDS_BETWEEN_DRAWS
        # A log is spared the lines of runs that have only just started.
        shown = [attempt for attempt in running if self.is_live or attempt.text or _is_silent(attempt, now)]
        if shown or self.is_live:
            rows = [_row_of(attempt, now) for attempt in shown]
            self.draw([*rows, self._study_row(running, counts, may_grow)])

    def _study_row(self, running: Sequence[Attempt], counts: str, may_grow: bool) -> Row:
        forecast = self._forecast
        total = forecast.ended_flops + forecast.flops_to_come
        done = forecast.ended_flops + sum(attempt.task.flops - _flops_left(attempt) for attempt in running)
        seconds = forecast.seconds_left(running)
        if seconds is None:
            return Row("study", done, total, counts)
        proviso = ", and any further trials" if may_grow else ""
        return Row("study", done, total, f"{counts}  about {as_duration(seconds)} left{proviso}")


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
