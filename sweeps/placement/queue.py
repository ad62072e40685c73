"""The queue: which runs are missing, ready and running, and which one a free job takes.

With `jobs: 1` the order changes nothing about when the study ends. So it takes the trials, and then the reported runs
in the study's order, which leaves whole pairs if the sweep is cut short.

Otherwise the longest runs go first, so that none is left to finish alone at the end. Among those that are nearly
as long as the longest, a job prefers a program that it has compiled, and after that one that no other job has.
If the most urgent run finds no free span of its size, one is kept for it, and smaller runs fill only the others.

The runs of a trunk form a *lane*. They go shortest first and one at a time, since each starts from the one before.
Any other run is a lane of its own.
"""

import bisect
import collections
from typing import NamedTuple

from sweeps.placement.machine import DevicePool, Span
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Missing, Task, model_of, reported_tasks

# A run counts as nearly as long as the longest if it has this share of its length.
_NEARLY = 0.7
# The most kinds of run that one choice looks at, which keeps its time independent of the size of the study.
_MOST_KINDS_COMPARED = 64


class _Kind(NamedTuple):
    """What the runs have in common that are equally good to take. Kinds sort with the most urgent first."""

    negative_length: float
    units: int
    program: str


class RunQueue:
    """Gives out each run once, even if it fails, unless it is put back. It trains nothing and reads no file."""

    def __init__(self, shares: Shares) -> None:
        self.shares = shares
        self._missing = Missing(tasks=[])
        # A task that has not ended is in one of these three, by identity.
        self._waiting: dict[str, Task] = {}
        self._running: dict[str, Task] = {}
        self.deferred: dict[str, Task] = {}
        """Those that another process held when their turn came."""
        self._ended: set[str] = set()

        # The waiting tasks by lane, and the lanes that are ready by kind.
        self._lanes: dict[str, list[Task]] = {}
        self._ready: dict[_Kind, collections.deque[str]] = {}
        self._kinds: list[_Kind] = []

    def update(self, missing: Missing) -> None:
        """Takes in what the study lacks now. A task that it no longer calls for is dropped, unless it is running."""
        self._missing = missing
        wanted = {
            task.run.identity: task
            for task in missing.tasks
            if task.run.identity not in self._ended and task.model not in self.shares.too_large
        }
        self.deferred = {identity: task for identity, task in self.deferred.items() if identity in wanted}
        staying = {identity: task for identity, task in self._waiting.items() if identity in wanted}
        known = {*staying, *self._running, *self.deferred}
        self._waiting = staying | {identity: task for identity, task in wanted.items() if identity not in known}
        self._sort_waiting()

    def take(self, pool: DevicePool) -> tuple[Task, Span] | None:
        """Returns the task that should start next and a free span for it, or None if none can start now."""
        if not pool.has_room:
            return None
        reserved: set[int] = set()
        sizes_without_room = set()
        for position, kind in enumerate(self._kinds):
            if kind.units in sizes_without_room:
                continue
            span = pool.free_span(kind.units, reserved)
            if span is not None:
                return self._pop(self._best_for(span, pool, position)), span
            sizes_without_room.add(kind.units)
            reserved.update(pool.emptiest_span(kind.units))
        return None

    def finish(self, task: Task) -> None:
        """Takes note that a task has ended in some way, which frees the next of its lane."""
        del self._running[task.run.identity]
        self._ended.add(task.run.identity)
        if self._lanes.get(task.lane) and not self._is_taken(task.lane):
            self._ready_like(task.lane).appendleft(task.lane)

    def defer(self, task: Task) -> None:
        """Takes back a running task, and keeps it and its lane waiting until `retry_deferred`."""
        self.deferred[task.run.identity] = self._running.pop(task.run.identity)

    def retry_deferred(self) -> None:
        self._waiting |= self.deferred
        self.deferred = {}
        self.update(self._missing)

    def put_back(self, task: Task) -> None:
        """Takes back a running task, which may start again at once."""
        self._waiting[task.run.identity] = self._running.pop(task.run.identity)
        self.update(self._missing)

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._running or self.deferred)

    @property
    def has_waiting_trial(self) -> bool:
        return any(task.is_trial for task in self._waiting.values())

    @property
    def may_grow(self) -> bool:
        """Whether tuning is not over, and so may call for more trials."""
        ended, total = self.count(is_trial=True)
        return bool(self._missing.unsettled) and ended < total

    def tasks_to_come(self) -> list[Task]:
        """Returns the tasks that have not ended, and one like each that tuning has still to settle."""
        unsettled = [run for run in self._missing.unsettled if model_of(run) not in self.shares.too_large]
        return [*self._waiting.values(), *self._running.values(), *self.deferred.values(), *reported_tasks(unsettled)]

    def count(self, is_trial: bool) -> tuple[int, int]:
        """Returns how many of the study's trials, or of its reported runs, have ended, and how many it has."""
        missing = self._missing
        identities = {task.run.identity for task in missing.tasks if task.is_trial == is_trial}
        done = missing.done_trials if is_trial else missing.done_runs
        unsettled = 0 if is_trial else len(missing.unsettled)
        return done + len(identities & self._ended), done + len(identities) + unsettled

    def _best_for(self, span: Span, pool: DevicePool, position: int) -> _Kind:
        """Chooses among the kind at `position` and those of its size that are nearly as long."""
        limit = _NEARLY * self._kinds[position].negative_length
        nearby = self._kinds[position : position + _MOST_KINDS_COMPARED]
        longest = [kind for kind in nearby if kind.negative_length <= limit and kind.units == len(span)]

        def reluctance(kind: _Kind) -> int:
            if kind.program in pool.programs[span]:
                return 0
            return 2 if any(kind.program in programs for programs in pool.programs.values()) else 1

        return min(longest, key=reluctance)

    def _pop(self, kind: _Kind) -> Task:
        lane = self._ready[kind].popleft()
        if not self._ready[kind]:
            del self._ready[kind]
            self._kinds.remove(kind)
        task = self._lanes[lane].pop(0)
        self._running[task.run.identity] = self._waiting.pop(task.run.identity)
        return task

    def _sort_waiting(self) -> None:
        self._lanes = {}
        self._ready = {}
        self._kinds = []
        for task in self._waiting.values():
            bisect.insort(self._lanes.setdefault(task.lane, []), task, key=lambda other: other.run.account.steps)
        for lane in self._lanes:
            if not self._is_taken(lane):
                self._ready_like(lane).append(lane)

    def _is_taken(self, lane: str) -> bool:
        return any(task.lane == lane for task in [*self._running.values(), *self.deferred.values()])

    def _ready_like(self, lane: str) -> collections.deque[str]:
        """Returns the ready lanes of this one's kind."""
        first = self._lanes[lane][0]
        units = self.shares.units_of(first)
        kind = _Kind(-first.length / units, units, first.program)
        if self.shares.keeps_order:
            kind = _Kind(-1.0 if first.is_trial else 0.0, units, program="")
        if kind not in self._ready:
            self._ready[kind] = collections.deque()
            bisect.insort(self._kinds, kind)
        return self._ready[kind]
