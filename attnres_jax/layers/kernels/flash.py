"""Causal attention through the accelerators' own kernels: Splash on TPU, and cuDNN on GPU.

All functions here take one device's arrays, with queries that are already divided by the root of the key size.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.layers.kernels.visibility import Documents, is_within_reach
from attnres_jax.layers.multihead import Keys, Mixed, PerHead, Queries, Values
from attnres_jax.nn.sharding import platform

# A kernel is used only for sequences whose length is a multiple of this.
LENGTH_MULTIPLE = 128
_LARGEST_SPLASH_BLOCK = 512

# For each query, the log of the sum of the exponentials of its logits. It has no gradient.
type LogTotals = Float[Array, "batch heads time"]


def splash(
    query: Queries, key: Keys, value: Values, documents: Documents | None, window: int | None
) -> tuple[Mixed, LogTotals]:
    """Runs the Splash kernel. Anywhere but on a TPU it is interpreted, which serves tests."""
    from jax.experimental.pallas.ops.tpu import splash_attention  # Slow to import.

    batch, time, heads, _ = query.shape
    block = math.gcd(time, _LARGEST_SPLASH_BLOCK)
    block_sizes = splash_attention.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=block,
        block_q_dq=block,
        block_kv_dq=block,
    )
    mask: Any = splash_attention.CausalMask((time, time))
    if window is not None:
        mask = splash_attention.LocalMask((time, time), window_size=(window - 1, 0), offset=0)
    is_interpreted = platform() != "tpu"

    def attend(documents: Documents | None, *inputs: Array) -> Array:
        kernel = splash_attention.make_splash_mha_single_device(
            splash_attention.MultiHeadMask([mask] * heads), block_sizes=block_sizes, interpret=is_interpreted
        )
        segments = None if documents is None else splash_attention.SegmentIds(documents, documents)
        return jax.vmap(kernel)(*inputs, segments)

    def forward(documents: Documents | None, *inputs: Array) -> tuple[tuple[Array, LogTotals], Any]:
        # A Splash that returns its log totals has no gradient, so they are taken from what it keeps for that.
        mixed, pull_back = jax.vjp(lambda *inputs: attend(documents, *inputs), *inputs)
        kept = [array for array in jax.tree.leaves(pull_back) if jnp.issubdtype(array.dtype, jnp.floating)]
        [log_totals] = [array for array in kept if array.shape == (batch, heads, time)]
        return (mixed, log_totals), pull_back

    with_log_totals = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    with_log_totals.defvjp(forward, lambda pull_back, grads: (None, *pull_back(grads[0])))
    # The kernel takes the heads before the time axis.
    mixed, log_totals = with_log_totals(documents, query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2))
    return mixed.swapaxes(1, 2), log_totals


def cudnn(
    query: Queries, key: Keys, value: Values, documents: Documents | None, window: int | None
) -> tuple[Mixed, LogTotals]:
    """Runs cuDNN's kernel."""
    # The public `jax.nn.dot_product_attention` refuses MLA's smaller values, and rounds the log totals to bfloat16.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    same_document = None if documents is None else documents[:, None, :, None] == documents[:, None, None, :]
    return dot_product_attention(
        query,
        key,
        value,
        mask=same_document,
        mask_type=MaskType.CAUSAL,
        sliding_window_length=window,
        return_residual=True,
    )


KERNELS = {"splash": splash, "cudnn": cudnn}


def largest_logits(
    query: Queries, key: Keys, documents: Documents | None, window: int | None, log_totals: LogTotals, floor: float
) -> PerHead:
    """Returns each head's largest logit, or `floor` if that is more.

    No logit exceeds its query's log total. So only a block of queries whose bound is above the largest logit so far
    has its logits made again, the most promising first. While all logits are well below `floor`, none has.
    """
    query, key, log_totals = jax.lax.stop_gradient((query, key, log_totals))
    batch, time, heads, _ = query.shape
    heads_per_group = heads // key.shape[2]
    block = LENGTH_MULTIPLE

    def is_open(search: tuple[Array, PerHead]) -> Array:
        bounds, largest = search
        return jnp.any(bounds > largest[:, None])

    def examine_one(search: tuple[Array, PerHead]) -> tuple[Array, PerHead]:
        bounds, largest = search
        row, head, number = jnp.unravel_index(jnp.argmax(bounds - largest[:, None]), bounds.shape)
        places = number * block + jnp.arange(block)
        keys = key[row, :, head // heads_per_group]
        logits = jnp.matmul(query[row, places, head], keys.T, preferred_element_type=largest.dtype)
        is_visible = is_within_reach(places[:, None], jnp.arange(time), window)
        if documents is not None:
            is_visible &= documents[row, places][:, None] == documents[row]
        found = jnp.max(logits, where=is_visible, initial=largest[head])
        return bounds.at[row, head, number].set(-jnp.inf), largest.at[head].set(found)

    bounds = log_totals.reshape(batch, heads, -1, block).max(axis=-1)
    _, largest = jax.lax.while_loop(is_open, examine_one, (bounds, jnp.full(heads, floor, log_totals.dtype)))
    return largest
