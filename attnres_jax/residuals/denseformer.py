"""DenseFormer (Pagliardini et al., 2024): each transformer block reads a learned sum of all block states."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from attnres_jax.base.settings import Settings
from attnres_jax.nn.params import declare
from attnres_jax.residuals.depth_attention import weighted_sum
from attnres_jax.residuals.scheme import Hidden, Scheme, StackShape


class DenseFormer(Scheme):
    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)
        # Row i weighs the embedding and the first i + 1 blocks' states, and starts as the identity.
        counts = range(2, (shape.sublayers + 1) // 2 + 2)
        self.mixes = nnx.List(declare((count,), (0.0,) * (count - 1) + (1.0,), "scalar") for count in counts)

    def mixing_flops(self) -> float:
        return 2.0 * self.shape.width * sum(mix.shape[0] for mix in self.mixes)

    def seals(self, index: int) -> bool:
        return index % 2 == 0 or index == self.shape.sublayers

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        return range(history_length if self.seals(index) else 0)

    def read(self, index: int, carry: Hidden, sources: Sequence[Hidden]) -> tuple[Hidden, Hidden]:
        state = carry
        if len(sources) > 1:
            mix = self.mixes[len(sources) - 2][...]
            weights = jnp.stack([jnp.broadcast_to(weight, carry.shape[:-1]) for weight in mix])
            state = weighted_sum(weights, tuple(sources))
        return self.norms[index](state), state

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return memo + output
