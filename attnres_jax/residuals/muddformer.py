"""MUDDFormer (Xiao et al., arXiv 2502.12170): multiway dynamic dense connections.

The history holds the embedding X_0 and each transformer block's output X_i. After block i, each token computes weights
for four *ways*, which feed the next block's query, key, value and residual:

    A   = gelu(Norm(X_i) W_1) W_2 + a                  [4, i + 1], with no softmax
    M^c = sum_j A_cj Norm(X_j)
    X^c = X_i + M^c for the query, the key and the value,  and  X^R = X_i + Norm(M^R)
    h   = X^R + attention(Norm(X^Q), Norm(X^K), Norm(X^V)),  and then  X_(i+1) = h + mlp(Norm(h))

The first block is PreNorm's, and after the last block there is one way, which is a residual one and feeds the head.

That is the form of the paper's section 2.5. Without `mixing_norms` it is the plain one, X^c = sum_j A_cj X_j.
"""

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.base.arithmetic import ceil_div, round_up
from attnres_jax.base.settings import Count, FormerDefault, Settings
from attnres_jax.nn.norm import RMSNorm, inverse_rms
from attnres_jax.nn.params import Normal, declare
from attnres_jax.residuals.depth_attention import EXACT, weighted_sum
from attnres_jax.residuals.scheme import AttentionInputs, Hidden, Scheme, StackShape, SublayerInput

WAYS = 4  # For the query, the key, the value and the residual, in this order.
RESIDUAL_GAIN = 1e-3  # The initial gain of the norm on the residual way's mixture.


class MUDDFormerSettings(Settings):
    """The settings of MUDDFormer."""

    hidden_multiple: Count = 1
    """The hidden size of the network that makes a block's weights, 4 for each state that it mixes, is rounded up to a
    multiple of this. The authors' large models use 64."""

    mixing_norms: Annotated[bool, FormerDefault(False)] = True
    """Whether the states are normed before they are mixed, and each mixture is added to the latest state. The authors
    train their deep and narrow models so. Without it, the state of such a model can blow up."""


class _Mixer(nnx.Module):
    """Mixes the states so far in one or more ways, with weights that depend on the latest state."""

    def __init__(self, shape: StackShape, states: int, ways: int, settings: MUDDFormerSettings) -> None:
        hidden = round_up(WAYS * states, settings.hidden_multiple)
        self.eps = shape.eps
        self.has_norms = settings.mixing_norms
        self.first = declare((shape.width, hidden), Normal(shape.width**-0.5), "filter", fan_in=shape.width)
        # Every way starts as the latest state, so that the model starts as PreNorm.
        self.second = declare((hidden, ways, states), 0.0, "filter", fan_in=hidden)
        weight_of_latest = 0.0 if self.has_norms else 1.0
        self.bias = declare((ways, states), (0.0,) * (states - 1) + (weight_of_latest,), "scalar")
        if self.has_norms:
            self.input_gain = declare((shape.width,), 1.0, "gain")
            self.residual_norm = RMSNorm(shape.width, shape.eps, RESIDUAL_GAIN)

    def __call__(self, latest: Hidden, sources: Sequence[Hidden]) -> list[Hidden]:
        """Returns each way, of which the last is the residual one."""
        mixtures = [weighted_sum(weights, tuple(sources)) for weights in jnp.unstack(self._weights(latest))]
        if not self.has_norms:
            return mixtures
        mixtures[-1] = self.residual_norm(mixtures[-1])
        return [latest + mixture for mixture in mixtures]

    def _weights(self, latest: Hidden) -> Float[Array, "ways states batch time"]:
        first = self.input_gain[...][:, None] * self.first[...] if self.has_norms else self.first[...]
        # The norm is one factor for each token, so it can be applied after the product, where there are fewer numbers.
        projected = (latest @ first.astype(latest.dtype)) * inverse_rms(latest, self.eps)
        hidden = jax.nn.gelu(projected, approximate=False)
        dynamic = jnp.einsum("bth,hws->wsbt", hidden, self.second[...], precision=EXACT)
        return dynamic + self.bias[...][..., None, None]


class MUDDFormer(Scheme):
    """Each transformer block reads four sums of all block states, with weights that each token computes for itself.

    References:
        Xiao et al., "MUDDFormer", arXiv 2502.12170.
    """

    settings_class = MUDDFormerSettings

    def __init__(self, shape: StackShape, settings: MUDDFormerSettings) -> None:
        super().__init__(shape, settings)
        blocks = ceil_div(shape.sublayers, 2)
        # Where attention has three inputs, this is the norm of the query's.
        self.norms = shape.norms(shape.sublayers + 1)
        # Entry i of these three lists acts after the first i + 1 blocks.
        self.key_norms = shape.norms(blocks - 1)
        self.value_norms = shape.norms(blocks - 1)
        ways = [WAYS] * (blocks - 1) + [1]
        self.mixers = nnx.List(_Mixer(shape, i + 2, ways[i], settings) for i in range(blocks))
        if settings.mixing_norms:
            self.state_norms = shape.norms(blocks + 1)

    def mixing_flops(self) -> float:
        """Counts each mixer's two matrices, and one multiply-add per channel for each of its weights."""
        width = self.shape.width
        multiply_adds = 0
        for mixer in self.mixers:
            hidden, ways, states = mixer.second.shape
            multiply_adds += width * hidden + (hidden + width) * ways * states
        return 2.0 * multiply_adds

    def seals(self, index: int) -> bool:
        """Tells whether a transformer block begins here, or the last has just ended."""
        return index % 2 == 0 or index == self.shape.sublayers

    def seal(self, index: int, carry: Hidden) -> Hidden:
        """Norms a state once, for all the later blocks that mix it."""
        if not self.settings.mixing_norms:
            return carry
        return self.state_norms[ceil_div(index, 2)](carry)

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        """Returns the whole history between transformer blocks, and nothing inside one."""
        return range(history_length) if self.seals(index) else range(0)

    def read(self, index: int, carry: Hidden, sources: Sequence[Hidden]) -> tuple[SublayerInput, Hidden]:
        """Returns the normed input or inputs, and as the memo the state that `write` adds to."""
        if len(sources) < 2:
            return self.norms[index](carry), carry
        previous = len(sources) - 2
        query, key, value, residual = self.mixers[previous](carry, sources)
        inputs = AttentionInputs(
            query=self.norms[index](query),
            key=self.key_norms[previous](key),
            value=self.value_norms[previous](value),
        )
        return inputs, residual

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        """Adds the output to the residual way, or inside a block to the state."""
        return memo + output

    def read_out(self, carry: Hidden, sources: Sequence[Hidden]) -> Hidden:
        """Returns the one last way, normed."""
        (mix,) = self.mixers[-1](carry, sources)
        return self.norms[self.shape.sublayers](mix)
