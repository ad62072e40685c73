"""Causal attention through the accelerators' own kernels: Splash on TPU, and cuDNN on GPU.

All functions here take queries that are already divided by the square root of the key size.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from attnres_jax.layers.multihead import Keys, Mixed, Queries, Values
from attnres_jax.nn.sharding import per_device, platform

# A kernel is used only for sequences whose length is a multiple of this.
_LENGTH_MULTIPLE = 128
_LARGEST_SPLASH_BLOCK = 512


def flash_attention(query: Queries, key: Keys, value: Values) -> Mixed | None:
    """Returns the mixed values from this platform's kernel, or None where no kernel applies."""
    time = query.shape[1]
    # The kernels do not tell how their results vary over a manual mesh, which the pipeline's gradients need.
    in_pipeline = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if in_pipeline or time % _LENGTH_MULTIPLE != 0:
        return None

    if platform() == "tpu":
        return _on_each_device(splash, query, key, value)
    if platform() in ("gpu", "cuda"):
        try:
            return _on_each_device(_cudnn, query, key, value)
        except (NotImplementedError, RuntimeError):
            # cuDNN refuses, while tracing, the dtypes, head sizes and cards that it does not serve.
            return None
    return None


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


def _cudnn(query: Queries, key: Keys, value: Values) -> Mixed:
    # The library call wants values as large as the keys, and MLA's are smaller.
    value_size = value.shape[-1]
    missing = key.shape[-1] - value_size
    padded_value = jnp.pad(value, ((0, 0), (0, 0), (0, 0), (0, missing)))
    mixed = jax.nn.dot_product_attention(query, key, padded_value, scale=1.0, is_causal=True, implementation="cudnn")
    return mixed[..., :value_size]


def _on_each_device(kernel: Callable[..., jax.Array], query: Queries, key: Keys, value: Values) -> Mixed:
    layout = ("batch", None, "heads")
    sharded_kernel = per_device(kernel, inputs=[layout, layout, layout], output=layout, check_vma=False)
    return sharded_kernel(query, key, value)
