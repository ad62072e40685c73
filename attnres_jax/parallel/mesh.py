"""The mesh, and the one table from logical axes to mesh axes."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from attnres_jax.config import RunConfig
from attnres_jax.errors import UserError

# A logical axis that is not listed is replicated.
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "width": ("fsdp",),
}


def mesh_shape(config: RunConfig, device_count: int) -> dict[str, int]:
    """Axis -> size on this many devices, or a `UserError` if the run does not fit them."""
    shape = config.mesh.model_dump()
    others = math.prod(size for axis, size in shape.items() if axis != "data")
    shape["data"] = shape["data"] or max(device_count // others, 1)
    if math.prod(shape.values()) != device_count:
        raise UserError(
            f"mesh: {' x '.join(f'{axis} {size}' for axis, size in shape.items())} needs "
            f"{math.prod(shape.values())} devices, but there are {device_count}."
        )
    shards = shape["data"] * shape["fsdp"]
    if config.train.microbatch % shards:
        raise UserError(f"{config.train.microbatch_name} must be a multiple of data x fsdp ({shards}).")
    return shape


def make_mesh(shape: Mapping[str, int], devices: Sequence[jax.Device]) -> Mesh:
    grid = mesh_utils.create_device_mesh(tuple(shape.values()), devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Auto,) * len(shape))


def partition(axes: Sequence[str | None]) -> PartitionSpec:
    return PartitionSpec(*(RULES.get(axis) for axis in axes))


def sharding(mesh: Mesh, axes: Sequence[str | None] = ()) -> NamedSharding:
    return NamedSharding(mesh, partition(axes))


def per_batch_shard[**P](function: Callable[P, Array], sharded: int) -> Callable[P, Array]:
    """Runs `function` on each device's own rows of its first `sharded` arguments, with the rest whole."""

    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Array:
        if jax.sharding.get_abstract_mesh().size <= 1:
            return function(*args, **kwargs)
        rows = partition(["batch"])
        specs = tuple(rows if position < sharded else PartitionSpec() for position in range(len(args)))
        return jax.shard_map(function, in_specs=specs, out_specs=rows)(*args, **kwargs)

    return wrapped


def shard_batch(x: Array) -> Array:
    """Pins an activation to the batch layout. Unpinned, the compiler may shard it like FSDP weights."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition(["batch"]))
