"""The survey: what a driver, which must not touch a device itself, learns from a short-lived worker."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Self

import jax
import jax.extend.backend

from attnres_jax.parallel import hardware, hosts
from attnres_jax.records.files import Record
from attnres_jax.records.outcomes import read_outcomes
from attnres_jax.records.run import Outcome
from sweeps.process.stop_request import StopRequest
from sweeps.running.leader import record_from_leader
from sweeps.running.probes import ask_worker

# JAX reaches an accelerator through one of these modules, or through a plugin that is announced to it.
_ACCELERATOR_MODULES = ("jax_plugins", "libtpu")


class Survey(Record):
    """The devices of a machine or a group of hosts, and the state of a study's folder."""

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

    results: dict[str, Outcome | None]
    """What `read_outcomes` gives on the leader, so that all hosts act on one view of the folder."""

    @classmethod
    def take(cls, study_folder: Path) -> Self:
        """Starts JAX and reads the folder. In a group, every host must call it."""
        leaders = record_from_leader(cls, lambda: cls._on_leader(study_folder))
        return leaders.model_copy(update={"is_leader": hosts.is_leader(), "memory": hardware.device_memory()})

    @classmethod
    def _on_leader(cls, study_folder: Path) -> Self:
        return cls(
            devices=jax.device_count(),
            platform=_platform(),
            devices_per_chip=_devices_per_chip(),
            is_leader=True,
            results=read_outcomes(study_folder),
        )


def ask_for_survey(study_folder: Path, stop: StopRequest) -> Survey:
    """Has a worker take the survey. In a group, every host must call it."""
    if _is_plainly_one_cpu():
        return Survey(devices=1, platform="cpu", is_leader=True, results=read_outcomes(study_folder))
    where = " on all hosts" if hosts.in_group() else ""
    return ask_worker(Survey, ["survey", str(study_folder)], stop, failure=f"JAX could not start{where}")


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
