"""Causal softmax attention over whole sequences, with what it costs and how its logits are kept small."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attnres_jax.layers.kernels import flash
from attnres_jax.layers.kernels.visibility import Documents, is_within_reach
from attnres_jax.layers.multihead import Keys, Mixed, PerHead, Queries, Values
from attnres_jax.nn import kernels
from attnres_jax.nn.norm import wide_dtype
from attnres_jax.nn.sharding import is_partitioned, per_device, platform

# Where there is no kernel, the logits of at most this many queries are held at a time.
QUERY_BLOCK = 1024


class Problem(NamedTuple):
    """What decides whether a kernel can serve an attention sublayer."""

    time: int
    heads_per_group: int
    key_size: int
    value_size: int
    dtype: str
    window: int | None = None
    has_documents: bool = False


def causal_attention(
    query: Queries,
    key: Keys,
    value: Values,
    documents: Documents | None = None,
    window: int | None = None,
    logit_limit: float | None = None,
) -> tuple[Mixed, PerHead]:
    """Computes softmax(q k / sqrt(key size)) v, where each position sees itself and those before it.

    Args:
        query: q.
        key: k.
        value: v.
        documents: If given, a position sees only its own document.
        window: If given, it sees only this many positions, with its own.
        logit_limit: That of QK-Clip, if the run uses it.

    Returns:
        The mixed values, and each head's largest logit over the batch. A kernel tells that only above `logit_limit`,
        and otherwise gives the limit.
    """
    _, time, heads, size = query.shape
    window = None if window is None or window >= time else window
    has_documents = documents is not None
    problem = Problem(time, heads // key.shape[2], size, value.shape[-1], query.dtype.name, window, has_documents)
    form = choose(platform(), problem).name
    floor = math.inf if logit_limit is None else logit_limit
    query = query * size**-0.5
    with jax.named_scope("scores"):
        if form == "plain":
            return _attend_in_blocks(query, key, value, documents, window)
        layout = ("batch", None, "heads")
        on_device = functools.partial(_by_kernel, form, window, floor)
        attend = per_device(
            on_device, inputs=[layout, layout, layout, ("batch",)], outputs=[layout, ("batch", "heads")]
        )
        mixed, largest_by_device = attend(query, key, value, documents)
        return mixed, largest_by_device.max(axis=0)


def choose(platform_name: str, problem: Problem) -> kernels.Choice:
    """Decides whether a platform's kernel serves a problem."""
    if platform_name not in ("tpu", "gpu"):
        return kernels.Choice("plain")
    if problem.time % flash.LENGTH_MULTIPLE != 0:
        return kernels.Choice("plain", f"data.context is no multiple of {flash.LENGTH_MULTIPLE}")
    if platform_name == "gpu" and problem.dtype != "bfloat16":
        return kernels.Choice("plain", "cuDNN needs model.dtype: bfloat16")
    if platform_name == "gpu" and any(size % 8 or size > 256 for size in (problem.key_size, problem.value_size)):
        return kernels.Choice("plain", "cuDNN needs heads whose size is a multiple of 8, up to 256")
    form = "splash" if platform_name == "tpu" else "cudnn"
    return kernels.choose(form, "plain", platform_name, pair, form, problem)


def pair(form: str, problem: Problem) -> kernels.Pair:
    """Returns a kernel beside the plain form, on a sequence that is short enough for that."""
    time = min(problem.time, QUERY_BLOCK)
    window = problem.window and min(problem.window, time // 2)
    groups = (2, time, 2)
    heads = (2, time, 2 * problem.heads_per_group)
    shapes = [(*heads, problem.key_size), (*groups, problem.key_size), (*groups, problem.value_size)]
    query, key, value = kernels.random_arrays(*shapes)
    documents = jnp.asarray(np.arange(time) // [[50], [300]]) if problem.has_documents else None

    def joined(mixed: Mixed, largest: PerHead) -> Array:
        return jnp.concatenate([mixed.ravel(), largest.ravel()])

    def fast(query: Queries, key: Keys, value: Values) -> Array:
        return joined(*_by_kernel(form, window, 0.0, query, key, value, documents))

    def plain(query: Queries, key: Keys, value: Values) -> Array:
        return joined(*_attend_in_blocks(query, key, value, documents, window))

    return kernels.Pair(fast, plain, (query * problem.key_size**-0.5, key, value), problem.dtype)


def causal_score_flops(heads: int, key_size: int, value_size: int, context: int, window: int | None = None) -> float:
    """Returns the forward FLOPs per token of `causal_attention`, without the part that is out of a query's reach."""
    reach = min(window or context, context)
    mean_positions_seen = reach - reach * (reach - 1) / (2 * context)
    return 2.0 * heads * (key_size + value_size) * mean_positions_seen


def held_scores(problem: Problem) -> float:
    """Estimates the numbers that one query of one head keeps for the backward pass. A kernel keeps none."""
    if problem.dtype == "bfloat16" and problem.time % flash.LENGTH_MULTIPLE == 0:
        return 0.0
    return 2 * min(problem.time, QUERY_BLOCK) * 4 / jnp.dtype(problem.dtype).itemsize


def clip_factor(largest_logit: PerHead, max_logit: float) -> PerHead:
    """Returns the factor of QK-Clip (Kimi K2) that brings each head's logits down to `max_logit`, or 1 if they are."""
    return max_logit / jnp.maximum(largest_logit, max_logit)


def _by_kernel(
    form: str, window: int | None, floor: float, query: Queries, key: Keys, value: Values, documents: Documents | None
) -> tuple[Mixed, Float[Array, "1 heads"]]:
    mixed, log_totals = flash.KERNELS[form](query, key, value, documents, window)
    if floor == math.inf:
        return mixed, jnp.full((1, query.shape[2]), floor, log_totals.dtype)
    largest = flash.largest_logits(query, key, documents, window, log_totals, floor)
    # Left until the optimizer needs it, the search would keep the queries and keys of all layers in memory.
    return jax.lax.optimization_barrier((mixed, largest[None]))


def _attend_in_blocks(
    query: Queries, key: Keys, value: Values, documents: Documents | None, window: int | None
) -> tuple[Mixed, PerHead]:
    """Each block of queries is recomputed in the backward pass, so memory grows linearly with the length."""
    batch, time, heads, size = query.shape
    groups = key.shape[2]
    query = query.reshape(batch, time, groups, heads // groups, size)

    def attend(queries: slice, keys: slice, query: Array, key: Keys, value: Values) -> tuple[Array, PerHead]:
        places = jnp.arange(time)
        is_visible = is_within_reach(places[queries], places[keys, None], window)[None]
        if documents is not None:
            is_visible &= documents[:, None, queries] == documents[:, keys, None]
        return _attend(query[:, queries], key[:, keys], value[:, keys], is_visible)

    mixed_by_block = []
    largest_by_block = []
    for start in range(0, time, QUERY_BLOCK):
        end = min(start + QUERY_BLOCK, time)
        first_key = 0 if window is None else max(start - window + 1, 0)
        attend_block = functools.partial(attend, slice(start, end), slice(first_key, end))
        mixed, largest = (attend_block if time <= QUERY_BLOCK else jax.checkpoint(attend_block))(query, key, value)
        mixed_by_block.append(mixed)
        largest_by_block.append(largest)

    mixed = jnp.concatenate(mixed_by_block, axis=1).reshape(batch, time, heads, -1)
    return mixed, jnp.stack(largest_by_block).max(axis=0)


def _attend(
    query: Float[Array, "batch block groups per_group key_size"],
    key: Keys,
    value: Values,
    is_visible: Bool[Array, "#batch time block"],
) -> tuple[Float[Array, "batch block groups per_group value_size"], PerHead]:
    """Attends with one block of queries."""
    batch, block, groups, per_group, key_size = query.shape
    wide = wide_dtype(query.dtype)

    # Axes: b batch, g group, q a query of any head in the group, s key, k key channel, v value channel.
    # The tokens come last, so that a CPU takes the softmax of many queries with one vector instruction.
    query = _written_out(query.transpose(0, 2, 4, 3, 1).reshape(batch, groups, key_size, per_group * block))
    key = _written_out(key.transpose(0, 2, 3, 1))
    value = _written_out(value.transpose(0, 2, 3, 1))

    logits = jnp.einsum("bgks,bgkq->bgsq", key, query, preferred_element_type=wide)
    logits = jnp.where(jnp.tile(is_visible, per_group)[:, None], logits, -jnp.inf)

    # The softmax is spelled out, so that its maxima also give the largest logit.
    largest = jax.lax.stop_gradient(logits.max(axis=2, keepdims=True))
    weights = jnp.exp(logits - largest)
    mixed = jnp.einsum("bgvs,bgsq->bgvq", value, weights.astype(value.dtype), preferred_element_type=wide)
    mixed = _written_out((mixed / weights.sum(axis=2, keepdims=True)).astype(value.dtype))

    mixed = mixed.reshape(batch, groups, -1, per_group, block).transpose(0, 4, 1, 3, 2)
    largest_by_head = largest.reshape(batch, groups * per_group, block).max(axis=(0, 2))
    return mixed, largest_by_head


def _written_out(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """On a CPU, XLA would fuse a transpose with its neighbours into a loop that handles one number at a time."""
    return jax.lax.optimization_barrier(x) if platform() == "cpu" and not is_partitioned() else x
