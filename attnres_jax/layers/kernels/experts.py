"""Running each token through its chosen experts, with no token dropped and no work for the other experts.

A token is copied into one row per chosen expert, and the rows are sorted by expert. Each expert's rows are then
neighbours, and go through its matrices together. Undoing the sort brings a token's results back side by side.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.nn import kernels
from attnres_jax.nn.activations import activate
from attnres_jax.nn.fusion import recomputed
from attnres_jax.nn.norm import widen
from attnres_jax.nn.sharding import is_partitioned, per_device, platform

type Activations = Float[Array, "batch time width"]
# The numbers of each token's experts, and the weights of their outputs.
type Chosen = Int[Array, "batch time active"]
type Shares = Float[Array, "batch time active"]
type Rows = Float[Array, "rows width"]
type RowShares = Float[Array, "rows 1"]
# How many of the sorted rows belong to each expert.
type Loads = Int[Array, " experts"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertWeights:
    """The matrices of an MLP, each stacked over the experts."""

    gate: Float[Array, "experts width hidden"] | None
    up: Float[Array, "experts width hidden"]
    down: Float[Array, "experts hidden width"]
    activation: str = dataclasses.field(default="swiglu", metadata={"static": True})

    def apply(
        self, x: Float[Array, "*rows width"], shares: Float[Array, "*rows 1"], matmul: Callable[[Array, Array], Array]
    ) -> Float[Array, "*rows width"]:
        """Returns the weighted outputs. `matmul(x, matrices)` must multiply each row by its own expert's matrix."""

        @recomputed
        def weighted_hidden(gate: Array | None, up: Array, shares: Array) -> Array:
            # Weighing the narrow side moves less, and the shares' gradient then needs no output.
            return (shares * activate(self.activation, gate, up)).astype(x.dtype)

        gate = None if self.gate is None else matmul(x, self.gate)
        return matmul(weighted_hidden(gate, matmul(x, self.up), shares), self.down)


class _Order(NamedTuple):
    """The sort of the rows, and its inverse."""

    pick_of_row: Int[Array, " rows"]
    """For each sorted row, its place in the flattened `Chosen`."""

    row_of_pick: Int[Array, "tokens active"]


def choose(platform_name: str, width: int, hidden: int, dtype: str) -> kernels.Choice:
    """Picks one of `FORMS`."""
    if platform_name not in ("tpu", "gpu"):
        return kernels.Choice("tiled")
    if platform_name == "gpu" and dtype != "bfloat16":
        return kernels.Choice("tiled", "the kernel needs model.dtype: bfloat16")
    form = "ragged" if platform_name == "tpu" else "grouped_gpu"
    return kernels.choose(form, "tiled", platform_name, pair, form, width, hidden, dtype)


def pair(form: str, width: int, hidden: int, dtype: str) -> kernels.Pair:
    """Returns sorted experts beside running every token through all. One has no tokens, and one is held elsewhere."""
    count = 4
    reads = (count, width, hidden)
    x, shares, gate, up, down = kernels.random_arrays(
        (2, 128, width), (2, 128, 2), reads, reads, (count, hidden, width)
    )
    chosen = np.random.default_rng(0).choice([0, 2, 3, count], p=[0.6, 0.05, 0.25, 0.1], size=shares.shape)

    def plain(x: Array, shares: Array, weights: ExpertWeights) -> Array:
        share_by_expert = jnp.einsum("bta,btae->bet", shares, jax.nn.one_hot(chosen, count))
        return weights.apply(x[:, None], share_by_expert[..., None], jnp.matmul).sum(axis=1)

    def fast(x: Array, shares: Array, weights: ExpertWeights) -> Array:
        return mix_experts(form, x, jnp.asarray(chosen), shares, weights)

    weights = ExpertWeights(gate * width**-0.5, up * width**-0.5, down * hidden**-0.5)
    return kernels.Pair(fast, plain, (x, shares, weights), dtype)


def mix_sharded_experts(x: Activations, chosen: Chosen, shares: Shares, weights: ExpertWeights) -> Activations:
    """Does what `mix_experts` does, in this platform's form and on any mesh.

    Each device sorts its own tokens, because a global sort would make the compiler gather the whole batch.
    """
    _, hidden, width = weights.down.shape
    form = choose(platform(), width, hidden, x.dtype.name).name
    mesh = jax.sharding.get_abstract_mesh()
    if not is_partitioned() and mesh.shape.get("expert", 1) == 1:
        return mix_experts(form, x, chosen, shares, weights)

    def on_device(
        x: Activations, chosen: Chosen, shares: Shares, gate: Array | None, up: Array, down: Array
    ) -> Activations:
        """The devices on the expert axis pool their tokens, run their own experts, and hand the sums back."""
        x, chosen, shares = jax.lax.all_gather((x, chosen, shares), "expert", tiled=True)
        own = ExpertWeights(gate, up, down, weights.activation)
        first_expert = jax.lax.axis_index("expert") * len(own.down)
        from_own_experts = mix_experts(form, x, chosen - first_expert, shares, own)
        from_all_experts = jax.lax.psum_scatter(from_own_experts, "expert", tiled=True)
        return jax.lax.psum(from_all_experts, "tensor")

    by_token = ("batch",)
    reads = ("running_experts", None, "hidden")
    writes = ("running_experts", "hidden")
    mix = per_device(on_device, inputs=[by_token, by_token, by_token, reads, reads, writes], outputs=by_token)
    return mix(x, chosen, shares, weights.gate, weights.up, weights.down)


def mix_experts(form: str, x: Activations, chosen: Chosen, shares: Shares, weights: ExpertWeights) -> Activations:
    """Returns for each token the weighted sum of its experts' outputs.

    Args:
        form: One of `FORMS`.
        x: The tokens' activations.
        chosen: The numbers of each token's experts. A number outside `weights` stands for an expert that another
            device holds, and adds nothing here.
        shares: The weight of each chosen expert's output.
        weights: The matrices of the experts on this device. They are applied in the dtype of `x`.
    """
    experts = len(weights.down)
    active = chosen.shape[-1]

    # Rows for other devices' experts get the highest number, so that they sort to the end.
    is_held_here = (chosen >= 0) & (chosen < experts)
    expert_of_pick = jnp.where(is_held_here, chosen, experts).ravel()
    pick_of_row = jnp.argsort(expert_of_pick)
    row_of_pick = jnp.argsort(pick_of_row)
    loads = jnp.sum(expert_of_pick[:, None] == jnp.arange(experts), axis=0, dtype=jnp.int32)

    order = _Order(pick_of_row, row_of_pick.reshape(-1, active))
    rows = _spread(x.reshape(-1, x.shape[-1]), order)
    row_shares = _spread(shares.reshape(-1, 1), _Order(pick_of_row, row_of_pick[:, None]))
    weights = jax.tree.map(lambda matrices: matrices.astype(x.dtype), weights)
    outputs = FORMS[form](rows, row_shares, loads, weights)
    return _collect(outputs, order).reshape(x.shape)


def ragged(rows: Rows, shares: RowShares, loads: Loads, weights: ExpertWeights) -> Rows:
    """Runs sorted rows through their experts with `ragged_dot`.

    Only the TPU has a kernel for that. Elsewhere XLA would run every row through every expert.
    """
    # What the kernel makes of the rows beyond all loads is not defined, in either pass.
    rows, shares = _within_loads(rows, loads), _within_loads(shares, loads)
    outputs = weights.apply(rows, shares, functools.partial(jax.lax.ragged_dot, group_sizes=loads))
    return _within_loads(outputs, loads)


def grouped(rows: Rows, shares: RowShares, loads: Loads, weights: ExpertWeights) -> Rows:
    """Runs sorted rows through their experts with the GPU's kernel."""
    from attnres_jax.layers.kernels.grouped_gpu import grouped_matmul

    return weights.apply(rows, shares, lambda x, matrices: grouped_matmul(x, matrices, loads))


def tiled(rows: Rows, shares: RowShares, loads: Loads, weights: ExpertWeights) -> Rows:
    """Runs sorted rows through their experts with ordinary batched matmuls, on a copy of a matrix for each tile.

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
    expert_of_tile = jnp.repeat(jnp.arange(experts), tiles_by_expert, total_repeat_length=tile_count)

    def in_tiles(array: Array) -> Array:
        padded = jnp.zeros((tile_count * tile_size, array.shape[1]), array.dtype)
        return padded.at[place_of_row].set(array, unique_indices=True).reshape(tile_count, tile_size, -1)

    @jax.checkpoint  # Recomputed in the backward pass, so that the tiles' copies of the weights are not kept.
    def matmul(x: Array, matrices: Array) -> Array:
        return x @ matrices[expert_of_tile]

    outputs = weights.apply(in_tiles(rows), in_tiles(_within_loads(shares, loads)), matmul)
    return outputs.reshape(tile_count * tile_size, width)[place_of_row]


# Each gives zeros for the rows beyond all loads.
FORMS = {"tiled": tiled, "ragged": ragged, "grouped_gpu": grouped}


def _within_loads(array: Float[Array, "rows size"], loads: Loads) -> Float[Array, "rows size"]:
    return jnp.where(jnp.arange(len(array))[:, None] < loads.sum(), array, 0)


def _tile_size(row_count: int, experts: int) -> int:
    """Returns the largest power of two within a quarter of the mean load, so padding adds at most a quarter."""
    limit = max(row_count // (4 * experts), 1)
    return 2 ** (limit.bit_length() - 1)


# These two are each other's gradient, so both passes gather. JAX would use a scatter, which accelerators do slowly.


@jax.custom_vjp
def _spread(by_token: Float[Array, "tokens width"], order: _Order) -> Rows:
    """Gives each sorted row its token's vector."""
    active = order.row_of_pick.shape[1]
    return by_token.at[order.pick_of_row // active].get(mode="promise_in_bounds")


@jax.custom_vjp
def _collect(rows: Rows, order: _Order) -> Float[Array, "tokens width"]:
    """Gives each token the sum of its rows."""
    own_rows = rows.at[order.row_of_pick].get(mode="promise_in_bounds", unique_indices=True)
    return widen(own_rows).sum(axis=1).astype(rows.dtype)


_spread.defvjp(lambda x, order: (_spread(x, order), order), lambda order, grad: (_collect(grad, order), None))
_collect.defvjp(lambda x, order: (_collect(x, order), order), lambda order, grad: (_spread(grad, order), None))
