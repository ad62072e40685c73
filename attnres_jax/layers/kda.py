"""Kimi Delta Attention (KDA), from Moonshot AI's "Kimi Linear" (2025).

It is a linear attention: in place of all earlier keys and values, each head keeps one matrix, which every token first
decays and then corrects. This file makes the inputs of that recurrence and gates its output. The recurrence itself is
in kernels/delta_rule.py.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from attnres_jax.base.settings import Settings
from attnres_jax.layers.kernels.delta_rule import State, choose, delta_rule
from attnres_jax.layers.kernels.visibility import Documents
from attnres_jax.layers.multihead import merge_heads, split_heads
from attnres_jax.layers.sublayer import Choices, Span, Sublayer, SublayerShape
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.norm import RMSNorm, widen
from attnres_jax.nn.params import Normal, Shape, declare
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import SublayerInput, three_inputs

# The tokens that a convolution sees: the current one and those just before it.
CONV_WIDTH = 4
# A log decay whose exponential is exactly zero, even in float64. An infinite one would make the chunks' sums NaN.
_FORGET_ALL = -1000.0

# The last CONV_WIDTH - 1 inputs of a convolution, which it needs in order to continue.
type Tail = Float[Array, "batch tail channels"]


class Memory(NamedTuple):
    """All that KDA keeps of earlier tokens. Its size does not grow with the text. None stands for zeros."""

    query_tail: Tail | None = None
    key_tail: Tail | None = None
    value_tail: Tail | None = None
    state: State | None = None


class ShortConv(nnx.Module):
    """A projection, then a causal convolution of each channel on its own over `CONV_WIDTH` tokens, then silu."""

    def __init__(self, inputs: int, outputs: int, scale: float = 1.0) -> None:
        self.projection = Linear(inputs, outputs, scale=scale)
        self.taps = declare((CONV_WIDTH, outputs), Normal(CONV_WIDTH**-0.5), "filter", axes=(None, "hidden"))

    def __call__(
        self, x: Float[Array, "batch time width"], tail: Tail | None, documents: Documents | None = None
    ) -> tuple[Float[Array, "batch time channels"], Tail]:
        """Returns the output for tokens that follow `tail`, or that begin a text if it is None, and the new tail."""
        time = x.shape[1]
        projected = self.projection(x)
        if tail is None:
            extended = jnp.pad(projected, ((0, 0), (CONV_WIDTH - 1, 0), (0, 0)))
        else:
            extended = jnp.concatenate([tail, projected], axis=1)

        terms = [self.taps[tap] * extended[:, tap : tap + time] for tap in range(CONV_WIDTH)]
        if documents is not None:
            terms = [jnp.where(_continues(documents, CONV_WIDTH - 1 - tap), term, 0) for tap, term in enumerate(terms)]
        convolved = sum(terms[1:], start=terms[0]).astype(x.dtype)
        return jax.nn.silu(convolved), extended[:, time:]


class KDA(Sublayer):
    """The linear attention sublayer of the Kimi Linear backbone."""

    mixes_tokens = True
    takes_three_inputs = True

    def __init__(self, shape: SublayerShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        config = shape.model
        self.heads = config.heads
        self.size = config.head_size
        self.chunk = config.kimi.chunk
        width = config.width
        channels = self.heads * self.size

        self.query = ShortConv(width, channels)
        self.key = ShortConv(width, channels)
        self.value = ShortConv(width, channels, scale=shape.init_scale)

        # How fast each key channel of the state decays: a rate per head, times a step that depends on the token.
        self.decay_down = Linear(width, self.size, axes=("width", None))
        self.decay_up = Linear(self.size, channels, axes=(None, "hidden"))
        self.decay_bound = config.kimi.decay_bound
        # With a bound, flash-linear-attention starts every rate at 1.
        self.log_rate = declare((self.heads,), _initial_log_rate if self.decay_bound is None else 0.0, "scalar")
        self.step_bias = declare((channels,), _initial_step_bias, "scalar")

        # How strongly a token writes to each head's state.
        self.beta = Linear(width, self.heads, axes=("width", None))

        # Each head's result is normalised, and then gated through a projection of low rank.
        self.norm = RMSNorm(self.size, config.norm_eps)
        self.gate_down = Linear(width, self.size, axes=("width", None))
        self.gate_up = Linear(self.size, channels, axes=(None, "hidden"))
        self.output = Linear(channels, width, axes=WRITES, scale=shape.init_scale)

    def __call__(
        self, x: SublayerInput, documents: Documents | None = None
    ) -> tuple[Float[Array, "batch time width"], Stats]:
        output, _ = self._continue(x, Memory(), documents)
        return output, {}

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Memory:
        """Returns a memory of zeros, whatever the number of slots. Its state is at least float32."""
        tail_shape = (batch, CONV_WIDTH - 1, self.heads * self.size)
        state_shape = (batch, self.heads, self.size, self.size)
        return Memory(
            query_tail=jnp.zeros(tail_shape, dtype),
            key_tail=jnp.zeros(tail_shape, dtype),
            value_tail=jnp.zeros(tail_shape, dtype),
            state=widen(jnp.zeros(state_shape, dtype)),
        )

    def decode(self, x: SublayerInput, cache: Memory, span: Span) -> tuple[Float[Array, "batch new width"], Memory]:
        """Continues the recurrence. It needs no mask: the zeros before a prompt give no key, and so write nothing."""
        return self._continue(x, cache)

    def score_flops(self, context: int) -> float:
        """Counts the recurrence's three products with the state: to read the old value, to write, and to output."""
        return 2.0 * 3 * self.heads * self.size**2

    def activations(self, context: int) -> float:
        """Counts the convolutions, the chunks' transitions and states, and the gates. A third is for the XLA form."""
        return 45.0 * self.heads * self.size

    def choose_kernels(self, platform: str, context: int) -> Choices:
        """Names the form of the recurrence."""
        return {"delta_rule": choose(platform, self.size, self.chunk, self.shape.model.dtype)}

    def _continue(
        self, x: SublayerInput, memory: Memory, documents: Documents | None = None
    ) -> tuple[Float[Array, "batch time width"], Memory]:
        """Returns the output for tokens that follow `memory`, and the memory after them."""
        inputs = three_inputs(x)
        dtype = inputs.query.dtype
        query, query_tail = self.query(inputs.query, memory.query_tail, documents)
        key, key_tail = self.key(inputs.key, memory.key_tail, documents)
        value, value_tail = self.value(inputs.value, memory.value_tail, documents)
        query = split_heads(query, self.size)
        key = split_heads(key, self.size)
        value = split_heads(value, self.size)

        # What decides how a token writes goes with its key, and what gates its reading goes with its query.
        log_decay = self._log_decay(inputs.key)
        if documents is not None:
            log_decay = jnp.where(_continues(documents, lag=1)[..., None], log_decay, _FORGET_ALL)
        beta = jax.nn.sigmoid(widen(self.beta(inputs.key)))
        with jax.named_scope("scores"):
            query = (_unit_length(query) * self.size**-0.5).astype(dtype)
            key = _unit_length(key).astype(dtype)
            mixed, state = delta_rule(query, key, value, log_decay, beta, self.chunk, memory.state)

        normalized = merge_heads(self.norm(mixed))
        gate = jax.nn.sigmoid(self.gate_up(self.gate_down(inputs.query)))
        return self.output(normalized * gate), Memory(query_tail, key_tail, value_tail, state)

    def _log_decay(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time heads size"]:
        """Returns the logarithm of the share of the state that survives each token. It is never positive."""
        logit = split_heads(self.decay_up(self.decay_down(x)) + self.step_bias[...], self.size)
        rate = jnp.exp(self.log_rate[...])[:, None]
        if self.decay_bound is None:
            return -rate * jax.nn.softplus(logit)
        return self.decay_bound * jax.nn.sigmoid(rate * logit)


def _continues(documents: Documents, lag: int) -> Bool[Array, "batch time 1"]:
    """Tells for each token whether the one `lag` places back is of the same document."""
    earlier = jnp.pad(documents, ((0, 0), (lag, 0)), mode="edge")[:, : documents.shape[1]]
    return (earlier == documents)[..., None]


def _unit_length(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    squared_length = jnp.sum(jnp.square(widen(x)), axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(squared_length + 1e-6)


def _initial_log_rate(key: PRNGKeyArray, shape: Shape) -> Float[Array, " heads"]:
    rate = jax.random.uniform(key, shape, jnp.float32, minval=1, maxval=16)
    return jnp.log(rate)


def _initial_step_bias(key: PRNGKeyArray, shape: Shape) -> Float[Array, " channels"]:
    """Returns biases whose softplus is log-uniform between 0.001 and 0.1."""
    log_step = jax.random.uniform(key, shape, jnp.float32, minval=math.log(0.001), maxval=math.log(0.1))
    step = jnp.exp(log_step)
    return step + jnp.log(-jnp.expm1(-step))  # The inverse of softplus.
