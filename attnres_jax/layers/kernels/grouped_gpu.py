"""A grouped matmul for GPUs: each row is multiplied by its own group's matrix, which is read where it lies.

The rows are sorted by group. XLA's `ragged_dot` would multiply every row by every matrix on a GPU.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.nn.triton import gpu_kernel, load, span, store

# A block of the result is square, and its sum is taken in steps. Three steps in flight fit every GPU's shared memory.
_SIDE = 128
_STEP = 64

type Loads = Int[Array, " groups"]


@jax.custom_vjp
def grouped_matmul(
    rows: Float[Array, "rows inputs"], matrices: Float[Array, "groups inputs outputs"], loads: Loads
) -> Float[Array, "rows outputs"]:
    """Multiplies the first `loads[0]` rows by `matrices[0]`, and so on. Rows beyond all groups give zeros."""
    return _by_own_matrix(rows, matrices, loads, transposed=False)


def _forward(rows: Array, matrices: Array, loads: Loads) -> tuple[Array, tuple[Array, Array, Loads]]:
    return grouped_matmul(rows, matrices, loads), (rows, matrices, loads)


def _backward(saved: tuple[Array, Array, Loads], grad: Array) -> tuple[Array, Array, None]:
    rows, matrices, loads = saved
    return _by_own_matrix(grad, matrices, loads, transposed=True), _outer_products(rows, grad, loads), None


grouped_matmul.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnames="transposed")
def _by_own_matrix(rows: Array, matrices: Array, loads: Loads, transposed: bool) -> Array:
    """Each block takes a tile of rows that all belong to one group, so a group's last tile may be short."""
    count, inputs = rows.shape
    groups = len(loads)
    outputs = matrices.shape[1 if transposed else 2]
    tile_groups, tile_starts, tile_ends = _tiles(loads, count)
    column_blocks = ceil_div(outputs, _SIDE)

    def body(
        rows_ref: Any, matrices_ref: Any, groups_ref: Any, starts_ref: Any, ends_ref: Any, result_ref: Any
    ) -> None:
        # Neighbouring blocks share their rows, which then come from the cache.
        tile = jax.lax.div(pl.program_id(0), jnp.int32(column_blocks))
        columns = span((pl.program_id(0) - tile * column_blocks) * _SIDE, _SIDE)
        own_rows = span(starts_ref[tile], _SIDE)
        end = ends_ref[tile]
        group = groups_ref[tile]

        def add_step(step: Array, total: Array) -> Array:
            inner = span(step * _STEP, _STEP)
            if transposed:
                weights = load(matrices_ref, group, columns, inner).T
            else:
                weights = load(matrices_ref, group, inner, columns)
            return total + _dot(load(rows_ref, own_rows, inner, end=end), weights)

        steps = jnp.where(group < groups, jnp.int32(ceil_div(inputs, _STEP)), jnp.int32(0))
        total = jax.lax.fori_loop(0, steps, add_step, jnp.zeros((_SIDE, _SIDE), jnp.float32))
        store(total, result_ref, own_rows, columns, end=end)

    return gpu_kernel(
        body,
        jax.ShapeDtypeStruct((count, outputs), rows.dtype),
        name="grouped_matmul",
        flops=2 * count * inputs * outputs,
        warps=8,
        stages=3,
        grid=(len(tile_groups) * column_blocks,),
    )(rows, matrices, tile_groups, tile_starts, tile_ends)


@jax.jit
def _outer_products(
    left: Float[Array, "rows inputs"], right: Float[Array, "rows outputs"], loads: Loads
) -> Float[Array, "groups inputs outputs"]:
    """Returns `left.T @ right` over each group's own rows, which is the gradient of its matrix."""
    count, inputs = left.shape
    outputs = right.shape[1]
    ends = jnp.cumsum(loads, dtype=jnp.int32)

    def body(left_ref: Any, right_ref: Any, starts_ref: Any, ends_ref: Any, result_ref: Any) -> None:
        of_right = span(pl.program_id(0) * _SIDE, _SIDE)
        of_left = span(pl.program_id(1) * _SIDE, _SIDE)
        group = pl.program_id(2)
        start = starts_ref[group]
        end = ends_ref[group]

        def add_step(step: Array, total: Array) -> Array:
            own_rows = span(start + step * _STEP, _STEP)
            return total + _dot(
                load(left_ref, own_rows, of_left, end=end).T, load(right_ref, own_rows, of_right, end=end)
            )

        steps = jax.lax.div(end - start + _STEP - 1, jnp.int32(_STEP))
        total = jax.lax.fori_loop(0, steps, add_step, jnp.zeros((_SIDE, _SIDE), jnp.float32))
        store(total, result_ref, group, of_left, of_right)

    return gpu_kernel(
        body,
        jax.ShapeDtypeStruct((len(loads), inputs, outputs), left.dtype),
        name="grouped_outer_products",
        flops=2 * count * inputs * outputs,
        warps=8,
        stages=3,
        grid=(ceil_div(outputs, _SIDE), ceil_div(inputs, _SIDE), len(loads)),
    )(left, right, ends - loads, ends)


def _tiles(loads: Loads, count: int) -> tuple[Int[Array, " tiles"], Int[Array, " tiles"], Int[Array, " tiles"]]:
    """Returns each tile's group, its first row, and the end of its group.

    The rows beyond all groups count as one more group. Shapes are static, so that one also gets the spare tiles.
    """
    sizes = jnp.append(loads, count - loads.sum()).astype(jnp.int32)
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    tile_counts = (sizes + _SIDE - 1) // _SIDE
    tile_ends = jnp.cumsum(tile_counts, dtype=jnp.int32)

    tiles = jnp.arange(count // _SIDE + len(sizes), dtype=jnp.int32)
    group = jnp.sum(tiles[:, None] >= tile_ends[:-1], axis=1, dtype=jnp.int32)
    place_in_group = tiles - (tile_ends - tile_counts)[group]
    return group, (ends - sizes)[group] + place_in_group * _SIDE, ends[group]


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)
