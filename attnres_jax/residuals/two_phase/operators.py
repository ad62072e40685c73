"""The two phases as differentiable operators, on any back end.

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
from attnres_jax.residuals.two_phase.formulas import (
    AttendBackwardRows,
    Form,
    Formula,
    MergeBackwardRows,
    MergeRows,
    Partial,
    Row,
    Vector,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(backend: str, form: Form, queries: list[Vector], sources: list[Row]) -> tuple[list[Partial], list[Row]]:
    """Phase 1: lets several sites attend to the same sources, in one pass over them.

    Args:
        backend: One of `xla`, `pallas_tpu`, `pallas_gpu` and `one_token`. The last has no gradient.
        form: The settings of the scheme that the formulas need.
        queries: One for each site, with the keys' gain folded in.
        sources: The history that all these sites read.

    Returns:
        Each site's prior, and the sources.
    """
    result, _ = _attend_forward(backend, form, queries, sources)
    return result


def _attend_forward(backend: str, form: Form, queries: list[Vector], sources: list[Row]) -> tuple[Any, Any]:
    (partials, kept), _ = _run(formulas.attend, backend, form, queries, sources)
    saved = (queries, sources, kept)
    return (partials, sources), saved


def _attend_backward(backend: str, form: Form, saved: Any, grads: Any) -> tuple[Any, ...]:
    queries, sources, kept = saved
    partial_grads, later_source_grads = grads
    rows = AttendBackwardRows(sources, kept, partial_grads, later_source_grads)
    source_grads, query_grads = _run(formulas.attend_backward, backend, form, queries, rows)
    return query_grads, source_grads


attend.defvjp(_attend_forward, _attend_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def merge(
    backend: str, form: Form, query_and_gain: tuple[Vector, Vector], prior: Partial | None, sources: list[Row]
) -> tuple[Row, list[Row]]:
    """Phase 2: completes one site's attention, and applies the sublayer's RMSNorm in the same pass.

    Args:
        backend: As for `attend`.
        form: As for `attend`.
        query_and_gain: The site's query with the keys' gain folded in, and the gain of the sublayer's norm.
        prior: The site's result from phase 1, if there was one.
        sources: The sources that phase 1 did not see.

    Returns:
        The sublayer's input, and the sources.
    """
    result, _ = _merge_forward(backend, form, query_and_gain, prior, sources)
    return result


def _merge_forward(
    backend: str, form: Form, query_and_gain: tuple[Vector, Vector], prior: Partial | None, sources: list[Row]
) -> tuple[Any, Any]:
    (output, kept), _ = _run(formulas.merge, backend, form, query_and_gain, MergeRows(sources, prior))
    saved = (query_and_gain, sources, prior, kept)
    return (output, sources), saved


def _merge_backward(backend: str, form: Form, saved: Any, grads: Any) -> tuple[Any, ...]:
    query_and_gain, sources, prior, kept = saved
    output_grad, later_source_grads = grads
    rows = MergeBackwardRows(sources, prior, kept, output_grad, later_source_grads)
    (prior_grad, source_grads), vector_grads = _run(formulas.merge_backward, backend, form, query_and_gain, rows)
    return vector_grads, prior_grad, source_grads


merge.defvjp(_merge_forward, _merge_backward)


def _run(formula: Formula, backend: str, form: Form, vectors: Any, rows: Any) -> Any:
    # As a call of its own, a phase frees its temporaries at once, and compiles alike wherever it stands.
    # XLA aborts on some such calls after partitioning them.
    stays_a_call = backend == "xla" and not is_partitioned()
    return _jitted(backend, stays_a_call)(formula, vectors, rows, form)


@functools.cache
def _jitted(backend: str, stays_a_call: bool) -> Callable[..., Any]:
    """Returns a back end's `run` under `jit`, so that sites of one shape are traced once."""
    # The import waits until here because Pallas is slow to load.
    module = importlib.import_module(f"{__package__}.{backend}")
    inline = jax.Inline.XLA_LATE if stays_a_call else jax.Inline.AUTO
    return jax.jit(module.run, static_argnums=(0, 3), inline=inline)
