"""The Pallas kernel for TPUs: one pass over tiles of tokens, each operand read once and each result written once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool

from attnres_jax.nn.sharding import platform
from attnres_jax.residuals.two_phase import kernels
from attnres_jax.residuals.two_phase.kernels import Job, Rows, Vectors

_CORES = 2  # Of a v4 or v5p chip. Each has its own sums; a chip with one core runs both halves.
_SMALLEST_TILE, _LARGEST_TILE = 16, 256
_TILE_BYTES = 4 * 2**20  # All rows of a tile, in float32. With buffers and temporaries that fits every chip's VMEM.


def _kernel(job: Job, vectors: Vectors, rows: Rows) -> tuple[Rows, Vectors | None]:
    width, like = vectors.shape[1], rows[0]
    token_bytes = 4 * (sum(row.shape[1] for row in rows) + sum(size for size, _ in job.results))
    tile = min(max(2 ** ((_TILE_BYTES // token_bytes).bit_length() - 1), _SMALLEST_TILE), _LARGEST_TILE)
    rows = kernels.pad_tokens(rows, _CORES * tile)
    tokens = len(rows[0])
    steps = tokens // (_CORES * tile)

    def stored(size: int) -> tuple[int, ...]:
        """A column of scalars would be padded to 128 lanes in HBM, so each tile's scalars lie along the lanes."""
        return (tokens // tile, 1, tile) if size == 1 else (tokens, size)

    def block(size: int) -> pl.BlockSpec:
        if size == 1:
            return pl.BlockSpec((None, 1, tile), lambda core, step: (core * steps + step, 0, 0))
        return pl.BlockSpec((tile, size), lambda core, step: (core * steps + step, 0))

    # In the pipeline, a result must say over which mesh axes it varies.
    result = functools.partial(jax.ShapeDtypeStruct, manual_axis_type=jax.typeof(like).mat)
    operands = [vectors, *(row.reshape(stored(row.shape[1])) for row in rows)]
    results = [result(stored(size), dtype) for size, dtype in job.results]
    result_blocks = [block(size) for size, _ in job.results]
    if job.sums:
        results.append(result((_CORES, job.sums, width), vectors.dtype))
        result_blocks.append(pl.BlockSpec((None, job.sums, width), lambda core, step: (core, 0, 0)))
    found = pl.pallas_call(
        functools.partial(_one_tile, job, len(rows)),
        results,
        grid=(_CORES, steps),
        in_specs=[pl.BlockSpec(vectors.shape, lambda core, step: (0, 0)), *(block(row.shape[1]) for row in rows)],
        out_specs=result_blocks,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=4 * tile * token_bytes if tile * token_bytes > _TILE_BYTES else None,
        ),
        cost_estimate=kernels.cost(operands, results),
        interpret=platform() != "tpu",
        name=job.name,
    )(*operands)
    return [row.reshape(tokens, -1) for row in found[: len(job.results)]], found[-1].sum(0) if job.sums else None


def _one_tile(job: Job, row_count: int, vectors: Any, *refs: Any) -> None:
    rows = [_to_column(ref[...]) if ref.shape[0] == 1 else ref[...] for ref in refs[:row_count]]
    new_rows, sums = job.body([vectors[i : i + 1] for i in range(vectors.shape[0])], rows)
    for ref, row in zip(refs[row_count:], new_rows, strict=False):
        ref[...] = _to_lanes(row) if ref.shape[0] == 1 else row.astype(ref.dtype)
    if sums:
        totals = refs[-1]

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            totals[...] = jnp.zeros_like(totals)

        for i, part in enumerate(sums):
            totals[i : i + 1] += part[None]


def _to_column(lanes: Array) -> Array:
    return jnp.sum(jnp.where(_diagonal(lanes.size), lanes, 0.0), axis=1, keepdims=True)


def _to_lanes(column: Array) -> Array:
    return jnp.sum(jnp.where(_diagonal(column.size), column, 0.0), axis=0, keepdims=True)


def _diagonal(size: int) -> Bool[Array, "size size"]:
    """Masking by it transposes a vector of any length."""
    return jax.lax.broadcasted_iota(jnp.int32, (size, size), 0) == jax.lax.broadcasted_iota(jnp.int32, (size, size), 1)


run = functools.partial(kernels.launch, _kernel)
