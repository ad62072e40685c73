"""Identity hyper-connections, as in the Hy4 model: mHC without the matrix that mixes the streams.

The carry is n streams R_i, which all start as the embedding. With z the RMS-normed vector of all their channels:

    read_i  =     sigmoid(p * (z A)_i + b_i)
    write_i = 2 * sigmoid(q * (z B)_i + c_i)
    R_i    += write_i * f(Norm(sum_j read_j R_j))

The read-out has read gates of its own.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Normal, declare
from attnres_jax.residuals.depth_attention import score, weighted_sum
from attnres_jax.residuals.hyper import HyperSettings, Streams
from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape

type ByStream = Float[Array, "streams batch time"]


class _Gates(nnx.Module):
    """The parameters of one site's gates. Each kind of gate, to read or to write, has a scale and n rows.

    Args:
        streams: The number n of streams.
        shape: The width and the depth of the model.
        biases: The value at which the logits of each kind start.
    """

    def __init__(self, streams: int, shape: StackShape, biases: Sequence[float]) -> None:
        inputs = streams * shape.width
        rows = streams * len(biases)
        self.eps = shape.eps
        # All streams have the same bias, so only this random start makes them differ.
        self.projection = declare((rows, inputs), Normal(inputs**-0.5), "filter", fan_in=inputs)
        self.scales = declare((len(biases),), 0.01, "scalar")
        self.bias = declare((rows,), tuple(bias for bias in biases for _ in range(streams)), "scalar")

    def __call__(self, streams: Streams) -> list[ByStream]:
        """Returns the sigmoids of each kind."""
        n = len(streams)
        # The vector z is never built: its product and its mean square are sums over the streams.
        parts = jnp.split(self.projection[...], n, axis=1)
        product = sum(score(part, stream) for part, stream in zip(parts, streams, strict=True))
        mean_square = sum(jnp.mean(jnp.square(widen(stream)), axis=-1) for stream in streams) / n
        dynamic = product * jax.lax.rsqrt(mean_square + self.eps)
        scale_by_row = jnp.repeat(self.scales[...], n)
        logits = scale_by_row[:, None, None] * dynamic + self.bias[...][:, None, None]
        return jnp.split(jax.nn.sigmoid(logits), self.scales.shape[0])


class IdentityHC(Scheme):
    """Several streams that never mix. Each token gates how much of each a sublayer reads, and how much it adds."""

    settings_class = HyperSettings

    def __init__(self, shape: StackShape, settings: HyperSettings) -> None:
        super().__init__(shape, settings)
        n = settings.streams
        # With these, a site starts by reading 1 / n of each stream and adding its whole output to each.
        read_bias = -math.log(n - 1)
        write_bias = 0.0
        self.norms = shape.norms(shape.sublayers + 1)
        self.gates = nnx.List(_Gates(n, shape, [read_bias, write_bias]) for _ in range(shape.sublayers))
        self.final_gates = _Gates(n, shape, [read_bias])

    def mixing_flops(self) -> float:
        """Counts each gate's projection, and one multiply-add per channel for applying it."""
        n = self.settings.streams
        gate_count = (2 * self.shape.sublayers + 1) * n
        return 2.0 * gate_count * (n + 1) * self.shape.width

    def start(self, embedding: Hidden) -> Streams:
        return (embedding,) * self.settings.streams

    def read(self, index: int, carry: Streams, sources: Sequence[Entry]) -> tuple[Hidden, ByStream]:
        """Returns the normed mixture of the streams, and as the memo the gates for `write`."""
        read_gates, write_gates = self.gates[index](carry)
        return self.norms[index](weighted_sum(read_gates, carry)), 2 * write_gates

    def write(self, index: int, carry: Streams, output: Hidden, memo: ByStream) -> Streams:
        gates = jnp.unstack(memo[..., None])
        return tuple((stream + gate * output).astype(stream.dtype) for stream, gate in zip(carry, gates, strict=True))

    def read_out(self, carry: Streams, sources: Sequence[Entry]) -> Hidden:
        """Returns the normed mixture of the streams."""
        (read_gates,) = self.final_gates(carry)
        return self.norms[self.shape.sublayers](weighted_sum(read_gates, carry))

    def report_state(self, carry: Streams) -> Sequence[Hidden]:
        return carry
