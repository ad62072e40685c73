"""Softmax attention during generation, when the keys and values of earlier tokens come from a cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attnres_jax.layers.kernels.visibility import is_within_reach
from attnres_jax.layers.multihead import Mixed, Queries
from attnres_jax.layers.sublayer import Span
from attnres_jax.nn.norm import wide_dtype


def store(
    cache: Float[Array, "batch groups slots size"], new: Float[Array, "batch new groups size"], span: Span
) -> Float[Array, "batch groups slots size"]:
    """Returns the cache with the keys or the values of new tokens written into their slots."""
    cache = jax.lax.dynamic_update_slice_in_dim(cache, new.swapaxes(1, 2), span.start, axis=2)
    # Without the barrier, at batch 1 XLA repeats the update for each reader, on a copy of the cache.
    return jax.lax.optimization_barrier(cache)


def cached_attention(
    query: Queries,
    keys: Float[Array, "batch groups slots key_size"],
    values: Float[Array, "batch groups slots value_size"],
    span: Span,
    window: int | None = None,
    key_scales: Float[Array, "batch slots heads"] | None = None,
) -> Mixed:
    """Lets new tokens attend to the text up to themselves.

    Args:
        query: The queries of the new tokens, already divided by the square root of the key size.
        keys: The cached keys, with those of the new tokens stored already.
        values: The cached values, likewise.
        span: Where the new tokens lie in the cache.
        window: If given, a token sees only this many, with itself.
        key_scales: If given, a factor on each key as each head sees it.
    """
    batch, time, heads, size = query.shape
    _, groups, slots, _ = keys.shape
    is_visible = _visible_slots(span, time, slots, window)

    # Axes: b batch, t new token, s slot, g group, h head in its group, k key channel, v value channel.
    query = query.reshape(batch, time, groups, heads // groups, size)
    logits = jnp.einsum("btghk,bgsk->bghts", query, keys, preferred_element_type=wide_dtype(query.dtype))
    if key_scales is not None:
        logits = logits * key_scales.swapaxes(1, 2).reshape(batch, groups, -1, 1, slots)
    logits = jnp.where(is_visible[:, None, None], logits, -jnp.inf)
    weights = jax.nn.softmax(logits).astype(values.dtype)
    mixed = jnp.einsum("bghts,bgsv->btghv", weights, values)
    return mixed.reshape(batch, time, heads, -1)


def _visible_slots(span: Span, time: int, slots: int, window: int | None) -> Bool[Array, "batch time slots"]:
    own_slot = span.start + jnp.arange(time)[:, None]
    slot = jnp.arange(slots)
    # A token of padding sees only itself. If it saw nothing, its softmax would be NaN.
    first_visible = jnp.minimum(span.padding[:, None, None], own_slot)
    return is_within_reach(own_slot, slot, window) & (slot >= first_visible)
