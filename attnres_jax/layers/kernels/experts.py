"""Running each token through its chosen experts, with no token dropped and no work for the other experts.

A token is copied into one row per chosen expert, and the rows are sorted by expert. Each expert's rows are then
neighbours, and go through its matrices together. Undoing the sort brings a token's results back side by side.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnres_jax.nn.sharding import is_partitioned, per_device, platform

type Activations = Float[Array, "batch time width"]
# The numbers of each token's experts, and the weights of their outputs.
type Chosen = Int[Array, "batch time active"]
type Shares = Float[Array, "batch time active"]
type Rows = Float[Array, "rows width"]
type RowOrder = Int[Array, " rows"]
# How many of the sorted rows belong to each expert.
type Loads = Int[Array, " experts"]


class ExpertWeights(NamedTuple):
    """The three matrices of a SwiGLU, each stacked over the experts."""

    gate: Float[Array, "experts width hidden"]
    up: Float[Array, "experts width hidden"]
    down: Float[Array, "experts hidden width"]

    def swiglu(
        self, x: Float[Array, "*rows width"], matmul: Callable[[Array, Array], Array]
    ) -> Float[Array, "*rows width"]:
        """Applies the experts. `matmul(x, matrices)` must multiply each row by the matrix of that row's expert."""
        gate = jax.nn.silu(matmul(x, self.gate))
        hidden = gate * matmul(x, self.up)
        return matmul(hidden, self.down)


def mix_sharded_experts(x: Activations, chosen: Chosen, shares: Shares, weights: ExpertWeights) -> Activations:
    """Does what `mix_experts` does, on any mesh.

    Each device sorts its own tokens, because a global sort would make the compiler gather the whole batch.
    """
    if not is_partitioned():
        return mix_experts(x, chosen, shares, weights)

    by_token = ("batch",)
    reads = ("experts", None, "hidden")
    writes = ("experts", "hidden")
    mix = per_device(_mix_on_device, inputs=[by_token, by_token, by_token, reads, reads, writes], output=by_token)
    return mix(x, chosen, shares, weights.gate, weights.up, weights.down)


def mix_experts(x: Activations, chosen: Chosen, shares: Shares, weights: ExpertWeights) -> Activations:
    """Returns for each token the weighted sum of its experts' outputs.

    Args:
        x: The tokens' activations.
        chosen: The numbers of each token's experts. A number outside `weights` stands for an expert that another
            device holds, and adds nothing here.
        shares: The weight of each chosen expert's output.
        weights: The matrices of the experts on this device.
    """
    experts = len(weights.gate)
    batch, time, active = chosen.shape
    width = x.shape[-1]

    # Rows for other devices' experts get the highest number, so that they sort to the end.
    is_held_here = (chosen >= 0) & (chosen < experts)
    expert_of_row = jnp.where(is_held_here, chosen, experts).ravel()
    order = jnp.argsort(expert_of_row)
    inverse_order = jnp.argsort(order)
    loads = jnp.sum(expert_of_row[:, None] == jnp.arange(experts), axis=0, dtype=jnp.int32)
    has_expert = (jnp.arange(len(expert_of_row)) < loads.sum())[:, None]

    rows = jnp.repeat(x.reshape(-1, width), active, axis=0)
    sorted_rows = _permute(rows, order, inverse_order)
    sorted_rows = jnp.where(has_expert, sorted_rows, 0)

    run_experts = ragged if platform() == "tpu" else tiled
    sorted_outputs = run_experts(sorted_rows, loads, weights)
    sorted_outputs = jnp.where(has_expert, sorted_outputs, 0)

    outputs = _permute(sorted_outputs, inverse_order, order).reshape(batch, time, active, width)
    return jnp.sum(shares[..., None] * outputs, axis=-2).astype(x.dtype)


def ragged(rows: Rows, loads: Loads, weights: ExpertWeights) -> Rows:
    """Runs sorted rows through their experts with `ragged_dot`.

    Only the TPU has a kernel for that. Elsewhere XLA would run every row through every expert.
    """

    def matmul(x: Array, matrices: Array) -> Array:
        return jax.lax.ragged_dot(x, matrices, loads)

    return weights.swiglu(rows, matmul)


def tiled(rows: Rows, loads: Loads, weights: ExpertWeights) -> Rows:
    """Runs sorted rows through their experts with ordinary batched matmuls.

    Each expert's rows are padded to a whole number of equal tiles, so that every tile needs just one matrix.
    """
    row_count, width = rows.shape
    experts = len(loads)
    tile_size = _tile_size(row_count, experts)
    # Shapes are static, so there must be room for the most padding that any loads could need.
    most_padding = experts * (tile_size - 1)
    tile_count = (row_count + most_padding) // tile_size

    tiles_by_expert = (loads + tile_size - 1) // tile_size  # Rounded up.
    padding_by_expert = tiles_by_expert * tile_size - loads
    row_numbers = jnp.arange(row_count)
    padding_before_expert = jnp.cumsum(padding_by_expert) - padding_by_expert
    place_of_row = row_numbers + jnp.repeat(padding_before_expert, loads, total_repeat_length=row_count)

    padded = jnp.zeros_like(rows, shape=(tile_count * tile_size, width))
    padded = padded.at[place_of_row].set(rows, unique_indices=True)
    expert_of_tile = jnp.repeat(jnp.arange(experts), tiles_by_expert, total_repeat_length=tile_count)

    @jax.checkpoint  # Recomputed in the backward pass, so that the tiles' copies of the weights are not kept.
    def matmul(x: Array, matrices: Array) -> Array:
        return x @ matrices[expert_of_tile]

    outputs = weights.swiglu(padded.reshape(tile_count, tile_size, width), matmul)
    return outputs.reshape(tile_count * tile_size, width)[place_of_row]


def _tile_size(row_count: int, experts: int) -> int:
    """Returns the largest power of two within a quarter of the mean load, so padding adds at most a quarter."""
    limit = max(row_count // (4 * experts), 1)
    return 2 ** (limit.bit_length() - 1)


def _mix_on_device(x: Activations, chosen: Chosen, shares: Shares, gate: Array, up: Array, down: Array) -> Activations:
    """The devices on the expert axis pool their tokens, run their own experts, and hand the sums back."""
    x, chosen, shares = jax.lax.all_gather((x, chosen, shares), "expert", tiled=True)
    # Devices on the tensor axis have the same tokens, which are about to meet different hidden channels.
    x, chosen = jax.lax.pcast((x, chosen), "tensor", to="varying")

    first_expert = jax.lax.axis_index("expert") * len(gate)
    from_own_experts = mix_experts(x, chosen - first_expert, shares, ExpertWeights(gate, up, down))
    from_all_experts = jax.lax.psum_scatter(from_own_experts, "expert", tiled=True)
    return jax.lax.psum(from_all_experts, "tensor")


@jax.custom_vjp
def _permute(rows: Rows, order: RowOrder, inverse_order: RowOrder) -> Rows:
    """Returns `rows[order]`, with a gradient that is a gather too. JAX would use a scatter, which TPUs do slowly."""
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _permute_forward(rows: Rows, order: RowOrder, inverse_order: RowOrder) -> tuple[Rows, tuple[RowOrder, RowOrder]]:
    return _permute(rows, order, inverse_order), (order, inverse_order)


def _permute_backward(orders: tuple[RowOrder, RowOrder], gradient: Rows) -> tuple[Rows, None, None]:
    order, inverse_order = orders
    return _permute(gradient, inverse_order, order), None, None


_permute.defvjp(_permute_forward, _permute_backward)
