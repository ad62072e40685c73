"""Ways to steer what XLA writes to memory. They change no number."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from attnres_jax.nn.sharding import platform


def recomputed(elementwise: Callable[..., Array]) -> Callable[..., Array]:
    """Makes a GPU's backward pass redo some cheap arithmetic, which takes less time than reading what it kept."""
    return jax.checkpoint(elementwise) if platform() == "gpu" else elementwise


def unfused(product: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the result of a matrix product unchanged, and makes its gradient an array of its own.

    On a CPU, the gradient of the matrix needs that of the result transposed. XLA fuses into this transposition all the
    arithmetic that made it, which then reads each of its many operands across the rows and is several times slower.
    """
    if platform() != "cpu":
        return product
    return jax.lax.optimization_barrier(product)
