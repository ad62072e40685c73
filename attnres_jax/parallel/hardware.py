"""Nominal figures of accelerators, for estimates. None is measured; `logging.peak_flops` overrides the peak."""

from typing import NamedTuple


class Chip(NamedTuple):
    peak_flops: float  # Dense bfloat16.
    memory: float  # Bytes.


# By a part of JAX's name for the device; the first match counts.
CHIPS = {
    "TPU v4": Chip(275e12, 32 * 2**30),
    "TPU v5 lite": Chip(197e12, 16 * 2**30),
    "TPU v5": Chip(459e12, 95 * 2**30),
    "TPU v6 lite": Chip(918e12, 32 * 2**30),
    "A100-SXM4-80GB": Chip(312e12, 80e9),
    "H100 80GB HBM3": Chip(989e12, 80e9),
}


def chip(device_kind: str) -> Chip | None:
    return next((figures for name, figures in CHIPS.items() if name in device_kind), None)
