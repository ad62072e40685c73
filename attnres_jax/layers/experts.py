"""Running each token through its chosen experts, with no token dropped and no work for the other experts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnres_jax.nn.sharding import is_partitioned, per_device, platform

type Rows = Float[Array, "rows d"]
type Sizes = Int[Array, " experts"]


class ExpertWeights(NamedTuple):
    gate: Float[Array, "experts d hidden"]
    up: Float[Array, "experts d hidden"]
    down: Float[Array, "experts hidden d"]

    def swiglu(self, x: Array, matmul: Callable[[Array, Array], Array]) -> Array:
        return matmul(jax.nn.silu(matmul(x, self.gate)) * matmul(x, self.up), self.down)


def mix_experts(
    x: Float[Array, "batch time d"],
    chosen: Int[Array, "batch time active"],
    shares: Float[Array, "batch time active"],
    weights: ExpertWeights,
) -> Float[Array, "batch time d"]:
    """`chosen` may name experts outside `weights`, which other devices hold; those add nothing here."""
    count = len(weights.gate)
    experts = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    order = jnp.argsort(experts)
    inverse = jnp.argsort(order)
    sizes = jnp.sum(experts[:, None] == jnp.arange(count), axis=0, dtype=jnp.int32)
    is_ours = (jnp.arange(len(experts)) < sizes.sum())[:, None]
    copies = jnp.repeat(x.reshape(-1, x.shape[-1]), chosen.shape[-1], axis=0)
    rows = jnp.where(is_ours, _permute(copies, order, inverse), 0)
    outputs = jnp.where(is_ours, (ragged if platform() == "tpu" else tiled)(rows, sizes, weights), 0)
    unsorted = _permute(outputs, inverse, order).reshape(*chosen.shape, -1)
    return jnp.sum(shares[..., None] * unsorted, axis=-2).astype(x.dtype)


@jax.custom_vjp
def _permute(rows: Rows, order: Int[Array, " rows"], inverse: Int[Array, " rows"]) -> Rows:
    """`rows[order]`, whose gradient is a gather too. JAX would use a scatter, which TPUs do slowly."""
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)


_permute.defvjp(
    lambda rows, order, inverse: (_permute(rows, order, inverse), (order, inverse)),
    lambda saved, grad: (_permute(grad, saved[1], saved[0]), None, None),
)


def mix_sharded_experts(
    x: Float[Array, "batch time d"],
    chosen: Int[Array, "batch time active"],
    shares: Float[Array, "batch time active"],
    weights: ExpertWeights,
) -> Float[Array, "batch time d"]:
    """The same on a mesh. Each device sorts its own tokens, as a global sort would gather the whole batch."""
    if not is_partitioned():
        return mix_experts(x, chosen, shares, weights)

    def on_device(x: Array, chosen: Array, shares: Array, *matrices: Array) -> Array:
        # Devices on the expert axis pool their tokens, run their own experts, and hand the sums back.
        x, chosen, shares = jax.lax.all_gather((x, chosen, shares), "expert", tiled=True)
        x, chosen = jax.lax.pcast((x, chosen), "tensor", to="varying")
        first = jax.lax.axis_index("expert") * len(matrices[0])
        mixed = mix_experts(x, chosen - first, shares, ExpertWeights(*matrices))
        return jax.lax.psum(jax.lax.psum_scatter(mixed, "expert", tiled=True), "tensor")

    reads, writes = ("experts", None, "hidden"), ("experts", "hidden")
    inputs = [*[("batch",)] * 3, reads, reads, writes]
    return per_device(on_device, inputs, ("batch",))(x, chosen, shares, *weights)


def ragged(rows: Rows, sizes: Sizes, weights: ExpertWeights) -> Rows:
    """For rows sorted by expert. Only the TPU has a kernel for this; elsewhere XLA runs every expert."""
    return weights.swiglu(rows, lambda x, matrices: jax.lax.ragged_dot(x, matrices, sizes))


def tiled(rows: Rows, sizes: Sizes, weights: ExpertWeights) -> Rows:
    """The same from batched matmuls: each expert's rows are padded to whole tiles.

    A tile is at most a quarter of the mean load, so padding adds at most a quarter to the work.
    """
    count, experts = len(rows), len(sizes)
    tile = 2 ** max((count // (4 * experts)).bit_length() - 1, 0)
    tiles = (count + experts * (tile - 1)) // tile
    tiles_each = -(-sizes // tile)
    padding = tiles_each * tile - sizes
    place = jnp.arange(count) + jnp.repeat(jnp.cumsum(padding) - padding, sizes, total_repeat_length=count)
    padded = jnp.zeros_like(rows, shape=(tiles * tile, rows.shape[1])).at[place].set(rows, unique_indices=True)
    owner = jnp.repeat(jnp.arange(experts), tiles_each, total_repeat_length=tiles)
    # Recomputed in the backward pass, so that the copies of the weights are not kept.
    matmul = jax.checkpoint(lambda x, matrices: x @ matrices[owner])
    return weights.swiglu(padded.reshape(tiles, tile, -1), matmul).reshape(tiles * tile, -1)[place]
