"""Multi-head latent attention without positions, as in Kimi Linear.

At head size 128, keys have 128 channels of their own and 64 that all heads share, and the latent has 512.
Other head sizes keep these proportions.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.config import ModelConfig
from attnres_jax.layers.softmax_attention import (
    Slots,
    cached_attention,
    causal_attention,
    causal_score_flops,
    clip_factor,
    store,
)
from attnres_jax.layers.sublayer import Span, Sublayer
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.norm import RMSNorm
from attnres_jax.nn.stats import Stats


class MLA(Sublayer):
    def __init__(self, config: ModelConfig, init_scale: float = 1.0) -> None:
        self.heads, self.size = config.heads, config.head_size
        self.shared_size, self.latent_size = self.size // 2, 4 * self.size
        inner = self.heads * self.size
        self.query = Linear(config.width, self.heads * (self.size + self.shared_size))
        self.compress = Linear(config.width, self.latent_size + self.shared_size, ("width", None))
        self.norm = RMSNorm(self.latent_size, config.norm_eps)
        self.key = Linear(self.latent_size, inner, (None, "hidden"))
        self.value = Linear(self.latent_size, inner, (None, "hidden"), init_scale)
        self.output = Linear(inner, config.width, WRITES, init_scale)

    def score_flops(self, context: int) -> float:
        return causal_score_flops(self.heads, self.size + self.shared_size, self.size, context)

    def __call__(self, x: Float[Array, "batch time d"]) -> tuple[Float[Array, "batch time d"], Stats]:
        heads = (*x.shape[:2], self.heads, -1)
        latent, shared = jnp.split(self.compress(x), [self.latent_size], axis=-1)
        latent = self.norm(latent)
        shared = jnp.broadcast_to(shared[:, :, None], (*heads[:3], self.shared_size))
        key = jnp.concatenate([self.key(latent).reshape(heads), shared], axis=-1)
        mixed, largest = causal_attention(self.query(x).reshape(heads), key, self.value(latent).reshape(heads))
        return self.output(mixed.reshape(*x.shape[:2], -1)), {"max_logit": largest}

    def new_cache(self, batch: int, slots: int, dtype: Any) -> Slots:
        return jnp.zeros((batch, 1, slots, self.latent_size + self.shared_size), dtype)

    def decode(
        self, x: Float[Array, "batch new d"], cache: Slots, span: Span
    ) -> tuple[Float[Array, "batch new d"], Slots]:
        """Keeps only the latent and the shared key. The key and value matrices act on the queries and the result."""
        latent, shared = jnp.split(self.compress(x), [self.latent_size], axis=-1)
        cache = store(cache, jnp.concatenate([self.norm(latent), shared], axis=-1)[:, :, None], span)
        to_key, to_value = (
            part.weight[...].astype(x.dtype).reshape(self.latent_size, self.heads, self.size)
            for part in (self.key, self.value)
        )
        query = self.query(x).reshape(*x.shape[:2], self.heads, -1) * (self.size + self.shared_size) ** -0.5
        own, shared_query = jnp.split(query, [self.size], axis=-1)
        query = jnp.concatenate([jnp.einsum("bthk,lhk->bthl", own, to_key), shared_query], axis=-1)
        mixed = cached_attention(query, cache, cache, span)[..., : self.latent_size]
        return self.output(jnp.einsum("bthl,lhv->bthv", mixed, to_value).reshape(*x.shape[:2], -1)), cache

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        if max_logit is None:
            return
        factor = clip_factor(stats["max_logit"], max_logit)[:, None]
        own = jnp.repeat(jnp.sqrt(factor), self.size, axis=1)
        # The shared key serves the other heads too, so there the query takes the whole factor.
        self.query.weight[...] *= jnp.concatenate([own, jnp.repeat(factor, self.shared_size, axis=1)], 1).ravel()
        self.key.weight[...] *= own.ravel()
