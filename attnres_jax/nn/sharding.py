"""How arrays are split over devices.

Model code never names the axes of the device mesh. It gives each axis of an array a logical name, such as "batch" or
"width", and `RULES` is the one table that says which mesh axes split it. See docs/guides/sharding.md.
"""

import math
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
    # Between steps a device keeps whole experts, so that Muon needs no other device. More of them meet the tokens.
    "experts": ("expert", "fsdp"),
    "running_experts": ("expert",),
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


def batch_splits() -> int:
    """Returns over how many devices the batch that is being traced is split."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in RULES["batch"]) if is_partitioned() else 1


def platform() -> str:
    """Returns the platform, "cpu", "gpu" or "tpu", that the current trace is for. Its devices need not be attached."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    name = jax.default_backend() if device is None else device.platform
    return "gpu" if name == "cuda" else name


def per_device(
    function: Callable[..., Any], inputs: Sequence[Axes], outputs: tuple[str | None, ...] | list[Any]
) -> Callable[..., Any]:
    """Makes `function` run on each device's own part, for kernels and sorts that the compiler cannot split.

    Args:
        function: A function of arrays, or of trees of arrays.
        inputs: The logical axes of each argument.
        outputs: Those of the result or, if it returns a tuple, a list of them.

    Returns:
        A function of the whole arrays. Where nothing is partitioned, that is `function` itself.
    """
    if not is_partitioned():
        return function
    in_specs = tuple(map(partition, inputs))
    out_specs = tuple(map(partition, outputs)) if isinstance(outputs, list) else partition(outputs)
    # Kernels do not tell over which mesh axes their results vary, so that cannot be checked.
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _even_partition(mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    """Gives each mesh axis to the first of the array's axes that wants it and that it divides."""
    taken: set[str] = set()
    splits = []
    for axis, size in zip(axes, shape, strict=False):
        kept = []
        for mesh_axis in RULES.get(axis, ()):
            devices = mesh.shape[mesh_axis]
            if mesh_axis not in taken and size % devices == 0:
                kept.append(mesh_axis)
                size //= devices
        taken.update(kept)
        splits.append(tuple(kept) or None)
    return PartitionSpec(*splits)
