"""What a sublayer reports beside its output, and how the reports on the parts of a batch are joined."""

from collections.abc import Sequence

import jax
from jaxtyping import Array, Shaped

# Arrays by name, such as the load on each expert or the largest attention logit.
type Stats = dict[str, Array]

# A stat whose name starts like this is a mean over the batch.
MEAN = "mean_"


def is_maximum(name: str) -> bool:
    """Tells by its name whether a stat is a maximum over the batch. One that is neither that nor a mean is a sum."""
    return name.startswith("max_")


def is_mean(name: str) -> bool:
    """Tells by its name whether a stat is a mean over the batch."""
    return name.startswith(MEAN)


def combine_parts(name: str, by_part: Shaped[Array, "parts *shape"]) -> Shaped[Array, "*shape"]:
    """Returns a stat's value for a whole batch, from its value for each of the batch's equal parts."""
    if is_mean(name):
        return by_part.mean(axis=0)
    return by_part.max(axis=0) if is_maximum(name) else by_part.sum(axis=0)


def combine_devices(name: str, own: Shaped[Array, "*shape"], mesh_axes: Sequence[str]) -> Shaped[Array, "*shape"]:
    """Does the same inside a `shard_map`, where the parts are those of the devices along `mesh_axes`."""
    combine = jax.lax.pmean if is_mean(name) else jax.lax.pmax if is_maximum(name) else jax.lax.psum
    return combine(own, tuple(mesh_axes))
