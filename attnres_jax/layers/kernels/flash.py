"""Causal attention through the accelerators' own kernels: Splash on TPU, and cuDNN on GPU.

All functions here take queries that are already divided by the square root of the key size.
"""

import concurrent.futures
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from attnres_jax.layers.multihead import Keys, Mixed, Queries, Values
from attnres_jax.nn.sharding import per_device, platform

# A kernel is used only for sequences whose length is a multiple of this.
LENGTH_MULTIPLE = 128
_LARGEST_SPLASH_BLOCK = 512

type Kernel = Callable[[Queries, Keys, Values], Mixed]


class Problem(NamedTuple):
    """What decides whether a kernel can serve an attention sublayer."""

    time: int
    key_size: int
    value_size: int
    dtype: str


class Choice(NamedTuple):
    name: Literal["splash", "cudnn", "plain"]

    obstacle: str | None = None
    """Why an accelerator takes the plain form, which is slower."""


def choose(platform_name: str, problem: Problem, in_pipeline: bool) -> Choice:
    """Decides whether a platform's kernel serves a problem. On a GPU that takes one small compilation."""
    if platform_name not in ("tpu", "gpu", "cuda"):
        return Choice("plain")
    if in_pipeline:
        # The kernels do not tell how their results vary over a manual mesh, which the pipeline's gradients need.
        return Choice("plain", "the pipeline cannot use the kernel")
    if problem.time % LENGTH_MULTIPLE != 0:
        return Choice("plain", f"data.context is no multiple of {LENGTH_MULTIPLE}")
    if platform_name == "tpu":
        return Choice("splash")
    refusal = _refusal_of_cudnn(problem)
    return Choice("cudnn") if refusal is None else Choice("plain", f"cuDNN refuses it ({refusal})")


def flash_attention(query: Queries, key: Keys, value: Values) -> Mixed | None:
    """Returns the mixed values from this platform's kernel, or None where no kernel applies."""
    problem = Problem(query.shape[1], key.shape[-1], value.shape[-1], query.dtype.name)
    in_pipeline = bool(jax.sharding.get_abstract_mesh().manual_axes)
    choice = choose(platform(), problem, in_pipeline)
    if choice.name == "plain":
        return None
    layout = ("batch", None, "heads")
    kernel: Kernel = splash if choice.name == "splash" else cudnn
    sharded_kernel = per_device(kernel, inputs=[layout, layout, layout], output=layout, check_vma=False)
    return sharded_kernel(query, key, value)


def splash(query: Queries, key: Keys, value: Values, interpret: bool = False) -> Mixed:
    """Runs the Splash kernel on one device's arrays. With `interpret` it runs without a TPU, slowly, for tests."""
    from jax.experimental.pallas.ops.tpu import splash_attention  # Slow to import.

    _, time, heads, _ = query.shape
    block = math.gcd(time, _LARGEST_SPLASH_BLOCK)
    block_sizes = splash_attention.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=block,
        block_q_dq=block,
        block_kv_dq=block,
    )
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((time, time))] * heads)
    kernel = splash_attention.make_splash_mha_single_device(mask, block_sizes=block_sizes, interpret=interpret)

    # The kernel takes one sequence, with the heads before the time axis.
    mixed = jax.vmap(kernel)(query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2))
    return mixed.swapaxes(1, 2)


def cudnn(query: Queries, key: Keys, value: Values) -> Mixed:
    """Runs cuDNN's kernel on one device's arrays."""
    # The library call wants values as large as the keys, and MLA's are smaller.
    value_size = value.shape[-1]
    missing = key.shape[-1] - value_size
    padded_value = jnp.pad(value, ((0, 0), (0, 0), (0, 0), (0, missing)))
    mixed = jax.nn.dot_product_attention(query, key, padded_value, scale=1.0, is_causal=True, implementation="cudnn")
    return mixed[..., :value_size]


@functools.cache
def _refusal_of_cudnn(problem: Problem) -> str | None:
    """cuDNN refuses some dtypes and head sizes while tracing, but old cards and large heads only while compiling."""
    keys = jax.ShapeDtypeStruct((1, problem.time, 1, problem.key_size), problem.dtype)
    values = jax.ShapeDtypeStruct((1, problem.time, 1, problem.value_size), problem.dtype)

    def compile_both_passes() -> None:
        gradient = jax.grad(lambda *inputs: cudnn(*inputs).sum(), argnums=(0, 1, 2))
        jax.jit(gradient).lower(keys, keys, values).compile()

    # A new thread is outside the caller's trace and its mesh, so this compiles for one local device.
    with concurrent.futures.ThreadPoolExecutor(max_workers=1) as thread:
        error = thread.submit(compile_both_passes).exception()
    return None if error is None else (str(error) or type(error).__name__).splitlines()[0][:200]
