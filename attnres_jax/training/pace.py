"""The conditions under which a run is timed, without which two runs' seconds cannot be compared.

Load is measured by what it does. A fixed program is timed between the steps, on the run's own devices, so it slows
down with them whatever the cause: another process, a busy sibling core, a quota, a hot chip or one slow host.
"""

import functools
import hashlib
import os
import platform
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from attnres_jax.records.run import LEAST_TIMED_STEPS, UNOPTIMISED

_CALLS_PER_RUN = 20
# The side of the matrices, and the number of products. A call has to outlast a scheduler's time slice.
_WORK_ON_CPU = (256, 32)
_WORK_ON_ACCELERATOR = (2048, 128)
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_COMPILER_OPTIONS = ("jax_default_matmul_precision", "jax_optimization_level", "jax_exec_time_optimization_effort")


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
        """Tells whether to time it after this step."""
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
