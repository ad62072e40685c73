"""The GPU's kernels for the delta rule. They know nothing of it, and run the formulas of delta_chunks.py as they stand.

Each function here stands for the one of the same name in delta_rule.py. Every array has the leading axes of chunks,
batch and heads, but a state has none for the chunks.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jaxtyping import Array

from attnres_jax.nn.triton import gpu_kernel
from attnres_jax.residuals.tracing import count_flops

# A state's value channels never meet. Splitting them gives a small batch enough blocks to fill the GPU.
_VALUE_BLOCK = 32


def each_chunk(formula: Callable[..., Any], *operands: Any) -> Any:
    """Runs each chunk of each head as a block of its own."""
    grid = jax.tree.leaves(operands)[0].shape[:3]
    traced, of_one = jax.make_jaxpr(formula, return_shape=True)(*_without_axes(operands, 3))
    results = jax.tree.map(lambda one: jax.ShapeDtypeStruct(grid + one.shape, one.dtype), of_one)

    def spec(array: Any) -> pl.BlockSpec:
        shape = array.shape[3:]
        return pl.BlockSpec((None, None, None, *shape), lambda *place: place + (0,) * len(shape))

    def body(operand_refs: Any, result_refs: Any) -> None:
        _write(result_refs, ..., formula(*_read(operand_refs, ...)))

    [found] = gpu_kernel(
        body,
        [results],
        name=f"delta_{formula.__name__}",
        flops=math.prod(grid) * count_flops(traced.jaxpr, elementwise=False),
        warps=8,
        stages=1,
        grid=grid,
        in_specs=[jax.tree.map(spec, operands)],
        out_specs=[jax.tree.map(spec, results)],
    )(operands)
    return found


def across_chunks(formula: Callable[..., Any], state: Array, shared: Any, by_value: Array, reverse: bool) -> Any:
    """Each block keeps some value channels of one head's state in its registers, and passes through all chunks."""
    chunks, batch, heads, _, value_size = by_value.shape
    block = min(value_size, _VALUE_BLOCK)
    of_one_chunk = (_without_axes(state, 2), *_without_axes((shared, by_value), 3))
    traced, (_, of_one) = jax.make_jaxpr(formula, return_shape=True)(*of_one_chunk)
    results = jax.tree.map(lambda one: jax.ShapeDtypeStruct((chunks, batch, heads, *one.shape), one.dtype), of_one)

    def whole_spec(array: Any) -> pl.BlockSpec:
        shape = array.shape[3:]
        return pl.BlockSpec((chunks, None, None, *shape), lambda part, row, head: (0, row, head) + (0,) * len(shape))

    def split_spec(array: Any) -> pl.BlockSpec:
        return pl.BlockSpec(
            (chunks, None, None, array.shape[3], block), lambda part, row, head: (0, row, head, 0, part)
        )

    def body(first_ref: Any, shared_refs: Any, by_value_ref: Any, last_ref: Any, result_refs: Any) -> None:
        def one_chunk(step: Array, state: Array) -> Array:
            index = chunks - 1 - step if reverse else step
            state, found = formula(state, _read(shared_refs, index), by_value_ref[index])
            _write(result_refs, index, found)
            return state

        last_ref[...] = jax.lax.fori_loop(0, chunks, one_chunk, first_ref[...])

    state_spec = pl.BlockSpec((None, None, state.shape[2], block), lambda part, row, head: (row, head, 0, part))
    return gpu_kernel(
        body,
        (jax.ShapeDtypeStruct(state.shape, state.dtype), results),
        name=f"delta_{formula.__name__}",
        flops=chunks * batch * heads * count_flops(traced.jaxpr, elementwise=False),
        warps=4,
        stages=2,
        grid=(value_size // block, batch, heads),
        in_specs=(state_spec, jax.tree.map(whole_spec, shared), split_spec(by_value)),
        out_specs=(state_spec, jax.tree.map(split_spec, results)),
    )(state, shared, by_value)


def _without_axes(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[count:], array.dtype), tree)


def _read(refs: Any, index: Any) -> Any:
    return jax.tree.map(lambda ref: ref[index], refs)


def _write(refs: Any, index: Any, values: Any) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[index] = value
