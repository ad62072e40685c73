"""The devices of a target: a TPU slice that is not attached, for which programs can be compiled but not run."""

import math
import os
import re
from collections.abc import Sequence

import jax

from attnres_jax.base.arithmetic import next_power_of_two
from attnres_jax.base.errors import UserError, import_extra

_SLICE_NAME = re.compile(r"(?P<generation>v4|v5e|v5p|v6e)-(?P<count>\d+)")
# The chips of these generations have two cores, which a slice's name counts, and are wired in three dimensions.
# The others are counted in chips and wired in two.
_LARGE_GENERATIONS = ("v4", "v5p")
_FEWEST_CHIPS = 4


def slice_devices(target: str) -> Sequence[jax.Device]:
    """Returns a device for each chip of a slice such as `v5e-256`, and confines this process's own work to the CPU."""
    generation, chips = _parse(target)
    _load_compiler(target)
    from jax.experimental import topologies

    sides = "x".join(str(side) for side in _sides(generation, chips))
    # A v4 runs as one device per chip, but its description defaults to one per core.
    options = {"chip_config_name": "megacore"} if generation == "v4" else {}
    try:
        return topologies.get_topology_desc(f"{generation}:{sides}", "tpu", **options).devices
    except RuntimeError as error:
        raise UserError(f"--target '{target}': the TPU compiler knows no such slice ({error}).") from None


def _parse(target: str) -> tuple[str, int]:
    """Returns a slice's generation and its number of chips."""
    match = _SLICE_NAME.fullmatch(target.lower().replace("v5litepod", "v5e"))
    if match:
        generation = match["generation"]
        count_per_chip = 2 if generation in _LARGE_GENERATIONS else 1
        chips = int(match["count"]) // count_per_chip
        if chips >= _FEWEST_CHIPS and chips == next_power_of_two(chips):
            return generation, chips
    raise UserError(f"--target '{target}': give v4, v5e, v5p or v6e, with 4, 8, 16, ... chips, as in v5e-256.")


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


def _sides(generation: str, chips: int) -> list[int]:
    """Returns the grid of chips that is nearest to a square or a cube, by doubling its last shortest side."""
    sides = [2, 2, 1] if generation in _LARGE_GENERATIONS else [1, 1]
    while math.prod(sides) < chips:
        shortest = [axis for axis, side in enumerate(sides) if side == min(sides)]
        sides[shortest[-1]] *= 2
    return sides
