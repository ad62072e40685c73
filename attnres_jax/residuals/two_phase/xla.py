"""The back end for every platform: the formulas, rearranged into whole-array passes that XLA runs well.

Phase 1 has the sites as an axis, so that each pass over a source serves them all. The forward pass keeps its scalars.
Barriers mark what is written out. They also make the passes over each source alike, and XLA compiles those once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float

from attnres_jax.nn.norm import inverse_rms, widen
from attnres_jax.residuals.depth_attention import EXACT
from attnres_jax.residuals.two_phase import formulas
from attnres_jax.residuals.two_phase.formulas import Formula, Partial, Row, Scalar, Vector, combine

type BySite = Float[Array, "*tokens sites"]


class Softmax(NamedTuple):
    """By source. A prior has a weight too, which comes last."""

    scales: list[Scalar]
    scores: list[BySite]
    weights: list[BySite]


def run(formula: Formula, vectors: Any, rows: Any, eps: float) -> Any:
    return _REARRANGED[formula](vectors, rows, eps)


def _attend(
    queries: Sequence[Vector], sources: Sequence[Row], eps: float
) -> tuple[tuple[list[Partial], Softmax], None]:
    kept, log_totals = _softmax(jnp.stack(queries), sources, None, eps)
    mixes = combine([weight[..., None] for weight in kept.weights], [source[..., None, :] for source in sources])
    by_site = jnp.unstack(barrier(mixes.astype(sources[0].dtype)), axis=-2)
    return (list(map(Partial, by_site, jnp.split(log_totals, len(queries), axis=-1))), kept), None


def _attend_backward(
    queries: Sequence[Vector], rows: tuple[Sequence[Row], Softmax, Sequence[Partial], Sequence[Row]], eps: float
) -> tuple[list[Row], list[Vector]]:
    sources, kept, partial_grads, source_grads = rows
    mix_grads = barrier(jnp.stack([grad.mix for grad in partial_grads], axis=-2))
    weight_grads = [jnp.einsum("...sd,...d->...s", mix_grads, widen(source), precision=EXACT) for source in sources]
    shift = barrier(-jnp.concatenate([grad.log_total for grad in partial_grads], axis=-1))
    for weight, weight_grad in zip(kept.weights, weight_grads, strict=True):
        shift = barrier(shift + weight * weight_grad)
    totals, query_grads = _pull_back(jnp.stack(queries), mix_grads, sources, kept, weight_grads, shift, source_grads)
    return totals, list(jnp.unstack(query_grads))


def _merge(
    query: Vector, rows: tuple[Sequence[Row], Partial | None], eps: float
) -> tuple[tuple[Row, tuple[Softmax, Scalar]], None]:
    sources, prior = rows
    kept, _ = _softmax(query[None], sources, prior, eps)
    mix = barrier(combine(kept.weights, sources if prior is None else [*sources, prior.mix]))
    scale = barrier(inverse_rms(mix, eps))
    return ((mix * scale).astype(sources[0].dtype), (kept, scale)), None


def _merge_backward(
    vectors: tuple[Vector, Vector],
    rows: tuple[Sequence[Row], Scalar | None, Row, tuple[Softmax, Scalar], Row, Sequence[Row]],
    eps: float,
) -> tuple[tuple[Partial | None, list[Row]], tuple[Vector, Vector]]:
    (query, gain), (sources, log_total, normed, (kept, scale), output_grad, source_grads) = vectors, rows
    product = barrier(widen(output_grad) * normed)
    along = _project(product, gain[None])
    grad = barrier((output_grad * gain - normed * (along / normed.shape[-1])) * scale)
    weight_grads = [jnp.sum(grad * source, axis=-1, keepdims=True) for source in sources]
    shift = barrier(along * scale * scale * eps)
    totals, query_grads = _pull_back(query[None], grad[..., None, :], sources, kept, weight_grads, shift, source_grads)
    vector_grads = query_grads[0], _over_tokens(jnp.ones_like(scale), product)[0]
    if log_total is None:
        return (None, totals), vector_grads
    log_total_grad = combine(kept.weights[:-1], [shift - own for own in weight_grads])
    return (Partial((kept.weights[-1] * grad).astype(normed.dtype), log_total_grad), totals), vector_grads


def _pull_back(
    queries: Float[Array, "sites d"],
    mix_grads: Float[Array, "*tokens sites d"],
    sources: Sequence[Row],
    kept: Softmax,
    weight_grads: Sequence[BySite],
    shift: BySite,
    source_grads: Sequence[Row],
) -> tuple[list[Row], Float[Array, "sites d"]]:
    queries, totals, query_grads = barrier(queries), [], []
    for source, total, weight_grad, scale, scores, weights in zip(
        sources, source_grads, weight_grads, *kept, strict=False
    ):
        pulls = barrier(scale * weights * (weight_grad - shift))
        total -= jnp.sum(pulls * scores, axis=-1, keepdims=True) * (scale / source.shape[-1]) * source
        for s, query in enumerate(queries):
            total += weights[..., s, None] * mix_grads[..., s, :] + pulls[..., s, None] * query
        totals.append(barrier(total.astype(source.dtype)))
        query_grads.append(_over_tokens(pulls, source))
    return totals, _fold(jnp.add, query_grads)


def _softmax(
    queries: Float[Array, "sites d"], sources: Sequence[Row], prior: Partial | None, eps: float
) -> tuple[Softmax, BySite]:
    """And the log of the sum of the exponentials."""
    scales = [barrier(inverse_rms(source, eps)) for source in sources]
    scores = [barrier(_project(source, queries) * scale) for source, scale in zip(sources, scales, strict=True)]
    logits = scores if prior is None else [*scores, prior.log_total]
    largest = _fold(jnp.maximum, logits)
    terms = [barrier(jnp.exp(logit - largest)) for logit in logits]
    total = _fold(jnp.add, terms)
    return Softmax(scales, scores, [barrier(term / total) for term in terms]), largest + jnp.log(total)


def _fold(function: Callable[[Array, Array], Array], arrays: Sequence[Array]) -> Array:
    return functools.reduce(lambda left, right: barrier(function(left, right)), arrays)


def _project(row: Row, vectors: Float[Array, "sites d"]) -> BySite:
    return jnp.einsum("...d,sd->...s", row, vectors, precision=EXACT)


def _over_tokens(factors: BySite, row: Row) -> Float[Array, "sites d"]:
    return jnp.einsum("...s,...d->sd", factors, row, precision=EXACT)


_REARRANGED: dict[Formula, Formula] = {
    formulas.attend: _attend,
    formulas.attend_backward: _attend_backward,
    formulas.merge: _merge,
    formulas.merge_backward: _merge_backward,
}
