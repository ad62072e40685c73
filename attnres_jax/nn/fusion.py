"""A way around a slow fusion of XLA on CPUs, which would cost some rivals the comparison of wall-clock time."""

import jax
from jaxtyping import Array, Float

from attnres_jax.nn.sharding import platform


def unfused(product: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the result of a matrix product unchanged, and makes its gradient an array of its own.

    On a CPU, the gradient of the matrix needs that of the result transposed. XLA fuses into this transposition all the
    arithmetic that made it, which then reads each of its many operands across the rows and is several times slower.
    """
    if platform() != "cpu":
        return product
    return jax.lax.optimization_barrier(product)
