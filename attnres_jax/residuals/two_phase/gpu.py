"""The Mosaic GPU kernel: each warpgroup takes a run of tokens, and holds one token's rows in its registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # JAX has no public name for it yet.
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from attnres_jax.nn.sharding import platform
from attnres_jax.residuals.two_phase import kernels
from attnres_jax.residuals.two_phase.kernels import Job, Rows, Vectors

_BLOCKS = 512  # Several for each multiprocessor. Each writes its own sums, which are added afterwards.
_SHORTEST_RUN = 4


def _kernel(job: Job, vectors: Vectors, rows: Rows) -> tuple[Rows, Vectors | None]:
    (count, width), like = vectors.shape, rows[0]
    length = max(-(-len(like) // _BLOCKS), _SHORTEST_RUN)
    rows = kernels.pad_tokens(rows, length)
    tokens = len(rows[0])

    def one_block(vectors_ref: Any, *refs: Any) -> None:
        block = jax.lax.axis_index("block")
        own_vectors = [_load(vectors_ref, i) for i in range(count)]

        def one_token(offset: Array, totals: list[Array]) -> list[Array]:
            token = block * length + offset
            new_rows, sums = job.body(own_vectors, [_load(ref, token) for ref in refs[: len(rows)]])
            for ref, row in zip(refs[len(rows) :], new_rows, strict=False):
                ref[(token, 0) if row.ndim == 0 else token] = row.astype(ref.dtype)
            return [total + part for total, part in zip(totals, sums, strict=True)]

        zeros = plgpu.layout_cast(jnp.zeros(width, vectors.dtype), _layout(width))
        for i, total in enumerate(jax.lax.fori_loop(0, length, one_token, [zeros] * job.sums)):
            refs[-1][block, i] = total

    results = [jax.ShapeDtypeStruct((tokens, size), dtype) for size, dtype in job.results]
    if job.sums:
        results.append(jax.ShapeDtypeStruct((tokens // length, job.sums, width), vectors.dtype))
    found = plgpu.kernel(
        one_block,
        out_type=results,
        grid=(tokens // length,),
        grid_names=("block",),
        kernel_name=job.name,
        cost_estimate=kernels.cost([vectors, *rows], results),
        interpret=None if platform() in ("gpu", "cuda") else InterpretGPUParams(),
    )(vectors, *rows)
    # In the pipeline: unlike the TPU's call, this one drops the mesh axes over which its results vary.
    found = jax.lax.pcast(list(found), tuple(jax.typeof(like).mat.varying), to="varying")
    return found[: len(job.results)], found[-1].sum(0) if job.sums else None


def _load(ref: Any, index: Array | int) -> Array:
    if ref.shape[1] == 1:
        return ref[index, 0]
    return plgpu.load(ref.at[index], layout=_layout(ref.shape[1]), optimized=False)


def _layout(width: int) -> Any:
    """The 128 threads share a row, in pieces of up to 4 channels."""
    return plgpu.Layout.WG_STRIDED((width,), vec_size=next(size for size in (4, 2, 1) if width % (128 * size) == 0))


run = functools.partial(kernels.launch, _kernel)
