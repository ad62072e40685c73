"""Multi-head latent attention (MLA) without positions, as in Kimi Linear.

Each token is compressed to one latent vector, from which every head makes its key and its value. A key also has
some channels that bypass the latent and that all heads share. Generation then only has to keep the latent and the
shared channels of each token.

At head size 128, the latent has 512 channels, and a key has 128 of its own and 64 shared ones. Other head sizes keep
these proportions.

If a scheme gives the key and the value different inputs, the same weights compress each to a latent of its own.
"""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from attnres_jax.config import ModelConfig
from attnres_jax.layers.kernels.softmax_attention import (
    Problem,
    causal_attention,
    causal_score_flops,
    choose,
    clip_factor,
    held_scores,
)
from attnres_jax.layers.kv_cache import cached_attention, store
from attnres_jax.layers.multihead import merge_heads, split_heads
from attnres_jax.layers.sublayer import Choices, Span, Sublayer
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.norm import RMSNorm
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import AttentionInputs, SublayerInput, three_inputs

# For each token, its latent followed by its shared key channels, and then by the value's own latent if there is one.
# All heads read it, as one group.
type LatentCache = Float[Array, "batch 1 slots compressed"]


class MLA(Sublayer):
    """The softmax attention sublayer of the Kimi Linear backbone.

    Args:
        init_scale: A factor on the initial value and output matrices.
        logit_limit: That of QK-Clip, if the run uses it.
    """

    def __init__(self, config: ModelConfig, init_scale: float = 1.0, logit_limit: float | None = None) -> None:
        self.heads = config.heads
        self.size = config.head_size
        self.shared_size = self.size // 2
        self.key_size = self.size + self.shared_size
        self.latent_size = 4 * self.size
        self.dtype = config.dtype
        self.logit_limit = logit_limit
        channels = self.heads * self.size

        self.query = Linear(config.width, self.heads * self.key_size)
        self.compress = Linear(config.width, self.latent_size + self.shared_size, axes=("width", None))
        self.norm = RMSNorm(self.latent_size, config.norm_eps)
        self.key = Linear(self.latent_size, channels, axes=(None, "hidden"))
        self.value = Linear(self.latent_size, channels, axes=(None, "hidden"), scale=init_scale)
        self.output = Linear(channels, config.width, axes=WRITES, scale=init_scale)

    def __call__(self, x: SublayerInput) -> tuple[Float[Array, "batch time width"], Stats]:
        """Returns the output, and each head's largest logit as the stat `max_logit`."""
        inputs = three_inputs(x)
        batch, time, _ = inputs.query.shape
        latent, shared_key = self._compressed(inputs.key)
        value_latent = self._latent(inputs.value) if isinstance(x, AttentionInputs) else latent

        shared_key = jnp.broadcast_to(shared_key[:, :, None], (batch, time, self.heads, self.shared_size))
        own_key = split_heads(self.key(latent), self.size)
        key = jnp.concatenate([own_key, shared_key], axis=-1)
        query = split_heads(self.query(inputs.query), self.key_size)
        value = split_heads(self.value(value_latent), self.size)

        mixed, largest_logit = causal_attention(query, key, value, logit_limit=self.logit_limit)
        return self.output(merge_heads(mixed)), {"max_logit": largest_logit}

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> LatentCache:
        """Returns room for one latent and one shared key per slot."""
        return jnp.zeros((batch, 1, slots, self.latent_size + self.shared_size), dtype)

    def new_split_cache(self, batch: int, slots: int, dtype: DTypeLike) -> LatentCache:
        """Returns room for the value's own latent too."""
        return jnp.zeros((batch, 1, slots, 2 * self.latent_size + self.shared_size), dtype)

    def decode(
        self, x: SublayerInput, cache: LatentCache, span: Span
    ) -> tuple[Float[Array, "batch new width"], LatentCache]:
        """Attends to the cached latents themselves, without ever expanding them to keys and values.

        As q (latent K)^T = (q K^T) latent^T, the key matrix can act on the queries instead. Likewise the value matrix
        acts once on the mixture of latents.
        """
        inputs = three_inputs(x)
        dtype = inputs.query.dtype
        is_split = isinstance(x, AttentionInputs)
        parts = list(self._compressed(inputs.key))
        if is_split:
            parts.append(self._latent(inputs.value))
        entry = jnp.concatenate(parts, axis=-1)
        cache = store(cache, entry[:, :, None], span)

        by_head = (self.latent_size, self.heads, self.size)
        key_matrix = self.key.weight[...].astype(dtype).reshape(by_head)
        value_matrix = self.value.weight[...].astype(dtype).reshape(by_head)

        # Axes: b batch, t new token, h head, l latent channel, k key channel, v value channel.
        query = split_heads(self.query(inputs.query), self.key_size) * self.key_size**-0.5
        own_query, shared_query = jnp.split(query, [self.size], axis=-1)
        latent_query = jnp.einsum("bthk,lhk->bthl", own_query, key_matrix)
        query = jnp.concatenate([latent_query, shared_query], axis=-1)

        keys, values = jnp.split(cache, [query.shape[-1]], axis=-1) if is_split else (cache, cache)
        mixed_entries = cached_attention(query, keys, values, span)
        mixed_latents = mixed_entries[..., : self.latent_size]
        mixed = jnp.einsum("bthl,lhv->bthv", mixed_latents, value_matrix)
        return self.output(merge_heads(mixed)), cache

    def score_flops(self, context: int) -> float:
        """Counts the logits and the weighted sum of the values, in the expanded form that training uses."""
        return causal_score_flops(self.heads, key_size=self.key_size, value_size=self.size, context=context)

    def split_flops(self) -> float:
        """Counts the compression of the value's own input."""
        width, _ = self.compress.weight.shape
        return 2.0 * width * self.latent_size

    def activations(self, context: int) -> float:
        """Counts the latents, the queries, keys, values and results, and the scores if no kernel will serve."""
        by_head = 2.5 * (self.key_size + self.size) + held_scores(self._problem(context))
        return 3 * self.latent_size + self.heads * by_head

    def choose_kernels(self, platform: str, context: int) -> Choices:
        """Names the form of the softmax."""
        return {"attention": choose(platform, self._problem(context))}

    def _problem(self, context: int) -> Problem:
        return Problem(context, 1, self.key_size, self.size, self.dtype)

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Applies QK-Clip, which shrinks the query and key weights of each head whose logits exceeded `max_logit`."""
        if max_logit is None:
            return
        factor = clip_factor(stats["max_logit"], max_logit)[:, None]
        on_own_channels = jnp.repeat(jnp.sqrt(factor), self.size, axis=1)
        # The shared key serves the other heads too, so there the query takes the whole factor.
        on_shared_channels = jnp.repeat(factor, self.shared_size, axis=1)
        self.query.weight[...] *= jnp.concatenate([on_own_channels, on_shared_channels], axis=1).ravel()
        self.key.weight[...] *= on_own_channels.ravel()

    def _compressed(
        self, x: Float[Array, "batch time width"]
    ) -> tuple[Float[Array, "batch time latent"], Float[Array, "batch time shared"]]:
        """Returns each token's normalised latent, and the key channels that all heads share."""
        latent, shared_key = jnp.split(self.compress(x), [self.latent_size], axis=-1)
        return self.norm(latent), shared_key

    def _latent(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time latent"]:
        """Returns the normalised latent alone."""
        to_latent = self.compress.weight[:, : self.latent_size]
        return self.norm(x @ to_latent.astype(x.dtype))
