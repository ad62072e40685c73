"""The back end for every platform: the formulas, rearranged into whole-array passes that XLA runs well.

Each function here stands for the one of the same name in formulas.py, which explains the arithmetic. The differences:

- Phase 1 has the sites as an axis, so that each pass over a source serves them all. Phase 2 is the case of one site.
- The forward pass keeps its scalars and the normed mix, instead of leaving the backward pass to recompute them.
- Barriers mark what is written out. They also make the passes over each source alike, and XLA compiles those once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float

from attnres_jax.nn.norm import inverse_rms, widen
from attnres_jax.residuals.depth_attention import EXACT
from attnres_jax.residuals.two_phase import formulas
from attnres_jax.residuals.two_phase.formulas import (
    AttendBackwardRows,
    Form,
    Formula,
    MergeBackwardRows,
    MergeRows,
    Partial,
    Row,
    Scales,
    Vector,
    combine,
    of_sources,
    scales_of,
)

type BySite = Float[Array, "*tokens sites"]


class Softmax(NamedTuple):
    """The scalars that the forward pass keeps, each as a list by source."""

    scales: list[Scales]
    scores: list[BySite]
    weights: list[BySite]
    """A prior has a weight too, which comes last."""


def run(formula: Formula, vectors: Any, rows: Any, form: Form) -> Any:
    """Computes what `formula` does, by its rearranged form."""
    return _REARRANGED[formula](vectors, rows, form)


def _attend(
    queries: Sequence[Vector], sources: Sequence[Row], form: Form
) -> tuple[tuple[list[Partial], Softmax], None]:
    softmax, log_totals = _softmax(jnp.stack(queries), sources, None, form)
    weights = [weight[..., None] for weight in of_sources(softmax.weights, softmax.scales)]
    values = [source[..., None, :] for source in sources]
    mixes = barrier(combine(weights, values).astype(sources[0].dtype))  # [*tokens, sites, d]
    mix_by_site = jnp.unstack(mixes, axis=-2)
    log_total_by_site = jnp.split(log_totals, len(queries), axis=-1)
    partials = [Partial(mix, log_total) for mix, log_total in zip(mix_by_site, log_total_by_site, strict=True)]
    return (partials, softmax), None


def _attend_backward(queries: Sequence[Vector], rows: AttendBackwardRows, form: Form) -> tuple[list[Row], list[Vector]]:
    softmax = rows.kept
    mix_grads = barrier(jnp.stack([grad.mix for grad in rows.partial_grads], axis=-2))
    products = [jnp.einsum("...sd,...d->...s", mix_grads, widen(source), precision=EXACT) for source in rows.sources]
    weight_grads = of_sources(products, softmax.scales)
    log_total_grads = jnp.concatenate([grad.log_total for grad in rows.partial_grads], axis=-1)
    shift = barrier(-log_total_grads)
    for weight, weight_grad in zip(softmax.weights, weight_grads, strict=True):
        shift = barrier(shift + weight * weight_grad)
    source_grads, query_grads = _pull_back(
        jnp.stack(queries), mix_grads, rows.sources, softmax, weight_grads, shift, rows.source_grads, form
    )
    return source_grads, list(jnp.unstack(query_grads))


def _merge(vectors: tuple[Vector, Vector], rows: MergeRows, form: Form) -> tuple[tuple[Row, Any], None]:
    query, gain = vectors
    softmax, _ = _softmax(query[None], rows.sources, rows.prior, form)
    values = list(rows.sources)
    if rows.prior is not None:
        values.append(rows.prior.mix)
    mix = barrier(combine(of_sources(softmax.weights, softmax.scales), values))
    mix_scale = barrier(inverse_rms(mix, form.eps))
    normed = (mix * mix_scale).astype(rows.sources[0].dtype)
    kept = (softmax, mix_scale, normed)
    return ((normed * gain).astype(normed.dtype), kept), None


def _merge_backward(
    vectors: tuple[Vector, Vector], rows: MergeBackwardRows, form: Form
) -> tuple[tuple[Partial | None, list[Row]], tuple[Vector, Vector]]:
    query, gain = vectors
    softmax, mix_scale, normed = rows.kept

    # Through the norm.
    gain_grad_by_token = barrier(widen(rows.output_grad) * normed)
    along = _project(gain_grad_by_token, gain[None])
    mix_grad = barrier((rows.output_grad * gain - normed * (along / form.width)) * mix_scale)

    # Through the softmax.
    products = [jnp.sum(mix_grad * source, axis=-1, keepdims=True) for source in rows.sources]
    weight_grads = of_sources(products, softmax.scales)
    shift = barrier(along * mix_scale * mix_scale * form.eps)
    source_grads, query_grads = _pull_back(
        query[None], mix_grad[..., None, :], rows.sources, softmax, weight_grads, shift, rows.source_grads, form
    )
    query_grad = query_grads[0]
    gain_grad = _over_tokens(jnp.ones_like(mix_scale), gain_grad_by_token)[0]

    prior_grad = None
    if rows.prior is not None:
        *source_weights, prior_weight = softmax.weights
        log_total_grad = combine(source_weights, [shift - own for own in weight_grads])
        prior_mix_grad = (prior_weight * mix_grad).astype(normed.dtype)
        prior_grad = Partial(prior_mix_grad, log_total_grad)
    return (prior_grad, source_grads), (query_grad, gain_grad)


def _pull_back(
    queries: Float[Array, "sites d"],
    mix_grads: Float[Array, "*tokens sites d"],
    sources: Sequence[Row],
    softmax: Softmax,
    weight_grads: Sequence[BySite],
    shift: BySite,
    source_grads: Sequence[Row],
    form: Form,
) -> tuple[list[Row], Float[Array, "sites d"]]:
    """Returns `source_grads` with every site's share added, and the gradients of the queries."""
    queries = barrier(queries)
    totals = []
    query_grads_by_source = []
    for n, source in enumerate(sources):
        scale = softmax.scales[n]
        weights = softmax.weights[n]
        pulls = barrier(scale.key * weights * (weight_grads[n] - shift))
        through_key_norm = jnp.sum(pulls * softmax.scores[n], axis=-1, keepdims=True) * (scale.key / form.key_width)
        total = source_grads[n] - through_key_norm * form.key_part(source)
        if scale.value is not None:
            through_value_norm = jnp.sum(weights * weight_grads[n], axis=-1, keepdims=True) * scale.value**2
            total = total - through_value_norm / form.width * source
        for site, query in enumerate(queries):
            as_value = scale.of_value(weights)[..., site, None] * mix_grads[..., site, :]
            as_key = pulls[..., site, None] * query
            total = total + (as_value + as_key)
        totals.append(barrier(total.astype(source.dtype)))
        query_grads_by_source.append(_over_tokens(pulls, source))
    return totals, _reduce(jnp.add, query_grads_by_source)


def _softmax(
    queries: Float[Array, "sites d"], sources: Sequence[Row], prior: Partial | None, form: Form
) -> tuple[Softmax, BySite]:
    """Returns each site's softmax over the sources and the prior, and the log of its denominator."""
    scales = [barrier(scales_of(source, form)) for source in sources]
    scores = [barrier(_project(source, queries) * scale.key) for source, scale in zip(sources, scales, strict=True)]
    logits = scores if prior is None else [*scores, prior.log_total]
    largest = _reduce(jnp.maximum, logits)
    terms = [barrier(jnp.exp(logit - largest)) for logit in logits]
    total = _reduce(jnp.add, terms)
    weights = [barrier(term / total) for term in terms]
    return Softmax(scales, scores, weights), largest + jnp.log(total)


def _reduce(function: Callable[[Array, Array], Array], arrays: Sequence[Array]) -> Array:
    """Joins the arrays from left to right, with a barrier after each step."""
    result = arrays[0]
    for array in arrays[1:]:
        result = barrier(function(result, array))
    return result


def _project(row: Row, vectors: Float[Array, "sites d"]) -> BySite:
    return jnp.einsum("...d,sd->...s", row, vectors, precision=EXACT)


def _over_tokens(factors: BySite, row: Row) -> Float[Array, "sites d"]:
    """Returns, for each site, the sum over tokens of its factor times the row."""
    return jnp.einsum("...s,...d->sd", factors, row, precision=EXACT)


_REARRANGED: dict[Formula, Formula] = {
    formulas.attend: _attend,
    formulas.attend_backward: _attend_backward,
    formulas.merge: _merge,
    formulas.merge_backward: _merge_backward,
}
