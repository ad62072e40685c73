"""How arrays are split over devices.

Model code never names the axes of the device mesh. It gives each axis of an array a logical name, such as "batch" or
"width", and `RULES` is the one table that says which mesh axes split it. See docs/guides/sharding.md.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

# The logical names of an array's leading axes. An axis that is named None, or left out at the end, is not split.
type Axes = Sequence[str | None]

# The mesh axes that split each logical axis. A logical axis that is not listed is not split.
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    # A scheme's carry and history are per token, so between sublayers they are split along the sequence.
    "sequence": ("tensor", "stage"),
    "width": ("fsdp", "stage"),
    "hidden": ("tensor",),
    "heads": ("tensor",),
    "vocab": ("expert", "tensor"),
    "experts": ("expert",),
}


def partition(axes: Axes) -> PartitionSpec:
    """Translates logical axes into mesh axes."""
    return PartitionSpec(*(RULES.get(axis) for axis in axes))


def sharding(mesh: Mesh, axes: Axes = (), shape: Sequence[int] | None = None) -> NamedSharding:
    """Returns the layout on `mesh` of an array with these logical axes. With no axes, every device holds it whole.

    Given the array's `shape`, it leaves out the mesh axes that would not split the array evenly.
    """
    spec = partition(axes) if shape is None else _even_partition(mesh, axes, shape)
    return NamedSharding(mesh, spec)


def constrain(x: Shaped[Array, "*shape"], *axes: str | None) -> Shaped[Array, "*shape"]:
    """Pins an activation's layout. Left to itself, the compiler may split it like the weights that it meets."""
    if not is_partitioned():
        return x
    mesh = jax.sharding.get_abstract_mesh()
    return jax.lax.with_sharding_constraint(x, _even_partition(mesh, axes, x.shape))


def is_partitioned() -> bool:
    """Tells whether the arrays that are being traced span several devices.

    They do not on a mesh of one device, nor inside a `shard_map`, where each device sees only its own part.
    """
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and not mesh.manual_axes


def platform() -> str:
    """Returns the platform, such as "tpu", that the current trace is for. Its devices need not be attached."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def per_device(
    function: Callable[..., Any], inputs: Sequence[Axes], output: Axes, **options: Any
) -> Callable[..., Any]:
    """Makes `function` run on each device's own part, for kernels and sorts that the compiler cannot split.

    Args:
        function: A function from arrays to one array.
        inputs: The logical axes of each argument.
        output: The logical axes of the result.
        **options: Passed on to `jax.shard_map`.

    Returns:
        A function of the whole arrays. Where nothing is partitioned, that is `function` itself.
    """
    if not is_partitioned():
        return function
    in_specs = tuple(partition(axes) for axes in inputs)
    return jax.shard_map(function, in_specs=in_specs, out_specs=partition(output), **options)


def _even_partition(mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    splits = [_dividing_mesh_axes(mesh, axis, size) for axis, size in zip(axes, shape, strict=False)]
    return PartitionSpec(*splits)


def _dividing_mesh_axes(mesh: Mesh | AbstractMesh, axis: str | None, size: int) -> tuple[str, ...] | None:
    """Returns the mesh axes of a logical axis, without those that do not divide its size, as in a vocabulary of 257."""
    kept = []
    size_per_device = size
    for mesh_axis in RULES.get(axis, ()):
        devices = mesh.shape[mesh_axis]
        if size_per_device % devices == 0:
            kept.append(mesh_axis)
            size_per_device //= devices
    return tuple(kept) if kept else None
