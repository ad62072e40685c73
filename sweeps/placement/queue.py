"""The runs that wait for a job, and which of them a free job takes.

With `jobs: 1` the order changes nothing about when the study ends. So it takes the trials, and then the reported runs
in the study's order, which leaves whole pairs if the sweep is cut short.

Otherwise the longest runs go first, so that none is left to finish alone at the end. Among those that are nearly
as long as the longest, a job prefers a program that it has compiled, and after that one that no other job has.
If the most urgent run finds no free block of its size, one is kept for it, and smaller runs fill only the others.

The runs of a trunk form a *lane*. They go shortest first and one at a time, since each starts from the one before.
Any other run is a lane of its own.
"""

import bisect
import collections
from collections.abc import Iterable
from typing import NamedTuple

from sweeps.placement.device_pool import Block, Floor
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Task

# A run counts as nearly as long as the longest if it has this share of its length.
_NEARLY = 0.7
# The most kinds of run that one choice looks at, which keeps its time independent of the size of the study.
_MOST_KINDS_COMPARED = 64


class _Kind(NamedTuple):
    """What the runs have in common that are equally good to take. Kinds sort with the most urgent first."""

    negative_length: float
    units: int
    program: str


class Backlog:
    """The tasks that have not ended. Each is given out once, unless it is put back."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._keeps_order = shares.keeps_order
        self._lanes: dict[str, list[Task]] = {}
        self._free_lanes: dict[_Kind, collections.deque[str]] = {}
        self._kinds: list[_Kind] = []
        self._waiting_trials = 0

    @property
    def has_waiting_trial(self) -> bool:
        """Whether any trial has not been given out."""
        return self._waiting_trials > 0

    def add(self, tasks: Iterable[Task]) -> None:
        """Takes in new tasks, in the study's order."""
        new_lanes = []
        for task in tasks:
            if task.lane not in self._lanes:
                self._lanes[task.lane] = []
                new_lanes.append(task.lane)
            self._enqueue(task)
        for lane in new_lanes:
            self._queue_of(lane).append(lane)

    def take(self, floor: Floor) -> tuple[Task, Block] | None:
        """Returns the task that should start next and a free block for it, or None if none can start now."""
        if not floor.has_room:
            return None
        reserved: set[int] = set()
        sizes_without_room = set()
        for position, kind in enumerate(self._kinds):
            if kind.units in sizes_without_room:
                continue
            block = floor.free_block(kind.units, reserved)
            if block is not None:
                return self._pop(self._best_for(block, floor, position)), block
            sizes_without_room.add(kind.units)
            reserved.update(floor.emptiest_block(kind.units))
        return None

    def finish(self, task: Task) -> None:
        """Takes note that a task has ended in some way, which frees the next of its lane."""
        if self._lanes[task.lane]:
            self._queue_of(task.lane).appendleft(task.lane)
        else:
            del self._lanes[task.lane]

    def put_back(self, task: Task) -> None:
        """Takes back a task that could not be trained yet."""
        self._enqueue(task)
        self._queue_of(task.lane).append(task.lane)

    def _best_for(self, block: Block, floor: Floor, position: int) -> _Kind:
        """Chooses among the kind at `position` and those of its size that are nearly as long."""
        limit = _NEARLY * self._kinds[position].negative_length
        nearby = self._kinds[position : position + _MOST_KINDS_COMPARED]
        longest = [kind for kind in nearby if kind.negative_length <= limit and kind.units == len(block)]

        def reluctance(kind: _Kind) -> int:
            if kind.program in floor.programs[block]:
                return 0
            return 2 if any(kind.program in programs for programs in floor.programs.values()) else 1

        return min(longest, key=reluctance)

    def _pop(self, kind: _Kind) -> Task:
        lane = self._free_lanes[kind].popleft()
        if not self._free_lanes[kind]:
            del self._free_lanes[kind]
            self._kinds.remove(kind)
        task = self._lanes[lane].pop(0)
        self._waiting_trials -= task.is_trial
        return task

    def _enqueue(self, task: Task) -> None:
        bisect.insort(self._lanes[task.lane], task, key=lambda other: other.run.account.steps)
        self._waiting_trials += task.is_trial

    def _queue_of(self, lane: str) -> collections.deque[str]:
        first = self._lanes[lane][0]
        units = self._shares.units_of(first)
        kind = _Kind(-first.length / units, units, first.program)
        if self._keeps_order:
            kind = _Kind(-1.0 if first.is_trial else 0.0, units, program="")
        if kind not in self._free_lanes:
            self._free_lanes[kind] = collections.deque()
            bisect.insort(self._kinds, kind)
        return self._free_lanes[kind]
