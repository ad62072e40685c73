"""Causal grouped-query attention with rotary positions."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.config import ModelConfig
from attnres_jax.layers.linear import WRITES, Linear
from attnres_jax.layers.norm import widen

type Heads = Float[Array, "batch time heads size"]


def rotate(x: Heads, base: float) -> Heads:
    """RoPE. Channel i pairs with channel i + size / 2."""
    time, half = x.shape[1], x.shape[-1] // 2
    # Float64 on the host: a float32 angle is off by 2e-3 at position 32,768.
    angles = np.arange(time)[:, None, None] * base ** (-np.arange(half) / half)
    first, second = jnp.split(widen(x), 2, axis=-1)
    cos, sin = np.cos(angles).astype(first.dtype), np.sin(angles).astype(first.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def causal_score_flops(heads: int, key_size: int, value_size: int, context: int) -> float:
    """Forward FLOPs per token. A token sees (context + 1) / 2 positions on average."""
    return 2.0 * heads * (key_size + value_size) * (context + 1) / 2


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, init_scale: float = 1.0) -> None:
        self.heads, self.size, self.rope_base = config.heads, config.head_size, config.rope_base
        kv_width = (config.kv_heads or config.heads) * self.size
        self.query = Linear(config.width, self.heads * self.size)
        self.key = Linear(config.width, kv_width)
        self.value = Linear(config.width, kv_width, scale=init_scale)
        self.output = Linear(self.heads * self.size, config.width, WRITES, init_scale)

    def score_flops(self, context: int) -> float:
        return causal_score_flops(self.heads, self.size, self.size, context)

    def __call__(self, x: Float[Array, "batch time d"]) -> Float[Array, "batch time d"]:
        heads = (*x.shape[:2], -1, self.size)
        query = rotate(self.query(x).reshape(heads), self.rope_base)
        key = rotate(self.key(x).reshape(heads), self.rope_base)
        mixed = jax.nn.dot_product_attention(query, key, self.value(x).reshape(heads), is_causal=True)
        return self.output(mixed.reshape(*x.shape[:2], -1))
