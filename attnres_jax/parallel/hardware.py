"""What a run trains on, and the nominal figures of accelerators for estimates of memory, time and utilisation.

None of the figures was measured here. The setting `logging.peak_flops` overrides the peak.
"""

import os
import re
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from attnres_jax.parallel import hosts

_GIB = 2**30
# The share of a GPU's memory that our commands give JAX, whose own default is 0.75. The rest is for CUDA and NCCL.
GPU_SHARE = 0.85
GPUS_PER_NODE = 8


class GPU(NamedTuple):
    """What the compiler and the estimate of a step's time need to know of a GPU. Rates are bytes per second."""

    name: str
    """What JAX calls it."""

    capability: tuple[int, int]
    multiprocessors: int
    memory_rate: float

    link_rate: float
    """What it can send to the others of its node."""


class Chip(NamedTuple):
    """What one accelerator offers on paper."""

    peak_flops: float
    """FLOP/s of dense bfloat16 matrix products."""

    memory: float
    """Bytes of device memory."""

    gpu: GPU | None = None

    @property
    def usable_memory(self) -> float:
        """What `device_memory` would give on this chip."""
        return GPU_SHARE * self.memory if self.gpu else self.memory


_PCIE_4 = 32e9
_PCIE_5 = 64e9
# The makers' figures, by a short name and by a pattern of JAX's name for the device. The first match counts.
_CHIPS = [
    ("v4", r"TPU v4", Chip(275e12, 32 * _GIB)),
    ("v5e", r"TPU v5 lite|TPU v5e", Chip(197e12, 16 * _GIB)),
    ("v5p", r"TPU v5", Chip(459e12, 95 * _GIB)),
    ("v6e", r"TPU v6", Chip(918e12, 32 * _GIB)),
    ("tpu7x", r"TPU ?7x", Chip(2307e12 / 2, 96 * _GIB)),  # JAX shows each half of this chip as a device.
    ("l4", r"\bL4\b", Chip(121e12, 24e9, GPU("NVIDIA L4", (8, 9), 58, 0.3e12, _PCIE_4))),
    ("l40s", r"\bL40S\b", Chip(362e12, 48e9, GPU("NVIDIA L40S", (8, 9), 142, 0.864e12, _PCIE_4))),
    ("a100-40gb", r"\bA100.*40GB", Chip(312e12, 42.3e9, GPU("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1.555e12, 300e9))),
    ("a100", r"\bA100.*80GB", Chip(312e12, 85.1e9, GPU("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2.039e12, 300e9))),
    ("h100-pcie", r"\bH100 PCIe", Chip(756e12, 84.9e9, GPU("NVIDIA H100 PCIe", (9, 0), 114, 2.039e12, _PCIE_5))),
    ("h100-nvl", r"\bH100 NVL", Chip(835e12, 94e9, GPU("NVIDIA H100 NVL", (9, 0), 132, 3.9e12, _PCIE_5))),
    ("h100", r"\bH100", Chip(989e12, 84.9e9, GPU("NVIDIA H100 80GB HBM3", (9, 0), 132, 3.35e12, 450e9))),
    ("h200-nvl", r"\bH200 NVL", Chip(835e12, 150e9, GPU("NVIDIA H200 NVL", (9, 0), 132, 4.8e12, _PCIE_5))),
    ("h200", r"\bH200", Chip(989e12, 150e9, GPU("NVIDIA H200", (9, 0), 132, 4.8e12, 450e9))),
    ("b200", r"\bB200", Chip(2250e12, 191e9, GPU("NVIDIA B200", (10, 0), 148, 7.67e12, 900e9))),
]
CHIPS = {name: figures for name, _, figures in _CHIPS}


def chip(device_kind: str) -> Chip | None:
    """Returns the figures for a JAX device's `device_kind`, or None if it is not a whole chip that is listed here."""
    name = chip_name(device_kind)
    return None if name is None else CHIPS[name]


def chip_name(device_kind: str) -> str | None:
    """Is like `chip`, but returns the chip's key in `CHIPS`."""
    if "MIG" in device_kind:
        return None
    return next((name for name, pattern, _ in _CHIPS if re.search(pattern, device_kind)), None)


def device_memory() -> int | None:
    """Returns the bytes that JAX may use on each device, or None on a CPU. In a group, every host must call it."""
    stats = jax.local_devices()[0].memory_stats() or {}
    limits = hosts.from_all(stats.get("bytes_limit"))
    return None if None in limits else min(limits)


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
