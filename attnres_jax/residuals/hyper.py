"""Hyper-connections: HC (arXiv 2409.19606), mHC (arXiv 2512.24880) and mHC-lite (arXiv 2601.05732).

The carry is n *streams*, hidden states X_i that all start as the embedding. Each token computes three kinds of
coefficients from them, and a sublayer f then does this:

    y    = f(Norm(sum_i pre_i X_i))
    X'_i = sum_j res_ij X_j + post_i y

The read-out is the normed sum of the streams. The three schemes differ only in how they compute the coefficients.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field

from attnres_jax.base.settings import Settings
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.depth_attention import EXACT, score, weighted_sum
from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape

SINKHORN_ROUNDS = 20
_OFF = -8.0  # The initial logit of every mixing but the identity.

type Streams = tuple[Hidden, ...]


class HyperSettings(Settings):
    """The settings of HC and mHC."""

    streams: Annotated[int, Field(ge=2, le=16)] = 4
    """The number of streams, from 2 to 16."""


class LiteSettings(Settings):
    """The settings of mHC-lite."""

    streams: Annotated[int, Field(ge=2, le=6)] = 4
    """The number of streams, from 2 to 6. The limit is low because the scheme mixes all their permutations."""


class Coefficients(NamedTuple):
    """How one sublayer reads and writes the streams, for each token."""

    pre: Float[Array, "n batch time"]
    """The share of each stream in the sublayer's input."""

    post: Float[Array, "n batch time"]
    """The share of the sublayer's output in each new stream."""

    res: Float[Array, "n n batch time"]
    """At `[i, j]`, the share of the old stream j in the new stream i."""


class _Generator(nnx.Module):
    """The parameters of one site's coefficients, each of which is scale * dynamic + bias.

    The scheme computes the dynamic part from the streams with `projection`, which starts at 0. The rows of that part
    and of the bias are n for pre, n for post, and the rest for res. Each of the three kinds has one scale.
    """

    def __init__(self, inputs: int, outputs: int, bias: Sequence[float]) -> None:
        self.projection = declare((outputs, inputs), 0.0, "filter", fan_in=inputs)
        self.scales = declare((3,), 0.01, "scalar")
        self.bias = declare((len(bias),), tuple(float(value) for value in bias), "scalar")

    def __call__(self, dynamic: Float[Array, "rows batch time"], n: int) -> list[Array]:
        """Returns the rows of pre, of post and of res."""
        kind_of_row = np.repeat([0, 1, 2], [n, n, len(dynamic) - 2 * n])
        scaled = self.scales[...][kind_of_row, None, None] * dynamic
        rows = scaled + self.bias[...][:, None, None]
        return jnp.split(rows, [n, 2 * n])


class _Streams(Scheme):
    """What the three schemes share. A subclass implements `generator` and `coefficients`."""

    settings_class: ClassVar[type[Settings]] = HyperSettings

    def __init__(self, shape: StackShape, settings: HyperSettings | LiteSettings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)
        self.generators = nnx.List(self.generator(index % settings.streams) for index in range(shape.sublayers))

    def generator(self, own_stream: int) -> _Generator:
        """Declares one site's parameters. The sites take turns at which stream they favour at first."""
        raise NotImplementedError

    def coefficients(self, index: int, carry: Streams) -> Coefficients:
        """Computes one site's coefficients from the streams that arrive there."""
        raise NotImplementedError

    def projection_products(self) -> int:
        """Returns the multiply-adds per token of one site's projection."""
        return math.prod(self.generators[0].projection.shape)

    def mixing_flops(self) -> float:
        """Counts each site's projection, and one multiply-add per channel for each of its coefficients."""
        n = self.settings.streams
        coefficient_count = n + n + n * n
        per_site = self.projection_products() + coefficient_count * self.shape.width
        return 2.0 * self.shape.sublayers * per_site

    def start(self, embedding: Hidden) -> Streams:
        return (embedding,) * self.settings.streams

    def read(self, index: int, carry: Streams, sources: Sequence[Entry]) -> tuple[Hidden, Coefficients]:
        """Returns the normed mixture of the streams, and as the memo all the site's coefficients."""
        coefficients = self.coefficients(index, carry)
        mix = weighted_sum(coefficients.pre, carry)
        return self.norms[index](mix), coefficients

    def write(self, index: int, carry: Streams, output: Hidden, memo: Coefficients) -> Streams:
        """Makes each new stream as one weighted sum of the old streams and the output."""
        terms = (*carry, output)
        weights_by_stream = jnp.concatenate([memo.res, memo.post[:, None]], axis=1)
        return tuple(weighted_sum(weights, terms) for weights in jnp.unstack(weights_by_stream))

    def read_out(self, carry: Streams, sources: Sequence[Entry]) -> Hidden:
        total = widen(carry[0])
        for stream in carry[1:]:
            total = total + widen(stream)
        return self.norms[self.shape.sublayers](total).astype(carry[0].dtype)

    def report_state(self, carry: Streams) -> Sequence[Hidden]:
        return carry


class HC(_Streams):
    """Unconstrained coefficients. Each is scale * tanh(Norm(X_j) theta) + bias, from the stream X_j that it scales.

    References:
        Zhu et al., "Hyper-Connections", arXiv 2409.19606.
    """

    def __init__(self, shape: StackShape, settings: HyperSettings) -> None:
        super().__init__(shape, settings)
        self.stream_norms = shape.norms(shape.sublayers)

    def generator(self, own_stream: int) -> _Generator:
        """Starts as PreNorm: a site reads its own stream, adds its output to all, and mixes none."""
        n = self.settings.streams
        pre = np.eye(n)[own_stream]
        post = np.ones(n)
        res = np.eye(n).ravel()
        # A stream gives its own pre, its own post, and its share in each of the n new streams.
        return _Generator(self.shape.width, n + 2, [*pre, *post, *res])

    def projection_products(self) -> int:
        """Counts the projection once for each stream."""
        return self.settings.streams * super().projection_products()

    def coefficients(self, index: int, carry: Streams) -> Coefficients:
        """Projects each normed stream on its own."""
        n = len(carry)
        generator = self.generators[index]
        norm = self.stream_norms[index]
        by_stream = [score(generator.projection[...], norm(widen(stream))) for stream in carry]
        dynamic = jnp.tanh(jnp.stack(by_stream, axis=1))  # [n + 2, n, batch, time]
        tokens = dynamic.shape[2:]
        pre, post, res = generator(dynamic.reshape(-1, *tokens), n)
        return Coefficients(pre, post, res.reshape(n, n, *tokens))


class MHC(_Streams):
    """Sigmoid gates for pre and post, and a res whose rows and columns add up to 1, by Sinkhorn's iteration.

    References:
        Xie et al., "mHC: Manifold-Constrained Hyper-Connections", arXiv 2512.24880.
    """

    def res_bias(self) -> list[float]:
        """Returns the initial logits of res, which put it near the identity."""
        off_diagonal = 1 - np.eye(self.settings.streams)
        return list(_OFF * off_diagonal.ravel())

    def res(self, logits: Float[Array, "res batch time"]) -> Float[Array, "n n batch time"]:
        """Turns logits into a doubly stochastic matrix, by normalising its columns and its rows in turn."""

        def normalize(log_matrix: Array, _: None) -> tuple[Array, None]:
            log_matrix = jax.nn.log_softmax(log_matrix, axis=0)
            log_matrix = jax.nn.log_softmax(log_matrix, axis=1)
            return log_matrix, None

        def sinkhorn(log_matrix: Array) -> Array:
            log_matrix, _ = jax.lax.scan(normalize, log_matrix, length=SINKHORN_ROUNDS)
            return jnp.exp(log_matrix)

        n = self.settings.streams
        # The backward pass repeats the rounds instead of keeping the matrix of each.
        return jax.checkpoint(sinkhorn)(logits.reshape(n, n, *logits.shape[1:]))

    def generator(self, own_stream: int) -> _Generator:
        """Starts with gates that favour the site's own stream, since equal gates would keep the streams equal."""
        n = self.settings.streams
        gate_bias = [1.0 if stream == own_stream else -1.0 for stream in range(n)]
        bias = [*gate_bias, *gate_bias, *self.res_bias()]
        return _Generator(n * self.shape.width, len(bias), bias)

    def coefficients(self, index: int, carry: Streams) -> Coefficients:
        """Projects the streams as one normed vector of n * width channels."""
        n = len(carry)
        generator = self.generators[index]
        # That vector is never built: its product and its mean square are sums over the streams.
        parts = jnp.split(generator.projection[...], n, axis=1)
        product = sum(score(part, stream) for part, stream in zip(parts, carry, strict=True))
        mean_square = sum(jnp.mean(jnp.square(widen(stream)), axis=-1) for stream in carry) / n
        dynamic = product * jax.lax.rsqrt(mean_square + self.shape.eps)
        pre, post, res = generator(dynamic, n)
        return Coefficients(jax.nn.sigmoid(pre), 2 * jax.nn.sigmoid(post), self.res(res))


class MHCLite(MHC):
    """mHC whose res is a softmax mixture of the permutation matrices, and therefore exactly doubly stochastic.

    References:
        "mHC-lite", arXiv 2601.05732.
    """

    settings_class = LiteSettings

    def res_bias(self) -> list[float]:
        """Returns a logit for each permutation, favouring the first, which is the identity."""
        other_permutations = math.factorial(self.settings.streams) - 1
        return [0.0] + [_OFF] * other_permutations

    def res(self, logits: Float[Array, "res batch time"]) -> Float[Array, "n n batch time"]:
        """Mixes the permutation matrices, with the softmax of `logits` as their shares."""
        n = self.settings.streams
        orders = list(itertools.permutations(range(n)))
        permutation_matrices = np.eye(n, dtype=logits.dtype)[orders]
        shares = jax.nn.softmax(logits, axis=0)
        return jnp.einsum("pij,p...->ij...", permutation_matrices, shares, precision=EXACT)
