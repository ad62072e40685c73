"""Depth attention in two phases, and its gradient, token by token.

A *formula* takes `(vectors, rows, form)` and returns `(rows, vectors)`, each a tree of arrays:

- *Vectors* are the same for all tokens. Weights go in, and their gradients, summed over tokens, come out.
- *Rows* hold a vector or a scalar for each token.

A forward formula returns no vectors, and its rows are a pair: its result, and what it *keeps* for the backward
formula. What is kept is up to the back end. The backward formulas here recompute the weights and the mix, and add
to the gradient that later sites left for each source.

The same code runs on a TPU's tile of tokens and on a GPU's, whose rows may end in zeros beyond the width. All arrays
are float32 or wider.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from attnres_jax.nn.norm import widen

type Vector = Float[Array, "... d"]  # It is [d], except that a kernel loads it as [1, d].
type Row = Float[Array, "*tokens d"]
type Scalar = Float[Array, "*tokens 1"]
type Formula = Callable[[Any, Any, Form], tuple[PyTree[Array], PyTree[Array]]]


class Form(NamedTuple):
    """What a formula knows before it sees any array."""

    eps: float
    """What every norm adds to the mean square."""

    width: int

    key_width: int
    """A key is this many of a source's last channels. The queries are zero in the others."""

    value_norm: bool = False
    """Whether a source is divided by its RMS before it is mixed."""

    def key_part(self, row: Row) -> Row:
        """Returns a row with zeros in the channels that are no part of its key."""
        if self.key_width == self.width:
            return row
        channels = jax.lax.broadcasted_iota(jnp.int32, row.shape, row.ndim - 1)
        return jnp.where(channels >= self.width - self.key_width, row, 0)


class Scales(NamedTuple):
    """What a source is multiplied by as a key, and as a value. Each is one over an RMS."""

    key: Scalar

    value: Scalar | None
    """None stands for 1."""

    def of_value(self, x: Array) -> Array:
        """Turns a weight of the value into one of the raw source, or a product with that into one with the value."""
        return x if self.value is None else x * self.value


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
    prior: Partial | None
    kept: Any
    output_grad: Row
    source_grads: Sequence[Row]
    """Each source's gradient from later sites."""


def attend(queries: Sequence[Vector], sources: Sequence[Row], form: Form) -> tuple[tuple[list[Partial], None], None]:
    """Phase 1: computes several sites' attention over the same sources. It keeps nothing."""
    scales = [scales_of(source, form) for source in sources]
    softmaxes = [_softmax(_scores(query, sources, scales)) for query in queries]
    partials = [Partial(combine(of_sources(weights, scales), sources), total) for weights, total in softmaxes]
    return (partials, None), None


def attend_backward(queries: Sequence[Vector], rows: AttendBackwardRows, form: Form) -> tuple[list[Row], list[Vector]]:
    """Returns the sources' gradients with phase 1's share added, and each query's gradient."""
    sources = rows.sources
    scales = [scales_of(source, form) for source in sources]
    source_grads = list(rows.source_grads)
    query_grads = []
    for query, grad in zip(queries, rows.partial_grads, strict=True):
        scores = _scores(query, sources, scales)
        weights, _ = _softmax(scores)
        weight_grads = of_sources([_dot(grad.mix, source) for source in sources], scales)
        # Through the softmax. A score also moves `log_total`, in proportion to its weight.
        shift = combine(weights, weight_grads) - grad.log_total
        site = _Site(query, grad.mix, scores, weights, weight_grads, shift)
        source_grads, query_grad = _pull_back(site, sources, scales, source_grads, form)
        query_grads.append(query_grad)
    return source_grads, query_grads


def merge(vectors: tuple[Vector, Vector], rows: MergeRows, form: Form) -> tuple[tuple[Row, None], None]:
    """Phase 2: computes one site's attention over the newer sources and its prior, and applies the sublayer's norm."""
    query, gain = vectors
    _, _, _, mix = _merged(query, rows.sources, rows.prior, form)
    return (mix * _inverse_rms(mix, form.width, form.eps) * gain, None), None


def merge_backward(
    vectors: tuple[Vector, Vector], rows: MergeBackwardRows, form: Form
) -> tuple[tuple[Partial | None, list[Row]], tuple[Vector, Vector]]:
    """Returns the gradients of the prior and the sources, and those of the query and the norm's gain."""
    query, gain = vectors
    sources = rows.sources
    scales, scores, weights, mix = _merged(query, sources, rows.prior, form)

    # Through the norm, which takes away the part of the gradient that lies along the mix.
    mix_scale = _inverse_rms(mix, form.width, form.eps)
    normed = mix * mix_scale
    gain_grad_by_token = rows.output_grad * normed
    along = _dot(gain_grad_by_token, gain)
    mix_grad = (rows.output_grad * gain - normed * (along / form.width)) * mix_scale

    # Through the softmax. The shift is mix_grad . mix, which by the line above is along * (1 - mean(normed^2)).
    # And mean(normed^2) is 1 - eps * mix_scale^2.
    shift = along * mix_scale * mix_scale * form.eps
    weight_grads = of_sources([_dot(mix_grad, source) for source in sources], scales)
    site = _Site(query, mix_grad, scores, weights[: len(sources)], weight_grads, shift)
    source_grads, query_grad = _pull_back(site, sources, scales, rows.source_grads, form)
    prior_grad = None
    if rows.prior is not None:
        # The gradients of a softmax's scores add up to zero, which gives the prior's.
        terms = [weight * (shift - own) for weight, own in zip(site.weights, weight_grads, strict=True)]
        log_total_grad = sum(terms, start=jnp.zeros_like(shift))
        prior_grad = Partial(mix=weights[-1] * mix_grad, log_total=log_total_grad)
    gain_grad = _over_tokens(gain_grad_by_token)
    return (prior_grad, source_grads), (query_grad, gain_grad)


def scales_of(source: Row, form: Form) -> Scales:
    """Returns the factors that make a source a key and a value."""
    key = _inverse_rms(form.key_part(source), form.key_width, form.eps)
    if not form.value_norm:
        return Scales(key, None)
    return Scales(key, key if form.key_width == form.width else _inverse_rms(source, form.width, form.eps))


def of_sources(scalars: Sequence[Array], scales: Sequence[Scales]) -> list[Array]:
    """Applies `Scales.of_value` to each source's scalar. That of a prior, which comes last, stays as it is."""
    scaled = [scale.of_value(scalar) for scale, scalar in zip(scales, scalars, strict=False)]
    return [*scaled, *scalars[len(scales) :]]


def combine(weights: Sequence[Array], values: Sequence[Array]) -> Array:
    """Returns sum_i weights[i] * values[i], adding each term as it is made."""
    total = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        total = total + weight * value
    return total


class _Site(NamedTuple):
    """One site in the backward pass. The lists have an entry for each source."""

    query: Vector
    mix_grad: Row
    scores: Sequence[Scalar]
    weights: Sequence[Scalar]
    weight_grads: Sequence[Scalar]

    shift: Scalar
    """A score's gradient is its weight times the weight's gradient less this."""


def _merged(
    query: Vector, sources: Sequence[Row], prior: Partial | None, form: Form
) -> tuple[list[Scales], list[Scalar], list[Scalar], Row]:
    """Returns the sources' scales and scores, the weights with the prior's last, and the mix."""
    scales = [scales_of(source, form) for source in sources]
    scores = _scores(query, sources, scales)
    weights, _ = _softmax(scores if prior is None else [*scores, prior.log_total])
    values = sources if prior is None else [*sources, prior.mix]
    return scales, scores, weights, combine(of_sources(weights, scales), values)


def _pull_back(
    site: _Site, sources: Sequence[Row], scales: Sequence[Scales], source_grads: Sequence[Row], form: Form
) -> tuple[list[Row], Vector]:
    """Returns `source_grads` with one site's share added, and the gradient of that site's query.

    A source v counts as a value, and through its score s = r q.v with r = 1 / rms(v). There ds/dv = r q - s r^2 v / d.
    """
    pulls = []
    totals = []
    for n, (source, scale) in enumerate(zip(sources, scales, strict=True)):
        weight = site.weights[n]
        pull = scale.key * weight * (site.weight_grads[n] - site.shift)  # The gradient of the raw product q.v.
        total = source_grads[n] + scale.of_value(weight) * site.mix_grad + pull * site.query
        through_key_norm = pull * site.scores[n] * scale.key / form.key_width
        total = total - through_key_norm * form.key_part(source)
        if scale.value is not None:
            through_value_norm = weight * site.weight_grads[n] * scale.value * scale.value / form.width
            total = total - through_value_norm * source
        pulls.append(pull)
        totals.append(total)
    return totals, _over_tokens(combine(pulls, sources) if sources else jnp.zeros_like(site.mix_grad))


def _scores(query: Vector, sources: Sequence[Row], scales: Sequence[Scales]) -> list[Scalar]:
    return [_dot(source, query) * scale.key for source, scale in zip(sources, scales, strict=True)]


def _softmax(scores: Sequence[Scalar]) -> tuple[list[Scalar], Scalar]:
    """Returns the weights, and the log of the sum of the exponentials."""
    largest = functools.reduce(jnp.maximum, scores)
    terms = [jnp.exp(score - largest) for score in scores]
    total = sum(terms[1:], start=terms[0])
    weights = [term / total for term in terms]
    return weights, largest + jnp.log(total)


def _inverse_rms(row: Row, width: int, eps: float) -> Scalar:
    wide = widen(row)
    return jax.lax.rsqrt(_dot(wide, wide) / width + eps)


def _dot(row: Row, other: Row | Vector) -> Scalar:
    return jnp.sum(row * other, axis=-1, keepdims=True)


def _over_tokens(row: Row) -> Vector:
    return jnp.sum(row, axis=tuple(range(row.ndim - 1)))
