"""Softmax attention over depth (Kimi Team, "Attention Residuals", arXiv 2603.15031).

For each token, a site with the learned `query` and `gain` mixes its sources v_i like this:

    key_i    = gain * v_i / sqrt(mean(v_i^2) + eps)
    score_i  = query . key_i                             There is no factor 1 / sqrt(d).
    weight_i = exp(score_i) / sum_j exp(score_j)
    mix      = sum_i weight_i * v_i                      The values are not normalised.

`stacked_depth_attention` is that formula line by line. The faster forms never stack the sources and never make the
keys. They rest on score_i = ((query * gain) . v_i) / rms(v_i), where the RMS is one scalar per token:

- `depth_attention` is the public operator, for one site.
- attnres.py builds the scheme from the same three parts: `score`, `depth_softmax` and `weighted_sum`.
- two_phase/formulas.py takes the softmax in two steps. Plain AttnRes trains with it on CPUs and TPUs.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from attnres_jax.base.errors import UserError
from attnres_jax.nn.norm import inverse_rms, widen

type Source = Float[Array, "*tokens d"]
type Weights = Float[Array, "sources *tokens"]

# A TPU would otherwise round float32 operands to bfloat16.
EXACT = jax.lax.Precision.HIGHEST


def stacked_depth_attention(
    query: Float[ArrayLike, " d"],
    sources: Sequence[Float[ArrayLike, "*tokens d"]],
    gain: Float[ArrayLike, " d"] | None = None,
    eps: float = 1e-6,
) -> Source:
    """Computes the formula as it is written. Tests and benchmarks use it as the reference for `depth_attention`."""
    stacked = jnp.stack(sources)
    values = widen(stacked)
    keys = values * inverse_rms(values, eps) * (1.0 if gain is None else gain)
    scores = jnp.einsum("d,n...d->n...", query, keys, precision=EXACT)
    weights = depth_softmax(scores)
    mix = jnp.einsum("n...,n...d->...d", weights, values, precision=EXACT)
    return mix.astype(jnp.result_type(sources[0]))


def depth_attention(
    query: Real[ArrayLike, " d"],
    sources: Sequence[Real[ArrayLike, "*tokens d"]],
    gain: Real[ArrayLike, " d"] | None = None,
    eps: float = 1e-6,
) -> Source:
    """Mixes `sources` for each token, with softmax weights from the product of `query` with each normalised source.

    It computes in float32 or wider. It works under `jit` and `grad`, but not under forward-mode differentiation.

    Args:
        query: The site's learned query. Zeros give the mean of the sources.
        sources: One or more arrays of the same shape, `[..., d]`.
        gain: The gain of the RMSNorm that turns a source into a key. None means ones.
        eps: What that norm adds to the mean square.

    Returns:
        The weighted sum of the raw sources, with their shape and floating-point dtype. It is not normalised.

    Raises:
        UserError: There are no sources, or the shapes do not agree.

    Examples:
        A query of zeros gives the mean, and one that points at a source picks it out.

        >>> import numpy as np
        >>> from attnres_jax import depth_attention
        >>> sources = [np.array([2.0, 0.0]), np.array([0.0, 4.0])]
        >>> print(depth_attention(np.zeros(2), sources))
        [1. 2.]
        >>> print(depth_attention(np.array([10.0, 0.0]), sources).round(2))
        [2. 0.]

    References:
        Kimi Team, "Attention Residuals", arXiv 2603.15031.
    """
    arrays = [jnp.asarray(source) for source in sources]
    _check_shapes(query, arrays, gain)
    dtype = jnp.result_type(*arrays, float)
    values = tuple(array.astype(dtype) for array in arrays)

    folded_query = widen(jnp.asarray(query)) * (1.0 if gain is None else jnp.asarray(gain))
    scores = [score(folded_query[None], value) * inverse_rms(value, eps)[..., 0] for value in values]
    weights = depth_softmax(jnp.concatenate(scores))
    return weighted_sum(weights, values)


def score(queries: Float[Array, "sites d"], source: Source) -> Float[Array, "sites *tokens"]:
    """Returns the product of each query with the raw source.

    The caller folds the gain into the queries beforehand, and divides by the source's RMS afterwards.
    """
    return jnp.einsum("sd,...d->s...", queries, widen(source), precision=EXACT)


def depth_softmax(scores: Float[Array, "sources *tokens"]) -> Weights:
    """Returns the softmax over the sources, for each token on its own."""
    return jax.nn.softmax(scores, axis=0)


@jax.custom_vjp
def weighted_sum(weights: Weights, sources: tuple[Source, ...]) -> Source:
    """Returns sum_i weights[i] * sources[i], added up in the weights' dtype and rounded to the sources'.

    Its backward pass is written by hand, so that it keeps the sources themselves and no float32 copy of them.
    """
    weight_by_source = jnp.unstack(weights)
    total = weight_by_source[0][..., None] * sources[0]
    for weight, source in zip(weight_by_source[1:], sources[1:], strict=True):
        total = total + weight[..., None] * source
    return total.astype(sources[0].dtype)


def _forward(weights: Weights, sources: tuple[Source, ...]) -> tuple[Source, tuple[Weights, tuple[Source, ...]]]:
    return weighted_sum(weights, sources), (weights, sources)


def _backward(saved: tuple[Weights, tuple[Source, ...]], grad: Source) -> tuple[Weights, tuple[Source, ...]]:
    weights, sources = saved
    wide_grad = grad.astype(weights.dtype)
    weight_grads = jnp.stack([jnp.sum(wide_grad * source, axis=-1) for source in sources])
    source_grads = tuple((weight[..., None] * wide_grad).astype(grad.dtype) for weight in jnp.unstack(weights))
    return weight_grads, source_grads


weighted_sum.defvjp(_forward, _backward)


def _check_shapes(query: ArrayLike, sources: Sequence[Array], gain: ArrayLike | None) -> None:
    """Refuses shapes that would otherwise broadcast without a word."""
    shapes = {source.shape for source in sources}
    if len(shapes) != 1:
        raise UserError(f"depth_attention needs one or more sources of one shape, got {sorted(shapes)}.")
    channels = sources[0].shape[-1:]
    for name, vector in (("query", query), ("gain", gain)):
        if vector is not None and jnp.shape(vector) != channels:
            raise UserError(f"depth_attention: {name} must have shape {channels}, got {jnp.shape(vector)}.")
