"""What a run trains on, and the nominal figures of accelerators for estimates of memory, time and utilisation.

None of the figures was measured here. The setting `logging.peak_flops` overrides the peak.
"""

import os
from typing import NamedTuple

from jax.sharding import Mesh

_GIB = 2**30


class Chip(NamedTuple):
    """What one accelerator offers on paper."""

    peak_flops: float
    """FLOP/s of dense bfloat16 matrix products."""

    memory: float
    """Bytes of device memory."""


# Keyed by a part of JAX's name for the device. The first match counts, so "TPU v5 lite" must precede "TPU v5".
CHIPS = {
    "TPU v4": Chip(peak_flops=275e12, memory=32 * _GIB),
    "TPU v5 lite": Chip(peak_flops=197e12, memory=16 * _GIB),
    "TPU v5": Chip(peak_flops=459e12, memory=95 * _GIB),
    "TPU v6 lite": Chip(peak_flops=918e12, memory=32 * _GIB),
    "A100-SXM4-80GB": Chip(peak_flops=312e12, memory=80e9),
    "H100 80GB HBM3": Chip(peak_flops=989e12, memory=80e9),
}


def chip(device_kind: str) -> Chip | None:
    """Returns the figures for a JAX device's `device_kind`, or None if it is not a chip that is listed here."""
    for name, figures in CHIPS.items():
        if name in device_kind:
            return figures
    return None


def usable_cores() -> list[int]:
    """Returns the numbers of the CPU cores that this process may use, which `taskset` or a scheduler may limit."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def describe_share(mesh: Mesh) -> str:
    """Names what a run on `mesh` has to itself. Two runs' times compare fairly only if these names are equal."""
    device = mesh.devices.flat[0]
    if device.platform != "cpu":
        return f"{mesh.size} x {device.device_kind}"
    count = len(usable_cores())
    cores = "1 CPU core" if count == 1 else f"{count} CPU cores"
    return cores if mesh.size == 1 else f"{mesh.size} devices on {cores}"
