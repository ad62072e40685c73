"""RMS normalisation, and the rule that sensitive arithmetic is done in at least float32."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from attnres_jax.nn.params import declare

# In a traced program, the operations of an `RMSNorm` bear this name.
NORM_SCOPE = "rms_norm"


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """Returns float32 for any narrower type. Float64 stays, so that tests can run the model at that precision."""
    return jnp.promote_types(dtype, jnp.float32)


def widen(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Casts `x` to at least float32."""
    return x.astype(wide_dtype(x.dtype))


def true_to(dtype: DTypeLike) -> contextlib.AbstractContextManager[None]:
    """Makes the matmuls that are traced in a `with` block as exact as `dtype`, if that is float32 or wider.

    By default a TPU rounds their operands to bfloat16, and a GPU to TensorFloat-32.
    """
    if wide_dtype(dtype) != dtype:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def inverse_rms(x: Float[Array, "*batch width"], eps: float) -> Float[Array, "*batch 1"]:
    """Returns 1 / sqrt(mean(x^2) + eps) over the last axis, in at least float32."""
    mean_square = jnp.mean(jnp.square(widen(x)), axis=-1, keepdims=True)
    return jax.lax.rsqrt(mean_square + eps)


class RMSNorm(nnx.Module):
    """Scales each vector to a root mean square of 1, and multiplies it by a learned gain.

    It computes in at least float32, and gives its result in the input's dtype.
    """

    def __init__(self, width: int, eps: float, initial_gain: float = 1.0) -> None:
        self.gain = declare((width,), initial_gain, "gain")
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        with jax.named_scope(NORM_SCOPE):
            normalized = widen(x) * inverse_rms(x, self.eps)
            return (normalized * self.gain[...]).astype(x.dtype)
