"""A matrix without a bias."""

from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.nn.params import Normal, declare

# Logical axes of a matrix that reads the residual stream, and of one that writes to it.
READS = ("width", "hidden")
WRITES = ("hidden", "width")


class Linear(nnx.Module):
    """Float32 master weights of deviation `scale / sqrt(inputs)`, applied in the input's dtype."""

    def __init__(
        self, inputs: int, outputs: int, axes: tuple[str | None, str | None] = READS, scale: float = 1.0
    ) -> None:
        self.weight = declare((inputs, outputs), Normal(scale * inputs**-0.5), "matrix", axes=axes)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return x @ self.weight[...].astype(x.dtype)
