"""Depth attention in two phases, and its gradient, token by token.

A *formula* takes `(vectors, rows, eps)` and returns `(rows, vectors)`, each a tree of arrays:

- *Vectors* are the same for all tokens. Weights go in, and their gradients, summed over tokens, come out.
- *Rows* hold a vector or a scalar for each token.

A forward formula returns no vectors, and its rows are a pair: its result, and what it *keeps* for the backward
formula. What is kept is up to the back end. The backward formulas here recompute the weights, and add to the gradient
that later sites left for each source.

The same code runs on a TPU's tile of tokens and on a GPU's single token. All arrays are float32 or wider.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

type Vector = Float[Array, "... d"]  # It is [d], except that the TPU's kernel loads it as [1, d].
type Row = Float[Array, "*tokens d"]
type Scalar = Float[Array, "..."]  # It is [*tokens, 1], except that it has no axis for the GPU's single token.
type Formula = Callable[[Any, Any, float], tuple[PyTree[Array], PyTree[Array]]]


class Partial(NamedTuple):
    """Attention over some of a site's sources. It merges with the rest as one source whose score is `log_total`."""

    mix: Row
    """The softmax mixture of those sources."""

    log_total: Scalar
    """The log of that softmax's denominator."""


class AttendBackwardRows(NamedTuple):
    """The rows that the backward pass of phase 1 reads."""

    sources: Sequence[Row]
    kept: Any
    partial_grads: Sequence[Partial]
    source_grads: Sequence[Row]
    """Each source's gradient from later sites."""


class MergeRows(NamedTuple):
    sources: Sequence[Row]
    """The sources that phase 1 did not see."""

    prior: Partial | None
    """The site's result from phase 1, or None if its group skipped that phase."""


class MergeBackwardRows(NamedTuple):
    """The rows that the backward pass of phase 2 reads."""

    sources: Sequence[Row]
    prior_log_total: Scalar | None
    """This is all that it needs of the prior, so phase 1's mixes are not kept."""

    normed: Row
    """The forward result, before the norm's gain."""

    kept: Any
    output_grad: Row
    source_grads: Sequence[Row]
    """Each source's gradient from later sites."""


def attend(queries: Sequence[Vector], sources: Sequence[Row], eps: float) -> tuple[tuple[list[Partial], None], None]:
    """Phase 1: computes several sites' attention over the same sources. It keeps nothing."""
    scales = [_inverse_rms(source, eps) for source in sources]
    softmaxes = [_softmax(_scores(query, sources, scales)) for query in queries]
    partials = [Partial(combine(weights, sources), log_total) for weights, log_total in softmaxes]
    return (partials, None), None


def attend_backward(queries: Sequence[Vector], rows: AttendBackwardRows, eps: float) -> tuple[list[Row], list[Vector]]:
    """Returns the sources' gradients with phase 1's share added, and each query's gradient."""
    sources = rows.sources
    scales = [_inverse_rms(source, eps) for source in sources]
    source_grads = list(rows.source_grads)
    query_grads = []
    for query, grad in zip(queries, rows.partial_grads, strict=True):
        scores = _scores(query, sources, scales)
        weights, _ = _softmax(scores)
        weight_grads = [_dot(grad.mix, source) for source in sources]
        # Through the softmax. A score also moves `log_total`, in proportion to its weight.
        shift = combine(weights, weight_grads) - grad.log_total
        score_grads = [weight * (own - shift) for weight, own in zip(weights, weight_grads, strict=True)]
        source_grads, query_grad = _pull_back(
            query, grad.mix, sources, scales, scores, weights, score_grads, source_grads
        )
        query_grads.append(query_grad)
    return source_grads, query_grads


def merge(query: Vector, rows: MergeRows, eps: float) -> tuple[tuple[Row, Scalar], None]:
    """Phase 2: computes one site's attention over the newer sources and its prior, and divides it by its RMS.

    It keeps one over that RMS.
    """
    scales = [_inverse_rms(source, eps) for source in rows.sources]
    scores = _scores(query, rows.sources, scales)
    values = list(rows.sources)
    if rows.prior is not None:
        scores.append(rows.prior.log_total)
        values.append(rows.prior.mix)
    weights, _ = _softmax(scores)
    mix = combine(weights, values)
    mix_scale = _inverse_rms(mix, eps)
    return (mix * mix_scale, mix_scale), None


def merge_backward(
    vectors: tuple[Vector, Vector], rows: MergeBackwardRows, eps: float
) -> tuple[tuple[Partial | None, list[Row]], tuple[Vector, Vector]]:
    """Returns the gradients of the prior and the sources, and those of the query and the norm's gain."""
    query, gain = vectors
    sources = rows.sources
    has_prior = rows.prior_log_total is not None
    scales = [_inverse_rms(source, eps) for source in sources]
    scores = _scores(query, sources, scales)
    weights, _ = _softmax(scores if rows.prior_log_total is None else [*scores, rows.prior_log_total])
    source_weights = weights[: len(sources)]

    # Through the norm, which takes away the part of the gradient that lies along the mix.
    mix_scale = rows.kept
    width = rows.normed.shape[-1]
    gain_grad_by_token = rows.output_grad * rows.normed
    along = _dot(gain_grad_by_token, gain)
    mix_grad = (rows.output_grad * gain - rows.normed * (along / width)) * mix_scale

    # Through the softmax. The shift is mix_grad . mix, which by the line above is along * (1 - mean(normed^2)).
    # And mean(normed^2) is 1 - eps * mix_scale^2, so the mix itself is not needed.
    shift = along * mix_scale * mix_scale * eps
    score_grads = [
        weight * (_dot(mix_grad, source) - shift) for weight, source in zip(source_weights, sources, strict=True)
    ]
    source_grads, query_grad = _pull_back(
        query, mix_grad, sources, scales, scores, source_weights, score_grads, rows.source_grads
    )
    prior_grad = None
    if has_prior:
        # The gradients of a softmax's scores add up to zero, which gives the prior's without its mix.
        prior_grad = Partial(mix=weights[-1] * mix_grad, log_total=-_add(score_grads))
    gain_grad = _over_tokens(gain_grad_by_token)
    return (prior_grad, source_grads), (query_grad, gain_grad)


def combine(weights: Sequence[Array], values: Sequence[Array]) -> Array:
    """Returns sum_i weights[i] * values[i], adding each term as it is made."""
    total = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        total = total + weight * value
    return total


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
    """Returns `source_grads` with one site's share added, and the gradient of that site's query.

    A source v counts as a value, and through its score s = r q.v with r = 1 / rms(v). There ds/dv = r q - s r^2 v / d.
    """
    # A pull is the gradient of the raw product q.v.
    pulls = [grad * scale for grad, scale in zip(score_grads, scales, strict=True)]
    totals = []
    for n, source in enumerate(sources):
        total = source_grads[n] + weights[n] * mix_grad
        total = total + pulls[n] * query
        through_rms = pulls[n] * scores[n] * scales[n] / source.shape[-1]
        totals.append(total - through_rms * source)
    query_grad = _over_tokens(combine(pulls, sources))
    return totals, query_grad


def _scores(query: Vector, sources: Sequence[Row], scales: Sequence[Scalar]) -> list[Scalar]:
    return [_dot(source, query) * scale for source, scale in zip(sources, scales, strict=True)]


def _softmax(scores: Sequence[Scalar]) -> tuple[list[Scalar], Scalar]:
    """Returns the weights, and the log of the sum of the exponentials."""
    largest = functools.reduce(jnp.maximum, scores)
    terms = [jnp.exp(score - largest) for score in scores]
    total = _add(terms)
    weights = [term / total for term in terms]
    return weights, largest + jnp.log(total)


def _inverse_rms(row: Row, eps: float) -> Scalar:
    return jax.lax.rsqrt(_dot(row, row) / row.shape[-1] + eps)


def _add(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], start=terms[0])


def _dot(row: Row, other: Row | Vector) -> Scalar:
    return jnp.sum(row * other, axis=-1, keepdims=row.ndim > 1)


def _over_tokens(row: Row) -> Vector:
    if row.ndim == 1:
        return row
    return jnp.sum(row, axis=tuple(range(row.ndim - 1)))
