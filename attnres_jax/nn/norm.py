"""RMS normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.nn.params import declare


def widen(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """At least float32; float64 stays."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def inverse_rms(x: Float[Array, "... d"], eps: float) -> Float[Array, "... 1"]:
    return jax.lax.rsqrt(jnp.mean(jnp.square(widen(x)), axis=-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.gain = declare((width,), 1.0, "gain")
        self.eps = eps

    def __call__(self, x: Float[Array, "... d"]) -> Float[Array, "... d"]:
        return (widen(x) * inverse_rms(x, self.eps) * self.gain[...]).astype(x.dtype)
