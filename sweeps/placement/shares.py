"""The share of a machine that each run gets, and how fast it is assumed to train there."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from attnres_jax.config import RunConfig
from attnres_jax.training.layout import lay_out
from sweeps.placement.device_pool import Floor
from sweeps.placement.machine import Machine
from sweeps.placement.tasks import Group, Task

# The share of its efficiency that a run is assumed to lose each time that its devices double.
LOSS_PER_DOUBLING = 0.05


@dataclasses.dataclass(frozen=True)
class Shares:
    """All runs of a group get equally many units, so that the times of compared runs are comparable."""

    machine: Machine

    units: Mapping[Group, int]
    """The units of each group's runs."""

    most_jobs: int
    """The most runs that train at once."""

    keeps_order: bool = False
    """Whether the runs go in the study's order, and not the longest first."""

    too_large: Sequence[str] = ()
    """The models that this machine cannot hold. Their groups have no units."""

    layouts: dict[tuple[str, int], RunConfig] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """What `layout_of` has worked out, by program and number of devices."""

    @property
    def usable_units(self) -> int:
        """The most units that are in use at once."""
        return min(self.machine.units, self.most_jobs * max(self.units.values(), default=1))

    def new_floor(self) -> Floor:
        """Returns the machine's units, all free."""
        return Floor(self.machine.units, self.most_jobs)

    def units_of(self, task: Task) -> int:
        """Returns a task's share. One that was not foreseen, as of a size that repeats another, gets the largest."""
        return self.units.get(task.group) or max(self.units.values())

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
