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

from attnres_jax.base.settings import Settings
from attnres_jax.layers.attention import SoftmaxMixer
from attnres_jax.layers.kernels.softmax_attention import clip_factor
from attnres_jax.layers.kernels.visibility import Documents
from attnres_jax.layers.kv_cache import cached_attention, store
from attnres_jax.layers.multihead import Keys, split_heads
from attnres_jax.layers.sublayer import Span, SublayerShape
from attnres_jax.nn.linear import Linear
from attnres_jax.nn.norm import RMSNorm, inverse_rms
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import AttentionInputs, Hidden, SublayerInput, three_inputs

# For each token: its latent, its shared key channels, the value's own latent if there is one, and under QK-norm one
# over the RMS of each head's key. All heads read it, as one group.
type LatentCache = Float[Array, "batch 1 slots compressed"]


class MLA(SoftmaxMixer):
    """The softmax attention sublayer of the Kimi Linear backbone."""

    def __init__(self, shape: SublayerShape, settings: Settings) -> None:
        model = shape.model
        self.shared_size = model.head_size // 2
        self.latent_size = 4 * model.head_size
        super().__init__(shape, settings, groups=model.heads, key_size=model.head_size + self.shared_size)
        channels = self.heads * self.size

        self.compress = Linear(model.width, self.latent_size + self.shared_size, axes=("width", None))
        self.norm = RMSNorm(self.latent_size, model.norm_eps)
        self.key = Linear(self.latent_size, channels, axes=(None, "hidden"))
        self.value = Linear(self.latent_size, channels, axes=(None, "hidden"), scale=shape.init_scale)

    def __call__(self, x: SublayerInput, documents: Documents | None = None) -> tuple[Hidden, Stats]:
        inputs = three_inputs(x)
        latent, shared_key = self._compressed(inputs.key)
        value_latent = self._latent(inputs.value) if isinstance(x, AttentionInputs) else latent
        key = self._keys(latent, shared_key)
        key = self.key_norm(key) if self.shape.model.qk_norm else key
        value = split_heads(self.value(value_latent), self.size)
        return self._attend(inputs, self._queries(inputs), key, value, documents)

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> LatentCache:
        """Returns room for one latent and one shared key per slot."""
        key_scales = self.heads if self.shape.model.qk_norm else 0
        return jnp.zeros((batch, 1, slots, self.latent_size + self.shared_size + key_scales), dtype)

    def new_split_cache(self, batch: int, slots: int, dtype: DTypeLike) -> LatentCache:
        """Returns room for the value's own latent too."""
        return jnp.pad(self.new_cache(batch, slots, dtype), [(0, 0)] * 3 + [(0, self.latent_size)])

    def decode(
        self, x: SublayerInput, cache: LatentCache, span: Span
    ) -> tuple[Float[Array, "batch new width"], LatentCache]:
        """Attends to the cached latents themselves, without ever expanding them to keys and values.

        As q (latent K)^T = (q K^T) latent^T, the key matrix can act on the queries instead. So can the gain of the
        keys' norm. Likewise the value matrix acts once on the mixture of latents.
        """
        inputs = three_inputs(x)
        dtype = inputs.query.dtype
        is_split = isinstance(x, AttentionInputs)
        has_norms = self.shape.model.qk_norm
        latent, shared_key = self._compressed(inputs.key)
        parts = [latent, shared_key]
        if is_split:
            parts.append(self._latent(inputs.value))
        if has_norms:
            parts.append(inverse_rms(self._keys(latent, shared_key), self.key_norm.eps)[..., 0].astype(dtype))
        cache = store(cache, jnp.concatenate(parts, axis=-1)[:, :, None], span)

        by_head = (self.latent_size, self.heads, self.size)
        key_matrix = self.key.weight[...].astype(dtype).reshape(by_head)
        value_matrix = self.value.weight[...].astype(dtype).reshape(by_head)

        # Axes: b batch, t new token, h head, l latent channel, k key channel, v value channel.
        query = self._queries(inputs) * self.key_size**-0.5
        query = (query * self.key_norm.gain[...]).astype(dtype) if has_norms else query
        own_query, shared_query = jnp.split(query, [self.size], axis=-1)
        latent_query = jnp.einsum("bthk,lhk->bthl", own_query, key_matrix)
        query = jnp.concatenate([latent_query, shared_query], axis=-1)

        keys = cache[..., : query.shape[-1]]
        values = cache[..., query.shape[-1] :] if is_split else keys
        key_scales = cache[:, 0, :, -self.heads :] if has_norms else None
        mixed_entries = cached_attention(query, keys, values, span, self.window, key_scales)
        mixed_latents = mixed_entries[..., : self.latent_size]
        mixed = jnp.einsum("bthl,lhv->bthv", mixed_latents, value_matrix)
        return self._finish(inputs, mixed), cache

    def split_flops(self) -> float:
        """Counts the compression of the value's own input."""
        width, _ = self.compress.weight.shape
        return 2.0 * width * self.latent_size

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

    def _keys(self, latent: Float[Array, "batch time latent"], shared_key: Float[Array, "batch time shared"]) -> Keys:
        own_key = split_heads(self.key(latent), self.size)
        shared_key = jnp.broadcast_to(shared_key[:, :, None], (*own_key.shape[:3], self.shared_size))
        return jnp.concatenate([own_key, shared_key], axis=-1)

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
