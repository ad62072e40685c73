"""The Pallas kernel for TPUs: one pass over tiles of tokens, each operand read once and each result written once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float

from attnres_jax.nn.sharding import platform
from attnres_jax.residuals.two_phase import pallas
from attnres_jax.residuals.two_phase.pallas import KernelOp, Rows, Vectors

_CORES = 2  # Of a v4 or v5p chip. Each has its own sums; a chip with one core runs both halves.
_SMALLEST_TILE = 16
_LARGEST_TILE = 256
_TILE_BYTES = 4 * 2**20  # All rows of a tile, in float32. With buffers and temporaries that fits every chip's VMEM.
_FLOAT32_BYTES = 4


def _kernel(op: KernelOp, vectors: Vectors, rows: Rows) -> tuple[Rows, Vectors | None]:
    width = vectors.shape[1]
    row_widths = [row.shape[1] for row in rows]
    result_widths = [result.width for result in op.results]
    token_bytes = _FLOAT32_BYTES * (sum(row_widths) + sum(result_widths))
    tile = _tile_size(token_bytes)
    rows = pallas.pad_tokens(rows, _CORES * tile)
    tokens = len(rows[0])
    steps = tokens // (_CORES * tile)

    def stored_shape(row_width: int) -> tuple[int, ...]:
        # A column of scalars would be padded to 128 lanes in HBM, so each tile's scalars lie along the lanes.
        if row_width == 1:
            return (tokens // tile, 1, tile)
        return (tokens, row_width)

    def tile_spec(row_width: int) -> pl.BlockSpec:
        if row_width == 1:
            return pl.BlockSpec((None, 1, tile), lambda core, step: (core * steps + step, 0, 0))
        return pl.BlockSpec((tile, row_width), lambda core, step: (core * steps + step, 0))

    operands = [vectors]
    operand_specs = [pl.BlockSpec(vectors.shape, lambda core, step: (0, 0))]
    for row, row_width in zip(rows, row_widths, strict=True):
        operands.append(row.reshape(stored_shape(row_width)))
        operand_specs.append(tile_spec(row_width))
    results = [jax.ShapeDtypeStruct(stored_shape(result.width), result.dtype) for result in op.results]
    result_specs = [tile_spec(result.width) for result in op.results]
    if op.sums:
        results.append(jax.ShapeDtypeStruct((_CORES, op.sums, width), vectors.dtype))
        result_specs.append(pl.BlockSpec((None, op.sums, width), lambda core, step: (core, 0, 0)))

    # Even the smallest tile can exceed the budget. It then asks for room for its buffers and temporaries too.
    tile_bytes = tile * token_bytes
    vmem_limit = 4 * tile_bytes if tile_bytes > _TILE_BYTES else None
    outputs = pl.pallas_call(
        functools.partial(_one_tile, op, len(rows)),
        results,
        grid=(_CORES, steps),
        in_specs=operand_specs,
        out_specs=result_specs,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=vmem_limit
        ),
        cost_estimate=_cost(operands, results),
        interpret=platform() != "tpu",
        name=op.name,
    )(*operands)
    new_rows = [row.reshape(tokens, -1) for row in outputs[: len(op.results)]]
    sums = outputs[-1].sum(axis=0) if op.sums else None
    return new_rows, sums


def _cost(operands: list[Array], results: list[jax.ShapeDtypeStruct]) -> pl.CostEstimate:
    """The compiler adds this to its own count. The kernel reads each operand once and writes each result once."""
    traffic = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves((operands, results)))
    return pl.CostEstimate(flops=0, transcendentals=0, bytes_accessed=traffic)


def _tile_size(token_bytes: int) -> int:
    """Returns the largest power of two of tokens that fits the budget, within the bounds on a tile."""
    tile = _LARGEST_TILE
    while tile > _SMALLEST_TILE and tile * token_bytes > _TILE_BYTES:
        tile //= 2
    return tile


def _one_tile(op: KernelOp, row_count: int, vectors_ref: Any, *refs: Any) -> None:
    """Runs the op on one tile. `refs` are the rows that it reads, those that it writes, and its core's sums."""
    row_refs = refs[:row_count]
    result_refs = refs[row_count : row_count + len(op.results)]
    rows = [_to_column(ref[...]) if _holds_scalars(ref) else ref[...] for ref in row_refs]
    vectors = [vectors_ref[i : i + 1] for i in range(vectors_ref.shape[0])]
    new_rows, sums = op.body(vectors, rows)
    for ref, row in zip(result_refs, new_rows, strict=True):
        ref[...] = _to_lanes(row) if _holds_scalars(ref) else row.astype(ref.dtype)
    if not sums:
        return

    totals_ref = refs[-1]

    @pl.when(pl.program_id(1) == 0)
    def _start_from_zero() -> None:
        totals_ref[...] = jnp.zeros_like(totals_ref)

    for i, part in enumerate(sums):
        totals_ref[i : i + 1] += part[None]


def _holds_scalars(ref: Any) -> bool:
    return ref.shape[0] == 1


def _to_column(lanes: Float[Array, "1 tile"]) -> Float[Array, "tile 1"]:
    return jnp.sum(jnp.where(_diagonal(lanes.size), lanes, 0.0), axis=1, keepdims=True)


def _to_lanes(column: Float[Array, "tile 1"]) -> Float[Array, "1 tile"]:
    return jnp.sum(jnp.where(_diagonal(column.size), column, 0.0), axis=0, keepdims=True)


def _diagonal(size: int) -> Bool[Array, "size size"]:
    """Returns the identity as a mask. Masking by it and summing transposes a vector of any length."""
    row_numbers = jax.lax.broadcasted_iota(jnp.int32, (size, size), 0)
    column_numbers = jax.lax.broadcasted_iota(jnp.int32, (size, size), 1)
    return row_numbers == column_numbers


run = functools.partial(pallas.launch, _kernel)
