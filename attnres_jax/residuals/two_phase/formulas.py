"""Depth attention and its gradient, token by token.

A formula takes `(vectors, rows, eps)` and gives `(rows, vectors)`. Vectors are weights, or their gradients summed
over tokens. Rows hold a vector or a scalar per token. The same code runs on a TPU's tile of
tokens and on a GPU's single token, whose scalars have no axis. All arrays are float32 or wider.

A forward formula's rows are its result and what it keeps for the backward one. The backward formulas recompute the
weights, and add to the gradient that later sites left for each source.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

type Vector = Float[Array, " d"]
type Row = Float[Array, "*tokens d"]
type Scalar = Float[Array, "*tokens 1"]
type Formula = Callable[[Any, Any, float], tuple[PyTree[Array], PyTree[Array]]]


class Partial(NamedTuple):
    """Attention over some of a site's sources. It merges with the rest as one source whose score is `log_total`."""

    mix: Row
    log_total: Scalar


def attend(queries: Sequence[Vector], sources: Sequence[Row], eps: float) -> tuple[tuple[list[Partial], None], None]:
    """Phase 1: several sites' attention over the same sources."""
    scales = [_inverse_rms(source, eps) for source in sources]
    softmaxes = [_softmax(_scores(query, sources, scales)) for query in queries]
    return ([Partial(combine(weights, sources), log_total) for weights, log_total in softmaxes], None), None


def attend_backward(
    queries: Sequence[Vector], rows: tuple[Sequence[Row], None, Sequence[Partial], Sequence[Row]], eps: float
) -> tuple[list[Row], list[Vector]]:
    sources, _, partial_grads, source_grads = rows
    scales, query_grads = [_inverse_rms(source, eps) for source in sources], []
    for query, grad in zip(queries, partial_grads, strict=True):
        scores = _scores(query, sources, scales)
        weights, _ = _softmax(scores)
        weight_grads = [_dot(grad.mix, source) for source in sources]
        shift = combine(weights, weight_grads) - grad.log_total
        score_grads = [weight * (own - shift) for weight, own in zip(weights, weight_grads, strict=True)]
        source_grads, query_grad = _pull_back(
            query, grad.mix, sources, scales, scores, weights, score_grads, source_grads
        )
        query_grads.append(query_grad)
    return list(source_grads), query_grads


def merge(query: Vector, rows: tuple[Sequence[Row], Partial | None], eps: float) -> tuple[tuple[Row, Scalar], None]:
    """Phase 2: one site's attention over the newer sources and phase 1's result, divided by its RMS."""
    sources, prior = rows
    scores = _scores(query, sources, [_inverse_rms(source, eps) for source in sources])
    weights, _ = _softmax(scores if prior is None else [*scores, prior.log_total])
    mix = combine(weights, sources if prior is None else [*sources, prior.mix])
    scale = _inverse_rms(mix, eps)
    return (mix * scale, scale), None


def merge_backward(
    vectors: tuple[Vector, Vector],
    rows: tuple[Sequence[Row], Scalar | None, Row, Scalar, Row, Sequence[Row]],
    eps: float,
) -> tuple[tuple[Partial | None, list[Row]], tuple[Vector, Vector]]:
    """Through the norm's gain too. Of the prior it needs only `log_total`, so phase 1's mixes are not kept."""
    (query, gain), (sources, log_total, normed, scale, output_grad, source_grads) = vectors, rows
    scales = [_inverse_rms(source, eps) for source in sources]
    scores = _scores(query, sources, scales)
    weights, _ = _softmax(scores if log_total is None else [*scores, log_total])
    product = output_grad * normed
    along = _dot(product, gain)
    grad = (output_grad * gain - normed * (along / normed.shape[-1])) * scale
    shift = along * scale * scale * eps  # Equals grad . mix: but for eps, the norm ignores the length of the mix.
    score_grads = [weight * (_dot(grad, source) - shift) for weight, source in zip(weights, sources, strict=False)]
    source_grads, query_grad = _pull_back(
        query, grad, sources, scales, scores, weights[: len(sources)], score_grads, source_grads
    )
    # The gradients of a softmax's scores add up to zero.
    prior_grad = None if log_total is None else Partial(weights[-1] * grad, -_add(score_grads))
    return (prior_grad, source_grads), (query_grad, _over_tokens(product))


def _pull_back(
    query: Vector,
    mix_grad: Row,
    sources: Sequence[Row],
    scales: Sequence[Scalar],
    scores: Sequence[Scalar],
    weights: Sequence[Scalar],
    score_grads: Sequence[Scalar],
    source_grads: Sequence[Row],
) -> tuple[list[Row], Vector]:
    """One site's part of the sources' gradients, added to `source_grads`; and its query's gradient.

    A score is s = r q.v with r = 1 / rms(v), so ds/dv = r q - s r^2 v / d.
    """
    pulls = [grad * scale for grad, scale in zip(score_grads, scales, strict=True)]
    totals = [
        total + weight * mix_grad + pull * query - (pull * score * scale / source.shape[-1]) * source
        for total, weight, pull, score, scale, source in zip(
            source_grads, weights, pulls, scores, scales, sources, strict=True
        )
    ]
    return totals, _over_tokens(combine(pulls, sources))


def _scores(query: Vector, sources: Sequence[Row], scales: Sequence[Scalar]) -> list[Scalar]:
    return [_dot(source, query) * scale for source, scale in zip(sources, scales, strict=True)]


def _softmax(scores: Sequence[Scalar]) -> tuple[list[Scalar], Scalar]:
    """The weights, and the log of the sum of the exponentials."""
    largest = functools.reduce(jnp.maximum, scores)
    terms = [jnp.exp(score - largest) for score in scores]
    total = _add(terms)
    return [term / total for term in terms], largest + jnp.log(total)


def _inverse_rms(row: Row, eps: float) -> Scalar:
    return jax.lax.rsqrt(_dot(row, row) / row.shape[-1] + eps)


def combine(weights: Sequence[Scalar], values: Sequence[Array]) -> Array:
    return _add(weight * value for weight, value in zip(weights, values, strict=True))


def _add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _dot(row: Row, other: Row | Vector) -> Scalar:
    return jnp.sum(row * other, axis=-1, keepdims=row.ndim > 1)


def _over_tokens(row: Row) -> Vector:
    return row if row.ndim == 1 else jnp.sum(row, axis=tuple(range(row.ndim - 1)))
