"""The back end for decoding, which has only the forward pass.

With one token to a sequence, operations and temporaries cost more than arithmetic, so the formulas are rearranged to
need few of either. Barriers keep XLA from computing the weights anew in each operation that reads them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float

from attnres_jax.nn.norm import widen
from attnres_jax.residuals.depth_attention import EXACT
from attnres_jax.residuals.two_phase import formulas
from attnres_jax.residuals.two_phase.formulas import (
    Form,
    Formula,
    MergeRows,
    Partial,
    Row,
    Scalar,
    Scales,
    Vector,
    combine,
    of_sources,
)

_FOLDS = 16


def run(formula: Formula, vectors: Any, rows: Any, form: Form) -> Any:
    """Computes what a forward formula does, and keeps nothing for a backward pass."""
    result = _REARRANGED[formula](vectors, rows, form)
    return (result, None), None


def _attend(queries: Sequence[Vector], sources: Sequence[Row], form: Form) -> list[Partial]:
    query_columns = jnp.stack(queries, axis=-1)
    products = [jnp.matmul(widen(source), query_columns, precision=EXACT) for source in sources]
    parts = _normed_parts(sources, form)
    scales = _scales(_dots(parts, parts), len(sources), form)
    scores_by_source = [product * scale.key for product, scale in zip(products, scales, strict=True)]
    scores = jnp.stack(scores_by_source, axis=-2)  # [*tokens, sources, sites]

    largest = scores.max(axis=-2, keepdims=True)
    terms = jnp.exp(scores - largest)
    totals = terms.sum(axis=-2, keepdims=True)
    weights, log_totals = barrier((terms / totals, largest + jnp.log(totals)))

    partials = []
    for site in range(len(queries)):
        site_weights = [weights[..., n, site, None] for n in range(len(sources))]
        mix = combine(of_sources(site_weights, scales), sources).astype(sources[0].dtype)
        partials.append(Partial(mix, log_totals[..., site]))
    return partials


def _merge(vectors: tuple[Vector, Vector], rows: MergeRows, form: Form) -> Row:
    query, gain = vectors
    sources = list(rows.sources)
    count = len(sources)
    # One call gives each source's product with the query, and then the sums of squares.
    parts = _normed_parts(sources, form)
    dots = _dots(sources + parts, [query] * count + parts)
    scales = _scales(dots[count:], count, form)
    scores = [dots[n] * scales[n].key for n in range(count)]
    values = sources
    if rows.prior is not None:
        scores = [*scores, rows.prior.log_total]
        values = [*sources, rows.prior.mix]

    # A softmax with no separate maximum or sum. An overflow gives the right weight, zero.
    weights = []
    for score in scores:
        inverse_weight = sum(jnp.exp(other - score) for other in scores)
        weights.append(jnp.reciprocal(inverse_weight))
    written_once = barrier(jnp.concatenate(weights, axis=-1))
    mix = combine(of_sources(jnp.split(written_once, len(scores), axis=-1), scales), values)

    squares = _sum(_fold(mix, mix))
    normed = mix * _inverse_rms(squares, form.width, form.eps)
    return (normed * gain).astype(sources[0].dtype)


def _normed_parts(sources: Sequence[Row], form: Form) -> list[Row]:
    """Returns the rows whose sums of squares `_scales` needs: the keys, and then the values if those differ."""
    has_own_values = form.value_norm and form.key_width != form.width
    return [*map(form.key_part, sources), *(sources if has_own_values else ())]


def _scales(sums_of_squares: Sequence[Scalar], count: int, form: Form) -> list[Scales]:
    return [
        Scales(
            key=_inverse_rms(of_key, form.key_width, form.eps),
            value=_inverse_rms(of_value, form.width, form.eps) if form.value_norm else None,
        )
        for of_key, of_value in zip(sums_of_squares[:count], sums_of_squares[-count:], strict=True)
    ]


def _inverse_rms(sum_of_squares: Scalar, width: int, eps: float) -> Scalar:
    return jax.lax.rsqrt(sum_of_squares / width + eps)


def _dots(rows: Sequence[Row], others: Sequence[Row | Vector]) -> Sequence[Scalar]:
    """Returns the dot product of each pair, all in two operations."""
    folded = [_fold(row, other) for row, other in zip(rows, others, strict=True)]
    sums = _sum(jnp.stack(folded, axis=-2))
    return jnp.unstack(sums, axis=-2)


def _fold(row: Row, other: Row | Vector) -> Float[Array, "*tokens shorter"]:
    """Returns a short row that has the same sum as `row * other`, so that little is written out."""
    count = math.gcd(row.shape[-1], _FOLDS)
    row_parts = jnp.split(widen(row), count, axis=-1)
    other_parts = jnp.split(widen(other), count, axis=-1)
    return combine(row_parts, other_parts)


def _sum(row: Row) -> Scalar:
    """Sums the channels. As a product that is one operation, where XLA would split a reduction into three."""
    ones = jnp.ones((row.shape[-1], 1), row.dtype)
    return jnp.matmul(row, ones, precision=EXACT)


_REARRANGED: dict[Formula, Callable[..., Any]] = {formulas.attend: _attend, formulas.merge: _merge}
