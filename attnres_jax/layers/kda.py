"""Kimi Delta Attention (Moonshot AI, "Kimi Linear", 2025): linear attention with a decay per channel."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from attnres_jax.config import ModelConfig
from attnres_jax.layers.delta_rule import State, delta_rule
from attnres_jax.layers.sublayer import Span, Sublayer
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.norm import RMSNorm, widen
from attnres_jax.nn.params import Normal, Shape, declare
from attnres_jax.nn.stats import Stats

CONV_WIDTH = 4

type Tail = Float[Array, "batch conv_width-1 channels"]


class Memory(NamedTuple):
    """The last inputs of the three convolutions, and the delta rule's state. None stands for zeros."""

    tails: tuple[Tail | None, ...]
    state: State | None


class ShortConv(nnx.Module):
    """silu of a causal depthwise convolution of a projection."""

    def __init__(self, inputs: int, outputs: int, scale: float = 1.0) -> None:
        self.projection = Linear(inputs, outputs, scale=scale)
        self.taps = declare((CONV_WIDTH, outputs), Normal(CONV_WIDTH**-0.5), "filter", axes=(None, "hidden"))

    def __call__(
        self, x: Float[Array, "batch time d"], tail: Tail | None
    ) -> tuple[Float[Array, "batch time outputs"], Tail]:
        new = self.projection(x)
        padded = (
            jnp.pad(new, ((0, 0), (CONV_WIDTH - 1, 0), (0, 0))) if tail is None else jnp.concatenate([tail, new], 1)
        )
        output = jax.nn.silu(sum(self.taps[i] * padded[:, i : i + x.shape[1]] for i in range(CONV_WIDTH)))
        return output, padded[:, x.shape[1] :]


class KDA(Sublayer):
    def __init__(self, config: ModelConfig, init_scale: float = 1.0) -> None:
        self.heads, self.size, self.chunk = config.heads, config.head_size, config.kimi.chunk
        width, inner = config.width, self.heads * self.size
        self.query, self.key = ShortConv(width, inner), ShortConv(width, inner)
        self.value = ShortConv(width, inner, init_scale)
        self.decay_down = Linear(width, self.size, ("width", None))
        self.decay_up = Linear(self.size, inner, (None, "hidden"))
        self.log_rate = declare((self.heads,), _log_rate, "scalar")
        self.step_bias = declare((inner,), _step_bias, "scalar")
        self.beta = Linear(width, self.heads, ("width", None))
        self.gate_down = Linear(width, self.size, ("width", None))
        self.gate_up = Linear(self.size, inner, (None, "hidden"))
        self.norm = RMSNorm(self.size, config.norm_eps)
        self.output = Linear(inner, width, WRITES, init_scale)

    def score_flops(self, context: int) -> float:
        """Of the recurrence: one product to read the old value, one to write, one for the output."""
        return 2.0 * 3 * self.heads * self.size**2

    def __call__(self, x: Float[Array, "batch time d"]) -> tuple[Float[Array, "batch time d"], Stats]:
        return self._continue(x, Memory((None, None, None), None))[0], {}

    def new_cache(self, batch: int, slots: int, dtype: Any) -> Memory:
        tails = tuple(jnp.zeros((batch, CONV_WIDTH - 1, self.heads * self.size), dtype) for _ in range(3))
        return Memory(tails, widen(jnp.zeros((batch, self.heads, self.size, self.size), dtype)))

    def decode(
        self, x: Float[Array, "batch new d"], cache: Memory, span: Span
    ) -> tuple[Float[Array, "batch new d"], Memory]:
        """Zeros before a prompt give no key, and so leave the memory empty."""
        return self._continue(x, cache)

    def _continue(self, x: Float[Array, "batch time d"], memory: Memory) -> tuple[Float[Array, "batch time d"], Memory]:
        heads = (*x.shape[:2], self.heads, self.size)
        found = [conv(x, tail) for conv, tail in zip((self.query, self.key, self.value), memory.tails, strict=True)]
        query, key, value = (output.reshape(heads) for output, _ in found)
        step = jax.nn.softplus(self.decay_up(self.decay_down(x)) + self.step_bias[...]).reshape(heads)
        log_decay = -jnp.exp(self.log_rate[...])[:, None] * step
        beta = jax.nn.sigmoid(widen(self.beta(x)))
        with jax.named_scope("scores"):
            mixed, state = delta_rule(
                _unit(query) * self.size**-0.5, _unit(key), value, log_decay, beta, self.chunk, memory.state
            )
        gated = self.norm(mixed).reshape(*x.shape[:2], -1) * jax.nn.sigmoid(self.gate_up(self.gate_down(x)))
        return self.output(gated.astype(x.dtype)), Memory(tuple(tail for _, tail in found), state)


def _unit(x: Float[Array, "... size"]) -> Float[Array, "... size"]:
    return x * jax.lax.rsqrt(jnp.sum(jnp.square(x), axis=-1, keepdims=True) + 1e-6)


def _log_rate(key: PRNGKeyArray, shape: Shape) -> Float[Array, " heads"]:
    return jnp.log(jax.random.uniform(key, shape, jnp.float32, 1, 16))


def _step_bias(key: PRNGKeyArray, shape: Shape) -> Float[Array, " channels"]:
    """Its softplus is log-uniform in [0.001, 0.1]."""
    step = jnp.exp(jax.random.uniform(key, shape, jnp.float32, math.log(0.001), math.log(0.1)))
    return step + jnp.log(-jnp.expm1(-step))
