"""The dense feed-forward sublayer."""

import functools

from jaxtyping import Array, Float

from attnres_jax.base.settings import Settings
from attnres_jax.layers.sublayer import Sublayer, SublayerShape
from attnres_jax.nn.activations import activate
from attnres_jax.nn.fusion import recomputed
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.stats import Stats


class SwiGLU(Sublayer):
    """The MLP. By default it is Llama's, down(silu(gate(x)) * up(x)), and `model.activation` gives its relatives.

    Args:
        hidden: The width between the projections. By default it is `mlp_width`, or in a model with experts that of
            all the routed and shared ones that a token would use.
    """

    def __init__(self, shape: SublayerShape, settings: Settings, hidden: int | None = None) -> None:
        super().__init__(shape, settings)
        model = shape.model
        if hidden is None:
            hidden = model.hidden_width * (model.kimi.active_experts + 1 if model.has("moe") else 1)
        self.gate = Linear(model.width, hidden, scale=shape.init_scale) if model.is_gated else None
        self.up = Linear(model.width, hidden, scale=shape.init_scale)
        self.down = Linear(hidden, model.width, axes=WRITES, scale=shape.init_scale)

    def __call__(self, x: Float[Array, "batch time width"]) -> tuple[Float[Array, "batch time width"], Stats]:
        gate = None if self.gate is None else self.gate(x)
        activation = recomputed(functools.partial(activate, self.shape.model.activation))
        return self.down(activation(gate, self.up(x))), {}

    def activations(self, context: int) -> float:
        """Counts the projections and the activation's result."""
        hidden, _ = self.down.weight.shape
        return (2.0 + self.shape.model.is_gated) * hidden
