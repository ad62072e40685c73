"""What the TPU's and the GPU's kernels share.

A kernel knows nothing of attention. It is given a `KernelOp`, which is a formula as a function of flat lists, and runs
it over the tokens of one device. `launch` makes the op and handles the trees and the sharding.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.base.arithmetic import round_up
from attnres_jax.nn.norm import widen
from attnres_jax.nn.sharding import RULES, is_partitioned, partition
from attnres_jax.residuals.two_phase.formulas import Form, Formula

type Rows = Sequence[Float[Array, "_tokens _d_or_1"]]
type Vectors = Float[Array, "_count d"]


class RowType(NamedTuple):
    """What a kernel must allocate for one row of its result."""

    width: int
    """The number of channels, which is 1 for a scalar per token."""

    dtype: Any


class KernelOp(NamedTuple):
    """A formula in the form that a kernel runs."""

    name: str
    """The kernel's name in profiles and compiled programs."""

    body: Callable[[Sequence[Array], Sequence[Array]], tuple[list[Array], list[Array]]]
    """Takes the vectors and some tokens' rows. Returns their new rows, and vectors to add up over all tokens."""

    results: list[RowType]
    """The type of each new row."""

    sums: int
    """The number of vectors that `body` returns."""


# Returns the new rows, which may end in padding, and the summed vectors if the op has any.
type Kernel = Callable[[KernelOp, Vectors, Rows], tuple[Rows, Vectors | None]]


def launch(kernel: Kernel, formula: Formula, vectors: Any, rows: Any, form: Form) -> Any:
    """Computes `formula(vectors, rows, form)` with a kernel, on each device's own tokens."""
    flat_vectors, vector_tree = jax.tree.flatten(vectors)
    flat_rows, row_tree = jax.tree.flatten(rows)

    def apply(flat_vectors: Sequence[Array], flat_rows: Sequence[Array]) -> Any:
        wide_rows = [widen(row) for row in flat_rows]
        return formula(jax.tree.unflatten(vector_tree, flat_vectors), jax.tree.unflatten(row_tree, wide_rows), form)

    def body(flat_vectors: Sequence[Array], flat_rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        new_rows, sums = apply(flat_vectors, flat_rows)
        return jax.tree.leaves(new_rows), jax.tree.leaves(sums)

    row_shapes, sum_shapes = jax.eval_shape(apply, flat_vectors, flat_rows)
    op = KernelOp(
        name=f"depth_{formula.__name__}",
        body=body,
        results=[_row_type(shape, source=flat_rows[0]) for shape in jax.tree.leaves(row_shapes)],
        sums=len(jax.tree.leaves(sum_shapes)),
    )
    new_rows, sums = _on_each_device(kernel, op, jnp.stack(flat_vectors), flat_rows)
    result_tree = jax.tree.structure((row_shapes, sum_shapes))
    return jax.tree.unflatten(result_tree, [*new_rows, *sums])


def pad_tokens(rows: Rows, multiple: int) -> Rows:
    """Appends tokens of zeros, which add nothing to any sum, until their number is a multiple of `multiple`."""
    tokens = len(rows[0])
    padding = round_up(tokens, multiple) - tokens
    return [jnp.pad(row, ((0, padding), (0, 0))) for row in rows]


def _row_type(result: jax.ShapeDtypeStruct, source: Array) -> RowType:
    """Whole rows are stored in the sources' dtype, and scalars stay as wide as they were computed."""
    dtype = source.dtype if result.shape == source.shape else result.dtype
    return RowType(result.shape[-1], dtype)


def _on_each_device(
    kernel: Kernel, op: KernelOp, vectors: Vectors, rows: list[Array]
) -> tuple[list[Array], list[Array]]:
    """Runs the kernel on rows of any token axes, and adds its sums over the devices that share the tokens."""
    token_mesh_axes = (*RULES["batch"], *RULES["sequence"]) if is_partitioned() else ()

    def on_device(vectors: Vectors, rows: list[Array]) -> tuple[list[Array], list[Array]]:
        token_shape = rows[0].shape[:-1]
        tokens = math.prod(token_shape)
        matrices = [row.reshape(-1, row.shape[-1]) for row in rows]
        padded_rows, own_sums = kernel(op, vectors, matrices)
        new_rows = [row[:tokens].reshape(*token_shape, -1) for row in padded_rows]
        if own_sums is None:
            return new_rows, []
        sums = jax.lax.psum(own_sums, token_mesh_axes)
        return new_rows, list(jnp.unstack(sums))

    if not token_mesh_axes:
        return on_device(vectors, rows)
    by_token = partition(("batch", "sequence"))
    whole = partition(())
    sharded = jax.shard_map(on_device, in_specs=(whole, by_token), out_specs=(by_token, whole), check_vma=False)
    return sharded(vectors, rows)
