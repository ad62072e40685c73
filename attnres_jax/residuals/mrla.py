"""Our causal adaptation of multi-head recurrent layer attention (MRLA; Fang et al., 2023).

The original is an image method that pools over positions, which would leak future tokens. Here, per token
and head, h_l = sum_i (sigmoid(q_l) . sigmoid(k_i)) v_i / sqrt(head size), where q, k and v are convolutions
along the channels of the last output and of source i. That sum is a recurrence on a matrix per head.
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


class MRLASettings(Settings):
    head_size: Count = 4  # The carry is this many times as large as a hidden state.


class State(NamedTuple):
    last_output: Hidden
    memory: Memory


class CausalMRLA(Scheme):
    settings_class = MRLASettings

    def __init__(self, shape: StackShape, settings: MRLASettings) -> None:
        super().__init__(shape, settings)
        if shape.width % settings.head_size:
            raise UserError(f"residual.head_size ({settings.head_size}) must divide the width ({shape.width}).")
        self.norms = shape.norms(shape.sublayers + 1)
        self.kernels = declare((shape.sublayers + 1, 3, 3), (0.0, 1.0, 0.0), "scalar")  # Site, q k v, tap.

    def mixing_flops(self) -> float:
        return 2.0 * (self.shape.sublayers + 1) * self.shape.width * (9 + 2 * self.settings.head_size)

    def start(self, embedding: Hidden) -> State:
        size = self.settings.head_size
        shape = (*embedding.shape[:-1], self.shape.width // size, size, size)
        return State(embedding, jnp.zeros_like(widen(embedding), shape=shape))

    def read(self, index: int, carry: State, sources: Sequence[Entry]) -> tuple[Hidden, Memory]:
        x, width = carry.last_output, self.shape.width
        padded = jnp.pad(widen(x), ((0, 0), (0, 0), (1, 1)))
        query, key, value = (
            jnp.reshape(sum(taps[i] * padded[..., i : i + width] for i in range(3)), carry.memory.shape[:-1])
            for taps in self.kernels[index]
        )
        memory = carry.memory + jax.nn.sigmoid(key)[..., None] * value[..., None, :]
        mix = jnp.sum(jax.nn.sigmoid(query)[..., None] * memory, axis=-2) * self.settings.head_size**-0.5
        return self.norms[index](mix.reshape(x.shape)).astype(x.dtype), memory

    def write(self, index: int, carry: State, output: Hidden, memo: Memory) -> State:
        return State(output, memo)
