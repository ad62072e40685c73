"""Our causal adaptation of multi-head recurrent layer attention (MRLA; Fang et al., 2023).

The original is an image method that pools over positions, which would leak future tokens. Here, for each token and
head, site l reads

    h_l = sum_i (sigmoid(q_l) . sigmoid(k_i)) v_i / sqrt(head size)

where q_l is a convolution along the channels of the last output, and k_i and v_i are such convolutions of source i.
The sum needs no history: it is sigmoid(q_l) times the *memory*, the running sum of the outer products of sigmoid(k_i)
and v_i.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Count, Settings
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape

type Memory = Float[Array, "batch time heads key value"]

_CONVOLUTIONS = 3  # For the query, the key and the value.
_IDENTITY_TAPS = (0.0, 1.0, 0.0)
_TAPS = len(_IDENTITY_TAPS)


class MRLASettings(Settings):
    """The settings of causal MRLA."""

    head_size: Count = 4
    """The channels in a head. The memory is this many times as large as a hidden state."""


class State(NamedTuple):
    """The carry of causal MRLA."""

    last_output: Hidden
    """The latest sublayer's output, or at first the embedding."""

    memory: Memory
    """The sum over all sources before that one."""


class CausalMRLA(Scheme):
    """Gated linear attention over depth, for each token on its own.

    References:
        Adapted from Fang et al., "Cross-Layer Retrospective Retrieving via Layer Attention", arXiv 2302.03985.
    """

    settings_class = MRLASettings

    def __init__(self, shape: StackShape, settings: MRLASettings) -> None:
        super().__init__(shape, settings)
        if shape.width % settings.head_size:
            raise UserError(f"residual.head_size ({settings.head_size}) must divide the width ({shape.width}).")
        sites = shape.sublayers + 1
        self.norms = shape.norms(sites)
        self.kernels = declare((sites, _CONVOLUTIONS, _TAPS), _IDENTITY_TAPS, "scalar")

    def mixing_flops(self) -> float:
        """Counts the convolutions, and one write and one read of the memory, at each site."""
        per_channel = _CONVOLUTIONS * _TAPS + 2 * self.settings.head_size
        return 2.0 * (self.shape.sublayers + 1) * self.shape.width * per_channel

    def start(self, embedding: Hidden) -> State:
        """Starts with an empty memory, in float32 or wider."""
        head_size = self.settings.head_size
        heads = self.shape.width // head_size
        memory_shape = (*embedding.shape[:-1], heads, head_size, head_size)
        return State(embedding, jnp.zeros_like(widen(embedding), shape=memory_shape))

    def read(self, index: int, carry: State, sources: Sequence[Entry]) -> tuple[Hidden, Memory]:
        """Adds the last output to the memory and queries it. The memo is the new memory."""
        x = carry.last_output
        padded = jnp.pad(widen(x), ((0, 0), (0, 0), (1, 1)))
        by_head = carry.memory.shape[:-1]
        query, key, value = (_convolve(padded, taps).reshape(by_head) for taps in self.kernels[index])

        memory = carry.memory + jax.nn.sigmoid(key)[..., None] * value[..., None, :]
        mix = jnp.sum(jax.nn.sigmoid(query)[..., None] * memory, axis=-2) * self.settings.head_size**-0.5
        normed = self.norms[index](mix.reshape(x.shape))
        return normed.astype(x.dtype), memory

    def write(self, index: int, carry: State, output: Hidden, memo: Memory) -> State:
        """Keeps the output for the next site, which adds it to the memory."""
        return State(output, memo)


def _convolve(padded: Float[Array, "batch time padded"], taps: Float[Array, " taps"]) -> Hidden:
    """Convolves along the channels, which have been padded with one zero at each end."""
    width = padded.shape[-1] - (_TAPS - 1)
    terms = (taps[shift] * padded[..., shift : shift + width] for shift in range(_TAPS))
    return jnp.asarray(sum(terms))
