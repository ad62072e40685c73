"""Softmax attention over depth (Kimi Team, "Attention Residuals", arXiv 2603.15031).

    score_i = query . (gain * v_i / rms(v_i))        mix = sum_i softmax(score)_i v_i

The fast form never stacks the sources and never makes a normalised copy. A source's inverse RMS is one
scalar per token, so `score` takes raw values, and it serves many queries in one product.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.base.errors import UserError
from attnres_jax.nn.norm import inverse_rms, widen

type Source = Float[Array, "*tokens d"]
type Weights = Float[Array, "sources *tokens"]

# A TPU would otherwise round float32 operands to bfloat16.
EXACT = jax.lax.Precision.HIGHEST


def depth_attention(
    query: Float[Array, " d"], sources: Sequence[Source], gain: Float[Array, " d"] | None = None, eps: float = 1e-6
) -> Source:
    """Mixes `sources` per token. Computes in float32 or wider and returns the sources' dtype.

    Args:
        query: The site's learned query. Zeros give the mean of the sources.
        sources: Arrays of one shape, `[..., d]`.
        gain: The gain of the keys' RMSNorm; None means ones.
        eps: The epsilon of that norm.
    """
    values = tuple(jnp.asarray(source) for source in sources)
    _check_shapes(query, values, gain)
    dtype = jnp.result_type(*values, float)
    values = tuple(value.astype(dtype) for value in values)
    folded = widen(jnp.asarray(query)) * (1.0 if gain is None else jnp.asarray(gain))
    scores = jnp.concatenate([score(folded[None], value) * inverse_rms(value, eps)[..., 0] for value in values])
    return weighted_sum(jax.nn.softmax(scores, axis=0), values)


def stacked_depth_attention(
    query: Float[Array, " d"], sources: Sequence[Source], gain: Float[Array, " d"] | None = None, eps: float = 1e-6
) -> Source:
    """The formula as it is written: the reference for tests and benchmarks."""
    values = widen(jnp.stack(sources))
    keys = values * inverse_rms(values, eps) * (1.0 if gain is None else gain)
    weights = jax.nn.softmax(jnp.einsum("d,n...d->n...", query, keys, precision=EXACT), axis=0)
    return jnp.einsum("n...,n...d->...d", weights, values, precision=EXACT).astype(sources[0].dtype)


def score(queries: Float[Array, "sites d"], source: Source) -> Float[Array, "sites *tokens"]:
    """The product of each query with the raw source. Fold the gain into the queries first."""
    return jnp.einsum("sd,...d->s...", queries, widen(source), precision=EXACT)


@jax.custom_vjp
def weighted_sum(weights: Weights, sources: tuple[Source, ...]) -> Source:
    """Its backward pass keeps the weights and the sources themselves, and no float32 copy of them."""
    terms = (weight[..., None] * source for weight, source in zip(jnp.unstack(weights), sources, strict=True))
    return functools.reduce(operator.add, terms).astype(sources[0].dtype)


def _forward(weights: Weights, sources: tuple[Source, ...]) -> tuple[Source, tuple[Weights, tuple[Source, ...]]]:
    return weighted_sum(weights, sources), (weights, sources)


def _backward(saved: tuple[Weights, tuple[Source, ...]], grad: Source) -> tuple[Weights, tuple[Source, ...]]:
    weights, sources = saved
    wide = grad.astype(weights.dtype)
    weight_grads = jnp.stack([jnp.sum(wide * source, axis=-1) for source in sources])
    return weight_grads, tuple((weight[..., None] * wide).astype(grad.dtype) for weight in jnp.unstack(weights))


weighted_sum.defvjp(_forward, _backward)


def _check_shapes(query: Array, sources: Sequence[Array], gain: Array | None) -> None:
    shapes = {source.shape for source in sources}
    if len(shapes) != 1:
        raise UserError(f"depth_attention needs one or more sources of one shape, got {sorted(shapes)}.")
    channels = sources[0].shape[-1:]
    for name, vector in (("query", query), ("gain", gain)):
        if vector is not None and jnp.shape(vector) != channels:
            raise UserError(f"depth_attention: {name} must have shape {channels}, got {jnp.shape(vector)}.")
