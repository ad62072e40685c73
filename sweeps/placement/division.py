"""Dividing a machine among a study's runs.

With a number of jobs, all shares are equal. With `auto`, each size gets the share at which the study is expected to
end soonest. Shares follow from the study and the machine alone, and never from how much is left to do. So a sweep that
resumes gets the same ones, and so does every machine of one kind that works on the study.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

from attnres_jax.base.errors import UserError
from attnres_jax.training.layout import is_likely_to_fit, lay_out, least_bytes
from sweeps.placement.machine import Machine
from sweeps.placement.shares import Shares
from sweeps.placement.simulate import end_of, simulate
from sweeps.placement.tasks import Group, Task
from sweeps.placement.workload import Stage

_ADVICE = "Use fewer, or --jobs auto."
# With more runs than this for each unit, the smallest shares fill the machine well enough.
_MOST_TASKS_PER_UNIT_TO_SEARCH = 32
_MOST_SEARCH_PASSES = 4
# What an accelerator computes in about the minute that a run takes to start and compile, on however many devices.
START_UP_FLOPS = 1e16

# One task for each program of a group.
type Examples = Mapping[Group, Sequence[Task]]


def divide(stages: Sequence[Stage], machine: Machine, jobs: int | Literal["auto"]) -> Shares:
    """Returns the shares of a study's runs.

    Args:
        stages: The whole study, from `foresee`.
        machine: What there is to divide.
        jobs: The study's setting.

    Raises:
        UserError: The machine cannot be divided like that or holds no run, or a run does not fit its share.
    """
    examples = _examples(stages)
    too_large = {group.model for group, tasks in examples.items() if not _could_hold(machine, machine.units, tasks)}
    examples = {group: tasks for group, tasks in examples.items() if group.model not in too_large}
    if not examples:
        raise UserError(f"No run's weights and optimiser fit the memory of {machine.describe(machine.units)}.")

    if jobs != "auto":
        shares = _equal_shares(examples, machine, jobs)
    elif machine.is_one_cpu:
        # A run makes poor use of any core but its first.
        lanes = {task.lane for stage in stages for task in stage.tasks if not task.is_trial}
        shares = _equal_shares(examples, machine, min(machine.most_jobs, len(lanes)))
    else:
        shares = _best_shares(_without(stages, too_large), examples, machine)
    return dataclasses.replace(shares, keeps_order=jobs == 1, too_large=sorted(too_large))


def _without(stages: Sequence[Stage], models: set[str]) -> list[Stage]:
    """Returns the stages that are not of these models."""
    return [stage for stage in stages if stage.tasks[0].group.model not in models]


def _examples(stages: Sequence[Stage]) -> Examples:
    by_program: dict[Group, dict[str, Task]] = {}
    for stage in stages:
        for task in stage.tasks:
            by_program.setdefault(task.group, {}).setdefault(task.program, task)
    return {group: list(tasks.values()) for group, tasks in by_program.items()}


def _equal_shares(examples: Examples, machine: Machine, jobs: int) -> Shares:
    units = machine.units // jobs
    try:
        if jobs > machine.units:
            raise UserError(f"this process may use only {machine.describe(machine.units)}")
        machine.share(range(units))
    except UserError as error:
        raise UserError(f"Cannot run {jobs} jobs: {error}. {_ADVICE}") from None

    for tasks in examples.values():
        try:
            _check_fit(machine, units, tasks)
        except UserError as error:
            if jobs == 1:
                raise
            each = machine.describe(units)
            raise UserError(f"Each of {jobs} jobs gets {each}, which does not suit {error} {_ADVICE}") from None
    return Shares(machine, dict.fromkeys(examples, units), jobs)


def _best_shares(stages: Sequence[Stage], examples: Examples, machine: Machine) -> Shares:
    """Starts from the best of the nearly equal divisions, and changes one group at a time while that helps."""
    options = {group: _options(machine, tasks) for group, tasks in examples.items()}
    smallest = Shares(machine, {group: counts[0] for group, counts in options.items()}, machine.most_jobs)
    if sum(len(stage.tasks) for stage in stages) > _MOST_TASKS_PER_UNIT_TO_SEARCH * machine.units:
        return smallest

    def cost(units: Mapping[Group, int]) -> float:
        bookings = simulate(stages, dataclasses.replace(smallest, units=units), start_up=START_UP_FLOPS)
        busy_time = sum((booking.end - booking.start) * len(booking.block) for booking in bookings)
        # Busy time counts too. So a run is not spread thin for a small gain.
        return end_of(bookings) + busy_time / machine.units

    def nearest_to(wanted: int) -> dict[Group, int]:
        return {group: min(counts, key=lambda count: abs(count - wanted)) for group, counts in options.items()}

    best = min((nearest_to(count) for count in sorted(set().union(*options.values()))), key=cost)
    for _ in range(_MOST_SEARCH_PASSES):
        before = best
        for group, counts in options.items():
            best = min((best | {group: count} for count in counts), key=cost)
        if best == before:
            break
    return dataclasses.replace(smallest, units=best)


def _options(machine: Machine, tasks: Sequence[Task]) -> list[int]:
    """Returns the shares worth trying for a group, smallest first."""
    counts = [machine.units] if machine.is_group else range(1, machine.units + 1)
    possible = [count for count in counts if _is_possible(machine, count, tasks)]
    if not possible:
        _check_fit(machine, machine.units, tasks)  # It says what is wrong.
    roomy = [count for count in possible if all(_is_roomy(machine, count, task) for task in tasks)] or possible[-1:]
    return [count for count in roomy if machine.units % count == 0] or roomy


def _is_possible(machine: Machine, units: int, tasks: Sequence[Task]) -> bool:
    try:
        machine.share(range(units))
        _check_fit(machine, units, tasks)
    except UserError:
        return False
    return True


def _is_roomy(machine: Machine, units: int, task: Task) -> bool:
    config = lay_out(task.run.config, task.run.account, machine.devices_in(units), machine.memory)
    return is_likely_to_fit(config, task.run.account, machine.memory)


def _check_fit(machine: Machine, units: int, tasks: Sequence[Task]) -> None:
    try:
        if not _could_hold(machine, units, tasks):
            raise UserError("its weights and its optimiser's state exceed that memory.")
        for task in tasks:
            lay_out(task.run.config, task.run.account, machine.devices_in(units), machine.memory)
    except UserError as error:
        raise UserError(f"size {tasks[0].group.model}: {error}") from None


def _could_hold(machine: Machine, units: int, tasks: Sequence[Task]) -> bool:
    """Only an exact lower bound turns a run away. An estimate could be wrong."""
    if machine.memory is None:
        return True
    needed = max(least_bytes(task.run.config, task.run.account) for task in tasks)
    return needed <= machine.devices_in(units) * machine.memory
