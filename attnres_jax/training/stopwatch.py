"""Timing a run: its seconds by activity, and the conditions without which two runs' seconds cannot be compared.

Compiling, saving and waiting for data never count as training. Load is measured by what it does: a fixed program is
timed between the steps, on the run's own devices, so it slows down with them whatever the cause, be it another
process, a busy sibling core, a quota, a hot chip or one slow host.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from attnres_jax.records.run import LEAST_TIMED_STEPS, UNKNOWN_SETUP, UNOPTIMISED, Timings

type Activity = Literal["steady", "data", "compile", "evaluation", "diagnostics", "checkpoint"]

NO_TIME = Timings(steady=0, steady_steps=0, compile=0, evaluation=0, diagnostics=0, checkpoint=0)

_CALLS_PER_RUN = 20
# The side of the matrices, and the number of products. A call has to outlast a scheduler's time slice.
_WORK_ON_CPU = (256, 32)
_WORK_ON_ACCELERATOR = (2048, 128)
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_COMPILER_OPTIONS = ("jax_default_matmul_precision", "jax_optimization_level", "jax_exec_time_optimization_effort")


class Stopwatch:
    """Adds to a run's `clock`. A resumed run starts from the clock in its checkpoint.

    Args:
        clock: The time so far.
        devices: How many devices this process trains on. They also stand for those of an earlier part, if the clock
            does not tell.
    """

    def __init__(self, clock: Timings, devices: int) -> None:
        self.clock = clock
        self._devices = devices
        self._device_seconds = clock.steady_device_seconds or clock.steady * devices

    def add(self, activity: Activity, seconds: float) -> None:
        total = getattr(self.clock, activity) + seconds
        self.clock = self.clock.model_copy(update={activity: total})

    def add_steady_steps(self, steps: int, seconds: float) -> None:
        """Counts training steps that ran at full speed."""
        self.add("steady", seconds)
        self._device_seconds += seconds * self._devices
        totals = {"steady_steps": self.clock.steady_steps + steps, "steady_device_seconds": self._device_seconds}
        self.clock = self.clock.model_copy(update=totals)

    def note_setup(self, setup: str) -> None:
        earlier = self.clock.setups or ([UNKNOWN_SETUP] if self.clock.steady_steps else [])
        self.clock = self.clock.model_copy(update={"setups": list(dict.fromkeys([*earlier, setup]))})

    def add_reference_call(self, seconds: float) -> None:
        totals = {
            "reference": (self.clock.reference or 0) + seconds,
            "reference_calls": (self.clock.reference_calls or 0) + 1,
        }
        self.clock = self.clock.model_copy(update=totals)

    @contextlib.contextmanager
    def charge(self, activity: Activity) -> Iterator[None]:
        """Charges the time of a `with` block to one activity."""
        start = time.perf_counter()
        yield
        self.add(activity, time.perf_counter() - start)

    def seconds_for(self, steps: int) -> float | None:
        """Returns how long `steps` steps take with their data, or None before any has run at the steady rate."""
        if not self.clock.steady_steps:
            return None
        return (self.clock.steady + self.clock.data) / self.clock.steady_steps * steps

    def device_seconds_for(self, steps: int) -> float | None:
        """Is like `seconds_for`, but counts only training, and each second once for every device."""
        if not self.clock.steady_steps:
            return None
        return self._device_seconds / self.clock.steady_steps * steps


def describe_setup(mesh: Mesh) -> str:
    """Names the processor and the compiler. Its flags may hold paths and tables get published, so they are hashed."""
    if _is_unoptimised():
        return UNOPTIMISED
    flags = sorted(flag for name in _COMPILER_VARIABLES for flag in os.environ.get(name, "").split())
    options = [str(jax.config.values.get(name)) for name in _COMPILER_OPTIONS]
    settings = hashlib.sha256(" ".join([*flags, *options]).encode()).hexdigest()[:8]
    device = mesh.devices.flat[0]
    processor = _cpu_model() if device.platform == "cpu" else device.device_kind
    return f"{processor}, jaxlib {jaxlib.__version__}, settings {settings}"


class Reference:
    """The fixed program. When it is due follows from the step alone, so all hosts of a group call it together."""

    def __init__(self, mesh: Mesh, steps: int) -> None:
        self._every = steps // _CALLS_PER_RUN
        self._is_used = steps >= LEAST_TIMED_STEPS and not _is_unoptimised()
        if not self._is_used:
            return
        is_cpu = mesh.devices.flat[0].platform == "cpu"
        side, self._products = _WORK_ON_CPU if is_cpu else _WORK_ON_ACCELERATOR
        matrix = np.full((1, side, side), 1 / side, np.float32 if is_cpu else jnp.bfloat16)
        one_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._matrices = jax.make_array_from_callback((mesh.size, side, side), one_each, lambda _: matrix)
        self.seconds()  # This call compiles.

    def is_due(self, step: int) -> bool:
        return self._is_used and step % self._every == 0

    def seconds(self) -> float:
        """Times one call. The devices must be idle."""
        start = time.perf_counter()
        _multiply(self._matrices, self._products).block_until_ready()
        return time.perf_counter() - start


@functools.partial(jax.jit, static_argnums=1)
def _multiply(matrices: Float[Array, "devices side side"], products: int) -> Float[Array, ""]:
    """The sum waits for the slowest device, as a training step does."""
    return jax.lax.fori_loop(0, products, lambda _, product: product @ matrices, matrices).sum()


def _is_unoptimised() -> bool:
    options = jax.config.values
    by_flag = re.search(r"xla_backend_optimization_level=[01]", os.environ.get("XLA_FLAGS", ""))
    return bool(
        by_flag or options.get("jax_disable_most_optimizations") or options.get("jax_optimization_level") == "O0"
    )


def _cpu_model() -> str:
    """On Linux, `platform.processor` gives only the architecture."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1].strip() if model else platform.machine()
