"""Causal softmax attention between queries, keys and values."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.layers.flash import Heads, flash_attention
from attnres_jax.layers.sublayer import Span

QUERY_BLOCK = 1024

type PerHead = Float[Array, " heads"]
type Slots = Float[Array, "batch groups slots size"]


def causal_attention(query: Heads, key: Heads, value: Heads) -> tuple[Heads, PerHead]:
    """The mixed values, and each head's largest logit, which QK-Clip needs and library calls do not return.

    Keys and values may have fewer heads than the queries, and values another size. The compiler drops
    whichever of the two results goes unused.
    """
    query = query * query.shape[-1] ** -0.5
    with jax.named_scope("scores"):
        fused = flash_attention(query, key, value)
    mixed, largest = _in_blocks(query, key, value)
    return mixed if fused is None else fused, largest


def _in_blocks(query: Heads, key: Heads, value: Heads) -> tuple[Heads, PerHead]:
    """Each block of queries is recomputed in the backward pass, so memory grows linearly with the length."""
    batch, time, heads, size = query.shape
    query = query.reshape(batch, time, key.shape[2], -1, size)
    attend = _attend if time <= QUERY_BLOCK else jax.checkpoint(_attend)
    with jax.named_scope("scores"):
        ends = [min(start + QUERY_BLOCK, time) for start in range(0, time, QUERY_BLOCK)]
        blocks = [
            attend(query[:, start:end], key[:, :end], value[:, :end])
            for start, end in zip([0, *ends], ends, strict=False)
        ]
    mixed = jnp.concatenate([mixed for mixed, _ in blocks], axis=1).reshape(batch, time, heads, -1)
    return mixed, jnp.stack([largest for _, largest in blocks]).max(axis=0)


def store(slots: Slots, new: Heads, span: Span) -> Slots:
    slots = jax.lax.dynamic_update_slice_in_dim(slots, new.swapaxes(1, 2), span.start, axis=2)
    return jax.lax.optimization_barrier(slots)  # Or at batch 1 XLA repeats the update for each reader, on a copy.


def cached_attention(query: Heads, keys: Slots, values: Slots, span: Span) -> Heads:
    """The queries are scaled already, and their own keys are stored. A token of padding sees only itself."""
    batch, time, heads, size = query.shape
    own, slots = span.start + jnp.arange(time)[:, None], jnp.arange(keys.shape[2])
    is_seen = (slots <= own) & (slots >= jnp.minimum(span.padding[:, None, None], own))
    query, wide = query.reshape(batch, time, keys.shape[1], -1, size), jnp.promote_types(query.dtype, jnp.float32)
    logits = jnp.einsum("btghk,bgsk->bghts", query, keys, preferred_element_type=wide)
    weights = jax.nn.softmax(jnp.where(is_seen[:, None, None], logits, -jnp.inf))
    return jnp.einsum("bghts,bgsv->btghv", weights.astype(values.dtype), values).reshape(batch, time, heads, -1)


def causal_score_flops(heads: int, key_size: int, value_size: int, context: int) -> float:
    """Forward FLOPs per token. A token sees (context + 1) / 2 positions on average."""
    return 2.0 * heads * (key_size + value_size) * (context + 1) / 2


def clip_factor(largest: PerHead, max_logit: float) -> PerHead:
    """QK-Clip (Kimi K2): the factor that would bring each head's logits down to `max_logit`."""
    return max_logit / jnp.maximum(largest, max_logit)


def _attend(query: Float[Array, "batch last groups heads size"], key: Heads, value: Heads) -> tuple[Array, PerHead]:
    """The queries are the last positions of the keys."""
    wide = jnp.promote_types(query.dtype, jnp.float32)
    logits = jnp.einsum("btghk,bsgk->bghts", query, key, preferred_element_type=wide)
    queries, keys = logits.shape[-2:]
    logits = jnp.where(jnp.tri(queries, keys, keys - queries, dtype=bool), logits, -jnp.inf)
    largest = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    weights = jnp.exp(logits - largest)
    mixed = jnp.einsum("bghts,bsgv->bghtv", weights.astype(value.dtype), value, preferred_element_type=wide)
    mixed = (mixed / weights.sum(axis=-1, keepdims=True)).astype(value.dtype)
    return mixed.transpose(0, 3, 1, 2, 4), largest.max(axis=(0, 3, 4)).ravel()
