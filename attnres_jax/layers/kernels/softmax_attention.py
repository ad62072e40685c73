"""Causal softmax attention over whole sequences, with what it costs and how its logits are kept small."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.layers.kernels.flash import flash_attention
from attnres_jax.layers.multihead import Keys, Mixed, PerHead, Queries, Values
from attnres_jax.nn.norm import wide_dtype
from attnres_jax.nn.sharding import is_partitioned, platform

# Where there is no kernel, the logits of at most this many queries are held at a time.
QUERY_BLOCK = 1024


def causal_attention(query: Queries, key: Keys, value: Values) -> tuple[Mixed, PerHead]:
    """Computes softmax(q k / sqrt(key size)) v, where each position sees itself and those before it.

    Returns:
        The mixed values, and each head's largest logit over the batch, which QK-Clip needs.
    """
    query = query * query.shape[-1] ** -0.5
    with jax.named_scope("scores"):
        from_kernel = flash_attention(query, key, value)
    # Kernels do not return the largest logit, so the plain form is always traced. The compiler drops what goes unused.
    mixed, largest_logit = _attend_in_blocks(query, key, value)
    if from_kernel is not None:
        mixed = from_kernel
    return mixed, largest_logit


def causal_score_flops(heads: int, key_size: int, value_size: int, context: int) -> float:
    """Returns the forward FLOPs per token of `causal_attention`, without the part that the mask throws away."""
    mean_positions_seen = (context + 1) / 2
    return 2.0 * heads * (key_size + value_size) * mean_positions_seen


def clip_factor(largest_logit: PerHead, max_logit: float) -> PerHead:
    """Returns the factor of QK-Clip (Kimi K2) that brings each head's logits down to `max_logit`, or 1 if they are."""
    return max_logit / jnp.maximum(largest_logit, max_logit)


def _attend_in_blocks(query: Queries, key: Keys, value: Values) -> tuple[Mixed, PerHead]:
    """Each block of queries is recomputed in the backward pass, so memory grows linearly with the length."""
    batch, time, heads, size = query.shape
    groups = key.shape[2]
    query = query.reshape(batch, time, groups, heads // groups, size)
    attend = _attend if time <= QUERY_BLOCK else jax.checkpoint(_attend)

    mixed_by_block = []
    largest_by_block = []
    for start in range(0, time, QUERY_BLOCK):
        end = min(start + QUERY_BLOCK, time)
        with jax.named_scope("scores"):
            mixed, largest = attend(query[:, start:end], key[:, :end], value[:, :end])
        mixed_by_block.append(mixed)
        largest_by_block.append(largest)

    mixed = jnp.concatenate(mixed_by_block, axis=1).reshape(batch, time, heads, -1)
    return mixed, jnp.stack(largest_by_block).max(axis=0)


def _attend(
    query: Float[Array, "batch block groups per_group key_size"], key: Keys, value: Values
) -> tuple[Float[Array, "batch block groups per_group value_size"], PerHead]:
    """Attends with one block of queries, which belong to the last positions of the keys."""
    batch, block, groups, per_group, key_size = query.shape
    time = key.shape[1]
    wide = wide_dtype(query.dtype)

    # Axes: b batch, g group, q a query of any head in the group, s key, k key channel, v value channel.
    # The tokens come last, so that a CPU takes the softmax of many queries with one vector instruction.
    query = _written_out(query.transpose(0, 2, 4, 3, 1).reshape(batch, groups, key_size, per_group * block))
    key = _written_out(key.transpose(0, 2, 3, 1))
    value = _written_out(value.transpose(0, 2, 3, 1))

    logits = jnp.einsum("bgks,bgkq->bgsq", key, query, preferred_element_type=wide)
    is_visible = jnp.tile(jnp.tri(block, time, k=time - block, dtype=bool).T, per_group)
    logits = jnp.where(is_visible, logits, -jnp.inf)

    # The softmax is spelled out, so that its maxima also give the largest logit.
    largest = jax.lax.stop_gradient(logits.max(axis=2, keepdims=True))
    weights = jnp.exp(logits - largest)
    mixed = jnp.einsum("bgvs,bgsq->bgvq", value, weights.astype(value.dtype), preferred_element_type=wide)
    mixed = _written_out((mixed / weights.sum(axis=2, keepdims=True)).astype(value.dtype))

    mixed = mixed.reshape(batch, groups, -1, per_group, block).transpose(0, 4, 1, 3, 2)
    largest_by_head = largest.reshape(batch, groups * per_group, block).max(axis=(0, 2))
    return mixed, largest_by_head


def _written_out(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """On a CPU, XLA would fuse a transpose with its neighbours into a loop that handles one number at a time."""
    return jax.lax.optimization_barrier(x) if platform() == "cpu" and not is_partitioned() else x
