"""The devices of a target: a TPU slice or GPUs that are not attached. Programs compile for them, but cannot run."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax

from attnres_jax.base.errors import UserError, import_extra, suggest
from attnres_jax.parallel.hardware import CHIPS
from sweeps.placement.gpu_target import gpu_devices, parse_gpus

_SLICE_NAME = re.compile(r"(?P<generation>v4|v5e|v5p|v6e|tpu7x)-(?P<count>\d{1,6})")
# The chips of these generations have two cores, which a slice's name counts, and are wired in three dimensions. From
# a cube of 4 x 4 x 4 on, a slice is any number of such cubes, up to this many chips.
_MOST_CHIPS_IN_CUBES = {"v4": 4096, "v5p": 6144, "tpu7x": 9216}
_SIDES_BELOW_A_CUBE = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
_CUBE_SIDE = 4
# The others are counted in chips and wired in two.
_FLAT_SIDES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}


class Slice(NamedTuple):
    """What the name of a slice says."""

    generation: str
    """Its key in `hardware.CHIPS`."""

    chips: int

    sides: tuple[int, ...]
    """The grid in which they are wired."""

    @property
    def devices(self) -> int:
        """JAX shows each half of a TPU7x as a device."""
        return 2 * self.chips if self.generation == "tpu7x" else self.chips

    @property
    def chips_per_host(self) -> int:
        """That of Cloud TPU. GKE can also build a flat slice of 8 from two hosts."""
        return self.chips if len(self.sides) == 2 and self.chips <= 8 else 4


def parse_chip(name: str) -> str:
    """Reads the value of `--chip`, and returns its key in `hardware.CHIPS`."""
    if name.lower() not in CHIPS:
        raise UserError(f"--chip: '{name}' is not known. {suggest(name, CHIPS)}")
    return name.lower()


def chip_of(target: str) -> str:
    """Returns the key in `hardware.CHIPS` of a target such as `h100-8` or `v5e-256`."""
    gpus = parse_gpus(target)
    if gpus is None and not _SLICE_NAME.fullmatch(_plain_name(target)):
        raise UserError(
            f"--target '{target}': give a chip and a size, as in v5e-256 or h100-8. Chips: {', '.join(CHIPS)}."
        )
    return gpus[0] if gpus else parse_slice(target).generation


def target_devices(target: str) -> Sequence[jax.Device]:
    """Returns a target's devices, and confines this process's own work to the CPU."""
    gpus = parse_gpus(target)
    return gpu_devices(CHIPS[gpus[0]], gpus[1]) if gpus else slice_devices(target)


def parse_slice(target: str, option: str = "--target") -> Slice:
    """Reads a name such as `v5e-256`, and refuses a size that Cloud TPU does not offer."""
    match = _SLICE_NAME.fullmatch(_plain_name(target))
    if match is None:
        raise UserError(f"{option} '{target}': give v4, v5e, v5p, v6e or tpu7x and a size, as in v5e-256.")
    generation = match["generation"]
    count = int(match["count"])
    if generation not in _MOST_CHIPS_IN_CUBES:
        if count not in _FLAT_SIDES:
            sizes = ", ".join(str(size) for size in _FLAT_SIDES)
            raise UserError(f"{option} '{target}': a {generation} has {sizes} chips, as in v5e-256.")
        return Slice(generation, count, _FLAT_SIDES[count])

    chips, odd_core = divmod(count, 2)
    most = _MOST_CHIPS_IN_CUBES[generation]
    is_cubes = 0 < chips <= most and chips % _CUBE_SIDE**3 == 0
    if odd_core or not (is_cubes or chips in _SIDES_BELOW_A_CUBE):
        sizes = f"8, 16, 32, 64 or a multiple of 128 up to {2 * most}"
        raise UserError(f"{option} '{target}': a {generation} counts {sizes} cores, and not chips as in v5e-256.")
    return Slice(generation, chips, _sides_of_cubes(chips) if is_cubes else _SIDES_BELOW_A_CUBE[chips])


def slice_devices(target: str) -> Sequence[jax.Device]:
    """Returns the devices of a slice such as `v5e-256`, and confines this process's own work to the CPU."""
    generation, chips, sides = parse_slice(target)
    if chips == 1:
        return slice_devices(f"{generation}-4")[:1]  # The compiler describes whole hosts.
    _load_compiler(target)
    from jax.experimental import topologies

    grid = "x".join(str(side) for side in sides)
    # A v4 runs as one device per chip, but its description defaults to one per core.
    options = {"chip_config_name": "megacore"} if generation == "v4" else {}
    try:
        return topologies.get_topology_desc(f"{generation}:{grid}", "tpu", **options).devices
    except RuntimeError as error:
        raise UserError(f"--target '{target}': the TPU compiler knows no such slice ({error}).") from None


def _plain_name(target: str) -> str:
    return target.lower().replace("v5litepod", "v5e")


def _load_compiler(target: str) -> None:
    # Only the compiler is wanted: no chip, no metadata server, no telemetry.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        NO_GCE_CHECK="true",
        ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        TPU_ACCELERATOR_TYPE=target,
        TPU_WORKER_HOSTNAMES="localhost",
    )
    jax.config.update("jax_platforms", "cpu")
    import_extra("libtpu", "tpu")


def _sides_of_cubes(chips: int) -> tuple[int, ...]:
    """Returns the grid of whole cubes that is itself nearest to a cube, with its shortest side first."""
    cubes = chips // _CUBE_SIDE**3
    divisors = [count for count in range(1, cubes + 1) if cubes % count == 0]
    grids = [grid for grid in itertools.combinations_with_replacement(divisors, 3) if math.prod(grid) == cubes]
    return tuple(_CUBE_SIDE * count for count in min(grids, key=sum))
