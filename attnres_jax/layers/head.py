"""The output head and the loss."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnres_jax.nn.params import Normal, declare

VOCAB_CHUNK = 8192

type PerToken = Float[Array, "batch time"]


class Head(nnx.Module):
    def __init__(self, width: int, vocab_size: int) -> None:
        self.weight = declare((vocab_size, width), Normal(width**-0.5), "head", axes=("vocab", "width"))

    def __call__(self, x: Float[Array, "batch time d"]) -> Float[Array, "batch time vocab"]:
        return _logits(x, self.weight[...])

    def cross_entropy(self, x: Float[Array, "batch time d"], targets: Int[Array, "batch time"]) -> PerToken:
        """Holds the logits of at most `VOCAB_CHUNK` words at a time, forward and backward."""
        weight = self.weight[...]
        vocab_size = len(weight)

        def chunk(words: Int[Array, " chunk"], rows: Float[Array, "chunk d"]) -> tuple[PerToken, PerToken]:
            logits = jnp.where(words < vocab_size, _logits(x, rows), -jnp.inf)
            return jax.nn.logsumexp(logits, axis=-1), jnp.sum(logits, -1, where=words == targets[..., None])

        chunks = -(-vocab_size // VOCAB_CHUNK)
        if chunks == 1:
            normalizer, target = chunk(jnp.arange(vocab_size), weight)
            return normalizer - target
        size = -(-vocab_size // (128 * chunks)) * 128  # Whole tiles on accelerators.
        words = jnp.arange(chunks * size).reshape(chunks, size)
        rows = jnp.pad(weight, ((0, words.size - vocab_size), (0, 0))).reshape(chunks, size, -1)
        normalizers, target = jax.lax.map(jax.checkpoint(lambda part: chunk(*part)), (words, rows))
        return jax.nn.logsumexp(normalizers, axis=0) - target.sum(axis=0)


def _logits(x: Float[Array, "... d"], rows: Float[Array, "vocab d"]) -> Float[Array, "... vocab"]:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return jnp.einsum("...d,vd->...v", x, rows.astype(x.dtype), preferred_element_type=wide)
