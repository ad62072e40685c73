"""The output head, which turns hidden states into logits, and the loss that is computed from them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from attnres_jax.base.arithmetic import ceil_div, round_up
from attnres_jax.nn.norm import true_to, wide_dtype
from attnres_jax.nn.params import Normal, declare

# The loss holds the logits of at most this many ids of the vocabulary at a time.
VOCAB_CHUNK = 8192
# Accelerators multiply matrices in tiles of this size, so a chunk is a whole number of them.
_TILE = 128

type Tokens = Int[Array | np.ndarray, "batch time"]
type PerToken = Float[Array, "batch time"]


class Head(nnx.Module):
    """A matrix with a row for each token of the vocabulary. It is not tied to the embedding."""

    def __init__(self, width: int, vocab_size: int) -> None:
        self.weight = declare((vocab_size, width), Normal(width**-0.5), "head", axes=("vocab", "width"))

    def __call__(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time vocab"]:
        """Returns the logits, in at least float32."""
        return _logits(x, self.weight[...])

    def cross_entropy(self, x: Float[Array, "batch time width"], targets: Tokens) -> PerToken:
        """Returns each target's negative log probability, in nats.

        That is the log-sum-exp of all logits minus the target's logit. Both can be put together from chunks of the
        vocabulary, so the logits of a large one are never held at once, forward or backward.
        """
        weight = self.weight[...]
        vocab_size, width = weight.shape

        def score(chunk: tuple[Int[Array, " vocab"], Float[Array, "vocab width"]]) -> tuple[PerToken, PerToken]:
            """Returns the log-sum-exp over a chunk's ids, and the target's logit, or 0 if it is not among them."""
            ids, rows = chunk
            is_real = ids < vocab_size  # The last chunk ends in padding.
            logits = jnp.where(is_real, _logits(x, rows), -jnp.inf)
            normalizer = jax.nn.logsumexp(logits, axis=-1)
            target_logit = jnp.sum(logits, axis=-1, where=ids == targets[..., None])
            return normalizer, target_logit

        chunks = ceil_div(vocab_size, VOCAB_CHUNK)
        if chunks == 1:
            normalizer, target_logit = score((jnp.arange(vocab_size), weight))
            return normalizer - target_logit

        chunk_size = round_up(ceil_div(vocab_size, chunks), _TILE)
        padded_size = chunks * chunk_size
        ids = jnp.arange(padded_size).reshape(chunks, chunk_size)
        rows = jnp.pad(weight, ((0, padded_size - vocab_size), (0, 0))).reshape(chunks, chunk_size, width)
        normalizers, target_logits = jax.lax.map(jax.checkpoint(score), (ids, rows))
        return jax.nn.logsumexp(normalizers, axis=0) - target_logits.sum(axis=0)


def _logits(x: Float[Array, "batch time width"], rows: Float[Array, "vocab width"]) -> Float[Array, "batch time vocab"]:
    with true_to(x.dtype):
        return jnp.einsum("...d,vd->...v", x, rows.astype(x.dtype), preferred_element_type=wide_dtype(x.dtype))
