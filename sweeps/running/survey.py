"""The survey of a machine's devices, with which the machine is divided before anything compiles."""

import dataclasses
import importlib.metadata
import importlib.util
import os
from typing import Self

import jax
import jax.extend.backend

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.parallel import hardware, hosts
from attnres_jax.records.files import Record
from sweeps.placement.machine import Machine
from sweeps.placement.shares import Shares, divide
from sweeps.placement.simulate import foresee
from sweeps.placement.tasks import Stage
from sweeps.planning.study import Study
from sweeps.process.stop_request import StopRequest
from sweeps.running import watchdog
from sweeps.running.probes import ask_worker
from sweeps.running.protocol import Order

# JAX reaches an accelerator through one of these modules, or through a plugin that is announced to it.
_ACCELERATOR_MODULES = ("jax_plugins", "libtpu")
# From this share of a batch on, its padding gets a warning.
_NOTABLE_PADDING = 0.2
# TPU chips that do not form the grid which they are given may wait for each other for ever.
_SECONDS_TO_START_A_SHARE = 120.0


class Survey(Record):
    """The devices of a machine or a group of hosts."""

    devices: int
    """The number of devices on all hosts together."""

    platform: str
    """Their platform: `cpu`, `tpu`, or for GPUs the maker's, such as `cuda` or `rocm`."""

    devices_per_chip: int = 1
    """Some TPU chips show as two devices, which cannot go to different processes."""

    memory: int | None = None
    """The bytes that JAX may use on each device, or None on a CPU."""

    is_leader: bool
    """Whether this host is the one that decides and writes."""

    hosts: int = 1
    """The number of processes in the group."""

    @classmethod
    def take(cls) -> Self:
        """Starts JAX. In a group, every host must call it."""
        return cls(
            devices=jax.device_count(),
            platform=_platform(),
            devices_per_chip=_devices_per_chip(),
            memory=hardware.device_memory(),
            is_leader=hosts.is_leader(),
            hosts=jax.process_count(),
        )

    def machine(self) -> Machine:
        return Machine.here(self.platform, self.devices, self.devices_per_chip, self.memory, is_group=self.hosts > 1)


def ask_for_survey(stop: StopRequest) -> Survey:
    """Has a worker take the survey. In a group, every host must call it."""
    if _is_plainly_one_cpu():
        return Survey(devices=1, platform="cpu", is_leader=True)
    failure = "JAX could not start" + (" on all hosts" if hosts.in_group() else "")
    survey = ask_worker(Survey, Order(kind="survey"), stop, failure, seconds=watchdog.SECONDS_WHILE_TRAINING)
    if hosts.in_group() and survey.hosts == 1:
        os.environ[hosts.PROCESSES] = "1"  # The cluster has told us what our workers now need not ask.
    return survey


def try_share(machine: Machine, units: int, stop: StopRequest) -> str | None:
    """Starts JAX on each share of this size in turn. Returns why one of them does not work, or None if all do."""
    for first in range(0, machine.units - units + 1, units):
        environment = machine.share(range(first, first + units)).environment
        failure = f"JAX could not start on {machine.describe(units)}"
        try:
            seen = ask_worker(Survey, Order(kind="survey"), stop, failure, environment, _SECONDS_TO_START_A_SHARE)
        except UserError as error:
            return str(error)
        if (seen.platform, seen.devices) != (machine.platform, machine.devices_in(units)):
            return f"a process that is given {machine.describe(units)} sees {seen.devices} x {seen.platform}"
    return None


def _is_plainly_one_cpu() -> bool:
    """Tells whether a worker's answer is known beforehand, which saves the seconds that it takes to start."""
    shows_several = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get("XLA_FLAGS", "")
    if shows_several or hosts.in_group():
        return False
    if "JAX_PLATFORMS" in os.environ:
        return os.environ["JAX_PLATFORMS"] == "cpu"
    has_plugin = importlib.metadata.entry_points(group="jax_plugins") or "PJRT_NAMES_AND_LIBRARY_PATHS" in os.environ
    return not has_plugin and not any(importlib.util.find_spec(module) for module in _ACCELERATOR_MODULES)


def _platform() -> str:
    """A GPU's own `platform` is just `gpu`. The name of its back end tells the makers apart."""
    default = jax.extend.backend.get_backend()
    return next(name for name, backend in jax.extend.backend.backends().items() if backend is default)


def _devices_per_chip() -> int:
    if jax.default_backend() != "tpu":
        return 1
    devices = jax.local_devices()
    chips = {tuple(device.coords) for device in devices}
    return len(devices) // len(chips)


def divide_machine(study: Study, survey: Survey, stop: StopRequest) -> Shares:
    """Returns the shares of a study's runs, and says what they are unless each run has the whole machine.

    Raises:
        UserError: The machine cannot be divided as the study asks, or one of its runs does not fit a share.
    """
    stages = foresee(study, outcomes={})
    shares = divide(stages, survey.machine(), study.config.jobs)
    # Which sets of a host's TPU chips a process can have is not documented, so each is tried first.
    tried = {shares.machine.units}
    while survey.platform == "tpu" and (untried := set(shares.units.values()) - tried):
        units = min(untried)
        tried.add(units)
        if fault := try_share(shares.machine, units, stop):
            warn(f"No run gets {shares.machine.describe(units)}, as {fault}")
            machine = dataclasses.replace(shares.machine, failed_shares=(*shares.machine.failed_shares, units))
            shares = divide(stages, machine, study.config.jobs)
    if survey.is_leader:
        _describe(shares)
        _warn_of_padding(stages, shares)
    return shares


def _describe(shares: Shares) -> None:
    machine = shares.machine
    if shares.too_large:
        names = ", ".join(shares.too_large)
        warn(f"These sizes do not fit the memory of {machine.describe(machine.units)}, and are left out: {names}.")
    distinct = set(shares.units.values())
    if len(distinct) > 1:
        parts = [f"{model}: {units}" for model, units in shares.units.items()]
        note(f"Of {machine.describe(machine.units)}, a run gets at {'; '.join(parts)}.")
    elif shares.usable_units > max(distinct):
        (each,) = distinct
        jobs = shares.usable_units // each
        left_over = machine.units - jobs * each
        idle = f" That leaves {machine.describe(left_over)} idle." if left_over else ""
        note(f"{jobs} jobs, with {machine.describe(each)} each.{idle}")


def _warn_of_padding(stages: list[Stage], shares: Shares) -> None:
    tasks = [task for stage in stages for task in stage.tasks if task.model in shares.units]
    worst = min(tasks, key=shares.real_share_of)
    padding = 1 - shares.real_share_of(worst)
    if padding >= _NOTABLE_PADDING:
        warn(
            f"The batch of {worst.model} does not split evenly over its devices and parts, so {padding:.0%} of "
            "its rows are padding. That changes no result, but takes time."
        )
