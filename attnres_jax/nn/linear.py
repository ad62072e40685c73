"""The linear layer that every projection in the model is made of."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from attnres_jax.nn.norm import true_to, wide_dtype
from attnres_jax.nn.params import Normal, declare
from attnres_jax.nn.sharding import is_partitioned

# The logical axes of a matrix that reads the residual stream, and of one that writes to it.
READS = ("width", "hidden")
WRITES = ("hidden", "width")


class Linear(nnx.Module):
    """Multiplies by a matrix, with no bias. The matrix is kept in float32 and applied in the input's dtype.

    Args:
        inputs: The size of the input's last axis.
        outputs: The size of the output's last axis.
        axes: The logical names of the matrix's two axes, which decide how it is sharded. The default suits one that
            reads the hidden state, and `("hidden", "width")` one that writes to it.
        scale: The initial entries are normal, with standard deviation `scale / sqrt(inputs)`.

    Examples:
        >>> from attnres_jax import Linear
        >>> Linear(8, 32).weight.shape
        (8, 32)
    """

    def __init__(
        self, inputs: int, outputs: int, axes: tuple[str | None, str | None] = READS, scale: float = 1.0
    ) -> None:
        self.weight = declare((inputs, outputs), Normal(scale * inputs**-0.5), "matrix", axes=axes)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """Returns the product.

        Args:
            x: An array whose last axis has `inputs` entries.
        """
        if is_partitioned():
            return mixed_matmul(x, self.weight[...], x.dtype)
        # With one axis of tokens, XLA takes the weight's gradient on a CPU without first transposing the output's.
        by_token = x.reshape(-1, x.shape[-1]) @ self.weight[...].astype(x.dtype)
        return by_token.reshape(*x.shape[:-1], by_token.shape[-1])


def mixed_matmul(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "inputs outputs"], result_dtype: DTypeLike
) -> Float[Array, "*batch outputs"]:
    """Multiplies in the dtype of `x`, in both passes, but leaves the weight's gradient unrounded.

    That gradient may still be summed over devices or chunks, which would lose much in bfloat16.
    """
    if wide_dtype(x.dtype) != x.dtype:
        return _narrow_matmul(x, weight, jnp.dtype(result_dtype))
    with true_to(x.dtype):
        return x @ weight.astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _narrow_matmul(x: Array, weight: Array, result_dtype: DTypeLike) -> Array:
    return jnp.matmul(x, weight.astype(x.dtype), preferred_element_type=result_dtype)


def _narrow_backward(_: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, weight = saved
    grad = grad.astype(x.dtype)
    weight_grad = jnp.einsum("...i,...o->io", x, grad, preferred_element_type=weight.dtype)
    return grad @ weight.astype(x.dtype).T, weight_grad


_narrow_matmul.defvjp(lambda x, weight, dtype: (_narrow_matmul(x, weight, dtype), (x, weight)), _narrow_backward)
