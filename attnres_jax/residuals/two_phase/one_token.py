"""The forward pass for decoding. With one token to a sequence the cost is the number of operations, not their size."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from attnres_jax.layers.norm import widen
from attnres_jax.residuals.depth_attention import EXACT
from attnres_jax.residuals.two_phase import formulas
from attnres_jax.residuals.two_phase.formulas import Formula, Partial, Row, Scalar, Vector, combine


def run(formula: Formula, vectors: Any, rows: Any, eps: float) -> Any:
    forms: dict[Formula, Any] = {formulas.attend: _attend, formulas.merge: _merge}
    return (forms[formula](vectors, rows, eps), None), None


def _attend(queries: Sequence[Vector], sources: Sequence[Row], eps: float) -> list[Partial]:
    values = widen(jnp.stack(sources, axis=-2))
    scores = jnp.einsum("...nd,sd->...ns", values, jnp.stack(queries), precision=EXACT) * _inverse_rms(values, eps)
    largest = scores.max(axis=-2, keepdims=True)
    terms = jnp.exp(scores - largest)
    totals = terms.sum(axis=-2, keepdims=True)
    mixes = jnp.einsum("...ns,...nd->...sd", terms / totals, values, precision=EXACT)
    log_totals = largest + jnp.log(totals)
    return [Partial(mixes[..., s, :].astype(sources[0].dtype), log_totals[..., s]) for s in range(len(queries))]


def _merge(query: Vector, rows: tuple[Sequence[Row], Partial | None], eps: float) -> Row:
    sources, prior = rows
    scores = [_score(query, widen(source), eps) for source in sources] + ([prior.log_total] if prior else [])
    # A softmax with no separate maximum or sum. An overflow gives the right weight, zero.
    weights = [jnp.reciprocal(sum(jnp.exp(other - score) for other in scores)) for score in scores]
    mix = combine(weights, [*sources, prior.mix] if prior else sources)
    return (mix * _inverse_rms(mix, eps)).astype(sources[0].dtype)


def _score(query: Vector, source: Row, eps: float) -> Scalar:
    product, squares = jnp.unstack(_sum(jnp.stack([query * source, source * source], axis=-2)), axis=-2)
    return product * jax.lax.rsqrt(squares / source.shape[-1] + eps)


def _inverse_rms(row: Row, eps: float) -> Scalar:
    return jax.lax.rsqrt(_sum(row * row) / row.shape[-1] + eps)


def _sum(row: Row) -> Scalar:
    """As a product it is one operation. XLA would split a reduction into three."""
    return jnp.matmul(row, jnp.ones((row.shape[-1], 1), row.dtype), precision=EXACT)
