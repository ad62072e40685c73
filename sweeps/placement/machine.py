"""A machine, and how a process is confined to some of its cores or devices.

A *unit* is what jobs divide: a core, a GPU or a TPU chip.

Devices are handed out by the environment variables with which JAX's own test runners do it
(`build/parallel_accelerator_execute.sh` and `jax/_src/test_multiprocess.py`).
"""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hardware

# Units that lie side by side, by their numbers. A span starts at a multiple of its length, so small spans nest in
# large ones, and the chips of a span are neighbours.
type Span = range


# The variable that limits a process to some of the devices. HIP counts among those that ROCR_VISIBLE_DEVICES leaves.
_VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES", "tpu": "TPU_VISIBLE_CHIPS"}
# The grid of chips that a TPU process can be given, by their number and by the number that the host has.
_TPU_BOUNDS = {(1, 2): "1,1,1", (1, 4): "1,1,1", (1, 8): "1,1,1", (2, 4): "1,2,1", (4, 8): "2,2,1"}
# The host memory that `auto` sets aside for a job, most of it for JAX and its compiler.
_BYTES_PER_JOB = 2 * 2**30

_ON_PAPER = "on paper"

_CONTROL_GROUP = Path("/sys/fs/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")


class DevicePool:
    """The units of one machine, of which at most `most_jobs` spans are in use at a time."""

    def __init__(self, units: int, most_jobs: int) -> None:
        self._units = units
        self._most_jobs = most_jobs
        self._spans: set[Span] = set()
        self._taken: set[int] = set()
        self.programs: dict[Span, set[str]] = collections.defaultdict(set)
        """The programs that have been compiled on each span."""

    @property
    def has_room(self) -> bool:
        """Whether a further job could start, if it were small enough."""
        return len(self._spans) < self._most_jobs and len(self._taken) < self._units

    def free_span(self, length: int, reserved: Collection[int]) -> Span | None:
        """Returns the first span of this length that is free and has no unit of `reserved`, if there is one."""
        unavailable = self._taken.union(reserved)
        return next((span for span in self._spans_of(length) if unavailable.isdisjoint(span)), None)

    def emptiest_span(self, length: int) -> Span:
        """Returns the span of this length that has the fewest units in use."""
        return min(self._spans_of(length), key=lambda span: len(self._taken.intersection(span)))

    def occupy(self, span: Span, program: str) -> None:
        self._spans.add(span)
        self._taken.update(span)
        self.programs[span].add(program)

    def release(self, span: Span) -> None:
        self._spans.remove(span)
        self._taken.difference_update(span)

    def _spans_of(self, length: int) -> list[Span]:
        return [range(first, first + length) for first in range(0, self._units - length + 1, length)]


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
    """That of its devices: `cpu`, `tpu`, or for GPUs the maker's, such as `cuda`."""

    devices: int
    """The number of devices that JAX shows."""

    devices_per_chip: int = 1
    """How many of them belong together."""

    cores: Sequence[int] = ()
    """The cores that this process may use. Two that are threads of one physical core stand side by side."""

    memory: float | None = None
    """The bytes that JAX may use on each device, or None on a CPU."""

    is_group: bool = False
    """Whether it is a group of hosts, which cannot be divided."""

    host_limit: int | None = None
    """The most jobs that the host's own memory and processors allow."""

    failed_shares: Sequence[int] = ()
    """The numbers of units on which a process has failed to start."""

    @classmethod
    def here(
        cls, platform: str, devices: int, devices_per_chip: int, memory: float | None, is_group: bool
    ) -> "Machine":
        """Returns this machine, given what a worker has seen of its devices."""
        cores = sorted(hardware.usable_cores(), key=_first_thread_of)
        return cls(platform, devices, devices_per_chip, cores, memory, is_group, _jobs_that_the_host_holds(platform))

    @classmethod
    def on_paper(cls, devices: int, memory: float, is_group: bool) -> "Machine":
        """Returns a machine for a plan, which can be divided in any way."""
        return cls(_ON_PAPER, devices, memory=memory, is_group=is_group)

    @property
    def is_one_cpu(self) -> bool:
        """Whether JAX shows the CPU as one device, so that jobs divide its cores and each has such a device."""
        return self.platform == "cpu" and self.devices == 1

    @property
    def units(self) -> int:
        """The number of the things that jobs divide, which are cores, chips or devices."""
        return len(self.cores) if self.is_one_cpu else self.devices // self.devices_per_chip

    @property
    def most_jobs(self) -> int:
        """The most jobs that `auto` starts."""
        return 1 if self.is_group else min(self.units, self.host_limit or self.units)

    def describe(self, units: int) -> str:
        """Returns a number of those things in words, such as `2 GPUs`."""
        names = {"cpu": "CPU device", "tpu": "TPU chip", "cuda": "GPU", "rocm": "GPU"}
        name = "core" if self.is_one_cpu else names.get(self.platform, "device")
        return f"1 {name}" if units == 1 else f"{units} {name}s"

    def devices_in(self, units: int) -> int:
        """Returns the number of devices that a job with so many units sees."""
        return 1 if self.is_one_cpu else units * self.devices_per_chip

    def share(self, span: Span) -> Share:
        """Returns what confines a process to these units.

        Raises:
            UserError: The machine cannot be divided like that.
        """
        if len(span) == self.units:
            return Share()
        if self.is_group:
            raise UserError("a group of hosts trains one run at a time")
        if len(span) in self.failed_shares:
            raise UserError(f"a process does not start on {self.describe(len(span))}")
        return Share(self._cores_of(span), self._environment_of(span))

    def _cores_of(self, span: Span) -> Sequence[int]:
        # An accelerator's job needs the cores only to compile, which is quicker when it may use them all.
        if self.platform != "cpu" or not hasattr(os, "sched_setaffinity"):
            return ()
        first = span.start * len(self.cores) // self.units
        count = len(span) * len(self.cores) // self.units
        return self.cores[first : first + count]

    def _environment_of(self, span: Span) -> dict[str, str]:
        if self.is_one_cpu or self.platform == _ON_PAPER:
            return {}
        if self.platform == "cpu":
            return {"JAX_NUM_CPU_DEVICES": str(len(span))}
        if self.platform not in _VISIBLE_DEVICES:
            raise UserError(f"the devices of the platform '{self.platform}' cannot be divided")
        variable = _VISIBLE_DEVICES[self.platform]
        environment = {variable: ",".join(self._device_names(variable)[span.start : span.stop])}
        if self.platform == "tpu":
            environment |= self._tpu_environment(span)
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

    def _tpu_environment(self, span: Span) -> dict[str, str]:
        """Each job is a slice of its own, with one process."""
        chips = len(span)
        bounds = _TPU_BOUNDS.get((chips, self.units))
        if bounds is None:
            raise UserError(f"a process cannot be given {chips} of a host's {self.units} TPU chips")
        port = 8476 + span.start
        return {
            "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
            "TPU_PROCESS_BOUNDS": "1,1,1",
            # Their older names, which GKE sets for the whole host. Ray overrides them too.
            "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
            "TPU_HOST_BOUNDS": "1,1,1",
            "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
            "TPU_PROCESS_PORT": str(port),
            "CLOUD_TPU_TASK_ID": "0",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }


def _jobs_that_the_host_holds(platform: str) -> int:
    """A container sees all of its host's cores and memory, but may use only what its control group allows."""
    memory = min([psutil.virtual_memory().total, *_limit("memory.max")])
    most = memory // _BYTES_PER_JOB
    match _limit("cpu.max"):
        case [quota, period] if platform == "cpu":
            most = min(most, ceil_div(quota, period))
    return max(most, 1)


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
