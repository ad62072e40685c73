"""Causal grouped-query attention with rotary positions."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.config import ModelConfig
from attnres_jax.layers.softmax_attention import (
    Heads,
    Slots,
    cached_attention,
    causal_attention,
    causal_score_flops,
    clip_factor,
    store,
)
from attnres_jax.layers.sublayer import Span, Sublayer
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.norm import widen
from attnres_jax.nn.stats import Stats


def rotate(x: Heads, base: float, positions: Int[Array, "batch time"] | None = None, limit: int = 0) -> Heads:
    """RoPE. Channel i pairs with channel i + size / 2. Positions count from 0, or are given and lie below `limit`."""
    half = x.shape[-1] // 2
    # Float64 on the host: a float32 angle is off by 2e-3 at position 32,768.
    angles = np.arange(limit or x.shape[1])[:, None, None] * base ** (-np.arange(half) / half)
    first, second = jnp.split(widen(x), 2, axis=-1)
    cos, sin = (jnp.asarray(wave(angles).astype(first.dtype)) for wave in (np.cos, np.sin))
    if positions is not None:
        cos, sin = (jnp.take(table, positions, axis=0, mode="clip") for table in (cos, sin))
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Attention(Sublayer):
    def __init__(self, config: ModelConfig, init_scale: float = 1.0) -> None:
        self.heads, self.kv_heads = config.heads, config.kv_heads or config.heads
        self.size, self.rope_base = config.head_size, config.rope_base
        self.query = Linear(config.width, self.heads * self.size)
        self.key = Linear(config.width, self.kv_heads * self.size)
        self.value = Linear(config.width, self.kv_heads * self.size, scale=init_scale)
        self.output = Linear(self.heads * self.size, config.width, WRITES, init_scale)

    def score_flops(self, context: int) -> float:
        return causal_score_flops(self.heads, self.size, self.size, context)

    def __call__(self, x: Float[Array, "batch time d"]) -> tuple[Float[Array, "batch time d"], Stats]:
        heads = (*x.shape[:2], -1, self.size)
        query = rotate(self.query(x).reshape(heads), self.rope_base)
        key = rotate(self.key(x).reshape(heads), self.rope_base)
        mixed, largest = causal_attention(query, key, self.value(x).reshape(heads))
        return self.output(mixed.reshape(*x.shape[:2], -1)), {"max_logit": largest}

    def new_cache(self, batch: int, slots: int, dtype: Any) -> tuple[Slots, Slots]:
        shape = (batch, self.kv_heads, slots, self.size)
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    def decode(
        self, x: Float[Array, "batch new d"], cache: tuple[Slots, Slots], span: Span
    ) -> tuple[Float[Array, "batch new d"], tuple[Slots, Slots]]:
        heads, where = (*x.shape[:2], -1, self.size), (span.positions(x.shape[1]), cache[0].shape[2])
        query = rotate(self.query(x).reshape(heads), self.rope_base, *where) * self.size**-0.5
        keys = store(cache[0], rotate(self.key(x).reshape(heads), self.rope_base, *where), span)
        values = store(cache[1], self.value(x).reshape(heads), span)
        return self.output(cached_attention(query, keys, values, span).reshape(*x.shape[:2], -1)), (keys, values)

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        if max_logit is None:
            return
        factor = jnp.repeat(clip_factor(stats["max_logit"], max_logit), self.size)
        if self.kv_heads == self.heads:
            self.query.weight[...] *= jnp.sqrt(factor)
            self.key.weight[...] *= jnp.sqrt(factor)
        else:  # A shared key must not shrink the logits of the other heads.
            self.query.weight[...] *= factor
