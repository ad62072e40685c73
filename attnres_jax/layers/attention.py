"""Softmax attention with rotary positions: the mixers `attention` and `window`, and what MLA shares with them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from attnres_jax.base.settings import Settings
from attnres_jax.layers.kernels.softmax_attention import (
    Problem,
    causal_attention,
    causal_score_flops,
    choose,
    clip_factor,
    held_scores,
)
from attnres_jax.layers.kernels.visibility import Documents
from attnres_jax.layers.kv_cache import cached_attention, store
from attnres_jax.layers.multihead import Keys, Mixed, Queries, Values, merge_heads, split_heads
from attnres_jax.layers.rope import rotate
from attnres_jax.layers.sublayer import Choices, Span, Sublayer, SublayerShape
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.norm import RMSNorm
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import AttentionInputs, Hidden, SublayerInput, three_inputs


class SoftmaxMixer(Sublayer):
    """Causal softmax attention from its queries, keys and values on. A subclass makes those.

    Args:
        groups: The number of key and value heads.
        key_size: The size of a query and of a key. A value has the model's head size.
    """

    mixes_tokens = True
    takes_three_inputs = True

    def __init__(self, shape: SublayerShape, settings: Settings, groups: int, key_size: int) -> None:
        super().__init__(shape, settings)
        model = shape.model
        self.heads = model.heads
        self.groups = groups
        self.size = model.head_size
        self.key_size = key_size
        self.window = model.window_of(shape.kind)
        channels = self.heads * self.size

        self.query = Linear(model.width, self.heads * key_size)
        if model.qk_norm:
            self.query_norm = RMSNorm(key_size, model.norm_eps)
            self.key_norm = RMSNorm(key_size, model.norm_eps)
        if model.attention_gate:
            self.gate = Linear(model.width, channels)
        self.output = Linear(channels, model.width, axes=WRITES, scale=shape.init_scale)

    def score_flops(self, context: int) -> float:
        """Counts the logits and the weighted sum of the values."""
        return causal_score_flops(self.heads, self.key_size, self.size, context, self.window)

    def activations(self, context: int) -> float:
        """Counts the queries, keys, values and results, and the scores if no kernel will serve."""
        model = self.shape.model
        queries_and_keys = (2.5 + model.qk_norm) * (self.heads + self.groups) * self.key_size
        gates = 2 * model.attention_gate * self.heads * self.size
        return queries_and_keys + gates + self.heads * held_scores(self._problem(context))

    def choose_kernels(self, platform: str, context: int) -> Choices:
        """Names the form of the softmax."""
        return {"attention": choose(platform, self._problem(context))}

    def _attend(
        self, inputs: AttentionInputs, query: Queries, key: Keys, value: Values, documents: Documents | None
    ) -> tuple[Hidden, Stats]:
        """Returns the output, and each head's largest logit as the stat `max_logit`."""
        limits: dict[str, Any] = {"documents": documents, "window": self.window, "logit_limit": self.shape.logit_limit}
        in_force = {name: limit for name, limit in limits.items() if limit is not None}
        mixed, largest_logit = causal_attention(query, key, value, **in_force)
        return self._finish(inputs, mixed), {"max_logit": largest_logit}

    def _queries(self, inputs: AttentionInputs) -> Queries:
        query = split_heads(self.query(inputs.query), self.key_size)
        return self.query_norm(query) if self.shape.model.qk_norm else query

    def _finish(self, inputs: AttentionInputs, mixed: Mixed) -> Hidden:
        merged = merge_heads(mixed)
        if self.shape.model.attention_gate:
            merged = merged * jax.nn.sigmoid(self.gate(inputs.query))
        return self.output(merged)

    def _problem(self, context: int) -> Problem:
        window = self.window if self.window is not None and self.window < context else None
        sizes = (context, self.heads // self.groups, self.key_size, self.size)
        return Problem(*sizes, self.shape.model.dtype, window, self.shape.has_documents)


class KeysAndValues(NamedTuple):
    """The cache of `Attention`. The keys are stored already normed and rotated."""

    keys: Float[Array, "batch groups slots size"]
    values: Float[Array, "batch groups slots size"]


class Attention(SoftmaxMixer):
    """Causal attention with rotary positions, in which several query heads may share a key and value head."""

    def __init__(self, shape: SublayerShape, settings: Settings) -> None:
        model = shape.model
        super().__init__(shape, settings, groups=model.kv_heads or model.heads, key_size=model.head_size)
        self.key = Linear(model.width, self.groups * self.size)
        self.value = Linear(model.width, self.groups * self.size, scale=shape.init_scale)

    def __call__(self, x: SublayerInput, documents: Documents | None = None) -> tuple[Hidden, Stats]:
        inputs = three_inputs(x)
        return self._attend(inputs, *self._heads(inputs), documents)

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> KeysAndValues:
        """Returns room for a key and a value per slot and key head."""
        shape = (batch, self.groups, slots, self.size)
        return KeysAndValues(keys=jnp.zeros(shape, dtype), values=jnp.zeros(shape, dtype))

    def decode(
        self, x: SublayerInput, cache: KeysAndValues, span: Span
    ) -> tuple[Float[Array, "batch new width"], KeysAndValues]:
        """Stores the keys and values of the new tokens, and lets their queries attend to all that is stored."""
        inputs = three_inputs(x)
        positions = span.positions(inputs.query.shape[1])
        query, key, value = self._heads(inputs, positions, limit=cache.keys.shape[2])
        cache = KeysAndValues(store(cache.keys, key, span), store(cache.values, value, span))
        mixed = cached_attention(query * self.size**-0.5, cache.keys, cache.values, span, self.window)
        return self._finish(inputs, mixed), cache

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Applies QK-Clip, which shrinks the query and key weights of each head whose logits exceeded `max_logit`."""
        if max_logit is None:
            return
        factor_by_head = clip_factor(stats["max_logit"], max_logit)
        factor_by_channel = jnp.repeat(factor_by_head, self.size)
        if self.groups == self.heads:
            self.query.weight[...] *= jnp.sqrt(factor_by_channel)
            self.key.weight[...] *= jnp.sqrt(factor_by_channel)
        else:
            # Shrinking a shared key would shrink the logits of the other heads too.
            self.query.weight[...] *= factor_by_channel

    def _heads(
        self, inputs: AttentionInputs, positions: Int[Array, "batch time"] | None = None, limit: int | None = None
    ) -> tuple[Queries, Keys, Values]:
        model = self.shape.model
        key = split_heads(self.key(inputs.key), self.size)
        key = self.key_norm(key) if model.qk_norm else key
        key = rotate(key, model.rope_base, positions, limit, model.rope_scaling)
        query = rotate(self._queries(inputs), model.rope_base, positions, limit, model.rope_scaling)
        return query, key, split_heads(self.value(inputs.value), self.size)
