"""Gated Residual (Qwen Team, arXiv 2608.30320, equations 30 to 34).

The carry is n streams R_i, which all start as the embedding. Each site norms them one by one into Z_i, and with z the
vector of all those channels it does this:

    G    = sigmoid(silu(z D / n) U)        a gate for each stream and channel, through a narrow bottleneck
    y    = f(mean_i(G_i * Z_i))            There is no further norm.
    R_i += 2 * sigmoid(z W / n)_i * y

The read-out is one more such read.
"""

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field

from attnres_jax.base.settings import Count, Settings
from attnres_jax.nn.fusion import unfused
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Normal, declare
from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape

type Streams = tuple[Hidden, ...]
type WriteGates = Float[Array, "batch time streams"]


class GatedResidualSettings(Settings):
    """The settings of Gated Residual."""

    streams: Annotated[int, Field(ge=1, le=16)] = 4
    """The number of streams, from 1 to 16."""

    rank_divisor: Count = 8
    """The rank of the read gates' bottleneck is the width divided by this, rounded down, and at least 1."""


class _Reader(nnx.Module):
    """The norms and the read gates of one site."""

    def __init__(self, shape: StackShape, streams: int, rank: int) -> None:
        self.norms = shape.norms(streams)
        self.down = _declare_map((streams, shape.width, rank), fan_in=streams * shape.width, width_axis=1)
        self.up = _declare_map((streams, rank, shape.width), fan_in=rank, width_axis=2)

    def __call__(self, streams: Streams) -> tuple[Hidden, Streams]:
        """Returns the mean of the gated streams, and the normed streams."""
        dtype = streams[0].dtype
        normed = tuple(norm(stream) for norm, stream in zip(self.norms, streams, strict=True))
        bottleneck = jax.nn.silu(_project(normed, self.down[...])).astype(dtype)
        gates = [jax.nn.sigmoid(unfused(bottleneck @ up)) for up in jnp.unstack(self.up[...].astype(dtype))]
        total = jnp.asarray(sum(widen(gate) * stream for gate, stream in zip(gates, normed, strict=True)))
        return (total / len(streams)).astype(dtype), normed


class GatedResidual(Scheme):
    """Several streams that never mix, read through a gate for each channel and written through one for each stream.

    References:
        Qwen Team, arXiv 2608.30320, equations 30 to 34.
    """

    settings_class = GatedResidualSettings

    def __init__(self, shape: StackShape, settings: GatedResidualSettings) -> None:
        super().__init__(shape, settings)
        n = settings.streams
        self.rank = max(shape.width // settings.rank_divisor, 1)
        self.readers = nnx.List(_Reader(shape, n, self.rank) for _ in range(shape.sublayers + 1))
        self.writers = nnx.List(
            _declare_map((n, shape.width, n), fan_in=n * shape.width, width_axis=1) for _ in range(shape.sublayers)
        )

    def mixing_flops(self) -> float:
        """Counts the matrices, and one multiply-add per channel for each stream's gates and for the mean."""
        n = self.settings.streams
        channels = n * self.shape.width
        per_read = channels * (2 * self.rank + 1) + self.shape.width
        per_write = channels * (n + 1)
        return 2.0 * ((self.shape.sublayers + 1) * per_read + self.shape.sublayers * per_write)

    def start(self, embedding: Hidden) -> Streams:
        return (embedding,) * self.settings.streams

    def read(self, index: int, carry: Streams, sources: Sequence[Entry]) -> tuple[Hidden, WriteGates]:
        """Returns the mean of the gated streams, and as the memo the gates for `write`."""
        mix, normed = self.readers[index](carry)
        write_gates = 2 * jax.nn.sigmoid(_project(normed, self.writers[index][...]))
        return mix, write_gates

    def write(self, index: int, carry: Streams, output: Hidden, memo: WriteGates) -> Streams:
        gates = jnp.split(memo, len(carry), axis=-1)
        return tuple((stream + gate * output).astype(stream.dtype) for stream, gate in zip(carry, gates, strict=True))

    def read_out(self, carry: Streams, sources: Sequence[Entry]) -> Hidden:
        """Returns the mean of the gated streams."""
        mix, _ = self.readers[self.shape.sublayers](carry)
        return mix

    def report_state(self, carry: Streams) -> Sequence[Hidden]:
        return carry


def _declare_map(shape: tuple[int, int, int], fan_in: int, width_axis: int) -> nnx.Param:
    """Declares a matrix, as one part for each stream, that starts as the backbone's do.

    Its role is not "matrix", because the authors keep these narrow maps on AdamW when the backbone has Muon.
    """
    axes = tuple("width" if axis == width_axis else None for axis in range(len(shape)))
    return declare(shape, Normal(fan_in**-0.5), "filter", axes=axes, fan_in=fan_in)


def _project(normed: Streams, matrices: Float[Array, "streams width outputs"]) -> Float[Array, "batch time outputs"]:
    """Returns z M / n in at least float32. The vector z is never built, as its product is a sum over the streams."""
    by_stream = jnp.unstack(matrices.astype(normed[0].dtype))
    total = jnp.asarray(sum(widen(stream @ matrix) for stream, matrix in zip(normed, by_stream, strict=True)))
    return total / len(normed)
