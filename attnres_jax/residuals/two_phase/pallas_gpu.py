"""The kernel for GPUs: each block takes a run of tiles of tokens, and holds one tile's rows in its registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.nn.triton import gpu_kernel, load, span, store
from attnres_jax.residuals.two_phase import pallas
from attnres_jax.residuals.two_phase.pallas import KernelOp, Rows, Vectors

_BLOCKS = 528  # Four for each of an H100's multiprocessors. Each writes its own sums, which are added afterwards.
_TILE_NUMBERS = 2**14  # In all rows of a tile together. That is 64 registers for each thread of 8 warps.
_LARGEST_TILE = 8


def _kernel(op: KernelOp, vectors: Vectors, rows: Rows) -> tuple[Rows, Vectors | None]:
    tokens = len(rows[0])
    count, width = vectors.shape
    # The channels beyond the width read as zeros, which add nothing to any sum.
    padded_width = pl.next_power_of_2(width)
    whole_rows = sum(row.shape[1] > 1 for row in rows) + sum(result.width > 1 for result in op.results)
    tile = min(max(_TILE_NUMBERS // (pl.next_power_of_2(whole_rows) * padded_width), 1), _LARGEST_TILE)
    tiles_per_block = ceil_div(tokens, tile * _BLOCKS)
    blocks = ceil_div(tokens, tile * tiles_per_block)

    def columns(ref: Any) -> Array:
        return span(0, 1 if ref.shape[1] == 1 else padded_width)

    def one_block(vectors_ref: Any, row_refs: Any, result_refs: Any, sum_refs: Any) -> None:
        block = pl.program_id(0)
        own_vectors = [load(vectors_ref, span(i, 1), columns(vectors_ref)) for i in range(count)]

        def one_tile(step: Array, totals: list[Array]) -> list[Array]:
            own_tokens = span((block * tiles_per_block + step) * tile, tile)
            new_rows, sums = op.body(own_vectors, [load(ref, own_tokens, columns(ref)) for ref in row_refs])
            for ref, row in zip(result_refs, new_rows, strict=True):
                store(row, ref, own_tokens, columns(ref))
            return [total + part for total, part in zip(totals, sums, strict=True)]

        zeros = [jnp.zeros(padded_width, vectors.dtype)] * op.sums
        for i, total in enumerate(jax.lax.fori_loop(0, tiles_per_block, one_tile, zeros)):
            store(total[None], sum_refs[0], span(block * op.sums + i, 1), columns(vectors_ref))

    results = [jax.ShapeDtypeStruct((tokens, result.width), result.dtype) for result in op.results]
    sums = [jax.ShapeDtypeStruct((blocks * op.sums, width), vectors.dtype)] if op.sums else []
    kernel = gpu_kernel(one_block, (results, sums), name=op.name, flops=0, warps=8, stages=1, grid=(blocks,))
    new_rows, by_block = kernel(vectors, list(rows))
    return new_rows, by_block[0].reshape(blocks, op.sums, width).sum(axis=0) if op.sums else None


run = functools.partial(pallas.launch, _kernel)
