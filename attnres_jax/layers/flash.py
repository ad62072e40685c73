"""Causal attention through the accelerators' own kernels: Splash on TPU, cuDNN on GPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.nn.sharding import per_device, platform

type Heads = Float[Array, "batch time heads size"]

_LAYOUT = ("batch", None, "heads")


def flash_attention(query: Heads, key: Heads, value: Heads) -> Heads | None:
    """The queries are scaled already. None where no kernel applies."""
    kernel = {"tpu": splash, "gpu": _cudnn, "cuda": _cudnn}.get(platform())
    # The kernels do not tell how their results vary over a manual mesh, which the pipeline's gradients need.
    in_pipeline = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if kernel is None or in_pipeline or query.shape[1] % 128:
        return None
    try:
        return per_device(kernel, [_LAYOUT] * 3, _LAYOUT, check_vma=False)(query, key, value)
    except (NotImplementedError, RuntimeError):
        if kernel is splash:
            raise
        return None  # cuDNN refuses, while tracing, the dtypes, head sizes and cards that it does not serve.


def splash(query: Heads, key: Heads, value: Heads, interpret: bool = False) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as library  # Slow to import.

    _, time, heads, _ = query.shape
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": math.gcd(time, 512) for name in names}
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([library.CausalMask((time, time))] * heads),
        block_sizes=library.BlockSizes(**blocks),
        interpret=interpret,
    )
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (query, key, value))).swapaxes(1, 2)


def _cudnn(query: Heads, key: Heads, value: Heads) -> Heads:
    size = value.shape[-1]
    padded = jnp.pad(value, ((0, 0), (0, 0), (0, 0), (0, key.shape[-1] - size)))
    attend = functools.partial(jax.nn.dot_product_attention, scale=1.0, is_causal=True, implementation="cudnn")
    return attend(query, key, padded)[..., :size]
