"""Dividing a machine among jobs: how many there are, and which cores and devices each one gets.

All shares are equal, so that the runs' times compare fairly. They follow from the study and the machine alone, and
never from how much is left to do, so a sweep that resumes gets the same ones.

Devices are handed out by the environment variables with which JAX's own test runners do it
(`build/parallel_accelerator_execute.sh` and `jax/_src/test_multiprocess.py`).
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import psutil

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hardware, hosts
from sweeps.running.survey import Survey

# The variable that limits a process to some of the devices. HIP counts among those that ROCR_VISIBLE_DEVICES leaves.
_VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES", "tpu": "TPU_VISIBLE_CHIPS"}
# The block of chips that a TPU process can be given, by their number and by the number that the host has.
_TPU_BOUNDS = {(1, 2): "1,1,1", (1, 4): "1,1,1", (1, 8): "1,1,1", (2, 4): "1,2,1", (4, 8): "2,2,1"}
# The host memory that `auto` sets aside for a job, most of it for JAX and its compiler.
_BYTES_PER_JOB = 2 * 2**30

_CONTROL_GROUP = Path("/sys/fs/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")


@dataclasses.dataclass(frozen=True)
class Share:
    """One job's part of a machine. By default it is the whole."""

    cores: Sequence[int] = ()
    """The cores that its worker is pinned to, or none if it is not pinned."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The variables that show its worker only its own devices."""

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Pins the calling thread during a `with` block. A process that it starts there stays pinned from birth."""
        if not self.cores:
            yield
            return
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cores)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


@dataclasses.dataclass(frozen=True)
class Machine:
    """What there is to divide."""

    platform: str
    """That of its devices, as a `Survey` names it."""

    devices: int
    """The number of devices that JAX shows."""

    devices_per_chip: int
    """How many of them belong together."""

    cores: Sequence[int]
    """The cores that this process may use. Two that are threads of one physical core stand side by side."""

    @classmethod
    def surveyed(cls, survey: Survey) -> "Machine":
        """Returns this machine, whose devices a worker has looked at."""
        cores = sorted(hardware.usable_cores(), key=_first_thread_of)
        return cls(survey.platform, survey.devices, survey.devices_per_chip, cores)

    @property
    def is_one_cpu(self) -> bool:
        """Whether JAX shows the CPU as one device, so that jobs divide its cores and each has such a device."""
        return self.platform == "cpu" and self.devices == 1

    @property
    def units(self) -> int:
        """The number of the things that jobs divide, which are cores, chips or devices."""
        return len(self.cores) if self.is_one_cpu else self.devices // self.devices_per_chip

    def describe(self, units: int) -> str:
        """Returns a number of those things in words, such as `2 GPUs`."""
        names = {"cpu": "CPU device", "tpu": "TPU chip", "cuda": "GPU", "rocm": "GPU"}
        name = "core" if self.is_one_cpu else names.get(self.platform, "device")
        return f"1 {name}" if units == 1 else f"{units} {name}s"

    def devices_per_job(self, jobs: int) -> int:
        """Returns the number of devices that each of so many jobs sees."""
        return 1 if self.is_one_cpu else self.units // jobs * self.devices_per_chip

    def shares(self, jobs: int) -> list[Share]:
        """Returns the equal shares of so many jobs.

        Raises:
            UserError: The machine cannot be divided like that.
        """
        if jobs == 1:
            return [Share()]
        if hosts.in_group():
            raise UserError("a group of hosts trains one run at a time")
        if jobs > self.units:
            raise UserError(f"this process may use only {self.describe(self.units)}")
        return [Share(self._cores_of(job, jobs), self._environment_of(job, jobs)) for job in range(jobs)]

    def _cores_of(self, job: int, jobs: int) -> Sequence[int]:
        # An accelerator's job needs the cores only to compile, which is quicker when it may use them all.
        if self.platform != "cpu" or not hasattr(os, "sched_setaffinity"):
            return ()
        return _part(self.cores, job, size=len(self.cores) // jobs)

    def _environment_of(self, job: int, jobs: int) -> dict[str, str]:
        size = self.units // jobs
        if self.platform == "cpu":
            return {} if self.is_one_cpu else {"JAX_NUM_CPU_DEVICES": str(size)}
        if self.platform not in _VISIBLE_DEVICES:
            raise UserError(f"the devices of the platform '{self.platform}' cannot be divided")
        variable = _VISIBLE_DEVICES[self.platform]
        environment = {variable: ",".join(_part(self._device_names(variable), job, size))}
        if self.platform == "tpu":
            environment |= self._tpu_environment(job, size)
        return environment

    def _device_names(self, variable: str) -> list[str]:
        """Returns the devices as `variable` names them. If it is already set, they are its numbers or UUIDs."""
        if os.environ.get(f"JAX_{self.platform.upper()}_VISIBLE_DEVICES", "all") != "all":
            raise UserError(f"JAX_{self.platform.upper()}_VISIBLE_DEVICES is set, where jobs need {variable}")
        listed = os.environ.get(variable, "")
        if self.platform == "rocm" and not listed:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # HIP takes it in place of its own.
        names = [name.strip() for name in listed.split(",") if name.strip()]
        return names or [str(number) for number in range(self.units)]

    def _tpu_environment(self, job: int, chips: int) -> dict[str, str]:
        """Each job is a slice of its own, with one process."""
        bounds = _TPU_BOUNDS.get((chips, self.units))
        if bounds is None:
            raise UserError(f"a process cannot be given {chips} of a host's {self.units} TPU chips")
        port = 8476 + job
        return {
            "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
            "TPU_PROCESS_BOUNDS": "1,1,1",
            "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
            "TPU_PROCESS_PORT": str(port),
            "CLOUD_TPU_TASK_ID": "0",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }


def divide(
    machine: Machine, jobs: int | Literal["auto"], most_useful: int, check_fit: Callable[[int], None]
) -> list[Share]:
    """Returns a share for each job.

    Args:
        machine: What there is to divide.
        jobs: The study's setting.
        most_useful: The most runs that the study could train at once. `auto` goes no higher.
        check_fit: Raises a `UserError` unless every run of the study fits this many devices.

    Raises:
        UserError: The machine cannot be divided like that, or a run does not fit its share.
    """
    if jobs == "auto":
        most = min(machine.units, most_useful, _jobs_that_the_host_holds(machine))
        fitting = [count for count in range(1, most + 1) if _fits(machine, count, check_fit)]
        jobs = max(fitting, key=lambda count: _merit(machine, count), default=1)
    if jobs == 1:
        check_fit(machine.devices)
        return machine.shares(1)

    advice = "Use fewer, or --jobs auto."
    try:
        shares = machine.shares(jobs)
    except UserError as error:
        raise UserError(f"Cannot run {jobs} jobs: {error}. {advice}") from None
    try:
        check_fit(machine.devices_per_job(jobs))
    except UserError as error:
        each = machine.describe(machine.units // jobs)
        raise UserError(f"Each of {jobs} jobs gets {each}, which does not suit {error} {advice}") from None
    return shares


def _fits(machine: Machine, jobs: int, check_fit: Callable[[int], None]) -> bool:
    try:
        machine.shares(jobs)
        check_fit(machine.devices_per_job(jobs))
    except UserError:
        return False
    return True


def _merit(machine: Machine, jobs: int) -> tuple[int, int]:
    """An idle accelerator is the greatest waste. Of cores, a run makes poor use of any but its first."""
    devices_in_use = 0 if machine.is_one_cpu else jobs * machine.devices_per_job(jobs)
    return devices_in_use, jobs


def _jobs_that_the_host_holds(machine: Machine) -> int:
    """A container sees all of its host's cores and memory, but may use only what its control group allows."""
    memory = min([psutil.virtual_memory().total, *_limit("memory.max")])
    most = memory // _BYTES_PER_JOB
    match _limit("cpu.max"):
        case [quota, period] if machine.platform == "cpu":
            most = min(most, ceil_div(quota, period))
    return most


def _limit(name: str) -> list[int]:
    """Returns the numbers in a file of the control group, or none if there is no such file or it says `max`."""
    try:
        return [int(word) for word in (_CONTROL_GROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _first_thread_of(core: int) -> int:
    """Returns the lowest number among the cores that are threads of the same physical core."""
    try:
        siblings = (_PROCESSORS / f"cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return core


def _part[T](things: Sequence[T], index: int, size: int) -> Sequence[T]:
    return things[index * size : (index + 1) * size]
