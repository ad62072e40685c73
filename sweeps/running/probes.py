"""Probes: what a driver, which must not start a JAX backend itself, learns from a short-lived worker.

The survey of the devices is here, and with it the machine is divided before anything compiles. The other probes are in
`plugin_check.py` and `revisions.py`.
"""

import importlib.metadata
import importlib.util
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import jax
import jax.extend.backend

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.parallel import hardware, hosts
from attnres_jax.records.files import Record
from attnres_jax.records.run import Outcome
from attnres_jax.records.study import read_outcomes
from sweeps.placement.machine import Machine, Share
from sweeps.placement.shares import Shares, divide
from sweeps.placement.simulate import foresee
from sweeps.placement.tasks import Stage
from sweeps.planning.study import Study
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running import watchdog
from sweeps.running.protocol import Order
from sweeps.running.worker_process import WorkerProcess

# JAX reaches an accelerator through one of these modules, or through a plugin that is announced to it.
_ACCELERATOR_MODULES = ("jax_plugins", "libtpu")


# From this share of a batch on, its padding gets a warning.
_NOTABLE_PADDING = 0.2


def ask_worker[R: Record](
    kind: type[R], order: Order, stop: StopRequest, failure: str, environment: Mapping[str, str] | None = None
) -> R:
    """Starts a worker for one order, and returns its answer.

    Args:
        kind: The type of the answer.
        order: The probe.
        stop: Ends the worker, which has nothing to save.
        failure: How the message starts if the worker gives no answer.
        environment: Variables that the worker gets in place of ours.

    Raises:
        StoppedError: `stop` asked for it.
        UserError: The worker gave no answer.
    """
    printed: list[str] = []
    answers = []
    # The other hosts of a group wait for this worker, so after a stop it still gets some time.
    grace = watchdog.SECONDS_AFTER_STOP if hosts.in_group() else 0.0
    deadline = time.monotonic() + grace
    worker = WorkerProcess(Share(environment=environment or {}), on_output=printed.append)
    try:
        worker.send(order)
        while worker.exit_status is None:
            if not stop():
                deadline = time.monotonic() + grace
            elif time.monotonic() >= deadline:
                raise StoppedError
            WorkerProcess.wait_for_any([worker])
            answers += [reply.answer for reply in worker.listen() if reply.answer is not None]
    finally:
        worker.kill()
    if stop():
        raise StoppedError
    if answers:
        return kind.model_validate(answers[0])

    lines = [line for line in printed if line.strip()]
    cause = lines[-1].removeprefix("error: ") if lines else "no message"
    if worker.exit_status < 0 and not lines:
        cause = f"its process was killed by signal {-worker.exit_status}"
    raise UserError(f"{failure}: {cause}")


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
        leaders = cls.model_validate(hosts.from_leader(lambda: cls._on_leader(study_folder).to_json()))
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
    return ask_worker(
        Survey, Order(kind="survey", folder=str(study_folder)), stop, failure=f"JAX could not start{where}"
    )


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


def divide_machine(study: Study, survey: Survey) -> Shares:
    """Returns the shares of a study's runs, and says what they are unless each run has the whole machine.

    Raises:
        UserError: The machine cannot be divided as the study asks, or one of its runs does not fit a share.
    """
    machine = Machine.here(survey.platform, survey.devices, survey.devices_per_chip, survey.memory, hosts.in_group())
    stages = foresee(study, outcomes={})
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
