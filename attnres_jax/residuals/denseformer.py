"""DenseFormer (Pagliardini et al., 2024): each transformer block reads a learned sum of all block states.

The carry is PreNorm's residual stream, and the history holds the embedding and the stream after each transformer
block. Unlike those of AttnRes, the weights are the same for every token and need not add up to 1.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.settings import Settings
from attnres_jax.nn.params import declare
from attnres_jax.residuals.depth_attention import weighted_sum
from attnres_jax.residuals.scheme import Hidden, Scheme, StackShape


class DenseFormer(Scheme):
    """PreNorm whose stream is replaced, after each transformer block, by a weighted sum of its states so far.

    References:
        Pagliardini et al., "DenseFormer", arXiv 2402.02622.
    """

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)
        # Mix i weighs the embedding and the states after the first i + 1 blocks.
        blocks = ceil_div(shape.sublayers, 2)
        self.mixes = nnx.List(_declare_mix(states=block + 2) for block in range(blocks))

    def mixing_flops(self) -> float:
        """Counts one multiply-add per channel for each weight of each mix."""
        return 2.0 * self.shape.width * sum(mix.shape[0] for mix in self.mixes)

    def seals(self, index: int) -> bool:
        """Tells whether a transformer block begins here, or the last has just ended."""
        return index % 2 == 0 or index == self.shape.sublayers

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        """Returns the whole history between transformer blocks, and nothing inside one."""
        return range(history_length) if self.seals(index) else range(0)

    def read(self, index: int, carry: Hidden, sources: Sequence[Hidden]) -> tuple[Hidden, Hidden]:
        """Returns the normed state, and as the memo the state itself, which `write` adds to."""
        state = carry
        if len(sources) > 1:
            mix = self.mixes[len(sources) - 2][...]
            weights = jnp.stack([jnp.broadcast_to(weight, carry.shape[:-1]) for weight in mix])
            state = weighted_sum(weights, tuple(sources))
        return self.norms[index](state), state

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return memo + output


def _declare_mix(states: int) -> nnx.Param:
    """All weight starts on the latest state, so that the model starts as PreNorm."""
    only_the_latest = (0.0,) * (states - 1) + (1.0,)
    return declare((states,), only_the_latest, "scalar")
