"""A scheme that builds on Block AttnRes, and uses the step, a random key, a loss term, a log and state."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from attnres_jax import BlockAttnRes, Clock, StackShape, declare, register_scheme

DROP_RATE = 0.1
RAMP_STEPS = 20
SIZE_PENALTY = 1e-3


class SublayerDropout(BlockAttnRes):
    """Drops sublayers' outputs at random, penalises large ones, and divides each by its running size."""

    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"residual.sublayers_per_block": (2, 4)}

    def __init__(self, shape: StackShape, settings: Any) -> None:
        super().__init__(shape, settings)
        self.clock = Clock()
        self.mean_squares = declare((shape.sublayers,), 1.0, role="state")

    def write(self, index: int, carry: Array, output: Array, memo: Array) -> Array:
        """Changes the output, and leaves the rest to Block AttnRes."""
        squares = jnp.square(output.astype(jnp.float32))
        self.log("mean_square", squares)
        self.add_loss(SIZE_PENALTY * squares)

        scale = jax.lax.rsqrt(self.mean_squares[index] + self.shape.eps)
        if self.is_training():
            rate = DROP_RATE * jnp.minimum(self.clock.step / RAMP_STEPS, 1)
            is_kept = jax.random.bernoulli(self.clock.key(index), 1 - rate)
            scale = scale * is_kept / (1 - rate)
        return super().write(index, carry, (scale * output).astype(output.dtype), memo)

    def after_update(self, logged: Mapping[str, Array]) -> None:
        """Moves the running sizes towards this step's. Each sublayer has logged once."""
        self.mean_squares[...] = 0.99 * self.mean_squares[...] + 0.01 * logged["mean_square"]


register_scheme("sublayer_dropout", SublayerDropout)
