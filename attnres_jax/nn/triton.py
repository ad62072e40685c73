"""What our GPU kernels share. They are Pallas kernels for Triton, which serves every GPU from the A100 on.

Triton works on blocks whose sides are powers of two, so arrays of other sizes are read and written through masks.
Import this module only where a kernel runs, as Pallas is slow to load.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from attnres_jax.nn.sharding import platform


def gpu_kernel(
    body: Callable[..., None], results: Any, *, name: str, flops: float, warps: int, stages: int, **layout: Any
) -> Callable[..., Any]:
    """Returns `body` as a function of arrays. Anywhere but on a GPU it is interpreted, which serves tests.

    Args:
        body: Takes a reference to each operand, and then to each result.
        results: The shapes and dtypes of the results.
        name: The kernel's name in profiles and compiled programs.
        flops: Those of its matrix products in one call, which `attnres plan --target` reads.
        warps: The groups of 32 threads that run one block.
        stages: How many trips of a loop have their loads under way at once.
        **layout: The grid and the block specs, as `pallas_call` takes them.
    """
    return pl.pallas_call(
        body,
        results,
        name=name,
        metadata={"flops": str(round(flops))},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=platform() != "gpu",
        **layout,
    )


def span(start: Int[Array, ""] | int, size: int) -> Int[Array, " size"]:
    """Returns the indices of a block."""
    return start + jnp.arange(size, dtype=jnp.int32)


def load(ref: Any, *place: Int[Array, "..."], end: Int[Array, ""] | None = None) -> Float[Array, "rows columns"]:
    """Reads a block of a matrix. What lies outside that, or in the rows from `end` on, is zero.

    `place` is the block's rows and its columns. In a stack of matrices, the matrix's number comes before those.
    """
    block, is_inside = _block(ref, place, end)
    return triton.load(block, mask=is_inside, other=0.0)


def store(
    values: Float[Array, "rows columns"], ref: Any, *place: Int[Array, "..."], end: Int[Array, ""] | None = None
) -> None:
    """Writes the part of a block that `load` would read."""
    block, is_inside = _block(ref, place, end)
    triton.store(block, values.astype(ref.dtype), mask=is_inside)


def _block(ref: Any, place: tuple[Array, ...], end: Array | None) -> tuple[Any, Array]:
    *_, height, width = ref.shape
    *matrix, rows, columns = place
    is_inside = (rows[:, None] < (height if end is None else end)) & (columns[None, :] < width)
    return ref.at[*matrix, rows[:, None], columns[None, :]], is_inside
