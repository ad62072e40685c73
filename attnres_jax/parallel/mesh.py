"""The mesh: a run's devices, arranged in a grid that has an axis for each kind of parallelism."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig

# From the least traffic to the most, because later axes get the faster links.
AXES = ("data", "stage", "fsdp", "expert", "tensor")


def mesh_shape(config: RunConfig, device_count: int) -> dict[str, int]:
    """Returns the size of each mesh axis for a run on this many devices.

    Unless the run sets it, the data axis takes the devices that the other axes leave.

    Raises:
        UserError: If the axes do not use exactly these devices.
    """
    shape = {axis: getattr(config.mesh, axis) for axis in AXES}
    if shape["data"] is None:
        devices_per_replica = math.prod(size for axis, size in shape.items() if axis != "data")
        shape["data"] = max(device_count // devices_per_replica, 1)

    needed = math.prod(shape.values())
    if needed != device_count:
        used = " x ".join(f"{axis} {size}" for axis, size in shape.items() if size > 1 or axis == "data")
        raise UserError(f"mesh: {used} needs {needed} devices, but there are {device_count}.")
    return shape


def make_mesh(shape: Mapping[str, int], devices: Sequence[jax.Device]) -> Mesh:
    """Arranges `devices` in a mesh. It always has all of `AXES`, with size 1 for those that `shape` leaves out."""
    sizes = [shape.get(axis, 1) for axis in AXES]
    return Mesh(_device_grid(sizes, devices), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _device_grid(sizes: list[int], devices: Sequence[jax.Device]) -> np.ndarray:
    """A slice is a set of devices that fast links join. Only the data axis crosses the slower network between them."""
    data, *other_sizes = sizes
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices > 1 and data % slices == 0:
        within_slice = [data // slices, *other_sizes]
        across_slices = [slices] + [1] * len(other_sizes)
        return mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    if slices > 1 and devices[0].platform == "tpu":
        raise UserError(f"mesh.data ({data}) must be a multiple of the number of slices ({slices}).")
    return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
