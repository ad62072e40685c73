"""The device mesh."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig

# From the least to the most traffic: later axes get the faster links.
AXES = ("data", "stage", "fsdp", "expert", "tensor")


def mesh_shape(config: RunConfig, device_count: int) -> dict[str, int]:
    """Axis -> size on this many devices, or a `UserError` if the run does not fit them."""
    others = math.prod(getattr(config.mesh, axis) for axis in AXES[1:])
    data = config.mesh.data or max(device_count // others, 1)
    shape = {axis: getattr(config.mesh, axis) for axis in AXES} | {"data": data}
    if data * others != device_count:
        used = " x ".join(f"{axis} {size}" for axis, size in shape.items() if size > 1 or axis == "data")
        raise UserError(f"mesh: {used} needs {data * others} devices, but there are {device_count}.")
    config.check_batch(data)
    return shape


def make_mesh(shape: Mapping[str, int], devices: Sequence[jax.Device]) -> Mesh:
    """Across several slices, only the data axis crosses the slower network between them."""
    sizes = [shape.get(axis, 1) for axis in AXES]
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices > 1 and sizes[0] % slices == 0:
        grid = mesh_utils.create_hybrid_device_mesh(
            [sizes[0] // slices, *sizes[1:]], [slices, 1, 1, 1, 1], devices, allow_split_physical_axes=True
        )
    elif slices > 1 and devices[0].platform == "tpu":
        raise UserError(f"mesh.data ({sizes[0]}) must be a multiple of the number of slices ({slices}).")
    else:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))
