"""The forward pass for decoding. With one token to a sequence, operations and temporaries cost more than arithmetic.

Barriers keep XLA from computing the weights anew in each operation that reads them.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from attnres_jax.nn.norm import widen
from attnres_jax.residuals.depth_attention import EXACT
from attnres_jax.residuals.two_phase import formulas
from attnres_jax.residuals.two_phase.formulas import Formula, Partial, Row, Scalar, Vector, combine

_FOLDS = 16


def run(formula: Formula, vectors: Any, rows: Any, eps: float) -> Any:
    forms: dict[Formula, Any] = {formulas.attend: _attend, formulas.merge: _merge}
    return (forms[formula](vectors, rows, eps), None), None


def _attend(queries: Sequence[Vector], sources: Sequence[Row], eps: float) -> list[Partial]:
    by_site, width = jnp.stack(queries, axis=-1), len(queries[0])
    products = [jnp.matmul(widen(source), by_site, precision=EXACT) for source in sources]
    scales = [jax.lax.rsqrt(squares / width + eps) for squares in _dots(sources, sources)]
    scores = jnp.stack([product * scale for product, scale in zip(products, scales, strict=True)], axis=-2)
    largest = scores.max(axis=-2, keepdims=True)
    terms = jnp.exp(scores - largest)
    totals = terms.sum(axis=-2, keepdims=True)
    weights, log_totals = barrier((terms / totals, largest + jnp.log(totals)))
    mixes = (combine([weights[..., n, s, None] for n in range(len(sources))], sources) for s in range(len(queries)))
    return [Partial(mix.astype(sources[0].dtype), log_totals[..., s]) for s, mix in enumerate(mixes)]


def _merge(query: Vector, rows: tuple[Sequence[Row], Partial | None], eps: float) -> Row:
    (sources, prior), width = rows, len(query)
    dots = _dots([*sources, *sources], [*[query] * len(sources), *sources])
    scores = [dots[n] * jax.lax.rsqrt(dots[len(sources) + n] / width + eps) for n in range(len(sources))]
    scores += [prior.log_total] if prior else []
    # A softmax with no separate maximum or sum. An overflow gives the right weight, zero.
    weights = [jnp.reciprocal(sum(jnp.exp(other - score) for other in scores)) for score in scores]
    weights = jnp.split(barrier(jnp.concatenate(weights, axis=-1)), len(scores), axis=-1)
    mix = combine(weights, [*sources, prior.mix] if prior else sources)
    return (mix * jax.lax.rsqrt(_sum(_fold(mix, mix)) / width + eps)).astype(sources[0].dtype)


def _dots(rows: Sequence[Row], others: Sequence[Row | Vector]) -> Sequence[Scalar]:
    """Of each pair, all in two operations."""
    return jnp.unstack(_sum(jnp.stack(list(map(_fold, rows, others)), axis=-2)), axis=-2)


def _fold(row: Row, other: Row | Vector) -> Row:
    """A short row with the sum of `row * other`, so that little is written out."""
    count = math.gcd(row.shape[-1], _FOLDS)
    return combine(*(jnp.split(widen(factor), count, axis=-1) for factor in (row, other)))


def _sum(row: Row) -> Scalar:
    """As a product it is one operation. XLA would split a reduction into three."""
    return jnp.matmul(row, jnp.ones((row.shape[-1], 1), row.dtype), precision=EXACT)
