"""The Mosaic GPU kernel: each warpgroup takes a run of tokens, and holds one token's rows in its registers."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # JAX has no public name for it yet.
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.nn.sharding import platform
from attnres_jax.residuals.two_phase import pallas
from attnres_jax.residuals.two_phase.pallas import KernelOp, Rows, Vectors

_BLOCKS = 512  # Several for each multiprocessor. Each writes its own sums, which are added afterwards.
_SHORTEST_RUN = 4
_THREADS = 128  # In a warpgroup.

# JAX 0.11 has no such argument. There the kernel is the same, but the compiler's count of bytes leaves it out.
_TAKES_COST_ESTIMATE = "cost_estimate" in inspect.signature(plgpu.kernel).parameters


def _kernel(op: KernelOp, vectors: Vectors, rows: Rows) -> tuple[Rows, Vectors | None]:
    varying_mesh_axes = tuple(jax.typeof(rows[0]).mat.varying)
    run_length = max(ceil_div(len(rows[0]), _BLOCKS), _SHORTEST_RUN)
    rows = pallas.pad_tokens(rows, run_length)
    tokens = len(rows[0])
    blocks = tokens // run_length

    results = [jax.ShapeDtypeStruct((tokens, result.width), result.dtype) for result in op.results]
    if op.sums:
        results.append(jax.ShapeDtypeStruct((blocks, op.sums, vectors.shape[1]), vectors.dtype))
    options: dict[str, Any] = {}
    if _TAKES_COST_ESTIMATE:
        options["cost_estimate"] = pallas.cost([vectors, *rows], results)

    def one_block(vectors_ref: Any, *refs: Any) -> None:
        _one_block(op, run_length, vectors_ref, row_refs=refs[: len(rows)], result_refs=refs[len(rows) :])

    outputs = plgpu.kernel(
        one_block,
        out_type=results,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=op.name,
        interpret=None if platform() in ("gpu", "cuda") else InterpretGPUParams(),
        **options,
    )(vectors, *rows)
    # This is for the pipeline. Unlike the TPU's call, this one drops the mesh axes over which its results vary.
    outputs = jax.lax.pcast(list(outputs), varying_mesh_axes, to="varying")
    sums = outputs[-1].sum(axis=0) if op.sums else None
    return outputs[: len(op.results)], sums


def _one_block(op: KernelOp, run_length: int, vectors_ref: Any, row_refs: Any, result_refs: Any) -> None:
    """Runs the op on one block's run of tokens. If the op has sums, the last result holds each block's own."""
    block = jax.lax.axis_index("block")
    count, width = vectors_ref.shape
    vectors = [_load(vectors_ref, i) for i in range(count)]

    def one_token(offset: Array, totals: list[Array]) -> list[Array]:
        token = block * run_length + offset
        rows = [_load(ref, token) for ref in row_refs]
        new_rows, sums = op.body(vectors, rows)
        for ref, row in zip(result_refs[: len(op.results)], new_rows, strict=True):
            _store(ref, token, row)
        return [total + part for total, part in zip(totals, sums, strict=True)]

    zeros = plgpu.layout_cast(jnp.zeros(width, vectors_ref.dtype), _layout(width))
    totals = jax.lax.fori_loop(0, run_length, one_token, [zeros] * op.sums)
    for i, total in enumerate(totals):
        result_refs[-1][block, i] = total


def _load(ref: Any, index: Array | int) -> Array:
    """Loads one row of a matrix. A row of one number becomes a scalar, which every thread holds."""
    if ref.shape[1] == 1:
        return ref[index, 0]
    return plgpu.load(ref.at[index], layout=_layout(ref.shape[1]), optimized=False)


def _store(ref: Any, index: Array, row: Array) -> None:
    if row.ndim == 0:
        ref[index, 0] = row.astype(ref.dtype)
    else:
        ref[index] = row.astype(ref.dtype)


def _layout(width: int) -> Any:
    """The threads share a row, in the longest pieces of up to 4 channels that come out even."""
    piece = next(size for size in (4, 2, 1) if width % (_THREADS * size) == 0)
    return plgpu.Layout.WG_STRIDED((width,), vec_size=piece)


run = functools.partial(pallas.launch, _kernel)
