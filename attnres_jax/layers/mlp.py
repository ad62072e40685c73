"""The dense feed-forward sublayer."""

import jax
from jaxtyping import Array, Float

from attnres_jax.layers.sublayer import Sublayer
from attnres_jax.nn.fusion import recomputed
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.stats import Stats


class SwiGLU(Sublayer):
    """The gated MLP of Llama: down(silu(gate(x)) * up(x)).

    Args:
        width: The width of the residual stream.
        hidden: The width between the projections.
        init_scale: A factor on the initial values of all three matrices.
    """

    def __init__(self, width: int, hidden: int, init_scale: float = 1.0) -> None:
        self.gate = Linear(width, hidden, scale=init_scale)
        self.up = Linear(width, hidden, scale=init_scale)
        self.down = Linear(hidden, width, axes=WRITES, scale=init_scale)

    def __call__(self, x: Float[Array, "batch time width"]) -> tuple[Float[Array, "batch time width"], Stats]:
        activate = recomputed(lambda gate, up: jax.nn.silu(gate) * up)
        return self.down(activate(self.gate(x), self.up(x))), {}

    def activations(self, context: int) -> float:
        """Counts the two projections and their product."""
        hidden, _ = self.down.weight.shape
        return 3.0 * hidden
