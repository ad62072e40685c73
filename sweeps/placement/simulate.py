"""A sweep on paper: the runs that a study will call for, and when the queue would start and end each.

Which trials tuning asks for depends on their losses. So it is played through with imagined ones, at which it ends as
soon as it can. Real tuning takes at least that many trials, and often a few more.

Time is counted in the FLOPs that one device does meanwhile. Starting, evaluating and saving take none.
"""

import heapq
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attnres_jax.records.run import Outcome
from sweeps.placement.machine import Span
from sweeps.placement.queue import RunQueue
from sweeps.placement.shares import Shares
from sweeps.placement.tasks import Missing, Stage, Task, find_missing, model_of
from sweeps.planning.expansion import Cell
from sweeps.planning.runs import Run
from sweeps.planning.study import Study
from sweeps.planning.tuning import loss_of_outcome, tune

# An imagined trial never beats a real one, nor the best of an earlier round, and is no close rival of either.
_IMAGINED_LOSS_PER_ROUND = 1000.0


class Booking(NamedTuple):
    """Where and when one run trains."""

    task: Task
    machine: int
    span: Span
    start: float
    end: float


def simulate(stages: Sequence[Stage], shares: Shares, machines: int = 1) -> list[Booking]:
    """Returns a booking for each task, in the order of their starts.

    Args:
        stages: The work.
        shares: What each task gets of one machine.
        machines: The number of such machines.
    """
    pools = [shares.new_pool() for _ in range(machines)]
    queue = RunQueue(shares)
    ended: set[str] = set()
    waiting = list(stages)
    called_for: list[Task] = []
    bookings: list[Booking] = []
    running: list[tuple[float, int]] = []
    now = 0.0

    while True:
        if new_tasks := [task for stage in waiting if stage.waits_for <= ended for task in stage.tasks]:
            waiting = [stage for stage in waiting if not stage.waits_for <= ended]
            called_for += new_tasks
            queue.update(Missing(called_for))
        for machine, pool in enumerate(pools):
            while placed := queue.take(pool):
                task, span = placed
                pool.occupy(span, task.program)
                end = now + task.flops / shares.speed_of(task)
                heapq.heappush(running, (end, len(bookings)))
                bookings.append(Booking(task, machine, span, now, end))
        if not running:
            return bookings

        now, number = heapq.heappop(running)
        booking = bookings[number]
        pools[booking.machine].release(booking.span)
        queue.finish(booking.task)
        ended.add(booking.task.run.identity)


def end_of(bookings: Sequence[Booking]) -> float:
    return max((booking.end for booking in bookings), default=0.0)


def useful_time(bookings: Sequence[Booking], shares: Shares) -> float:
    """Returns the time that devices spend on real rows, summed over the devices."""
    total = 0.0
    for task, _, _, start, end in bookings:
        total += (end - start) * shares.devices_of(task) * shares.real_share_of(task)
    return total


def foresee(study: Study, outcomes: Mapping[str, Outcome]) -> list[Stage]:
    """Returns the work that is left of a study, given how some of its runs have ended, by identity."""
    done = {identity for identity, outcome in outcomes.items() if outcome.is_done}
    losses = {identity: loss_of_outcome(outcomes[identity]) for identity in done}
    called_for = set(done)
    earlier_trials: list[Run] = []
    best_rates: dict[Cell, float] = {}
    stages = []

    for round_number in itertools.count(1):
        tuning = tune(study, lambda trial: losses.get(trial.identity))
        tasks = find_missing(study, tuning, is_done=lambda run: run.identity in called_for).tasks
        called_for.update(task.run.identity for task in tasks)
        stages += _stages_by_model(study, tasks, earlier_trials)
        trials = [task.run for task in tasks if task.is_trial]
        if not trials:
            break

        best_rates = _middle_rates(trials) | best_rates
        for trial in trials:
            distance = abs(math.log(trial.config.optimizer.lr / best_rates[_cell_of(trial)]))
            losses[trial.identity] = (round_number + distance) * _IMAGINED_LOSS_PER_ROUND
        earlier_trials += trials
    return stages


def _stages_by_model(study: Study, tasks: Sequence[Task], earlier_trials: Sequence[Run]) -> list[Stage]:
    """A size that is tuned waits for its own trials, and any other for all of them."""
    tasks_by_model: dict[str, list[Task]] = {}
    for task in tasks:
        tasks_by_model.setdefault(task.model, []).append(task)
    tuned_models = study.config.tuning.sizes if study.config.tuning else None
    stages = []
    for model, its_tasks in tasks_by_model.items():
        is_tuned = tuned_models is None or model in tuned_models
        awaited = [trial for trial in earlier_trials if not is_tuned or model_of(trial) == model]
        stages.append(Stage(its_tasks, frozenset(trial.identity for trial in awaited)))
    return stages


def _middle_rates(trials: Sequence[Run]) -> dict[Cell, float]:
    rates: dict[Cell, list[float]] = {}
    for trial in trials:
        rates.setdefault(_cell_of(trial), []).append(trial.config.optimizer.lr)
    return {cell: statistics.median_low(tried) for cell, tried in rates.items()}


def _cell_of(run: Run) -> Cell:
    return run.config.size_name, run.config.variant
