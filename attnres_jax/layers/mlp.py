"""The dense feed-forward sublayer."""

import jax
from jaxtyping import Array, Float

from attnres_jax.layers.sublayer import Sublayer
from attnres_jax.nn.linear import WRITES, Linear
from attnres_jax.nn.stats import Stats


class SwiGLU(Sublayer):
    def __init__(self, width: int, hidden: int, init_scale: float = 1.0) -> None:
        self.gate = Linear(width, hidden, scale=init_scale)
        self.up = Linear(width, hidden, scale=init_scale)
        self.down = Linear(hidden, width, WRITES, init_scale)

    def __call__(self, x: Float[Array, "... d"]) -> tuple[Float[Array, "... d"], Stats]:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x)), {}
