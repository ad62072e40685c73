"""The output head, which turns hidden states into logits, and the loss that is computed from them.

The logits of a large vocabulary would be the largest array of a step, so they are made for a chunk of tokens at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.nn.linear import mixed_matmul
from attnres_jax.nn.norm import wide_dtype
from attnres_jax.nn.sharding import batch_splits, platform

# A chunk has as many tokens as give this many logits on a device, but enough of them to keep its matmuls busy.
_LOGITS_PER_CHUNK = 2**27
_FEWEST_TOKENS_PER_CHUNK = 2048

type Hidden = Float[Array, "batch time width"]
type Tokens = Int[Array | np.ndarray, "batch time"]
type PerToken = Float[Array, "batch time"]
type Logits = Float[Array, "batch time vocab"]
type Table = Float[Array, "vocab width"]


class Head(nnx.Module):
    """A matrix with a row for each token of the vocabulary. `weight` is its declaration, or the array itself."""

    def __init__(self, weight: Any) -> None:
        self.weight = weight

    def __call__(self, x: Hidden) -> Logits:
        """Returns the logits, in at least float32."""
        return mixed_matmul(x, self.weight[...].T, wide_dtype(x.dtype))

    def cross_entropy(self, x: Hidden, targets: Tokens) -> PerToken:
        """Returns each target's negative log probability, in nats."""

        def of_chunk(chunk: tuple[Hidden, Tokens]) -> PerToken:
            x, targets = chunk
            logits = self(x)
            # A mask fuses with its neighbours, where the gradient of an index would be as large as the logits.
            is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
            normalizer = _log_sum_exp_in_one_pass(logits) if platform() == "gpu" else jax.nn.logsumexp(logits, axis=-1)
            return normalizer - jnp.sum(logits * is_target, axis=-1)

        chunks = _chunk_count(x, self.weight[...])
        if chunks == 1:
            return of_chunk((x, targets))
        return _join(jax.lax.map(jax.checkpoint(of_chunk), _cut((x, targets), chunks)), time=x.shape[1])

    def training_loss(self, x: Hidden, targets: Tokens, shares: PerToken) -> Float[Array, ""]:
        """Returns the sum of `shares` times `cross_entropy`. Its gradient does not make the logits a second time."""
        table = self.weight[...]
        loss = _weighted_loss if _chunk_count(x, table) == 1 else _weighted_loss_in_chunks
        return loss(x, table, targets, shares)


def tokens_per_chunk(vocab_size: int) -> int:
    """Returns for how many tokens one device holds the logits at a time."""
    return max(_LOGITS_PER_CHUNK // vocab_size, _FEWEST_TOKENS_PER_CHUNK)


def _weighted_loss(x: Hidden, table: Table, targets: Tokens, shares: PerToken) -> Float[Array, ""]:
    return jnp.sum(shares * Head(table).cross_entropy(x, targets))


@jax.custom_vjp
def _weighted_loss_in_chunks(x: Hidden, table: Table, targets: Tokens, shares: PerToken) -> Float[Array, ""]:
    loss, _ = _loss_and_gradients(x, table, targets, shares)
    return loss


def _loss_and_gradients(x: Hidden, table: Table, targets: Tokens, shares: PerToken) -> tuple[Array, Any]:
    """The loss is the last thing in the forward pass, so a chunk's gradients can be taken while its logits exist."""
    wide = wide_dtype(table.dtype)
    rounded = table.astype(x.dtype)  # Once, and not for each chunk.
    with_gradients: Callable[..., Any] = jax.value_and_grad(_weighted_loss, argnums=(0, 1))

    def add_chunk(table_grad: Table, chunk: tuple[Array, ...]) -> tuple[Table, Any]:
        x, targets, shares = chunk
        loss, (x_grad, own_table_grad) = with_gradients(x, rounded.astype(wide), targets, shares)
        return table_grad + own_table_grad, (loss, x_grad)

    chunks = _cut((x, targets, shares), _chunk_count(x, table))
    table_grad, (losses, x_grads) = jax.lax.scan(add_chunk, jnp.zeros_like(table, wide), chunks)
    return losses.sum(), (_join(x_grads, time=x.shape[1]), table_grad.astype(table.dtype))


def _scale_gradients(gradients: tuple[Hidden, Table], factor: Float[Array, ""]) -> tuple[Array | None, ...]:
    return *((factor * gradient).astype(gradient.dtype) for gradient in gradients), None, None


_weighted_loss_in_chunks.defvjp(_loss_and_gradients, _scale_gradients)


@jax.custom_jvp
def _log_sum_exp_in_one_pass(logits: Logits) -> PerToken:
    """A GPU would read the logits twice, for the maximum and then for the sum. This keeps both as it goes."""

    def merge(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        largest = jnp.maximum(one[0], other[0])
        return largest, one[1] * jnp.exp(one[0] - largest) + other[1] * jnp.exp(other[0] - largest)

    nothing = (jnp.finfo(logits.dtype).min, logits.dtype.type(0))
    largest, total = jax.lax.reduce((logits, jnp.ones_like(logits)), nothing, merge, (logits.ndim - 1,))
    return largest + jnp.log(total)


@_log_sum_exp_in_one_pass.defjvp
def _log_sum_exp_in_one_pass_jvp(primals: tuple[Logits], tangents: tuple[Logits]) -> tuple[PerToken, PerToken]:
    result = _log_sum_exp_in_one_pass(*primals)
    return result, jnp.sum(jnp.exp(primals[0] - result[..., None]) * tangents[0], axis=-1)


def _chunk_count(x: Hidden, table: Table) -> int:
    batch, time, _ = x.shape
    rows_per_device = ceil_div(batch, batch_splits())
    return ceil_div(time, max(tokens_per_chunk(len(table)) // rows_per_device, 1))


def _cut(arrays: tuple[Any, ...], chunks: int) -> tuple[Array, ...]:
    """A chunk takes every n-th position of every row, so that it stays spread over all devices. Padding is zero."""

    def cut(array: Array) -> Array:
        batch, time, *rest = array.shape
        padded = jnp.pad(array, [(0, 0), (0, -time % chunks)] + [(0, 0)] * len(rest))
        return jnp.moveaxis(padded.reshape(batch, -1, chunks, *rest), 2, 0)

    return tuple(map(cut, arrays))


def _join(by_chunk: Float[Array, "chunks batch part *rest"], time: int) -> Float[Array, "batch time *rest"]:
    _, batch, _, *rest = by_chunk.shape
    return jnp.moveaxis(by_chunk, 0, 2).reshape(batch, -1, *rest)[:, :time]
