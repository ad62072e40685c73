"""The two phases as differentiable operators.

Both hand their sources back, and later sites must read those. The backward pass then receives each source's gradient
so far and adds to it in the same sweep. Otherwise every site's share would be written out and summed later.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax

from attnres_jax.nn.sharding import is_partitioned
from attnres_jax.residuals.two_phase import formulas
from attnres_jax.residuals.two_phase.formulas import Formula, Partial, Row, Vector

_MODULES = {"xla": "xla", "pallas_tpu": "tpu", "pallas_gpu": "gpu", "one_token": "one_token"}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(backend: str, eps: float, queries: list[Vector], sources: list[Row]) -> tuple[list[Partial], list[Row]]:
    """Phase 1. The keys' gain is folded into the queries."""
    return _attend_forward(backend, eps, queries, sources)[0]


def _attend_forward(backend: str, eps: float, queries: list[Vector], sources: list[Row]) -> Any:
    (partials, kept), _ = _run(formulas.attend, backend, eps, queries, sources)
    return (partials, sources), (queries, sources, kept)


def _attend_backward(backend: str, eps: float, saved: Any, grads: Any) -> Any:
    queries, *rows = saved
    source_grads, query_grads = _run(formulas.attend_backward, backend, eps, queries, (*rows, *grads))
    return query_grads, source_grads


attend.defvjp(_attend_forward, _attend_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def merge(
    backend: str, eps: float, query_and_gain: tuple[Vector, Vector], prior: Partial | None, sources: list[Row]
) -> tuple[Row, list[Row]]:
    """Phase 2, and the sublayer's RMSNorm, whose gain this takes."""
    return _merge_forward(backend, eps, query_and_gain, prior, sources)[0]


def _merge_forward(backend: str, eps: float, vectors: Any, prior: Partial | None, sources: list[Row]) -> Any:
    query, gain = vectors
    (normed, kept), _ = _run(formulas.merge, backend, eps, query, (sources, prior))
    # The gain is left to XLA. It can apply it inside the sublayer's matmuls, and keep only `normed`.
    output = (normed * gain).astype(normed.dtype)
    return (output, sources), (vectors, sources, prior and prior.log_total, normed, kept)


def _merge_backward(backend: str, eps: float, saved: Any, grads: Any) -> Any:
    vectors, *rows = saved
    row_grads, vector_grads = _run(formulas.merge_backward, backend, eps, vectors, (*rows, *grads))
    return vector_grads, *row_grads


merge.defvjp(_merge_forward, _merge_backward)


def _run(formula: Formula, backend: str, eps: float, vectors: Any, rows: Any) -> Any:
    # As a call of its own, a phase frees its temporaries at once, and compiles alike wherever it stands.
    # XLA aborts on some such calls after partitioning them.
    return _jitted(backend, backend == "xla" and not is_partitioned())(formula, vectors, rows, eps)


@functools.cache
def _jitted(backend: str, stays_a_call: bool) -> Callable[..., Any]:
    """Imported on first use, as Pallas is slow to load. Under `jit`, sites of one shape are traced once."""
    run = importlib.import_module(f"{__package__}.{_MODULES[backend]}").run
    return jax.jit(run, static_argnums=(0, 3), inline=jax.Inline.XLA_LATE if stays_a_call else jax.Inline.AUTO)
