"""The attention sublayer of the dense backbone."""

from typing import NamedTuple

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
from attnres_jax.layers.rope import rotate
from attnres_jax.layers.sublayer import Choices, Span, Sublayer
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import SublayerInput, three_inputs


class KeysAndValues(NamedTuple):
    """The cache of `Attention`. The keys are stored already rotated."""

    keys: Float[Array, "batch groups slots size"]
    values: Float[Array, "batch groups slots size"]


class Attention(Sublayer):
    """Causal attention with rotary positions, in which several query heads may share a key and value head.

    Args:
        init_scale: A factor on the initial value and output matrices.
        logit_limit: That of QK-Clip, if the run uses it.
    """

    def __init__(self, config: ModelConfig, init_scale: float = 1.0, logit_limit: float | None = None) -> None:
        self.heads = config.heads
        self.kv_heads = config.kv_heads or config.heads
        self.size = config.head_size
        self.rope_base = config.rope_base
        self.dtype = config.dtype
        self.logit_limit = logit_limit

        self.query = Linear(config.width, self.heads * self.size)
        self.key = Linear(config.width, self.kv_heads * self.size)
        self.value = Linear(config.width, self.kv_heads * self.size, scale=init_scale)
        self.output = Linear(self.heads * self.size, config.width, axes=WRITES, scale=init_scale)

    def __call__(self, x: SublayerInput) -> tuple[Float[Array, "batch time width"], Stats]:
        """Returns the output, and each head's largest logit as the stat `max_logit`."""
        inputs = three_inputs(x)
        query = split_heads(self.query(inputs.query), self.size)
        query = rotate(query, self.rope_base)
        key = split_heads(self.key(inputs.key), self.size)
        key = rotate(key, self.rope_base)
        value = split_heads(self.value(inputs.value), self.size)

        mixed, largest_logit = causal_attention(query, key, value, logit_limit=self.logit_limit)
        return self.output(merge_heads(mixed)), {"max_logit": largest_logit}

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> KeysAndValues:
        """Returns room for a key and a value per slot and key head."""
        shape = (batch, self.kv_heads, slots, self.size)
        return KeysAndValues(keys=jnp.zeros(shape, dtype), values=jnp.zeros(shape, dtype))

    def decode(
        self, x: SublayerInput, cache: KeysAndValues, span: Span
    ) -> tuple[Float[Array, "batch new width"], KeysAndValues]:
        """Stores the keys and values of the new tokens, and lets their queries attend to all that is stored."""
        inputs = three_inputs(x)
        positions = span.positions(inputs.query.shape[1])
        slots = cache.keys.shape[2]

        query = split_heads(self.query(inputs.query), self.size)
        query = rotate(query, self.rope_base, positions, limit=slots)
        query = query * self.size**-0.5

        key = split_heads(self.key(inputs.key), self.size)
        key = rotate(key, self.rope_base, positions, limit=slots)
        keys = store(cache.keys, key, span)

        value = split_heads(self.value(inputs.value), self.size)
        values = store(cache.values, value, span)

        mixed = cached_attention(query, keys, values, span)
        return self.output(merge_heads(mixed)), KeysAndValues(keys, values)

    def score_flops(self, context: int) -> float:
        """Counts the logits and the weighted sum of the values."""
        return causal_score_flops(self.heads, key_size=self.size, value_size=self.size, context=context)

    def activations(self, context: int) -> float:
        """Counts the queries, keys, values and results, and the scores if no kernel will serve."""
        return 2.5 * (self.heads + self.kv_heads) * self.size + self.heads * held_scores(self._problem(context))

    def choose_kernels(self, platform: str, context: int) -> Choices:
        """Names the form of the softmax."""
        return {"attention": choose(platform, self._problem(context))}

    def _problem(self, context: int) -> Problem:
        return Problem(context, self.heads // self.kv_heads, self.size, self.size, self.dtype)

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Applies QK-Clip, which shrinks the query and key weights of each head whose logits exceeded `max_logit`."""
        if max_logit is None:
            return
        factor_by_head = clip_factor(stats["max_logit"], max_logit)
        factor_by_channel = jnp.repeat(factor_by_head, self.size)
        if self.kv_heads == self.heads:
            self.query.weight[...] *= jnp.sqrt(factor_by_channel)
            self.key.weight[...] *= jnp.sqrt(factor_by_channel)
        else:
            # Shrinking a shared key would shrink the logits of the other heads too.
            self.query.weight[...] *= factor_by_channel
