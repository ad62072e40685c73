"""Multi-head latent attention without positions, as in Kimi Linear.

At head size 128, keys have 128 channels of their own and 64 that all heads share, and the latent has 512.
Other head sizes keep these proportions.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.config import ModelConfig
from attnres_jax.layers.linear import WRITES, Linear
from attnres_jax.layers.norm import RMSNorm
from attnres_jax.layers.softmax_attention import causal_attention, causal_score_flops, clip_factor
from attnres_jax.layers.sublayer import Sublayer
from attnres_jax.residuals.stack import Stats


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

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        if max_logit is None:
            return
        factor = clip_factor(stats["max_logit"], max_logit)[:, None]
        own = jnp.repeat(jnp.sqrt(factor), self.size, axis=1)
        # The shared key serves the other heads too, so there the query takes the whole factor.
        self.query.weight[...] *= jnp.concatenate([own, jnp.repeat(factor, self.shared_size, axis=1)], 1).ravel()
        self.key.weight[...] *= own.ravel()
