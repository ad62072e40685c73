"""The one table from logical axes to mesh axes, and the ways to apply it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

type Axes = Sequence[str | None]

# A logical axis that is not listed is replicated.
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    # The carry and the history are per token, so between sublayers they are split along the sequence.
    "sequence": ("tensor", "stage"),
    "width": ("fsdp", "stage"),
    "hidden": ("tensor",),
    "heads": ("tensor",),
    "vocab": ("expert", "tensor"),
    "experts": ("expert",),
}


def partition(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(RULES.get(axis) for axis in axes))


def sharding(mesh: Mesh, axes: Axes = (), shape: Sequence[int] | None = None) -> NamedSharding:
    return NamedSharding(mesh, partition(axes) if shape is None else _dividing(mesh, axes, shape))


def constrain(x: Array, *axes: str | None) -> Array:
    """Pins an activation's layout. Unpinned, the compiler may split it like the weights it meets."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.lax.with_sharding_constraint(x, _dividing(mesh, axes, x.shape)) if is_partitioned() else x


def is_partitioned() -> bool:
    """False on one device, and inside a `shard_map`, where each device sees its own arrays."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and not mesh.manual_axes


def platform() -> str:
    """Of the devices that the current trace is for, which need not be attached."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def per_device(
    function: Callable[..., Any], inputs: Sequence[Axes], output: Axes, **options: Any
) -> Callable[..., Any]:
    """Runs `function` on each device's own part, for kernels and sorts that the compiler cannot split."""
    if not is_partitioned():
        return function
    return jax.shard_map(function, in_specs=tuple(map(partition, inputs)), out_specs=partition(output), **options)


def _dividing(mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    """Leaves out the mesh axes that do not divide a dimension, such as a vocabulary of 257."""
    spec = []
    for axis, size in zip(axes, shape, strict=False):
        kept: list[str] = []
        for name in RULES.get(axis, ()):
            if size % math.prod(mesh.shape[one] for one in (*kept, name)) == 0:
                kept.append(name)
        spec.append(tuple(kept) or None)
    return PartitionSpec(*spec)
