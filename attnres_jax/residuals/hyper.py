"""Hyper-connections: HC (arXiv 2409.19606), mHC (arXiv 2512.24880) and mHC-lite (arXiv 2601.05732).

The carry is n streams. With per-token coefficients, a sublayer computes
y = f(Norm(sum_i pre_i X_i)) and X'_i = sum_j res_ij X_j + post_i y.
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
from attnres_jax.nn.norm import RMSNorm, widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.depth_attention import EXACT, score, weighted_sum
from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape

SINKHORN_ROUNDS = 20
_OFF = -8.0  # The initial logit of every mixing but the identity.

type Streams = tuple[Hidden, ...]


class HyperSettings(Settings):
    streams: Annotated[int, Field(ge=2, le=16)] = 4


class LiteSettings(Settings):
    streams: Annotated[int, Field(ge=2, le=6)] = 4  # It mixes all n! permutations.


class Coefficients(NamedTuple):
    pre: Float[Array, "n batch time"]
    post: Float[Array, "n batch time"]
    res: Float[Array, "n n batch time"]


class _Generator(nnx.Module):
    """The parameters of one site's coefficients: a projection, and a scale and bias for pre, post and res."""

    def __init__(self, inputs: int, outputs: int, bias: Sequence[float]) -> None:
        self.projection = declare((outputs, inputs), 0.0, "filter")
        self.scales = declare((3,), 0.01, "scalar")
        self.bias = declare((len(bias),), tuple(map(float, bias)), "scalar")

    def __call__(self, dynamic: Float[Array, "2n+res batch time"], n: int) -> list[Array]:
        kinds = np.minimum(np.arange(len(dynamic)) // n, 2)
        return jnp.split(self.scales[...][kinds, None, None] * dynamic + self.bias[...][:, None, None], [n, 2 * n])


class _Streams(Scheme):
    settings_class: ClassVar[type[Settings]] = HyperSettings

    def __init__(self, shape: StackShape, settings: HyperSettings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)
        self.generators = nnx.List(self.generator(index % settings.streams) for index in range(shape.sublayers))

    def generator(self, own_stream: int) -> _Generator:
        raise NotImplementedError

    def coefficients(self, index: int, carry: Streams) -> Coefficients:
        raise NotImplementedError

    def projection_products(self) -> int:
        return math.prod(self.generators[0].projection.shape)

    def mixing_flops(self) -> float:
        n = self.settings.streams
        return 2.0 * self.shape.sublayers * (self.projection_products() + (n + n * n + n) * self.shape.width)

    def start(self, embedding: Hidden) -> Streams:
        return (embedding,) * self.settings.streams

    def read(self, index: int, carry: Streams, sources: Sequence[Entry]) -> tuple[Hidden, Coefficients]:
        coefficients = self.coefficients(index, carry)
        return self.norms[index](weighted_sum(coefficients.pre, carry)), coefficients

    def write(self, index: int, carry: Streams, output: Hidden, memo: Coefficients) -> Streams:
        rows = jnp.concatenate([memo.res, memo.post[:, None]], axis=1)
        return tuple(weighted_sum(row, (*carry, output)) for row in jnp.unstack(rows))

    def read_out(self, carry: Streams, sources: Sequence[Entry]) -> Hidden:
        return self.norms[self.shape.sublayers](sum(map(widen, carry[1:]), widen(carry[0]))).astype(carry[0].dtype)


class HC(_Streams):
    """Unconstrained coefficients, a tanh(Norm(X_j) theta) + b, each from the stream that it scales."""

    def __init__(self, shape: StackShape, settings: HyperSettings) -> None:
        super().__init__(shape, settings)
        self.stream_norms = nnx.List(RMSNorm(shape.width, shape.eps) for _ in range(shape.sublayers))

    def generator(self, own_stream: int) -> _Generator:
        n = self.settings.streams
        return _Generator(self.shape.width, n + 2, [*np.eye(n)[own_stream], *np.ones(n), *np.eye(n).flat])

    def projection_products(self) -> int:
        return self.settings.streams * super().projection_products()

    def coefficients(self, index: int, carry: Streams) -> Coefficients:
        n, generator, norm = len(carry), self.generators[index], self.stream_norms[index]
        dynamic = jnp.stack([score(generator.projection[...], norm(widen(x))) for x in carry], axis=1)
        pre, post, res = generator(jnp.tanh(dynamic).reshape(-1, *dynamic.shape[2:]), n)
        return Coefficients(pre, post, res.reshape(n, n, *res.shape[1:]))


class MHC(_Streams):
    """Gated pre and post, and a doubly stochastic res from Sinkhorn's iteration."""

    def res_bias(self) -> list[float]:
        return list(_OFF * (1 - np.eye(self.settings.streams)).ravel())

    def res(self, logits: Float[Array, "res batch time"]) -> Float[Array, "n n batch time"]:
        def normalize(log_matrix: Array, _: None) -> tuple[Array, None]:
            return jax.nn.log_softmax(jax.nn.log_softmax(log_matrix, axis=0), axis=1), None

        def sinkhorn(log_matrix: Array) -> Array:
            return jnp.exp(jax.lax.scan(normalize, log_matrix, length=SINKHORN_ROUNDS)[0])

        n = self.settings.streams
        return jax.checkpoint(sinkhorn)(logits.reshape(n, n, *logits.shape[1:]))

    def generator(self, own_stream: int) -> _Generator:
        n = self.settings.streams
        # Equal biases would keep the streams equal for ever.
        gate = 2 * np.eye(n)[own_stream] - 1
        bias = [*gate, *gate, *self.res_bias()]
        return _Generator(n * self.shape.width, len(bias), bias)

    def coefficients(self, index: int, carry: Streams) -> Coefficients:
        n, generator = len(carry), self.generators[index]
        # The flattened streams are never built: their product and their mean square are sums over streams.
        parts = jnp.split(generator.projection[...], n, axis=1)
        product = sum(score(part, stream) for part, stream in zip(parts, carry, strict=True))
        mean_square = sum(jnp.mean(jnp.square(widen(stream)), axis=-1) for stream in carry) / n
        pre, post, res = generator(product * jax.lax.rsqrt(mean_square + self.shape.eps), n)
        return Coefficients(jax.nn.sigmoid(pre), 2 * jax.nn.sigmoid(post), self.res(res))


class MHCLite(MHC):
    """Its res is a softmax mixture of the permutation matrices, and so exactly doubly stochastic."""

    settings_class = LiteSettings

    def res_bias(self) -> list[float]:
        return [0.0] + [_OFF] * (math.factorial(self.settings.streams) - 1)

    def res(self, logits: Float[Array, "res batch time"]) -> Float[Array, "n n batch time"]:
        n = self.settings.streams
        permutations = np.eye(n, dtype=logits.dtype)[list(itertools.permutations(range(n)))]
        return jnp.einsum("pij,p...->ij...", permutations, jax.nn.softmax(logits, axis=0), precision=EXACT)
