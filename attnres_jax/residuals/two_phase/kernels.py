"""What the TPU's and the GPU's kernels share: a formula as a function of flat lists, on each device's own tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from attnres_jax.nn.norm import widen
from attnres_jax.nn.sharding import RULES, is_partitioned, partition
from attnres_jax.residuals.two_phase.formulas import Formula

type Rows = Sequence[Float[Array, "tokens d_or_1"]]
type Vectors = Float[Array, "count d"]


class Job(NamedTuple):
    """A kernel runs `body` on all tokens, and adds up the vectors that it gives."""

    name: str
    body: Callable[[Sequence[Array], Sequence[Array]], tuple[list[Array], list[Array]]]
    results: list[tuple[int, Any]]  # The width and dtype of each row that it gives.
    sums: int


type Kernel = Callable[[Job, Vectors, Rows], tuple[Rows, Vectors | None]]


def launch(kernel: Kernel, formula: Formula, vectors: Any, rows: Any, eps: float) -> Any:
    (vector_list, vector_tree), (row_list, row_tree) = jax.tree.flatten(vectors), jax.tree.flatten(rows)

    def apply(vectors: Sequence[Array], rows: Sequence[Array]) -> Any:
        return formula(jax.tree.unflatten(vector_tree, vectors), jax.tree.unflatten(row_tree, map(widen, rows)), eps)

    def body(vectors: Sequence[Array], rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        new_rows, sums = apply(vectors, rows)
        return jax.tree.leaves(new_rows), jax.tree.leaves(sums)

    shapes, like = jax.eval_shape(apply, vector_list, row_list), row_list[0]
    results = [(x.shape[-1], like.dtype if x.shape == like.shape else x.dtype) for x in jax.tree.leaves(shapes[0])]
    job = Job(f"depth_{formula.__name__}", body, results, len(jax.tree.leaves(shapes[1])))
    axes = (*RULES["batch"], *RULES["sequence"]) if is_partitioned() else ()

    def on_device(vectors: Vectors, rows: Rows) -> tuple[list[Array], list[Array]]:
        tokens = rows[0].shape[:-1]
        new_rows, sums = kernel(job, vectors, [row.reshape(-1, row.shape[-1]) for row in rows])
        new_rows = [row[: math.prod(tokens)].reshape(*tokens, -1) for row in new_rows]
        return new_rows, [] if sums is None else list(jnp.unstack(jax.lax.psum(sums, axes)))

    by_token, whole = partition(("batch", "sequence")), partition(())
    specs: dict[str, Any] = {"in_specs": (whole, by_token), "out_specs": (by_token, whole), "check_vma": False}
    new_rows, sums = (jax.shard_map(on_device, **specs) if axes else on_device)(jnp.stack(vector_list), row_list)
    return jax.tree.unflatten(jax.tree.structure(shapes), [*new_rows, *sums])


def pad_tokens(rows: Rows, multiple: int) -> Rows:
    """A token of zeros adds nothing to any sum."""
    return [jnp.pad(row, ((0, -len(row) % multiple), (0, 0))) for row in rows]


def cost(operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]) -> pl.CostEstimate:
    """A kernel reads each operand once and writes each result once. The compiler adds this to its own count."""
    traffic = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((operands, results)))
    return pl.CostEstimate(flops=0, transcendentals=0, bytes_accessed=traffic)
