"""A sweep on paper: when each run would start and end, if the drivers did as they always do.

Time is counted in the FLOPs that one device does meanwhile. Evaluating and saving take none.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from sweeps.placement.device_pool import Block
from sweeps.placement.queue import Backlog
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Task
from sweeps.placement.workload import Stage


class Booking(NamedTuple):
    """Where and when one run trains."""

    task: Task
    worker: int
    block: Block
    start: float
    end: float


def simulate(stages: Sequence[Stage], shares: Shares, workers: int = 1, start_up: float = 0.0) -> list[Booking]:
    """Returns a booking for each task, in the order of their starts.

    Args:
        stages: The work.
        shares: What each task gets of one machine.
        workers: The number of such machines.
        start_up: The time that each task takes before its first step.
    """
    floors = [shares.new_floor() for _ in range(workers)]
    backlog = Backlog(shares)
    waiting = list(stages)
    ended: set[str] = set()
    bookings: list[Booking] = []
    running: list[tuple[float, int]] = []
    now = 0.0
    may_call_for_more = True

    while True:
        if may_call_for_more:
            backlog.add(task for stage in waiting if stage.waits_for <= ended for task in stage.tasks)
            waiting = [stage for stage in waiting if not stage.waits_for <= ended]
        for worker, floor in enumerate(floors):
            while placed := backlog.take(floor):
                task, block = placed
                floor.occupy(block, task.program)
                end = now + start_up + task.flops / shares.speed_of(task)
                heapq.heappush(running, (end, len(bookings)))
                bookings.append(Booking(task, worker, block, now, end))
        if not running:
            return bookings

        now, number = heapq.heappop(running)
        booking = bookings[number]
        floors[booking.worker].release(booking.block)
        backlog.finish(booking.task)
        ended.add(booking.task.run.identity)
        may_call_for_more = booking.task.is_trial


def end_of(bookings: Sequence[Booking]) -> float:
    """Returns when the last run ends."""
    return max((booking.end for booking in bookings), default=0.0)


def useful_time(bookings: Sequence[Booking], shares: Shares) -> float:
    """Returns the time that devices spend on real rows, summed over the devices."""
    total = 0.0
    for task, _, _, start, end in bookings:
        total += (end - start) * shares.devices_of(task) * shares.real_share_of(task)
    return total
