"""The share of a machine that each run gets, and how fast it is assumed to train there.

With a number of jobs, all shares are equal. With `auto`, a size gets the largest share at which its reported runs can
all train side by side: on 8 devices, 3 variants with one seed get 2 each. A size that needs more memory gets the
smallest share that it is likely to fit. Its trials get the same.

Shares follow from the study and the machine alone, and never from how much is left to do. So a sweep that resumes gets
the same ones, and so does every machine of one kind that works on the study.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig
from attnres_jax.training.layout import is_likely_to_fit, lay_out, least_bytes
from sweeps.placement.machine import DevicePool, Machine
from sweeps.placement.tasks import Stage, Task

# The share of its efficiency that a run is assumed to lose each time that its devices double.
LOSS_PER_DOUBLING = 0.05
_ADVICE = "Use fewer, or --jobs auto."

# One task for each program of a model.
type Examples = Mapping[str, Sequence[Task]]


@dataclasses.dataclass(frozen=True)
class Shares:
    """All runs of a model get equally many units, so that the times of compared runs are comparable."""

    machine: Machine

    units: Mapping[str, int]
    """The units of each model's runs."""

    most_jobs: int
    """The most runs that train at once."""

    keeps_order: bool = False
    """Whether the runs go in the study's order, and not the longest first."""

    too_large: Sequence[str] = ()
    """The models that this machine cannot hold. They have no units."""

    layouts: dict[tuple[str, int], RunConfig] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """What `layout_of` has worked out, by program and number of devices."""

    @property
    def usable_units(self) -> int:
        """The most units that are in use at once."""
        return min(self.machine.units, self.most_jobs * max(self.units.values(), default=1))

    def new_pool(self) -> DevicePool:
        return DevicePool(self.machine.units, self.most_jobs)

    def units_of(self, task: Task) -> int:
        """Returns a task's share. One that was not foreseen, as of a size that repeats another, gets the largest."""
        return self.units.get(task.model) or max(self.units.values())

    def devices_of(self, task: Task) -> int:
        """Returns the number of devices that a task's worker sees."""
        return self.machine.devices_in(self.units_of(task))

    def layout_of(self, task: Task) -> RunConfig:
        """Returns settings with the mesh and the accumulation that a task's worker will choose."""
        devices = self.devices_of(task)
        if (task.program, devices) not in self.layouts:
            run = task.run
            self.layouts[task.program, devices] = lay_out(run.config, run.account, devices, self.machine.memory)
        return self.layouts[task.program, devices]

    def real_share_of(self, task: Task) -> float:
        """Returns the share of a task's rows that are not padding."""
        config = self.layout_of(task)
        return config.train.batch / config.padded_batch(config.mesh.data or 1)

    def speed_of(self, task: Task) -> float:
        """Returns how many times as fast as on one device a task is assumed to train."""
        devices = self.devices_of(task)
        return devices * (1 - LOSS_PER_DOUBLING) ** math.log2(devices) * self.real_share_of(task)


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
    too_large = {model for model, tasks in examples.items() if not _could_hold(machine, machine.units, tasks)}
    examples = {model: tasks for model, tasks in examples.items() if model not in too_large}
    if not examples:
        raise UserError(f"No run's weights and optimizer fit the memory of {machine.describe(machine.units)}.")

    lanes = {task.lane: task.model for stage in stages for task in stage.tasks if not task.is_trial}
    if jobs != "auto":
        shares = _equal_shares(examples, machine, jobs)
    elif machine.is_one_cpu:
        # A run makes poor use of any core but its first.
        shares = _equal_shares(examples, machine, min(machine.most_jobs, len(lanes)))
    else:
        lanes_of = collections.Counter(lanes.values())
        units = {model: _auto_share(machine, tasks, lanes_of[model]) for model, tasks in examples.items()}
        shares = Shares(machine, units, machine.most_jobs)
    return dataclasses.replace(shares, keeps_order=jobs == 1, too_large=sorted(too_large))


def _examples(stages: Sequence[Stage]) -> Examples:
    by_program: dict[str, dict[str, Task]] = {}
    for stage in stages:
        for task in stage.tasks:
            by_program.setdefault(task.model, {}).setdefault(task.program, task)
    return {model: list(tasks.values()) for model, tasks in by_program.items()}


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


def _auto_share(machine: Machine, tasks: Sequence[Task], lanes: int) -> int:
    """Follows the rule above for a model with so many lanes. It gives no more devices than a batch has rows."""
    options = _options(machine, tasks)
    rows = min(task.run.config.train.batch for task in tasks)
    side_by_side = [count for count in options if count * lanes <= machine.units and machine.devices_in(count) <= rows]
    return max(side_by_side, default=options[0])


def _options(machine: Machine, tasks: Sequence[Task]) -> list[int]:
    """Returns the shares that a model is likely to fit, smallest first. It prefers even parts of the machine."""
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
            raise UserError("its weights and its optimizer's state exceed that memory.")
        for task in tasks:
            lay_out(task.run.config, task.run.account, machine.devices_in(units), machine.memory)
    except UserError as error:
        raise UserError(f"size {tasks[0].model}: {error}") from None


def _could_hold(machine: Machine, units: int, tasks: Sequence[Task]) -> bool:
    """Only an exact lower bound turns a run away. An estimate could be wrong."""
    if machine.memory is None:
        return True
    needed = max(least_bytes(task.run.config, task.run.account) for task in tasks)
    return needed <= machine.devices_in(units) * machine.memory
