"""The linear layer that every projection in the model is made of."""

from flax import nnx
from jaxtyping import Array, Float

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
        axes: The logical names of the matrix's two axes, which decide how it is sharded.
        scale: The initial entries are normal, with standard deviation `scale / sqrt(inputs)`.
    """

    def __init__(
        self, inputs: int, outputs: int, axes: tuple[str | None, str | None] = READS, scale: float = 1.0
    ) -> None:
        self.weight = declare((inputs, outputs), Normal(scale * inputs**-0.5), "matrix", axes=axes)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        weight = self.weight[...].astype(x.dtype)
        if is_partitioned():
            return x @ weight
        # With one axis of tokens, XLA takes the weight's gradient on a CPU without first transposing the output's.
        by_token = x.reshape(-1, x.shape[-1]) @ weight
        return by_token.reshape(*x.shape[:-1], weight.shape[-1])
