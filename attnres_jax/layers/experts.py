"""Running each token through its chosen experts, with no token dropped and no work for the other experts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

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
    experts = chosen.ravel()
    order = jnp.argsort(experts)
    rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
    sizes = jnp.bincount(experts, length=len(weights.gate)).astype(jnp.int32)
    outputs = jax.lax.platform_dependent(rows, sizes, weights, tpu=ragged, default=tiled)
    unsorted = outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return jnp.sum(shares[..., None] * unsorted, axis=-2).astype(x.dtype)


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
    padded = (
        jnp.zeros_like(rows, shape=(tiles * tile, rows.shape[1])).at[place].set(rows, unique_indices=True)
    )
    owner = jnp.repeat(jnp.arange(experts), tiles_each, total_repeat_length=tiles)
    # Recomputed in the backward pass, so that the copies of the weights are not kept.
    matmul = jax.checkpoint(lambda x, matrices: x @ matrices[owner])
    return weights.swiglu(padded.reshape(tiles, tile, -1), matmul).reshape(tiles * tile, -1)[place]
